"""What a conversion and `load_into` say where the input or the result is not the model that a user would expect."""

import os
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import affinec
from tests.checkpoint.models import (
    EMBEDDING,
    HEAD,
    LLAMA,
    assert_equal,
    config_dict,
    dcp_folder,
    hf_folder,
    ranks_in,
    weights_of,
)
from tests.checkpoint.support import run
from tests.model.tiny_models import tiny

pytestmark = [pytest.mark.usefixtures("quick_disk"), pytest.mark.filterwarnings("ignore:torch.distributed is")]

UP = "model.layers.1.mlp.up_proj.weight"
LORA = {f"base_model.model.{UP.removesuffix('weight')}lora_{side}.weight": torch.ones(2, 2) for side in "AB"}


def with_adapter(folder):
    hf_folder(folder, None, LORA, "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    return folder


def test_weights_beside_an_adapter_are_no_adapter_even_with_no_config(tmp_path):
    affinec.convert(with_adapter(hf_folder(tmp_path / "in", None, weights_of(LLAMA))), tmp_path / "out", to="hf")
    assert "model.safetensors" in os.listdir(tmp_path / "out")


def test_an_adapter_is_named_before_anything_else_is_asked_for(tmp_path):
    source = with_adapter(tmp_path / "in")
    assert "is a PEFT adapter, and `vllm:tp=2` needs" in run("convert", source, tmp_path / "no", "--to", "vllm:tp=2")
    with pytest.raises(affinec.FormatError, match="is a PEFT adapter"):
        affinec.load_into(source, tiny("llama"))


def test_optimizer_state_is_not_taken_for_a_model(tmp_path, capsys):
    state = {"state": {0: {"step": torch.ones(()), "exp_avg": torch.ones(2)}}, "param_groups": [{"lr": 1}]}
    torch.save(state, tmp_path / "alone.pt")
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for source in ("alone.pt", "dcp"):
        with pytest.raises(affinec.FormatError, match="holds no model, only a trainer's state"):
            affinec.convert(tmp_path / source, tmp_path / "out", to="hf", force=True)
        affinec.convert(tmp_path / source, tmp_path / "out", to="hf", force=True, prefix="")
        assert "warning" not in capsys.readouterr().err
    torch.save({"encoder": {"w": torch.ones(1)}, "adam": state}, tmp_path / "both.pt")
    affinec.convert(tmp_path / "both.pt", tmp_path / "out", to="hf", force=True)
    assert list(ranks_in(tmp_path / "out")[0]) == ["w"]


def test_a_note_says_that_nothing_is_checked_with_no_config(tmp_path, capsys):
    source = hf_folder(tmp_path / "in", None, {"w": torch.ones(1)})
    assert run("convert", source, tmp_path / "out", "--to", "hf") == 0
    assert re.search("are not checked.*from_pretrained needs one.*--config", capsys.readouterr().err)
    affinec.convert(source, tmp_path / "other", to="fsdp", config={"hidden_size": 1})
    assert "not checked against their config, because it has no `model_type`" in capsys.readouterr().err


def test_a_tensor_that_underflows_as_a_whole_is_reported(tmp_path, capsys):
    tensors = {"tiny": torch.full((30, 30), -1e-9), "zero": torch.zeros(3), "late": torch.full((30, 30), 1e-9)}
    tensors["late"][-1, -1] = 1e-4
    source = hf_folder(tmp_path / "in", None, tensors)
    affinec.convert(source, tmp_path / "half", to="fsdp:dp=2", dtype="f16")
    assert "warning: all values of `tiny` are below 6.1e-05, where f16" in capsys.readouterr().err
    affinec.convert(source, tmp_path / "brain", to="hf", dtype="bf16")
    assert "warning" not in capsys.readouterr().err
    with pytest.warns(UserWarning, match="all values of `tiny` are below") as caught:
        affinec.load_into(source, {name: tensor.half() for name, tensor in tensors.items()})
    assert caught[0].filename == __file__


def test_integers_with_no_scales_are_not_taken_for_weights(tmp_path, capsys):
    source = hf_folder(tmp_path / "in", LLAMA, weights_of(LLAMA) | {UP: torch.ones(12, 8, dtype=torch.int8)})
    words = f"integers with no scales where the model has floating weights: `{UP}`"
    assert words in run("convert", source, tmp_path / "out", "--to", "hf")
    assert run("convert", source, tmp_path / "out", "--to", "hf", "--allow-mismatch") == 0
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["llama", "mixtral", "qwen3_moe", "gemma3", "llava"])
def test_dcp_is_written_under_the_names_in_memory_on_request(kind, tmp_path, capsys):
    model, other = (tiny(kind, seed, tie_word_embeddings=kind != "qwen3_moe") for seed in range(2))
    model.save_pretrained(tmp_path / "in")
    affinec.convert(tmp_path / "in", tmp_path / "published", to="dcp:stacked=0")
    assert ("to='dcp:stacked=1'" in capsys.readouterr().err) == (kind != "llama")
    affinec.convert(tmp_path / "in", tmp_path / "out", to="dcp:stacked=1")
    assert "stacked" not in capsys.readouterr().err
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "out", no_dist=True)
    assert_equal(other.state_dict(), model.state_dict())


