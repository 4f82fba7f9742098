"""One step of DeepSpeed's `save_checkpoint`, for ZeRO stages 0 to 3.

The model states name the parameters of each optimizer group, in order. Their f32 values are in the optimizer states,
one file a rank, as flat partitions. Stages 1 and 2 lay a group's parameters end to end and cut the whole. Stage 3 pads
and cuts each parameter, and lays a rank's parts end to end. Buffers and frozen parameters are in the model states.
The optimizer's moments are flat partitions too, cut in the same way.
"""

import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from affinec.errors import FormatError, option, some
from affinec.formats.archives import Archive, SavedTensor, checked_shape, is_tensor
from affinec.formats.base import Checkpoint
from affinec.formats.chunks import ByteRuns
from affinec.formats.inputs import Stored, counts
from affinec.formats.model_entries import NOT_TENSORS, NOT_THE_MODEL
from affinec.formats.pickles import reading, text_of
from affinec.formats.state import StateBuilder, TrainerState, is_scalar, not_elementwise
from affinec.geometry.columns import Ints, bounds_of, ceildiv, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape

MODEL_STATES = "mp_rank_00_model_states.pt"
_OPTIMIZER_STATES = re.compile(r"((?:bf16_)?zero_pp_rank_)(\d+)(_?mp_rank_00_optim_states\.pt)")
_STAGE_3_GROUPS, _GROUPS = "fp32_flat_groups", "single_partition_of_fp32_groups"

_UNSUPPORTED = {
    r".*expert_.*_states\.pt": "expert parallelism",
    r"layer_\d+-model_.*states\.pt": "pipeline parallelism",
    r".*mp_rank_0*[1-9]\d*_(model|optim)_states\.pt": "tensor or pipeline parallelism",
}

_DEEPSPEEDS_OWN = re.compile(
    r"module|optimizer|lr_scheduler|global_steps|buffer_names|shared_params|(frozen_)?param_(shapes|fragments)|ds_.*|"
    r"[dm]p_world_size|sparse_tensor_module_names|checkpoint_parallel_dimensions|universal_checkpoint_info"
)
"""Keys of the model states that a new checkpoint has its own values for. The others are counters and client state."""


