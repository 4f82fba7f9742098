"""Turns copies into the records that the host's native code reads, and picks the kernel of each.

A record is a row of 64-bit words. Its *run* is the stretch that is contiguous on both sides, and its axes, innermost
first, repeat the run. A kernel does the run and the two innermost axes; the driver walks any others, and repeats
the whole record at each of its base addresses.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from affinec.engines.table import READ, WRITE, ZERO, Copies, Repeats
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, expand
from affinec.ir.dtypes import SIZES

# The words of a record. A table that has only single runs of bits ends before FACTOR.
KERNEL, WRITE_AT, READ_AT, RUN, REST = range(5)  # REST: 1 with outer axes, addends or repeats, -1 in an addend, else 0
FACTOR, TERMS, DEPTH, BAND = range(5, 9)  # BAND: how much of axis 0 to do before moving along axis 1
TIMES, BASES = range(9, 11)  # BASES: the address of the first time's pair of base addresses
TOTAL, AXES = range(11, 13)  # TOTAL: where a checksum is added up
EXTENT, WRITE_STRIDE, READ_STRIDE, AXIS_WORDS = range(4)  # the words of each axis, from AXES on

PAIR_BYTES = 16
"""Of the base addresses of one time that a record repeats."""

LINE = 64
"""Bytes in a cache line."""

TILE = 16
"""Bytes along each side of a tile that is transposed in registers."""

_BAND_OF_LINES, _BAND_OF_NEIGHBOURS = 32, 512
_SHORT_AXIS = 8
_SHORTEST_STREAM = 512
"""Streaming pays from this many contiguous bytes on, and for fewer if they are whole cache lines."""


class Kind(IntEnum):
    SINGLE = 0  # one run of bits
    EXACT = 1  # runs of 2 ** size bytes
    PAIR = 2  # runs between 2 ** size bytes and twice that, as two moves that overlap
    LONG = 3  # longer runs, and all that are streamed
    TRANSPOSE = 4  # runs of 2 ** size bytes; axis 0 is contiguous where written, axis 1 where read
    DENSE = 5  # elements, in vectors along the run
    SPARSE = 6  # elements, with a run of one, gathered along axis 0


class Kernel(NamedTuple):
    """Everything that a kernel's code depends on."""

    kind: int
    size: int
    read: int  # a dtype or ZERO; for bits, only whether it is ZERO matters
    write: int
    arithmetic: int  # there is a factor or an addend
    stream: int
    checksum: int

    @staticmethod
    def numbered(number: int) -> Kernel:
        kind, size, read, *others = map(int, np.unravel_index(number, _KERNEL_RANGES))
        return Kernel(kind, size, read + ZERO, *others)


_KERNEL_RANGES = (len(Kind), 8, len(SIZES) + 1, len(SIZES), 2, 2, 2)


