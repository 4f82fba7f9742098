"""Views of memory as plain values, which a trace of a loader is made of."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch

from affinec.check.sweep import find_overlap
from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import ints
from affinec.geometry.meter import Meter
from affinec.geometry.radix import choose_weights, digits_of, to_boxes
from affinec.ir.layout import Shape
from affinec.layouts.builder import merged_axes

MOST_CACHED = 4096
"""Of views, or of results for one. A model has few distinct ones, however many layers it has."""


class Strided(NamedTuple):
    """A view of some memory, in elements of its dtype."""

    offset: int
    shape: Shape
    strides: Shape
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Strided:
        return _shared(tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def repeats_elements(self) -> bool:
        return 0 in self.strides and any(n > 1 and not step for n, step in zip(self.shape, self.strides, strict=True))


@functools.lru_cache(MOST_CACHED)
def _shared(offset: int, shape: Shape, strides: Shape, dtype: torch.dtype) -> Strided:
    return Strided(offset, tuple(shape), strides, dtype)


@functools.lru_cache(64)
def any_overlap(views: tuple[Strided, ...]) -> bool:
    """Whether two of these views of one memory share a byte. None is empty."""
    if len(views) < 2:
        return False
    axes = max(len(view.shape) for view in views)
    # In bytes, as their dtypes may differ: the last axis runs through an element.
    shape = ints([(1,) * (axes - len(view.shape)) + view.shape + (view.dtype.itemsize,) for view in views])
    strides = ints([(0,) * (axes - len(view.shape)) + view.strides + (1,) for view in views])
    strides[:, :-1] *= shape[:, -1:]
    offset = ints([[view.offset] for view in views]) * shape[:, -1:]
    blocks = merge_axes(sort_axes(Blocks(shape, offset, strides[:, None]), 0))
    weights = choose_weights(blocks, 0, int(blocks.last(0).max()) + 1)
    _, boxes = to_boxes(blocks, 0, weights, Meter(subject="a weight"))
    corners = digits_of(boxes.offset[:, 0], weights)
    return find_overlap(corners, corners + boxes.shape) is not None


def through_clone(view: Strided, clone: Strided, source: Strided) -> Strided | None:
    """A view of a clone of `source`, as a view of the same memory as `source`. None if it is no such view."""
    axes = merged_axes(zip(clone.shape, source.strides, clone.strides, strict=True))
    offset, rest, last_index, strides = source.offset, view.offset, [], []
    for _, source_stride, clone_stride in axes:
        index, rest = divmod(rest, clone_stride)
        offset += index * source_stride
        last_index.append(index)
    for size, stride in zip(view.shape, view.strides, strict=True):
        axis = next((axis for axis, (_, _, each) in enumerate(axes) if each <= stride), None)
        if size == 1 or axis is None:
            strides.append(0)
            continue
        step, remainder = divmod(stride, axes[axis][2])
        last_index[axis] += (size - 1) * step
        if remainder or last_index[axis] >= axes[axis][0]:
            return None
        strides.append(step * axes[axis][1])
    return Strided(offset, view.shape, tuple(strides), source.dtype)
