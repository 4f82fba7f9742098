"""Models as their makers publish them, where that is not what transformers saves, and those that no preset knows."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import affinec
from affinec.layouts.presets.declarations import declare
from affinec.layouts.presets.preset import names_in
from affinec.layouts.presets.specs import config_tensors
from tests.layouts.presets import zoo
from tests.layouts.presets.slicing import assert_same
from tests.layouts.presets.zoo import forms, reshard

DOCS = Path(__file__).parents[3] / "docs" / "presets.md"


def converted(folder, files, weights, preset):
    (folder / "in").mkdir()
    (folder / "in/config.json").write_text((files.folder / "config.json").read_text())
    save_file({name: x.detach().clone() for name, x in weights.items()}, folder / "in/model.safetensors")
    return dict(enumerate(map(load_file, affinec.convert(folder / "in", folder / "out", preset).files)))


def test_qwen3_5_with_stacked_experts_and_a_prediction_layer_gives_the_same_shards(saved, tmp_path):
    model, files = saved("qwen3_5_moe")
    published = model.state_dict() | {
        "mtp.fc.weight": torch.ones(40, 80),
        "mtp.layers.0.mlp.gate.weight": torch.ones(8, 40),
    }
    expected = reshard(files.config, {0: files.weights}, "hf", "vllm:tp=2")
    assert_same(converted(tmp_path, files, published, "vllm:tp=2"), expected)
    assert_same(reshard(files.config, {0: published}, "hf", "vllm:tp=2", forms(published)), expected)


def test_gemma4_with_k_and_v_in_the_layers_that_share_them_gives_the_same_shards(saved, tmp_path):
    files = saved("gemma4/small")[1]
    unused = {
        n.replace(".1.", ".3."): x for n, x in files.weights.items() if re.search(r"l.layers.1.self_attn.[kv]", n)
    }
    assert len(unused) == 3 and unused.keys().isdisjoint(files.weights)
    published, expected = files.weights | unused, reshard(files.config, {0: files.weights}, "hf", "vllm:tp=2")
    assert_same(converted(tmp_path, files, published, "vllm:tp=2"), expected)
    assert_same(reshard(files.config, {0: published}, "hf", "vllm:tp=2", forms(published)), expected)


def as_published(config, kind):
    """With the keys that the test's config was made of, in place of the lists that transformers makes of them."""
    typed = zoo.FAMILIES[kind]
    if "text_config" in config:
        return config | {"text_config": typed["text_config"]}
    return {key: value for key, value in config.items() if not key.endswith(("_types", "_layer_config"))} | typed


@pytest.mark.parametrize("kind", ["gemma4", "gemma4_text", "glm_moe_dsa/shared_indexers", "qwen3_5"])
def test_a_rule_for_the_layers_gives_what_the_list_of_them_does(saved, kind):
    model, files = saved(kind)
    assert config_tensors(as_published(files.config, kind)) == forms(files.weights)
    assert list(config_tensors(model.config.to_dict())) == list(config_tensors(files.config))


@pytest.mark.parametrize("pattern", ["FFSF", ["full", "full", "shared", "full"]])
def test_the_indexers_of_glm_5_may_follow_a_pattern(saved, pattern):
    files = saved("glm_moe_dsa/shared_indexers")[1]
    config = files.config | {"indexer_types": None, "index_topk_freq": None, "index_topk_pattern": pattern}
    assert config_tensors(config) == forms(files.weights)


@pytest.mark.filterwarnings("error::affinec.errors.ModelWarning")
@pytest.mark.parametrize("preset", ["hf", "vllm"])
def test_scales_that_a_preset_does_not_know_are_left_out_only_when_asked(saved, preset):
    config = saved("llama")[1].config
    quantized = config | {"quantization_config": {"quant_method": "fbgemm_fp8"}}
    with pytest.raises(affinec.SpecError, match=r"quantized .fbgemm_fp8.*\n.*add fp8=0"):
        affinec.Layout.from_preset(f"{preset}:dtype=f8e4m3", quantized)
    unquantized = affinec.Layout.from_preset(f"{preset}:fp8=0", quantized)
    assert unquantized.shapes(0) == affinec.Layout.from_preset(preset, config).shapes(0)


