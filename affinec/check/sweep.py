"""The sweep: it cuts overlapping boxes into cells, each of which lies wholly inside or outside every box.

A sweep along one axis sorts the boxes' starts and ends, and cuts the boxes that are open between two such events into
a slab. Each slab is then swept on its own, all slabs at once in NumPy columns. Every slab picks the axis on which the
fewest boxes stay open, and where too many do on every axis it skips events and is halved instead. So the work is
near-linear in boxes plus cells, also for layouts that keep every box open on one axis.

Disjointness, holders, coverage and the join of source and target are all read off the cells.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from affinec.geometry.columns import Bools, Ints, ceildiv, changes, distinct, expand, ints, order_by
from affinec.geometry.meter import Meter

_GROWTH = 4  # how many times its boxes one cut may make of a slab...
_SLACK = 4096  # ...plus this many
_BATCH = 1 << 17  # boxes that are swept together: more would leave the cache


class Cells(NamedTuple):
    """Cell i spans `lo[i]` to `hi[i]` and lies in `counts[i]` boxes, listed in `boxes` cell by cell, ascending."""

    lo: Ints
    hi: Ints
    counts: Ints
    boxes: Ints


class _Slabs(NamedTuple):
    """Boxes clipped to slabs, slab by slab."""

    first: Bools  # whether the box is the first of its slab
    box: Ints
    lo: Ints  # [axis, box]
    hi: Ints

    def take(self, rows: Ints | slice) -> _Slabs:
        if isinstance(rows, slice):
            return _Slabs(self.first[rows], self.box[rows], self.lo[:, rows], self.hi[:, rows])
        return _Slabs(self.first[rows], self.box[rows], self.lo.take(rows, 1), self.hi.take(rows, 1))


def sweep(lo: Ints, hi: Ints, meter: Meter, group: Ints | None = None) -> Iterator[Cells]:
    """The cells of half-open, non-empty boxes, in batches. Boxes of different groups never meet."""
    if not len(lo):
        return
    group = np.zeros(len(lo), np.int64) if group is None else group
    order = np.argsort(group, kind="stable")
    meter.compare(len(lo), "sweeping")
    stack = _batches(_Slabs(changes(group[order]), order, lo.T.take(order, 1), hi.T.take(order, 1)))
    while stack:
        slabs = stack.pop()
        starts = np.flatnonzero(slabs.first)
        counts = np.diff(starts, append=len(slabs.box))
        differs = np.zeros(slabs.lo.shape, dtype=bool)
        differs[:, 1:] = (slabs.lo[:, 1:] != slabs.lo[:, :-1]) | (slabs.hi[:, 1:] != slabs.hi[:, :-1])
        uneven = np.logical_or.reduceat(differs & ~slabs.first, starts, axis=1)
        done = ~uneven.any(axis=0)
        if done.any():
            finished = np.repeat(done, counts)
            yield Cells(slabs.lo.T[starts[done]], slabs.hi.T[starts[done]], counts[done], slabs.box[finished])
            if done.all():
                continue
            slabs, uneven = slabs.take(np.flatnonzero(~finished)), uneven[:, ~done]
        stack += _batches(_cut(slabs, uneven, meter))


def _batches(slabs: _Slabs) -> list[_Slabs]:
    """Whole slabs in batches, the first last. Going depth first bounds memory and meets an overlap early."""
    if len(slabs.box) <= _BATCH:
        return [slabs]
    starts = np.flatnonzero(slabs.first)
    cuts = [*starts[changes(starts // _BATCH)].tolist(), len(slabs.box)]
    return [slabs.take(slice(a, b)) for a, b in pairwise(cuts)][::-1]


def _events(slab: Ints, lo: Ints, hi: Ints) -> tuple[Ints, Ints, Ints]:
    """Sorts each slab's starts and ends. Returns the event that opens and that closes each box, and their positions."""
    positions = np.concatenate([lo, hi])
    event, first = distinct(np.concatenate([slab, slab]), positions)
    return event[: len(lo)], event[len(lo) :], positions[first]


def _cheapest_axes(slabs: _Slabs, uneven: Bools, slab: Ints, starts: Ints) -> tuple[Ints, Ints, Ints, Ints, Ints]:
    """Picks for each slab the axis along which a cut at every event makes the fewest boxes.

    Returns by slab that axis and that count, by box the events that open and close it, and by event its position.
    """
    opens, closes = np.zeros((2, len(slab)), np.int64)
    along, cost = np.zeros(len(starts), np.int64), np.full(len(starts), np.iinfo(np.int64).max)
    position = np.zeros(0, np.int64)
    for axis in np.flatnonzero(uneven.any(axis=1)):
        opened, closed, places = _events(slab, slabs.lo[axis], slabs.hi[axis])
        boxes = np.add.reduceat(closed - opened, starts)
        better = uneven[axis] & (boxes < cost)
        cost[better], along[better] = boxes[better], axis
        # The events of all axes are numbered on from one another.
        np.copyto(opens, opened + len(position), where=better[slab])
        np.copyto(closes, closed + len(position), where=better[slab])
        position = np.concatenate([position, places])
    return along, cost, opens, closes, position


