"""From an open checkpoint to the layout to write: identify the model, check it, name it, and choose the dtypes.

Each step takes `Weights` and returns new ones. None writes anything.
"""

from dataclasses import replace

from affinec.checkpoint.decide.advice import adapter_refusal
from affinec.checkpoint.decide.casts import kept_tensors, matching
from affinec.checkpoint.decide.checks import (
    check_against_config,
    check_components,
    check_integers,
    check_order,
    check_quantization,
)
from affinec.checkpoint.decide.layouts import Opened, OptionError, require_config
from affinec.checkpoint.decide.module_names import ModuleNames
from affinec.checkpoint.decide.quantizing import (
    check_quantized_target,
    choose_scheme,
    config_for,
    keep_forms,
    leaving_ignored,
    read_quantized,
)
from affinec.checkpoint.decide.targets import preset_target, spec_target
from affinec.checkpoint.decide.ties import merged, unequal
from affinec.checkpoint.decide.weights import Choices, Weights
from affinec.checkpoint.execute.workers import Workers, share_memory
from affinec.errors import FormatError, option, some
from affinec.formats.safetensors import Safetensors
from affinec.ir.dtypes import FLOAT_BITS, DType, holds
from affinec.ir.layout import LayoutIR
from affinec.layouts.presets.megatron_settings import check_target_of_run
from affinec.layouts.presets.specs import Preset
from affinec.model.by_names import adding_base_model
from affinec.model.config import in_prediction_layers, language_config
from affinec.model.description import DERIVED, HEAD, Model
from affinec.model.identify import Origin, identify
from affinec.model.tensor_map import TensorMap, reexpress, stacked_experts
from affinec.model.transformers.child import one_child
from affinec.model.wrappers import without_wrappers
from affinec.quant.recognise import quantized_modules
from affinec.quant.unscaled import check_read_values


@one_child()
def read_weights(opened: Opened, to: Preset | None, choices: Choices, memory: int) -> tuple[Weights, LayoutIR]:
    """The source, and the target that the preset `to` or else the spec makes of it."""
    weights = leaving_ignored(Weights(opened.checkpoint, opened.layout, opened.config), choices.ignore)
    weights = read_quantized(check_components(weights, choices) if to else weights, to, choices.dtype)
    check_quantization(weights, to, choices.dtype)
    if to is None:
        assert opened.target
        if choices.ignore:
            raise OptionError(
                f"{option('ignore')} does not go with {option('spec')}: a spec leaves a tensor behind with `drop`"
            )
        if choices.dtype is not None:  # only to learn what the model keeps in f32
            weights = replace(weights, model=identified(weights, choices.dtype).model)
        weights = choose_kept(weights, choices, quantizes=False)
        target = spec_target(weights, opened.target, choices.dtype)
        if choices.dtype is not None:  # a spec's own casts are taken at their word
            check_read_values(weights.layout, target, weights.config, choices.allow_unscaled)
        return config_for(weights, target, opened.config), target

    is_published = opened.checkpoint.preset or isinstance(opened.checkpoint, Safetensors)
    if to.holds_dtensors and not choices.to_safetensors and is_published and weights.config:
        to = replace(to, options={"stacked": 1, **to.options})  # a trainer's files have the names in memory
    weights = replace(weights, stays_safetensors=choices.to_safetensors and isinstance(opened.checkpoint, Safetensors))
    if weights.is_adapter and to.cuts_by_role:
        raise adapter_refusal(weights, f"`{to}`")
    require_config(weights.checkpoint, weights.config, to)
    if opened.checkpoint.settings:
        check_target_of_run(to, opened.checkpoint.settings, weights.config)
    weights, to = choose_scheme(weights, to, choices.dtype)
    weights = check_against_config(identified(weights, choices.dtype), to, choices)
    weights = check_order(check_integers(weights, choices), to, choices)
    if not is_plain_copy(weights, to):
        weights = untie(name_tensors(weights, to), memory)
    if to.scheme and to.scheme.name != "fp8" and not to.scheme.transposed:
        weights = unstack_experts(weights)
    weights = choose_kept(weights, choices, quantizes=bool(to.quantizes))
    to, stay_quantized = keep_forms(weights, to, choices.keep_dtype)
    target = preset_target(weights, to, choices.dtype)
    check_quantized_target(target, to, stay_quantized, weights.config)
    check_read_values(weights.layout, target, weights.config, choices.allow_unscaled)
    if target.drops:
        held = {tensor.base for tensor in target.held_tensors().values()}
        dropped = (name for name, (_, shape) in weights.tensors.items() if name not in held and 0 not in shape)
        weights = weights.leaving(dropped, f"have no place in `{to}`")
    return config_for(weights, target, opened.config), target


