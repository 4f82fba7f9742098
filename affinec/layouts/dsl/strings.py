"""The methods of strings. They mean what they do in Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

from affinec.errors import LimitError, SpecError
from affinec.layouts.dsl.limits import MAX_NAME


def check_string(length: int) -> None:
    if length > MAX_NAME:
        raise LimitError(f"this string is over the limit of {MAX_NAME:,} characters")


def _replace(text: str, old: str, new: str) -> str:
    check_string(len(text) + text.count(old) * (len(new) - len(old)))
    return text.replace(old, new)


def _split(text: str, separator: str) -> tuple[str, ...]:
    if not separator:
        raise SpecError("the separator must not be empty")
    return tuple(text.split(separator))


def _join(separator: str, parts: tuple[str, ...]) -> str:
    check_string(sum(map(len, parts)) + len(separator) * (len(parts) - 1))
    return separator.join(parts)


class StringMethod(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[type, ...], ...]  # the types that each may have; a list holds strings
    usage: str


_TEXT, _TEXTS = (str,), (str, tuple)
STRING_METHODS = {
    "replace": StringMethod(_replace, (_TEXT, _TEXT), "s.replace(old, new)"),
    "startswith": StringMethod(str.startswith, (_TEXTS,), "s.startswith(start)"),
    "endswith": StringMethod(str.endswith, (_TEXTS,), "s.endswith(end)"),
    "removeprefix": StringMethod(str.removeprefix, (_TEXT,), "s.removeprefix(start)"),
    "removesuffix": StringMethod(str.removesuffix, (_TEXT,), "s.removesuffix(end)"),
    "split": StringMethod(_split, (_TEXT,), "s.split(separator)"),
    "join": StringMethod(_join, ((tuple,),), "separator.join([s, ...])"),
}
