"""The messages that one process sends, or receives, and what each is made of."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.blocks import dense_strides, run_lengths
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, changes, expand, max_by, order_by
from affinec.ir.layout import LOCAL
from affinec.ir.schedule import ADDEND, FORWARD, Columns, Legs, Schedule
from affinec.schedule.items import Items, oddness

MAX_ROWS = 1 << 26


def check_rows(count: float, what: str, limit: int = MAX_ROWS) -> None:
    if count > limit:
        raise LimitError(
            f"one process has {count:,.0f} {what}, past the limit of {limit:,}", help="give a larger staging budget"
        )


@dataclass(frozen=True, eq=False)
class Spans(Columns):
    """The elements from `start` to `stop` of an item, moved by a leg in a phase."""

    leg: Ints
    phase: Ints
    item: Ints
    start: Ints
    stop: Ints


def spans_of(legs: Legs, items: Items, in_target: Bools) -> Spans:
    """Every slice of every leg, cut at the edges of items. `in_target` says which side each leg reads or writes."""
    check_rows(legs.slices.sum(dtype=np.float64), "slices")
    leg, wave = expand(legs.slices)
    start = legs.start[leg] + wave * legs.step[leg]
    stop = np.minimum(start + legs.step[leg], legs.stop[leg])
    rows, item, start, stop = items.locate(in_target[leg], legs.flow[leg], start, stop)
    return Spans(leg[rows], (legs.phase[leg] + wave)[rows], item, start, stop)


@dataclass(frozen=True, eq=False)
class Messages(Columns):
    """Each is a range of the line of bytes of a `Mailbox`, from within span `first` to within span `last`."""

    link: Ints
    peer: Ints
    round: Ints
    begin: Ints
    end: Ints
    first: Ints
    last: Ints


class Mailbox:
    """One direction of one process.

    The spans are laid on one line of bytes, peer after peer and phase after phase. A *stream* is the part of one peer
    and phase. Messages are numbered along the line, and are computed only when asked for.
    """

    def __init__(self, schedule: Schedule, items: Items, legs: Legs, sending: bool) -> None:
        self.schedule, self.items, self.legs, self.sending = schedule, items, legs, sending
        spans = spans_of(legs, items, legs.kind == FORWARD if sending else np.ones(len(legs), dtype=bool))
        peer, wire = legs.receiver if sending else legs.sender, legs.wire(schedule.flows)
        nbytes = (spans.stop - spans.start) * schedule.widths[wire][spans.leg]
        # Widest sizes first: then no element needs padding, and none straddles two messages.
        order = order_by(peer[spans.leg], spans.phase, oddness(nbytes))
        self.spans = spans = spans[order]
        self.wire = wire[spans.leg]
        self.width = schedule.widths[self.wire]
        self.line = bounds_of(nbytes[order])

        self._opens = changes(peer[spans.leg], spans.phase)
        heads = np.flatnonzero(self._opens)
        leg = spans.leg[heads]
        self._edges = np.append(self.line[heads], self.line[-1])
        self._peer, self._phase = peer[leg], spans.phase[heads]
        self._link = schedule.link_of(legs.sender[leg], legs.receiver[leg])
        self._size = schedule.links.size[self._link]
        self._numbers = bounds_of(ceildiv(np.diff(self._edges), self._size))

    def __len__(self) -> int:
        return int(self._numbers[-1])

    def numbers_of(self, peer: int) -> range:
        """The numbers of the messages to or from one peer."""
        return range(*self._numbers[np.searchsorted(self._peer, [peer, peer + 1])].tolist())

    def messages(self, numbers: Ints | None = None) -> Messages:
        """The messages of these numbers, or all."""
        if numbers is None:
            check_rows(len(self), "messages")
            numbers = np.arange(len(self))
        stream = np.searchsorted(self._numbers, numbers, side="right") - 1
        index, link = numbers - self._numbers[stream], self._link[stream]
        begin = self._edges[stream] + index * self._size[stream]
        end = np.minimum(begin + self._size[stream], self._edges[stream + 1])
        return self.ranges(
            link, self._peer[stream], self.schedule.round_of(link, self._phase[stream], index), begin, end
        )

    def ranges(self, link: Ints, peer: Ints, rounds: Ints, begin: Ints, end: Ints) -> Messages:
        first, last = np.searchsorted(self.line, begin, side="right") - 1, np.searchsorted(self.line, end) - 1
        return Messages(link, peer, rounds, begin, end, first, last)

    def element_at(self, span: Ints, position: Ints) -> Ints:
        """Which element of its item a span has at a position on the line."""
        return self.spans.start[span] + (position - self.line[span]) // self.width[span]

    def elements(self, messages: Messages) -> Ints:
        spans, before = self.spans, self._elements_before
        begin = before[messages.first] + self.element_at(messages.first, messages.begin) - spans.start[messages.first]
        return before[messages.last] + self.element_at(messages.last, messages.end) - spans.start[messages.last] - begin

    def chunks(self, messages: Messages) -> tuple[Ints, Ints, Ints, Ints]:
        """The parts of spans that make up messages: each one's message and span, and its range on the line."""
        message, span = expand(messages.last - messages.first + 1)
        span += messages.first[message]
        begin = np.maximum(self.line[span], messages.begin[message])
        return message, span, begin, np.minimum(self.line[span + 1], messages.end[message])

    def local_address(self, item: Ints, element: Ints) -> Ints:
        """Where in its buffer an element of an item is."""
        blocks = self.items.blocks[item]
        index = element[:, None] // dense_strides(blocks.shape) % blocks.shape
        return blocks.offset[:, LOCAL] + (index * blocks.strides[:, LOCAL]).sum(axis=1)

    def direct(self, messages: Messages) -> Bools:
        """Whether each whole message is one contiguous run of one buffer, stored as it travels."""
        first, last = messages.first, messages.last
        begin, end = self.element_at(first, messages.begin), self.element_at(last, messages.end)
        alone = first == last
        jumps, gaps = self._faults
        return (
            self._unbroken(first, begin, np.where(alone, end, self.spans.stop[first]))
            & self._unbroken(last, np.where(alone, begin, self.spans.start[last]), end)
            & (alone | ((jumps[last] == jumps[first + 1]) & (gaps[last] == gaps[first])))
        )

    def largest_staged(self, peers: Ints) -> Ints:
        """The bytes of the largest message that is not direct, for each of all the peers, which ascend.

        A span's jumps are evenly spaced. If neither its first nor its second is inside a message, none is. So only
        three messages a span need a look, however many there are.
        """
        spans, stream = self.spans, np.cumsum(self._opens) - 1
        jump = self._runs - spans.start % self._runs
        into = np.minimum(np.stack([0 * jump, jump, jump + self._runs]), spans.stop - spans.start - 1) * self.width
        numbers = self._numbers[stream] + (self.line[:-1] + into - self._edges[stream]) // self._size[stream]
        numbers = numbers.T.reshape(-1)
        messages = self.messages(numbers[changes(numbers)])
        staged = (messages.end - messages.begin) * ~self.direct(messages)
        return max_by(np.searchsorted(peers, messages.peer), staged, len(peers))

    @cached_property
    def _elements_before(self) -> Ints:
        return bounds_of(self.spans.stop - self.spans.start)

    @cached_property
    def _runs(self) -> Ints:
        return run_lengths(self.items.blocks, LOCAL)[self.spans.item]

    @cached_property
    def _as_stored(self) -> Bools:
        same = self.items.storage[self.spans.item] == self.wire
        return same if self.sending else same & (self.legs.kind < ADDEND)[self.spans.leg]

    def _unbroken(self, span: Ints, start: Ints, stop: Ints) -> Bools:
        runs = self._runs[span]
        return self._as_stored[span] & (start % runs + stop - start <= runs)

    @cached_property
    def _faults(self) -> tuple[Ints, Ints]:
        """Before each span: how many spans are broken, and how many do not go on where the one before ended."""
        spans = self.spans
        buffer = self.items.buffer[spans.item]
        pair = np.flatnonzero(buffer[1:] == buffer[:-1])
        ends = self.local_address(spans.item[pair], spans.stop[pair] - 1)
        gap = np.ones(max(len(spans) - 1, 0), dtype=bool)
        gap[pair] = self.local_address(spans.item[pair + 1], spans.start[pair + 1]) != ends + 1
        return bounds_of(~self._unbroken(np.arange(len(spans)), spans.start, spans.stop)), bounds_of(gap)
