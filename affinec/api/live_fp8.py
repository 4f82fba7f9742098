"""Sees from its buffers that a side of `prepare_state_dicts` is in block-scaled FP8."""

from dataclasses import replace

from affinec.checkpoint.decide.quantized import configured_method, find_quantization
from affinec.checkpoint.decide.unscaled import require_scales
from affinec.errors import InvalidMapError
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.layouts.dtensor.group_state import GroupState
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.fp8 import (
    SCALES,
    Fp8Settings,
    as_in_files,
    check_scales_shape,
    fp8_settings,
    half_dtype,
    model_dtype,
    recognise,
    rounding_first_to,
    under_file_names,
    with_fp8,
)
from affinec.layouts.presets.specs import fitted_config, preset_layout, tensors_of


def _dtypes(state: GroupState) -> dict[str, DType]:
    return {name: dtype for name, (dtype, _) in state.forms.items()}


def _quantized(state: GroupState) -> list[str]:
    """The buffers of FP8 values that have a matrix of scales beside them."""
    if configured_method(state.config) not in (None, "FP8"):
        return []
    forms, fp8 = state.forms, DType.f8e4m3
    names = (name for name, (dtype, _) in forms.items() if dtype is fp8 and name + SCALES in forms)
    # The buffers of a preset come with no shapes, and are checked against its layout later.
    return [name for name in names if state.preset or len(forms[name + SCALES][1]) > 1]


def _settings(state: GroupState, other: GroupState) -> Fp8Settings:
    return fp8_settings(state.config) or fp8_settings(other.config) or Fp8Settings()


def refuse_other_quantization(source: GroupState, target: GroupState) -> None:
    """Any other method is only copied, so both sides must have it."""
    for state, other in ((source, target), (target, source)):
        found = None if _quantized(state) else find_quantization(state.config, state.forms)
        if (
            found
            and other.entries
            and found.witness not in other.entries
            and not find_quantization(other.config, other.forms)
        ):
            raise InvalidMapError(
                f"only the {state.side} is quantized ({found.method}, as `{found.witness}` shows)",
                help="only block-scaled FP8 is computed in flight; else both sides must be quantized alike",
            )


def _read_as_fp8(first: LayoutIR, source: GroupState, target: GroupState) -> LayoutIR:
    if first.is_quantized or not _quantized(source):
        return first
    dtype = model_dtype(_dtypes(source), source.config)
    return require_scales(recognise(first, _settings(source, target), dtype), {}, "source")


def _takes_bytes(target: GroupState) -> bool:
    """Whether a preset that takes any tensors gets the values and scales of an FP8 source as two such tensors."""
    assert target.preset
    if target.preset.cuts_by_heads or target.preset.options.keys() & {"fp8", "dtype"}:
        return False
    return not target.entries or bool(_quantized(target))


def preset_target(first: LayoutIR, source: GroupState, target: GroupState) -> tuple[LayoutIR, LayoutIR]:
    """The source's layout, and the preset's. The target's buffers say whether it is FP8, or else its config does."""
    assert target.preset
    if _quantized(source) and _takes_bytes(target):
        first = under_file_names(first)
        return first, preset_layout(with_fp8(target.config, None), target.preset, tensors_of(first))
    first = _read_as_fp8(first, source, target)
    tensors = tensors_of(first)
    layout = preset_layout(fitted_config(target.config, target.preset, target.entries, tensors), target.preset, tensors)
    half = half_dtype(_dtypes(target), target.config)
    if half is None or first.is_quantized or "dtype" in target.preset.options:
        return first, layout
    return first, rounding_first_to(layout, half)


def state_target(first: LayoutIR, source: GroupState, target: GroupState) -> tuple[LayoutIR, LayoutIR]:
    """The source's layout, and that of a target of DTensors and whole tensors."""
    if not (quantized := _quantized(target)):
        first = _read_as_fp8(first, source, target)
        return first, state_layout(target, first)
    if _quantized(source):  # the bytes are copied
        first = under_file_names(first)
        _check_same_blocks(first, target, quantized)
        return first, state_layout(target, first)
    settings = _settings(target, source)
    for name in quantized:
        check_scales_shape(name, target.shape_of(name), target.shape_of(name + SCALES), settings)
    like = replace(first, tensors=as_in_files(first.tensors, set(quantized), settings))
    rounding = half_dtype(_dtypes(target), target.config) or DType.f32  # f32 leaves the source's values as they are
    return first, require_scales(recognise(state_layout(target, like), settings, rounding), {}, "target")


def _check_same_blocks(first: LayoutIR, target: GroupState, quantized: list[str]) -> None:
    for name in quantized:
        values, scales = first.tensors.get(name), first.tensors.get(name + SCALES)
        wanted = target.shape_of(name + SCALES)
        if values and scales and values.shape == target.shape_of(name) and scales.shape != wanted:
            raise InvalidMapError(
                f"`{scales.name}` has the shape {list(scales.shape)} in the source and {list(wanted)} in the target, "
                "so their FP8 blocks differ",
                help="FP8 is copied as it is; send the unquantized model, or write a spec with both block sizes",
            )
