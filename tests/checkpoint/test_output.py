"""The output appears whole or not at all, and costs the user nothing that they had."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors import SafetensorError

from affinec.checkpoint.execute import system
from affinec.checkpoint.execute.destination import Destination
from affinec.checkpoint.execute.writer import FileWriter
from tests.checkpoint.support import (
    AFFINEC,
    HALVES,
    Oracle,
    assert_file,
    assert_ranks,
    rank_file,
    run,
    save_ranks,
    snapshot,
)


@pytest.fixture
def old(job):
    """The output of an earlier run, with other values."""
    save_ranks(job.root / "earlier", Oracle(HALVES, seed=1).source)
    assert job.run(input=job.root / "earlier") == 0
    shutil.rmtree(job.root / "earlier")
    return snapshot(job.out)


def test_an_existing_output_needs_force(job, old):
    assert "--force" in job.run()
    assert snapshot(job.out) == old
    shutil.copy(rank_file(job.out, 0), rank_file(job.out, 2))
    assert job.run("--force") == 0
    assert_ranks(job.out, job.oracle.target)
    assert sorted(os.listdir(job.root)) == ["halves.shard", "in", "out"]


def test_the_same_conversion_gives_the_same_bytes(job):
    assert job.run() == job.run("--memory", "1MiB", out=job.root / "deep" / "er") == 0
    assert snapshot(job.out) == snapshot(job.root / "deep" / "er")


def test_a_link_as_output_has_its_folder_replaced(job, old):
    (job.root / "latest").symlink_to("out")
    assert job.run("--force", out=job.root / "latest") == 0
    assert (job.root / "latest").is_symlink()
    assert_ranks(job.out, job.oracle.target)


def _links_into(job, folder):
    """Moves the input's files into a folder, and leaves links."""
    folder.mkdir()
    for file in list(job.input.iterdir()):
        file.symlink_to(file.rename(folder / file.name))
    return folder


def _links_through(job):
    _links_into(job, job.root / "middle")
    shutil.copytree(job.input, job.out, symlinks=True)
    for file in list(job.input.iterdir()):
        file.unlink()
        file.symlink_to(f"../out/{file.name}")
    return job.out


def _link_to_input(job):
    job.out.symlink_to("in")
    return job.out


def _spec_inside(job):
    shutil.copytree(job.input, job.out)
    job.spec = job.spec.rename(job.out / job.spec.name)
    return job.out


ONTO_THE_INPUT = {
    "itself": lambda job: job.input,
    "by another spelling": lambda job: job.input / ".." / "in" / ".",
    "its parent": lambda job: job.root,
    "a link to it": _link_to_input,
    "where its links lead": lambda job: _links_into(job, job.out),
    "where its links pass": _links_through,
    "the spec's folder": _spec_inside,
}


@pytest.mark.parametrize("output", ONTO_THE_INPUT.values(), ids=ONTO_THE_INPUT)
def test_output_onto_the_input_is_refused(job, output):
    out = output(job)
    before = snapshot(job.root)
    assert "would destroy the input" in job.run("--force", out=out)
    assert snapshot(job.root) == before


def test_an_empty_folder_needs_no_force_and_one_with_any_file_does(job):
    job.out.mkdir()
    (job.out / "notes.txt").write_text("old")
    assert "pass --force" in job.run() and os.listdir(job.out) == ["notes.txt"]
    (job.out / "notes.txt").unlink()
    assert job.run() == 0
    assert_ranks(job.out, job.oracle.target)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["out"], "not a folder"),
        (["out/model.safetensors", "out/step-500/model.safetensors"], "`step-500`"),
    ],
)
def test_force_replaces_only_a_folder_of_files(job, files, words):
    for name in files:
        (job.root / name).parent.mkdir(exist_ok=True)
        (job.root / name).write_text("precious")
    before = snapshot(job.root)
    assert words in job.run("--force")
    assert snapshot(job.root) == before


def test_a_file_of_the_input_is_not_replaced(job):
    before = snapshot(job.root)
    assert "not a folder" in job.run("--force", out=rank_file(job.input, 0))
    assert snapshot(job.root) == before


def test_two_conversions_do_not_share_an_output(job):
    with (other := Destination(job.out, force=False)).building(0):
        (other.draft / "mine").touch()
        assert "another conversion is writing" in job.run()
        assert (other.draft / "mine").exists()
    assert job.run() == 0


@pytest.mark.parametrize("way", ["exchange", "rename"])
def test_a_kill_at_any_point_leaves_the_old_output_or_the_new(job, old, way):
    before, runs = snapshot(job.input), job.root / "runs"
    script = Path(__file__).with_name("kill_everywhere.py")
    subprocess.run([sys.executable, script, job.input, job.spec, job.out, runs, way], check=True, timeout=120)
    assert_ranks(job.root / "warm", job.oracle.target)
    new, seen = snapshot(job.root / "warm"), set()
    for folder in runs.iterdir():
        out = folder / "out"
        assert [name for name in os.listdir(folder) if not name.startswith(".")] in (["out"], [])
        if not out.exists():  # between two renames: the next run puts the old one back, even if it then stops
            assert way == "rename"
            assert "--force" in job.run(out=out)
            assert snapshot(out) == old
            seen.add("neither")
        assert snapshot(out) in (old, new)
        seen.add("old" if snapshot(out) == old else "new")
        for rank in range(2) if snapshot(out) == old else ():
            for file in folder.glob(f".*/new/{rank_file('', rank)}"):
                try:
                    assert_file(file, job.oracle.target[rank])
                except SafetensorError:
                    seen.add("unreadable")
        assert job.run("--force", out=out) == 0
        assert (os.listdir(folder), snapshot(out)) == (["out"], new)
    assert seen == {"old", "new", "unreadable"} | ({"neither"} if way == "rename" else set())
    assert snapshot(job.input) == before


