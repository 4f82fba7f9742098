"""The layout that a preset or a spec makes of some weights."""

import glob
import re
from dataclasses import replace

from affinec.checkpoint.decide.casts import cast_layout, cast_tensors
from affinec.checkpoint.decide.layouts import whole_layout
from affinec.checkpoint.decide.weights import Weights
from affinec.errors import SpecError
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Tensor
from affinec.layouts.presets.declarations import Tensors
from affinec.layouts.presets.family import family_of
from affinec.layouts.presets.specs import Config, Preset, preset_layout
from affinec.model.description import EMBEDDING, HEAD
from affinec.model.transformers.child import transformers_is_installed, with_transformers

_FINAL_NORM = "model.norm.weight"


def is_other_head(name: str) -> bool:
    """Whether it belongs to the head of a classifier, a reward model or a model that answers questions."""
    return name.startswith(("score.", "classifier.", "qa_outputs."))


def spec_target(weights: Weights, target: LayoutIR, dtype: DType | None) -> LayoutIR:
    derived = {name for name, tensor in target.tensors.items() if tensor.derived}
    return target if dtype is None else cast_layout(target, dtype, weights.kept | derived)


def preset_target(weights: Weights, preset: Preset, dtype: DType | None) -> LayoutIR:
    tensors = weights.tensors if dtype is None else cast_tensors(weights.tensors, dtype, weights.kept)
    config = (weights.model and weights.model.full_config) or weights.config
    try:
        if preset.cuts_by_heads and _lacks_language_head(weights):
            layout = _with_own_head(config, preset, tensors)
        elif _asks_transformers(config, preset, tensors):
            layout = with_transformers(preset_layout, dict(config), preset, dict(tensors))
        else:
            layout = preset_layout(config, preset, tensors)
    except SpecError as error:
        error.help = _family_of_the_input(weights, preset) or error.help
        raise
    return replace(layout, drops=(*layout.drops, *map(glob.escape, sorted(weights.left_behind))))


def _family_of_the_input(weights: Weights, preset: Preset) -> str:
    """A line of help. The family is not taken unasked, since a checkpoint must not choose which files are read."""
    manifest = weights.checkpoint.manifest
    named = re.search("family=[^,]+", manifest.preset or "") if manifest and preset.cuts_by_heads else None
    if named is None or "family" in preset.options:
        return ""
    return f"the input was written with {named[0]}; add that to the preset"


def _asks_transformers(config: Config, preset: Preset, tensors: Tensors) -> bool:
    """A trainer's layout goes by the model's parameters and their order, which its family or transformers knows."""
    if not preset.holds_parameters or not config.get("model_type") or not transformers_is_installed():
        return False
    family = family_of(config, [preset])
    return family is None or (preset.depends_on_order and not tensors.keys() >= family.tensors().keys())


def _lacks_language_head(weights: Weights) -> bool:
    if HEAD in weights.tensors or not {EMBEDDING, _FINAL_NORM} <= weights.tensors.keys():
        return False
    return any(map(is_other_head, weights.tensors)) or not (weights.model is None or HEAD in weights.model.tied)


def _with_own_head(config: Config, preset: Preset, tensors: Tensors) -> LayoutIR:
    """The preset's layout of the model's body. The head, if there is one, is whole on each rank of the last stage."""
    heads = {name: Tensor(name, *form) for name, form in tensors.items() if is_other_head(name)}
    # The preset is shown a language model's head, as it would else put the embedding on the last stage in its place.
    body = {name: form for name, form in tensors.items() if name not in heads} | {HEAD: tensors[EMBEDDING]}
    layout = preset_layout({**config, "tie_word_embeddings": False}, preset, body)
    buffers = [buffer for buffer in layout.buffers if all(part.tensor != HEAD for part in buffer.parts)]
    last = {rank for b in buffers if any(p.tensor == _FINAL_NORM for p in b.parts) for rank in b.spread.ranks.tolist()}
    own = {name: tensor for name, tensor in layout.tensors.items() if name != HEAD}
    return replace(layout, tensors=own | heads, buffers=(*buffers, *whole_layout(heads.values(), last).buffers))
