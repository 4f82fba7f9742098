"""The plain data of a Megatron run: its parameter groups, its scheduler, its iteration and its arguments.

A group does not list its parameters. Megatron makes one for each combination of `wd_mult`, learning rate and
`is_expert_parallel`, puts each parameter in one by a rule, and finds a saved group by those values. With expert
parallelism the experts have an optimizer of their own, and the state of the two is kept under the keys 0 and 1.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from affinec.errors import FormatError, option, some
from affinec.formats.archives import Archive
from affinec.formats.inputs import Stored
from affinec.formats.megatron_records import OWN_ARGUMENTS, training_arguments
from affinec.formats.pickle_output import Global, Instance
from affinec.formats.state import RNG_AND_DATA, Settings, StateBuilder, TrainerState, described
from affinec.ir.layout import Shape

_OF_EXPERTS = "is_expert_parallel"
_SCHEDULERS = ("opt_param_scheduler", "lr_scheduler")
_WRITTEN_ANEW = ("optimizer", "iteration", "checkpoint_version", "content_metadata", "args", OWN_ARGUMENTS)
_MEMBERS = "which parameters each group had"

_USUAL_GROUP = {"lr_mult": 1.0, "is_decoupled_lr": False, "default_config": True, "bias_correction": True}


def read_run(
    builder: StateBuilder,
    common: Mapping[str, Any],
    archive: Archive | None,
    optimizers: Sequence[Any],
    roles: Mapping[str, Mapping[str, Stored]],
) -> None:
    """`common` is from `archive`. `optimizers` are the state dicts that lie apart from it, and `roles` by buffer."""
    state, saved = builder.state, list(_groups_in([common.get("optimizer"), *optimizers]))
    for group in saved:
        builder.add_group({key: value for key, value in group.items() if key != _OF_EXPERTS}, archive)
        if state.groups[-1] in state.groups[:-1]:  # each rank saves all, and the experts have their own of each
            state.groups.pop()
    steps = {builder.plain(group["step"], archive) for group in saved if group.get("step") is not None}
    if len(steps) != 1:
        raise FormatError(
            f"the optimizer's groups have the step counts {sorted(steps)}, and must have one",
            help="only the state of Megatron's distributed optimizer is read, and it must be of one step",
        )
    step, arguments = int(steps.pop()), builder.plain_items(training_arguments(common), "")
    # Arguments that are no plain data do not count as lost: a run makes them anew, and compares only the others.
    state.lost = {RNG_AND_DATA: state.lost[RNG_AND_DATA]}
    for name, tensors in roles.items():
        shape = next(iter(tensors.values())).shape
        builder.add(name, _group_of(name, shape, state.groups, arguments), tensors, step=step)

    state.iteration = iteration if type(iteration := common.get("iteration")) is int else None
    others = {key: value for key, value in common.items() if key not in _WRITTEN_ANEW and "rerun" not in key}
    state.others = builder.plain_items(others, "", archive) | ({"args": arguments} if common.get("args") else {})
    if any(group.get(_OF_EXPERTS) for group in saved):
        state.others[_OF_EXPERTS] = True
    if scheduler := next(filter(None, map(state.others.get, _SCHEDULERS)), None):
        state.scheduler = scheduler | {"last_epoch": state.iteration or step}
    if arguments.get("fp16"):
        state.lost["the loss scale"] = "it starts as in a new run"
    state.lost[_MEMBERS] = "Megatron does not record it, so its usual rule is taken: vectors have no weight decay"


def _groups_in(value: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, dict) and "param_groups" in value:
        yield from value["param_groups"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _groups_in(each)


def _group_of(name: str, shape: Shape, groups: Sequence[Settings], arguments: Mapping[str, Any]) -> int:
    decays = len(shape) > 1 or bool(arguments.get("apply_wd_to_qk_layernorm") and re.search(r"\.[qk]_layernorm", name))
    fitting = [number for number, group in enumerate(groups) if bool(group.get("wd_mult", 1)) == decays]
    fitting = fitting or list(range(len(groups)))
    if len(fitting) > 1:
        rate, is_outer = arguments.get("decoupled_lr"), name.startswith(("embedding.", "output_layer."))
        apart = {n for n in fitting if groups[n].get("is_decoupled_lr") or (rate and groups[n].get("max_lr") == rate)}
        fitting = [number for number in fitting if (number in apart) == is_outer]
    if len(fitting) != 1:
        raise FormatError(
            f"the run has parameter groups of its own making, and does not record which of them `{name}` is in",
            help=f"without {option('optimizer')}, the weights are taken alone",
        )
    return fitting[0]


def fit_to_megatron(state: TrainerState, shapes: Mapping[str, Shape]) -> None:
    """Refuses what its optimizer cannot go on with, and gives another trainer's state the groups that it looks for."""
    (first, own), *others = state.parameters.items()
    if own.roles.keys() != {"exp_avg", "exp_avg_sq"} or "step" not in own.scalars:
        raise FormatError(f"Megatron's distributed optimizer is Adam, and `{first}` has {described(own)}")
    if odd := [name for name, each in others if (each.scalars, each.roles.keys()) != (own.scalars, own.roles.keys())]:
        raise FormatError(
            f"Megatron keeps one step count for all, but `{first}` has {described(own)}, "
            f"and `{odd[0]}` has {described(state.parameters[odd[0]])}"
        )
    state.lost.pop(_MEMBERS, None)
    if "args" in state.others:  # they have the place in the data
        del state.lost[RNG_AND_DATA]
        state.lost["each rank's RNG"] = "it starts as in a new run"
    if not all("wd_mult" in group for group in state.groups):
        state.groups = [_usual_group(state, shapes, decays) for decays in (True, False)]
    if not any(key in state.others for key in _SCHEDULERS):
        state.lost["a scheduler"] = "Megatron-LM needs --override-opt-param-scheduler, and starts its own anew"
        keys = ("max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style")
        state.others = {**state.others, _SCHEDULERS[0]: dict.fromkeys(keys) | {"num_steps": 0}}


