"""The groups that are open, on the first trainer. A group is opened when its servers are first updated together."""

import contextlib
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import lru_cache
from typing import Any, NamedTuple

from affinec.cluster.calls import Caller
from affinec.errors import AffinecError, TransferError
from affinec.sync.group import pack_delivery, unpack
from affinec.sync.instalments import DeliveryCompiler, stages_much
from affinec.sync.needs import Needs
from affinec.sync.server import Server
from affinec.sync.settings import SyncSettings
from affinec.sync.stats import PhaseClock

_PATIENCE = 5.0
"""The seconds for which servers that are updated together wait for a silent one. Then each goes on alone."""


class TrainersAtFault(Exception):
    """No server would fare better in another try."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class GroupKey(NamedTuple):
    sessions: tuple[str, ...]
    kind: str  # "direct" into the model, "prefetch" into host memory, or "check" with a sample through the loader
    devices: str  # of the trainers' buffers


class _OpenGroup(NamedTuple):
    name: str
    servers: Sequence[Server]
    uses_nccl: bool = False


@lru_cache(maxsize=256)
def unpack_needs(text: str) -> Needs:
    return Needs.from_json(unpack(text))


class SyncGroups:
    def __init__(self, trainers: Caller, settings: SyncSettings, compiler: DeliveryCompiler) -> None:
        self._trainers, self._settings, self._compiler = trainers, settings, compiler
        self._open: dict[GroupKey, _OpenGroup] = {}
        self._compiling = threading.Lock()
        self._compiled = lru_cache(maxsize=8)(self._compile)  # servers that are alike share their programs
        # Two communicators on one GPU can deadlock, unless every trainer uses them in the same order.
        self._nccl = threading.Lock()

    def _compile(self, workers: tuple[str, ...], by_layer: bool) -> list[Any]:
        compiler = self._compiler.by_layer if by_layer else self._compiler.at_once
        return pack_delivery(compiler(list(map(unpack_needs, workers))))

    def delivery(self, servers: Sequence[Server], kind: str) -> list[Any]:
        """Packed. That of a prefetch is one program, which moves everything."""
        workers = tuple(ways[kind == "check"] for server in servers for ways in server.needs)
        by_layer = kind != "prefetch" and any(stages_much(unpack_needs(each)) for each in set(workers))
        with self._compiling:
            return self._compiled(workers, by_layer)

    def open(self, servers: Sequence[Server], kind: str, devices: str, clock: PhaseClock) -> GroupKey:
        """Finds the group, or opens it. A server keeps at most one group of its own and one with others."""
        key = GroupKey(tuple(server.session for server in servers), kind, devices)
        names = [server.name for server in servers]
        for other in list(self._open):
            is_replaced = len(servers) > 1 or len(other.sessions) == 1  # going alone once leaves a shared one open
            if other != key and is_replaced and not set(other.sessions).isdisjoint(key.sessions):
                self._close(other)
        if key not in self._open:
            with clock.phase("compile", *names):
                packed = self.delivery(servers, kind)
            with clock.phase("connect", *names), self._nccl if "cuda" in devices else contextlib.nullcontext():
                self._connect(key, servers, packed)
        return key

    def _connect(self, key: GroupKey, servers: Sequence[Server], packed: list[Any]) -> None:
        name, first, trainers = secrets.token_hex(8), {}, self._trainers.control.size
        size = trainers
        for server in servers:
            first[server], size = size, size + len(server.order)

        def on_workers(server: Server) -> Future[list[Any]]:
            processes = [first[server] + server.order.index(worker) for worker in range(len(server.order))]
            return server.workers.call("open", name, key.kind, processes, size, packed, self._settings.workers_options)

        self._open[key] = _OpenGroup(name, servers)
        transports, *_ = self._on_all(key, self._trainers.call("open", name, size, packed), on_workers)
        self._open[key] = _OpenGroup(name, servers, any("nccl" in each for each in transports))

    def run(
        self, servers: Sequence[Server], kind: str, devices: str, options: Mapping[str, Any], clock: PhaseClock
    ) -> list[int]:
        """Returns the bytes that each server has received."""
        key = self.open(servers, kind, devices, clock)
        name, _, uses_nccl = self._open[key]
        with self._nccl if uses_nccl else contextlib.nullcontext(), clock.phase("transfer", *(s.name for s in servers)):
            on_trainers = self._trainers.call("run", name, options)
            _, *received = self._on_all(
                key, on_trainers, lambda server: server.workers.call("run", name, kind, options)
            )
        return list(map(sum, received))

    def _on_all(
        self, key: GroupKey, on_trainers: Future[list[Any]], call: Callable[[Server], Future[list[Any]]]
    ) -> list[list[Any]]:
        """The results of the trainers and of each server. At the first fault it closes the group, and raises."""
        servers = self._open[key].servers
        calls = [on_trainers, *map(call, servers)]
        while True:
            done, waiting = wait(calls, 0.2, FIRST_EXCEPTION)
            if any(each.exception() for each in done):
                fault = self._first_fault(servers, calls)
            elif not waiting:
                return [each.result() for each in calls]
            elif len(servers) > 1 and max(each.workers.control.longest_silence() for each in servers) > _PATIENCE:
                fault = TransferError("a server is silent")
            else:
                continue
            self._close(key)
            raise fault

    def _first_fault(self, servers: Sequence[Server], calls: Sequence[Future[Any]]) -> Exception:
        """Every member hears of a fault, and all name the same processes, unless a server has gone altogether."""
        trainers, gone = self._trainers.control.size, [server for server in servers if server.workers.failure]
        if self._trainers.failure:
            return TrainersAtFault(self._trainers.failure)
        failed = next(number for number, each in enumerate(calls) if each.done() and each.exception())
        error = gone[0].workers.failure if gone else calls[failed].exception()
        assert isinstance(error, AffinecError)
        blamed = getattr(error, "processes", ())
        if not gone and (min(blamed) < trainers if blamed else not failed):
            return TrainersAtFault(error)
        names = " or ".join(server.name for server in gone or servers)
        return TransferError(f"{names} failed: {error.message}", help=error.help)

    def _close(self, key: GroupKey) -> None:
        """Returns when no trainer's buffer is in use."""
        if group := self._open.pop(key, None):
            for server in group.servers:
                server.workers.call("close", group.name)
            wait([self._trainers.call("close", group.name)], self._settings.timeout)

    def close_those_of(self, server: Server) -> None:
        for key, group in list(self._open.items()):
            if server in group.servers:
                self._close(key)
