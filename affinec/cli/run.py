"""`affinec run`."""

import json
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from affinec.cli.options import ConfigFile, Defines, PerPeer, TopologyFile, Total, config_of, params_of
from affinec.cli.programs import program_of
from affinec.errors import TransferError
from affinec.files.paths import refuse_to_replace, write_whole
from affinec.runtime.transports import TRANSPORTS


class DeviceKind(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


TransportKind = StrEnum("TransportKind", ["auto", *TRANSPORTS])  # type: ignore[misc]
AUTO = TransportKind("auto")


def command(
    path: Annotated[Path, typer.Argument(metavar="SPEC|PROGRAM", help="A .shard file or a compiled program.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Compare the targets with NumPy's views of the spec.")
    ] = False,
    local: Annotated[bool, typer.Option("--local", help="Play every rank in this process.")] = False,
    device: Annotated[DeviceKind, typer.Option(help="Where the buffers live.")] = DeviceKind.cpu,
    transport: Annotated[TransportKind, typer.Option(help="How processes exchange bytes.")] = AUTO,
    repeat: Annotated[int, typer.Option(min=1, help="Runs to take the median of.")] = 3,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for a silent process.")] = 300,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Chrome trace of the last run.")] = None,
    defines: Defines = None,
    config: ConfigFile = None,
    per_peer: PerPeer = None,
    total: Total = None,
    topology: TopologyFile = None,
) -> None:
    """Move generated data, and print what moved and how fast."""
    from affinec.analysis.units import format_bytes, format_rate, format_seconds
    from affinec.ir.program_file import is_program

    if verify and is_program(path):
        raise typer.BadParameter("it needs the spec, and this is a compiled program", param_hint="--verify")
    if local and (trace or transport != AUTO):
        raise typer.BadParameter("--trace and --transport need real processes", param_hint="--local")
    refuse_to_replace(trace, path, topology, config)
    program = program_of(path, defines, config, per_peer, total, topology)

    from affinec.cluster.launch import torchrun_rank
    from affinec.trial.run import Trial, check_buffers_fit, run_here, run_on_processes

    trial = Trial(
        path if verify else None, params_of(defines), device.value, transport.value, repeat, timeout, config_of(config)
    )
    joined = torchrun_rank() is not None and not local
    if not joined:
        check_buffers_fit(program)
    with tempfile.TemporaryDirectory(prefix="affinec-") as folder:
        result = run_here(program, trial) if local else run_on_processes(program, trial, Path(folder))
    if result.faults:
        raise TransferError("\n".join(["the targets differ from NumPy's views of the spec:", *result.faults[:10]]))
    if joined and torchrun_rank():
        return

    where = "in one process" if local else f"on {program.size} process{'es' * (program.size != 1)}"
    if result.transports:
        where += f", over {' and '.join(result.transports)}"
    print(f"sent {format_bytes(result.sent)} and copied {format_bytes(result.local)} locally, {where}")
    rate = format_rate((result.sent + result.local) / result.seconds)
    print(f"{format_seconds(result.seconds)} a run, {rate} (median of {repeat})")
    if verify:
        print("verified: every target equals NumPy's view of the spec")
    if trace:
        from affinec.analysis.trace import measured_trace

        write_whole(trace, json.dumps(measured_trace(program, result.intervals)))
