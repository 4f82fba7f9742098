"""Buffers that no file has, in a model that `to_empty` gave its memory."""

import pytest
import torch
import transformers

import affinec
from tests.checkpoint.models import hf_folder
from tests.model.tiny_models import tiny

TOKENS = torch.arange(3, 23)[None]


def emptied(model, garbage=7):
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    for tensor in [*empty.to_empty(device="cpu").parameters(), *empty.buffers()]:
        tensor.data.fill_(garbage)
    return empty


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma3", "qwen3_vl"])
def test_they_are_computed_as_from_pretrained_computes_them(kind, tmp_path):
    saved = tiny(kind).eval()
    saved.save_pretrained(tmp_path)
    model = emptied(saved)
    random_state = torch.get_rng_state()
    affinec.load_into(tmp_path, model)
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(dict(model.named_buffers()), dict(saved.named_buffers()), rtol=0, atol=0)
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


def test_a_wrapped_model_gets_them_even_where_they_have_no_memory(tmp_path):
    saved = tiny("llama").eval()
    saved.save_pretrained(tmp_path)
    model = emptied(saved)
    model.model.rotary_emb.to("meta")
    affinec.load_into(tmp_path, lambda: torch.nn.ModuleDict({"module": model}))
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


def test_a_rotary_module_with_settings_of_its_own_keeps_them(tmp_path):
    model = tiny("llama").eval()
    config = transformers.LlamaConfig(head_dim=4, rope_parameters={"rope_type": "default", "rope_theta": 3.0})
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    model.save_pretrained(tmp_path)
    logits = model(TOKENS).logits
    affinec.load_into(tmp_path, model)
    assert torch.equal(model(TOKENS).logits, logits)


def test_frequencies_that_grew_with_a_long_input_grow_again(tmp_path):
    dynamic = {"rope_type": "dynamic", "rope_theta": 10.0, "factor": 4.0}
    model = tiny("llama", rope_parameters=dynamic, max_position_embeddings=4).eval()
    model.save_pretrained(tmp_path)
    logits = model(TOKENS).logits
    affinec.load_into(tmp_path, model)
    assert torch.equal(model(TOKENS).logits, logits)


def test_one_that_cannot_be_computed_is_refused_until_the_user_vouches_for_it(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 1, bias=False))
    model[0].register_buffer("phases", torch.arange(3.0), persistent=False)
    source, before = hf_folder(tmp_path, None, {"0.weight": torch.ones(1, 2)}), model[0].weight.clone()
    with pytest.raises(affinec.InvalidMapError, match=r"(?s)`0.phases`.*ignore=\['\*.phases'\]"):
        affinec.load_into(source, model)
    assert torch.equal(model[0].weight, before)
    affinec.load_into(source, model, ignore=["*.phases"])
    assert model[0].weight.tolist() == [[1, 1]] and model[0].phases.tolist() == [0, 1, 2]
