"""The part of `torch.cuda` that `CudaDevice` uses, over the stand-in driver.

A "CUDA tensor" here is a CPU tensor at a device address, which the host cannot touch.
"""

import contextlib
import ctypes
import os
import threading
import weakref
from types import SimpleNamespace

import torch

from affinec.engines.cuda.driver import open_gpu

shared_gpu = False  # whether all processes claim to have the same card
pinned = set()  # the address of each live pinned allocation
_owners = {}  # the ordinal of each live allocation on a device, by its address


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_thread = _Thread()


def call(ordinal, name, *arguments):
    gpu = open_gpu(ordinal)
    with gpu:
        return gpu.call(name, *arguments)


def current_device():
    return _thread.device


def get_device_properties(ordinal):
    return SimpleNamespace(uuid=f"{'all' if shared_gpu else os.getpid()}-{ordinal}")


@contextlib.contextmanager
def device(ordinal):
    before, _thread.device = _thread.device, ordinal
    try:
        yield
    finally:
        _thread.device = before


def require_current(ordinal):
    assert _thread.device == ordinal, f"this would make a context on cuda:{_thread.device}"


class Event:
    def __init__(self, enable_timing=False):
        self._flags = 0 if enable_timing else 2

    def record(self, stream):
        self.ordinal, self.handle = stream.ordinal, call(stream.ordinal, "cuEventCreate", self._flags)
        call(self.ordinal, "cuEventRecord", self.handle, stream.cuda_stream)

    def query(self):
        require_current(self.ordinal)
        (status,) = open_gpu(self.ordinal)._driver.cuEventQuery(self.handle)
        if status.name not in ("CUDA_SUCCESS", "CUDA_ERROR_NOT_READY"):
            raise RuntimeError(status.name)
        return not status

    def elapsed_time(self, end_event):
        require_current(self.ordinal)
        return call(self.ordinal, "cuEventElapsedTime", self.handle, end_event.handle)


class Stream:
    def __init__(self, device, handle=None):
        self.ordinal = device
        self.cuda_stream = int(call(device, "cuStreamCreate", 1)) if handle is None else handle

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        call(self.ordinal, "cuStreamWaitEvent", self.cuda_stream, event.handle, 0)

    def query(self):
        with (gpu := open_gpu(self.ordinal)):
            return not gpu._driver.cuStreamQuery(self.cuda_stream)[0]

    def synchronize(self):
        call(self.ordinal, "cuStreamSynchronize", self.cuda_stream)


def ExternalStream(stream_ptr, device):
    return Stream(device, stream_ptr)


def default_stream(device):
    return Stream(device, handle=0)


def current_stream(device):
    return _thread.streams.get(device) or default_stream(device)


@contextlib.contextmanager
def stream(stream):
    require_current(stream.ordinal)
    before, _thread.streams[stream.ordinal] = current_stream(stream.ordinal), stream
    try:
        yield
    finally:
        _thread.streams[stream.ordinal] = before


def _free(ordinal, name, address):
    _owners.pop(address, None)
    pinned.discard(address)
    call(ordinal, name, address)


def empty(nbytes, dtype, device, pin_memory=False):
    """`torch.empty`. The memory is freed the moment that its last tensor goes, whatever is queued."""
    assert dtype == torch.uint8 and (device == "cpu") == pin_memory
    if not nbytes:
        return torch.empty(0, dtype=dtype)
    ordinal = current_device() if pin_memory else torch.device(device).index
    address = int(call(ordinal, "cuMemHostAlloc", nbytes, 0) if pin_memory else call(ordinal, "cuMemAlloc", nbytes))
    if pin_memory:
        pinned.add(address)
    else:
        _owners[address] = ordinal
    memory = (ctypes.c_uint8 * nbytes).from_address(address)
    weakref.finalize(memory, _free, ordinal, "cuMemFreeHost" if pin_memory else "cuMemFree", address)
    return torch.frombuffer(memory, dtype=dtype)


def ordinal_of(tensor):
    return _owners.get(tensor.untyped_storage().data_ptr())


def device_name(tensor):
    return "cpu" if ordinal_of(tensor) is None else f"cuda:{ordinal_of(tensor)}"
