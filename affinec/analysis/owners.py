"""Which rank holds each part of a tensor, on a grid of sample elements, from the layout's own pieces."""

import math
from typing import NamedTuple

import numpy as np

from affinec.geometry.blocks import Blocks, sort_axes
from affinec.geometry.columns import Ints, bounds_of, expand, ints, max_by
from affinec.ir.layout import LOGICAL, MAX_PROCESSES, LayoutIR, Shape

_CELLS = 64  # along each side
_MAX_TESTS = 1 << 22  # of a sample against a piece


class OwnerMap(NamedTuple):
    """Grids with a cell for each sample. A tensor is seen as a matrix whose columns are its last axis."""

    rank: Ints  # the lowest that holds the sample, or -1
    holders: Ints  # how many places store it


def _marks(extent: int, cells: int) -> Ints:
    """One index from each of equal parts. Its place in the part varies, or every 8th row could look like all rows."""
    cells = min(extent, cells)
    edges = ints([extent * cell // cells for cell in range(cells + 1)])
    return edges[:-1] + ints(np.arange(cells) * 0.6180339887498949 % 1 * np.diff(edges))


def _samples(shape: Shape, cells: int) -> Ints:
    columns = shape[-1] if shape else 1
    return _marks(math.prod(shape[:-1]), cells)[:, None] * columns + _marks(columns, cells)


def _candidates(blocks: Blocks, samples: Ints) -> tuple[Ints, Ints]:
    """For each piece, the first sample that it spans and how many it does."""
    first = np.searchsorted(samples.reshape(-1), blocks.offset[:, LOGICAL])
    return first, np.searchsorted(samples.reshape(-1), blocks.last(LOGICAL), side="right") - first


def owners_of(layout: LayoutIR, name: str) -> OwnerMap:
    parts, lowest, replicas = [Blocks.empty(2)], [ints([])], [ints([])]
    for buffer in layout.buffers:
        for part in buffer.parts:
            if part.tensor == name:
                counts = np.bincount(buffer.spread.variants)
                leaders = buffer.spread.ranks[np.argsort(buffer.spread.variants, kind="stable")[bounds_of(counts)[:-1]]]
                parts.append(part.pieces.blocks)
                lowest.append(leaders[part.pieces.variant])
                replicas.append(counts[part.pieces.variant])
    blocks, shape, cells = sort_axes(Blocks.concatenate(parts), LOGICAL), layout.tensors[name].shape, _CELLS
    while cells > 1 and _candidates(blocks, _samples(shape, cells))[1].sum() > _MAX_TESTS:
        cells //= 2
    samples = _samples(shape, cells)
    first, counts = _candidates(blocks, samples)
    piece, sample = expand(counts)
    sample += first[piece]
    rest = samples.reshape(-1)[sample] - blocks.offset[piece, LOGICAL]
    for axis in range(blocks.axes):
        stride = blocks.strides[piece, LOGICAL, axis]
        rest -= np.minimum(rest // np.maximum(stride, 1), blocks.shape[piece, axis] - 1) * stride
    piece, sample = piece[rest == 0], sample[rest == 0]
    holders = ints(np.bincount(sample, np.concatenate(replicas)[piece], samples.size))
    rank = MAX_PROCESSES - max_by(sample, MAX_PROCESSES - np.concatenate(lowest)[piece], samples.size)
    return OwnerMap(np.where(holders > 0, rank, -1).reshape(samples.shape), holders.reshape(samples.shape))
