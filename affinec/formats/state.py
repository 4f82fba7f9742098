"""A trainer's state: what a run needs beside its weights to go on.

An optimizer keeps tensors that have an element for each of a parameter's, such as Adam's `exp_avg`. That key is the
tensor's *role*. Such a tensor is cut, fused and padded just as its parameter is, so no format describes its layout.
It says where the role of each buffer is, and checkpoint/decide/state.py does the rest. All else is plain data.

Master weights are no role. Once its state is read, a checkpoint's buffers are the master weights themselves.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from affinec.errors import FormatError, some
from affinec.formats.archives import Archive, SavedTensor, is_tensor
from affinec.formats.inputs import InputFiles, Stored
from affinec.formats.pickles import plain_data, text_of
from affinec.geometry.columns import ints
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import Shape
from affinec.lower.spaces import Reads

Settings = dict[str, Any]
"""Those of a parameter group, such as `lr`, with no list of its parameters."""

NOT_SETTINGS = ("params", "param_names", "step")
"""The other keys of a parameter group."""

RNG_AND_DATA = "each rank's RNG and place in the data"
"""A key of `TrainerState.lost`."""

_SCALARS = ("step", "mu_product", "eta", "mu")
"""What torch's optimizers keep one number of, whatever the parameter's shape."""

_TORCH_ADAM = {
    **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
    **{"foreach": None, "fused": None, "decoupled_weight_decay": True},
}


class ParameterState(NamedTuple):
    """What an optimizer has of one parameter. One that never had a gradient has only its group."""

    group: int
    scalars: Mapping[str, float] = {}  # such as `step`
    roles: Mapping[str, DType] = {}


@dataclass
class TrainerState:
    trainer: str  # the format that it is from, or "live"
    groups: list[Settings] = field(default_factory=list)
    parameters: dict[str, ParameterState] = field(default_factory=dict)  # by the name of the buffer
    scheduler: dict[Any, Any] | None = None  # its state dict
    iteration: int | None = None
    others: dict[str, Any] = field(default_factory=dict)  # plain data that only the same format has a place for
    # What cannot carry over, and what the run does without it.
    lost: dict[str, str] = field(default_factory=lambda: {RNG_AND_DATA: "they start as in a new run"})
    addresses: dict[tuple[str, int], int] = field(default_factory=dict)  # in an input, by `with_role` and rank

    def add(self, name: str, parameter: ParameterState) -> None:
        """Each rank that holds a part of the parameter must say the same."""
        if (first := self.parameters.setdefault(name, parameter)) != parameter:
            message = f"the ranks disagree on the state of `{name}`: {described(first)}, and {described(parameter)}"
            raise FormatError(message, help="check that the files are of one step")

    def steps_taken(self) -> int | None:
        """The iteration, or else the optimizer's own count."""
        steps = (int(each.scalars["step"]) for each in self.parameters.values() if "step" in each.scalars)
        return max(steps, default=None) if self.iteration is None else self.iteration

    def without_others(self, taker: str) -> "TrainerState":
        lost = {some(list(map(str, self.others))): f"`{taker}` has no place for such values"} if self.others else {}
        return replace(self, others={}, lost=self.lost | lost)

    def notes(self) -> list[str]:
        return [f"not carried over: {what}; {instead}" for what, instead in self.lost.items()]

    def members(self, group: int) -> list[str]:
        return [name for name, parameter in self.parameters.items() if parameter.group == group]

    def torch_groups(self) -> list[Settings]:
        """The groups for one of torch's optimizers. The Adam of DeepSpeed and of Megatron is its AdamW."""
        if not all(group.get("bias_correction", True) for group in self.groups):
            raise FormatError("the run's optimizer has `bias_correction` off, which none of torch's can do")
        roles = {role for parameter in self.parameters.values() for role in parameter.roles}
        is_adam = roles == {"exp_avg", "exp_avg_sq"}
        return [_TORCH_ADAM | group if is_adam and "foreach" not in group else group for group in self.groups]


def with_role(name: str, role: str) -> str:
    """The name of the tensor, or the buffer, that has this role for the one called `name`."""
    return f"{name}:{role}"


