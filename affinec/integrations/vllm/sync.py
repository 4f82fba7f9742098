"""`connect_vllm`, and the object that it returns."""

from __future__ import annotations

import contextlib
import inspect
import json
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, fields, replace
from typing import Any

import torch.distributed as dist

from affinec.api.program import Program
from affinec.cluster.control import Control, checked_timeout
from affinec.errors import AffinecError, TransferError, expect, suggest
from affinec.integrations.vllm.formation import Formation, ServersAtFault, SyncSettings
from affinec.integrations.vllm.group import Buffers
from affinec.integrations.vllm.instalments import Instalment
from affinec.integrations.vllm.servers import HttpServer, Server
from affinec.integrations.vllm.source import TrainerWeights, describe_weights
from affinec.integrations.vllm.trainers import Fault, Trainers, as_error, call_each
from affinec.ir.budget import StagingBudget
from affinec.ir.topology import Topology
from affinec.layouts.dtensor.live_state import Weights
from affinec.runtime.bind.buffers import Side
from affinec.runtime.stats import TransferStats
from affinec.runtime.transfer import Transfer, prepare

_LEAVE_SECONDS = 5.0


@dataclass(frozen=True)
class SyncStats(TransferStats):
    """One trainer's part of one update. `seconds` includes the calls to the servers."""

    lost: tuple[str, ...] = ()
    """The servers that were dropped since the last run ended."""
    version: str = ""
    """What the servers now report as their weights' version."""


def _total(runs: Sequence[tuple[Instalment, TransferStats]]) -> dict[str, Any]:
    """The fields of the statistics of all instalments as one. Every whole number among them is a count."""
    total = {field.name: getattr(runs[0][1], field.name) for field in fields(TransferStats)}
    for name, first in total.items():
        if type(first) is int:
            total[name] = sum(getattr(stats, name) for _, stats in runs)
    total["checksums"] = {each.whole.get(n, n): value for each, stats in runs for n, value in stats.checksums.items()}
    total["unverified"] = tuple(each.whole.get(name, name) for each, stats in runs for name in stats.unverified)
    return total


def _check_keywords(function: Callable[..., Any], options: Mapping[str, Any], taken: Sequence[str] = ()) -> None:
    known = [name for name in inspect.signature(function).parameters if name not in taken]
    for name, value in options.items():
        if name not in known:
            raise AffinecError(f"there is no keyword `{name}`", help=suggest(name, known))
        if name != "on_window":
            try:
                json.dumps(value)  # the workers get it too
            except TypeError:
                raise AffinecError(f"`{name}` cannot be a {type(value).__name__}") from None


def _check_distinct(servers: Sequence[Server]) -> None:
    """A server under two URLs would be asked to join twice, and the group would wait for it in vain."""
    first_name: dict[str, str] = {}
    for server in servers:
        if server.instance and (first := first_name.setdefault(server.instance, server.name)) != server.name:
            raise AffinecError(f"{first} and {server.name} are the same server", help="give only one of the two")


