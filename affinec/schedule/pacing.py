"""Slices legs into phases, so that relays form a pipeline and the addends of a sum meet within the budget."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.columns import Ints, bounds_of, ceildiv, distinct, max_by, sum_by
from affinec.ir.budget import StagingBudget
from affinec.ir.schedule import ADDEND, FORWARD, Legs
from affinec.ir.topology import Topology

_LEAST_SLICE = 4096  # bytes in a slice of the largest leg
_MOST_SLICES = 1 << 20  # for one process, whose tables have a row for each


def lag_of(waves: int) -> int:
    """With two phases a hop, one phase can be packed while the one before is still in flight."""
    return 1 if waves == 1 else 2


def _lane_lengths(legs: Legs) -> Ints:
    """A leg is a lane by itself, unless it is a part of a trunk's."""
    return np.maximum(legs.stop - legs.start, legs.step)


def in_waves(legs: Legs, offset: Ints, waves: int) -> Legs:
    """Cuts every lane into about `waves` slices, and turns each leg's hop number into a phase.

    The first legs have an `offset` in their lane. Those that feed it round that down and those that pass it on round
    it up, so nothing leaves before it has come.
    """
    step = ceildiv(_lane_lengths(legs), waves)
    step = np.where(step < 256, step, ceildiv(step, 16) * 16)
    phase, late = legs.phase * lag_of(waves), slice(len(offset))
    phase[late] += np.where(legs.kind[late] == FORWARD, ceildiv(offset, step[late]), offset // step[late])
    return dataclasses.replace(legs, phase=phase, step=np.minimum(step, legs.stop - legs.start))


def in_turns(legs: Legs, widths: Ints, budget: StagingBudget) -> Legs:
    """For a budget too small for all peers at once: one leg at a time, or the addends of one sum together."""
    together = np.where(legs.kind >= ADDEND, -1, np.arange(len(legs)))
    turn, examples = distinct(legs.phase, together, legs.flow, legs.start, legs.receiver)
    room = np.maximum(1, sum_by(turn, legs.sender != legs.receiver, len(examples)))[turn] * widths
    if room.max() > budget.total_bytes:
        raise LimitError(
            f"a sum needs staging for one element of each addend, {room.max()} bytes, "
            f"but the total budget is {budget.total_bytes}"
        )
    step = np.minimum(budget.total_bytes // room, np.minimum(budget.bytes_per_peer // widths, 1000 // widths))
    legs = dataclasses.replace(legs, step=np.minimum(step, legs.stop - legs.start))
    return dataclasses.replace(legs, phase=bounds_of(legs.slices[examples])[turn])


def best_waves(legs: Legs, widths: Ints, topology: Topology, size: int) -> tuple[float, int]:
    """A quick estimate of the seconds that legs take at best, and the number of waves that gives it."""
    remote = legs.sender != legs.receiver
    if not remote.any():
        return 0.0, 1
    far = legs.sender // topology.processes_per_node != legs.receiver // topology.processes_per_node
    nbytes = (legs.stop - legs.start) * widths * remote
    hops = int(legs.phase.max())
    links = (topology.intra_node, topology.inter_node)
    seconds = nbytes / np.array([link.bandwidth for link in links])[far.astype(np.int64)]
    by_hop, steady = np.zeros(hops + 1), 0.0
    for end in (legs.sender, legs.receiver):
        port = far * size + end
        group, examples = distinct(port, legs.phase)
        np.maximum.at(by_hop, legs.phase[examples], np.bincount(group, seconds))
        steady = max(steady, float(np.bincount(port, seconds).max()))
    latencies = [links[int(crosses)].latency for crosses in max_by(legs.phase, far.astype(np.int64), hops + 1)]
    hop_by_hop = float(by_hop.sum()) + sum(latencies)

    fill, overhead = hops * lag_of(2), max(*latencies, 1e-9) / 2
    share = (legs.stop - legs.start) / _lane_lengths(legs)
    busiest = max(math.ceil(np.bincount(end, share).max()) for end in (legs.sender, legs.receiver))
    waves = min(int(math.sqrt(steady * fill / overhead)), int(nbytes.max()) // _LEAST_SLICE, _MOST_SLICES // busiest)
    if waves < 2:
        return hop_by_hop, 1
    return min((hop_by_hop, 1), ((waves + fill) * (steady / waves + overhead) + sum(latencies), waves))
