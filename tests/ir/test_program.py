import hashlib
import json
import os
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

import affinec
from affinec import FormatError, Program
from affinec.analysis.emit import layout_text, plan_text, schedule_text
from tests.random_specs import random_spec
from tests.support import CASES, compiled, halves, random_options

TESTS = Path(__file__).parents[1]
VERSION_1 = TESTS / "fixtures" / "program-v1"


def faults_of(program, samples):
    targets = affinec.run_local(program, {rank: samples.sources(rank) for rank in range(program.source.size)})
    return [fault for rank, buffers in targets.items() for fault in samples.faults(rank, buffers)]


def test_a_saved_program_is_the_same_program(tmp_path):
    for seed in range(15):
        program, samples = compiled(random_spec(seed, seed % 2), **random_options(seed))
        program.save(tmp_path / "a")
        loaded = Program.load(tmp_path / "a")
        loaded.save(tmp_path / "b")
        assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() and loaded.digest == program.digest
        assert list(schedule_text(loaded)) == list(schedule_text(program)) and not faults_of(loaded, samples)


def test_a_program_is_encoded_as_the_first_release_encodes_it(tmp_path):
    """That release gives this digest on saving the file again. The file's own differs, as it has no `per_buffer`."""
    Program.load(VERSION_1 / "all.aprog").save(tmp_path / "again")
    assert Program.load(tmp_path / "again").digest == "f369d485eafa386e6d55a9b7e8ca418dc5cc6ce5605a090ff92c6484d55299cb"


def test_the_header_is_what_json_would_write_whatever_the_names(tmp_path):
    spec = """
    for name in ["é 😀", "a,b]", "null"] { tensor "{name}" : f32[4, 2] }
    layout a on mesh(r = 2) { for t in tensors("*") { "{t}" = split(t, 0, r) } }
    layout b on mesh(r = 1) { for t in tensors("*") { "[{t}" = t } }
    reshard a -> b
    """
    compiled(spec)[0].save(tmp_path / "odd")
    body = zlib.decompress((tmp_path / "odd").read_bytes()[struct.calcsize("<8sIQQ32s") :])
    text = body[8 : 8 + int.from_bytes(body[:8], "little")].decode()
    assert text == json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))
    assert [buffer.name for buffer in Program.load(tmp_path / "odd").target.buffers] == ["[é 😀", "[a,b]", "[null"]


def test_the_same_spec_gives_the_same_bytes_wherever_and_however_it_is_written(tmp_path):
    text = (VERSION_1 / "all.shard").read_text()
    for seed, spec in enumerate((text, "# another comment\n\n" + text.replace("    ", "\t"))):
        (tmp_path / f"{seed}.shard").write_text(spec)
        command = [sys.executable, "-m", "affinec", "compile", f"{seed}.shard", "-o", str(seed)]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(seed)}, check=True)
    assert (tmp_path / "0").read_bytes() == (tmp_path / "1").read_bytes()


def test_version_1_still_loads_runs_and_puts_the_same_bytes_on_the_wire():
    """If only the last assertion fails, schedules now expand differently, and that takes a new format version."""
    program, (_, samples) = Program.load(VERSION_1 / "all.aprog"), compiled((VERSION_1 / "all.shard").read_text())
    assert not faults_of(program, samples)
    order = hashlib.sha256("\n".join(schedule_text(program)).encode())
    for process in range(program.size):
        mine = program.schedule(process)
        for payload in mine.payloads:
            chunks = mine.line.chunks(payload.segments.start, payload.segments.stop)
            for member, start, stop in zip(chunks.member, chunks.start, chunks.stop, strict=True):
                addresses = mine.members.blocks.addresses(member, 0)[start:stop].tolist()
                order.update(f"{mine.members.tensor[member]} {addresses}".encode())
    assert order.hexdigest() == (VERSION_1 / "expansion.sha256").read_text().strip()


def test_a_program_runs_without_lark_and_sympy_and_importing_loads_nothing_heavy():
    script = f"""
import sys
import affinec
assert not {{"torch", "numpy", "lark", "sympy", "cuda"}} & sys.modules.keys()
sys.modules["lark"] = sys.modules["sympy"] = None
from affinec.cli import main
main(["run", {str(VERSION_1 / "all.aprog")!r}, "--local"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "in one process" in done.stdout, done.stderr


def test_damage_anywhere_is_noticed(tmp_path):
    path = tmp_path / "p.aprog"
    affinec.compile(affinec.parse(halves())).save(path)
    data = path.read_bytes()
    for size in (0, 5, 30, 60, len(data) - 1):
        path.write_bytes(data[:size])
        with pytest.raises(FormatError, match=r"p\.aprog is truncated"):
            Program.load(path)
    for place in range(0, len(data), 7):
        path.write_bytes(data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :])
        with pytest.raises(FormatError):
            Program.load(path)
    path.write_bytes(data[:8] + struct.pack("<I", 99) + data[12:])
    with pytest.raises(FormatError, match="version 99, newer than version "):
        Program.load(path)
    with pytest.raises(FormatError, match="not an affinec program"):
        Program.load(CASES[0])
    with pytest.raises(FormatError, match="No such file"):
        Program.load(tmp_path / "none")


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "p").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(affinec.AffinecError, match="No space left"):
        affinec.compile(affinec.parse(halves())).save(tmp_path / "p")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_the_text_of_each_stage():
    program = affinec.compile(affinec.load(TESTS / "cases" / "padded_vocab.shard"))
    stages = layout_text(program.target), plan_text(program.plan), schedule_text(program)
    assert [line for stage in stages for line in stage] == (
        TESTS / "golden" / "padded_vocab.txt"
    ).read_text().splitlines()
