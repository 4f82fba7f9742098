"""Decides whether a state dict's keys stand for themselves, or for the tensors of the model's files."""

from collections.abc import Collection, Iterator

from affinec.layouts.dtensor.group_state import GroupState
from affinec.model.tensor_map import TensorMap, stacked_experts
from affinec.model.transformers.model import UnknownModelError, known_model


def published_map(state: GroupState) -> TensorMap:
    """The map to the published tensors. Keys that are published names already stay as they are."""
    try:
        model = known_model(state.config)
    except UnknownModelError:
        return _stacks(state)
    names = state.entries.keys()
    if any(name in model.published and name not in model.in_memory for name in names):
        return model.to_published.only(names - model.published.keys())
    return model.to_published.only(names)


def saved_names(state: GroupState) -> Collection[str]:
    """The published names that files have, which is one for each tie. Empty where the model is unknown."""
    try:
        model = known_model(state.config)
    except UnknownModelError:
        return ()
    return model.published.keys() - model.tied.keys()


def map_towards(state: GroupState, wanted: Collection[str]) -> TensorMap:
    """The map under which the fewest keys miss the `wanted` names. transformers is asked last, as it loads slowly."""
    if not wanted or all(map(wanted.__contains__, state.entries)):
        return TensorMap()
    best, fewest = TensorMap(), len(state.entries) + 1
    for tensor_map in _candidates(state, wanted):
        found = {name for name in state.entries if all(new in wanted for new in tensor_map.names(name))}
        missed = sum(found.isdisjoint(tied) for tied in state.tied.values())
        if missed < fewest:
            best, fewest = tensor_map, missed
        if not missed:
            break
    return best


def _candidates(state: GroupState, wanted: Collection[str]) -> Iterator[TensorMap]:
    yield TensorMap()
    stacks = _stacks(state)
    yield stacks.only(
        name for name in stacks.old if name not in wanted and any(n in wanted for n in stacks.names(name))
    )
    if state.config:
        yield published_map(state)


def _stacks(state: GroupState) -> TensorMap:
    return stacked_experts({name: state.shape_of(name) for name in state.entries if ".experts." in name})
