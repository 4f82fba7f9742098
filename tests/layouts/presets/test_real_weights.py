"""The real SmolLM2 and GPT-2, through the command line and the examples."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import affinec
from examples.smollm2 import sliced_by_hand
from examples.tp_forward import logits
from tests.layouts.presets.slicing import assert_same, padded, sliced
from tests.layouts.presets.zoo import command, download, reshard

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture
def scratch(tmp_path):
    """pytest would keep these gigabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def rank_files(folder):
    return {rank: load_file(path) for rank, path in enumerate(sorted(folder.glob("rank-*.safetensors")))}


def run_example(name, *arguments):
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None
    done = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True, env=loopback)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_smollm2_goes_through_every_preset_and_back(smollm2, scratch):
    folder, config, weights = smollm2
    for step, preset in enumerate(["megatron:tp=3,pp=2", "fsdp:dp=7", "vllm:tp=3"]):
        command("convert", folder, scratch / str(step), "--to", preset)
        folder = scratch / str(step)
        assert_same(rank_files(folder), sliced(config, weights, preset))
    command("convert", folder, scratch / "hf", "--to", "hf")
    assert_same({0: load_file(scratch / "hf/model.safetensors")}, {0: weights})


def test_a_forward_pass_from_smollm2s_vllm_shards_matches_transformers(smollm2):
    from transformers import AutoModelForCausalLM

    folder, config, weights = smollm2
    tokens = torch.arange(100, 49152, 4000)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens[None]).logits[0]
        actual = logits(config, reshard(config, {0: weights}, "hf", "vllm:tp=3"), 3, tokens)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


def test_the_smollm2_example_equals_plain_slicing(smollm2):
    assert run_example("smollm2.py").count("its 182 shards equal plain torch slicing") == 3


def test_convert_runs_the_smollm2_spec_on_the_models_files_and_on_fsdp_files(smollm2, scratch):
    folder, _, weights = smollm2
    expected = {rank: sliced_by_hand(weights, rank) for rank in range(3)}
    command("convert", folder, scratch / "direct", "--spec", EXAMPLES / "smollm2.shard", "-D", "DP=1")
    assert_same(rank_files(scratch / "direct"), expected)
    command("convert", folder, scratch / "fsdp", "--to", "fsdp:dp=4")
    command("convert", scratch / "fsdp", scratch / "tp", "--spec", EXAMPLES / "smollm2.shard")
    assert_same(rank_files(scratch / "tp"), expected)


def test_the_server_follows_the_trainer_after_each_step(smollm2):
    output = run_example("train_and_sync.py", "2")
    trainer, server = (list(map(float, re.findall(rf"{job} loss ([\d.]+)", output))) for job in ("trainer", "server"))
    assert len(trainer) == 2
    assert trainer[0] - trainer[1] > 0.2, "stale weights would go unnoticed"
    assert server == pytest.approx(trainer, abs=0.002)


def test_gpt2_is_transposed_and_cut_by_heads(scratch):
    folder, _, weights = download("openai-community/gpt2")
    command("convert", folder, scratch / "out", "--spec", EXAMPLES / "gpt2.shard", "-D", "TP=3")

    def shard(name, x, rank):
        x = x.t() if ".c_" in name else x
        if "c_attn" in name:
            return torch.cat([part.chunk(3)[rank] for part in x.chunk(3)])
        if "c_fc" in name or name == "wte.weight":
            return padded(x, 192).chunk(3)[rank]
        return x.chunk(3, 1)[rank] if "c_proj.weight" in name else x

    for rank, held in rank_files(scratch / "out").items():
        assert_same({0: held}, {0: {n: shard(n, x, rank) for n, x in weights.items() if not n.endswith(".attn.bias")}})
    assert rank == 2


@pytest.mark.parametrize(
    ("name", "parameters", "processes"),
    [("llama_405b.shard", 405_853_388_800, (1024, 512)), ("qwen3_235b.shard", 235_093_634_560, (256, 128))],
)
def test_the_cluster_examples_are_the_whole_models_and_check(name, parameters, processes):
    spec = affinec.load(EXAMPLES / name)
    assert sum(tensor.numel for tensor in spec.source.tensors.values()) == parameters
    assert (spec.source.size, spec.target.size) == processes
    assert not set(spec.source.processes) & set(spec.target.processes)
    assert affinec.plan_transfers(spec.source, spec.target).batches


def test_the_deepseek_example_is_the_whole_model_and_checks():
    spec = affinec.load(EXAMPLES / "deepseek_v3.shard", {"n_routed_experts": 32})  # all 256 take seconds more
    expert = 3 * 7168 * 2048 + 7168 + 1  # with its row of the router, and its bias there
    parameters, router_biases = 671_026_404_352, 58 * 256
    assert sum(t.numel for t in spec.source.tensors.values()) == parameters + router_biases - 58 * 224 * expert
    assert (spec.source.processes, spec.target.processes) == (tuple(range(512)), tuple(range(512, 1024)))
    assert affinec.plan_transfers(spec.source, spec.target).batches
