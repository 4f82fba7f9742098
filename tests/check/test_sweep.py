"""The sweep, against all pairs and all points."""

import itertools

import numpy as np
import pytest

from affinec.check import sweep
from affinec.check.sweep import all_cells, boxes_disjoint, find_gap, find_overlap
from affinec.geometry.meter import Meter


@pytest.fixture(params=["as shipped", "halving and batching always"])
def tuning(request, monkeypatch):
    if request.param != "as shipped":
        for name, value in (("_GROWTH", 1), ("_SLACK", 0), ("_BATCH", 4)):
            monkeypatch.setattr(sweep, name, value)


def random_boxes(seed):
    rng = np.random.default_rng(seed)
    lo = rng.integers(0, 8, (rng.integers(1, 12), rng.integers(1, 4)))
    return lo, np.minimum(lo + rng.integers(1, rng.choice([2, 3, 8]), lo.shape), 8)


def points(lo, hi):
    return list(itertools.product(*map(range, lo, hi)))


def test_disjointness_matches_all_pairs(tuning):
    verdicts = []
    for seed in range(500):
        lo, hi = random_boxes(seed)
        pairs = itertools.combinations(range(len(lo)), 2)
        meeting = [(a, b) for a, b in pairs if (np.maximum(lo[a], lo[b]) < np.minimum(hi[a], hi[b])).all()]
        assert boxes_disjoint(lo, hi) == (not meeting)
        assert find_overlap(lo, hi) in (meeting or [None])
        verdicts.append(not meeting)
    assert 100 < sum(verdicts) < 400


def test_cells_list_the_boxes_at_every_point(tuning):
    for seed in range(200):
        lo, hi = random_boxes(seed)
        wanted = {}
        for box in range(len(lo)):
            for point in points(lo[box], hi[box]):
                wanted.setdefault(point, []).append(box)
        cells = all_cells(lo, hi, Meter())
        members = np.split(cells.boxes, np.cumsum(cells.counts)[:-1])
        got = [
            (p, boxes.tolist()) for a, b, boxes in zip(cells.lo, cells.hi, members, strict=True) for p in points(a, b)
        ]
        assert sorted(got) == sorted(wanted.items())

        gap = find_gap(lo, hi, [8] * lo.shape[1])
        assert (gap is None) == (len(wanted) == 8 ** lo.shape[1])
        assert gap is None or not wanted.keys() & set(points(*gap))


def test_empty_boxes_meet_nothing():
    assert boxes_disjoint(np.array([[0, 0], [1, 1]]), np.array([[4, 4], [1, 3]]))


def combs(h):
    """Long columns beside single elements, and the same turned, so that either axis keeps h boxes open."""
    index = np.arange(h)
    lo = np.concatenate([np.column_stack([0 * index, index]), np.column_stack([index, 0 * index + h])])
    hi = lo + 1
    hi[:h, 0] = h
    return np.concatenate([lo, lo[:, ::-1] + h + 1]), np.concatenate([hi, hi[:, ::-1] + h + 1])


def test_work_is_near_linear_where_every_axis_keeps_boxes_open():
    checks = []
    for h in (2_000, 20_000):
        meter = Meter()
        assert boxes_disjoint(*combs(h), meter)
        checks.append(meter.checks)
    assert checks[1] < 15 * checks[0]


def test_an_overlap_is_found_without_listing_all_of_them():
    index = np.arange(30_000) * 2
    rows = np.column_stack([index, 0 * index]), np.column_stack([index + 1, 0 * index + 60_000])
    lo, hi = (np.concatenate([corner, corner[:, ::-1]]) for corner in rows)
    assert not boxes_disjoint(lo, hi, Meter(max_pair_checks=10_000_000))
