"""What the optimizers of all processes keep, as one `TrainerState`."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from affinec.api.optimizers import describe_optimizer
from affinec.cluster.agreement import all_or_none, share_texts
from affinec.cluster.control import Control
from affinec.errors import AffinecError
from affinec.formats.inputs import InputFiles
from affinec.formats.state import ParameterState, StateBuilder, TrainerState
from affinec.ir.dtypes import DType


def gather_trainer_state(
    control: Control, optimizer: Any, scheduler: Any, model: Mapping[str, Any]
) -> tuple[TrainerState | None, dict[str, torch.Tensor]]:
    """Also this process's tensors, by `with_role`. Pipeline stages have other parameters, and may have other groups."""
    with all_or_none(control):
        if optimizer is None and scheduler is not None:
            raise AffinecError("`scheduler` is saved only with its `optimizer`")
        own, tensors = (TrainerState(""), {}) if optimizer is None else describe_optimizer(optimizer, model)
        builder, text = StateBuilder(own.trainer, InputFiles(), lambda _: {}), json.dumps([own.groups, own.parameters])
        if scheduler is not None:
            builder.state.scheduler = builder.plain_items(scheduler.state_dict(), "the scheduler's ")
    state, numbers = builder.state, dict[str, int]()
    for groups, parameters in (json.loads(shared) for shared, _ in share_texts(control, text, None)):
        keys = [json.dumps(each) for each in enumerate(groups)]
        for key, group in zip(keys, groups, strict=True):
            if numbers.setdefault(key, len(numbers)) == len(state.groups):
                state.groups.append({name: tuple(v) if isinstance(v, list) else v for name, v in group.items()})
        for name, (group, scalars, roles) in parameters.items():
            state.add(name, ParameterState(numbers[keys[group]], scalars, {r: DType(d) for r, d in roles.items()}))
    return None if optimizer is None else state, tensors
