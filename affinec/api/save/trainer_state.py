"""What the optimizers of all processes keep, as one `TrainerState`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from affinec.api.optimizers import describe_optimizer
from affinec.cluster.agreement import all_or_none, share_texts
from affinec.cluster.control import Control
from affinec.errors import AffinecError
from affinec.formats.state import ParameterState, TrainerState
from affinec.ir.dtypes import DType


def gather_trainer_state(
    control: Control, optimizer: Any, scheduler: Any, model: Mapping[str, Any]
) -> tuple[TrainerState | None, dict[str, torch.Tensor]]:
    """Also this process's tensors, by `with_role`."""
    with all_or_none(control):
        if optimizer is None and scheduler is not None:
            raise AffinecError("`scheduler` is saved only with its `optimizer`")
        own, tensors = (TrainerState(""), {}) if optimizer is None else describe_optimizer(optimizer, model, scheduler)
    state = replace(own, groups=[], parameters={})
    numbers: dict[str, int] = {}  # pipeline stages have one group where its position and its settings are the same
    for text, _ in share_texts(control, json.dumps([own.groups, own.parameters]), None):
        groups, parameters = json.loads(text)
        keys = [json.dumps(each) for each in enumerate(groups)]
        for key, group in zip(keys, groups, strict=True):
            if key not in numbers:
                numbers[key] = len(state.groups)
                # JSON has made a list of `betas`.
                state.groups.append({name: tuple(v) if isinstance(v, list) else v for name, v in group.items()})
        for name, (group, scalars, roles) in parameters.items():
            state.add(name, ParameterState(numbers[keys[group]], scalars, {r: DType(d) for r, d in roles.items()}))
    return None if optimizer is None else state, tensors
