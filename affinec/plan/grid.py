"""A quantized tensor as a stack of matrices, each cut into blocks and its rows into words.

All boxes here have the axes matrix, row and column, as the scheme sees them: the groups and the words lie along the
columns. That is the tensor's own order unless the scheme is transposed. A space "of the tensor" numbers its elements in
its own order, and one "of the values" numbers their words.
"""

from typing import NamedTuple

import numpy as np

from affinec.geometry.blocks import Blocks, narrow
from affinec.geometry.columns import Ints, ceildiv, ints
from affinec.geometry.meter import Meter
from affinec.geometry.radix import digits_of, to_boxes
from affinec.ir.layout import Shape
from affinec.quant.scheme import Scheme

HEAD, BODY, TAIL = range(3)
"""The parts of a run that is cut at multiples of a size: the end of one, whole ones, and the start of another."""


class Boxes(NamedTuple):
    rows: Ints  # of the blocks that they were cut from
    blocks: Blocks
    corner: Ints

    def only(self, chosen: Ints) -> "Boxes":
        return Boxes(self.rows[chosen], self.blocks[chosen], self.corner[chosen])

    def narrowed(self, axis: int, start: Ints, extent: Ints) -> "Boxes":
        corner = self.corner.copy()
        corner[:, axis] += start
        return Boxes(self.rows, narrow(self.blocks, axis, start, extent), corner)

    def cut_at_multiples(self, axis: int, size: int) -> tuple[Ints, "Boxes"]:
        """Returns whether each part is a HEAD, a BODY or a TAIL, and the parts."""
        extent = self.blocks.shape[:, axis]
        head = np.minimum(-self.corner[:, axis] % size, extent)
        tail = (extent - head) % size
        extents = np.column_stack([head, extent - head - tail, tail])
        parent, part = np.nonzero(extents)
        start = (extents.cumsum(axis=1) - extents)[parent, part]
        return part, self.only(parent).narrowed(axis, start, extents[parent, part])

    def within(self, low: Ints, high: Ints) -> "Boxes":
        """What they have in common with one box."""
        start = np.maximum(low - self.corner, 0)
        extent = np.minimum(high - self.corner, self.blocks.shape) - start
        boxes = self.only(kept := np.flatnonzero((extent > 0).all(axis=1)))
        for axis in range(3):
            boxes = boxes.narrowed(axis, start[kept, axis], extent[kept, axis])
        return boxes


def _numbered(blocks: Blocks, space: int, corner: Ints, strides: Ints) -> Blocks:
    """Boxes with other numbers in one space."""
    blocks = Blocks(blocks.shape, blocks.offset.copy(), blocks.strides.copy())
    blocks.offset[:, space], blocks.strides[:, space] = corner @ strides, strides
    return blocks


class Grid(NamedTuple):
    rows: int
    columns: int
    block_rows: int = 1
    block_columns: int = 1
    pack: int = 1  # the elements of a word
    transposed: int = 0

    @staticmethod
    def of(shape: Shape, scheme: Scheme) -> "Grid":
        rows, columns = scheme.oriented(shape)[-2:]
        return Grid(
            rows, columns, min(scheme.block[0], rows), min(scheme.block[1], columns), scheme.pack, scheme.transposed
        )

    @property
    def block(self) -> Ints:
        return ints([1, self.block_rows, self.block_columns])

    @property
    def of_scales(self) -> "Grid":
        return Grid(ceildiv(self.rows, self.block_rows), ceildiv(self.columns, self.block_columns))

    @property
    def of_values(self) -> "Grid":
        return Grid(self.rows, self.columns // self.pack)

    @property
    def strides(self) -> Ints:
        """In the tensor."""
        return ints([self.rows * self.columns, *((1, self.rows) if self.transposed else (self.columns, 1))])

    def boxes(self, blocks: Blocks, space: int, meter: Meter) -> Boxes:
        """Cuts blocks into boxes by a space of the tensor."""
        order = [0, 2, 1] if self.transposed else [0, 1, 2]
        weights = self.strides[order][::-1].tolist()
        rows, boxes = to_boxes(blocks, space, weights, meter)
        corner = digits_of(boxes.offset[:, space], weights)[:, order]
        return Boxes(rows, Blocks(boxes.shape[:, order], boxes.offset, boxes.strides[:, :, order]), corner)

    def tiles(self, blocks: Blocks, space: int, meter: Meter) -> Boxes:
        """Like `boxes`, with five axes: matrix, row of blocks, row, column of blocks, column. Corners count blocks."""
        boxes = self.boxes(blocks, space, meter)
        for axis in (1, 2):
            _, boxes = boxes.cut_at_multiples(axis, int(self.block[axis]))
        (rows, whole, corner), block = boxes, self.block
        shape = by_tile_axes(ceildiv(whole.shape, block), np.minimum(whole.shape, block))
        return Boxes(
            rows, Blocks(shape, whole.offset, by_tile_axes(whole.strides * block, whole.strides)), corner // block
        )

    def in_tensor(self, boxes: Boxes, space: int) -> Blocks:
        """Boxes with a space of the tensor that follows from their corners."""
        return _numbered(boxes.blocks, space, boxes.corner, self.strides)

    def as_words(self, boxes: Boxes, space: int) -> Blocks:
        """Boxes of whole words, with a space of the values. The other spaces have the first element of each word."""
        per_word, blocks = ints([1, 1, self.pack]), boxes.blocks
        words = Blocks(blocks.shape // per_word, blocks.offset, blocks.strides * per_word)
        return _numbered(words, space, boxes.corner // per_word, self.of_values.strides)

    def as_elements(self, blocks: Blocks, space: int, steps: Ints, meter: Meter) -> tuple[Ints, Blocks]:
        """The inverse, for any blocks. `steps` has the strides within a word, by row and space. Returns rows too."""
        rows, words, corner = self.of_values.boxes(blocks, space, meter)
        words = _numbered(words, space, corner, self.strides * ints([1, 1, self.pack]))
        strides = np.concatenate([words.strides, steps[rows, :, None]], axis=2)
        strides[:, space, -1] = self.strides[2]
        return rows, Blocks(np.column_stack([words.shape, np.full_like(rows, self.pack)]), words.offset, strides)


def by_tile_axes(across: Ints, within: Ints) -> Ints:
    """From values for the three axes across blocks and within one, to those for the five axes of `Grid.tiles`."""
    return np.stack([across[..., 0], across[..., 1], within[..., 1], across[..., 2], within[..., 2]], axis=-1)
