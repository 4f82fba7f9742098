"""Counts the work of the array stages against the caller's limits, and their memory against the machine's."""

import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from affinec.errors import LimitError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_MEMORY_HELP = "memory grows with the pairs of ranks that exchange data: allow the process more, or use fewer ranks"
_PIECE_MEMORY = 100  # the least bytes that a stage takes for a piece


def check_memory(nbytes: float, what: str) -> None:
    """Refuses work that cannot fit, because a process that outgrows its machine or container is killed unwarned."""
    if nbytes > 1 << 26:  # smaller stages are many, and not worth reading files for
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
        for path in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                limits.append(int(Path(path).read_text()))
        limit = min(each for each in limits if each > 0)
        if nbytes > limit:
            needs = f"{what} needs at least {nbytes / 2**20:,.0f} MiB of memory"
            raise LimitError(f"{needs}, past this process's limit of {limit >> 20:,} MiB", help=_MEMORY_HELP)


@contextmanager
def within_memory(what: str) -> Iterator[None]:
    """Reports a refused allocation as the limit that it is. `check_memory` knows only the least that a stage needs."""
    try:
        yield
    except MemoryError:
        raise LimitError(f"{what} needs more memory than this process may use", help=_MEMORY_HELP) from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Set-up makes several objects for each tensor and frees few. Python would search them all again and again."""
    if enabled := gc.isenabled():  # or another thread may have paused it, and may resume it at any moment
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@dataclass
class Meter:
    """Stages charge it before they allocate, so running out is quick."""

    max_pair_checks: int = 100_000_000
    max_pieces: int = 8_000_000
    checks: int = 0
    subject: str = "the map"

    def compare(self, count: int, stage: str) -> None:
        self.checks += count
        if self.checks > self.max_pair_checks:
            raise LimitError(
                f"{stage} {self.subject} needs more than max_pair_checks = {self.max_pair_checks:,} comparisons",
                help="the map may be valid: allow more with PlanBudget(max_pair_checks=...)",
            )

    def hold(self, count: float) -> None:
        if count > self.max_pieces:
            raise LimitError(
                f"{self.subject} expands to {count:,.0f} pieces or more, past max_pieces = {self.max_pieces:,}",
                help="the map may be valid: allow more with PlanBudget(max_pieces=...)",
            )
        check_memory(count * _PIECE_MEMORY, self.subject)
