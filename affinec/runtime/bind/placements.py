"""Holds the placements of a DTensor against what the layout says of its buffer."""

import math
from collections.abc import Hashable
from itertools import permutations
from typing import Any

import numpy as np

from affinec.cluster.torch_private import dtensor_spec, placement_key
from affinec.ir.layout import LOGICAL, Buffer, LayoutIR, Part
from affinec.layouts.builder import merged_axes, row_major
from affinec.layouts.dtensor.placements import held_runs, possible_cuts
from affinec.layouts.dtensor.values import Placed, mesh_coordinate, placed_as

_MOST_AXES = 5  # whose orders are all tried


class PlacementCheck:
    """For the buffers of one rank. A model has few kinds of tensors, so each kind is judged once."""

    def __init__(self, layout: LayoutIR, rank: int) -> None:
        self._layout, self._rank = layout, rank
        self._faults: dict[Hashable, str | None] = {}

    def fault(self, value: Any, buffer: Buffer, variant: int) -> str | None:
        """The value's local shape is that of the buffer."""
        if dtensor_spec(value) is None or 0 in buffer.shapes[variant] or not buffer.parts:
            return None
        part = buffer.parts[0]
        whole = self._layout.tensors[part.tensor].shape if len(buffer.parts) == 1 else None
        key = placement_key(value), part[1:], variant, whole
        if key not in self._faults:
            placed = placed_as(buffer.name, value)
            assert placed
            fault = self._addend_fault(placed, part)
            if not fault and whole is not None:
                fault = _box_fault(placed, whole, part, variant, buffer.shapes[variant])
            self._faults[key] = fault and f"is a DTensor placed as {list(value.placements)}, {fault}"
        return self._faults[key]

    def _addend_fault(self, placed: Placed, part: Part) -> str | None:
        mesh = [size for _, size in self._layout.mesh]
        count, index = _addend(placed.mesh.shape, placed.mesh.get_coordinate(), placed.partial)
        wanted_count, wanted_index = _addend(mesh, np.unravel_index(self._rank, mesh), part.partial)
        if (count, index) != (wanted_count, wanted_index):
            return (
                f"so it is {_addend_text(count, index)}, but the layout has {_addend_text(wanted_count, wanted_index)}"
            )
        if placed.scale != 1 and part.scale == 1:
            return "so its addends are to be averaged, but the layout sums them"
        return None


def _addend(mesh: Any, coordinate: Any, axes: tuple[int, ...]) -> tuple[int, int]:
    """How many addends lie along these axes, and which of them is at the coordinate."""
    sizes = tuple(mesh[axis] for axis in axes)
    index = sum(int(coordinate[axis]) * stride for axis, stride in zip(axes, row_major(sizes), strict=True))
    return math.prod(sizes), index


def _addend_text(count: int, index: int) -> str:
    return f"addend {index} of {count}" if count > 1 else "no addend"


def _box_fault(placed: Placed, whole: tuple[int, ...], part: Part, variant: int, shape: tuple[int, ...]) -> str | None:
    """Where the layout has a box of the tensor, maybe transposed, the DTensor must hold that very box.

    Any other buffer may be a shard of a tensor that the layout does not know, such as a fused or a permuted one.
    """
    pieces, orders = part.pieces.of(variant), permutations(range(len(whole)))
    if len(pieces) != 1 or len(whole) != len(shape) or len(whole) > _MOST_AXES:
        return None
    axes = merged_axes(zip(*(each[0].tolist() for each in (pieces.shape, *pieces.strides.swapaxes(0, 1))), strict=True))
    for order in orders:
        strides = [row_major(whole)[axis] for axis in order]
        same_shape = placed.shape == tuple(whole[axis] for axis in order)
        if same_shape and axes == merged_axes(zip(shape, strides, row_major(shape), strict=True)):
            corner = np.unravel_index(pieces.offset[0, LOGICAL], whole)
            box = tuple(((int(corner[axis]), size),) for axis, size in zip(order, shape, strict=True))
            mesh, coordinate = tuple(placed.mesh.shape), mesh_coordinate(placed.mesh)
            held = [
                held_runs(placed.shape, c, mesh, coordinate) for c in possible_cuts(placed.shape, placed.cuts, mesh)
            ]
            return None if box in held else f"so it holds {_text(held[0])}, but the layout has {_text(box)}"
    return None


def _text(runs: Any) -> str:
    return "[" + ", ".join(" and ".join(f"{at}:{at + size}" for at, size in axis) for axis in runs) + "]"
