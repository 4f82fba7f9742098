"""Loads into a model that has LoRA layers. Nothing is merged there: base and adapter each have their place."""

import glob
import math
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from affinec.checkpoint.decide.adapters import as_adapter, as_base, parts_of
from affinec.checkpoint.decide.layouts import Input, Opened
from affinec.checkpoint.decide.stored_adapter import StoredAdapter
from affinec.errors import InvalidMapError
from affinec.formats.adapter_files import find_adapter_config
from affinec.layouts.dtensor.live_state import LiveState
from affinec.layouts.dtensor.values import view_of
from affinec.model.peft_files import AdapterConfig, PeftName, only_adapter, without_base_layers


def has_lora_layers(target: LiveState) -> bool:
    return any(name.layer and name.adapter for name in (PeftName.of(key) for key in target if "lora_" in key))


def loads_of(opened: Opened, input: Input, target: LiveState, base_only: bool) -> list[tuple[Opened, LiveState]]:
    """What is read, each with the part of the target that it fills. An adapter alone leaves the base weights alone."""
    filled = target.tensors().keys()
    adapted, layers = {layer for key in filled if (layer := PeftName.of(key).layer)}, _unmerged_layers(target)
    if adapted and filled <= opened.layout.tensors.keys() and not input.adapter and not base_only:
        if layers and (config := find_adapter_config(opened.checkpoint, input.config_path, adapted)):
            _check_scales(config, layers, "default")
        return [(opened, target)]  # the state of this very model, with all its adapters
    base, adapter = parts_of(opened, input, base_only)
    if adapter is None and not base_only:
        return [(opened, target)]
    names, loads = {key: PeftName.of(key) for key in target}, []
    if base:
        loads.append((as_base(opened, base), _part(target, {k: n.plain for k, n in names.items() if not n.adapter})))
    if adapter and adapted:
        active = next((name for layer in layers.values() for name in layer.active_adapters), None)
        active = active or only_adapter(names.values(), "the target")
        _check_scales(adapter.config, layers, active)
        _check_method(adapter, _config_of(target, active), fills_base=base is not None)
        saved = adapter.tensors.shapes
        own = {k: n.saved for k, n in names.items() if n.adapter == active or (not n.adapter and n.saved in saved)}
        _refuse_tied_copies(adapter, target, names, own)
        loads.append((as_adapter(adapter, prefix=""), _part(target, own)))
    return loads


def _refuse_tied_copies(
    adapter: StoredAdapter, target: LiveState, names: Mapping[str, PeftName], own: Mapping[str, str]
) -> None:
    """A trained copy of one side of a tie, written where the target has no copy, would change the other side too."""
    plain = (key for key in own if not names[key].adapter and key not in target.ignored)
    copies = [key for key in plain if key.endswith(".weight") and own[key] == names[key].plain]
    others = [key for key, name in names.items() if key not in own and not name.is_original]
    for key, other in product(copies, others):
        if (view := view_of(target[key])) is not None and view == view_of(target[other]):
            raise InvalidMapError(
                f"the adapter {adapter.checkpoint.path} has its own `{own[key]}`, which the target ties to "
                f"`{names[other].plain}`",
                help=f"make the model with `{own[key].removesuffix('.weight')}` in `modules_to_save`",
            )


def _part(target: LiveState, names: Mapping[str, str]) -> LiveState:
    """Some of its entries, under other names."""
    ignore = [*target.ignore, *(glob.escape(name) for key, name in names.items() if key in target.ignored)]
    part = LiveState({name: target[key] for key, name in names.items()}, "target", ignore, False, follows_owners=False)
    part.read()
    return part


def _parts(target: LiveState) -> Iterator[tuple[str, Any]]:
    """A state dict has none, and so says nothing of its adapters' settings."""
    return (part for module in target.modules for part in module.named_modules())


def _unmerged_layers(target: LiveState) -> dict[str, Any]:
    """Its LoRA layers, by the names that a config has for them. A merged one would not apply what it is filled with."""
    layers = {}
    for path, layer in ((path, part) for path, part in _parts(target) if hasattr(type(part), "set_scale")):
        module = without_base_layers(PeftName.of(path).saved)
        if layer.merged_adapters:
            raise InvalidMapError(f"the target's `{module}` has merged an adapter", help="load into an unmerged model")
        layers[".".join(filter(None, [module, getattr(layer, "parameter_name", "")]))] = layer
    return layers


def _config_of(target: LiveState, adapter: str | None) -> AdapterConfig | None:
    configs = (getattr(part, "peft_config", {}) for _, part in _parts(target))
    return next((AdapterConfig(vars(each[adapter]), "the target") for each in configs if adapter in each), None)


def _check_scales(config: AdapterConfig, layers: Mapping[str, Any], adapter: str | None) -> None:
    """The target's must be those that the stored adapter was trained with."""
    for name, layer in layers.items() if config.values.get("peft_type") == "LORA" else ():
        scale = config.scale(name)
        if not math.isclose(own := layer.scaling.get(adapter, scale), scale):
            message = f"the target's `{name}` has the scale {own:g}, but {config.origin} gives it {scale:g}"
            raise InvalidMapError(message, help="make the model with that config")


def _check_method(adapter: StoredAdapter, own: AdapterConfig | None, fills_base: bool) -> None:
    """`own` is the target's config. If that began as the adapter did, it has changed its base weights alike."""
    stored = adapter.config
    if own and own.method != stored.method:
        message = f"the target has {own.method}, but {stored.origin} is that of {stored.method}"
        raise InvalidMapError(message, help="make the model with that config")
    began_otherwise = own and own.values.get("init_lora_weights") != stored.values.get("init_lora_weights")
    if adapter.base is None and (fills_base or began_otherwise):
        stored.check_base_is_unchanged()
