"""Builds the copy tables of one process from its schedule and the addresses of its buffers and staging."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from affinec.engines.table import READ, WRITE, Copies, Repeats
from affinec.geometry.blocks import Blocks, cut, dense_strides
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, changes, distinct, expand, order_by
from affinec.ir.dtypes import SIZES
from affinec.ir.layout import LOCAL
from affinec.lower.assignments import BlockLowering
from affinec.lower.spaces import NO_SHARD
from affinec.runtime.bind.aliasing import Aliases
from affinec.runtime.bind.buffers import Memory
from affinec.schedule.expand.members import Members, paired
from affinec.schedule.expand.messages import MessageChunks, slices_of
from affinec.schedule.expand.process import RECEIVE, SEND, ProcessSchedule
from affinec.schedule.expand.steps import Steps


class CopyTable(NamedTuple):
    """Copies, each with its step and with the side whose device runs it."""

    copies: Copies
    step: Ints
    on_target: Bools

    @staticmethod
    def concatenate(parts: Sequence[CopyTable]) -> CopyTable:
        copies, steps, sides = zip(*parts, strict=True)
        return CopyTable(Copies.concatenate(copies), np.concatenate(steps), np.concatenate(sides))


def slices(blocks: Blocks, widths: Ints, nbytes: int) -> tuple[Ints, Ints, Ints, Blocks]:
    """Lays blocks end to end and cuts the line every `nbytes`, or at the next edge of an element.

    Returns each part's row, its slice, its position in that slice, and the parts.
    """
    sizes = blocks.sizes
    line = bounds_of(sizes * widths)
    rows, index = expand(ceildiv(line[1:], nbytes) - line[:-1] // nbytes)
    index += line[rows] // nbytes
    start, stop = (
        np.clip(ceildiv((index + end) * nbytes - line[rows], widths[rows]), 0, sizes[rows]) for end in (0, 1)
    )
    part, first, parts = cut(blocks[rows], start, stop) if len(rows) else (rows, rows, blocks)
    rows, index = rows[part], index[part]
    return rows, index, line[rows] + first * widths[rows] - index * nbytes, parts


def with_staging(blocks: Blocks, address: Ints, width: Ints) -> Blocks:
    """Adds the space in which each block's elements lie one after the other, from `address`."""
    return blocks.with_space(address, dense_strides(blocks.shape) * width[:, None])


class _AddendParts(NamedTuple):
    """Columns that describe parts of addends. All addends of one sum are cut alike."""

    buffer: Ints  # that the part is read from
    member: Ints  # the target
    first: Ints  # the part's first element in that member
    number: Ints  # of the addend in its sum
    step: Ints  # after which it can be read


class _StagedParts(NamedTuple):
    """The chunks of staged messages, and the blocks that they are cut into."""

    chunks: MessageChunks
    members: Members  # by chunk
    blocks: Blocks  # in the buffer and in staging
    chunk: Ints  # by block, as are the rest
    first: Ints  # its first element in the member
    step: Ints