def described(parameter: ParameterState) -> str:
    scalars = (f"{key} {value:g}" for key, value in parameter.scalars.items())
    return ", ".join([f"group {parameter.group}", *scalars, *parameter.roles])


def is_scalar(key: str, shape: Shape, parameter: Shape) -> bool:
    return math.prod(shape) == 1 and (key in _SCALARS or (shape == () and parameter != ()))


def check_elementwise(name: str, role: str, dtype: DType, shape: Shape, parameter: Shape) -> None:
    if dtype not in FLOAT_BITS or dtype.size == 1 or (shape != parameter and not (0 in shape and 0 in parameter)):
        raise not_elementwise(name, role, f"{dtype}{list(shape)} for a parameter of {list(parameter)}")


def not_elementwise(name: str, role: str, what: str) -> FormatError:
    return FormatError(
        f"the optimizer's `{role}` of `{name}` is {what}, and only a float for each element can be resharded",
        help="Adafactor's factors and 8-bit moments are not; take the weights alone, and start a new optimizer",
    )


class StateBuilder:
    """Fills a `TrainerState` from files. Use it under `pickles.reading`."""

    def __init__(
        self, trainer: str, files: InputFiles, forms: Callable[[int], Mapping[str, tuple[DType, Shape]]]
    ) -> None:
        """`files` and `forms` are those of the checkpoint."""
        self.state, self._files, self._forms_of = TrainerState(trainer), files, forms
        self._forms: dict[int, Mapping[str, tuple[DType, Shape]]] = {}

    def add_group(self, group: Mapping[str, Any], archive: Archive | None = None) -> None:
        settings = {text_of(key): value for key, value in group.items() if key not in NOT_SETTINGS}
        try:
            self.state.groups.append(self.plain(settings, archive))
        except ValueError as fault:
            raise ValueError(f"a parameter group is not plain data: {fault}") from None

    def add(self, name: str, group: int, values: Mapping[str, Any], rank: int = 0, step: int | None = None) -> None:
        """The state of one buffer of one rank, as `optimizer.state[parameter]` has it: a number or a `Stored` a key.

        `step` is that of its group, where apex's optimizers count.
        """
        values = {"step": step, **values} if values else {}
        if rank not in self._forms:
            self._forms[rank] = self._forms_of(rank)
        if name not in self._forms[rank]:
            raise FormatError(f"the optimizer does not match the model: it has `{name}`, which the model lacks")
        shape, scalars, roles = self._forms[rank][name][1], dict[str, float](), dict[str, DType]()
        for key, value in sorted(values.items()):
            if isinstance(value, Stored) and not is_scalar(key, value.shape, shape):
                check_elementwise(name, key, value.dtype, value.shape, shape)
                roles[key], self.state.addresses[with_role(name, key), rank] = value.dtype, value.address
            elif isinstance(value, Stored | int | float):
                scalars[key] = self.number(value) if isinstance(value, Stored) else value
            elif value is not None:
                raise not_elementwise(name, key, "no tensor")
        self.state.add(name, ParameterState(group, scalars, roles))

    def number(self, tensor: Stored | SavedTensor) -> Any:
        if math.prod(tensor.shape) != 1:
            raise ValueError(f"it has a tensor of {list(tensor.shape)}")
        memory = np.zeros(tensor.dtype.size, np.uint8)
        self._files.load(Reads(*ints([[tensor.address], [len(memory)], [0]])), memory)
        return memory.view(tensor.dtype.torch_name).item()

    def plain(self, value: Any, archive: Archive | None = None) -> Any:
        """A value of a pickle as plain data, or a `ValueError`. A tensor of one element becomes a number."""
        return plain_data(
            value, lambda each: self.number(archive.tensor(each)) if archive and is_tensor(each) else each
        )

    def plain_items(self, values: Mapping[Any, Any], what: str, archive: Archive | None = None) -> dict[Any, Any]:
        """Those that are plain data. The others are named as lost, each after the words `what`."""
        items = {}
        for key, value in values.items():
            try:
                items[self.plain(key)] = self.plain(value, archive)
            except ValueError:
                self.state.lost[f"{what}`{key}`"] = "it is not plain data, and stays as the resuming run makes it"
        return items
