"""Maps that list many pieces at a constant step, which the planner stacks before it sweeps."""

import numpy as np
import pytest

import affinec
from affinec import InvalidMapError, LimitError, PlanBudget
from affinec.geometry.blocks import Blocks
from affinec.geometry.fold import stack_runs
from affinec.geometry.meter import Meter
from tests.layouts.deepspeed import affine_reference as reference
from tests.layouts.deepspeed.test_affine_maps import assert_moves, compiled, read


def elements(blocks, key):
    """Each element's key and its address in both spaces, in order."""
    pairs = (zip(blocks.addresses(row, 0), blocks.addresses(row, 1), strict=True) for row in range(len(blocks)))
    return [(key[row], *pair) for row, listed in enumerate(pairs) for pair in listed]


def test_stacking_keeps_every_element_in_order():
    saved = 0
    for seed in range(200):
        rng = np.random.default_rng(seed)
        count = rng.integers(1, 40)
        columns = rng.integers(3, size=(count, 9))[np.cumsum(rng.random((count, 9)) < 0.04, axis=0) % count, range(9)]
        blocks = Blocks(columns[:, :2] + 1, columns[:, 2:4].cumsum(axis=0), columns[:, 4:8].reshape(-1, 2, 2))
        rows, stacked = stack_runs(blocks, columns[:, 8], rng.integers(2, 6), Meter())
        assert elements(stacked, columns[rows, 8]) == elements(blocks, columns[:, 8])
        saved += count - len(rows)
    assert saved > 500


def listed(owners, axis=0):
    """A matrix with a piece for each row or column, which is 3 long and on the rank that `owners` names."""
    along, across = (3, 1) if axis == 0 else (1, len(owners))
    ranks = {}
    for index, rank in enumerate(owners.tolist()):
        shard = ranks.setdefault(rank, {"shard_shape": [0, 3], "pieces": []})
        dest = [3 * len(shard["pieces"]), [1]]
        shard["pieces"].append({"shape": [3], "source": [index * along, [across]], "dest": dest, "locations": [rank]})
        shard["shard_shape"][0] += 1
    return {"logical_shape": [3, len(owners)] if axis else [len(owners), 3], "ranks": ranks}


def test_long_runs_valid_and_damaged():
    outcomes = set()
    for seed in range(18):
        rng = np.random.default_rng(seed)
        owners = [
            np.roll(np.append(np.arange(300) % rng.integers(1, 6), [5] * 50), rng.integers(350)) for _ in range(2)
        ]
        source, target = (listed(each, seed % 2) for each in owners)
        if seed % 3:
            reference.damage(rng, source if seed % 3 == 1 else target)
        try:
            reference.check_transfer(source, target)
        except InvalidMapError:
            outcomes.add("refused")
            with pytest.raises(InvalidMapError):
                compiled(source, target)
        else:
            outcomes.add("moved")
            assert_moves(compiled(source, target), source, target)
    assert outcomes == {"refused", "moved"}


def test_a_run_whose_pieces_overlap_is_refused():
    stored = listed(np.zeros(50, int))
    for index, piece in enumerate(reference.pieces_of(stored)):
        piece["dest"][0] = 2 * index
    with pytest.raises(InvalidMapError, match="two pieces fill"):
        compiled(stored, listed(np.zeros(50, int)))


def test_a_run_costs_one_comparison_a_piece():
    source, target = read(listed(np.arange(4000) % 8)), read(listed(np.arange(4000) // 500))
    plan = affinec.plan_transfers(source, target, PlanBudget(max_pair_checks=10_000))
    assert plan.copies == 64 and plan.source is source
    with pytest.raises(LimitError):
        affinec.plan_transfers(source, target, PlanBudget(max_pair_checks=7_000))
