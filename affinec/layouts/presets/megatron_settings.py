"""Holds the settings of a Megatron run against the model's config.

Tensors of the same names and shapes are another model under another rotary base, head count or routing. `SETTINGS`
lists what can differ so, and `fit_to_run` compares it. A setting that a run does not record is not compared.
"""

import math
import reprlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from affinec.errors import FormatError, option
from affinec.layouts.dsl.config import config_value
from affinec.layouts.presets.computation import MAX_LAYERS, MODEL_TYPES, Values, attention_factor, computation_of
from affinec.layouts.presets.family import Config
from affinec.layouts.presets.preset import Preset


class RunSettings(NamedTuple):
    place: str  # where they are recorded, for messages
    values: Values  # by Megatron's names. A function is given by its own name


class Compared(NamedTuple):
    key: str  # in a config. With none there, it is Megatron's name
    usual: Any  # in a model whose config does not say
    names: str = ""  # in Megatron, if other than the key. The first that is not None counts
    meaning: Callable[[Any, Values], Any] = lambda value, run: value  # in the config's terms. None is not compared
    only_in: str = ""  # a kind of model: see `_kinds`


def _key_value_heads(groups: Any, run: Values) -> Any:
    return (run.get("group_query_attention", True) and groups) or run.get("num_attention_heads")


def _activation(value: Any, run: Values) -> str:
    if isinstance(value, str):
        return {"fast_gelu": "gelu_pytorch_tanh", "squared_relu": "relu2"}.get(value, value)
    flags = {"swiglu": "silu", "quick_geglu": "quick_gelu", "squared_relu": "relu2"}
    return next((name for flag, name in flags.items() if run.get(flag)), "gelu")


def _yarn_factor(run: Values) -> float:
    return float(run.get("yarn_rotary_scaling_factor") or run.get("rotary_scaling_factor") or 1)


def _rope_type(_: Any, run: Values) -> str:
    kind = run.get("position_embedding_type") or "rope"
    if run.get("multi_latent_attention"):  # it has a rotary embedding of its own
        kind = run.get("rope_type") or "yarn"
    elif kind == "rope" and (run.get("use_rope_scaling") or run.get("rope_scaling")):
        kind = "llama3"
    elif kind == "rope" and (run.get("seq_len_interpolation_factor") or run.get("rotary_seq_len_interpolation_factor")):
        kind = "linear"
    return "default" if kind == "rope" or (kind == "yarn" and _yarn_factor(run) == 1) else kind


def _run_attention_factor(mscale: Any, run: Values) -> float:
    all_dim = run.get("yarn_mscale_all_dim") or run.get("mscale_all_dim") or 0
    return attention_factor(_yarn_factor(run), 1 if mscale is None else mscale, all_dim)


def _sliding_layers(skip: Any, run: Values) -> list[int] | None:
    if not run.get("window_size") or not run.get("num_layers"):
        return None
    layers = range(min(run["num_layers"], MAX_LAYERS))
    return [n for n in layers if skip is None or (skip[n] if isinstance(skip, list) else (n + 1) % skip)]


def _normalizes_routing(pre_softmax: Any, run: Values) -> bool:
    if run.get("moe_router_score_function", "softmax") == "softmax":
        return not pre_softmax
    return run.get("moe_router_topk") != 1


def _expert_groups(groups: Any, run: Values) -> Any:
    """Choosing all the groups is the same as having none."""
    return groups if groups and run.get("moe_router_group_topk") not in (None, groups) else 1


def _unless_none(instead: Any) -> Callable[[Any, Values], Any]:
    return lambda value, run: instead if value is None else value


_LLAMA3 = "use_rope_scaling rope_scaling"
_INTERPOLATION = "seq_len_interpolation_factor rotary_seq_len_interpolation_factor"

