"""The steps of a conversion from or to a scheme of quantization. Between them, the weights look like plain ones."""

from collections.abc import Sequence
from dataclasses import replace

from affinec.checkpoint.decide.advice import merging_help
from affinec.checkpoint.decide.casts import matching
from affinec.checkpoint.decide.layouts import OptionError
from affinec.checkpoint.decide.weights import Weights
from affinec.errors import FormatError, option, some
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.layouts.dsl.config import config_value
from affinec.layouts.presets.quantizing import following, leaving_alone, without_scheme
from affinec.layouts.presets.specs import Config, Preset
from affinec.quant.configs import ALL_KEYS, Settings, configured_method, settings_in, with_settings
from affinec.quant.derived import (
    has_all_components,
    model_dtype,
    modules_of,
    quantized_alike,
    quantized_in,
    settings_of,
    under_file_names,
    with_derived,
)
from affinec.quant.recognise import as_weights, find_quantization, further_components, is_calibrated
from affinec.quant.scheme import Component
from affinec.quant.unscaled import refuse_ignored_scales, require_scales


def leaving_ignored(weights: Weights, patterns: Sequence[str]) -> Weights:
    """Patterns match the names that files have, and those of weights. Scales are left behind just with their values."""
    stored = under_file_names(weights.layout).forms if patterns else {}
    ignored = matching(patterns, {*stored, *as_weights(stored), *weights.checkpoint.unpublished}, option("ignore"))
    components = list(further_components(stored))
    ignored |= {values for weight, values, _ in components if weight in ignored}
    refuse_ignored_scales(ignored, stored, option("ignore"))
    ignored |= {name for names in components if names[1] in ignored for name in names}
    return weights.leaving(sorted(ignored), f"match {option('ignore')}")


def read_quantized(weights: Weights, to: Preset | None, dtype: DType | None) -> Weights:
    """Joins the components of each weight, unless they are only to be copied under their own names."""
    layout, config = weights.layout, weights.config
    if to is not None and (dtype is not None or to.cuts_by_role or to.quantizes is not None):
        found = None if layout.is_quantized else find_quantization(config, layout.forms)
        if found and found.scheme:
            unquantized = model_dtype({name: own for name, (own, _) in weights.tensors.items()}, config)
            layout = with_derived(layout, found.scheme, found.weights, unquantized)
        if not weights.layout.is_quantized and (settings_in(config) or not configured_method(config)):
            require_scales(layout, config, "checkpoint")
    elif to is not None and not to.knows_scales and _config_has_scheme(layout, config) and has_all_components(layout):
        layout = under_file_names(layout)
    return replace(weights, layout=layout, config=with_settings(config, None) if quantized_in(layout) else config)


def _config_has_scheme(layout: LayoutIR, config: Config) -> bool:
    """If not, only the manifest knows it, and one of plain tensors would lose it."""
    stored, configured = settings_of(layout), settings_in(config)
    return bool(stored and configured and stored.scheme.stores_like(configured.scheme))


def choose_scheme(weights: Weights, to: Preset, dtype: DType | None) -> tuple[Weights, Preset]:
    """Tells the preset whether and how to quantize. A scheme stays unless a dtype or the preset says otherwise."""
    is_stored, stored = bool(quantized_in(weights.layout)), settings_of(weights.layout)
    stays_quantized = is_stored and dtype is None and to.quantizes is None
    if not (to.quantizes or stays_quantized):
        to = without_scheme(to)
    elif not to.knows_scales:
        label = stored.scheme.label if stored else "quantized"
        message = f"the checkpoint is {label}, and `{to}` has no place for scales"
        raise FormatError(message, help=f"add {option('dtype', 'bf16')} to dequantize it")
    else:
        _check_can_quantize(weights, dtype)
        to = following(to, stored or _configured(weights, to), weights.config)
        if not to.scheme:
            raise FormatError("the checkpoint has several schemes", help=f"choose one with {option('quantize')}")
        weights = replace(weights, config=with_settings(weights.config, None))
    if is_stored and not (stored and to.scheme == stored.scheme and dtype is None):
        weights = weights.leaving(filter(is_calibrated, weights.tensors), "are calibrated for the stored scheme")
    return weights, to


def _check_can_quantize(weights: Weights, dtype: DType | None) -> None:
    if dtype is not None and dtype.size == 1:
        given = option("dtype", str(dtype))
        raise OptionError(f"{option('quantize')} does not go with {given}, the other tensors' type")
    if weights.quantization:
        raise weights.quantization.refusal("quantized again", "start from the unquantized model")
    if weights.is_adapter:
        raise FormatError(f"{weights.checkpoint.path} is a PEFT adapter", help=merging_help(weights))


def _configured(weights: Weights, to: Preset) -> Settings | None:
    """A trainer may save plain weights beside the config of the quantized model. That says what to leave alone."""
    settings = settings_in(weights.config)
    if not (settings and to.scheme and settings.scheme.name == to.scheme.name):
        return None
    return settings._replace(unquantized=settings.left_alone(modules_of(weights.layout.tensors.values())))


