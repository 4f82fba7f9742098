"""The order on the wire, which the program file's version fixes, worked out with no list of the members.

A process's *line* is the elements of its leading members, end to end: by side, flow, alignment, tensor and region. A
*section* is the part of one side, flow and alignment. In a section the tensors take *turns*, and in its turn a tensor
has one member of each series of its batch. With batch A of tensors 0, 1 and 3, and batch B of tensor 2:

    series      A: 4 elements, A: 8 elements, B: 20 elements
    turn        0        1        2      3
    members     4  8     4  8     20     4  8
    starts at   0        12       24     44

The turns depend only on the batches and their sizes. So the flows from all peers share a few lists of turns, and a
place on the line is found by three searches: for its section, its turn and its series.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from affinec.geometry.columns import (
    Bools,
    Ints,
    bounds_of,
    changes,
    distinct,
    distinct_runs,
    expand,
    gather_runs,
    order_by,
)
from affinec.ir.schedule import Columns
from affinec.schedule.expand.members import Series, alignment_order, flow_key

_LEAST_REPEATS = 2
"""A range is listed member by member unless it has this many for each series of its section."""


@dataclass(frozen=True, eq=False)
class MemberChunks(Columns):
    """The elements from `start` to `stop` of a member, and of those that follow it in its series: `count` in all."""

    row: Ints  # of the range that they were cut from
    member: Ints
    count: Ints
    start: Ints
    stop: Ints
    distance: Ints  # from the start of that range to the first of the elements


def _interval_of(bounds: Ints, position: Ints) -> Ints:
    return bounds.searchsorted(position, "right") - 1


def _bounds_at(opens: Bools) -> Ints:
    return np.append(np.flatnonzero(opens), len(opens))


class _Turns(NamedTuple):
    """The lists of turns, end to end, and how series use them. A *group* is the series of one batch in a section."""

    # By leading series:
    section: Ints
    group: Ints
    first_entry: Ints  # where in `turn_of_member` the turns of its tensors are
    # By section:
    first_group: Ints
    first_turn: Ints
    # By turn:
    nth_group: Ints  # of its section
    nth_tensor: Ints  # of its batch
    example: Ints  # its group in the first section that has this list

    turn_of_member: Ints  # the turns of each example group's tensors, group after group


def _turns_of(series: Series, leaders: Ints, opens_section: Bools) -> _Turns:
    """In the module's example A's series are group 0, and B's is group 1. Then:

    nth_group       0 0 1 0    by turn
    nth_tensor      0 1 0 2    by turn
    turn_of_member  0 1 3 2    A's three tensors, then B's one
    first_entry     0 0 3      by series
    """
    # Sections whose groups have the same batches and sizes share a list of turns. The first of them is its example.
    opens_group = opens_section | changes(series.batch[leaders])
    groups = _bounds_at(opens_group)
    heads, first_group = leaders[groups[:-1]], _bounds_at(opens_section[opens_group])
    elements = np.diff(bounds_of(series.sizes[leaders])[groups])
    list_of, examples = distinct_runs(first_group, distinct(series.batch[heads], elements, np.diff(groups))[0])

    # In each list, the tensors of all its groups take turns by their numbers.
    owner, example_groups = gather_runs(first_group, examples)
    counts = series.count[heads[example_groups]]
    row, index = expand(counts)
    order = order_by(owner[row], series.instances.tensor[series.first_instance[heads[example_groups]][row] + index])
    turn_of_member = np.empty_like(order)
    turn_of_member[order] = np.arange(len(order))

    section, group = np.cumsum(opens_section) - 1, np.cumsum(opens_group) - 1
    first_entry, first_of_list = bounds_of(counts), np.searchsorted(owner, list_of)
    return _Turns(
        section=section,
        group=group,
        first_entry=first_entry[first_of_list[section] + group - first_group[section]],
        first_group=first_group[:-1],
        first_turn=first_entry[first_of_list],
        nth_group=(example_groups - first_group[examples][owner])[row[order]],
        nth_tensor=index[order],
        example=example_groups[row[order]],
        turn_of_member=turn_of_member,
    )


class _Ruler:
    """Measures the line, given the length of one member of each leading series."""

    def __init__(self, turns: _Turns, lengths: Ints, counts: Ints) -> None:
        self._turns, self._series = turns, bounds_of(lengths)
        self._groups = self._series[_bounds_at(changes(turns.group))]
        self.turns = bounds_of(np.diff(self._groups)[turns.example])
        self.sections = bounds_of(lengths * counts)[_bounds_at(changes(turns.section))]
        self._shift = self.sections[:-1] - self.turns[turns.first_turn]
        self.origin = self._shift[turns.section] + self._series[:-1] - self._groups[turns.group]
        """By series: what is added to the start of a turn, for the start of the series' member in it."""

    def find(self, place: Ints) -> tuple[Ints, Ints, Ints]:
        """For each place: its series, its turn, and how far into its member it is."""
        section = _interval_of(self.sections, place)
        among_turns = place - self._shift[section]
        turn = _interval_of(self.turns, among_turns)
        group = self._turns.first_group[section] + self._turns.nth_group[turn]
        among_series = among_turns - self.turns[turn] + self._groups[group]
        leader = _interval_of(self._series, among_series)
        return leader, turn, among_series - self._series[leader]

    def count_to(self, number: Ints) -> tuple[Ints, Ints]:
        """Like `find`, for a ruler whose lengths are all 1. Tables take the place of two searches."""
        section = _interval_of(self.sections, number)
        among_turns = number - self._shift[section]
        turn = self._turn_at[among_turns]
        group = self._turns.first_group[section] + self._turns.nth_group[turn]
        return among_turns - self.turns[turn] + self._groups[group], turn

    @cached_property
    def _turn_at(self) -> Ints:
        return np.repeat(np.arange(len(self.turns) - 1), np.diff(self.turns))

    def start_of(self, leader: Ints, turn: Ints) -> Ints:
        return self.origin[leader] + self.turns[turn]


