"""The scales of a conversion that quantizes or dequantizes.

They would outgrow memory, since a 4-bit scheme has one for every few values. So the assignments run in parts, each
with a table of just the scales that it needs. A tensor that is quantized is thus read for its maxima and again for its
values; once more if its scales lie far from those in the files, and once more for a global scale.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from affinec.check.holders import uses_of
from affinec.checkpoint.execute.bands import NeededBox, boxes_for_peaks, needed_boxes
from affinec.checkpoint.execute.executor import halves
from affinec.checkpoint.execute.scale_reader import ScaleReader
from affinec.checkpoint.execute.workers import Workers
from affinec.engines.table import STORED_SCALE, WANTED_SCALE, ScaleWork
from affinec.errors import TransferError, option
from affinec.geometry.columns import Ints
from affinec.ir.dtypes import OVERFLOWS_FROM
from affinec.ir.layout import LOGICAL
from affinec.ir.plan import Plan
from affinec.ir.quantization import Derivation
from affinec.lower.assignments import Assignments
from affinec.lower.computed import ComputedSpace
from affinec.lower.gather import ComputedSource, LoadCopier, host_engine
from affinec.lower.plans import PlanLowering
from affinec.lower.scale_table import F32_BYTES, ScaleBox, ScaleTable
from affinec.lower.spaces import AddressSpace
from affinec.plan.readings import Readings

_BOXES_AT_ONCE = 256


class ScaledLowering:
    """A `PlanLowering` for any plan: before it gives assignments, it makes the scales that they need."""

    def __init__(self, plan: Plan, source: AddressSpace, target: AddressSpace, copier: LoadCopier) -> None:
        self._scales = _ScaleMaker(plan, source, target, copier) if plan.computes else None
        self._lowering = PlanLowering(plan, source, target, self._scales.space if self._scales else None)

    def assignments(self, shards: Ints, order: Ints, workers: Workers) -> Iterator[Assignments]:
        """For these `workers` to run, each before the next is asked for."""
        for assignments in self._lowering.assignments(shards, order):
            yield from self._scales.in_parts(assignments, workers) if self._scales else [assignments]


def _fits(boxes: Sequence[NeededBox], workers: Workers) -> bool:
    """A block takes at most 8 bytes, and a table may have those of two windows."""
    return sum(box.blocks for box in boxes) * 8 <= 2 * workers.window


class _ScaleMaker:
    """Makes one table after another, in memory that `copier` can read."""

    def __init__(self, plan: Plan, source: AddressSpace, target: AddressSpace, copier: LoadCopier) -> None:
        self._plan, self._source, self._target, self._copier = plan, source, target, copier
        self._readings = readings = Readings(plan.source, plan.target)
        self.space, self._needed = ComputedSpace(plan, readings), uses_of(plan.target, 0)
        self._reader = ScaleReader(plan.source, source, readings, self.space)
        self._memory = copier.allocate(1)
        self._peaks = np.zeros(readings.peak_count, np.float32)
        self._unread: dict[int, list[str]] = {}  # by peak that is not found yet: the scales that share it
        for name, peak in readings.peaks.items():
            self._unread.setdefault(peak, []).append(name)

    def in_parts(self, assignments: Assignments, workers: Workers) -> Iterator[Assignments]:
        boxes = needed_boxes(assignments, self._plan, self._readings, self.space)
        # Halving need not narrow a band, as where the rows of a target take turns between two ends of a tensor.
        is_small = len(np.unique(assignments.key)) == 1 and assignments.blocks.sizes.sum() <= workers.window // 64
        parts = [] if is_small or _fits(boxes, workers) else halves(assignments, self._target)
        if len(parts) > 1:
            for part in parts:
                yield from self.in_parts(part, workers)
        else:
            self._find_peaks(boxes, workers)
            self._make_scales(self._table_with_maxima(boxes, workers))
            yield assignments

    def _floats(self, start: int, count: int) -> NDArray[np.float32]:
        return self._memory[start : start + count * F32_BYTES].view(np.float32)

    def _find_peaks(self, boxes: Sequence[NeededBox], workers: Workers) -> None:
        """A global scale needs all of its matrix, and of those that are fused with it."""
        peaks = (self._readings.peaks.get(box.cover.scales.name, -1) for box in boxes)
        batches: list[list[NeededBox]] = []
        for name in (name for peak in peaks for name in self._unread.pop(peak, ())):
            if not batches or len(batches[-1]) > _BOXES_AT_ONCE or not _fits(batches[-1], workers):
                batches.append([])
            batches[-1] += boxes_for_peaks(self._readings, name)
        for batch in batches:
            for box in self._table_with_maxima(batch, workers).boxes[WANTED_SCALE]:
                shared = self._peaks[self._readings.peaks[box.cover.scales.name] :][: box.blocks]
                np.maximum(shared, self._floats(box.factors, box.blocks), out=shared)

    def _table_with_maxima(self, boxes: Sequence[NeededBox], workers: Workers) -> ScaleTable:
        table, numbered = ScaleTable(self._readings, LOGICAL), self._readings.numbered
        shares: list[tuple[int, ScaleBox]] = []  # each reading that has a share in a wanted box
        for needed in boxes:
            if (box := table.add_box(*needed)).blocks and needed.space == WANTED_SCALE:
                shares += [(number, box) for number in range(needed.readings.start, needed.readings.stop)]
        gathered = {number: words for number, _ in shares if (words := numbered[number].words.gathered)}
        for number, words in gathered.items():
            table.add_gathered(number, 0, int(words.bounds[-1]))

        if len(self._memory) < table.nbytes:
            self._memory = self._copier.allocate(table.nbytes)
        self._memory[: table.nbytes], table.address = 0, self._memory.ctypes.data
        workers.read_computed(ComputedSource(self.space, self._source, table))
        if gathered:
            self._reader.gather_words(table, list(gathered), workers)
        self._reader.load_stored(table, workers)
        self._reader.find_maxima(table, shares, workers)
        for box in table.boxes[STORED_SCALE]:
            self._refuse_overflow(box)
        for box in table.boxes[WANTED_SCALE]:
            self._refuse_to_spoil(box)
        return table

    def _make_scales(self, table: ScaleTable) -> None:
        for shape, start in table.shapes.items():
            self._memory[start:].view(np.int64)[: len(shape)] = shape
        self._floats(table.peaks, len(self._peaks))[:] = self._peaks
        scales = host_engine().bind_scales(*table.scale_runs())
        scales.run(ScaleWork.GLOBAL)
        scales.run(ScaleWork.BLOCKS)

    def _refuse_overflow(self, box: ScaleBox) -> None:
        """A block's largest magnitude is its factor times the largest code, or for a power of two, near that."""
        factors, name = abs(self._floats(box.factors, box.blocks)), box.cover.scales.base
        peak = float(factors.max(initial=0, where=np.isfinite(factors))) * box.cover.quantization.scheme.codes.largest
        for use in self._needed.get(name, ()):
            if use.buffer.dtype in OVERFLOWS_FROM and peak * use.part.scale >= OVERFLOWS_FROM[use.buffer.dtype]:
                message = f"the scales of `{name}` give values up to {peak:g}, too large for {use.buffer.dtype}"
                raise TransferError(message, help="choose a wider dtype")

    def _refuse_to_spoil(self, box: ScaleBox) -> None:
        if not np.isfinite(self._floats(box.factors, box.blocks).max(initial=0)):
            assert box.cover.scales.derived
            raise spoilt_block(box.cover.scales.derived)


def spoilt_block(scales: Derivation) -> TransferError:
    return TransferError(
        f"`{scales.of}` has a NaN or an infinity as {scales.quantization.dtype}, "
        "and quantizing would turn its whole block into NaN",
        help=f"mend the weights, or leave the tensor unquantized with {option('keep_dtype')}",
    )
