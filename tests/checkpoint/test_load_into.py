"""`load_into`, against plain slicing and transformers' own loader."""

import copy
import pickle
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import affinec
from affinec.checkpoint import load
from affinec.checkpoint.execute import executor
from affinec.formats.inputs import InputFile
from tests.checkpoint.models import (
    EMBEDDING,
    HEAD,
    LLAMA,
    TIED,
    assert_equal,
    config_dict,
    dcp_folder,
    hf_folder,
    weights_of,
)
from tests.checkpoint.sharded_loads import load_shards, new_model
from tests.checkpoint.support import bits_of
from tests.launch import launch
from tests.layouts.presets import slicing
from tests.model.tiny_models import tiny
from tests.support import POISON, scattered

pytestmark = [pytest.mark.usefixtures("quick_disk"), pytest.mark.filterwarnings("error::UserWarning:tests")]

UP = "model.layers.1.mlp.up_proj.weight"


def poisoned(tensors, dtype=None):
    return {name: torch.full_like(tensor, 7, dtype=dtype) for name, tensor in tensors.items()}


@pytest.fixture(params=["mapped", "read"])
def way(request, monkeypatch):
    monkeypatch.setattr(executor, "TASK_BYTES", 100)
    monkeypatch.setattr(executor, "CACHED_BYTES", 50)
    monkeypatch.setattr(load, "_MAPPED_BYTES", 0)
    if request.param == "read":
        monkeypatch.setattr(load, "_map_if_cached", lambda *_: None)


@pytest.mark.parametrize("preset", ["vllm:tp=4", "megatron:tp=2,pp=2", "fsdp:dp=3", "zero:stage=2,dp=3"])
def test_a_presets_rank_is_filled_or_made(preset, way, tmp_path):
    weights, (name, options) = weights_of(TIED), preset.split(":")
    source = hf_folder(tmp_path / "in", TIED, weights | {HEAD: weights[EMBEDDING]})
    affinec.convert(source, tmp_path / "ranks", to="megatron:tp=2")
    options = {key: int(value) for key, value in (option.split("=") for option in options.split(","))}
    ranks = getattr(slicing, name)(TIED, weights, **options)
    affinec.load_into(source, made := {}, preset=preset, rank=0)
    assert_equal(made, ranks[0])
    affinec.load_into(tmp_path / "ranks", given := poisoned(ranks[-1], torch.half), preset=preset, rank=len(ranks) - 1)
    assert_equal(given, {key: tensor.half() for key, tensor in ranks[-1].items()})


@pytest.mark.parametrize("save", [hf_folder, dcp_folder])
def test_strided_tensors_are_filled_and_nothing_around_them(save, way, tmp_path):
    weights, rng = weights_of(LLAMA) | {"scalar": torch.tensor(3), "empty": torch.ones(0, 2)}, random.Random(0)
    views = {name: scattered(torch.zeros_like(tensor), rng) for name, tensor in weights.items()}
    affinec.load_into(save(tmp_path / "in", {}, weights), {name: view for name, (view, _) in views.items()})
    for name, (view, memory) in views.items():
        assert_equal(view, weights[name])
        view.zero_()
        assert (memory != POISON).sum() == view.numel() * view.element_size()


