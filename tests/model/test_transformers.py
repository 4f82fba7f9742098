"""What affinec learns from transformers, against what `save_pretrained` writes and `from_pretrained` loads."""

import math
import random
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import affinec
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL, LOGICAL, Tensor
from affinec.layouts.builder import LayoutBuilder, Shard
from affinec.model.tensor_map import MapBuilder, flipped, reexpress
from affinec.model.transformers.model import UnknownModelError, config_of, known_model
from affinec.model.transformers.trace import trace
from tests.model.tiny_models import CONFIGS, tiny


def random_boxes(state, rng):
    """A layout with a random box of each tensor on rank 0, and all of it on rank 1. Also the buffers' values."""
    builder, values = LayoutBuilder(Tensor(name, DType.f32, tuple(x.shape)) for name, x in state.items()), {}
    for name, x in state.items():
        shape, shards = tuple(x.shape), {}
        corner = tuple(rng.randrange(size) for size in shape)
        sizes = tuple(rng.randint(1, size - at) for size, at in zip(shape, corner, strict=True))
        for rank, (start, size) in enumerate([(corner, sizes), ((0,) * x.ndim, shape)]):
            shards[rank] = Shard(size)
            shards[rank].add(0, shape, start, size, (0,) * x.ndim)
            values[name, rank] = x[tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))]
        builder.add(name, DType.f32, builder.sharding(shards), [name])
    return builder.finish("boxes"), values


def assert_filled_from(layout, tensors, values):
    for rank in range(layout.size):
        for _, buffer, variant in layout.held_by(rank):
            filled = np.full(math.prod(buffer.shapes[variant]), np.nan, np.float32)
            for part in buffer.parts:
                blocks, flat = part.pieces.of(variant), tensors[part.tensor].flatten().numpy()
                for row in range(len(blocks)):
                    filled[part.base + blocks.addresses(row, LOCAL)] = flat[blocks.addresses(row, LOGICAL)]
            assert np.array_equal(filled, values[buffer.name, rank].flatten().numpy()), buffer.name


@pytest.mark.parametrize("kind", CONFIGS)
def test_the_tensors_and_the_map_are_those_of_save_pretrained(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path)
    files, known = load_file(tmp_path / "model.safetensors"), known_model(model)
    shapes = {name: tuple(x.shape) for name, x in files.items()}
    assert {name: t.shape for name, t in known.published.items() if name not in known.tied} == shapes
    assert [(name, t.shape) for name, t in known.in_memory.items()] == [
        (n, x.shape) for n, x in model.state_dict().items()
    ]

    state = {name: x for name, x in model.state_dict().items() if name not in known.tied_in_memory}
    layout, values = random_boxes(state, random.Random(0))
    for tensor_map in (known.to_published, known.to_files(shapes)):
        published = reexpress(layout, tensor_map)
        assert {name: t.shape for name, t in published.tensors.items()} == shapes
        assert_filled_from(published, files, values)


def test_files_may_hold_experts_transposed_or_lack_the_prefix():
    model = tiny("qwen3_vl_moe")
    state = model.state_dict()
    files = {n.removeprefix("model."): x.transpose(1, 2) if ".experts." in n else x for n, x in state.items()}
    layout, values = random_boxes(state, random.Random(1))
    tensor_map = known_model(model).to_files({name: tuple(x.shape) for name, x in files.items()})
    assert_filled_from(reexpress(layout, tensor_map), files, values)


def shuffled(state, seed):
    """Random moves of elements, of the kinds that transformers' conversions make."""
    rng = random.Random(seed)
    x = torch.stack([state["a"], state["b"]], rng.randrange(3))
    for _ in range(3):
        x = x.permute(rng.sample(range(x.ndim), x.ndim)).reshape(rng.choice([(4, 6, 4), (2, 3, 16), (12, 2, 2, 2)]))
        axis = rng.randrange(x.ndim)
        x = torch.cat(x.tensor_split([rng.randrange(1, x.shape[axis])], axis)[::-1], dim=axis)
    return {"even": x[::2].clone(), "odd": x[1::2].transpose(0, -1)}


@pytest.mark.parametrize("seed", range(25))
def test_a_trace_finds_where_elements_go(seed):
    state = dict(zip("ab", torch.arange(96.0).view(2, 8, 6), strict=True))
    shapes = dict.fromkeys(state, (8, 6))
    builder = MapBuilder(shapes)
    for name, traced in trace(lambda given: shuffled(given, seed), shapes).items():
        builder.new[name] = traced.shape
        for origin, there, here, axes in traced.pieces:
            builder.link(origin, name, there, here, flipped(axes))
    layout, values = random_boxes(state, random.Random(seed))
    assert_filled_from(reexpress(layout, builder.finish()), shuffled(state, seed), values)


@pytest.mark.parametrize(
    "change", [lambda x: x + 1, lambda x: x.mul_(2), lambda x: x[:-1], lambda x: torch.cat([x, x.new_zeros(1)])]
)
def test_a_conversion_that_does_more_than_move_is_refused(change):
    def saved(model, state):
        return state | {"model.norm.weight": change(state["model.norm.weight"])}

    model = tiny("llama")
    with mock.patch("affinec.model.transformers.installed.saved", saved):
        tensor_map = known_model(config_of(model) | {"unlike the others": id(change)}).to_published
    with pytest.raises(affinec.InvalidMapError, match=r"`model\.norm\.weight` differs .* by more than the order"):
        reexpress(random_boxes(model.state_dict(), random.Random(0))[0], tensor_map)


def test_ties_f32_and_tolerated_keys(tmp_path):
    llama = known_model(CONFIGS["llama"] | {"model_type": "llama"})
    assert llama.tied == {"lm_head.weight": "model.embed_tokens.weight"}
    assert llama.base_model_prefix == "model"
    assert llama.may_be_surplus("model.layers.0.self_attn.rotary_emb.inv_freq")
    assert not llama.may_be_surplus("model.norm.weight") and not llama.may_be_missing("model.norm.weight")

    saved = tiny("glm4_moe")
    saved.save_pretrained(tmp_path)
    model = type(saved).from_pretrained(tmp_path, dtype=torch.bfloat16)
    kept, glm = {name for name, x in model.state_dict().items() if x.dtype == torch.float32}, known_model(model)
    assert "model.layers.1.mlp.gate.e_score_correction_bias" in kept
    assert glm.kept_in_f32(DType.bf16) == kept
    assert {name for name, tensor in glm.published.items() if tensor.dtype != DType.bf16} == kept


def test_an_unknown_model_is_named_and_its_code_is_not_run():
    remote = {"model_type": "novel", "auto_map": {"AutoConfig": "nobody/nothing--code.Config"}}
    with pytest.raises(UnknownModelError, match="does not know the model_type `novel`"):
        known_model(remote)
    with pytest.raises(UnknownModelError, match="cannot build this config"):
        known_model({"model_type": "llama", "hidden_size": "wide"})
    with (
        mock.patch("importlib.util.find_spec", return_value=None),
        pytest.raises(UnknownModelError, match="not installed"),
    ):
        known_model({"model_type": "llama"})
