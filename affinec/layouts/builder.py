"""Builds layouts. Every source of layouts goes through here, so equal geometry comes out as the same objects.

Say a ZeRO checkpoint lays `w` [2, 3] and `b` [1] end to end, and gives each of two ranks four elements of that:

    rank 0: w0 w1 w2 w3        rank 1: w4 w5 b0 (padding)

    builder = LayoutBuilder([Tensor("w", DType.f32, (2, 3)), Tensor("b", DType.f32, (1,))])
    first, second = Shard((4,)), Shard((4,))
    first.add(0, (6,), start=(0,), size=(4,), at=(0,))
    second.add(0, (6,), start=(4,), size=(2,), at=(0,))
    second.add(1, (1,), start=(0,), size=(1,), at=(2,))
    second.pad(size=(1,), at=(3,))
    builder.add("flat", DType.f32, builder.sharding({0: first, 1: second}), ["w", "b"])
    layout = builder.finish("zero")

A shard refers to a tensor by its *slot*: its place in the list that `add` is given. So one `Sharding` serves every
layer of a model, and a source with many layers and many ranks should keep it rather than describe the ranks again.

The builder checks that boxes are in bounds and that no rank gets a buffer twice. Gaps and overlaps are found by the
planner, for layouts of every origin.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from operator import mul
from typing import Any, NamedTuple

import numpy as np

from affinec.errors import InvalidMapError, Span, SpecError, labelled
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import ONE, Buffer, LayoutIR, Part, Pieces, Shape, Spread, Tensor

PADDING = -1
"""The slot of a piece that holds nothing."""

Axes = tuple[tuple[int, int, int], ...]
"""The extent, the logical stride and the local stride of each axis of a piece."""


class Encoding(NamedTuple):
    """How a piece's stored values differ from the tensor's."""

    scale: Fraction = ONE  # it stores the value times this
    partial: tuple[int, ...] = ()  # the mesh axes along which the buffers are addends
    cast: bool = False  # only so that a spec can refuse a second cast: the buffer's dtype is what decides


Piece = tuple[int, Encoding | None, int, int, Axes]
"""A slot, an encoding (None for the plain values), a logical offset, a local offset and axes.

It is a bare tuple because a spec may make millions.
"""


@lru_cache(maxsize=4096)
def row_major(shape: Shape) -> tuple[int, ...]:
    """The strides of a contiguous array."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def merged_axes(axes: Iterable[tuple[int, int, int]]) -> Axes:
    """The same elements on the fewest axes, by falling local stride."""
    merged: list[tuple[int, int, int]] = []
    for extent, logical, local in sorted(axes, key=lambda axis: -axis[2]):
        if extent == 1:
            continue
        if merged and merged[-1][1:] == (logical * extent, local * extent):
            extent *= merged.pop()[0]
        merged.append((extent, logical, local))
    return tuple(merged)


def _offset(shape: Shape, start: Sequence[int], size: Sequence[int]) -> int:
    """The element number of the first corner of a box, which must lie within `shape`."""
    box = zip(start, size, shape, strict=True)
    if not len(start) == len(size) == len(shape) or not all(0 <= at <= at + count <= end for at, count, end in box):
        raise InvalidMapError(f"a box of {list(size)} from {list(start)} is out of the bounds {list(shape)}")
    return sum(map(mul, start, row_major(shape)))


