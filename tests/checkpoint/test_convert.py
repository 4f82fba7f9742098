"""Converted files against NumPy's evaluation of the spec."""

import json
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from affinec import Layout
from affinec.checkpoint.decide.layouts import source_layout
from affinec.checkpoint.execute import executor, system, writer
from affinec.formats.inputs import InputFile
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType
from affinec.ir.layout import Spec
from affinec.lower import gather, plans
from tests.checkpoint.support import Oracle, assert_ranks, bits_of, convert, run, save_ranks
from tests.random_specs import random_spec

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.shard"))


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def check(folder, text, window, params=None):
    oracle = Oracle(text, params)
    folder.mkdir(exist_ok=True)
    save_ranks(folder / "in", oracle.source)
    convert(folder / "in", folder / "out", oracle.spec, window)
    assert_ranks(folder / "out", oracle.target)
    return oracle


@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_cases_give_the_listed_result(case, tmp_path):
    listed, spec = json.loads(case.with_suffix(".json").read_text()), Oracle(case.read_text()).spec

    def buffers(side, layout, padding):
        for rank in range(layout.size):
            held = {}
            for _, buffer, variant in layout.held_by(rank):
                numbers = torch.tensor(listed[side][str(rank)][buffer.name]).reshape(buffer.shapes[variant])
                values = numbers.where(numbers > 0, padding).to(getattr(torch, buffer.dtype.torch_name))
                held[buffer.name] = (buffer.dtype, bits_of(values))
            yield held

    save_ranks(tmp_path / "in", list(buffers("source", spec.source, 99)))
    assert run("convert", tmp_path / "in", tmp_path / "out", "--spec", case) == 0
    assert_ranks(tmp_path / "out", list(buffers("target", spec.target, 0)))


@pytest.mark.parametrize("values", [False, True], ids=["copies", "casts, scales and sums"])
def test_random_specs_match_numpy(values, tmp_path, monkeypatch):
    for seed in range(50):
        rng = random.Random(seed)
        # Small tensors meet every way of reading only if the thresholds are as small.
        monkeypatch.setattr(gather, "_CALL_BYTES", rng.choice([0, 4, 24, 8192]))
        monkeypatch.setattr(gather, "_DIRECT_BYTES", rng.choice([8, 65536]))
        monkeypatch.setattr(gather, "_MAX_ROWS", rng.choice([5, 4096]))
        monkeypatch.setattr(plans, "ROWS_AT_ONCE", rng.choice([1, 16384]))
        check(tmp_path / str(seed), random_spec(seed, values), rng.choice([128, 400, 4096]))


TRANSPOSES = {
    "matrix": ("[96, 200]", "w", "w.T"),
    "shards": ("[96, 200]", "chunk(w, 1, r)", "chunk(w.T, 1, r)"),
    "experts": ("[3, 70, 90]", "chunk(w, 0, r)", "chunk(transpose(w, [0, 2, 1]), 1, r)"),
    "reversed axes": ("[20, 21, 22]", "w", "transpose(w, [2, 1, 0])"),
    "beside other pieces": ("[96, 96]", "w", "pad(concat([w[:, ::2], w.T, w[:, 1::2]], 1), 1, 7)"),
    "summed and cast": ("[96, 100]", "partial(w, r)", "cast(scale(w.T, 1 / 3), bf16)"),
}


@pytest.mark.parametrize(("shape", "source", "target"), TRANSPOSES.values(), ids=TRANSPOSES)
def test_transposes_go_in_tiles(shape, source, target, tmp_path, monkeypatch):
    tiles, run_tile = [], executor._run_tile
    monkeypatch.setattr(executor, "_run_tile", lambda *arguments: tiles.append(1) or run_tile(*arguments))
    monkeypatch.setattr(gather, "_CALL_BYTES", 16)
    layouts = f"layout a on mesh(r = 2) {{ x = {source} }}\nlayout b on mesh(r = 2) {{ y = {target} }}"
    check(tmp_path, f"tensor w : f32{shape}\n{layouts}\nreshard a -> b", 2048)
    assert len(tiles) > 4


@pytest.mark.parametrize(
    ("source", "target", "reads"),
    [
        ("split(w, 0, r)", "split(w, 1, r)", 40),
        ("split(w, 1, r)", "split(w, 0, r)", 100),
        ("w[r::4]", "split(w, 0, r)", 100),
        ("split(w, 0, r)", "split(w, 0, r).T", 40),
    ],
)
def test_the_input_is_read_once_and_in_few_calls(source, target, reads, tmp_path, monkeypatch):
    lengths, fill = [], InputFile.fill
    monkeypatch.setattr(InputFile, "fill", lambda *arguments: lengths.append(len(arguments[3])) or fill(*arguments))
    layouts = f"layout a on mesh(r = 4) {{ x = {source} }}\nlayout b on mesh(r = 4) {{ y = {target} }}"
    check(tmp_path, f"tensor w : bf16[1024, 512]\n{layouts}\nreshard a -> b", 256 << 10)
    assert 1 << 20 <= sum(lengths) < 1.1 * (1 << 20)
    assert len(lengths) < reads