def keep_forms(weights: Weights, to: Preset, patterns: Sequence[str]) -> tuple[Preset, set[str]]:
    """A tensor that --keep-dtype names is neither quantized nor dequantized. Returns those that stay quantized too."""
    kept, stored = matching(patterns, weights.tensors, option("keep_dtype")), set(quantized_in(weights.layout))
    plain, settings = kept - stored, settings_of(weights.layout)
    if to.quantizes or stored:
        _refuse_parted_experts(weights, kept)
    if not to.quantizes:
        stored &= kept
        if not stored:
            return to, stored
        if not to.knows_scales or not settings:
            names = some(sorted(stored))
            raise FormatError(f"{option('keep_dtype')} keeps {names} quantized, and `{to}` has no place for scales")
        unspecified = replace(to, options={key: value for key, value in to.options.items() if key != "fp8"})
        to, plain = following(unspecified, settings, weights.config), weights.tensors.keys() - stored
    elif (both := stored & kept) and not (settings and settings.scheme == to.scheme):
        message = f"{option('keep_dtype')} keeps {some(sorted(both))} in the stored scheme, and a model has only one"
        raise FormatError(message, help=f"go through {option('dtype', 'bf16')} first")
    return leaving_alone(to, modules_of(each for name, each in weights.layout.tensors.items() if name in plain)), stored


def _refuse_parted_experts(weights: Weights, kept: set[str]) -> None:
    experts = [name for name in weights.tensors if ".experts." in name and name.endswith((".weight", "_proj"))]
    layers = {name.partition(".experts.")[0] for name in experts if name in kept}
    if others := [name for name in experts if name not in kept and name.partition(".experts.")[0] in layers]:
        raise FormatError(
            f"{option('keep_dtype')} names some of a layer's experts, but not {some(others)}",
            help="loaders stack them, so name all or none",
        )


def check_quantized_target(target: LayoutIR, to: Preset, stay_quantized: set[str], config: Config) -> None:
    if not to.quantizes:
        return
    if not quantized_in(target):
        like = (
            "gpt-oss's experts are" if to.scheme and to.scheme.transposed else "a linear module of a decoder's layer is"
        )
        message = f"there is nothing to quantize: no tensor is named as {like}"
        raise FormatError(message, help="write a spec with `quantize` and `scales`")
    _refuse_unknown_experts(target, config)
    if unknown := sorted(stay_quantized & target.held_tensors().keys()):
        message = f"the checkpoint has {some(unknown)} quantized, and `{to.name}` knows no scales for them"
        raise FormatError(message, help=f"add {option('dtype', 'bf16')} to dequantize all, or write a spec")


def _refuse_unknown_experts(target: LayoutIR, config: Config) -> None:
    """Engines call the module `experts`, so they would not see that it is left alone, and would run with no scales."""
    counts = [config_value(config, key) for key in ("num_local_experts", "num_experts", "n_routed_experts")]
    stacks = {
        name for name, (_, shape) in target.forms.items() if len(shape) == 3 and shape[0] in counts and 1 not in shape
    }
    # Layers are found as by `is_quantized` in the presets' quantizing.shard.
    in_layers = (name for name in stacks if "layers." in name and ".experts." not in name)
    if unknown := sorted(set(in_layers) - quantized_in(target).keys()):
        message = f"{some(unknown)} are stacked experts, under names for which affinec knows no quantized form"
        raise FormatError(message, help="let the engine quantize the plain checkpoint, or write a spec")


def config_for(weights: Weights, target: LayoutIR, original: Config) -> Weights:
    """With the config that loaders need for the target. That of a scheme which was only moved stays as it was."""
    settings = settings_of(target)
    suffix = settings.scheme.components[Component.SCALES] if settings else ""
    if settings is None or not original or not any(buffer.name.endswith(suffix) for buffer in target.buffers):
        return weights
    is_whole_model = original.get("model_type") == weights.config.get("model_type")  # and not its language model
    lost_calibration = any(map(is_calibrated, weights.left_behind))
    if quantized_alike(weights.layout, target) and settings_in(original) and is_whole_model and not lost_calibration:
        kept = {key: original[key] for key in (*ALL_KEYS, "text_config") if key in original}
        return replace(weights, config={**original, **weights.config, **kept})
    return replace(weights, config=with_settings(weights.config, _for_loaders(settings, target)))


def _for_loaders(settings: Settings, target: LayoutIR) -> Settings:
    # Loaders quantize a head that is not listed, even a tied one, which is no tensor of the files.
    modules = dict.fromkeys([*settings.unquantized, "lm_head"])
    if settings.scheme.transposed:  # the module of gpt-oss's experts also has their biases, which are matrices
        for name in quantized_in(target):
            if name.endswith(".experts.down_proj"):
                modules.pop(name.removesuffix(".down_proj"), None)
    return settings._replace(unquantized=tuple(modules))
