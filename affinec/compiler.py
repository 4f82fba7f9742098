"""Every pass of the compiler, in order. `affinec/schedule/__init__.py` follows a small transfer through them."""

from collections.abc import Sequence

from affinec.geometry.meter import within_memory
from affinec.ir.budget import PlanBudget, StagingBudget, TransferEndpoints
from affinec.ir.layout import Spec
from affinec.ir.plan import Plan
from affinec.ir.schedule import Schedule, place
from affinec.ir.topology import Topology
from affinec.plan.planner import check_layouts, plan_regions
from affinec.schedule.copies import local_copy_bytes, route_copies
from affinec.schedule.flows import find_flows
from affinec.schedule.merged_relays import merge_relays
from affinec.schedule.sums import route_sums
from affinec.schedule.waves import cut_into_waves, one_at_a_time


def endpoints_of(plan: Plan) -> TransferEndpoints:
    """Where the layouts themselves put their ranks."""
    return TransferEndpoints(dict(enumerate(plan.source.processes)), dict(enumerate(plan.target.processes)))


@within_memory("compiling")
def run_passes(
    transfers: Sequence[Spec | Plan],
    endpoints: TransferEndpoints | None,
    budget: StagingBudget,
    topology: Topology,
    limits: PlanBudget | None = None,
    element_size: int | None = None,
) -> tuple[list[Plan], Schedule]:
    """The plan of each transfer, and one schedule for them all. schedule/expand/ later lists one process's part."""
    plans = []
    for transfer in transfers:
        if isinstance(transfer, Spec):
            # Check: prove that the pieces of each layout fill each of its buffers exactly once.
            checked = check_layouts(transfer.source, transfer.target, limits)
            # Plan: cut each tensor into regions that the same ranks hold and need, and prove that none is missing.
            transfer = plan_regions(checked)
        plans.append(transfer)

    # Place: give every rank its process.
    batches, processes = place([(plan, endpoints or endpoints_of(plan)) for plan in plans])
    # Flows: lay the regions that the same processes hold and need end to end. No later pass sees a tensor.
    demand = find_flows(batches, max(processes, default=-1) + 1, element_size)
    # Merged relays: only in a very large transfer, let one relay pass on many flows.
    merged = merge_relays(demand, topology)
    # Copies: send the other flows that are not sums directly or round rings of relays. senders.py picks holders.
    hops, waves = route_copies(demand, merged.other_flows, merged.stripes, budget, topology)
    # Sums: choose which group of addends is read, and which receivers add it up.
    sums = route_sums(demand, topology)
    # Waves: slice the hops so that relays form a pipeline. Rounds (links.py): fit the messages to the budget.
    timing = cut_into_waves(demand, [hops, sums], merged.stripes, waves, budget, topology.processes_per_node)
    if timing is None:
        # The budget cannot hold one element of every hop at once, which sums need. So the hops go one after another.
        timing = one_at_a_time(demand, [hops, route_sums(demand, topology, always_share=True)], budget)

    return plans, Schedule(
        batches=batches,
        flow_of=demand.flow_of,
        storages=demand.storages,
        widths=demand.widths,
        flows=demand.flows,
        processes=processes,
        local_copy_bytes=local_copy_bytes(demand, timing.routes),
        budget=budget,
        **timing._asdict(),
    )
