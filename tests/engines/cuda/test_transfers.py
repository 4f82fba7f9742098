"""Whole transfers by several processes, each with the stand-in driver and the fakes of `torch.cuda` and NCCL."""

import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType

import affinec
from affinec.doctor import transports as doctor_transports
from affinec.doctor.engines import check_engine
from affinec.runtime.cuda_device import CudaDevice
from affinec.runtime.transfer import _never_freed
from affinec.runtime.transports import nccl
from tests.engines.cuda.ipc_checks import IPC_CHECKS
from tests.engines.cuda.kits import StandInKit
from tests.engines.cuda.stand_in import torch_cuda, torch_nccl, worker
from tests.engines.cuda.transfer_checks import ON_GLOO, ON_NCCL, RESHARD, Job, run_checks
from tests.launch import launch


def _waits_and_allocations():
    names = "cuStreamSynchronize", "cuEventSynchronize", "cuCtxSynchronize", "cuMemAlloc", "cuMemAllocAsync"
    return sum(worker.library.stand_in_calls(name.encode()) for name in names)


def another_version_of_nccl_is_gone_around_with_the_cure(kit, transport):
    version, logger = (2, 29 + dist.get_rank(), 7), logging.getLogger("affinec")
    with mock.patch.object(torch.cuda.nccl, "version", lambda: version), mock.patch.object(logger, "warning") as warn:
        job = Job(kit, RESHARD)
        with job.prepare(transport) as transfer:
            transfer.run(verify=True)
            assert "nccl" not in transfer.transports
    assert dist.get_rank() or "install the same release of torch" in str(warn.call_args.args[1])


def nccl_is_chosen_and_the_host_only_queries(kit, transport):
    job, before = Job(kit, RESHARD), len(torch_nccl.made)
    with job.prepare(transport, on_window=lambda window: None, window=1) as transfer:
        (communicator,) = torch_nccl.made[before:]
        job.train()
        waits = _waits_and_allocations()
        batches_at_query, query = [], torch_cuda.Event.query

        def spy(event):
            batches_at_query.append(len(communicator.batches))
            return query(event)

        with mock.patch.object(torch_cuda.Event, "query", spy):
            stats = transfer.run()
        assert waits == _waits_and_allocations()
    job.check(stats)
    greeting, *rounds = communicator.batches
    assert greeting == set().union(*rounds), "a link is first used in a run"
    assert len(rounds) == stats.rounds > 2
    assert set(batches_at_query) == {1 + stats.rounds}, "the host looked at the GPU before all was queued"
    assert communicator.aborted and communicator.config.max_p2p_peers == 2


def transfers_in_a_loop_strand_no_staging_and_share_no_stream(kit, transport):
    job, allocated_on, used = Job(kit, RESHARD), set(), []

    def empty(nbytes, **options):
        allocated_on.add(torch_cuda.current_stream(torch_cuda.current_device()).cuda_stream)
        return torch_cuda.empty(nbytes, **options)

    with mock.patch("affinec.runtime.cuda_device.torch.empty", empty):
        for _ in range(2):
            with job.prepare(transport) as one, job.prepare(transport) as other:
                used.append({each._wiring.gpus[0].side_stream().stream.cuda_stream for each in (one, other)})
            assert not kit.faults()
    assert allocated_on == {0}
    assert len(used[0]) == 2 and used[0] == used[1]


def closing_waits_for_no_peer_and_aborts_only_outside_nccl(kit, transport):
    transfer = Job(kit, RESHARD).prepare(transport)
    communicator = torch_nccl.made[-1]
    with transfer._wiring.transports[0]._inside, mock.patch.object(nccl, "_ABORT_WAIT", 0.05):
        transfer.close()
        assert not communicator.aborted
    with communicator._changed:
        assert communicator._changed.wait_for(lambda: communicator.aborted, 30)


def transfers_that_are_queued_in_opposite_orders_do_not_deadlock(kit, transport):
    jobs, order = [Job(kit, RESHARD), Job(kit, RESHARD)], -1 if dist.get_rank() % 2 else 1
    with jobs[0].prepare(transport) as one, jobs[1].prepare(transport) as other, ThreadPoolExecutor(2) as threads:
        early, late = torch_nccl.made[-2:][::order]
        start_batch = late._start_coalescing

        def after_all_of_the_other():
            while len(early.batches) <= one.schedule.rounds and not early.aborted:
                time.sleep(0.001)
            start_batch()

        late._start_coalescing = after_all_of_the_other
        for job in jobs:
            job.train()
        for job, stats in zip(jobs, threads.map(lambda transfer: transfer.run(), (one, other)), strict=True):
            job.check(stats)


def the_host_stays_near_the_gpu(kit, transport):
    job, leads = Job(kit, RESHARD, 256), []
    with job.prepare(transport) as transfer, mock.patch.object(nccl, "_STEPS_AHEAD", 2):
        communicator = torch_nccl.made[-1]
        communicator.before_batch = lambda: leads.append(len(communicator.batches) - 1 - len(leads))
        job.train()
        job.check(transfer.run())
    assert max(leads) <= 5 < len(leads) // 2