@pytest.mark.parametrize(("module", "call"), [(system, "reserve"), (os, "pwrite"), (os, "fsync")])
def test_a_disk_that_fills_at_any_call_keeps_the_old_output(job, old, monkeypatch, module, call):
    before, real, failures = snapshot(job.root), getattr(module, call), 0

    def filling(*arguments):
        if next(calls) == failures:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    monkeypatch.setattr(module, call, filling)
    while True:
        calls = iter(range(1000))
        message = job.run("--force")
        if message == 0:
            break
        assert "No space left" in message
        assert snapshot(job.root) == before
        failures += 1
    assert failures >= 2
    assert_ranks(job.out, job.oracle.target)


def test_a_real_full_disk(job):
    (disk := job.root / "disk").mkdir()
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=64k disk "$0" && "$@"; ls -A "$0"', disk]
    probe = shutil.which("unshare") and subprocess.run([*mount, "touch", disk / "x"], capture_output=True)
    if not probe or probe.stdout != b"x\n":
        pytest.skip("this user cannot mount a tmpfs in a namespace")
    (job.input / "tokenizer.json").write_bytes(bytes(100_000))  # the weights fit, and then this does not
    command = [*AFFINEC, "convert", job.input, disk / "out", "--spec", job.spec]
    result = subprocess.run([*mount, *command], capture_output=True, text=True, timeout=60)
    assert result.stderr.startswith(f"error[A500]: cannot write {disk}/out/tokenizer.json: No space left on device")
    assert result.stdout == ""


def test_too_little_space_is_reported_up_front(job, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result((1, 1, 9000, 100, 100, 0, 0, 0, 0, 255)))
    assert "and 100 are free" in job.run()
    assert sorted(os.listdir(job.root)) == ["halves.shard", "in"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_clears_the_partial_output(job, old, monkeypatch, number):
    before = snapshot(job.root)
    monkeypatch.setattr(FileWriter, "settle", lambda _: signal.raise_signal(number))
    assert job.run("--force") == 128 + number
    assert snapshot(job.root) == before


def test_a_hangup_that_is_ignored_stays_ignored(job, monkeypatch):
    """As under nohup."""
    settle, previous = FileWriter.settle, signal.signal(signal.SIGHUP, signal.SIG_IGN)
    monkeypatch.setattr(FileWriter, "settle", lambda self: (signal.raise_signal(signal.SIGHUP), settle(self)))
    try:
        assert job.run() == 0
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert_ranks(job.out, job.oracle.target)


@pytest.mark.parametrize("with_a_checkpoint", [False, True])
def test_force_loses_no_file_that_is_not_the_checkpoints(job, with_a_checkpoint):
    if with_a_checkpoint:
        save_ranks(job.out, Oracle(HALVES, seed=1).target * 2)
    job.out.mkdir(exist_ok=True)
    for name in ("train.py", "notes.txt", ".env", "optimizer.pt", "train_config.json", "LICENSE"):
        (job.out / name).write_text(f"my {name}")
    (job.out / "data").symlink_to("../in/rank-00000.safetensors")
    mine = {name: held for name, held in snapshot(job.out).items() if not name.startswith("rank-")}
    assert job.run("--force") == 0
    assert_ranks(job.out, job.oracle.target)
    assert mine.items() <= snapshot(job.out).items()


@pytest.mark.parametrize("names", [("affinec.json", "config.json", "tokenizer.json"), ("data.distcp", "vocab.txt")])
def test_with_no_weights_beside_them_even_a_checkpoints_names_are_the_users(job, names):
    job.out.mkdir()
    for name in names:
        (job.out / name).write_text(f"my {name}")
    assert job.run("--force") == 0
    assert {f"my {name}".encode() for name in names} <= set(snapshot(job.out).values())


@pytest.mark.parametrize("name", ["consolidated.safetensors", "old-00001-of-00002.safetensors", "adapter_model.bin"])
def test_force_leaves_no_other_weights_beside_the_new_ones(job, old, name):
    (job.out / name).write_text("mine")
    before = snapshot(job.root)
    assert f"`{name}`" in job.run("--force")
    assert snapshot(job.root) == before


def test_force_keeps_a_file_of_the_users_whose_name_the_output_takes(job):
    (job.input / "LICENSE").write_text("the model's")
    job.out.mkdir()
    (job.out / "LICENSE").write_text("mine")
    assert job.run("--force") == 0
    assert [(job.out / name).read_text() for name in ("LICENSE", "LICENSE.old")] == ["the model's", "mine"]


@pytest.mark.parametrize("url", ["s3://bucket/out", "gs://bucket/out", "https://example.invalid/out", "file:///out"])
def test_a_url_is_refused_wherever_a_path_goes(job, monkeypatch, url):
    monkeypatch.chdir(job.root)
    before = snapshot(job.root)
    answers = [job.run(out=url), job.run(input=url), job.run("--config", url), run("checksum", url)]
    answers += [run("compile", job.spec, "-o", url), run("inspect", job.spec, "--html", url), run("check", url)]
    assert all("is a URL" in answer for answer in answers), answers
    assert snapshot(job.root) == before
