"""`affinec checksum`."""

from pathlib import Path
from typing import Annotated

import typer

from affinec.cli.convert import Config, From, MemoryBound, Prefix, wrong_options_as_usage
from affinec.cli.options import Defines, params_of
from affinec.errors import FormatError, printable


def command(
    path: Annotated[Path, typer.Argument(metavar="CHECKPOINT", help="Anything that `convert` reads.")],
    spec: Annotated[Path | None, typer.Option(metavar="SPEC", help="A spec whose source describes it.")] = None,
    from_: From = None,
    defines: Defines = None,
    config: Config = None,
    prefix: Prefix = None,
    memory: MemoryBound = None,
) -> None:
    """Print a checksum of each tensor that does not depend on how it is sharded."""
    from affinec.checkpoint.checksum import checksums
    from affinec.checkpoint.decide.layouts import Input
    from affinec.checkpoint.execute.replicas import describe_conflicts

    with wrong_options_as_usage():
        input = Input.of(path, prefix, from_, spec, params_of(defines), config)
    found = checksums(input, memory)
    for tensor, value, elements, conflict in found:
        held = f"  ({elements} of {tensor.numel} elements)" if elements != tensor.numel else ""
        digits = "replicas differ!" if conflict else f"{value:016x}"
        print(printable(f"{digits}  {tensor.name}  {tensor.dtype}{list(tensor.shape)}{held}"))
    if conflicts := {each.tensor.name: each.conflict for each in found if each.conflict}:
        raise FormatError(describe_conflicts(conflicts))
