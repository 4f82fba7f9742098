"""The order on the wire, which the program file's version fixes, worked out with no list of all the members.

A process's *line* is the elements of its leading members, end to end: by side, flow, alignment, tensor and region. A
*section* is the part of one side, flow and alignment. In a section the tensors come in order, each with one member of
each series of its batch. With batch A of tensors 0, 1 and 3, and batch B of tensor 2:

    series        A: 4 elements, A: 8 elements, B: 20 elements
    entry         0   1   2   3   4   5   6
    nth series    0   1   0   1   2   0   1
    nth tensor    0   0   1   1   0   2   2     of its batch
    starts at     0   4   12  16  24  44  48

This *listing* depends only on the series' batches and sizes. So the flows from all peers share a few listings, and a
place on the line is found by two searches: for its section, and for its *entry* in the listing.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from affinec.geometry.columns import (
    Bools,
    Ints,
    bounds_of,
    changes,
    expand,
    gather_runs,
    numbered,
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


class _Listings(NamedTuple):
    """The distinct listings, end to end. Their *listed* members are the same, numbered series after series."""

    first_listed: Ints  # by leading series of the line
    # By entry:
    nth_series: Ints
    nth_tensor: Ints
    sizes: Ints
    starts: Ints  # and where the last one ends
    # By listed member:
    entry: Ints


def _listings_of(series: Series, leaders: Ints, sections: Ints) -> _Listings:
    """`sections` are the bounds of each section's leaders. The first section that has a listing is its example."""
    kinds = np.column_stack([series.batch[leaders], series.sizes[leaders]])
    example_of = numbered(kinds[first:end].tobytes() for first, end in pairwise(sections.tolist()))
    examples, lengths = np.flatnonzero(example_of == np.arange(len(example_of))), sections[1:] - sections[:-1]
    listing, nth_series = expand(lengths[examples])
    listed = leaders[sections[examples][listing] + nth_series]
    row, nth_tensor = expand(series.count[listed])
    order = order_by(listing[row], series.instances.tensor[series.first_instance[listed][row] + nth_tensor])
    entry, row = np.empty_like(order), row[order]
    entry[order] = np.arange(len(order))

    section, nth_leader = expand(lengths)
    first_listed = bounds_of(series.count[listed])[examples[listing].searchsorted(example_of)[section] + nth_leader]
    sizes = series.sizes[listed][row]
    return _Listings(first_listed, nth_series[row], nth_tensor[order], sizes, bounds_of(sizes), entry)