def stage_3_model_states(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{MODEL_STATES}"


def _unsupported(folder: Path, feature: str) -> FormatError:
    message = f"{folder} is a DeepSpeed checkpoint with {feature}, which affinec does not read"
    return FormatError(message, help="load it in DeepSpeed, and save the gathered model")


def _flat(saved: SavedTensor) -> SavedTensor:
    if not saved.contiguous:
        raise ValueError("a partition is not contiguous")
    return saved


def _configured(model_states: Any, *keys: str) -> Any:
    """A value of the run's config, or None. Older releases save only the path of a config that was a file."""
    value = model_states.get("ds_config")
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def has_round_robin(model_states: Any) -> bool:
    """It reorders a group's flat tensor, which DeepSpeed's code for universal checkpoints overlooks."""
    return _configured(model_states, "zero_optimization", "round_robin_gradients") is True


def group_numbers(builder: StateBuilder, groups: list[Any], archive: Archive) -> dict[int, int]:
    """Adds the groups, and returns that of each flat tensor. Stage 3 may cut a group into several."""
    for group in groups:
        builder.add_group(group, archive)
    return {flat: number for number, group in enumerate(groups) for flat in group["params"]}


class Zero(Checkpoint):
    """One rank that holds every tensor whole."""

    joins_shards = keeps_order = True

    @staticmethod
    def detect(path: Path) -> bool:
        names = os.listdir(path) if path.is_dir() else []
        return any(re.fullmatch(r".*mp_rank_\d+_(model|optim)_states\.pt", n) for n in names)

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path, prefix)
        names = sorted(os.listdir(path))
        for pattern, feature in _UNSUPPORTED.items():
            if any(re.fullmatch(pattern, name) for name in names):
                raise _unsupported(path, feature)
        self._stage_3 = self._is_stage_3(names)
        self._shapes: list[dict[str, Shape]] = []  # of the parameters in each flat tensor
        self._model_states = path / (stage_3_model_states(0) if self._stage_3 else MODEL_STATES)
        self._optimizer_states = [match for name in names if (match := _OPTIMIZER_STATES.fullmatch(name))]
        with self._opened(self._model_states) as archive:
            found = self._tensors(archive)
            self.leave_out(NOT_THE_MODEL, (key for key in ("optimizer", "lr_scheduler") if archive.value.get(key)))
        self._buffers = {short: found[name] for short, name in self.select(list(found)).items()}

    def _is_stage_3(self, names: list[str]) -> bool:
        return any(re.fullmatch(r"zero_pp_rank_.*_model_states\.pt", name) for name in names)

    def buffers(self, rank: int) -> dict[str, Stored]:
        return dict(self._buffers) if rank == 0 else {}

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Archive]:
        with reading(path, "DeepSpeed"):
            archive = Archive(self.files.add(path))
            archive.check_rank()
            yield archive

    def _tensors(self, archive: Archive) -> dict[str, Stored]:
        """In the order of the model's state dict."""
        states = archive.value
        if states.get("ds_autoep_layers") or states.get("autoep_layers"):
            raise _unsupported(self.path, "expert parallelism")
        found: dict[str, Stored] = {}
        if groups := states.get("param_shapes"):
            found = self._trained(groups if isinstance(groups, list) else [groups], archive)
        elif self._stage_3:
            raise _unsupported(self.path, "ZeRO stage 3 and no optimizer")
        found_in_parts = set(found)
        shared = {text_of(name): text_of(owner) for name, owner in (states.get("shared_params") or {}).items()}
        buffers, module = set(map(text_of, states.get("buffer_names", ()))), states["module"]
        for name, value in module.items():
            if not is_tensor(value):
                self.leave_out(NOT_TENSORS, [text_of(name)])
            elif text_of(name) not in found:
                found[name] = self._whole(archive.tensor(value), widen=bool(groups) and name in buffers)
        # A tied weight is in the state dict under each of its names, and in a group under one of them.
        found |= {name: found[owner] for name, owner in shared.items() if self._is_tie(found, name, owner)}
        if self._stage_3 and self.finds_model:
            saved = {*found_in_parts, *buffers, *(name for name in shared if shared[name] in found_in_parts)}
            self._refuse_unsaved([name for name in found if name not in saved and found[name].shape == (0,)])
        if not found:
            raise ValueError("it holds no tensors")
        return {name: found[name] for name in {**module, **found} if name in found}

    def _refuse_unsaved(self, names: list[str]) -> None:
        """Stage 3 saves an empty tensor for a parameter that is neither frozen nor given to the optimizer."""
        if names:
            raise FormatError(
                f"{self.path} has no values for {some(names)}: ZeRO-3 saves only parameters that are trained or frozen",
                help=f"{option('prefix', '')} with {option('ignore', names[0])} converts the others",
            )

    def _is_tie(self, found: dict[str, Stored], name: str, owner: str) -> bool:
        """Below stage 3 DeepSpeed goes by addresses, so it takes all empty parameters for one."""
        return owner in found and (self._stage_3 or name not in found or found[name].shape == found[owner].shape)

    def _whole(self, saved: SavedTensor, widen: bool) -> Stored:
        """Buffers are widened to f32 like the parameters around them, as DeepSpeed's own merge does."""
        dtype = DType.f32 if widen and saved.dtype in (DType.f16, DType.bf16) else saved.dtype
        return Stored(dtype, saved.shape, self.chunked.add_saved(saved, dtype), self._model_states)

    def _trained(self, groups: list[Any], archive: Archive) -> dict[str, Stored]:
        """The tensors that are partitioned."""
        self._shapes = [{text_of(n): checked_shape(size, DType.f64) for n, size in group.items()} for group in groups]
        masters, size = self._masters(archive)
        frozen = archive.value.get("frozen_param_shapes") if self._stage_3 else None
        return masters | dict(self._frozen(frozen or {}, size))

    def _masters(self, archive: Archive) -> tuple[dict[str, Stored], int]:
        """The trained weights in f32, and the number of ranks."""
        partitions, gaps = self._partitions()
        self._gaps = gaps or [None] * len(self._shapes)
        if self._stage_3:
            shapes = {name: shape for flat in self._shapes for name, shape in flat.items()}
            return dict(self._cut_apart(shapes, partitions)), len(partitions)
        by_group = zip(self._shapes, zip(*partitions, strict=True), self._gaps, strict=True)
        return {name: stored for group in by_group for name, stored in self._cut_together(*group)}, len(partitions)

    def read_state(self) -> TrainerState | None:
        if not self._shapes:
            raise FormatError(f"{self.path} was saved without ZeRO, and affinec reads the state of stages 1 to 3")
        builder = StateBuilder("deepspeed", self.files, self.forms)
        with self._opened(self._model_states) as archive:
            _read_progress(builder, archive)
            self._read_optimizer(builder)
            self._read_config(builder.state, archive.value)
        self.take_back(["optimizer", "lr_scheduler"])
        return builder.state

    def _read_config(self, state: TrainerState, model_states: Any) -> None:
        if _configured(model_states, "fp16", "enabled") is True:
            state.lost["the loss scale"] = "it starts from the config's"
        if not self._stage_3 and has_round_robin(model_states):
            state.lost["`round_robin_gradients`"] = "turn it off, or the universal loader misplaces the weights"
        is_adam = text_of(_configured(model_states, "optimizer", "type") or "").lower() == "adam"  # AdamW has one mode
        if is_adam and _configured(model_states, "optimizer", "params", "adam_w_mode") is False:
            state.groups = [group | {"decoupled_weight_decay": False} for group in state.groups]

    def _read_optimizer(self, builder: StateBuilder) -> None:
        by_rank: list[list[dict[str, Any]]] = []  # for each flat tensor, its numbers and its partitions
        for rank, match in enumerate(sorted(self._optimizer_states, key=lambda match: int(match[2]))):
            with self._opened(self.path / match[0]) as archive:
                saved = archive.value["optimizer_state_dict"]
                saved = saved["optimizer_state_dict" if self._stage_3 else "base_optimizer_state"]
                if not isinstance(saved, dict):
                    raise _unsupported(self.path, "`elastic_checkpoint`, and so no parameter groups")
                if rank == 0:
                    groups = group_numbers(builder, saved["param_groups"], archive)
                    steps = [builder.plain(group.get("step"), archive) for group in saved["param_groups"]]
                by_rank.append([_flat_state(builder, saved["state"].get(flat, {}), archive) for flat in sorted(groups)])
        for flat, (shapes, states) in enumerate(zip(self._shapes, zip(*by_rank, strict=True), strict=True)):
            values: dict[str, dict[str, Any]] = {name: {} for name in shapes}
            for key in {key: None for state in states for key in state}:
                for name, value in self._of_each_parameter(flat, key, [state.get(key) for state in states]):
                    values[name][key] = value
            for name in shapes:
                builder.add(name, groups[flat], values[name], step=steps[groups[flat]])

    def _of_each_parameter(self, flat: int, key: str, by_rank: list[Any]) -> list[tuple[str, Any]]:
        """What the ranks have under one key of a flat tensor's state, for each parameter in that."""
        shapes = self._shapes[flat]
        if not all(isinstance(each, SavedTensor) for each in by_rank):
            if others := [rank for rank, each in enumerate(by_rank) if each != by_rank[0]]:
                message = f"ranks 0 and {others[0]} of {self.path} disagree on the optimizer's `{key}`"
                raise FormatError(message, help="check that the files are of one step")
            return [(name, by_rank[0]) for name in shapes]
        try:
            if self._stage_3:
                return list(self._cut_apart(shapes, [[part] for part in by_rank]))
            return list(self._cut_together(shapes, tuple(by_rank), self._gaps[flat]))
        except ValueError as fault:
            raise not_elementwise(next(iter(shapes)), key, f"not as large as its group ({fault})") from None

    def _partitions(self) -> tuple[list[list[SavedTensor]], Any]:
        """Each rank's flat tensors, and the elements that stages 1 and 2 leave unused after each parameter."""
        if not self._optimizer_states:
            other = f"convert {self._model_states} to take the weights in the precision that they were run in"
            message = f"{self.path} has no `*_optim_states.pt`, which hold the weights in f32"
            raise FormatError(message, help="" if self._stage_3 else other)
        before, _, after = self._optimizer_states[0].groups()
        partitions: list[list[SavedTensor]] = []
        gaps, size = None, 1
        while len(partitions) < size:
            with self._opened(self.path / f"{before}{len(partitions)}{after}") as archive:
                state = archive.value["optimizer_state_dict"]
                count = state["partition_count"]
                sizes = set(counts(count if isinstance(count, list) else [count]))
                if not partitions:
                    size, gaps = max(sizes), state.get("param_alignment_paddings")
                if sizes != {size}:
                    raise ValueError(f"it was saved by {min(sizes - {size})} ranks, and another part by {size}")
                flat = state[_STAGE_3_GROUPS if self._stage_3 else _GROUPS]
                if not all(map(is_tensor, flat)):
                    raise _unsupported(self.path, "weights that are offloaded to NVMe")
                partitions.append([_flat(archive.tensor(each)) for each in flat])
        if len(self._optimizer_states) != size:
            message = f"{self.path} has {len(self._optimizer_states)} `*_optim_states.pt`, but {size} ranks saved it"
            raise FormatError(message, help="move the files of the other run away")
        self.leave_out(NOT_THE_MODEL, ["optimizer"])
        return partitions, gaps

    def _cut_together(
        self, shapes: dict[str, Shape], partitions: tuple[SavedTensor, ...], gaps: Any
    ) -> Iterator[tuple[str, Stored]]:
        """The parameters of one group of stage 1 or 2."""
        dtype, sizes = _one_dtype(partitions), [math.prod(shape) for shape in shapes.values()]
        spans = [size + gap for size, gap in zip(sizes, counts(gaps) if gaps else [0] * len(sizes), strict=True)]
        held, multiple = sum(part.numel for part in partitions), 2 * len(partitions)
        least = sum(spans) - (spans[-1] - sizes[-1] if sizes else 0)
        if not least <= held <= ceildiv(sum(spans), multiple) * multiple:
            raise ValueError(f"a group has {sum(spans)} elements, but its partitions have {held}")
        group = ByteRuns.of(ints([p.address for p in partitions]), ints([p.numel * dtype.size for p in partitions]))
        for (name, shape), start, size in zip(shapes.items(), bounds_of(spans).tolist(), sizes, strict=False):
            runs = group.between(start * dtype.size, (start + size) * dtype.size)
            yield name, Stored(dtype, shape, self.chunked.add_runs(runs), self.path)

    def _cut_apart(self, shapes: dict[str, Shape], partitions: list[list[SavedTensor]]) -> Iterator[tuple[str, Stored]]:
        """The parameters of stage 3. Every rank has the same flat tensors, and each of those has whole parts."""
        lengths = [part.numel for part in partitions[0]]
        parts = [ceildiv(math.prod(shape), len(partitions)) for shape in shapes.values()]
        for rank, flat in enumerate(partitions):
            if [part.numel for part in flat] != lengths or sum(lengths) != sum(parts):
                held = sum(part.numel for part in flat)
                raise ValueError(f"its parameters give each rank {sum(parts)} elements, but rank {rank} has {held}")
        dtypes = [_one_dtype(same) for same in zip(*partitions, strict=True)]
        addresses, bounds = ints([[part.address for part in flat] for flat in partitions]), bounds_of(lengths)
        for (name, shape), start, part in zip(shapes.items(), bounds_of(parts).tolist(), parts, strict=False):
            number = min(int(np.searchsorted(bounds, start, side="right")), len(lengths)) - 1
            if start + part > bounds[number + 1]:
                raise ValueError(f"`{name}` does not lie in one flat tensor")
            dtype = dtypes[number]
            yield name, self._joined(dtype, shape, addresses[:, number] + (start - bounds[number]) * dtype.size)

    def _frozen(self, shapes: dict[Any, Any], size: int) -> Iterator[tuple[str, Stored]]:
        """Stage 3 has a part of each frozen parameter in the model states of every rank."""
        parts: dict[str, list[SavedTensor]] = {text_of(name): [] for name in shapes}
        for rank in range(size if shapes else 0):
            with self._opened(self.path / stage_3_model_states(rank)) as archive:
                for name, found in parts.items():
                    found.append(_flat(archive.tensor(archive.value["frozen_param_fragments"][name])))
        for name, found in parts.items():
            dtype, shape = _one_dtype(found), checked_shape(shapes[name], DType.f64)
            if any(part.numel != ceildiv(math.prod(shape), size) for part in found):
                raise ValueError(f"the parts of `{name}` do not make its shape {list(shape)}")
            yield name, self._joined(dtype, shape, ints([part.address for part in found]))

    def _joined(self, dtype: DType, shape: Shape, addresses: Ints) -> Stored:
        """A tensor that was padded and cut into equal parts, from the address of each."""
        numel, part = math.prod(shape), ceildiv(math.prod(shape), len(addresses))
        lengths = np.clip(numel - part * np.arange(len(addresses)), 0, part) * dtype.size
        return Stored(dtype, shape, self.chunked.add_runs(ByteRuns.of(addresses, lengths)), self.path)


