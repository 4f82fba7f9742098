"""Small random models of each architecture, as transformers builds and saves them."""

import copy
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

import affinec
from affinec.cli import main
from affinec.ir.dtypes import as_dtype
from affinec.layouts.presets.specs import Preset, spec_text

_SIZES = {
    "vocab_size": 75,
    "hidden_size": 40,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
KINDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"head_dim": 6, "num_key_value_heads": 1},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True},
    "qwen3_moe": {
        "head_dim": 8,
        "num_experts": 6,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 12, "norm_topk_prob": True}
_BALANCED = _EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 2, "first_k_dense_replace": 1}
_BALANCED |= {"n_group": 2, "topk_group": 1, "routed_scaling_factor": 2.5}
_LATENT = _BALANCED | {"num_key_value_heads": 4, "q_lora_rank": 20, "kv_lora_rank": 28, "topk_method": "noaux_tc"}
_LATENT |= {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 14, "scoring_func": "sigmoid"}
_TOWER = {"hidden_size": 32, "intermediate_size": 28, "patch_size": 2}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 8, "vision_use_head": False}
_ROPE_IN_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 4, "out_hidden_size": 40}
_INDEXED = _LATENT | {"index_n_heads": 3, "index_head_dim": 128, "index_topk": 4}
_HYBRID = {"head_dim": 8, "full_attention_interval": 2, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_HYBRID |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
_HYBRID |= {"rope_parameters": _ROPE_IN_SECTIONS | {"partial_rotary_factor": 1.0}}
_HYBRID_EXPERTS = _HYBRID | _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 20}
_GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4_SPARSE = _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
_GEMMA4_SPARSE |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 12}
_GEMMA4_SMALL = _GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA4_SMALL |= {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 70}
_GEMMA4_TOWER = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 8}
_GEMMA4_TOWER |= {"position_embedding_size": 6}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 12}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [8, 3]}
FAMILIES = KINDS | {
    "qwen2_moe": _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 20, "mlp_only_layers": [1]},
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT,
    "deepseek_v3/no_q_rank": _LATENT | {"q_lora_rank": None},
    "glm4_moe": _BALANCED | {"head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "gemma3_text": {"head_dim": 8},
    "gemma3": {"text_config": _SIZES | {"head_dim": 8}, "vision_config": _SIGLIP, "mm_tokens_per_image": 4},
    "gemma3/pooling_head": {
        "text_config": _SIZES | {"head_dim": 8},
        "vision_config": _SIGLIP | {"vision_use_head": True},
        "mm_tokens_per_image": 4,
    },
    "qwen3_vl": {
        "text_config": _SIZES | {"head_dim": 8, "rope_parameters": _ROPE_IN_SECTIONS},
        "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    },
    "glm_moe_dsa": _INDEXED,
    "glm_moe_dsa/shared_indexers": _INDEXED | {"index_topk_freq": 2},
    "qwen3_5_text": _HYBRID | {"tie_word_embeddings": True},
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "qwen3_5": {"text_config": _SIZES | _HYBRID, "vision_config": _QWEN_TOWER},
    "qwen3_5_moe": {"text_config": _SIZES | _HYBRID_EXPERTS, "vision_config": _QWEN_TOWER},
    "gemma4_text": _GEMMA4 | {"hidden_size_per_layer_input": 0, "attention_bias": True, "tie_word_embeddings": False},
    "gemma4": {"text_config": _SIZES | _GEMMA4_SPARSE, "vision_config": _GEMMA4_TOWER | {"standardize": True}},
    "gemma4/small": {
        "text_config": _SIZES | _GEMMA4_SMALL,
        "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
        "audio_config": _GEMMA4_AUDIO,
    },
}
"""By `model_type`, and after a slash the name of a variant. `KINDS` are those that slicing.py can cut."""


class Saved(NamedTuple):
    folder: Path
    config: dict
    weights: dict


def random_model(kind, seed=0, **changes):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(seed)
    values = copy.deepcopy(FAMILIES.get(kind, {})) | changes
    auto, sizes = (AutoModelForImageTextToText, {}) if "text_config" in values else (AutoModelForCausalLM, _SIZES)
    model = auto.from_config(AutoConfig.for_model(kind.partition("/")[0], **sizes | values))
    for name, x in model.state_dict().items():  # transformers starts norms at 1 and biases at 0
        torch.nn.init.normal_(x, mean="norm" in name, std=0.2)
    return model.eval()


def read_saved(folder):
    folder = Path(folder)
    return Saved(folder, json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors"))


def save_as_published(model, folder):
    """transformers 5 leaves a part out of the names of Gemma 3's tower, which published files have and vLLM needs."""
    model.save_pretrained(folder)
    files = read_saved(folder)
    weights = {
        re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", n): x for n, x in files.weights.items()
    }
    if weights.keys() != files.weights.keys():
        (folder / "model.safetensors").unlink()
        save_file(weights, folder / "model.safetensors")
    return files._replace(weights=weights)


def with_prediction_layer(files):
    """The files of a DeepSeek-V3 or a GLM-4-MoE with a prediction layer, as published. transformers builds none."""
    torch.manual_seed(1)
    depth, hidden = files.config["num_hidden_layers"], files.config["hidden_size"]
    last = f"model.layers.{depth - 1}."
    shapes = {name.removeprefix(last): x.shape for name, x in files.weights.items() if name.startswith(last)}
    shapes |= {f"{name}.weight": [hidden] for name in ("enorm", "hnorm", "shared_head.norm")}
    layer = {name: torch.randn(shape) for name, shape in (shapes | {"eh_proj.weight": [hidden, 2 * hidden]}).items()}
    layer["embed_tokens.weight"] = files.weights["model.embed_tokens.weight"].clone()
    layer["shared_head.head.weight"] = files.weights["lm_head.weight"].clone()
    return files._replace(weights=files.weights | {f"model.layers.{depth}.{name}": x for name, x in layer.items()})


def download(name):
    from huggingface_hub import snapshot_download

    try:
        return read_saved(snapshot_download(name, allow_patterns=["config.json", "model.safetensors"]))
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def in_parameter_order(model, weights):
    """The weights of a file in the order of the model's memory, where the experts are stacked."""
    names = []
    for name, parameter in model.named_parameters():
        stem, _, kind = name.partition(".experts.")
        roles = {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.get(kind)
        names += (
            [f"{stem}.experts.{x}.{r}_proj.weight" for x in range(len(parameter)) for r in roles] if roles else [name]
        )
    assert sorted(names) == sorted(weights)
    return {name: weights[name] for name in names}


def forms(weights):
    return {name: (as_dtype(x.dtype), tuple(x.shape)) for name, x in weights.items()}


def reshard(config, shards, source, target, tensors=None, dtype=None):
    text = spec_text(config, Preset.parse(source), Preset.parse(target), tensors, dtype)
    return affinec.run_local(affinec.compile(affinec.parse(text)), shards)


def command(*arguments):
    """Runs the command line in this process. A failure raises SystemExit with its message."""
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        if stop.code:
            raise
