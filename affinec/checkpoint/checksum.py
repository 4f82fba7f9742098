"""The layout-independent checksum of every tensor of a checkpoint."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.checkpoint.console import note_limits, progress_bar
from affinec.checkpoint.decide.layouts import Input, as_stored
from affinec.checkpoint.execute.replicas import ReplicaReader, readers_of_replicas
from affinec.checkpoint.execute.workers import DEFAULT_MEMORY, Workers, share_memory
from affinec.errors import InvalidMapError, labelled
from affinec.formats.dcp import METADATA
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import ONE, LayoutIR, Tensor
from affinec.lower.plans import BatchSources
from affinec.lower.spaces import Shards
from affinec.plan.planner import plan_transfers


class Checksum(NamedTuple):
    tensor: Tensor
    value: int
    elements: int  # that the checkpoint holds, which after a `drop` may be fewer than the tensor has
    conflict: str  # where two replicas that differ are, if any do


def _alike(layout: LayoutIR) -> LayoutIR:
    """The layout with every value stored in one way, so that a plan for it has each element in just one region."""
    buffers = (
        buffer._replace(
            dtype=DType.f64 if buffer.dtype in FLOAT_BITS else buffer.dtype,
            parts=tuple(part._replace(scale=ONE) for part in buffer.parts),
        )
        for buffer in layout.buffers
    )
    return replace(layout, buffers=tuple(buffers))


def _readers(layout: LayoutIR) -> Iterator[ReplicaReader]:
    plan, shards = plan_transfers(layout, _alike(layout)), Shards(layout)
    for batch in plan.batches:
        sources = np.flatnonzero(batch.template.use < batch.template.sources)
        yield ReplicaReader(plan, shards, BatchSources(plan, batch), sources, counted=True)
    # That plan reads only the most precise replicas. Where a tensor has others, a plan onto itself reaches them all.
    storages = {(part.tensor, buffer.dtype, part.scale) for buffer in layout.buffers for part in buffer.parts}
    if len(storages) > len({tensor for tensor, _, _ in storages}):
        yield from readers_of_replicas(plan_transfers(layout, layout))


def _as_summed(input: Input) -> Input:
    """A config matters only to a preset. Without one, a DCP folder is summed as it is stored, with optimizer state."""
    if input.spec is not None:
        return input
    checkpoint = open_checkpoint(input.path, input.prefix)
    if checkpoint.preset and input.config_of(checkpoint):
        return input
    input = input if input.preset or input.config_path else input._replace(config={})
    return input._replace(prefix=input.prefix or "") if (checkpoint.folder / METADATA).exists() else input


def checksums(input: Input, memory: int | None) -> list[Checksum]:
    """Sorted by name. A checksum is that of the values as precisely as they are stored, with any scale undone."""
    checkpoint, layout, *_ = _as_summed(input).open()
    for buffer in layout.buffers:
        if any(part.partial for part in buffer.parts):
            message = f"`{buffer.name}` holds addends of a sum, which have no checksum of their own"
            raise InvalidMapError(message, labelled(buffer.span), "convert the checkpoint first")
    layout = as_stored(layout.without_derivations())
    readers = list(_readers(layout))
    note_limits(checkpoint, memory or DEFAULT_MEMORY)

    values, elements, conflicts = Counter[str](), Counter[str](), dict[str, str]()
    with progress_bar("reading", sum(reader.nbytes for reader in readers)) as progress:
        workers = Workers(checkpoint, *share_memory(memory or DEFAULT_MEMORY), progress)
        for reader in readers:
            for name, conflict, value in reader.sums(checkpoint, workers):
                conflicts[name] = conflicts.get(name) or conflict
                if reader.counted:
                    values[name] += value
                    elements[name] += reader.elements
    checkpoint.files.check_unchanged()
    tensors = sorted(layout.tensors.items())
    return [Checksum(tensor, values[name] % 2**64, elements[name], conflicts.get(name, "")) for name, tensor in tensors]