def _usual_group(state: TrainerState, shapes: Mapping[str, Shape], decays: bool) -> Settings:
    """That of the matrices, or that of the vectors."""
    names = [name for name in state.parameters if (len(shapes[name]) > 1) == decays] or list(state.parameters)
    group, *others = (state.groups[state.parameters[name].group] for name in names)
    if odd := [name for name, other in zip(names[1:], others, strict=True) if other != group]:
        raise FormatError(
            f"Megatron has one group for all {'matrices' if decays else 'vectors'}, "
            f"but {some(odd)} had other settings than `{names[0]}`"
        )
    if group.get("maximize") or (group.get("weight_decay") and not group.get("decoupled_weight_decay", True)):
        raise FormatError("Megatron's optimizer is AdamW, and the run's has `maximize`, or decays weights as Adam does")
    if group.get("weight_decay") and not decays:
        state.lost["the weight decay of vectors"] = "Megatron's scheduler turns it off"
    rates = {"max_lr": group.get("initial_lr", group["lr"]), "min_lr": 0.0, "wd_mult": float(decays)}
    return _USUAL_GROUP | rates | {key: group[key] for key in ("lr", "betas", "eps", "weight_decay") if key in group}


def has_expert_optimizer(state: TrainerState, asked_for: bool | None) -> bool:
    """Unless the user says, the run that resumes has expert parallelism just if the saved one had."""
    return _OF_EXPERTS in state.others if asked_for is None else asked_for


def common_state(state: TrainerState, expert_optimizer: bool, own_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What Megatron saves of a run beside its tensors, for `write_pickle`."""
    step = int(next(iter(state.parameters.values())).scalars["step"])

    def optimizer(of_experts: bool) -> dict[str, Any]:
        groups = [group | {_OF_EXPERTS: of_experts, "step": step} for group in state.groups]
        return {"optimizer": {"param_groups": groups}, "param_state_sharding_type": "fully_reshardable"}

    common = {key: value for key, value in state.others.items() if key != _OF_EXPERTS}
    if "args" in common:
        changed = {"no_save_rng": True, "rotary_interleaved": own_arguments.get("rotary_interleaved", False)}
        common["args"] = Instance(Global("argparse", "Namespace"), common["args"] | changed)
    forms = {"distrib_optim_sharding_type": "fully_reshardable", "chained_optim_avoid_prefix": True}
    return common | {
        "iteration": state.iteration,
        "optimizer": {0: optimizer(False), 1: optimizer(True)} if expert_optimizer else optimizer(False),
        "content_metadata": forms | {"singleton_local_shards": False},
    }
