"""The schedule of one process, expanded from the whole transfer's when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple, overload

import numpy as np

from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, changes, distinct, expand, ints, max_by, sum_by
from affinec.ir.schedule import ProcessPairs, Routes, Schedule
from affinec.schedule.expand.line import ElementLine
from affinec.schedule.expand.members import Members, Series, SeriesTable
from affinec.schedule.expand.messages import MAX_ROWS, Payload, check_rows
from affinec.schedule.links import Traffic, fitted, padded, traffic_of

SEND, RECEIVE = 0, 1

_EXAMINED_COPIES = 2_000_000
_ROUNDS_AT_ONCE = 4096


class ScheduledRound(NamedTuple):
    """One side of one message."""

    nbytes: int
    elements: int
    chunks: int  # the strided copies, or parts of them, that it carries
    direct: bool  # whether this side is one contiguous run of one buffer, and needs no staging


class _PeerMessages(Sequence[ScheduledRound]):
    """The messages to or from one peer, in order."""

    def __init__(self, owner: ProcessSchedule, direction: int, peer: int, count: int) -> None:
        self._owner, self._direction, self._peer, self._count = owner, direction, peer, count

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> ScheduledRound: ...
    @overload
    def __getitem__(self, index: slice) -> list[ScheduledRound]: ...
    def __getitem__(self, index: int | slice) -> ScheduledRound | list[ScheduledRound]:
        payload = self._owner.payloads[self._direction]
        numbers = payload.numbers_of(self._peer)[index]
        messages = payload.messages(ints(numbers).reshape(-1))
        columns = messages.end - messages.begin, payload.elements(messages), payload.count_chunks(messages)
        rounds = list(map(ScheduledRound, *(column.tolist() for column in (*columns, payload.direct(messages)))))
        return rounds if isinstance(index, slice) else rounds[0]

    def __iter__(self) -> Iterator[ScheduledRound]:
        for start in range(0, self._count, _ROUNDS_AT_ONCE):
            yield from self[start : start + _ROUNDS_AT_ONCE]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(other) == len(self) and list(other) == list(self)

    def __repr__(self) -> str:
        return repr(self[:4]).removesuffix("]") + (f", ... {self._count} in all]" if self._count > 4 else "]")


class _ByProcess:
    """Finds the rows of a table that a process sends, or receives."""

    def __init__(self, table: ProcessPairs, size: int) -> None:
        ends = table.sender, table.receiver
        # NumPy sorts 16-bit keys in linear time.
        self._order = [np.argsort(end.astype(np.uint16 if size < 1 << 16 else np.int64), kind="stable") for end in ends]
        self._bounds = [bounds_of(np.bincount(end, minlength=size)) for end in ends]

    def rows(self, direction: int, process: int) -> Ints:
        bounds = self._bounds[direction][process : process + 2]
        return self._order[direction][bounds[0] : bounds[1]] if len(bounds) == 2 else ints([])


class Overview:
    """What is known of all processes without expanding any."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self._size = len(schedule.local_copy_bytes)

    @cached_property
    def traffic(self) -> Traffic:
        return traffic_of(self.schedule.routes, self.schedule)

    @cached_property
    def link(self) -> Ints:
        """The link of each row of `traffic`."""
        return np.cumsum(changes(self.traffic.sender, self.traffic.receiver)) - 1

    @cached_property
    def link_bytes(self) -> Ints:
        traffic = self.traffic
        return sum_by(self.link, traffic.nbytes * (traffic.stop - traffic.start), len(self.schedule.links))

    @cached_property
    def wave_messages(self) -> Ints:
        """The messages a wave, for each row of `traffic`."""
        return ceildiv(self.traffic.nbytes, self.schedule.links.size[self.link])

    @cached_property
    def link_messages(self) -> Ints:
        waves = self.traffic.stop - self.traffic.start
        return sum_by(self.link, self.wave_messages * waves, len(self.schedule.links))

    @cached_property
    def examined(self) -> bool:
        """Whether arenas are cut down to the messages that need them. A larger transfer gives every link its slot,
        so that each process's staging is known without listing its copies."""
        schedule, routes = self.schedule, self.schedule.routes
        copies = np.zeros(len(schedule.flows))
        for placed, flow_of in zip(schedule.batches, schedule.flow_of, strict=True):
            np.add.at(copies, flow_of, len(placed.batch.tensors))
        share = routes.elements / schedule.flows.elements[routes.flow]
        return bool((copies[routes.flow] * share + routes.slices - 1).sum() <= _EXAMINED_COPIES)

    @cached_property
    def series_table(self) -> SeriesTable:
        return SeriesTable(self.schedule)

    @cached_property
    def routes_by(self) -> _ByProcess:
        return _ByProcess(self.schedule.routes, self._size)

    @cached_property
    def links_by(self) -> _ByProcess:
        return _ByProcess(self.schedule.links, self._size)

    @cached_property
    def traffic_by(self) -> _ByProcess:
        return _ByProcess(self.traffic, self._size)


