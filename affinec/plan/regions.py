"""Joins the source and the target of one geometry: from cells to a template of folded regions."""

from __future__ import annotations

import numpy as np

from affinec.check.holders import Holders
from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import Ints, bounds_of, changes, distinct_runs, ints, order_by
from affinec.geometry.fold import fold
from affinec.geometry.meter import Meter
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL
from affinec.ir.plan import Storage, Template
from affinec.plan.precision import readable


def build_template(
    holders: Holders, storages: tuple[Storage, ...], sources: int, declared: DType | None, meter: Meter
) -> Template | None:
    """None where the target needs nothing."""
    folded = []
    for target in dict.fromkeys(storages[sources:]):
        cells, bounds, boxes = _members(holders, storages, sources, target, declared)
        counts = np.diff(bounds)
        for count in np.unique(counts).tolist():
            chosen = np.flatnonzero(counts == count)
            members = boxes[bounds[chosen, None] + np.arange(count)]
            folded.append(_fold_cells(holders, cells[chosen], members, sources, meter))
    if not folded:
        return None

    axes = max(blocks.axes for _, blocks in folded)
    wide = [blocks.widened(axes) for _, blocks in folded]
    boxes = np.concatenate([members.reshape(-1) for members, _ in folded])
    return Template(
        storages=storages,
        sources=sources,
        regions=Blocks.concatenate([blocks.only(0) for blocks in wide]),
        bounds=bounds_of(np.concatenate([np.full(len(blocks), blocks.spaces - 1) for blocks in wide])),
        use=holders.use[boxes],
        variant=holders.variant[boxes],
        offset=np.concatenate([blocks.offset[:, 1:].reshape(-1) for blocks in wide]),
        strides=np.concatenate([blocks.strides[:, 1:].reshape(-1, axes) for blocks in wide]),
    )


def _members(
    holders: Holders, storages: tuple[Storage, ...], sources: int, target: Storage, declared: DType | None
) -> tuple[Ints, Ints, Ints]:
    """The cells that targets stored as `target` need, and by cell the boxes that give or take them."""
    cell = np.repeat(np.arange(len(holders.cells.counts)), holders.cells.counts)
    use = holders.use[holders.cells.boxes]
    kinds = list(dict.fromkeys(storages))
    kind = ints([kinds.index(storage) for storage in storages])[use]
    takes = (use >= sources) & (kind == kinds.index(target))
    needed = np.zeros(len(holders.cells.counts), dtype=bool)
    needed[cell[takes]] = True
    gives = (use < sources) & needed[cell]

    if len(set(storages[:sources])) > 1 and gives.any():
        offers = np.flatnonzero(gives)
        first = changes(cell[offers])
        bounds = np.append(np.flatnonzero(first), len(offers))
        menu, examples = distinct_runs(bounds, kind[offers])
        allowed = np.zeros((len(examples), len(kinds)), dtype=bool)
        for row, example in zip(allowed, examples, strict=True):
            offered = [kinds[k] for k in np.unique(kind[offers[bounds[example] : bounds[example + 1]]])]
            row[[kinds.index(storage) for storage in readable(offered, target, declared)]] = True
        gives[offers] = allowed[menu[np.cumsum(first) - 1], kind[offers]]

    kept = gives | takes
    cells = np.flatnonzero(needed)
    return cells, bounds_of(np.bincount(cell[kept], minlength=len(needed))[cells]), holders.cells.boxes[kept]


def _fold_cells(holders: Holders, cells: Ints, members: Ints, sources: int, meter: Meter) -> tuple[Ints, Blocks]:
    """Folds cells with equally many members. The spaces of the result are the tensor's and then each member's."""
    lo = holders.cells.lo[cells]
    weights = ints(holders.weights[::-1])
    count = members.shape[1]
    offset = np.empty((len(cells), count + 1), dtype=np.int64)
    strides = np.empty((len(cells), count + 1, len(weights)), dtype=np.int64)
    offset[:, 0], strides[:, 0] = lo @ weights, weights
    offset[:, 1:], strides[:, 1:] = holders.boxes.offset[members, LOCAL], holders.boxes.strides[members, LOCAL]
    for axis in range(len(weights)):
        offset[:, 1:] += (lo[:, axis, None] - holders.corner[members, axis]) * strides[:, 1:, axis]

    place = (np.cumsum(changes(holders.use, holders.variant)) - 1)[members]
    company, _ = distinct_runs(np.arange(len(cells) + 1) * count, place.reshape(-1))
    rows, blocks = fold(Blocks(holders.cells.hi[cells] - lo, offset, strides), company, holders.weights, meter)
    members = members[rows]

    # Elements travel in the order of the first target, so that it can receive them in place.
    first_target = 1 + (holders.use[members] < sources).sum(axis=1)
    index = np.arange(len(rows))
    keyed = blocks.with_space(blocks.offset[index, first_target], blocks.strides[index, first_target])
    keyed = merge_axes(sort_axes(keyed, count + 1))
    order = order_by(keyed.offset[:, -1], keyed.offset[:, 0])
    return members[order], Blocks(keyed.shape, keyed.offset[:, :-1], keyed.strides[:, :-1])[order]
