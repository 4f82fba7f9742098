"""Keeps the names of modules in a config in step with those of the tensors.

A quantized model's config lists the modules that are not quantized. Under a name that is out of date, a loader looks
for such a module's scales, and makes some up.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from affinec.checkpoint.decide.weights import Weights
from affinec.ir.layout import LayoutIR
from affinec.quant.configs import ALL_KEYS

_MARKER = re.compile(r"(re:|[+-]:)?\^?")
"""How compressed-tensors and GPTQ start a regular expression."""


class ModuleNames:
    """The new name of each module that has one."""

    def __init__(self, tensors: Iterable[tuple[str, str]]) -> None:
        """From the old and the new name of each tensor."""
        self._new: dict[str, str] = {}
        self._current: set[str] = set()
        for old, new in tensors:
            words = new.split(".")
            self._current.update(".".join(words[:count]) for count in range(1, len(words)))
            self._add(old.split("."), words)

    def _add(self, old: list[str], new: list[str]) -> None:
        """Takes their common end off two names of a tensor, a word at a time."""
        while old and new and old[-1] == new[-1] and old != new:
            old, new = old[:-1], new[:-1]
            self._new.setdefault(".".join(old), ".".join(new))

    def in_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return {key: self.in_settings(value) if key in ALL_KEYS else value for key, value in config.items()}

    def in_settings(self, value: Any) -> Any:
        """Settings name modules in lists, and in the keys of dicts."""
        if isinstance(value, Mapping):
            return {self.renamed(key) if "." in str(key) else key: self.in_settings(v) for key, v in value.items()}
        if isinstance(value, list):
            return [self.renamed(each) if isinstance(each, str) else self.in_settings(each) for each in value]
        return value

    def renamed(self, entry: str) -> str:
        """An entry is a module, or a pattern that starts with one."""
        text = _MARKER.sub("", entry, count=1)
        marker, words = entry.removesuffix(text), re.split(r"(\\?\.|(?=[*$]))", text)  # with what is between them
        for end in range(len(words), 0, -2):
            if (module := ".".join(words[:end:2])) in self._current:
                break
            if (new := self._new.get(module)) is not None:
                rest = "".join(words[end:])
                if not new:  # the dot after the module goes with it, but for that of a regular expression's `.*`
                    rest = re.sub(r"^\\?\.(?!\*)" if marker else r"^\.", "", rest)
                return marker + new + rest if new or rest else entry
        return entry


def names_in_output(weights: Weights, named_by: LayoutIR | None) -> ModuleNames:
    """`named_by` is the target, if a loader takes its buffers for the model's tensors."""
    buffers = {tensor: buffer for buffer, tensor in _whole_buffers(named_by)} if named_by else {}
    return ModuleNames(
        (old, buffers.get(tensor, tensor))
        for stored, tensor in _whole_buffers(weights.layout)
        for old in _spellings(weights.checkpoint.model_prefix, stored)
    )


def _whole_buffers(layout: LayoutIR) -> Iterator[tuple[str, str]]:
    """Each buffer that holds one tensor, and that tensor."""
    for buffer in layout.buffers:
        if len(tensors := {part.tensor for part in buffer.parts}) == 1:
            yield buffer.name, layout.tensors[tensors.pop()].base


def _spellings(prefix: str, name: str) -> Iterator[str]:
    """What a config may call a tensor. Of a prefix, the start may be a trainer's key and no module."""
    words = prefix.split(".")
    yield from (".".join(words[start:]) + name for start in range(len(words)))
    if prefix.endswith("language_model.") and name.startswith("model."):  # as transformers has it in memory
        yield "model.language_model." + name.removeprefix("model.")
