"""The processes that share one conversion. They exchange no data: only how far they are, and their errors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from affinec.errors import AffinecError, TransferError

_WORKING, _DONE, _FAILED = range(3)
_MESSAGE_BYTES = 4096
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Team:
    """One process alone."""

    number, size = 0, 1

    def __init__(self) -> None:
        self.progress: Callable[[int], None] = lambda done: None  # is told the bytes that all processes have done

    def tick(self, done: int) -> None:
        """Reports this process's bytes. It raises if another process has failed."""
        self.progress(done)

    @contextmanager
    def step(self) -> Iterator[None]:
        """Ends when all processes have ended it, and raises on all if it raises on one."""
        yield

    def agree(self, token: int) -> None:
        """Raises unless all processes give the same token."""


class _Stopped(TransferError):
    """Every process already knows of this failure."""


class _Group(Team):
    """Works in rounds, each of which tells every process the state and one number of every other."""

    def __init__(self, distributed: Any) -> None:
        super().__init__()
        self._distributed = distributed
        self.number, self.size = distributed.get_rank(), distributed.get_world_size()
        self._round: tuple[Any, Any] | None = None
        self._done = 0
        self._failed_together = False

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as fault:
            raise _Stopped(f"another process of the conversion has died or stalled: {fault}") from None

    def _start(self, state: int, value: int) -> None:
        import torch

        table = torch.zeros(2, self.size, dtype=torch.int64)
        table[:, self.number] = torch.tensor([state, value])
        with self._talking():
            self._round = table, self._distributed.all_reduce(table, async_op=True)

    def _finish(self, message: str = "") -> tuple[list[int], list[int]]:
        """Waits for the round. If a process failed, the first that did tells the others why."""
        import torch

        assert self._round is not None
        (table, work), self._round = self._round, None
        with self._talking():
            work.wait()
            states, values = table.tolist()
            if _FAILED not in states:
                return states, values
            culprit = states.index(_FAILED)
            text = bytearray(message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES))
            self._distributed.broadcast(torch.frombuffer(text, dtype=torch.uint8), culprit)
        self._failed_together = True
        raise _Stopped(f"process {culprit} failed: {text.decode(errors='replace').rstrip()}", processes=[culprit])

    def tick(self, done: int) -> None:
        self._done = done
        if self._round is not None and self._round[1].is_completed():
            self.progress(sum(self._finish()[1]))
        if self._round is None:
            self._start(_WORKING, done)

    def _settle(self, state: int, message: str = "") -> None:
        while True:
            if self._round is None:
                self._start(state, self._done)
            states, done = self._finish(message)
            self.progress(sum(done))
            if _WORKING not in states:
                return

    @contextmanager
    def step(self) -> Iterator[None]:
        try:
            yield
        except _Stopped:
            raise
        except Exception as fault:
            with suppress(_Stopped):
                self._settle(_FAILED, fault.message if isinstance(fault, AffinecError) else str(fault))
            raise
        self._settle(_DONE)

    def agree(self, token: int) -> None:
        self._start(_DONE, token)
        tokens = self._finish()[1]
        others = [number for number, other in enumerate(tokens) if other != tokens[0]]
        if others:
            raise TransferError(f"processes 0 and {others[0]} were given different conversions", processes=others)

    def leave(self) -> None:
        """torchrun stops all once one exits with an error, so none may exit before the partial output is removed."""
        if self._failed_together:
            with suppress(RuntimeError):
                self._distributed.barrier()
        self._distributed.destroy_process_group()


@contextmanager
def join_team(alone: bool) -> Iterator[Team]:
    """The processes that torchrun started, or this one alone."""
    if alone or not all(map(os.environ.get, _LAUNCHER_VARIABLES)) or os.environ["WORLD_SIZE"] == "1":
        yield Team()
        return
    import torch.distributed as distributed

    try:
        distributed.init_process_group("gloo")
    except (RuntimeError, ValueError) as fault:
        raise TransferError(f"cannot join the other processes: {fault}", help="pass --local to work alone") from None
    group = _Group(distributed)
    try:
        yield group
    finally:
        group.leave()
