"""Inputs from which a loader would make another model: each is refused, or mended."""

import pytest
import torch
import transformers

import affinec
from tests.checkpoint.models import config_dict, config_in, hf_folder, ranks_in
from tests.checkpoint.support import run
from tests.model.tiny_models import tiny

pytestmark = pytest.mark.usefixtures("quick_disk")

TOKENS = torch.arange(3, 13)[None]
FP8 = {"quant_method": "fp8", "weight_block_size": [4, 4]}


def logits(model):
    return (model if isinstance(model, torch.nn.Module) else loaded(model)).eval()(TOKENS).logits


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_biases_that_the_config_has_turned_off_are_refused(tmp_path):
    model = tiny("llama", attention_bias=True)
    source = hf_folder(tmp_path / "in", config_dict(tiny("llama")), model.state_dict())
    assert not torch.allclose(logits(source), logits(model), atol=1e-3)
    for to in ("hf", "fsdp"):
        with pytest.raises(affinec.FormatError, match=r"(?s)_proj.bias.*within the model's layers.*`config`"):
            affinec.convert(source, tmp_path / "out", to=to)
    for target in (tiny("llama"), tiny("llama").state_dict()):
        with pytest.raises(affinec.InvalidMapError, match=r"_proj.bias.*which the target lacks"):
            affinec.load_into(source, target)
    affinec.convert(source, tmp_path / "out", to="hf", config=model.config)
    assert torch.equal(logits(tmp_path / "out"), logits(model))


def test_plain_weights_do_not_keep_the_config_of_fp8_ones(tmp_path):
    model = tiny("llama")
    source = hf_folder(tmp_path / "in", config_dict(model) | {"quantization_config": FP8}, model.state_dict())
    affinec.convert(source, tmp_path / "out", to="hf")
    assert "quantization_config" not in config_in(tmp_path / "out")
    assert torch.equal(logits(tmp_path / "out"), logits(model))


def test_a_method_that_may_quantize_as_it_loads_is_left_to_the_user(tmp_path):
    model, online = tiny("llama"), {"quant_method": "bitnet", "quantization_mode": "online"}
    source = hf_folder(tmp_path / "in", config_dict(model) | {"quantization_config": online}, model.state_dict())
    assert "(bitnet), but the weights are plain" in run("convert", source, tmp_path / "out", "--to", "hf")
    assert run("convert", source, tmp_path / "out", "--to", "hf", "--allow-mismatch") == 0
    assert config_in(tmp_path / "out")["quantization_config"] == online


def test_a_quantized_model_that_lacks_a_plain_tensor_is_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "plain")
    affinec.convert(tmp_path / "plain", tmp_path / "fp8", to="hf:block_rows=4,block_columns=4")
    tensors = {name: t for name, t in ranks_in(tmp_path / "fp8")[0].items() if name != "model.norm.weight"}
    source = hf_folder(tmp_path / "in", config_in(tmp_path / "fp8"), tensors)
    assert "missing: `model.norm.weight`" in run("convert", source, tmp_path / "out", "--to", "hf")


@pytest.mark.parametrize("start", ["_orig_mod.model.", ""])
def test_a_quantized_model_is_checked_under_other_names_too(tmp_path, start):
    tiny("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "plain")
    affinec.convert(tmp_path / "plain", tmp_path / "fp8", to="hf:block_rows=4,block_columns=4")
    tensors = {start + name.removeprefix("model."): t for name, t in ranks_in(tmp_path / "fp8")[0].items()}
    source = hf_folder(tmp_path / "in", config_in(tmp_path / "fp8"), tensors)
    assert run("convert", source, tmp_path / "whole", "--to", "fsdp") == 0
    hf_folder(source, None, {name: t for name, t in tensors.items() if "1.mlp.up_proj" not in name})
    assert "missing: `model.layers.1.mlp.up_proj.weight`" in run("convert", source, tmp_path / "out", "--to", "fsdp")


@pytest.mark.parametrize("dtype", [None, "f32"])
def test_a_quantized_model_is_not_written_under_a_wrapper_s_names(tmp_path, dtype):
    tiny("llama").save_pretrained(tmp_path / "plain")
    affinec.convert(tmp_path / "plain", fp8 := tmp_path / "fp8", to="hf:block_rows=4,block_columns=4")
    source = hf_folder(tmp_path / "in", config_in(fp8), {f"_orig_mod.{n}": t for n, t in ranks_in(fp8)[0].items()})
    with pytest.raises(affinec.FormatError, match=r"prefix='_orig_mod\.'"):
        affinec.convert(source, tmp_path / "out", to="hf", dtype=dtype)
    affinec.convert(source, tmp_path / "out", to="hf", dtype=dtype, prefix="_orig_mod.")
    affinec.convert(fp8, tmp_path / "wanted", to="hf", dtype=dtype)
    assert ranks_in(tmp_path / "out")[0].keys() == ranks_in(tmp_path / "wanted")[0].keys()


def test_flat_partitions_do_not_take_the_order_of_safetensors_for_an_unknown_model_s(tmp_path):
    tensors = {"z.weight": torch.zeros(2), "a.weight": torch.ones(2)}
    with pytest.raises(affinec.FormatError, match="order of the model's parameters"):
        affinec.convert(hf_folder(tmp_path / "in", None, tensors), tmp_path / "out", to="zero:stage=2")
    torch.save(tensors, tmp_path / "model.pt")
    affinec.convert(tmp_path / "model.pt", tmp_path / "two", to="zero:stage=2,dp=2")
    affinec.convert(tmp_path / "two", tmp_path / "one", to="zero:stage=2")
    assert ranks_in(tmp_path / "one")[0]["flat"].tolist() == [0, 0, 1, 1]


def test_eight_bits_with_no_scales_are_cast_only_on_request(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "in")
    for tensor in model.parameters():
        tensor.data = tensor.data.to(torch.float8_e4m3fn).float()
    for source, out, dtype in [("in", "f8", "f8e4m3"), ("f8", "back", "f32")]:
        command = "convert", tmp_path / source, tmp_path / out, "--to", "hf", "--dtype", dtype
        assert "--allow-unscaled" in run(*command) and not (tmp_path / out).exists()
        assert run(*command, "--allow-unscaled") == 0
    assert torch.equal(logits(tmp_path / "back"), logits(model))
    target = tiny("llama", seed=1)
    with pytest.raises(affinec.InvalidMapError, match="allow_unscaled=True"):
        affinec.load_into(tmp_path / "f8", target)
    affinec.load_into(tmp_path / "f8", target, allow_unscaled=True)
    assert torch.equal(logits(target), logits(model))
