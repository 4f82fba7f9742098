"""The scales of a conversion that quantizes or dequantizes. Each tensor's are made when it is first needed.

So a tensor that is quantized is read twice: for the maxima of its blocks, and for its values.
"""

from collections.abc import Iterator
from functools import partial
from typing import NoReturn, TypeVar

import numpy as np

from affinec.check.holders import Use, uses_of
from affinec.checkpoint.execute.executor import in_tasks
from affinec.checkpoint.execute.workers import Workers
from affinec.engines.table import STORED_SCALE, WANTED_SCALE, BlockWork
from affinec.errors import TransferError, option
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, expand, ints
from affinec.ir.dtypes import OVERFLOWS_FROM, DType
from affinec.ir.layout import LOCAL, LOGICAL, ONE, Tensor
from affinec.ir.plan import Plan, Storage
from affinec.lower.assignments import Assignments, BlockLowering
from affinec.lower.computed import LARGEST_VALUE, ComputedSpace, ScalePlace, turn_into_scales
from affinec.lower.gather import ComputedSource, Gatherer, LoadCopier, host_engine
from affinec.lower.plans import ROWS_AT_ONCE, PlanLowering
from affinec.lower.spaces import NO_SHARD, AddressSpace, Shards
from affinec.plan.readings import Cover, Readings

T = TypeVar("T")

_NEW = Storage(DType.f32, ONE, ())


class ScaledLowering:
    """A `PlanLowering` for any plan: before it gives assignments, it makes the scales that they need."""

    def __init__(self, plan: Plan, source: AddressSpace, target: AddressSpace, copier: LoadCopier) -> None:
        self._scales = _ScaleTable(plan, source, copier) if plan.computes else None
        self._lowering = PlanLowering(plan, source, target, self._scales.computed.space if self._scales else None)

    def assignments(self, shards: Ints, order: Ints, workers: Workers) -> Iterator[Assignments]:
        """For these `workers` to run."""
        for assignments in self._lowering.assignments(shards, order):
            if self._scales:
                workers.read_computed(self._scales.computed)
                self._scales.make(assignments.key, workers)
            yield assignments


