"""Checks the CRCs of a file's zip members from the bytes that are read anyway, in any order and on any thread.

A CRC is linear. That of a member is the XOR of its pieces' CRCs, each first carried over the bytes that follow it.
"""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from zlib_ng.zlib_ng import crc32, crc32_combine  # several times as fast as zlib, which is slower than a copy

from affinec.errors import FormatError

_MAX_BOUNDS = 2048
"""A member that is read in more scattered pieces is not checked, so that their list takes little memory."""


@dataclass(slots=True)
class _Member:
    name: str
    start: int
    stop: int
    rest: int  # its CRC, XOR those of the pieces so far: 0 once all of a sound member is read
    unread: int
    bounds: list[int] = field(default_factory=list)  # the start and the stop of each range that has been read

    def gaps(self, low: int, high: int) -> list[tuple[int, int]]:
        """The ranges from `low` to `high` that have not been read."""
        if not self.bounds:
            return [(low, high)]
        first, last = bisect_right(self.bounds, low), bisect_left(self.bounds, high)
        edges = [low, *self.bounds[first:last], high][first % 2 :]
        return list(zip(edges[::2], edges[1::2], strict=False))

    def mark_read(self, low: int, high: int) -> None:
        first, last = bisect_left(self.bounds, low), bisect_right(self.bounds, high)
        self.bounds[first:last] = [edge for edge, index in ((low, first), (high, last)) if index % 2 == 0]


class MemberCrcs:
    """Offsets are those of the file."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._starts: list[int] = []
        self._members: list[_Member] = []

    def expect(self, name: str, offset: int, size: int, crc: int) -> None:
        """A CRC of 0 says that none was written."""
        with self._lock:
            index = bisect_left(self._starts, offset)
            if crc and size and self._starts[index : index + 1] != [offset]:
                self._starts.insert(index, offset)
                self._members.insert(index, _Member(name, offset, offset + size, crc, size))

    def saw(self, offset: int, data: memoryview) -> None:
        """Takes bytes that have been read. Raises if they are the last of a damaged member."""
        for member, low, high in self._claim(offset, offset + len(data)) if self._starts else ():
            share = crc32_combine(crc32(data[low - offset : high - offset]), 0, member.stop - high)
            with self._lock:
                member.rest ^= share
                member.unread -= high - low
                is_damaged = member.rest and not member.unread
            if is_damaged:
                raise FormatError(
                    f"{self._path} is damaged: `{member.name}` at byte {member.start} does not match its CRC",
                    help="copy the file again, or take another step",
                )

    def _claim(self, low: int, high: int) -> list[tuple[_Member, int, int]]:
        """The parts of a range that lie in members, and that no thread has seen before."""
        pieces = []
        with self._lock:
            for member in self._members[max(0, bisect_right(self._starts, low) - 1) : bisect_left(self._starts, high)]:
                start, stop = max(low, member.start), min(high, member.stop)
                if start < stop:
                    pieces += [(member, *gap) for gap in member.gaps(start, stop)]
                    member.mark_read(start, stop)
                if len(member.bounds) > _MAX_BOUNDS:
                    member.mark_read(member.start, member.stop)  # so `unread` never reaches 0
        return pieces

    def small_gaps(self) -> Iterator[tuple[int, int]]:
        """What is unread of the members that are read but for a quarter or less, such as their padding."""
        for member in self._members:
            if 0 < 4 * member.unread <= member.stop - member.start:
                yield from member.gaps(member.start, member.stop)
