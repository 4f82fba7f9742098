"""Tiny models of transformers, in which no two weights are alike."""

import copy

import torch
import transformers

TEXT = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MOE = {"moe_intermediate_size": 6, "num_experts_per_tok": 2}
ROUTED = MOE | {"n_routed_experts": 12, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 2, "v_head_dim": 2}
LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "layer_types": ["linear_attention", "full_attention"]}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 2}

CONFIGS = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "deepseek_v3": TEXT | ROUTED | LATENT | {"num_key_value_heads": 4},
    "gpt_oss": TEXT | {"num_local_experts": 3, "num_experts_per_tok": 2},
    "glm4_moe": TEXT | ROUTED,
    "mixtral": TEXT | {"num_local_experts": 3},
    "qwen2_moe": TEXT | MOE | {"num_experts": 3, "shared_expert_intermediate_size": 8},
    "qwen3_moe": TEXT | MOE | {"num_experts": 3},
    "gpt_neox": TEXT,
    "granitemoe": TEXT | {"num_local_experts": 3},
    "gemma3": {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 4},
    "llava": {"text_config": TEXT | {"model_type": "llama"}, "vision_config": VISION},
    "qwen3_vl": {"text_config": TEXT, "vision_config": QWEN_VISION},
    "qwen3_vl_moe": {"text_config": TEXT | MOE | {"num_experts": 3}, "vision_config": QWEN_VISION},
    "qwen3_5": {"text_config": TEXT | LINEAR, "vision_config": QWEN_VISION},
    "qwen3_5_moe": {
        "text_config": TEXT | LINEAR | MOE | {"num_experts": 3, "shared_expert_intermediate_size": 8},
        "vision_config": QWEN_VISION,
    },
}


def tiny(kind, seed=0, **changes):
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(CONFIGS[kind]) | changes)
    auto = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    torch.manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.2)
    return model
