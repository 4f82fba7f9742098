"""Gives the tensors of a trainer's state the layouts of their parameters, in the source and in the target.

The weights' layouts are decided first, with all their renaming and ties. Then each buffer gets a twin for each role:

    linear_qkv.weight            holds q_proj.weight, k_proj.weight and v_proj.weight
    linear_qkv.weight:exp_avg    holds q_proj.weight:exp_avg and so on, in the same pieces

The planner sees only more tensors. A parameter's plain data goes the same way: from buffer to tensor to buffer.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from affinec.checkpoint.decide.located import LocatedLayout
from affinec.checkpoint.decide.ties import merged, tied_buffers
from affinec.checkpoint.decide.weights import Weights
from affinec.errors import FormatError, option
from affinec.formats.base import Checkpoint
from affinec.formats.registry import outputs
from affinec.formats.state import ParameterState, TrainerState, described, with_role
from affinec.geometry.columns import ints
from affinec.ir.layout import LOCAL, Buffer, LayoutIR, Part, Pieces, Tensor

Parameters = Mapping[str, ParameterState]
Contents = Mapping[str, Collection[str]]
"""The tensors in each buffer of a target."""


def state_output(weights: Weights, target: LayoutIR, format: str) -> tuple[LayoutIR, LayoutIR, TrainerState | None]:
    """The source and the target with their roles, and the state by the names of the target's buffers."""
    state, output = weights.checkpoint.state, outputs()[format]
    if state is None:
        return weights.layout, target, None
    is_same_format = format.startswith(state.trainer)  # or a variant of it
    layout, target = keeping_padding(weights.layout, target) if is_same_format else (weights.layout, target)
    target = in_model_order(weights, target) if output.needs_order else target
    contents: dict[str, dict[str, None]] = {}
    for buffer in target.buffers:
        contents.setdefault(buffer.name, {}).update(dict.fromkeys(part.tensor for part in buffer.parts))
    source, parameters = carry_state(weights.checkpoint, layout, contents, tied_buffers(weights, target))
    carried = replace(state, parameters=parameters, addresses={}, lost=dict(state.lost))
    _fill_gaps(carried)
    carried = carried if is_same_format else carried.without_others(format)
    return source, output.with_state(with_roles(target, parameters), carried), carried


def _fill_gaps(state: TrainerState) -> None:
    """Names what the input does not have, and finds the iteration if it does not say."""
    if state.scheduler is None:
        state.lost["a scheduler"] = "the input has none, so one starts from its first step"
    if (steps := state.steps_taken()) is None:
        state.lost["the iteration"] = "the input has none and its optimizer counts no steps, so it is 0"
    state.iteration = steps or 0


def keeping_padding(source: LayoutIR, target: LayoutIR) -> tuple[LayoutIR, LayoutIR]:
    """Makes a tensor of the padding of whole buffers. Megatron trains the rows that pad its vocabulary."""
    dtypes = {buffer.name: buffer.dtype for buffer in target.buffers} if source.size == target.size == 1 else {}
    tensors, filled = dict[str, Tensor](), dict[str, Buffer]()
    for buffer in (buffer for buffer in source.buffers if buffer.name in dtypes):
        if padding := buffer.padding:
            tensor = Tensor(f"the padding of {buffer.name}", buffer.dtype, buffer.shapes[0])
            part = Part(tensor.name, Pieces(padding.variant, padding.blocks.only(LOCAL, LOCAL)))
            tensors[tensor.name] = tensor
            filled[buffer.name] = buffer._replace(parts=(*buffer.parts, part), padding=None)

    def with_filled(layout: LayoutIR) -> LayoutIR:
        buffers = (filled[b.name]._replace(dtype=b.dtype) if b.name in filled else b for b in layout.buffers)
        return replace(layout, tensors={**layout.tensors, **tensors}, buffers=tuple(buffers))

    return with_filled(source), with_filled(target)


