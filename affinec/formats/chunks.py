"""Presents tensors that are stored as boxes, in many files and with any strides, as if each were contiguous."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from affinec.check.sweep import boxes_disjoint
from affinec.engines.table import READ
from affinec.errors import LimitError
from affinec.formats.archives import SavedTensor
from affinec.formats.inputs import GAP
from affinec.geometry.blocks import Blocks, cut, dense_strides, merge_axes, sort_axes
from affinec.geometry.columns import Ints, bounds_of, changes, expand, fingerprint, ints, rows_of
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.lower.assignments import Assignments
from affinec.lower.gather import Gatherer, elements_below, reach
from affinec.lower.spaces import Bytes, Loader, Reads

_MAX_PAIRS = 1 << 14
"""Boxes times chunks that are intersected at once."""

FIRST_ADDRESS, _LAST_ADDRESS = 1 << 58, 1 << 59
"""Lower addresses are those of the files themselves."""


Box = tuple[Shape, Shape]
"""The origin and the extent of a chunk."""


def _check_inside(origin: Shape, extent: Shape, shape: Shape) -> None:
    sides = zip(origin, extent, shape, strict=False)
    if not len(origin) == len(extent) == len(shape) or any(at + n > size for at, n, size in sides):
        raise ValueError(f"its chunk at {list(origin)} reaches outside its shape {list(shape)}")


class ByteRuns(NamedTuple):
    """Ranges of the input files that, end to end, are a tensor. Most sharded tensors are no more than that."""

    address: Ints
    bounds: Ints  # where each starts in the tensor's bytes, and where the last ends. They may be a part of it

    @staticmethod
    def of(address: Ints, length: Ints) -> ByteRuns:
        return ByteRuns(address[length > 0], bounds_of(length[length > 0]))

    @property
    def nbytes(self) -> int:
        return int(self.bounds[-1])

    def between(self, start: int, stop: int) -> ByteRuns:
        """Those of a range of the tensor's bytes."""
        address, length, _ = self.resolve(Reads(*ints([[start], [stop - start], [0]])))
        return ByteRuns.of(address, length)

    def resolve(self, reads: Reads) -> Reads:
        """Turns ranges of the tensor's bytes into ranges of the files."""
        stop = reads.start + reads.length
        first = np.searchsorted(self.bounds, reads.start, side="right") - 1
        rows, index = expand(np.searchsorted(self.bounds, stop) - first)
        run = first[rows] + index
        low, high = np.maximum(reads.start[rows], self.bounds[run]), np.minimum(stop[rows], self.bounds[run + 1])
        return Reads(self.address[run] + low - self.bounds[run], high - low, (reads.offset - reads.start)[rows] + low)