class ElementLine:
    """A *place* is the number of an element on it. No range of places that it is given is empty."""

    def __init__(self, series: Series) -> None:
        self.series, leaders = series, np.flatnonzero(series.leads)
        self._sizes, self._first_member = series.sizes[leaders], series.bounds[leaders]
        keys = flow_key(series.is_target[leaders], series.flow[leaders])
        opens_section = changes(keys, alignment_order(self._sizes))
        self._section_keys, self._section_series = keys[opens_section], _bounds_at(opens_section)
        self._turns = _turns_of(series, leaders, opens_section)
        self._elements = _Ruler(self._turns, self._sizes, series.count[leaders])
        self._members = _Ruler(self._turns, np.ones_like(leaders), series.count[leaders])

    def start_of_flow(self, is_target: Bools | bool, flow: Ints) -> Ints:
        return self._elements.sections[np.searchsorted(self._section_keys, flow_key(is_target, flow))]

    def member_at(self, place: Ints) -> tuple[Ints, Ints]:
        """The member that each place is in, and which of its elements that is."""
        leader, turn, element = self._elements.find(place)
        return self._first_member[leader] + self._turns.nth_tensor[turn], element

    def place_of(self, members: Ints) -> Ints:
        """Where leading members start."""
        leader = _interval_of(self._first_member, members)
        turn = self._turns.turn_of_member[self._turns.first_entry[leader] + members - self._first_member[leader]]
        return self._elements.start_of(leader, turn)

    def spacing_of(self, members: Ints) -> Ints:
        """For leading members: a number that is equal where the members of their series are spaced alike."""
        return self._turns.first_entry[_interval_of(self._first_member, members)]

    def cut(self, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Cuts ranges into parts, each of which is some whole members of one section, or else lies in one member.

        Returns each part's row, start and stop, and a size that is aligned as that of each of its chunks is.
        """
        if not len(start):  # most processes only send, or only receive
            return start, start, start, start
        sections = self._elements.sections
        first = _interval_of(sections, start)
        rows, section = expand(np.searchsorted(sections, stop) - first)
        section += first[rows]
        start, stop = np.maximum(start[rows], sections[section]), np.minimum(stop[rows], sections[section + 1])
        (first, last), _, (into_first, into_last) = self._elements.find(np.array([start, stop - 1]))
        # A range is a head in the member where it starts, then whole members, then a tail. Any of them may be empty.
        head, tail = -into_first % self._sizes[first], (into_last + 1) % self._sizes[last]
        whole_from = np.minimum(start + head, stop)
        whole_to = np.maximum(stop - tail, whole_from)
        edges = np.column_stack([start, whole_from, whole_to, stop])
        part, kind = np.nonzero(edges[:, :-1] < edges[:, 1:])
        start, stop, is_whole = edges[part, kind], edges[part, kind + 1], kind == 1
        return rows[part], start, stop, np.where(is_whole, self._sizes[first[part]], stop - start)

    def _touched(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """How many members lie before each range, and how many it touches."""
        first, last = self._members.start_of(*self._elements.find(np.array([start, stop - 1]).T)[:2]).T
        return first, last - first + 1

    def count(self, start: Ints, stop: Ints) -> Ints:
        """The members that each range touches."""
        return self._touched(start, stop)[1]

    def chunks(self, start: Ints, stop: Ints) -> MemberChunks:
        """Cuts ranges at the edges of all members. The chunks are in order, and each has a count of 1."""
        first, count = self._touched(start, stop)
        row, nth = expand(count)
        leader, turn = self._members.count_to(first[row] + nth)
        distance = self._elements.start_of(leader, turn) - start[row]
        begin, end = np.maximum(-distance, 0), np.minimum((stop - start)[row] - distance, self._sizes[leader])
        member = self._first_member[leader] + self._turns.nth_tensor[turn]
        return MemberChunks(row, member, np.ones_like(row), begin, end, distance + begin)

    def repeating_chunks(self, start: Ints, stop: Ints) -> MemberChunks:
        """The same elements as `chunks`, in any order. The whole members that a range has of a series are one chunk."""
        rows, begin, end, _ = self.cut(start, stop)
        section = _interval_of(self._elements.sections, begin)
        many = self.count(begin, end) >= _LEAST_REPEATS * np.diff(self._section_series)[section]
        parts = []
        for chosen, chunks in (
            (~many, self.chunks(begin[~many], end[~many])),
            (many, self._by_series(section[many], begin[many], end[many])),
        ):
            distance = chunks.distance + (begin - start[rows])[chosen][chunks.row]
            parts.append(replace(chunks, row=rows[chosen][chunks.row], distance=distance))
        return MemberChunks.concatenate(parts)

    def _by_series(self, section: Ints, start: Ints, stop: Ints) -> MemberChunks:
        """For ranges that are whole members of one section."""
        turns, ruler = self._turns, self._elements
        row, leader = gather_runs(self._section_series, section)
        # The turns of each group ascend. With these keys all groups do, so that one search serves them all.
        scale = len(ruler.turns) + 1
        first_entries = np.arange(len(turns.turn_of_member)) - turns.nth_tensor[turns.turn_of_member]
        keys, group_key = first_entries * scale + turns.turn_of_member, turns.first_entry[leader] * scale
        first, end = (
            np.searchsorted(keys, group_key + ruler.turns.searchsorted(at - ruler.origin[leader]))
            for at in (start[row], stop[row])
        )
        row, leader, first, count = (column[first < end] for column in (row, leader, first, end - first))
        member = self._first_member[leader] + first - turns.first_entry[leader]
        distance = ruler.start_of(leader, turns.turn_of_member[first]) - start[row]
        return MemberChunks(row, member, count, np.zeros_like(row), self._sizes[leader], distance)

    def unrolled(self, chunks: MemberChunks, chosen: Bools) -> MemberChunks:
        """The same, with each member of the chosen chunks in a chunk of its own."""
        if not (chosen & (chunks.count > 1)).any():
            return chunks
        rows, nth = expand(np.where(chosen, chunks.count, 1))
        chunks = chunks[rows]
        distance = chunks.distance + self.place_of(chunks.member + nth) - self.place_of(chunks.member)
        count = np.where(chosen[rows], 1, chunks.count)
        return replace(chunks, member=chunks.member + nth, count=count, distance=distance)
