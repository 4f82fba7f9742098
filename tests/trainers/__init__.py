"""Has today's trainers write the tiny runs in tests/fixtures/trainers/. `make trainer-fixtures` runs each module.

A run's folder also gets `logits.npy`: what the trainer's own model computed from TOKENS.
"""

import shutil
from pathlib import Path

import numpy as np
import torch

FIXTURES = Path(__file__).parents[1] / "fixtures" / "trainers"
TOKENS = torch.arange(1, 25, 2)

SIZES = {
    "vocab_size": 30,
    "hidden_size": 16,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 4, "norm_topk_prob": True}
CONFIGS = {
    "megatron-0.21-torch_dist": {"model_type": "qwen3", **SIZES, "rope_theta": 500, "rms_norm_eps": 1e-3},
    "megatron-0.21-mp_rank": {"model_type": "mixtral", **SIZES, "rope_theta": 10000, "num_local_experts": 3},
    "torchtitan-0.3-llama": {"model_type": "llama", **SIZES, "rms_norm_eps": 1e-5},
    "torchtitan-0.4-llama": {"model_type": "llama", **SIZES, "rms_norm_eps": 1e-5},
    "torchtitan-0.3-qwen3_moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS},
    "torchtitan-0.4-qwen3_moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS},
    "verl-0.9-megatron": {"model_type": "qwen3", **SIZES, "rms_norm_eps": 1e-3},
    "verl-0.9": None,  # it saves its own
}


def fresh_folder(name):
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    (FIXTURES / name).mkdir(parents=True)
    return FIXTURES / name


def randomized(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(1 if parameter.ndim == 1 else 0, 0.3)
    return model.eval()


def save_logits(folder, logits):
    np.save(folder / "logits.npy", logits.detach().reshape(len(TOKENS), -1).numpy())
