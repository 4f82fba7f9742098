"""Keeps values from being parted from their scales. Alone they may be hundreds of times too large.

A model may also be a plain cast to 8 bits, which has no scales. So where nothing shows quantization,
the user may say so.
"""

from collections.abc import Collection, Iterator

from affinec.errors import InvalidMapError, option, some
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.quant.configs import Config, configured_method, settings_in
from affinec.quant.recognise import Tensors, find_quantization, further_components, is_calibrated
from affinec.quant.scheme import Component, Scheme

_EIGHT_BITS = (DType.f8e4m3, DType.f8e5m2)


def refuse_ignored_scales(ignored: Collection[str], names: Collection[str], option: str) -> None:
    """`names` are all the tensors of one side, and `ignored` those that the user's `option` matches."""
    for _, values, scales in sorted(further_components({*names, *ignored}) if ignored else ()):
        if scales in ignored and values not in ignored:
            raise InvalidMapError(
                f"{option} matches `{scales}` but not `{values}`, and values mean nothing without their scales",
                help="leave out both or neither; weights are quantized and dequantized as the target needs",
            )


def faulty_scales(tensors: Tensors, scheme: Scheme) -> Iterator[str]:
    """In words, each scale that is missing or misshapen beside values of the scheme."""
    suffixes = scheme.components
    values, own = suffixes[Component.VALUES], tuple(filter(None, suffixes.values()))
    other_scales = (name for name in tensors if "scale" in name and not name.endswith(own) and not is_calibrated(name))
    stored_otherwise = {name.rpartition(".")[0] for name in other_scales}
    for name, (dtype, shape) in tensors.items():
        weight = name.removesuffix(values)
        is_values = name.endswith(values) and weight.endswith(("weight", "_proj")) and dtype == scheme.word
        if not is_values or len(shape) - scheme.transposed < 2 or name.rpartition(".")[0] in stored_otherwise:
            continue
        scales = weight + suffixes[Component.SCALES]
        needed = (weight + suffixes[each] for each in (Component.SCALES, Component.GLOBAL_SCALE) if each in suffixes)
        yield from (f"`{each}` is missing" for each in needed if each not in tensors)
        wanted = scheme.shape_of(Component.SCALES, scheme.weight_shape(shape))
        if scales in tensors and tensors[scales][1] != wanted:
            yield f"`{scales}` has the shape {list(tensors[scales][1])} and not {list(wanted)}"


def require_scales(layout: LayoutIR, config: Config, side: str) -> LayoutIR:
    """In a quantized model, every matrix of 8-bit values has scales. `with_derived` comes first."""
    scaled = {values for _, values, _ in further_components(layout.tensors)}
    lacking = [name for name in bare_values(layout) if name not in scaled]
    if lacking and (layout.is_quantized or settings_in(config)):
        raise no_scales(side, lacking)
    return layout


def check_read_values(source: LayoutIR, target: LayoutIR, config: Config, allow_unscaled: bool) -> None:
    """Raises if 8-bit values of the source become weights as they are."""
    if (names := _cast(source, target, config, "source")) and not allow_unscaled:
        raise InvalidMapError(
            f"the source has {some(names)} in 8 bits with no scales; if they were quantized, they are far too large",
            help=f"if they are a plain cast of the weights, pass {option('allow_unscaled', True)}",
        )


def check_unscaled_casts(source: LayoutIR, target: LayoutIR, config: Config, allow_unscaled: bool) -> None:
    """Like `check_read_values`, and also for weights that become 8-bit values of the target as they are."""
    names = _cast(target, source, config, "target")
    check_read_values(source, target, config, allow_unscaled)
    if names and not allow_unscaled:
        raise InvalidMapError(
            f"the target has {some(names)} in 8 bits with no scales beside them",
            help=f"if it has no scales anywhere, {option('allow_unscaled', True)} rounds each value on its own",
        )


def _cast(layout: LayoutIR, other: LayoutIR, config: Config, side: str) -> list[str]:
    """The bare values of `layout` that `other` holds in another form. In a quantized model they are an error."""
    if not (bare := bare_values(layout)):
        return []
    held = ((buffer, other.tensors[part.tensor]) for buffer in other.buffers for part in buffer.parts)
    otherwise = {tensor.base for buffer, tensor in held if tensor.derived or buffer.dtype not in _EIGHT_BITS}
    if not (names := [name for name in bare if name in otherwise]):
        return []
    found = find_quantization({}, layout.forms)
    if found and not layout.is_quantized:
        message = f"the {side} is quantized ({found.method}, as `{found.witness}` shows), so it cannot be cast"
        raise InvalidMapError(message, help="that method can only be copied as it is")
    if layout.is_quantized or other.is_quantized or settings_in(config) or configured_method(config) == "FP8":
        raise no_scales(side, names)
    return names


def bare_values(layout: LayoutIR) -> list[str]:
    """The matrices that the layout holds in 8-bit floats, with no scales or factor that it knows of."""
    parts = (part for buffer in layout.buffers if buffer.dtype in _EIGHT_BITS for part in buffer.parts)
    tensors = (layout.tensors[part.tensor] for part in parts if part.scale == 1)
    return list(dict.fromkeys(tensor.name for tensor in tensors if len(tensor.shape) > 1 and not tensor.derived))


def no_scales(side: str, names: list[str]) -> InvalidMapError:
    return InvalidMapError(
        f"the model is quantized, but the {side} has no scales for {some(names)}",
        help=f"values mean nothing without their scales, such as `{names[0]}_scale_inv`",
    )