class Rows:
    """Copies in the form that kernels want. The columns are indexed [axis, row], innermost axis first."""

    def __init__(self, copies: Copies, checksum: bool = False) -> None:
        blocks = copies.blocks.widened(1)
        self.checksum = checksum
        self.read, self.write = copies.dtypes[:, READ], copies.dtypes[:, WRITE]
        self.read_at, self.write_at = blocks.offset[:, READ], blocks.offset[:, WRITE]
        self.factor = copies.factor
        repeats = copies.repeats or Repeats.once(len(copies))
        self.times, self.first_base, self.bases = repeats.count, repeats.first, np.ascontiguousarray(repeats.bases)
        self.terms = np.ones(len(copies), dtype=np.int64)  # of a sum in its first row, and 0 in its addends
        self.sums = bool(copies.addend.any())
        if self.sums:
            firsts = np.flatnonzero(~copies.addend)
            self.terms[:] = 0
            self.terms[firsts] = np.diff(firsts, append=len(copies))
        self.axes = np.empty((AXIS_WORDS, blocks.axes, len(copies)), dtype=np.int64)
        self.axes[EXTENT] = blocks.shape.T[::-1]
        self.axes[WRITE_STRIDE] = blocks.strides[:, WRITE].T[::-1]
        self.axes[READ_STRIDE] = blocks.strides[:, READ].T[::-1]
        zero = self.read == ZERO
        read_size = SIZES[np.where(zero, self.write, self.read)]
        write_size = np.ones_like(read_size) if checksum else SIZES[self.write]
        if zero.any():
            self.axes[READ_STRIDE] = np.where(
                zero, self.axes[WRITE_STRIDE] * (read_size // write_size), self.axes[READ_STRIDE]
            )
        self.arithmetic = ((self.factor != 1) | (self.terms != 1)) & ~zero
        self.bits = (zero | (self.read == self.write)) & ~self.arithmetic & (not checksum)
        self._sort_axes()
        self.run = self._merge_axes(read_size, write_size)  # in elements

    def _in_whole_sum(self, holds: Bools) -> Bools:
        """Whether something holds for all the terms of each row's sum, which must keep one shape."""
        if not self.sums:
            return holds
        firsts = np.flatnonzero(self.terms)
        return np.repeat(np.logical_and.reduceat(holds, firsts), self.terms[firsts])

    def _sort_axes(self) -> None:
        """Orders the axes by rising stride in the memory written, or read by a checksum, and those of extent 1 last."""
        strides = self.axes[READ_STRIDE if self.checksum else WRITE_STRIDE]
        self._order_axes(np.where(self.axes[EXTENT] == 1, np.iinfo(np.int64).max, strides))

    def _order_axes(self, key: Ints | Bools) -> None:
        if (key[1:] < key[:-1]).any():
            self.axes = np.take_along_axis(self.axes, np.argsort(key, axis=0, kind="stable")[None], axis=1)

    def _merge_axes(self, read_size: Ints, write_size: Ints) -> Ints:
        """Joins axes that continue one another, and takes out the run, which it returns."""
        extent, write, read = self.axes
        for inner in range(len(extent) - 1):  # a joined axis moves outwards, to meet the next
            joins = (write[inner + 1] == write[inner] * extent[inner]) & (
                read[inner + 1] == read[inner] * extent[inner]
            )
            joins = self._in_whole_sum(joins)
            if joins.any():
                np.copyto(self.axes[WRITE_STRIDE:, inner + 1], self.axes[WRITE_STRIDE:, inner], where=joins)
                np.multiply(extent[inner + 1], extent[inner], out=extent[inner + 1], where=joins)
                extent[inner, joins] = 1
        self._order_axes(extent == 1)
        extent, write, read = self.axes
        dense = self._in_whole_sum((write[0] == write_size) & (read[0] == read_size))
        run = np.where(dense, extent[0], 1)
        extent[0, dense] = 1
        self._order_axes(extent == 1)
        return run

    @property
    def written(self) -> Ints:
        """The bytes that each row writes; none for an addend."""
        return self.run * SIZES[self.write] * self.axes[EXTENT].prod(axis=0) * self.times * (self.terms > 0)

    def split(self, parts: Ints) -> Ints:
        """Cuts each sum or lone row into about `parts` along one axis. Returns where each old row's parts start.

        Here the run is axis 0, and the times that a row repeats are the last axis.
        """
        firsts = np.flatnonzero(self.terms)
        extents = np.concatenate([self.run[None], self.axes[EXTENT], self.times[None]])[:, firsts]
        ample = extents >= 4 * parts[firsts]
        along = np.where(ample.any(axis=0), len(extents) - 1 - ample[::-1].argmax(axis=0), extents.argmax(axis=0))
        extent = extents[along, np.arange(len(firsts))]
        length = ceildiv(extent, parts[firsts])
        counts = np.zeros_like(parts)
        counts[firsts] = ceildiv(extent, length) * self.terms[firsts]
        sum_of, within = expand(counts[firsts])
        part, term = np.divmod(within, self.terms[firsts][sum_of])
        old = firsts[sum_of] + term
        for name in ("read", "write", "read_at", "write_at", "factor", "terms", "arithmetic", "bits", "first_base"):
            setattr(self, name, getattr(self, name)[old])
        run = np.stack([self.run[old], SIZES[self.write], SIZES[self.read]])
        times = np.stack([self.times[old], np.zeros_like(old), np.zeros_like(old)])
        axes = np.concatenate([run[:, None], self.axes[:, :, old], times[:, None]], axis=1)
        along, start, rows = along[sum_of], part * length[sum_of], np.arange(len(old))
        axes[EXTENT, along, rows] = np.minimum(length[sum_of], extent[sum_of] - start)
        self.write_at += start * axes[WRITE_STRIDE, along, rows]
        self.read_at += start * axes[READ_STRIDE, along, rows]
        self._skip_times(np.where(along == len(extents) - 1, start, 0))
        self.run, self.axes, self.times = axes[EXTENT, 0], axes[:, 1:-1], axes[EXTENT, -1]
        self._order_axes(self.axes[EXTENT] == 1)
        return bounds_of(counts)

    def _skip_times(self, count: Ints) -> None:
        distance = self.bases[self.first_base + count] - self.bases[self.first_base]
        self.read_at, self.write_at = self.read_at + distance[:, READ], self.write_at + distance[:, WRITE]
        self.first_base = self.first_base + count

    def records(self, stream: Bools | None = None) -> Ints:
        """The records, with a `Kernel`'s number where its address will be. They point into `bases`.

        `stream` marks the rows that may skip the caches.
        """
        width = self.run * SIZES[self.write]
        depth = (self.axes[EXTENT] > 1).sum(axis=0)
        deepest = int(depth.max())
        kind, size = np.where(self.bits, int(Kind.SINGLE), int(Kind.DENSE)), np.zeros_like(width)
        axes = np.zeros((AXIS_WORDS, max(deepest, 2), len(width)), dtype=np.int64)
        axes[EXTENT] = 1
        axes[:, :deepest] = self.axes[:, :deepest]
        band = axes[EXTENT, 0]
        if deepest:
            strided = self.bits & (depth > 0)
            size = np.where(strided, np.frexp(np.minimum(width, LINE))[1] - 1, 0)
            moves = np.where(width == 1 << size, int(Kind.EXACT), int(Kind.PAIR))
            kind = np.where(strided, np.where(width > 2 * LINE, int(Kind.LONG), moves), kind)
            kind[~self.bits & (self.run == 1) & (depth > 0)] = Kind.SPARSE
        if deepest > 1:
            transposed, band = self._pair_axes(axes, width)
            kind[transposed] = Kind.TRANSPOSE
        if stream is not None:
            stream = stream & self._gains_by_streaming(axes, width, kind)
            lines = stream & ((kind == Kind.EXACT) | (kind == Kind.PAIR))
            kind[lines], size[lines] = Kind.LONG, LINE.bit_length() - 1
        read = np.where(self.bits, np.minimum(self.read, 0), self.read) - ZERO
        fields = (kind, size, read, self.write * ~self.bits, self.arithmetic, 0 if stream is None else stream)
        kernel = np.ravel_multi_index((*fields, self.checksum), _KERNEL_RANGES)
        rest = np.where(self.terms == 0, -1, (depth > 2) | (self.terms > 1) | (self.times > 1))
        words = [kernel, self.write_at, self.read_at, np.where(self.bits, width, self.run), rest]
        if deepest or not self.bits.all() or rest.any():
            factor = np.asarray(self.factor, dtype=np.float64).view(np.int64)
            bases = self.bases.ctypes.data + self.first_base * PAIR_BYTES
            words += [factor, self.terms, depth, band, self.times, bases, np.zeros_like(band)]
            words += [word for axis in axes.swapaxes(0, 1) for word in axis]
        return np.stack(words, axis=1, dtype=np.int64)

    def _gains_by_streaming(self, axes: Ints, width: Ints, kind: Ints) -> Bools:
        low_bits = np.bitwise_or.reduce(axes[WRITE_STRIDE] * (axes[EXTENT] > 1), axis=0) | self.write_at | width
        low_bits |= Repeats(self.times, self.first_base, self.bases).low_bits(LINE)[:, WRITE]
        long = np.where(kind == Kind.TRANSPOSE, width * axes[EXTENT, 0], width) >= _SHORTEST_STREAM
        in_place = ~self._in_whole_sum(self.read_at != self.write_at) & (self.read != ZERO)
        converts_well = long & (low_bits % SIZES[self.write] == 0) & ~in_place
        return np.where(self.bits, long | (low_bits % LINE == 0), converts_well)

    def _pair_axes(self, axes: Ints, width: Ints) -> tuple[Bools, Ints]:
        """Picks the two axes for the kernel, where runs are short. Returns the transposes, and each row's band.

        If another axis is read more densely than axis 0, it becomes axis 1, and axis 0 is done in bands, so that a
        line that was read is used up while it is in cache. A very short axis 0 changes places with axis 1.
        """
        extent, write, read = axes
        free = (width < LINE) & (self.terms == 1)
        nearest = np.where(extent > 1, read, np.iinfo(np.int64).max).argmin(axis=0)
        crossed = free & (nearest > 0)
        rows = np.flatnonzero(crossed & (nearest > 1))
        axes[:, 1, rows], axes[:, nearest[rows], rows] = axes[:, nearest[rows], rows], axes[:, 1, rows]
        transposed = crossed & self.bits & (self.read != ZERO) & (write[0] == width) & (read[1] == width)
        transposed &= (width < TILE) & (TILE % width == 0) & (extent[:2].min(axis=0) * width >= TILE)
        turned = free & ~transposed & (extent[0] < _SHORT_AXIS) & (extent[1] > extent[0])
        axes[:, :2, turned] = axes[:, 1::-1, turned]
        near = np.maximum(write[0], read[0]) <= LINE
        band = np.where(near, _BAND_OF_NEIGHBOURS, _BAND_OF_LINES)
        return transposed, np.where((crossed | turned) & ~transposed, np.minimum(band, extent[0]), extent[0])