def test_a_dcp_folder_of_any_placements_is_cut_anew(saved, way):
    whole, rng = load_file(saved / "sharded.safetensors"), random.Random(0)
    whole = {name: tensor for name, tensor in whole.items() if tensor.numel() < 9999}
    state = {name: scattered(torch.zeros_like(tensor), rng)[0] for name, tensor in whole.items()}
    affinec.load_into(saved / "sharded", state, strict=False)
    assert all((bits_of(state[name]) == bits_of(tensor)).all() for name, tensor in whole.items())
    affinec.load_into(saved / "sharded", shards := {}, preset="zero:dp=5", rank=2, ignore=["wide"])
    for name, tensor in whole.items():
        size = -(-tensor.numel() // 5)
        assert (bits_of(shards[name])[: len(part := bits_of(tensor).ravel()[2 * size : 3 * size])] == part).all()


@pytest.mark.parametrize("kind", ["llama", "mixtral", "llava", "qwen3_vl_moe"])
def test_a_module_gets_what_from_pretrained_gives(kind, tmp_path):
    model = tiny(kind)
    model.save_pretrained(tmp_path / "saved")
    published = load_file(tmp_path / "saved" / "model.safetensors")
    for source in tmp_path / "saved", dcp_folder(tmp_path / "dcp", config_dict(model), model.state_dict()):
        affinec.load_into(source, other := tiny(kind, seed=1).bfloat16())
        assert_equal(other.state_dict(), copy.deepcopy(model).bfloat16().state_dict())
        affinec.load_into(source, state := poisoned(published))
        assert_equal(state, published)
    affinec.load_into(tmp_path / "saved", state := poisoned(model.state_dict()))
    assert_equal(state, model.state_dict())


def test_a_models_body_loads_from_files_with_a_head(tmp_path):
    model = tiny("qwen3_moe")
    model.save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match=f"`{HEAD}`, which the target lacks"):
        affinec.load_into(tmp_path / "in", body := tiny("qwen3_moe", seed=1).model)
    assert_equal(body.state_dict(), model.model.state_dict())


REFUSED = {
    "shape": (lambda state: state | {UP: state[UP].T}, {}, f"transposed: `{UP}`"),
    "name": (lambda state: state | {"extra": torch.full((1,), 7.0)}, {}, "missing: `extra`"),
    "integers": (lambda state: state | {UP: state[UP].int()}, {}, "only floating types can be cast"),
    "tied": (lambda state: state | {HEAD: state[EMBEDDING]}, {}, "are the same memory in the target, but differ"),
    "overlap": (lambda state: state | {"model.norm.weight": state[UP][0]}, {}, "share memory"),
    "expanded": (lambda state: state | {UP: state[UP][:1].expand(12, 8)}, {}, "may share memory"),
    "part": (lambda state: {UP: state[UP]}, {"strict": True}, "which the target lacks"),
    "not the preset's": (lambda state: state, {"preset": "vllm"}, "which rank 0 of `vllm` does not hold"),
    "too few": (lambda state: {UP: state[UP]}, {"preset": "fsdp"}, f"`{EMBEDDING}` is missing"),
    "another rank's": (
        lambda state: state,
        {"preset": "fsdp:dp=2", "rank": 1},
        r"has the shape \[10, 8\], not \[5, 8\]",
    ),
    "no rank": (lambda state: state, {"preset": "fsdp:dp=2"}, "say which to load"),
    "no such rank": (lambda state: state, {"preset": "fsdp:dp=2", "rank": 2}, "from 0 to 1"),
}


@pytest.mark.parametrize(("change", "keywords", "words"), REFUSED.values(), ids=REFUSED)
def test_a_mismatch_is_refused_before_anything_is_written(change, keywords, words, tmp_path):
    weights = weights_of(LLAMA)
    state = change(poisoned(weights))
    with pytest.raises(affinec.AffinecError, match=words):
        affinec.load_into(hf_folder(tmp_path / "in", LLAMA, weights), state, **keywords)
    assert all((tensor == 7).all() for tensor in state.values())


def test_a_part_of_a_model_is_loaded_on_request(tmp_path):
    model = tiny("llama")
    model.save_pretrained(tmp_path / "in")
    shallow = tiny("llama", seed=1, num_hidden_layers=1)
    with pytest.raises(affinec.InvalidMapError, match=r"`model\.layers\.1\."):
        affinec.load_into(tmp_path / "in", shallow)
    affinec.load_into(tmp_path / "in", shallow, strict=False)
    assert_equal(shallow.model.layers[0].state_dict(), model.model.layers[0].state_dict())
    shallow.model.norm.weight.data.fill_(7)
    affinec.load_into(tmp_path / "in", shallow, ignore=["model.layers.1.*", "model.norm.*"])
    assert (shallow.model.norm.weight == 7).all()


def test_a_value_that_overflows_is_an_error(way, tmp_path):
    source = hf_folder(tmp_path / "in", None, {"w": torch.tensor([1.0, 1e5])})
    with pytest.raises(affinec.TransferError, match="`w` has the value 100000") as error:
        affinec.load_into(source, {"w": torch.zeros(2, dtype=torch.half)})
    assert error.value.targets_touched


