"""Weights against their config, and replicas against each other."""

import json
import subprocess
import sys

import pytest
import torch

import affinec
from tests.checkpoint.models import (
    EMBEDDING,
    HEAD,
    LLAMA,
    TIED,
    assert_equal,
    config_dict,
    dcp_folder,
    hf_folder,
    ranks_in,
    weights_of,
)
from tests.checkpoint.support import run, save_ranks
from tests.layouts.presets import slicing
from tests.model.tiny_models import tiny

pytestmark = pytest.mark.usefixtures("quick_disk")

UP = "model.layers.1.mlp.up_proj.weight"

FAULTS = {
    "missing": (lambda w: {n: t for n, t in w.items() if n != UP}, f"missing: `{UP}`"),
    "no head": (lambda w: {n: t for n, t in w.items() if n != HEAD}, f"missing: `{HEAD}`"),
    "empty": (lambda w: w | {UP: torch.zeros(0)}, f"without gathering it: `{UP}` is [0], not [12, 8]"),
    "transposed": (lambda w: w | {UP: w[UP].T}, f"transposed: `{UP}`"),
    "one rank": (lambda w: {n: t.chunk(2)[0] for n, t in w.items()}, f"one rank's share would be: `{EMBEDDING}`"),
    "foreign": (
        lambda w: {n.replace("mlp.up_proj", "w3"): t for n, t in w.items()},
        "have: `model.layers.0.w3.weight`",
    ),
    "deeper": (lambda w: w | {UP.replace(".1.", ".2."): w[UP]}, "beyond the last layer or expert: `model.layers.2."),
}


@pytest.mark.parametrize(("damage", "words"), FAULTS.values(), ids=FAULTS)
def test_a_mismatch_is_an_error_for_every_target(damage, words, tmp_path, capsys):
    tensors = damage(weights_of(LLAMA))
    files, trained = hf_folder(tmp_path / "in", LLAMA, tensors), dcp_folder(tmp_path / "dcp", LLAMA, tensors)
    for source, to in [*((files, to) for to in ("hf", "vllm:tp=2", "fsdp:dp=2", "zero:dp=2", "dcp")), (trained, "hf")]:
        assert words in run("convert", source, tmp_path / "out", "--to", to)
        assert not (tmp_path / "out").exists()
    for source in (files, trained):
        assert run("convert", source, tmp_path / "out", "--to", "hf", "--allow-mismatch", "--force") == 0
        said = capsys.readouterr().err
        assert "warning: " in said and words in said
        assert_equal(ranks_in(tmp_path / "out"), [tensors])


def test_sound_weights_convert_in_silence_and_with_no_transformers(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    weights = weights_of(LLAMA)
    done = affinec.convert(hf_folder(tmp_path / "in", LLAMA, weights), tmp_path / "out", to="vllm:tp=2")
    assert capsys.readouterr().err == ""
    assert done.files == sorted((tmp_path / "out").glob("*.safetensors"))
    assert_equal(ranks_in(tmp_path / "out"), slicing.vllm(LLAMA, weights, tp=2))
    with pytest.raises(affinec.FormatError, match=f"missing: `{EMBEDDING}`"):
        affinec.convert(hf_folder(tmp_path / "in", LLAMA, {UP: weights[UP]}), tmp_path / "no", to="fsdp")
    affinec.convert(tmp_path / "in", tmp_path / "unknown", to="fsdp", config={"model_type": "gpt2"})
    assert "not checked against their config, because transformers is not installed" in capsys.readouterr().err


def test_a_surplus_tensor_is_copied_with_a_warning_or_left_behind_on_request(tmp_path, capsys):
    weights = weights_of(LLAMA)
    source = hf_folder(tmp_path / "in", LLAMA, weights | {"v_head.weight": torch.ones(1, 8)})
    assert run("convert", source, tmp_path / "fsdp", "--to", "fsdp") == 0
    assert "surplus: `v_head.weight`" in capsys.readouterr().err
    assert "v_head.weight" in ranks_in(tmp_path / "fsdp")[0]
    command = "convert", source, tmp_path / "out", "--to", "vllm"
    assert "--ignore 'v_head.weight'" in run(*command)
    assert "did you mean `v_head.weight`" in run(*command, "--ignore", "v_head.weigth")
    assert run(*command, "--ignore", "v_head.*") == 0
    assert_equal(ranks_in(tmp_path / "out"), slicing.vllm(LLAMA, weights))
    assert json.loads((tmp_path / "out" / "affinec.json").read_text())["left_out"] == ["v_head.weight"]


def test_transposed_stacks_of_experts_are_refused(tmp_path):
    model = tiny("qwen3_moe")
    tensors = {name: t.mT if t.ndim == 3 else t for name, t in model.state_dict().items()}
    said = run(
        "convert", hf_folder(tmp_path / "in", config_dict(model), tensors), tmp_path / "out", "--to", "vllm:tp=2"
    )
    assert "error[A400]" in said and "stored in `model.layers.0.mlp.experts.down_proj`" in said


def test_another_architecture_is_checked_by_transformers_in_a_child(tmp_path):
    model = tiny("gpt_neox")
    tensors = {name: t for name, t in model.state_dict().items() if "final_layer_norm.bias" not in name}
    source = hf_folder(tmp_path / "in", config_dict(model), tensors)
    script = "import sys; sys.modules['torch'] = None; from affinec.cli import main; main()"
    arguments = "convert", source, tmp_path / "out", "--to", "fsdp", "--allow-mismatch"
    said = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True).stderr
    assert "GPTNeoXForCausalLM in the config\n  missing: `gpt_neox.final_layer_norm.bias`\n" in said
    assert_equal(ranks_in(tmp_path / "out"), [tensors])