class Shard:
    """What one rank holds in one buffer. Ranks that hold the same may share one."""

    def __init__(self, shape: Shape, pieces: Iterable[Piece] = ()) -> None:
        """`pieces` is for geometry that is not boxes, such as steps and transposes. The caller keeps them in bounds."""
        self.shape, self.pieces = shape, list(pieces)
        self.numels: set[tuple[int, int]] = set()  # each slot, and how large `add` was told that its tensor is

    def add(
        self, slot: int, shape: Shape, start: Shape, size: Shape, at: Shape, encoding: Encoding | None = None
    ) -> None:
        """Puts the box of `size` from `start` of a tensor at `at` in the buffer.

        `shape` is the tensor's, reshaped if need be to as many axes as the buffer has.
        """
        logical, local = _offset(shape, start, size), _offset(self.shape, at, size)
        self.numels.add((slot, math.prod(shape)))
        if 0 not in size:
            axes = merged_axes(zip(size, row_major(shape), row_major(self.shape), strict=True))
            self.pieces.append((slot, encoding, logical, local, axes))

    def pad(self, size: Shape, at: Shape) -> None:
        """Marks a box of the buffer as holding nothing. A transfer fills a target's padding with zeros."""
        self.add(PADDING, self.shape, at, size, at)


class Sharding(NamedTuple):
    """A buffer on all its ranks, without the names of the buffer and of its tensors."""

    spread: Spread
    shapes: tuple[Shape, ...]  # by variant
    parts: Sequence[tuple[int, Pieces, int, Fraction, tuple[int, ...]]]  # as `Part`, with a slot for the tensor
    padding: Pieces | None = None
    numels: Iterable[tuple[int, int]] = ()  # as in `Shard`

    def buffer(self, dtype: DType | None, span: Span | None, name: str, *tensors: str) -> Buffer:
        """`tensors` names the tensor in each slot."""
        parts = [Part(tensors[slot], pieces, base, scale, partial) for slot, pieces, base, scale, partial in self.parts]
        return Buffer(name, dtype, self.spread, self.shapes, tuple(parts), self.padding, span)


