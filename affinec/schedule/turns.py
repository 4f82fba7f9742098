"""Lists one process's messages round by round, and places them in its arena."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from affinec.geometry.columns import Bools, Ints, bounds_of, changes, max_by, offsets_within, order_by
from affinec.ir.schedule import FORWARD
from affinec.schedule.items import oddness
from affinec.schedule.links import padded
from affinec.schedule.messages import Messages
from affinec.schedule.process import RECEIVE, SEND, ProcessSchedule, bank_bytes, staging_for


@dataclass(frozen=True, eq=False)
class Turns:
    """A *turn* is a round in which this process sends or receives. Columns by message have the sends first."""

    rounds: Ints  # by turn
    waits: Bools  # by turn: it passes on what the turn before may bring, so it cannot be packed ahead
    messages: tuple[Messages, Messages]  # by direction
    direction: Ints
    peer: Ints
    turn: Ints
    nbytes: Ints

    def __len__(self) -> int:
        return len(self.rounds)

    def of(self, direction: int) -> slice:
        """The rows of one direction."""
        sends = len(self.messages[SEND])
        return slice(0, sends) if direction == SEND else slice(sends, None)


def turns_of(mine: ProcessSchedule) -> Turns:
    schedule = mine.schedule
    sends, receives = (mailbox.messages() for mailbox in mine.mailboxes)
    both = Messages.concatenate([sends, receives])
    rounds, turn = np.unique(both.round, return_inverse=True)

    outbox = mine.mailboxes[SEND]
    forwarded = bounds_of(outbox.legs.kind[outbox.spans.leg] == FORWARD)
    forwards = np.zeros(len(rounds), dtype=bool)
    forwards[turn[: len(sends)][forwarded[sends.last + 1] > forwarded[sends.first]]] = True
    phase = rounds // schedule.rounds_per_phase
    waits = forwards & (np.diff(phase, prepend=phase[:1]) >= schedule.lag)
    direction = np.repeat([SEND, RECEIVE], [len(sends), len(receives)])
    return Turns(rounds, waits, (sends, receives), direction, both.peer, turn, both.end - both.begin)


def lay_out_arena(mine: ProcessSchedule, turns: Turns, staged: Bools, reserved: bool) -> tuple[Ints, int]:
    """The offset of each staged message, and the arena's size. Two turns in a row never share a byte.

    With `reserved`, no peer has less than the schedule sets aside for it.
    """
    schedule = mine.schedule
    first = changes(turns.direction, turns.peer)
    link, links = np.cumsum(first) - 1, int(first.sum())
    room = padded(turns.nbytes) * staged
    slot = max_by(link, room, links)
    if reserved:
        slot = np.maximum(slot, np.concatenate(mine.slots))
    arenas = slot * np.minimum(np.bincount(link, minlength=links), schedule.depth)
    total = int(arenas.sum())

    if total <= schedule.budget.total_bytes:
        order, base = order_by(oddness(slot)), np.zeros_like(slot)
        base[order] = bounds_of(arenas[order])[:-1]
        ordinal = offsets_within(np.ones_like(link), first)
        return base[link] + ordinal % schedule.depth * slot[link], total

    order, offset = order_by(turns.turn, oddness(room)), np.zeros_like(room)
    offset[order] = offsets_within(room[order], changes(turns.turn[order]))
    return offset + turns.turn % schedule.depth * bank_bytes(schedule), staging_for(schedule, total)
