"""One rank's part of a DTensor in a file of `torch.save`, which records its own placements."""

import itertools
from typing import Any, NamedTuple

from affinec.formats.archives import Archive, checked_shape, unwrapped
from affinec.formats.chunks import ChunkedTensors
from affinec.formats.inputs import Stored, counts
from affinec.formats.pickles import attributes
from affinec.ir.layout import Shape
from affinec.layouts.builder import Shard
from affinec.layouts.dtensor.placements import Cut, Runs, held_runs, length, possible_cuts

_MAX_SPLIT_FACTOR = 1 << 10


class SavedPlacement(NamedTuple):
    """Which part of a tensor one rank saved. A plain tensor has no cuts."""

    whole: Shape
    local: Shape
    cuts: tuple[Cut, ...] = ()
    coordinate: Shape = ()  # in the DTensor's mesh


class SavedShard(NamedTuple):
    stored: Stored
    placement: SavedPlacement


def saved_shard(archive: Archive, value: Any, chunked: ChunkedTensors) -> SavedShard:
    """A DTensor or a plain tensor among the values of an archive. Use it under `pickles.reading`."""
    value = unwrapped(value)
    is_dtensor = value.kind == "_rebuild_from_type_v2" and value.arguments[1].kind == "DTensor"
    fields = attributes(value.arguments[3]) if is_dtensor else {"_local_tensor": value}
    saved = archive.tensor(fields["_local_tensor"])
    placement = SavedPlacement(saved.shape, saved.shape)
    if is_dtensor:
        whole = checked_shape(value.arguments[2][2], saved.dtype)
        placement = _placement(whole, saved.shape, _spec_fields(fields["_spec"]))
    stored = Stored(saved.dtype, saved.shape, chunked.add_saved(saved), archive.file.path)
    return SavedShard(stored, placement)


def _spec_fields(spec: Any) -> dict[str, Any]:
    """torch pickles the attributes of a `DTensorSpec`, and affinec the arguments of its constructor."""
    return dict(zip(("mesh", "placements"), spec.arguments, strict=False)) | attributes(spec.state)


def _placement(whole: Shape, local: Shape, spec: dict[str, Any]) -> SavedPlacement:
    cuts = []
    for mesh_axis, placement in enumerate(spec["placements"]):
        if placement.kind in ("Shard", "_StridedShard"):
            fields = attributes(placement.state)
            axis, factor = counts([fields["dim"] % len(whole), fields.get("split_factor", 1)])
            if not 0 < factor <= _MAX_SPLIT_FACTOR:
                raise ValueError(f"it has a split factor of {factor}")
            cuts.append(Cut(mesh_axis, axis, factor))
        elif placement.kind != "Replicate":
            raise ValueError(f"it is placed as {placement.kind}, which no weight is")
    return SavedPlacement(whole, local, tuple(cuts), counts(attributes(spec["mesh"].state)["_coordinate_on_dim"]))


def shards_of(by_rank: dict[int, SavedPlacement]) -> dict[int, Shard]:
    """The mesh's shape is taken from the ranks' coordinates: releases of torch pickle the mesh itself in many ways."""
    if len({(each.whole, each.cuts) for each in by_rank.values()}) > 1:
        raise ValueError("the ranks disagree on its shape or its placements")
    whole, _, cuts, _ = next(iter(by_rank.values()))
    mesh = tuple(1 + max(along) for along in zip(*(each.coordinate for each in by_rank.values()), strict=True))
    for order in possible_cuts(whole, cuts, mesh):  # FSDP2's comes first
        held = {rank: held_runs(whole, order, mesh, each.coordinate) for rank, each in by_rank.items()}
        shards = {rank: _shard(whole, runs) for rank, runs in held.items()}
        if all(_same_shape(shards[rank].shape, each.local) for rank, each in by_rank.items()):
            return shards
    raise ValueError(f"the shapes of its shards are not those that its placements give {list(whole)}")


def _same_shape(one: Shape, other: Shape) -> bool:
    return one == other or (0 in one and 0 in other)


def _shard(whole: Shape, held: tuple[Runs, ...]) -> Shard:
    shard = Shard(tuple(map(length, held)))
    placed = [[(start, size, length(runs[:index])) for index, (start, size) in enumerate(runs)] for runs in held]
    for box in itertools.product(*placed):
        start, size, at = zip(*box, strict=True) if box else ((), (), ())
        shard.add(0, whole, start, size, at)
    return shard