@one_child()
def identified(weights: Weights, dtype: DType | None = None) -> Weights:
    """With their model, and with the config that it was found by."""
    if weights.is_adapter or not weights.config:
        return weights
    rounds = dtype is not None and any(d in FLOAT_BITS and not holds(dtype, d) for d, _ in weights.tensors.values())
    quantized = quantized_modules(weights.tensors) if weights.quantization else None  # which a config cannot check
    shapes = {name: shape for name, shape in weights.shapes.items() if not (quantized and quantized(name))}
    origin = Origin.FILES if isinstance(weights.checkpoint, Safetensors) else Origin.TRAINER
    has_prefix = bool(weights.checkpoint.prefix)
    model = identify(weights.config, shapes, origin, dtype=dtype if rounds else None, has_prefix=has_prefix)
    if model.unknown:
        return weights.noting(f"the weights are not checked against their config, because {model.unknown}")
    if quantized:
        model = replace(model, optional=model.optional | _held_quantized(model, weights), doubt="it is quantized")
    return replace(weights, config=model.config, model=model)


def _held_quantized(model: Model, weights: Weights) -> set[str]:
    """The model's tensors that lie in quantized modules. Those are renamed as the plain tensors around them are."""
    names = ModuleNames((old, new) for old in model.stored for new in model.names(old))
    within = quantized_modules({names.renamed(name): form for name, form in weights.tensors.items()})
    return set(filter(within, model.shapes))


def is_plain_copy(weights: Weights, to: Preset) -> bool:
    """Whether a model's own files are written again as such. Every tensor then stays, under its name."""
    in_memory = weights.model is not None and weights.model.in_memory
    is_as_stored = weights.checkpoint.ranks == [0] and not weights.checkpoint.merged_adapter
    return to.holds_whole_tensors and weights.stays_safetensors and is_as_stored and not in_memory


def name_tensors(weights: Weights, to: Preset) -> Weights:
    """Gives the tensors the names that the preset wants, and leaves behind what loaders skip."""
    model, keeps_names = weights.model, weights.layout.is_quantized  # its derived tensors are named after these
    if model and _wants_published(weights, model, to):
        if weights.quantization or keeps_names:
            _refuse_wrappers(weights)
        elif not model.mismatch.misshapen:
            weights = _published(weights, model)
    if to.cuts_by_role and not keeps_names:
        weights = replace(weights, layout=reexpress(weights.layout, adding_base_model(weights.shapes)))
    wanted = model.shapes if model else {}
    # The preset decides about prediction layers, which transformers skips and others load.
    skipped = model.skipped if model and to.cuts_by_role else frozenset[str]()
    skipped -= in_prediction_layers(weights.config, skipped)
    derived = [n for n in weights.tensors if (model or to.cuts_by_role) and DERIVED.fullmatch(n)]
    unused = [name for name in weights.tensors if name in skipped]
    return weights.leaving([name for name in derived + unused if name not in wanted], "are not loaded by the model")


def _wants_published(weights: Weights, model: Model, to: Preset) -> bool:
    if to.holds_whole_tensors and weights.stays_safetensors:
        return model.in_memory  # any other names that it reads are those that the model was published with
    return not to.holds_parameters


