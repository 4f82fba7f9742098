"""Describes the state dict of one process, in values that JSON can carry."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from affinec.cluster.torch_private import local_tensor, placement_key
from affinec.errors import InvalidMapError
from affinec.geometry.columns import Ints, ints
from affinec.ir.dtypes import DType, as_dtype
from affinec.ir.layout import Shape
from affinec.layouts.dtensor.adapted import MergedShard, without_adapters
from affinec.layouts.dtensor.group_state import MeshPosition, StateEntry, TensorPlacement
from affinec.layouts.dtensor.placements import held_runs, length, possible_cuts
from affinec.layouts.dtensor.values import Placed, mesh_coordinate, placed_as


def describe(
    state_dict: Mapping[str, Any], tensors: Mapping[str, Any], with_placements: bool = True
) -> tuple[list[StateEntry], MeshPosition]:
    """The entries, which most processes have in common, and what is particular to this one.

    `tensors` are those of `LiveState`. Without `with_placements` they are a preset's buffers, and only their names
    and dtypes matter.
    """
    entries: list[StateEntry] = []
    position = MeshPosition(dist.get_rank() if dist.is_initialized() else 0, [], [], {})
    meshes: dict[DeviceMesh, int] = {}
    # A model has few kinds of tensors, however many it has.
    kinds: dict[Hashable, tuple[DType, TensorPlacement, bool]] = {}
    addresses = []
    tensors, merged = without_adapters(tensors)
    for name, local in tensors.items():
        value, shape = state_dict[name], local.shape
        placed = placement_key(value) if isinstance(value, DTensor) else placed_as(name, value)
        if (kind := kinds.get(key := (placed, shape, local.dtype, name in merged))) is None:
            placement, two_ways = (
                _place(name, value, meshes, position) if with_placements else (TensorPlacement(()), False)
            )
            kind = kinds[key] = _dtype_of(name, local), placement._replace(merged=name in merged), two_ways
        dtype, placement, two_ways = kind
        if two_ways:
            position.local_shapes[name] = list(shape)
        entries.append(StateEntry(name, dtype, placement, name))
        addresses.append(-1 if 0 in shape else local.data_ptr())  # an empty tensor has no memory to tell a tie by
    _mark_ties(entries, ints(addresses), tensors, merged)
    return entries, position


def _mark_ties(
    entries: list[StateEntry], addresses: Ints, tensors: Mapping[str, torch.Tensor], merged: Mapping[str, MergedShard]
) -> None:
    """Ties each entry to the first that is the same view of the same memory, and is placed and adapted alike."""
    _, group, sizes = np.unique(addresses, return_inverse=True, return_counts=True)
    first_name: dict[Hashable, str] = {}
    for number in np.flatnonzero((sizes[group] > 1) & (addresses >= 0)).tolist():
        name, dtype, placement, _ = entries[number]
        key = addresses[number], dtype, placement, _view(tensors[name]), name in merged and merged[name].identity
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
    placed = placed_as(name, value) or Placed(tuple(value.shape))
    if (mesh := placed.mesh) is None:
        return TensorPlacement(placed.shape, box=placed.box), False
    number = meshes.setdefault(mesh, len(meshes))
    if number == len(position.coordinates):
        position.coordinates.append(mesh_coordinate(mesh))
        position.mesh_ranks.append([])
    placement = TensorPlacement(placed.shape, number, tuple(mesh.shape), placed.cuts, placed.partial, placed.scale)
    placement = placement._replace(flat=placed.flat)
    if placement.partial and not position.mesh_ranks[number]:
        position.mesh_ranks[number] = mesh.mesh.flatten().tolist()
    return placement, len(_local_shapes(name, value, placement, position.coordinates[number])) > 1


def _local_shapes(name: str, value: DTensor, placement: TensorPlacement, coordinate: list[int]) -> list[Shape]:
    """The local shape for each way to cut that the placements allow. The real one must be among them."""
    whole, mesh, cuts = placement.cut_shape, placement.mesh, placement.cuts
    shapes = [tuple(map(length, held_runs(whole, each, mesh, coordinate))) for each in possible_cuts(whole, cuts, mesh)]
    if local_tensor(value).shape not in shapes:
        ascends = list(value.device_mesh.get_coordinate() or ()) == coordinate
        raise InvalidMapError(
            f"`{name}` has the local shape {list(local_tensor(value).shape)}, but {value.placements} "
            f"of {list(whole)} gives this process {list(shapes[0])}",
            help="" if ascends else "`distribute_tensor` cuts uneven sizes wrongly on a mesh whose ranks do not ascend",
        )
    return shapes
