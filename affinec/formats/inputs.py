"""Input files, laid end to end in one space of byte addresses.

Files are read with system calls and never mapped, so one that shrinks gives an error and not a signal, and the page
cache does not count towards the process's memory.
"""

import os
import reprlib
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from affinec.errors import FormatError, first_few
from affinec.formats.crcs import MemberCrcs
from affinec.geometry.columns import changes
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.lower.spaces import Bytes, Reads

GAP = 1 << 20
"""The addresses left unused between files, so that no read spans two."""

_READ_BYTES = 1 << 20


class Stored(NamedTuple):
    """A shard in a checkpoint. Its elements follow one another from `address`."""

    dtype: DType
    shape: Shape
    address: int
    path: Path


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class InputFile(NamedTuple):
    path: Path
    base: int
    size: int
    stamp: tuple[int, int, int]
    crcs: MemberCrcs

    def changed(self) -> FormatError:
        return FormatError(f"{self.path} changed while it was being read", help="wait until it is written, and retry")

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor, held briefly because a checkpoint can have more files than a process may keep open."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                yield descriptor
            finally:
                has_changed = _stamp(os.fstat(descriptor)) != self.stamp
                os.close(descriptor)
                if has_changed:  # which also explains any fault in what was read
                    raise self.changed()
        except OSError as fault:
            raise FormatError(f"cannot read {self.path}: {fault.strerror}") from None

    def fill(self, descriptor: int, offset: int, view: memoryview) -> None:
        done = 0
        while done < len(view):
            count = os.preadv(descriptor, [view[done:]], offset + done)
            if not count:
                raise self.changed()
            done += count
        self.crcs.saw(offset, view)

    def read(self, offset: int, length: int) -> bytearray:
        data = bytearray(length)
        with self.opened() as descriptor:
            self.fill(descriptor, offset, memoryview(data))
        return data


class InputFiles:
    def __init__(self) -> None:
        self.by_path: dict[Path, InputFile] = {}
        self._files: list[InputFile] = []
        self._bases = [0]

    def add(self, path: Path) -> InputFile:
        if path not in self.by_path:
            try:
                status = path.stat()
            except FileNotFoundError:
                state = "is a link to a file that is missing" if path.is_symlink() else "is missing"
                raise FormatError(f"{path} {state}") from None
            except OSError as fault:
                raise FormatError(f"cannot read {path}: {fault.strerror}") from None
            if not stat.S_ISREG(status.st_mode):
                raise FormatError(f"{path} is not a regular file")
            self.by_path[path] = InputFile(path, self._bases[-1], status.st_size, _stamp(status), MemberCrcs(path))
            self._files.append(self.by_path[path])
            self._bases.append(self._bases[-1] + status.st_size + GAP)
        return self.by_path[path]

    def load(self, reads: Reads, memory: Bytes) -> None:
        order = np.argsort(reads.start, kind="stable")
        start, length, offset = (column[order] for column in reads)
        numbers = np.searchsorted(self._bases, start, side="right") - 1
        ranges = np.stack([start, offset, offset + length], axis=1).tolist()
        firsts = np.flatnonzero(changes(numbers)).tolist()
        view = memory.data
        for first, stop in zip(firsts, [*firsts[1:], len(ranges)], strict=False):
            file = self._files[numbers[first]]
            with file.opened() as descriptor:
                for address, low, high in ranges[first:stop]:
                    file.fill(descriptor, address - file.base, view[low:high])

    def check_unchanged(self) -> None:
        """When all is read: no file has been written to since it was opened, nor damaged since it was saved."""
        for file in self._files:
            file.read(0, 0)
            for start, stop in file.crcs.small_gaps():
                for offset in range(start, stop, _READ_BYTES):
                    file.read(offset, min(_READ_BYTES, stop - offset))


def refuse_lfs_pointer(file: InputFile, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise FormatError(f"{file.path} is a Git LFS pointer, not the weights", help="run `git lfs pull`")


def inside(folder: Path, name: object, listing: Path) -> Path:
    """The file that an index or a manifest names. The name stays in `folder`, though a link there may lead out."""
    if not isinstance(name, str) or not name or not name.isprintable():
        raise FormatError(f"{listing} has {name!r} where a file's name should be")
    parsed = PureWindowsPath(name)  # which knows both separators
    if parsed.anchor or ".." in parsed.parts:
        raise FormatError(f"{listing} names the file `{name}`, which is outside its folder")
    return folder / name


def choices_error(message: str, choices: list[Path]) -> FormatError:
    """For a folder that has several models."""
    return FormatError(message, help=f"give one of these as the input: {first_few(choices, 12)}")


def counts(values: object) -> Shape:
    """A list from a file as integers that are not negative and fit 62 bits. Anything else is a `ValueError`."""
    if isinstance(values, (list, tuple)):
        for number in values:
            if type(number) is not int or not 0 <= number < 1 << 62:
                break
        else:
            return tuple(values)
    raise ValueError(f"{reprlib.repr(values):.80} is not a list of counts")
