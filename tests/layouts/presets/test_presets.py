"""The presets against plain slicing, and against transformers' logits."""

import itertools
import random

import pytest
import torch

import affinec
from affinec.layouts.presets.specs import Preset, config_tensors, tensor_dtypes
from examples.tp_forward import logits
from tests.layouts.presets.slicing import assert_same, sliced
from tests.layouts.presets.zoo import KINDS, forms, reshard

DENSE = [
    *("fsdp:dp=7", "fsdp:dp=3,tp=2,replicas=2", "fsdp:dp=17"),
    *("zero:dp=7", "zero:stage=1,dp=7", "zero:stage=2,dp=9,saved=1"),
    *("vllm", "vllm:tp=2,pp=3,replicas=2", "vllm:tp=4", "vllm:tp=2,tied_head=1", "vllm:pp=2,tied_head=1"),
    *("megatron", "megatron:tp=2,pp=2,dp=2", "megatron:tp=4,te=0,vocab=1", "megatron:tp=2,pp=2,vpp=2"),
    *("megatron:pp=3,first=1,last=1", "megatron:pp=2,last=1", "megatron:pp=2,vpp=2,te=0"),
]
SPARSE = [
    *("fsdp:dp=4,stacked=1", "fsdp:dp=2,tp=2,stacked=1"),
    *("vllm:tp=4,ep=4", "vllm:tp=2,ep=4,pp=2,replicas=4", "vllm:ep=5,routed=1"),
    *("megatron:tp=2,ep=3", "megatron:tp=4,ep=2,etp=1,pp=2,vpp=2", "megatron:ep=2,etp=3,dp=12,te=0"),
]


def presets_of(kind):
    """Mistral and Qwen3 add no kind of tensor to those of the others."""
    return {"mistral": DENSE[::2], "qwen3": DENSE[1::2], "qwen3_moe": DENSE + SPARSE}.get(kind, DENSE)


@pytest.mark.parametrize("kind", KINDS)
def test_a_config_declares_the_tensors_that_transformers_saves_in_its_order(saved, kind):
    _, (_, config, weights) = saved(kind)
    assert list(config_tensors(config).items()) == list(forms(weights).items())


@pytest.mark.parametrize(("kind", "preset"), [(kind, preset) for kind in KINDS for preset in presets_of(kind)])
def test_each_direction_equals_plain_slicing(saved, kind, preset):
    _, (_, config, weights) = saved(kind)
    shards = sliced(config, weights, preset)
    assert_same(reshard(config, {0: weights}, "hf", preset), shards)
    assert_same(reshard(config, shards, preset, "hf"), {0: weights})


@pytest.mark.parametrize("kind", KINDS)
def test_any_preset_goes_to_any_other(saved, kind):
    _, (_, config, weights) = saved(kind)
    for source, target in random.Random(kind).sample(list(itertools.permutations(presets_of(kind), 2)), 4):
        assert_same(reshard(config, sliced(config, weights, source), source, target), sliced(config, weights, target))


@pytest.mark.parametrize("preset", ["vllm:tp=2", "vllm:tp=4,ep=4", "megatron:tp=2,ep=3", "fsdp:dp=4,stacked=1"])
def test_experts_that_are_stacked_in_memory_give_the_same_shards(saved, preset):
    model, (_, config, weights) = saved("qwen3_moe")
    memory = model.state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in memory
    assert_same(reshard(config, {0: memory}, "hf", preset, forms(memory)), sliced(config, weights, preset))


def test_uneven_stages_with_virtual_stages(saved):
    _, (_, config, weights) = saved("qwen2")
    config = config | {"num_hidden_layers": 14}
    weights = {name: torch.randn(shape) for name, (_, shape) in config_tensors(config).items()}
    for preset in ("megatron:pp=4,vpp=2,first=2,last=4", "megatron:pp=3,vpp=2,first=2", "vllm:pp=4", "vllm:pp=5"):
        assert_same(reshard(config, {0: weights}, "hf", preset), sliced(config, weights, preset))