def staging_that_cannot_be_had_fails_on_all(kit, transport):
    job, new_nccl, abort, closing = Job(kit, RESHARD), nccl.new_nccl, nccl.NcclTransport._abort, threading.Event()

    def late_on_process_0(*arguments):
        communicator = new_nccl(*arguments)
        assert dist.get_rank() or closing.wait(30)
        return communicator

    refusal = mock.Mock(side_effect=RuntimeError("CUDA out of memory") if dist.get_rank() == 1 else torch_cuda.empty)
    with (
        mock.patch("affinec.runtime.cuda_device.torch.empty", refusal),
        mock.patch.object(nccl, "new_nccl", late_on_process_0),
        mock.patch.object(nccl.NcclTransport, "_abort", lambda self: (closing.set(), abort(self))),
        pytest.raises(affinec.TransferError, match="bytes of staging on cuda:1: CUDA out of memory"),
    ):
        job.prepare(transport)
    assert all(communicator.aborted for communicator in torch_nccl.made)


def _failing_run(kit, transport, sabotage, message, timeout=30):
    job = Job(kit, RESHARD, 256)
    with job.prepare(transport) as transfer:
        transfer._control.timeout = timeout  # only for the GPU, so that a busy machine does not look stalled
        communicator = torch_nccl.made[-1]
        if dist.get_rank() == 1:
            communicator.before_batch = lambda: sabotage(communicator)
        job.train()
        with pytest.raises(affinec.TransferError, match=message) as failure:
            transfer.run()
        assert communicator.aborted and failure.value.targets_touched
        kit.fetch(job.target)  # a race, unless the error waited for the queued kernels


def an_abort_by_the_watchdog_is_no_success(kit, transport):
    def abort(communicator):
        communicator.error = ErrorType.COMM_ERROR
        communicator.abort()

    _failing_run(kit, transport, abort, "NCCL failed on process 1")


def a_hung_gpu_fails_on_all(kit, transport):
    def hang(communicator):
        while not communicator.aborted:
            time.sleep(0.01)

    _failing_run(kit, transport, hang, "did not finish within 2 s", timeout=2)


def staging_outlives_kernels_that_are_still_queued(kit, transport):
    for stuck in (False, True):
        with Job(kit, RESHARD).prepare(transport) as transfer:
            arena = transfer._wiring.arena
            with mock.patch.object(CudaDevice, "reached", return_value=not stuck):
                transfer._control.timeout = 0.01
                transfer._secure_staging(transfer._streams(own_stream=True))
            dist.barrier()
        assert any(each is arena for each in _never_freed) == stuck
    _never_freed.clear()


def the_doctors_checks_pass(kit, transport):
    assert [result.right for result in check_engine(kit.gpu(), 8)] == [True] * 6
    with mock.patch.object(doctor_transports, "dist", SimpleNamespace(get_rank=lambda: dist.get_rank() % 2)):
        right, _ = doctor_transports.check_transport(transport, ("cuda:0", "cuda:1"), 8)
    assert right == (dist.get_rank() < 2), "the third process is sent nothing"


CHECKS = [
    (the_doctors_checks_pass, "nccl"),
    *ON_GLOO,
    *ON_NCCL,
    (nccl_is_chosen_and_the_host_only_queries, "auto"),
    (another_version_of_nccl_is_gone_around_with_the_cure, "auto"),
    *IPC_CHECKS,
    (transfers_that_are_queued_in_opposite_orders_do_not_deadlock, "nccl"),
    (the_host_stays_near_the_gpu, "nccl"),
    (transfers_in_a_loop_strand_no_staging_and_share_no_stream, "nccl"),
    (closing_waits_for_no_peer_and_aborts_only_outside_nccl, "nccl"),
    (staging_that_cannot_be_had_fails_on_all, "nccl"),
    (staging_outlives_kernels_that_are_still_queued, "nccl"),
    (an_abort_by_the_watchdog_is_no_success, "nccl"),
    (a_hung_gpu_fails_on_all, "nccl"),
]


@pytest.fixture(scope="module")
def faults(stand_in_library):
    return run_checks(StandInKit(stand_in_library), CHECKS, 3)


@pytest.mark.parametrize(("check", "transport"), CHECKS)
def test_transfer(faults, check, transport):
    assert not faults[check, transport], faults[check, transport]


def _lose_a_peer(kit, folder):
    kit.set_up()
    _failing_run(kit, "nccl", lambda _: os._exit(1), "process 1 died")
    (folder / str(dist.get_rank())).write_text("\n".join(kit.faults()))


def test_the_survivors_name_a_peer_that_dies_in_a_batch(stand_in_library, tmp_path):
    with pytest.raises(affinec.TransferError, match="process 1 died"):
        launch(_lose_a_peer, 3, StandInKit(stand_in_library), tmp_path)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"0": "", "2": ""}
