"""The checks of test_stand_in.py and test_transfers.py, on real GPUs: pytest -m gpu"""

import pytest
import torch

import affinec
from affinec.layouts.dsl.reference import Reference
from affinec.trial.samples import Samples
from tests.engines.cuda import engine_checks
from tests.engines.cuda.kits import RealKit
from tests.engines.cuda.memory import Machine
from tests.engines.cuda.transfer_checks import ON_GLOO, ON_IPC, ON_NCCL, RESHARD, run_checks

GPUS = torch.cuda.device_count()

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="needs a GPU and a CUDA build of torch")]


@pytest.mark.parametrize("check", engine_checks.ALL)
def test_engine(check):
    with Machine() as machine:
        check(machine)


def test_run_local():
    text = RESHARD.format(n=2)
    spec = affinec.parse(text)
    samples = Samples(spec, Reference(text))
    sources = {rank: {name: tensor.cuda() for name, tensor in samples.sources(rank).items()} for rank in range(2)}
    targets = affinec.run_local(affinec.compile(spec), sources)
    assert all(tensor.is_cuda for rank in range(2) for tensor in targets[rank].values())
    assert samples.faults(0, targets[0]) + samples.faults(1, targets[1]) == []


def test_transfers_over_gloo():
    assert not any((faults := run_checks(RealKit(), ON_GLOO, 3)).values()), "\n".join(faults.values())


def test_transfers_over_ipc():
    assert not any((faults := run_checks(RealKit(), ON_IPC, 3)).values()), "\n".join(faults.values())


@pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
def test_transfers_over_nccl():
    assert not any((faults := run_checks(RealKit(), ON_NCCL, min(GPUS, 3))).values()), "\n".join(faults.values())
