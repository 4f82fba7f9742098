"""Builds the layout of what the processes of a group hold in their state dicts."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from affinec.errors import InvalidMapError, suggest
from affinec.geometry.columns import Ints, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape, Tensor
from affinec.layouts.builder import Encoding, LayoutBuilder, Shard, Sharding
from affinec.layouts.dtensor.group_state import GroupState, StateEntry
from affinec.layouts.dtensor.placements import Runs, held_runs, length, possible_cuts
from affinec.model.pairing import map_towards
from affinec.model.tensor_map import TensorLinks, TensorMap

HeldIndices = tuple[Runs, ...]
"""The indices of a tensor that one process holds, by axis."""


def state_layout(
    state: GroupState, like: LayoutIR | None = None, wanted: Collection[str] = (), tensor_map: TensorMap | None = None
) -> LayoutIR:
    """The logical tensors are those of `like`, or else the state dicts' own, under the `wanted` names if they can.

    The keys stand for those tensors through `tensor_map`. By default they keep their names if those are wanted.
    """
    if not state.descriptions:
        raise InvalidMapError(f"no process holds a tensor of the {state.side}")
    tensor_map = tensor_map or _map_towards(state, like.tensors if like else wanted)
    reader = _StateReader(state, like, wanted, tensor_map)
    for name in state.entries:
        reader.add_buffers(name)
    grid = reader.grid
    names = ["process"] if grid.ndim == 1 else ["copy", *map("axis{}".format, range(grid.ndim - 1))]
    return reader.builder.finish(state.side, tuple(zip(names, grid.shape, strict=True)), grid.flatten().tolist())


def _map_towards(state: GroupState, wanted: Collection[str]) -> TensorMap:
    absent = [name for name in state.entries if name not in wanted] if wanted else []
    lacking = [name for name in absent if not any(twin in wanted for twin in state.tied[name])]
    return map_towards(state.config, state.shapes, lacking, wanted) if lacking else TensorMap()


def _meshes(state: GroupState, name: str, entries: Mapping[int, StateEntry]) -> list[Ints]:
    """The processes of each mesh that a partial sum is on."""
    process_of = {position.rank: process for each in state.descriptions for process, position in each.positions.items()}
    found = {
        (entry.placement.mesh, tuple(position.mesh_ranks[entry.placement.mesh_number]))
        for number, entry in entries.items()
        for position in state.descriptions[number].positions.values()
    }
    if len(process_of) < len(state.processes) or any(rank not in process_of for _, ranks in found for rank in ranks):
        raise InvalidMapError(f"`{name}` is Partial, so the source must be one job, and have all the ranks of its mesh")
    return [ints([process_of[rank] for rank in ranks]).reshape(shape) for shape, ranks in sorted(found)]


def _grid(state: GroupState) -> Ints:
    """The layout's processes. A sum runs along axes of a layout, so they are copies of the largest mesh with one."""
    partial = [(name, n, e) for name, by in state.entries.items() for n, e in by.items() if e.placement.partial]
    if not partial:
        return ints(state.processes)
    if state.side == "target":
        message = f"the target's `{partial[0][0]}` is Partial, which only a source can be"
        raise InvalidMapError(message, help="make it Replicate or Shard")
    name, _, largest = max(partial, key=lambda item: math.prod(item[2].placement.mesh))
    alike = {n: entry for _, n, entry in reversed(partial) if entry.placement.mesh == largest.placement.mesh}
    taken = [process for mesh in _meshes(state, name, alike) for process in mesh.flatten().tolist()]
    processes = taken + sorted(set(state.processes) - set(taken))
    if len(set(taken)) < len(taken) or len(processes) % math.prod(largest.placement.mesh):
        raise _no_grid(name)
    return ints(processes).reshape(-1, *largest.placement.mesh)


def _no_grid(name: str) -> InvalidMapError:
    return InvalidMapError(
        f"the mesh on which `{name}` is Partial does not line up with the source's other meshes and processes",
        help="move it in a transfer of its own",
    )


def _lines(grid: Ints, axes: Sequence[int]) -> set[frozenset[int]]:
    """The sets of processes that differ only along `axes`."""
    size = math.prod(grid.shape[axis] for axis in axes)
    return set(map(frozenset, np.moveaxis(grid, axes, range(-len(axes), 0)).reshape(-1, size).tolist()))


