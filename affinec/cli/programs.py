"""The program behind a command's SPEC|PROGRAM argument."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import typer

import affinec
from affinec.cli.options import budget_of, params_of, topology_of
from affinec.cli.progress import working

if TYPE_CHECKING:
    from affinec.api.program import Program


def program_of(
    path: Path,
    defines: list[str] | None,
    config: Path | None,
    per_peer: int | None,
    total: int | None,
    topology_path: Path | None,
) -> Program:
    """Compiles a spec, or loads a program file. A program keeps its schedule, whatever `topology_path` says."""
    from affinec.ir.program_file import is_program

    if not is_program(path):
        params, topology = params_of(defines), topology_of(topology_path)
        with working("compiling"):
            spec = affinec.load(path, params, config=config)
            return affinec.compile(spec, budget=budget_of(per_peer, total), topology=topology)
    for option, value in (
        ("-D", defines),
        ("--config", config),
        ("--staging-per-peer", per_peer),
        ("--staging-total", total),
    ):
        if value:
            raise typer.BadParameter("it applies to a spec, and this is a compiled program", param_hint=option)
    return affinec.Program.load(path)