def _read_progress(builder: StateBuilder, model_states: Archive) -> None:
    """The iteration, the scheduler, and the counters and client state beside them."""
    state, saved = builder.state, model_states.value
    state.iteration = counts([saved["global_steps"]])[0]
    others = {key: each for key, each in saved.items() if each is not None and not _DEEPSPEEDS_OWN.fullmatch(str(key))}
    state.others = builder.plain_items(others, "", model_states)
    if saved.get("lr_scheduler") is not None:
        state.scheduler = builder.plain_items(saved["lr_scheduler"], "the scheduler's ", model_states)
        if "last_batch_iteration" in state.scheduler:  # DeepSpeed's own schedulers count from -1, torch's from 0
            state.scheduler.setdefault("last_epoch", state.scheduler["last_batch_iteration"] + 1)


def _flat_state(builder: StateBuilder, saved: dict[str, Any], archive: Archive) -> dict[str, Any]:
    values = {text_of(key): _flat(archive.tensor(each)) if is_tensor(each) else each for key, each in saved.items()}
    small = (key for key, each in values.items() if isinstance(each, SavedTensor) and is_scalar(key, each.shape, (1,)))
    return values | {key: builder.number(values[key]) for key in small}


def _one_dtype(parts: tuple[SavedTensor, ...] | list[SavedTensor]) -> DType:
    if len({part.dtype for part in parts}) > 1:
        raise ValueError("the partitions of its ranks differ in dtype")
    return parts[0].dtype
