"""Writes the spec that takes a model from one preset to another.

All knowledge of frameworks and families is in this folder's `.shard` files. A spec only imports them, and gives values
to their params.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from affinec.errors import SpecError, first_few
from affinec.files.model_config import read_config
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.dsl.config import config_value
from affinec.layouts.dsl.load import load_layout
from affinec.layouts.presets.declarations import Tensors, literal
from affinec.layouts.presets.family import Config, family_of, hiding_preset_lines
from affinec.layouts.presets.models import DeclaredModel, declared_model
from affinec.layouts.presets.near_misses import check_family_is_the_models, check_quantization, check_weights
from affinec.layouts.presets.preset import Preset, shipped
from affinec.layouts.presets.quantizing import following, without_scheme
from affinec.model.tensor_map import reexpress
from affinec.quant.configs import GPT_OSS, Settings, configured_method, settings_in, with_settings
from affinec.quant.derived import before_quantizing, model_dtype, modules_of
from affinec.quant.recognise import find_quantization, further_components, is_calibrated

__all__ = [
    "Config",
    "Preset",
    "as_config",
    "config_tensors",
    "fitted_to_buffers",
    "hiding_preset_lines",
    "preset_layout",
    "shipped",
    "spec_text",
    "tensor_dtypes",
]


def as_config(config: object) -> Config:
    """A model's config from a dict, a transformers config, or the path of its file or folder. None is an empty one."""
    if isinstance(config, str | os.PathLike):
        return read_config(config)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if config is None or isinstance(config, Mapping):
        return config or {}
    raise SpecError(f"a config is a dict, a path or a transformers config, not {type(config).__name__}")


def spec_text(
    config: Config, source: Preset, target: Preset, tensors: Tensors | None = None, dtype: object = None
) -> str:
    """A whole spec. `tensors` are the model's under their Hugging Face names, if known; `dtype` casts the target."""
    presets = {"source": source, "target": target.with_dtype(dtype)}
    if tensors and source.holds_whole_tensors and settings_in(config):
        config, presets["source"] = fitted_to_buffers(config, source, tensors)
        if (found := find_quantization(config, tensors)) and found.scheme:
            unquantized = model_dtype({name: own for name, (own, _) in tensors.items()}, config)
            tensors = before_quantizing(tensors, found.scheme, found.weights, unquantized)
    with hiding_preset_lines():
        model = _checked_model(config, tensors, *presets.values())
    if model.to_published:
        raise SpecError(
            f"`{source if source.follows_memory else target}` holds this model as transformers does in memory, "
            "which differs from its files in a way that no family's file describes",
            help="`affinec convert` and `Layout.from_preset` take it with no spec",
        )
    imports = "".join(_import(config, model, preset, name, as_params=True) for name, preset in presets.items())
    return f"# From {source} to {presets['target']}.\n\n{model.text}\n{imports}\nreshard source -> target\n"


def preset_layout(config: Config, preset: Preset, tensors: Tensors | None = None) -> LayoutIR:
    with hiding_preset_lines():
        model = _checked_model(config, tensors, preset)
        return _layout(config, model, preset)


def _layout_of_buffers(config: Config, preset: Preset) -> LayoutIR:
    """From a config alone, for a caller that has real buffers to check it against."""
    with hiding_preset_lines():
        return _layout(config, declared_model(config, None, [preset]), preset)


def _layout(config: Config, model: DeclaredModel, preset: Preset) -> LayoutIR:
    if model.to_published is None:
        return load_layout(model.text + _import(config, model, preset, preset.name))
    as_they_are = replace(preset, options={key: value for key, value in preset.options.items() if key != "stacked"})
    return reexpress(load_layout(model.text + _import(config, model, as_they_are, preset.name)), model.to_published)


def tensor_dtypes(config: Config, preset: Preset, buffer_dtypes: Mapping[str, DType]) -> dict[str, tuple[DType, Shape]]:
    """The dtype and shape of each tensor, given the dtypes of the preset's buffers: the `tensors` of `spec_text`."""
    if {"model.embed_tokens.weight", "lm_head.weight"} <= buffer_dtypes.keys() and not preset.options.get("tied_head"):
        config = {**config, "tie_word_embeddings": False}  # some tied models store both
    if "mtp" in preset.known_options:
        count = sum(name.endswith(".eh_proj.weight") for name in buffer_dtypes)
        preset = replace(preset, options={"mtp": count, **preset.options})
    layout = _layout_of_buffers(config, preset)
    others = sorted(buffer_dtypes.keys() - {buffer.name for buffer in layout.buffers})
    if others and configured_method(config):
        message = f"the model is quantized, and `{preset}` does not know {first_few(others, 3)}"
        raise SpecError(message, help="describe these buffers in a spec")
    tensors, unquantized = layout.forms, model_dtype(buffer_dtypes, config)
    for buffer in layout.buffers:
        if buffer.name in buffer_dtypes:
            for part in buffer.parts:
                tensor = layout.tensors[part.tensor]
                dtype = unquantized if tensor.derived else buffer_dtypes[buffer.name]
                tensors[tensor.base] = (dtype, tensors[tensor.base][1])
    return tensors


