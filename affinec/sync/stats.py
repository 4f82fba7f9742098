"""What a sync reports: figures for each server, one line in the log, a trace, and what a long wait is for."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from affinec.runtime.stats import TransferStats
from affinec.sync.group import Runs

_TELL_AFTER = 5.0

logger = logging.getLogger("affinec")

_WAITS_FOR = {
    "join": "to join, and to trace its loader",
    "compile": "to have its programs compiled",
    "connect": "to connect to the trainers",
    "turn": "to have its turn, under `rolling`",
    "drain": "to finish its requests",
    "transfer": "to receive the weights",
    "reload": "to take the weights in and repack them",
}


class Phase(NamedTuple):
    """In seconds from the start of the run."""

    server: str
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class ServerStats:
    """One server's part of one update."""

    drain_seconds: float
    """From asking it to pause until its last request had ended."""
    paused_seconds: float
    """From then until it was resumed."""
    transfer_seconds: float
    """Within the pause, or before it with `prefetch`."""
    wire_bytes: int
    """What its workers have received."""
    version: str


@dataclass(frozen=True)
class SyncStats(TransferStats):
    """One trainer's part of one update. `seconds` includes the calls to the servers."""

    lost: tuple[Any, ...] = ()
    """The servers that were dropped since the last run ended."""
    version: str = ""
    servers: Mapping[Any, ServerStats] = field(default_factory=dict)
    """Those that were updated, as they were given."""
    phases: Sequence[Phase] = field(default=(), compare=False, repr=False)

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """A Chrome trace, for Perfetto, with a row for each server."""
        rows = {name: number for number, name in enumerate(dict.fromkeys(phase.server for phase in self.phases), 1)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": row, "args": {"name": name}}
            for name, row in rows.items()
        ]
        for server, name, start, end in self.phases:
            times = {"ts": start * 1e6, "dur": (end - start) * 1e6}
            events.append({"ph": "X", "name": name, "cat": "sync", "pid": 0, "tid": rows[server], **times})
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def total_of(runs: Runs) -> dict[str, Any]:
    """The fields of the statistics of all instalments as one. Every whole number among them is a count."""
    counts = [each.name for each in fields(TransferStats) if each.type is int]
    total: dict[str, Any] = {name: sum(getattr(stats, name) for _, stats in runs) for name in counts}
    total["checksums"] = {each.targets.get(n, n): sum_ for each, stats in runs for n, sum_ in stats.checksums.items()}
    total["unverified"] = tuple({each.targets.get(n, n): None for each, stats in runs for n in stats.unverified})
    return total


def log_update(version: str, servers: Mapping[str, ServerStats]) -> None:
    each = (
        f"{name} drained in {stats.drain_seconds:.3f} s, was paused for {stats.paused_seconds:.3f} s, "
        f"and got {stats.wire_bytes:,} bytes in {stats.transfer_seconds:.3f} s"
        for name, stats in servers.items()
    )
    logger.info("version %s: %s", version, "; ".join(each))


class PhaseClock:
    """Times what the first trainer's threads do for each server."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        self.phases: list[Phase] = []
        self._under_way: dict[object, tuple[Sequence[str], str, float]] = {}

    def now(self) -> float:
        return time.perf_counter() - self._began

    @contextlib.contextmanager
    def phase(self, name: str, *servers: str) -> Iterator[None]:
        key, start = object(), self.now()
        self._under_way[key] = servers, name, start
        try:
            yield
        finally:
            del self._under_way[key]
            self.note(name, start, *servers)

    def note(self, name: str, start: float, *servers: str) -> None:
        end = self.now()
        self.phases.extend([Phase(server, name, start, end) for server in servers])

    def seconds(self, name: str, server: str) -> float:
        return sum(each.end - each.start for each in self.phases if (each.name, each.server) == (name, server))

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Says at ever longer intervals what it is waiting for."""
        interval = _TELL_AFTER
        while wait(futures, interval).not_done:
            interval = min(2 * interval, 60)
            for servers, name, start in list(self._under_way.values()):
                logger.warning(
                    "waiting for %s %s, for %.0f s now", ", ".join(servers), _WAITS_FOR[name], self.now() - start
                )
