"""The checks of CUDA IPC that need the stand-in. Three processes call each."""

import contextlib
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec.cluster import host
from affinec.cluster.group import group_in
from affinec.cluster.threads import in_thread
from affinec.runtime.pipeline import Pipeline
from affinec.runtime.transports import ipc
from tests.engines.cuda.stand_in import torch_cuda, worker
from tests.engines.cuda.transfer_checks import BROADCAST, ON_IPC, RESHARD, Job, deltas_and_snapshots


def _transports(job, transport="auto"):
    with job.prepare(transport) as transfer:
        job.train()
        job.check(transfer.run(verify=True))
        return list(transfer.transports)


def _shared_allocations_become(count):
    deadline = time.monotonic() + 30
    while worker.library.stand_in_shared_allocations() != count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextlib.contextmanager
def _on_one_gpu(kit):
    with mock.patch.object(torch_cuda, "shared_gpu", True), mock.patch.object(kit, "gpu", lambda further=0: "cuda:0"):
        yield


def processes_that_share_a_gpu_use_ipc_and_no_host_memory(kit, transport):
    with _on_one_gpu(kit):
        job = Job(kit, RESHARD)
        before = worker.library.stand_in_calls(b"cuMemHostAlloc")
        assert _transports(job) == ["ipc"]
        assert worker.library.stand_in_calls(b"cuMemHostAlloc") == before
        with pytest.raises(affinec.TransferError, match="a GPU of its own"):
            job.prepare("nccl")


def gloo_joins_the_hosts(kit, transport):
    apart = dist.get_rank() == 2
    identity = host.host_identity() + "another" * apart
    with _on_one_gpu(kit), mock.patch("affinec.runtime.wiring.host", mock.Mock(wraps=host)) as seen:
        seen.host_identity = lambda: identity
        assert _transports(Job(kit, RESHARD)) == ["ipc", "gloo"][apart:]
        deltas_and_snapshots(kit, "auto")
        with pytest.raises(affinec.TransferError, match=r"`ipc` needs .* one Linux host.* and process 2 are not"):
            Job(kit, RESHARD).prepare("ipc")


def a_peer_in_the_same_process_needs_no_mapping(kit, transport):
    """As an engine inside the trainer's process is."""
    text = (
        "tensor w : f32[64]\nlayout a on mesh(r = 1) { w = w }\nlayout b on mesh(r = 1) at 1 { w = w }\nreshard a -> b"
    )
    program, store, values = affinec.compile(affinec.parse(text)), dist.HashStore(), {"w": torch.arange(64.0)}
    sides = [{side: {"w": kit.empty(values["w"], kit.gpu())}} for side in ("source", "target")]
    kit.fill(sides[0]["source"], values)

    def member(process):
        with affinec.prepare(program, group=group_in(store, "", process, 2), **sides[process]) as transfer:
            return transfer.run(verify=True).checksums and transfer.transports

    refusal = affinec.TransferError("invalid device context")
    with _on_one_gpu(kit), mock.patch.object(ipc, "import_memory", side_effect=refusal):
        members = [in_thread(partial(member, process), "member") for process in range(2)]
        assert [each.result() for each in members] == [("ipc",)] * 2


def a_host_without_ipc_falls_back_to_gloo(kit, transport):
    for name in ("export_memory", "import_memory"):
        refusal = mock.Mock(side_effect=affinec.TransferError("no access") if dist.get_rank() else getattr(ipc, name))
        with _on_one_gpu(kit), mock.patch.object(ipc, name, refusal):
            assert _transports(Job(kit, RESHARD)) == ["gloo"]
            with pytest.raises(affinec.TransferError, match=r"process 1: .*no access"):
                Job(kit, RESHARD).prepare("ipc")
        _shared_allocations_become(0)


def a_missing_wait_gives_wrong_bytes(kit, transport):
    """Process 0 only sends, and process 1 only receives."""
    for careless in (0, 1):
        job = Job(kit, BROADCAST)
        with job.prepare(transport) as transfer, contextlib.ExitStack() as stack:
            if dist.get_rank() == careless:
                stack.enter_context(mock.patch.object(Pipeline, "_synchronize", lambda pipeline: None))
            job.train()
            transfer.run()
        assert dist.get_rank() != 1 or job.samples.faults(job.rank, kit.fetch(job.target))


def an_arena_outlives_its_mappings_and_close_waits_for_no_peer(kit, transport):
    _shared_allocations_become(0)
    transfer = Job(kit, BROADCAST).prepare(transport)
    if dist.get_rank():
        transfer.close()
        time.sleep(0.1)
        assert worker.library.stand_in_shared_allocations() == 1
    dist.barrier()
    transfer.close()
    _shared_allocations_become(0)


def a_failed_run_unmaps_nothing_that_a_queued_kernel_writes(kit, transport):
    job = Job(kit, RESHARD)
    with job.prepare(transport) as transfer, pytest.raises((ZeroDivisionError, affinec.TransferError)) as failure:
        if dist.get_rank() == 1:
            transfer._runner.pipeline._synchronize = lambda: 1 / 0  # its first pack is queued by then
        job.train()
        transfer.run()
    assert dist.get_rank() == 1 or failure.value.processes == (1,)
    _shared_allocations_become(0)


IPC_CHECKS = [
    *ON_IPC,
    (processes_that_share_a_gpu_use_ipc_and_no_host_memory, "auto"),
    (gloo_joins_the_hosts, "auto"),
    (a_peer_in_the_same_process_needs_no_mapping, "auto"),
    (a_host_without_ipc_falls_back_to_gloo, "auto"),
    (a_missing_wait_gives_wrong_bytes, "ipc"),
    (an_arena_outlives_its_mappings_and_close_waits_for_no_peer, "ipc"),
    (a_failed_run_unmaps_nothing_that_a_queued_kernel_writes, "ipc"),
]