def test_scaled_values_are_never_taken_for_weights(tmp_path):
    tensors = {"a.weight": torch.ones(2, 2).to(torch.float8_e4m3fn), "a.weight_scale": torch.full((1,), 3.0)}
    source = hf_folder(tmp_path / "in", None, tensors)
    for state in {"a.weight": torch.zeros(2, 2)}, {"a.weight": tensors["a.weight"].clone()}:
        with pytest.raises(affinec.FormatError, match="is quantized"):
            affinec.load_into(source, state, strict=False)
    affinec.load_into(source, state := {name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    assert state["a.weight_scale"] == 3 and (state["a.weight"].float() == 1).all()


def test_only_the_share_is_read(tmp_path, monkeypatch):
    source = hf_folder(tmp_path / "in", None, {name: torch.randn(512, 256) for name in "ab"})
    lengths, fill = [], InputFile.fill
    monkeypatch.setattr(load, "_map_if_cached", lambda *_: None)
    monkeypatch.setattr(InputFile, "fill", lambda *arguments: lengths.append(len(arguments[3])) or fill(*arguments))
    affinec.load_into(source, shards := {}, preset="fsdp:dp=4", rank=1)
    assert 0 <= sum(lengths) - sum(tensor.nbytes for tensor in shards.values()) < 1024


def test_the_chunks_of_other_ranks_are_not_opened(saved, way, tmp_path):
    source, whole = shutil.copytree(saved / "sharded", tmp_path / "in"), load_file(saved / "sharded.safetensors")
    metadata = pickle.loads((source / ".metadata").read_bytes())
    metadata.state_dict_metadata = {"rows": metadata.state_dict_metadata["rows"]}
    metadata.storage_data = {index: place for index, place in metadata.storage_data.items() if index.fqn == "rows"}
    (source / ".metadata").write_bytes(pickle.dumps(metadata))
    (source / "__3_0.distcp").write_bytes(b"")
    affinec.load_into(source, shards := {}, preset="fsdp:dp=5", rank=2)
    assert_equal(shards, {"rows": whole["rows"].chunk(5)[2]})
    with pytest.raises(affinec.TransferError, match="is cut short"):
        affinec.load_into(source, state := poisoned({"rows": whole["rows"]}))
    assert (state["rows"] == 7).all()


def test_dtensors_and_an_fsdp_module_are_filled_with_no_collective(tmp_path):
    source = hf_folder(tmp_path / "in", None, new_model().state_dict())
    assert launch(load_shards, 2, source) == [[True] * 12] * 2


@pytest.mark.parametrize("form", [lambda model: model, torch.nn.Module.state_dict])
def test_a_model_gets_its_buffers_and_must_have_the_checkpoints_config(form, tmp_path):
    model, other = tiny("llama"), tiny("llama", seed=1, rms_norm_eps=0.5)
    model.save_pretrained(tmp_path)
    other.model.rotary_emb.inv_freq.fill_(3)
    with pytest.raises(affinec.InvalidMapError, match=r"`rms_norm_eps` is .* in the checkpoint's config and 0.5"):
        affinec.load_into(tmp_path, form(other))
    affinec.load_into(tmp_path, form(other), config=other.config)
    assert_equal(other.state_dict(), model.state_dict())
    assert torch.equal(other.model.rotary_emb.inv_freq, model.model.rotary_emb.inv_freq)


def test_one_ranks_file_from_another_step_is_refused(tmp_path):
    weights = weights_of(LLAMA)
    for name, step in (("old", weights), ("new", poisoned(weights))):
        affinec.convert(hf_folder(tmp_path / f"{name}.hf", LLAMA, step), tmp_path / name, to="vllm:tp=2")
    shutil.copy(tmp_path / "new" / "rank-00001.safetensors", tmp_path / "old")
    for preset in (None, "hf"):
        with pytest.raises(affinec.FormatError, match=r"replicas of `.*norm.weight` differ"):
            affinec.load_into(tmp_path / "old", state := poisoned(weights), preset=preset)
        assert_equal(state, poisoned(weights))

    (tmp_path / "old" / "affinec.json").unlink()
    with pytest.raises(affinec.FormatError, match=r"give it with from_='PRESET'$"):
        affinec.load_into(tmp_path / "old", state)
