"""One run of one process, from the vote that starts it to its statistics."""

import time
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

from affinec.cluster.control import Control
from affinec.geometry.columns import Ints
from affinec.live import LiveBuffers
from affinec.runtime.bind.binding import Binding, Holdings
from affinec.runtime.delta.binding import Codec, SnapshotBinding
from affinec.runtime.delta.messages import Slots
from affinec.runtime.delta.snapshot import Snapshot
from affinec.runtime.delta.versions import NO_VERSION, Versions
from affinec.runtime.devices import HOST, wait_for_gpus
from affinec.runtime.pipeline import Interval, Pipeline
from affinec.runtime.stages.scale_exchanges import ScaleExchanges
from affinec.runtime.stats import TransferStats
from affinec.runtime.telemetry import Telemetry, timeline_of
from affinec.runtime.verify import Verifier
from affinec.runtime.votes import AgreedError, Vote, agree_on_outcome, agree_to_start
from affinec.runtime.wiring import Wiring
from affinec.runtime.writes import WriteCounts
from affinec.schedule.program import ProgramIR


@dataclass
class RunRequest:
    """What the caller asked for, and what it found when it asked."""

    verify: bool
    full: bool
    fault: str | None
    source_writes: WriteCounts
    counts: Ints | None  # of those, unless nothing can write the source during the run
    copied: Future[None] | None = None  # with `snapshot=True`: is set once the source may change
    target_counts: Ints | None = None  # as a run without deltas begins to write the targets


