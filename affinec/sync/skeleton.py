"""A copy of a worker's model with no memory, on which its loader can be tried while the real one goes on serving."""

import copy
from collections.abc import Hashable, Iterator
from types import MethodType
from typing import Any

import torch
from torch.nn import Module


def loadable_tensors(model: Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Its *weights*: the parameters and the persistent buffers, each once."""
    seen = set()
    for prefix, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set and id(tensor) not in seen:
                seen.add(id(tensor))
                yield f"{prefix}.{name}".removeprefix("."), tensor


def without_memory(tensor: torch.Tensor, like: torch.Tensor | None = None) -> torch.Tensor:
    """On the meta device, with its class and its attributes, since those tell a loader how to shard."""
    like = tensor if like is None else like
    twin = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
    twin.__class__ = type(tensor)
    vars(twin).update(vars(tensor))
    return twin


class _LastingParameters(dict[str, Any]):
    """Some loaders make a parameter anew before they fill it. The one that stands for the real one then stays."""

    def __setitem__(self, name: str, new: Any) -> None:
        old = self.get(name)
        if old is None or new is None or new is old or (new.shape, new.dtype) != (old.shape, old.dtype):
            super().__setitem__(name, new)
        else:
            old.__dict__ = dict(vars(new))


class SkeletonCopier:
    """An engine's subclass says what the weights were like before any repacking, as they are again in a reload."""

    def __init__(self, model: Module) -> None:
        self._model = model
        self._twins: dict[Module, Module] = {module: object.__new__(type(module)) for module in model.modules()}
        self._weights: dict[Hashable, torch.Tensor] = {}  # by the memory of the real one, so that ties hold

    def as_built(self, module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its parameters and its buffers."""
        return dict(module._parameters), dict(module._buffers)

    def attribute(self, value: Any, owner: Module) -> Any:
        """What stands for an attribute of a module or of a weight."""
        if isinstance(value, MethodType) and isinstance(value.__self__, Module):
            return MethodType(value.__func__, self._twins.get(value.__self__, value.__self__))
        if isinstance(value, Module):
            return self._twins.get(value, value)
        return copy.copy(value) if type(value) in (dict, list, set) else value  # a loader may note things in these

    def skeleton(self) -> Module:
        for module in self._twins:
            self._fill(module)
        return self._twins[self._model]

    def _fill(self, module: Module) -> None:
        parameters, buffers = self.as_built(module)
        attributes = {name: self.attribute(value, module) for name, value in dict(vars(module)).items()}
        attributes["_modules"] = {name: self.attribute(child, module) for name, child in module._modules.items()}
        attributes["_parameters"] = _LastingParameters(
            (name, None if built is None else self._weight(built, module._parameters.get(name), module, name))
            for name, built in parameters.items()
        )
        # The other buffers are tables that loaders look into, such as where each expert is.
        attributes["_buffers"] = module._buffers | {
            name: self._weight(buffers.get(name, real), real, module, name)
            for name, real in module._buffers.items()
            if real is not None and real.is_floating_point() and name not in module._non_persistent_buffers_set
        }
        vars(self._twins[module]).update(attributes)

    def _weight(self, built: torch.Tensor, real: torch.Tensor | None, owner: Module, name: str) -> torch.Tensor:
        key = (real.data_ptr(), built.shape) if real is not None and real.data_ptr() else (owner, name)
        if key not in self._weights:
            weight = self._weights[key] = without_memory(built)
            vars(weight).update({each: self.attribute(value, owner) for each, value in vars(built).items()})
        return self._weights[key]
