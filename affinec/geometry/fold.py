"""Folds many blocks into few: neighbours join, and runs at a constant step become one more axis."""

import numpy as np

from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import Bools, Ints, are_distinct, changes, offsets_within, order_by, sort_key
from affinec.geometry.meter import Meter

_MAX_STACKED_AXES = 4


def fold(blocks: Blocks, key: Ints, weights: list[int], meter: Meter) -> tuple[Ints, Blocks]:
    """Folds blocks of equal `key`, which are disjoint boxes in the digits `weights` of their first space.

    Every element keeps its address in every space. Returns for each result the row of one block in it, and the results.
    """
    rows = np.arange(len(blocks))
    if are_distinct(key):
        return rows, merge_axes(blocks)
    # While the axes still line up with the digits, undo the cuts that the sweep made.
    for level, weight in enumerate(weights if len(weights) > 1 else ()):
        kept, blocks = _join(blocks, key[rows], blocks.axes - 1 - level, meter, weight)
        rows = rows[kept]
    while True:
        before = len(blocks)
        blocks = merge_axes(sort_axes(blocks, 0))
        if are_distinct(key[rows]):
            return rows, blocks
        blocks = blocks.widened(min(blocks.axes + 1, _MAX_STACKED_AXES))
        for axis in range(blocks.axes - 1, -1, -1):
            kept, blocks = _join(blocks, key[rows], axis, meter)
            rows = rows[kept]
        # Among many unrelated blocks a few join by chance in every pass, and another would cost more than it saves.
        if before - len(blocks) <= before // 256:
            return rows, merge_axes(blocks)


def stack_runs(blocks: Blocks, key: Ints, shortest: int, meter: Meter) -> tuple[Ints, Blocks]:
    """Makes one block, with one more axis, of each long run of neighbours that differ by a constant, rising step.

    Unlike `fold` it sorts nothing and takes any blocks. Returns the first row of each result, and the results.
    """
    meter.compare(len(blocks), "folding")
    # Link i is between block i and block i + 1.
    linked = ~changes(key, *blocks.shape.T, *(column for space in blocks.strides.T for column in space))[1:]
    run_starts = changes(linked)
    for offset in blocks.offset.T:
        step = np.diff(offset)
        linked &= step > 0
        run_starts |= changes(step)
    starts = np.flatnonzero(run_starts)
    lengths = np.diff(starts, append=len(linked))
    inside = np.repeat(linked[starts] & (lengths >= shortest - 1), lengths)
    inside[starts[1:]] &= ~inside[starts[1:] - 1]  # a block that ends one run cannot also start the next
    if not inside.any():
        return np.arange(len(blocks)), blocks
    rows = np.flatnonzero(np.concatenate(([True], ~inside)))
    counts = np.diff(rows, append=len(blocks))
    shape, offset = np.column_stack([counts, blocks.shape[rows]]), blocks.offset[rows]
    step = blocks.offset[rows + (counts > 1)] - offset
    return rows, Blocks(shape, offset, np.concatenate([step[:, :, None], blocks.strides[rows]], axis=2))


def _join(blocks: Blocks, key: Ints, axis: int, meter: Meter, step: int | None = None) -> tuple[Ints, Blocks]:
    """Joins blocks that go on from one another along `axis`; with `step`, only at that stride in the first space."""
    meter.compare(len(blocks), "folding")
    alike = [key]
    for other in range(blocks.axes):
        if other != axis:
            real = blocks.shape[:, other] > 1
            if real.any():
                alike += [blocks.shape[:, other], *(stride * real for stride in blocks.strides[:, :, other].T)]
    kind = sort_key(alike)
    order = order_by(kind, blocks.offset[:, 0])
    extent = blocks.shape[:, axis].take(order)
    offset, stride = blocks.offset.T.take(order, 1), blocks.strides[:, :, axis].T.take(order, 1)  # [space, block]

    # Link i joins the last slice of block i to the first of block i + 1.
    gap = offset[:, 1:] - offset[:, :-1] - (extent[:-1] - 1) * stride[:, :-1]
    linked = ~changes(kind[order])[1:] & (gap >= 0).all(axis=0)
    linked &= (extent[:-1] == 1) | (stride[:, :-1] == gap).all(axis=0)
    linked &= (extent[1:] == 1) | (stride[:, 1:] == gap).all(axis=0)
    if step is not None:
        linked &= gap[0] == step
    if not linked.any():
        return np.arange(len(blocks)), blocks
    linked[1:] &= ~_every_other(linked[1:] & linked[:-1] & (gap[:, 1:] != gap[:, :-1]).any(axis=0))

    heads = np.flatnonzero(np.concatenate(([True], ~linked)))
    joined = blocks[order[heads]]
    joined.shape[:, axis] = np.add.reduceat(extent, heads)
    grown = np.flatnonzero(np.append(linked, False)[heads])
    joined.strides[grown, :, axis] = gap.T[heads[grown]]
    return order[heads], joined


def _every_other(clashes: Bools) -> Bools:
    """Which links to cut, so that every chain of blocks that is left has a single stride.

    A link clashes if the link before it has another stride, as the block between them can join only one of the two.
    Cutting a link also ends its clash with the next, so of several clashes in a row only every second one is cut.
    """
    return clashes & (offsets_within(np.ones(len(clashes), np.int64), changes(clashes)) % 2 == 0)
