"""What a decoder computes from its weights, as transformers reads that from its config."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from affinec.layouts.dsl.config import config_value

Values = Mapping[str, Any]

MAX_LAYERS = 1 << 12


class ModelType(NamedTuple):
    """How transformers reads one `model_type`. A key that is in neither place, nor in `_ALWAYS_READ`, is ignored."""

    reads: Values  # with the default of each
    always: Values = MappingProxyType({})  # whatever the config says


_ALWAYS_READ = (
    *("num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps", "hidden_act", "rope_theta"),
    *("rope_type", "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    *("beta_fast", "beta_slow", "truncate", "attention_factor"),
)
_SAME_ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh"}
_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28, "layer_types": None}
_GROUPS = {"num_experts_per_tok": 8, "norm_topk_prob": True, "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1}
_GLM = {"rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5, "head_dim": 128}
_DEEPSEEK = ModelType(
    _GROUPS
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "rope_interleave": True, "mscale_all_dim": 0}
    | {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128},
    {"scoring_func": "sigmoid"},
)
MODEL_TYPES = {
    "llama": ModelType({}),
    "mistral": ModelType({"sliding_window": 4096}),
    "mixtral": ModelType({"sliding_window": 0, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2}),
    "qwen2": ModelType(_QWEN),
    "qwen3": ModelType(_QWEN | {"head_dim": 128}),
    "qwen2_moe": ModelType(_QWEN | {"num_experts_per_tok": 4, "norm_topk_prob": False}),
    "qwen3_moe": ModelType(
        {"use_sliding_window": False, "sliding_window": 4096, "num_experts_per_tok": 8, "norm_topk_prob": False}
    ),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "glm": ModelType(_GLM, {"rope_interleave": True}),
    "glm4": ModelType(_GLM, {"rope_interleave": True}),
    "glm4_moe": ModelType(_GROUPS | {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}, {"scoring_func": "sigmoid"}),
    "gpt_oss": ModelType(
        {"sliding_window": 128, "layer_types": None, "swiglu_limit": 7, "num_experts_per_tok": 4, "head_dim": 64}
        | {"rms_norm_eps": 1e-5, "rope_theta": 150000},
        {"hidden_act": "quick_gelu", "glu_linear_offset": 1},
    ),
}
"""A model of any other type is taken to read every key that its config has."""


def computation_of(config: Values, keys: Sequence[str]) -> tuple[dict[str, Any], set[str]]:
    """A value for each of the keys, or None where it is the usual one; and the keys that this model's config can set.

    Those of the rotary embedding count as at the top. With no config, only the order of the rotary pairs is assumed.
    """
    if not config:
        return {"rope_interleave": False}, set()
    rope = config_value(config, "rope_scaling") or config_value(config, "rope_parameters") or {}
    given = {**config, **(config.get("text_config") or {}), "rope_type": rope.get("type"), **rope}
    kind = MODEL_TYPES.get(config.get("model_type", ""), ModelType(dict.fromkeys([*keys, *_QWEN])))
    adjustable = {*_ALWAYS_READ, *kind.reads} - kind.always.keys()
    model = {**dict.fromkeys(keys), **kind.reads, **{key: given[key] for key in adjustable if key in given}}
    model |= {**kind.always} | _heads(model, given) | _yarn(model, given)

    model["hidden_act"] = _SAME_ACTIVATIONS.get(model["hidden_act"], model["hidden_act"])
    if model["topk_group"] == model["n_group"]:
        model["n_group"] = 1
    model["sliding layers"] = _sliding_layers(model, given)
    if not model["sliding layers"]:
        model["sliding_window"] = 0
    return model, adjustable | ({"sliding layers"} if "layer_types" in adjustable else set())


def _heads(model: Values, given: Values) -> dict[str, Any]:
    heads = model["num_attention_heads"]
    head_dim = model["head_dim"] or (given.get("hidden_size", 0) // heads if heads else None)
    scored = model["qk_nope_head_dim"] + model["qk_rope_head_dim"] if model["v_head_dim"] else head_dim
    return {"head_dim": head_dim, "softmax_scale": scored**-0.5 if scored else None}


def _yarn(model: Values, given: Values) -> dict[str, Any]:
    if model["rope_type"] != "yarn":
        return {"mscale_all_dim": 0}
    if model["factor"] == 1:
        return {"rope_type": "default", "mscale_all_dim": 0}
    mscales = given.get("mscale"), given.get("mscale_all_dim")
    factor = model["attention_factor"] or attention_factor(model["factor"], *(mscales if all(mscales) else (1, 0)))
    length = model["original_max_position_embeddings"] or given.get("max_position_embeddings")
    return {"attention_factor": factor, "original_max_position_embeddings": length}


def attention_factor(factor: float, mscale: Any, mscale_all_dim: Any) -> float:
    """What YaRN multiplies the rotary embedding by."""
    return (1 + 0.1 * float(mscale) * math.log(factor)) / (1 + 0.1 * float(mscale_all_dim) * math.log(factor))


def _sliding_layers(model: Values, given: Values) -> list[int]:
    if not model["sliding_window"] or model.get("use_sliding_window") is False:
        return []
    if model.get("layer_types"):
        return [n for n, kind in enumerate(model["layer_types"]) if kind == "sliding_attention"]
    layers = range(min(given.get("num_hidden_layers", 1), MAX_LAYERS))
    if given.get("model_type") in ("gpt_oss", "qwen2_moe"):
        return list(layers[: model.get("max_window_layers") : 2])
    return list(layers[model.get("max_window_layers") or 0 :])
