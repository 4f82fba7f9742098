"""Tells whether some tensors are quantized, so that their numbers are not the weights, and by which scheme.

What is quantized in any other way can only be copied.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from affinec.errors import FormatError, InvalidMapError, option
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import Shape
from affinec.quant.configs import GPT_OSS, MODELOPT, Config, Settings, configured_method, settings_in
from affinec.quant.scheme import SCHEME_NAMES, Component, Scheme

Tensors = Mapping[str, tuple[DType, Shape]]

FP8 = Scheme.of("fp8")
_FORMATS = (*map(Scheme.of, SCHEME_NAMES), GPT_OSS, MODELOPT)
"""A scheme for each way to store a weight."""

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

_CHANGING_THE_VALUES = ("weight_zero_point", "weight_g_idx", ".pre_quant_scale")
_CALIBRATED = ("input_scale", "input_global_scale", ".q_scale", ".k_scale", ".v_scale", ".prob_scale")


class Quantized(NamedTuple):
    method: str  # as people write it
    witness: str  # a tensor that shows it
    scheme: Scheme | None = None  # None if it can only be copied
    weights: Mapping[str, Shape] = {}  # with a scheme: the tensors that the components stand for

    def refusal(self, action: str, help: str) -> FormatError:
        message = f"the checkpoint is quantized ({self.method}, as `{self.witness}` shows), so it cannot be {action}"
        return FormatError(message, help=help)


def find_quantization(config: Config, tensors: Tensors, trusts_shapes: bool = False) -> Quantized | None:
    """The tensors decide, because a trainer may save plain weights beside the config of a quantized model.

    Without a config, words of i32 may hold integers of any size. `trusts_shapes` takes them for INT4, where a wrong
    guess would not fit the shapes of another side.
    """
    method, settings = configured_method(config), settings_in(config)
    others = [each for each in _FORMATS if method in (None, each.label) or settings]
    if any(name.endswith(_CHANGING_THE_VALUES) for name in tensors):
        settings, others = None, []
    candidates = [(settings.scheme, True)] if settings else []
    candidates += [(each, each == FP8) for each in others if trusts_shapes or each.name != "int4"]
    for scheme, is_stated in candidates:
        if found := _in_scheme(scheme, tensors, is_stated):
            return found
    return _in_another_way(method, tensors)


def quantization_of_buffers(buffers: Tensors, *configs: Config) -> Quantized | None:
    """For one side of a transfer, by the first of the configs that names a method."""
    return find_quantization(next(filter(configured_method, configs), {}), buffers, trusts_shapes=True)


def weights_in(scheme: Scheme, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
    """The weights of which some tensors are all the components, by their names alone."""
    values, scales, *others = scheme.components.values()
    names = (name.removesuffix(scales) for name in shapes if name.endswith(scales))
    whole = (name for name in names if all(name + suffix in shapes for suffix in (values, *others)))
    # The buffers of a preset come with no shapes, and are checked against its layout later.
    found = ((name, tuple(shapes[name + values]), len(shapes[name + scales])) for name in whole)
    return {
        name: shape and scheme.weight_shape(shape)
        for name, shape, axes in found
        if not shape or min(axes, len(shape) - scheme.transposed) > 1
    }


def _in_scheme(scheme: Scheme, tensors: Tensors, is_stated: bool) -> Quantized | None:
    """Scales of the wrong shape are an error later if the scheme `is_stated`. Else they are of some other scheme."""
    values, scales = scheme.components[Component.VALUES], scheme.components[Component.SCALES]
    if not any(name.endswith(scales) for name in tensors):
        return None
    scale_types = [scheme.scale_dtype] if scheme.scale_dtype and scheme.scale_dtype.size == 1 else FLOAT_BITS
    weights = weights_in(scheme, {name: shape for name, (_, shape) in tensors.items()})
    weights = {
        n: s
        for n, s in weights.items()
        if tensors[n + values][0] == scheme.word and tensors[n + scales][0] in scale_types
    }
    if not weights:
        return None
    first, shape = next(iter(weights.items()))
    if shape and not is_stated:
        of_scales = tensors[first + scales][1]
        if scheme.name == "int4" and of_scales[-1] and shape[-1] and shape[-1] % (8 * of_scales[-1]) == 0:
            scheme = Scheme.of("int4", group=shape[-1] // of_scales[-1])
        if of_scales != scheme.shape_of(Component.SCALES, shape):
            return None
    return Quantized(scheme.label, first + scales, scheme, weights)


def _in_another_way(method: str | None, tensors: Tensors) -> Quantized | None:
    marks = tuple(_MARKS)
    marked = [name for name in tensors if name.endswith(marks)]
    for mark, guess in _MARKS.items():
        if witness := next((name for name in marked if name.endswith(mark)), None):
            return Quantized(method or guess, witness)
    packing = {dtype for dtype in DType if _is_packed(dtype.torch_name)}
    packed = [name for name, (dtype, shape) in tensors.items() if dtype in packing and len(shape) > 1]
    if method and packed:
        return Quantized(method, packed[0])
    # Plain models have tensors called `scale` too, but not beside a packed weight.
    modules = (name.removesuffix("weight") for name in packed if name.endswith(".weight"))
    scales = (module + end for module in modules for end in ("scale", "scales") if module + end in tensors)
    return next((Quantized("scaled weights", name) for name in scales), None)


def _is_packed(dtype: str) -> bool:
    return dtype.startswith(("float8", "float4", "uint", "int8", "int16", "int32"))


def chosen_rule(quantize: str | None, found: Quantized | Settings | None, holder: str = "the target") -> Scheme | None:
    """The scheme that a user names for buffers which exist. It can only choose how their values are made."""
    if quantize is None:
        return None
    stored = found.scheme if found else None
    scheme = Scheme.parse(quantize, like=stored)
    if stored is None or not scheme.stores_like(stored):
        message = f"{option('quantize', quantize)} does not fit {holder}, which is {stored or 'not in any scheme'}"
        raise InvalidMapError(
            message, help="it chooses only the rule, as in int4:rule=qat; leave it out for the default"
        )
    return scheme


def is_calibrated(name: str) -> bool:
    """Whether it is the scale of a quantized model's activations or cache. No weight tells those."""
    return name.endswith(_CALIBRATED)


