"""Reads one of vLLM's `WeightSource`s, which yields tensors one by one and may then use their memory again.

So a trainer keeps a copy of its own pieces. Of a whole tensor, each of its owners keeps only a share of the rows.
"""

from typing import Any

import numpy as np
import torch

from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.errors import InvalidMapError
from affinec.ir.dtypes import as_dtype
from affinec.ir.layout import Shape, Tensor
from affinec.layouts.builder import LayoutBuilder, Shard
from affinec.layouts.dtensor.placements import Cut, held_runs
from affinec.sync.buffers import Buffers
from affinec.sync.source import TrainerWeights

Box = tuple[Shape, Shape]
"""A start and a size."""


def _boxes(meta: Any, trainers: int, in_pieces: bool) -> dict[int, Box]:
    """What each owner keeps of a tensor."""
    owners = meta.owners or range(trainers)
    if in_pieces and meta.placements:
        mesh = meta.mesh_shape
        cuts = [Cut(axis, each.dim) for axis, each in enumerate(meta.placements) if hasattr(each, "dim")]
    else:
        mesh, cuts = (len(owners),), [Cut(0, 0)] if meta.shape else []
    boxes = {}
    for owner, coordinate in zip(owners, np.ndindex(*mesh), strict=True):
        runs = [by_axis[0] if by_axis else (0, 0) for by_axis in held_runs(meta.shape, cuts, mesh, coordinate)]
        boxes[owner] = tuple(start for start, _ in runs), tuple(size for _, size in runs)
    return boxes


def describe_weight_source(control: Control, source: Any) -> TrainerWeights:
    with all_or_none(control):
        in_pieces = source.implements_iter_local()
        builder = LayoutBuilder(Tensor(meta.name, as_dtype(meta.dtype), meta.shape) for meta in source.metadata)
        own: dict[str, tuple[Box, Shape]] = {}  # the box to keep of what is yielded, and the shape of that
        for meta in source.metadata:
            shards = {}
            for owner, (start, size) in _boxes(meta, control.size, in_pieces).items():
                shards[owner], origin = Shard(size), (0,) * len(size)
                shards[owner].add(0, meta.shape, start, size, at=origin)
                if owner == control.process:
                    own[meta.name] = (
                        ((origin, size), size) if in_pieces and meta.placements else ((start, size), meta.shape)
                    )
            builder.add(meta.name, as_dtype(meta.dtype), builder.sharding(shards), [meta.name])
        layout = builder.finish("source", (("process", control.size),))
    kept: dict[str, torch.Tensor] = {}

    def read() -> Buffers:
        missing = dict(own)
        for name, tensor in source.iter_local() if in_pieces else source.iter_full():
            box, shape = missing.pop(name, (None, None))
            if box is None or tensor.shape != shape:
                raise InvalidMapError(f"the source yields `{name}` as {list(tensor.shape)}, against its metadata")
            part = tensor.detach()[tuple(slice(start, start + size) for start, size in zip(*box, strict=True))]
            kept[name] = kept[name].copy_(part) if name in kept else part.clone(memory_format=torch.contiguous_format)
        if missing:
            raise InvalidMapError(f"the source did not yield `{next(iter(missing))}`, which its metadata lists")
        return kept

    return TrainerWeights(lambda _: layout, read, {})
