"""Keeps a delta from being applied to the wrong base.

Runs are numbered alike on all processes. Both a snapshot and a target hold the *version* of the last run, if that
succeeded. A sender with no version sends plain messages. A receiver says before each run which tensors are *stale* on
it, and those go in full: it hashes all that it has received as a run ends, and again as the next begins. Each delta
names its base too, and the receiver checks that.
"""

import base64
import zlib
from collections.abc import Iterable, Mapping

import numpy as np

from affinec.geometry.columns import Bools
from affinec.ir.layout import LOCAL
from affinec.runtime.bind.buffers import Memory
from affinec.runtime.devices import Device
from affinec.runtime.fingerprints import Fingerprints
from affinec.schedule.deltas import recoverable
from affinec.schedule.expand.process import RECEIVE, ProcessSchedule

NO_VERSION = 0


class Versions:
    def __init__(self, mine: ProcessSchedule, tensors: int) -> None:
        self._run = self._held = NO_VERSION
        self.base = NO_VERSION
        """The version that this run's deltas apply to."""
        payload = mine.payloads[RECEIVE]
        chunks = payload.line.chunks(payload.segments.start, payload.segments.stop)
        members, member = mine.members, chunks.member
        self._members = members[np.unique(member)]  # those that it receives
        self._received, self._always_stale, self._stale = np.zeros((3, tensors), dtype=bool)
        self._received[members.tensor[member]] = True
        lost = ~recoverable(mine.schedule, payload.wire[chunks.row], members.flow[member])
        self._always_stale[members.tensor[member[lost]]] = True
        self._stale_on: Mapping[int, str] = {}
        self._unpacked: dict[str, Bools] = {}

    def bind(self, memory: Memory, device: Device) -> None:
        """`device` is the target's. A target that has moved with its contents keeps its version."""
        members, tensors = self._members, len(self._stale)
        blocks = members.blocks.only(LOCAL)
        self._fingerprints = Fingerprints.in_buffers(device, memory, blocks, members.buffer, members.tensor, tensors)

    def mark_stale(self, buffers: Iterable[int]) -> None:
        """The tensors in these target buffers go in full in the next run."""
        if numbers := list(buffers):
            self._stale[self._members.tensor[np.isin(self._members.buffer, numbers)]] = True

    def begin(self, full: bool) -> str | None:
        """Starts a run, and returns the stale tensors as text for the senders. Only `succeed` brings a version back."""
        self._run += 1
        self.base, self._held = NO_VERSION if full else self._held, NO_VERSION
        if self.base != NO_VERSION:
            self._stale |= self._fingerprints.take() != self._hashes
        stale = self._received & (self._stale | self._always_stale | (self.base == NO_VERSION))
        self._stale[:] = False
        return base64.b64encode(zlib.compress(np.packbits(stale).tobytes())).decode() if stale.any() else None

    def hear(self, stale_on: Mapping[int, str], full: bool) -> None:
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

    def end(self) -> None:
        """Comes before the targets are verified, so that a write is seen either by that or by the next run."""
        self._hashes = self._fingerprints.take()

    def succeed(self) -> None:
        self._held = self._run
