"""Where a param gets its value: from the caller or an import, from the model's config, or from its default."""

import json
import numbers
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from affinec.errors import LimitError, SpecError, option, suggest
from affinec.layouts.dsl.config import ModelConfig, config_error, config_value, from_json, missing_key
from affinec.layouts.dsl.functions import Functions
from affinec.layouts.dsl.limits import MAX_INTEGER_BITS
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import NONE, TYPES, NoValue, TypeValue

_WORDS = {"true": 1, "false": 0, "none": NONE}
_KINDS = {TypeValue: "a dtype", str: "a string", tuple: "a list", NoValue: "None"}


def _kind(value: Any) -> str:
    return _KINDS.get(type(value), "an integer")


def read_param(name: str, given: object, default: Any = None) -> Any:
    """A param's value from a caller. Text is read as its default is written, and a dtype may be any library's."""
    if given is None:
        return NONE
    if isinstance(given, list | tuple):
        return tuple(read_param(name, item) for item in given)
    if isinstance(given, str) and type(default) is str:
        return given
    text = "" if type(given) in (int, bool) else str(given).strip().removeprefix("torch.")
    if text in TYPES:
        return TYPES[text]
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            return from_json(name, json.loads(text))
    try:
        number = int(given) if isinstance(given, numbers.Integral) else int(text, 10 if text.isdigit() else 0)
    except ValueError:
        if isinstance(given, str) and type(default) not in (int, TypeValue):
            return given
        message = f"the value `{text[:80]}` given for param `{name}` is neither an integer nor a dtype"
        raise SpecError(message, help=suggest(text[:80], TYPES)) from None
    if number.bit_length() > MAX_INTEGER_BITS:
        raise LimitError(f"the value given for param `{name}` is over the limit of {MAX_INTEGER_BITS} bits")
    return number


def plain(value: Any) -> Any:
    """A param's value as Python has it."""
    if type(value) is tuple:
        return list(map(plain, value))
    return None if value is NONE else value.dtype if type(value) is TypeValue else value


class ParamValues(Functions):
    def __init__(self, algebra: Any, config: ModelConfig | None) -> None:
        super().__init__(algebra)
        self.config = config
        self.holds_to_config = True  # `--symbolic` tries other values of every param
        self.warnings: list[str] = []
        self.contradictions: dict[str, SpecError] = {}  # by param: its error, if the files fit the config's value too
        self.imported_defaults: dict[str, Any] = {}  # from `import "file" (name = value)`, until they are declared

    def param_value(self, node: Node) -> Any:
        waiting = [value := self.evaluate(node)]
        while waiting:
            item = self.expect(waiting.pop(), (*self.integers, *_KINDS), "an integer, a dtype, a string or None", node)
            if type(item) is tuple:
                self.meter.spend(len(item))
                waiting += item
        return value

    def _reads_config(self, node: Node) -> bool:
        is_call = node.kind == "call" and len(node.children) > 1
        return is_call and node.children[0].value == "config" and "config()" not in self.scope

    def _configured(self, name: str, default: Node | None) -> tuple[str, Any] | None:
        """The key of the config that a param stands for, and its value: the param's name, or what its default reads."""
        keys = [name]
        while default and self._reads_config(default):
            keys.append(self.string(default.children[1]))
            default = default.children[2] if default.children[2:] else None
        for key in keys[1:] + keys[:1] if self.config else ():
            if (found := config_value(self.config or {}, key)) is not None:
                self.config_was_read = True
                return key, from_json(key, found)
        return None

    def resolve_param(self, name: Node, default: Node | None, overrides: Mapping[str, Any], as_text: bool) -> Any:
        """`as_text` says that the overrides come from the caller, and have yet to be read."""
        word = name.value
        value = self.imported_defaults.pop(word, None)
        configured = self._configured(word, default)
        if value is None and default is not None:
            try:
                value = self.param_value(default)
            except SpecError:
                if word not in overrides and not configured:  # a default may read a tensor that this model lacks
                    raise
        like = value
        by_name = not (default and self._reads_config(default))
        if configured and by_name and value is not None and not self.config_use.fills(self.config or {}, word):
            written = self._overridden(word, value, overrides, as_text)
            self._check_given(name, like, written)
            self._note_if_other(name, written, configured[1], was_given=word in overrides)
            return written
        if configured:
            key, value = configured
            is_size = default is None and name.is_shipped  # as all are that a shipped family gives no default
            if wanted := self._unmet_kind(0 if is_size else like, value):
                raise config_error(f"`{key}` of the config must be {wanted}, not {self.describe(value)}", name.at())
        if word in overrides:
            given = self._overridden(word, value, overrides, as_text)
            self._check_given(name, like, given)
            if configured:
                self._check_against_config(name, given, *configured)
            return given
        if value is None:
            as_option = f"as {word}=... with {option('params')}"
            if self.config:
                raise missing_key(self.config, word, name.at(), f"a spec also takes it {as_option}")
            help = f"give it {as_option}, or in the file that {option('config')} names"
            raise SpecError(f"param `{word}` has no value", name.at(), help)
        return value

    def _overridden(self, name: str, value: Any, overrides: Mapping[str, Any], as_text: bool) -> Any:
        if name not in overrides:
            return value
        return read_param(name, overrides[name], self.given(value)) if as_text else overrides[name]

    def _note_if_other(self, name: Node, written: Any, configured: Any, was_given: bool) -> None:
        if type(written) is not type(configured) or written == configured:
            return
        is_dtype = type(written) is TypeValue  # the target's may well differ from the config's
        if is_dtype and not self.config_use.asked_for:
            return
        kept, other = self.show(written, name, 1), self.show(configured, name, 1)
        self.warnings.append(f"param `{name.value}` stays {kept}, which fits the files, but the config has {other}")
        if not is_dtype and not was_given:
            self.contradictions[name.value] = SpecError(
                f"param `{name.value}` is {kept} in the spec and {other} in the input's config, and both fit the files",
                name.at(),
                help=f"choose: give it as {name.value}=... with {option('params')}, or change its default",
            )

    def _unmet_kind(self, default: Any, value: Any) -> str:
        """What a param with this default takes, if that is not such a value."""
        if default is None or default is NONE:
            return "" if type(value) in (*self.integers, *_KINDS) else "a value with no fraction"
        return "" if type(value) in (*self.integers, *_KINDS) and _kind(default) == _kind(value) else _kind(default)

    def _check_given(self, name: Node, default: Any, value: Any) -> None:
        if wanted := self._unmet_kind(default, value):
            raise SpecError(f"param `{name.value}` is {wanted}, but was given {self.describe(value)}", name.at())

    def _check_against_config(self, name: Node, given: Any, key: str, configured: Any) -> None:
        if key == "dtype" or not self.holds_to_config:  # weights are often kept in another dtype than their config's
            return
        if _kind(given) != _kind(configured) or not self.is_true(self.equal(given, configured)):
            raise SpecError(
                f"param `{name.value}` was given as {self.show(given, name, 1)}, which contradicts the config: "
                f"its `{key}` is {self.show(configured, name, 1)}",
                name.at(),
                help="leave the param to the config, or give the config of the model that you mean",
            )
