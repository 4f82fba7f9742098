"""What `from_pretrained` loads converts, to the same model; and a trainer's tensors get their published names."""

import json
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import affinec
from tests.checkpoint.models import (
    EMBEDDING,
    HEAD,
    LLAMA,
    TIED,
    assert_equal,
    config_dict,
    config_in,
    dcp_folder,
    hf_folder,
    ranks_in,
    reloaded,
    weights_of,
)
from tests.checkpoint.support import stored_tensors
from tests.layouts.presets import slicing
from tests.model.tiny_models import tiny

pytestmark = pytest.mark.usefixtures("quick_disk")

ROTARY = {f"model.layers.{number}.self_attn.rotary_emb.inv_freq": torch.ones(1) for number in range(2)}

STORED = {
    "rotary buffers": lambda w: w | ROTARY,
    "both tied names": lambda w: w | {HEAD: w[EMBEDDING]},
    "only the head": lambda w: {name.replace(EMBEDDING, HEAD): t for name, t in w.items()},
    "no prefix": lambda w: {name.removeprefix("model."): t for name, t in w.items()},
    "no prefix, and a head": lambda w: {n.removeprefix("model."): t for n, t in (w | {HEAD: w[EMBEDDING]}).items()},
}


@pytest.mark.parametrize("stored", STORED.values(), ids=STORED)
def test_every_way_to_store_a_model_gives_the_same_buffers(stored, tmp_path, capsys):
    weights = weights_of(TIED)
    source = hf_folder(tmp_path / "in", TIED, stored(weights))
    assert_equal(reloaded(source), weights | {HEAD: weights[EMBEDDING]})
    for preset in (slicing.vllm, slicing.megatron):
        affinec.convert(source, tmp_path / preset.__name__, to=f"{preset.__name__}:tp=2,pp=2")
        assert_equal(ranks_in(tmp_path / preset.__name__), preset(TIED, weights, tp=2, pp=2))
    affinec.convert(dcp_folder(tmp_path / "dcp", TIED, stored(weights)), tmp_path / "published", to="hf")
    assert_equal(ranks_in(tmp_path / "published"), [weights])
    affinec.convert(source, tmp_path / "resumable", to="dcp")
    assert stored_tensors(tmp_path / "resumable").keys() == {*weights, HEAD}
    affinec.convert(source, tmp_path / "fsdp", to="fsdp:dp=3")
    affinec.convert(tmp_path / "fsdp", tmp_path / "back", to="hf")
    assert_equal(reloaded(tmp_path / "back"), reloaded(source))
    affinec.convert(source, tmp_path / "copy", to="hf")
    assert_equal(ranks_in(tmp_path / "copy"), [stored(weights)])
    assert "warning" not in capsys.readouterr().err


def test_tied_copies_that_differ_are_two_tensors(tmp_path, capsys):
    weights = weights_of(LLAMA)
    weights[HEAD] = weights[EMBEDDING].clone()
    weights[HEAD][-1, -1] += 1
    source = hf_folder(tmp_path / "in", TIED, weights)
    assert_equal(reloaded(source), weights)
    affinec.convert(source, tmp_path / "out", to="vllm:tp=2")
    assert f"warning: the config ties `{HEAD}`" in capsys.readouterr().err
    assert_equal(ranks_in(tmp_path / "out"), slicing.vllm(LLAMA, weights, tp=2))
    assert config_in(tmp_path / "out") == LLAMA


def test_a_tied_head_stays_when_the_embedding_is_left_behind(tmp_path):
    weights = weights_of(LLAMA)
    source = dcp_folder(tmp_path / "in", TIED, weights)
    affinec.convert(source, tmp_path / "out", to="hf", ignore=[EMBEDDING])
    assert_equal(reloaded(tmp_path / "out"), weights | {EMBEDDING: weights[HEAD]})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_dcp_lists_a_tie_under_any_names(tmp_path):
    config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1, n_positions=4)
    model, other = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    model.save_pretrained(tmp_path / "in")
    affinec.convert(tmp_path / "in", tmp_path / "out", to="dcp")
    dcp.load(other.state_dict(), checkpoint_id=tmp_path / "out", no_dist=True)
    assert_equal(other.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss", "llava", "qwen3_vl_moe", "llama"])
def test_a_trainers_tensors_become_what_save_pretrained_writes(kind, tmp_path, capsys):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "saved")
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    affinec.convert(dcp_folder(tmp_path / "in", config_dict(model), state), tmp_path / "out", to="hf")
    assert_equal(ranks_in(tmp_path / "out"), ranks_in(tmp_path / "saved"))
    assert "warning" not in capsys.readouterr().err


