"""verl's FSDP checkpoints: each rank's `torch.save` of a state dict of DTensors, which record their own placements."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from affinec.errors import FormatError
from affinec.formats.archives import Archive, checked_shape, is_tensor, unwrapped
from affinec.formats.base import Checkpoint
from affinec.formats.inputs import Stored, counts
from affinec.formats.pickles import attributes, reading, text_of
from affinec.formats.trainer_state import NOT_TENSORS, NOT_THE_MODEL
from affinec.ir.layout import MAX_PROCESSES, LayoutIR, Shape, Tensor
from affinec.layouts.builder import LayoutBuilder, Shard, Sharding
from affinec.layouts.dtensor.placements import Cut, Runs, held_runs, length, possible_cuts

_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt")
_MAX_SPLIT_FACTOR = 1 << 10


class _SavedPlacement(NamedTuple):
    """Which part of a tensor one rank saved. A plain tensor has no cuts."""

    whole: Shape
    local: Shape
    cuts: tuple[Cut, ...] = ()
    coordinate: Shape = ()  # in the DTensor's mesh


class VerlFsdp(Checkpoint):
    @staticmethod
    def detect(path: Path) -> bool:
        return path.is_dir() and any(name.startswith("model") and _FILE.fullmatch(name) for name in os.listdir(path))

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path, prefix)
        files = [match for name in sorted(os.listdir(path)) if (match := _FILE.fullmatch(name))]
        sizes = sorted({int(match[2]) for match in files if match[1] == "model"})
        if len(sizes) > 1 or not 0 < sizes[0] <= MAX_PROCESSES:
            raise FormatError(f"{path} has model files for the world sizes {sizes}", help="keep those of one run")
        self.leave_out(NOT_THE_MODEL, (match[1] for match in files if match[1] != "model"))
        self._buffers: list[dict[str, Stored]] = []
        self._paths: list[Path] = []
        placements: dict[str, dict[int, _SavedPlacement]] = {}
        for rank in range(sizes[0]):
            self._paths.append(path / f"model_world_size_{sizes[0]}_rank_{rank}.pt")
            self._buffers.append({})
            for name, stored, placement in self._read(self._paths[rank]):
                self._buffers[rank][name], placements.setdefault(name, {})[rank] = stored, placement
        if not placements:
            raise FormatError(f"the model files of {path} hold no tensors")
        self.ranks = list(range(sizes[0]))
        self.layout = self._layout(placements)

    def buffers(self, rank: int) -> dict[str, Stored]:
        return dict(self._buffers[rank]) if rank < len(self._buffers) else {}

    def home(self, rank: int) -> Path:
        return self._paths[rank] if rank < len(self._paths) else self.path

    def _read(self, path: Path) -> Iterator[tuple[str, Stored, _SavedPlacement]]:
        with reading(path, "verl"):
            archive = Archive(self.files.add(path))
            archive.check_rank()
            state = {text_of(name): value for name, value in archive.value.items()}
        self.leave_out(NOT_TENSORS, (name for name, value in state.items() if not is_tensor(value)))
        for short, name in self.select([name for name, value in state.items() if is_tensor(value)]).items():
            with reading(f"`{name}` in {path}", "verl"):
                value = unwrapped(state[name])
                is_dtensor = value.kind == "_rebuild_from_type_v2" and value.arguments[1].kind == "DTensor"
                fields = attributes(value.arguments[3]) if is_dtensor else {"_local_tensor": value}
                saved = archive.tensor(fields["_local_tensor"])
                placement = _SavedPlacement(saved.shape, saved.shape)
                if is_dtensor:
                    whole = checked_shape(value.arguments[2][2], saved.dtype)
                    placement = _placement(whole, saved.shape, attributes(fields["_spec"].state))
                yield short, Stored(saved.dtype, saved.shape, self.chunked.add_saved(saved), path), placement

    def _layout(self, placements: dict[str, dict[int, _SavedPlacement]]) -> LayoutIR:
        builder, shardings = LayoutBuilder(), dict[Any, Sharding]()
        for name, by_rank in placements.items():
            first, key = min(by_rank), tuple(by_rank.items())
            dtype = self._buffers[first][name].dtype
            builder.tensors[name] = Tensor(name, dtype, by_rank[first].whole)
            if key not in shardings:
                with reading(f"`{name}` in {self.path}", "verl"):
                    shardings[key] = builder.sharding(_shards(by_rank))
            builder.add(name, dtype, shardings[key], [name])
        return builder.finish("verl", (("rank", len(self.ranks)),))


def _placement(whole: Shape, local: Shape, spec: dict[str, Any]) -> _SavedPlacement:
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
    return _SavedPlacement(whole, local, tuple(cuts), counts(attributes(spec["mesh"].state)["_coordinate_on_dim"]))


def _shards(by_rank: dict[int, _SavedPlacement]) -> dict[int, Shard]:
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
