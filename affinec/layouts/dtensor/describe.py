"""Describes the state dict of one process, in values that JSON can carry."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from affinec.cluster.torch_private import local_shards, local_tensor, placement_key, shard_order, split_factor
from affinec.errors import InvalidMapError
from affinec.geometry.columns import Ints, ints
from affinec.ir.dtypes import DType, as_dtype
from affinec.ir.layout import Shape
from affinec.layouts.dtensor.group_state import MeshPosition, StateEntry, TensorPlacement
from affinec.layouts.dtensor.placements import Cut, held_runs, length, possible_cuts


def local_tensors(state_dict: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """What this process holds of each tensor, in the tensor's own memory."""
    found, last_mesh, is_member = {}, None, False
    for name, value in state_dict.items():
        if isinstance(value, DTensor):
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


def is_plain_tensor(value: Any) -> bool:
    """Whether it is neither a DTensor nor a ShardedTensor."""
    return not isinstance(value, DTensor) and local_shards(value) is None


def placed_as(value: Any) -> Hashable:
    """Equal for two values that are sharded alike. None for one that every process holds whole."""
    if is_plain_tensor(value):
        return None
    if not isinstance(value, DTensor):
        return _whole_shape(value), _box_of(value)
    mesh, placements = value.device_mesh, tuple(value.placements)
    if all(placement.is_replicate() or mesh.size(axis) == 1 for axis, placement in enumerate(placements)):
        return None
    return value.shape, placements, tuple(shard_order(value)), mesh


def _whole_shape(value: Any) -> Shape:
    """A ShardedTensor warns that it is deprecated whenever it is asked as a tensor."""
    return tuple(value.shape if local_shards(value) is None else value.metadata().size)


def _box_of(value: Any) -> tuple[tuple[int, int], ...]:
    """The start and the size, by axis, of a ShardedTensor's one shard here. Empty for other values."""
    shards = local_shards(value)
    return tuple(zip(shards[0].metadata.shard_offsets, shards[0].metadata.shard_sizes, strict=True)) if shards else ()


def _has_tensor(value: object) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, torch.Tensor)


def describe(
    state_dict: Mapping[str, Any], tensors: Mapping[str, torch.Tensor], with_placements: bool = True
) -> tuple[list[StateEntry], MeshPosition]:
    """The entries, which most processes have in common, and what is particular to this one.

    `tensors` are the `local_tensors`. Without `with_placements` they are a preset's buffers, and only their names
    and dtypes matter.
    """
    entries: list[StateEntry] = []
    position = MeshPosition(dist.get_rank() if dist.is_initialized() else 0, [], [], {})
    meshes: dict[DeviceMesh, int] = {}
    # A model has few kinds of tensors, however many it has.
    kinds: dict[Hashable, tuple[DType, TensorPlacement, bool]] = {}
    addresses = []
    for name, local in tensors.items():
        value, shape = state_dict[name], local.shape
        placed = placement_key(value) if isinstance(value, DTensor) else placed_as(value)
        if (kind := kinds.get(key := (placed, shape, local.dtype))) is None:
            placement, two_ways = (
                _place(name, value, meshes, position) if with_placements else (TensorPlacement(()), False)
            )
            kind = kinds[key] = _dtype_of(name, local), placement, two_ways
        dtype, placement, two_ways = kind
        if two_ways:
            position.local_shapes[name] = list(shape)
        entries.append(StateEntry(name, dtype, placement, name))
        addresses.append(-1 if 0 in shape else local.data_ptr())  # an empty tensor has no memory to tell a tie by
    _mark_ties(entries, ints(addresses), tensors)
    return entries, position


def _mark_ties(entries: list[StateEntry], addresses: Ints, tensors: Mapping[str, torch.Tensor]) -> None:
    """Ties each entry to the first that is the same view of the same memory, and is placed alike."""
    _, group, sizes = np.unique(addresses, return_inverse=True, return_counts=True)
    first_name: dict[Hashable, str] = {}
    for number in np.flatnonzero((sizes[group] > 1) & (addresses >= 0)).tolist():
        name, dtype, placement, _ = entries[number]
        key = addresses[number], dtype, placement, _view(tensors[name])
        entries[number] = StateEntry(name, dtype, placement, first_name.setdefault(key, name))


