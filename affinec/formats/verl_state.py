"""Reads what verl saves beside the model. Each rank's `optimizer.state_dict()` has positions, and no names.

verl gives its optimizer `model.parameters()`, whose order is that of the model's file. The saved shapes must bear that
out. Under FSDP1 a position is a *unit*: the parameters of a layer, or all the others, end to end and cut as one.
"""

import itertools
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from affinec.errors import FormatError
from affinec.formats.archives import Archive, is_tensor
from affinec.formats.base import Checkpoint
from affinec.formats.chunks import ByteRuns
from affinec.formats.inputs import InputFiles, Stored, counts
from affinec.formats.pickles import reading, text_of
from affinec.formats.saved_dtensors import SavedPlacement, SavedShard, saved_shard
from affinec.formats.state import StateBuilder, TrainerState, is_scalar, not_elementwise
from affinec.formats.verl_output import rank_file
from affinec.geometry.columns import bounds_of, ints
from affinec.ir.layout import Shape
from affinec.model.description import HEAD
from affinec.model.wrappers import without_wrappers

_LAYER = re.compile(r".*?\.\d+\.")


@contextmanager
def opened(files: InputFiles, path: Path) -> Iterator[Archive]:
    with reading(path, "verl"):
        archive = Archive(files.add(path))
        archive.check_rank()
        yield archive


class _PositionState(NamedTuple):
    """What one rank has at one position."""

    numbers: dict[str, Any]
    roles: dict[str, SavedShard]


_NO_STATE = _PositionState({}, {})


class VerlStateReader:
    def __init__(self, checkpoint: Checkpoint, placements: Mapping[str, Mapping[int, SavedPlacement]]) -> None:
        """`placements` are those of the model's tensors, by rank."""
        self._checkpoint, self._placements, self._ranks = checkpoint, placements, checkpoint.ranks
        self._builder = StateBuilder("verl", checkpoint.files, checkpoint.forms)
        self._is_sharded = any(by_rank[0].cuts for by_rank in placements.values() if 0 in by_rank)
        self._groups: list[Any] = []
        self._by_rank: list[dict[int, _PositionState]] = []

    def _opened(self, kind: str, rank: int) -> AbstractContextManager[Archive]:
        return opened(self._checkpoint.files, self._checkpoint.path / rank_file(kind, len(self._ranks), rank))

    def read(self) -> TrainerState:
        for rank in self._ranks:
            with self._opened("optim", rank) as archive:
                self._groups = archive.value["param_groups"]
                for group in self._groups if rank == 0 else ():
                    self._builder.add_group(group, archive)
                self._by_rank.append({n: self._state(archive, each) for n, each in archive.value["state"].items()})
        with reading(f"the optimizer's state in {self._checkpoint.path}", "verl"):
            roles = [shard for state in self._by_rank[0].values() for shard in state.roles.values()]
            if self._is_sharded and roles and not any(shard.placement.cuts for shard in roles):
                self._add_flat()
            else:
                self._add_by_parameter()
        self._read_progress()
        return self._builder.state

    def _state(self, archive: Archive, saved: Mapping[str, Any]) -> _PositionState:
        state = _PositionState({}, {})
        for key, value in saved.items():
            shard = saved_shard(archive, value, self._checkpoint.chunked) if is_tensor(value) else None
            if shard and not is_scalar(key, shard.placement.whole, ()):
                state.roles[text_of(key)] = shard
            else:
                state.numbers[text_of(key)] = self._builder.number(shard.stored) if shard else value
        return state

    def _read_progress(self) -> None:
        """verl takes the iteration from the name of the step's folder."""
        state, path = self._builder.state, Path(os.path.abspath(self._checkpoint.path))
        if any(path.glob("extra_state_world_size_*.pt")):
            with self._opened("extra_state", 0) as archive:
                if (scheduler := archive.value["lr_scheduler"]) is not None:
                    state.scheduler = self._builder.plain_items(scheduler, "the scheduler's ", archive)
                if "global_step" in archive.value:
                    state.iteration = counts([archive.value["global_step"]])[0]
        if step := re.fullmatch(r"global_step_(\d+)", path.parent.name):
            state.iteration = int(step[1])

    def _parameters(self) -> dict[str, Shape]:
        """In order, and with one name of a tie. FSDP leaves a module's buffers as plain tensors."""
        first: dict[int, str] = {}
        for name, stored in self._checkpoint.buffers(0).items():
            if self._placements[name][0].coordinate or not self._is_sharded:
                first.setdefault(stored.address, name)
        return {name: self._placements[name][0].whole for name in first.values()}

    def _shape_at(self, position: int) -> Shape | None:
        roles = self._by_rank[0].get(position, _NO_STATE).roles
        if len(shapes := {shard.placement.whole for shard in roles.values()}) > 1:
            raise not_elementwise(f"position {position}", min(roles), "of another shape than the rest of its state")
        return next(iter(shapes), None)

    def _add_by_parameter(self) -> None:
        """Under FSDP2, each role is a DTensor that is placed as its parameter is."""
        if all("param_names" in group for group in self._groups):
            own = {without_wrappers(name): name for name in self._placements}
            members = [[own.get(without_wrappers(n), n) for n in group["param_names"]] for group in self._groups]
        else:
            shapes = [list(map(self._shape_at, group["params"])) for group in self._groups]
            members = _names_by_position(shapes, self._parameters())
        for number, (group, names) in enumerate(zip(self._groups, members, strict=True)):
            for (position, name), rank in itertools.product(zip(group["params"], names, strict=True), self._ranks):
                numbers, roles = self._by_rank[rank].get(position, _NO_STATE)
                values = numbers | {role: shard.stored for role, shard in roles.items()}
                self._builder.add(name, number, values, rank, group.get("step"))
                for role, (_, placement) in roles.items():
                    if placement._replace(local=()) != self._placements[name][rank]._replace(local=()):
                        raise not_elementwise(name, role, "sharded otherwise than the parameter")

    def _add_flat(self) -> None:
        """Under FSDP1, the ranks' tensors end to end are a unit. The model's files cut each parameter by its rows."""
        parameters, forms = self._parameters(), list(map(self._checkpoint.forms, self._ranks))
        if len(self._groups) > 1 or any(len(self._placements[name][0].coordinate) > 1 for name in parameters):
            raise ValueError("under FSDP1, affinec reads that of one group on a mesh of one axis")
        saved = [[state[n] for state in self._by_rank if n in state] for n in self._groups[0]["params"]]
        role = min(role for state in self._by_rank[0].values() for role in state.roles)
        sizes = [sum(math.prod(state.roles[role].stored.shape) for state in states) for states in saved]
        for names, states, size in zip(_flat_units(sizes, parameters, len(self._ranks)), saved, sizes, strict=True):
            numbers, roles = states[0]
            if any(state.numbers != numbers for state in states):
                raise ValueError(f"the ranks disagree on the step of `{names[0]}`")
            places = list(itertools.product(names, self._ranks))
            shapes = [forms[rank][name][1] for name, rank in places]
            cut = {role: self._cut([state.roles[role].stored for state in states], size, shapes) for role in roles}
            for index, (name, rank) in enumerate(places):
                values = numbers | {role: cut[role][index] for role in roles}
                self._builder.add(name, 0, values, rank, self._groups[0].get("step"))

    def _cut(self, flat: list[Stored], size: int, shapes: list[Shape]) -> list[Stored]:
        """Tensors of these shapes, from the start of some flat ones that have `size` elements together."""
        dtype, lengths = flat[0].dtype, ints([math.prod(part.shape) for part in flat])
        if lengths.sum() != size or any(part.dtype != dtype for part in flat):
            raise ValueError("the moments of a unit differ in size or in dtype")
        whole = ByteRuns.of(ints([part.address for part in flat]), lengths * dtype.size)
        bounds = (bounds_of([math.prod(shape) for shape in shapes]) * dtype.size).tolist()
        addresses = (self._checkpoint.chunked.add_runs(whole.between(*span)) for span in itertools.pairwise(bounds))
        return [Stored(dtype, shape, address, flat[0].path) for shape, address in zip(shapes, addresses, strict=True)]


