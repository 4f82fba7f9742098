"""torch.save files, the folders of a run, formats that are only named, the Hub, and damaged trainers' checkpoints."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from affinec.formats.model_entries import find_model
from affinec.formats.registry import open_checkpoint
from affinec.layouts.presets.specs import config_tensors
from tests.checkpoint.imitations import save_mp_rank, save_zero
from tests.checkpoint.support import run

GRID = torch.arange(60.0).reshape(6, 10) / 7
TENSORS = {"w": GRID, "b": torch.arange(5.0), "one": torch.ones(1)}


@pytest.fixture
def converted(tmp_path):
    """Gives the tensors that an input converts to, or else the error."""

    def convert(path, *options):
        fault = run("convert", path, tmp_path / "out", "--to", "hf", "--force", *options)
        return fault or load_file(tmp_path / "out" / "model.safetensors")

    return convert


def assert_equal(found, expected):
    assert isinstance(found, dict), found
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_model_bin_with_views_of_one_storage(tmp_path, converted, zipped):
    views = {"whole": GRID, "tied": GRID, "turned": GRID.T, "part": GRID[2:, 1::3], "wide": GRID[0].expand(3, 10)}
    views |= {"parameter": torch.nn.Parameter(GRID.half()), "scalar": torch.tensor(3), "empty": GRID[:0]}
    views |= {"double": GRID.double()}
    (tmp_path / "in").mkdir()
    torch.save(views, tmp_path / "in" / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert_equal(converted(tmp_path / "in"), views)
    save_file(TENSORS, tmp_path / "in" / "model.safetensors")
    assert_equal(converted(tmp_path / "in"), TENSORS)


def test_an_index_names_the_parts(tmp_path, converted):
    (folder := tmp_path / "in").mkdir()
    homes = {name: f"pytorch_model-0000{number}-of-00003.bin" for number, name in enumerate(TENSORS, 1)}
    for name, file in homes.items():
        torch.save({name: TENSORS[name]}, folder / file)
    assert "pytorch_model.bin.index.json is missing" in converted(folder)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_equal(converted(folder), TENSORS)
    torch.save({"b": TENSORS["b"], "w": -GRID}, folder / homes["b"])
    assert "`w` is in both" in converted(folder)
    torch.save({}, folder / homes["b"])
    assert "does not hold `b`" in converted(folder)


def test_a_training_loop_s_own_file_gives_its_model(tmp_path, converted, capsys):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.bias]["momentum_buffer"] = torch.ones(2)
    state = {"epoch": 3, "loss": torch.ones(()), "model_state_dict": model.state_dict()}
    torch.save(state | {"optimizer_state_dict": optimizer.state_dict()}, tmp_path / "last.pt")
    assert_equal(converted(tmp_path / "last.pt"), dict(model.state_dict()))
    assert "not part of the model: `loss`, `optimizer_state_dict.state.1." in capsys.readouterr().err
    assert list(converted(tmp_path / "last.pt", "--prefix", "optimizer_state_dict.state.1.")) == ["momentum_buffer"]
    torch.save(model, tmp_path / "module.pt")
    assert "save a model's state_dict()" in converted(tmp_path / "module.pt")
    torch.save({"w": GRID.to_sparse()}, tmp_path / "sparse.pt")
    assert "not a plain, dense tensor" in converted(tmp_path / "sparse.pt")


@pytest.mark.parametrize(
    ("paths", "model"),
    [
        (["model.norm", "lm_head"], ["model.norm", "lm_head"]),
        (["model/model.norm", "model/lm_head", "optim/state/0"], ["model.norm", "lm_head"]),
        (["app/model/w", "app/optim/state/w/step", "ema/w"], ["w"]),
        (["model.norm", "optimizer/state.w", "train_state/step"], ["model.norm"]),
        (["w", "optim.state.w.step", "optimizer.weight"], ["w", "optimizer.weight"]),
        (["actor/w", "critic/w", "optimizer_0/w"], ["actor.w", "critic.w"]),
        (["model/w", "model/block/w"], ["model.w", "model.block.w"]),
        (["optim/state/a/step", "optim/state/b/step"], ["optim.state.a.step", "optim.state.b.step"]),
    ],
)
def test_the_model_is_told_by_the_keys_around_it(paths, model):
    assert list(find_model({path.replace("/", "."): tuple(path.split("/")) for path in paths})) == model


def save_step(folder, step):
    folder.mkdir(parents=True)
    save_file({"step": torch.tensor(step)}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("pattern", "tracker", "text", "step"),
    [
        ("step-{}", None, None, 10),
        ("checkpoint/step-{}", None, None, 10),
        ("checkpoint-{}/pytorch_model_fsdp_0", None, None, 10),
        ("tag {}", "latest", "tag 9\r\n", 9),
        ("iter_{:07}", "latest_checkpointed_iteration.txt", "10", 10),
        ("global_step_{}/actor", "latest_checkpointed_iteration.txt", "\ufeff10\n", 10),
    ],
)
def test_a_run_s_folder_gives_its_latest_step(tmp_path, converted, pattern, tracker, text, step):
    for number in (9, 10):
        save_step(tmp_path / "run" / pattern.format(number), number)
    if tracker:
        (tmp_path / "run" / tracker).write_text(text)
    assert converted(tmp_path / "run")["step"] == step
    assert converted(tmp_path / "run" / pattern.format(10))["step"] == 10


def test_no_earlier_step_stands_in_for_the_latest_unsaid(tmp_path, converted, capsys):
    for number in (1, 2):
        save_step(tmp_path / "run" / f"step-{number}", number)
    assert converted(tmp_path / "run")["step"] == 2
    assert "other steps than `step-2`: `step-1`" in capsys.readouterr().err
    (tmp_path / "run" / "step-3").mkdir()
    (tmp_path / "run" / "step-3" / "__0_0.distcp").touch()
    assert "step-3/.metadata is missing" in converted(tmp_path / "run")
    for text, words in {"step-4": "is no folder there", "": "names no step", "../run": "outside", ".": "no f"}.items():
        (tmp_path / "run" / "latest").write_text(text)
        assert words in converted(tmp_path / "run")


def test_the_config_is_the_nearest_of_the_run_that_is_a_model_s(tmp_path):
    save_step(actor := tmp_path / "run" / "global_step_1" / "actor", 1)
    (tmp_path / "config.json").write_text('{"model_type": "outside the run"}')
    (actor.parent / "config.json").write_text('{"learning_rate": 1,}')
    assert open_checkpoint(actor).config_folder == actor
    for place in (tmp_path / "run", actor / "huggingface"):
        place.mkdir(exist_ok=True)
        (place / "config.json").write_text('{"model_type": "llama"}')
        assert open_checkpoint(actor).config_folder == open_checkpoint(tmp_path / "run").config_folder == place


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ("model.gguf", "a GGUF model"),
        ("flax_model.msgpack", "a Flax model"),
        ("__0.metadata __0_0.distcp", "one metadata file a rank"),
        ("metadata.json embedding/.zarray", "a zarr checkpoint"),
        ("mp_rank_00_model_states.pt mp_rank_01_model_states.pt", "with tensor or pipeline parallelism"),
        ("mp_rank_00_model_states.pt layer_0_expert_1_mp_rank_00_model_states.pt", "with expert parallelism"),
        ("weights.pt", "give the file that holds"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, converted, files, words):
    for path in (tmp_path / "in" / name for name in files.split()):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert words in converted(tmp_path / "in")


@pytest.mark.parametrize("stage", [2, 3])
def test_zero_needs_the_files_of_exactly_one_run(tmp_path, converted, stage):
    folder, name = tmp_path / "in", "zero_pp_rank_{}_mp_rank_00_optim_states.pt"
    save_zero(folder, TENSORS, stage)
    assert_equal(converted(folder), TENSORS)
    shutil.copy(folder / name.format(0), folder / name.format(3))
    assert "has 4 `*_optim_states.pt`, but 3 ranks" in converted(folder)
    (folder / name.format(3)).unlink()
    save_zero(tmp_path / "smaller", {"b": TENSORS["b"]}, stage)
    shutil.copy(tmp_path / "smaller" / name.format(1), folder)
    assert " elements, but " in converted(folder)
    save_zero(tmp_path / "other", TENSORS, stage, size=2)
    shutil.copy(tmp_path / "other" / name.format(1), folder)
    assert "saved by 2 ranks" in converted(folder)
    (folder / name.format(1)).unlink()
    assert f"{name.format(1)} is missing" in converted(folder)
    for file in folder.glob("*_optim_states.pt"):
        file.unlink()
    assert "has no `*_optim_states.pt`" in converted(folder)
    if stage == 2:  # as the error advises
        states = torch.load(file := folder / "mp_rank_00_model_states.pt")
        wrapped = {f"_checkpoint_wrapped_module.{name}": shape for name, shape in states["param_shapes"][0].items()}
        torch.save(states | {"param_shapes": [wrapped]}, file)
        assert_equal(converted(folder / "mp_rank_00_model_states.pt"), {n: t.bfloat16() for n, t in TENSORS.items()})
    else:
        assert "is one file of a DeepSpeed checkpoint" in converted(
            folder / "zero_pp_rank_0_mp_rank_00_model_states.pt"
        )


def test_weights_that_were_written_over_a_trainer_s_files_are_the_ones_read(tmp_path, converted):
    save_zero(tmp_path / "step", TENSORS, 2)
    save_file(new := {"w": -GRID}, tmp_path / "new.safetensors")
    assert run("convert", tmp_path / "new.safetensors", tmp_path / "step", "--to", "hf", "--force") == 0
    assert_equal(converted(tmp_path / "step"), new)


def test_mp_rank_folders_that_would_convert_wrongly_are_refused(tmp_path, converted):
    model = {"embedding.word_embeddings.weight": GRID, "decoder.final_layernorm.weight": GRID[0]}
    save_mp_rank(tmp_path / "in" / "mp_rank_00", [{"language_model": {}}])
    assert "a legacy Megatron-LM model" in converted(tmp_path / "in")
    save_mp_rank(tmp_path / "in" / "mp_rank_00", [model])
    assert "give it with --config" in converted(tmp_path / "in")
    save_mp_rank(tmp_path / "in" / "mp_rank_02", [model])
    assert "not all those of tp=3" in converted(tmp_path / "in")


@pytest.mark.parametrize("format", ["dcp", "torch_dist", "torch_dist_by_layer", "torchtitan"])
def test_a_model_comes_back_from_each_format_that_is_written(tmp_path, converted, format):
    config = {"model_type": "llama", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 6}
    config |= {"num_hidden_layers": 2, "num_attention_heads": 2, "tie_word_embeddings": True}
    weights = {name: torch.randn(shape) for name, (_, shape) in config_tensors(config).items()}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(weights, tmp_path / "in.safetensors")
    assert run("convert", tmp_path / "in.safetensors", tmp_path / format, "--to", format) == 0
    assert_equal(converted(tmp_path / format), weights)
    assert run("spec", tmp_path / format, "--from", "hf", "--to", "vllm") == 0


def test_a_mistyped_target_lists_the_formats_too(tmp_path):
    assert "did you mean `torch_dist`" in run("convert", tmp_path, tmp_path / "out", "--to", "torch-dist")
    assert "dcp, deepspeed, fsdp, hf" in run("convert", tmp_path, tmp_path / "out", "--to", "gguf")


def test_a_hub_name_downloads_one_form_of_the_weights(tmp_path, converted, monkeypatch):
    """The library is a mock, so that no network is needed."""
    (snapshot := tmp_path / "snapshot").mkdir()
    files = ["model.safetensors", "pytorch_model.bin", "model.gguf", "model.onnx.data", "onnx/model.onnx", "vocab.txt"]
    asked = []

    def model_info(model, revision, timeout):
        if (model, revision) != ("owner/name", "refs/pr/1"):
            raise OSError("Repository Not Found")
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])

    def snapshot_download(model, revision, allow_patterns, local_files_only=False):
        if local_files_only:
            raise FileNotFoundError
        asked.extend(allow_patterns)
        save_file(TENSORS, snapshot / "model.safetensors")
        return os.fspath(snapshot)

    library = SimpleNamespace(model_info=model_info, snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    assert_equal(converted("hf://owner/name@refs%2Fpr%2F1"), TENSORS)
    assert asked == ["model.safetensors", "vocab.txt"]
    files[0] = "adapter_model.safetensors"
    converted("hf://owner/name@refs%2Fpr%2F1")
    assert asked[2:] == ["adapter_model.safetensors", "pytorch_model.bin", "vocab.txt"]
    assert "cannot download hf://owner/other: Repository Not Found" in converted("hf://owner/other")
