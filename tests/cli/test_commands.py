"""`compile` and `run`, and the exit statuses that all commands share."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from affinec.cli import COMMANDS
from affinec.cli.options import parse_size
from affinec.ir.topology import BUILT_IN
from affinec.runtime.local import LocalTransfer
from affinec.runtime.transports import TRANSPORTS
from tests.ports import free_port
from tests.support import halves

MLP = Path(__file__).parents[2] / "examples" / "mlp.shard"


def test_the_help_and_the_docs_name_every_choice(cli):
    _, out, _ = cli("run", "--help")
    docs = (MLP.parents[1] / "docs/cli.md").read_text()
    assert "bool" not in out and all(name in text for name in [*TRANSPORTS, *BUILT_IN] for text in (out, docs))


def test_help_lists_every_command(cli):
    status, out, _ = cli("--help")
    assert status == 0 and all(command in out for command in COMMANDS)


def test_a_spec_runs_on_processes_and_is_verified_and_traced(cli, tmp_path):
    status, out, _ = cli("run", MLP, "-D", "H=64", "--verify", "--staging-per-peer", "4KiB", "--trace", tmp_path / "t")
    assert status == 0 and "sent 192 KiB" in out and "on 8 processes, over shm" in out and "verified" in out
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert {event["pid"] for event in events if event["ph"] == "X"} == set(range(8))


def test_a_compiled_program_runs(cli, tmp_path):
    assert cli("compile", MLP, "-o", tmp_path / "mlp", "-D", "H=8", "-D", "TP=1")[0] == 0
    status, out, _ = cli("run", tmp_path / "mlp", "--transport", "gloo")
    assert status == 0 and "on 6 processes" in out
    assert cli("run", tmp_path / "mlp", "--verify")[0] == 2


def test_verify_fails_when_a_byte_is_wrong(cli, monkeypatch):
    run = LocalTransfer.run
    monkeypatch.setattr(LocalTransfer, "run", lambda self: (run(self), self.targets[3]["gate_up"][2, 1].neg_()))
    status, _, err = cli("run", MLP, "-D", "H=8", "--local", "--verify")
    assert status == 1 and "`gate_up` on target rank 3 has 1 wrong elements, the first at [2, 1]" in err


def test_run_joins_torchrun(tmp_path):
    (tmp_path / "s.shard").write_text(halves())
    port = free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    command = [*torchrun, "--master-addr=127.0.0.1", "-m", "affinec", "run", "s.shard", "--verify"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("verified") == 1, done.stderr


@pytest.mark.parametrize(
    ("stage", "line"), [("layout", "layout serve"), ("plan", "from gate"), ("schedule", "round 0")]
)
def test_emit_prints_a_stage(cli, stage, line):
    status, out, _ = cli("compile", MLP, "--emit", stage)
    assert status == 0 and line in out


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["compile", MLP], 2, "-o"),
        (["compile", MLP, "--emit", "plan", "--staging-total", "lots"], 2, "not a size"),
        (["compile", MLP, "--emit", "plan", "-D", "TP"], 2, "NAME=VALUE"),
        (["compile", MLP, "--emit", "plan", "-D", "TP=3"], 1, "TP must divide H"),
        (["compile", MLP, "--emit", "plan", "--staging-total", "1"], 1, "one element"),
        (["compile", MLP, "-o", MLP], 1, "would replace the input"),
        (["compile", MLP, "-o", MLP / "x"], 1, "cannot write"),
        (["compile", "missing.shard", "-o", "x"], 1, "cannot read missing.shard"),
        (["run", MLP, "-D", "H=1048576"], 1, "this machine has"),
        (["run", MLP, "--local", "--transport", "shm"], 2, "real processes"),
    ],
)
def test_mistakes_get_a_message_and_a_status(cli, arguments, status, message):
    got, out, err = cli(*arguments)
    assert (got, out) == (status, "") and message in err


def test_sizes():
    assert list(map(parse_size, ["32", "8MiB", "8 mib", "1.5GB", "4k"])) == [32, 8 << 20, 8 << 20, 1_500_000_000, 4000]
