"""`affinec compile`."""

from enum import StrEnum
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

import affinec
from affinec.cli.options import (
    ConfigFile,
    Defines,
    PerPeer,
    TopologyFile,
    Total,
    budget_of,
    params_of,
    topology_of,
)
from affinec.cli.progress import working
from affinec.errors import printable
from affinec.files.paths import refuse_to_replace


class Emitted(StrEnum):
    layout = "layout"
    plan = "plan"
    schedule = "schedule"


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A .shard file.")],
    output: Annotated[Path | None, typer.Option("-o", "--output", metavar="PROGRAM", help="The file to write.")] = None,
    emit: Annotated[Emitted | None, typer.Option(help="Print a stage as text.")] = None,
    defines: Defines = None,
    config: ConfigFile = None,
    per_peer: PerPeer = None,
    total: Total = None,
    topology: TopologyFile = None,
) -> None:
    """Compile a spec to a program file."""
    if output is None and emit is None:
        raise typer.BadParameter("say where to write the program, or what to --emit", param_hint="-o")
    refuse_to_replace(output, spec, topology, config)
    with working("compiling"):
        loaded = affinec.load(spec, params_of(defines), config=config)
        program = affinec.compile(loaded, budget=budget_of(per_peer, total), topology=topology_of(topology))
        if output is not None:
            program.save(output)
    if emit is None:
        print(printable(f"wrote {output}: {program.source.name} -> {program.target.name} on {program.size} processes"))
        return

    from affinec.analysis.emit import layout_text, plan_text, schedule_text

    stages = {
        Emitted.layout: chain(layout_text(program.source), layout_text(program.target)),
        Emitted.plan: plan_text(program.plan),
        Emitted.schedule: schedule_text(program),
    }
    for line in stages[emit]:
        print(printable(line))
