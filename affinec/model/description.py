"""`Model`: what some stored tensors are, by their config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from affinec.ir.layout import LayoutIR, Shape
from affinec.model.config import Config
from affinec.model.mismatch import Mismatch, within_modules, without_numbers
from affinec.model.tensor_map import Shapes, TensorMap, reexpress

EMBEDDING, HEAD, BASE_MODEL = "model.embed_tokens.weight", "lm_head.weight", "model."

DERIVED = re.compile(r"(.*\.)?(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)")
"""Buffers that old files have, and that a model now computes from its config."""


@dataclass(frozen=True)
class Model:
    """Names are the published ones, except in `stored`."""

    # The naming.
    stored: Shapes
    to_published: TensorMap = field(default_factory=TensorMap)
    in_memory: bool = False  # whether the stored names are a live model's, which other programs do not read

    # What the config says.
    config: Config = field(default_factory=dict)
    architecture: str = ""
    shapes: Shapes = field(default_factory=dict)  # with both names of a tie
    tied: Mapping[str, str] = field(default_factory=dict)  # each name that files need not have, and its twin
    optional: frozenset[str] = frozenset()  # that a loader does not miss
    skipped: frozenset[str] = frozenset()  # that are stored, and that a loader skips in silence
    kept_in_f32: frozenset[str] = frozenset()  # under the names in memory too
    not_floating: frozenset[str] = frozenset()  # such as counters and masks
    differs_in_memory: bool = False  # whether a live model has other names than the published ones
    base_model: str = BASE_MODEL  # what the names start with that are not a head's
    full_config: Config | None = None  # with its defaults, if our own family needs those

    # Who says so.
    by_family: bool = False  # and not by transformers
    doubt: str = ""  # why the model may have other tensors than `shapes`
    unknown: str = ""  # why nobody can say. `shapes` are then just what was found

    @cached_property
    def found(self) -> dict[str, Shape]:
        """The stored tensors, as published ones. One that no map can express keeps its name."""
        return replace(self.to_published, refused={}).shapes(self.stored)

    def names(self, stored: str) -> tuple[str, ...]:
        """The published tensors that have elements of a stored one."""
        return self.to_published.names(stored)

    def published(self, layout: LayoutIR) -> LayoutIR:
        return reexpress(layout, self.to_published)

    @cached_property
    def mismatch(self) -> Mismatch:
        found, kinds = self.found, set(map(without_numbers, self.shapes))
        present = {self.tied.get(name, name) for name in found}
        missing = [n for n in self.shapes if n not in present and n not in self.tied and n not in self.optional]
        misshapen = {n: (found[n], shape) for n, shape in self.shapes.items() if found.get(n, shape) != shape}
        extra = [n for n in found if n not in self.shapes and n not in self.skipped and not DERIVED.fullmatch(n)]
        further = dict.fromkeys(name for name in extra if without_numbers(name) in kinds)
        return Mismatch(missing, misshapen, list(further), [name for name in extra if name not in further])

    @property
    def strays(self) -> list[str]:
        """Surplus tensors that show that the config is another model's, such as a bias that it has turned off."""
        # Old files also have scalars and masks of four axes there, and Megatron's have the state of its kernels.
        weights = (n for n in self.mismatch.surplus if 0 < len(self.found[n]) < 4 and not n.endswith("_extra_state"))
        return [] if self.doubt else within_modules(weights, self.shapes)

    @cached_property
    def placed(self) -> frozenset[str]:
        """The stored tensors that this naming finds a place for in the model, whatever their shapes."""
        has_place, computed = self.shapes.__contains__, self.to_published.refused
        return frozenset(name for name in self.stored if name in computed or all(map(has_place, self.names(name))))

    @cached_property
    def accounted_for(self) -> frozenset[str]:
        """The stored tensors that fit their places, or that a loader skips."""
        mismatch, computed = self.mismatch, self.to_published.refused
        faulty = {*mismatch.misshapen, *mismatch.further, *mismatch.surplus}
        return frozenset(name for name in self.stored if name in computed or faulty.isdisjoint(self.names(name)))
