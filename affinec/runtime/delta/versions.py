"""Keeps a delta from being applied to the wrong base.

Runs are numbered alike on all processes. Both a snapshot and a target hold the *version* of the last run, if that
succeeded. A sender with no version sends plain messages. A receiver says before each run which tensors are *stale* on
it, and those go in full. Each delta names its base too, and the receiver checks that.
"""

import base64
import zlib
from collections.abc import Iterable

import numpy as np

from affinec.geometry.columns import Bools
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.delta.spot_checks import SpotChecks
from affinec.runtime.devices import Device
from affinec.schedule.deltas import recoverable
from affinec.schedule.expand.process import RECEIVE

NO_VERSION = 0


class Versions:
    def __init__(self, holdings: Holdings, tensors: int, device: Device) -> None:
        """`device` is the target's."""
        self._device = device
        self._spots_left: dict[int, int] = {}  # the hashes of the spot checks, as the last run ended
        self._run = self._held = NO_VERSION
        self.base = NO_VERSION
        """The version that this run's deltas apply to."""
        self._members = members = holdings.mine.members
        payload = holdings.mine.payloads[RECEIVE]
        chunks = payload.line.chunks(payload.segments.start, payload.segments.stop)
        member = chunks.member
        self._received, self._always_stale, self._stale = np.zeros((3, tensors), dtype=bool)
        self._received[members.tensor[member]] = True
        lost = ~recoverable(holdings.mine.schedule, payload.wire[chunks.row], members.flow[member])
        self._always_stale[members.tensor[member[lost]]] = True
        self._stale_on: dict[int, str] = {}
        self._unpacked: dict[str, Bools] = {}
        self.watch(holdings)

    def watch(self, holdings: Holdings) -> None:
        """From now on, writes to these targets make their tensors stale."""
        self._writes = holdings.target_writes
        self._seen = self._writes.counts()
        self._spots = SpotChecks(holdings.memory.target, self._device)

    def look_for_writes(self) -> list[int]:
        """The target buffers with a write counted since the last look. It marks them stale."""
        before, self._seen = self._seen, self._writes.counts()
        self.mark_stale(written := self._writes.buffers_between(before, self._seen))
        return written

    def look_at_spots(self) -> None:
        """Marks the target buffers stale that a spot check finds changed since the last run. None may have moved."""
        if self._held != NO_VERSION:
            self.mark_stale(number for number, _ in self._spots.hashes().items() - self._spots_left.items())

    def mark_stale(self, buffers: Iterable[int]) -> None:
        """The tensors in these target buffers go in full in the next run."""
        if numbers := list(buffers):
            self._stale[self._members.tensor[np.isin(self._members.buffer, numbers)]] = True

    def begin(self, full: bool) -> str | None:
        """Starts a run, and returns the stale tensors as text for the senders. Only `succeed` brings a version back."""
        self._run += 1
        self.base, self._held = NO_VERSION if full else self._held, NO_VERSION
        self.look_for_writes()
        stale = self._received & (self._stale | self._always_stale | (self.base == NO_VERSION))
        self._stale[:] = False
        return base64.b64encode(zlib.compress(np.packbits(stale).tobytes())).decode() if stale.any() else None

    def hear(self, stale_on: dict[int, str], full: bool) -> None:
        """Takes what `begin` returned, by process, and whether any process asked for a full run."""
        self._stale_on, self._unpacked = stale_on, {}
        if full:
            self.base = NO_VERSION

    def stale_on(self, process: int) -> Bools | None:
        """By tensor. None if no tensor is."""
        text = self._stale_on.get(process)
        if text is not None and text not in self._unpacked:
            bits = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8)
            self._unpacked[text] = np.unpackbits(bits).view(bool)
        return None if text is None else self._unpacked[text]

    def succeed(self) -> None:
        self._spots_left = self._spots.hashes()
        self._held = self._run
