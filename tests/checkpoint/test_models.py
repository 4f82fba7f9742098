"""Presets, file names, and the files that travel with the weights."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from affinec.ir.dtypes import DType
from affinec.layouts.presets.specs import config_tensors
from tests.checkpoint.models import LLAMA as CONFIG
from tests.checkpoint.support import assert_file, bits_of, run

SIDECARS = ("generation_config.json", "tokenizer.json", "tokenizer.model", "additional_chat_templates/tools.jinja")


@pytest.fixture
def model(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {name: torch.randn(shape, generator=generator) for name, (_, shape) in config_tensors(CONFIG).items()}
    (tmp_path / "hf" / "additional_chat_templates").mkdir(parents=True)
    save_file(tensors, tmp_path / "hf" / "model.safetensors")
    (tmp_path / "hf" / "config.json").write_text(json.dumps(CONFIG))
    for name in (*SIDECARS, "pytorch_model.bin", "code.py"):
        (tmp_path / "hf" / name).write_text(name)
    return tensors


def chain(folder, *steps):
    """Converts `hf` through the steps, each of which is the options of one command."""
    last = folder / "hf"
    for number, step in enumerate(steps):
        assert run("convert", last, folder / str(number), *step.split()) == 0
        last = folder / str(number)
    return last


def test_a_chain_needs_no_from_and_carries_the_other_files(model, tmp_path):
    last = chain(tmp_path, "--to megatron:tp=2,pp=2", "--to zero:stage=2,dp=3", "--to vllm:tp=4", "--to hf")
    assert_file(last / "model.safetensors", {name: (DType.f32, bits_of(t)) for name, t in model.items()})
    for name in ("config.json", *SIDECARS):
        assert (last / name).read_bytes() == (tmp_path / "hf" / name).read_bytes()
    assert not {"pytorch_model.bin", "code.py"} & set(os.listdir(last))
    assert json.loads((tmp_path / "2" / "affinec.json").read_text())["preset"] == "vllm:tp=4"


def test_a_model_with_its_own_code_keeps_it(model, tmp_path):
    (tmp_path / "hf" / "config.json").write_text(json.dumps(CONFIG | {"auto_map": {"AutoModel": "code.Model"}}))
    assert (chain(tmp_path, "--to fsdp:dp=2") / "code.py").read_text() == "code.py"


def test_a_cast_lasts_and_corrects_the_config(model, tmp_path):
    last = chain(tmp_path, "--to fsdp:dp=3 --dtype bf16", "--to hf")
    assert_file(last / "model.safetensors", {name: (DType.bf16, bits_of(t.bfloat16())) for name, t in model.items()})
    assert json.loads((last / "config.json").read_text()) == CONFIG | {"torch_dtype": "bfloat16"}


def test_a_config_from_windows_is_written_as_transformers_reads_it(model, tmp_path):
    (tmp_path / "hf" / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    assert json.loads((chain(tmp_path, "--to vllm:tp=2") / "config.json").read_text("utf-8")) == CONFIG


def test_large_models_are_written_in_parts_with_an_index(model, tmp_path):
    last = chain(tmp_path, "--to hf --max-file-size 1000")
    index = json.loads((last / "model.safetensors.index.json").read_text())
    files = sorted(set(index["weight_map"].values()))
    assert len(files) > 3
    assert files == [f"model-{n + 1:05}-of-{len(files):05}.safetensors" for n in range(len(files))]
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in model.values())
    assert index["weight_map"].keys() == model.keys()
    for file in files:
        assert sum(t.nbytes for t in load_file(last / file).values()) <= 1000
        mine = (name for name, home in index["weight_map"].items() if home == file)
        assert_file(last / file, {name: (DType.f32, bits_of(model[name])) for name in mine})


def test_vllm_names_are_written_and_read_back_with_no_manifest(model, tmp_path):
    parts = chain(tmp_path, "--to vllm:tp=2 --file-names vllm --max-file-size 1500 --dtype f16")
    assert {f"model-rank-{r}-part-{p}.safetensors" for r in (0, 1) for p in (0, 1)} < set(os.listdir(parts))
    (parts / "affinec.json").unlink()
    shutil.move(parts / "config.json", tmp_path / "elsewhere.json")
    command = "convert", parts, tmp_path / "back", "--to", "hf"
    assert "--from" in run(*command)
    assert "--config" in run(*command, "--from", "vllm:tp=2")
    assert run(*command, "--from", "vllm:tp=2", "--config", tmp_path / "elsewhere.json") == 0
    assert_file(tmp_path / "back" / "model.safetensors", {n: (DType.f16, bits_of(t.half())) for n, t in model.items()})
    assert (tmp_path / "back" / "config.json").exists()


def test_from_must_not_contradict_the_manifest(model, tmp_path):
    last = chain(tmp_path, "--to fsdp:dp=2,replicas=2")
    assert run("checksum", last, "--from", "fsdp:replicas=2,dp=2,tp=1") == 0
    assert "error[A400]" in run("checksum", last, "--from", "fsdp:dp=4")


def test_an_unknown_tensor_is_never_dropped(model, tmp_path):
    save_file(model | {"model.surprise": torch.ones(3)}, tmp_path / "hf" / "model.safetensors")
    assert "model.surprise" in run("convert", tmp_path / "hf", tmp_path / "out", "--to", "megatron:tp=2")
    assert not (tmp_path / "out").exists()
