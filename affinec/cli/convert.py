"""`affinec convert`."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from affinec.cli.options import Defines, params_of, parse_size
from affinec.errors import printable

In = Annotated[Path, typer.Argument(metavar="IN", help="A model's files, a trainer's checkpoint, or an hf:// name.")]
From = Annotated[
    str | None, typer.Option("--from", metavar="PRESET", help="The layout of rank files that have no manifest.")
]
Config = Annotated[
    Path | None,
    typer.Option(metavar="PATH", help="The model's config.json, or a folder with it and the tokenizer."),
]
Prefix = Annotated[str | None, typer.Option(metavar="TEXT", help="Read only entries that start with this; strip it.")]
MemoryBound = Annotated[
    int | None,
    typer.Option("--memory", parser=parse_size, metavar="SIZE", show_default="512MiB", help="Memory for one process."),
]


@contextmanager
def wrong_options_as_usage() -> Iterator[None]:
    from affinec.checkpoint.decide.layouts import OptionError

    try:
        yield
    except OptionError as error:
        raise typer.BadParameter("; ".join(filter(None, [error.message, error.help]))) from None


@contextmanager
def _unwinding_on_signals() -> Iterator[None]:
    """A scheduler or torchrun sends SIGTERM, and a closed terminal SIGHUP. The partial output should still go."""
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set a handler
    previous = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP) if on_main_thread}
    caught = [number for number, handler in previous.items() if handler != signal.SIG_IGN]  # as under nohup

    def stop(number: int, _: object) -> None:
        for each in caught:
            signal.signal(each, signal.SIG_IGN)  # a second signal must not cut the clean-up short
        sys.exit(128 + number)

    try:
        for number in caught:
            signal.signal(number, stop)
        yield
    finally:
        for number in caught:
            signal.signal(number, previous[number])


def command(
    source: In,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    spec: Annotated[Path | None, typer.Option(metavar="SPEC", help="A spec whose source describes IN.")] = None,
    to: Annotated[str | None, typer.Option(metavar="PRESET", help="Such as hf, vllm:tp=4, dcp or torch_dist.")] = None,
    optimizer: Annotated[
        bool, typer.Option("--optimizer", help="Carry the optimizer's state over too, so that the run can resume.")
    ] = False,
    from_: From = None,
    defines: Defines = None,
    dtype: Annotated[str | None, typer.Option(metavar="DTYPE", help="Store floating tensors in this type.")] = None,
    quantize: Annotated[
        str | None,
        typer.Option(metavar="SCHEME", help="Quantize linear modules: fp8, fp8_channel, mxfp8, int4, mxfp4 or nvfp4."),
    ] = None,
    keep_dtype: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Tensors that --dtype and --quantize leave alone.")
    ] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Tensors to leave behind.")] = None,
    allow_mismatch: Annotated[
        bool, typer.Option("--allow-mismatch", help="Only warn if weights differ from their config or their replicas.")
    ] = False,
    adapter: Annotated[
        Path | None, typer.Option(metavar="PATH", help="A LoRA adapter, or a trainer's checkpoint of one, to merge.")
    ] = None,
    base_only: Annotated[
        bool, typer.Option("--base-only", help="Leave behind the adapters that IN has beside or within the model.")
    ] = False,
    allow_unscaled: Annotated[
        bool, typer.Option("--allow-unscaled", help="Cast to or from 8-bit floats that have no scales.")
    ] = False,
    config: Config = None,
    prefix: Prefix = None,
    file_names: Annotated[
        str | None,
        typer.Option(metavar="NAMES", show_default="as --to names, else rank", help="Such as rank, hf or vllm."),
    ] = None,
    max_file_size: Annotated[
        int | None,
        typer.Option(parser=parse_size, metavar="SIZE", show_default="5GB", help="For hf and vllm file names."),
    ] = None,
    memory: MemoryBound = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the checkpoint in OUT. Other files stay.")] = False,
    local: Annotated[bool, typer.Option("--local", help="Work alone, even under torchrun.")] = False,
) -> None:
    """Rewrite a checkpoint in another layout, in bounded memory."""
    from affinec.api.checkpoints import convert
    from affinec.checkpoint.execute.workers import DEFAULT_MEMORY

    with wrong_options_as_usage(), _unwinding_on_signals():
        written = convert(
            source,
            out,
            to,
            optimizer=optimizer,
            spec=spec,
            from_=from_,
            params=params_of(defines),
            dtype=dtype,
            quantize=quantize,
            keep_dtype=keep_dtype or (),
            ignore=ignore or (),
            allow_mismatch=allow_mismatch,
            allow_unscaled=allow_unscaled,
            adapter=adapter,
            base_only=base_only,
            config=config,
            prefix=prefix,
            file_names=file_names,
            max_file_size=max_file_size,
            memory=memory or DEFAULT_MEMORY,
            force=force,
            local=local,
        )
    if written is not None:
        files = "1 file" if len(written.files) == 1 else f"{len(written.files)} files"
        print(printable(f"wrote {written.nbytes:,} bytes in {files} to {out}"))
