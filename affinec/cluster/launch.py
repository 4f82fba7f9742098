"""Runs a function on every process of a gloo group: torchrun's, or a new one on this machine."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from affinec.cluster.agreement import connected
from affinec.errors import AffinecError, LimitError, TransferError, option

T = TypeVar("T")

MAX_LOCAL_PROCESSES = 256
_GRACE = 3.0  # seconds that the others get to end by themselves once a process has failed
_RESULTS_TIMEOUT = 1800.0  # as long as gloo's collectives wait


def torchrun_rank() -> int | None:
    """This process's number if torchrun started it, and else None."""
    started = all(os.environ.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))
    return int(os.environ["RANK"]) if started and os.environ["RANK"].isdecimal() else None


@contextlib.contextmanager
def torchrun_group() -> Iterator[Any]:
    """The processes that torchrun started, as the default group."""
    import torch.distributed as dist

    try:
        dist.init_process_group("gloo")
    except (RuntimeError, ValueError) as fault:
        raise TransferError(
            f"cannot join the other processes: {fault}", help=f"pass {option('local', True)} to work alone"
        ) from None
    try:
        yield dist.group.WORLD
    finally:
        dist.destroy_process_group()


def launch(function: Callable[..., T], size: int, *arguments: Any) -> list[T]:
    """Calls `function(*arguments)` on `size` new processes, and returns their results in order.

    Under torchrun it is called here instead, on however many processes there are. Then the results travel as JSON,
    and every process gets them all.
    """
    if torchrun_rank() is not None:
        return _join(function, size, arguments)
    if size > MAX_LOCAL_PROCESSES:
        raise LimitError(
            f"this needs {size} processes, and at most {MAX_LOCAL_PROCESSES} are started on one machine",
            help="start it with torchrun, or play every rank in one process with --local",
        )
    # The server imports torch once, and each process is a fork of it.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["affinec.runtime.transfer"])
    with tempfile.TemporaryDirectory(prefix="affinec-") as folder, contextlib.ExitStack() as cleanup:
        pipes = []
        for process in range(size):
            ours, theirs = context.Pipe()
            child = context.Process(target=_child, args=(theirs, f"{folder}/store", process, size, function, arguments))
            child.start()
            theirs.close()
            cleanup.enter_context(ours)
            cleanup.callback(child.join)
            cleanup.callback(child.kill)
            pipes.append(ours)
        return _collect(pipes)


def _collect(pipes: list[Connection]) -> list[Any]:
    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    waiting, deadline = list(pipes), None
    while waiting and (ready := wait(waiting, deadline and max(deadline - time.monotonic(), 0))):
        for process in [process for process, pipe in enumerate(pipes) if pipe in ready]:
            waiting.remove(pipes[process])
            try:
                failed, results[process] = pipes[process].recv()
            except (EOFError, OSError):
                failed, results[process] = True, TransferError(f"process {process} died", processes=[process])
            if failed:
                errors.append(results[process])
                deadline = deadline or time.monotonic() + _GRACE
    if errors:
        raise errors[0]
    return [results[process] for process in range(len(pipes))]


def _child(pipe: Connection, path: str, process: int, size: int, function: Callable[..., Any], arguments: Any) -> None:
    import torch
    import torch.distributed as dist

    def follow_parent() -> None:
        wait([pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, name="affinec-parent", daemon=True).start()
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    try:
        dist.init_process_group("gloo", store=dist.FileStore(path, size), rank=process, world_size=size)
        outcome = False, function(*arguments)
    except (AffinecError, MemoryError) as error:
        outcome = True, error
    except BaseException:
        outcome = True, RuntimeError(f"process {process} failed:\n{traceback.format_exc()}")
    sys.stdout.flush()
    pipe.send(outcome)
    threading.Event().wait()  # its connections stay open until all are done


def _join(function: Callable[..., T], size: int, arguments: Any) -> list[T]:
    with torchrun_group() as group:
        if group.size() < size:
            raise TransferError(f"this needs {size} processes, but torchrun started {group.size()}")
        result = function(*arguments)
        with connected(group, _RESULTS_TIMEOUT, "results") as control:
            return control.reduce(result, list)
