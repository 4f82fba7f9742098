"""How some weights differ from the tensors that they should be, in words that name the likely cause."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from affinec.errors import first_few, some
from affinec.ir.layout import Shape

_TENSORS_OF_A_HEAD = 16  # at most
_LAYER = re.compile(r"(.*?\.)??(?=\d+\.)")  # what comes before the first number
_ONE_LAYER = re.compile(r"(.*?\.)??\d+\.")  # and that number too


def without_numbers(name: str) -> str:
    """What a name has in common with those of other layers and experts."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "#", name)


def within_modules(names: Iterable[str], model: Collection[str]) -> list[str]:
    """Those of `names` that lie in a layer of the `model`, or beside one of its tensors, and so belong to no head."""
    modules = {name.rpartition(".")[0] for name in model} - {""}
    layers = {layer[0] for name in model if (layer := _LAYER.match(name))}
    return [n for n in names if n.rpartition(".")[0] in modules or ((layer := _LAYER.match(n)) and layer[0] in layers)]


def is_another_version(other: Collection[str], model: Mapping[str, Shape]) -> bool:
    """Whether some names have a matrix of each of the model's layers, or if it has no layers, all its tensors.

    Two saves of one model may differ in a tied head or in stacks of experts. A projector may repeat its embedding, and
    a draft model some of its layers.
    """
    layers = {name: match[0] for name, shape in model.items() if len(shape) > 1 and (match := _ONE_LAYER.match(name))}
    if not layers:
        return all(name in other for name in model)
    return {layer for name, layer in layers.items() if name in other} == set(layers.values())


def _cause(found: Shape, wanted: Shape) -> str:
    if math.prod(wanted) and not math.prod(found):
        return "empty, as when a ZeRO-3 or FSDP model is saved without gathering it"
    if sorted(found) == sorted(wanted):
        return "transposed"
    cut = len(found) == len(wanted) and all(map(int.__le__, found, wanted))
    if (cut or len(found) == 1) and 3 * math.prod(found) <= 2 * math.prod(wanted):
        return "too small, as one rank's share would be"
    return "of another shape"


class Mismatch(NamedTuple):
    missing: list[str]
    misshapen: dict[str, tuple[Shape, Shape]]  # the shape that was found, and the one that is wanted
    further: list[str]  # of layers or experts beyond the last that is wanted
    surplus: list[str]  # any other tensors that are not wanted

    @property
    def harmful(self) -> bool:
        """Whether the model that a loader makes is wrong. It only skips what is surplus."""
        return bool(self.missing or self.misshapen or self.further)

    @property
    def size(self) -> int:
        return sum(map(len, self))

    def only_heads_differ(self, base_model: str) -> bool:
        """Whether the model's body is all there, beside a few tensors that may be another head than the wanted one."""
        lacks_body = self.misshapen or self.further or any(name.startswith(base_model) for name in self.missing)
        return not lacks_body and 0 < len(self.surplus) <= _TENSORS_OF_A_HEAD

    def lines(self) -> list[str]:
        by_cause: dict[str, list[str]] = {}
        for name, (found, wanted) in self.misshapen.items():
            by_cause.setdefault(_cause(found, wanted), []).append(f"`{name}` is {list(found)}, not {list(wanted)}")
        lines = [f"missing: {some(self.missing)}"] if self.missing else []
        lines += [f"{cause}: {first_few(each, 3)}" for cause, each in by_cause.items()]
        lines += [f"beyond the last layer or expert: {some(self.further)}"] if self.further else []
        foreign = "under names that the model does not have" if self.missing else "surplus"
        return [f"  {line}" for line in lines + ([f"{foreign}: {some(self.surplus)}"] if self.surplus else [])]
