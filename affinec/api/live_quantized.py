"""Sees from its buffers that a side of `prepare_state_dicts` is quantized, and joins the components of its weights."""

from collections.abc import Collection
from dataclasses import replace

from affinec.errors import InvalidMapError
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.ir.quantization import Quantization
from affinec.layouts.dtensor.group_state import GroupState
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.presets.quantizing import following, quantizing
from affinec.layouts.presets.specs import fitted_to_buffers, preset_layout
from affinec.model.pairing import map_towards
from affinec.model.tensor_map import TensorMap
from affinec.quant.configs import settings_in, with_settings
from affinec.quant.derived import (
    as_declared,
    as_in_files,
    before_quantizing,
    check_shapes,
    filled_from,
    half_dtype,
    has_all_components,
    model_dtype,
    under_file_names,
    with_derived,
)
from affinec.quant.recognise import (
    Quantized,
    as_weights,
    calibrated_alone,
    chosen_rule,
    is_calibrated,
    quantization_of_buffers,
)
from affinec.quant.scheme import Scheme
from affinec.quant.unscaled import require_scales


def _dtypes(state: GroupState) -> dict[str, DType]:
    return {name: dtype for name, (dtype, _) in state.forms.items()}


class QuantizedSides:
    """Both sides, with just those scales of activations that both have for one scheme. The target keeps its others."""

    def __init__(self, source: GroupState, target: GroupState, quantize: str | None) -> None:
        self._quantize = quantize
        self._in_source, self._in_target = _found(source, target), _found(target, source)
        if not (self._in_source and self._in_target):
            _refuse_other_method(source, self._in_source, target)
            _refuse_other_method(target, self._in_target, source)
        stored, wanted = (found.scheme if found else None for found in (self._in_source, self._in_target))
        if target.preset and not target.entries:
            wanted = _scheme_of_new_buffers(target) if quantize is None else Scheme.parse(quantize)
        given, held = source.entries, target.entries
        self.source = _without(source, calibrated_alone(given, stored, held or given, wanted)) if stored else source
        self.target = _without(target, calibrated_alone(held, wanted, given, stored)) if wanted else target

    def source_layout(self, wanted: Collection[str]) -> LayoutIR:
        """For a source of DTensors and whole tensors, under the `wanted` names if it can."""
        source, found, wanted = self.source, self._in_source, as_weights(wanted)
        if not (found and found.scheme):
            return state_layout(source, wanted=wanted)
        tensor_map = _map_towards(source, found, wanted)
        layout = state_layout(source, wanted=wanted, tensor_map=tensor_map.in_files(found.weights, found.scheme))
        weights = tensor_map.only(found.weights).shapes(found.weights)
        dtype = model_dtype(_dtypes(source), source.config)
        return require_scales(with_derived(layout, found.scheme, weights, dtype), {}, "source")

    def target_layout(self, first: LayoutIR) -> LayoutIR:
        """For a target of DTensors and whole tensors."""
        target, found = self.target, self._in_target
        rule = chosen_rule(self._quantize, found)
        if not (found and found.scheme):
            return state_layout(target, first)
        for name, shape in found.weights.items():
            check_shapes(name, shape, found.scheme, target.shape_of)
        tensor_map, rounding = _map_towards(target, found, first.tensors), half_dtype(_dtypes(target), target.config)
        weights = tensor_map.only(found.weights).shapes(found.weights)
        if lacking := [name for name in weights if name not in first.tensors]:
            raise InvalidMapError(
                f"the target has `{lacking[0]}`, which the source lacks", help="both sides must hold the same model"
            )
        # f32 stands in until `filled_from` settles the dtype. If it stays, it leaves the source's values as they are.
        like = as_in_files(first.tensors.values(), weights, Quantization(found.scheme, DType.f32))
        of_components = tensor_map.in_files(found.weights, found.scheme)
        layout = state_layout(target, replace(first, tensors=like), tensor_map=of_components)
        layout = require_scales(with_derived(layout, found.scheme, weights, DType.f32), {}, "target")
        return filled_from(first, layout, rounding, rule)

    def preset_layouts(self, first: LayoutIR) -> tuple[LayoutIR, LayoutIR]:
        """The source's layout, and the target's preset. Its buffers say whether it is quantized, or else its config."""
        target, found = self.target, self._in_target
        assert target.preset
        if first.is_quantized and self._takes_bytes() and has_all_components(first):
            first = under_file_names(first)
            return first, preset_layout(with_settings(target.config, None), target.preset, first.forms)
        preset, tensors = target.preset, first.forms
        rule = chosen_rule(self._quantize, found) if target.entries else None
        if self._quantize is not None and not target.entries:
            preset = quantizing(preset, self._quantize)
        layout = preset_layout(*fitted_to_buffers(target.config, preset, target.forms, tensors), tensors)
        if not target.entries and first.is_quantized:
            return first, layout
        named = preset.options.get("dtype")
        rounding = named if isinstance(named, DType) else half_dtype(_dtypes(target), target.config)
        return first, as_declared(filled_from(first, layout, rounding, rule))

    def _takes_bytes(self) -> bool:
        """Whether a preset that takes any tensors gets the components of a quantized source as such tensors."""
        preset, ours, theirs = self.target.preset, self._in_source, self._in_target
        assert preset
        if preset.cuts_by_heads or preset.quantizes is not None or "dtype" in preset.options or self._quantize:
            return False
        if not self.target.entries:
            return True
        return bool(ours and ours.scheme and theirs and theirs.scheme and ours.scheme.name == theirs.scheme.name)


def _scheme_of_new_buffers(target: GroupState) -> Scheme | None:
    """A preset that does not cut by heads keeps a quantized source as it is, whatever the config says."""
    assert target.preset
    settings = settings_in(target.config) if target.preset.cuts_by_heads else None
    return following(target.preset, settings, target.config).scheme


def _found(state: GroupState, other: GroupState) -> Quantized | None:
    return quantization_of_buffers(state.forms, *state.model_configs, state.config, other.config)


def _refuse_other_method(state: GroupState, found: Quantized | None, plain: GroupState) -> None:
    """What is in no scheme can only be copied."""
    if found and not found.scheme and plain.entries and found.witness not in plain.entries:
        raise InvalidMapError(
            f"only the {state.side} is quantized ({found.method}, as `{found.witness}` shows)",
            help="that cannot be computed, so both sides must be quantized alike",
        )


def _without(state: GroupState, names: Collection[str]) -> GroupState:
    kept = (each._replace(entries=[e for e in each.entries if e.name not in names]) for each in state.descriptions)
    return replace(state, descriptions=list(kept)) if names else state


def _map_towards(state: GroupState, found: Quantized, wanted: Collection[str]) -> TensorMap:
    """For the weights that the side's tensors stand for."""
    assert found.scheme
    weights = before_quantizing(state.forms, found.scheme, found.weights, DType.f32)
    shapes = {name: shape for name, (_, shape) in weights.items()}
    absent = [name for name in shapes if name not in wanted and not is_calibrated(name)] if wanted else []
    lacking = [name for name in absent if not any(twin in wanted for twin in state.tied.get(name, ()))]
    return map_towards(state.config, shapes, lacking, wanted) if lacking else TensorMap()
