"""One server, as the first trainer sees it: the requests to its supervisor, and the session with its workers."""

import math
import secrets
import time
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict
from typing import Any

from affinec.cluster.calls import Caller
from affinec.cluster.control import Control
from affinec.cluster.group import group_in
from affinec.cluster.private_store import PrivateStore
from affinec.cluster.rendezvous import meet
from affinec.errors import TransferError
from affinec.sync.group import unpack
from affinec.sync.needs import ModelFacts
from affinec.sync.protocol import Ticket, common_update, request

_PING_EVERY = 1.0


class Server:
    """Its methods raise what has gone wrong with it. One thread at a time uses it."""

    # It has these once it has joined.
    workers: Caller
    order: list[int]
    """By rank, each worker's place in the results of `workers`, which are in the order in which they came."""
    described: list[dict[str, Any]]
    """By rank, what each worker said of itself when it joined."""
    facts: ModelFacts
    needs: list[list[str]]
    """Packed, by rank and then by the way of filling the worker."""

    def __init__(self, name: str, is_url: bool, trainers: Caller, timeout: float) -> None:
        self.name, self._is_url, self._trainers, self._timeout = name, is_url, trainers, timeout
        self.session = ""
        self.cohort = ""  # only servers with the same one share a group
        self.drains_slowly = False  # in its last pause, so it is not waited for in the next
        self.is_unchecked = False  # its next update is to be compared with its engine's own loader
        self._owners: list[int] = []  # the trainers through whose clients it is reached
        self._owner_of: list[int] = []  # the same for each worker, in the order in which they came
        self._updating = Future[Any]()  # the last `update` request

    @property
    def is_joined(self) -> bool:
        return bool(self.session) and not self.workers.failure

    @property
    def has_several_engines(self) -> bool:
        """Each has a supervisor of its own."""
        return len(self._owners) > 1 or any(worker["place"][0] for worker in self.described)

    def join(self, store: PrivateStore, **ticket: Any) -> None:
        """Begins a session. The keywords are the other fields of a `Ticket`."""
        self.leave()
        session = secrets.token_hex(8)
        try:
            size = 1 + self._invite(store, Ticket(session, self.name, timeout=self._timeout, **ticket))
        except BaseException:
            store.set(f"{session}/size", "0")
            raise
        store.set(f"{session}/size", str(size))
        control = Control(0, size, self._timeout)
        try:
            control.begin()
            meet(control, group_in(store, session, 0, size), "", "")
        except BaseException:
            control.close()
            raise
        self.session, self.workers = session, Caller(control)
        described = self.call("describe")
        self.order = sorted(range(size - 1), key=lambda worker: (self._owner_of[worker], described[worker]["place"]))
        self.described = [described[worker] for worker in self.order]
        self.facts = ModelFacts(*unpack(self.call("facts", on=[self.order[0] + 1])[0]))

    def _invite(self, store: PrivateStore, ticket: Ticket) -> int:
        """Returns the count of its workers.

        Each trainer may have been given an engine of its own, or all the same one. The first is asked first, and any
        other then has its own if more workers come.
        """
        self._owners, self._owner_of = [], []
        for trainer in range(1 if self._is_url else self._trainers.control.size):
            join = request("join", ticket.session, ticket=asdict(ticket))
            self._within_timeout(self._trainers.call("ask", self.name, join, on=[trainer]), "answer")
            if came := store.add(f"{ticket.session}/joined", 0) - len(self._owner_of):
                self._owners.append(trainer)
                self._owner_of += [trainer] * came
        deadline, expected = time.monotonic() + self._timeout, store.add(f"{ticket.session}/expected", 0)
        # The first worker of each replica says how many to expect. Later stages of a pipeline come later.
        while not expected or store.add(f"{ticket.session}/joined", 0) < expected:
            if not expected or time.monotonic() > deadline:
                help = "if each trainer has a part of the engine, give each its own"
                raise TransferError(f"only {len(self._owner_of)} of the workers of {self.name} have joined", help=help)
            time.sleep(0.01)
        self._owner_of += self._owner_of[-1:] * (expected - len(self._owner_of))
        return expected

    def call(self, function: str, *arguments: Any, on: Sequence[int] | None = None) -> list[Any]:
        """On its workers, for as long as they live."""
        return self.result_of(self.workers.call(function, *arguments, on=on))

    def result_of(self, call: Future[list[Any]]) -> list[Any]:
        try:
            return call.result()
        except TransferError as error:
            raise TransferError(f"{self.name} failed: {error.message}", help=error.help) from None

    def _ask(self, do: str, **more: Any) -> Future[Any]:
        return self._trainers.call("ask", self.name, request(do, self.session, **more), on=self._owners)

    def _within_timeout(self, future: Future[Any], what: str) -> None:
        if not wait([future], self._timeout).done:
            raise TransferError(f"{self.name} did not {what} within {self._timeout:g} s", help="see its log")
        future.result()

    def status(self) -> dict[str, Any]:
        self._within_timeout(self._ask("status"), "answer")
        return self.call("describe", on=[self.order[0] + 1])[0]

    def pause(self, mode: str, drain: float | None) -> None:
        """A drain may take any time, as long as the server answers."""
        deadline = time.monotonic() + drain if mode == "wait" and drain is not None else math.inf
        pausing = self._ask("pause", mode=mode)
        while not wait([pausing], min(_PING_EVERY, max(deadline - time.monotonic(), 0.1))).done:
            if time.monotonic() > deadline:
                self._within_timeout(self._ask("pause", mode="abort"), "abort its requests")
                deadline = math.inf
            else:
                self.status()
        pausing.result()

    def begin_update(self, version: str, prefetched: bool) -> None:
        """Returns once each worker has its engine's thread."""
        self._updating = self._ask("update", update=secrets.token_hex(8), version=version, prefetched=prefetched)
        waiting = self.workers.call("wait_for_update")
        wait([self._updating, waiting], self._timeout, FIRST_COMPLETED)
        if self._updating.done():
            self._updating.result()
        elif not waiting.done():
            raise TransferError(f"{self.name} stalled: it did not begin the update within {self._timeout:g} s")
        self._within_timeout(waiting, "begin the update")

    def end_update(self) -> None:
        """The workers repack what has arrived whole, and give up the rest."""
        self.call("end_update")
        self._within_timeout(self._updating, "end the update")

    def is_mixed(self) -> bool:
        return common_update(each["last_update"] for each in self.call("describe")) is None

    def resume(self) -> None:
        """Workers that are not all whole may be in different engines, whose supervisors would not know of it."""
        if not self.is_mixed():
            self._within_timeout(self._ask("resume"), "resume")

    def leave(self) -> None:
        """If it is paused and whole, its supervisor then resumes it."""
        if self.session:
            self.session = ""
            self.workers.close()
