"""`affinec checksum` against the definition, computed on whole tensors."""

import pytest
import torch

from affinec.checkpoint.execute import replicas
from affinec.ir.dtypes import DType
from tests.checkpoint.support import HALVES, Oracle, bits_of, checksum_line, convert, rank_file, run, save_ranks
from tests.random_specs import random_spec


def lines_of(tensors):
    return [checksum_line(name, *tensor) for name, tensor in sorted(tensors.items())]


def test_any_layout_prints_the_lines_of_the_whole_tensors(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(replicas, "TASK_BYTES", 64)
    monkeypatch.setattr(replicas, "ROWS_AT_ONCE", 8)
    for seed in range(16):
        (tmp_path / "spec").write_text(text := random_spec(seed))
        oracle = Oracle(text)
        save_ranks(folder := tmp_path / str(seed), oracle.source)
        assert run("checksum", folder, "--spec", tmp_path / "spec") == 0
        assert capsys.readouterr().out.splitlines() == lines_of(oracle.whole()), text
        if "drop" not in text:
            convert(folder, folder / "out", oracle.spec)
            assert run("checksum", folder / "out") == 0
            assert capsys.readouterr().out.splitlines() == lines_of(oracle.whole()), text


def test_replicas_that_differ_fail_by_name(job, capsys):
    job.oracle.source[1]["b"][1][2] ^= 1
    save_ranks(job.input, job.oracle.source)
    assert "replicas of `b` differ: `b` on rank 0 and `b` on rank 1" in run("checksum", job.input, "--spec", job.spec)
    assert capsys.readouterr().out.splitlines() == ["replicas differ!  b  bf16[4]", lines_of(job.oracle.whole())[1]]


def converted(job, target, top=""):
    """Converts to a layout whose `w` is this view, with weights that are exact in bf16."""
    job.w = torch.arange(48.0).reshape(6, 8)
    for buffers, rows in zip(job.oracle.source, job.w.chunk(2), strict=True):
        buffers["w"] = (DType.f32, bits_of(rows))
    save_ranks(job.input, job.oracle.source)
    job.spec.write_text(top + HALVES.replace("w = split(w, 1, r)", target))
    assert job.run() == 0


@pytest.mark.parametrize(
    ("target", "dtype"),
    [
        ("w = cast(split(w, 1, r), bf16)", torch.bfloat16),
        ("w = scale(split(w, 1, r), 1 / 4)", torch.float32),
        ("w = cast(w, bf16) if r == 0 else w.T", torch.float32),
        ("w = cast(split(w, 1, r), [bf16, f16][r])", torch.float32),
    ],
)
def test_the_checksum_is_of_the_stored_values_unscaled(job, capsys, target, dtype):
    converted(job, target)
    assert run("checksum", job.out) == 0
    stored = DType.bf16 if dtype == torch.bfloat16 else DType.f32
    assert capsys.readouterr().out.splitlines()[-1] == checksum_line("w", stored, bits_of(job.w.to(dtype)))


def test_replicas_in_a_narrower_dtype_are_compared_too(job):
    converted(job, "w = split(w, 1, r)\n    x = cast(w, f8e4m3)")
    assert run("checksum", job.out) == 0
    data = rank_file(job.out, 1).read_bytes()
    rank_file(job.out, 1).write_bytes(data[:-1] + b"\0")  # the narrowest buffer comes last
    assert "replicas of `w` differ: `x` on rank 0 and `x` on rank 1" in run("checksum", job.out)


def test_a_tensor_that_is_held_in_part_says_so(job, capsys):
    converted(job, "w = w[r]", top='drop "w"\n')
    assert run("checksum", job.out) == 0
    digits = checksum_line("w", DType.f32, bits_of(job.w[:2]))[:16]
    assert capsys.readouterr().out.splitlines()[-1] == f"{digits}  w  f32[6, 8]  (16 of 48 elements)"


def test_addends_are_refused(job):
    job.spec.write_text(HALVES.replace("b = b", "b = partial(b, r)"))
    assert "`b` holds addends" in run("checksum", job.input, "--spec", job.spec)


def test_names_cannot_drive_the_terminal(tmp_path, capsys):
    save_ranks(tmp_path, [{"\x1b[2J[red]\n": (DType.u8, bits_of(torch.zeros(1, dtype=torch.uint8)))}])
    assert run("checksum", tmp_path) == 0
    assert capsys.readouterr().out[16:] == "  \\x1b[2J[red]\\n  u8[1]\n"
