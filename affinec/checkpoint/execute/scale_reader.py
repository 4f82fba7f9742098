"""Reads from a checkpoint what a table of scales begins with: gathered words, stored scales, and the blocks' maxima."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from affinec.check.holders import Use
from affinec.checkpoint.execute.executor import in_tasks
from affinec.checkpoint.execute.workers import Workers
from affinec.engines.table import STORED_SCALE, BlockWork, ScaleWork
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, expand, ints
from affinec.geometry.meter import Meter
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL, LOGICAL, ONE, LayoutIR, Pieces
from affinec.ir.plan import Plan, Storage
from affinec.lower.assignments import Assignments, BlockLowering
from affinec.lower.computed import ComputedSpace
from affinec.lower.gather import Gatherer, LoadCopier, host_engine
from affinec.lower.plans import ROWS_AT_ONCE, PlanLowering
from affinec.lower.scale_table import ScaleBox, ScaleTable
from affinec.lower.spaces import NO_SHARD, AddressSpace, Shards
from affinec.plan.exchanges import GATHERED, buffer_name, fetch_for
from affinec.plan.grid import Grid
from affinec.plan.planner import plan_transfers
from affinec.plan.readings import Readings
from affinec.quant.scheme import Component


class _Held(NamedTuple):
    """Pieces of a use to be read."""

    use: Use
    pieces: Pieces
    owner: int  # the number of their reading, or for stored scales the address of their tensor's first element
    dtype: DType = DType.f32  # of those in the table


class ScaleReader:
    def __init__(self, layout: LayoutIR, source: AddressSpace, readings: Readings, space: ComputedSpace) -> None:
        self._layout, self._source, self._readings, self._space = layout, source, readings, space
        self._shards = Shards(layout)

    def _lowest_shards(self, held: _Held) -> Ints:
        """A shard that has each piece."""
        ranks = _lowest_ranks(held.use)[held.pieces.variant]
        return self._shards.number(np.full_like(ranks, held.use.number), ranks)

    @cached_property
    def _fetch(self) -> Plan:
        spec = fetch_for(self._layout, self._readings, with_scales=False)
        assert spec
        return plan_transfers(replace(spec.source, buffers=self._layout.buffers), spec.target)

    def gather_words(self, table: ScaleTable, numbers: Sequence[int], workers: Workers) -> None:
        """Those of every variant of some readings."""
        layout = self._fetch.target
        shards, index = Shards(layout), {buffer.name: number for number, buffer in enumerate(layout.buffers)}
        addresses = np.zeros(len(shards), np.int64)
        for number in numbers:
            reading = self._readings.numbered[number]
            assert reading.words.gathered
            ranks, starts = _lowest_ranks(reading.use), reading.words.gathered.bounds[:-1] * reading.dtype.size
            filled = shards.number(np.full_like(ranks, index[buffer_name(number, GATHERED)]), ranks)
            addresses[filled] = table.address + table.gathered[number] + starts
        memory = AddressSpace()
        memory.place(addresses)
        lowering = PlanLowering(self._fetch, self._source, memory)
        for assignments in lowering.assignments(np.flatnonzero(addresses), np.arange(len(layout.buffers))):
            workers.run(partial(_load, part) for part in in_tasks(assignments))

    def load_stored(self, table: ScaleTable, workers: Workers) -> None:
        """Loads the stored scales, and makes their factors."""
        boxes = table.boxes[STORED_SCALE]
        held = [each for box in boxes for kind in box.cover.all_scales for each in self._stored(table, box, kind)]
        for batch in _in_batches(held):
            workers.run(partial(_load, part) for part in in_tasks(self._copies_to_table(batch)))
        host_engine().bind_scales(*table.scale_runs()).run(ScaleWork.STORED)

    def _stored(self, table: ScaleTable, box: ScaleBox, component: Component) -> Iterator[_Held]:
        tensor, (start, count, dtype) = box.cover.components[component], box.place_of(component)
        grid, low, high = box.cover.grid.of_scales, box.corner, box.corner + box.extent
        if component == Component.GLOBAL_SCALE:
            grid, low, high = Grid(1, 1), ints([low[0], 0, 0]), ints([high[0], 1, 1])
        for use in self._readings.held[tensor.name]:
            pieces = use.part.pieces if count == tensor.numel else _within(use.part.pieces, grid, low, high)
            yield _Held(use, pieces, table.address + start - int(low @ grid.strides) * dtype.size, dtype)

    def _copies_to_table(self, held: list[_Held]) -> Assignments:
        ends = [(Storage(use.buffer.dtype, use.part.scale, ()), Storage(dtype, ONE, ())) for use, _, _, dtype in held]
        storages = list(dict.fromkeys(storage for pair in ends for storage in pair))
        row, _ = expand(ints([len(each.pieces.variant) for each in held]))
        base, start, width = ints([(each.use.part.base, each.owner, each.dtype.size) for each in held])[row].T
        blocks = Blocks.concatenate([each.pieces.blocks for each in held]).only(LOCAL, LOGICAL)
        blocks.offset[:] = np.column_stack([base + blocks.offset[:, 0], start + blocks.offset[:, 1] * width])
        blocks.strides[:, 1] *= width[:, None]
        shards = [np.concatenate(list(map(self._lowest_shards, held))), np.full_like(row, NO_SHARD)]
        read, write = ints([list(map(storages.index, pair)) for pair in ends])[row].T
        return BlockLowering(storages, self._source, self._source).assign(blocks, shards, read, write)

    def find_maxima(self, table: ScaleTable, boxes: Sequence[tuple[int, ScaleBox]], workers: Workers) -> None:
        """Of some wanted boxes, each after the number of a reading that has a share in it."""
        for batch in _in_batches([self._in_box(*each) for each in boxes]):
            held = ((each.owner, each.pieces.blocks, self._lowest_shards(each)) for each in batch)
            reading, blocks = self._space.whole_reads(held, self._source, table)
            reads = self._space.as_assignments(reading, blocks, np.full_like(reading, DType.f32), np.ones(len(blocks)))
            workers.run(partial(self._raise_maxima, table, part) for part in in_tasks(reads))

    def _in_box(self, number: int, box: ScaleBox) -> _Held:
        (use, words, _, _), grid = self._readings.numbered[number], box.cover.grid
        if box.blocks == box.cover.matrices * grid.of_scales.strides[0]:
            return _Held(use, words.elements, number)
        low, high = box.corner * grid.block, (box.corner + box.extent) * grid.block
        return _Held(use, _within(words.elements, grid, low, high), number)

    def _raise_maxima(self, table: ScaleTable, reads: Assignments, gatherer: Gatherer, _: object) -> int:
        for reading, loaded in gatherer.real_loads(reads):
            copies = self._space.maxima_copies(reading, loaded.blocks, table)
            host_engine().bind_blocks(copies, ints([0, len(copies)]), BlockWork.MAXIMA).run(0)
        return 0


def _lowest_ranks(use: Use) -> Ints:
    return ints([ranks[0] for ranks in use.buffer.spread.ranks_by_variant])


def _within(pieces: Pieces, grid: Grid, low: Ints, high: Ints) -> Pieces:
    rows, blocks, _ = grid.boxes(pieces.blocks, LOGICAL, Meter()).within(low, high)
    return Pieces(pieces.variant[rows], blocks)


def _load(assignments: Assignments, gatherer: Gatherer, _: object) -> int:
    for keys, copies in gatherer.loads(assignments):
        LoadCopier().run(keys, copies)
    return 0


def _in_batches(held: list[_Held]) -> Iterator[list[_Held]]:
    """Batches whose tables of pieces stay small, and are not empty."""
    start = count = 0
    for stop, each in enumerate(held, 1):
        count += len(each.pieces.variant)
        if count >= ROWS_AT_ONCE or (count and stop == len(held)):
            yield held[start:stop]
            start, count = stop, 0
