"""The steps of a conversion from or to block-scaled FP8. Between them, the weights look like plain ones."""

from collections.abc import Sequence
from dataclasses import replace

from affinec.checkpoint.decide.advice import merging_help
from affinec.checkpoint.decide.casts import matching
from affinec.checkpoint.decide.layouts import OptionError
from affinec.checkpoint.decide.quantized import configured_method
from affinec.checkpoint.decide.unscaled import refuse_ignored_scales, require_scales
from affinec.checkpoint.decide.weights import Weights
from affinec.errors import FormatError, option, some
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.layouts.fp8 import (
    SCALES,
    Fp8Settings,
    fp8_settings,
    model_dtype,
    modules_of,
    quantized_in,
    recognise,
    settings_of,
    under_file_names,
    with_fp8,
)
from affinec.layouts.presets.fp8 import options_of
from affinec.layouts.presets.preset import BLOCK_OPTIONS
from affinec.layouts.presets.specs import Config, Preset, tensors_of


def leaving_ignored(weights: Weights, patterns: Sequence[str]) -> Weights:
    """Patterns match the names that files have. Scales are left behind with their values, and never without."""
    stored = tensors_of(under_file_names(weights.layout)) if patterns else {}
    ignored = matching(patterns, [*stored, *weights.checkpoint.unpublished], option("ignore"))
    refuse_ignored_scales(ignored, stored, option("ignore"))
    ignored |= {name + SCALES for name in ignored if name + SCALES in stored}
    return weights.leaving(sorted(ignored), f"match {option('ignore')}")


def read_fp8(weights: Weights, to: Preset | None, dtype: DType | None) -> Weights:
    """Joins values and scales, unless they are only to be copied under their own names."""
    layout, config = weights.layout, weights.config
    if to is not None and not _only_copies(to, dtype):
        settings = fp8_settings(config) or (None if configured_method(config) else Fp8Settings())
        if settings and not layout.is_quantized:
            unquantized = model_dtype({name: own for name, (own, _) in weights.tensors.items()}, config)
            layout = require_scales(recognise(layout, settings, unquantized), config, "checkpoint")
    elif to is not None and "fp8" not in to.known_options and _config_has_blocks(layout, config):
        layout = under_file_names(layout)
    return replace(weights, layout=layout, config=with_fp8(config, None) if quantized_in(layout) else config)


def _only_copies(to: Preset, dtype: DType | None) -> bool:
    return dtype is None and not to.cuts_by_role and to.options.keys().isdisjoint(["fp8", *BLOCK_OPTIONS])


def _config_has_blocks(layout: LayoutIR, config: Config) -> bool:
    """If not, only the manifest knows the blocks, and one of plain tensors would lose them."""
    stored, configured = settings_of(layout), fp8_settings(config)
    return bool(stored and configured and stored.block == configured.block)


def choose_fp8(weights: Weights, to: Preset, dtype: DType | None) -> tuple[Weights, Preset]:
    """Tells the preset whether and how to quantize. FP8 stays as it is unless a dtype or the preset says otherwise."""
    stored = bool(quantized_in(weights.layout))
    wanted = bool(to.options.get("fp8", stored and dtype is None))
    if "fp8" not in to.known_options:
        if wanted:
            raise FormatError(
                f"the checkpoint is FP8, and `{to}` has no place for scales", help=f"add {option('dtype', 'bf16')}"
            )
        return weights, to
    if not wanted:
        return weights, replace(to, options={**to.options, "fp8": 0})
    if dtype is not None and dtype.size == 1:
        raise OptionError(
            f"{option('quantize', 'fp8')} does not go with {option('dtype', str(dtype))}, the other tensors' type"
        )
    if weights.quantization:
        raise weights.quantization.refusal("quantized again", "start from the unquantized model")
    if weights.is_adapter:
        raise FormatError(f"{weights.checkpoint.path} is a PEFT adapter", help=merging_help(weights))
    settings = settings_of(weights.layout) or fp8_settings(weights.config) or Fp8Settings()
    weights = replace(weights, config=with_fp8(weights.config, None))
    return weights, replace(to, options={**options_of(settings), **to.options})


def keep_forms(weights: Weights, to: Preset, patterns: Sequence[str]) -> tuple[Preset, set[str]]:
    """A tensor that --keep-dtype names is neither quantized nor dequantized. Returns those that stay FP8 too."""
    kept, stored = matching(patterns, weights.tensors, option("keep_dtype")), set(quantized_in(weights.layout))
    options, plain = to.options, kept - stored
    if not options.get("fp8"):
        stored &= kept
        if not stored:
            return to, stored
        if "fp8" not in to.known_options or not (settings := settings_of(weights.layout)):
            raise FormatError(
                f"{option('keep_dtype')} keeps {some(sorted(stored))} in FP8, and `{to}` has no place for scales"
            )
        options, plain = {**options, **options_of(settings)}, weights.tensors.keys() - stored
    listed = options.get("unquantized", [])
    assert isinstance(listed, list)
    modules = [*listed, *modules_of(tensor for name, tensor in weights.layout.tensors.items() if name in plain)]
    return replace(to, options={**options, "unquantized": modules} if modules else options), stored


def check_fp8_target(target: LayoutIR, to: Preset, stay_fp8: set[str]) -> None:
    if not to.options.get("fp8"):
        return
    quantized = quantized_in(target)
    if not quantized:
        message = "there is nothing to quantize: no tensor is named as a linear module of a decoder's layer is"
        raise FormatError(message, help="write a spec with `quantize` and `scales`")
    held = {part.tensor for buffer in target.buffers for part in buffer.parts}
    if unknown := sorted(stay_fp8 & held):
        message = f"the checkpoint has {some(unknown)} in FP8, and `{to.name}` knows no scales for them"
        raise FormatError(message, help=f"add {option('dtype', 'bf16')} to dequantize all, or write a spec")


def config_for(weights: Weights, target: LayoutIR, original: Config) -> Weights:
    """With the config that loaders need for the target. That of FP8 which was only moved stays as it was."""
    names = {buffer.name for buffer in target.buffers}
    settings = settings_of(target) if any(name.endswith(SCALES) for name in names) else None
    if settings is None or not original:
        return weights
    is_whole_model = original.get("model_type") == weights.config.get("model_type")  # and not its language model
    if settings == settings_of(weights.layout) and fp8_settings(original) and is_whole_model:
        kept = {key: original[key] for key in ("quantization_config", "text_config") if key in original}
        config = {**original, **weights.config, **kept}
    else:
        # Loaders quantize a head that is not listed, even a tied one, which is no tensor of the files.
        unquantized = tuple(dict.fromkeys([*settings.unquantized, "lm_head"]))
        config = with_fp8(weights.config, settings._replace(unquantized=unquantized))
    return replace(weights, config=config)
