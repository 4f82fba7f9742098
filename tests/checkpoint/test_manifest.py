"""The manifest: a stored checkpoint stays readable, and a damaged or contradicted one is refused."""

import copy
import hashlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from affinec.checkpoint.decide.layouts import source_layout
from affinec.checkpoint.decide.locate import locate
from affinec.errors import AffinecError
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType, as_dtype
from affinec.plan.planner import plan_transfers
from tests.checkpoint.support import (
    HALVES,
    assert_file,
    assert_ranks,
    bits_of,
    checksum_line,
    rank_file,
    run,
    stored_tensors,
)

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "checkpoint-v1"
"""Written by the first release and never to be written again. It has a fused, transposed, strided and padded buffer,
a cast and scaled replica, a scalar, an empty tensor, and a rank with no buffer."""

TENSORS = {
    "g": torch.arange(5.0) + 100,
    "none": torch.zeros(0, 2),
    "step": torch.tensor(7),
    "w": torch.arange(24.0).reshape(4, 6),
}


def test_version_1_still_opens(tmp_path, capsys):
    whole = {name: (as_dtype(tensor.dtype), bits_of(tensor)) for name, tensor in TENSORS.items()}
    assert run("checksum", VERSION_1) == 0
    assert capsys.readouterr().out.splitlines() == [checksum_line(name, *tensor) for name, tensor in whole.items()]
    assert run("convert", VERSION_1, tmp_path / "out", "--to", "hf") == 0
    assert_file(tmp_path / "out" / "model.safetensors", whole)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "in")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version": 1', '"version": 99', "upgrade affinec"),
        ("affinec checkpoint", "something else", "not the manifest"),
        ('"scale":"1/2"', '"scale":"1/3"', "does not match its digest"),
        ('"rank-00001', '"../in/rank-00001', "outside its folder"),
        ('"rank-00001', '"/rank-00001', "outside its folder"),
        (',["rank-00003.safetensors"]', "", "each of its 4 ranks"),
        ('"left_out"', '"left"', "'left_out' is missing"),
        ("\n}\n", "", "not valid JSON"),
    ],
)
def test_a_damaged_manifest_is_refused(folder, old, new, words):
    (folder / "affinec.json").write_text((folder / "affinec.json").read_text().replace(old, new))
    assert words in run("checksum", folder)


def test_a_layout_with_a_right_digest_is_still_checked(folder):
    sound, rng, refused = json.loads((folder / "affinec.json").read_text()), random.Random(0), 0
    for file in folder.glob("*.safetensors"):  # so that they do not betray the change
        file.write_bytes(file.read_bytes().replace(b"affinec.layout", b"another.layout"))
    for _ in range(400):
        manifest = copy.deepcopy(sound)
        parent, key = manifest, "layout"
        while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.93:
            parent = parent[key]
            key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        parent[key] = rng.choice([-1, 0, 1, 3, 1.5, 2**61, 2**70, "w", "f16", None, [], [[]], {}])
        text = json.dumps(manifest["layout"], separators=(",", ":"), sort_keys=True)
        manifest["layout_sha256"] = hashlib.sha256(text.encode()).hexdigest()
        (folder / "affinec.json").write_text(json.dumps(manifest))
        try:
            checkpoint = open_checkpoint(folder)
            layout = source_layout(checkpoint, None, None)
            locate(checkpoint, layout)
            plan_transfers(layout, layout)
        except AffinecError as error:
            refused += "digest" not in str(error)
    assert refused > 300


def test_swapped_and_stray_files_are_noticed(job):
    assert job.run() == job.run("--dtype", "f32", out=job.root / "other") == 0
    first, second = (rank_file(job.out, rank).read_bytes() for rank in (0, 1))
    rank_file(job.out, 0).write_bytes(second)
    rank_file(job.out, 1).write_bytes(first)
    assert "rank-00000.safetensors was written for rank 1" in run("checksum", job.out)
    shutil.copy(rank_file(job.root / "other", 0), job.out)
    assert "rank-00000.safetensors was written for another layout" in run("checksum", job.out)


def test_the_output_needs_no_spec(job):
    assert job.run("--dtype", "f64") == 0
    job.spec.unlink()
    assert stored_tensors(job.out) == {"w": (DType.f64, (6, 8)), "b": (DType.f64, (4,))}


@pytest.mark.parametrize(
    ("view", "agrees"),
    [
        ("split(w, 1, r)", True),
        ("concat([stack([w[i, 4 * r : 4 * r + 4] for i in range(2)], 0), split(w[2:], 1, r)], 0)", True),
        ("w[:, r::2]", False),
        ("split(w, 1, 2, 1 - r)", False),
        ("reshape(split(w, 1, r).T, [6, 4])", False),
    ],
)
def test_a_spec_must_not_contradict_the_manifest(job, view, agrees):
    assert job.run() == 0
    job.spec.write_text(HALVES.replace("split(w, 1, r)", view).replace("rows -> columns", "columns -> rows"))
    result = job.run(input=job.out, out=job.root / "back")
    if agrees:
        assert_ranks(job.root / "back", job.oracle.source)
    else:
        assert "`w` on rank 0 holds other elements" in result