def test_with_no_architectures_the_head_is_the_one_that_fits(tmp_path, capsys):
    sizes = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(intermediate_size=4, **sizes))
    source = dcp_folder(tmp_path / "in", config_dict(model) | {"architectures": None}, model.state_dict())
    affinec.convert(source, tmp_path / "out", to="hf")
    assert capsys.readouterr().err == ""
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    assert_equal(loaded.state_dict(), model.state_dict())


CAUSES = {
    "two models": (lambda w: {"generator": w, "ema": w}, "--prefix 'generator.' or --prefix 'ema.'"),
    "lightning": (lambda w: {"state_dict": {f"net.{n}": t for n, t in w.items()}}, "--prefix 'state_dict.net.'"),
    "peft": (lambda w: {f"base_model.model.{n}": t for n, t in w.items()} | LORA, "PEFT adapter among them"),
    "head": (lambda w: {n.replace(HEAD, "score.weight"): t for n, t in w.items()}, "`architectures` of the config"),
}


@pytest.mark.parametrize(("stored", "words"), CAUSES.values(), ids=CAUSES)
def test_the_help_for_a_mismatch_fits_its_cause(stored, words, tmp_path):
    weights = weights_of(LLAMA)
    hf_folder(tmp_path, LLAMA | {"architectures": ["LlamaForCausalLM"]}, weights)
    torch.save(stored(weights), tmp_path / "in.pt")
    command = "convert", tmp_path / "in.pt", tmp_path / "out", "--to", "hf"
    assert words in run(*command)
    if prefix := re.match("--prefix '(.*?)'", words):
        assert run(*command, "--prefix", prefix[1]) == 0
        with pytest.raises(affinec.InvalidMapError, match=f"prefix='{prefix[1]}'"):
            affinec.load_into(tmp_path / "in.pt", {EMBEDDING: weights[EMBEDDING]})


def test_one_rank_s_file_of_dtensors_asks_for_its_folder(saved, tmp_path):
    file = saved / "verl" / "global_step_7" / "actor" / "model_world_size_4_rank_0.pt"
    assert "give the folder with the files of all ranks" in run("convert", file, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize(
    ("change", "words"),
    [({"hidden_size": "8"}, 'must be an integer, not the string "8"'), ({"num_hidden_layers": None}, "is null")],
)
def test_a_wrong_value_of_a_config_is_named_with_its_file(change, words, tmp_path):
    source = hf_folder(tmp_path / "in", LLAMA | change, weights_of(LLAMA))
    for options in ("--to vllm", "--from vllm --to hf"):
        said = run("convert", source, tmp_path / "out", *options.split())
        assert f"{source / 'config.json'}: `{next(iter(change))}` of the config {words}" in said
        assert "-->" not in said


def test_messages_name_what_the_user_typed(tmp_path):
    source = hf_folder(tmp_path / "in", LLAMA, weights_of(LLAMA) | {"extra": torch.ones(1)})
    with pytest.raises(affinec.FormatError, match=r"`vllm:tp=2` has no place.* ignore='extra'"):
        affinec.convert(source, tmp_path / "out", to="vllm:tp=2")
    assert "`dcp` has no option `tp`" in run("convert", source, tmp_path / "out", "--to", "dcp:tp=2")
    taken = hf_folder(tmp_path / "a --force b", None, {})  # a path is the user's text, and no option
    with pytest.raises(affinec.TransferError, match="a --force b exists\nhelp: pass force=True"):
        affinec.convert(source, taken, to="hf")
    assert "pass --force to" in run("convert", source, taken, "--to", "hf")
    with pytest.raises(affinec.InvalidMapError, match="to_empty"):
        affinec.load_into(source, {"extra": torch.ones(1, device="meta")})
