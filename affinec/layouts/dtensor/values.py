"""What one value of a state dict is: a plain tensor, a DTensor or a ShardedTensor. Where is it, and how is it cut?"""

from __future__ import annotations

import math
import operator
import weakref
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from affinec.cluster.torch_private import dtensor_spec, local_shards, local_tensor, shard_order, split_factor
from affinec.errors import InvalidMapError
from affinec.ir.layout import Shape
from affinec.layouts.dtensor.placements import Cut


class MemoryView(NamedTuple):
    """Where the elements of a tensor are, or were. It keeps no memory alive, or an offload would free none."""

    storage: weakref.ref[torch.UntypedStorage]
    offset: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape

    @property
    def span(self) -> range:
        """The bytes of the storage from the first element to the last."""
        last = self.offset + sum(stride * (size - 1) for stride, size in zip(self.strides, self.shape, strict=True))
        return range(self.offset * self.dtype.itemsize, (last + 1) * self.dtype.itemsize)

    def meets(self, other: MemoryView) -> bool:
        """Whether their spans overlap, in one storage."""
        return self.span.start < other.span.stop and other.span.start < self.span.stop

    def has_form_of(self, other: MemoryView) -> bool:
        return (self.dtype, self.shape, self.strides) == (other.dtype, other.shape, other.strides)


def same_objects(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))


def storage_of(value: Any) -> torch.UntypedStorage | None:
    """That of this process's part. None for a value that has none."""
    tensor = local_tensor(value)
    try:
        return tensor.untyped_storage() if isinstance(tensor, torch.Tensor) and local_shards(tensor) is None else None
    except (RuntimeError, ValueError):  # it is sparse, or a lazy parameter
        return None


def view_of(value: Any) -> MemoryView | None:
    """That of this process's part. None for a value that has no storage."""
    if (storage := storage_of(value)) is None or (tensor := local_tensor(value)).is_nested:
        return None
    return MemoryView(weakref.ref(storage), tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride())


def local_tensors(state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What this process holds of each tensor, in the tensor's own memory."""
    found, last_mesh, is_member = {}, None, False
    for name, value in state_dict.items():
        if dtensor_spec(value) is not None:
            if (mesh := value.device_mesh) is not last_mesh:
                last_mesh, is_member = mesh, mesh.get_coordinate() is not None
            if not is_member:
                continue
        elif not isinstance(value, torch.Tensor):
            if _has_tensor(value):
                message = f"`{name}` nests tensors: its type is {type(value).__name__}"
                raise InvalidMapError(message, help="give each tensor a key of its own")
            continue
        elif (shards := local_shards(value)) is not None:
            if len(shards) > 1:
                raise InvalidMapError(f"`{name}` is a ShardedTensor with {len(shards)} shards on one process, not one")
            if not shards:
                continue
        local = found[name] = local_tensor(value)
        if local.is_meta:
            help = "give the module memory first, as with model.to_empty(device='cpu')"
            raise InvalidMapError(f"`{name}` is on the meta device", help=help)
        if local.layout != torch.strided:
            raise InvalidMapError(f"`{name}` is not a dense tensor")
    return found


def _has_tensor(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)


def is_plain_tensor(value: Any) -> bool:
    """Whether it is neither a DTensor nor a ShardedTensor."""
    return dtensor_spec(value) is None and local_shards(value) is None


class Placed(NamedTuple):
    """Equal for two values that are sharded alike."""

    shape: Shape
    mesh: Any = None
    cuts: tuple[Cut, ...] = ()  # in the order in which they are made
    partial: tuple[int, ...] = ()  # the mesh axes along which it is addends
    scale: int = 1  # the sum of the addends is the value times this
    box: tuple[tuple[int, int], ...] = ()  # of a ShardedTensor: the start and the size of this shard, by axis
    flat: bool = False  # whether it is flattened before it is cut, as by ZeRO-3

    @property
    def cut_shape(self) -> Shape:
        return (math.prod(self.shape),) if self.flat else self.shape

    @property
    def is_whole(self) -> bool:
        """Whether every process of its mesh holds all of it."""
        return self.mesh is not None and not self.partial and all(self.mesh.size(c.mesh_axis) == 1 for c in self.cuts)


def placed_as(name: str, value: Any) -> Placed | None:
    """None for a plain tensor."""
    if (shards := local_shards(value)) is not None:  # it warns that it is deprecated whenever it is asked as a tensor
        box = zip(shards[0].metadata.shard_offsets, shards[0].metadata.shard_sizes, strict=True) if shards else ()
        return Placed(tuple(value.metadata().size), box=tuple(box))
    if dtensor_spec(value) is None:
        return None
    from torch.distributed.tensor import Partial, Replicate, Shard

    mesh, cuts, partial, averaged = value.device_mesh, [], [], []
    for mesh_axis, placement in enumerate(value.placements):
        if factor := split_factor(placement):
            cuts.append(Cut(mesh_axis, placement.dim % value.ndim, factor))
        elif isinstance(placement, Shard):
            cuts.append(Cut(mesh_axis, placement.dim % value.ndim))
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            if mesh.size(mesh_axis) > 1:
                partial.append(mesh_axis)
                averaged.append(mesh.size(mesh_axis) if placement.reduce_op == "avg" else 1)
        elif not isinstance(placement, Replicate):
            raise InvalidMapError(
                f"`{name}` is placed as {placement!r}, which is no shard, replica, sum or average",
                help="redistribute it to Replicate or Shard first",
            )
    order = shard_order(value)
    if len(order) == len(cuts) and all(cut.split_factor == 1 for cut in cuts):
        cuts.sort(key=lambda cut: order.index(cut.mesh_axis))
    shape = getattr(value, "unflattened_shape", tuple(value.shape))
    return Placed(shape, mesh, tuple(cuts), tuple(partial), math.prod(averaged), flat=len(shape) != value.ndim)


def mesh_coordinate(mesh: Any) -> list[int]:
    """This process's rank in each axis's group, which collectives, and so FSDP and `full_tensor`, go by.

    On a mesh whose ranks do not ascend, that is not `get_coordinate()`.
    """
    return [mesh.get_local_rank(axis) for axis in range(mesh.ndim)]