def _shard(held: HeldIndices, shape: Shape, links: TensorLinks | None, encoding: Encoding) -> Shard:
    """A process's part of one tensor of `shape`, or of the tensors that its `links` lead to."""
    shard = Shard(tuple(map(length, held)))
    for runs in itertools.product(*map(_placed, held)):
        start, at, size = zip(*runs, strict=True) if runs else ((), (), ())
        shard.add(0, shape, start, size, at, encoding)
    if links is None:
        return shard
    followed = (link for _, _, logical, local, axes in shard.pieces for link in links.follow(logical, local, axes))
    return Shard(shard.shape, ((slot, encoding, logical, local, axes) for slot, logical, local, axes in followed))


def _placed(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Where each run starts in the tensor, where it starts locally, and its length."""
    position = 0
    for start, count in runs:
        yield start, position, count
        position += count


class _StateReader:
    def __init__(
        self, state: GroupState, like: LayoutIR | None, wanted: Collection[str], tensor_map: TensorMap
    ) -> None:
        self.state, self._map = state, tensor_map
        tied = (name for name, names in state.tied.items() if len(names) > 1)
        wanted_keys = {name for name in tied if any(new in wanted for new in tensor_map.names(name))}
        self.builder = LayoutBuilder(
            (like.tensors if like else tensor_map.tensors(state.tensors(wanted_keys))).values()
        )
        # The tensor that the other side has under each key, which matters where it has a tie.
        self._aliases = {b.name: b.parts[0].tensor for b in (like.buffers if like else ()) if len(b.parts) == 1}
        self.grid = _grid(state)
        self._rank_of = {process: rank for rank, process in enumerate(self.grid.flatten().tolist())}
        self._shardings: dict[Hashable, list[tuple[DType, Sharding]]] = {}
        positions = (position for each in state.descriptions for position in each.positions.values())
        self._told_by_shape = {name for position in positions for name in position.local_shapes}

    def add_buffers(self, name: str) -> None:
        """One buffer for each way in which processes store this key."""
        tensors, links = self._contents(name)
        # Keys with the same placements on the same processes share their shardings, so most cost nothing more.
        # A description has one object for each of its dtypes and placements.
        key: tuple[Hashable, ...] = (
            id(links),
            *[(number, entry.dtype, id(entry.placement)) for number, entry in self.state.entries[name].items()],
        )
        if name in self._told_by_shape:
            key += tuple(self._real_shapes(name, self.state.entries[name]).items())
        if (shardings := self._shardings.get(key)) is None:
            shardings = self._shardings[key] = list(self._by_storage(name, links))
        for dtype, sharding in shardings:
            self.builder.add(name, dtype, sharding, tensors)

    def _by_storage(self, name: str, links: TensorLinks | None) -> Iterator[tuple[DType, Sharding]]:
        kinds: dict[tuple[DType, Shape, int], dict[int, StateEntry]] = {}
        for number, entry in self.state.entries[name].items():
            dtype = DType.f32 if entry.placement.merged else entry.dtype
            kinds.setdefault((dtype, entry.placement.partial, entry.placement.scale), {})[number] = entry
        for (dtype, _, scale), entries in kinds.items():
            spread, variants = self.builder.spread(self._held_by_rank(name, entries, self._real_shapes(name, entries)))
            shape, encoding = self.state.shape_of(name), Encoding(Fraction(scale), self._partial_axes(name, entries))
            cut_shapes = {len(shape): shape, 1: (math.prod(shape),)}  # a flattened tensor has indices on one axis
            shards = [_shard(held, cut_shapes[len(held)], links, encoding) for held in variants]
            yield dtype, self.builder.sharding_by_variant(spread, shards)

    def _contents(self, name: str) -> tuple[Sequence[str], TensorLinks | None]:
        """The logical tensors under one key, by its own name or by a tied one, and the links to them if it has any."""
        side, shape, tensors = self.state.side, self.state.shape_of(name), self.builder.tensors
        if (
            len(self.state.tied[name]) == 1
            and name in tensors
            and tensors[name].shape == shape
            and self._map.keeps(name)
        ):
            return (name,), None
        key, found = self._holding(name)
        self._map.check(Tensor(key, None, shape))
        mapped = self._map.old.get(key)
        for tensor, mine in zip(found, map(self._map.new.get, mapped.names) if mapped else [shape], strict=True):
            if mine != (theirs := tensors[tensor].shape):
                raise InvalidMapError(
                    f"`{tensor}` has the shape {list(mine or ())} in the {side} and {list(theirs)} on the other side",
                    help="a plain tensor counts as whole; if it is a shard, name its preset",
                )
        return found, mapped.links if mapped else None

    def _holding(self, name: str) -> tuple[str, Sequence[str]]:
        """Among the names of a key's memory, one that leads to the layout's tensors, and those tensors."""
        side, tensors = self.state.side, self.builder.tensors
        found: dict[tuple[str, ...], str] = {}
        for key in self.state.tied[name]:
            meant = self._map.names(key)
            if len(meant) == 1 and meant[0] not in tensors:
                meant = (self._aliases.get(meant[0], meant[0]),)
            if all(tensor in tensors for tensor in meant):
                found.setdefault(meant, key)
        if not found:
            lacking = next(tensor for tensor in self._map.names(name) if tensor not in tensors)
            as_published = f" as `{lacking}`" if lacking != name else ""
            raise InvalidMapError(
                f"the {side} has `{name}`, which the other side lacks{as_published}",
                help=suggest(lacking, tensors.keys() - self.state.entries.keys())
                or "both sides must hold the same model, and be quantized alike",
            )
        if len(found) > 1:
            first, second, *_ = (meant[0] for meant in found)
            raise InvalidMapError(
                f"`{first}` and `{second}` are the same memory in the {side}, but two tensors elsewhere",
                help="tie them on both sides or on neither",
            )
        ((meant, key),) = found.items()
        return key, meant

    def _real_shapes(self, name: str, entries: Mapping[int, StateEntry]) -> dict[int, Shape]:
        """The local shapes by process, where the placements can be read in two ways."""
        return {
            process: tuple(position.local_shapes[name])
            for number in entries
            for process, position in self.state.descriptions[number].positions.items()
            if name in position.local_shapes
        }

    def _held_by_rank(
        self, name: str, entries: Mapping[int, StateEntry], real: Mapping[int, Shape]
    ) -> dict[int, HeldIndices]:
        """Where the placements can be read in two ways, the `real` shapes of the local tensors tell which holds."""
        fitting: list[dict[int, HeldIndices]] = []
        for choice in (0, -1) if real else (0,):
            held = {}
            for number, (_, _, placement, _) in entries.items():
                cuts = possible_cuts(placement.cut_shape, placement.cuts, placement.mesh)[choice]
                for process, position in self.state.descriptions[number].positions.items():
                    coordinate = position.coordinates[placement.mesh_number] if cuts else ()
                    runs = held_runs(placement.cut_shape, cuts, placement.mesh, coordinate)
                    held[process] = tuple((run,) for run in placement.box) or runs
            if held not in fitting and all(tuple(map(length, held[p])) == shape for p, shape in real.items()):
                fitting.append(held)
        if len(fitting) != 1:
            raise InvalidMapError(
                f"`{name}` is an uneven _StridedShard, and its local shapes fit "
                f"{'both FSDP2 and' if fitting else 'neither FSDP2 nor'} distribute_tensor, which cut it differently",
                help="pad it to a multiple of the mesh's size, or describe it in a spec",
            )
        return {self._rank_of[process]: held for process, held in fitting[0].items()}

    def _partial_axes(self, name: str, entries: Mapping[int, StateEntry]) -> tuple[int, ...]:
        """The axes of the layout along which the tensor's addends lie."""
        partial = next(iter(entries.values())).placement.partial
        if not partial:
            return ()
        groups = {line for mesh in _meshes(self.state, name, entries) for line in _lines(mesh, partial)}
        for count in range(1, self.grid.ndim + 1):
            for axes in itertools.combinations(range(self.grid.ndim), count):
                if groups <= _lines(self.grid, axes):
                    return axes
        raise _no_grid(name)
