"""One output file, which several threads fill at once."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from affinec.checkpoint import system
from affinec.errors import TransferError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a fault of the system as a failure to write `path`."""
    try:
        yield
    except OSError as fault:
        full = fault.errno in (errno.ENOSPC, errno.EDQUOT)
        help = "free some space, or write to another disk; the input and any earlier output are as they were"
        raise TransferError(f"cannot write {path}: {fault.strerror or fault}", help=help if full else "") from None


class FileWriter:
    """A new file of a known size, zero wherever it is not written. Errors call it `name`."""

    def __init__(self, path: Path, size: int, name: Path) -> None:
        self._name, self._size = name, size
        with writing(name):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *_: object) -> None:
        with writing(self._name):
            os.close(self._descriptor)

    def reserve(self) -> None:
        with writing(self._name):
            system.reserve(self._descriptor, self._size)

    def write(self, offset: int, view: memoryview) -> None:
        with writing(self._name):
            while view:
                count = os.pwrite(self._descriptor, view, offset)
                offset, view = offset + count, view[count:]

    def start_flush(self, offset: int, length: int) -> None:
        with writing(self._name):
            system.start_writeback(self._descriptor, offset, length)

    def flush(self) -> None:
        with writing(self._name):
            os.fsync(self._descriptor)
