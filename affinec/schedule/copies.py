"""Decides how the flows that are not sums reach their receivers: all straight from a holder, or all through relays."""

from dataclasses import replace

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.columns import Ints, bounds_of, distinct, gather_runs, groups_of, ints, order_by, sum_by
from affinec.geometry.meter import check_memory
from affinec.ir.budget import StagingBudget
from affinec.ir.schedule import Hops, Routes
from affinec.ir.topology import Topology
from affinec.schedule.flows import Demand
from affinec.schedule.rings import Ring
from affinec.schedule.senders import Requests, choose_senders, split_by_shares
from affinec.schedule.waves import Stripes, best_waves

MAX_ROUTES = 100_000_000
_GOOD_STRIPE = 64 << 20  # bytes
_RELAY_SHARE = 0.97  # of the direct time, which relays must beat: the estimate is too rough to tell smaller gains
_ROUTE_MEMORY, _FLOW_MEMORY = 150, 250  # the least bytes that compiling takes for each


def route_copies(
    demand: Demand, flows: Ints, merged: Stripes, budget: StagingBudget, topology: Topology
) -> tuple[Hops, int]:
    """The merged relays, then the flows sent directly or relayed, whichever is faster; and the best number of waves."""
    count = demand.least_routes()[np.append(flows, np.flatnonzero(demand.is_sum))].sum()
    if count > MAX_ROUTES:
        raise LimitError(f"the transfer has {count:,.0f} routes between processes, past the limit of {MAX_ROUTES:,}")
    check_memory(count * _ROUTE_MEMORY + len(demand.flows) * _FLOW_MEMORY, f"scheduling {count:,.0f} routes")

    ways = [_direct(demand, flows, topology.processes_per_node)]
    if demand.size > topology.processes_per_node:
        ways += filter(None, [_relayed(demand, flows, topology.processes_per_node)])
    if len(ways) == 1 and not len(merged):
        return ways[0], 1
    ways = [Hops.concatenate([merged, hops]) for hops in ways]
    seconds, waves = zip(*(best_waves(demand, hops, merged, budget, topology) for hops in ways), strict=True)
    best = -1 if seconds[-1] < _RELAY_SHARE * seconds[0] else 0
    return ways[best], waves[best]


def _whole_flows(demand: Demand, flows: Ints, receivers: Ints) -> Requests:
    """The two columns broadcast against each other."""
    return Requests.of(flow=flows, start=0, stop=demand.flows.elements[flows], receiver=receivers)


def _direct(demand: Demand, flows: Ints, per_node: int) -> Hops:
    """Every receiver gets its own copy from a holder."""
    rows, receiver = gather_runs(bounds_of(demand.end_sizes), demand.receivers[flows])
    return choose_senders(demand, _whole_flows(demand, flows[rows], demand.end_processes[receiver]), per_node)[1]


def _home_nodes(demand: Demand, flows: Ints, per_node: int) -> tuple[list[frozenset[int]], Ints]:
    """The distinct sets of nodes that both hold and need a flow, and for each flow an index into them."""
    nodes = [frozenset(process // per_node for process in end.processes) for end in demand.ends]
    pair, examples = distinct(demand.holders[flows], demand.receivers[flows])
    ends = zip(demand.holders[flows[examples]].tolist(), demand.receivers[flows[examples]].tolist(), strict=True)
    homes: dict[frozenset[int], int] = {}
    home_of = ints([homes.setdefault(nodes[held] & nodes[needed], len(homes)) for held, needed in ends])
    return list(homes), home_of[pair]


def _relayed(demand: Demand, flows: Ints, per_node: int) -> Hops | None:
    """Every byte enters a node once, spreads inside it and goes on to the next node. None if none would be relayed."""
    homes, home_of = _home_nodes(demand, flows, per_node)
    order = order_by(demand.receivers[flows], home_of)
    requests, tree_of, edges, tree_sizes = [], [], [np.zeros((3, 0), np.int64)], [0]  # tree 0 passes nothing on
    for number, rows in enumerate(groups_of(order, demand.receivers[flows[order]], home_of[order])):
        group, home = flows[rows], homes[home_of[rows[0]]]
        receivers = demand.receivers_of(group[0])
        # A node that holds the flow serves its own receivers directly.
        near = np.isin(receivers // per_node, list(home))
        requests.append(_whole_flows(demand, group[:, None], receivers[near]))
        tree_of.append(np.zeros(len(requests[-1]), np.int64))
        if not near.all():
            # With more stripes than holders, or very small ones, messages would only get smaller.
            nbytes = int(demand.flows.elements[group] @ demand.sent_widths(group))
            wanted = min(int(demand.end_sizes[demand.holders[group]].sum()), 1 + nbytes // _GOOD_STRIPE)
            ring = Ring(receivers[~near], per_node)
            roots, trees = ring.trees(*ring.stripes(wanted, max(home, default=-1), rotation=number))
            _, stripe, parts = split_by_shares(demand, _whole_flows(demand, group, roots[0]), np.ones(len(roots)))
            requests.append(replace(parts, receiver=roots[stripe]))
            tree_of.append(len(tree_sizes) + stripe)
            edges.append(trees.reshape(3, -1))
            tree_sizes += [trees.shape[2]] * len(roots)
    if not any(tree_sizes):
        return None

    # Whatever a root gets from a holder goes on along every edge of its tree.
    rows, first_hops = choose_senders(demand, Requests.concatenate(requests), per_node)
    root, edge = gather_runs(bounds_of(tree_sizes), np.concatenate(tree_of)[rows])
    sender, receiver, before = np.concatenate(edges, axis=1)[:, edge]
    forwards = replace(first_hops[root], sender=sender, receiver=receiver, is_forward=before > 0, hops_before=before)
    return Hops.concatenate([first_hops, forwards])


def local_copy_bytes(demand: Demand, routes: Routes) -> Ints:
    """What each process reads from its own source, and copies from one of its targets to another."""
    flows, own = demand.flows, routes[routes.is_local]
    totals = sum_by(own.sender, own.elements * demand.counted_widths(own), demand.size)
    by_end = sum_by(demand.receivers, flows.elements * demand.widths[flows.stored_as], len(demand.ends))
    for end, nbytes in zip(demand.ends, by_end.tolist(), strict=True):
        for process, times in end.repeats:
            totals[process] += times * nbytes
    return totals
