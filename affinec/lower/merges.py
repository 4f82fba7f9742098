"""Lowers blocks of adapted weights to the records that an engine merges. Live shards and files both come here.

A merged weight is nowhere in memory. Its shard gets made-up addresses, so that messages, windows and checksums
cut it like any other, and only what is about to be read is merged.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.engines.table import MERGE, READ, WRITE
from affinec.geometry.blocks import Blocks, limit_axes
from affinec.geometry.columns import Ints, distinct, ints
from affinec.geometry.meter import Meter
from affinec.geometry.radix import digits_of, to_boxes

MERGED = 1 << 59
"""The addresses of live merged shards start here, and end before `COMPUTED`."""

IN_WEIGHT = 2
"""The space of a block, after READ and WRITE, that numbers the elements of its stack of matrices."""

_MANY_BOXES = 1 << 26

SQUARE_PLACES = (2.0**-20, 2.0**-50, 2.0**-80)
"""A square is split into a multiple of each. Sums of such multiples are exact in f64, for norms below 2**16."""


class Factors(NamedTuple):
    """What is merged into a stack of matrices. The last five are addresses of contiguous arrays."""

    rows: int
    columns: int
    rank: int  # of all its adapters together
    left: int  # f32 [matrix, rank, row]
    right: int  # f32 [matrix, rank, column]
    scales: int  # f64 [rank]
    row_gains: int  # f64 [row]
    column_gains: int  # f64 [column]


def merge_records(blocks: Blocks, dtypes: Ints, owners: Ints, factors: Sequence[Factors]) -> tuple[Ints, NDArray[Any]]:
    """Block i has the `dtypes[i]`, and is of the weight with `factors[owners[i]]`. Returns each record's block too."""
    table = ints(factors).reshape(-1, len(Factors._fields))[owners]
    kinds, examples = distinct(table[:, 0], table[:, 1])
    parents, parts, corners = [ints([])], [Blocks.empty(3).widened(2)], [np.zeros((0, 3), np.int64)]
    for kind, (rows, columns) in enumerate(table[examples, :2].tolist()):
        chosen, weights = np.flatnonzero(kinds == kind), [1, columns, rows * columns]
        block, boxes = to_boxes(blocks[chosen], IN_WEIGHT, weights, Meter(max_pieces=_MANY_BOXES, subject="merging"))
        box, matrices = limit_axes(boxes, 2)
        parents.append(chosen[block[box]])
        parts.append(matrices)
        corners.append(digits_of(matrices.offset[:, IN_WEIGHT], weights))
    order = np.argsort(np.concatenate(parents), kind="stable")
    parent, boxes = np.concatenate(parents)[order], Blocks.concatenate(parts)[order]
    return parent, _records(boxes, np.concatenate(corners)[order], dtypes[parent], table[parent])


def _records(boxes: Blocks, corners: Ints, dtypes: Ints, factors: Ints) -> NDArray[Any]:
    matrix, row, column = corners.T
    rows, columns, rank, left, right, scales, row_gains, column_gains = factors.T
    records = np.zeros(len(boxes), MERGE)
    for space, name in ((READ, "read"), (WRITE, "write")):
        records[name], records[f"{name}_type"] = boxes.offset[:, space], dtypes[:, space]
        records[f"{name}_row"], records[f"{name}_column"] = boxes.strides[:, space].T
    records["rows"], records["columns"] = boxes.shape.T
    records["rank"], records["scales"] = rank, scales
    records["left"], records["left_step"] = left + (matrix * rank * rows + row) * 4, rows * 4
    records["right"], records["right_step"] = right + (matrix * rank * columns + column) * 4, columns * 4
    records["row_gains"], records["column_gains"] = row_gains + row * 8, column_gains + column * 8
    return records


def square_sums(values: Any, axis: int) -> Iterator[Any]:
    """For DoRA's norms: the sums of squares of an f64 array or tensor, one for each of `SQUARE_PLACES`.

    They are exact, so the sums of tiles and of shards may be added in any order.
    """
    rest = values * values
    for place in SQUARE_PLACES:
        anchor = 1.5 * 2**52 * place  # its last place is `place`, so adding it rounds to that
        part = rest + anchor
        part -= anchor
        rest -= part
        yield part.sum(axis)


def dora_gains(magnitudes: NDArray[Any], sums: NDArray[np.float64]) -> NDArray[np.float64]:
    """What gives each row or column its magnitude, from the `square_sums` of the whole weight."""
    with np.errstate(all="ignore"):  # a norm of zero gives NaN in the model too
        return magnitudes.reshape(-1) / np.sqrt(sums[0] + (sums[1] + sums[2]))