def calibrated_alone(
    names: Collection[str], scheme: Scheme | None, others: Collection[str], other_scheme: Scheme | None
) -> set[str]:
    """Those calibrated scales of one side that the other lacks, or has for another scheme. They do not move."""
    shared = () if scheme and other_scheme and not scheme.stores_like(other_scheme) else others
    return {name for name in names if is_calibrated(name) and name not in shared}


def further_components(names: Collection[str]) -> Iterator[tuple[str, str, str]]:
    """By names alone: a weight, its values, and one of its other components."""
    suffixes = {
        (values, other) for each in _FORMATS for values, *others in [each.components.values()] for other in others
    }
    ends = tuple(other for _, other in suffixes)
    for name in (name for name in names if name.endswith(ends)):
        for values, other in sorted(suffixes):
            weight = name.removesuffix(other)
            is_weight = other == FP8.components[Component.SCALES] or weight.endswith(("weight", "_proj"))
            if weight != name and is_weight and weight + values in names:
                yield weight, weight + values, name


def as_weights(names: Collection[str]) -> set[str]:
    """The names of the weights that some tensors are, or are components of."""
    found = list(further_components(names))
    return set(names) - {name for _, *components in found for name in components} | {weight for weight, _, _ in found}


def quantized_modules(tensors: Tensors) -> Callable[[str], bool]:
    """A function that tells whether a name is within a module that has packed values or scales."""
    packed = (name for name, (dtype, _) in tensors.items() if _is_packed(dtype.torch_name))
    marked = (name for name in tensors if name.endswith((*_MARKS, "_scale")))
    # bitsandbytes names its tensors after the weight's, as in `q_proj.weight.absmax`.
    modules = {name.rpartition(".")[0].removesuffix(".weight") for name in (*packed, *marked)}
    return lambda name: any(name[:at] in modules for at, letter in enumerate(name) if letter == ".")
