"""The search for buffers that share memory, beside a comparison of all pairs."""

import itertools
import random

import torch

from affinec.runtime.bind.aliasing import overlapping


def test_all_overlapping_pairs_are_found_and_no_others():
    rng, memory, found = random.Random(0), torch.zeros(200), 0
    for _ in range(200):
        starts = [rng.randrange(100) for _ in range(rng.randrange(8))]
        ranges = [range(start, start + rng.choice([1, 2, 10, 100])) for start in starts]
        pairs = itertools.combinations(range(len(ranges)), 2)
        expected = [(one, other) for one, other in pairs if set(ranges[one]) & set(ranges[other])]
        tensors = {number: memory[each.start : each.stop] for number, each in enumerate(ranges)}
        assert sorted(overlapping(tensors)) == expected
        found += len(expected)
    assert found > 200
