"""A live optimizer of torch's: its state as a `TrainerState`, and its filling from one."""

import inspect
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.optim import Adam, RAdam

from affinec.checkpoint.console import note
from affinec.checkpoint.decide.pairing import PairedLayouts
from affinec.checkpoint.decide.state import carry_state, with_roles
from affinec.cluster.torch_private import local_tensor
from affinec.errors import InvalidMapError, expect, some
from affinec.formats.base import Checkpoint
from affinec.formats.inputs import InputFiles
from affinec.formats.pickles import reading
from affinec.formats.state import (
    NOT_SETTINGS,
    ParameterState,
    Settings,
    StateBuilder,
    TrainerState,
    check_elementwise,
    is_scalar,
    not_elementwise,
    with_role,
)
from affinec.ir.dtypes import as_dtype
from affinec.layouts.dtensor.live_state import LiveState

_OF_THE_KERNELS = ("foreach", "fused", "capturable", "differentiable")
"""They say how a step is computed, and not what. So they stay as the live optimizer has them."""

_BY_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""The lists in the state of torch's schedulers that have an item for each parameter group."""


class Progress(NamedTuple):
    """How far a run had come. Each is None if its checkpoint does not say."""

    iteration: int | None
    scheduler: dict[Any, Any] | None  # for `load_state_dict`


def named_groups(optimizer: torch.optim.Optimizer, model: Mapping[str, Any]) -> list[dict[str, torch.Tensor]]:
    """The parameters of each group, by their first names among the `model`'s values."""
    expect("`optimizer`", optimizer, torch.optim.Optimizer, "an optimizer of torch's")
    _refuse_wrapper(optimizer)
    names = {id(value): name for name, value in reversed(list(model.items()))}
    for number, group in enumerate(optimizer.param_groups):
        if strangers := [each for each in group["params"] if id(each) not in names]:
            raise InvalidMapError(
                f"the optimizer does not match the model: group {number} has a tensor of {list(strangers[0].shape)} "
                "that is none of its parameters",
                help="pass the module itself, and make the optimizer after the model is sharded",
            )
    return [{names[id(each)]: each for each in group["params"]} for group in optimizer.param_groups]


def _refuse_wrapper(optimizer: torch.optim.Optimizer) -> None:
    """One such as `ZeroRedundancyOptimizer` has an empty `state`, and so would pass for one that has never stepped."""
    for value in vars(optimizer).values():
        held = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(each, torch.optim.Optimizer) and each.state is not optimizer.state for each in held):
            raise InvalidMapError(
                f"a {type(optimizer).__name__} keeps its state in another optimizer within it",
                help="pass that one, if it has all the parameters that this process trains",
            )


def describe_optimizer(
    optimizer: torch.optim.Optimizer, model: Mapping[str, Any], scheduler: Any = None
) -> tuple[TrainerState, dict[str, torch.Tensor]]:
    """Its plain data, and its tensors by `with_role`. Each of those is placed as its parameter is."""
    builder = StateBuilder("live", InputFiles(), lambda _: {})  # plain data needs no files
    state, tensors = builder.state, dict[str, torch.Tensor]()
    for number, parameters in enumerate(named_groups(optimizer, model)):
        group = optimizer.param_groups[number]
        with reading("the optimizer", "torch"):
            builder.add_group({key: _plain(value) for key, value in group.items() if key not in NOT_SETTINGS})
        for name, parameter in parameters.items():
            values = optimizer.state.get(parameter, {})
            scalars, roles = _split(name, parameter, {"step": group.get("step"), **values} if values else {})
            state.add(name, ParameterState(number, scalars, {role: as_dtype(t.dtype) for role, t in roles.items()}))
            tensors |= {with_role(name, role): tensor for role, tensor in roles.items()}
    if scheduler is not None:
        if getattr(scheduler, "optimizer", optimizer).param_groups is not optimizer.param_groups:
            raise InvalidMapError(
                "the scheduler is that of another optimizer", help="pass the two that belong together"
            )
        state.scheduler = builder.plain_items(_plain(scheduler.state_dict()), "the scheduler's ")
    return state, tensors