def _cut(slabs: _Slabs, uneven: Bools, meter: Meter) -> _Slabs:
    """Cuts each slab along its cheapest axis. `uneven` is [axis, slab]: whether its boxes differ on that axis."""
    starts, slab = np.flatnonzero(slabs.first), np.cumsum(slabs.first) - 1
    along, cost, opens, closes, position = _cheapest_axes(slabs, uneven, slab, starts)

    # Where that would make too many boxes, cut only at every `skip`-th event, but at least in half.
    base = np.minimum.reduceat(opens, starts)
    gaps = np.maximum.reduceat(closes, starts) - base
    allowed = _GROWTH * np.diff(starts, append=len(slab)) + _SLACK
    skip, base = np.minimum(ceildiv(cost, allowed), ceildiv(gaps, 2))[slab], base[slab]
    entry = opens - (opens - base) % skip  # the cut at or before each box's start
    crossed = ceildiv(closes - entry, skip)
    meter.compare(int(crossed.sum()), "sweeping")

    # A box goes into every new slab that it crosses, clipped to it. A new slab is known by its first event.
    rows, step = expand(crossed)
    event = entry[rows] + step * skip[rows]
    order = np.argsort(event, kind="stable")
    rows, event = rows[order], event[order]
    lo, hi = slabs.lo.take(rows, 1), slabs.hi.take(rows, 1)
    cut = along[slab[rows]] * len(rows) + np.arange(len(rows))  # each box's place on the axis of its cut
    np.put(lo, cut, position[np.maximum(event, opens[rows])])
    np.put(hi, cut, position[np.minimum(event + skip[rows], closes[rows])])
    return _Slabs(changes(event), slabs.box[rows], lo, hi)


def all_cells(lo: Ints, hi: Ints, meter: Meter) -> Cells:
    """Every cell of some boxes, of which there is at least one."""
    batches = []
    total = 0
    for cells in sweep(lo, hi, meter):
        total += len(cells.counts)
        meter.hold(total)
        batches.append(cells)
    return Cells(*(np.concatenate(column) for column in zip(*batches, strict=True)))


def _with_an_axis(corner: Ints, value: int) -> Ints:
    return corner if corner.shape[1] else np.full((len(corner), 1), value)


def _in_a_row(lo: Ints, hi: Ints, group: Ints) -> bool:
    """Whether the intervals of each group are disjoint, as those of most buffers' pieces are on the first axis."""
    order = order_by(group, lo)
    return bool((changes(group[order])[1:] | (hi[order[:-1]] <= lo[order[1:]])).all())


def find_overlap(lo: Ints, hi: Ints, meter: Meter | None = None, group: Ints | None = None) -> tuple[int, int] | None:
    """Two boxes of one group that overlap, the earlier first."""
    lo, hi, meter = _with_an_axis(lo, 0), _with_an_axis(hi, 1), meter or Meter()
    if _in_a_row(lo[:, 0], hi[:, 0], np.zeros(len(lo), np.int64) if group is None else group):
        meter.compare(len(lo), "sweeping")
        return None
    for cells in sweep(lo, hi, meter, group):
        if len(cells.boxes) > len(cells.counts):
            shared = int(np.argmax(cells.counts > 1))  # every cell before it has one box
            return int(cells.boxes[shared]), int(cells.boxes[shared + 1])
    return None


def find_gap(lo: Ints, hi: Ints, shape: Sequence[int] | Ints) -> tuple[Ints, Ints] | None:
    """The corners of a box within `shape` that none of the boxes touches. They all lie within `shape`."""
    whole = ints(shape).reshape(1, len(shape))
    if not whole.all():
        return None
    lo, hi = np.concatenate([whole * 0, lo]), np.concatenate([whole, hi])
    for cells in sweep(_with_an_axis(lo, 0), _with_an_axis(hi, 1), Meter()):
        bare = np.flatnonzero(cells.counts == 1)
        if len(bare):
            return cells.lo[bare[0], : len(shape)], cells.hi[bare[0], : len(shape)]
    return None


def boxes_disjoint(lo: Ints, hi: Ints, meter: Meter | None = None) -> bool:
    """Whether no two half-open boxes share a point. `lo` and `hi` are [box, axis]; an empty box meets nothing."""
    real = (lo < hi).all(axis=1)
    return find_overlap(lo[real], hi[real], meter) is None