@pytest.mark.parametrize("preset", ["hf", "fsdp:dp=3", "fsdp:dp=3,tp=2", "zero:dp=3", "vllm:tp=2", "megatron:pp=2"])
def test_each_tensor_keeps_its_own_dtype_unless_one_is_given(saved, preset):
    _, (_, config, weights) = saved("qwen3_moe")
    mixed = {
        name: x if "norm" in name else x.half() if "gate.w" in name else x.bfloat16() for name, x in weights.items()
    }
    shards = sliced(config, mixed, preset)
    assert_same(reshard(config, {0: mixed}, "hf", preset, forms(mixed)), shards)

    buffer_dtypes = {name: dtype for held in shards.values() for name, (dtype, _) in forms(held).items()}
    assert tensor_dtypes(config, Preset.parse(preset), buffer_dtypes) == forms(mixed)

    for dtype in (torch.float16, torch.float64):
        expected = sliced(config, {name: x.to(dtype) for name, x in mixed.items()}, preset)
        assert_same(reshard(config, {0: mixed}, "hf", preset, forms(mixed), dtype), expected)


def test_flat_partitions_follow_the_parameters_not_the_file(saved):
    _, (_, config, weights) = saved("llama")
    mixed = {name: x if "norm" in name else x.bfloat16() for name, x in weights.items()}
    shards = reshard(config, {0: mixed}, "hf", "zero:stage=2,dp=3", forms(dict(sorted(mixed.items()))))
    for suffix, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        expected = sliced(config, {name: x for name, x in mixed.items() if x.dtype == dtype}, "zero:stage=2,dp=3")
        assert_same({rank: {"flat": held[f"flat.{suffix}"]} for rank, held in shards.items()}, expected)


@pytest.mark.parametrize("preset", ["fsdp:dp=3", "zero:dp=3", "zero:stage=1,dp=3"])
def test_the_general_presets_take_any_tensors_and_cast_only_floats(preset):
    weights = {
        "bool": torch.tensor([True, False]),
        "f32": torch.randn(5, 2),
        "step": torch.tensor(7),
        'odd "{name}" \\': torch.randn(()),
        "nothing": torch.zeros(0, 3),
    }
    shards = reshard({}, {0: weights}, "hf", preset, forms(weights), "bf16")
    rounded = {name: x.bfloat16() if x.is_floating_point() else x for name, x in weights.items()}
    assert_same(reshard({}, shards, preset, "hf", forms(rounded)), {0: rounded})


def test_a_tied_model_that_stores_its_head_too_keeps_it(saved):
    _, (_, config, weights) = saved("qwen3")
    both = weights | {"lm_head.weight": torch.randn(75, 40)}
    shards = reshard(config, {0: both}, "hf", "vllm:tp=2", forms(both))
    assert_same(shards, sliced(config, both, "vllm:tp=2"))
    dtypes = {name: dtype for name, (dtype, _) in forms(shards[0]).items()}
    assert tensor_dtypes(config, Preset.parse("vllm:tp=2"), dtypes) == forms(both)


@pytest.mark.parametrize(
    ("kind", "tp", "options"),
    [*((kind, tp, "") for kind in KINDS for tp in (2, 4)), ("qwen3", 8, ",pp=3"), ("qwen3_moe", 4, ",ep=4")],
)
def test_a_forward_pass_from_the_vllm_shards_matches_transformers(saved, kind, tp, options):
    model, (_, config, weights) = saved(kind)
    shards = reshard(config, {0: weights}, "hf", f"vllm:tp={tp}{options}")
    stages_joined = {
        t: {k: x for rank in range(t, len(shards), tp) for k, x in shards[rank].items()} for t in range(tp)
    }
    tokens = torch.arange(0, 75, 4)
    with torch.no_grad():
        torch.testing.assert_close(
            logits(config, stages_joined, tp, tokens), model(tokens[None]).logits[0], rtol=1e-4, atol=1e-4
        )


def test_a_layout_from_a_preset_says_what_to_allocate(saved):
    model, (folder, config, weights) = saved("qwen2")
    expected = sliced(config, weights, "vllm:tp=2")[1]
    for given in (config, folder, folder / "config.json", model.config):
        layout = affinec.Layout.from_preset("vllm:tp=2,at=4,dtype=bf16", given)
        assert layout.processes == (4, 5)
        assert layout.shapes(1) == {name: (tuple(x.shape), "bfloat16") for name, x in expected.items()}
