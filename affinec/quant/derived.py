"""Between the components of a quantized weight under their names in files, and the derived tensors of a layout."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace

from affinec.errors import FormatError
from affinec.ir.dtypes import NAMES, DType
from affinec.ir.layout import LayoutIR, Shape, Tensor, components_of
from affinec.ir.quantization import Quantization
from affinec.quant.configs import Config, Settings
from affinec.quant.recognise import FP8, Tensors
from affinec.quant.scheme import Component, Rule, Scheme

_HALVES = (DType.bf16, DType.f16)
_SCALES = ("_scale", "_scale_2", "_scale_inv")


def modules_of(tensors: Iterable[Tensor]) -> tuple[str, ...]:
    """The modules of those that are matrices, which a loader would take to be quantized unless it is told."""
    matrices = (tensor.name for tensor in tensors if len(tensor.shape) > 1 and not tensor.derived)
    return tuple(dict.fromkeys(name.rpartition(".")[0] or name for name in matrices))


def quantized_in(layout: LayoutIR) -> dict[str, Quantization]:
    """The tensors whose values the layout holds quantized."""
    if not layout.is_quantized:
        return {}
    held = (tensor.derived for tensor in layout.held_tensors().values())
    return {each.of: each.quantization for each in held if each and each.component == Component.VALUES}


def settings_of(layout: LayoutIR) -> Settings | None:
    """Those of a layout whose quantized tensors all have the same scheme."""
    quantized = quantized_in(layout)
    schemes = {each.scheme for each in quantized.values()}
    if len(schemes) != 1:
        return None
    return Settings(schemes.pop(), modules_of(t for t in layout.tensors.values() if t.name not in quantized))


def quantized_alike(one: LayoutIR, other: LayoutIR) -> bool:
    """Whether they have the same tensors quantized, in the same schemes."""
    first, second = ({name: each.scheme for name, each in quantized_in(layout).items()} for layout in (one, other))
    return first == second


def has_all_components(layout: LayoutIR) -> bool:
    """vLLM keeps the shape of only one of the weights that it joins."""
    every = (components_of(layout.tensors[name], each).values() for name, each in quantized_in(layout).items())
    return all(component.name in layout.tensors for components in every for component in components)


def _configured_dtype(config: Config) -> DType | None:
    places = [place for place in (config, config.get("text_config")) if isinstance(place, Mapping)]
    named = (place.get(key) for place in places for key in ("dtype", "torch_dtype"))
    return NAMES.get(str(next(filter(None, named), None)).removeprefix("torch."))


def half_dtype(dtypes: Mapping[str, DType | None], config: Config) -> DType | None:
    """That of a model in 16 bits: of most such tensors, else its config's. It may have any number of f32 ones too."""
    of_fp8 = FP8.components[Component.SCALES]  # the other schemes' scales are in 16 bits only if the model is
    halves = Counter(dtype for name, dtype in dtypes.items() if dtype in _HALVES and not name.endswith(of_fp8))
    configured = _configured_dtype(config)
    return halves.most_common(1)[0][0] if halves else configured if configured in _HALVES else None


def model_dtype(dtypes: Mapping[str, DType | None], config: Config) -> DType:
    """What a quantized model's weights were before, by its other tensors and its config. Else it is bf16."""
    has_f32 = any(dtype == DType.f32 and not name.endswith(_SCALES) for name, dtype in dtypes.items())
    is_f32 = has_f32 or _configured_dtype(config) == DType.f32
    return half_dtype(dtypes, config) or (DType.f32 if is_f32 else DType.bf16)


def _file_name(component: Tensor) -> str:
    assert component.derived
    return component.base + component.derived.scheme.components[component.derived.component]


def as_in_files(tensors: Iterable[Tensor], quantized: Collection[str], quantization: Quantization) -> dict[str, Tensor]:
    """The tensors, with some as their components."""
    result: dict[str, Tensor] = {}
    for tensor in tensors:
        if tensor.name in quantized and len(tensor.shape) > 1:
            quantization.scheme.check_fits(tensor.name, tensor.shape)
            components = components_of(tensor, quantization).values()
            result |= {_file_name(each): Tensor(_file_name(each), each.dtype, each.shape) for each in components}
        elif not tensor.derived:
            result[tensor.name] = tensor
    return result


def before_quantizing(
    tensors: Tensors, scheme: Scheme, weights: Mapping[str, Shape], dtype: DType
) -> dict[str, tuple[DType, Shape]]:
    """The inverse. A weight has the `dtype`, unless its scales have their weight's own and so tell it."""
    values, scales = scheme.components[Component.VALUES], scheme.components[Component.SCALES]
    weight_of = {name + suffix: name for name in weights for suffix in scheme.components.values()}
    result = {}
    for name, form in tensors.items():
        if (weight := weight_of.get(name)) is None:
            result[name] = form
        elif name == weight + values:
            result[weight] = dtype if scheme.scale_dtype else tensors[weight + scales][0], weights[weight]
    return result


