"""Device memory through the driver API, which is the same on a GPU and on the stand-in."""

import numpy as np

from affinec.engines.cuda.driver import open_gpu
from affinec.engines.cuda.engine import CudaEngine


class Machine:
    """An engine on a stream of its own, and allocations of exactly the size asked for."""

    def __init__(self, ordinal=0):
        self.gpu = open_gpu(ordinal)
        self.stream = self.new_stream()
        self.engine = CudaEngine(ordinal, lambda: self.stream)
        self._allocations = []

    def __enter__(self):
        return self

    def __exit__(self, kind, *error):
        if kind is None:
            self.call("cuCtxSynchronize")
            for address in self._allocations:
                self.call("cuMemFree", address)

    def call(self, name, *arguments):
        with self.gpu:
            return self.gpu.call(name, *arguments)

    def new_stream(self):
        return int(self.call("cuStreamCreate", 1))

    def allocate(self, nbytes):
        self._allocations.append(int(self.call("cuMemAlloc", nbytes)))
        return self._allocations[-1]

    def write(self, address, array):
        array = np.ascontiguousarray(array)
        self.call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.stream)
        return address

    def upload(self, array):
        return self.write(self.allocate(array.nbytes), array)

    def read(self, address, count, dtype=np.uint8):
        array = np.empty(count, dtype)
        self.call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self.stream)
        self.call("cuStreamSynchronize", self.stream)
        return array

    def run(self, copies):
        self.engine.bind(copies, np.array([0, len(copies)])).run(0)
