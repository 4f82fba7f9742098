"""Options that several commands share."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from affinec.errors import AffinecError
from affinec.ir.sizes import bytes_of

if TYPE_CHECKING:
    from affinec.ir.budget import StagingBudget
    from affinec.ir.topology import Topology


def parse_size(text: str | int) -> int:
    try:
        return bytes_of(text)
    except AffinecError as error:
        raise typer.BadParameter(error.message) from None


Defines = Annotated[
    list[str] | None, typer.Option("-D", "--define", metavar="NAME=VALUE", help="Override a param of the spec.")
]
ConfigFile = Annotated[
    Path | None,
    typer.Option("--config", metavar="PATH", help="A config.json, or its folder, to fill the spec's params from."),
]
PerPeer = Annotated[
    int | None,
    typer.Option(
        "--staging-per-peer", parser=parse_size, metavar="SIZE", show_default="8MiB", help="Staging for one peer."
    ),
]
Total = Annotated[
    int | None,
    typer.Option(
        "--staging-total", parser=parse_size, metavar="SIZE", show_default="256MiB", help="Staging for one process."
    ),
]
TopologyFile = Annotated[
    Path | None,
    typer.Option("--topology", metavar="FILE|NAME", help="A topology file, or h100, h200, a100, b200 or gb200-nvl72."),
]


def params_of(defines: list[str] | None) -> dict[str, str]:
    """The `-D` options by name. The values stay text: the spec's params decide how to read them."""
    params = {}
    for define in defines or ():
        name, equals, value = define.partition("=")
        if not equals or not name.strip():
            raise typer.BadParameter(f"{define!r} is not NAME=VALUE", param_hint="-D")
        params[name.strip()] = value.strip()
    return params


def config_of(path: Path | None) -> dict[str, Any] | None:
    from affinec.files.model_config import read_config

    return None if path is None else read_config(path)


def budget_of(per_peer: int | None, total: int | None) -> StagingBudget:
    from affinec.ir.budget import StagingBudget

    return StagingBudget(per_peer or StagingBudget.bytes_per_peer, total or StagingBudget.total_bytes)


def topology_of(path: Path | None) -> Topology | None:
    from affinec.ir.topology import Topology

    return None if path is None else Topology.load(path)
