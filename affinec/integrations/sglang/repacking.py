"""Notes how each SGLang module was built, and what its first repacking did to it.

SGLang keeps no such record, and few of its methods can undo their repacking. `module_reload.py` uses ours to do so.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch.nn import Module

from affinec.integrations.sglang.held_values import HeldValues, Holder, Slot, is_plain_object, is_tensor
from affinec.sync.skeleton import without_memory

_REPACK = "process_weights_after_loading"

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
    record, repack = record_of(layer), partial(original, layer)
    if record is None or record.is_repacking:  # one method may pass its layer on to another
        return repack()
    record.is_repacking = True
    try:
        if record.reload:
            record.reload.finish(repack)
        elif record.repacking is None:
            record.repacking = _watch(record, repack)
        else:
            repack()
    finally:
        record.is_repacking = False


def is_for_activation_order(name: str) -> bool:
    """INT4 experts have such parameters even if no checkpoint fills them, and repacking then empties them."""
    return "g_idx" in name


def forms_of(parameters: Mapping[str, Any]) -> dict[str, object]:
    """The shape, strides and dtype of each."""
    tensors = (item for item in parameters.items() if is_tensor(item[1]) and not is_for_activation_order(item[0]))
    return {name: (each.shape, each.stride(), each.dtype) for name, each in tensors}


class Repacking(NamedTuple):
    """What a module's first repacking did to it."""

    can_be_undone: bool  # it began with the parameters in the forms that they were built with
    loaded: dict[str, torch.Tensor]  # the parameters before it, with no memory
    loaded_objects: dict[str, ref[torch.Tensor]]  # and themselves
    forms: dict[str, object]  # of the parameters after it
    added: set[str]  # parameters
    replaced: dict[Slot, tuple[Holder, Any]]  # all else that it has changed, with the earlier value


class ModuleRecord:
    def __init__(self, module: Module) -> None:
        self.module = module
        parameters, names = module._parameters, {id(x): name for name, x in module.named_parameters(recurse=False)}
        self.aliases = {name: names[id(x)] for name, x in parameters.items() if names.get(id(x), name) != name}
        """The first name of each parameter that has a second, by the second."""
        self.built = {
            name: without_memory(each) if is_tensor(each) else None
            for name, each in parameters.items()
            if name not in self.aliases
        }
        self.first_values = {  # modules are built with one value in all of a parameter, if with any
            name: each.data[(0,) * each.ndim].to("cpu", copy=True)
            for name, each in parameters.items()
            if hasattr(module, "quant_method") and is_tensor(each) and each.numel() and not each.is_meta
        }
        self.repacking: Repacking | None = None
        self.is_repacking = False
        self.reload: ModuleReload | None = None  # while one is under way

    def has_known_forms(self) -> bool:
        """Whether nothing but a repacking that can be undone has changed the form of a parameter."""
        known = self.repacking.forms if self.repacking and self.repacking.can_be_undone else forms_of(self.built)
        return self.reload is not None or known.items() <= forms_of(self.module._parameters).items()


class RepackedModule(NamedTuple):
    """One whose repacking can be undone, even if that changed nothing."""

    name: str
    record: ModuleRecord
    repacking: Repacking

    @property
    def parameters(self) -> Holder:
        return self.record.module._parameters

    def reshaped(self) -> dict[str, torch.Tensor]:
        """The parameters that it no longer has in the form that they were built with. An open module has none."""
        built, now = forms_of(self.record.built), forms_of(self.parameters)
        return {name: self.repacking.loaded[name] for name, form in built.items() if now.get(name) != form}

    def derives_tensors(self) -> bool:
        others = (holder.get(key) for (_, key), (holder, _) in self.repacking.replaced.items())
        return bool(self.reshaped() or self.repacking.added) or any(map(is_tensor, others))

    def among(self, full_names: Collection[str]) -> list[str]:
        """Its parameters that have one of these names in the model."""
        return [name for name in self.record.built if f"{self.name}.{name}" in full_names]


class ModuleReload(ABC):
    """It is its record's `reload` until it is finished or aborted."""

    def __init__(self, module: RepackedModule, holders: Iterable[Holder]) -> None:
        self._module, self._served = module, HeldValues(holders)

    @abstractmethod
    def finish(self, repack: Callable[[], None]) -> None:
        """Runs in place of SGLang's repacking, and is given that."""

    @abstractmethod
    def own_slots(self) -> set[Slot]:
        """Those in which `finish` puts the served tensors back, whatever is there until then."""

    def abort(self) -> None:
        """Gives the module back the tensors that it served with, whatever they now hold."""
        self._served.restore(self._served.changed())
        self._module.record.reload = None


def _watch(record: ModuleRecord, repack: Callable[[], None]) -> Repacking:
    parameters: Holder = record.module._parameters
    forms, names = forms_of(parameters), set(parameters)
    loaded = {name: without_memory(parameters[name]) for name in forms}
    objects = {name: ref(parameters[name]) for name in forms}
    before = HeldValues(_holders_around(record.module))
    repack()
    return Repacking(
        can_be_undone=forms_of(record.built).items() <= forms.items(),
        loaded=loaded,
        loaded_objects=objects,
        forms=forms_of(parameters),
        added=parameters.keys() - names,
        replaced={slot: (before.holders[slot[0]], before.then(slot)) for slot in before.changed()},
    )


def _holders_around(module: Module) -> Iterator[Holder]:
    """Where a repacking may leave things, beside the parameters: also on a method, a kernel or a dispatcher."""
    seen = {id(module._parameters)}
    holders = [vars(module), getattr(getattr(module, "quant_method", None), "__dict__", {})]
    for _ in range(_DEEPEST_HOLDER):
        unseen = {id(each): each for each in holders if id(each) not in seen}
        seen.update(unseen)
        yield from unseen.values()
        # `quant_config` is the whole model's.
        members = [value for each in unseen.values() for name, value in each.items() if name != "quant_config"]
        holders = [each for each in members if isinstance(each, dict)]
        holders += [vars(x) for x in members if type(x).__module__.startswith("sglang.") and is_plain_object(x)]
