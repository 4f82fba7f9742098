"""Arguments of the wrong type get an error of ours."""

from pathlib import Path

import numpy as np
import pytest

import affinec
from tests.support import halves

SPEC = affinec.parse(halves())
PIECE = {"shape": [2], "source": [0, [1]], "dest": [0, [1]], "locations": [0]}


def map_of(*pieces_by_rank):
    shards = [{"shard_shape": pieces[0]["shape"], "pieces": pieces} for pieces in pieces_by_rank]
    return {"w": {"logical_shape": [2], "ranks": dict(enumerate(shards))}}


@pytest.mark.parametrize(
    "call",
    [
        lambda: affinec.parse(b"tensor"),
        lambda: affinec.parse(Path("a.shard")),
        lambda: affinec.parse(halves(), params=[1]),
        lambda: affinec.load(None),
        lambda: affinec.Program.load(None),
        lambda: affinec.compile(SPEC).save(None),
        lambda: affinec.compile("a.shard"),
        lambda: affinec.compile(SPEC, budget=32),
        lambda: affinec.plan_transfers(SPEC.source, SPEC.target, 5),
        lambda: affinec.schedule_transfers(None),
        lambda: affinec.Layout.from_affine_maps(map_of([PIECE | {"shape": np.array([2.0, 1.0])}])),
    ],
)
def test_a_wrong_type(call):
    with pytest.raises(affinec.AffinecError, match="must be"):
        call()


def test_what_is_allowed():
    assert affinec.Layout.from_affine_maps(map_of([PIECE]), np.float32).shapes(0) == {"w": ((2,), "float32")}
    idle = affinec.schedule_transfers([], affinec.TransferEndpoints({0: 3}, {0: 1}))
    assert {process: mine.rounds for process, mine in idle.items()} == {1: 0, 3: 0}
    assert affinec.parse(halves().replace("split(w, 1, r)", "w[:, :,] if True else w.T")).target.shapes(0)["w"][0] == (
        64,
        48,
    )


def test_locations_need_not_name_a_replica_that_is_cut_elsewhere():
    half = PIECE | {"shape": [1], "locations": [1]}
    assert affinec.Layout.from_affine_maps(map_of([PIECE], [half])).size == 2
    with pytest.raises(affinec.InvalidMapError, match="leave out rank 1"):
        affinec.Layout.from_affine_maps(map_of([PIECE], [PIECE | {"locations": [1]}]))
