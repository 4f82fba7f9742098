"""Tiny checkpoints in every scheme, for the tests of engines and loaders."""

import json

import torch
from safetensors.torch import load_file, save_file

import affinec
from tests.frameworks.vllm_zoo import randomize, tiny_model

SIZES = {"hidden_size": 256, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 256, "vocab_size": 128}  # no padded vocabulary, which an update leaves as it is
KINDS = {
    "llama": SIZES | {"num_hidden_layers": 1},
    "qwen3_moe": SIZES
    | {"moe_intermediate_size": 256, "num_experts": 2, "mlp_only_layers": [0], "num_hidden_layers": 3},
    "mixtral": SIZES | {"num_local_experts": 2, "num_hidden_layers": 1},
    "deepseek_v3": {"vocab_size": 128, "moe_intermediate_size": 256, "n_routed_experts": 2},
    "gpt_oss": SIZES | {"num_local_experts": 2, "intermediate_size": 192, "head_dim": 64},
}
ROUTED_EXPERTS_ONLY = {"keep_dtype": ["*self_attn*", "*shared_experts*", "*.0.mlp.*"]}
"""Of DeepSeek-V3, as in Kimi's checkpoints."""
STATIC_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


def save_quantized(model, folder, scheme, calibrated=False, **options):
    model.save_pretrained(plain := folder.with_name("plain"))
    if "keep_dtype" in options:  # which would keep f32
        affinec.convert(plain, plain := folder.with_name(f"{folder.name}-bf16"), "hf", dtype="bf16")
    affinec.convert(plain, folder, "hf", quantize=scheme, dtype="bf16", **options)
    if calibrated:
        calibrate(folder)


def saved_twice(folder, kind, scheme, **options):
    """Writes `initial` and `trained`. Returns a model in f32, with stacked experts, that has the latter's weights."""
    model = tiny_model(kind, seed=0, **KINDS[kind])
    options |= ROUTED_EXPERTS_ONLY if kind == "deepseek_v3" else {}
    save_quantized(model, folder / "initial", scheme, **options)
    randomize(model, seed=1)
    save_quantized(model, folder / "trained", scheme, **options)
    return model


def calibrate(folder):
    """Adds scales of activations and of the KV cache, always the same, as llm-compressor and ModelOpt name them."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    settings = config["quantization_config"]
    settings["kv_cache_scheme"], kind, shape = STATIC_FP8, "input_scale", [1]
    if settings["quant_method"] == "modelopt":
        settings["quant_algo"], shape = "NVFP4", []
    elif (group := settings["config_groups"]["group_0"])["weights"]["num_bits"] == 4:
        group["input_activations"], kind = group["weights"] | {"dynamic": "local"}, "input_global_scale"
    else:
        group["input_activations"] = STATIC_FP8
    modules = sorted(name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale"))
    for number, module in enumerate(modules):
        tensors[f"{module}.{kind}"] = torch.full(shape, 2.0 + number - module.endswith("up_proj"))  # as gate's
        if module.endswith(("k_proj", "v_proj")):
            owner = module.rpartition(".")[0] if shape else module
            tensors[f"{owner}.{module[-6]}_scale"] = torch.full(shape, 0.5 + number)
    (folder / "affinec.json").unlink()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
