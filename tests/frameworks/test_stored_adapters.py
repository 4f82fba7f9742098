"""Adapters that the real peft has saved, merged from their files."""

import dataclasses
import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import affinec
from affinec.checkpoint.execute import merges
from tests.frameworks.adapters import (
    CASES,
    adapted,
    assert_same_bits,
    assert_same_logits,
    base_of,
    blank,
    learn,
    lora,
    sent,
    trained,
)
from tests.layouts.presets.slicing import sliced


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(merges, "_KEPT_BYTES", 1000)
    monkeypatch.setattr(merges, "_SQUARED_AT_ONCE", 50)


def saved(folder, base, model):
    """The folders of the base model and of the adapter."""
    base.save_pretrained(folder / "base")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model.save_pretrained(folder / "adapter")
    return folder / "base", folder / "adapter"


def saved_case(folder, case, dtype=torch.float32):
    return saved(folder, base_of(CASES[case][0]).to(dtype), trained(case, dtype))


def loaded(folder, auto=transformers.AutoModelForCausalLM):
    return auto.from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("case", CASES)
def test_files_give_the_bits_of_a_live_model(tmp_path, case):
    base, adapter = saved_case(tmp_path, case, torch.bfloat16)
    affinec.convert(base, tmp_path / "out", to="hf", adapter=adapter)
    assert_same_bits(loaded(tmp_path / "out"), sent(trained(case, torch.bfloat16), blank(case, torch.bfloat16)))
    affinec.load_into(base, target := blank(case), adapter=adapter)
    assert_same_bits(target, sent(trained(case, torch.bfloat16), blank(case)))


@pytest.mark.parametrize("case", ["plain", "DoRA", "experts"])
def test_the_bits_depend_on_the_layout_of_neither_input(tmp_path, case):
    base, adapter = saved_case(tmp_path, case)
    affinec.convert(base, tmp_path / "whole", to="hf", adapter=adapter)
    whole = load_file(tmp_path / "whole" / "model.safetensors")
    for number, (of_base, of_adapter) in enumerate([("megatron:tp=2", "fsdp:dp=3"), ("zero:dp=3", "dcp")]):
        paths = [tmp_path / f"{name}{number}" for name in ("base", "adapter", "out")]
        affinec.convert(base, paths[0], to=of_base)
        affinec.convert(adapter, paths[1], to=of_adapter)
        affinec.convert(paths[0], paths[2], to="vllm:tp=2", adapter=paths[1], memory=1)
        expected = sliced(json.loads((base / "config.json").read_text()), whole, "vllm:tp=2")
        for rank in range(2):
            assert_same_bits(load_file(paths[2] / f"rank-{rank:05}.safetensors"), expected[rank])


def test_a_merge_is_cast_once_and_quantized_as_the_merged_model_is(tmp_path):
    def wide():
        return base_of("llama", hidden_size=128, intermediate_size=256, head_dim=64).bfloat16()

    base, adapter = saved(tmp_path, wide(), model := adapted(wide()))
    affinec.convert(base, tmp_path / "f32", to="hf", adapter=adapter, dtype="f32")
    assert_same_bits(loaded(tmp_path / "f32"), sent(model, wide().float()))
    affinec.convert(base, tmp_path / "merged", to="hf", adapter=adapter)
    affinec.convert(tmp_path / "merged", tmp_path / "two steps", to="hf", quantize="fp8")
    affinec.convert(base, tmp_path / "one step", to="hf", adapter=adapter, quantize="fp8")
    one, two = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("one step", "two steps"))
    assert one == two
    with pytest.raises(affinec.FormatError, match="which the model has as f8e4m3"):
        affinec.convert(tmp_path / "one step", tmp_path / "no", to="hf", adapter=adapter)


