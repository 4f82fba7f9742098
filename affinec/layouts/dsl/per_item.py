"""Integers and strings that differ by the item of a loop.

Strings that have one outline, as `"layers.{l}.experts.{x}"` gives them, are kept as their keys (see ir/names.py). What
the language does to strings is then done once, to the outline.
"""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from affinec.geometry.columns import Bools, Ints, ints
from affinec.ir.names import NUMBER, Names, Outline, filled, outline_and_key, packed, texts_of, unpacked

ItemShape = tuple[int, ...]
"""How many items of each loop there are, from the innermost."""

# A *marker* stands for the numbers in one place. It is two characters, so that it is spoilt wherever digits would be.
_MARK, _FIRST_PLACE, _MOST_PLACES = "\ue000", 0xE001, 255
_ANY_MARK = re.compile("[\ue000-\ue0ff]")
_split_at_numbers = re.compile(rf"(?<![^.])({NUMBER}|{_MARK}[\ue001-\ue0ff])(?![^.])").split
_DIGITS_ALONE = re.compile(r"(?<![^.])[0-9]+(?![^.])")
_LONGEST_OUTLINE = 1000  # so that no numbers can bring it near the limit of a string


class PerItem:
    """Values that are not all equal. The last axis is the outermost loop's, so that they broadcast."""

    __slots__ = ("_hash", "outline", "values")

    def __init__(self, values: np.ndarray, outline: Outline | None = None) -> None:
        """With an outline, the values are keys. Without, they are objects, and no strings of one outline."""
        self.values, self.outline, self._hash = values, outline, 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash((self.outline, self._content()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        alike = type(other) is PerItem and (self.outline, self.values.shape) == (other.outline, other.values.shape)
        return alike and self._content() == other._content()  # type: ignore[attr-defined]

    def _content(self) -> object:
        return self.values.tobytes() if self.outline else tuple(self.values.ravel().tolist())


def per_item(values: np.ndarray, outline: Outline | None = None) -> Any:
    """A `PerItem`, or the one value that all are."""
    value, first = PerItem(values, outline), values.item(0)
    if first == values.item(-1) and (values == values.reshape(-1)[:1]).all():
        return example(value)
    if type(first) is str and len(outline := outline_and_key(first)[0]) > 1:
        keys = []
        for own_outline, key in map(outline_and_key, values.flat):
            if own_outline != outline:
                return value
            keys.append(key)
        return PerItem(ints(keys).reshape(values.shape), outline)
    return value


def objects(values: Sequence[Any], shape: ItemShape) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def listed(value: Any) -> list[Any]:
    """All that a value is, for one item or another."""
    if type(value) is not PerItem:
        return [value]
    return texts_of(value.outline, value.values.ravel()) if value.outline else value.values.ravel().tolist()


def example(value: Any) -> Any:
    if type(value) is not PerItem:
        return value
    first = value.values.item(0)
    return filled(value.outline, unpacked(value.outline, first)) if value.outline else first


def examples(value: Any) -> list[Any]:
    """Like `listed`, but with one of any strings that differ only in their numbers."""
    return [example(value)] if type(value) is PerItem and value.outline else listed(value)


def kind_of(value: Any) -> type:
    if type(value) is not PerItem:
        return type(value)
    return str if value.outline else type(value.values.item(0))


def for_each_item(value: Any, shape: ItemShape) -> list[Any]:
    """An integer or a string for each item."""
    if type(value) is not PerItem:
        return [value] * math.prod(shape)
    if value.values.shape == shape:
        return listed(value)
    return np.broadcast_to(objects(listed(value), value.values.shape), shape).ravel().tolist()


def joint_shape(values: Sequence[Any]) -> ItemShape:
    shapes = {value.values.shape for value in values if type(value) is PerItem}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def outline_and_keys(value: Any) -> tuple[Outline | None, Any]:
    """Of a string, or of some."""
    return (value.outline, value.values) if type(value) is PerItem else outline_and_key(value)


def codes_of(texts: Sequence[Any], shape: ItemShape, names: Names, adding: bool) -> Ints:
    """[text, *shape]"""
    codes, first_codes = np.empty((len(texts), *shape), np.int64), []
    for number, text in enumerate(texts):
        outline, keys = outline_and_keys(text)
        codes[number] = keys if outline else np.reshape([names.code_of(t, adding) for t in keys.flat], keys.shape)
        first_codes.append(names.first_code(outline, adding) if outline else 0)
    codes |= ints(first_codes).reshape(-1, *[1] * len(shape))
    return codes


def _truths(truths: Bools) -> Any:
    return per_item(truths.astype(int).astype(object)) if truths.any() != truths.all() else int(truths.any())


def are_equal(left: Any, right: Any) -> Any:
    """1 or 0 for each pair of strings."""
    if PerItem not in (type(left), type(right)):
        return int(left == right)
    return _truths(np.equal(*codes_of([left, right], joint_shape([left, right]), Names(), adding=True)))


def is_among(text: PerItem, members: Collection[str]) -> Any:
    """1 or 0 for each of some strings of one outline."""
    keys = [key for outline, key in map(outline_and_key, members) if outline == text.outline]
    return _truths(np.isin(text.values, keys))


def may_meet_numbers(argument: Any) -> bool:
    """Whether a search for it could find a part of a name's numbers. They lie between dots, so only digits alone do."""
    return type(argument) is PerItem or any(map(_DIGITS_ALONE.search, _strings_in(argument)))


def _strings_in(value: Any) -> Iterator[str]:
    if type(value) is PerItem:
        return iter(value.outline or ())
    return (each for each in (value if type(value) is tuple else [value]) if type(each) is str)


def by_outline(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Calls a function that looks into no number once, with markers for those. None if that cannot tell its results."""
    columns: list[Ints] = []

    def marker(column: Ints) -> str:
        columns.append(column)
        return _MARK + chr(_FIRST_PLACE + len(columns) - 1)

    marked = []
    for argument in arguments:
        if any(map(_ANY_MARK.search, _strings_in(argument))):
            return None
        if type(argument) is not PerItem:
            marked.append(argument)
        elif argument.outline:
            marked.append(filled(argument.outline, map(marker, unpacked(argument.outline, argument.values))))
        elif kind_of(argument) is int and max(map(abs, listed(argument))) < 1 << 62:
            marked.append(marker(argument.values.astype(np.int64)))
        else:
            return None
    return _unmarked(function(*marked), columns) if len(columns) <= _MOST_PLACES else None


def _unmarked(result: Any, columns: list[Ints]) -> Any:
    if type(result) is tuple:
        results = tuple(_unmarked(each, columns) for each in result)
        return None if None in results else results
    if type(result) is not str or not _ANY_MARK.search(result):
        return result
    parts = _split_at_numbers(result)
    outline = tuple(parts[::2])
    if len(result) > _LONGEST_OUTLINE or any(map(_ANY_MARK.search, outline)):
        return None
    keys = packed([columns[ord(part[1]) - _FIRST_PLACE] if part[0] == _MARK else int(part) for part in parts[1::2]])
    return None if keys is None else per_item(keys, outline)