def fitted_to_buffers(
    config: Config, preset: Preset, buffers: Tensors, tensors: Tensors | None = None
) -> tuple[Config, Preset]:
    """The config and the preset that have scales for just those of some real buffers that have them."""
    if not buffers or not preset.knows_scales:
        return config, preset
    found = find_quantization(config, buffers, trusts_shapes=True)
    if not (found and found.scheme):
        return with_settings(config, None) if settings_in(config) else config, preset
    plain = with_settings(config, None)
    components = {name for _, *names in further_components(buffers) for name in names}
    without_scales = {name for name in buffers if name not in components and not is_calibrated(name)}
    if preset.holds_whole_tensors:
        weights = (name for name in buffers if name in without_scales and name.endswith(".weight"))
        modules = tuple(name.removesuffix(".weight") for name in weights)
    else:
        layout = _plain_layout(plain, without_scheme(preset), tensors)
        parts = (part for buffer in layout.buffers if buffer.name in without_scales for part in buffer.parts)
        modules = modules_of(layout.tensors[part.tensor] for part in parts)
    settings = Settings(found.scheme, modules)
    return with_settings(plain, settings), following(preset, settings, config)


def _plain_layout(config: Config, preset: Preset, tensors: Tensors | None) -> LayoutIR:
    if tensors is None:
        return _layout_of_buffers(config, preset)
    return preset_layout(config, preset, {name: form for name, form in tensors.items() if not is_calibrated(name)})


def _as_configured(config: Config, model: DeclaredModel, preset: Preset) -> Preset:
    """gpt-oss has no config but that of MXFP4, also where it is trained. So a preset does not go by that one."""
    settings = settings_in(config) if preset.knows_scales and preset.quantizes is not False else None
    if settings and preset.quantizes is None and settings.scheme == GPT_OSS:
        settings = None
    if settings and preset.scheme and preset.scheme.name != settings.scheme.name:
        settings = None
    if settings and settings.needs_names:
        declared = load_layout(model.text + "layout empty on mesh(rank = 1) {}\n").tensors.values()
        settings = settings._replace(unquantized=settings.left_alone(modules_of(declared)))
    return following(preset, settings, config)


def config_tensors(config: Config) -> dict[str, tuple[DType, Shape]]:
    """The unquantized tensors of a shipped family, in the order of `model.parameters()`; none for any other model."""
    family = family_of(config)
    return {} if family is None else family.tensors()


def _checked_model(config: Config, tensors: Tensors | None, *presets: Preset) -> DeclaredModel:
    model = declared_model(config, tensors, presets)
    if tensors is None:
        check_quantization(config, presets)
        if model.family:
            check_family_is_the_models(model.family, config)
    elif model.family:
        for name in {preset.name for preset in presets if preset.cuts_by_heads}:
            check_weights(model.family, model.text, tensors, name)
    return model


def _import(config: Config, model: DeclaredModel, preset: Preset, name: str, as_params: bool = False) -> str:
    """Imports a preset as the layout `name`, its options `as_params` for `-D`."""
    options: dict[str, object] = {
        key: value for key, value in _as_configured(config, model, preset).options.items() if key != "family"
    }
    options |= {key: literal(options[key]) for key in ("scheme", "unquantized") if key in options}
    lines = []
    for key in [key for key in options if as_params and key != "head_dim"]:
        lines.append(f"param {name}_{key} = {options[key]!s}\n")
        options[key] = f"{name}_{key}"
    if preset.cuts_by_heads:
        # A family's own `head_dim` reaches the preset through `outer`.
        size = model.family.params.get("head_dim") if model.family else _head_dim(config)
        if size and options.pop("head_dim", size) != size:
            raise SpecError(f"the config has heads of {size}, which `{preset}` contradicts")
        if size and not model.family:
            options["head_dim"] = size
    values = ", ".join(f"{key.upper()} = {value!s}" for key, value in options.items())
    return "".join(lines) + f'import "affinec:{preset.name}" as {name}' + (f" ({values})\n" if values else "\n")


def _head_dim(config: Config) -> int:
    head_dim, hidden_size, heads = (_size(config, key) for key in ("head_dim", "hidden_size", "num_attention_heads"))
    return head_dim or (hidden_size // heads if heads else 0)


def _size(config: Config, key: str) -> int:
    value = config_value(config, key) or 0
    if not isinstance(value, int) or not 0 <= value < 1 << 62:
        raise SpecError(f"`{key}` of the config must be a whole number, not {value!r}")
    return int(value)
