"""A PEFT adapter that has been converted, in peft itself."""

import peft
import torch

import affinec
from tests.model.tiny_models import tiny


def test_peft_loads_an_adapter_that_was_sharded_cast_and_merged_again(tmp_path):
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
    trained = peft.get_peft_model(tiny("llama"), settings)
    trained.save_pretrained(tmp_path / "in")
    affinec.convert(tmp_path / "in", tmp_path / "shards", to="fsdp:dp=3")
    affinec.convert(tmp_path / "shards", tmp_path / "out", to="hf", dtype="bf16")
    loaded = peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out")
    wanted = {name: t.bfloat16().float() for name, t in peft.get_peft_model_state_dict(trained).items()}
    torch.testing.assert_close(peft.get_peft_model_state_dict(loaded), wanted, rtol=0, atol=0)
