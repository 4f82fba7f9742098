"""`affinec check`."""

from pathlib import Path
from typing import Annotated

import typer

import affinec
from affinec.analysis.units import counted
from affinec.cli.options import ConfigFile, Defines, config_of, params_of
from affinec.cli.progress import working
from affinec.errors import SpecError, printable
from affinec.files.text import read_text


def command(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A .shard file.")],
    defines: Defines = None,
    config: ConfigFile = None,
    symbolic: Annotated[
        bool,
        typer.Option("--symbolic", help="Also show shapes and bytes as formulas, and the conditions on the params."),
    ] = False,
) -> None:
    """Check that every buffer is filled exactly once, and that the source covers the target."""
    params, model, text = params_of(defines), config_of(config), read_text(spec, SpecError)
    with working("checking"):
        loaded = affinec.parse(text, params, str(spec), config=model)
        affinec.plan_transfers(source=loaded.source, target=loaded.target)
    ends = " -> ".join(f"{layout.name} ({counted(layout.size, 'rank')})" for layout in (loaded.source, loaded.target))
    print(printable(f"ok: {ends}, {counted(loaded.source.base_count, 'tensor')}"))
    if symbolic:
        from affinec.layouts.dsl.formulas import report

        with working("finding formulas"):
            lines = list(report(text, params, str(spec), model))
        print("\n".join(map(printable, lines)))