class ProcessSchedule:
    """What one process sends, receives and copies. Every figure is computed when it is first read."""

    def __init__(self, overview: Overview, process: int) -> None:
        self.process = process
        self.overview = overview
        self.schedule = overview.schedule

    def __repr__(self) -> str:
        return (
            f"<ProcessSchedule {self.process}: sends {self.sent_bytes}, receives {self.received_bytes} and copies "
            f"{self.local_copy_bytes} bytes in {self.rounds} rounds>"
        )

    @cached_property
    def sends(self) -> dict[int, Sequence[ScheduledRound]]:
        return self._by_peer(SEND)

    @cached_property
    def receives(self) -> dict[int, Sequence[ScheduledRound]]:
        return self._by_peer(RECEIVE)

    @cached_property
    def send_arena_bytes(self) -> dict[int, int]:
        return dict(zip(self.peers(SEND).tolist(), self.arenas[SEND].tolist(), strict=True))

    @cached_property
    def receive_arena_bytes(self) -> dict[int, int]:
        return dict(zip(self.peers(RECEIVE).tolist(), self.arenas[RECEIVE].tolist(), strict=True))

    @property
    def staging_bytes(self) -> int:
        """The sum of the arenas; or, where that is past the budget and all peers share one arena, its size."""
        return staging_for(self.schedule, sum(int(arena.sum()) for arena in self.arenas))

    @property
    def sent_bytes(self) -> int:
        return int(self.overview.link_bytes[self.links[SEND]].sum())

    @property
    def received_bytes(self) -> int:
        return int(self.overview.link_bytes[self.links[RECEIVE]].sum())

    @property
    def local_copy_bytes(self) -> int:
        return int(self.schedule.local_copy_bytes[self.process : self.process + 1].sum())

    @cached_property
    def rounds(self) -> int:
        """The rounds in which it sends or receives."""
        return self.count_rounds(MAX_ROWS)

    def count_rounds(self, limit: int) -> int:
        """`rounds`, if that takes a list of no more than `limit` messages."""
        overview, traffic, links = self.overview, self.overview.traffic, self.schedule.links
        rows = np.concatenate([overview.traffic_by.rows(direction, self.process) for direction in (SEND, RECEIVE)])
        # Between two edges all waves are alike, so one is looked at.
        edges, per_wave = np.union1d(traffic.start[rows], traffic.stop[rows]), self.schedule.rounds_per_wave
        first, stop = edges.searchsorted([traffic.start[rows], traffic.stop[rows]])
        row, stretch = expand(stop - first)
        stretch += first[row]
        link, messages = overview.link[rows[row]], overview.wave_messages[rows[row]]
        # Links of one period never meet if their first rounds differ. A *lane* has those of a stretch that may.
        period = int(links.period[link[0]]) if len(np.unique(links.period[link])) == 1 else 1
        lane, examples = distinct(stretch, links.first_round[link] % period)
        counts = max_by(lane, messages, len(examples))
        unsure = (counts * period < per_wave) & (np.bincount(lane) > 1)
        check_rows((messages * unsure[lane]).sum(dtype=np.float64), "messages", limit)
        row, index = expand(messages * unsure[lane])
        used = np.sort(self.schedule.round_of(link[row], lane[row], index))
        counts = np.where(unsure, np.bincount(used[changes(used)] // per_wave, minlength=len(counts)), counts)
        return int(counts @ np.diff(edges)[stretch[examples]])

    # The rest is for the runtime and the analyses, and is no part of the public interface.

    @cached_property
    def links(self) -> tuple[Ints, Ints]:
        """By direction, its links by rising peer."""
        return self.overview.links_by.rows(SEND, self.process), self.overview.links_by.rows(RECEIVE, self.process)

    def peers(self, direction: int) -> Ints:
        return (self.schedule.links.receiver, self.schedule.links.sender)[direction][self.links[direction]]

    def routes(self, direction: int) -> Routes:
        """Its routes in one direction, local ones too."""
        return self.schedule.routes[self.overview.routes_by.rows(direction, self.process)]

    @cached_property
    def series(self) -> Series:
        return self.overview.series_table.series_of(self.process)

    @cached_property
    def is_computed(self) -> Bools:
        """By series."""
        return np.array([storage.computed for storage in self.schedule.storages], dtype=bool)[self.series.storage]

    @cached_property
    def members(self) -> Members:
        """All of them, by number. They may be millions, so a plain transfer never asks."""
        return self.series.members(np.arange(self.series.bounds[-1]))

    @cached_property
    def line(self) -> ElementLine:
        return ElementLine(self.series)

    @cached_property
    def payloads(self) -> tuple[Payload, ...]:
        routes = self.schedule.routes
        rows = (self.overview.routes_by.rows(direction, self.process) for direction in (SEND, RECEIVE))
        sent, received = (routes[each[routes.sender[each] != routes.receiver[each]]] for each in rows)
        return Payload(self.schedule, self.line, sent, True), Payload(self.schedule, self.line, received, False)

    @cached_property
    def slots(self) -> tuple[Ints, ...]:
        """By direction and peer, the staging of one message."""
        if not self.overview.examined:
            return tuple(padded(self.schedule.links.size[links]) for links in self.links)
        return tuple(padded(self.payloads[each].largest_staged(self.peers(each))) for each in (SEND, RECEIVE))

    @cached_property
    def arenas(self) -> tuple[Ints, ...]:
        """By direction and peer, the staging of all its messages that can be in flight together."""
        in_flight = (np.minimum(self.overview.link_messages[links], self.schedule.depth) for links in self.links)
        return tuple(slots * count for slots, count in zip(self.slots, in_flight, strict=True))

    def _by_peer(self, direction: int) -> dict[int, Sequence[ScheduledRound]]:
        counts = self.overview.link_messages[self.links[direction]].tolist()
        peers = self.peers(direction).tolist()
        return {peer: _PeerMessages(self, direction, peer, count) for peer, count in zip(peers, counts, strict=True)}


def round_staging_bytes(schedule: Schedule) -> int:
    """The most that one round stages on a process whose peers share one arena."""
    total = schedule.budget.total_bytes
    return total if schedule.depth == 1 else int(fitted(total // schedule.depth))


def staging_for(schedule: Schedule, arena_bytes: int) -> int:
    return arena_bytes if arena_bytes <= schedule.budget.total_bytes else schedule.depth * round_staging_bytes(schedule)