class ElementLine:
    """A *place* is the number of an element on it. No range of places that it is given is empty."""

    def __init__(self, series: Series) -> None:
        self.series, leaders = series, np.flatnonzero(series.leads)
        self._leaders, self._first_member, sizes = leaders, series.bounds[leaders], series.sizes[leaders]
        keys = flow_key(series.is_target[leaders], series.flow[leaders])
        self._opens_section = changes(keys, alignment_order(sizes))
        self._section_keys, self._section_series = keys[self._opens_section], _bounds_at(self._opens_section)
        self._sections = bounds_of(sizes * series.count[leaders])[self._section_series]
        self._listings = listings = _listings_of(series, leaders, self._section_series)
        self._shift = self._sections[:-1] - listings.starts[listings.first_listed[self._opens_section]]
        """By section: what turns a position in the listings into a place."""

    def start_of_flow(self, is_target: Bools | bool, flow: Ints) -> Ints:
        return self._sections[self._section_keys.searchsorted(flow_key(is_target, flow))]

    def _entry_at(self, section: Ints, place: Ints) -> tuple[Ints, Ints]:
        """The entry that each place is in, and which of its elements that is."""
        position = place - self._shift[section]
        entry = _interval_of(self._listings.starts, position)
        return entry, position - self._listings.starts[entry]

    def _member_of(self, first_leader: Ints, entry: Ints) -> Ints:
        """For entries of the sections that open with these leaders."""
        return self._first_member[first_leader + self._listings.nth_series[entry]] + self._listings.nth_tensor[entry]

    def member_at(self, place: Ints) -> tuple[Ints, Ints]:
        """The member that each place is in, and which of its elements that is."""
        section = _interval_of(self._sections, place)
        entry, element = self._entry_at(section, place)
        return self._member_of(self._section_series[section], entry), element

    def place_of(self, members: Ints) -> Ints:
        """Where leading members start."""
        leader, listings = _interval_of(self._first_member, members), self._listings
        entry = listings.entry[listings.first_listed[leader] + members - self._first_member[leader]]
        return self._shift[_interval_of(self._section_series, leader)] + listings.starts[entry]

    def spacing_of(self, members: Ints) -> Ints:
        """For leading members: a number that is equal where the members of their series are spaced alike."""
        opens_batch = self._opens_section | changes(self.series.batch[self._leaders])
        by_batch = self._listings.first_listed[opens_batch]
        return by_batch[_interval_of(self._first_member[opens_batch], members)]

    def _within_sections(self, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Cuts ranges at the edges of sections. Returns each part's row, section, start and stop."""
        sections = self._sections
        first = _interval_of(sections, start)
        if (stop <= sections[first + 1]).all():
            return np.arange(len(start)), first, start, stop
        rows, section = expand(sections.searchsorted(stop) - first)
        section += first[rows]
        return rows, section, np.maximum(start[rows], sections[section]), np.minimum(stop[rows], sections[section + 1])

    def cut(self, start: Ints, stop: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Cuts ranges into parts, each of which is some whole members of one section, or else lies in one member.

        Returns each part's row, start and stop, and a size that is aligned as that of each of its chunks is.
        """
        if not len(start):  # most processes only send, or only receive
            return start, start, start, start
        rows, section, start, stop = self._within_sections(start, stop)
        entries, (into_first, into_last) = self._entry_at(section, np.array([start, stop - 1]))
        first_size, last_size = self._listings.sizes[entries]
        # A range is a head in the member where it starts, then whole members, then a tail. Any of them may be empty.
        head, tail = -into_first % first_size, (into_last + 1) % last_size
        whole_from = np.minimum(start + head, stop)
        whole_to = np.maximum(stop - tail, whole_from)
        edges = np.column_stack([start, whole_from, whole_to, stop])
        part, kind = np.nonzero(edges[:, :-1] < edges[:, 1:])
        start, stop, is_whole = edges[part, kind], edges[part, kind + 1], kind == 1
        return rows[part], start, stop, np.where(is_whole, first_size[part], stop - start)

    def count(self, start: Ints, stop: Ints) -> Ints:
        """The members that each range touches. It must lie within a section."""
        (first, last), _ = self._entry_at(_interval_of(self._sections, start), np.array([start, stop - 1]))
        return last - first + 1

    def chunks(self, start: Ints, stop: Ints) -> MemberChunks:
        """Cuts ranges at the edges of all members. The chunks are in order, and each has a count of 1."""
        rows, section, part_start, part_stop = self._within_sections(start, stop)
        (first, last), (into_first, into_last) = self._entry_at(section, np.array([part_start, part_stop - 1]))
        bounds = bounds_of(count := last - first + 1)
        heads, part = bounds[:-1], np.arange(len(count)).repeat(count)
        entry = (first - heads)[part] + np.arange(len(part))
        distance = self._listings.starts[entry] + (self._shift[section] - start[rows])[part]
        # Only the first and the last chunk of a part can be less than a member.
        begin, end = np.zeros_like(part), self._listings.sizes[entry]
        begin[heads], end[bounds[1:] - 1] = into_first, into_last + 1
        distance[heads] += into_first
        member = self._member_of(self._section_series[section][part], entry)
        return MemberChunks(rows[part], member, np.ones_like(part), begin, end, distance)

    def repeating_chunks(self, start: Ints, stop: Ints) -> MemberChunks:
        """The same elements as `chunks`, in any order. The whole members that a range has of a series are one chunk."""
        rows, begin, end, _ = self.cut(start, stop)
        section = _interval_of(self._sections, begin)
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
        listings = self._listings
        row, leader = gather_runs(self._section_series, section)
        # The entries of each series ascend. With these keys all series do, so that one search serves them all.
        scale, shift = len(listings.starts) + 1, self._shift[section]
        first_of_series = np.arange(len(listings.entry)) - listings.nth_tensor[listings.entry]
        keys, series_key = first_of_series * scale + listings.entry, listings.first_listed[leader] * scale
        edges = listings.starts.searchsorted(np.array([start, stop]) - shift)
        first, end = keys.searchsorted(series_key + edges[:, row])
        row, leader, first, count = (column[first < end] for column in (row, leader, first, end - first))
        member, entry = self._first_member[leader] + first - listings.first_listed[leader], listings.entry[first]
        distance = listings.starts[entry] + (shift - start)[row]
        return MemberChunks(row, member, count, np.zeros_like(row), listings.sizes[entry], distance)

    def unrolled(self, chunks: MemberChunks, chosen: Bools) -> MemberChunks:
        """The same, with each member of the chosen chunks in a chunk of its own."""
        if not (chosen & (chunks.count > 1)).any():
            return chunks
        rows, nth = expand(np.where(chosen, chunks.count, 1))
        chunks = chunks[rows]
        distance = chunks.distance + self.place_of(chunks.member + nth) - self.place_of(chunks.member)
        count = np.where(chosen[rows], 1, chunks.count)
        return replace(chunks, member=chunks.member + nth, count=count, distance=distance)
