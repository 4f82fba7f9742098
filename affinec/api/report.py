"""Pricing, as users call it."""

from collections.abc import Callable

from affinec.analysis.deltas import share_of
from affinec.analysis.page import page_of
from affinec.analysis.report import Costs, costs_of
from affinec.api.program import Program, compile
from affinec.errors import AffinecError
from affinec.ir.layout import Spec
from affinec.ir.plan import Plan
from affinec.ir.topology import Topology


class Report(Costs):
    """What a transfer costs. docs/cost.md explains every field."""

    def html(self) -> str:
        """One self-contained page."""
        return page_of(self)


def inspect(
    program: Program | Spec | Plan,
    topology: Topology | None = None,
    *,
    changed: float | str | None = None,
    progress: Callable[[float], None] | None = None,
) -> Report:
    """Prices a program as it is, on `topology` or else on the one that it was made for. A spec is compiled first.

    With `changed`, a share such as 0.01 or "1%", the report's `delta` prices a delta run too.
    `progress` is called now and then with the share of the simulation that is done.
    """
    share = None if changed is None else share_of(changed)
    if not isinstance(program, Program | Spec | Plan):
        raise AffinecError(f"inspect takes a program or a spec, not {type(program).__name__}", help="see affinec.load")
    if not isinstance(topology, Topology | None):
        raise AffinecError(f"topology must be a Topology, not {type(topology).__name__}", help="see Topology.load")
    if not isinstance(program, Program):
        program = compile(program, topology=topology)
    return Report(**vars(costs_of(program, topology or program.topology, share, progress or (lambda done: None))))
