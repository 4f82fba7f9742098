"""DeepSpeed's universal checkpoints, which any number of ranks load at any ZeRO stage.

zero/NAME/fp32.pt, exp_avg.pt, ...      a trained parameter, whole, and each of its roles; also `step.pt`
zero/optimizer_state.pt                 the groups
*mp_rank_00_model_states.pt             as in the step that it was made from
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from affinec.errors import FormatError, TransferError, option, some
from affinec.formats.archive_output import ArchiveFrame, ArchiveWriter, torch_size
from affinec.formats.archives import Archive
from affinec.formats.base import Output, OutputFile, OutputOptions
from affinec.formats.deepspeed import MODEL_STATES, Zero, group_numbers, has_round_robin, stage_3_model_states
from affinec.formats.inputs import Stored, counts, inside
from affinec.formats.state import ParameterState, Settings, StateBuilder, TrainerState, described, with_role
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape

_FOLDER, _GROUPS = "zero", "zero/optimizer_state.pt"
LATEST, LATEST_UNIVERSAL = "latest", "latest_universal"  # each has the name of a step's folder
_MASTER = "fp32"

_VERSION = "0.20.3"
"""The loader wants one. This is the release whose files these are like."""

_FOR_STAGE_3 = "stage 3"
"""Stage 3 looks for the model states under another name, so what they hold is written twice."""

_FILES_AT_ONCE = 16

_SCHEDULED = "lr", "betas", "momentum"
"""The settings that the schedulers of torch and DeepSpeed change."""


def _trained(state: TrainerState) -> dict[str, ParameterState]:
    return {name: parameter for name, parameter in state.parameters.items() if parameter.roles}


def _differing(groups: Sequence[Settings]) -> list[str]:
    keys = {key for group in groups for key in group}
    return sorted(key for key in keys if any(group.get(key) != groups[0].get(key) for group in groups))


def _one_group_for_stage_3(groups: Sequence[Settings]) -> Settings:
    """Its loader gives all groups the settings of one, so a setting that differs between them cannot be restored.

    A constant one is left out, and stays as the script made it. In place of one that schedulers change there is text,
    on which the first step fails. It would otherwise go on at another rate.
    """
    differing = _differing(groups)
    unset = {
        key: f"unset: after load_checkpoint, give the groups their own {key}, {[group.get(key) for group in groups]}"
        for key in differing
        if key in _SCHEDULED
    }
    return {key: value for key, value in groups[0].items() if key not in differing} | unset


class UniversalOutput(Output):
    takes_state = True

    @classmethod
    def with_state(cls, layout: LayoutIR, state: TrainerState) -> LayoutIR:
        trained = _trained(state)
        _check_one_step(trained)
        for key in _differing(state.groups):
            cure = "set it after `load_checkpoint`, or the first step fails"
            state.lost[f"at stage 3, the groups' own {key} {[group.get(key) for group in state.groups]}"] = (
                cure if key in _SCHEDULED else "each group keeps what your script gives it"
            )
        if state.scheduler is None:
            state.lost["a scheduler"] = "the input has none, so one starts anew. Pass load_lr_scheduler_states=False"
        in_f32 = {*trained, *(with_role(name, role) for name in trained for role in trained[name].roles)}
        buffers = [each._replace(dtype=DType.f32) if each.name in in_f32 else each for each in layout.buffers]
        copies = [each._replace(name=with_role(each.name, _FOR_STAGE_3)) for each in buffers if each.name not in in_f32]
        if untrained := [each.name for each in buffers if each.name not in in_f32]:
            state.lost[f"any frozen parameter among {some(untrained)}"] = "its loader skips it, so load it beforehand"
        return replace(layout, buffers=(*buffers, *copies))

    def __init__(self, layout: LayoutIR, options: OutputOptions) -> None:
        super().__init__(layout, options)
        if options.state is None:
            message = "a universal checkpoint must have the optimizer's state"
            raise TransferError(message, help=f"give {option('optimizer', True)}")
        if layout.size > 1:
            raise TransferError("a universal checkpoint has whole tensors", help="give no parallel sizes")
        self._state, self._trained = options.state, _trained(options.state)
        self._numbers = {buffer.name: number for number, buffer in enumerate(layout.buffers)}
        self._frames: dict[str, ArchiveFrame] = {}
        files = {name: f"{name}/{_MASTER}" for name in self._trained}
        files |= {
            with_role(name, role): f"{name}/{role}" for name in self._trained for role in self._trained[name].roles
        }
        for buffer in sorted(files, key=self._numbers.__getitem__):
            writer = ArchiveWriter()
            self._add_file(
                f"{_FOLDER}/{files[buffer]}.pt", writer.frame({"param": self._tensor(writer, buffer)}), [buffer]
            )
        others = [name for name in self._numbers if with_role(name, _FOR_STAGE_3) in self._numbers]
        copies = [with_role(name, _FOR_STAGE_3) for name in others]
        for file, buffers in ((MODEL_STATES, others), (stage_3_model_states(0), copies)):
            writer = ArchiveWriter()
            module = {name: self._tensor(writer, buffer) for name, buffer in zip(others, buffers, strict=True)}
            self._add_file(file, writer.frame(self._model_states(module)), buffers)

    def _tensor(self, writer: ArchiveWriter, name: str) -> Any:
        buffer = self.layout.buffers[self._numbers[name]]
        assert buffer.dtype is not None
        return writer.tensor(buffer.dtype, buffer.shapes[0])

    def _add_file(self, name: str, frame: ArchiveFrame, buffers: list[str]) -> None:
        self._frames[name] = frame
        numbers = ints([self._numbers[buffer] for buffer in buffers])
        self.files.append(frame.file(name, 0, len(self.files) // _FILES_AT_ONCE, numbers))

    def _model_states(self, module: dict[str, Any]) -> dict[str, Any]:
        state, stored = self._state, {*module, *self._trained}
        shapes: list[dict[str, Any]] = [{} for _ in state.groups]
        for name, parameter in self._trained.items():
            shapes[parameter.group][name] = torch_size(self.layout.buffers[self._numbers[name]].shapes[0])
        tied = {name: twin for name, twin in self.options.tied.items() if twin in stored and name not in stored}
        return {
            "skipped_steps": 0,
            **state.others,
            **{"module": module, "param_shapes": shapes, "shared_params": tied, "buffer_names": []},
            **{"lr_scheduler": state.scheduler, "global_steps": state.iteration},
            **{"dp_world_size": 1, "mp_world_size": 1, "ds_version": _VERSION},
        }

    def seal(self, file: OutputFile) -> Mapping[int, bytes]:
        return self._frames[file.name].parts

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        groups = [group | {"params": [number]} for number, group in enumerate(self._state.groups)]
        scalars, steps = next(iter(self._trained.values())).scalars, dict[str, bytes]()
        step, is_torchs = int(scalars.get("step", 0)), "foreach" in groups[0]
        if scalars:  # torch's optimizers count in a tensor, and DeepSpeed's in a number
            writer = ArchiveWriter()
            archive = writer.whole(writer.number(step) if is_torchs else step)
            steps = {f"{_FOLDER}/{name}/step.pt": archive for name in self._trained}
        # Stage 3 gives all its flat tensors this one step, and each would add to it if it were a tensor. For a fused
        # group it makes each a tensor of its own from the number.
        group: Settings = _one_group_for_stage_3(self._state.groups) | {"params": []}
        group |= {"fused": True, "foreach": None} if is_torchs else {}
        stage_3 = {"state": {0: {"step": step}}, "param_groups": [group]}
        state = {"ds_version": _VERSION, "param_groups": groups, "optimizer_state_dict": stage_3}
        # So the output is both a folder to load from, and a step within such a folder. With no `latest`, a run that
        # lacks `load_universal` would not fail on it, but start from nothing.
        return steps | {_GROUPS: ArchiveWriter().whole(state), LATEST_UNIVERSAL: b".", LATEST: b"."}


def _check_one_step(trained: Mapping[str, ParameterState]) -> None:
    help = f"{option('to', 'dcp')} has a place for any optimizer's state"
    if not trained:
        raise FormatError("the optimizer keeps no moments, which a universal checkpoint must have", help=help)
    first, own = next(iter(trained.items()))
    if others := [key for key in own.scalars if key != "step"]:
        raise FormatError(f"a universal checkpoint has no place for the optimizer's {some(others)}", help=help)
    for name, other in trained.items():
        if (other.scalars, other.roles.keys()) != (own.scalars, own.roles.keys()):
            raise FormatError(
                "ZeRO keeps one step count and the same moments for all parameters\n"
                f"  `{first}` has {described(own)}\n  `{name}` has {described(other)}",
                help=help,
            )


class Universal(Zero):
    outputs: ClassVar = {"deepspeed": UniversalOutput}
    targets: ClassVar = {"deepspeed": "fsdp"}
    keeps_order = False

    @staticmethod
    def detect(path: Path) -> bool:
        return (path / _FOLDER).is_dir() and any(name.endswith(MODEL_STATES) for name in os.listdir(path))

    @staticmethod
    def trainer_files(names: Sequence[str]) -> list[str]:
        model_states = [name for name in names if name.endswith(MODEL_STATES)]
        return [*model_states, _FOLDER, LATEST, LATEST_UNIVERSAL] if model_states and _FOLDER in names else []

    def _is_stage_3(self, names: list[str]) -> bool:
        return MODEL_STATES not in names

    def _masters(self, archive: Archive) -> tuple[dict[str, Stored], int]:
        if not self._stage_3 and has_round_robin(archive.value) and archive.value["dp_world_size"] > 1:
            raise FormatError(
                f"{self.path} is of a run with `round_robin_gradients`, whose weights `ds_to_universal` misplaces",
                help="convert the ZeRO checkpoint that it was made from",
            )
        masters = {name: self._tensor(name, _MASTER, shape) for flat in self._shapes for name, shape in flat.items()}
        return masters, counts([archive.value["dp_world_size"]])[0]

    def _folder_of(self, name: str) -> Path:
        return inside(self.path / _FOLDER, name, self._model_states)

    def _tensor(self, name: str, role: str, shape: Shape) -> Stored:
        """Stage 3 saves it bare and flat."""
        with self._opened(path := self._folder_of(name) / f"{role}.pt") as archive:
            saved = archive.tensor(archive.value["param"] if isinstance(archive.value, dict) else archive.value)
            if saved.shape not in (shape, (math.prod(shape),)):
                raise ValueError(f"it is {list(saved.shape)}, and the model's parameter is {list(shape)}")
            return Stored(saved.dtype, shape, self.chunked.add_saved(saved), path)

    def _read_optimizer(self, builder: StateBuilder) -> None:
        with self._opened(self.path / _GROUPS) as archive:
            groups = group_numbers(builder, archive.value["param_groups"], archive)
            flat_states = archive.value.get("optimizer_state_dict", {}).get("state", {})
            step = builder.plain(flat_states.get(0, {}).get("step"), archive)
        # A file that one parameter has, all must have.
        keys = {path.stem for flat in self._shapes for name in flat for path in self._folder_of(name).glob("*.pt")}
        for number, flat in enumerate(self._shapes):
            for name, shape in flat.items():
                if "step" in keys:
                    with self._opened(self._folder_of(name) / "step.pt") as archive:
                        step = builder.plain(archive.value, archive)
                roles = {role: self._tensor(name, role, shape) for role in sorted(keys - {_MASTER, "step"})}
                builder.add(name, groups[number], roles, step=step)
