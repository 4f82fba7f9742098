"""Which files are read, and that a bad one is named before anything is written."""

import json
import os
import random

import pytest
import torch
from safetensors.torch import save_file

from affinec.checkpoint.execute.destination import Destination
from affinec.cluster.agreement import ALONE, connected
from affinec.errors import FormatError
from affinec.files.model_config import read_config
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType
from tests.checkpoint.support import Oracle, assert_ranks, planned, rank_file, run, save_ranks, stored_tensors

INDEX = "model.safetensors.index.json"


def resave(job, rank, **changes):
    buffers = job.oracle.source[rank] | changes
    job.oracle.source[rank] = {name: buffer for name, buffer in buffers.items() if buffer}
    save_ranks(job.input, job.oracle.source)


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


SECOND = "rank-00001.safetensors"
FAULTS = {
    "missing": (lambda job, file: file.unlink(), [SECOND, "is missing"]),
    "dangling link": (lambda job, file: (file.unlink(), file.symlink_to("gone")), [SECOND, "link"]),
    "pipe": (lambda job, file: (file.unlink(), os.mkfifo(file)), [SECOND, "not a regular file"]),
    "empty": (lambda job, file: file.write_bytes(b""), [SECOND, "too short"]),
    "short data": (lambda job, file: rewrite(file, lambda data: data[:-1]), [SECOND, "cut short"]),
    "short header": (lambda job, file: rewrite(file, lambda data: data[:30]), [SECOND, "cut short"]),
    "long": (lambda job, file: rewrite(file, lambda data: data + b"x"), [SECOND, "too long"]),
    "pointer": (lambda job, file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), ["git lfs pull"]),
    "pickle": (lambda job, file: torch.save({}, file), [SECOND, "torch.save"]),
    "overlap": (lambda job, file: rewrite(file, lambda d: d.replace(b"[96,104]", b"[92,100]")), [SECOND, "damaged"]),
    "unknown dtype": (lambda job, file: rewrite(file, lambda data: data.replace(b"F32", b"Q32")), ["`w`", "Q32"]),
    "dtype": (lambda job, _: resave(job, 1, w=(DType.i32, job.oracle.source[1]["w"][1])), [SECOND, "i32[3, 8]"]),
    "shape": (lambda job, _: resave(job, 1, w=(DType.f32, job.oracle.source[1]["w"][1].T)), [SECOND, "f32[8, 3]"]),
    "lost buffer": (lambda job, _: resave(job, 1, w=None, ww=job.oracle.source[1]["w"]), [SECOND, "has no `w`"]),
    "extra buffer": (lambda job, _: resave(job, 1, more=job.oracle.source[1]["b"]), [SECOND, "`more`"]),
    "extra rank": (lambda job, file: rank_file(job.input, 2).write_bytes(file.read_bytes()), ["rank 2", "2 ranks"]),
    "two checkpoints": (lambda job, _: (job.input / "model.safetensors").touch(), ["more than one checkpoint"]),
    "broken config": (lambda job, _: (job.input / "config.json").write_text('{\n"a": 1,,}'), ["config.json:2:8"]),
}


@pytest.mark.parametrize(("damage", "words"), FAULTS.values(), ids=FAULTS)
def test_a_bad_file_is_named_before_writing(job, damage, words):
    damage(job, rank_file(job.input, 1))
    message = job.run()
    assert all(word in message for word in words), message
    assert sorted(os.listdir(job.root)) == ["halves.shard", "in"]


def test_damaged_headers_give_errors_or_tensors_within_the_file(job):
    file, rng, refused = rank_file(job.input, 0), random.Random(0), 0
    sound = file.read_bytes()
    for _ in range(300):
        data = bytearray(sound)
        data[rng.randrange(8 + sound[0])] = rng.choice(b'0189-.e[]{}",: \0\xff')
        file.write_bytes(data)
        try:
            buffers = open_checkpoint(file).buffers(0).values()
        except FormatError:
            refused += 1
        else:
            assert sum(torch.Size(b.shape).numel() * b.dtype.size for b in buffers) == len(sound) - 8 - sound[0]
    assert refused > 200


