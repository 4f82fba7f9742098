"""The presets against the real vLLM and Megatron-Core, on 4 processes. All cases of a framework share those."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import affinec
from affinec.layouts.presets.specs import Preset
from tests.layouts.presets.zoo import forms, reshard, with_prediction_layer

FP8 = "block_rows=2,block_columns=2"
CASES = {
    "vllm": {
        "llama": ["tp=4", "tp=2,pp=2"],
        "mistral": ["tp=4"],
        "granite": ["tp=2,pp=2,family=llama"],  # it has no family, and this is what the error advises
        "qwen2": ["tp=2,pp=2"],
        "qwen3": ["tp=4", "tp=2,pp=2"],
        "qwen3_moe": ["tp=4", "tp=4,ep=4", "tp=2,pp=2,ep=2", "tp=2,ep=4"],
        "qwen2_moe": ["tp=4", "tp=2,pp=2,ep=2", "tp=2,ep=4"],
        "mixtral": ["tp=4", "tp=2,pp=2,ep=2"],
        "deepseek_v3": ["tp=4", "tp=2,pp=2,ep=2", "tp=2,ep=4"],
        "deepseek_v3/no_q_rank": ["tp=4"],
        "glm4_moe": ["tp=4", "tp=2,pp=2,ep=2", "tp=2,ep=4"],
        "gpt_oss": ["tp=2,pp=2", "tp=2,ep=4"],
        "gemma3_text": ["tp=2,pp=2"],
        "gemma3": ["tp=4"],
        "gemma3/pooling_head": ["tp=2,pp=2"],
        "qwen3_vl": ["tp=4", "tp=2,pp=2"],
        "glm_moe_dsa": ["pp=4", "tp=2,pp=2", "tp=2,ep=4", f"tp=2,pp=2,{FP8}"],
        "glm_moe_dsa/shared_indexers": ["tp=4,ep=4"],
        "qwen3_5_text": ["tp=2,pp=2"],
        "qwen3_5_moe_text": ["tp=4"],
        "qwen3_5": ["pp=4", "tp=4"],
        "qwen3_5_moe": ["tp=2,pp=2,ep=2", "tp=2,ep=4", f"tp=2,pp=2,{FP8}"],
        "gemma4_text": ["tp=2,pp=2"],
        "gemma4": ["pp=4", "tp=2,pp=2", "tp=2,ep=4", f"tp=2,pp=2,{FP8}"],
        "gemma4/small": ["tp=4"],
    },
    "megatron": {
        "llama": ["tp=4", "tp=2,pp=2,vpp=2"],
        "mistral": ["tp=2,dp=2"],
        "qwen2": ["tp=2,pp=2"],
        "qwen3": ["tp=4", "tp=2,pp=2,first=1"],
        "qwen3_moe": ["ep=2,pp=2", "ep=2,etp=2"],
        "qwen2_moe": ["tp=2,ep=2"],
        "mixtral": ["tp=2,pp=2"],
        "deepseek_v3": ["tp=4", "tp=2,pp=2,ep=2,etp=1,mtp=1"],
        "deepseek_v3/no_q_rank": ["tp=2,ep=2"],
        "glm4_moe": ["tp=2,ep=2,mtp=1"],
        "gpt_oss": ["tp=2,ep=4,etp=1"],
    },
}
AS_INSTALLED = {"vllm": "routed=1,dtype=bf16", "megatron": "te=0"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}


def write_fp8_case(files, preset, folder):
    """vLLM loads the model as `hf` quantizes it, and the preset cuts those files."""
    affinec.convert(files.folder, folder, f"hf:dtype=bf16,{FP8}")
    for rank, file in enumerate(affinec.convert(folder, folder / "shards", preset.replace(",dtype=bf16", "")).files):
        file.rename(folder / f"shards-{rank}.safetensors")
    (folder / "options.json").write_text(json.dumps(Preset.parse(preset).options))


def write_case(framework, model, files, options, folder):
    preset = f"{framework}:{options},{AS_INSTALLED[framework]}"
    if FP8 in options:
        return write_fp8_case(files, preset, folder)
    if "mtp" in options or (framework == "vllm" and "n_routed_experts" in files.config):
        files = with_prediction_layer(files)
    folder.mkdir()
    # vLLM reads the count of prediction layers under the name that published configs give it.
    (folder / "config.json").write_text(json.dumps({"num_nextn_predict_layers": 1} | files.config))
    save_file(files.weights, folder / "model.safetensors")
    if framework == "megatron":
        tokens = torch.arange(0, 75, 5)
        reference = {"tokens": tokens, "logits": model(tokens[None]).logits[0].detach()}
        save_file(reference, folder / "reference.safetensors")
    for rank, held in reshard(files.config, {0: files.weights}, "hf", preset, forms(files.weights)).items():
        save_file(held, folder / f"shards-{rank}.safetensors")
    (folder / "options.json").write_text(json.dumps(Preset.parse(preset).options))


def cases_of(framework):
    return [(kind, options) for kind, cases in CASES[framework].items() for options in cases]


def verdicts(framework, saved, root):
    """What each rank says of each case."""
    folders = {case: root / str(number) for number, case in enumerate(cases_of(framework))}
    for (kind, options), folder in folders.items():
        write_case(framework, *saved(kind), options, folder)
    module = f"tests.frameworks.presets_in_{framework}"
    subprocess.run([sys.executable, "-m", module, *folders.values()], env=os.environ | LOOPBACK, check=False)
    return {case: [path.read_text() for path in folder.glob("verdict-*")] for case, folder in folders.items()}


@pytest.fixture(scope="module")
def in_vllm(saved, tmp_path_factory):
    return verdicts("vllm", saved, tmp_path_factory.mktemp("vllm"))


@pytest.fixture(scope="module")
def in_megatron(saved, tmp_path_factory):
    return verdicts("megatron", saved, tmp_path_factory.mktemp("megatron"))


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "options"), cases_of("vllm"))
def test_vllm_loads_the_buffers_of_the_preset(in_vllm, kind, options):
    assert in_vllm[kind, options] == ["agrees"] * 4


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "options"), cases_of("megatron"))
def test_megatron_computes_the_logits_of_transformers_from_them(in_megatron, kind, options):
    assert in_megatron[kind, options] == ["agrees"] * 4
