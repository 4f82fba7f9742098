"""Lets SGLang derive tensors anew, and then moves their values to the addresses that its CUDA graphs have captured."""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from enum import Enum
from typing import Any, TypeGuard

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

ABSENT = object()

Holder = dict[Any, Any]
"""The attributes of an object, or a module's parameters or buffers."""

Slot = tuple[int, Any]
"""The id of a holder, and a key in it."""


class UnlikeValue(Exception):
    """A new value cannot take the place of the old one. It has the key."""


def put(holder: Holder, key: Any, value: Any) -> None:
    if value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def own_holders(module: Module) -> list[Holder]:
    return [vars(module), module._parameters, module._buffers]


def is_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and not is_lazy(value)


def is_plain_object(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.Tensor | Enum)


def memory_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _place(tensor: torch.Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _tensor_keys(holder: Holder) -> set[Any]:
    return {key for key, value in holder.items() if is_tensor(value)}


def _identities(holder: Holder) -> dict[Any, int]:
    return {key: id(value) for key, value in holder.items()}


class HeldValues:
    """What some holders have, and the memory and the attributes of each tensor in them. It copies no values."""

    def __init__(self, holders: Iterable[Holder]) -> None:
        self.holders = {id(each): each for each in holders}
        self._values = {number: dict(each) for number, each in self.holders.items()}
        tensors = (each for values in self._values.values() for each in values.values() if is_tensor(each))
        self._tensors = {id(each): (each.data, dict(vars(each))) for each in tensors}

    def then(self, slot: Slot) -> Any:
        return self._values[slot[0]].get(slot[1], ABSENT)

    def now(self, slot: Slot) -> Any:
        return self.holders[slot[0]].get(slot[1], ABSENT)

    def changed(self) -> set[Slot]:
        found = set[Slot]()
        for number, holder in self.holders.items():
            found.update((number, key) for key in holder.keys() - self._values[number].keys())
            for key, old in self._values[number].items():
                if holder.get(key, ABSENT) is not old or (id(old) in self._tensors and self._is_altered(old)):
                    found.add((number, key))
        return found

    def _is_altered(self, value: torch.Tensor) -> bool:
        data, attributes = self._tensors[id(value)]
        return _place(value) != _place(data) or _identities(vars(value)) != _identities(attributes)

    def restore(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            put(self.holders[slot[0]], slot[1], old := self.then(slot))
            if id(old) in self._tensors:
                old.data, old.__dict__ = self._tensors[id(old)][0], dict(self._tensors[id(old)][1])

    def absorb(self, slots: Collection[Slot]) -> None:
        """Restores them, and gives their tensors the values of those now there. An `UnlikeValue` changes nothing."""
        pairs = [pair for slot in slots for pair in self._pairs(slot[1], self.then(slot), self.now(slot), set())]
        pairs = [(old, new) for old, new in pairs if _place(old) != _place(new)]
        overwritten = {memory_of(old) for old, _ in pairs}
        pairs = [(old, new.clone() if memory_of(new) in overwritten else new) for old, new in pairs]
        self.restore(slots)
        for old, new in pairs:
            once = tuple(slice(None if stride else 1) for stride in old.stride())  # torch writes no expanded tensor
            old[once].copy_(new[once])

    def _pairs(self, key: Any, old: Any, new: Any, seen: set[int]) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """The tensors in two values that are equal in all else."""
        if is_tensor(old) and is_tensor(new):
            data, attributes = self._tensors.get(id(old)) or (old.data, vars(old))
            if (data.shape, data.dtype, _tensor_keys(attributes)) != (new.shape, new.dtype, _tensor_keys(vars(new))):
                raise UnlikeValue(key)
            yield data, new.data
            inner = [(value, vars(new).get(name, value)) for name, value in attributes.items()]
        elif old is new or id(old) in seen:
            return
        elif type(old) is not type(new):
            raise UnlikeValue(key)
        elif isinstance(old, list | tuple) and len(old) == len(new):
            inner = list(zip(old, new, strict=True))
        elif isinstance(old, dict) and old.keys() == new.keys():
            inner = [(old[name], new[name]) for name in old]
        elif is_plain_object(old):
            inner = [(vars(old), vars(new))]
        elif isinstance(old, list | tuple | dict) or old != new:
            raise UnlikeValue(key)
        else:
            return
        for pair in inner:
            if pair[0] is not pair[1]:
                yield from self._pairs(key, *pair, seen | {id(old)})


def _filled_dicts(module: Module) -> list[Holder]:
    """An empty one has nothing that could be replaced, and every module has a dozen for torch's hooks."""
    return [value for value in vars(module).values() if isinstance(value, dict) and value]


def _may_come_from_weights(value: Any) -> bool:
    """Flags, counts and other objects do not: models reset those as they like."""
    if isinstance(value, list | tuple | dict):
        return any(map(_may_come_from_weights, value.values() if isinstance(value, dict) else value))
    return is_tensor(value) or isinstance(value, float)


@contextlib.contextmanager
def keeping_addresses(model: Module, own_slots: Collection[Slot]) -> Iterator[None]:
    """A tensor that is replaced inside, in a module or a dict of one, stays instead and gets the new one's values.

    Where that cannot be done for what may come from weights, it raises `UnlikeValue`. But in the `own_slots` of the
    reloads under way the new value stays, as those put the served tensors back themselves.
    """
    before = HeldValues(holder for module in model.modules() for holder in own_holders(module) + _filled_dicts(module))
    try:
        yield
        for slot in before.changed():
            must_stay = slot not in own_slots and _may_come_from_weights(before.then(slot))
            with contextlib.nullcontext() if must_stay else contextlib.suppress(UnlikeValue):
                before.absorb([slot])
    except BaseException:
        before.restore(before.changed())  # or the next update would take the new tensors for the captured ones
        raise