def test_files_are_matched_by_rank(tmp_path):
    layouts = "layout a on mesh(r = 12) { w = split(w, 0, r) }\nlayout b on mesh(r = 1) { w = w }\nreshard a -> b"
    (tmp_path / "spec").write_text(text := f"tensor w : i32[12, 2]\n{layouts}")
    oracle = Oracle(text)
    save_ranks(tmp_path / "in", oracle.source)
    for rank in range(12):  # listed as 0, 1, 10, 11, 2, ...
        rank_file(tmp_path / "in", rank).rename(tmp_path / "in" / f"model-rank-{rank}-part-0.safetensors")
    assert run("convert", tmp_path / "in", tmp_path / "out", "--spec", tmp_path / "spec") == 0
    assert_ranks(tmp_path / "out", oracle.target)
    assert "--from" in run("checksum", tmp_path / "in")


@pytest.mark.parametrize("change", [lambda data: data[:-40], lambda data: data[:-1] + b"\1", None])
def test_an_input_that_changes_meanwhile_is_an_error(job, change):
    conversion = planned(job.input, job.oracle.spec)
    file = rank_file(job.input, 1)
    if change:
        rewrite(file, change)
        os.utime(file, (0, 0))  # the clock of file times is coarse
    else:
        file.unlink()
    with pytest.raises(FormatError, match=SECOND), connected(ALONE, 60, "conversion") as control:
        conversion.run(Destination(job.out, force=False), control, 2, 4096)
    assert sorted(os.listdir(job.root)) == ["halves.shard", "in"]


@pytest.fixture
def parts(tmp_path):
    """A folder as in the Hugging Face cache: an index, and links to files that lie elsewhere."""
    folder, homes = (
        tmp_path / "model",
        {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"},
    )
    folder.mkdir()
    for name, file in homes.items():
        save_file({name: torch.ones(2, 3)}, tmp_path / f"blob-{name}")
        (folder / file).symlink_to(f"../blob-{name}")
    (folder / INDEX).write_text(json.dumps({"weight_map": homes}, indent=2))
    return folder


BOTH = {"a": (DType.f32, (2, 3)), "b": (DType.f32, (2, 3))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_an_index_and_links_are_followed(parts, encoding):
    (parts / INDEX).write_text((parts / INDEX).read_text(), encoding, newline="\r\n")
    (parts / "config.json").write_text('{"a": "é"}', encoding)
    assert stored_tensors(parts) == stored_tensors(parts / INDEX) == BOTH
    assert stored_tensors(parts / "model-00002-of-00002.safetensors") == {"b": BOTH["b"]}
    assert read_config(parts) == read_config(parts / "config.json") == {"a": "é"}


@pytest.mark.parametrize(
    ("home", "words"),
    [
        ("../blob-b", "outside its folder"),
        ("x/../../blob-b", "outside its folder"),
        ("..\\blob-b", "outside its folder"),
        ("{root}/blob-b", "outside its folder"),
        ("", "where a file's name should be"),
        ("a\0", "where a file's name should be"),
        ("gone.safetensors", "gone.safetensors is missing"),
        ("model-00001-of-00002.safetensors", "does not hold `b`"),
    ],
)
def test_an_index_must_name_the_right_file_in_its_folder(parts, home, words):
    homes = {"a": "model-00001-of-00002.safetensors", "b": home.format(root=parts.parent)}
    (parts / INDEX).write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(FormatError, match=words):
        stored_tensors(parts)


def test_parts_hide_nothing_from_their_index(parts):
    save_file({"b": torch.ones(2, 3), "c": torch.ones(1)}, parts.parent / "blob-b")
    with pytest.raises(FormatError, match=r"holds `c`, which .* does not list"):
        stored_tensors(parts)
    save_file({"b": torch.ones(2, 3), "a": torch.ones(1)}, parts.parent / "blob-b")
    with pytest.raises(FormatError, match="`a` is in both"):
        stored_tensors(parts)
    (parts / INDEX).unlink()
    (parts / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FormatError, match=f"{INDEX} is missing"):
        stored_tensors(parts)


def test_a_wrong_call_exits_with_2(job):
    assert run("convert", job.input, job.out) == 2
    assert job.run("--to", "hf") == job.run("--from", "hf") == job.run("--memory", "lots") == 2
    assert run("convert", job.input, job.out, "--to", "vllm:pp=2", "--file-names", "vllm") == 2
    assert "does not exist" in job.run(input=job.root / "nowhere")
    assert "holds no checkpoint" in job.run(input=job.root)
