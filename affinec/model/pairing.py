"""Pairs the tensors of two sides, which may call, stack or tie them otherwise.

Sides whose names fit need no config, which saves seconds. Any others meet under the published names.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from affinec.model.config import Config
from affinec.model.description import DERIVED, EMBEDDING, HEAD, Model
from affinec.model.identify import Origin, identify
from affinec.model.mismatch import Mismatch
from affinec.model.tensor_map import Shapes, TensorMap


def map_towards(config: Config, held: Shapes, lacking: Collection[str], wanted: Collection[str]) -> TensorMap:
    """The map under which a live side meets another, whose `wanted` names do not include its `lacking` ones."""
    by_names = identify({}, held, Origin.LIVE).to_published
    if all(new in wanted for name in (*lacking, *by_names.old) for new in by_names.names(name)):
        return by_names
    to_published = identify(config, held, Origin.LIVE).to_published
    helps = any(name in to_published.refused or any(n in wanted for n in to_published.names(name)) for name in lacking)
    return to_published if helps else TensorMap()  # an error then speaks of the keys that the user knows


def identify_like(model: Model, held: Shapes) -> tuple[Model, Model]:
    """`model`, and another side's tensors of the same config, with one spelling of the published names.

    A family has the names of the maker's files, which are not always those that transformers would write now.
    """
    other = identify(model.config, held, Origin.LIVE, use_family=model.by_family)
    if model.by_family and not other.by_family:
        return identify(model.config, model.stored, Origin.FILES, use_family=False), other
    return model, other


@dataclass(frozen=True)
class Pair:
    """A source, and a target that is to be filled from it."""

    source: Model
    target: Model
    same_memory: Mapping[str, str]  # each stored name of the target that is tied to an earlier one, and that one

    @staticmethod
    def as_named(config: Config, source: Shapes, target: Shapes, same_memory: Mapping[str, str]) -> "Pair":
        tied = {HEAD: EMBEDDING} if config.get("tie_word_embeddings") else {}
        return Pair(Model(source, tied=tied), Model(target), same_memory)

    @cached_property
    def twins(self) -> dict[str, str]:
        """`same_memory`, under the published names."""
        names = self.target.names
        return {a: b for name, to in self.same_memory.items() for a, b in zip(names(name), names(to), strict=False)}

    @cached_property
    def stand_ins(self) -> dict[str, str]:
        """For each tensor of the target that the source lacks, one that the config or the target ties it to."""
        groups: dict[str, list[str]] = {}
        for name, twin in [*self.source.tied.items(), *self.twins.items()]:
            group = list(dict.fromkeys([*groups.get(twin, [twin]), *groups.get(name, [name])]))
            groups |= dict.fromkeys(group, group)
        stored = self.source.found
        absent = (name for name in self.target.found if name not in stored)
        present = ((name, [other for other in groups.get(name, ()) if other in stored]) for name in absent)
        return {name: others[0] for name, others in present if others}

    @cached_property
    def mismatch(self) -> Mismatch:
        """How the source differs from the target."""
        stored, held, tied = self.source.found, self.target.found, self.source.tied
        offered = {name: stored.get(self.stand_ins.get(name, name)) for name in held}
        missing = [name for name, shape in offered.items() if shape is None]
        misshapen = {n: (shape, held[n]) for n, shape in offered.items() if shape is not None and shape != held[n]}
        used = {tied.get(name, name) for name in (*held, *self.stand_ins.values())} | self.source.skipped
        unused = [name for name in stored if tied.get(name, name) not in used and not DERIVED.fullmatch(name)]
        return Mismatch(missing, misshapen, [], unused)
