"""Each kind of Megatron's settings, judged by its own logits: see settings_in_megatron.py."""

import json

import pytest
import torch

from tests.frameworks.test_formats import run_module

_LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e5, "factor": 4.0, "low_freq_factor": 1, "high_freq_factor": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096}

CASES = {
    # The key that a refusal must name, or a word on a run that converts: a kind of model, and the changes to the run
    # and to the config.
    "interleaved, with biases": ("llama", {"rotary_interleaved": True}, {}),
    "interleaved, in half of a head with norms": ("glm4_moe", {"rotary_interleaved": True}, {}),
    "gpt_oss as it is": ("gpt_oss", {}, {}),
    "rope_theta": ("llama", {"rotary_base": 50}, {"rope_parameters": {"rope_type": "default", "rope_theta": 50}}),
    "partial_rotary_factor": ("glm4_moe", {"rotary_percent": 0.25}, {"partial_rotary_factor": 0.25}),
    "rope_type": (
        "qwen3",
        {"rotary_base": 1e5, "rope_scaling": True, "rope_scaling_factor": 4},
        {"rope_parameters": _LLAMA3 | {"original_max_position_embeddings": 8192}},
    ),
    "mscale_all_dim": (
        "deepseek_v3",
        {"rope_type": "yarn", "rotary_scaling_factor": 40, "mscale": 0.7, "mscale_all_dim": 1},
        {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1}},
    ),
    "num_attention_heads": (
        "qwen2",
        {"num_attention_heads": 2, "num_query_groups": 1, "kv_channels": 20},
        {"num_attention_heads": 2, "num_key_value_heads": 1},
    ),
    "rms_norm_eps": ("qwen3", {"layernorm_epsilon": 0.01}, {"rms_norm_eps": 0.01}),
    "hidden_act": ("llama", {"activation_func": torch.nn.functional.gelu}, {"hidden_act": "gelu"}),
    "sliding_window": ("mixtral", {"window_size": (3, 0)}, {"sliding_window": 4}),
    "num_experts_per_tok": ("mixtral", {"moe_router_topk": 3}, {"num_experts_per_tok": 3}),
    "norm_topk_prob": ("qwen3_moe", {"moe_router_pre_softmax": True}, {"norm_topk_prob": False}),
    "routed_scaling_factor": ("glm4_moe", {"moe_router_topk_scaling_factor": None}, {"routed_scaling_factor": 1.0}),
    "n_group": ("glm4_moe", {"moe_router_num_groups": 4}, {"n_group": 4}),
}


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    run_module("settings_in_megatron", root := tmp_path_factory.mktemp("settings"))
    return json.loads((root / "verdicts.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_a_run_is_refused_by_name_or_gives_megatron_s_logits_from_files_and_live(verdicts, name):
    refusals, results = verdicts[name][:-2], verdicts[name][-2:]
    assert results == ["agrees"] * 2
    assert [f"`{name}` is " in text for text in refusals] == ([True] * 2 if CASES[name][2] else []), refusals
