"""Servers in block-scaled FP8. Their workers are shown the tensors of an FP8 checkpoint, which the trainers compute."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from affinec.checkpoint.decide.quantized import configured_method, find_quantization
from affinec.checkpoint.decide.unscaled import bare_values, no_scales
from affinec.errors import InvalidMapError
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Spec
from affinec.layouts.fp8 import (
    SCALES,
    Fp8Settings,
    as_in_files,
    fp8_settings,
    model_dtype,
    quantized_in,
    recognise,
    under_file_names,
)
from affinec.layouts.presets.specs import Config, Preset, preset_layout, tensors_of


class ServedForm(NamedTuple):
    source: LayoutIR  # the trainers' buffers. It declares the tensors as the servers' loaders expect them
    refusals: dict[str, InvalidMapError]  # by server
    settings: Fp8Settings | None = None  # if the trainers quantize
    dtype: DType = DType.bf16  # that they round to first

    def quantizing(self, spec: Spec) -> Spec:
        """A spec over the declared tensors, as one that computes those which the source lacks."""
        if self.settings is None:
            return spec
        target = recognise(spec.target, self.settings, self.dtype)
        plain = {name: tensor for name, tensor in target.tensors.items() if not tensor.derived}
        return Spec(replace(spec.source, tensors=plain), target, {})


def served_form(source: LayoutIR, files: Collection[str], configs: Mapping[str, Config]) -> ServedForm:
    """`files` has the names in the served checkpoint, if they are known, and `configs` each server's config."""
    source = under_file_names(source)
    tensors = tensors_of(source)
    if own := find_quantization({}, tensors):  # the bytes are copied
        plain = (server for server, config in configs.items() if not configured_method(config))
        text = f"is not quantized, but the trainer's model is ({own.method}, as `{own.witness}` shows)"
        return ServedForm(source, {server: InvalidMapError(f"{server} {text}") for server in plain})

    if bare := bare_values(source):
        raise no_scales("trainer", bare)

    refusals, settings = {}, {server: fp8_settings(config) for server, config in configs.items()}
    for server, config in configs.items():
        if (method := configured_method(config)) and not settings[server]:
            refusals[server] = InvalidMapError(
                f"{server} runs a model that is quantized ({method}), in a way that affinec cannot compute",
                help="serve the unquantized model, or one in FP8 with a `weight_block_size`",
            )
    first = next((server for server in configs if server not in refusals), None)
    for server in configs:
        if first and server not in refusals and settings[server] != settings[first]:
            message = f"{server} and {first} are not quantized alike, so one update cannot serve both"
            refusals[server] = InvalidMapError(message, help="give each kind a sync of its own")
    if first is None or (common := settings[first]) is None:
        return ServedForm(source, refusals)
    quantized: Collection[str] = {name.removesuffix(SCALES) for name in files if name.endswith(SCALES)}
    quantized = quantized or quantized_in(preset_layout(configs[first], Preset("hf"), tensors))
    declared = replace(source, tensors=as_in_files(source.tensors, quantized, common))
    return ServedForm(declared, refusals, common, model_dtype({}, configs[first]))
