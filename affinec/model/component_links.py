"""Carries a map between tensors over to their quantized components, so that stacked experts pair with separate ones."""

import math
from collections.abc import Sequence

from affinec.errors import InvalidMapError
from affinec.ir.layout import Shape
from affinec.layouts.builder import Axes, merged_axes
from affinec.quant.scheme import Component, Scheme

Link = tuple[int, int, int, Axes]
"""The slot of a tensor, an offset in it, an offset in the tensor that has the link, and nested axes."""


def component_links(
    name: str, shape: Shape, links: tuple[Link, ...], linked: Sequence[Shape], scheme: Scheme, component: Component
) -> tuple[Link, ...]:
    """`linked` has the shape of the tensor in each slot. Each link must be a run of whole rows of blocks."""
    if links == ((0, 0, 0, merged_axes([(math.prod(shape), 1, 1)])),) and linked[0] == shape:
        return ((0, 0, 0, merged_axes([(math.prod(scheme.shape_of(component, shape)), 1, 1)])),)
    refusal = InvalidMapError(
        f"`{name}` is quantized ({scheme.label}), and its scales cannot be cut or joined as the other side has it",
        help="give both sides the same tensors, or leave one of them unquantized",
    )

    def place(index: int, of: Shape) -> int:
        matrix, row = divmod(index // of[-1], of[-2])
        if index % of[-1] or row % scheme.block[0]:
            raise refusal
        rows, columns = scheme.shape_of(component, of)[-2:]
        return (matrix * rows + (row // scheme.block[0] if component == Component.SCALES else row)) * columns

    found = []
    for slot, offset, at, axes in links:
        is_run = len(axes) == 1 and axes[0][1:] == (1, 1) and linked[slot][-1:] == shape[-1:] and len(linked[slot]) > 1
        if not is_run or scheme.transposed or component not in (Component.VALUES, Component.SCALES):
            raise refusal
        start, new_start = place(at, shape), place(offset, linked[slot])
        count = place(at + axes[0][0], shape) - start
        if count != place(offset + axes[0][0], linked[slot]) - new_start:
            raise refusal
        found.append((slot, new_start, start, merged_axes([(count, 1, 1)])))
    return tuple(found)