def _plain(value: Any) -> Any:
    """With a Python number for each that is torch's or NumPy's, as a learning rate may be."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.item() if isinstance(value, torch.Tensor | np.generic) and math.prod(value.shape) == 1 else value


def _split(name: str, parameter: Any, values: Mapping[str, Any]) -> tuple[dict[str, float], dict[str, torch.Tensor]]:
    """One parameter's numbers, and its tensors."""
    scalars, roles, shape = {}, {}, tuple(parameter.shape)
    for key, value in sorted(values.items()):
        if isinstance(value, torch.Tensor) and not is_scalar(key, tuple(value.shape), shape):
            check_elementwise(name, key, as_dtype(value.dtype), tuple(value.shape), shape)
            if type(local := local_tensor(value)) is not torch.Tensor:
                raise not_elementwise(name, key, f"a {type(local).__name__}")
            if getattr(value, "placements", None) != getattr(parameter, "placements", None):
                raise not_elementwise(name, key, "sharded otherwise than the parameter")
            roles[key] = value
        elif isinstance(value, torch.Tensor | int | float):
            scalars[key] = _plain(value)
        elif value is not None:
            raise not_elementwise(name, key, "no tensor")
    return scalars, roles


class OptimizerLoad:
    """Making one checks that the saved optimizer is such a one, and changes nothing. Fill `tensors`, then `finish`."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        model: LiveState,
        checkpoint: Checkpoint,
        paired: PairedLayouts,
        strict: bool | None,
    ) -> None:
        assert checkpoint.state
        self._optimizer, self._groups = optimizer, named_groups(optimizer, model)
        self._path, self._saved_groups = checkpoint.path, checkpoint.state.torch_groups()
        self.source, self._saved = carry_state(checkpoint, paired.source, paired.contents, paired.tied)
        live = {name: each for group in self._groups for name, each in group.items() if name not in model.ignored}
        if absent := [name for name, each in live.items() if each.requires_grad and name not in self._saved]:
            raise self._mismatch(f"it trains {some(absent)}, which that did not")
        if strict is not False and (rest := [n for n, each in self._saved.items() if each.roles and n not in live]):
            raise self._mismatch(f"it lacks {some(rest)}. If another optimizer has those, pass strict=False")
        self._settings = list(map(self._group_settings, self._groups, optimizer.param_groups))
        self._progress = Progress(checkpoint.state.steps_taken(), checkpoint.state.scheduler)
        self._notes = checkpoint.state.without_others("load_into").notes()

        self._states = {each: dict(optimizer.state[each]) for each in optimizer.state}
        self.tensors: dict[str, torch.Tensor] = {}
        filled = {}
        for name in (name for name in live if name in self._saved):
            saved, parameter, dtype = self._saved[name], live[name], as_dtype(live[name].dtype)
            tensors = {role: self._tensor_like(parameter, role) for role in saved.roles}
            self._states[parameter] = {key: torch.tensor(float(n)) for key, n in saved.scalars.items()} | tensors
            self.tensors |= {with_role(name, role): local_tensor(tensor) for role, tensor in tensors.items()}
            filled[name] = saved._replace(roles=dict.fromkeys(saved.roles, dtype))
        self.target = replace(with_roles(paired.target, filled), drops=("*",))

    def _mismatch(self, why: str) -> InvalidMapError:
        return InvalidMapError(
            f"the optimizer does not match the one in {self._path}: {why}",
            help="make it as the run did, or load the weights alone",
        )

    def _group_settings(self, parameters: Mapping[str, torch.Tensor], own: Mapping[str, Any]) -> Settings:
        """The groups may be in another order than the saved ones, and may divide them further."""
        saved = {name: self._saved[name] for name in parameters if name in self._saved}
        if not saved:
            return {}
        first, *others = saved
        settings = self._saved_groups[saved[first].group]
        for name in others:
            theirs = self._saved_groups[saved[name].group]
            if keys := [key for key in settings | theirs if settings.get(key) != theirs.get(key)]:
                raise self._mismatch(f"it has `{first}` and `{name}` in one group, and they had another `{keys[0]}`")
        was_coupled = settings.get("weight_decay") and not settings.get("decoupled_weight_decay", True)
        if was_coupled and own.get("decoupled_weight_decay"):
            raise self._mismatch("it decays weights as AdamW does, and that did as Adam does")
        settings = {key: value for key, value in settings.items() if key not in _OF_THE_KERNELS}
        lacking = sorted(self._optimizer.defaults.keys() - {*settings, *_OF_THE_KERNELS})
        if lacking and not any(each.roles for each in saved.values()):  # else the state shows what kind it was
            raise self._mismatch(f"it has the setting `{lacking[0]}`, which that had not")
        wanted = self._keys_of_state(parameters[first], {**own, **settings})
        for name, (_, scalars, roles) in saved.items():
            if (found := {*scalars, *roles}) and found != wanted:
                raise self._mismatch(f"it keeps {sorted(wanted)} of `{name}`, and that kept {sorted(found)}")
        # Adam, AdamW and RAdam keep the same state, but RAdam has no setting `amsgrad`.
        if isinstance(self._optimizer, Adam | RAdam) and ("amsgrad" in own) != ("amsgrad" in settings):
            was = "Adam or AdamW" if "amsgrad" in settings else "neither Adam nor AdamW"
            raise self._mismatch(f"it is {type(self._optimizer).__name__}, and that was {was}")
        return settings

    def _keys_of_state(self, parameter: torch.Tensor, settings: Settings) -> set[str]:
        """An optimizer makes its state at its first step, so another of its class takes one on a small tensor."""
        kind, small = type(self._optimizer), torch.nn.Parameter(torch.ones(2, 2, device=parameter.device))
        small.grad = torch.ones_like(small)
        keywords = inspect.signature(kind).parameters.keys() - {*NOT_SETTINGS, *_OF_THE_KERNELS}
        try:
            probe = kind([small], **{key: value for key, value in settings.items() if key in keywords})
            probe.step()
            values = probe.state[small]
        except Exception as fault:  # the class takes other arguments than torch's own do
            if not (values := self._optimizer.state.get(parameter, {})):
                message = f"cannot tell what state a {kind.__name__} keeps: {fault}"
                raise InvalidMapError(message, help="make it as the run did, or let it take a step first") from None
        return {key for key, value in values.items() if value is not None}

    def _tensor_like(self, parameter: torch.Tensor, role: str) -> torch.Tensor:
        """The optimizer's own if it has stepped, so that the moments are not in memory twice."""
        own: Any = self._optimizer.state.get(parameter, {}).get(role)
        fits = isinstance(own, torch.Tensor) and (own.shape, own.dtype) == (parameter.shape, parameter.dtype)
        return own if fits else torch.empty_like(parameter)

    def _regrouped(self, scheduler: Any) -> Any:
        """A scheduler's state goes by the position of a group, so it must follow groups that have moved."""
        if isinstance(scheduler, list):  # the parts of one, as of a `SequentialLR`
            return list(map(self._regrouped, scheduler))
        if not isinstance(scheduler, dict):
            return scheduler
        count, state = len(self._saved_groups), dict(scheduler)
        origins = [
            next((self._saved[name].group for name in group if name in self._saved), min(number, count - 1))
            for number, group in enumerate(self._groups)
        ]
        for key, values in scheduler.items():
            if key in _BY_GROUP and isinstance(values, list) and len(values) == count:
                state[key] = [values[origin] for origin in origins]
            elif key == "_schedulers":
                state[key] = self._regrouped(values)
            elif key == "milestones" and isinstance(values, dict):  # plain data has no `Counter`
                state[key] = Counter(values)
        return state

    def finish(self) -> Progress:
        """The optimizer's own loader knows where a step count belongs, and runs its hooks."""
        state_dict = self._optimizer.state_dict()
        for group, parameters, settings in zip(state_dict["param_groups"], self._groups, self._settings, strict=True):
            for key, value in settings.items():
                group[key] = group[key].new_tensor(value) if isinstance(group.get(key), torch.Tensor) else value
            states = (self._states.get(parameter) for parameter in parameters.values())
            state_dict["state"] |= {
                n: state for n, state in zip(group["params"], states, strict=True) if state is not None
            }
        self._optimizer.load_state_dict(state_dict)
        if not dist.is_initialized() or dist.get_rank() == 0:
            for text in self._notes:
                note(text)
        return self._progress._replace(scheduler=self._regrouped(self._progress.scheduler))
