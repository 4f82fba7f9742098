"""One process's part in a group: the transfers between the trainers, who come first, and some servers' workers."""

from __future__ import annotations

import base64
import contextlib
import json
import tempfile
import threading
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

from affinec.api.program import Program
from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.cluster.faults import as_fault
from affinec.cluster.group import group_in
from affinec.cluster.rendezvous import meet
from affinec.errors import TransferError
from affinec.layouts.dtensor.live_state import LiveState
from affinec.runtime.stats import TransferStats
from affinec.runtime.transfer import Transfer
from affinec.sync.buffers import Buffers
from affinec.sync.instalments import Delivery, Instalment

Runs = list[tuple[Instalment, TransferStats]]


class Party(Protocol):
    """A trainer or a worker, in a group."""

    side: str  # "source" or "target"

    def begin(self) -> None:
        """Comes first in a run, once all have come."""

    def buffers(self, instalment: Instalment) -> Buffers:
        """Where its buffers are now, under the program's names."""

    def arrived(self, instalment: Instalment) -> None:
        """Follows each instalment."""


def pack(value: Any) -> str:
    """A JSON value as a short string. A list of a model's tensors shrinks to a tenth or less."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def pack_program(program: Program) -> str:
    with tempfile.TemporaryDirectory() as folder:
        program.save(Path(folder, "sync.aprog"))
        return base64.b64encode(Path(folder, "sync.aprog").read_bytes()).decode()


def unpack_program(text: str) -> Program:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sync.aprog").write_bytes(base64.b64decode(text))
        return Program.load(Path(folder, "sync.aprog"))


def pack_delivery(delivery: Delivery) -> list[Any]:
    return [list(map(pack_program, delivery.programs)), pack(delivery.instalments)]


def unpack_delivery(packed: list[Any]) -> Delivery:
    programs, instalments = packed
    return Delivery(list(map(unpack_program, programs)), [Instalment(*each) for each in unpack(instalments)])


class SyncGroup:
    """After any error it is closed, and the first trainer opens another."""

    party: Party  # once it is open

    def __init__(self, store: dist.Store, name: str, process: int, size: int, timeout: float) -> None:
        self._members, self._control = group_in(store, name, process, size), Control(process, size, timeout)
        self._in_use = threading.RLock()
        self.transfers: dict[int, Transfer] = {}  # by program
        self._buffers: dict[int, dict[str, torch.Tensor]] = {}  # the dicts that the transfers read
        self._instalments: list[Instalment] = []
        self._closed = False

    def open(self, delivery: Delivery, party: Party, options: Mapping[str, Any]) -> None:
        """Prepares a transfer for each program, with the `options` of `prepare`. It writes no buffer."""
        self._instalments, self.party = delivery.instalments, party
        with self._closing_on_error():
            self._control.begin()
            meet(self._control, self._members, "group", "group")
            for instalment in delivery.instalments:
                if instalment.program not in self.transfers:
                    self._prepare(delivery.programs[instalment.program], instalment, options)

    def _prepare(self, program: Program, instalment: Instalment, options: Mapping[str, Any]) -> None:
        with self._together():
            buffers = self._buffers[instalment.program] = dict(self.party.buffers(instalment))
            # A party says itself where its buffers are. A worker's are in the model only during a reload.
            live = LiveState(buffers, self.party.side, unwrap=False, follows_owners=False)
            live.read()
        keywords: dict[str, Any] = {self.party.side: live, "timeout": self._control.timeout, **options}
        self.transfers[instalment.program] = Transfer(program, group=self._members, refuses_overflow=True, **keywords)

    def run(self, options: Mapping[str, Any]) -> Runs:
        """`options` are those of `Transfer.run`."""
        runs: Runs = []
        with self._closing_on_error():
            with self._together():
                pass  # a worker spoils its model in `begin`, so first all must be here
            for instalment in self._instalments:
                with self._together():
                    if runs:
                        self.party.arrived(runs[-1][0])
                    else:
                        self.party.begin()
                    self._buffers[instalment.program].update(self.party.buffers(instalment))
                runs.append((instalment, self.transfers[instalment.program].run(**options)))
            with self._together():
                self.party.arrived(runs[-1][0])
        return runs

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """For work of this process alone. If it fails on any process, all raise and name that one."""
        self._control.begin()
        with all_or_none(self._control), self._taking_the_blame():
            yield

    @contextlib.contextmanager
    def _taking_the_blame(self) -> Iterator[None]:
        try:
            yield
        except TransferError:
            raise
        except Exception as error:
            fault = as_fault(error)
            raise TransferError(fault.message, help=fault.help, processes=[self._control.process]) from error

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        with self._in_use:
            if self._closed:
                raise TransferError("the group is closed", processes=[self._control.process])
            try:
                with self._taking_the_blame():
                    yield
            except TransferError as error:
                if not self._control.failed_together:
                    self._control.announce(error)
                self.close()
                raise

    def close(self) -> None:
        """Any thread may call it. It breaks off what is under way, and returns when no buffer is in use."""
        self._control.interrupt()
        for transfer in list(self.transfers.values()):
            transfer.interrupt()
        with self._in_use:
            self._closed = True
            while self.transfers:
                self.transfers.popitem()[1].close()
            self._buffers.clear()
            self._control.close()
