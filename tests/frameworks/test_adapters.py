"""A PEFT adapter that has been converted, in peft itself."""

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers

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


def logits(model):
    return model.eval()(torch.arange(3, 15)[None]).logits


def lora(**settings):
    return peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **settings)


def test_peft_loads_a_further_adapter_from_the_output(tmp_path):
    trained = peft.get_peft_model(tiny("llama"), lora())
    trained.add_adapter("second", lora(lora_alpha=32))
    trained.save_pretrained(tmp_path / "in")
    affinec.convert(tmp_path / "in", tmp_path / "dcp", to="dcp")
    affinec.convert(tmp_path / "dcp", tmp_path / "out", to="hf")
    for name, folder in ("default", tmp_path / "out"), ("second", tmp_path / "out" / "second"):
        trained.set_adapter(name)
        assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny("llama"), folder)), logits(trained))


def test_from_pretrained_applies_an_adapter_beside_the_model_unless_only_the_base_was_wanted(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "in")
    (trained := peft.get_peft_model(tiny("llama"), lora())).save_pretrained(tmp_path / "in")
    for base_only, wanted in (False, trained), (True, tiny("llama")):
        affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", base_only=base_only, force=True)
        assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), logits(wanted))


def test_a_lora_step_of_verl_s_megatron_gives_its_adapter(tmp_path):
    models = tmp_path / "run" / "global_step_4" / "actor" / "model"
    (trained := peft.get_peft_model(tiny("llama"), lora())).save_pretrained(models / "huggingface" / "adapter")
    trained.config.save_pretrained(models / "huggingface")
    dcp.save({"linear_qkv.adapter.linear_in.weight": torch.ones(1)}, checkpoint_id=models / "dist_ckpt", no_dist=True)
    affinec.convert(tmp_path / "run", tmp_path / "out", to="hf")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(tiny("llama"), tmp_path / "out")), logits(trained))
