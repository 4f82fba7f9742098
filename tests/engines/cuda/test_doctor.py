"""`affinec doctor`, with no GPU. test_transfers.py runs its checks on the stand-in."""

import re
from types import SimpleNamespace

import pytest

from affinec import cli
from affinec.doctor import report
from affinec.doctor.engines import check_engine
from affinec.engines.host.engine import HostEngine
from affinec.errors import TransferError


def doctor(capsys):
    with pytest.raises(SystemExit) as ended:
        cli.main(["doctor", "--mib", "1"])
    return ended.value.code, capsys.readouterr().out


def test_a_sound_machine(capsys, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setattr(report, "_gpus", list)
    monkeypatch.setattr(report.shutil, "which", lambda name: None)
    monkeypatch.setattr(report.os, "getloadavg", lambda: [0.0])
    status, text = doctor(capsys)
    assert status == 0 and "busy" not in text, text
    assert all(re.search(line, text) for line in ["UCX_NET_DEVICES +lo", "skipped +ipc", "Nothing failed. No GPU"])
    assert len(re.findall(r"ok +cpu .* times a plain copy", text)) == 6
    assert all(re.search(line, text) for line in ["torch +2", "ok +shm", "ok +gloo", "skipped +cuda", "skipped +nccl"])


def test_an_engine_that_does_nothing_fails_every_check(monkeypatch):
    monkeypatch.setattr(HostEngine, "bind", lambda *table: SimpleNamespace(run=lambda step: None))
    monkeypatch.setattr(HostEngine, "checksums", lambda *table: [0])
    assert [result.right for result in check_engine("cpu", 16)] == [False] * 6


def test_every_failure_has_advice_and_the_checks_go_on(capsys, monkeypatch):
    def launch(check, size, subject, *arguments):
        if subject == "cpu":
            return [[("copy", False, 1.0, 1.0)]]
        if subject == "shm":
            return [(True, 1.0), (False, 1.0)]
        raise TransferError("no NVRTC", help="install it") if subject == "cuda:0" else RuntimeError("trace\nit broke")

    monkeypatch.setattr(report, "launch", launch)
    monkeypatch.setattr(report, "_gpus", lambda: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(report, "_describe", str)
    monkeypatch.setattr(report.os, "getloadavg", lambda: [1e4])
    status, text = doctor(capsys)
    failures = re.findall(r"FAILED.*\n(.*)", text)
    assert status == 1 and f"{len(failures)} failed" in text and all("help: " in line for line in failures)
    assert all(part in text for part in ["differs from NumPy", "wrong bytes", "help: install it", "it broke"])
    assert "is busy" in text and "No GPU" not in text
