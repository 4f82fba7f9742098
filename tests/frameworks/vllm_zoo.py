"""Tiny models of transformers, in sizes that vLLM can split in two."""

import copy

import torch
import transformers
from safetensors.torch import load_file, save_file

TEXT = {
    "vocab_size": 100,
    "hidden_size": 128,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
PLAIN = {key: value for key, value in TEXT.items() if key not in ("head_dim", "num_key_value_heads")}
MOE = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 32, "linear_value_head_dim": 32}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
VISION = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2, "vision_use_head": False}


def with_sections(*sections, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), "mrope_interleaved": True}
    return {"rope_parameters": rope | more}


CONFIGS = {
    "llama": TEXT | {"tie_word_embeddings": True, "attention_bias": True},
    "mistral": TEXT | {"num_key_value_heads": 1},
    "mixtral": TEXT | {"num_local_experts": 4},
    "qwen2": TEXT,
    "qwen2_moe": TEXT | MOE | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3": TEXT,
    "qwen3_moe": TEXT | MOE | {"num_experts": 4},
    # No padded vocabulary, for the test with dummy weights: an update leaves padding as it is.
    "qwen3_next": TEXT | MOE | LINEAR | {"vocab_size": 128, "num_experts": 4, "shared_expert_intermediate_size": 16},
    "qwen3_vl": {"text_config": TEXT | with_sections(6, 5, 5), "vision_config": QWEN_VISION},
    "qwen3_vl_moe": {
        "text_config": TEXT | MOE | with_sections(6, 5, 5) | {"num_experts": 4, "norm_topk_prob": True},
        "vision_config": QWEN_VISION,
    },
    "qwen3_5": {
        "text_config": TEXT | LINEAR | with_sections(2, 1, 1, partial_rotary_factor=0.25),
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": []},
    },
    "deepseek_v3": PLAIN | ROUTED | LATENT | {"num_key_value_heads": 4, "topk_method": "noaux_tc"},
    "gpt_oss": TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "glm4": TEXT,
    "glm4_moe": TEXT | ROUTED,
    "gemma": TEXT,
    "gemma2": TEXT,
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma3_text": TEXT,
    "granite": TEXT,
    "granitemoe": TEXT | {"num_local_experts": 4},
    "olmoe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2},
    "phi": TEXT,
    "phi3": TEXT,
    "cohere": TEXT,
    "stablelm": TEXT,
    "gpt2": PLAIN,
    "gpt_neox": PLAIN,
    "opt": PLAIN | {"ffn_dim": 48},
    "bloom": PLAIN,
    "falcon": PLAIN | {"multi_query": True},
}


def tiny_model(kind, seed, **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]) | changes)
    sees = "vision_config" in CONFIGS[kind]
    model = (transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM).from_config(
        config
    )
    randomize(model, seed)
    return model


def randomize(model, seed):
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.2)


def save_as_its_makers_did(model, folder):
    """Two of the published checkpoints differ from what `save_pretrained` writes today."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    if model.config.model_type == "gemma3":
        tensors = {name.replace("vision_tower.", "vision_tower.vision_model."): x for name, x in tensors.items()}
    if model.config.model_type == "qwen3_vl_moe":
        tensors = {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors")


def save_with_prediction_layer(folder, seed):
    """A GLM-4-MoE of two layers, with a third that predicts a further token. Returns the tensors in its file."""
    model = tiny_model("glm4_moe", seed, num_hidden_layers=3)
    model.save_pretrained(folder)
    tensors, width = load_file(folder / "model.safetensors"), model.config.hidden_size
    own = {"enorm": (width,), "hnorm": (width,), "shared_head.norm": (width,), "eh_proj": (width, 2 * width)}
    tensors |= {f"model.layers.2.{name}.weight": torch.randn(shape) for name, shape in own.items()}
    for name, original in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
        tensors[f"model.layers.2.{name}.weight"] = tensors[f"{original}.weight"].clone()
    save_file(tensors, folder / "model.safetensors")
    model.config.update({"num_hidden_layers": 2, "num_nextn_predict_layers": 1})
    model.config.save_pretrained(folder)
    return tensors
