"""The object that `connect_vllm` and `connect_sglang` return.

In each of its calls the trainers first read their weights. Then the first directs the work, while the others only
answer its calls, and at the end it tells them what came of it.
"""

from __future__ import annotations

import contextlib
import os
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch.distributed as dist

from affinec.api.program import Program
from affinec.cluster import host
from affinec.cluster.agreement import all_or_none, connected
from affinec.cluster.calls import Caller, answer_calls
from affinec.cluster.control import Control, checked_timeout
from affinec.cluster.faults import as_error
from affinec.cluster.group import membership
from affinec.cluster.rendezvous import meet
from affinec.cluster.threads import in_thread
from affinec.cluster.torch_private import store_host
from affinec.errors import AffinecError, TransferError, expect
from affinec.geometry.meter import collector_paused
from affinec.layouts.dtensor.adapted import without_adapters
from affinec.runtime.bind.buffers import Side
from affinec.runtime.handle import Handle
from affinec.runtime.transfer import close_unless_forked
from affinec.sync.buffers import Buffers, host_buffers, wait_for_device
from affinec.sync.clients import Client, url_place
from affinec.sync.director import Director
from affinec.sync.fleet import Fleet
from affinec.sync.group import unpack_program
from affinec.sync.settings import SyncSettings, check_keywords
from affinec.sync.source import TrainerWeights
from affinec.sync.stats import Phase, ServerStats, SyncStats, total_of
from affinec.sync.trainer import Trainer

_FOR_EVER = 1e7
"""A trainer may be silent between two calls for any time. Within one, its groups and its agreements have a timeout."""


def _identity(server: Any) -> Hashable:
    return url_place(server) if isinstance(server, str) else server


class SyncHandle(Handle):
    """A run of a sync that was started."""

    def __init__(self, future: Future[Any], sync: Sync) -> None:
        super().__init__(future, sync._interrupt)
        self._sync, self.was_awaited = sync, False

    def wait(self, timeout: float | None = None) -> Any:
        try:
            return super().wait(timeout)
        finally:
            if self.done():
                self.was_awaited = True
                self._sync._warn()


