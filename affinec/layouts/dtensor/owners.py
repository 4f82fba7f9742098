"""Follows the models that own the memory of a dict's tensors.

A state dict holds views. When its model gets new memory, as in an offload, they keep the old memory and the old values.
So each entry is looked up among the models of the process when it is first given, and is read from its model from then
on. An entry that no model owns stands for itself, until one adopts it.
"""

import copy
import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import chain, compress, starmap
from typing import Any, NamedTuple

import torch

from affinec.cluster.torch_private import (
    UserCounts,
    all_modules,
    child_modules,
    fsdp_shards,
    local_shards,
    local_tensor,
    registered_tensors,
    sharing_write_counts,
    storage_users,
)
from affinec.errors import InvalidMapError
from affinec.layouts.dtensor.modules import is_fsdp1, settle
from affinec.layouts.dtensor.values import MemoryView, is_plain_tensor, same_objects, storage_of, view_of
from affinec.model.transformers.buffers import is_pretrained_model

_PASS_THE_MODULE = "prepare anew, and pass the module"


def _objects_of(is_wanted: Callable[[type], bool]) -> list[Any]:
    """The objects that the garbage collector knows, and whose class `is_wanted`, a built-in function.

    The list of all objects is filled, searched and emptied within one built-in call. Else another thread could run
    meanwhile, and would fail to finish a tuple that the list also holds.
    """
    everything: list[Any] = []
    filling, emptying = map(everything.extend, starmap(gc.get_objects, [()])), starmap(everything.clear, [()])
    wanted = compress(everything, map(is_wanted, map(type, everything)))
    return list(chain(filling, wanted, emptying))[1:-1]


def _may_be_frozen() -> bool:
    """`gc.freeze`, which vLLM calls, hides all that exists by then. If it hides any module, it hides their class."""
    return bool(gc.get_freeze_count()) and torch.nn.Module not in _objects_of({type}.__contains__)


def _all_models() -> list[torch.nn.Module]:
    """The modules of this process that are no part of another."""
    if frozen := _may_be_frozen():
        gc.unfreeze()
        gc.collect()
    modules = _objects_of(torch.nn.Module.__subclasscheck__)
    if frozen:
        gc.freeze()
    parts = {id(child) for module in modules for _, child in child_modules(module)}
    return [module for module in modules if id(module) not in parts]


def _is_held_elsewhere(state: Mapping[str, Any], key: str) -> bool:
    """Whether anything but the dict may have an entry, or its memory. If not, no model does."""
    if not isinstance(state, dict) or sys.getrefcount(state[key]) > 2:  # the dict's, and the argument
        return True
    return (storage := storage_of(state[key])) is not None and storage_users(storage) > 1


def storages_of(models: Iterable[torch.nn.Module]) -> set[Any]:
    """Those of their parameters and buffers."""
    return {storage_of(tensor) for model in models for tensor in registered_tensors(model).values()}


class _Owner(NamedTuple):
    """A parameter or a buffer."""

    model: torch.nn.Module
    path: str
    view: MemoryView  # as it was found


class _Claim(NamedTuple):
    """An entry as it was given, and the owners of its memory."""

    entry: Any
    view: MemoryView
    owners: list[_Owner]

    def is_for(self, entry: Any) -> bool:
        return entry is self.entry or view_of(entry) == self.view

    def followed(self, entry: Any, owner: _Owner, now: Any) -> Any:
        """What stands for the entry, given what its owner is now. None if nothing does."""
        mine, old, new = self.view, owner.view, view_of(now)
        if new == old and view_of(entry) == mine:
            return entry
        if new is None or not new.has_form_of(old):
            return now if mine == old else None  # it is then judged as any other new value
        if mine == old:
            return local_tensor(now) if is_plain_tensor(entry) else now
        if mine.dtype != old.dtype or mine.span.start < old.span.start or mine.span.stop > old.span.stop:
            return None
        return local_tensor(now).detach().as_strided(mine.shape, mine.strides, mine.offset - old.offset + new.offset)