def test_a_spec_does_not_lay_another_models_files_out_as_llamas_unasked(tmp_path):
    files = zoo.save_as_published(zoo.random_model("granite"), tmp_path / "in")
    spec = declare(forms(files.weights)) + 'import "affinec:hf" as a\nimport "affinec:vllm" as b\nreshard a -> b'
    (tmp_path / "a.shard").write_text(spec)
    with pytest.raises(affinec.SpecError, match=r"type `granite` needs a family's file") as caught:
        affinec.convert(files.folder, tmp_path / "out", spec=tmp_path / "a.shard")
    advised = re.search(r"\(MODEL_TYPE.*\)", caught.value.message)[0]
    (tmp_path / "a.shard").write_text(f'import "affinec:llama" {advised}\n{spec}')
    shards = affinec.convert(files.folder, tmp_path / "out", spec=tmp_path / "a.shard").files
    assert_same({0: load_file(shards[0])}, reshard(files.config, {0: files.weights}, "hf", "vllm:family=llama"))


@pytest.mark.parametrize("preset", ["vllm", "megatron"])
def test_a_model_with_other_names_than_llamas_gets_a_plain_message(tmp_path, preset):
    files = zoo.save_as_published(zoo.random_model("gpt2"), tmp_path / "in")
    with pytest.raises(affinec.SpecError, match=f"^`{preset}` has no family for the model_type `gpt2`"):
        affinec.convert(files.folder, tmp_path / "out", preset)


def lays_out(preset, config):
    try:
        affinec.Layout.from_preset(preset, config)
    except affinec.SpecError as error:
        assert "has no layout for" in error.message
        return "no"
    return "yes"


def test_the_docs_say_which_families_each_preset_lays_out(saved):
    rows = re.findall(r"^\| (`.*`) \| (yes|no) \| (yes|no) \|", DOCS.read_text(), re.MULTILINE)
    claimed = {name: answers for names, *answers in rows for name in re.findall(r"`(\w+)`", names)}
    configs = {name: saved(name.replace("kimi_k2", "deepseek_v3"))[1].config for name in names_in("families")}
    assert claimed == {
        name: [lays_out(preset, config | {"model_type": name}) for preset in ("megatron", "vllm")]
        for name, config in configs.items()
    }


def assert_computes_as(model, folder):
    tokens = torch.arange(3, 60, 5)[None]
    loaded = type(model).from_pretrained(folder)
    assert_same({0: loaded.state_dict()}, {0: model.state_dict()})
    torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["gemma4", "glm_moe_dsa", "qwen3_5_moe"])
def test_a_model_computes_the_same_after_fsdp_and_vllm(saved, tmp_path, kind):
    model, files = saved(kind)
    affinec.convert(files.folder, tmp_path / "fsdp", "fsdp:dp=3,stacked=1")
    affinec.convert(tmp_path / "fsdp", tmp_path / "vllm", "vllm:tp=2,ep=2")
    affinec.convert(tmp_path / "vllm", tmp_path / "hf", "hf")
    assert_computes_as(model, tmp_path / "hf")


def test_a_spec_that_was_written_for_a_smaller_model_does_not_cut_this_one_unasked(saved, tmp_path):
    model, files = saved("llama")
    (spec := tmp_path / "a.shard").write_text(
        declare(forms(files.weights))
        + """param vocab_size = 64
        drop "*"
        import "affinec:hf" as a
        layout b on mesh(rank = 1) {
            for t in tensors("*") { "{t}" = t[:vocab_size] if t.name.endswith(["tokens.weight", "head.weight"]) else t }
        }
        reshard a -> b"""
    )
    with pytest.raises(affinec.SpecError, match="`vocab_size` is 64 in the spec and 75 in the input's config"):
        affinec.convert(files.folder, tmp_path / "out", spec=spec, file_names="hf")
    affinec.convert(files.folder, tmp_path / "out", spec=spec, file_names="hf", params={"vocab_size": 75})
    assert_computes_as(model, tmp_path / "out")
