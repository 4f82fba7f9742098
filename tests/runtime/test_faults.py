"""Processes that die, stall or never come."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec import StagingBudget, TransferError
from affinec.cluster.channel import Channel
from affinec.cluster.control import Control
from affinec.runtime.bind.binding import Binding
from tests.launch import launch
from tests.support import buffers_at, compiled, halves

TIMEOUT = 3


def strike_in_mid_run(transfer, action):
    pack = transfer._runner.binding.pack
    run = pack.run
    pack.run = lambda step: action() if step == 3 else run(step)


def prepared(transport, timeout):
    program, samples = compiled(halves(96, 96, ranks=3), budget=StagingBudget(512, 8192))
    source, target, faults = buffers_at(program, samples, dist.get_rank())
    dist.barrier()
    return affinec.prepare(program, source, target, transport=transport, timeout=timeout), source, faults, samples


def failure_of(call):
    start = time.monotonic()
    with pytest.raises(TransferError) as caught:
        call()
    return caught.value, time.monotonic() - start


def run_until_killed(transport, victim, folder):
    me = dist.get_rank()
    transfer, source, _, samples = prepared(transport, timeout=200)
    transfer.run()
    if me == victim:
        if not os.fork():  # like a data loader's worker, it outlives its parent
            until = time.monotonic() + 20
            while len(os.listdir(folder)) < 2 and time.monotonic() < until:
                time.sleep(0.05)
            os._exit(0)
        strike_in_mid_run(transfer, lambda: os.kill(os.getpid(), signal.SIGKILL))
    error, seconds = failure_of(transfer.run)
    assert seconds < 15
    assert torch.equal(source["w"].view(torch.int32), samples.sources(me)["w"].view(torch.int32))
    assert failure_of(transfer.run)[0].processes == error.processes
    transfer.close()
    Path(folder, str(me)).write_text(json.dumps([str(error), error.processes, error.targets_touched]))


@pytest.mark.parametrize(("transport", "victim"), [("gloo", 0), ("gloo", 2), ("shm", 0), ("shm", 1)])
def test_every_survivor_names_a_killed_process_at_once(transport, victim, tmp_path):
    with pytest.raises(TransferError, match=f"process {victim} died"):
        launch(run_until_killed, 3, transport, victim, tmp_path)
    message = f"process {victim} died or closed the transfer; the targets may be partly written"
    assert [json.loads(path.read_text()) for path in tmp_path.iterdir()] == [[message, [victim], True]] * 2


def shared_memory_files():
    dist.barrier()
    transfer, *_ = prepared("shm", timeout=200)
    with transfer:
        (descriptor,) = transfer._wiring.transports[0]._handle.descriptors
        return os.fstat(descriptor).st_nlink, os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm/")


def test_shared_memory_never_has_a_name_that_could_be_left_behind():
    assert launch(shared_memory_files, 3) == [(0, True)] * 3


def run_until_stopped(transport, victim):
    me, pids = dist.get_rank(), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    survivors = dist.new_group([process for process in range(3) if process != victim])
    prepared(transport, timeout=200)[0].close()
    transfer, *_ = prepared(transport, TIMEOUT)
    if me == victim:
        strike_in_mid_run(transfer, lambda: os.kill(os.getpid(), signal.SIGSTOP))
    error, seconds = failure_of(transfer.run)
    transfer.close()
    if me != victim:
        assert error.processes == (victim,) and f"process {victim} stalled" in str(error) and error.targets_touched
        assert seconds < TIMEOUT + 1
        dist.barrier(survivors)
        os.kill(pids[victim], signal.SIGCONT)

    total = torch.ones(1)
    dist.all_reduce(total)
    transfer, _, faults, _ = prepared(transport, timeout=200)
    transfer.run()
    return total.item() == 3 and not faults()


@pytest.mark.parametrize(("transport", "victim"), [("gloo", 1), ("shm", 0), ("shm", 2)])
def test_a_stopped_process_is_named_and_the_users_group_still_works(transport, victim):
    assert all(launch(run_until_stopped, 3, transport, victim))


def run_with_absentees(transport="auto"):
    me = dist.get_rank()
    prepared(transport, timeout=200)[0].close()
    transfer, source, *_ = prepared(transport, TIMEOUT)
    if me != 1:
        time.sleep(0 if me else TIMEOUT / 2)  # process 0 comes late, and must not start the clock anew
        error, seconds = failure_of(transfer.run)
        assert error.processes == (1,) and not error.targets_touched and "no target was touched" in str(error)
        assert seconds < TIMEOUT + 1
    for absent in (2, 0):
        dist.barrier()
        if me != absent:
            target = {"w": torch.zeros(96, 32)}
            error, seconds = failure_of(lambda: affinec.prepare(transfer.program, source, target, timeout=2))  # noqa: B023
            assert error.processes == (absent,) and f"process {absent}" in str(error) and seconds < 3

    transfer, *_ = prepared("gloo" if transport == "auto" else transport, timeout=200)
    if me == 2:
        strike_in_mid_run(transfer, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            transfer.run()
    else:
        assert "process 2 failed: division by zero" in str(failure_of(transfer.run)[0])
    return True


def test_processes_that_never_come_or_raise_are_named():
    assert all(launch(run_with_absentees, 3))


@pytest.mark.parametrize("failing", [0, 1])
def test_an_announced_error_keeps_its_help(failing):
    with contextlib.ExitStack() as stack:
        controls = [stack.enter_context(contextlib.closing(Control(process, 2, TIMEOUT))) for process in (0, 1)]
        for control, end in zip(controls, socket.socketpair(), strict=True):
            control.adopt(1 - control.process, Channel(end))
            control.begin()
        controls[failing].announce(TransferError("it broke", help="mend it", processes=[failing]))
        error, _ = failure_of(controls[1 - failing].agree)
    assert (error.message, error.help, list(error.processes)) == ("it broke", "mend it", [failing])


def run_with_a_slow_process():
    """Neither long work in `prepare` nor a long answer that one process is slow to read is taken for a failure."""
    prepared("shm", timeout=200)[0].close()
    if dist.get_rank() == 2:
        build, receive = Binding.__init__, Channel.receive
        Binding.__init__ = lambda *arguments: (time.sleep(2.5), build(*arguments))[1]
        Channel.receive = lambda channel: (time.sleep(0.01), receive(channel))[1]
    with prepared("shm", timeout=2)[0] as transfer:
        transfer._control.begin()
        return len(transfer._control.reduce(None, lambda _: "x" * 2_000_000))


def test_a_slow_process_is_not_blamed_nor_are_those_that_finish_before_it():
    assert launch(run_with_a_slow_process, 3) == [2_000_000] * 3


def run_slowly(transport="shm"):
    prepared(transport, timeout=200)[0].close()
    transfer, _, faults, _ = prepared(transport, timeout=2)
    if dist.get_rank() == 1:
        run = transfer._runner.binding.unpack.run
        transfer._runner.binding.unpack.run = lambda step: (time.sleep(0.2), run(step))
    before = time.process_time()
    seconds = transfer.run().seconds
    return seconds > 2 and not faults() and time.process_time() - before < seconds / 4


def test_a_run_may_outlast_the_timeout_and_waiting_costs_no_cpu():
    assert all(launch(run_slowly, 3))


def interrupt_while_a_peer_is_late(how):
    transfer, *_ = prepared("shm", timeout=100)
    if dist.get_rank():
        dist.barrier()
        error, seconds = failure_of(transfer.run)
        return seconds < 20 and "process 0 was interrupted" in str(error) and not error.targets_touched
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt), contextlib.nullcontext() if how == "wait alone" else transfer:
        handle = transfer.start()
        if how.startswith("wait"):
            handle.wait()
        elif how == "other work":
            time.sleep(50)
    seconds = time.monotonic() - start
    dist.barrier()
    return seconds < 20 and handle.done()


def interrupt_everywhere():
    return [interrupt_while_a_peer_is_late(how) for how in ("wait", "wait alone", "other work", "close")]


def test_ctrl_c_does_not_wait_for_a_late_peer():
    assert launch(interrupt_everywhere, 3) == [[True] * 4] * 3


AFTER_MAIN = """
import threading, torch, affinec
from affinec.cluster import host
host.usable_cores = lambda: 4

def work():
    threading.main_thread().join()
    source, target = {"w": torch.rand(2048, 1024)}, {"w": torch.zeros(2048, 1024)}
    with affinec.prepare_state_dicts(source, target, on_window=lambda window: None) as transfer:
        for run in (transfer.run, lambda: transfer.start().wait()):
            source["w"] += 1
            run()
            print(torch.equal(source["w"], target["w"]))

threading.Thread(target=work).start()
"""


def test_a_worker_thread_goes_on_after_the_main_thread_has_returned():
    done = subprocess.run([sys.executable, "-c", AFTER_MAIN], capture_output=True, text=True, timeout=200)
    assert done.stdout.split() == ["True", "True"], done.stderr


NEVER_CLOSED = """
import contextlib, os, affinec
from affinec.cluster.agreement import ALONE, connected

os.kept = affinec, contextlib.ExitStack()  # Python empties `os` after the modules of affinec
os.kept[1].enter_context(connected(ALONE, 1, "a sync"))
"""


def test_connections_that_outlive_pythons_modules_end_in_silence():
    """As those of a `connect_vllm` that is never closed may."""
    result = subprocess.run([sys.executable, "-c", NEVER_CLOSED], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
