"""What the processes of a group hold on one side of a transfer, and which logical tensors that makes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from affinec.errors import InvalidMapError
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape, Tensor
from affinec.layouts.dtensor.placements import Cut
from affinec.layouts.presets.specs import Config, Preset


class TensorPlacement(NamedTuple):
    """A tensor's whole shape and its placements. A plain tensor has no mesh."""

    shape: Shape
    mesh_number: int = -1  # among the meshes of the process
    mesh: Shape = ()
    cuts: tuple[Cut, ...] = ()
    partial: tuple[int, ...] = ()  # mesh axes
    scale: int = 1  # the sum of the addends is the value times this
    box: tuple[tuple[int, int], ...] = ()  # of a ShardedTensor: the start and the size of this shard, by axis
    flat: bool = False  # whether it is flattened before it is cut
    merged: bool = False  # whether adapters are merged into it. Its buffer then counts as f32, to be rounded only once

    @property
    def cut_shape(self) -> Shape:
        return (math.prod(self.shape),) if self.flat else self.shape


class StateEntry(NamedTuple):
    """One key of a state dict."""

    name: str
    dtype: DType
    placement: TensorPlacement
    tied_to: str  # the first key with the same memory, which is mostly its own


def pack_entries(entries: Sequence[StateEntry]) -> list[Any]:
    """The entries as a JSON value, in which each distinct dtype and placement stands once."""
    kinds: dict[tuple[DType, TensorPlacement], int] = {}
    numbers = [kinds.setdefault(entry[1:3], len(kinds)) for entry in entries]
    ties = {entry.name: entry.tied_to for entry in entries if entry.tied_to != entry.name}
    return [list(kinds), [entry.name for entry in entries], numbers, ties]


def unpack_entries(packed: Sequence[Any]) -> list[StateEntry]:
    described, names, numbers, ties = packed
    kinds = []
    for dtype, (shape, mesh_number, mesh, cuts, partial, scale, box, *flags) in described:
        cuts, box = tuple(Cut(*cut) for cut in cuts), tuple(map(tuple, box))
        placement = TensorPlacement(tuple(shape), mesh_number, tuple(mesh), cuts, tuple(partial), scale, box, *flags)
        kinds.append((DType(dtype), placement))
    described = zip(names, map(kinds.__getitem__, numbers), strict=True)
    return [StateEntry(name, dtype, placement, ties.get(name, name)) for name, (dtype, placement) in described]


class MeshPosition(NamedTuple):
    """Where one process is in its meshes."""

    rank: int  # in the world of its own job, as meshes count
    coordinates: list[list[int]]  # by mesh
    mesh_ranks: list[list[int]]  # by mesh, for those that have a partial sum
    local_shapes: dict[str, list[int]]  # of the tensors whose placements can be read in two ways


class Description(NamedTuple):
    """The entries of a state dict, and all the processes that have just these."""

    entries: list[StateEntry]
    positions: dict[int, MeshPosition]  # by process


@dataclass(frozen=True)
class GroupState:
    """The state dicts of one side, over the whole group."""

    side: str  # "source" or "target", for messages
    descriptions: Sequence[Description]
    preset: Preset | None
    config: Config
    named_by: list[int]  # the processes that named the preset
    model_configs: Sequence[Config] = ()  # of its models. One that the user gave stands for those of a source

    @property
    def processes(self) -> list[int]:
        return sorted(process for description in self.descriptions for process in description.positions)

    @cached_property
    def entries(self) -> dict[str, dict[int, StateEntry]]:
        """By name, then by the number of each description that has it."""
        found: dict[str, dict[int, StateEntry]] = {}
        for number, description in enumerate(self.descriptions):
            for entry in description.entries:
                found.setdefault(entry.name, {})[number] = entry
        return found

    @cached_property
    def forms(self) -> dict[str, tuple[DType, Shape]]:
        """The dtype and the whole shape of each key, in the first description that has it."""
        found: dict[str, tuple[DType, Shape]] = {}
        for description in self.descriptions:
            for name, dtype, placement, _ in description.entries:
                if name not in found:
                    found[name] = dtype, placement.shape
        return found

    @cached_property
    def tied(self) -> dict[str, list[str]]:
        """For each name, all the names of its memory, in order. An empty shard cannot tell, so any process may."""
        tied = {name: [name] for name in self.entries}
        ties = [(name, other) for each in self.descriptions for name, _, _, other in each.entries if name != other]
        order = {name: number for number, name in enumerate(self.entries)} if ties else {}
        for name, other in ties:
            if tied[name] is not tied[other]:
                names = sorted(tied[name] + tied[other], key=order.__getitem__)
                tied.update(dict.fromkeys(names, names))
        return tied

    @cached_property
    def _disputed(self) -> set[str]:
        """The keys on whose shape the descriptions differ."""
        entries = (entry for description in self.descriptions[1:] for entry in description.entries)
        return {name for name, _, placement, _ in entries if placement.shape != self.forms[name][1]}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: self.shape_of(name) for name in self.entries}

    def shape_of(self, name: str) -> Shape:
        if name not in self._disputed:
            return self.forms[name][1]
        shapes = {e.placement.shape: min(self.descriptions[n].positions) for n, e in self.entries[name].items()}
        found = " and ".join(f"{list(shape)} on process {process}" for shape, process in list(shapes.items())[:2])
        raise InvalidMapError(
            f"the {self.side}'s `{name}` has the shape {found}",
            help="a plain tensor counts as whole; if these are shards, name their preset",
        )

    def tensors(self, wanted: Collection[str] = ()) -> Iterator[Tensor]:
        """A tensor for each key. Of tied keys it takes the first that is `wanted`, or else the first."""
        for name, names in self.tied.items():
            if len(names) == 1 or name == next((other for other in names if other in wanted), names[0]):
                dtype, entries = self.forms[name][0], self.entries[name].values()
                if len(entries) > 1:
                    dtype = max((entry.dtype for entry in entries), key=lambda dtype: dtype.size)
                yield Tensor(name, dtype, self.shape_of(name))