class TableBuilder:
    def __init__(self, mine: ProcessSchedule, steps: Steps, memory: Memory, aliases: Aliases) -> None:
        self.mine, self.steps, self.aliases = mine, steps, aliases
        self.schedule, self._series, self._memory = mine.schedule, mine.series, memory
        self._assign = BlockLowering(self.schedule.storages, memory, memory).assign
        routes = mine.routes(RECEIVE)
        self._own = routes[routes.is_local]
        # In a strided buffer a member's strides depend on its place. A computed one has scales of its own.
        self._may_repeat = self._series.for_all(memory.form[self._series.instances.buffer] == 0) & ~mine.is_computed

    def with_steps(self, steps: Steps) -> TableBuilder:
        """One that gives the same messages other steps."""
        other = copy.copy(self)
        other.steps = steps
        return other

    def _staged_parts(self, direction: int, staged: Bools, address: Ints) -> _StagedParts:
        rows = self.steps.of(direction)
        chosen = np.flatnonzero(staged[rows])
        chunks = self.mine.payloads[direction].chunks(self.steps.messages[direction][chosen], self._may_repeat)
        members, message = self._series.members(chunks.member), chosen[chunks.row]
        # Where the member's first element would be, if the message began that early.
        base = address[rows][message] + chunks.position - chunks.start * chunks.width
        chunk, first, blocks = cut(
            with_staging(members.blocks.only(LOCAL), base, chunks.width), chunks.start, chunks.stop
        )
        return _StagedParts(chunks, members, blocks, chunk, first, self.steps.step[rows][message[chunk]])

    def _repeats(self, chunks: MessageChunks, buffer_space: int) -> Repeats | None:
        """By chunk. Series with the same instances, and the same spacing in staging, share their base addresses."""
        series, line, rows = self._series, self.mine.line, np.flatnonzero(chunks.count > 1)
        if not len(rows):
            return None
        number, index = series.split(chunks.member[rows])
        spacing, width = line.spacing_of(chunks.member[rows]), chunks.width[rows]
        shared, example = distinct(series.first_instance[number], spacing, width)
        first = np.zeros_like(chunks.count)
        first[rows] = bounds_of(series.count[number[example]])[shared] + index
        return Repeats(chunks.count, first, self._bases(number[example], width[example], buffer_space))

    def _bases(self, numbers: Ints, wire_widths: Ints, buffer_space: int) -> Ints:
        """The base addresses, in the buffer and in staging, of every instance of the series with these numbers."""
        series = self._series
        row, nth = expand(series.count[numbers])
        number = numbers[row]
        instances = series.instances[series.first_instance[number] + nth]
        bases = np.empty((len(number), 2), np.int64)
        in_buffer = instances.base * self.schedule.widths[series.storage[number]]
        bases[:, buffer_space] = self._memory.address_of(instances.buffer) + in_buffer
        bases[:, 1 - buffer_space] = self.mine.line.place_of(series.bounds[number] + nth) * wire_widths[row]
        return bases

    def _staging_table(self, parts: _StagedParts, chosen: Ints, buffer_space: int) -> CopyTable:
        """Copies some of the blocks. The buffers are the space READ of a pack, and WRITE of an unpack."""
        members, chunk, blocks = parts.members, parts.chunk[chosen], parts.blocks[chosen]
        shards = [members.buffer[chunk], np.full_like(chunk, NO_SHARD)]
        read, write = members.storage[chunk], parts.chunks.wire[chunk]
        if buffer_space == WRITE:
            blocks, shards, read, write = blocks.only(1, 0), shards[::-1], write, read
        rows, copies = self._assign(blocks, shards, read, write).copies()
        if (repeats := self._repeats(parts.chunks, buffer_space)) is not None:
            copies = replace(copies, repeats=repeats[chunk[rows]])
        return CopyTable(copies, parts.step[chosen[rows]], members.is_target[chunk[rows]])

    def packs(self, staged: Bools, address: Ints) -> CopyTable:
        """Fills the staging of each step's messages. `staged` and `address` are by message."""
        parts = self._staged_parts(SEND, staged, address)
        return self._staging_table(parts, np.arange(len(parts.chunk)), READ)

    def unpacks(self, staged: Bools, address: Ints) -> CopyTable:
        """Empties the staging of each step's messages, and makes the sums whose last addends that step brings."""
        parts = self._staged_parts(RECEIVE, staged, address)
        number = self.mine.payloads[RECEIVE].routes.addend[parts.chunks.route[parts.chunk]]
        table, added = self._staging_table(parts, np.flatnonzero(number < 0), WRITE), np.flatnonzero(number >= 0)
        if not len(added):
            return table
        member, staging = parts.chunks.member[parts.chunk[added]], np.full_like(added, NO_SHARD)
        received = _AddendParts(staging, member, parts.first[added], number[added], parts.step[added])
        return CopyTable.concatenate([table, self._sums(parts.blocks[added].only(1, 0), received)])

    def sums(self, staged: Bools, address: Ints) -> CopyTable:
        """The rows of `unpacks` that are sums."""
        copies, step, on_target = self.unpacks(staged, address)
        rows = copies.addend | np.roll(copies.addend, -1)
        return CopyTable(replace(copies[rows], repeats=None), step[rows], on_target[rows])

    @cached_property
    def _own_addends(self) -> tuple[Blocks, _AddendParts]:
        """The addends that this process reads from its own source, which it can at any step."""
        series, routes = self._series, self._own[self._own.is_addend]
        moved = slices_of(routes, self.mine.line, in_target=True)
        chunks = self.mine.line.chunks(moved.start, moved.stop)
        sources = series.members(series.source_of(chunks.member))
        part, first, blocks = cut(paired(sources, series.members(chunks.member)), chunks.start, chunks.stop)
        number = routes.addend[moved.route[chunks.row[part]]]
        return blocks, _AddendParts(sources.buffer[part], chunks.member[part], first, number, np.zeros_like(part))

    def keep_own_addends(self, allocate: Callable[[int], int]) -> Copies:
        """Copies those to the address that `allocate` gives for their bytes. Later tables read them from there."""
        blocks, parts = self._own_addends
        storage = self.schedule.flows.sent_as[self._series.members(parts.member).flow]
        width, staging = self.schedule.widths[storage], np.full_like(parts.buffer, NO_SHARD)
        bounds = bounds_of(ceildiv(blocks.sizes * width, 16) * 16)
        blocks = with_staging(blocks, allocate(int(bounds[-1])) + bounds[:-1], width)
        self._own_addends = blocks.only(2, WRITE), parts._replace(buffer=staging)
        return self._assign(blocks.only(READ, 2), [parts.buffer, staging], storage, storage).copies()[1]

    def _sums(self, blocks: Blocks, received: _AddendParts) -> CopyTable:
        own_blocks, own = self._own_addends
        addends = _AddendParts(*map(np.concatenate, zip(received, own, strict=True)))
        order = order_by(addends.member, addends.first, addends.number)  # a sum is added in mesh order
        starts = np.flatnonzero(changes(addends.member[order], addends.first[order]))
        blocks, targets = Blocks.concatenate([blocks, own_blocks])[order], self._series.members(addends.member[order])
        shards, counts = [addends.buffer[order], targets.buffer], np.diff(starts, append=len(order))
        read, write = self.schedule.flows.sent_as[targets.flow[starts]], targets.storage[starts]
        rows, copies = self._assign(blocks, shards, read, write, counts).copies()
        step = np.maximum.reduceat(addends.step[order], starts)
        return CopyTable(copies, step[rows], np.ones(len(rows), dtype=bool))

    def _between(self, read: Ints, write: Ints) -> Copies:
        """From member to member, in the order of the line, as the packs that they keep pace with are."""
        series = self._series
        order = order_by(self.mine.line.place_of(series.leader_of(write)))
        one, other = series.members(read[order]), series.members(write[order])
        return self._assign(paired(one, other), [one.buffer, other.buffer], one.storage, other.storage).copies()[1]

    def local(self) -> tuple[Copies, Copies, Copies, int]:
        """The copies that need no message, and their bytes.

        First those from the source, to run at any time. Then those from a source to the very same memory, which wait
        until nothing else reads it. Last those from one target to another.
        """
        series, own, aliases = self._series, self._own, self.aliases
        held = series.is_target & np.isin(series.flow, own.flow[own.is_copy])
        again = series.is_target & ~held & ~series.leads
        addends = own[own.is_addend]
        nbytes = (series.count * series.sizes * self.schedule.widths[series.storage])[held | again].sum()
        nbytes += ((addends.stop - addends.start) * self.schedule.widths[addends.wire(self.schedule.flows)]).sum()

        own_copies, last = (np.setdiff1d(series.members_of(each), aliases.filled, True) for each in (held, again))
        early, late = np.setdiff1d(own_copies, aliases.overwriting, True), np.isin(aliases.overwriting, own_copies)
        return (
            self._between(series.source_of(early), early),
            self._between(aliases.overwritten[late], aliases.overwriting[late]),
            self._between(series.leader_of(last), last),
            int(nbytes),
        )


