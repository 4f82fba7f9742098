"""Runs assignments whose source no engine can address, such as a file, through a scratch area of fixed size.

A strided source can be read run by run, or whole with its gaps, or anything between; and sources that interleave, such
as the column blocks of one matrix, can share one read. Each load takes the cheapest way. Assignments whose load does
not fit are halved until it does.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.engines.table import READ, WRITE, BlockCopies, BlockWork, BoundCopies, Copies, Engine
from affinec.geometry.blocks import Blocks, dense_strides, merge_axes, sort_axes
from affinec.geometry.columns import Ints, bounds_of, ceildiv, expand, ints
from affinec.ir.dtypes import SIZES
from affinec.lower.assignments import Assignments
from affinec.lower.computed import ComputedSpace
from affinec.lower.scale_table import ScaleTable
from affinec.lower.spaces import COMPUTED, AddressSpace, Bytes, Loader, Reads

_CALL_BYTES = 8 << 10
"""One more read costs about as much as reading this many more bytes."""

_DIRECT_BYTES = 64 << 10
"""A run of this length that needs no conversion is read straight to its target."""

_MAX_ROWS = 4096
"""The copies, and the reads, of one load. This bounds the memory of its tables."""


def host_engine() -> Engine:
    from affinec.engines.host.engine import HostEngine  # loads LLVM, which whole runs do not need

    return HostEngine()


def reach(shape: Ints, strides: Ints, widths: Ints) -> Ints:
    """[row, k]: the bytes from the first to the end of the last element, over the axes from k on. k runs to `axes`."""
    by_axis = np.concatenate([(shape - 1) * strides, widths[:, None]], axis=1)
    return np.cumsum(by_axis[:, ::-1], axis=1)[:, ::-1]


def element_addresses(shape: Ints, offset: Ints, strides: Ints) -> tuple[Ints, Ints]:
    """The row and the address of every element of some blocks, in order."""
    rows = np.arange(len(shape))
    for axis in np.flatnonzero((shape > 1).any(axis=0)):
        parent, index = expand(shape[rows, axis])
        rows = rows[parent]
        offset = offset[parent] + index * strides[rows, axis]
    return rows, offset


def elements_below(blocks: Blocks, space: int, address: Ints) -> Ints:
    """How many elements of each block lie below an address. Their addresses in `space` must rise."""
    rest = np.maximum(address - blocks.offset[:, space], 0)
    count = np.zeros_like(rest)
    for axis in range(blocks.axes):
        extent, stride = blocks.shape[:, axis], blocks.strides[:, space, axis]
        index = np.minimum(rest // np.maximum(stride, 1), extent - 1)
        count, rest = count * extent + index, rest - index * stride
    return count + (rest > 0)


class LoadCopier:
    """Runs the copies of each load, on the host. A subclass runs them elsewhere, or looks at their values first."""

    reads_any_memory = True
    """False if the copies can read only what `allocate` gave."""

    def allocate(self, nbytes: int) -> Bytes:
        """Host memory that the copies can read."""
        return np.empty(nbytes, np.uint8)

    def run(self, keys: Ints, copies: Copies) -> None:
        """Returns when the copies are done. Any thread may call it."""
        host_engine().bind(copies, ints([0, len(copies)])).run(0)

    def prepare(self, keys: Ints, copies: Copies, bounds: Ints) -> BoundCopies:
        """Like `run`, for a caller that runs the rows from one bound to the next. It needs `reads_any_memory`."""
        return host_engine().bind(copies, bounds)

    def run_blocks(self, copies: BlockCopies) -> None:
        """Like `run`."""
        host_engine().bind_blocks(copies, ints([0, len(copies)]), BlockWork.WRITE).run(0)


class ComputedSource(NamedTuple):
    """What a gatherer needs to read computed addresses."""

    space: ComputedSpace
    source: AddressSpace
    table: ScaleTable


class Gatherer:
    """For one thread at a time."""

    def __init__(self, load: Loader, capacity: int, copier: LoadCopier | None = None) -> None:
        self._load, self.copier = load, copier or LoadCopier()
        self._scratch = self.copier.allocate(capacity)
        self.computed: ComputedSource | None = None

    def run(self, assignments: Assignments) -> None:
        """Runs assignments whose targets are addresses that the copier can reach."""
        if self.computed:
            computed = assignments.blocks.offset[:, READ] >= COMPUTED
            self._run_computed(assignments[computed], *self.computed)
            assignments = assignments[~computed]
        for keys, copies in self.loads(assignments):
            self.copier.run(keys, copies)

    def _run_computed(
        self, assignments: Assignments, space: ComputedSpace, source: AddressSpace, table: ScaleTable
    ) -> None:
        is_values = space.reads_values(assignments.blocks.offset[:, READ])
        keys, scales = assignments[~is_values].copies()
        if len(keys):
            self.copier.run(keys, replace(scales, blocks=space.from_table(scales.blocks, table)))
        values = assignments[is_values]
        rows, reading, blocks = space.real_reads(values.blocks, source, table)
        reads = space.as_assignments(reading, blocks, values.dtypes[rows, WRITE], values.factor[rows])
        for reading, loaded in self.real_loads(reads):
            _, copies = space.block_copies(reading, loaded.blocks, table, loaded.dtypes[:, WRITE], loaded.factor)
            self.copier.run_blocks(copies)

    def real_loads(self, reads: Assignments) -> Iterator[tuple[Ints, Copies]]:
        """Like `loads`, for the real reads of computed values. Gathered words are in memory already."""
        assert self.computed
        gathered = self.computed.space.is_gathered[reads.key]
        if gathered.any():
            yield reads[gathered].with_all_spaces()
        yield from self.loads(reads[~gathered], Assignments.with_all_spaces)

    def fill(self, assignments: Assignments, memory: Bytes) -> None:
        """Runs assignments whose targets are offsets in `memory`."""
        blocks, nbytes = merge_axes(assignments.blocks), assignments.nbytes(WRITE)
        direct = (nbytes >= _DIRECT_BYTES) & ~assignments.converts & (blocks.shape[:, -1] == blocks.sizes)
        direct &= (blocks.strides[:, :, -1] == assignments.widths(WRITE)[:, None]).all(axis=1)
        direct &= blocks.offset[:, READ] < COMPUTED
        if direct.any():
            self._load(Reads(blocks.offset[direct, READ], nbytes[direct], blocks.offset[direct, WRITE]), memory)
        self.run(assignments.with_blocks(blocks)[~direct].shifted(memory.ctypes.data))

    def loads(
        self, assignments: Assignments, as_copies: Callable[[Assignments], tuple[Ints, Copies]] = Assignments.copies
    ) -> Iterator[tuple[Ints, Copies]]:
        """The assignments as copies that read the scratch area, with their keys. Each load overwrites the last."""
        step = max(1, _MAX_ROWS // (assignments.blocks.spaces - 1))
        stack = [assignments[first : first + step] for first in reversed(range(0, len(assignments), step))]
        while stack:
            part = stack.pop()
            keys, copies = as_copies(part)
            load, memory = _Load(copies), self._scratch
            if load.nbytes > len(memory) or load.calls > _MAX_ROWS:
                if len(part) > 1 or part.blocks.sizes[0] > 1:
                    stack += reversed(_halves(part))
                    continue
                memory = self.copier.allocate(load.nbytes)  # the addends of one element
            self._load(load.reads(), memory)
            yield keys, load.copies(memory.ctypes.data)


def _cheapest_runs(copies: Copies) -> tuple[Blocks, Ints, Ints]:
    """How to read each source on its own: one run over its inner axes for every index of its outer axes.

    Returns the first elements of the runs, as blocks whose inner axes have an extent of 1; the bytes of a run; and the
    bytes of the whole source with its gaps. The axes are in the order of `_outermost_first`.
    """
    axes, sources = _outermost_first(copies), copies.blocks.only(READ)
    shape, strides = (np.take_along_axis(column, axes, axis=1) for column in (sources.shape, sources.strides[:, 0]))
    run_bytes = reach(shape, strides, SIZES[copies.dtypes[:, READ]])  # [row, the number of outer axes]
    calls = np.cumprod(np.insert(shape, 0, 1, axis=1), axis=1)
    outer = (calls * (run_bytes + float(_CALL_BYTES))).argmin(axis=1)
    runs = Blocks(np.where(np.arange(sources.axes) < outer[:, None], shape, 1), sources.offset, strides[:, None])
    return runs, run_bytes[np.arange(len(outer)), outer], run_bytes[:, 0]


def _outermost_first(copies: Copies) -> Ints:
    return np.argsort(-copies.blocks.strides[:, READ], axis=1, kind="stable")


def _clusters(start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints]:
    """Joins ranges that overlap or nearly touch. Returns each range's cluster, and each cluster's start and length."""
    order = np.argsort(start, kind="stable")
    start, stop = start[order], np.maximum.accumulate(stop[order])
    opens = np.concatenate([[True], start[1:] > stop[:-1] + _CALL_BYTES])
    cluster = np.empty_like(order)
    cluster[order] = np.cumsum(opens) - 1
    return cluster, start[opens], np.maximum.reduceat(stop, np.flatnonzero(opens)) - start[opens]


class _Load:
    """The reads that bring the sources of some copies into the scratch area.

    A cluster of sources is one read, gaps and all, unless reading each of its rows apart, in runs, costs less.
    """

    def __init__(self, copies: Copies) -> None:
        self._copies, start = copies, copies.blocks.offset[:, READ]
        runs, run_bytes, whole_bytes = _cheapest_runs(copies)
        cluster, cluster_start, length = _clusters(start, start + whole_bytes)
        whole = length + _CALL_BYTES <= np.bincount(cluster, runs.sizes * (run_bytes + float(_CALL_BYTES)))
        self._apart = np.flatnonzero(~whole[cluster])
        runs, self._run_bytes = runs[self._apart], run_bytes[self._apart]

        # The scratch area has the whole clusters first, and then the runs of the other rows, end to end.
        offsets = bounds_of(np.concatenate([length * whole, runs.sizes * self._run_bytes]))
        self._whole = Reads(cluster_start[whole], length[whole], offsets[: len(whole)][whole])
        self._runs = runs.with_space(offsets[len(whole) : -1], dense_strides(runs.shape) * self._run_bytes[:, None])
        self._offset = offsets[cluster] + start - cluster_start[cluster]  # of each row's first element
        self._offset[self._apart] = self._runs.offset[:, WRITE]
        self.nbytes, self.calls = int(offsets[-1]), int(whole.sum() + runs.sizes.sum())

    def reads(self) -> Reads:
        runs = self._runs
        rows, start = element_addresses(runs.shape, runs.offset[:, READ], runs.strides[:, READ])
        _, offset = element_addresses(runs.shape, runs.offset[:, WRITE], runs.strides[:, WRITE])
        return Reads(*map(np.concatenate, zip(self._whole, (start, self._run_bytes[rows], offset), strict=True)))

    def copies(self, address: int) -> Copies:
        """The copies, reading the loaded bytes at `address`."""
        blocks, runs = self._copies.blocks, self._runs
        offset, strides = blocks.offset.copy(), blocks.strides.copy()
        offset[:, READ] = address + self._offset
        # An outer axis now steps from run to run. An inner one steps within a run, as it did in the source.
        packed = np.where(runs.shape > 1, runs.strides[:, WRITE], runs.strides[:, READ])
        strides[self._apart[:, None], READ, _outermost_first(self._copies[self._apart])] = packed
        return replace(self._copies, blocks=Blocks(blocks.shape, offset, strides))


def _halves(assignments: Assignments) -> list[Assignments]:
    """Parts on either side of one source address, so that rows which share their reads still do."""
    assignments = assignments.with_blocks(merge_axes(sort_axes(assignments.blocks, READ)))
    blocks, rows = assignments.blocks, np.arange(len(assignments))
    axis = (blocks.shape > 1).argmax(axis=1)
    offset, extent, stride = blocks.offset[:, READ], blocks.shape[rows, axis], blocks.strides[rows, READ, axis]
    middle = offset + extent // 2 * stride
    order = np.argsort(middle, kind="stable")
    weights = np.cumsum(blocks.sizes[order])
    border = middle[order[np.searchsorted(weights, weights[-1] // 2)]]
    before = np.clip(ceildiv(border - offset, np.maximum(stride, 1)), 0, extent)
    if not before.any() or (before == extent).all():  # the address divides nothing
        before = extent // 2 if len(assignments) == 1 else extent * (rows < len(rows) // 2)

    low, high = blocks.shape.copy(), blocks.shape.copy()
    low[rows, axis], high[rows, axis] = before, extent - before
    later = blocks.offset + blocks.strides[rows, :, axis] * before[:, None]
    return [
        assignments.with_blocks(Blocks(low, blocks.offset, blocks.strides))[before > 0],
        assignments.with_blocks(Blocks(high, later, blocks.strides))[before < extent],
    ]
