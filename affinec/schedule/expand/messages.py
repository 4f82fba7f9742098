"""The messages that one process sends, or receives, and what each is made of."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.blocks import run_lengths
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, changes, expand, ints, order_by, sum_by
from affinec.ir.layout import LOCAL
from affinec.ir.schedule import Columns, Routes, Schedule
from affinec.schedule.expand.line import ElementLine, MemberChunks
from affinec.schedule.expand.members import alignment_order

MAX_ROWS = 1 << 26
_SAMPLES = 12  # of a link's messages, which are looked at before all are


def check_rows(count: float, what: str, limit: int = MAX_ROWS) -> None:
    if count > limit:
        raise LimitError(
            f"one process has {count:,.0f} {what}, past the limit of {limit:,}", help="give a larger staging budget"
        )


@dataclass(frozen=True, eq=False)
class Slices(Columns):
    """The places on a process's line from `start` to `stop`, which a route moves in a wave."""

    route: Ints
    wave: Ints
    start: Ints
    stop: Ints


def slices_of(routes: Routes, line: ElementLine, in_target: Bools | bool) -> Slices:
    """Every slice of every route. `in_target` is the side that each route uses."""
    check_rows(routes.slices.sum(dtype=np.float64), "slices")
    route, index = expand(routes.slices)
    start = routes.start[route] + index * routes.slice_size[route]
    stop = np.minimum(start + routes.slice_size[route], routes.stop[route])
    origin = line.start_of_flow(in_target, routes.flow)[route]
    return Slices(route, routes.wave[route] + index, origin + start, origin + stop)


@dataclass(frozen=True, eq=False)
class MessageChunks(MemberChunks):
    """What messages have of members. Each one's `row` is its message."""

    route: Ints
    wire: Ints  # the storage in which it travels
    width: Ints  # of an element in that
    position: Ints  # of its first element in the message, in bytes


@dataclass(frozen=True, eq=False)
class Messages(Columns):
    """Each is a range of the bytes of a `Payload`, from within segment `first` to within segment `last`."""

    link: Ints
    peer: Ints
    round: Ints
    begin: Ints
    end: Ints
    first: Ints
    last: Ints