class VllmSync:
    """Made by `connect_vllm`. Every trainer calls each method but `close`, in the same order, from one thread."""

    program: Program
    """All that an update moves. The trainers are its first processes, and each server's workers follow."""

    def __init__(
        self,
        describe: Callable[[Control], TrainerWeights],
        names: Sequence[str],
        make_server: Callable[[str], Server],
        settings: SyncSettings,
        group: dist.ProcessGroup | None,
        tag: str,
    ) -> None:
        self._make_server, self._settings = make_server, settings
        self._servers: list[Server] = []
        self._formation: Formation | None = None
        self._lost: dict[str, Fault] = {}  # since the last run ended
        self._dropped: set[Server] = set()  # ever
        self._noted: set[str] = set()
        self._warnings: list[str] = []
        self._runs = 0
        self._closed = False
        self._trainers = Trainers(group, settings.timeout, tag)
        try:
            with self._trainers.together():
                expect("budget", settings.budget, StagingBudget | None, "a StagingBudget")
                expect("topology", settings.topology, Topology | None, "a Topology")
                expect("address", settings.address, str | None, "a string")
                _check_keywords(prepare, settings.options, taken=("program", "source", "target"))
                expect("servers", names, Sequence, "a list of URLs")
                if not names:
                    raise AffinecError("there is no server in the list", help="give the URL of at least one")
            self._trainers.control.begin()
            self._weights = describe(self._trainers.control)
            with self._in_use():
                self._add(names)
        except BaseException:
            self.close()
            raise

    @property
    def servers(self) -> list[str]:
        """The servers that a run updates, as they were given."""
        return [server.name for server in self._servers]

    def add(self, url: str) -> None:
        """The server gets the weights in the next run. If it is refused, the others go on as before."""
        with self._in_use():
            self._add([url])

    def _add(self, names: Sequence[str]) -> None:
        self._agree_on(names)
        with self._trainers.together():
            added: list[Server] = []
            for server in map(self._make_server, names):
                if server in self._servers + added:
                    raise AffinecError(f"{server.name} is among the servers already")
                added.append(server)
        self._check(added, required=added)
        self._form(self._read(), added)

    def remove(self, url: str) -> None:
        """The server goes on serving the weights that it has. One that was dropped is gone already."""
        with self._in_use():
            self._agree_on([url])
            with self._trainers.together():
                server = self._make_server(url)
                if server not in self._servers and server not in self._dropped:
                    raise AffinecError(f"{url} is not among the servers, which are {self.servers}")
            if server in self._servers:
                self._dissolve()
                self._servers.remove(server)
                self._form(self._read())

    def run(self, verify: bool = False, *, version: object = None, **options: Any) -> SyncStats:
        """Pauses the servers, moves the weights, and resumes them. Other keywords are those of `Transfer.run`.

        A server that fails is dropped with a warning, and stays paused. `version` is by default the count of runs.
        """
        began = time.perf_counter()
        with self._in_use():
            with self._trainers.together():
                _check_keywords(Transfer.run, options)
            buffers = self._read()
            options = self._trainers.decide(lambda asked: options | {"verify": any(asked)}, bool(verify))
            runs = None
            while runs is None:
                runs = self._try_update(buffers, options)
            self._runs += 1
            version = self._trainers.decide(lambda _: str(self._runs if version is None else version))
            self._drop(self._trainers.ask(self._servers, lambda server: server.finish(str(version)))[1])
            self._require_a_server()
        lost, self._lost = tuple(self._lost), {}
        stats = SyncStats(**_total(runs), lost=lost, version=str(version))
        return replace(stats, seconds=time.perf_counter() - began)

    def _try_update(self, buffers: Buffers, options: dict[str, Any]) -> list[tuple[Instalment, TransferStats]] | None:
        """None if a server was dropped, so that the others need another try."""
        if not self._formation or not self._formation.fits(buffers):
            self._form(buffers)
        self._require_a_server()
        assert self._formation
        if self._drop(self._trainers.ask(self._servers, lambda server: server.start())[1]):
            return None
        try:
            return self._formation.update(buffers, options)
        except ServersAtFault as failure:
            self._drop(failure.faults)
            return None
        except TransferError as error:
            message = f"{error.message}. The servers stay paused until a run succeeds"
            raise TransferError(message, help=error.help, targets_touched=True) from None

    def versions(self) -> dict[str, str | None]:
        """The version that each server says it holds. None for one that does not answer."""
        with self._in_use():
            versions, _ = self._trainers.ask(self._servers, lambda server: server.version())
        return {name: versions.get(name) for name in self.servers}

    def _agree_on(self, names: Sequence[str]) -> None:
        if not self._trainers.decide(lambda notes: len(set(notes)) == 1, repr(list(names))):
            raise AffinecError("the trainers were given different servers", help="give each the same, in one order")

    def _read(self) -> Buffers:
        with self._trainers.together():
            buffers = self._weights.read()
            if hasattr(self, "program"):  # a run would find these faults too, but only after the reload has begun
                Side(self.program, self._trainers.process, "source", buffers)
        return buffers

    def _check(self, servers: Sequence[Server], required: Sequence[Server]) -> None:
        """Drops those that cannot join, or raises if one of them is required."""

        def check(server: Server) -> tuple[int, str]:
            server.check()
            return server.workers, server.instance

        answers, faults = self._trainers.ask(servers, check)
        for server in servers:  # only process 0 has asked
            server.workers, server.instance = answers.get(server.name, (0, ""))
        self._drop(faults, required)

    def _form(self, buffers: Buffers, added: Sequence[Server] = ()) -> None:
        """Forms the group anew, without the servers that fail. If one of `added` fails, none of them is added."""
        self._dissolve()
        while not self._formation:
            self._check(self._servers, required=())
            servers = [*self._servers, *added]
            if not servers:
                return
            _check_distinct(servers)
            try:
                self._formation = Formation(self._trainers, servers, self._settings, self._weights, buffers)
            except ServersAtFault as failure:
                self._drop(failure.faults, required=added)
        self._servers, self.program = servers, self._formation.program
        for server in added:
            self._lost.pop(server.name, None)
        for note in self._formation.notes:
            if note not in self._noted:
                self._noted.add(note)
                self._warnings.append(note)

    def _drop(self, faults: Mapping[str, Fault], required: Sequence[Server] = ()) -> bool:
        """Says whether there were any."""
        for server in required:
            if server.name in faults:
                raise as_error(faults[server.name]) from None
        self._dropped.update(server for server in self._servers if server.name in faults)
        self._servers = [server for server in self._servers if server.name not in faults]
        for name, fault in faults.items():
            self._lost[name] = fault
            self._warnings.append(f"dropped the vLLM server {name}: {fault[1]}")
        if faults and self._formation:
            self._formation.close()
            self._formation = None
        return bool(faults)

    def _require_a_server(self) -> None:
        if not self._servers:
            causes, self._lost = "".join(f"\n{message}" for _, message, _ in self._lost.values()), {}
            raise TransferError(f"no server is left{causes}", help="start one, and pass it to `add`")

    def _dissolve(self) -> None:
        """Lets the workers free their staging, if they can be told at once."""
        formation, self._formation = self._formation, None
        if formation:
            formation.close()
            if not self._trainers.process:
                calls = call_each(self._servers, lambda server: server.leave(formation.name))
                wait(calls.values(), min(_LEAVE_SECONDS, self._settings.timeout / 2))

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._closed:
            raise TransferError("the sync is closed", help="call connect_vllm again")
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self.close()
            raise
        finally:
            self._warn()

    def _warn(self) -> None:
        """Only at the end of a call: a warning may be set to raise, and must not leave the others waiting."""
        while self._warnings:
            warnings.warn(self._warnings.pop(0), RuntimeWarning, stacklevel=5)

    def close(self) -> None:
        """It needs no other trainer. The servers go on serving."""
        if not self._closed:
            self._closed = True
            self._dissolve()
            self._trainers.close()

    def __enter__(self) -> VllmSync:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def connect_vllm(
    source: Weights,
    servers: str | Sequence[str],
    *,
    source_preset: str | None = None,
    config: object = None,
    ignore: Sequence[str] = (),
    api_key: str | None = None,
    address: str | None = None,
    pause: str = "wait",
    allow_untested: bool = False,
    budget: StagingBudget | None = None,
    topology: Topology | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 300,
    tag: str = "",
    **options: Any,
) -> VllmSync:
    """Connects a trainer to vLLM servers. Every process of the group calls it. No weight moves until `run`.

    `source` is any that `prepare_state_dicts` takes. Other keywords are those of `prepare`. docs/vllm.md has the rest.
    """
    timeout = checked_timeout(timeout)
    return VllmSync(
        lambda control: describe_weights(control, source, source_preset, config, ignore),
        [servers] if isinstance(servers, str) else servers,
        lambda url: HttpServer(url, api_key, timeout, pause, allow_untested),
        SyncSettings(timeout, address, budget, topology, options),
        group,
        tag,
    )
