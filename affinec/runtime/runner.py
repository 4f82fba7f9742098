"""One run of one process, from the vote that starts it to its statistics."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from affinec.cluster.control import Control
from affinec.cluster.faults import Fault
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.buffers import Side
from affinec.runtime.codec import Codec
from affinec.runtime.devices import HOST, wait_for_gpus
from affinec.runtime.fingerprints import Fingerprints, Hashes
from affinec.runtime.pipeline import Interval, Pipeline
from affinec.runtime.stages.base import Stage
from affinec.runtime.started import WatchedSums, source_fingerprints
from affinec.runtime.stats import TransferStats
from affinec.runtime.telemetry import Telemetry, timeline_of
from affinec.runtime.verify import Verifier
from affinec.runtime.votes import Vote, agree_on_faults, agree_to_start
from affinec.runtime.wiring import Wiring
from affinec.schedule.program import ProgramIR

_WAIT_FIRST = "wait for the run first, or use `start(snapshot=True)` to write the source"


@dataclass
class RunRequest:
    """What the caller asked for, and what it found when it asked."""

    verify: bool
    full: bool
    fault: Fault | None
    started: bool = False  # the caller goes on meanwhile
    copied: Future[None] | None = None  # with `snapshot=True`: is set once the source may change
    source_hashes: Hashes | None = None  # as the run was started
    hashes_later: bool = False  # or they are to be taken when the run's turn has come
    target_is_held: Callable[[], bool] = lambda: True  # whether its model still has the memory that it had then


def _freed_buffer(*sides: Side) -> str | None:
    """A run that is queued, or waits for its peers, comes to the buffers long after they were looked at."""
    for side in sides:
        if name := side.freed():
            return f"{side.name} buffer `{name}` has lost its memory since `start`: wait for the run first"
    return None


class Runner:
    """Its transfer lets one thread use it at a time, on the right streams."""

    def __init__(
        self,
        program: ProgramIR,
        control: Control,
        wiring: Wiring,
        holdings: Holdings,
        stages: Sequence[Stage],
        codec: Codec,
    ) -> None:
        self._program, self._control, self._wiring = program, control, wiring
        self._stages, self.codec = stages, codec
        self.touched = False
        """Whether the last run may have written targets."""
        self._copies_source = False
        self.bind(holdings)

    def bind(self, holdings: Holdings) -> None:
        with self._control.busy():
            for stage in self._stages:
                stage.bind(holdings)
        self._bind(holdings, self._copies_source)
        self.holdings = holdings
        self._verifier: Verifier | None = None
        self._replica_verifier: Verifier | None = None
        self._source_fingerprints: Fingerprints | None = None

    def _bind(self, holdings: Holdings, copies_source: bool) -> None:
        self.binding = self.codec.bind(holdings, copies_source)
        self.pipeline = Pipeline(self._control, self._wiring, self.binding, self._program.transfer_schedule.depth)
        self._copies_source = copies_source
        self._sums: WatchedSums | None = None

    def hash_source(self) -> Hashes:
        """Any thread may call it, also during a run."""
        if self._source_fingerprints is None:
            self._source_fingerprints = source_fingerprints(self.holdings, self._wiring.devices[0])
        return self._source_fingerprints.take()

    def run(self, request: RunRequest, telemetry: Telemetry | None, timeline: list[Interval] | None) -> TransferStats:
        try:
            return self._run(request, telemetry, timeline)
        finally:
            self.codec.stop()

    def _run(self, request: RunRequest, telemetry: Telemetry | None, timeline: list[Interval] | None) -> TransferStats:
        now, clock = time.perf_counter, self._wiring.devices[1]
        on_gpu = clock.name != HOST and not self.holdings.two_devices and (telemetry or timeline is not None)
        began, intervals = now(), list[Interval]()

        def ends(phase: str) -> None:
            intervals.append(Interval(phase, -1, intervals[-1].end if intervals else began, now()))

        asked = self._start(request, ends)
        self.touched = True
        self.holdings.memory.target.raise_versions()
        origin = (now(), clock.mark()) if on_gpu else (0.0, None)
        sums = self._watched_sums() if request.started else None
        sent, received, rounds = self.pipeline.run(intervals, clock.mark if on_gpu else now, sums)

        moved = now()
        checks = self._finish(request, asked, sums)
        intervals.append(Interval("verify" if asked.checks_targets else "agree", -1, moved, now()))
        on_wire = self.codec.statistics(sent, received)
        on_wire["wire_bytes"] += sum(stage.sent_bytes for stage in self._stages)
        stats = TransferStats(sent, received, self.binding.local_bytes, rounds, now() - began, *checks, **on_wire)
        if telemetry:
            telemetry.record(intervals, clock, stats)
        if timeline is not None:
            timeline += timeline_of(intervals, self._wiring.steps.rounds, clock, origin)
        return stats

    def _start(self, request: RunRequest, ends: Callable[[str], None]) -> Vote:
        """Does all that comes before a target is written. Returns what any process has asked for."""
        self.touched = False
        self._control.begin()
        holdings, memory = self.holdings, self.holdings.memory
        snapshot = request.copied is not None and bool(memory.source.held)
        fault = request.fault.message if request.fault else None
        if request.started and not fault:
            fault = _freed_buffer(memory.source, memory.target)
        if snapshot and holdings.aliases.in_place and not fault:
            fault = "its source shares memory with its target, which is written to the end: leave out `snapshot=True`"
        if request.hashes_later and not fault:
            request.source_hashes = self.hash_source()
        for stage in self._stages:
            fault = stage.run(ready=not fault) or fault
        if not fault and any(stage.reads_source for stage in self._stages):
            # A write may be undone while the run waits for its peers. What the stages made of it would stay.
            fault = self._written_source(request)
        if not fault and (copies := snapshot or (request.started and holdings.has_addends)) != self._copies_source:
            self._bind(holdings, copies)
        note = self.codec.begin(request.full or bool(fault))
        if snapshot and not fault:
            self._take_source()
        if request.copied:
            request.copied.set_result(None)
        if self._stages or request.copied:
            ends("pack")

        # With a snapshot, a process that only sends has nothing left that could be disturbed.
        exposed = request.started and bool(memory.target.held or (memory.source.held and not snapshot))
        refusal = request.fault or (Fault(fault) if fault else None)
        vote = Vote(refusal, request.verify, request.full, exposed, not fault and self._replicas().reads_any, note)
        asked, notes = agree_to_start(self._control, vote)
        self.codec.hear(notes, asked.full)
        ends("agree")
        if asked.checks_targets or asked.has_replicas:
            self._check_source(request, asked, taken=snapshot)
            ends("verify")
        return asked

    def _take_source(self) -> None:
        """Takes its checksums, and its copy where the run reads one."""
        wait_for_gpus(self._control, self._wiring.gpus)
        self._checksums().read_sources()
        if self._copies_source:
            self.codec.copy_source(self.binding)

    def _check_source(self, request: RunRequest, asked: Vote, taken: bool) -> None:
        """Compares its replicas. In a started run, it must also be as it was then, unless it is `taken` already."""
        memory = self.holdings.memory
        needed = [memory.target] if taken else [memory.source, memory.target]
        fault = _freed_buffer(*needed) if request.started else None
        if asked.checks_targets and not taken and not fault:
            self._take_source()
            fault = self._written_source(request)
        if asked.exposed:
            agree_on_faults(self._control, fault, touched=False)
        if asked.checks_targets or taken:
            self._checksums().check_sources()
        else:
            self._replicas().read_sources()
            self._replicas().check_sources()

    def _written_source(self, request: RunRequest) -> str | None:
        if request.source_hashes is None:
            return None
        with self._control.busy():
            written = np.flatnonzero(self.hash_source() != request.source_hashes)
        if not len(written):
            return None
        return f"source buffer `{self._program.plan.buffers[written[0]].name}` was written after `start`: {_WAIT_FIRST}"

    def _new_verifier(self, replicas_only: bool) -> Verifier:
        with self._control.busy():
            return Verifier(self._program, self.holdings, self._wiring.devices, self._control, replicas_only)

    def _checksums(self) -> Verifier:
        self._verifier = self._verifier or self._new_verifier(replicas_only=False)
        return self._verifier

    def _replicas(self) -> Verifier:
        self._replica_verifier = self._replica_verifier or self._new_verifier(replicas_only=True)
        return self._replica_verifier

    def _watched_sums(self) -> WatchedSums | None:
        if self._sums is None and self.holdings.makes_sums:
            with self._control.busy():
                self._sums = WatchedSums(self.binding)
        return self._sums

    def _finish(self, request: RunRequest, asked: Vote, sums: WatchedSums | None) -> tuple[Any, ...]:
        """Returns what `verify` has found."""
        fault = self._left_target(request) if request.started else None
        fault = self.codec.end(readable=not fault) or fault
        if sums and not fault and sums.were_written():
            fault = "a target was written during the run: wait for the run first"
        agree_on_faults(self._control, fault, touched=True)
        if asked.checks_targets:
            self._checksums().check_targets(
                help=f"a buffer may have been written: {_WAIT_FIRST}" if asked.exposed else ""
            )
        self.codec.succeed()
        return self._checksums().findings() if asked.verify else ()

    def _left_target(self, request: RunRequest) -> str | None:
        if self.holdings.memory.target.has_moved() or not request.target_is_held():
            return "its target was moved, or was gathered by FSDP, during the run: wait for the run first"
        return None