class Payload:
    """One direction of one process.

    A *segment* is a part of a slice: some whole members of one alignment, or a part of one member. The segments are
    laid end to end, peer after peer and wave after wave. A *stream* is the part of one peer and wave. Messages are
    numbered in that order, and are computed only when asked for.
    """

    def __init__(self, schedule: Schedule, line: ElementLine, routes: Routes, sending: bool) -> None:
        self.schedule, self.line, self.routes, self.sending = schedule, line, routes, sending
        slices = slices_of(routes, line, routes.is_forward if sending else True)
        rows, start, stop, size = line.cut(slices.start, slices.stop)
        segments = replace(slices[rows], start=start, stop=stop)
        peer, wire = routes.receiver if sending else routes.sender, routes.wire(schedule.flows)
        width = schedule.widths[wire][segments.route]
        # Chunks whose bytes are a multiple of 16 go first, then of 8, and so on.
        # Then no element needs padding, and none straddles two messages.
        order = order_by(peer[segments.route], segments.wave, alignment_order(size * width))
        self.segments = segments = segments[order]
        self.wire, self.width = wire[segments.route], width[order]
        self.bounds = bounds_of((segments.stop - segments.start) * self.width)

        self._opens = changes(peer[segments.route], segments.wave)
        heads = np.flatnonzero(self._opens)
        route = segments.route[heads]
        self._edges = np.append(self.bounds[heads], self.bounds[-1])
        self._peer, self._wave = peer[route], segments.wave[heads]
        self._link = schedule.link_of(routes.sender[route], routes.receiver[route])
        self._size = schedule.links.size[self._link]
        self._numbers = bounds_of(ceildiv(np.diff(self._edges), self._size))

    def __len__(self) -> int:
        return int(self._numbers[-1])

    def numbers_of(self, peer: int) -> range:
        """The numbers of the messages to or from one peer."""
        return range(*self._numbers[np.searchsorted(self._peer, [peer, peer + 1])].tolist())

    def messages(self, numbers: Ints | None = None) -> Messages:
        """The messages of these numbers, or all."""
        if not len(self):
            return Messages.concatenate([])
        if numbers is None:
            check_rows(len(self), "messages")
            numbers = np.arange(len(self))
        stream = np.searchsorted(self._numbers, numbers, side="right") - 1
        index, link = numbers - self._numbers[stream], self._link[stream]
        begin = self._edges[stream] + index * self._size[stream]
        end = np.minimum(begin + self._size[stream], self._edges[stream + 1])
        rounds = self.schedule.round_of(link, self._wave[stream], index)
        return self.ranges(link, self._peer[stream], rounds, begin, end)

    def ranges(self, link: Ints, peer: Ints, rounds: Ints, begin: Ints, end: Ints) -> Messages:
        first, last = np.searchsorted(self.bounds, begin, side="right") - 1, np.searchsorted(self.bounds, end) - 1
        return Messages(link, peer, rounds, begin, end, first, last)

    def _place_at(self, segment: Ints, position: Ints) -> Ints:
        """The place on the line that a segment has at a byte of the payload."""
        return self.segments.start[segment] + (position - self.bounds[segment]) // self.width[segment]

    def _parts(self, messages: Messages) -> tuple[Ints, Ints, Ints, Ints]:
        """The parts of segments that make up messages: each one's message and segment, and its places on the line."""
        message, segment = expand(messages.last - messages.first + 1)
        segment += messages.first[message]
        begin = np.maximum(self.bounds[segment], messages.begin[message])
        end = np.minimum(self.bounds[segment + 1], messages.end[message])
        return message, segment, self._place_at(segment, begin), self._place_at(segment, end)

    def elements(self, messages: Messages) -> Ints:
        end = self._element_origins[messages.last] + self._place_at(messages.last, messages.end)
        return end - self._element_origins[messages.first] - self._place_at(messages.first, messages.begin)

    def count_chunks(self, messages: Messages) -> Ints:
        message, _, start, stop = self._parts(messages)
        return sum_by(message, self.line.count(start, stop), len(messages))

    def chunks(self, messages: Messages, may_repeat: Bools | None = None) -> MessageChunks:
        """One chunk for each member that a message touches, in order.

        With `may_repeat`, which is by series, they are in any order, and one may stand for many members of such a
        series. An addend that is received never does.
        """
        if not len(messages):  # most processes only send, or only receive
            return MessageChunks.concatenate([])
        message, segment, start, stop = self._parts(messages)
        route = self.segments.route[segment]
        if may_repeat is None:
            chunks = self.line.chunks(start, stop)
        else:
            chunks = self.line.repeating_chunks(start, stop)
            alone = ~may_repeat[self.line.series.split(chunks.member)[0]]
            chunks = self.line.unrolled(chunks, alone | self._is_added[route[chunks.row]])
        part, width = chunks.row, self.width[segment]
        position = self.bounds[segment] + (start - self.segments.start[segment]) * width - messages.begin[message]
        widths = width[part]
        return MessageChunks(
            **chunks.columns() | {"row": message[part]},
            route=route[part],
            wire=self.wire[segment][part],
            width=widths,
            position=position[part] + chunks.distance * widths,
        )

    def first_address(self, messages: Messages) -> tuple[Ints, Ints]:
        """The buffer that each message's first element is in, and where in it."""
        return self.line.series.address_of(*self.line.member_at(self._place_at(messages.first, messages.begin)))

    def _ends_fit(self, messages: Messages) -> tuple[Bools, Ints, Ints]:
        """Whether each message's ends are as far apart in one buffer as on the wire, and then `first_address`."""
        segment = np.concatenate([messages.first, messages.last])
        place = self._place_at(segment, np.concatenate([messages.begin, messages.end - 1]))
        buffer, address = (each.reshape(2, -1) for each in self.line.series.address_of(*self.line.member_at(place)))
        shift = address - (self._element_origins[segment] + place).reshape(2, -1)
        return (buffer[0] == buffer[1]) & (shift[0] == shift[1]), buffer[0], address[0]

    def direct(self, messages: Messages) -> Bools:
        """Whether each whole message is one contiguous run of one buffer, stored as it travels."""
        direct, buffer, first = self._ends_fit(messages)  # they rule out most, and only the others' chunks are listed
        rows = np.flatnonzero(direct)
        if len(rows):
            chunks, series = self.chunks(messages[rows]), self.line.series
            row, own = rows[chunks.row], series.split(chunks.member)[0]
            as_stored = (series.storage[own] == chunks.wire) & ~self._is_added[chunks.route]
            unbroken = chunks.start % self._runs[own] + chunks.stop - chunks.start <= self._runs[own]
            in_buffer, address = series.address_of(chunks.member, chunks.start)
            follows = (in_buffer == buffer[row]) & (address - first[row] == chunks.position // chunks.width)
            direct[row[~(as_stored & unbroken & follows)]] = False
        return direct

    def largest_staged(self, peers: Ints) -> Ints:
        """For each of all the peers, which ascend, the bytes of its largest message that is not direct."""
        if not len(peers):
            return ints([])
        # Most links have a message of full size among any few, whose very ends show that it is staged.
        first, end = self._numbers[self._peer.searchsorted([peers, peers + 1])]
        few = self.messages((first[:, None] + np.outer(end - first, np.arange(_SAMPLES)) // _SAMPLES).ravel())
        largest = ((few.end - few.begin) * ~self._ends_fit(few)[0]).reshape(-1, _SAMPLES).max(axis=1)
        may_be_larger = largest[peers.searchsorted(self._peer)] < np.minimum(self._size, np.diff(self._edges))
        if may_be_larger.any():
            suspects = self._suspects(may_be_larger)
            messages = self.messages(suspects[changes(suspects)])
            staged = (messages.end - messages.begin) * ~self.direct(messages)
            np.maximum.at(largest, peers.searchsorted(messages.peer), staged)
        return largest

    def _suspects(self, streams: Bools) -> Ints:
        """The numbers of some messages, among which is the largest staged one of each chosen stream.

        Messages may be too many to list, so three are taken for each member of a segment: the one in which it begins,
        and those in which its second and third contiguous runs begin. That is enough, because runs and messages are
        both evenly spaced. If two runs in a row begin just where a message does, so do all later ones.
        """
        stream = np.cumsum(self._opens) - 1
        chosen = np.flatnonzero(streams[stream])
        chunks = self.line.chunks(self.segments.start[chosen], self.segments.stop[chosen])
        segment, runs = chosen[chunks.row], self._runs[self.line.series.split(chunks.member)[0]]
        stream, second_run = stream[segment], runs - chunks.start % runs
        elements = np.stack([np.zeros_like(second_run), second_run, second_run + runs])
        into = (chunks.distance + np.minimum(elements, chunks.stop - chunks.start - 1)) * self.width[segment]
        numbers = self._numbers[stream] + (self.bounds[segment] + into - self._edges[stream]) // self._size[stream]
        return numbers.T.reshape(-1)

    @cached_property
    def _element_origins(self) -> Ints:
        """By segment: what turns the place of an element on the line into its number in the payload."""
        return bounds_of(self.segments.stop - self.segments.start)[:-1] - self.segments.start

    @cached_property
    def _runs(self) -> Ints:
        """By series, the elements of each contiguous run of a member."""
        return run_lengths(self.line.series.blocks, LOCAL)

    @cached_property
    def _is_added(self) -> Bools:
        """By route: whether this process adds up what it brings."""
        return self.routes.is_addend & (not self.sending)
