"""What a config says of some stored tensors: their published names, their shapes, and which are tied.

Stored tensors go by one of three sets of names. *Published* names are those that `save_pretrained` writes. A trainer
saves the names *in memory*. And `from_pretrained` also reads older names, and those of a model with no head.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from affinec.ir.layout import LayoutIR, Shape, Tensor
from affinec.layouts.builder import merged_axes
from affinec.layouts.presets.specs import config_tensors
from affinec.model.mismatch import Mismatch, without_numbers
from affinec.model.tensor_map import MapBuilder, TensorMap, reexpress, stacked_experts

Shapes = Mapping[str, Shape]

EMBEDDING, HEAD, BASE_MODEL = "model.embed_tokens.weight", "lm_head.weight", "model."

DERIVED = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)")
"""Buffers that old files have, and that a model now computes from its config."""

_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def renaming(shapes: Shapes, new_name: Callable[[str], str]) -> TensorMap:
    """The map that only renames. A tensor keeps its name if another has the new one."""
    builder = MapBuilder(shapes)
    for name, shape in shapes.items():
        if (new := new_name(name)) not in shapes and new not in builder.new:
            builder.new[new] = shape
            builder.link(name, new, 0, 0, merged_axes([(math.prod(shape), 1, 1)]))
    return builder.finish()


def unwrapping(shapes: Shapes) -> TensorMap:
    """Takes out what DDP, FSDP, `torch.compile` and activation checkpointing add to names."""
    return renaming(shapes, lambda name: _WRAPPERS.sub("", _WRAPPERS.sub("", name)))


def adding_base_model(shapes: Shapes) -> TensorMap:
    """Gives the tensors of a language model that was saved without its head the names that they have under one."""
    if EMBEDDING.removeprefix(BASE_MODEL) not in shapes:
        return TensorMap()
    return renaming(shapes, lambda name: BASE_MODEL * name.startswith(("embed_tokens.", "layers.", "norm.")) + name)


def mapped_shapes(shapes: Shapes, maps: Iterable[TensorMap]) -> dict[str, Shape]:
    for each in maps:
        tensors = each.tensors(Tensor(name, None, shape) for name, shape in shapes.items())
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
    return dict(shapes)


@dataclass(frozen=True)
class Expected:
    """Names are the published ones, except in `stored`."""

    architecture: str
    stored: Shapes
    shapes: Shapes  # with both names of a tie
    tied: Mapping[str, str] = field(default_factory=dict)  # each name that files need not have, and its twin
    optional: frozenset[str] = frozenset()  # that a loader does not miss
    skipped: frozenset[str] = frozenset()  # that are stored, and that a loader skips in silence
    kept_in_f32: frozenset[str] = frozenset()  # under the names in memory too
    not_floating: frozenset[str] = frozenset()  # such as counters and masks
    maps: tuple[TensorMap, ...] = ()  # that lead from the stored tensors to published ones
    in_memory: bool = False  # whether the stored names are a live model's, which other programs do not read
    differs_in_memory: bool = False  # whether a live model has other names than the published ones
    base_model: str = BASE_MODEL  # what the names start with that are not a head's
    full_config: Mapping[str, Any] | None = None  # with its defaults, if our own family needs those
    certain: bool = True  # False if the model may have code of its own, and so other tensors

    @cached_property
    def found(self) -> dict[str, Shape]:
        """The stored tensors, as published ones."""
        return mapped_shapes(self.stored, self.maps)

    def names(self, stored: str) -> list[str]:
        """The published tensors that have elements of a stored one."""
        names = [stored]
        for each in self.maps:
            names = [new for name in names for new in each.names(name)]
        return names

    def published(self, layout: LayoutIR) -> LayoutIR:
        for each in self.maps:
            layout = reexpress(layout, each)
        return layout

    @cached_property
    def mismatch(self) -> Mismatch:
        found, kinds = self.found, set(map(without_numbers, self.shapes))
        present = {self.tied.get(name, name) for name in found}
        missing = [n for n in self.shapes if n not in present and n not in self.tied and n not in self.optional]
        misshapen = {n: (found[n], shape) for n, shape in self.shapes.items() if found.get(n, shape) != shape}
        extra = [n for n in found if n not in self.shapes and n not in self.skipped and not DERIVED.fullmatch(n)]
        further = dict.fromkeys(name for name in extra if without_numbers(name) in kinds)
        return Mismatch(missing, misshapen, list(further), [name for name in extra if name not in further])


def from_family(config: Mapping[str, Any], stored: Shapes) -> Expected | None:
    """By one of our own families, which takes no transformers. None if there is none for the config."""
    shapes = {name: shape for name, (_, shape) in config_tensors(config).items()}
    if not shapes:
        return None
    tied = {HEAD: EMBEDDING} if EMBEDDING in shapes and HEAD not in shapes else {}
    shapes |= {name: shapes[twin] for name, twin in tied.items()}
    differs = any(".experts.0." in name or name.startswith("language_model.") for name in shapes)
    expected = replace(by_names_alone(stored, shapes), architecture=architecture_of(config))
    return replace(expected, shapes=shapes, tied=tied, differs_in_memory=differs)


def by_names_alone(stored: Shapes, published: Shapes | None = None) -> Expected:
    """Expects just what is stored, and undoes what names give away. A stack of experts that is `published` stays."""
    unwrap = unwrapping(stored)
    rebase = adding_base_model(mapped_shapes(stored, [unwrap]))
    stacks = {n: shape for n, shape in mapped_shapes(stored, [unwrap, rebase]).items() if n not in (published or ())}
    unstack = stacked_experts(stacks)
    if not unstack.new.keys().isdisjoint(mapped_shapes(stored, [unwrap, rebase])):  # stacks, and the experts apart
        unstack = TensorMap()
    maps = unwrap, rebase, unstack
    return Expected("", stored, mapped_shapes(stored, maps), maps=maps, in_memory=bool(unwrap.old or unstack.old))


def architecture_of(config: Mapping[str, Any]) -> str:
    """What a message calls the model."""
    named = config.get("architectures")
    return str(named[0] if isinstance(named, list | tuple) and named else config.get("model_type") or "")
