"""Affine maps against DeepSpeed itself, which is only called."""

import itertools
import math

import numpy as np
import pytest
import torch

import affinec
from affinec import InvalidMapError, Layout
from tests.layouts.deepspeed import affine_reference as reference

SHAPE = (12, 6)


@pytest.fixture(scope="module")
def affine():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        yield pytest.importorskip("deepspeed.checkpoint.affine")


@pytest.fixture(scope="module")
def built(affine):
    return [
        affine.replicated_map(SHAPE, 2),
        affine.replicated_map(SHAPE, 4, 0.25),
        affine.contiguous_split_map(SHAPE, [7, 0, 5], 0),
        affine.contiguous_split_map(SHAPE, [1, 3, 2], 1),
        affine.sub_param_map(SHAPE, [8, 2, 2], [[4, 4], [1, 1], [1, 1]], 0),
        affine.sub_param_map(SHAPE, [4, 2], [[3, 1], [1, 1]], 1),
        affine.segmented_map(SHAPE, [(8, False), (4, True)], 0, 2, [[4, 4]]),
        affine.block_gather_map(SHAPE, {0: [4, 0, 1], 1: [5, 2], 3: [3]}, 2, 0),
        affine.block_gather_map(SHAPE, {0: [0, 0, 2], 1: [1]}, 2, 1),
    ]


def read(stored):
    return Layout.from_affine_maps({"w": stored}, torch.float32)


def extracted(built_map, whole):
    return {rank: built_map.extract(whole, rank) for rank in built_map.to_dict()["ranks"]}


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_its_builders_maps_give_the_shards_that_it_extracts(built):
    whole = torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))
    for source, target in itertools.product(built, repeat=2):
        program = affinec.compile(affinec.plan_transfers(read(source.to_dict()), read(target.to_dict())))
        moved = affinec.run_local(program, {rank: {"w": shard} for rank, shard in extracted(source, whole).items()})
        assert_equal({rank: buffers["w"] for rank, buffers in moved.items() if buffers}, extracted(target, whole))


def test_it_validates_and_extracts_written_maps(affine):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        shape = rng.integers(1, 7, rng.integers(4)).tolist()
        stored = reference.random_map(rng, shape)
        theirs = affine.ParamAffineMap.from_dict(read(stored).to_affine_maps()["w"])
        theirs.validate()
        theirs.validate_coverage()
        whole = torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)
        expected = {rank: torch.from_numpy(shard) for rank, shard in reference.shards(stored, whole.numpy()).items()}
        assert_equal(extracted(theirs, whole), expected)


def test_it_plans_with_maps_written_from_a_spec(affine):
    from deepspeed.checkpoint.affine_transfer import plan_transfer

    spec = affinec.parse("""
        tensor w : f32[9, 1, 6]
        layout a on mesh(dp = 4) { w = chunk(w, 0, dp) }
        layout b on mesh(replica = 2, tp = 3) { w = split(w, 2, tp) }
        reshard a -> b
    """)
    source, target = (
        affine.ParamAffineMap.from_dict(side.to_affine_maps()["w"]) for side in (spec.source, spec.target)
    )
    assert plan_transfer(target, source).moved_elements == 2 * 54


def test_both_refuse_a_replica_that_is_not_declared(affine):
    undeclared = affine.block_gather_map(SHAPE, {0: [0], 1: [0], 2: [1]}, 6, 0)
    with pytest.raises(AssertionError):
        undeclared.validate_coverage()
    with pytest.raises(InvalidMapError, match="leave out rank 1"):
        read(undeclared.to_dict())
