"""What any schedule must cost, and what the usual one does. Both follow from the layouts, not from our schedule."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.errors import first_few
from affinec.geometry.columns import distinct, ints, rows_of, sum_by
from affinec.ir.schedule import PlacedBatch
from affinec.ir.topology import Link, Topology
from affinec.schedule.flows import Demand
from affinec.schedule.program import ProgramIR

Group = frozenset[int]


class Bound(NamedTuple):
    seconds: float
    bottleneck: str
    nbytes: int  # what must pass through it


class Baseline(NamedTuple):
    """Each tensor is gathered on one process, and broadcast whole to every target process, which keeps its part."""

    seconds: float
    network_bytes: int
    staging_bytes: int


class _Need(NamedTuple):
    """Values that some processes need. They are held, or each of their addends is, by a group of replicas."""

    holders: tuple[Group, ...]
    receivers: Group
    nbytes: int  # in the narrowest form that they take


def _needs(batches: Sequence[PlacedBatch], demand: Demand) -> list[_Need]:
    """Of a tensor that targets store in several ways, only the largest counts: the others might be made from it."""
    flows = demand.flows
    widths = np.minimum(demand.widths[flows.sent_as], demand.widths[flows.stored_as])
    elements = np.zeros(len(flows), np.int64)
    for placed, flow in zip(batches, demand.flow_of, strict=True):
        sizes, stored = placed.batch.template.sizes, flows.stored_as[flow]
        chosen = stored == sum_by(stored, sizes * widths[flow], len(demand.storages)).argmax()
        np.add.at(elements, flow, sizes * chosen * len(placed.batch.tensors))
    pair, examples = distinct(demand.holders, demand.receivers)
    nbytes = sum_by(pair, elements * widths, len(examples))
    groups = [tuple(frozenset(p.processes[n :: p.addends]) for n in range(p.addends)) for p in demand.ends]
    rows = rows_of(demand.holders[examples], demand.receivers[examples], nbytes)
    return [_Need(groups[holders], groups[receivers][0], count) for holders, receivers, count in rows if count]


def _on_nodes(needs: list[_Need], per_node: int) -> list[_Need]:
    groups = {group for need in needs for group in (*need.holders, need.receivers)}
    nodes = {group: frozenset(process // per_node for process in group) for group in groups}
    merged: Counter[tuple[tuple[Group, ...], Group]] = Counter()
    for need in needs:
        merged[tuple(dict.fromkeys(nodes[group] for group in need.holders)), nodes[need.receivers]] += need.nbytes
    return [_Need(*ends, nbytes) for ends, nbytes in merged.items()]


def _entering(needs: list[_Need]) -> Counter[int]:
    """The bytes that each place needs and lacks."""
    wanted: Counter[Group] = Counter()
    entering: Counter[int] = Counter()
    for need in needs:
        wanted[need.receivers] += need.nbytes
        for place in need.receivers.intersection(*need.holders):
            entering[place] -= need.nbytes
    for places, nbytes in wanted.items():
        for place in places:
            entering[place] += nbytes
    return entering


def _leaving(needs: list[_Need]) -> Counter[Group]:
    """For groups of places, bytes that only they hold and that are needed elsewhere."""
    leaving: Counter[Group] = Counter()
    everywhere = frozenset().union(*{group for need in needs for group in need.holders})
    for need in needs:
        for group in {*need.holders, everywhere}:
            if not need.receivers <= group:
                leaving[group] += need.nbytes
    return leaving


def _named(places: Group, one: str, many: str) -> str:
    ordered = sorted(places)
    if len(ordered) == 1:
        return f"{one} {ordered[0]}"
    if ordered[-1] - ordered[0] == len(ordered) - 1:
        return f"{many} {ordered[0]}-{ordered[-1]}"
    return f"{many} {first_few(ordered, 4)}"


def _between_nodes(program: ProgramIR, topology: Topology) -> Link:
    """The link at its best: when a process exchanges with all the other nodes at once."""
    link, limit = topology.inter_node, topology.peer_bandwidth
    others = len({process // topology.processes_per_node for process in program.transfer_schedule.processes}) - 1
    if limit is None or others < 1 or link.shared_memory:
        return link
    return replace(link, bandwidth=min(link.bandwidth, limit * others))


def _cuts(program: ProgramIR, demand: Demand, topology: Topology) -> Iterator[Bound]:
    per_node, far = topology.processes_per_node, _between_nodes(program, topology)
    node_sizes = Counter(process // per_node for process in program.transfer_schedule.processes)

    def links_of(process: int) -> list[Link]:
        near = [topology.intra_node] if node_sizes[process // per_node] > 1 else []
        return [*near, far] if len(node_sizes) > 1 else near

    def through(links: list[Link], nbytes: int, name: str) -> Bound:
        return Bound(min(link.latency for link in links) + nbytes / sum(link.bandwidth for link in links), name, nbytes)

    needs = _needs(program.transfer_schedule.batches, demand)
    by_node = _on_nodes(needs, per_node)
    for nodes, nbytes in _leaving(by_node).items():
        ports = sum(node_sizes[node] for node in nodes)
        name = f"the links out of {_named(nodes, 'node', 'nodes')}"
        yield Bound(far.latency + nbytes / (far.bandwidth * ports), name, nbytes)
    for node, nbytes in sorted(_entering(by_node).items()):
        if nbytes:
            yield through([far] * node_sizes[node], nbytes, f"the links into node {node}")
    for group, nbytes in _leaving(needs).items():
        links = [link for process in group for link in links_of(process)]
        yield through(links, nbytes, f"the links out of {_named(group, 'process', 'processes')}")
    for process, nbytes in sorted(_entering(needs).items()):
        if nbytes:
            yield through(links_of(process), nbytes, f"the links into process {process}")
    for process, nbytes in sorted(_entering([need._replace(holders=(Group(),)) for need in needs]).items()):
        bandwidth = topology.copy.bandwidth + sum(link.bandwidth for link in links_of(process))
        yield Bound(nbytes / bandwidth, f"writing the targets of process {process}", nbytes)


def lower_bound(program: ProgramIR, demand: Demand, topology: Topology) -> Bound:
    """The tightest of several cuts. No schedule among the same processes is faster, relays and all."""
    bound = max(_cuts(program, demand, topology), key=lambda cut: cut.seconds, default=Bound(0.0, "nothing", 0))
    return bound._replace(seconds=bound.seconds * (1 - 1e-9))  # rounded down, to stay below a sum of many floats


def gather_and_broadcast(program: ProgramIR, demand: Demand, topology: Topology) -> Baseline:
    """With the first source process as the root, a perfectly pipelined broadcast, and copies that cost nothing."""
    if not len(demand.flows):
        return Baseline(0.0, 0, 0)
    per_node, root = topology.processes_per_node, min(program.endpoints.source.values())
    links = (topology.intra_node, _between_nodes(program, topology))
    sizes = []
    for placed, flow_of in zip(program.transfer_schedule.batches, demand.flow_of, strict=True):
        width = int(demand.widths[demand.flows.sent_as[flow_of]].max(initial=0))
        sizes += [program.plan.tensors[number].numel * width for number in placed.batch.tensors.tolist()]

    gathered = [0, 0]
    held = sum_by(demand.holders, demand.flows.elements * demand.widths[demand.flows.sent_as], len(demand.ends))
    for end, nbytes in zip(demand.ends, held.tolist(), strict=True):
        for addend in range(end.addends if nbytes else 0):
            holders = end.processes[addend :: end.addends]
            if root not in holders:
                gathered[all(holder // per_node != root // per_node for holder in holders)] += nbytes
    used = [(link, nbytes) for link, nbytes in zip(links, gathered, strict=True) if nbytes]
    seconds = max((len(sizes) * link.latency + nbytes / link.bandwidth for link, nbytes in used), default=0.0)

    receivers = (demand.ends[end].processes for end in np.unique(demand.receivers))
    targets = ints(list(set().union(*receivers) - {root}))
    if len(targets):
        link = links[bool((targets // per_node != root // per_node).any())]
        seconds += len(sizes) * link.latency + sum(sizes) / link.bandwidth
    return Baseline(seconds + topology.per_run, sum(gathered) + sum(sizes) * len(targets), max(sizes))