class Chunks(NamedTuple):
    """Boxes that fill a tensor of at least one axis. Addresses and strides count bytes of the input files."""

    dtype: DType
    stored: DType  # in the files. It is cast if that is not `dtype`
    shape: Shape
    origin: Ints  # [chunk, axis]
    extent: Ints
    address: Ints
    strides: Ints

    @staticmethod
    def of(dtype: DType, shape: Shape, parts: Sequence[tuple[Shape, SavedTensor]]) -> Chunks:
        """From the origin and the contents of each chunk. A `ValueError` if one does not fit."""
        for origin, part in parts:
            _check_inside(origin, part.shape, shape)
        parts = sorted((part for part in parts if part[1].numel), key=lambda part: part[0])

        def table(rows: list[Shape], for_scalar: int) -> Ints:
            return ints([row or (for_scalar,) for row in rows]).reshape(len(rows), max(1, len(shape)))

        return Chunks(
            dtype,
            parts[0][1].dtype if parts else dtype,
            shape or (1,),
            origin=table([origin for origin, _ in parts], 0),
            extent=table([part.shape for _, part in parts], 1),
            address=ints([part.address for _, part in parts]),
            strides=table([part.strides for _, part in parts], 0),
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.size

    def as_runs(self) -> ByteRuns | None:
        """None unless each chunk is contiguous, both in its file and in the tensor."""
        steps = dense_strides(ints([self.shape])) * self.dtype.size
        dense = (self.strides == steps) & (self.strides == dense_strides(self.extent) * self.dtype.size)
        if self.stored != self.dtype or not (dense | (self.extent == 1)).all():
            return None
        return ByteRuns.of(self.address, self.extent.prod(axis=1) * self.dtype.size)

    def load(self, reads: Reads, gatherer: Gatherer, memory: Bytes) -> None:
        """Reads ranges of the tensor's bytes."""
        size, whole = self.dtype.size, ints([self.shape])
        start, units = reads.start // size, dense_strides(whole)
        everything = Blocks(whole, ints([[0]]), units[:, None])[np.zeros_like(start)]
        rows, first, boxes = cut(everything, start, start + reads.length // size)
        lo, offset = first[:, None] // units % whole, reads.offset[rows] + (first - start[rows]) * size
        hi, step = lo + boxes.shape, max(1, _MAX_PAIRS // len(self.origin))
        for at in range(0, len(rows), step):
            some = slice(at, at + step)
            gatherer.fill(self._assignments(lo[some], hi[some], offset[some]), memory)

    def _assignments(self, lo: Ints, hi: Ints, offset: Ints) -> Assignments:
        """Brings boxes of the tensor to their offsets in memory, where they have the tensor's own strides."""
        box, chunk = np.nonzero(((lo[:, None] < self.origin + self.extent) & (self.origin < hi[:, None])).all(axis=2))
        origin, strides = self.origin[chunk], self.strides[chunk]
        first, stop = np.maximum(lo[box], origin), np.minimum(hi[box], origin + self.extent[chunk])
        steps = np.broadcast_to(dense_strides(ints([self.shape])) * self.dtype.size, first.shape)
        target = offset[box] + ((first - lo[box]) * steps).sum(axis=1)
        source = self.address[chunk] + ((first - origin) * strides).sum(axis=1)
        blocks = Blocks(stop - first, np.stack([source, target], axis=1), np.stack([strides, steps], axis=1))
        assignments = Assignments.plain(blocks, self.dtype)
        assignments.dtypes[:, 0] = self.stored
        return assignments


class Tiling:
    """Boxes that fill a tensor of at least one axis, in order. Tensors that are cut alike share one."""

    def __init__(self, dtype: DType, shape: Shape, boxes: Sequence[Box]) -> None:
        self.dtype, self.shape, self.boxes, self.nbytes = dtype, shape, boxes, math.prod(shape) * dtype.size
        self.origin, self.extent = origin, extent = [ints(side) for side in zip(*boxes, strict=True)]
        steps = dense_strides(ints([shape]))[0] * dtype.size
        self._start, self._stop = origin @ steps, (origin + extent - 1) @ steps + dtype.size  # in the tensor's bytes
        self._has_runs = bool((self._stop - self._start == extent.prod(axis=1) * dtype.size).all())
        self.near = functools.lru_cache(maxsize=16)(self._near)

    def _near(self, low: int, high: int) -> tuple[list[Box], Ints | None]:
        """The boxes that have bytes from `low` to `high`. If each is one range of bytes, also their bounds."""
        numbers = np.flatnonzero((self._start < high) & (low < self._stop))
        bounds = np.append(self._start[numbers], self._stop[numbers[-1]]) if self._has_runs else None
        return [self.boxes[number] for number in numbers.tolist()], bounds


class UnopenedChunks:
    """Chunks whose boxes are known, and whose places are looked up only when a reader comes near them."""

    def __init__(self, tiling: Tiling, open: Callable[[Box], SavedTensor]) -> None:
        self._tiling, self._open, self.nbytes = tiling, open, tiling.nbytes
        self._parts: dict[Box, SavedTensor] = {}
        self._low, self._high = self.nbytes, 0  # the bytes that `_opened` covers

    def within(self, low: int, high: int) -> Chunks | ByteRuns:
        """At least the chunks that have bytes from `low` to `high`."""
        if low < self._low or high > self._high:
            low, high = min(low, self._low), max(high, self._high)
            boxes, bounds = self._tiling.near(low, high)
            parts = self._parts = {box: self._parts.get(box) or self._open(box) for box in boxes}
            addresses = [part.address for part in parts.values() if part.contiguous]
            if bounds is not None and len(addresses) == len(boxes):
                self._opened: Chunks | ByteRuns = ByteRuns(ints(addresses), bounds)
            else:
                placed = [(origin, part) for (origin, _), part in parts.items()]
                self._opened = Chunks.of(self._tiling.dtype, self._tiling.shape, placed)
            self._low, self._high = low, high
        return self._opened


class LoadedTensor(Protocol):
    """One that puts its own bytes together, as `Chunks` does."""

    @property
    def nbytes(self) -> int: ...

    def load(self, reads: Reads, gatherer: Gatherer, memory: Bytes) -> None: ...


class ChunkedTensors:
    """Addresses beyond those of the files, where such tensors lie end to end."""

    def __init__(self) -> None:
        self.lazy = False  # whether `add_unopened` leaves them so, for a reader that needs few of them
        self._tensors: list[LoadedTensor | ByteRuns | UnopenedChunks] = []
        self._opening = threading.Lock()
        self._bases = [FIRST_ADDRESS]
        self._tilings: dict[Hashable, Tiling] = {}
        self._disjoint: set[bytes] = set()  # the fingerprints of the sets of chunks that do not overlap

    def add_saved(self, tensor: SavedTensor, dtype: DType | None = None) -> int:
        """The address of a tensor that is stored whole, with any strides, and that is to be read as `dtype`."""
        if tensor.contiguous and dtype in (None, tensor.dtype):
            return tensor.address
        origin = (0,) * len(tensor.shape)
        return self.add_chunks(Chunks.of(tensor.dtype if dtype is None else dtype, tensor.shape, [(origin, tensor)]))

    def add_chunks(self, chunks: Chunks) -> int:
        """Returns the tensor's address. Chunks that overlap, or leave a gap, are a `ValueError`."""
        self._check_tiling(chunks.origin, chunks.extent, chunks.shape)
        runs = chunks.as_runs()
        return self.add(chunks) if runs is None else self.add_runs(runs)

    def tiling(self, dtype: DType, shape: Shape, boxes: Sequence[Box]) -> Tiling:
        """Of boxes that are not empty. If they overlap, or leave a gap, it is a `ValueError`."""
        if (key := (dtype, shape, *boxes)) not in self._tilings:
            for box in boxes:
                _check_inside(*box, shape)
            tiling = Tiling(dtype, shape, sorted(boxes))
            self._check_tiling(tiling.origin, tiling.extent, shape)
            self._tilings[key] = tiling
        return self._tilings[key]

    def add_unopened(self, tiling: Tiling, open: Callable[[Box], SavedTensor]) -> int:
        """Returns the tensor's address. `open` finds the chunk of a box."""
        chunks = UnopenedChunks(tiling, open)
        if self.lazy and len(tiling.boxes) > 1:
            return self.add(chunks)
        opened = chunks.within(0, chunks.nbytes)
        return self.add_runs(opened) if isinstance(opened, ByteRuns) else self.add(opened)

    def _check_tiling(self, origin: Ints, extent: Ints, shape: Shape) -> None:
        key = fingerprint(origin, extent)
        if key not in self._disjoint and not boxes_disjoint(origin, origin + extent):
            raise ValueError("its chunks overlap")
        self._disjoint.add(key)
        held, size = int(extent.prod(axis=1).sum()), math.prod(shape)
        if held != size:
            raise ValueError(f"its chunks hold {held} of its {size} elements")

    def _opened(self, number: int, start: int, stop: int) -> LoadedTensor | ByteRuns:
        """A tensor, with at least the chunks that a range of addresses lies in."""
        if not isinstance(tensor := self._tensors[number], UnopenedChunks):
            return tensor
        with self._opening:
            return tensor.within(start - self._bases[number], stop - self._bases[number])

    def add_runs(self, runs: ByteRuns) -> int:
        """Returns the tensor's address."""
        return int(runs.address[0]) if len(runs.address) == 1 else self.add(runs)

    def add(self, tensor: LoadedTensor | ByteRuns | UnopenedChunks) -> int:
        """Returns the tensor's address."""
        self._tensors.append(tensor)
        self._bases.append(self._bases[-1] + tensor.nbytes + GAP)
        if self._bases[-1] > _LAST_ADDRESS:
            raise LimitError("the tensors of the checkpoint are too large to address")
        return self._bases[-2]

    def in_files(self, assignments: Assignments) -> Assignments:
        """The same copies. Those that read a tensor of `ByteRuns` now read the files, if their addresses rise.

        It opens all the chunks that they read.
        """
        numbers = np.searchsorted(self._bases, assignments.blocks.offset[:, READ], side="right") - 1
        blocks = merge_axes(sort_axes(assignments.blocks, READ))
        strides = blocks.strides[:, READ]
        rises = (blocks.shape == 1) | (strides >= reach(blocks.shape, strides, assignments.widths(READ))[:, 1:])
        low, high = blocks.offset[:, READ], blocks.last(READ) + 1
        order = np.argsort(numbers)[np.count_nonzero(numbers < 0) :]
        first = np.flatnonzero(changes(numbers[order]))
        read = numbers[order[first]], np.minimum.reduceat(low[order], first), np.maximum.reduceat(high[order], first)
        opened = {number: self._opened(number, start, stop) for number, start, stop in rows_of(*read)}
        runs = {number: tensor for number, tensor in opened.items() if isinstance(tensor, ByteRuns)}
        moved = np.isin(numbers, list(runs)) & rises.all(axis=1) & (blocks.spaces == 2)
        if not moved.any():
            return assignments
        start, stop, shift = self._end_to_end(runs)
        blocks = blocks[moved]
        first, last = (
            np.searchsorted(start, at, side="right") - 1 for at in (blocks.offset[:, READ], blocks.last(READ))
        )
        rows, index = expand(last - first + 1)
        run, blocks = first[rows] + index, blocks[rows]
        parts, _, blocks = cut(blocks, *(elements_below(blocks, READ, at[run]) for at in (start, stop)))
        blocks.offset[:, READ] += shift[run[parts]]
        return Assignments.concatenate([assignments[~moved], assignments[moved].parts(rows[parts], blocks)])

    def _end_to_end(self, runs: dict[int, ByteRuns]) -> tuple[Ints, Ints, Ints]:
        """For each run of these tensors: its first address, its stop, and the distance to its place in the files."""
        addresses, bounds = zip(*runs.values(), strict=True)
        counts = ints(list(map(len, bounds)))
        edges, ends = np.concatenate(bounds) + np.repeat(ints(self._bases)[list(runs)], counts), np.cumsum(counts)
        start, stop = np.delete(edges, ends - 1), np.delete(edges, ends - counts)
        return start, stop, np.concatenate(addresses) - start

    def loader(self, files: Loader, capacity: int) -> Loader:
        """Reads these addresses, and also those of the files."""
        if not self._tensors:
            return files
        gatherer, bases = Gatherer(files, capacity), ints(self._bases)

        def load(reads: Reads, memory: Bytes) -> None:
            numbers = np.searchsorted(bases, reads.start, side="right") - 1
            plain = [Reads(*(column[numbers < 0] for column in reads))]
            for number in sorted(set(numbers.tolist()) - {-1}):
                mine = numbers == number
                tensor = self._opened(
                    number, int(reads.start[mine].min()), int((reads.start + reads.length)[mine].max())
                )
                within = Reads(reads.start[mine] - bases[number], reads.length[mine], reads.offset[mine])
                if isinstance(tensor, ByteRuns):
                    plain.append(tensor.resolve(within))
                else:
                    tensor.load(within, gatherer, memory)
            files(Reads(*map(np.concatenate, zip(*plain, strict=True))), memory)

        return load
