"""Which scales some assignments need. Of each computed tensor, that is those of one *band* of rows."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from affinec.engines.table import READ, STORED_SCALE, WANTED_SCALE
from affinec.geometry.columns import Ints, ints, max_by
from affinec.ir.layout import LOGICAL, Tensor
from affinec.ir.plan import Plan
from affinec.lower.assignments import Assignments
from affinec.lower.computed import ComputedSpace
from affinec.lower.spaces import COMPUTED
from affinec.plan.grid import Grid
from affinec.plan.readings import Cover, Readings
from affinec.quant.scheme import Component

_FEW_BLOCKS = 1 << 15
"""A tensor with no more gets all its scales at once."""


class NeededBox(NamedTuple):
    """Some blocks of a tensor, whose scales are one run."""

    readings: slice  # of the tensor
    space: int  # STORED_SCALE or WANTED_SCALE
    cover: Cover
    corner: Ints
    extent: Ints

    @property
    def blocks(self) -> int:
        return int(self.extent.prod())


class _Band(NamedTuple):
    """The rows from `first` to `last`, counted through all matrices of a tensor."""

    first: int
    last: int

    def box_in(self, grid: Grid) -> tuple[Ints, Ints]:
        """The corner and the extent of the blocks that it touches. With several matrices, those are whole."""
        (matrix, row), (last_matrix, last_row) = (divmod(end, _rows_of(grid)) for end in self)
        low, high = row // grid.block_rows, last_row // grid.block_rows + 1
        if grid.transposed or matrix != last_matrix:
            low, high = 0, grid.of_scales.rows
        return ints([matrix, low, 0]), ints([last_matrix + 1 - matrix, high - low, grid.of_scales.columns])

    def widened_to(self, grid: Grid) -> "_Band":
        """To all rows of those blocks."""
        (matrix, low, _), (matrices, count, _) = (each.tolist() for each in self.box_in(grid))
        first, stop = matrix * _rows_of(grid), (matrix + matrices) * _rows_of(grid)
        if grid.transposed or matrices > 1:
            return _Band(first, stop - 1)
        return _Band(first + low * grid.block_rows, min(first + (low + count) * grid.block_rows, stop) - 1)


def _rows_of(grid: Grid) -> int:
    """Of a matrix of the tensor itself."""
    return grid.columns if grid.transposed else grid.rows


def _all_rows(cover: Cover) -> _Band:
    return _Band(0, cover.matrices * _rows_of(cover.grid) - 1)


def _band_of(tensor: Tensor, cover: Cover, first: int, last: int) -> _Band | None:
    """For the elements of a computed tensor from `first` to `last`. Global scales need none."""
    grid, component = cover.grid, tensor.derived.component if tensor.derived else None
    if component == Component.GLOBAL_SCALE:
        return None
    if cover.scales.numel <= _FEW_BLOCKS:
        return _all_rows(cover)
    per_matrix, rows = tensor.numel // cover.matrices, _rows_of(grid)
    if grid.transposed:
        return _Band(first // per_matrix * rows, (last // per_matrix + 1) * rows - 1)
    height = grid.block_rows if component == Component.SCALES else 1
    return _Band(*(end // per_matrix * rows + end % per_matrix // tensor.shape[-1] * height for end in (first, last)))


def needed_boxes(assignments: Assignments, plan: Plan, readings: Readings, space: ComputedSpace) -> list[NeededBox]:
    computed = assignments[assignments.blocks.offset[:, READ] >= COMPUTED]
    planned = space.as_planned(computed.blocks)[1]
    keys, row = np.unique(computed.key, return_inverse=True)
    high = max_by(row, planned.last(LOGICAL), len(keys))
    low = high.copy()
    np.minimum.at(low, row, planned.offset[:, LOGICAL])

    bands: dict[int, tuple[slice, list[_Band | None]]] = {}  # by first reading, which values and scales have in common
    for key, first, last in zip(keys.tolist(), low.tolist(), high.tolist(), strict=True):
        numbers = readings.numbers_of(plan.tensors[key].name)
        _, _, stored, wanted = readings.numbered[numbers.start]
        if cover := wanted or stored:
            bands.setdefault(numbers.start, (numbers, []))[1].append(_band_of(plan.tensors[key], cover, first, last))
    return [box for numbers, found in bands.values() for box in _boxes(readings, numbers, found)]


def _boxes(readings: Readings, numbers: slice, needs: list[_Band | None]) -> Iterator[NeededBox]:
    _, _, stored, wanted = readings.numbered[numbers.start]
    if bands := list(filter(None, needs)):
        band = _Band(min(each.first for each in bands), max(each.last for each in bands))
        if wanted:
            band = band.widened_to(wanted.grid)
            yield NeededBox(numbers, WANTED_SCALE, wanted, *band.box_in(wanted.grid))
        if stored:
            yield NeededBox(numbers, STORED_SCALE, stored, *band.box_in(stored.grid))
    if wanted and None in needs:  # a box of no blocks has the global scales of its matrices
        yield NeededBox(numbers, WANTED_SCALE, wanted, ints([0, 0, 0]), ints([wanted.matrices, 0, 0]))


def boxes_for_peaks(readings: Readings, scales: str) -> Iterator[NeededBox]:
    """Those whose wanted blocks are the whole matrices of a tensor."""
    numbers = readings.numbers_of(scales)
    _, _, stored, wanted = readings.numbered[numbers.start]
    assert wanted
    whole = wanted._replace(grid=wanted.grid._replace(block_rows=wanted.grid.rows, block_columns=wanted.grid.columns))
    for space, cover in ((WANTED_SCALE, whole), (STORED_SCALE, stored)):
        if cover:
            yield NeededBox(numbers, space, cover, *_all_rows(cover).box_in(cover.grid))
