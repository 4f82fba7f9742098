"""Quantized servers. Their workers are shown the tensors of such a checkpoint, which the trainers compute."""

from collections.abc import Mapping
from typing import NamedTuple

from affinec.errors import AffinecError, InvalidMapError
from affinec.ir.layout import LayoutIR, Shape, Spec, Tensor
from affinec.ir.quantization import Quantization
from affinec.layouts.presets.quantizing import options_of
from affinec.layouts.presets.specs import Config, Preset, preset_layout
from affinec.quant.configs import Settings, configured_method, settings_in
from affinec.quant.derived import as_in_files, filled_from, model_dtype, quantized_in, under_file_names, with_derived
from affinec.quant.recognise import Quantized, chosen_rule, find_quantization, is_calibrated, weights_in
from affinec.quant.scheme import SCHEME_NAMES
from affinec.quant.unscaled import bare_values, no_scales


class ServedForm(NamedTuple):
    source: LayoutIR  # of the trainers' buffers
    quantization: Quantization | None = None  # if the trainers quantize
    quantized: frozenset[str] = frozenset()  # the tensors that they do

    def tensors(self) -> Mapping[str, Tensor]:
        """As the servers' loaders expect them."""
        tensors = self.source.tensors
        return as_in_files(tensors.values(), self.quantized, self.quantization) if self.quantization else tensors

    def made_from(self, name: str) -> list[str]:
        """The tensors of the source that one of those needs: its own, and those that share a global scale with it."""
        if self.quantization:
            scheme = self.quantization.scheme
            for weight in (name.removesuffix(suffix) for suffix in scheme.components.values()):
                if weight in self.quantized:
                    return scheme.fused_with(weight)
        return [name]

    def spec_to(self, target: LayoutIR) -> Spec:
        """From a target over `tensors`."""
        if self.quantization:
            weights = {name: each.shape for name, each in self.source.tensors.items() if name in self.quantized}
            target = with_derived(target, self.quantization.scheme, weights, self.quantization.dtype)
            target = filled_from(self.source, target, self.quantization.dtype)
        return Spec(self.source, target, {})


def files_before_quantizing(files: Mapping[str, Shape], config: Config) -> dict[str, Shape]:
    """The shapes of the weights that a server's files stand for."""
    if not (settings := settings_in(config)):
        return dict(files)
    weights = weights_in(settings.scheme, files)
    components = {name + suffix for name in weights for suffix in settings.scheme.components.values()}
    return {
        name: shape for name, shape in files.items() if name not in components and not is_calibrated(name)
    } | weights


def served_form(
    source: LayoutIR, server: str, files: Mapping[str, Shape], config: Config, quantize: str | None
) -> ServedForm:
    """`files` has the tensors of the server's checkpoint, if they are known. Raises if it cannot be served."""
    source, settings = under_file_names(source), settings_in(config)
    tensors = source.forms
    if own := find_quantization({}, tensors, trusts_shapes=True):
        _check_takes_bytes(own, server, config, quantize)
        return ServedForm(source)
    if bare := bare_values(source):
        raise no_scales("trainer", bare)
    _check_computable(server, config, settings)
    rule = chosen_rule(quantize, settings, server)
    if settings is None:
        return ServedForm(source)
    quantized = weights_in(settings.scheme, files).keys() & tensors.keys()
    if not files:
        quantized = set(quantized_in(preset_layout(config, Preset("hf", options_of(settings.scheme)), tensors)))
    return ServedForm(source, Quantization(rule or settings.scheme, model_dtype({}, config)), frozenset(quantized))


def _check_computable(server: str, config: Config, settings: Settings | None) -> None:
    method = configured_method(config)
    if settings and settings.calibration:
        method = f"{method} with {settings.calibration}"
    if method and (not settings or settings.calibration):
        needs_data = any(word in method for word in ("GPTQ", "AWQ", "activation ordering"))
        why = "which needs calibration" if needs_data else "in a way that affinec cannot compute"
        raise InvalidMapError(
            f"{server} runs a model that is quantized ({method}), {why}",
            help=f"serve the unquantized model, or one in a scheme: {', '.join(SCHEME_NAMES)}",
        )


def _check_takes_bytes(own: Quantized, server: str, config: Config, quantize: str | None) -> None:
    """A trainer's quantized tensors are copied."""
    trainer, settings = f"the trainer's model is ({own.method}, as `{own.witness}` shows)", settings_in(config)
    if quantize is not None:
        raise AffinecError(f"`quantize` is for weights that are not quantized yet, but {trainer}")
    if not configured_method(config):
        raise InvalidMapError(f"{server} is not quantized, but {trainer}")
    # Block FP8 does not show its blocks, and the loader is left to judge those.
    if (
        own.scheme
        and settings
        and not (own.scheme.stores_like(settings.scheme) or own.scheme.name == settings.scheme.name == "fp8")
    ):
        raise InvalidMapError(
            f"{server} is quantized as {settings.scheme}, but {trainer} otherwise", help="train the unquantized model"
        )


def check_alike(server: str, config: Config, first: str, first_config: Config) -> None:
    """One update serves all."""
    ours, theirs = settings_in(config), settings_in(first_config)
    if ours != theirs and not (configured_method(config) and not ours):  # what is no scheme is refused by its name
        message = f"{server} and {first} are not quantized alike, so one update cannot serve both"
        raise InvalidMapError(message, help="give each kind a sync of its own")