def test_a_trainers_layouts_keep_a_trainers_names(tmp_path):
    model = tiny("mixtral")
    affinec.convert(dcp_folder(tmp_path / "in", config_dict(model), model.state_dict()), tmp_path / "out", to="fsdp")
    assert_equal(ranks_in(tmp_path / "out"), [model.state_dict()])


def test_older_names_are_understood(tmp_path, capsys):
    sizes = {"vocab_size": 9, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(intermediate_size=4, **sizes))
    model.save_pretrained(tmp_path / "saved")
    (published,) = ranks_in(tmp_path / "saved")
    old = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in published.items()}
    old["bert.embeddings.position_ids"] = torch.arange(3)
    affinec.convert(dcp_folder(tmp_path / "in", config_dict(model), old), tmp_path / "out", to="hf")
    assert_equal(ranks_in(tmp_path / "out"), [published])
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize("architecture", ["LlamaForSequenceClassification", "LlamaModel"])
def test_another_head_is_whole_on_the_last_stage(architecture, tmp_path, capsys):
    weights, config = weights_of(LLAMA), LLAMA | {"architectures": [architecture]}
    head = {} if architecture == "LlamaModel" else {"score.weight": torch.randn(2, 8)}
    body = {name if head else name.removeprefix("model."): t for name, t in weights.items() if name != HEAD}
    affinec.convert(hf_folder(tmp_path / "in", config, body | head), tmp_path / "out", to="vllm:tp=2,pp=2")
    ranks = slicing.vllm(LLAMA, weights, tp=2, pp=2)
    for rank in ranks[2:]:
        del rank[HEAD]
        rank |= head
    assert_equal(ranks_in(tmp_path / "out"), ranks)
    affinec.convert(tmp_path / "out", tmp_path / "back", to="hf")
    kind = getattr(transformers, architecture)
    assert_equal(reloaded(tmp_path / "back", kind), reloaded(tmp_path / "in", kind))
    assert "warning" not in capsys.readouterr().err


def test_the_language_model_of_a_larger_one_takes_its_own_config(tmp_path):
    weights, text = weights_of(LLAMA), {key: value for key, value in LLAMA.items() if key != "torch_dtype"}
    config = {"model_type": "llava", "torch_dtype": "float32", "text_config": text}
    tensors = {f"language_model.{name}": t for name, t in weights.items()} | {"vision_tower.w": torch.ones(1)}
    source = hf_folder(tmp_path / "in", config, tensors)
    affinec.convert(source, tmp_path / "out", to="vllm:tp=4", prefix="language_model.")
    assert_equal(ranks_in(tmp_path / "out"), slicing.vllm(LLAMA, weights, tp=4))
    affinec.convert(source, tmp_path / "text", to="hf", prefix="language_model.")
    assert_equal(reloaded(tmp_path / "text"), weights)


def test_a_config_may_leave_a_size_to_its_default(tmp_path):
    full = LLAMA | {"vocab_size": transformers.LlamaConfig().vocab_size}
    source = hf_folder(
        tmp_path / "in", {k: v for k, v in full.items() if k != "vocab_size"}, weights := weights_of(full)
    )
    affinec.convert(source, tmp_path / "out", to="vllm:tp=2")
    assert_equal(ranks_in(tmp_path / "out"), slicing.vllm(full, weights, tp=2))
    assert config_in(tmp_path / "out") == config_in(source)


