"""Each law of the block algebra, at every index of seeded random blocks."""

import math
import random

import numpy as np
import pytest
import torch

from affinec import LimitError
from affinec.geometry.blocks import Blocks, cut, limit_axes, merge_axes, run_lengths
from affinec.geometry.columns import distinct, distinct_runs, ints, order_by
from affinec.geometry.fold import fold
from affinec.geometry.meter import Meter
from affinec.geometry.radix import choose_weights, digits_of, to_boxes


def random_blocks(rng, count=6):
    axes = rng.randint(1, 4)
    shape = [[rng.choice([1, 1, 2, 3, 4, 7]) for _ in range(axes)] for _ in range(count)]

    def strides(extents):
        dense = [math.prod(extents[axis + 1 :]) for axis in range(axes)]
        return [step if rng.random() < 0.6 else rng.choice([0, 1, 2, 3, 5, 8, 12, 35]) for step in dense]

    offset = [[rng.randrange(50), rng.randrange(50)] for _ in shape]
    return Blocks(ints(shape), ints(offset), ints([[strides(extents), strides(extents)] for extents in shape]))


def elements(blocks, rows):
    """Each element's address in every space, in order."""
    spaces = range(blocks.spaces)
    return [each for row in rows for each in zip(*(blocks.addresses(row, s).tolist() for s in spaces), strict=True)]


def test_merging_and_unrolling_keep_every_element_in_order():
    for seed in range(100):
        blocks = random_blocks(random.Random(seed))
        merged, (rows, unrolled) = merge_axes(blocks), limit_axes(blocks, 2)
        for row in range(len(blocks)):
            assert elements(merged, [row]) == elements(blocks, [row]) == elements(unrolled, np.flatnonzero(rows == row))


def test_a_cut_is_a_range_of_the_elements():
    for seed in range(100):
        rng = random.Random(seed)
        blocks = random_blocks(rng)
        start, stop = ints([sorted((rng.randint(0, size), rng.randint(0, size))) for size in blocks.sizes.tolist()]).T
        rows, first, parts = cut(blocks, start, stop)
        for row in range(len(blocks)):
            mine, whole = np.flatnonzero(rows == row), elements(blocks, [row])
            assert len(mine) < 2 * blocks.axes
            assert elements(parts, mine) == whole[start[row] : stop[row]]
            assert [elements(parts, [part])[0] for part in mine] == [whole[index] for index in first[mine]]


def test_the_contiguity_rule_is_torchs():
    verdicts = set()
    for seed in range(400):
        blocks = random_blocks(random.Random(seed))
        for row, ours in enumerate(run_lengths(blocks, 0) == blocks.sizes):
            view = torch.empty_strided(blocks.shape[row].tolist(), blocks.strides[row, 0].tolist())
            assert ours == view.is_contiguous()
            verdicts.add(bool(ours))
    assert verdicts == {True, False}


def test_boxes_hold_the_same_elements_and_never_carry():
    for seed in range(100):
        rng = random.Random(seed)
        blocks = random_blocks(rng)
        weights = choose_weights(blocks, 0, 5000) if seed % 2 else rng.choice([[1], [1, 4], [1, 3, 12, 60]])
        rows, boxes = to_boxes(blocks, 0, weights, Meter())
        for row in range(len(blocks)):
            assert sorted(elements(boxes, np.flatnonzero(rows == row))) == sorted(elements(blocks, [row]))
        for box, corner in enumerate(digits_of(boxes.offset[:, 0], weights)):
            points = np.indices(boxes.shape[box]).reshape(len(weights), -1).T + corner
            assert np.array_equal(digits_of(boxes.addresses(box, 0), weights), points)


def test_unrolling_stops_at_the_limit():
    diagonal = Blocks(ints([[10**12]]), ints([[0]]), ints([[[7]]]))
    with pytest.raises(LimitError, match="max_pieces"):
        to_boxes(diagonal, 0, [1], Meter())


def single_elements(logical, local):
    offset = np.column_stack([logical, local])
    return Blocks(np.ones((len(offset), 1), np.int64), offset, np.ones((len(offset), 2, 1), np.int64))


def test_folding_keeps_every_element():
    for seed in range(100):
        rng = random.Random(seed)
        logical = sorted(rng.sample(range(80), 60))
        local = np.cumsum([rng.choice([1, 1, 1, 1, 2, -5]) for _ in logical]) + 300
        blocks, key = single_elements(logical, local), ints([rng.random() < 0.1 for _ in logical])
        rows, folded = fold(blocks, key, [1], Meter())
        assert len(folded) < len(blocks) and folded.strides.min() >= 0
        for value in (0, 1):
            ours = elements(folded, np.flatnonzero(key[rows] == value))
            assert sorted(ours) == elements(blocks, np.flatnonzero(key == value))


def test_a_lattice_folds_to_one_block():
    logical = np.arange(8 * 9 * 10).reshape(8, 9, 10)[1::2, 2:7, ::3].reshape(-1)
    _, folded = fold(single_elements(logical, np.arange(len(logical))), 0 * logical, [1], Meter())
    assert folded.shape.tolist() == [[4, 5, 4]]
    assert folded.strides.tolist() == [[[180, 10, 3], [20, 4, 1]]]


def test_rows_sort_and_compare_however_large_their_values():
    rng = np.random.default_rng(0)
    table = rng.choice([-(2**62), -1, 0, 5, 2**62], (500, 4))
    rows = list(map(tuple, table.tolist()))
    assert [rows[index] for index in order_by(*table.T)] == sorted(rows)
    assert distinct(*table.T)[0].tolist() == [sorted(set(rows)).index(row) for row in rows]

    runs = [tuple(rng.integers(0, 2, 2).tolist()) * int(rng.integers(1, 8)) for _ in range(200)]
    numbers, firsts = distinct_runs(np.cumsum([0, *map(len, runs)]), np.concatenate(runs))
    assert [runs[first] for first in firsts[numbers]] == runs and len(firsts) == len(set(runs))