class _ScaleTable:
    """A table of whole tensors of scales, which `copier` can read."""

    def __init__(self, plan: Plan, source: AddressSpace, copier: LoadCopier) -> None:
        self._plan, self._source, self._shards = plan, source, Shards(plan.source)
        self._readings = Readings(plan.source, plan.target)
        space, size = ComputedSpace(plan, self._readings), 0
        self._places: dict[str, ScalePlace] = {}
        for number, reading in enumerate(space.readings):
            for side, cover in ((STORED_SCALE, reading.stored), (WANTED_SCALE, reading.wanted)):
                if cover:
                    if (name := cover.scales.name) not in self._places:
                        matrices = cover.scales.numel // int(cover.grid.scale_strides[0])
                        extent = ints([matrices, *cover.scales.shape[-2:]])
                        self._places[name] = ScalePlace(size, 0 * extent, extent)
                        size += cover.scales.numel
                    space.keep(number, side, cover, self._places[name])
        self._table = copier.allocate(max(size, 1) * DType.f32.size).view(np.float32)
        self.computed = ComputedSource(space, source, self._table.ctypes.data)
        self._made: set[str] = set()
        self._needed = uses_of(plan.target, 0)

    def make(self, tensors: Ints, workers: Workers) -> None:
        """Makes the scales that some tensors of the plan need, if they are not made yet."""
        space, names = self.computed.space, self._plan.tensors
        computed = ints([number for number in np.unique(tensors).tolist() if names[number].name in self._readings.of])
        stored, wanted, readings = dict[str, Cover](), dict[str, Cover](), set[int]()
        for number, first in zip(computed.tolist(), space.reading_of(computed, 0 * computed).tolist(), strict=True):
            group = self._readings.of[names[number].name]
            for covers, cover in ((stored, group[0].stored), (wanted, group[0].wanted)):
                if cover and cover.scales.name not in self._made:
                    covers[cover.scales.name] = cover
            if group[0].wanted and group[0].wanted.scales.name in wanted:
                readings.update(range(first, first + len(group)))
        self._made |= stored.keys() | wanted.keys()

        for uses in _in_runs([(use, name) for name in stored for use in self._readings.held[name]]):
            workers.run(partial(_load, part) for part in in_tasks(self._stored_scales(uses)))
        for cover in stored.values():
            self._refuse_overflow(cover.scales)
        for name in wanted:
            self._scales(name)[:] = 0
        for run in _in_runs([(space.readings[number].use, number) for number in sorted(readings)]):
            held = ((number, use.part.pieces.blocks, self._lowest_shards(use)) for use, number in run)
            reading, blocks = space.whole_reads(held, self._source)
            reads = space.as_assignments(reading, blocks, space.read_dtypes(reading), np.ones(len(reading)))
            workers.run(partial(self._find_maxima, part) for part in in_tasks(reads))
        for name, cover in wanted.items():
            if not np.isfinite(self._scales(name)).all():
                _refuse_to_spoil(cover.scales)
            turn_into_scales(self._scales(name), cover.power_of_two)

    def _refuse_overflow(self, scales: Tensor) -> None:
        """A block's largest magnitude is that of its scale times the largest value, or for a power of two, near it."""
        stored = self._scales(scales.name)
        peak = float(np.max(abs(stored), initial=0, where=np.isfinite(stored))) * float(LARGEST_VALUE)
        for use in self._needed.get(scales.base, ()):
            if use.buffer.dtype in OVERFLOWS_FROM and peak * use.part.scale >= OVERFLOWS_FROM[use.buffer.dtype]:
                message = f"the scales of `{scales.base}` give values up to {peak:g}, too large for {use.buffer.dtype}"
                raise TransferError(message, help="choose a wider dtype")

    def _scales(self, name: str) -> np.ndarray:
        return self._table[self._places[name].start : self._places[name].stop]

    def _lowest_shards(self, use: Use) -> Ints:
        """A shard that has each piece."""
        ranks = ints([ranks[0] for ranks in use.buffer.spread.ranks_by_variant])[use.part.pieces.variant]
        return self._shards.number(np.full_like(ranks, use.number), ranks)

    def _stored_scales(self, uses: list[tuple[Use, str]]) -> Assignments:
        storages = [Storage(use.buffer.dtype, use.part.scale, ()) for use, _ in uses]
        distinct = list(dict.fromkeys([_NEW, *storages]))
        columns = [(use.part.base, self._places[name].start) for use, name in uses]
        owner, _ = expand(ints([len(use.part.pieces.variant) for use, _ in uses]))
        blocks = Blocks.concatenate([use.part.pieces.blocks for use, _ in uses]).only(LOCAL, LOGICAL)
        blocks.offset[:] += ints(columns)[owner]
        blocks.offset[:, 1] = self.computed.table + blocks.offset[:, 1] * DType.f32.size
        blocks.strides[:, 1] *= DType.f32.size
        shards = [np.concatenate([self._lowest_shards(use) for use, _ in uses]), np.full_like(owner, NO_SHARD)]
        read = ints(list(map(distinct.index, storages)))[owner]
        return BlockLowering(distinct, self._source, self._source).assign(blocks, shards, read, 0 * read)

    def _find_maxima(self, reads: Assignments, gatherer: Gatherer, _: object) -> int:
        for reading, loaded in gatherer.loads(reads, Assignments.with_all_spaces):
            copies = self.computed.space.maxima_copies(reading, loaded.blocks, self.computed.table)
            host_engine().bind_blocks(copies, ints([0, len(copies)]), BlockWork.MAXIMA).run(0)
        return 0


def _refuse_to_spoil(scales: Tensor) -> NoReturn:
    assert scales.derived
    raise TransferError(
        f"`{scales.base}` has a NaN or an infinity as {scales.derived.quantization.dtype}, "
        "and quantizing would turn its whole block into NaN",
        help=f"mend the weights, or leave the tensor unquantized with {option('keep_dtype')}",
    )


def _load(assignments: Assignments, gatherer: Gatherer, _: object) -> int:
    for keys, copies in gatherer.loads(assignments):
        LoadCopier().run(keys, copies)
    return 0


def _in_runs(uses: list[tuple[Use, T]]) -> Iterator[list[tuple[Use, T]]]:
    """Runs whose tables of pieces stay small."""
    start = pieces = 0
    for stop, (use, _) in enumerate(uses, 1):
        pieces += len(use.part.pieces.variant)
        if pieces >= ROWS_AT_ONCE or stop == len(uses):
            yield uses[start:stop]
            start, pieces = stop, 0
