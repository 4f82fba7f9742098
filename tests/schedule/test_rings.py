"""The trees of relays, beside a walk round the ring."""

import random

import pytest

import affinec
from affinec.analysis.replay import replay
from affinec.geometry.columns import ints
from affinec.schedule import copies
from affinec.schedule.rings import Ring
from tests.analysis.support import llama
from tests.support import slow_network


def walked(receivers, per_node, place, entry):
    nodes = [
        [each for each in receivers if each // per_node == node] for node in sorted({r // per_node for r in receivers})
    ]
    entries, edges = [node[entry % len(node)] for node in nodes], []
    for way, steps in ((1, range(len(nodes) // 2 + 1)), (-1, range(1, (len(nodes) + 1) // 2))):
        for hops in steps:
            at = (place + way * hops) % len(nodes)
            edges += [(entries[(at - way) % len(nodes)], entries[at], hops)] if hops else []
            edges += [(entries[at], other, hops + 1) for other in nodes[at] if other != entries[at]]
    return entries[place], sorted(edges)


def test_trees():
    for seed in range(60):
        rng = random.Random(seed)
        receivers, per_node = sorted(rng.sample(range(24), rng.randint(1, 16))), rng.randint(1, 5)
        ring = Ring(ints(receivers), per_node)
        places, entries = ring.stripes(rng.randint(1, 20), rng.randint(-1, 6), rng.randint(0, 9))
        roots, trees = ring.trees(places, entries)
        assert len({*zip(places, entries, strict=True)}) == len(places)
        for stripe, (place, entry) in enumerate(zip(places, entries, strict=True)):
            tree = sorted(map(tuple, trees[:, stripe].T.tolist()))
            assert (roots[stripe], tree) == walked(receivers, per_node, place, entry), seed


@pytest.mark.parametrize(("trainers", "replicas", "tp"), [(4, 8, 2), (16, 5, 4), (3, 7, 2)])
def test_stripes_that_start_all_round_the_ring_pass_the_replay(trainers, replicas, tp, monkeypatch):
    monkeypatch.setattr(copies, "_GOOD_STRIPE", 1)
    topology = affinec.Topology(**vars(slow_network(4)) | {"peer_bandwidth": 600})
    program = affinec.compile(affinec.parse(llama(1, 64, 256, 16, 256, trainers, replicas, tp)), topology=topology)
    assert program.transfer_schedule.routes.is_forward.any()
    shapes = program.target.shapes(0).values()
    assert replay(program) == replicas * tp * sum(ints(shape).prod() for shape, _ in shapes)
