"""Relays for very many holders and receivers, whose hops number holders plus receivers rather than their product.

Flows with the same receivers and storages follow one another in every receiver's stream, so one hop can pass them all
on. Their holders feed it one after the other, each in the waves where its flow lies. A receiver that is itself one of
those holders gets its own small share back with the rest.
"""

from typing import NamedTuple

import numpy as np

from affinec.geometry.columns import Ints, bounds_of, groups_of, ints
from affinec.ir.schedule import Hops
from affinec.ir.topology import Topology
from affinec.schedule.flows import Demand
from affinec.schedule.rings import Ring
from affinec.schedule.senders import Requests, choose_senders
from affinec.schedule.waves import Stripes

MERGE_FROM = 8_000_000
"""Past this many routes, a route for each flow and receiver would cost more to compile than it could gain."""

_LEAST_FLOWS = 4
_START_SHIFT = 0.618  # of a stripe, from its start to the next one's; the golden ratio spreads their holders evenly


class MergedRelays(NamedTuple):
    stripes: Stripes
    other_flows: Ints  # the plain flows that are still to be routed


class _Stripe(NamedTuple):
    """It is sent from somewhere in its middle to its end, and then from its start."""

    requests: Requests  # of its first receiver
    offset: Ints  # by request, the elements of the stripe that are sent before it
    forwards: Stripes


def merge_relays(demand: Demand, topology: Topology) -> MergedRelays:
    """Routes the plain flows that gain by merging. Below `MERGE_FROM` routes there are none."""
    per_node, table, is_left = topology.processes_per_node, demand.flows, ~demand.is_sum
    flows = np.flatnonzero(is_left) if demand.least_routes().sum() > MERGE_FROM else ints([])
    stripes: list[_Stripe] = []
    keys = demand.receivers, table.sent_as, table.relayed_as, table.stored_as
    for group in groups_of(flows, *(key[flows] for key in keys)):
        if len(group) >= _LEAST_FLOWS and len(np.unique(demand.receivers_of(group[0]) // per_node)) > 1:
            found = _stripes_of(demand, group, per_node, len(stripes))
            is_left[group] = not found
            stripes += found
    requests = Requests.concatenate([stripe.requests for stripe in stripes])
    offset = np.concatenate([ints([]), *(stripe.offset for stripe in stripes)])
    size = ints([stripe.requests.elements.sum() for stripe in stripes]).repeat([len(each.offset) for each in stripes])
    rows, hops = choose_senders(demand, requests, per_node)
    feeds = Stripes(**vars(hops), offset=offset[rows] + hops.start - requests.start[rows], stripe_size=size[rows])
    return MergedRelays(Stripes.concatenate([feeds, *(stripe.forwards for stripe in stripes)]), np.flatnonzero(is_left))


def _stripes_of(demand: Demand, flows: Ints, per_node: int, earlier: int) -> list[_Stripe]:
    """Lays the flows end to end and cuts them into equal stripes. `earlier` counts the stripes made so far.

    There are none if some stripe could only begin at one of its own holders, which would have to send to itself.
    """
    receivers, bounds = demand.receivers_of(flows[0]), bounds_of(demand.flows.elements[flows])
    ring, stripes = Ring(receivers, per_node), []
    count = 2 * ring.width  # from two nodes that lie opposite
    for number in range(count):
        start, stop = int(bounds[-1]) * number // count, int(bounds[-1]) * (number + 1) // count
        if start == stop:
            continue
        size = stop - start
        first_sent = start + int(size * ((earlier + number) * _START_SHIFT % 1)) // 16 * 16
        edges = np.union1d(bounds[(start < bounds) & (bounds < stop)], [start, first_sent, stop])
        row = np.searchsorted(bounds, edges[:-1], side="right") - 1
        holders = [process for end in np.unique(demand.holders[flows[row]]) for process in demand.ends[end].processes]
        free = np.flatnonzero(~np.isin(ring.nodes, np.intersect1d(holders, receivers) // per_node))
        if not len(free):
            return []
        (root,), tree = ring.trees(free[[number % 2 * len(free) // 2]], ints([number // 2]))
        sender, receiver, hop = tree[:, 0]
        requests = Requests(flows[row], edges[:-1] - bounds[row], edges[1:] - bounds[row], np.full_like(row, root))
        # Every edge of the tree passes on the part that is sent first, and then the other.
        halves = {"flow": flows[0], "start": [[first_sent], [start]], "stop": [[stop], [first_sent]]}
        parts = Hops.of(**halves, sender=sender, receiver=receiver, is_forward=True, addend=-1, hops_before=hop)
        forwards = Stripes.of(**vars(parts), offset=(parts.start - first_sent) % size, stripe_size=size)
        stripes.append(_Stripe(requests, (edges[:-1] - first_sent) % size, forwards[forwards.elements > 0]))
    return stripes
