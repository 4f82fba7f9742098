"""Compiling, as users call them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property

from affinec.api.layout import Layout, public_layout
from affinec.compiler import endpoints_of, run_passes
from affinec.errors import expect
from affinec.ir.budget import PlanBudget, StagingBudget, TransferEndpoints, whole_number
from affinec.ir.layout import MAX_PROCESSES, Spec
from affinec.ir.plan import Plan
from affinec.ir.program_file import load_program
from affinec.ir.topology import DEFAULT_TOPOLOGY, Topology
from affinec.schedule.expand.process import Overview, ProcessSchedule
from affinec.schedule.program import ProgramIR


class Program(ProgramIR):
    """A compiled transfer. Make one with `affinec.compile` or `Program.load`."""

    @cached_property
    def source(self) -> Layout:
        return public_layout(self.plan.source)

    @cached_property
    def target(self) -> Layout:
        return public_layout(self.plan.target)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Program:
        contents, digest = load_program(path)
        program = Program(*contents)
        program.__dict__["digest"] = digest  # fills the cached property, which would encode the program again
        return program


def _check_options(endpoints: object, budget: object, topology: object) -> None:
    expect("endpoints", endpoints, TransferEndpoints | None, "a TransferEndpoints")
    expect("budget", budget, StagingBudget | None, "a StagingBudget")
    expect("topology", topology, Topology | None, "a Topology")


def compile(
    spec: Spec | Plan,
    endpoints: TransferEndpoints | None = None,
    budget: StagingBudget | None = None,
    *,
    topology: Topology | None = None,
    limits: PlanBudget | None = None,
) -> Program:
    """Compiles a spec, or a plan, to the schedules of all processes."""
    expect("what is compiled", spec, Spec | Plan, "a spec from affinec.load, or a plan")
    _check_options(endpoints, budget, topology)
    topology = topology or DEFAULT_TOPOLOGY
    (plan,), schedule = run_passes([spec], endpoints, budget or StagingBudget(), topology, limits)
    return Program(plan, endpoints or endpoints_of(plan), topology, schedule)


def schedule_transfers(
    plans: Plan | Iterable[Plan],
    endpoints: TransferEndpoints | None = None,
    budget: StagingBudget | None = None,
    element_size: int | None = None,
    process: int | None = None,
    *,
    topology: Topology | None = None,
) -> dict[int, ProcessSchedule]:
    """The schedule of one process, or of all that the endpoints name. It needs no buffers and no communication."""
    plans = list(plans) if isinstance(plans, Iterable) else [plans]
    for plan in plans:
        expect("each plan", plan, Plan, "what plan_transfers returns")
    _check_options(endpoints, budget, topology)
    if element_size is not None:
        element_size = whole_number(element_size, "element_size", 1, 256)
    _, schedule = run_passes(
        plans, endpoints, budget or StagingBudget(), topology or DEFAULT_TOPOLOGY, None, element_size
    )
    overview = Overview(schedule)
    named = sorted({*endpoints.source.values(), *endpoints.target.values()}) if endpoints else schedule.processes
    wanted = named if process is None else [whole_number(process, "process", high=MAX_PROCESSES - 1)]
    return {each: ProcessSchedule(overview, each) for each in wanted}
