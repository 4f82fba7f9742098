"""The two small transfers that may come before one which quantizes or dequantizes. Both are among the source's ranks.

*Fetching* brings each reading of quantized values the scales of its cover, and each that gathers words those words.

*Sharing maxima* settles the blocks that straddle ranks. Each reading finds the largest magnitude that it holds of each
block of its cover, and gets those of the others whose covers overlap its own, in an *inbox*.

A buffer of either is named after the number of its reading.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.check.holders import Use
from affinec.geometry.blocks import Blocks, dense_strides
from affinec.geometry.columns import Ints, bounds_of, changes, expand, offsets_within, sum_by
from affinec.geometry.meter import check_memory
from affinec.ir.dtypes import DType
from affinec.ir.layout import Buffer, LayoutIR, Part, Pieces, Shape, Spec, Tensor
from affinec.plan.readings import Cover, Reading, Readings

_PAIRS_AT_ONCE = 1 << 20

GATHERED = "words"


def _flat_shapes(sizes: Ints) -> tuple[Shape, ...]:
    return tuple((size,) for size in sizes.tolist())


def buffer_name(reading: int, contents: str) -> str:
    """Of a target of the fetch. It has a `Component`, or is GATHERED."""
    return f"{reading} {contents}"


def fetch_for(source: LayoutIR, readings: Readings, with_scales: bool = True) -> Spec | None:
    """None if there is nothing to fetch."""
    buffers, holders, shapes = [], set[int](), dict[Hashable, tuple[Shape, ...]]()

    def add(name: str, use: Use, dtype: DType | None, part: Part) -> None:
        if (key := (part.pieces, len(use.buffer.shapes))) not in shapes:
            shapes[key] = _flat_shapes(sum_by(part.pieces.variant, part.pieces.blocks.sizes, key[1]))
        buffers.append(Buffer(name, dtype, use.buffer.spread, shapes[key], (part,)))
        holders.update(holder.number for holder in readings.held[part.tensor])

    for number, reading in enumerate(readings.numbered):
        use, words, stored, _ = reading
        if stored and with_scales:
            for component, scales in stored.all_scales.items():
                add(buffer_name(number, component), use, scales.dtype, Part(scales.name, stored.pieces[component]))
        if words.gathered:
            part = Part(use.part.tensor, words.gathered.pieces)
            add(buffer_name(number, GATHERED), use, reading.dtype, part)
    if not buffers:
        return None
    layout = replace(source.without_derivations(), buffers=tuple(source.buffers[number] for number in sorted(holders)))
    return Spec(layout, replace(layout, buffers=tuple(buffers), drops=("*",)), {})


class Inbox(NamedTuple):
    """What the variants of one reading receive."""

    shapes: tuple[Shape, ...]
    pieces: Pieces
    in_cover: Pieces  # the same, with the place of each maximum in the reading's own cover as the logical space


class _Sharing(NamedTuple):
    """For one geometry. The logical tensor is the covers of all readings and variants, end to end."""

    numel: int
    covers: list[tuple[tuple[Shape, ...], Pieces]]  # by reading
    inboxes: list[Inbox]


def _overlapping(low: Ints, high: Ints, receivers: Ints) -> tuple[Ints, Ints]:
    """The receiver and the sender of each pair of boxes that overlap, by rising receiver."""
    pairs = [np.zeros((0, 2), np.int64)]
    for some in np.array_split(receivers, 1 + len(receivers) * len(low) // _PAIRS_AT_ONCE):
        meets = (np.maximum(low[some, None], low) < np.minimum(high[some, None], high)).all(axis=2)
        rows, senders = np.nonzero(meets & (some[:, None] != np.arange(len(low))))
        pairs.append(np.column_stack([some[rows], senders]))
        check_memory(200 * sum(map(len, pairs)), "sharing the maxima of blocks")
    receiver, sender = np.concatenate(pairs).T
    return receiver, sender


def _sharing(covers: Sequence[Cover]) -> _Sharing | None:
    reading, variant = expand(np.array([len(cover.corner) for cover in covers]))
    low, extent = np.concatenate([cover.corner for cover in covers]), np.concatenate([cover.extent for cover in covers])
    incomplete = np.flatnonzero(~np.concatenate([cover.complete for cover in covers]))
    receiver, sender = _overlapping(low, low + extent, incomplete)
    if not len(receiver):
        return None
    sizes, strides = extent.prod(axis=1), dense_strides(extent)
    starts = bounds_of(sizes)
    corner = np.maximum(low[receiver], low[sender])
    shape = np.minimum((low + extent)[receiver], (low + extent)[sender]) - corner
    in_inbox = offsets_within(shape.prod(axis=1), changes(receiver)), dense_strides(shape)

    def overlaps(within: Ints, start: Ints | int) -> Blocks:
        offset = start + ((corner - low[within]) * strides[within]).sum(axis=1)
        return Blocks(shape, offset[:, None], strides[within, None]).with_space(*in_inbox)

    sent, placed = overlaps(sender, starts[sender]), overlaps(receiver, 0)
    received = sum_by(receiver, sent.sizes, len(low))
    wholes = Blocks(sizes[:, None], np.column_stack([starts[:-1], 0 * sizes]), np.ones((len(low), 2, 1), np.int64))
    sharing = _Sharing(int(starts[-1]), [], [])
    for number in range(len(covers)):
        own, mine = reading == number, reading[receiver] == number
        sharing.covers.append((_flat_shapes(sizes[own]), Pieces(variant[own & (sizes > 0)], wholes[own & (sizes > 0)])))
        pieces = (Pieces(variant[receiver[mine]], blocks[mine]) for blocks in (sent, placed))
        sharing.inboxes.append(Inbox(_flat_shapes(received[own]), *pieces))
    return sharing


def maxima_exchange(source: LayoutIR, readings: Readings) -> tuple[Spec | None, dict[int, Inbox]]:
    """None if no block straddles. Also the inbox of each reading that takes part."""
    known: dict[Hashable, _Sharing | None] = {}
    tensors: dict[str, Tensor] = {}
    sent, received, inboxes = list[Buffer](), list[Buffer](), dict[int, Inbox]()
    groups: list[list[Reading]] = readings.all()
    for first, group in zip(bounds_of([len(group) for group in groups]).tolist(), groups, strict=False):
        covers = [reading.wanted for reading in group if reading.wanted]
        key = tuple(id(cover.extent) for cover in covers)
        if key not in known:
            known[key] = _sharing(covers) if covers else None
        if (sharing := known[key]) is None:
            continue
        name = f"maxima of {covers[0].scales.name}"
        tensors[name] = Tensor(name, DType.i32, (sharing.numel,))
        members = zip(group, sharing.covers, sharing.inboxes, strict=True)
        for number, (reading, cover, inbox) in enumerate(members, first):
            for buffers, (shapes, pieces) in ((sent, cover), (received, inbox[:2])):
                buffers.append(Buffer(str(number), DType.i32, reading.use.buffer.spread, shapes, (Part(name, pieces),)))
            inboxes[number] = inbox
    if not tensors:
        return None, {}
    layout = replace(source, tensors=tensors, buffers=tuple(sent))
    return Spec(layout, replace(layout, buffers=tuple(received), drops=("*",)), {}), inboxes