def _view(tensor: torch.Tensor) -> object:
    return tensor.device, tensor.shape, tensor.stride()


def _dtype_of(name: str, tensor: torch.Tensor) -> DType:
    try:
        return as_dtype(tensor.dtype)
    except InvalidMapError as error:
        raise InvalidMapError(f"`{name}` has an {error.message}", help=error.help) from None


def _place(
    name: str, value: Any, meshes: dict[DeviceMesh, int], position: MeshPosition
) -> tuple[TensorPlacement, bool]:
    """A value's placement, and whether it can be read in two ways. A new mesh is added to `meshes` and `position`."""
    if not isinstance(value, DTensor):
        return TensorPlacement(_whole_shape(value), box=_box_of(value)), False
    mesh = value.device_mesh
    number = meshes.setdefault(mesh, len(meshes))
    if number == len(position.coordinates):
        # Collectives, and so FSDP and `full_tensor`, go by the rank in each axis's group. On a mesh whose ranks do not
        # ascend, that is not `get_coordinate()`.
        position.coordinates.append([mesh.get_local_rank(axis) for axis in range(mesh.ndim)])
        position.mesh_ranks.append([])
    placement = _placement_of(name, value, number)
    if placement.partial and not position.mesh_ranks[number]:
        position.mesh_ranks[number] = mesh.mesh.flatten().tolist()
    return placement, len(_local_shapes(name, value, placement, position.coordinates[number])) > 1


def _local_shapes(name: str, value: DTensor, placement: TensorPlacement, coordinate: list[int]) -> list[Shape]:
    """The local shape for each way to cut that the placements allow. The real one must be among them."""
    whole, _, mesh, cuts, *_ = placement
    shapes = [tuple(map(length, held_runs(whole, each, mesh, coordinate))) for each in possible_cuts(whole, cuts, mesh)]
    if local_tensor(value).shape not in shapes:
        ascends = list(value.device_mesh.get_coordinate() or ()) == coordinate
        raise InvalidMapError(
            f"`{name}` has the local shape {list(local_tensor(value).shape)}, but {value.placements} "
            f"of {list(whole)} gives this process {list(shapes[0])}",
            help="" if ascends else "`distribute_tensor` cuts uneven sizes wrongly on a mesh whose ranks do not ascend",
        )
    return shapes


def _placement_of(name: str, value: DTensor, mesh_number: int) -> TensorPlacement:
    mesh = tuple(value.device_mesh.shape)
    cuts, partial, averaged = [], [], []
    placements: Sequence[Any] = value.placements
    for mesh_axis, placement in enumerate(placements):
        if factor := split_factor(placement):
            cuts.append(Cut(mesh_axis, placement.dim % value.ndim, factor))
        elif isinstance(placement, Shard):
            cuts.append(Cut(mesh_axis, placement.dim % value.ndim))
        elif type(placement) is Partial and placement.reduce_op in ("sum", "avg"):
            if mesh[mesh_axis] > 1:
                partial.append(mesh_axis)
                averaged.append(mesh[mesh_axis] if placement.reduce_op == "avg" else 1)
        elif not isinstance(placement, Replicate):
            raise InvalidMapError(
                f"`{name}` is placed as {placement!r}, which is no shard, replica, sum or average",
                help="redistribute it to Replicate or Shard first",
            )
    order = shard_order(value)
    if len(order) == len(cuts) and all(cut.split_factor == 1 for cut in cuts):
        cuts.sort(key=lambda cut: order.index(cut.mesh_axis))
    return TensorPlacement(tuple(value.shape), mesh_number, mesh, tuple(cuts), tuple(partial), math.prod(averaged))
