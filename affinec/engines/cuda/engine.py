"""The copy engine of one GPU: one kernel launch a step."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.cuda.block_tables import block_tables, scale_tables
from affinec.engines.cuda.driver import DeviceBytes, Gpu, open_gpu
from affinec.engines.cuda.tables import THREADS, Tables, copy_tables, hash_tables, merge_tables
from affinec.engines.table import BlockCopies, BlockWork, BoundCopies, Copies
from affinec.geometry.columns import Bools, Ints


class CudaEngine:
    """Runs copies between addresses that the GPU `ordinal` can reach: its own memory and pinned host memory.

    `stream` returns the handle of the stream to launch on, and is called at each launch. A run only queues its
    kernel, so the caller keeps the copied memory alive until the stream has passed it.
    """

    def __init__(self, ordinal: int, stream: Callable[[], int]) -> None:
        self._gpu = open_gpu(ordinal)
        self._stream = stream

    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        return _Launches(self._gpu, self._gpu.run_copies, copy_tables(copies, bounds), self._stream)

    def bind_blocks(self, copies: BlockCopies, bounds: Ints, work: BlockWork) -> BoundCopies:
        return _Launches(self._gpu, self._gpu.run_blocks, block_tables(copies, bounds, work), self._stream)

    def bind_merges(self, merges: NDArray[Any], bounds: Ints) -> BoundCopies:
        return _Launches(self._gpu, self._gpu.run_merges, merge_tables(merges, bounds), self._stream)

    def bind_scales(self, runs: NDArray[Any], bounds: Ints) -> BoundCopies:
        return _Launches(self._gpu, self._gpu.run_scales, scale_tables(runs, bounds), self._stream)

    def checksums(self, copies: Copies) -> NDArray[np.uint64]:
        """Waits for the stream."""
        gpu, sums = self._gpu, np.zeros(len(copies), np.uint64)
        if not len(copies):
            return sums
        tables, stream = hash_tables(copies), self._stream()
        with gpu:
            on_device = DeviceBytes(gpu, sums.view(np.uint8))
            _Launches(gpu, gpu.sum_hashes, tables, lambda: stream, on_device.address).run(0)
            on_device.used_on(stream)
            gpu.call("cuMemcpyDtoHAsync", sums.ctypes.data, on_device.address, sums.nbytes, stream)
            gpu.call("cuStreamSynchronize", stream)
        return sums


class _Launches:
    """Tables on the device, and the launch of each step."""

    def __init__(self, gpu: Gpu, kernel: object, tables: Tables, stream: Callable[[], int], sums: int = 0) -> None:
        self._gpu, self._kernel, self._stream = gpu, kernel, stream
        self._tiles: list[int] = tables.tiles.tolist()
        self.nbytes = 0
        if not any(self._tiles):
            return
        image = tables.image()
        self.nbytes = image.nbytes
        with gpu:
            self._image = DeviceBytes(gpu, image)
        # The driver takes the address of an array that holds the address of each argument.
        self._arguments = tables.arguments(self._image.address, sums)
        self._pointers = _addresses(self._arguments)
        self._parameters: list[int] = _addresses(self._pointers).tolist()

    def run(self, step: int) -> None:
        if tiles := self._tiles[step]:
            stream, grid, block = self._stream(), (tiles, 1, 1), (THREADS, 1, 1)
            with self._gpu:
                self._gpu.call("cuLaunchKernel", self._kernel, *grid, *block, 0, stream, self._parameters[step], 0)
                self._image.used_on(stream)


def _addresses(array: np.ndarray) -> Ints:
    return array.ctypes.data + array.itemsize * np.arange(len(array), dtype=np.int64)
