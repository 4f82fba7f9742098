"""`affinec inspect`."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import affinec
from affinec.cli.options import ConfigFile, Defines, PerPeer, TopologyFile, Total, topology_of
from affinec.cli.programs import program_of
from affinec.cli.progress import working
from affinec.errors import printable
from affinec.files.paths import refuse_to_replace, write_whole

if TYPE_CHECKING:
    from affinec.analysis.report import Costs

_NAME_WIDTH = 60


def _show(report: Costs) -> None:
    from rich.console import Console
    from rich.table import Table

    from affinec.analysis import summary

    # Wide enough that no figure is ever cut short: a narrow terminal wraps the lines itself.
    console = Console(markup=False, emoji=False, highlight=False, width=400)
    console.print(printable(summary.title_of(report)), style="bold")
    console.print(summary.setting_of(report), end="\n\n")
    for name, value, remark in summary.totals_of(report):
        console.print(f"{name:<17} {value:>10}  {remark}".rstrip())
    for title, header, rows in (summary.process_table(report), summary.tensor_table(report)):
        table = Table(box=None, pad_edge=False)
        table.add_column(header[0], max_width=_NAME_WIDTH, overflow="fold")
        for name in header[1:]:
            table.add_column(name, justify="right")
        for row in rows:
            table.add_row(*map(printable, row))
        console.print(f"\n{title}", style="bold")
        console.print(table)
    if report.notes:
        console.print("", *report.notes, sep="\n")


def command(
    path: Annotated[Path, typer.Argument(metavar="SPEC|PROGRAM", help="A .shard file or a compiled program.")],
    defines: Defines = None,
    config: ConfigFile = None,
    per_peer: PerPeer = None,
    total: Total = None,
    topology: TopologyFile = None,
    changed: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="Also price a delta run in which this share changed, such as 1%."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace, for Perfetto.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one HTML page.")] = None,
    replay: Annotated[
        bool, typer.Option("--replay", help="Prove, element by element, that a small program is right.")
    ] = False,
) -> None:
    """Say what a transfer costs, what limits it and how much memory it needs, without running it."""
    from affinec.ir.program_file import is_program

    if trace and html and trace.resolve() == html.resolve():
        raise typer.BadParameter("it names the same file as --trace", param_hint="--html")
    for output in (trace, html):
        refuse_to_replace(output, path, topology, config)
    priced_on = topology_of(topology) if is_program(path) else None
    program = program_of(path, defines, config, per_peer, total, topology)
    if replay:
        from affinec.analysis.replay import replay as prove

        with working("replaying"):
            elements = prove(program)
        print(f"replay: {elements:,} target elements, each written once from the right origin", file=sys.stderr)
    with working("simulating") as progress:
        report = affinec.inspect(program, priced_on, changed=changed, progress=progress)
        if trace:
            write_whole(trace, json.dumps(report.trace(), separators=(",", ":")))
        if html:
            write_whole(html, report.html())
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        _show(report)