class Owners:
    """The models behind the entries of one side."""

    def __init__(self, side: str) -> None:
        self._side = side
        self.models: list[torch.nn.Module] = []
        self.pretrained: list[torch.nn.Module] = []  # the models of transformers among or within those
        self._claims: dict[str, _Claim] = {}
        self._users = UserCounts()  # of the unowned entries
        self._unowned: dict[str, Any] = {}
        self._parameters: dict[int, int] = {}  # by the id of each model that is given whole, how many it has

    def __copy__(self) -> "Owners":
        other = Owners(self._side)
        other.models, other._claims = list(self.models), dict(self._claims)
        other.pretrained, other._users = self.pretrained, copy.copy(self._users)
        other._unowned, other._parameters = dict(self._unowned), dict(self._parameters)
        return other

    def count_users(self) -> None:
        """If the memory of an unowned entry gets more users after this, it is looked up again."""
        self._users = UserCounts([each for each in map(storage_of, self._unowned.values()) if each is not None])

    def refuse_left_behind(self, state: Any) -> None:
        """Refuses what `state_dict()` made of a model that is alive, if its entries are certainly not the model's."""
        entries = [each for each in self._unowned.values() if isinstance(each, torch.Tensor)]
        if not entries or not (paths := getattr(state, "_metadata", None)):
            return
        models = _all_models()
        help = "pass the module. If these very values are meant, pass `dict(state)`"
        of_fsdp1 = self._side == "source" and any("_fsdp_wrapped_module" in path for path in paths)
        if of_fsdp1 and any(is_fsdp1(part) for model in models for _, part in all_modules(model)):
            raise InvalidMapError("the source is FSDP1's state dict, a copy that would see no later step", help=help)
        found = [(p, t) for model in models for p, t in registered_tensors(model).items() if storage_of(t) is not None]
        shared = sharing_write_counts([each for each in entries if local_shards(each) is None], [t for _, t in found])
        for path, _ in compress(found, shared):
            message = f"the {self._side} is the state dict of a model whose `{path}` has moved since it was taken"
            raise InvalidMapError(message, help=help)

    def follow(self, state: Mapping[str, Any], ignored: Collection[str]) -> Mapping[str, Any]:
        """The same entries, but with what their models have now."""
        if self._users.have_risen():  # as after `load_state_dict(state, assign=True)`
            self._unowned = {}
        if not self._claims and same_objects(state.values(), self._unowned.values()):
            return state
        unseen = [key for key in state if key not in ignored and state[key] is not self._unowned.get(key)]
        if new := [key for key in unseen if not self._is_known(key, state[key])]:
            self._claim(new, state, self._candidates(new, state))
        if not self._claims:
            return state
        for model in self.models:
            settle(model)
        tensors = {id(model): registered_tensors(model) for model in self.models}
        for number, count in self._parameters.items():
            if _count_parameters(tensors[number]) > count:
                raise InvalidMapError(f"the {self._side}'s model has gained a parameter", help="prepare anew")
        return {**state, **{key: self._followed(key, state[key], tensors) for key in unseen if key in self._claims}}

    def _is_known(self, key: str, entry: Any) -> bool:
        if key in self._claims:
            return self._claims[key].is_for(entry)
        return key in self._unowned and view_of(entry) == view_of(self._unowned[key])

    def _candidates(self, keys: list[str], state: Mapping[str, Any]) -> list[torch.nn.Module]:
        """The models to look in. Finding all takes a pass over the process's objects, so it is avoided if it can be."""
        shared = {storage_of(state[key]) for key in keys if _is_held_elsewhere(state, key)}
        return self.models if shared <= {None, *storages_of(self.models)} else _all_models()

    def _claim(self, keys: list[str], state: Mapping[str, Any], candidates: list[torch.nn.Module]) -> None:
        entries = {key: state[key] for key in keys}
        wanted, given = ({storage_of(entry) for entry in each.values()} - {None} for each in (entries, state))
        by_storage, by_view = defaultdict[Any, list[_Owner]](list), defaultdict[MemoryView, list[_Owner]](list)
        for model in candidates:
            tensors, shards = registered_tensors(model), fsdp_shards(model)
            owned = [(path, t) for path, t in chain(tensors.items(), shards.items()) if storage_of(t) in wanted]
            for path, tensor in owned:
                if view := view_of(tensor):
                    by_storage[view.storage].append(owner := _Owner(model, path, view))
                    by_view[view].append(owner)
            parameters = (t for t in (tensors | shards).values() if isinstance(t, torch.nn.Parameter))
            if owned and set(map(storage_of, parameters)) <= {None, *given}:
                self._parameters[id(model)] = _count_parameters(tensors)

        for key, entry in entries.items():
            self._claims.pop(key, None)
            self._unowned[key] = entry
            if by_storage and (view := view_of(entry)) and view.storage in by_storage:
                # Tied tensors may come apart, and then the entry goes with the one of its own name.
                named = [owner for owner in by_view[view] if f".{owner.path}".endswith(f".{key}")]
                if owners := named or by_view[view] or [o for o in by_storage[view.storage] if view.meets(o.view)]:
                    self._claims[key] = _Claim(self._unowned.pop(key), view, owners)
        models = {id(owner.model): owner.model for claim in self._claims.values() for owner in claim.owners}
        self.models = list(models.values())
        owners = [owner for claim in self._claims.values() for owner in claim.owners]
        self.pretrained = [part for model in self.models for part in _pretrained_parts(model, owners)]
        self._parameters = {number: count for number, count in self._parameters.items() if number in models}

    def _followed(self, key: str, entry: Any, tensors: Mapping[int, Mapping[str, Any]]) -> Any:
        claim, found = self._claims[key], []
        for owner in claim.owners:
            if (now := tensors[id(owner.model)].get(owner.path)) is None:
                message = f"the model of the {self._side}'s `{key}` no longer has `{owner.path}`"
                raise InvalidMapError(message, help="prepare anew")
            found.append(claim.followed(entry, owner, now))
        value = found[0]
        if any(other is None or (other is not value and view_of(other) != view_of(value)) for other in found):
            message = (
                f"the {self._side}'s `{key}` shared memory with a model's `{claim.owners[0].path}`, and has lost it"
            )
            raise InvalidMapError(message, help=_PASS_THE_MODULE)
        if self._side == "target" and value is not entry:
            _point_at(entry, value)
        return value


def _pretrained_parts(model: torch.nn.Module, owners: list[_Owner]) -> list[torch.nn.Module]:
    """The outermost models of transformers that have some of the owners. To read FSDP1 would take collectives."""
    parts, found = list(all_modules(model)), dict[str, torch.nn.Module]()
    for prefix, part in parts if not any(is_fsdp1(part) for _, part in parts) else ():
        is_outermost = is_pretrained_model(part) and not prefix.startswith(tuple(found))
        if is_outermost and any(owner.model is model and owner.path.startswith(prefix) for owner in owners):
            found[prefix] = part
    return list(found.values())


def _count_parameters(tensors: Mapping[str, Any]) -> int:
    return sum(isinstance(tensor, torch.nn.Parameter) for tensor in tensors.values())


def _point_at(entry: Any, value: Any) -> None:
    """Gives a target's entry its model's new memory, or `load_state_dict` would bring the old values back."""
    old, new = view_of(entry), view_of(value)
    if old and new and old != new and old.has_form_of(new) and not isinstance(entry, torch.nn.Parameter):
        local_tensor(entry).data = local_tensor(value).detach()
