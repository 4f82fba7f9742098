"""JSON with sorted keys and no spaces, of which the long lists are written beforehand.

`json` takes several times as long for very many small lists as it takes to fill their names into a common text.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode

quoted = encode_basestring_ascii


def items_text(*values: Any) -> str:
    """A list without its brackets."""
    return _encode(values)[1:-1]


@dataclass(frozen=True)
class EncodedList:
    items: str  # without the brackets

    @staticmethod
    def of(items: Iterable[str]) -> "EncodedList":
        return EncodedList(",".join(items))


def json_bytes(value: Any) -> list[bytes]:
    """The text, not yet joined. An `EncodedList` may be a value of a dict, or an item of a list that is one."""
    return [text.encode() for text in _texts(value)]


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, EncodedList):
        yield from ("[", value.items, "]")
    elif isinstance(value, dict) and value:
        for number, key in enumerate(sorted(value)):
            yield f"{',' if number else '{'}{quoted(key)}:"
            yield from _texts(value[key])
        yield "}"
    elif isinstance(value, list) and any(isinstance(item, EncodedList) for item in value):
        for number, item in enumerate(value):
            yield "," if number else "["
            yield from _texts(item)
        yield "]"
    else:
        yield _encode(value)