def test_a_model_with_its_own_code_may_have_other_tensors(tmp_path, capsys):
    config = LLAMA | {"auto_map": {"AutoModel": "code.Model"}}
    command = "convert", hf_folder(tmp_path / "in", config, {"w": torch.ones(2)}), tmp_path / "out", "--to=fsdp"
    assert "it has code of its own" in run(*command)
    assert run(*command, "--allow-mismatch") == 0
    assert "warning: " in capsys.readouterr().err


def test_a_spec_that_writes_hugging_face_files_is_checked_too(tmp_path, capsys):
    (tmp_path / "spec").write_text(
        "tensor w : f32[2]\nlayout a on mesh(r = 1) { w = w }\nlayout b on mesh(r = 1) { x = w }\nreshard a -> b"
    )
    command = "convert", hf_folder(tmp_path / "in", LLAMA, {"w": torch.ones(2)}), "--spec", tmp_path / "spec"
    assert run(*command, tmp_path / "own") == 0
    assert "warning" not in capsys.readouterr().err
    assert f"missing: `{EMBEDDING}`" in run(*command, tmp_path / "out", "--file-names", "hf")
    assert run(*command, tmp_path / "out", "--file-names", "hf", "--allow-mismatch") == 0


def test_replicas_that_differ_are_refused_or_reported(job, capsys):
    job.oracle.source[1]["b"][1][3] ^= 1
    save_ranks(job.input, job.oracle.source)
    words = "replicas of `b` differ: `b` on rank 0 and `b` on rank 1"
    assert words in job.run()
    assert not job.out.exists()
    assert job.run("--allow-mismatch") == 0
    assert words in capsys.readouterr().err


def test_the_two_stages_of_a_tied_embedding_are_replicas(tmp_path):
    first, last = slicing.megatron(TIED, weights_of(TIED), pp=2)
    last["output_layer.weight"] = last["output_layer.weight"] + 1
    hf_folder(tmp_path / "in", TIED, first, "rank-00000.safetensors")
    hf_folder(tmp_path / "in", TIED, last, "rank-00001.safetensors")
    said = run("convert", tmp_path / "in", tmp_path / "out", "--from", "megatron:pp=2", "--to", "hf")
    assert f"replicas of `{EMBEDDING}` differ" in said


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({}, "either `spec` or `to`"),
        ({"to": 4}, "`to` must be a string"),
        ({"to": "hf", "memory": "lots"}, "is not a size"),
        ({"to": "hf", "ignore": [1]}, "a pattern of `ignore`"),
        ({"to": "hf", "keep_dtype": "*"}, "`keep_dtype` is for `dtype`"),
        ({"to": "hf", "params": {"N": 1}}, "`params` is for `spec`"),
    ],
)
def test_wrong_keywords_are_named(keywords, words, tmp_path):
    with pytest.raises(affinec.AffinecError, match=words):
        affinec.convert(hf_folder(tmp_path / "in", None, {"w": torch.ones(1)}), tmp_path / "out", **keywords)
