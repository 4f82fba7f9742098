"""`affinec.save`."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from affinec.api.checkpoints import Converted, converted, request_of
from affinec.api.save.source import LiveInput
from affinec.api.save.writing import LiveWriter
from affinec.checkpoint.convert import decide
from affinec.checkpoint.decide.layouts import Input, PathText
from affinec.checkpoint.decide.weights import Choices
from affinec.checkpoint.execute.destination import Destination
from affinec.checkpoint.execute.workers import DEFAULT_MEMORY, memory_beside_caller
from affinec.cluster.agreement import all_or_none, connected
from affinec.formats.live import LiveCheckpoint
from affinec.geometry.columns import ints
from affinec.ir.layout import Buffer, LayoutIR, Spread
from affinec.ir.sizes import bytes_of
from affinec.layouts.dtensor.live_state import Weights


def save(
    source: Weights,
    out: PathText,
    to: str | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    scheduler: Any = None,
    spec: PathText | None = None,
    from_: str | None = None,
    params: Mapping[str, object] | None = None,
    dtype: object = None,
    quantize: str | None = None,
    keep_dtype: Sequence[str] = (),
    ignore: Sequence[str] = (),
    allow_mismatch: bool = False,
    allow_unscaled: bool = False,
    base_only: bool = False,
    config: object = None,
    prefix: str | None = None,
    file_names: str | None = None,
    max_file_size: int | str | None = None,
    memory: int | str = DEFAULT_MEMORY,
    force: bool = False,
    group: dist.ProcessGroup | None = None,
    timeout: float = 300,
) -> Converted:
    """Writes a live model as `convert` would write its checkpoint. Every process of the group calls it.

    `source` is what `prepare` takes, and `from_` its preset, if it has one. A process takes at most `memory` more than
    it has. All return once the output is in place, or all raise and leave an earlier output as it was.
    """
    with connected(group, timeout, "save") as control, tempfile.TemporaryDirectory() as folder:
        with all_or_none(control):
            choices = Choices(None, keep_dtype, ignore, allow_mismatch, allow_unscaled=allow_unscaled)
            choices, memory = choices._replace(base_only=base_only), bytes_of(memory)
            request = request_of(to, optimizer is not None, spec, dtype, quantize, choices, file_names, max_file_size)
            input = Input.of(folder, prefix, from_, spec, params, config, None, optimizer is not None)
            destination = Destination(out, force)
            destination.check(filter(None, [input.spec, input.config_path]))
        live = LiveInput(control, source, input, request, optimizer, scheduler)
        writer = LiveWriter(control, group, live.values, memory)
        readable = _first_replicas if allow_mismatch else lambda layout: layout

        with all_or_none(control):
            checkpoint, opened = live.open(unequal=())
            conversion = decide(opened, input, request)
        conversion.check_same_everywhere(control)
        layout, twins = checkpoint.ties or (opened.layout, {})
        twins = {name: twin for name, twin in twins.items() if not live.is_one_memory(_holders(layout, name, twin))}
        if twins and (unequal := writer.unequal(readable(layout), twins)):
            with all_or_none(control):
                checkpoint, opened = live.open(unequal)
                conversion = decide(opened, input, request)

        if control.process == 0:
            conversion.report(memory_beside_caller())
        read = conversion.weights.checkpoint  # an adapter has a copy, with addresses of its own
        assert isinstance(read, LiveCheckpoint)
        layout = readable(read.under_keys(conversion.plan.source))
        conversion.write(destination, control, partial(writer.write, layout, conversion.output, destination))
        return converted(conversion.output, destination)


def _holders(layout: LayoutIR, *tensors: str) -> list[str]:
    return [buffer.name for buffer in layout.buffers if any(part.tensor in tensors for part in buffer.parts)]


def _first_replicas(layout: LayoutIR) -> LayoutIR:
    """Without the ranks that hold the same as a lower one. A transfer would compare them."""

    def first(buffer: Buffer) -> Buffer:
        lowest = sorted((ranks[0], variant) for variant, ranks in enumerate(buffer.spread.ranks_by_variant))
        is_sum = any(part.partial for part in buffer.parts)
        return buffer if is_sum else buffer._replace(spread=Spread(*ints(lowest).T.copy()))

    return replace(layout, buffers=tuple(map(first, layout.buffers)))
