"""Output files, which several threads fill at once."""

from __future__ import annotations

import errno
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from affinec.checkpoint.execute import system
from affinec.checkpoint.execute.system import PAGE
from affinec.errors import TransferError
from affinec.formats.base import Output, OutputFile
from affinec.geometry.columns import Ints, bounds_of, ceildiv
from affinec.lower.spaces import AddressSpace, Shards

_DIRECT_BYTES = 1 << 20
"""Smaller writes are better left to the page cache, which joins them."""


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Reports a fault of the system as a failure to write `path`."""
    try:
        yield
    except OSError as fault:
        full = fault.errno in (errno.ENOSPC, errno.EDQUOT)
        help = "free some space, or write to another disk; the input and any earlier output are as they were"
        raise TransferError(f"cannot write {path}: {fault.strerror or fault}", help=help if full else "") from None


def dealt(files: list[OutputFile], processes: int) -> dict[int, int]:
    """A process for each file, by its number, in the order in which to fill them."""
    numbers = sorted(range(len(files)), key=lambda number: files[number].part)
    total = sum(file.size for file in files)
    ends = itertools.accumulate(files[number].size for number in numbers)
    # Lay the files end to end and give each process an equal stretch. A file goes where its middle is.
    return {n: (end - files[n].size // 2 - 1) * processes // total for n, end in zip(numbers, ends, strict=True)}


class FileWriter:
    """A new file of a known size, zero wherever it is not written. Errors call it `name`.

    Large writes go straight to the disk where the file system allows. That saves a copy, keeps the disk busy from the
    start, and leaves the page cache to the input. The kernel keeps such writes coherent with cached ones only if they
    never overlap in time, so `write` must not be called between a `stream` and the next `settle`.
    """

    def __init__(self, path: Path, size: int, name: Path, shared: bool = False) -> None:
        """If it is `shared`, other writers on this host may have made it already."""
        self._path, self._name, self._size = path, name, size
        self._direct: int | None = None
        self._ends: list[tuple[int, bytes]] = []
        with writing(name):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | (0 if shared else os.O_EXCL), 0o666)

    def __enter__(self) -> FileWriter:
        return self

    def __exit__(self, *_: object) -> None:
        with writing(self._name):
            if self._direct is not None:
                os.close(self._direct)
            os.close(self._descriptor)

    def reserve(self, width: int) -> None:
        """Gives the file its size. `width` is the usual length of what will be streamed."""
        with writing(self._name):
            if system.reserve(self._descriptor, self._size) and min(width, self._size) >= _DIRECT_BYTES:
                self._direct = system.open_direct(self._path)

    def write(self, offset: int, view: memoryview) -> None:
        with writing(self._name):
            _write_all(self._descriptor, offset, view)

    def stream(self, offset: int, view: memoryview) -> None:
        """Writes bytes that are at the same place in a page of memory as in a page of the file."""
        with writing(self._name):
            if self._direct is None:
                _write_all(self._descriptor, offset, view)
                system.start_writeback(self._descriptor, offset, len(view))
                return
            start = min(-offset % PAGE, len(view))
            stop = len(view) - (len(view) - start) % PAGE
            ends = (offset, bytes(view[:start])), (offset + stop, bytes(view[stop:]))
            self._ends += [end for end in ends if end[1]]
            _write_all(self._direct, offset + start, view[start:stop])

    def settle(self) -> None:
        """Writes the parts of pages that `stream` held back."""
        while self._ends:
            offset, data = self._ends.pop()
            self.write(offset, memoryview(data))

    def flush(self) -> None:
        with writing(self._name):
            os.fsync(self._descriptor)


def _write_all(descriptor: int, offset: int, view: memoryview) -> None:
    while view:
        count = os.pwrite(descriptor, view, offset)
        offset, view = offset + count, view[count:]


class OutputFiles(AddressSpace):
    """The files of an output, end to end. Each starts a page, so an address lies in its page as the offset does."""

    def __init__(self, output: Output) -> None:
        self._files, self._writers = output.files, dict[int, FileWriter]()
        self._bases = bounds_of([ceildiv(file.size, PAGE) * PAGE for file in output.files])
        shards = Shards(output.layout)
        self.shards = [shards.number(file.buffers, file.rank) for file in output.files]  # by file
        addresses = np.zeros(len(shards), np.int64)
        for number, file in enumerate(output.files):
            addresses[self.shards[number]] = self._bases[number] + file.offsets
        self.place(addresses)

    @contextmanager
    def creating(
        self, group: list[int], create: Callable[[str, int], FileWriter], window: int
    ) -> Iterator[dict[int, FileWriter]]:
        """Creates some of the files, by number, and keeps them open. Only those can be written meanwhile."""
        with ExitStack() as stack:
            self._writers = {n: stack.enter_context(create(self._files[n].name, self._files[n].size)) for n in group}
            for writer in self._writers.values():
                writer.reserve(window // len(group))
            yield self._writers

    def file_of(self, addresses: Ints) -> Ints:
        return self._bases.searchsorted(addresses, side="right") - 1

    def write(self, address: int, view: memoryview, aligned: bool = False) -> None:
        number = int(self._bases.searchsorted(address, side="right")) - 1
        write = self._writers[number].stream if aligned else self._writers[number].write
        write(address - int(self._bases[number]), view)

    def settle(self) -> None:
        for writer in self._writers.values():
            writer.settle()
