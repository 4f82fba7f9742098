"""One update, on the first trainer. Each server has a thread, and goes at its own pace.

    without prefetch    pause, drain, transfer into the model, repack, resume
    with prefetch       transfer into host memory, pause, drain, copy into the model, repack, resume

Servers share a transfer where they can, so that they relay to each other: in a *batch*. If one of a batch is late or
fails, each goes on alone.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from affinec.cluster.threads import in_thread
from affinec.errors import AffinecError, TransferError
from affinec.sync.fleet import Fleet
from affinec.sync.groups import TrainersAtFault
from affinec.sync.protocol import ASLEEP, TAKEN_OVER
from affinec.sync.server import Server
from affinec.sync.stats import PhaseClock, ServerStats

_GRACE = 1.0
"""The seconds for which a server that has drained waits for the others of its batch."""


class _PauseLimit:
    """Bounds how many servers are paused."""

    def __init__(self, most: int | None) -> None:
        self._free, self._changed = most or float("inf"), threading.Condition()

    def take(self, count: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._free >= count)
            self._free -= count

    def give(self) -> None:
        with self._changed:
            self._free += 1
            self._changed.notify_all()


def _kind_of(fleet: Fleet, server: Server) -> str:
    return "prefetch" if fleet.prefetches(server) and not server.is_unchecked else "direct"


def _batches(fleet: Fleet, servers: Sequence[Server]) -> list[list[Server]]:
    alike = defaultdict[tuple[object, str], list[Server]](list)
    for server in servers:
        kind = _kind_of(fleet, server)
        is_alone = not server.is_joined or server.is_unchecked or (server.drains_slowly and kind == "direct")
        alike[server if is_alone else server.cohort, kind].append(server)
    batches = []
    for (_, kind), sharing in alike.items():
        size = fleet.settings.rolling if kind == "direct" and fleet.settings.rolling else len(sharing)
        batches += [sharing[first : first + size] for first in range(0, len(sharing), size)]
    return batches


def _prepare(fleet: Fleet, batch: Sequence[Server], devices: str, clock: PhaseClock) -> None:
    """Does what it can before any pause. NCCL must not connect while the engine runs collectives of its own."""
    kind = _kind_of(fleet, batch[0])
    if kind == "direct" and any(worker["on_gpu"] for server in batch for worker in server.described):
        with clock.phase("compile", *(server.name for server in batch)):
            fleet.groups.delivery(batch, kind)
    else:
        fleet.groups.open(batch, kind, devices, clock)


def prepare_groups(fleet: Fleet, servers: Sequence[Server], devices: str, clock: PhaseClock) -> None:
    """So that a fault in the settings shows at once, and the first run is as quick as the others."""
    futures = [
        in_thread(partial(_prepare, fleet, batch, devices, clock), "group") for batch in _batches(fleet, servers)
    ]
    clock.wait(futures)
    for future in futures:
        error = future.exception()
        if error:
            raise error.error if isinstance(error, TrainersAtFault) else error


class Update:
    def __init__(self, fleet: Fleet, version: str, devices: str, options: Mapping[str, Any], clock: PhaseClock) -> None:
        self._fleet, self._version, self._devices, self._options, self._clock = fleet, version, devices, options, clock
        self._turns = _PauseLimit(fleet.settings.rolling)
        self._received = defaultdict[Server, int](int)  # bytes
        self._drained_at: dict[Server, float] = {}
        self.updated: dict[str, ServerStats] = {}
        self.lost: dict[str, BaseException] = {}
        self.fault: BaseException | None = None
        """What the run raises."""
        self._is_given_up = False  # the trainers are at fault, so no further server is paused

    def run(self, servers: Sequence[Server]) -> None:
        futures = [in_thread(partial(self._update_batch, batch), "batch") for batch in _batches(self._fleet, servers)]
        self._clock.wait(futures)
        for future in futures:
            future.result()

    def _update_batch(self, batch: list[Server]) -> None:
        if not batch[0].is_joined:
            with self._blaming(batch[0]), self._clock.phase("join", batch[0].name):
                self._join_again(batch[0])
            if batch[0].name in self.lost:
                return
        if _kind_of(self._fleet, batch[0]) == "prefetch":
            has_arrived = len(batch) > 1 and self._succeeds(partial(self._transfer, batch, "prefetch"))
            self._on_each(batch, partial(self._update_from_host_memory, has_arrived=has_arrived))
            return
        can_share = self._succeeds(partial(_prepare, self._fleet, batch, self._devices, self._clock))
        with self._clock.phase("turn", *(server.name for server in batch)):
            self._turns.take(len(batch))
        if self._is_given_up:
            for _ in batch:
                self._turns.give()
            return
        pauses = {server: in_thread(partial(self._pause, server, prefetched=False), "pause") for server in batch}
        can_share = can_share and len(batch) > 1 and _are_ready_together(list(pauses.values()))
        has_arrived = can_share and self._succeeds(partial(self._transfer, batch, "direct"))
        self._on_each(batch, lambda server: self._update_directly(server, pauses[server], has_arrived))

    def _join_again(self, server: Server) -> None:
        failure = server.workers.failure
        if failure and TAKEN_OVER in failure.message:
            self.fault = TransferError(f"{server.name} {failure.message}", help="two trainers must not share a server")
            raise self.fault
        self._fleet.join_again(server)

    def _update_from_host_memory(self, server: Server, has_arrived: bool) -> None:
        if not has_arrived and not self._is_given_up:
            self._transfer([server], "prefetch")
        with self._clock.phase("turn", server.name):
            self._turns.take(1)
        try:
            if not self._is_given_up:
                self._pause(server, prefetched=True)
                self._resume(server)
                self._note_success(server)
        finally:
            self._turns.give()

    def _update_directly(self, server: Server, pause: Future[None], has_arrived: bool) -> None:
        try:
            pause.result()
            try:
                if not has_arrived and not self._is_given_up:
                    self._transfer([server], "direct")
                    if server.is_unchecked:
                        self._transfer([server], "check")
                    has_arrived = True
            except TrainersAtFault as fault:
                self._give_up(fault)
            self._resume(server)
            if has_arrived:
                self._note_success(server)
        finally:
            self._turns.give()

    def _pause(self, server: Server, prefetched: bool) -> None:
        """Drains it, and begins its update."""
        settings, began = self._fleet.settings, self._clock.now()
        with self._clock.phase("drain", server.name):
            server.pause(settings.pause, settings.drain)
        self._drained_at[server] = self._clock.now()
        server.drains_slowly = self._drained_at[server] - began > _GRACE
        if server.drains_slowly and server.cohort and not prefetched:
            server.cohort = server.session  # deltas last only while it stays with one group
        with self._clock.phase("reload", server.name):
            server.begin_update(self._version, prefetched)

    def _transfer(self, servers: Sequence[Server], kind: str) -> None:
        options = {**self._options, "verify": True} if kind == "prefetch" else self._options
        received = self._fleet.groups.run(servers, kind, self._devices, options, self._clock)
        for server, count in zip(servers, received, strict=True):
            self._received[server] += count

    def _resume(self, server: Server) -> None:
        """Ends its update, and resumes it if that has left it whole."""
        with self._clock.phase("reload", server.name):
            server.end_update()
            server.resume()
        self._clock.note("paused", self._drained_at[server], server.name)

    def _note_success(self, server: Server) -> None:
        server.is_unchecked = False
        drain, paused, transfer = (self._clock.seconds(each, server.name) for each in ("drain", "paused", "transfer"))
        self.updated[server.name] = ServerStats(drain, paused, transfer, self._received[server], self._version)

    def _succeeds(self, step: Callable[[], None]) -> bool:
        """For a step that servers share. If it fails, their own tries will show whose fault it was."""
        try:
            step()
        except TrainersAtFault as fault:
            self._give_up(fault)
        except AffinecError:
            pass
        else:
            return True
        return False

    def _give_up(self, fault: TrainersAtFault) -> None:
        self.fault, self._is_given_up = self.fault or fault.error, True

    def _on_each(self, servers: Sequence[Server], step: Callable[[Server], None]) -> None:
        def blamed(server: Server) -> None:
            with self._blaming(server):
                step(server)

        for future in [in_thread(partial(blamed, server), "server") for server in servers]:
            future.result()

    @contextlib.contextmanager
    def _blaming(self, server: Server) -> Iterator[None]:
        """Drops the server at any fault of its own."""
        try:
            yield
        except TrainersAtFault as fault:
            self._give_up(fault)
        except AffinecError as error:
            if error.message.endswith(ASLEEP) or error is self._fleet.trainers.failure:
                self.fault = self.fault or error
                if server.has_several_engines:  # those that are awake have paused, and resume when it has left
                    self._fleet.leave(server)
            else:
                self.lost[server.name] = error
                self._fleet.remove(server)


def _are_ready_together(pauses: Sequence[Future[None]]) -> bool:
    wait(pauses, return_when=FIRST_COMPLETED)
    return not wait(pauses, _GRACE).not_done and not any(each.exception() for each in pauses)
