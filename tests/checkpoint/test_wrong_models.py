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
