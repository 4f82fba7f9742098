"""What a model's config says of the model, with no family and no transformers."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

Config = Mapping[str, Any]

_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def architecture_of(config: Config) -> str:
    """What a message calls the model."""
    named = config.get("architectures")
    return str(named[0] if isinstance(named, list | tuple) and named else config.get("model_type") or "")


def has_usual_head(config: Config) -> bool:
    """Whether it is a language model, as our families are, and no classifier or model of embeddings."""
    generates = architecture_of(config).endswith(("ForCausalLM", "ForConditionalGeneration"))
    return generates or not config.get("architectures")


def language_config(config: Config) -> Config | None:
    """The config of the language model within a larger one, with what it inherits."""
    if not isinstance(text := config.get("text_config"), Mapping):
        return None
    inherited = ("dtype", "torch_dtype", "tie_word_embeddings", "quantization_config", "transformers_version")
    return {**{key: config[key] for key in inherited if key in config}, **text}


def in_prediction_layers(config: Config, names: Iterable[str]) -> set[str]:
    """Layers that predict further tokens come after the model's own, and not every program keeps them."""
    text = language_config(config) or config
    depth, count = text.get("num_hidden_layers"), text.get("num_nextn_predict_layers")
    if not isinstance(depth, int) or not isinstance(count, int):
        return set()
    return {name for name in names if (layer := _LAYER.match(name)) and depth <= int(layer[1]) < depth + count}