def _unproven(why: str) -> FormatError:
    return FormatError(
        f"verl saved the optimizer's state by position, and {why}",
        help="if the files are of one run, save them with an optimizer that is made of `model.named_parameters()`",
    )


def _names_by_position(groups: Sequence[Sequence[Shape | None]], parameters: Mapping[str, Shape]) -> list[list[str]]:
    """`groups` have the shape of the state at each position, or None if it has none."""
    if len(groups) == 1 and len(groups[0]) == len(parameters):
        members = [list(parameters)]
    else:
        # Only its shape can show a parameter's group, as where vectors have no weight decay.
        members = [[name for name, shape in parameters.items() if shape in held] for held in map(set, groups)]
    for number, (shapes, names) in enumerate(zip(groups, members, strict=True)):
        if len(shapes) != len(names):
            raise _unproven(f"the shapes do not show which {len(shapes)} of the parameters group {number} has")
        for position, (shape, name) in enumerate(zip(shapes, names, strict=True)):
            if shape not in (None, parameters[name]):
                raise _unproven(
                    f"it does not match the model: position {position} of group {number} is {list(shape or ())}, "
                    f"where the model has `{name}` of {list(parameters[name])}"
                )
    if len({name for names in members for name in names}) < sum(map(len, members)):
        raise _unproven("two groups have parameters of one shape")
    return members


def _flat_units(sizes: Sequence[int], parameters: Mapping[str, Shape], ranks: int) -> list[list[str]]:
    """The parameters at each position under FSDP1. `sizes` are the elements that all ranks have of each.

    Its state dict has a copy of a tied head, which only the sizes give away.
    """

    def fit(units: list[list[str]], multiple: int) -> bool:
        numels = [sum(math.prod(parameters[name]) for name in unit) for unit in units]
        return list(sizes) == [numel + -numel % multiple for numel in numels]

    for names in (list(parameters), [name for name in parameters if name != HEAD]):
        by_layer: dict[str, list[str]] = {"": []}  # the outermost unit comes first
        for name in names:
            by_layer.setdefault(layer[0] if (layer := _LAYER.match(name)) else "", []).append(name)
        if fit(units := list(filter(None, by_layer.values())), ranks):
            return units
        if fit(units := [[name] for name in names], 1):  # with `use_orig_params`
            return units
    raise _unproven(f"its {len(sizes)} flat tensors are neither the model's layers nor its parameters")
