"""The runtime's tests over real NIXL and UCX: on loopback, and between network namespaces."""

import gc
import json
import os
import re
import subprocess
import sys
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec import TransferError
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.transports import nixl, peer_arena
from tests import namespaces
from tests.launch import launch
from tests.runtime import test_faults, test_processes
from tests.runtime.delta import test_deltas
from tests.runtime.test_faults import TIMEOUT, failure_of, prepared
from tests.support import compiled

ONE_WAY = """
tensor w : f32[512, 512]
layout a on mesh(r = 1) { w = w }
layout b on mesh(r = 1) at 1 { w = w }
reshard a -> b
"""


def _on_loopback(function, *arguments):
    os.environ |= {"UCX_NET_DEVICES": "lo", "UCX_TLS": "tcp"}
    return function(*arguments)


def on_loopback(function, size, *arguments):
    return launch(_on_loopback, size, function, *arguments)


@pytest.fixture(scope="module")
def hosts():
    with namespaces.hosts(3) as names:
        yield names


@pytest.fixture(params=["loopback", "namespaces"])
def start(request):
    if request.param == "loopback":
        return on_loopback
    return partial(namespaces.launch_on, request.getfixturevalue("hosts"))


def random_specs_and_deltas():
    test_processes.run_random_specs(range(400, 408), ["nixl"])
    with mock.patch.object(peer_arena, "_FRAGMENT", 16):
        test_processes.run_random_specs(range(408, 414), ["nixl"])
    with mock.patch.object(Holdings, "bounce_bytes", 16):  # as with two devices: no slot starts out free
        test_processes.run_random_specs(range(414, 416), ["nixl"])
    test_deltas.random_runs_equal_full_runs(range(1, 5), ["nixl"])
    return True


def test_random_specs_and_deltas(start):
    assert all(start(random_specs_and_deltas, 4))


@pytest.mark.parametrize("victim", [0, 2])
def test_every_survivor_names_a_killed_process_at_once(start, victim, tmp_path):
    with pytest.raises(TransferError, match=f"process {victim} died"):
        start(test_faults.run_until_killed, 3, "nixl", victim, tmp_path)
    message = f"process {victim} died or closed the transfer; the targets may be partly written"
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [[message, [victim], True]] * 2


def stalls_and_absences():
    stopped = [test_faults.run_until_stopped("nixl", victim) for victim in (0, 2)]
    return all(stopped) and test_faults.run_with_absentees("nixl") and test_faults.run_slowly("nixl")


def test_stalled_absent_failing_and_slow_processes(start):
    assert all(start(stalls_and_absences, 3))


def idle_and_closed():
    prepared("nixl", timeout=100)[0].close()
    descriptors = len(os.listdir("/proc/self/fd"))
    transfer, *_ = prepared("nixl", timeout=100)
    transfer.run()
    before = time.process_time()
    time.sleep(1)
    idle = time.process_time() - before
    transfer.close()
    with prepared("auto", timeout=100)[0] as other:
        assert other.shares_memory, "`auto` never takes NIXL"
    return idle < 0.05 and len(os.listdir("/proc/self/fd")) <= descriptors


def tokens_that_never_come():
    prepared("nixl", timeout=100)[0].close()
    transfer, *_ = prepared("nixl", TIMEOUT)
    if dist.get_rank() == 1:
        transfer._wiring.transports[0].mailbox.give = lambda peer, token: None
    error, seconds = failure_of(transfer.run)
    return "through NIXL" in str(error) and seconds < TIMEOUT + 2


def a_process_that_cannot_start_it():
    refusal = mock.Mock(side_effect=ImportError("no back end") if dist.get_rank() == 1 else nixl._new_agent)
    with mock.patch.object(nixl, "_new_agent", refusal):
        error, _ = failure_of(lambda: prepared("nixl", timeout=100))
    assert error.processes == (1,) and "NIXL (no back end), with UCX_TLS=tcp and UCX_NET_DEVICES=lo" in str(error)
    with mock.patch.object(nixl.NixlTransport, "installed", lambda: dist.get_rank() != 2):
        error, _ = failure_of(lambda: prepared("nixl", timeout=100))
    return error.processes == (2,) and "affinec[nixl]" in error.help


def each_of(*checks):
    return [check() for check in checks]


def test_it_costs_nothing_while_idle_and_its_own_faults_are_errors():
    checks = idle_and_closed, tokens_that_never_come, a_process_that_cannot_start_it
    assert on_loopback(each_of, 3, *checks) == [[True] * 3] * 3


def write_after_the_receiver_has_closed():
    """Process 0 sends, and stalls just before its write."""
    os.environ["UCX_TLS"] = "sm,tcp"
    program, sends = compiled(ONE_WAY)[0], not dist.get_rank()
    transfer = affinec.prepare(
        program, **{"source" if sends else "target": {"w": torch.ones(512, 512)}}, transport="nixl"
    )
    transfer._control.timeout, arena = 1, weakref.ref(transfer._wiring.arena)
    if sends:
        mailbox = transfer._wiring.transports[0].mailbox
        mailbox.write = lambda *arguments, write=mailbox.write: (dist.barrier(), write(*arguments))
    failure_of(transfer.run)
    transfer.close()
    gc.collect()
    if not sends:
        assert arena() is not None, "the write would land in memory that is free for other use"
        dist.barrier()
    dist.barrier()
    return True


def test_a_stalled_sender_that_wakes_up_writes_to_no_freed_memory():
    assert all(on_loopback(write_after_the_receiver_has_closed, 2))


def test_the_doctor_finds_it_working():
    command = [sys.executable, "-m", "affinec", "doctor", "--mib", "1"]
    done = subprocess.run(command, env=os.environ | {"UCX_NET_DEVICES": "lo"}, capture_output=True, text=True)
    assert re.search("ok +nixl", done.stdout), done.stdout + done.stderr
