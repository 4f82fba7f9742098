"""Recognises quantized tensors, whose numbers are not the weights. But for block FP8 (fp8.py), they are only copied."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from affinec.errors import FormatError
from affinec.ir.dtypes import DType
from affinec.layouts.presets.declarations import Tensors

_MARKS = {
    ".weight_scale_inv": "FP8",
    "_proj_scale_inv": "FP8",
    ".g_idx": "GPTQ",
    ".qweight": "GPTQ or AWQ",
    "_proj_blocks": "MXFP4",
    ".weight_scale_2": "NVFP4",
    ".weight_packed": "compressed-tensors",
    ".weight.absmax": "bitsandbytes",
    ".SCB": "bitsandbytes",
    ".W_q": "HQQ",
    ".weight._scale": "quanto",
    ".weight_scale": "scaled weights",
    ".scale_weight": "scaled weights",
}
"""How the names of some tensors end in each method. The first that is found names the method, if no config does."""

_METHODS = {"fp8": "FP8", "gptq": "GPTQ", "awq": "AWQ", "mxfp4": "MXFP4", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}

ALWAYS_PACKED = frozenset(_METHODS.values())
"""The methods whose loaders read no plain weights in place of the quantized ones."""


class Quantization(NamedTuple):
    method: str  # as people write it
    witness: str  # a tensor that shows it

    def refusal(self, action: str, help: str) -> FormatError:
        message = f"the checkpoint is quantized ({self.method}, as `{self.witness}` shows), so it cannot be {action}"
        return FormatError(message, help=help)


def configured_method(config: Mapping[str, Any]) -> str | None:
    """The method that a config claims."""
    for place in (config, config.get("text_config")):
        for key in ("quantization_config", "compression_config", "quantization"):
            if isinstance(place, Mapping) and (settings := place.get(key)) and isinstance(settings, Mapping):
                method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else key)
                return _METHODS.get(str(method).lower(), str(method))
    return None


def find_quantization(config: Mapping[str, Any], tensors: Tensors) -> Quantization | None:
    """The tensors decide, because a trainer may save plain weights beside the config of a quantized model."""
    method = configured_method(config)
    marks = tuple(_MARKS)
    marked = [name for name in tensors if name.endswith(marks)]
    for mark, guess in _MARKS.items():
        if witness := next((name for name in marked if name.endswith(mark)), None):
            return Quantization(method or guess, witness)
    packing = {dtype for dtype in DType if _is_packed(dtype.torch_name)}
    packed = [name for name, (dtype, shape) in tensors.items() if dtype in packing and len(shape) > 1]
    if method and packed:
        return Quantization(method, packed[0])
    # Plain models have tensors called `scale` too, but not beside a packed weight.
    modules = (name.removesuffix("weight") for name in packed if name.endswith(".weight"))
    scales = (module + end for module in modules for end in ("scale", "scales") if module + end in tensors)
    return next((Quantization("scaled weights", name) for name in scales), None)


def _is_packed(dtype: str) -> bool:
    return dtype.startswith(("float8", "float4", "uint", "int8", "int16", "int32"))


def quantized_modules(tensors: Tensors) -> Callable[[str], bool]:
    """A function that tells whether a name is within a module that has packed values or scales."""
    packed = (name for name, (dtype, _) in tensors.items() if _is_packed(dtype.torch_name))
    marked = (name for name in tensors if name.endswith((*_MARKS, "_scale")))
    # bitsandbytes names its tensors after the weight's, as in `q_proj.weight.absmax`.
    modules = {name.rpartition(".")[0].removesuffix(".weight") for name in (*packed, *marked)}
    return lambda name: any(name[:at] in modules for at, letter in enumerate(name) if letter == ".")