class Runner:
    """Its transfer lets one thread use it at a time, on the right streams."""

    def __init__(
        self, program: ProgramIR, control: Control, wiring: Wiring, holdings: Holdings, scales: ScaleExchanges | None
    ) -> None:
        self._program, self._control, self._wiring, self._scales = program, control, wiring, scales
        self._wait_for_gpus = partial(wait_for_gpus, control, wiring.gpus)
        self.versions = Versions(holdings, len(program.plan.tensors), wiring.devices[1]) if wiring.lengths else None
        self.snapshot: Snapshot | None = None
        self.touched = False
        """Whether the last run may have written targets."""
        self._copies_source = False
        self.bind(holdings)

    def bind(self, holdings: Holdings) -> None:
        if self._scales:
            self._scales.bind(holdings)
        self._bind(holdings, self._copies_source and not holdings.aliases.in_place)
        if self.versions:
            self.versions.watch(holdings)
        self.holdings = holdings
        self._verifier: Verifier | None = None

    def _bind(self, holdings: Holdings, copies_source: bool) -> None:
        """A plain run reads the source where it is. One with deltas or with `snapshot=True` reads the snapshot."""
        wiring = self._wiring
        if self.versions or copies_source:
            codec = self._codec(holdings)
            self.binding = wiring.bind(
                holdings, partial(SnapshotBinding, codec, copies_source), codec.staged_directions
            )
            with self._control.busy():
                codec.snapshot.bind(holdings, len(wiring.arena))
        else:
            self.binding = wiring.bind(holdings, Binding)
        self.pipeline = Pipeline(self._control, wiring, self.binding, self._program.transfer_schedule.depth)
        self._copies_source = copies_source

    def _codec(self, holdings: Holdings) -> Codec:
        wiring = self._wiring
        if self.snapshot is None:
            with self._control.busy():
                self.snapshot = Snapshot(
                    holdings.mine, wiring.steps, wiring.devices, wiring.threads, self._wait_for_gpus
                )
        gpu = wiring.gpus[0] if wiring.stages_on_gpu else None
        slots = partial(Slots, gpu=gpu, wait_for_gpus=self._wait_for_gpus)
        return Codec(
            self.snapshot, slots, (self.versions, wiring.lengths) if self.versions and wiring.lengths else None
        )

    def run(self, request: RunRequest, telemetry: Telemetry | None, timeline: list[Interval] | None) -> TransferStats:
        try:
            return self._run(request, telemetry, timeline)
        finally:
            if self.snapshot:
                self.snapshot.stop()

    def _run(self, request: RunRequest, telemetry: Telemetry | None, timeline: list[Interval] | None) -> TransferStats:
        now, clock = time.perf_counter, self._wiring.devices[1]
        on_gpu = clock.name != HOST and not self.holdings.two_devices and (telemetry or timeline is not None)
        began, intervals = now(), list[Interval]()
        verify = self._start(request, intervals)

        self._count_own_write()
        if request.counts is not None and not self.versions:  # which watch the targets all the time
            request.target_counts = self.holdings.target_writes.counts()
        origin = (now(), clock.mark()) if on_gpu else (0.0, None)
        sent, received, rounds = self.pipeline.run(intervals, clock.mark if on_gpu else now)

        moved = now()
        checks = self._finish(request, verify)
        intervals.append(Interval("verify" if verify else "agree", -1, moved, now()))
        seconds = intervals[-1].end - began
        stats = TransferStats(sent, received, self.binding.local_bytes, rounds, seconds, *checks, **self._savings(sent))
        if telemetry:
            telemetry.record(intervals, clock, stats)
        if timeline is not None:
            timeline += timeline_of(intervals, self._wiring.steps.rounds, clock, origin)
        return stats

    def _start(self, request: RunRequest, intervals: list[Interval]) -> bool:
        """Does all that comes before a target is written. Returns whether any process asked to verify."""
        began, self.touched = time.perf_counter(), False
        self._control.begin()
        fault = request.fault or self._moved_buffer()
        if self.versions and not fault:
            self._wait_for_gpus()
            self.versions.look_at_spots()
        stale = self.versions.begin(request.full) if self.versions else None
        copies_source = request.copied is not None and bool(self.holdings.memory.source.held)
        if self._scales:
            self._scales.run(not fault, self._wait_for_gpus)
            intervals.append(Interval("pack", -1, began, began := time.perf_counter()))
        fault = fault or self._get_ready(request, copies_source)
        if request.copied:
            request.copied.set_result(None)
            intervals.append(Interval("pack", -1, began, began := time.perf_counter()))

        vote = Vote(fault, request.verify, request.full, copies_source and not request.verify, stale)
        votes = agree_to_start(self._control, vote)
        if self.versions:
            stale_on = {process: each.stale for process, each in votes.items() if each.stale}
            self.versions.hear(stale_on, any(each.full for each in votes.values()))
        intervals.append(Interval("agree", -1, began, time.perf_counter()))
        if verify := any(each.verify for each in votes.values()):
            if not copies_source:
                self._checksums().read_sources()
            self._checksums().check_sources()
            intervals.append(Interval("verify", -1, intervals[-1].end, time.perf_counter()))
        return verify

    def _moved_buffer(self) -> str | None:
        for side in (self.holdings.memory.source, self.holdings.memory.target):
            if not isinstance(side.given, LiveBuffers) and (name := side.moved()) is not None:
                return f"{side.name} buffer `{name}` has moved or changed since it was bound: call `rebind`"
        return None

    def _get_ready(self, request: RunRequest, copies_source: bool) -> str | None:
        """Binds for this kind of run, and copies the source if it is to. Returns the fault, if any."""
        if copies_source and self.holdings.aliases.in_place:
            return "its source shares memory with its target, which is written to the end: leave out `snapshot=True`"
        if copies_source != self._copies_source:
            self._bind(self.holdings, copies_source)
        if request.counts is not None and request.source_writes is not self.holdings.source_writes:
            # It was bound anew while this run was queued.
            request.source_writes, request.counts = self.holdings.source_writes, self.holdings.source_writes.counts()
        if isinstance(self.binding, SnapshotBinding) and self.snapshot:
            self.snapshot.begin(compare=self.versions is not None and self.versions.base != NO_VERSION)
            if copies_source:
                self._wait_for_gpus()
                self.binding.copy_source(self._control.tick)
                if request.verify:
                    self._checksums().read_sources()
                self._wait_for_gpus()
                return self._written_source(request, "while it was being copied: let `start` return first")
        return None

    def _written_source(self, request: RunRequest, when: str) -> str | None:
        if request.counts is None:
            return None
        written = request.source_writes.buffers_between(request.counts, request.source_writes.counts())
        return f"source buffer `{self._program.plan.buffers[written[0]].name}` was written {when}" if written else None

    def _written_target(self, request: RunRequest) -> str | None:
        writes, before = self.holdings.target_writes, request.target_counts
        if self.versions:
            written = self.versions.look_for_writes()
        else:
            written = writes.buffers_between(before, writes.counts()) if before is not None else []
        if not (written := self.holdings.sole_targets(written)):
            return None
        name = self._program.plan.buffers[written[0]].name
        return f"target buffer `{name}` was written during the run: wait for the run first, and run again now"

    def _checksums(self) -> Verifier:
        if self._verifier is None:
            with self._control.busy():
                self._verifier = Verifier(self._program, self.holdings, self._wiring.devices, self._control)
        return self._verifier

    def _count_own_write(self) -> None:
        """Tells torch that the targets are written, so that a stale backward pass fails as it should."""
        self.touched, holdings = True, self.holdings
        with holdings.source_writes.own_write(targets_as_bound=not holdings.memory.target.stand_ins):
            if self.versions:
                with holdings.target_writes.own_write():
                    holdings.memory.target.raise_versions()
            else:
                holdings.memory.target.raise_versions()

    def _finish(self, request: RunRequest, verify: bool) -> tuple[Any, ...]:
        """Returns what `verify` has found."""
        fault = None
        if isinstance(self.binding, SnapshotBinding) and self.binding.receiver:
            fault, self.binding.receiver.fault = self.binding.receiver.fault, None
        if not self._copies_source:
            advice = "so the targets may mix two steps: wait for the run first, or use `start(snapshot=True)`"
            fault = fault or self._written_source(request, f"during the run, {advice}")
        agree_on_outcome(self._control, fault or self._written_target(request))
        checks: tuple[Any, ...] = ()
        if verify:
            checks = self._check_targets()
            for side in (self.holdings.memory.source, self.holdings.memory.target):
                if isinstance(side.given, LiveBuffers):
                    side.given.verified(checks[0])
        if self.versions:
            self.versions.succeed()
        return checks

    def _check_targets(self) -> tuple[Any, ...]:
        try:
            return self._checksums().check_targets()
        except AgreedError as error:
            if self.versions:
                error.help = (
                    "the next run sends everything, and so repairs them. "
                    "After a write to a target that torch does not count, call `mark_written`"
                )
            raise

    def _savings(self, sent: int) -> dict[str, Any]:
        for_scales = self._scales.sent_bytes if self._scales else 0
        if not (self._wiring.lengths and self.snapshot):
            return {"wire_bytes": sent + for_scales}
        return {
            "wire_bytes": sum(self._wiring.lengths.sent.values()) + for_scales,
            "compared_elements": self.snapshot.compared_elements,
            "changed_elements": self.snapshot.changed_elements,
        }
