"""The model of a cluster at work: every process's clock and ports, advanced one round at a time.

A process has one thread that copies, and four *ports*: out and in, within its node and between nodes. A message is
ready once both ends have posted it. Each of its two ports serves its messages in the order of rounds and, within a
round, as they become ready. It arrives one latency after the later port is done with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from affinec.analysis.timeline import COPYING, PACKING, RECEIVING, SENDING, UNPACKING, Activities, Arrows, Timeline
from affinec.geometry.columns import Bools, Floats, Ints, ceildiv, changes, distinct, ints
from affinec.ir.schedule import Columns
from affinec.ir.topology import Topology

RESOURCES = (
    "sending within its node",
    "sending between nodes",
    "receiving within its node",
    "receiving between nodes",
    "copying",
)
THREAD = 4

MAX_CELLS = 50_000
"""A timeline keeps this many pairs of a process and a round. Past that it merges rounds."""
MAX_ARROWS = 1 << 17

_CELLS_AT_ONCE, MESSAGES_AT_ONCE = 1 << 16, 1 << 16
"""What does not depend on the clocks is worked out for many rounds at once, but few enough to stay in the caches."""


@dataclass(frozen=True, eq=False)
class Played(Columns):
    """Messages, by rising round, sender and receiver. Processes are given by their place in `Machine.processes`."""

    round: Ints
    sender: Ints
    receiver: Ints
    nbytes: Ints
    pack: Floats
    unpack: Floats
    sender_waits: Bools  # it unpacks its step before ahead of packing this one
    receiver_waits: Bools


class Loads(NamedTuple):
    """In seconds, as [round, process]."""

    ports: Floats  # [resource, round, process]
    pack: Floats
    unpack: Floats
    toll: Floats  # what the links take from its thread
    wires: Floats  # [direction, message]: in its sender's port, and in its receiver's


class Simulation(NamedTuple):
    seconds: float
    finish: Floats  # by process, as is the next
    work: Floats  # [resource, process]: the seconds in which it is busy
    timeline: Timeline

    @property
    def bubbles(self) -> Floats:
        """For each process, the time before its finish in which its busiest resource stands idle."""
        return np.maximum(self.finish - self.work.max(axis=0), 0)


class Recorder:
    """Keeps the first start, the last end and the busy time of each track, in groups of rounds."""

    def __init__(self, size: int, rounds: Sequence[int], messages: int, rounds_each: int = 0) -> None:
        """`messages` is how many will be played. Unless `rounds_each` says otherwise, groups are as small as fits."""
        self._rounds_each = rounds_each or max(1, ceildiv(len(rounds) * size, MAX_CELLS))
        self._marks = ints([*rounds[:: self._rounds_each], -1])  # the first round of each group
        shape = (len(self._marks), COPYING + 1, size)
        self._start, self._end, self._busy = np.full(shape, np.inf), np.zeros(shape), np.zeros(shape)
        self._every = 1 if messages <= MAX_ARROWS else ceildiv(messages, MAX_ARROWS // 8) | 1
        self._seen = 0
        self._arrows: list[Arrows] = []

    def groups_of(self, rounds: Ints) -> Ints:
        return np.searchsorted(self._marks[:-1], rounds, side="right") - 1

    def add(self, track: int, group: Ints, who: Ints, start: Floats, end: Floats, busy: Floats) -> None:
        """The columns broadcast against each other. Group -1 is for work outside any round."""
        tracks, size = self._busy.shape[1:]
        works = np.flatnonzero(busy)
        cells = ((group * tracks + track) * size + who).ravel()[works]
        np.minimum.at(self._start.ravel(), cells, start.ravel()[works])
        np.maximum.at(self._end.ravel(), cells, end.ravel()[works])
        np.add.at(self._busy.ravel(), cells, busy.ravel()[works])

    def add_messages(self, played: Played) -> None:
        kept = played[-self._seen % self._every :: self._every]
        self._seen += len(played)
        marks = self._marks[self.groups_of(kept.round)]
        self._arrows.append(Arrows(kept.sender.copy(), kept.receiver.copy(), marks, kept.nbytes.copy()))

    def stretch(self, group: int, seconds: float, factor: float) -> None:
        """Makes a group stand for `factor` times its rounds, which take `seconds` more."""
        self._end[group] += seconds
        self._busy[group] *= factor

    def timeline(self, processes: Ints, offset: float, notes: tuple[str, ...]) -> Timeline:
        cells = group, track, who = np.nonzero(self._busy)
        start, end = self._start[cells] + offset, self._end[cells] + offset
        busy = np.minimum(self._busy[cells], end - start)
        activities = Activities(processes[who], track, self._marks[group], start, end, busy)
        arrows = Arrows.concatenate(self._arrows)
        arrows = Arrows(processes[arrows.sender], processes[arrows.receiver], arrows.round, arrows.nbytes)
        if self._rounds_each > 1:
            notes += (f"A span of the timeline merges {self._rounds_each:,} rounds.",)
        if self._every > 1:
            notes += (f"The trace has an arrow for one simulated message in {self._every:,}.",)
        return Timeline(tuple(processes.tolist()), activities, arrows, self._rounds_each, notes)


def _serve(free: Floats, port: Ints, ready: Floats, wire: Floats) -> Floats:
    """When each message leaves its port, for messages in order of readiness. Moves `free` on."""
    order = (port.astype(np.uint16) if len(free) < 1 << 16 else port).argsort(kind="stable")
    port, wire = port[order], wire[order]
    served = wire.cumsum()
    # Complex numbers compare by their real part first, so this running maximum starts anew at each port.
    keys = np.empty(len(port), np.complex128)
    keys.real, keys.imag = port, ready[order] - (served - wire)
    served += np.maximum.accumulate(keys).imag
    np.maximum.at(free, port, served)
    done = np.empty_like(served)
    done[order] = served
    return done


class Machine:
    """Times the rounds that it is given. Both simulators drive one."""

    def __init__(self, topology: Topology, processes: Ints, depth: int, local: Floats, steps: Ints, recorder: Recorder):
        """Each process spreads `local` seconds of copies over its `steps`. One with no step makes them at the end."""
        self.topology, self.processes, self.recorder = topology, processes, recorder
        self._depth, self._size = depth, len(processes)
        self._share, self._left_over = local / np.maximum(steps, 1), local * (steps == 0)
        self._node = processes // topology.processes_per_node
        links = (topology.intra_node, topology.inter_node)
        self._pace = np.array([0.0 if link.shared_memory else 1 / link.bandwidth for link in links])
        self._latency, self._per_message, self._occupancy = np.array(
            [(link.latency, link.per_message, link.occupancy) for link in links]
        ).T
        self._times = np.zeros((7, self._size))
        self._free = self._times[:4].reshape(-1)  # of the ports, in the order of `RESOURCES`
        self._clock, self._unpacked, self._arrival = self._times[4:]
        # The step that each process has in flight, if any.
        self._pending = np.zeros(self._size, dtype=bool)
        self._group = np.zeros(self._size, np.int64)
        self._toll, self._unpack = np.zeros((2, self._size))
        self._unpacks: list[tuple[Any, ...]] = []  # the columns of those that are not recorded yet
        self.work = np.zeros((len(RESOURCES), self._size))

    def loads(self, played: Played, row: Ints, count: Ints | int = 1) -> Loads:
        """`row` numbers the rounds of the messages from 0. A message may stand for `count` of them."""
        shape, far = (int(row[-1]) + 1, self._size), self._far(played)
        cells = row * self._size + np.stack([played.sender, played.receiver])

        def totals(cell: Ints, seconds: Floats, kinds: int = 1) -> Floats:
            return np.asarray(np.bincount(cell, seconds, kinds * math.prod(shape)), np.float64).reshape(kinds, *shape)

        wires, posting = self._wire_seconds(played, cells, far), self._per_message[far] * count
        out, into = (totals(far * math.prod(shape) + cells[way], wires[way], 2) for way in (0, 1))
        toll = totals(cells.ravel(), np.tile(posting, 2))[0]
        if self._occupancy.any():
            toll += np.tensordot(self._occupancy, np.maximum(out, into), 1)
        pack, unpack = totals(cells[0], played.pack)[0], totals(cells[1], played.unpack)[0]
        return Loads(np.concatenate([out, into]), pack, unpack, toll, wires)

    def play(self, played: Played) -> float:
        """Launches each round, and ends the step before it. Returns when the last message arrives."""
        starts = np.flatnonzero(changes(played.round))
        blocks = changes(np.arange(len(starts)) * self._size // _CELLS_AT_ONCE, starts // MESSAGES_AT_ONCE)
        return max((self._play(played[a:b]) for a, b in pairwise([*starts[blocks], len(played)])), default=0.0)

    def _play(self, played: Played) -> float:
        opens, ends = changes(played.round), np.stack([played.sender, played.receiver])
        row, groups = np.cumsum(opens) - 1, self.recorder.groups_of(played.round[opens])
        loads, far = self.loads(played, row), self._far(played)
        cells, ports = row * self._size + ends, (far + np.array([[0], [2]])) * self._size + ends
        active, waits = np.zeros((2, *loads.pack.shape), dtype=bool)
        active.ravel()[cells] = waits.ravel()[cells[np.stack([played.sender_waits, played.receiver_waits])]] = True
        local, is_shared = self._share * active, self._pace[far] == 0
        self.work[:THREAD] += loads.ports.sum(axis=1)
        self.work[THREAD] += (loads.pack + loads.unpack + loads.toll + local).sum(axis=0)

        packing, (ready, done), clock = np.empty_like(local), np.empty((2, len(played))), self._clock
        for number, (first, stop) in enumerate(pairwise([*np.flatnonzero(opens).tolist(), len(played)])):
            who, these = active[number], slice(first, stop)
            sender, receiver = ends[:, these]
            if self._depth == 1:
                self._end_steps(who)
            listening = self._unpacked[receiver]
            self._end_steps(waits[number])
            if not self._pace.all():  # through shared memory, a sender packs only once the receiver's slot is free
                np.maximum.at(clock, sender[is_shared[these]], listening[is_shared[these]])
            packing[number] = clock
            clock += loads.pack[number]
            posted = np.maximum(clock[sender], listening)
            clock += local[number]
            ready[these], done[these] = self._move(posted, ports[:, these], loads.wires[:, these], far[these])
            self._end_steps(who)
            self._start_steps(who, groups[number], loads.toll[number], loads.unpack[number])
            for end in (sender, receiver):
                np.maximum.at(self._arrival, end, done[these])

        everyone, copying = np.arange(self._size), packing + loads.pack
        self.recorder.add(PACKING, groups[:, None], everyone, packing, copying, loads.pack)
        self.recorder.add(COPYING, groups[:, None], everyone, copying, copying + local, local)
        for way, track in enumerate((SENDING, RECEIVING)):
            start, end = np.full(local.size, np.inf), np.zeros(local.size)
            np.minimum.at(start, cells[way], ready)
            np.maximum.at(end, cells[way], done)
            busy = np.maximum(loads.ports[2 * way : 2 * way + 2].max(axis=0), 1e-12).ravel() * (start < np.inf)
            self.recorder.add(track, groups[:, None], everyone, start, end, busy)
        self.recorder.add_messages(played)
        self._record_unpacks()
        return float(done.max())

    def skip(self, who: Bools, seconds: float) -> None:
        """Moves some processes on in time."""
        self._times[:, who] += seconds

    def finish(self, last: Floats, least: Floats | None = None, notes: tuple[str, ...] = ()) -> Simulation:
        """Ends every process with `last` seconds of copies, and no sooner than `least`."""
        everyone, last = np.arange(self._size), last + self._left_over
        self._end_steps(self._pending)
        self._record_unpacks()
        self.recorder.add(COPYING, ints(-1), everyone, self._clock, self._clock + last, last)
        self._clock += last
        self.work[THREAD] += last
        finish = self._clock if least is None else np.maximum(self._clock, least)
        timeline = self.recorder.timeline(self.processes, self.topology.per_run / 2, notes)
        return Simulation(float(finish.max(initial=0)) + self.topology.per_run, finish, self.work, timeline)

    def _far(self, played: Played) -> Ints:
        return ints(self._node[played.sender] != self._node[played.receiver])

    def _wire_seconds(self, played: Played, cells: Ints, far: Ints) -> Floats:
        """A port with few peer nodes in a round is slower. `cells` numbers each end's round and process."""
        pace, limit, rows = np.tile(self._pace[far], (2, 1)), self.topology.peer_bandwidth, np.flatnonzero(far)
        for way, peer in enumerate((played.receiver, played.sender) if limit and len(rows) and self._pace[1] else ()):
            cell = cells[way, rows]
            peer_nodes = np.bincount(cell[distinct(cell, self._node[peer[rows]])[1]])
            pace[way, rows] = np.maximum(self._pace[1], 1 / (peer_nodes[cell] * limit))
        return played.nbytes * pace

    def _start_steps(self, who: Bools, group: int, toll: Floats, unpack: Floats) -> None:
        self._pending |= who
        for mine, new in ((self._group, group), (self._toll, toll), (self._unpack, unpack), (self._arrival, 0.0)):
            np.copyto(mine, new, where=who)

    def _end_steps(self, chosen: Bools) -> None:
        if len(who := (chosen & self._pending).nonzero()[0]):
            start, unpack = np.maximum(self._clock[who] + self._toll[who], self._arrival[who]), self._unpack[who]
            self._clock[who] = self._unpacked[who] = end = start + unpack
            self._pending[who] = False
            self._unpacks.append((self._group[who], who, start, end, unpack))

    def _record_unpacks(self) -> None:
        if self._unpacks:
            self.recorder.add(UNPACKING, *map(np.concatenate, zip(*self._unpacks, strict=True)))
            self._unpacks.clear()

    def _move(self, posted: Floats, ports: Ints, wires: Floats, far: Ints) -> tuple[Floats, Floats]:
        """When each message of a round is ready, and when it arrives."""
        ready = np.maximum(posted, np.maximum(self._free[ports[0]], self._free[ports[1]]))
        order = ready.argsort(kind="stable")
        in_order, done = ready[order], np.empty_like(ready)
        sent, received = (_serve(self._free, ports[way][order], in_order, wires[way][order]) for way in (0, 1))
        done[order] = np.maximum(sent, received)
        return ready, done + self._latency[far]
