"""Finds the entries of a module's state dict that are copies, so that the module would not see a write to them."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from affinec.cluster.torch_private import local_tensor
from affinec.layouts.dtensor.describe import local_tensors
from affinec.layouts.dtensor.modules import merged_chunks
from affinec.model.wrappers import own_names


def owner_of_state_dict(function: Any) -> torch.nn.Module | None:
    """The module whose method `state_dict` this is."""
    owner = getattr(function, "__self__", None)
    return owner if isinstance(owner, torch.nn.Module) and function == owner.state_dict else None


def copied_entries(modules: Sequence[torch.nn.Module], state: Mapping[str, Any]) -> list[str]:
    """An entry outside the memory of all parameters and buffers is a copy if it has the name of one of them.

    Under another name it may be a tensor that the module keeps elsewhere. Then a second state dict has its memory too.
    """
    registered = merged_chunks(list(map(_parameters_and_buffers, modules)))
    outside = _storages_outside(state, list(registered.values()))
    if not outside:
        return []
    names = {name for key, name in own_names(registered).items() if _storage_address(registered[key])}
    again = {_storage_address(value) for module in modules for value in module.state_dict().values()}
    return [name for name, address in outside.items() if name in names or address not in again]


def _parameters_and_buffers(module: torch.nn.Module) -> dict[str, Any]:
    return dict(chain(module.named_parameters(remove_duplicate=False), module.named_buffers(remove_duplicate=False)))


def _storages_outside(state: Mapping[str, Any], tensors: list[Any]) -> dict[str, int]:
    """The address of the storage of each entry that is in the memory of none of the tensors."""
    ids = set(map(id, tensors))
    others = local_tensors({name: value for name, value in state.items() if id(value) not in ids})
    if not others:
        return {}
    inside = {0, *map(_storage_address, tensors)}
    return {name: address for name, tensor in others.items() if (address := _storage_address(tensor)) not in inside}


def _storage_address(value: Any) -> int:
    """0 for a value that has no memory."""
    tensor = local_tensor(value)
    try:
        return tensor.untyped_storage().data_ptr() if isinstance(tensor, torch.Tensor) and tensor.numel() else 0
    except (RuntimeError, ValueError):  # it has no storage, or is a lazy parameter
        return 0