class LayoutBuilder:
    """Takes buffers one by one. After `finish` it can build another layout of the same tensors."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self.tensors = {tensor.name: tensor for tensor in tensors}
        self.buffers: list[Buffer] = []
        self._holders: dict[str, Spread | int] = {}  # by name: the spread of one buffer, or the mask of several
        self._mask = lru_cache(maxsize=1024)(_rank_mask)
        self._interned: dict[Hashable, Any] = {}

    def spread(self, held_by_rank: Mapping[int, Hashable]) -> tuple[Spread, list[Any]]:
        """Gives ranks with equal values one variant. Returns the spread, and the value of each variant."""
        ranks, numbers = sorted(held_by_rank), dict[Hashable, int]()
        variants = [numbers.setdefault(held_by_rank[rank], len(numbers)) for rank in ranks]
        key = ("spread", tuple(ranks), tuple(variants))
        if key not in self._interned:
            self._interned[key] = Spread(ints(ranks), ints(variants))
        return self._interned[key], list(numbers)

    def sharding(self, shards: Mapping[int, Shard]) -> Sharding:
        """From the shard of each rank that has the buffer."""
        spread, variants = self.spread({rank: (shard.shape, tuple(shard.pieces)) for rank, shard in shards.items()})
        numels = {pair for shard in shards.values() for pair in shard.numels if pair[0] != PADDING}
        return self.sharding_by_variant(spread, [Shard(*variant) for variant in variants])._replace(numels=numels)

    def sharding_by_variant(self, spread: Spread, shards: Sequence[Shard]) -> Sharding:
        """For a source that knows already which ranks hold the same."""
        groups: dict[tuple[Any, ...], list[tuple[int, int, int, Axes]]] = defaultdict(list)
        for variant, shard in enumerate(shards):
            for slot, encoding, logical, local, axes in shard.pieces:
                # None stands for the usual case, as a fraction is slow to hash.
                stored = encoding[:2] if encoding and (encoding.partial or encoding.scale != 1) else None
                groups[slot, stored].append((variant, logical, local, axes))
        padding = groups.pop((PADDING, None), None)
        parts = []
        for (slot, stored), rows in sorted(groups.items(), key=lambda group: group[0][0]):
            base = min(local for _, _, local, _ in rows)  # counted from here, stacked experts have equal pieces
            scale, partial = stored or (ONE, ())
            parts.append((slot, self._columns(rows, base), base, scale, partial))
        shapes = tuple(shard.shape for shard in shards)
        shapes = self._interned.setdefault(("shapes", shapes), shapes)
        return Sharding(spread, shapes, parts, self._columns(padding, 0) if padding else None)

    def _columns(self, rows: list[tuple[int, int, int, Axes]], base: int) -> Pieces:
        variants, logical, local, axes = zip(*rows, strict=True)
        local = tuple([offset - base for offset in local]) if base else local
        key = ("pieces", variants, logical, local, axes)
        if key not in self._interned:
            # Most pieces have the same axes, so only the distinct ones are turned into an array.
            kinds = {kind: number for number, kind in enumerate(dict.fromkeys(axes))}
            width = max(1, *map(len, kinds))
            table = ints([((1, 0, 0),) * (width - len(kind)) + kind for kind in kinds]).transpose(0, 2, 1)
            chosen = ints([kinds[kind] for kind in axes])
            offsets = np.ascontiguousarray(ints([logical, local]).T)
            blocks = Blocks(table[:, 0].take(chosen, 0), offsets, table[:, 1:].take(chosen, 0))
            self._interned[key] = Pieces(ints(variants), blocks)
        return self._interned[key]

    def _holder_mask(self, holders: Spread | int) -> int:
        return self._mask(holders) if isinstance(holders, Spread) else holders

    def first_holder(self, name: str, spread: Spread) -> int | None:
        """The lowest of these ranks that has a buffer of this name already."""
        both = self._holder_mask(self._holders[name]) & self._mask(spread) if name in self._holders else 0
        return (both & -both).bit_length() - 1 if both else None

    def add(
        self, name: str, dtype: DType | None, sharding: Sharding, tensors: Sequence[str], span: Span | None = None
    ) -> None:
        """Adds a buffer. `tensors` names the tensor in each slot."""
        for slot, numel in sharding.numels:
            if tensors[slot] not in self.tensors or self.tensors[tensors[slot]].numel != numel:
                raise InvalidMapError(f"buffer `{name}` needs a tensor `{tensors[slot]}` of {numel} elements")
        self.extend([sharding.buffer(dtype, span, name, *tensors)])

    def extend(self, buffers: Sequence[Buffer]) -> None:
        """Adds all of some buffers, or none."""
        holders: dict[str, Spread | int] = {}
        for buffer in buffers:
            name, spread = buffer.name, buffer.spread
            if (known := holders.get(name) or self._holders.get(name)) is None:
                holders[name] = spread
            elif both := self._holder_mask(known) & self._mask(spread):
                first = next(
                    b for b in (*self.buffers, *buffers) if b.name == name and self._mask(b.spread) & both & -both
                )
                labels = labelled(buffer.span) + labelled(first.span, "first declared here")
                raise SpecError(f"buffer `{name}` is declared twice", labels)
            else:
                holders[name] = self._holder_mask(known) | self._mask(spread)
        self._holders |= holders
        self.buffers += buffers

    def finish(
        self, name: str, mesh: tuple[tuple[str, int], ...] | None = None, processes: Iterable[int] | None = None
    ) -> LayoutIR:
        """By default the mesh has one axis that ends at the last rank with a buffer, and rank i is process i."""
        buffers, self.buffers, self._holders = tuple(self.buffers), [], {}
        needed = 1 + max((int(spread.ranks[-1]) for spread in {buffer.spread for buffer in buffers}), default=0)
        mesh = (("rank", needed),) if mesh is None else mesh
        size = math.prod(length for _, length in mesh)
        if needed > size:
            raise InvalidMapError(f"rank {needed - 1} has a buffer, but the mesh of `{name}` has {size} ranks")
        return LayoutIR(name, mesh, tuple(processes or range(size)), self.tensors, buffers)


def _rank_mask(spread: Spread) -> int:
    """A bit for each rank."""
    bits = np.zeros(spread.ranks[-1] + 1, dtype=bool)
    bits[spread.ranks] = True
    return int.from_bytes(np.packbits(bits, bitorder="little").tobytes(), "little")