def in_steps(copies: Copies, nbytes: int | None) -> CopyTable:
    """Copies on the target's device, in steps that write about `nbytes` each; with None, in one step."""
    assert copies.repeats is None, "a copy that repeats cannot be cut into steps"
    step = np.zeros(len(copies), np.int64)
    if nbytes and len(copies):
        rows, step, _, parts = slices(copies.blocks, SIZES[copies.dtypes[:, WRITE]], nbytes)
        copies = Copies(parts, copies.dtypes[rows], copies.factor[rows], copies.addend[rows])
    return CopyTable(copies, step, np.ones(len(copies), dtype=bool))


def through_staging(copies: Copies, address: int, nbytes: int) -> CopyTable:
    """Copies from one device to another, through `nbytes` of staging: even steps fill it and odd steps empty it."""
    widths = SIZES[copies.dtypes].min(axis=1)
    order = order_by(-widths)  # wider elements first, so that all are aligned
    rows, step, position, parts = slices(copies.blocks[order], widths[order], nbytes)
    copies, parts = copies[order[rows]], with_staging(parts, address + position, widths[order[rows]])
    read, write = copies.dtypes[:, READ], copies.dtypes[:, WRITE]
    # Values cross in the narrower dtype, and are scaled on the side that casts them.
    narrows = SIZES[write] <= SIZES[read]
    wire = np.where(narrows, write, read)
    fill = Copies.of(parts.only(READ, 2), read, wire, np.where(narrows, copies.factor, 1.0))
    empty = Copies.of(parts.only(2, WRITE), wire, write, np.where(narrows, 1.0, copies.factor))
    sides = np.zeros(len(rows), dtype=bool)
    return CopyTable.concatenate([CopyTable(fill, 2 * step, sides), CopyTable(empty, 2 * step + 1, ~sides)])
