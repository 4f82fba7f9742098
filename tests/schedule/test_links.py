import numpy as np
import pytest

from affinec import StagingBudget
from affinec.geometry.columns import ceildiv
from affinec.schedule.links import Traffic, assign_rounds, padded


@pytest.mark.parametrize("rounds", [2, 3, 8])
@pytest.mark.parametrize("per_peer", [4 << 20, (4 << 20) + 16, 10_000_016])
def test_a_link_that_fills_the_budget_once_stays_within_it_beside_a_busier_one(per_peer, rounds):
    nbytes, waves = np.array([per_peer, rounds * (per_peer // 32 * 16)]), np.array([1, 2])
    traffic = Traffic.of(sender=0, receiver=[1, 2], start=0, stop=waves, nbytes=nbytes)
    links, _, depth = assign_rounds(traffic, StagingBudget(per_peer), unit=2, per_node=1)
    in_flight = np.minimum(ceildiv(nbytes, links.size) * waves, depth)
    assert (padded(links.size) * in_flight <= per_peer).all()
