"""The config of a quantized model whose tensors got new names, in transformers, which needs accelerate for that."""

import pytest
import torch
import transformers

import affinec
from tests.checkpoint.models import config_in
from tests.model.tiny_models import tiny


@pytest.mark.parametrize("to", ["hf", "fsdp", "vllm"])
def test_the_language_model_of_a_larger_one_in_fp8_loads_as_the_same_model(tmp_path, to):
    tiny("llava").save_pretrained(tmp_path / "plain")
    fp8, blocks = tmp_path / "fp8", "hf:block_rows=4,block_columns=4"
    affinec.convert(tmp_path / "plain", fp8, to=blocks, quantize="fp8", keep_dtype=["*0.mlp.down*"])
    (fp8 / "affinec.json").unlink()  # as such a model is published
    affinec.convert(fp8, tmp_path / "wanted", to="hf", dtype="f32", prefix="language_model.")
    affinec.convert(fp8, tmp_path / "text", to=to, prefix="language_model.")
    affinec.convert(tmp_path / "text", tmp_path / "out", to="hf")
    assert (
        "model.layers.0.mlp.down_proj" in config_in(tmp_path / "out")["quantization_config"]["modules_to_not_convert"]
    )
    found, wanted = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("out", "wanted"))
    ids = torch.arange(3, 15)[None]
    torch.testing.assert_close(found.float()(ids).logits, wanted(ids).logits)