SETTINGS = (
    Compared("num_attention_heads", None),
    Compared("num_key_value_heads", None, "num_query_groups", _key_value_heads, "grouped"),
    Compared("head_dim", None, "kv_channels", only_in="grouped"),
    Compared("qk_nope_head_dim", None, "qk_head_dim", only_in="latent"),
    Compared("qk_rope_head_dim", None, "qk_pos_emb_head_dim", only_in="latent"),
    Compared("v_head_dim", None, only_in="latent"),
    Compared("softmax_scale", None),
    Compared("sliding_window", 0, "window_size", lambda size, run: size[0] + 1 if size and size[0] >= 0 else 0),
    Compared("sliding layers", None, "window_attn_skip_freq", _sliding_layers, "sliding"),
    # Positions
    Compared("rope_theta", 10000, "rotary_base"),
    Compared("partial_rotary_factor", 1, "rotary_percent"),
    Compared("rope_interleave", False, "rotary_interleaved", only_in="grouped"),
    Compared("rope_interleave", True, "multi_latent_attention", only_in="latent"),
    Compared("rope_type", "default", f"position_embedding_type rope_type {_LLAMA3} {_INTERPOLATION}", _rope_type),
    Compared("factor", None, _INTERPOLATION, only_in="linear"),
    Compared("factor", None, "rope_scaling_factor", only_in="llama3"),
    Compared("low_freq_factor", None, _LLAMA3, lambda *_: 1, "llama3"),
    Compared("high_freq_factor", None, _LLAMA3, lambda *_: 4, "llama3"),
    Compared("original_max_position_embeddings", None, _LLAMA3, lambda *_: 8192, "llama3"),
    Compared("factor", None, "yarn_rotary_scaling_factor rotary_scaling_factor", only_in="yarn"),
    Compared(
        "original_max_position_embeddings",
        None,
        "yarn_original_max_position_embeddings original_max_position_embeddings",
        only_in="yarn",
    ),
    Compared("beta_fast", 32, "yarn_beta_fast beta_fast", _unless_none(32), "yarn"),
    Compared("beta_slow", 1, "yarn_beta_slow beta_slow", _unless_none(1), "yarn"),
    Compared("truncate", True, "yarn_correction_range_round_to_int", _unless_none(True), "yarn"),
    Compared("attention_factor", None, "yarn_mscale mscale", _run_attention_factor, "yarn"),
    Compared("mscale_all_dim", 0, "", lambda value, run: value if _yarn_factor(run) > 1 else 0, "latent"),
    # Norms and activations
    Compared("rms_norm_eps", 1e-6, "layernorm_epsilon norm_epsilon"),
    Compared("hidden_act", "silu", "activation_func swiglu quick_geglu squared_relu", _activation),
    Compared("swiglu_limit", 0, "activation_func_clamp_value", _unless_none(0)),
    # Routing
    Compared("num_experts_per_tok", None, "moe_router_topk", only_in="experts"),
    Compared("scoring_func", "softmax", "moe_router_score_function", only_in="experts"),
    Compared("norm_topk_prob", True, "moe_router_pre_softmax", _normalizes_routing, "experts"),
    Compared("routed_scaling_factor", 1, "moe_router_topk_scaling_factor", _unless_none(1), "experts"),
    Compared("n_group", 1, "moe_router_num_groups", _expert_groups, "experts"),
    Compared("topk_group", None, "moe_router_group_topk", only_in="expert groups"),
    Compared("sinkhorn routing", False, "moe_router_load_balancing_type", lambda v, run: v == "sinkhorn", "experts"),
)

_KEYS = [setting.key for setting in SETTINGS]

OTHER_MODELS = {
    "layernorm_zero_centered_gamma": False,  # norms that store their weight minus one
    "apply_layernorm_1p": False,  # the same, on Megatron-LM's command line
    "normalization": "RMSNorm",
    "apply_residual_connection_post_layernorm": False,
    "qk_l2_norm": False,
    "no_rope_freq": None,
    "attn_logit_softcapping": None,
    "glu_linear_offset": 0,
    "activation_func_tanh_clamp_scale": None,
    "activation_func_tanh_clamp_scale_linear": None,
    "moe_apply_probs_on_input": False,
    "moe_mlp_glu_interleave_size": None,
    "moe_shared_expert_glu_interleave_size": None,
    "moe_shortcut_connection": False,
    "mup_embedding_mult": 1,
    "mup_output_mult": 1,
}
"""Settings that no key of a config can match, each with the value that it must have."""


RECORDED = frozenset(
    [name for setting in SETTINGS for name in (setting.names or setting.key).split()]
    + [*OTHER_MODELS, "group_query_attention", "num_layers", "yarn_mscale_all_dim", "vocab_size"]
)
"""The names that say what a run computes."""

EMBEDDING_ROWS = "rows of the embedding"
"""A format adds it to a run's settings, with `tensor_model_parallel_size`, to have the padding checked."""

_DEFAULT_DIVISOR = 128
"""Of `make_vocab_size_divisible_by`, in Megatron-LM and in Megatron-Bridge."""


def fit_to_run(preset: Preset, run: RunSettings, config: Config) -> Preset:
    """The `megatron` preset with the options under which the run's buffers are the config's model, or an error."""
    if "interleaved" not in preset.known_options:  # it is another preset
        return preset
    with _comparing(run):
        preset = _with_interleaving(_with_padding(preset, run, config_value(config, "vocab_size")), run, config)
    moved = {"rotary_interleaved": False} if preset.options.get("interleaved") else {}
    check_run(run._replace(values={**run.values, **moved}), config)
    return preset


def check_target_of_run(target: Preset, run: RunSettings, config: Config) -> None:
    """A target for Megatron may be meant to continue the run, or to be as the config says."""
    if "interleaved" in target.known_options and "interleaved" not in target.options:
        with _comparing(run):
            rows = _with_interleaving(target, run, config).options.get("interleaved")
        if rows:
            raise FormatError(
                f"{run.place} has `rotary_interleaved`, and `{target}` does not say whether the target will",
                help=f"add interleaved={rows} to it for a run with that setting, or interleaved=0 for one without",
            )


