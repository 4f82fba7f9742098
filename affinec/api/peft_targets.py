"""Loads into a model that has LoRA layers. Nothing is merged there: base and adapter each have their place."""

import glob
import math
from collections.abc import Iterable, Mapping
from typing import Any

from affinec.checkpoint.decide.adapters import as_adapter, as_base, parts_of
from affinec.checkpoint.decide.layouts import Input, Opened
from affinec.checkpoint.decide.stored_adapter import StoredAdapter
from affinec.errors import InvalidMapError
from affinec.layouts.dtensor.live_state import LiveState
from affinec.model.peft_files import PeftName, only_adapter, without_base_layers


def has_lora_layers(target: LiveState) -> bool:
    return any(name.layer and name.adapter for name in (PeftName.of(key) for key in target if "lora_" in key))


def loads_of(opened: Opened, input: Input, target: LiveState, base_only: bool) -> list[tuple[Opened, LiveState]]:
    """What is read, each with the part of the target that it fills. An adapter alone leaves the base weights alone."""
    filled = target.tensors().keys()
    has_factors = any(PeftName.of(key).layer for key in filled)
    if has_factors and filled <= opened.layout.tensors.keys() and not input.adapter and not base_only:
        return [(opened, target)]  # the state of this very model, with all its adapters
    base, adapter = parts_of(opened, input, base_only)
    if adapter is None and not base_only:
        return [(opened, target)]
    names, loads = {key: PeftName.of(key) for key in target}, []
    if base:
        loads.append((as_base(opened, base), _part(target, {k: n.plain for k, n in names.items() if not n.adapter})))
    if adapter and has_factors:
        active = _checked_active(adapter, target) or only_adapter(names.values(), "the target")
        saved = adapter.tensors.shapes
        own = {k: n.saved for k, n in names.items() if n.adapter == active or (not n.adapter and n.saved in saved)}
        loads.append((as_adapter(adapter, prefix=""), _part(target, own)))
    return loads


def _part(target: LiveState, names: Mapping[str, str]) -> LiveState:
    """Some of its entries, under other names."""
    ignore = [*target.ignore, *(glob.escape(name) for key, name in names.items() if key in target.ignored)]
    part = LiveState({name: target[key] for key, name in names.items()}, "target", ignore, False, follows_owners=False)
    part.read()
    return part


def _checked_active(adapter: StoredAdapter, target: LiveState) -> str | None:
    """The name of a module's active adapter, whose scales must be those that the stored one was trained with."""
    parts: Iterable[tuple[str, Any]] = (part for module in target.modules for part in module.named_modules())
    layers = {path: part for path, part in parts if hasattr(type(part), "set_scale")}
    active = next((name for layer in layers.values() for name in layer.active_adapters), None)
    for path, layer in layers.items():
        module = without_base_layers(PeftName.of(path).saved)
        if layer.merged_adapters:
            raise InvalidMapError(f"the target's `{module}` has merged an adapter", help="load into an unmerged model")
        scale = adapter.config.scale(".".join(filter(None, [module, getattr(layer, "parameter_name", "")])))
        if not math.isclose(own := layer.scaling.get(active, scale), scale):
            message = f"the target's `{module}` has the scale {own:g}, but {adapter.config.origin} gives it {scale:g}"
            raise InvalidMapError(message, help="make the model with that config")
    return active
