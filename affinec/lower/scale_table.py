"""The memory that quantizing and dequantizing need: for each block its f32 factor, and its scale as it is stored.

    peaks        the largest magnitude of each matrix that has a global scale. Fused tensors share theirs
    boxes        the factors, scales and global scales of some blocks. New factors begin as the blocks' maxima
    the rest     gathered words, and the tensors that hold a shape

This lays it out, and makes the records that work on it. Its owner has the memory, and runs them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.engines.table import SCALE_RUN, STORED_SCALE, WANTED_SCALE, ZERO, BlockCopies, Copies, ScaleWork
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, bounds_of, ceildiv, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOGICAL
from affinec.plan.grid import Grid
from affinec.plan.readings import Cover, Readings
from affinec.quant.scheme import Component

F32_BYTES = DType.f32.size
_ALIGNMENT = 16

COLUMN_OF = {component: column for column, component in enumerate(Component)}


class ScaleBox(NamedTuple):
    """Some of a tensor's blocks. The last three are where its arrays start in the table."""

    cover: Cover
    corner: Ints
    extent: Ints
    factors: int
    scales: int
    global_scales: int

    @property
    def blocks(self) -> int:
        return int(self.extent.prod())

    @property
    def has_global(self) -> bool:
        return Component.GLOBAL_SCALE in self.cover.components

    def place_of(self, component: Component) -> tuple[int, int, DType]:
        """The start, the count and the dtype of its scales or of its global ones."""
        dtype = self.cover.components[component].dtype
        assert dtype is not None
        is_global = component == Component.GLOBAL_SCALE
        return (self.global_scales, int(self.extent[0]), dtype) if is_global else (self.scales, self.blocks, dtype)


