"""What a transfer costs, before it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from affinec.analysis.bounds import Baseline, gather_and_broadcast, lower_bound
from affinec.analysis.deltas import DeltaCost, delta_cost
from affinec.analysis.estimate import estimate
from affinec.analysis.machine import RESOURCES
from affinec.analysis.timeline import Timeline
from affinec.analysis.trace import chrome_trace
from affinec.analysis.units import format_bytes
from affinec.geometry.columns import Floats, Ints, bounds_of, distinct, ints, sum_by
from affinec.geometry.meter import within_memory
from affinec.ir.schedule import Flows, Routes
from affinec.ir.topology import Topology, topology_to_json
from affinec.plan.exchanges import fetch_for, maxima_exchange
from affinec.plan.readings import Readings
from affinec.schedule.flows import Demand, find_flows
from affinec.schedule.program import ProgramIR

_COSTLIEST = 10


class ProcessCost(NamedTuple):
    process: int
    sent_bytes: int
    received_bytes: int
    local_copy_bytes: int
    staging_bytes: int
    rounds: int
    messages: int  # sent and received
    seconds: float  # until it has finished
    bubble_seconds: float  # of those, the time in which its busiest resource stands idle


class TensorCost(NamedTuple):
    """It stands for `alike` more tensors of the same geometry, which cost the same."""

    name: str
    network_bytes: int
    inter_node_bytes: int
    local_copy_bytes: int
    alike: int


class Busiest(NamedTuple):
    """The resource on which this schedule puts the most work."""

    process: int
    resource: str
    seconds: float


@dataclass(frozen=True, eq=False)
class Costs:
    """Bytes and rounds are those of the schedule. Times are simulated. docs/cost.md explains every field."""

    network_bytes: int
    inter_node_bytes: int
    relayed_bytes: int
    local_copy_bytes: int
    messages: int
    rounds: int
    staging_bytes: int
    direct_sent_bytes: int
    staged_sent_bytes: int
    direct_received_bytes: int
    staged_received_bytes: int
    seconds: float
    lower_bound_seconds: float
    bottleneck: str
    bottleneck_bytes: int
    busiest: Busiest | None
    gather_and_broadcast: Baseline
    notes: tuple[str, ...]
    tensors: tuple[TensorCost, ...] = field(repr=False)
    processes: tuple[ProcessCost, ...] = field(repr=False)
    topology: Topology = field(repr=False)
    program: ProgramIR = field(repr=False)
    timeline: Timeline = field(repr=False)
    delta: DeltaCost | None = None

    def to_json(self) -> dict[str, Any]:
        """What `affinec inspect --json` prints."""

        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return value._asdict() if hasattr(value, "_asdict") else list(map(plain, value))
            return topology_to_json(value) if isinstance(value, Topology) else value

        left_out = ("program", "timeline") if self.delta else ("program", "timeline", "delta")
        return {name: plain(value) for name, value in vars(self).items() if name not in left_out}

    def trace(self) -> dict[str, Any]:
        """The simulated run as a Chrome trace, ready for `json.dump`."""
        return chrome_trace(self.program, self.timeline)


def _per_element(routes: Routes, flows: Flows, widths: Ints) -> Floats:
    """By flow, the mean bytes that routes move for each of its elements. A route may run through several flows."""
    bounds = bounds_of(flows.elements)
    edges = np.concatenate([bounds[routes.flow] + routes.start, bounds[routes.flow] + routes.stop, bounds])
    place, examples = distinct(edges)
    changes = np.concatenate([widths, -widths, 0 * bounds])
    moved = bounds_of(np.cumsum(sum_by(place, changes, len(examples)))[:-1] * np.diff(edges[examples]))
    return np.diff(moved[place[-len(bounds) :]]) / flows.elements


def _costliest(program: ProgramIR, demand: Demand, per_node: int) -> tuple[TensorCost, ...]:
    schedule = program.transfer_schedule
    routes, flows = schedule.routes, schedule.flows
    widths, own = schedule.counted_widths(routes), routes.is_local
    kinds = ~own, routes.crosses_nodes(per_node), own
    each = np.stack([_per_element(routes, flows, np.where(chosen, widths, 0)) for chosen in kinds])
    repeats = ints([sum(times for _, times in end.repeats) for end in demand.ends])
    each[2] += repeats[demand.receivers] * schedule.widths[flows.stored_as]
    costs = []
    for placed, flow_of in zip(schedule.batches, schedule.flow_of, strict=True):
        network, between, local = map(round, (each[:, flow_of] @ placed.batch.template.sizes).tolist())
        name = program.plan.tensors[placed.batch.tensors[0]].name
        costs.append(TensorCost(name, network, between, local, len(placed.batch.tensors) - 1))
    costs.sort(key=lambda cost: (cost.network_bytes, cost.local_copy_bytes), reverse=True)
    return tuple(costs[:_COSTLIEST])


def _scale_notes(program: ProgramIR) -> tuple[str, ...]:
    """What a program that quantizes or dequantizes does before its transfer."""
    if not program.plan.computes:
        return ()
    source, readings, nbytes = program.source, Readings(program.source, program.target), 0
    for spec in filter(None, [fetch_for(source, readings), maxima_exchange(source, readings)[0]]):
        for buffer in spec.target.buffers:
            assert buffer.dtype is not None
            nbytes += buffer.dtype.size * int(ints(buffer.shapes)[buffer.spread.variants].sum())
    exchange = f"exchange at most {format_bytes(nbytes)}" if nbytes else "need no exchange"
    return (f"The source's ranks {exchange} to settle the scales. That, and computing them, is not in the estimate.",)


@within_memory("pricing")
def costs_of(program: ProgramIR, topology: Topology, changed: float | None, progress: Callable[[float], None]) -> Costs:
    schedule, overview, per_node = program.transfer_schedule, program.overview, topology.processes_per_node
    links, routes, named = schedule.links, schedule.routes, ints(schedule.processes)

    outcome, rounds, staging, direct, notes = estimate(program, topology, progress)
    demand = find_flows(schedule.batches, program.size, None)
    bound = lower_bound(program, demand, topology)
    ends = (links.sender, links.receiver)
    sent, received = (sum_by(end, overview.link_bytes, program.size)[named] for end in ends)
    messages = sum_by(np.concatenate(ends), np.tile(overview.link_messages, 2), program.size)[named]
    local = schedule.local_copy_bytes[named]
    columns = named, sent, received, local, staging, rounds, messages, outcome.finish, outcome.bubbles
    busiest = None
    if outcome.work.any():
        resource, place = divmod(int(outcome.work.argmax()), len(named))
        busiest = Busiest(int(named[place]), RESOURCES[resource], float(outcome.work.max()))
    network = int(sent.sum())
    relayed = (routes.elements * schedule.wire_widths(routes))[routes.is_forward]
    return Costs(
        network_bytes=network,
        inter_node_bytes=int(overview.link_bytes @ links.crosses_nodes(per_node)),
        relayed_bytes=int(relayed.sum()),
        local_copy_bytes=int(local.sum()),
        messages=int(overview.link_messages.sum()),
        rounds=int(rounds.max(initial=0)),
        staging_bytes=int(staging.max(initial=0)),
        direct_sent_bytes=direct[0],
        staged_sent_bytes=network - direct[0],
        direct_received_bytes=direct[1],
        staged_received_bytes=network - direct[1],
        seconds=outcome.seconds,
        lower_bound_seconds=bound.seconds,
        bottleneck=bound.bottleneck,
        bottleneck_bytes=bound.nbytes,
        busiest=busiest,
        gather_and_broadcast=gather_and_broadcast(program, demand, topology),
        notes=notes + outcome.timeline.notes + _scale_notes(program),
        tensors=_costliest(program, demand, per_node),
        processes=tuple(map(ProcessCost, *(column.tolist() for column in columns))),
        topology=topology,
        program=program,
        timeline=outcome.timeline,
        delta=None if changed is None else delta_cost(program, topology, changed),
    )
