"""The keys of a model's config, as values of the language."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from fractions import Fraction
from math import isfinite
from typing import Any, NamedTuple

from affinec.errors import Label, SpecError
from affinec.layouts.dsl.limits import MAX_DEPTH
from affinec.layouts.dsl.values import NONE, TYPES, Ratio, bounded

ModelConfig = Mapping[str, Any]

_OLDER_NAMES = {"dtype": "torch_dtype"}
_HEAD_WORDS = frozenset({"head", "heads"})


class ConfigUse(NamedTuple):
    """How far a config rules a spec, whose param may have the name of a key and mean something else."""

    asked_for: bool = True  # False for the one that lies beside some weights
    files_vouch: bool = False  # whether the spec counts only if its source fits some stored files
    also_fills: frozenset[str] = frozenset()  # keys that it fills even then

    def fills(self, config: ModelConfig, key: str) -> bool:
        """Whether a key takes the place of what the spec gives to the param of its name."""
        if not self.files_vouch or key in self.also_fills:
            return True
        if self.asked_for:
            return key != "dtype"  # it may be the target's
        # No shape shows the count or the size of the heads, so files cannot vouch for those.
        return type(config.get(key)) is int and not _HEAD_WORDS.isdisjoint(key.split("_"))


def config_value(config: ModelConfig, key: str) -> Any:
    """What the config has at a key such as `vision_config.depth`, else what its `text_config` has, else None."""
    names = [key, _OLDER_NAMES[key]] if key in _OLDER_NAMES else [key]
    for path in [*names, *(f"text_config.{name}" for name in names)]:
        found: Any = config
        for part in path.split("."):
            found = found.get(part) if isinstance(found, Mapping) else None
        if found is not None:
            return found
    return None


_file: ContextVar[object] = ContextVar("config_file", default=None)


@contextmanager
def config_file(path: object) -> Iterator[None]:
    """Within it, `config_error` names this file. The config itself is passed around as a plain dict."""
    token = _file.set(path)
    try:
        yield
    finally:
        _file.reset(token)


def config_error(message: str, labels: Sequence[Label] = (), help: str = "give it the model's value") -> SpecError:
    return SpecError(f"{_file.get()}: {message}" if _file.get() else message, labels, help)


def missing_key(config: ModelConfig, key: str, labels: Sequence[Label] = (), more_help: str = "") -> SpecError:
    if any(isinstance(part, Mapping) and key in part for part in (config, config.get("text_config"))):
        return config_error(f"`{key}` of the config is null", labels)
    return config_error(f"the config has no `{key}`", labels, "; ".join(filter(None, ["add it there", more_help])))


def from_json(key: str, found: Any, depth: int = 0) -> Any:
    """A value of the language. An object reads as the list of its keys, and the name of a dtype as that dtype."""
    if found is None:
        return NONE
    if isinstance(found, Mapping):
        return tuple(map(str, found))
    if isinstance(found, list | tuple) and depth < MAX_DEPTH:
        return tuple(from_json(key, item, depth + 1) for item in found)
    if (name := str(found).removeprefix("torch.")) in TYPES:
        return TYPES[name]
    if isinstance(found, str):
        return found
    if isinstance(found, int) or (isinstance(found, float) and isfinite(found)):
        exact = Fraction(str(found) if isinstance(found, float) else int(found))
        return bounded(exact.numerator) if exact.denominator == 1 else Ratio(exact)
    raise SpecError(f"`{key}` of the config is {str(found)[:80]}, which is no value of the language")
