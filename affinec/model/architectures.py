"""Finds out what a config expects of some tensors: from our own families if they suffice, else from transformers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace

from affinec.errors import SpecError
from affinec.ir.dtypes import DType
from affinec.layouts.presets.family import family_traits
from affinec.layouts.presets.specs import Config
from affinec.model.ask_transformers import from_transformers
from affinec.model.expected import Expected, Shapes, architecture_of, from_family

_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def expect_of(config: Config, stored: Shapes, dtype: DType | None = None) -> Expected | str:
    """What the config expects, or else why nothing can tell. `dtype` is one that the tensors will be rounded to."""
    config = _unquantized(config)
    try:
        own, is_complete = from_family(config, stored), True
    except SpecError:  # the config leaves a size to its default, or has a feature that the family lacks
        own, is_complete = None, False
    own = own and _lenient(own, config, knows_head=_has_usual_head(config))
    traits = family_traits(config.get("model_type"))
    keeps_nothing = dtype is None or traits.keeps_nothing_in_f32
    if own and not own.mismatch.size and _has_usual_head(config) and keeps_nothing:
        return own
    theirs = from_transformers(config, stored, dtype)
    if isinstance(theirs, str):
        if own and own.mismatch.surplus and not traits.has_usual_names_in_memory:
            return replace(own, certain=False)  # those may be its names in memory
        return own or theirs
    theirs = _lenient(replace(theirs, full_config=None) if is_complete else theirs, config, knows_head=True)
    if own and _has_usual_head(config) and own.mismatch.size <= theirs.mismatch.size:
        return replace(own, kept_in_f32=theirs.kept_in_f32)
    return theirs


def _unquantized(config: Config) -> Config:
    return {key: value for key, value in config.items() if key != "quantization_config"}


def _has_usual_head(config: Config) -> bool:
    """Whether it is a language model, as our families are, and no classifier or model of embeddings."""
    generates = architecture_of(config).endswith(("ForCausalLM", "ForConditionalGeneration"))
    return generates or not config.get("architectures")


def _lenient(expected: Expected, config: Config, knows_head: bool) -> Expected:
    """Allows for what the config leaves open."""
    predicting = in_prediction_layers(config, [*expected.shapes, *expected.found])

    # With no `architectures` the head is a guess, which yields to weights that have another or none.
    base = expected.base_model
    other_head = any(not name.startswith(base) for name in expected.mismatch.surplus)
    headless = not expected.in_memory and not any(base in name for name in expected.stored)
    open_head = not knows_head or (not config.get("architectures") and (other_head or headless))
    has_base = any(name.startswith(base) for name in expected.found)
    heads = {name for name in expected.shapes if open_head and has_base and not name.startswith(base)}
    return replace(
        expected,
        optional=expected.optional | predicting | heads,
        skipped=expected.skipped | (predicting - expected.shapes.keys()),
        certain="auto_map" not in config,
    )


def in_prediction_layers(config: Config, names: Iterable[str]) -> set[str]:
    """Layers that predict further tokens come after the model's own, and not every program keeps them."""
    text = language_config(config) or config
    depth, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    if not isinstance(depth, int) or not isinstance(count, int):
        return set()
    return {name for name in names if (layer := _LAYER.match(name)) and depth <= int(layer[1]) < depth + count}


def language_config(config: Config) -> Config | None:
    """The config of the language model within a larger one, with what it inherits."""
    if not isinstance(text := config.get("text_config"), Mapping):
        return None
    inherited = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "transformers_version")
    return {**{key: config[key] for key in inherited if key in config}, **text}
