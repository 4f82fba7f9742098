"""Lists one process's messages round by round, and places them in its arena."""

from dataclasses import dataclass

import numpy as np

from affinec.errors import FormatError
from affinec.geometry.columns import (
    Bools,
    Ints,
    bounds_of,
    ceildiv,
    changes,
    distinct,
    expand,
    max_by,
    offsets_within,
    order_by,
)
from affinec.schedule.expand.members import alignment_order
from affinec.schedule.expand.messages import Messages, Payload
from affinec.schedule.expand.process import RECEIVE, SEND, ProcessSchedule, round_staging_bytes, staging_for
from affinec.schedule.links import padded


@dataclass(frozen=True, eq=False)
class Steps:
    """A *step* is a round in which this process sends or receives. Columns by message have the sends first."""

    rounds: Ints  # by step; a round whose messages go as fragments has several
    waits: Bools  # by step: it passes on what the step before may bring, so it cannot be packed ahead
    messages: tuple[Messages, Messages]  # by direction
    direction: Ints
    peer: Ints
    step: Ints
    nbytes: Ints

    def __len__(self) -> int:
        return len(self.rounds)

    def of(self, direction: int) -> slice:
        """The rows of one direction."""
        sends = len(self.messages[SEND])
        return slice(0, sends) if direction == SEND else slice(sends, None)


def steps_of(mine: ProcessSchedule, fragmented: Bools | None = None, fragment: int = 0) -> Steps:
    """The large messages of the links that are `fragmented` go as fragments, in steps of their own within their round.

    `fragment` is their size, a multiple of 16. Both ends of a link must be given the same. Addends are never
    fragmented: those of one sum must arrive in one step.
    """
    schedule = mine.schedule
    sends, receives = (payload.messages() for payload in mine.payloads)
    per_round = 1
    if fragmented is not None and not schedule.routes.is_addend.any():
        # Two fragments are under way at once, and they must fit where one message would.
        size = schedule.links.size
        most = np.where(fragmented & (size >= 2 * fragment), fragment, size)
        per_round = int(ceildiv(size.max(initial=1), fragment))
        sends, receives = (
            _fragments(payload, messages, most, per_round)
            for payload, messages in zip(mine.payloads, (sends, receives), strict=True)
        )
    both = Messages.concatenate([sends, receives])
    step, firsts = distinct(both.round)
    rounds = both.round[firsts] // per_round

    payload = mine.payloads[SEND]
    forwarded = bounds_of(payload.routes.is_forward[payload.segments.route])
    forwards = np.zeros(len(rounds), dtype=bool)
    forwards[step[: len(sends)][forwarded[sends.last + 1] > forwarded[sends.first]]] = True
    wave = rounds // schedule.rounds_per_wave
    waits = forwards & (np.diff(wave, prepend=wave[:1]) >= schedule.lag)
    direction = np.repeat([SEND, RECEIVE], [len(sends), len(receives)])
    return Steps(rounds, waits, (sends, receives), direction, both.peer, step, both.end - both.begin)


def _fragments(payload: Payload, messages: Messages, most: Ints, per_round: int) -> Messages:
    """Cuts messages to `most[link]` bytes. Each round becomes `per_round` rounds, over which its parts spread."""
    counts = ceildiv(messages.end - messages.begin, most[messages.link])
    row, index = expand(counts)
    whole = messages[row]
    begin = whole.begin + index * most[whole.link]
    end = np.minimum(begin + most[whole.link], whole.end)
    rounds = whole.round * per_round + index * per_round // counts[row]
    return payload.ranges(whole.link, whole.peer, rounds, begin, end)


def lay_out_arena(mine: ProcessSchedule, steps: Steps, staged: Bools, reserved: bool) -> tuple[Ints, int]:
    """The offset of each staged message, and the arena's size. Two steps in a row never share a byte.

    With `reserved`, no peer has less than the schedule sets aside for it.
    """
    schedule = mine.schedule
    first = changes(steps.direction, steps.peer)
    link, links = np.cumsum(first) - 1, int(first.sum())
    room = padded(steps.nbytes) * staged
    slot = max_by(link, room, links)
    if reserved:
        slot = np.maximum(slot, np.concatenate(mine.slots))
    arenas = slot * np.minimum(np.bincount(link, minlength=links), schedule.depth)
    total = int(arenas.sum())

    if total <= schedule.budget.total_bytes:
        # Each link has slots of its own, one for each round in flight.
        order, base = order_by(alignment_order(slot)), np.zeros_like(slot)
        base[order] = bounds_of(arenas[order])[:-1]
        ordinal = offsets_within(np.ones_like(link), first)
        return base[link] + ordinal % schedule.depth * slot[link], total

    # Otherwise all links share the arena, in which each round in flight has an equal part.
    order, offset = order_by(steps.step, alignment_order(room)), np.zeros_like(room)
    offset[order] = offsets_within(room[order], changes(steps.step[order]))
    if (offset + room).max() > round_staging_bytes(schedule):
        raise FormatError(f"a round of process {mine.process} does not fit the program's own staging budget")
    return offset + steps.step % schedule.depth * round_staging_bytes(schedule), staging_for(schedule, total)
