"""Tensors that a model ties. Files may store either name or both, and two copies need not be equal."""

from collections.abc import Mapping
from dataclasses import replace

from affinec.checkpoint.decide.layouts import whole_layout
from affinec.checkpoint.decide.weights import Weights
from affinec.checkpoint.execute.replicas import differing, readers_of_replicas
from affinec.checkpoint.execute.workers import Workers
from affinec.formats.base import Checkpoint
from affinec.formats.live import LiveCheckpoint
from affinec.ir.layout import LayoutIR
from affinec.layouts.dsl.config import config_value
from affinec.model.description import HEAD
from affinec.plan.planner import plan_transfers

_INNER_EMBEDDING = "model.language_model.embed_tokens.weight"
"""That of a model with more parts than a language model, in memory."""


def merged(layout: LayoutIR, twins: Mapping[str, str]) -> LayoutIR:
    """The layout in which each key of `twins` is the tensor of its value: a replica, if the layout has that too."""
    if not twins:
        return layout
    tensors = {twins.get(n, n): tensor._replace(name=twins.get(n, n)) for n, tensor in layout.tensors.items()}
    buffers = (
        buffer._replace(parts=tuple(part._replace(tensor=twins.get(part.tensor, part.tensor)) for part in buffer.parts))
        for buffer in layout.buffers
    )
    return replace(layout, tensors=tensors, buffers=tuple(buffers))


def tied_buffers(weights: Weights, target: LayoutIR) -> Mapping[str, str]:
    """Each name that the model ties to another, and that other. A target may have the names in memory."""
    tied = dict(weights.model.tied) if weights.model else {}
    ties_head = any(name.endswith(HEAD) for name in tied) or config_value(weights.config, "tie_word_embeddings")
    if ties_head and any(buffer.name == _INNER_EMBEDDING for buffer in target.buffers):
        tied[HEAD] = _INNER_EMBEDDING
    return tied


def unequal(
    checkpoint: Checkpoint, layout: LayoutIR, twins: Mapping[str, str], workers: Workers, within: LayoutIR | None = None
) -> set[str]:
    """The keys of `twins` whose stored copy is not that of their value. `layout` has both, and is located.

    With a target `within`, which has the values' names, only the elements that it holds are read.
    """
    forms = {name: (tensor.dtype, tensor.shape) for name, tensor in layout.tensors.items()}
    alike = {name: twin for name, twin in twins.items() if forms[name] == forms[twin]}
    if not alike:
        return set(twins)
    if isinstance(checkpoint, LiveCheckpoint):
        checkpoint.ties = checkpoint.under_keys(layout), alike
        return twins.keys() - alike.keys() | checkpoint.unequal
    target = within or whole_layout([layout.tensors[twin] for twin in dict.fromkeys(alike.values())])
    compared = set(alike.values())
    buffers = tuple(buffer for buffer in target.buffers if any(part.tensor in compared for part in buffer.parts))
    target = replace(target, buffers=buffers, drops=("*",))
    plan = plan_transfers(merged(layout, alike), target)
    different = differing(readers_of_replicas(plan), checkpoint, workers)
    return {name for name, twin in twins.items() if name not in alike or twin in different}
