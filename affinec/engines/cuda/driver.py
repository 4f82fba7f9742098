"""One GPU through the CUDA driver API: its primary context, the loaded kernels and memory for tables."""

from __future__ import annotations

import threading
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.cuda.compile import bindings, cubin_for, nvrtc_version
from affinec.errors import TransferError

_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_NO_TIMING = 2  # CU_EVENT_DISABLE_TIMING
_FIRST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA

_gpus: dict[int, Gpu] = {}
_opening = threading.Lock()


def open_gpu(ordinal: int) -> Gpu:
    """The process's one `Gpu` for a device."""
    with _opening:
        if ordinal not in _gpus:
            _gpus[ordinal] = Gpu(ordinal)
        return _gpus[ordinal]


def check_driver(version: int, nvrtc_major: int) -> None:
    """A driver loads the cubins of any NVRTC up to its own major version. `version` is such as 12080, for 12.8."""
    if version // 1000 < nvrtc_major:
        driver = f"driver {_FIRST_DRIVER[nvrtc_major]} or later" if nvrtc_major in _FIRST_DRIVER else "a later driver"
        or_else = ", or a CUDA 12 build of torch and `pip install 'affinec[cuda12]'`" if version // 1000 == 12 else ""
        raise TransferError(
            f"the NVIDIA driver supports CUDA {version // 1000}.{version % 1000 // 10}, "
            f"and the installed NVRTC needs {nvrtc_major}.0",
            help=f"install {driver}{or_else}",
        )


class Gpu:
    """`with gpu:` makes the device's primary context, which torch uses too, current in this thread."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._driver = bindings("driver")
        try:
            self.call("cuInit", 0)
        except RuntimeError as error:
            raise TransferError(f"the CUDA driver cannot be loaded: {error}") from None
        check_driver(self.call("cuDriverGetVersion"), nvrtc_version()[0])
        self._device = self.call("cuDeviceGet", ordinal)
        self._context = self.call("cuDevicePrimaryCtxRetain", self._device)
        self.has_pools = bool(self._attribute("MEMORY_POOLS_SUPPORTED"))
        cubin = cubin_for(
            self._attribute("COMPUTE_CAPABILITY_MAJOR") * 10 + self._attribute("COMPUTE_CAPABILITY_MINOR")
        )
        with self:
            module = self.call("cuModuleLoadData", cubin)
            self.run_copies = self.call("cuModuleGetFunction", module, b"run_copies")
            self.sum_hashes = self.call("cuModuleGetFunction", module, b"sum_hashes")
            self.run_blocks = self.call("cuModuleGetFunction", module, b"run_blocks")
            self.run_scales = self.call("cuModuleGetFunction", module, b"run_scales")
            self.run_merges = self.call("cuModuleGetFunction", module, b"run_merges")
            # Uploads have a stream to themselves, so that they wait for no other work.
            self.uploads = self.new_stream()
            self.frees = self.new_stream()

    def __enter__(self) -> None:
        self.call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: object) -> None:
        self._driver.cuCtxPopCurrent()

    def call(self, name: str, *arguments: object) -> Any:
        """Calls the driver and returns the result, if there is one."""
        status, *results = getattr(self._driver, name)(*arguments)
        if status:
            raise TransferError(f"{name} failed on cuda:{self.ordinal} with {status.name}")
        return results[0] if results else None

    def new_stream(self) -> int:
        """One that does not wait for the default stream."""
        with self:
            return int(self.call("cuStreamCreate", _NON_BLOCKING))

    def _attribute(self, name: str) -> int:
        attribute = getattr(self._driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._device))


class DeviceBytes:
    """A copy of `data` on the device. Once this object is gone, it is freed after the work that `used_on` noted.

    It is made and used with the GPU's context current.
    """

    def __init__(self, gpu: Gpu, data: NDArray[np.uint8]) -> None:
        self._gpu = gpu
        self._last_uses: dict[int, Any] = {}  # an event for each stream
        # cuMemFree waits for the whole device, which can deadlock with NCCL. Memory from a pool is freed in order.
        if gpu.has_pools:
            self.address = int(gpu.call("cuMemAllocAsync", data.nbytes, gpu.uploads))
        else:
            self.address = int(gpu.call("cuMemAlloc", data.nbytes))
        weakref.finalize(self, _free, gpu, self.address, self._last_uses).atexit = False
        gpu.call("cuMemcpyHtoDAsync", self.address, data.ctypes.data, data.nbytes, gpu.uploads)
        gpu.call("cuStreamSynchronize", gpu.uploads)

    def used_on(self, stream: int) -> None:
        """Notes that the work queued on `stream` so far may use these bytes."""
        if stream not in self._last_uses:
            self._last_uses[stream] = self._gpu.call("cuEventCreate", _NO_TIMING)
        self._gpu.call("cuEventRecord", self._last_uses[stream], stream)


def _free(gpu: Gpu, address: int, last_uses: dict[int, Any]) -> None:
    # This fails only in a forked child or after a fault has ended the context, and then nothing is left to free.
    with suppress(TransferError), gpu:
        for event in last_uses.values():
            gpu.call("cuStreamWaitEvent", gpu.frees, event, 0)
            gpu.call("cuEventDestroy", event)
        if gpu.has_pools:
            gpu.call("cuMemFreeAsync", address, gpu.frees)
        else:
            gpu.call("cuStreamSynchronize", gpu.frees)
            gpu.call("cuMemFree", address)
