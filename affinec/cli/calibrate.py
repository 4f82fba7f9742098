"""`affinec calibrate`."""

import math
from pathlib import Path
from typing import Annotated

import typer

from affinec.cli.run import AUTO, DeviceKind, TransportKind
from affinec.errors import AffinecError
from affinec.files.paths import write_whole

_LINKS = ("intra_node", "inter_node")


def command(
    output: Annotated[Path, typer.Option("-o", "--output", metavar="FILE", help="The topology file to write.")],
    device: Annotated[DeviceKind, typer.Option(help="Where the buffers live.")] = DeviceKind.cpu,
    transport: Annotated[TransportKind, typer.Option(help="How processes exchange bytes.")] = AUTO,
    repeat: Annotated[int, typer.Option(min=1, max=10_000, help="Times to measure each probe.")] = 15,
    scale: Annotated[
        float | None,
        typer.Option(min=0.001, max=64, show_default="1, or 4 on a GPU", help="Multiply the probes' sizes by this."),
    ] = None,
) -> None:
    """Measure the links and copy speeds of this machine or, under torchrun, of the cluster."""
    from affinec.calibration.fit import fitted_topology
    from affinec.calibration.measure import measure
    from affinec.cluster.launch import launch, torchrun_rank
    from affinec.ir.topology import topology_text

    writes = not torchrun_rank()
    if writes and (output.is_dir() or not output.parent.is_dir()):
        problem = "it is a folder" if output.is_dir() else f"there is no folder {output.parent}"
        raise AffinecError(f"cannot write {output}: {problem}")
    if scale is not None and math.isnan(scale):
        raise typer.BadParameter("it is not a number", param_hint="--scale")
    scale = scale or (4 if device is DeviceKind.cuda else 1)
    measured = launch(measure, 2, device.value, transport.value, repeat, scale)[0]
    if writes:
        size = measured["nodes"] * measured["processes_per_node"]
        lines = [f"# From affinec calibrate --device {device} --transport {transport}, on {size} processes."]
        lines += [f"# [{name}] was not measured, and is the default." for name in _LINKS if name not in measured]
        text = "\n".join([*lines, topology_text(fitted_topology(measured))])
        print(text, end="")
        write_whole(output, text)
