"""The body of benchmarks/gpu.py, run on the host engine so that it is ready for a GPU."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from affinec.engines.host.engine import HostEngine

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


@pytest.fixture
def table_for(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    script = SimpleNamespace(**runpy.run_path(str(BENCHMARKS / "gpu.py")))
    cases = script.workloads(1 << 15, torch.device("cpu"))
    return lambda engine: [
        dict(zip(script.HEADER, script.measure(*case, engine, lambda: None), strict=True)) for case in cases
    ]


def test_every_workload_matches_torch(table_for):
    rows = table_for(HostEngine())
    assert rows
    assert [row["workload"] for row in rows if row["affinec"] == "failed"] == []


def test_an_engine_that_does_nothing_fails_every_workload(table_for):
    idle = SimpleNamespace(bind=lambda *table: SimpleNamespace(run=lambda step: None))
    assert {row["affinec"] for row in table_for(idle)} == {"failed"}


def test_transfers_are_checked_and_set_beside_gloo(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    transfer_rows = runpy.run_path(str(BENCHMARKS / "gpu.py"))["transfer_rows"]
    gloo, shm = transfer_rows([(transport, ("cpu", "cpu")) for transport in ("gloo", "shm")], 1 << 16)
    assert gloo[3] == "1.0" and shm[0] == "shm" and "failed" not in gloo + shm
