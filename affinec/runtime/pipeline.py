"""One run of one process: it replays the bound steps, with up to two steps under way.

It cannot deadlock. Take the earliest round that is not finished. Every process in it has finished its earlier steps,
so it has posted this round's receives, and it posts its sends before it waits for anything else.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from affinec.cluster.control import Control
from affinec.geometry.columns import ceildiv, changes
from affinec.runtime.bind.binding import Binding, StepWork
from affinec.runtime.devices import wait_for_gpus
from affinec.runtime.wiring import Wiring


class Interval(NamedTuple):
    """A stretch of one phase: agree, pack, local, wait, unpack, verify, or exchange, which overlaps the others."""

    phase: str
    step: int
    start: Any  # seconds, or a mark of a device
    end: Any


class Pipeline:
    def __init__(self, control: Control, wiring: Wiring, binding: Binding, depth: int) -> None:
        self._control, self._transports, self._binding, self._depth = control, wiring.transports, binding, depth
        self._packs_ahead: list[bool] = (~wiring.steps.waits & (depth > 1)).tolist()
        self._opens_round: list[bool] = changes(wiring.steps.rounds).tolist()
        self._gpus = wiring.gpus
        # A transport that is not ordered on the stream touches staging from the host, so the GPUs must be done with it.
        self._synchronized = [] if wiring.ordered_on_stream else wiring.gpus
        self._mark: Callable[[], Any] = time.perf_counter
        self._intervals: list[Interval] = []
        self._local_done = 0

    def run(self, intervals: list[Interval], mark: Callable[[], Any], unpack: StepWork | None) -> tuple[int, int, int]:
        """Returns the bytes sent, the bytes received and the rounds taken.

        `mark` tells the time for `intervals`, and `unpack` stands in for the binding's.
        """
        self._intervals, self._mark, self._local_done = intervals, mark, 0
        self._unpack = unpack or self._binding.unpack
        binding, count = self._binding, len(self._packs_ahead)
        if self._synchronized and (self._transports or binding.bounce.count):
            # The caller's own work may take long, or hang on a peer that has died.
            wait_for_gpus(self._control, self._gpus)
        for number in range(binding.bounce.count):
            self._copy("local", binding.bounce, number)
            self._synchronize()
        for step in range(min(self._depth, count)):
            for transport in self._transports:
                transport.expect(step)

        sent = received = rounds = 0
        posted: dict[int, Any] = {}
        for step in range(count):
            if step not in posted:
                posted[step] = self._launch(step)
            if step + 1 < count and self._packs_ahead[step + 1]:
                posted[step + 1] = self._launch(step + 1)
            self._finish(step, posted.pop(step))
            sent += binding.sent[step]
            received += binding.received[step]
            rounds += self._opens_round[step]

        self._copy_locally(binding.local.count)
        for copies in binding.last:
            for number in range(copies.count):
                self._copy("local", copies, number)
        wait_for_gpus(self._control, self._gpus)
        for transport in self._transports:
            transport.finish()
        return sent, received, rounds

    def _copy(self, phase: str, copies: StepWork, number: int, step: int = -1) -> None:
        """Runs one part of `copies`, and times it as a part of `step`."""
        if copies.busy[number]:
            start = self._mark()
            copies.run(number)
            self._intervals.append(Interval(phase, step, start, self._mark()))
            self._control.tick()

    def _launch(self, step: int) -> Any:
        start = self._mark()
        for transport in self._transports:
            transport.reserve(step)
        self._intervals.append(Interval("wait", step, start, self._mark()))
        self._copy("pack", self._binding.pack, step, step)
        self._synchronize()
        posted = self._mark()
        for transport in self._transports:
            transport.send(step)
        # Local copies keep pace with the steps: they fill the wait, and often read what the pack left in the cache.
        self._copy_locally(ceildiv((step + 1) * self._binding.local.count, len(self._packs_ahead)), step)
        return posted

    def _finish(self, step: int, posted: Any) -> None:
        start = self._mark()
        for transport in self._transports:
            transport.wait(step)
        end = self._mark()
        self._intervals += Interval("wait", step, start, end), Interval("exchange", step, posted, end)
        self._copy("unpack", self._unpack, step, step)
        if step + self._depth < len(self._packs_ahead):
            self._synchronize()
            for transport in self._transports:
                transport.expect(step + self._depth)
        self._control.tick()

    def _copy_locally(self, until: int, step: int = -1) -> None:
        for number in range(self._local_done, until):
            self._copy("local", self._binding.local, number, step)
        self._local_done = until

    def _synchronize(self) -> None:
        for device in self._synchronized:
            device.synchronize()