def check_shapes(name: str, shape: Shape, scheme: Scheme, stored: Callable[[str], Shape]) -> None:
    """`stored` gives the shape of each of a weight's components, by name."""
    for component, suffix in scheme.components.items():
        found, wanted = stored(name + suffix), scheme.shape_of(component, shape)
        if found != wanted and not (component == Component.GLOBAL_SCALE and {found, wanted} == {(), (1,)}):
            key = "weight_block_size" if scheme.name == "fp8" else "group_size"
            raise FormatError(
                f"`{name}{suffix}` has the shape {list(found)}, "
                f"but a `{name}` of {list(shape)} in {scheme} has {list(wanted)}",
                help=f"give a config whose `quantization_config` has the right `{key}`",
            )
    scheme.check_fits(name, shape)


def with_derived(layout: LayoutIR, scheme: Scheme, weights: Mapping[str, Shape], dtype: DType) -> LayoutIR:
    """The layout with the components of some weights as derived tensors. `dtype` is as for `before_quantizing`."""
    stored, instead = layout.tensors, dict[str, Tensor]()
    plain = before_quantizing(layout.forms, scheme, weights, dtype)
    tensors = {name: Tensor(name, *form) if name in weights else stored[name] for name, form in plain.items()}
    for name, shape in weights.items():
        check_shapes(name, shape, scheme, lambda component: stored[component].shape)
        components = components_of(tensors[name], Quantization(scheme, plain[name][0])).values()
        instead |= {_file_name(each): each for each in components}
    return _holding(layout, tensors, instead) if instead else layout


def under_file_names(layout: LayoutIR) -> LayoutIR:
    """The inverse of `with_derived`."""
    derived = [tensor for tensor in layout.tensors.values() if tensor.derived]
    instead = {each.name: Tensor(_file_name(each), each.dtype, each.shape) for each in derived}
    # The values take the place of their weight, in the order of the tensors.
    values = {each.base: instead[each.name] for each in derived if each.has_elements_of_base}
    placed = (values.get(name, tensor) for name, tensor in layout.tensors.items() if not tensor.derived)
    return _holding(layout, {tensor.name: tensor for tensor in placed}, instead) if instead else layout


def requantized(layout: LayoutIR, changed: Callable[[str, Quantization], Quantization]) -> LayoutIR:
    """The same buffers, holding each tensor in another quantization that is stored alike."""
    instead = {}
    for name, tensor in layout.tensors.items():
        if derived := tensor.derived:
            quantization = changed(derived.of, derived.quantization)
            instead[name] = components_of(layout.tensors[derived.of], quantization)[derived.component]
    plain = {name: tensor for name, tensor in layout.tensors.items() if not tensor.derived}
    return _holding(layout, plain, instead) if instead else layout


def filled_from(source: LayoutIR, target: LayoutIR, rounding: DType | None, rule: Scheme | None = None) -> LayoutIR:
    """A target of real buffers, which do not show how their values are to be made.

    What the source stores alike is copied. The rest is rounded first, as a trainer's f32 masters should be, and follows
    the `rule` of a scheme that is stored alike.
    """
    stored = quantized_in(source)

    def chosen(name: str, own: Quantization) -> Quantization:
        if name in stored and stored[name].scheme.stores_like(own.scheme) and rule in (None, stored[name].scheme):
            return stored[name]
        dtype = source.tensors[name].dtype if name in source.tensors and name not in stored else None
        # NVFP4 computes its scales in the weight's dtype, which its buffers do not show.
        is_hidden = own.scheme.rule == Rule.NVFP4 and dtype in _HALVES
        return Quantization(rule or own.scheme, rounding or (dtype if dtype is not None and is_hidden else own.dtype))

    # The name of a derived tensor tells whether it is rounded first, so both sides must agree on the dtypes.
    declared = {name: source.tensors[name] for name in quantized_in(target) if name in source.tensors}
    same_dtypes = {name: target.tensors[name]._replace(dtype=tensor.dtype) for name, tensor in declared.items()}
    return requantized(replace(target, tensors={**target.tensors, **same_dtypes}), chosen)


def as_declared(layout: LayoutIR) -> LayoutIR:
    """The layout with the buffers of components in the dtypes of those, which `requantized` may have changed."""
    tensors = (layout.tensors[buffer.parts[0].tensor] if buffer.parts else None for buffer in layout.buffers)
    pairs = zip(layout.buffers, tensors, strict=True)
    return replace(layout, buffers=tuple(b._replace(dtype=t.dtype) if t and t.derived else b for b, t in pairs))


def _holding(layout: LayoutIR, plain: Mapping[str, Tensor], instead: Mapping[str, Tensor]) -> LayoutIR:
    """The same buffers, holding the tensors of `instead` in place of those that they are listed under."""
    buffers = (
        buffer._replace(
            parts=tuple(p._replace(tensor=instead[p.tensor].name) if p.tensor in instead else p for p in buffer.parts)
        )
        for buffer in layout.buffers
    )
    return replace(layout, tensors={**plain, **{each.name: each for each in instead.values()}}, buffers=tuple(buffers))
