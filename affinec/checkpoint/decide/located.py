"""Layouts together with the places of their shards, so that those of two checkpoints can be cut and joined."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.formats.base import Checkpoint
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, bounds_of, ints
from affinec.ir.layout import Buffer, LayoutIR, Part, Pieces, Shape


class LocatedLayout(NamedTuple):
    layout: LayoutIR
    places: Sequence[tuple[Checkpoint, Ints]]  # by buffer: where it is stored, and its address on each of its ranks

    @staticmethod
    def of(checkpoint: Checkpoint, layout: LayoutIR) -> LocatedLayout:
        bounds = bounds_of([len(buffer.spread.ranks) for buffer in layout.buffers])
        addresses = np.split(checkpoint.address_of(np.arange(bounds[-1])), bounds[1:-1])
        return LocatedLayout(layout, [(checkpoint, each) for each in addresses][: len(layout.buffers)])

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.layout.tensors.items()}

    @property
    def addresses(self) -> Ints:
        """By shard."""
        return np.concatenate([ints([]), *(addresses for _, addresses in self.places)])

    def only(self, names: Mapping[str, str]) -> LocatedLayout:
        """Just these tensors, each under its new name."""
        held = zip(self.layout.buffers, self.places, strict=True)
        kept = [(b, place) for b, place in held if any(part.tensor in names for part in b.parts)]
        tensors = {names[n]: t._replace(name=names[n]) for n, t in self.layout.tensors.items() if n in names}
        layout = replace(self.layout, tensors=tensors, buffers=tuple(_with_only(buffer, names) for buffer, _ in kept))
        return LocatedLayout(layout, [place for _, place in kept])

    def overlaid(self, other: LocatedLayout) -> LocatedLayout:
        """With the tensors of `other` too. Those that both have get its values, and keep their dtypes if they can."""
        own, theirs = self.layout.tensors, other.layout.tensors
        tensors = {**own, **{n: t._replace(dtype=own[n].dtype) if n in own else t for n, t in theirs.items()}}
        rest = self.only({name: name for name in own if name not in theirs})
        larger = other.layout if other.layout.size > self.layout.size else self.layout
        layout = replace(larger, tensors=tensors, buffers=rest.layout.buffers + other.layout.buffers)
        return LocatedLayout(layout, [*rest.places, *other.places])


def _with_only(buffer: Buffer, names: Mapping[str, str]) -> Buffer:
    """What else a flat buffer holds becomes padding."""
    parts = tuple(part._replace(tensor=names[part.tensor]) for part in buffer.parts if part.tensor in names)
    unused = [_from_the_start(part) for part in buffer.parts if part.tensor not in names]
    unused += [buffer.padding] if buffer.padding else []
    variants, blocks = [pieces.variant for pieces in unused], [pieces.blocks for pieces in unused]
    padding = Pieces(np.concatenate(variants), Blocks.concatenate(blocks)) if unused else None
    return buffer._replace(name=names.get(buffer.name, buffer.name), parts=parts, padding=padding)


def _from_the_start(part: Part) -> Pieces:
    blocks = part.pieces.blocks
    return Pieces(part.pieces.variant, Blocks(blocks.shape, blocks.offset + ints([0, part.base]), blocks.strides))
