"""Finds who can compute each packed word. That takes all of its elements, at one step from each other in one buffer.

Where a shard cuts a word, the rank that has its first element *gathers* the word into memory of its own before the
transfer, and computes it from there. Columns 0 to 18 and 19 to 31 of a row, in words of 8, give

    rank 0: words 0 and 1 from its buffer, and word 2 gathered        rank 1: word 3 from its buffer

Here the LOCAL space counts elements even in a buffer of packed values: word n of 8 has the elements from 8 * n.
"""

from typing import NamedTuple

import numpy as np

from affinec.geometry.blocks import Blocks, dense_strides, merge_axes
from affinec.geometry.columns import Ints, bounds_of, order_by, sum_by
from affinec.geometry.meter import Meter
from affinec.ir.layout import LOCAL, LOGICAL, Pieces
from affinec.plan.grid import BODY, TAIL, Boxes, Grid


class GatheredWords(NamedTuple):
    pieces: Pieces  # of the tensor that the source holds, in a flat buffer for each variant
    bounds: Ints  # of those buffers, if they lie end to end. The LOCAL space of the elements has them so


class WholeWords(NamedTuple):
    """Some of what one part of a source has, in a form that can be computed from."""

    elements: Pieces  # of the tensor
    given: Pieces  # of the tensor that is computed. A word has the LOCAL address of its first element
    step: int = 1  # from one element of such a word to the next
    gathered: GatheredWords | None = None  # if the elements are not read from the part itself


def unpacked(values: Pieces, grid: Grid, meter: Meter) -> Pieces:
    """Pieces of quantized values, as pieces of their tensor."""
    if grid.pack == 1:
        return values
    per_word, blocks = np.array([1, grid.pack]), values.blocks
    in_elements = Blocks(blocks.shape, blocks.offset * per_word, blocks.strides * per_word[:, None])
    rows, elements = grid.as_elements(in_elements, LOGICAL, np.ones_like(blocks.offset), meter)
    return Pieces(values.variant[rows], merge_axes(elements))


def whole_words(elements: Pieces, variants: int, grid: Grid, stored: Grid | None, meter: Meter) -> list[WholeWords]:
    """`grid` is that of the values to compute, and `stored` that of the source's, if it has packed ones."""
    if grid.pack == 1:
        return [WholeWords(elements, elements)]

    def in_place(boxes: Boxes, step: int) -> WholeWords:
        variant = elements.variant[boxes.rows]
        return WholeWords(Pieces(variant, boxes.blocks), Pieces(variant, grid.as_words(boxes, LOGICAL)), step)

    part, boxes = grid.boxes(elements.blocks, LOGICAL, meter).cut_at_multiples(2, grid.pack)
    whole, steps = part == BODY, boxes.blocks.strides[:, LOCAL, 2]
    found = [in_place(boxes.only(whole & (steps == step)), step) for step in np.unique(steps[whole]).tolist()]
    if (part == TAIL).any():
        starts = boxes.only(part == TAIL)
        starts = starts.only(order_by(elements.variant[starts.rows]))
        cut, gathered = _gathered(starts, elements.variant[starts.rows], variants, grid, stored)
        found.append(in_place(cut, 1)._replace(gathered=gathered))
    return found


def _gathered(
    starts: Boxes, variant: Ints, variants: int, grid: Grid, stored: Grid | None
) -> tuple[Boxes, GatheredWords]:
    """Widens the starts of cut words to whole words, which lie end to end."""
    shape = starts.blocks.shape.copy()
    shape[:, 2] = grid.pack
    sizes = shape.prod(axis=1)
    dense = Blocks(shape, np.tile(bounds_of(sizes)[:-1, None], 2), np.stack([dense_strides(shape)] * 2, axis=1))
    words = starts._replace(blocks=grid.in_tensor(starts._replace(blocks=dense), LOGICAL))

    held, pack = (stored.as_words(words, LOGICAL), stored.pack) if stored else (words.blocks, 1)
    bounds, per_word = bounds_of(sum_by(variant, sizes, variants)) // pack, np.array([1, pack])
    held = Blocks(held.shape, held.offset // per_word, held.strides // per_word[:, None])
    held.offset[:, LOCAL] -= bounds[variant]
    return words, GatheredWords(Pieces(variant, held), bounds)
