"""Takes an SGLang module back to what it was before its repacking, and through that repacking again.

SGLang keeps no record of a module as it was built, and few of its methods can undo their repacking. So this file
watches the first one. For a reload it *opens* the module: that gets its parameters as they were built, in the memory of
the repacked ones, and loses what the repacking has left on it and on its method. SGLang's own code then repacks it, and
the results are copied into the tensors that it served with.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch.nn import Module

from affinec.geometry.columns import ceildiv
from affinec.integrations.sglang.held_values import (
    HeldValues,
    Holder,
    Slot,
    is_plain_object,
    is_tensor,
    memory_of,
    own_holders,
    put,
)
from affinec.sync.skeleton import without_memory

_REPACK = "process_weights_after_loading"
_ALIGNMENT = 256

_RECORD = "affinec_record"
"""It is kept on its module, since it refers to that and must go when that does."""

_DEEPEST_HOLDER = 4
"""Such as a method, its scheme, that one's kernel, and the kernel's config."""


def record_of(module: Module) -> "ModuleRecord | None":
    return vars(module).get(_RECORD)


def around_building(original: Any, *args: Any, **kwargs: Any) -> Module:
    model = original(*args, **kwargs)
    for module in model.modules():
        vars(module)[_RECORD] = ModuleRecord(module)
        method = getattr(module, "quant_method", None)
        if hasattr(method, _REPACK) and _REPACK not in vars(method):  # modules may share one
            vars(method)[_REPACK] = partial(_around_repacking, getattr(method, _REPACK))
    return model


def _around_repacking(original: Callable[[Module], None], layer: Module) -> None:
    record = record_of(layer)
    if record and (step := record.next_repacking):
        record.next_repacking = None
        step(partial(original, layer))
    else:
        original(layer)


def is_for_activation_order(name: str) -> bool:
    """INT4 experts have such parameters even if no checkpoint fills them, and repacking then empties them."""
    return "g_idx" in name


def _forms(parameters: Mapping[str, Any]) -> dict[str, object]:
    tensors = (item for item in parameters.items() if is_tensor(item[1]) and not is_for_activation_order(item[0]))
    return {name: (each.shape, each.stride(), each.dtype) for name, each in tensors}


def _span(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().nbytes()


def _holders_around(module: Module) -> Iterator[Holder]:
    """Where a repacking may leave things, beside the parameters: also on a method, a kernel or a dispatcher."""
    seen, holders = (
        {id(module._parameters)},
        [vars(module), getattr(getattr(module, "quant_method", None), "__dict__", {})],
    )
    for _ in range(_DEEPEST_HOLDER):
        holders = [each for number, each in {id(each): each for each in holders}.items() if number not in seen]
        seen.update(map(id, holders))
        yield from holders
        members = [value for each in holders for name, value in each.items() if name != "quant_config"]  # the model's
        holders = [each for each in members if isinstance(each, dict)]
        holders += [vars(x) for x in members if type(x).__module__.startswith("sglang.") and is_plain_object(x)]


class ModuleRecord:
    """A reload calls `remember` and `open`, or `hide`. The next repacking then closes the module again."""

    def __init__(self, module: Module) -> None:
        self._module = module
        parameters, names = module._parameters, {id(x): name for name, x in module.named_parameters(recurse=False)}
        self._aliases = {name: names[id(x)] for name, x in parameters.items() if names.get(id(x), name) != name}
        self.built = {
            name: without_memory(each) if is_tensor(each) else None
            for name, each in parameters.items()
            if name not in self._aliases
        }
        self._first_values = {  # modules are built with one value in all of a parameter, if with any
            name: each.data[(0,) * each.ndim].to("cpu", copy=True)
            for name, each in parameters.items()
            if hasattr(module, "quant_method") and is_tensor(each) and each.numel() and not each.is_meta
        }
        # What runs in place of the next repacking, and is given that
        self.next_repacking: Callable[[Callable[[], None]], None] | None = self._watch
        # What the first repacking has shown
        self._loaded: dict[str, tuple[torch.Tensor, ref[torch.Tensor]]] = {}  # before it: with no memory, and itself
        self._repacked_forms = _forms(self.built)
        self._added = set[str]()  # parameters
        self.replaced: dict[Slot, tuple[Holder, Any]] = {}  # all else that it has changed, with the earlier value
        self.is_watched = False
        # For reloads
        self._spare: dict[str, torch.Tensor] = {}
        self._served: HeldValues | None = None  # while it is open

    def _watch(self, repack: Callable[[], None]) -> None:
        parameters: Holder = self._module._parameters
        self.is_watched = _forms(self.built).items() <= _forms(parameters).items()
        self._loaded = {name: (without_memory(parameters[name]), ref(parameters[name])) for name in _forms(parameters)}
        names, before = set(parameters), HeldValues(_holders_around(self._module))
        repack()
        self.replaced = {slot: (before.holders[slot[0]], before.then(slot)) for slot in before.changed()}
        self._added = parameters.keys() - names
        self._repacked_forms = _forms(parameters if self.is_watched else self.built)

    def has_known_forms(self) -> bool:
        """Whether nothing but the repacking that it has watched has changed the form of a parameter."""
        return self.is_open or self._repacked_forms.items() <= _forms(self._module._parameters).items()

    def reshaped(self) -> dict[str, torch.Tensor]:
        """The parameters that it no longer has in the form that they were built with."""
        now = _forms(self._module._parameters)
        return {name: self._loaded[name][0] for name, form in _forms(self.built).items() if now.get(name) != form}

    def derives_tensors(self) -> bool:
        others = (holder.get(key) for (_, key), (holder, _) in self.replaced.items())
        return bool(self.reshaped() or self._added) or any(map(is_tensor, others))

    def lenders(self) -> list[torch.Tensor]:
        """The repacked parameters whose memory is free during a reload."""
        parameters: Holder = self._module._parameters
        reshaped = self.reshaped()
        in_use = {memory_of(parameters[name]) for name in _forms(self.built) if name not in reshaped}
        repacked = {memory_of(parameters[name]): parameters[name] for name in self._repacked_forms if reshaped}
        return [each for memory, each in repacked.items() if memory not in in_use and 0 < each.nbytes == _span(each)]

    def _borrowed(self) -> dict[str, torch.Tensor | None]:
        """The bytes for each reshaped parameter, as far as the lenders have room."""
        free = [torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in self.lenders()]
        found: dict[str, torch.Tensor | None] = {}
        for name, built in sorted(self.reshaped().items(), key=lambda item: -_span(item[1])):
            found[name], size = None, _span(built)
            if fitting := [(len(each), at) for at, each in enumerate(free) if len(each) >= size]:
                memory = free.pop(min(fitting)[1])
                found[name] = memory[:size]
                free.append(memory[ceildiv(size, _ALIGNMENT) * _ALIGNMENT :])
        return found

    def spare_bytes(self) -> int:
        """The further memory that a reload needs."""
        return sum(_span(self._loaded[name][0]) for name, memory in self._borrowed().items() if memory is None)

    def reshaped_memory(self, device: torch.device, keeps_spare: bool) -> dict[str, torch.Tensor]:
        """Where each reshaped parameter is during a reload. An open module has none."""
        found, spare = {}, self._spare if keeps_spare else {}
        for name, memory in self._borrowed().items():
            built = self._loaded[name][0]
            if memory is None and name not in spare:
                spare[name] = torch.empty(_span(built), dtype=torch.uint8, device=device)
            values = (spare[name] if memory is None else memory).view(built.dtype)
            found[name] = values.as_strided(built.shape, built.stride())
        return found

    def open(self, memory: Mapping[str, torch.Tensor], unfilled: Collection[str]) -> None:
        """The `unfilled` parameters get the values that they were built with."""
        parameters: Holder = self._module._parameters
        self._undo()
        for name in _forms(self.built):
            loaded, itself = self._loaded[name]
            data = memory[name] if name in memory else parameters[name].data
            # A tie, or a loader's table, still has the first object.
            is_first = name in parameters and parameters[name] is itself()
            parameter = parameters[name] if is_first else torch.nn.Parameter(data, requires_grad=False)
            parameter.data, parameter.__class__, parameter.__dict__ = data, type(loaded), dict(vars(loaded))
            parameters[name] = parameter
            if name in unfilled and name in self._first_values:
                data.copy_(self._first_values[name].to(data.device))
        parameters.update({name: parameters[first] for name, first in self._aliases.items()})
        self.next_repacking = partial(self._repack_again, list(memory))

    def hide(self) -> None:
        """For a module that a reload leaves out. What would read a reshaped parameter by its old form then fails."""
        reshaped = self.reshaped()
        self._served = HeldValues([self._module._parameters])
        self._module._parameters.update(reshaped)  # type: ignore[arg-type]
        self.next_repacking = lambda _: self.close()

    def remember(self) -> None:
        """Comes before any module is opened, since they may share a method or a parameter."""
        self._served = HeldValues([*own_holders(self._module), *(holder for holder, _ in self.replaced.values())])

    def _undo(self) -> None:
        for name in (*self._added, *self._aliases):  # a loader knows a parameter by its first name
            self._module._parameters.pop(name, None)
        self._module._parameters.update({name: None for name, built in self.built.items() if built is None})
        for (_, key), (holder, value) in self.replaced.items():
            put(holder, key, value)

    def _undone(self) -> set[Slot]:
        names = *self.built, *self._aliases, *self._added
        return {*self.replaced, *((id(self._module._parameters), name) for name in names)}

    def _repack_again(self, borrowing: Collection[str], repack: Callable[[], None]) -> None:
        assert self._served
        parameters: Holder = self._module._parameters
        for name in borrowing:  # a repacking may resize a parameter, or keep it
            parameters[name].data = parameters[name].data.clone()
        before = HeldValues(self._served.holders.values())
        repack()
        self._served.absorb(self._undone() | before.changed())
        self._served = None

    @property
    def is_open(self) -> bool:
        return self._served is not None

    def close(self) -> None:
        """Gives it back the tensors that it served with, whatever they now hold."""
        if self._served:
            self._served.restore(self._served.changed())
            self._served = self.next_repacking = None
