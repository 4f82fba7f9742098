"""Proves that every buffer of a layout is filled exactly once."""

import math
from collections.abc import Hashable
from dataclasses import replace
from operator import attrgetter
from typing import NoReturn

import numpy as np

from affinec.check.sweep import find_gap, find_overlap
from affinec.check.witness import describe_box, describe_ranks
from affinec.errors import InvalidMapError, labelled
from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import ints, sum_by
from affinec.geometry.meter import Meter
from affinec.geometry.radix import choose_weights, digits_of, to_boxes
from affinec.ir.layout import LOCAL, Buffer, LayoutIR

_PLACE = attrgetter("pieces.key", "base")


def distinct_buffers(layout: LayoutIR) -> LayoutIR:
    """The layout with only the first buffer of each geometry, and no list of tensors."""
    first: dict[Hashable, Buffer] = {}
    for buffer in layout.example_buffers:
        first.setdefault((id(buffer.shapes), buffer.padding and buffer.padding.key, *map(_PLACE, buffer.parts)), buffer)
    return replace(layout, tensors={}, buffers=tuple(first.values()))


def check_fill(layout: LayoutIR, meter: Meter) -> None:
    for buffer in layout.buffers:
        meter.subject = f"buffer `{buffer.name}`"
        _check_buffer(layout, buffer, meter)


def _check_buffer(layout: LayoutIR, buffer: Buffer, meter: Meter) -> None:
    def fail(variant: int, problem: str, help: str = "") -> NoReturn:
        ranks = describe_ranks(buffer.spread.ranks_by_variant[variant])
        raise InvalidMapError(f"{problem} on {ranks} of layout `{layout.name}`", labelled(buffer.span), help)

    placed = [(part.pieces, part.base) for part in buffer.parts] + ([(buffer.padding, 0)] if buffer.padding else [])
    joined = Blocks.concatenate([Blocks.empty(2), *(pieces.blocks for pieces, _ in placed)]).only(LOCAL)
    joined.offset[:, 0] += ints([base for _, base in placed]).repeat([len(pieces.variant) for pieces, _ in placed])
    blocks = merge_axes(sort_axes(joined, 0))
    variants = np.concatenate([ints([]), *(pieces.variant for pieces, _ in placed)])
    sizes = ints([math.prod(shape) for shape in buffer.shapes])

    outside = np.flatnonzero((blocks.offset[:, 0] < 0) | (blocks.last(0) >= sizes[variants]))
    if len(outside):
        variant = int(variants[outside[0]])
        reach = f"element {blocks.last(0)[outside[0]]} of `{buffer.name}`, which has {sizes[variant]} elements"
        fail(variant, f"a piece reaches {reach}")
    repeats = np.flatnonzero(((blocks.strides[:, 0] == 0) & (blocks.shape > 1)).any(axis=1))
    if len(repeats):
        fail(int(variants[repeats[0]]), f"a piece with stride 0 fills the same element of `{buffer.name}` twice")

    weights = choose_weights(blocks, 0, int(sizes.max(initial=0)))
    rows, boxes = to_boxes(blocks, 0, weights, meter)
    lo = digits_of(boxes.offset[:, 0], weights)
    hi, variants = lo + boxes.shape, variants[rows]
    overlap = find_overlap(lo, hi, meter, variants)
    if overlap:
        variant, pair = int(variants[overlap[0]]), list(overlap)
        place = describe_box(buffer.name, buffer.shapes[variant], lo[pair].max(0), hi[pair].min(0), weights)
        fail(variant, f"two pieces fill {place}", "each element of a buffer belongs to exactly one piece")

    # Disjoint pieces within bounds fill a buffer just when their sizes add up to it.
    short = np.flatnonzero(sum_by(variants, boxes.sizes, len(sizes)) != sizes)
    if len(short):
        variant = int(short[0])
        size, mine = int(sizes[variant]), variants == variant
        outermost = size // weights[-1] + 1
        extents = digits_of(ints([outermost * weights[-1] - 1]), weights)[0] + 1
        beyond = Blocks(ints([[outermost * weights[-1] - size]]), ints([[size]]), ints([[[1]]]))
        _, beyond = to_boxes(beyond, 0, weights, meter)
        beyond_lo = digits_of(beyond.offset[:, 0], weights)
        gap = find_gap(np.vstack([lo[mine], beyond_lo]), np.vstack([hi[mine], beyond_lo + beyond.shape]), extents)
        assert gap is not None
        fail(variant, f"no piece fills {describe_box(buffer.name, buffer.shapes[variant], *gap, weights)}")