class Sync:
    """Every trainer calls each method but `close`, in the same order, and one call at a time."""

    program: Program
    """All that an update moves. The trainers are its first processes, and each server's workers follow."""
    _trainer: Trainer
    _director: Director  # on the first trainer only

    @collector_paused()
    def __init__(
        self,
        describe: Callable[[Control], TrainerWeights],
        servers: Any,
        make_client: Callable[[Any], Client],
        settings: SyncSettings,
        group: dist.ProcessGroup | None,
        tag: str,
    ) -> None:
        self._make_client, self._settings = make_client, settings
        self._given: dict[str, Any] = {}  # by name, every server that was ever added
        self._names: list[str] = []  # of those that a run updates
        self._lost: list[str] = []  # since the last run ended
        self._dropped: list[str] = []  # ever
        self._warnings: list[str] = []  # that are still to be given
        self._snapshot: Buffers = {}  # the weights as `start` has copied them
        self._started: SyncHandle | None = None
        self._resources = resources = contextlib.ExitStack()
        self._release = weakref.finalize(self, close_unless_forked, resources, os.getpid())
        try:
            self._control = resources.enter_context(connected(group, checked_timeout(settings.timeout), "sync", tag))
            with self._together():
                settings.check()
                servers = [servers] if isinstance(servers, str) or hasattr(servers, "collective_rpc") else servers
                expect("servers", servers, Sequence, "a list of URLs or engines")
                if not servers:
                    raise AffinecError("there is no server in the list", help="give at least one")
            self._control.begin()
            self._weights = describe(self._control)
            self._connect_trainers(group, tag)
            self._add(servers, None)
        except BaseException:
            self.close()
            raise

    def _connect_trainers(self, group: dist.ProcessGroup | None, tag: str) -> None:
        trainer = self._trainer = Trainer(self._control.process, self._settings)
        self._resources.callback(trainer.shutdown)
        self._control.begin()
        on_one_host = self._control.reduce(host.host_identity(), lambda hosts: len(set(hosts)) == 1)
        members, process, size = membership(group)
        calls = Control(process, size, self._control.timeout)
        self._resources.callback(calls.close)
        if members and size > 1:
            calls.begin()
            meet(calls, members, f"calls/{tag}", "sync")
        calls.timeout = _FOR_EVER
        if calls.process:
            answering = in_thread(partial(answer_calls, calls, trainer.functions()), "calls")
            self._resources.callback(answering.exception)
            self._resources.callback(calls.interrupt)
            return
        trainers = Caller(calls, trainer.functions())
        hosts = [] if on_one_host or not members else [store_host(members.get_group_store()) or ""]
        self._director = Director(Fleet(trainer, trainers, self._settings, self._weights, hosts))
        self._resources.callback(trainers.close)
        self._resources.callback(self._director.fleet.close)

    @property
    def servers(self) -> list[Any]:
        """The servers that a run updates, as they were given."""
        return [self._given[name] for name in self._names]

    def add(self, url: Any, *, version: object = None) -> None:
        """Adds a server. After the first run it gets the weights at once, and no other is paused for that.

        Its version is by default the last run's with a `+`, since the trainer may have moved on.
        """
        self._add([url], version)

    def _add(self, servers: Sequence[Any], version: object) -> None:
        with self._in_use():
            with self._together():
                names = self._name(servers)
                clients = [None if server is None else self._make_client(server) for server in servers]
                for client in filter(None, clients):
                    client.check_thread()
            self._agree_on(names)
            self._given |= zip(names, servers, strict=True)
            self._trainer.clients |= zip(names, clients, strict=True)
            urls, hosts = [isinstance(each, str) for each in servers], [each.host if each else "" for each in clients]
            self._read()
            self._direct("add", names, urls, hosts, None if version is None else str(version))
            self._lost = [name for name in self._lost if name not in names]

    def _name(self, servers: Sequence[Any]) -> list[str]:
        """An engine that is no URL is known by its number, as each trainer may have its own."""
        names, known = list[str](), [_identity(self._given[name]) for name in self._names]
        for server in servers:
            if server is not None and _identity(server) in known:
                raise AffinecError(f"{server} is among the servers already")
            known.append(_identity(server))
            names.append(server if isinstance(server, str) else f"engine {len(self._given) + len(names)}")
        return names

    def _find(self, server: Any, among: Sequence[str]) -> str:
        for name in reversed(among):
            if _identity(self._given[name]) == _identity(server):
                return name
        raise AffinecError(f"{server} is not among the servers, which are {self.servers}")

    def remove(self, url: Any) -> None:
        """The server goes on serving the weights that it has. One that was dropped is gone already."""
        with self._in_use():
            with self._together():
                name = self._find(url, [*self._dropped, *self._names])
            self._agree_on([name])
            self._direct("remove", name)

    def versions(self) -> dict[Any, str | None]:
        """The version that each server says it holds. None for one that does not answer."""
        with self._in_use():
            self._check_threads()
            return {self._given[name]: version for name, version in self._direct("versions").items()}

    def run(
        self, verify: bool = False, *, version: object = None, servers: Sequence[Any] | None = None, **options: Any
    ) -> SyncStats:
        """Pauses each server, moves the weights, and resumes it. `full=True` sends no deltas.

        A server that fails is dropped with a warning. `version` is by default the count of the runs.
        """
        began = time.perf_counter()
        with self._in_use():
            self._check_threads()
            options["verify"] = verify
            return self._run(began, self._begin_run(servers, options), version, options)

    def start(
        self, verify: bool = False, *, version: object = None, servers: Sequence[Any] | None = None, **options: Any
    ) -> SyncHandle:
        """Like `run`, on a thread of the sync's. It returns once the weights are copied to host memory."""
        began = time.perf_counter()
        with self._in_use():
            options["verify"] = verify
            names = self._begin_run(servers, options)
            with self._together():
                self._take_snapshot()
            run = partial(self._run, began, names, version, options)
            # The thread is no daemon, so a process that exits finishes its run first.
            handle = self._started = SyncHandle(in_thread(run, "sync", daemon=False), self)
            if any(client and client.runs_with_its_user for client in map(self._trainer.clients.get, names)):
                handle._ends_within(None)
            return handle

    def _begin_run(self, servers: Sequence[Any] | None, options: dict[str, Any]) -> list[str]:
        with self._together():
            check_keywords(("verify", "version", "servers", "full"), options)
            expect("verify", options["verify"], bool, "True or False")
            expect("servers", servers, Sequence | None, "a list of servers")
            servers = [servers] if isinstance(servers, str) else servers
            chosen = self._names if servers is None else [self._find(server, self._names) for server in servers]
            if servers is not None and not chosen:
                raise AffinecError("there is no server in the list", help="leave `servers` out to update all")
        names = [name for name in self._names if name in chosen]
        self._agree_on(names)
        self._read()
        return names

    def _run(self, began: float, names: list[str], version: object, options: dict[str, Any]) -> SyncStats:
        result = self._direct("run", names, None if version is None else str(version), note=options)
        lost, self._lost = tuple(self._given[name] for name in self._lost), []
        return SyncStats(
            **total_of(self._trainer.runs),
            seconds=time.perf_counter() - began,
            lost=lost,
            version=result["version"],
            servers={self._given[name]: ServerStats(*values) for name, values in result["servers"].items()},
            phases=[Phase(*values) for values in result["phases"]],
        )

    def _read(self) -> None:
        """Finds the weights where they are now."""
        with self._together():
            source = self._trainer.source = self._weights.read()
            if hasattr(self, "program"):  # a group would find these faults too, but only after the reload has begun
                Side(self.program, self._control.process, "source", source)
            for device in {buffer.device for buffer in source.values()}:
                wait_for_device(device)  # the groups read it on other threads

    def _take_snapshot(self) -> None:
        """In host memory, from where no transport needs NCCL. So none can clash with the trainer's collectives."""
        source, merged = without_adapters(self._trainer.source)
        forms = {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in source.items()}
        devices = {buffer.device for buffer in source.values()}
        if forms != {name: (tuple(buffer.shape), buffer.dtype) for name, buffer in self._snapshot.items()}:
            self._snapshot = host_buffers(forms, beside_gpu=any(device.type == "cuda" for device in devices))
        for name, buffer in source.items():
            self._snapshot[name].copy_(buffer.detach(), non_blocking=True)
        for device in devices:
            wait_for_device(device)
        adapted = {name: each.on_host(self._snapshot[name]) for name, each in merged.items()}
        self._trainer.source = {**self._snapshot, **adapted}

    def _direct(self, method: str, *arguments: Any, note: Any = None) -> Any:
        """Calls the director, on the first trainer. All trainers get its result or its error, and its news."""
        trainer = self._trainer
        trainer.runs, trainer.own_error = [], None
        devices = sorted({str(buffer.device) for buffer in trainer.source.values() if buffer.numel()})
        self._control.begin()
        report = self._control.reduce([devices, note], lambda notes: self._director.report(method, arguments, notes))
        self._names = report["servers"]
        self._lost += report["lost"]
        self._dropped += report["lost"]
        self._warnings += report["warnings"]
        if report["program"]:
            self.program = unpack_program(report["program"])
        if report["fault"]:
            raise trainer.own_error or as_error(report["fault"])
        return report["result"]

    def _agree_on(self, names: Sequence[str]) -> None:
        self._control.begin()
        if not self._control.reduce(repr(list(names)), lambda notes: len(set(notes)) == 1):
            raise AffinecError("the trainers were given different servers", help="give each the same, in one order")

    def _check_threads(self) -> None:
        with self._together():
            for client in filter(None, map(self._trainer.clients.get, self._names)):
                client.check_thread()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        """For work of this trainer alone. If it fails on any, all raise."""
        self._control.begin()
        with all_or_none(self._control):
            yield

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if not self._release.alive:
            raise TransferError("the sync is closed", help="connect again")
        try:
            started, self._started = self._started, None
            if started and not started.was_awaited:
                started.wait()  # its error is not lost
            yield
        except (KeyboardInterrupt, SystemExit):
            self._interrupt()
            raise
        finally:
            if not self._started:
                self._warn()

    def _warn(self) -> None:
        """Only at the end of a call: a warning may be set to raise, and must not leave the others waiting."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), RuntimeWarning, stacklevel=5)

    def _interrupt(self) -> None:
        self._control.interrupt()
        self._release()

    def close(self) -> None:
        """Waits for a run that was started. It needs no other trainer, and the servers go on serving."""
        if self._started:
            self._started._ends_within(None)
        self._release()
        self._snapshot = {}

    def __enter__(self) -> Sync:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
