"""Device memory that other processes can reach: through CUDA IPC, or RDMA."""

import ctypes
import weakref

from affinec.engines.cuda.compile import bindings
from affinec.engines.cuda.driver import Gpu
from affinec.errors import TransferError

_HANDLE_BYTES = 64  # CU_IPC_HANDLE_SIZE
_ENABLE_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
_PAGE = 2 << 20


def export_memory(gpu: Gpu, nbytes: int) -> tuple[int, bytes]:
    """Returns the address and the handle of new memory. Free it with `cuMemFree`, once nobody has it mapped.

    It is not torch's, whose expandable segments have no handle. It is whole pages, as a handle gives those away.
    """
    with gpu:
        address = int(gpu.call("cuMemAlloc", -(-nbytes // _PAGE) * _PAGE))
        try:
            handle = gpu.call("cuIpcGetMemHandle", address)
        except TransferError:
            gpu.call("cuMemFree", address)
            raise
    return address, ctypes.string_at(handle.getPtr(), _HANDLE_BYTES)


class PlainMemory:
    """Bytes for `torch.as_tensor` that are not torch's, whose expandable segments RDMA may not be able to register."""

    def __init__(self, gpu: Gpu, nbytes: int) -> None:
        with gpu:
            address = int(gpu.call("cuMemAlloc", max(nbytes, 1)))
        weakref.finalize(self, _free, gpu, address).atexit = False
        self.__cuda_array_interface__ = {"shape": (nbytes,), "typestr": "|u1", "data": (address, False), "version": 2}


def _free(gpu: Gpu, address: int) -> None:
    with gpu:
        gpu.call("cuMemFree", address)


def import_memory(gpu: Gpu, data: bytes) -> int:
    """Maps another process's memory, on this GPU or one that it can reach. Undo it with `cuIpcCloseMemHandle`."""
    handle = bindings("driver").CUipcMemHandle()
    ctypes.memmove(handle.getPtr(), data, _HANDLE_BYTES)
    with gpu:
        return int(gpu.call("cuIpcOpenMemHandle", handle, _ENABLE_PEER_ACCESS))
