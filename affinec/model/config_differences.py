"""Compares a source's config with its target's, in the settings that change what a model computes from its weights.

Sizes are left to the tensors' shapes. What a target may set for itself is left out: the dtype, the quantization, the
context's length and a scaling of RoPE that extends it. So is any key that only one of the two has, as a config from a
file lacks its defaults.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from affinec.errors import InvalidMapError, first_few
from affinec.layouts.dsl.config import config_value
from affinec.model.config import Config

_HEADS = r"(.*_)?(heads|head_dim)|n_head"
_ACTIVATION = r"hidden_act|(.*_)?activation|activation_function|swiglu_limit"
_NORMS = r".*_eps|.*_epsilon|do_layer_norm_before|use_parallel_residual|parallel_attn"
_POSITIONS = r"rope_theta|rope_interleave|partial_rotary_factor|mrope_section|mrope_interleaved|alibi"
_FACTORS = r".*_multiplier|logit_scale|logits_scaling|query_pre_attn_scalar|scale_(attn_weights|embedding|emb|depth)"
_ROUTING = r"num_experts_per_tok(en)?|norm_topk_prob|n_group|topk_group|scoring_func|routed_scaling_factor"
_LIMITS = r".*_softcapping|clip_qkv|sliding_window"
"""For these, None means that there is no limit. For the others it means a default."""

_COMPARED = re.compile("|".join([_HEADS, _ACTIVATION, _NORMS, _POSITIONS, _FACTORS, _ROUTING, _LIMITS]))

_SYNONYMS = {"swish": "silu", "gelu_new": "gelu_pytorch_tanh", "gelu_fast": "gelu_pytorch_tanh"}

_UNSCALED_ROPE = (None, "default", "mrope")


def differences(source: Config, target: Config, source_is: str = "source", target_is: str = "target") -> list[str]:
    """In words, each setting that makes the target another model than the source. The words call them as given."""
    ours, theirs = _settings(source), _settings(target)
    found = [(key, ours[key], theirs[key]) for key in ours if key in theirs and _differ(key, ours, theirs)]
    if kinds := _other_kinds(source, target):
        found = [("model_type", *kinds)]
    return [f"`{key}` is {a!r} in the {source_is}'s config and {b!r} in the {target_is}'s" for key, a, b in found]


def refuse_another_model(source: Config, target: Config, source_is: str) -> None:
    if found := differences(source, target, source_is):
        raise InvalidMapError(
            f"the target is another model than the {source_is}: {first_few(found, 3)}",
            help="build it from the same config. If the difference is meant, pass the target's config as config=",
        )


def _other_kinds(source: Config, target: Config) -> tuple[str, str] | None:
    """One class may have two types, as Kimi K2 is a DeepSeek-V3. And a language model may be served within another."""
    if set(source.get("architectures") or ()) & set(target.get("architectures") or ()):
        return None
    ours, theirs = _kind(source), _kind(target)
    same = not ours or not theirs or ours.removesuffix("_text") == theirs.removesuffix("_text")
    return None if same else (ours, theirs)


def _kind(config: Config) -> str:
    return str(config_value(config, "text_config.model_type") or config.get("model_type") or "")


def _settings(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """By paths such as `vision_config.num_heads`. Those of the language model and of RoPE count as at the top."""
    found = {f"{prefix}{key}": value for key, value in config.items() if not isinstance(value, Mapping)}
    for key, value in config.items():
        if isinstance(value, Mapping) and key != "quantization_config":
            at_top = key in ("text_config", "rope_parameters", "rope_scaling")
            found |= _settings(value, prefix if at_top else f"{prefix}{key}.")
    return found


def _differ(path: str, source: Mapping[str, Any], target: Mapping[str, Any]) -> bool:
    key, ours, theirs = path.rpartition(".")[2], source[path], target[path]
    if key == "rope_type":
        return ours not in _UNSCALED_ROPE and theirs in _UNSCALED_ROPE
    if not _COMPARED.fullmatch(key):
        return False
    if key == "sliding_window" and theirs is None:
        return False  # vLLM may turn it off, and then shortens the context to the window
    if ours is None or theirs is None:
        return bool(re.fullmatch(_LIMITS, key) and (ours or theirs))
    if isinstance(ours, int | float) and isinstance(theirs, int | float):
        return not math.isclose(ours, theirs, rel_tol=1e-6)
    return _SYNONYMS.get(str(ours), ours) != _SYNONYMS.get(str(theirs), theirs)
