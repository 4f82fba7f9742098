"""Takes an SGLang module back to what it was before its repacking, and through that repacking again.

An *open* module has its parameters as they were built, and has lost what the repacking left on it and on its method.
SGLang's own code then repacks it, and the results are copied into the tensors that it served with.
"""

from collections.abc import Callable, Collection, Mapping

import torch

from affinec.errors import TransferError
from affinec.integrations.sglang.held_values import HeldValues, Slot, UnlikeValue, own_holders, put
from affinec.integrations.sglang.repacking import ModuleReload, RepackedModule, forms_of


def unlike_value_fault(cause: str) -> TransferError:
    help = "restart the server, from a checkpoint of the model"
    return TransferError(f"{cause}, which a CUDA graph may have captured", help=help)


class SkippingReload(ModuleReload):
    """It is not repacked again. Meanwhile, what would read a reshaped parameter by its old form fails."""

    def __init__(self, module: RepackedModule) -> None:
        super().__init__(module, [module.parameters])
        module.parameters.update(module.reshaped())

    def finish(self, repack: Callable[[], None]) -> None:
        self.abort()  # the update has no values for it, so it keeps the tensors that it served with

    def own_slots(self) -> set[Slot]:
        return {(id(self._module.parameters), name) for name in self._module.parameters}


class FillingReload(ModuleReload):
    """It notes what its module serves with. Modules may share a method or a parameter, so create all of these before
    you `open` any."""

    def __init__(self, module: RepackedModule, memory: Mapping[str, torch.Tensor]) -> None:
        """`memory` is that of the reshaped parameters."""
        changed = (holder for holder, _ in module.repacking.replaced.values())
        super().__init__(module, [*own_holders(module.record.module), *changed])
        self._memory = memory

    def open(self, unfilled: Collection[str]) -> None:
        """The `unfilled` parameters of the model get the values that they were built with."""
        record, parameters = self._module.record, self._module.parameters
        self._undo()
        for name in forms_of(record.built):
            parameters[name] = parameter = self._as_loaded(name)
            if f"{self._module.name}.{name}" in unfilled and name in record.first_values:
                parameter.data.copy_(record.first_values[name].to(parameter.device))
        parameters.update({name: parameters[first] for name, first in record.aliases.items()})

    def _undo(self) -> None:
        (_, record, repacking), parameters = self._module, self._module.parameters
        for name in (*repacking.added, *record.aliases):  # a loader knows a parameter by its first name
            parameters.pop(name, None)
        parameters.update({name: None for name, built in record.built.items() if built is None})
        for (_, key), (holder, value) in repacking.replaced.items():
            put(holder, key, value)

    def _as_loaded(self, name: str) -> torch.Tensor:
        repacking, parameters = self._module.repacking, self._module.parameters
        loaded, data = repacking.loaded[name], self._memory[name] if name in self._memory else parameters[name].data
        # A tie, or a loader's table, still has the first object.
        is_first = name in parameters and parameters[name] is repacking.loaded_objects[name]()
        parameter = parameters[name] if is_first else torch.nn.Parameter(data, requires_grad=False)
        parameter.data, parameter.__class__, parameter.__dict__ = data, type(loaded), dict(vars(loaded))
        return parameter

    def finish(self, repack: Callable[[], None]) -> None:
        parameters = self._module.parameters
        for name in self._memory:  # a repacking may resize a parameter, or keep it
            parameters[name].data = parameters[name].data.clone()
        before = HeldValues(self._served.holders.values())
        repack()
        try:
            self._served.absorb(self.own_slots() | before.changed())
        except UnlikeValue as error:
            raise unlike_value_fault(f"SGLang's repacking now gives `{self._module.name}` another `{error}`") from None
        self._module.record.reload = None

    def own_slots(self) -> set[Slot]:
        _, record, repacking = self._module
        names = *record.built, *record.aliases, *repacking.added
        return {*repacking.replaced, *((id(self._module.parameters), name) for name in names)}
