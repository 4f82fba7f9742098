"""Declares a model for the presets: by its family, by its stored tensors, or as transformers builds it.

No stored tensor gets a name here: `identify` has done that. transformers adds only what names do not show, which are
the order of the parameters, the buffers and the dtypes; or with no weights, the tensors themselves.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from affinec.errors import SpecError
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.layouts.presets.declarations import Tensors, declare, literal
from affinec.layouts.presets.family import Config, Family, family_of
from affinec.layouts.presets.preset import Preset, names_in
from affinec.model.tensor_map import TensorMap, stacked_experts
from affinec.model.transformers.lookup import model_if_known, model_of

if TYPE_CHECKING:
    from affinec.model.transformers.model import KnownModel

ADD_A_FAMILY = "write a short file for it as docs/presets.md shows, and add family=FILE.shard to the preset"
WHAT_WORKS = (
    "hf, zero and fsdp with no tp take any model, connect_vllm needs no preset, and a spec can describe any layout"
)


class DeclaredModel(NamedTuple):
    text: str
    family: Family | None = None
    to_published: TensorMap | None = None  # if the text has the tensors in memory, and those of the files differ


def declared_model(config: Config, tensors: Tensors | None, presets: Sequence[Preset]) -> DeclaredModel:
    """`tensors` are the model's under their Hugging Face names, if they are known."""
    family = family_of(config, presets)
    if family is None:
        _refuse_presets_that_need_a_family(config, tensors, presets)
        if tensors is None:
            return _as_published(_needed_model(config), {}, presets)
        return _stored_alone(config, tensors, presets)
    if tensors is not None:
        return _stored_in_family(family, config, tensors, presets)
    if counts := [int(str(preset.options["mtp"])) for preset in presets if preset.options.get("mtp")]:
        family = family.with_prediction_layers(max(counts))
    return DeclaredModel(family.statement, family)


def _refuse_presets_that_need_a_family(config: Config, tensors: Tensors | None, presets: Sequence[Preset]) -> None:
    """Llama's tensors do not make a model a Llama. But weights that are of no stated type have only their names."""
    kind, preset = config.get("model_type"), next((each for each in presets if each.cuts_by_heads), None)
    if preset is None or (tensors is not None and not kind):
        return
    # A family with a like name, such as gemma3 for gemma3n, is another model. So only spelling is mended.
    if (spelled := str(kind).strip(" .").lower()) in names_in("families"):
        help = f"did you mean `{spelled}`?"
    elif alike := [name for name in names_in("families") if tensors and _declares(name, config, tensors)]:
        help = (
            f"it has the tensors of {' and '.join(alike)}. If `{preset.name}` builds it as it does those, add "
            f"family={alike[0]} to the preset. If not, {WHAT_WORKS}"
        )
    else:
        help = (
            f"the families are {', '.join(names_in('families'))}. If it is one of them under another name, add "
            f"family=NAME to the preset. If it has only modules that they have, {ADD_A_FAMILY}. If not, {WHAT_WORKS}"
        )
    what = f"the model_type `{kind}`" if kind else "a config with no model_type"
    raise SpecError(f"`{preset.name}` has no family for {what}", help=help)


def _declares(name: str, config: Config, tensors: Tensors) -> bool:
    try:
        family = family_of({**config, "model_type": name})
        return family is not None and shapes_of(family.tensors()) == shapes_of(tensors)
    except SpecError:
        return False


def shapes_of(tensors: Tensors) -> dict[str, Shape]:
    return {name: shape for name, (_, shape) in tensors.items()}


def _stored_in_family(family: Family, config: Config, tensors: Tensors, presets: Sequence[Preset]) -> DeclaredModel:
    """The family's file declares the tensors if it says all about them."""
    if tensors and (alike := family.with_params(dtype=next(iter(tensors.values()))[0])).tensors() == tensors:
        return DeclaredModel(alike.statement, family)
    # Flat partitions depend on the order, and files have their own: the family's is the one to go by.
    order = list(family.tensors())
    if not tensors.keys() >= set(order) and any(preset.depends_on_order for preset in presets):
        model = model_if_known(config)
        order = model.order_of(tensors) if model else []
    ordered = {name: tensors[name] for name in [*order, *tensors] if name in tensors}
    return DeclaredModel(declare(ordered) + family.with_params(DECLARE=False).statement, family)


def _stored_alone(config: Config, tensors: Tensors, presets: Sequence[Preset]) -> DeclaredModel:
    kind = config.get("model_type")
    # Only transformers knows which tensors are buffers, and the order of the parameters.
    if kind and any(preset.holds_parameters for preset in presets) and (model := model_if_known(config)):
        shapes = shapes_of(tensors)
        if shapes == model.untied:
            return _as_published(model, tensors, presets)
        if shapes == model.untied_in_memory:
            return DeclaredModel(_text(model, {name: tensors[name] for name in model.in_memory if name in tensors}))
    return DeclaredModel(declare(tensors))


def _needed_model(config: Config) -> KnownModel:
    kind = config.get("model_type")
    what = f"the model_type `{kind}`" if kind else "a config with no model_type"
    try:
        return model_of(config)
    except SpecError as error:
        help = "; or ".join(filter(None, [error.help, "give the weights too", ADD_A_FAMILY]))
        raise SpecError(f"the tensors cannot be told from {what}: {error.message}", help=help) from None


def _as_published(model: KnownModel, stored: Tensors, presets: Sequence[Preset]) -> DeclaredModel:
    """Tensors have the dtypes of those that are `stored`, else transformers' own."""

    def dtype(published: str) -> DType:
        return stored[published][0] if published in stored else model.published[published].dtype or model.dtype

    mapping = model.to_published
    if not any(preset.follows_memory for preset in presets) or _only_stacks_experts(model):
        return DeclaredModel(_text(model, {name: (dtype(name), shape) for name, shape in model.untied.items()}))
    saved = {name: shape for name, shape in model.untied_in_memory.items() if mapping.names(name)[0] in model.published}
    tensors = {name: (dtype(mapping.names(name)[0]), shape) for name, shape in saved.items()}
    return DeclaredModel(_text(model, tensors), to_published=mapping)


def _only_stacks_experts(model: KnownModel) -> bool:
    """Whether memory differs from the files in no more than the presets know by themselves."""
    mapping = model.to_published
    layers = {name.partition("mlp.experts.")[0] for name in mapping.old}
    usual = all(layer.startswith("model.layers.") for layer in layers) and all(
        f"{layer}mlp.gate.weight" in model.published and f"{layer}input_layernorm.weight" in model.published
        for layer in layers
    )
    return usual and not mapping.refused and mapping.old == stacked_experts(model.untied_in_memory).old


def _text(model: KnownModel, tensors: Tensors) -> str:
    """Declares tensors, published or in memory, and answers what the presets would ask a family of them."""
    parameters = {model.tied_in_memory.get(name, name) for name in model.parameters}
    buffers = [name for name in model.in_memory if name not in parameters and name not in model.tied_in_memory]
    answers = {
        "buffers": {*buffers, *(new for name in buffers for new in model.to_published.names(name))},
        "kept_in_f32": model.kept_in_f32(DType.bf16),
    }
    text = declare(tensors)
    for function, names in answers.items():
        if declared := [name for name in tensors if name in names]:
            text += f"def {function}() = {literal(declared)}\n"
    return text