def carry_state(
    checkpoint: Checkpoint, source: LayoutIR, contents: Contents, tied: Mapping[str, str]
) -> tuple[LayoutIR, dict[str, ParameterState]]:
    """The source with its roles, placed in the checkpoint, and the state of each buffer of a target that has any.

    An optimizer has a tied parameter under one of its names, which need not be the one that the target holds.
    """
    state = checkpoint.state
    assert state
    held = {tensor for tensors in contents.values() for tensor in tensors}
    pairs = (pair for name, twin in tied.items() for pair in ((name, twin), (twin, name)))
    trained = merged(source, {name: twin for name, twin in pairs if name not in held and twin in held})

    by_tensor: dict[str, dict[str, ParameterState]] = {}
    for buffer in (buffer for buffer in trained.buffers if buffer.name in state.parameters):
        for part in buffer.parts:
            by_tensor.setdefault(part.tensor, {})[buffer.name] = state.parameters[buffer.name]
    parameters = {
        name: _joined(name, [by_tensor.get(tensor, {tensor: None}) for tensor in tensors], state)
        for name, tensors in contents.items()
        if not by_tensor.keys().isdisjoint(tensors)
    }

    roles = with_roles(trained, state.parameters)
    added = roles.buffers[len(source.buffers) :]
    addresses = ints([state.addresses[buffer.name, rank] for buffer in added for rank in buffer.spread.ranks.tolist()])
    checkpoint.place(np.concatenate([LocatedLayout.of(checkpoint, source).addresses, addresses]))
    tensors = {**source.tensors, **{name: each for name, each in roles.tensors.items() if name not in source.tensors}}
    return replace(source, tensors=tensors, buffers=source.buffers + added), parameters


def _joined(name: str, parts: list[Mapping[str, ParameterState | None]], state: TrainerState) -> ParameterState:
    """The state of a parameter that is made of several. It can have one step count, and be in one group."""
    found = {origin: each for part in parts for origin, each in part.items()}
    first, own = next((origin, each) for origin, each in found.items() if each)
    for origin, other in found.items():
        if not other or other[1:] != own[1:] or state.groups[other.group] != state.groups[own.group]:
            raise FormatError(
                f"`{name}` is one parameter in the target, but the optimizer treats its parts otherwise\n"
                f"  `{first}` has {described(own)}\n  `{origin}` has {described(other) if other else 'no state'}",
                help="choose a target that keeps them apart, or take the weights alone",
            )
    return own


def with_roles(layout: LayoutIR, parameters: Parameters) -> LayoutIR:
    """The layout with a further buffer for each role of each parameter, after its own."""
    tensors, buffers = dict(layout.tensors), list(layout.buffers)
    roles = list(dict.fromkeys(role for each in parameters.values() for role in each.roles))
    for role in roles:
        for buffer in (b for b in layout.buffers if b.name in parameters and role in parameters[b.name].roles):
            dtype, parts = parameters[buffer.name].roles[role], []
            for part in buffer.parts:
                if part.scale != 1 or part.partial or layout.tensors[part.tensor].derived:
                    raise FormatError(f"`{buffer.name}` is stored scaled or quantized, and its `{role}` cannot follow")
                parts.append(part._replace(tensor=(name := with_role(part.tensor, role))))
                tensors[name] = layout.tensors[part.tensor]._replace(name=name, dtype=dtype)
            buffers.append(buffer._replace(name=with_role(buffer.name, role), dtype=dtype, parts=tuple(parts)))
    drops = (*layout.drops, *(with_role(pattern, "*") for pattern in layout.drops))
    return replace(layout, tensors=tensors, buffers=tuple(buffers), drops=drops)


def in_model_order(weights: Weights, target: LayoutIR) -> LayoutIR:
    """With its buffers in the order of `model.parameters()`: that of the input if it keeps it, else the config's."""
    model, names = weights.model, list(weights.tensors)
    if not weights.checkpoint.keeps_order:
        places = {name: number for number, name in enumerate(model.shapes)} if model else {}
        if model is None or not all(model.names(name)[0] in places for name in names):
            raise FormatError(
                f"the target goes by the order of the parameters, which {weights.checkpoint.path} does not keep",
                help=f"give a config that has all its tensors with {option('config')}",
            )
        names.sort(key=lambda name: places[model.names(name)[0]])
    order = {name: number for number, name in enumerate(names)}
    buffers = sorted(target.buffers, key=lambda b: min((order.get(p.tensor, 0) for p in b.parts), default=len(order)))
    return replace(target, buffers=tuple(buffers))
