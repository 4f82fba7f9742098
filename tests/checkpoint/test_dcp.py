"""Folders written by the real torch.distributed.checkpoint."""

import dataclasses
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import Metadata
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from affinec.api.layout import parse
from affinec.errors import FormatError
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import as_dtype
from affinec.lower import gather
from tests.checkpoint.support import assert_file, assert_ranks, bits_of, convert, run, stored_tensors


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved / "sharded", tmp_path / "copy")


def stored(tensors):
    return {name: (as_dtype(tensor.dtype), bits_of(tensor)) for name, tensor in tensors.items()}


def test_every_placement_reads_as_its_whole_tensor_with_no_torch(saved, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from affinec.cli import main; main()"
    subprocess.run(
        [sys.executable, "-c", script, "convert", saved / "sharded", tmp_path / "out", "--to=hf"], check=True
    )
    tensors = load_file(saved / "sharded.safetensors")
    assert_file(tmp_path / "out" / "model.safetensors", stored(tensors))
    assert stored_tensors(saved / "sharded") == {n: (as_dtype(t.dtype), tuple(t.shape)) for n, t in tensors.items()}


def test_the_checksum_is_that_of_the_whole_tensors(saved, capsys):
    assert run("checksum", saved / "sharded") == 0
    lines = capsys.readouterr().out
    assert run("checksum", saved / "sharded.safetensors") == 0
    assert capsys.readouterr().out == lines
    assert lines.count("\n") == 13


@pytest.mark.parametrize(("window", "call_bytes"), [(2048, 0), (2048, 8192), (1 << 20, 64)])
def test_a_spec_cuts_across_the_chunks(saved, tmp_path, monkeypatch, window, call_bytes):
    monkeypatch.setattr(gather, "_CALL_BYTES", call_bytes)
    tensors = load_file(saved / "sharded.safetensors")
    declared = "".join(f"tensor {name} : {as_dtype(t.dtype)}{list(t.shape)}\n" for name, t in tensors.items())
    spec = parse(f"""{declared}
        drop "wide"
        layout a on mesh(r = 1) {{ for t in tensors("*") {{ "{{t}}" = t }} }}
        layout b on mesh(r = 2) {{
            for t in tensors("*") {{ "{{t}}" = t if t.ndim == 0 else t[60:70, r::2] if t.numel > 9999 else t.T[r::2] }}
        }}
        reshard a -> b
    """)
    convert(saved / "sharded", tmp_path / "out", spec, window)

    def cut(bits, rank):
        return bits if bits.ndim == 0 else bits[60:70, rank::2] if bits.size > 9999 else bits.T[rank::2]

    expected = [{name: (dtype, cut(bits, rank)) for name, (dtype, bits) in stored(tensors).items()} for rank in (0, 1)]
    assert_ranks(tmp_path / "out", expected)


OPTIMIZER = """
for key in [0, 1] {
    let shape = [[9, 6], [3, 9]][key]
    tensor "model.{key}.weight" : f32[shape[0], shape[1]]
    tensor "optim.state.{key}.weight.exp_avg" : f32[shape[0], shape[1]]
    tensor "optim.state.{key}.weight.exp_avg_sq" : f32[shape[0], shape[1]]
    tensor "optim.state.{key}.weight.step" : f32[]
}
tensor "model.0.bias" : f32[9]
tensor "optim.state.0.bias.exp_avg" : f32[9]
tensor "optim.state.0.bias.exp_avg_sq" : f32[9]
tensor "optim.state.0.bias.step" : f32[]
layout saved on mesh(r = 1) { for t in tensors("*") { "{t}" = t } }
layout thirds on mesh(r = 3) { for t in tensors("*") { "{t}" = split(t, 0, r) if t.ndim > 0 else t } }
reshard saved -> thirds
"""


def test_optimizer_state_goes_through_a_spec_and_what_is_no_tensor_is_reported(saved, tmp_path, capsys):
    (tmp_path / "spec").write_text(OPTIMIZER)
    assert run("convert", saved / "trained", tmp_path / "out", "--spec", tmp_path / "spec") == 0
    tensors = load_file(saved / "trained.safetensors")
    thirds = [stored({name: t.chunk(3)[rank] if t.ndim else t for name, t in tensors.items()}) for rank in range(3)]
    assert_ranks(tmp_path / "out", thirds)
    assert "not tensors: `optim.param_groups.0." in capsys.readouterr().err
    assert "optim.param_groups.0.lr" in json.loads((tmp_path / "out" / "affinec.json").read_text())["left_out"]


def test_a_prefix_picks_the_model(saved, tmp_path, capsys):
    assert run("convert", saved / "trained", tmp_path / "out", "--to", "hf", "--prefix", "model.") == 0
    tensors = load_file(saved / "trained.safetensors")
    model = {name: tensors[f"model.{name}"] for name in ("0.weight", "0.bias", "1.weight")}
    assert_file(tmp_path / "out" / "model.safetensors", stored(model))
    assert "do not start with `model.`: `optim.state." in capsys.readouterr().err
    assert "starts with `modle.`" in run("convert", saved / "trained", tmp_path / "no", "--to=hf", "--prefix=modle.")


def test_the_model_is_found_beside_the_optimizer(saved, tmp_path, capsys):
    assert run("convert", saved / "trained", tmp_path / "out", "--to", "hf") == 0
    tensors = load_file(saved / "trained.safetensors")
    model = {name: tensors[f"model.{name}"] for name in ("0.weight", "0.bias", "1.weight")}
    assert_file(tmp_path / "out" / "model.safetensors", stored(model))
    [line] = [line for line in capsys.readouterr().err.splitlines() if "left out" in line]
    assert "not part of the model: `optim.state." in line


@pytest.mark.parametrize("form", ["in_safetensors", "for_hf"])
def test_both_forms_in_safetensors_read_as_the_whole_tensors(saved, tmp_path, form):
    assert run("convert", saved / form, tmp_path / "out", "--to", "hf") == 0
    assert_file(tmp_path / "out" / "model.safetensors", stored(load_file(saved / "sharded.safetensors")))


def test_some_ranks_safetensors_are_not_taken_for_all(saved, tmp_path):
    folder = shutil.copytree(saved / "for_hf", tmp_path / "in")
    one = folder / "shard-00002-model-00001-of-00002.safetensors"
    assert "one rank's parts" in run("convert", one, tmp_path / "out", "--to", "hf")
    one.unlink()
    assert "its chunks hold" in run("convert", folder, tmp_path / "out", "--to", "hf")
    for file in folder.glob("*-00001-of-*"):
        file.unlink()
    assert "only 1 of the 2 parts" in run("convert", folder, tmp_path / "out", "--to", "hf")


def test_torch_loads_what_we_write_on_4_processes_and_on_1(saved, tmp_path):
    tensors = load_file(saved / "sharded.safetensors")
    assert len(list((saved / "ours").glob("*.distcp"))) > 1
    assert_file(saved / "loaded.safetensors", stored(tensors))
    dcp_to_torch_save(saved / "ours", tmp_path / "whole.pt")
    torch.testing.assert_close(torch.load(tmp_path / "whole.pt"), tensors, rtol=0, atol=0)
    assert run("convert", saved / "ours", tmp_path / "out", "--to", "hf") == 0
    assert_file(tmp_path / "out" / "model.safetensors", stored(tensors))
    assert run("convert", tmp_path / "whole.pt", tmp_path / "out", "--to", "dcp", "--force") == 0
    assert sorted(os.listdir(tmp_path / "out")) == [".metadata", "__0_0.distcp"]


def test_verl_s_dtensors_read_as_the_tensors_that_were_sharded(saved, tmp_path, capsys):
    assert run("convert", saved / "verl", tmp_path / "out", "--to", "hf") == 0
    assert "not part of the model: `optim`" in capsys.readouterr().err
    found = load_file(tmp_path / "out" / "model.safetensors")
    wholes = {name.removesuffix(".whole"): tensor for name, tensor in found.items() if name.endswith(".whole")}
    assert len(wholes) == 12
    torch.testing.assert_close({name: found[name] for name in wholes}, wholes, rtol=0, atol=0)
    assert (found["buffer"].tolist(), found["turned"].shape) == ([0, 1, 2, 3, 4], (4, 3))

    actor = shutil.copytree(saved / "verl" / "global_step_7" / "actor", tmp_path / "actor")
    (actor / "model_world_size_4_rank_3.pt").unlink()
    assert "model_world_size_4_rank_3.pt is missing" in run("convert", actor, tmp_path / "no", "--to", "hf")


def edit(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def moving(**fields):
    def change(metadata):
        metadata.storage_data = {key: dataclasses.replace(at, **fields) for key, at in metadata.storage_data.items()}

    return lambda folder: edit(folder, change)


def replacing(old, new):
    return lambda folder: (folder / ".metadata").write_bytes((folder / ".metadata").read_bytes().replace(old, new))


def in_rows(change):
    return lambda folder: edit(folder, lambda metadata: change(metadata.state_dict_metadata["rows"]))


FAULTS = {
    "missing": (lambda folder: (folder / "__2_0.distcp").unlink(), "__2_0.distcp is missing"),
    "short": (lambda folder: os.truncate(folder / "__2_0.distcp", 2000), "__2_0.distcp is cut short"),
    "no metadata": (lambda folder: (folder / ".metadata").unlink(), ".metadata is missing"),
    "short metadata": (lambda folder: os.truncate(folder / ".metadata", 500), "cannot read"),
    "other pickle": (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps([1])), "not what torch"),
    "climbs": (moving(relative_path="../copy/__0_0.distcp"), "outside its folder"),
    "compressed": (moving(transform_descriptors=["stream.zstd/1"]), "compression"),
    "not an archive": (moving(length=100), "cut short or damaged"),
    "class name": (replacing(b"TensorStorageMetadata", b"TensorStorageMetadatc"), "is a TensorStorageMetadatc"),
    "lost entry": (lambda folder: edit(folder, lambda m: m.state_dict_metadata.pop("rows")), "disagree on `rows`"),
    "nothing": (lambda folder: (folder / ".metadata").write_bytes(pickle.dumps(Metadata({}, {}, {}))), "no tensors"),
    "gap": (in_rows(lambda tensor: tensor.chunks.pop()), "of its 703 elements"),
    "dtype": (in_rows(lambda tensor: setattr(tensor.properties, "dtype", torch.half)), "the metadata says f16"),
    "quantized": (in_rows(lambda tensor: setattr(tensor.properties, "dtype", torch.qint8)), "no dtype qint8"),
}


@pytest.mark.parametrize(("damage", "words"), FAULTS.values(), ids=FAULTS)
def test_a_damaged_folder_is_named(copy, damage, words):
    damage(copy)
    assert words in run("convert", copy, copy.parent / "out", "--to", "hf")
    assert os.listdir(copy.parent) == ["copy"]


class Calls:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


def test_the_pickle_runs_nothing(copy):
    marker = copy.parent / "marker"
    edit(copy, lambda metadata: setattr(metadata, "planner_data", Calls(torch.save, 1, str(marker))))
    assert "rows" in stored_tensors(copy)
    (copy / ".metadata").write_bytes(pickle.dumps(Calls(os.mkdir, str(marker))))
    with pytest.raises(FormatError, match=r"would call `posix\.mkdir`"):
        stored_tensors(copy)
    assert not marker.exists()


@pytest.mark.parametrize(
    "form", ["sharded/.metadata", "sharded/__3_0.distcp", "verl/global_step_7/actor/model*_rank_1.pt"]
)
def test_flipped_bits_never_give_a_traceback_or_lose_a_tensor(saved, tmp_path, form):
    folder = shutil.copytree((saved / form).parent, tmp_path / "in")
    [file], count = folder.glob(Path(form).name), len(open_checkpoint(folder).buffers(0))
    sound, rng, refused = file.read_bytes(), random.Random(0), 0
    for _ in range(15 if "verl" in form else 40):
        data = bytearray(sound)
        data[rng.randrange(len(data) if file.name == ".metadata" else 4000)] ^= 1 << rng.randrange(8)
        file.write_bytes(data)
        try:
            assert len(open_checkpoint(folder).buffers(0)) == count
        except FormatError:
            refused += 1
    assert refused > 0