class ScaleTable:
    """The arrays are by reading, and say where in the table it finds what it needs."""

    def __init__(self, readings: Readings, numbering: int) -> None:
        """`numbering` is the space of a plan's member that numbers its scales in a box: LOCAL, or else LOGICAL."""
        count = len(readings.numbered)
        self._readings, self.numbering = readings, numbering
        self.address = 0
        """Its owner sets it, once all is added."""
        self.nbytes = 0
        self.peaks = self.take(readings.peak_count * F32_BYTES)
        self.boxes: dict[int, list[ScaleBox]] = {STORED_SCALE: [], WANTED_SCALE: []}
        self.grids = np.zeros((count, 2, len(Grid._fields)), np.int64)  # for the stored and for the wanted scales
        self.factors = np.zeros((count, 2, 4), np.int64)  # likewise: the place of block (0, 0, 0), and the strides
        self.components = np.zeros((count, len(Component)), np.int64)  # the place of element 0 of each
        self.gathered = np.zeros(count, np.int64)  # the place of element 0 of the gathered words
        self.shapes = {shape: self.take(len(shape) * DType.i64.size) for shape in readings.shapes}
        """The place of each, which the owner writes."""
        for shape, numbers in readings.shapes.items():
            self.components[numbers, COLUMN_OF[Component.SHAPE]] = self.shapes[shape]

    def take(self, nbytes: int) -> int:
        start, self.nbytes = self.nbytes, self.nbytes + ceildiv(nbytes, _ALIGNMENT) * _ALIGNMENT
        return start

    def add_box(self, readings: int | slice, space: int, cover: Cover, corner: Ints, extent: Ints) -> ScaleBox:
        """For STORED_SCALE or WANTED_SCALE. With LOGICAL numbering, the box must be one run of the scales."""
        assert cover.scales.dtype is not None
        (matrices, rows, columns), width = extent.tolist(), cover.scales.dtype.size
        sizes = matrices * rows * columns * F32_BYTES, matrices * rows * columns * width, matrices * F32_BYTES
        box = ScaleBox(cover, corner, extent, *map(self.take, sizes))
        self.boxes[space].append(box)
        strides, first = ints([rows * columns, columns, 1]) * F32_BYTES, corner * (self.numbering == LOGICAL)
        if box.blocks:
            self.grids[readings, space - STORED_SCALE] = cover.grid
            self.factors[readings, space - STORED_SCALE] = box.factors - corner @ strides, *strides
        if space == WANTED_SCALE and box.blocks:
            skipped = first @ cover.grid.of_scales.strides
            self.components[readings, COLUMN_OF[Component.SCALES]] = box.scales - skipped * width
        if space == WANTED_SCALE:
            self.components[readings, COLUMN_OF[Component.GLOBAL_SCALE]] = box.global_scales - first[0] * F32_BYTES
        return box

    def add_gathered(self, reading: int, start: int, stop: int) -> int:
        """Room for a stretch of a reading's gathered words. Returns its place."""
        width = self._readings.numbered[reading].dtype.size
        place = self.take((stop - start) * width)
        self.gathered[reading] = place - start * width
        return place

    def clearing_maxima(self) -> Copies:
        runs = [(self.peaks, self._readings.peak_count)]
        runs += [(box.factors, box.blocks) for box in self.boxes[WANTED_SCALE]]
        start, count = ints([run for run in runs if run[1]]).reshape(-1, 2).T
        blocks = Blocks(count[:, None], self.address + start[:, None], np.full((len(count), 1, 1), F32_BYTES))
        return Copies.of(blocks.only(0, 0), ZERO, DType.f32)

    def finding_peaks(self) -> BlockCopies:
        """Raises the peaks to the maxima of the blocks."""
        boxes = [box for box in self.boxes[WANTED_SCALE] if box.has_global]
        return self.finding_largest(boxes, ints([self._first_peak(box) for box in boxes]), F32_BYTES)

    def finding_largest(self, boxes: list[ScaleBox], places: Ints, step: int) -> BlockCopies:
        """Raises an f32 for each box to its largest factor. Each matrix has its own, `step` bytes on from the last."""
        extent = ints([box.extent for box in boxes]).reshape(-1, 3)
        shape = np.column_stack([extent[:, 0], extent[:, 1] * extent[:, 2]])
        strides = np.zeros((len(boxes), 2, 2), np.int64)
        strides[:, 0, 0], strides[:, 0, 1], strides[:, 1, 0] = shape[:, 1] * F32_BYTES, F32_BYTES, step
        offset = self.address + np.column_stack([ints([box.factors for box in boxes]), places])
        return BlockCopies.for_maxima(Blocks(shape, offset, strides)[np.flatnonzero(shape.prod(axis=1))], DType.f32)

    def _first_peak(self, box: ScaleBox) -> int:
        return self.peaks + (self._readings.peaks[box.cover.scales.name] + int(box.corner[0])) * F32_BYTES

    def scale_runs(self) -> tuple[NDArray[Any], Ints]:
        """The records of `Engine.bind_scales`, with a step for each `ScaleWork`."""
        by_work: list[list[tuple[int, ...]]] = [[] for _ in ScaleWork]
        for space, work in ((WANTED_SCALE, ScaleWork.BLOCKS), (STORED_SCALE, ScaleWork.STORED)):
            for box in self.boxes[space]:
                for run in self._runs(box, work):
                    by_work[run[0]].append(run)
        runs = np.array([run for some in by_work for run in some], SCALE_RUN)
        for field in ("read", "scales", "factors", "global_scale"):
            runs[field] += self.address
        return runs, bounds_of(list(map(len, by_work)))

    def _runs(self, box: ScaleBox, work: ScaleWork) -> Iterator[tuple[int, ...]]:
        """A box with global scales has a run for each matrix, since a run has only one."""
        scheme, dtype = box.cover.quantization
        kind = scheme.rule, scheme.codes, dtype if dtype.size == 2 else DType.f32
        _, _, scale_type = box.place_of(Component.SCALES)
        runs = int(box.extent[0]) if box.has_global else 1
        for run in range(runs):
            count, global_scale = box.blocks // runs, box.global_scales + run * F32_BYTES
            factors, scales = box.factors + run * count * F32_BYTES, box.scales + run * count * scale_type.size
            if box.has_global and work == ScaleWork.BLOCKS:
                yield ScaleWork.GLOBAL, *kind, DType.f32, 1, self._first_peak(box) + run * F32_BYTES, global_scale, 0, 0
            read = factors if work == ScaleWork.BLOCKS else scales  # new factors begin as the maxima
            yield work, *kind, scale_type, count, read, scales, factors, global_scale
