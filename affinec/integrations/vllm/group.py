"""The group of the trainers and the workers. The trainers come first, then each server's workers."""

from __future__ import annotations

import base64
import contextlib
import json
import select
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from affinec.api.program import Program
from affinec.cluster.agreement import all_or_none, connected
from affinec.cluster.group import connect
from affinec.integrations.vllm.instalments import Instalment, Update
from affinec.layouts.dtensor.live_state import LiveState
from affinec.runtime.stats import TransferStats
from affinec.runtime.transfer import Transfer

SYNC_PROTOCOL = 2
"""Raise it with any change to what trainers and workers say to each other in this folder."""

_JOIN_SECONDS = 60.0
"""All have just answered when a group forms, so one that does not join is not waited for as long as one at work."""

Buffers = Mapping[str, torch.Tensor]


@dataclass(frozen=True)
class GroupTicket:
    """What a process needs to join."""

    name: str  # tells this group from earlier ones, and from another trainer's
    address: str
    size: int
    timeout: float
    options: dict[str, Any]  # for `prepare`
    secret: str = field(repr=False)


class Party(Protocol):
    """A trainer or a worker, in an update."""

    side: str  # "source" or "target"

    def begin(self) -> None:
        """Comes first in an update."""

    def buffers(self, instalment: Instalment) -> Buffers:
        """Where its buffers are now, under the program's names."""

    def arrived(self, instalment: Instalment) -> None:
        """Follows each instalment."""


def pack(value: Any) -> str:
    """A JSON value as a short string. A list of a model's tensors shrinks to a tenth or less."""
    return base64.b64encode(zlib.compress(json.dumps(value).encode(), 1)).decode()


def unpack(text: str) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text)))


def pack_update(update: Update) -> str:
    programs = [update.overall, *(program for program in update.programs if program is not update.overall)]
    files = []
    with tempfile.TemporaryDirectory() as folder:
        for program in programs:
            program.save(Path(folder, "update.aprog"))
            files.append(base64.b64encode(Path(folder, "update.aprog").read_bytes()).decode())
    return pack([files, update.instalments])


def unpack_update(text: str) -> Update:
    files, instalments = unpack(text)
    programs = []
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, "update.aprog").write_bytes(base64.b64decode(file))
            programs.append(Program.load(Path(folder, "update.aprog")))
    return Update(programs[0], programs[1:] or programs, [Instalment(*each) for each in instalments])


class SyncGroup:
    """One process's part in the group. After any error, close it: the trainers then form another."""

    def __init__(self, ticket: GroupTicket, process: int) -> None:
        self.ticket = ticket
        self._resources = contextlib.ExitStack()
        self._transfers: dict[int, Transfer] = {}
        self._buffers: dict[int, dict[str, torch.Tensor]] = {}  # the dicts that the transfers read
        self._instalments: list[Instalment] = []
        join_timeout = min(ticket.timeout, _JOIN_SECONDS)
        self._group: Any = connect(ticket.address, process, ticket.size, join_timeout, secret=ticket.secret)
        self.control = self._resources.enter_context(connected(self._group, ticket.timeout, "vllm"))

    def exchange(self, note: Any, combine: Callable[[list[Any]], Any]) -> Any:
        """Process 0 combines the notes of all, and all get the result."""
        self.control.begin()
        return self.control.reduce(note, combine)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For work of this process alone. If it fails on any process, all raise."""
        self.control.begin()
        with all_or_none(self.control):
            yield

    def prepare(self, update: Update, party: Party, **local_options: Any) -> None:
        """Opens a transfer for each program. It writes no buffer."""
        self._instalments = update.instalments
        for instalment in update.instalments:
            number = instalment.program
            if number in self._transfers:
                continue
            with self.together():
                self._buffers[number] = dict(party.buffers(instalment))
                # A party says itself where its buffers are. A worker's are in the model only during a reload.
                live = LiveState(self._buffers[number], party.side, unwrap=False, follows_owners=False)
                live.read()
            keywords: dict[str, Any] = {party.side: live, "timeout": self.ticket.timeout, **self.ticket.options}
            transfer = Transfer(
                update.programs[number], group=self._group, refuses_overflow=True, **keywords, **local_options
            )
            self._transfers[number] = self._resources.enter_context(transfer)

    def run(self, party: Party, options: Mapping[str, Any]) -> list[tuple[Instalment, TransferStats]]:
        """One update. `options` are those of `Transfer.run`."""
        results: list[tuple[Instalment, TransferStats]] = []
        for instalment in self._instalments:
            with self.together():
                if results:
                    party.arrived(results[-1][0])
                else:
                    party.begin()
                self._buffers[instalment.program].update(party.buffers(instalment))
            results.append((instalment, self._transfers[instalment.program].run(**options)))
        with self.together():
            party.arrived(results[-1][0])
        return results

    def is_whole(self) -> bool:
        """On process 0, whether all the others are still connected."""
        hang_ups = select.poll()
        for channel in self.control.channels.values():
            hang_ups.register(channel.socket, getattr(select, "POLLRDHUP", 0))
        return not hang_ups.poll(0)

    def close(self, error: BaseException | None = None) -> None:
        """With an error, the processes that still wait hear of it."""
        if error and not self.control.failed_together:
            self.control.announce(error)
        self._resources.close()
        self._transfers.clear()
        self._group = None  # frees the port