def check_run(run: RunSettings, config: Config) -> None:
    """Refuses a run that computes something else than the config's model, and names each difference."""
    with _comparing(run):
        model, adjustable = computation_of(config, _KEYS)
        differences = _differences(run.values, model)
    if not differences:
        return
    lines = [f"the settings in {run.place} are not those of the config's model"]
    for key, names, ours, theirs in differences:
        origin = "the run" if names == [key] else f"the run (by {', '.join(f'`{name}`' for name in names)})"
        owner = "the config" if key in adjustable else f"any {config.get('model_type') or 'published'} model"
        lines.append(f"  `{key}` is {_shown(ours)} in {origin}, and {_shown(theirs)} in {owner}")
    help = "give a config with the run's values"
    if not adjustable.issuperset(key for key, *_ in differences):
        help = "no config of this type describes the run, so its weights would be another model under any"
    raise FormatError("\n".join(lines), help=help)


@contextmanager
def _comparing(run: RunSettings) -> Iterator[None]:
    """A value of the wrong type, on either side, is bad input."""
    try:
        yield
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as fault:
        raise FormatError(f"cannot compare the settings in {run.place} with the config: {fault}") from None


def _differences(run: Values, model: Values) -> list[tuple[str, list[str], Any, Any]]:
    """The key, Megatron's names, the run's value and the model's, for each setting in which the two differ."""
    found, kinds = [], _kinds(model)
    for key, usual, all_names, meaning, only_in in SETTINGS:
        names = [name for name in (all_names or key).split() if name in run]
        if names and key in model and only_in in kinds:
            ours = meaning(next((run[name] for name in names if run[name] is not None), None), run)
            theirs = usual if model[key] is None else model[key]
            if ours is not None and theirs is not None:
                found.append((key, names, ours, theirs))
    others = {key: model.get(key, usual) for key, usual in OTHER_MODELS.items() if run.get(key) is not None}
    found += [(key, [key], run[key], theirs) for key, theirs in others.items()]
    return [(key, names, ours, theirs) for key, names, ours, theirs in found if not _same(ours, theirs)]


def _kinds(model: Values) -> set[str]:
    """The values of `Compared.only_in` that a model matches."""
    has = {
        "latent": model.get("v_head_dim"),
        "grouped": not model.get("v_head_dim"),
        "sliding": model.get("sliding_window"),
        "experts": model.get("num_experts_per_tok"),
        "expert groups": model.get("n_group") not in (None, 1),
    }
    return {"", model.get("rope_type") or "", *(kind for kind, is_so in has.items() if is_so)}


def _same(ours: Any, theirs: Any) -> bool:
    if type(theirs) in (int, float) and isinstance(ours, int | float):
        return math.isclose(ours, theirs, rel_tol=1e-5)
    return bool(ours == theirs)


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, float) else reprlib.repr(value)


def _with_interleaving(preset: Preset, run: RunSettings, config: Config) -> Preset:
    """The preset moves rotary pairs that lie side by side to where the model has them."""
    interleaves = run.values.get("rotary_interleaved")
    if type(interleaves) is not bool or not (
        config.get("model_type") in MODEL_TYPES or "interleaved" in preset.options
    ):
        return preset  # a model of another type may have its pairs side by side too
    model, _ = computation_of(config, _KEYS)
    if model["rope_interleave"] or not model.get("head_dim"):
        return preset
    rows = int(model["head_dim"] * (model["partial_rotary_factor"] or 1)) if interleaves else 0
    if preset.options.get("interleaved", rows) != rows:
        raise FormatError(f"the settings in {run.place} mean interleaved={rows}, which `{preset}` contradicts")
    return replace(preset, options={**preset.options, "interleaved": rows})


def _with_padding(preset: Preset, run: RunSettings, vocabulary: Any) -> Preset:
    """Rows of the embedding beyond the config's vocabulary are cut off, so the run must have taken them for padding."""
    tokens, rows = run.values.get("vocab_size"), run.values.get(EMBEDDING_ROWS)
    if not isinstance(vocabulary, int) or "vocab" in preset.options:
        return preset
    said = f"the config's `vocab_size` is {vocabulary}"
    if tokens is not None and tokens > vocabulary:
        message = f"{run.place} records a vocabulary of {tokens} (`vocab_size`), and {said}"
        raise FormatError(message, help=f"give a config whose `vocab_size` is {tokens}")
    if rows is None:
        return preset
    if rows < vocabulary:
        message = f"the embedding in {run.place} has {rows} rows, and {said}"
        raise FormatError(message, help=f"give a config whose `vocab_size` is {tokens or rows}")
    padded = replace(preset, options={**preset.options, "vocab": rows // int(str(preset.options.get("tp", 1)))})
    divisor = run.values.get("make_vocab_size_divisible_by") or _DEFAULT_DIVISOR
    padded_rows = vocabulary + -vocabulary % (divisor * run.values["tensor_model_parallel_size"])
    if tokens is None and rows not in (vocabulary, padded_rows):
        stated = option("from_", str(padded))
        raise FormatError(
            f"the embedding in {run.place} has {rows} rows, and {said}, which the run would pad to {padded_rows}",
            help=f"if the vocabulary has grown, give a config with its size; if it is padding, {stated}",
        )
    return padded