def parts(folder, first, second, homes):
    hf_folder(folder, LLAMA, first, "a.safetensors")
    hf_folder(folder, LLAMA, second, "b.safetensors")
    index = {"metadata": {}, "weight_map": {name: f"{file}.safetensors" for name, file in homes.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def test_an_index_decides_among_files(tmp_path):
    weights, stale = weights_of(LLAMA), weights_of(LLAMA, seed=1)
    both = {name: weights[name] for name in (HEAD, EMBEDDING)}
    homes = {HEAD: "b", EMBEDDING: "a", "removed.weight": "a"}
    source = parts(tmp_path / "in", weights | {HEAD: stale[HEAD]}, both, homes)
    hf_folder(source, LLAMA, stale, "consolidated.safetensors")
    assert_equal(reloaded(source), weights)
    affinec.convert(source, tmp_path / "out", to="hf")
    assert_equal(ranks_in(tmp_path / "out"), [weights])

    parts(source, weights, both | {EMBEDDING: stale[EMBEDDING]}, homes)  # the index and transformers disagree
    with pytest.raises(affinec.FormatError, match=f"`{EMBEDDING}` is in both"):
        affinec.convert(source, tmp_path / "no", to="hf")


def test_a_config_may_name_the_weights(tmp_path):
    hf_folder(tmp_path / "in", None, weights_of(LLAMA, seed=1))
    hf_folder(
        tmp_path / "in", LLAMA | {"transformers_weights": "best.safetensors"}, weights_of(LLAMA), "best.safetensors"
    )
    affinec.convert(tmp_path / "in", tmp_path / "out", to="hf")
    assert_equal([reloaded(tmp_path / "in"), reloaded(tmp_path / "out")], [weights_of(LLAMA)] * 2)


def test_all_side_files_arrive_and_no_trainers_files(tmp_path):
    source = hf_folder(tmp_path / "in", LLAMA, weights_of(LLAMA))
    wanted = ["normalizer.json", "source.spm", "bpe.codes", "README.md", "1_Pooling/config.json", "spk_dict.pt"]
    wanted += ["qformer_tokenizer/vocab.txt", "adapter_config.json", "adapter_model.safetensors"]
    for name in [*wanted, "optimizer.pt", "trainer_state.json", "tf_model.h5", ".env", "run.py", "onnx/config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    for _ in range(2):
        affinec.convert(source, tmp_path / "out", to="hf", force=True)
        found = {str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*") if path.is_file()}
        assert found == {*wanted, "config.json", "affinec.json", "model.safetensors"}


def test_an_adapter_goes_with_the_model_that_it_lies_beside_and_with_no_other(tmp_path):
    adapted = hf_folder(tmp_path / "adapted", LLAMA, {"base_model.a": torch.ones(1)}, "adapter_model.safetensors")
    (adapted / "adapter_config.json").write_text("{}")
    torch.save(weights_of(LLAMA), adapted / "pytorch_model.bin")
    affinec.convert(adapted, tmp_path / "both", to="hf")
    assert_equal(ranks_in(tmp_path / "both"), [*ranks_in(adapted), weights_of(LLAMA)])
    assert (tmp_path / "both" / "adapter_config.json").exists()

    merged = hf_folder(tmp_path / "merged", None, weights_of(LLAMA, seed=1))
    affinec.convert(merged, tmp_path / "alone", to="hf", config=adapted)
    assert sorted(os.listdir(tmp_path / "alone")) == ["affinec.json", "config.json", "model.safetensors"]


def test_an_adapter_keeps_the_name_that_peft_looks_for(tmp_path):
    tensors = {f"base_model.model.q_proj.lora_{side}.weight": torch.randn(4, 4) for side in "AB"}
    source = hf_folder(tmp_path / "in", None, tensors, "adapter_model.safetensors")
    (source / "adapter_config.json").write_text("{}")
    affinec.convert(source, tmp_path / "fsdp", to="fsdp:dp=2", config=LLAMA)
    affinec.convert(tmp_path / "fsdp", tmp_path / "out", to="hf", max_file_size=64)
    assert {"adapter_config.json", "adapter_model.safetensors"} < set(os.listdir(tmp_path / "out"))
    assert_equal(ranks_in(tmp_path / "out"), [tensors])
    with pytest.raises(affinec.FormatError, match="is a PEFT adapter"):
        affinec.convert(source, tmp_path / "no", to="vllm", config=LLAMA)
