"""Linux calls that Python lacks, each with what to do where they are missing."""

import ctypes
import errno
import mmap
import os
import resource
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

PAGE = mmap.PAGESIZE

_LIBC = ctypes.CDLL(None, use_errno=True)
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_AT_FDCWD, _RENAME_EXCHANGE, _SYNC_FILE_RANGE_WRITE = -100, 2, 2


def _call(name: str, *arguments: Any) -> bool:
    """False where the system or the file system does not have the call."""
    if not hasattr(_LIBC, name):
        return False
    while getattr(_LIBC, name)(*arguments):
        number = ctypes.get_errno()
        if number in _UNSUPPORTED:
            return False
        if number != errno.EINTR:
            raise OSError(number, os.strerror(number))
    return True


def reserve(descriptor: int, size: int) -> bool:
    """Makes a new file `size` zero bytes long. True if it could take the space now, so that a full disk shows early."""
    if _call("fallocate", descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size)):
        return True
    os.ftruncate(descriptor, size)
    return False


def open_direct(path: Path) -> int | None:
    """Opens a file for writes of whole pages that bypass the cache, if its second page can be read that way."""
    if not hasattr(os, "O_DIRECT"):
        return None
    descriptor = None
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_DIRECT)
        os.preadv(descriptor, [page_aligned(PAGE).data], PAGE)
    except OSError:  # a real fault will show again in the cached writes
        if descriptor is not None:
            os.close(descriptor)
        return None
    return descriptor


def page_aligned(size: int) -> NDArray[np.uint8]:
    """Zeroed memory that starts a page."""
    memory = np.zeros(size + PAGE, np.uint8)
    return memory[-memory.ctypes.data % PAGE :][:size]


def start_writeback(descriptor: int, offset: int, length: int) -> None:
    """Sends a range to the disk without waiting for it."""
    _call("sync_file_range", descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


def exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, if the file system can."""
    return _call("renameat2", _AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def flush(path: Path) -> None:
    """Makes a file's bytes, or a folder's entries, survive a crash, if the file system can."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as fault:
        if fault.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def resident_bytes() -> int:
    """The memory of this process now, or else at its peak."""
    try:
        return int(Path("/proc/self/statm").read_text().split()[1]) * PAGE
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