@pytest.mark.parametrize("bypass", [True, False], ids=["past the page cache", "with no Linux calls"])
def test_windows_tiles_and_runs_of_buffers_meet_inside_pages(bypass, tmp_path, monkeypatch):
    monkeypatch.setattr(plans, "ROWS_AT_ONCE", 1)
    monkeypatch.setattr(writer, "_DIRECT_BYTES", 2 * system.PAGE)
    if not bypass:
        monkeypatch.setattr(system, "_LIBC", None)
    text = """
        for i in range(6) { tensor "w{i}" : DTYPE[[201, 3, 333][i // 2], 257] }
        layout a on mesh(r = 3) { for t in tensors("*") { "{t}" = chunk(t, 0, r) } }
        layout b on mesh(r = 2) {
            for t in tensors("*") {
                "{t}" = pad(chunk(t, 1, r), 1, 5)
                "{t}.turned" = concat([t.T[:, :2], t.T], 1)
            }
        }
        reshard a -> b
    """
    for dtype in ("f32", "u8"):
        check(tmp_path / dtype, text.replace("DTYPE", dtype), 4 * system.PAGE)


def test_more_target_ranks_than_are_filled_at_once(tmp_path):
    layouts = "layout a on mesh(r = 3) { x = chunk(w, 0, r) }\nlayout b on mesh(r = 37) { y = chunk(w, 1, r) }"
    check(tmp_path, f"tensor w : i16[7, 60]\n{layouts}\nreshard a -> b", 8 << 20)


def test_a_piece_whose_target_addresses_interleave(tmp_path):
    """The piece's local addresses, in any order of its axes, are 0, 2, 4, 3, 5, 7 and so do not rise."""

    def piece(shape, source, dest):
        return {"shape": shape, "source": source, "dest": dest, "locations": [0]}

    def layout(*pieces):
        ranks = {0: {"shard_shape": [8], "pieces": list(pieces)}}
        return Layout.from_affine_maps({"w": {"logical_shape": [8], "ranks": ranks}}, "i64")

    target = layout(piece([2, 3], [0, [3, 1]], [0, [3, 2]]), piece([2], [6, [1]], [1, [5]]))
    save_ranks(tmp_path / "in", [{"w": (DType.i64, np.arange(10, 18, dtype=np.uint64))}])
    convert(tmp_path / "in", tmp_path / "out", Spec(layout(piece([8], [0, [1]], [0, [1]])), target, {}), window=16)
    assert_ranks(tmp_path / "out", [{"w": (DType.i64, np.array([10, 16, 11, 13, 12, 14, 17, 15], np.uint64))}])


def test_the_precise_replica_is_read(tmp_path):
    text = """
        tensor w : f32[64]
        layout a on mesh(r = 2) { if r == 0 { w = cast(w, bf16) } else { w = w } }
        layout b on mesh(r = 1) { w = cast(w, f16) }
        reshard a -> b
    """
    (tmp_path / "spec").write_text(text)
    master = torch.randn(64, generator=torch.Generator().manual_seed(0))
    save_ranks(tmp_path / "in", [{"w": (DType.bf16, bits_of(master.bfloat16()))}, {"w": (DType.f32, bits_of(master))}])
    assert run("convert", tmp_path / "in", tmp_path / "out", "--spec", tmp_path / "spec") == 0
    assert_ranks(tmp_path / "out", [{"w": (DType.f16, bits_of(master.half()))}])


def test_dtype_casts_the_target_of_a_spec(job):
    job.oracle.source[0]["w"] = job.oracle.source[1]["w"] = (DType.f32, bits_of(torch.full((3, 8), 1 / 3)))
    for buffers in job.oracle.source:
        buffers["b"] = (DType.bf16, bits_of(torch.arange(4).bfloat16()))
    save_ranks(job.input, job.oracle.source)
    assert job.run("--dtype", "float16") == 0
    third = (DType.f16, bits_of(torch.full((6, 4), 1 / 3).half()))
    halves = torch.arange(4).half().chunk(2)
    assert_ranks(job.out, [{"w": third, "b": (DType.f16, bits_of(half))} for half in halves])
    assert "not a floating dtype" in job.run("--dtype", "i8", "--force")


def test_the_manifest_alone_leads_back_to_whole_tensors(tmp_path):
    done = 0
    for seed in range(25):
        text = random_spec(seed)
        if "drop" in text:
            continue
        oracle, folder = check(tmp_path / str(seed), text, 4096), tmp_path / str(seed)
        checkpoint = open_checkpoint(folder / "out")
        assert source_layout(checkpoint, None, {}).mesh == oracle.spec.target.mesh
        assert run("convert", folder / "out", folder / "whole", "--to", "hf", "--file-names", "rank") == 0
        assert_ranks(folder / "whole", [oracle.whole()])
        done += 1
    assert done > 5