def _refuse_wrappers(weights: Weights) -> None:
    """`from_pretrained` reads the names in memory too, but makes up a tensor that has a wrapper's part in its name."""
    if name := next((name for name in weights.tensors if without_wrappers(name) != name), None):
        start, help = name.removesuffix(without_wrappers(name)), "save the model without its wrappers"
        if start != name:
            help += f", or pass {option('prefix', weights.checkpoint.model_prefix + start)}"
        raise FormatError(f"no loader reads the name `{name}`, and a quantized model is not renamed", help=help)


def _published(weights: Weights, model: Model) -> Weights:
    """Under the published names."""
    kept = {new for name in model.kept_in_f32 for new in model.names(name)}
    published = replace(model, stored=model.found, to_published=TensorMap(), kept_in_f32=model.kept_in_f32 | kept)
    return replace(weights, layout=model.published(weights.layout), model=published)


def untie(weights: Weights, memory: int) -> Weights:
    """Leaves one tensor of each tie, under the name that files have. Copies that differ are two, as in transformers."""
    if (model := weights.model) is None or not model.tied or weights.quantization:
        return weights
    stored = {new[0]: name for name in model.stored if len(new := model.names(name)) == 1}
    stored = {published: name for published, name in stored.items() if name in weights.tensors}
    lone = {}
    for name, twin in model.tied.items():
        # Under the name of a twin that is left behind, it would be left behind too.
        if name in stored and twin not in stored and twin not in weights.left_behind:
            lone[stored[name]], stored[twin] = twin, twin
            del stored[name]
    weights = replace(weights, layout=merged(weights.layout, lone))
    twins = {stored[name]: stored[twin] for name, twin in model.tied.items() if name in stored and twin in stored}
    if not twins:
        return weights
    workers = Workers(weights.checkpoint, *share_memory(memory), lambda done: None)
    apart = sorted(unequal(weights.checkpoint, weights.layout, twins, workers))
    weights = weights.leaving([name for name in twins if name not in apart], "are tied to an equal tensor")
    if not apart:
        return weights
    text = f"the config ties {some(apart)} to `{twins[apart[0]]}`, but their values differ, so both are kept"
    if not all(name.endswith(HEAD) for name in model.tied):
        return weights.warning(text)
    # Other programs than transformers would go by the config, and skip the head.
    config = {**weights.config, "tie_word_embeddings": False}
    if language_config(config):
        config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    if model.full_config:
        weights = replace(
            weights, model=replace(model, full_config={**model.full_config, "tie_word_embeddings": False})
        )
    return replace(weights, config=config).warning(f"{text}, and `tie_word_embeddings` becomes false")


def unstack_experts(weights: Weights) -> Weights:
    """Most schemes are for linear modules alone. So stacks become separate experts, if the model loads those too."""
    tensor_map = stacked_experts(weights.shapes)
    if not tensor_map.old:
        return weights
    apart = replace(weights, layout=reexpress(weights.layout, tensor_map))
    model = identified(apart).model
    return apart if model and not model.mismatch.harmful else weights


def choose_kept(weights: Weights, choices: Choices, quantizes: bool) -> Weights:
    """Finds the tensors that the cast must leave as they are."""
    if (dtype := choices.dtype) is None:
        if choices.keep_dtype and not quantizes:
            raise OptionError(f"{option('keep_dtype')} is for {option('dtype')} and {option('quantize')}")
        return weights
    asked = matching(choices.keep_dtype, weights.tensors, option("keep_dtype"))
    model = weights.model
    listed = {n for n in weights.tensors if model and not model.kept_in_f32.isdisjoint([n, *model.names(n)])}
    if kept := kept_tensors(weights.tensors, dtype, listed):
        weights = weights.noting(f"not cast to {dtype}, because they need their precision: {some(kept)}")
    kept_names = frozenset(asked.union(kept))
    cast = [name for name, (own, _) in weights.tensors.items() if own in FLOAT_BITS and own != dtype]
    if dtype.size == 1 and not choices.allow_unscaled and not kept_names.issuperset(cast):
        raise FormatError(
            f"a cast to {dtype} rounds each value on its own and writes no scales, which few models survive",
            help=f"loaders expect {option('quantize', 'fp8')}; {option('allow_unscaled', True)} casts all the same",
        )
    return replace(weights, kept=kept_names)
