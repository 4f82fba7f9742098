"""Turns hops into routes: slices each into waves, so that relays form a pipeline and sums fit the budget."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.columns import Floats, Ints, bounds_of, ceildiv, changes, distinct, max_by, offsets_within, sum_by
from affinec.ir.budget import StagingBudget
from affinec.ir.schedule import Hops, Links, ProcessPairs, Routes
from affinec.ir.topology import Topology
from affinec.schedule.flows import Demand
from affinec.schedule.links import MAX_ROUNDS, REST_CYCLE, assign_rounds, most_peers, traffic_of, whole_messages

_LEAST_SLICE = 4096  # bytes in a slice of the largest hop
_MOST_SLICES = 1 << 20  # for one process, whose tables have a row for each
_UNEVEN_ROUNDS = 1.3  # what simulations lose where a process's peers take turns, as the rounds then differ in size
_PIPELINE_LAG = 2  # with two waves a hop, one wave can be packed while the one before is still in flight


@dataclass(frozen=True, eq=False)
class Stripes(Hops):
    """The hops of merged relays. Each moves a part of a stripe, and keeps the pace of the whole stripe.

    They are always the first rows of a table of hops.
    """

    offset: Ints  # the elements of the stripe that are sent before it
    stripe_size: Ints


class Timing(NamedTuple):
    """The fields of `Schedule` that say when each byte moves."""

    routes: Routes
    lag: int
    links: Links
    rounds_per_wave: int
    depth: int


def _paced_elements(hops: Hops, merged: Stripes) -> Ints:
    """For each hop, the elements that take all the waves to pass: its own, or those of its stripe."""
    return np.concatenate([merged.stripe_size, hops.elements[len(merged) :]])


def _widest_element(demand: Demand, budget: StagingBudget) -> int:
    unit = math.lcm(*np.unique(demand.widths[np.concatenate([demand.flows.sent_as, demand.flows.relayed_as])]).tolist())
    if min(budget.bytes_per_peer, budget.total_bytes) < unit:
        raise LimitError(
            f"a staging budget must hold one element of {unit} bytes, "
            f"but it allows {budget.bytes_per_peer} for a peer and {budget.total_bytes} in all"
        )
    return unit


def _sliced(hops: Hops, merged: Stripes, waves: int, lag: int) -> Routes:
    """Cuts every hop into about `waves` slices. Hop number n starts in wave n * `lag`."""
    size = ceildiv(_paced_elements(hops, merged), waves)
    size = np.maximum(size, size.max(initial=0) // max(len(size), 1))  # the least hops are not worth a message a wave
    size = np.where(size < 256, size, ceildiv(size, 16) * 16)  # so that large slices stay aligned
    wave = hops.hops_before * lag
    # A part of a stripe also waits for the parts before it. Feeding rounds that wait down and passing on rounds it up,
    # so nothing leaves a relay before it has come.
    pace = size[: len(merged)]
    wave[: len(merged)] += np.where(merged.is_forward, ceildiv(merged.offset, pace), merged.offset // pace)
    return hops.timed(wave, size)


def cut_into_waves(
    demand: Demand, parts: Sequence[Hops], merged: Stripes, waves: int, budget: StagingBudget, per_node: int
) -> Timing | None:
    """All hops move at once, a slice of each in a wave. None if there are sums, and even the least slices do not fit.

    A sum is taken straight from the staging of its addends, so they must arrive together. With sums, slices are
    therefore made smaller until a wave is one round.
    """
    hops, unit = Hops.concatenate(parts), _widest_element(demand, budget)
    while True:
        lag = 1 if waves == 1 else _PIPELINE_LAG
        routes = _sliced(hops, merged, waves, lag)
        timing = Timing(routes, lag, *assign_rounds(traffic_of(routes, demand), budget, unit, per_node))
        if timing.rounds_per_wave == 1 or not hops.is_addend.any():
            return timing
        if routes.slice_size.max() == 1:
            return None
        waves = timing.rounds_per_wave if waves == 1 else waves + math.ceil(waves / 4)


def one_at_a_time(demand: Demand, parts: Sequence[Hops], budget: StagingBudget) -> Timing:
    """Gives each hop waves of its own, in the order of hop numbers. Only the addends of one sum share theirs."""
    hops = Hops.concatenate(parts)
    widths = demand.wire_widths(hops)
    own_key = np.where(hops.is_addend, -1, np.arange(len(hops)))
    group, examples = distinct(hops.hops_before, own_key, hops.flow, hops.start, hops.receiver)
    element_room = np.maximum(1, sum_by(group, ~hops.is_local, len(examples)))[group] * widths
    if element_room.max() > budget.total_bytes:
        raise LimitError(
            f"a sum needs staging for one element of each addend, {element_room.max()} bytes, "
            f"but the total budget is {budget.total_bytes}"
        )
    # Messages under 1,024 bytes are not padded, so with at most 1,000 the budget can be used to its last byte.
    size = np.minimum(budget.total_bytes // element_room, min(budget.bytes_per_peer, 1000) // widths)
    starts = bounds_of(ceildiv(hops.elements, size)[examples])
    if starts[-1] > MAX_ROUNDS:
        raise LimitError(f"the sums would take over {MAX_ROUNDS:,} rounds", help="give a larger staging budget")
    routes = hops.timed(starts[group], size)
    links = whole_messages(traffic_of(routes, demand))
    return Timing(routes, lag=1, links=links, rounds_per_wave=1, depth=1)


def _posting_seconds(links: ProcessPairs, topology: Topology) -> float:
    """What one message on each of its links costs the busiest process. It is paid again in every wave."""
    costs = np.array([topology.intra_node.per_message, topology.inter_node.per_message])
    seconds = costs[links.crosses_nodes(topology.processes_per_node)]
    return float(np.bincount(np.concatenate([links.sender, links.receiver]), np.tile(seconds, 2)).max())


def _busiest(links: ProcessPairs, hop: Ints, nbytes: np.ndarray, topology: Topology) -> Floats:
    """[3, n]: the seconds of the busiest port in hop number n alone, in all hops up to n, and in all from n on."""
    per_node, far = topology.processes_per_node, links.crosses_nodes(topology.processes_per_node)
    bandwidth = np.array([topology.intra_node.bandwidth, topology.inter_node.bandwidth])[far]
    with_a_node = np.where(far, topology.peer_bandwidth or math.inf, math.inf)

    def wire_seconds(together: Ints, peer: Ints) -> Floats:
        """Links that share a port at one time are slower if they reach few nodes."""
        nodes = np.bincount(together[distinct(together, peer // per_node)[1]])
        return nbytes / np.minimum(bandwidth, with_a_node * nodes[together])

    busiest = np.zeros((3, hop.max() + 1))
    for process, peer in ((links.sender, links.receiver), (links.receiver, links.sender)):
        cell, rows = distinct(port := 2 * process + far, hop)
        alone, seconds = (np.bincount(cell, wire_seconds(together, peer)) for together in (cell, port))
        before = offsets_within(seconds, changes(port[rows]))
        after = np.bincount(port[rows], seconds)[port[rows]] - before
        for row, values in zip(busiest, (alone, before + seconds, after), strict=True):
            np.maximum.at(row, hop[rows], values)
    return np.stack([busiest[0], np.maximum.accumulate(busiest[1]), np.maximum.accumulate(busiest[2, ::-1])[::-1]])


def _link_loads(hops: Hops, nbytes: Ints, budget: StagingBudget) -> tuple[ProcessPairs, Ints, Floats]:
    """A row for each link and hop number: the two, and the bytes that they are priced at."""
    group, rows = distinct(hops.sender, hops.receiver, hops.hops_before)
    remote = ~hops.is_local[rows]
    links, hop = ProcessPairs(hops.sender, hops.receiver)[rows[remote]], hops.hops_before[rows[remote]]
    loads, first = np.bincount(group, nbytes)[remote].astype(np.float64), hop == 0
    peers = np.bincount(np.concatenate([links.sender[first], links.receiver[first]]), minlength=1)
    if peers.max() > most_peers(budget):
        loads[first] *= _UNEVEN_ROUNDS
    return links, hop, loads


def _most_waves(hops: Hops, merged: Stripes, largest_hop: int) -> int:
    """More would make the slices too small, or too many for one process."""
    share = hops.elements / _paced_elements(hops, merged)
    most_hops = max(math.ceil(np.bincount(process, share).max()) for process in (hops.sender, hops.receiver))
    return min(largest_hop // _LEAST_SLICE, _MOST_SLICES // most_hops)


def _in_whole_cycles(waves: int, busiest_link: float, budget: StagingBudget) -> int:
    """Some more waves, so that each is whole cycles of rounds, all of which the link with these bytes fills."""
    messages = busiest_link / max(budget.bytes_per_peer // 2, 1)
    rounds = messages // waves // REST_CYCLE * REST_CYCLE
    return math.ceil(messages / rounds) if rounds else waves


def best_waves(
    demand: Demand, hops: Hops, merged: Stripes, budget: StagingBudget, topology: Topology
) -> tuple[float, int]:
    """A quick estimate of the seconds that hops take at best, and the number of waves that gives it."""
    if hops.is_local.all():
        return 0.0, 1
    nbytes = hops.elements * demand.wire_widths(hops)
    links, hop, loads = _link_loads(hops, nbytes, budget)
    by_hop, up_to, onwards = _busiest(links, hop, loads, topology)
    far = max_by(hop, links.crosses_nodes(topology.processes_per_node), len(by_hop))
    latencies = np.array([topology.intra_node.latency, topology.inter_node.latency])[far]
    opens = changes(links.sender, links.receiver)
    links, link_bytes = links[opens], np.add.reduceat(loads, np.flatnonzero(opens))
    in_one_wave = float(by_hop.sum() + latencies.sum()) + _posting_seconds(links, topology)

    # While a pipeline fills only the first hops run, and while it drains only the last. That costs `lost / waves`, or
    # nothing if all hop numbers load the same ports. With each wave's overhead, the sum is least at the root below.
    steady, fill = float(up_to[-1]), (len(by_hop) - 1) * _PIPELINE_LAG
    lost = max(0.0, _PIPELINE_LAG * float((up_to[:-1] + onwards[1:] - steady).sum()))
    largest_hop = int(nbytes[~hops.is_local].max())
    in_every_wave = link_bytes * len(hops) >= largest_hop  # `_sliced` gives the least hops fewer waves
    overhead = max(float(latencies.max()), 1e-9) / 2 + _posting_seconds(links[in_every_wave], topology)
    waves = min(int(math.sqrt(lost / overhead)), _most_waves(hops, merged, largest_hop))
    if waves < 2:
        return in_one_wave, 1
    waves = _in_whole_cycles(waves, link_bytes.max(), budget)
    return min((in_one_wave, 1), (steady + lost / waves + (waves + fill) * overhead + float(latencies.sum()), waves))