@pytest.mark.parametrize(
    ("settings", "stays_tied"),
    [
        ({}, True),
        ({"target_modules": ["embed_tokens"]}, False),
        ({"target_modules": ["lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"modules_to_save": ["embed_tokens"]}, False),
        ({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, True),
        ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
)
def test_a_tie_stays_unless_the_adapter_undoes_it(tmp_path, settings, stays_tied):
    model = adapted(base_of("llama", tie_word_embeddings=True), **settings)
    base, adapter = saved(tmp_path, base_of("llama", tie_word_embeddings=True), model)
    affinec.convert(base, tmp_path / "out", to="hf", adapter=adapter)
    assert_same_logits(result := loaded(tmp_path / "out"), model)
    assert result.config.tie_word_embeddings == stays_tied
    affinec.load_into(base, target := base_of("llama", 1, tie_word_embeddings=stays_tied), adapter=adapter)
    assert_same_logits(target, model)
    if not stays_tied:
        with pytest.raises(affinec.InvalidMapError, match=r"trained them apart: .*=False`$"):
            affinec.load_into(base, base_of("llama", tie_word_embeddings=True), adapter=adapter)


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens"])
def test_a_trained_copy_does_not_overwrite_what_the_target_ties_it_to(tmp_path, module):
    def tied(**settings):
        return adapted(base_of("llama", tie_word_embeddings=True), **settings)

    (model := tied(modules_to_save=[module])).save_pretrained(tmp_path)
    with pytest.raises(affinec.InvalidMapError, match=f"{module}` in `modules_to_save`"):
        affinec.load_into(tmp_path, target := tied())
    assert_same_bits(target, tied())
    affinec.load_into(tmp_path, target := learn(tied(modules_to_save=[module]), seed=9))
    assert_same_logits(target, model)


def test_added_tokens_come_with_the_adapter(tmp_path):
    (grown := base_of("llama")).resize_token_embeddings(44, mean_resizing=False)
    model = adapted(grown, modules_to_save=["embed_tokens", "lm_head"])
    base, adapter = saved(tmp_path, base_of("llama"), model)
    for folder in (base, adapter):
        (folder / "tokenizer.json").write_text(folder.name)
    affinec.convert(base, tmp_path / "out", to="hf", adapter=adapter)
    assert_same_logits(loaded(tmp_path / "out"), model)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "adapter"


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl_moe", "mixtral"])
def test_an_adapter_finds_weights_that_files_have_under_other_names(tmp_path, kind):
    experts = {} if kind == "gemma3" else {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = adapted(base_of(kind), target_modules=["q_proj"], modules_to_save=["input_layernorm"], **experts)
    base, adapter = saved(tmp_path, base_of(kind), model)
    affinec.convert(base, tmp_path / "out", to="hf", adapter=adapter)
    assert_same_bits(loaded(tmp_path / "out", type(base_of(kind))), sent(model, base_of(kind, 1)))


def test_an_adapter_beside_a_model_is_merged_where_it_cannot_go_along(tmp_path):
    base, adapter = saved_case(tmp_path, "plain")
    shutil.copytree(adapter, base, dirs_exist_ok=True)
    expected = sent(trained("plain"), blank("plain"))
    for name, options in {"dcp": {"to": "dcp"}, "named": {"to": "hf", "adapter": base}}.items():
        affinec.convert(base, tmp_path / name, **options)
        assert not list((tmp_path / name).glob("adapter*"))
        affinec.load_into(tmp_path / name, target := blank("plain"))
        assert_same_bits(target, expected)
    affinec.load_into(base, target := blank("plain"))
    assert_same_bits(target, expected)
    with pytest.raises(affinec.FormatError, match="has an adapter of its own"):
        affinec.convert(base, tmp_path / "no", to="hf", adapter=adapter)


def trainers_checkpoint(folder, model):
    """As a trainer saves the state dict of a wrapped model, with a further adapter for its reference policy."""
    model.peft_config["default"].save_pretrained(folder)
    model.add_adapter("ref", dataclasses.replace(model.peft_config["default"], bias="none"))
    state = {f"module.{n}": t for n, t in model.state_dict().items()}
    (folder / "model").mkdir()
    torch.save(state, folder / "model" / "pytorch_model.bin")
    return folder


@pytest.mark.parametrize("case", ["trained copies", "DoRA", "transposed", "experts"])
def test_a_trainers_checkpoint_gives_the_merged_model_the_adapter_or_the_base(tmp_path, case):
    base, _ = saved_case(tmp_path, case)
    step, model = trainers_checkpoint(tmp_path / "checkpoint-5", trained(case)), trained(case)
    affinec.convert(step, tmp_path / "merged", to="hf", config=base)
    assert_same_bits(loaded(tmp_path / "merged"), sent(model, blank(case)))
    affinec.convert(step, tmp_path / "alone", to="adapter", config=base)
    assert_same_logits(peft.PeftModel.from_pretrained(loaded(base), tmp_path / "alone"), model)
    affinec.convert(step, tmp_path / "plain", to="hf", config=base, base_only=True)
    with model.disable_adapter():
        assert_same_logits(loaded(tmp_path / "plain"), model)


@pytest.mark.parametrize("case", ["trained copies", "DoRA", "transposed", "experts"])
def test_a_model_with_lora_layers_is_filled_with_no_merge(tmp_path, case):
    base, adapter = saved_case(tmp_path, case)
    step, model = trainers_checkpoint(tmp_path / "checkpoint-5", trained(case)), trained(case)

    def fresh(base_model):
        return learn(peft.get_peft_model(base_model, lora(**CASES[case][1]), adapter_name="policy"), seed=9)

    affinec.load_into(adapter, target := fresh(loaded(base)))
    assert_same_logits(target, model)
    affinec.load_into(base, target := fresh(blank(case)), adapter=adapter)
    assert_same_logits(target, model)
    affinec.load_into(step, target := fresh(blank(case)))
    assert_same_logits(target, model)


def test_a_model_whose_adapter_has_other_settings_is_not_filled(tmp_path):
    _, adapter = saved(tmp_path, base_of("llama"), adapted(base_of("llama")))
    for settings, words in [
        ({"lora_alpha": 6}, "has the scale 2, but"),
        ({"target_modules": "all-linear"}, "k_proj"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["lm_head"]}, "lm_head"),
    ]:
        with pytest.raises(affinec.InvalidMapError, match=f"(?s){words}.*make the model with"):
            affinec.load_into(adapter, adapted(base_of("llama"), **settings))


def test_the_advice_for_a_target_with_an_adapter_works(tmp_path):
    base, _ = saved(tmp_path, base_of("llama"), model := adapted(base_of("llama")))
    target = adapted(base_of("llama", 1))
    with pytest.raises(affinec.InvalidMapError, match="base_only=True"):
        affinec.load_into(base, target)
    affinec.load_into(base, target, base_only=True)
    with target.disable_adapter():
        assert_same_logits(target, base_of("llama"))
    for source in (model, base_of("llama")):
        with pytest.raises(affinec.InvalidMapError, match=r"a model with no adapter .* both state dicts"):
            sent(source, target)
    sent(model.state_dict(), learn(target, seed=9).state_dict())
    assert_same_logits(target, model)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.1\..*_proj", "exclude_modules": ".*o_proj"},
        {"layers_to_transform": [1], "modules_to_save": ["score", "norm"]},
        {"layers_to_transform": [0], "layers_pattern": ["h", "layers"]},
        {"target_modules": ["q_proj", "model.layers.0.mlp.up_proj"], "layers_to_transform": [1]},
        {"target_modules": [], "target_parameters": ["q_proj.weight"]},
    ],
)
def test_every_way_to_choose_modules_agrees_with_its_factors(tmp_path, settings):
    base, adapter = saved(tmp_path, base_of("llama"), model := adapted(base_of("llama"), **settings))
    affinec.load_into(base, target := blank("plain"), adapter=adapter)
    assert_same_logits(target, model)


def test_a_models_own_state_does_not_fill_it_with_another_scale_or_while_it_is_merged(tmp_path):
    step = trainers_checkpoint(tmp_path, model := adapted(base_of("llama")))
    affinec.load_into(step, target := adapted(base_of("llama", 1)), strict=False)
    assert_same_logits(target, model)
    target.merge_adapter()
    for refused, words in [(target, "has merged"), (adapted(base_of("llama"), lora_alpha=6), "has the scale 2, but")]:
        with pytest.raises(affinec.InvalidMapError, match=words):
            affinec.load_into(step, refused, strict=False)


def test_pissa_fills_only_a_model_whose_base_it_has_changed(tmp_path):
    base, adapter = saved(tmp_path, base_of("llama"), model := adapted(base_of("llama"), init_lora_weights="pissa"))
    affinec.load_into(adapter, target := learn(adapted(base_of("llama"), init_lora_weights="pissa"), seed=9))
    assert_same_logits(target, model)
    with pytest.raises(affinec.FormatError, match="changed the base weights"):
        affinec.load_into(base, target, adapter=adapter)
    with pytest.raises(affinec.FormatError, match="changed the base weights"):
        affinec.load_into(adapter, adapted(base_of("llama")))


def test_a_variant_does_not_fill_plain_lora(tmp_path):
    model = adapted(base_of("llama"), alora_invocation_tokens=[3], task_type="CAUSAL_LM")
    _, adapter = saved(tmp_path, base_of("llama"), model)
    with pytest.raises(affinec.InvalidMapError, match="is that of LoRA with `alora_invocation_tokens`"):
        affinec.load_into(adapter, adapted(base_of("llama")))


def test_trained_biases_are_not_taken_for_a_base_model(tmp_path):
    model, step = trained("transposed"), tmp_path / "checkpoint-5"
    model.peft_config["default"].save_pretrained(step)
    torch.save({n: p.data for n, p in model.named_parameters() if p.requires_grad}, step / "pytorch_model.bin")
    affinec.convert(step, tmp_path / "out", to="hf")
    assert_same_logits(peft.PeftModel.from_pretrained(base_of("gpt2"), tmp_path / "out"), model)


def without(part):
    return lambda tensors: {name: values for name, values in tensors.items() if part not in name}


FAULTS = {
    "has no tensors": ({}, without("lora")),
    "has no values for": ({}, lambda tensors: {name: values.new_zeros(0) for name, values in tensors.items()}),
    "lacks .*lora_B": ({}, without("1.mlp.down_proj.lora_B")),
    "no factors for `model.layers.1.mlp.down_proj": ({}, without("1.mlp.down_proj")),
    "no factors for `model.layers.0.mlp.down_proj": ({}, without("down_proj")),
    "no factors for `model.layers.1.self_attn.q_proj": ({"target_modules": "all-linear"}, without("1.self_attn")),
    "lacks .*lora_magnitude_vector": ({"use_dora": True}, dict),
    "gives it the rank 4": ({"r": 4}, dict),
    "the model has no such weights": ({}, lambda tensors: {n.replace(".1.", ".7."): t for n, t in tensors.items()}),
    "do not fit": ({}, lambda tensors: {name: t.repeat(1, 1 + ("lora_A" in name)) for name, t in tensors.items()}),
    "has no place": ({}, lambda tensors: tensors | {"base_model.model.x.lora_E": torch.ones(1)}),
    "is that of IA3": ({"peft_type": "IA3"}, dict),
    "alora_invocation_tokens": ({"alora_invocation_tokens": [3]}, dict),
    "changed the base weights": ({"init_lora_weights": "pissa_niter_4"}, dict),
    "no regular expression": ({"alpha_pattern": {"(": 2}}, dict),
    "down_proj`, which `target_modules`": ({"target_modules": ["q_proj"]}, dict),
    "q_proj`, which `target_modules`": ({"target_modules": ".*down_proj"}, dict),
    "q_proj`, which `exclude_modules`": ({"exclude_modules": ["q_proj"]}, dict),
    "layers.1.* which `layers_to_transform`": ({"layers_to_transform": 0}, dict),
    "lacks `lm_head`": ({"modules_to_save": ["score", "lm_head"]}, dict),
    "'5' for `lora_alpha`": ({"lora_alpha": "5"}, dict),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_faulty_adapter_is_refused_and_nothing_is_written(tmp_path, words):
    base, adapter = saved(tmp_path, base_of("llama"), adapted(base_of("llama")))
    (settings, change), config, file = (
        FAULTS[words],
        adapter / "adapter_config.json",
        adapter / "adapter_model.safetensors",
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(change({name: values.clone() for name, values in load_file(file).items()}), file)
    with pytest.raises(affinec.AffinecError, match=words):
        affinec.convert(base, tmp_path / "out", to="hf", adapter=adapter)
    assert not (tmp_path / "out").exists()


def test_an_adapter_that_has_lost_the_experts_of_a_layer_is_refused(tmp_path):
    base, adapter = saved_case(tmp_path, "experts")
    file = adapter / "adapter_model.safetensors"
    save_file(without("1.mlp.experts")({name: values.clone() for name, values in load_file(file).items()}), file)
    with pytest.raises(affinec.FormatError, match=r"no factors for `model\.layers\.1\.mlp\.experts"):
        affinec.load_into(base, blank("experts"), adapter=adapter)


def test_the_adapter_is_never_replaced_by_the_output(tmp_path):
    base, adapter = saved_case(tmp_path, "plain")
    with pytest.raises(affinec.AffinecError, match="input"):
        affinec.convert(base, adapter, to="hf", adapter=adapter, force=True)
    assert (adapter / "adapter_model.safetensors").exists()


@pytest.mark.parametrize(
    ("kind", "targets"),
    [("qwen3_moe", "all-linear"), ("mixtral", ["q_proj", "gate"]), ("gpt_oss", "all-linear"), ("gpt2", None)],
)
def test_targets_that_peft_rewrites_are_not_taken_for_lost_layers(tmp_path, kind, targets):
    base, adapter = saved(tmp_path, base_of(kind), model := adapted(base_of(kind), target_modules=targets))
    affinec.load_into(base, target := base_of(kind, 1), adapter=adapter)
    assert_same_logits(target, model)
