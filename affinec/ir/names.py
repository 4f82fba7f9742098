"""Names as integers, so that those of many layers and experts are compared and found with no string for each.

The *numbers* of a name are its parts between dots that are whole numbers, and its *outline* is the text around them.
The numbers are packed into one *key*, and a *code* is that key under the outline's place in a table:

    name                      outline                          numbers
    layers.3.experts.17.up    "layers.", ".experts.", ".up"    3, 17

A name whose numbers do not fit a key is an outline of its own. So each name has exactly one code.
"""

import fnmatch
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from affinec.geometry.columns import Bools, Ints, distinct, groups_of, ints, order_by

Outline = tuple[str, ...]

KEY_BITS = 39
NUMBER = "0|[1-9][0-9]{0,11}"
WILDCARD = re.compile(r"[*?\[]")

_KEY_MASK = (1 << KEY_BITS) - 1
_split_at_numbers = re.compile(rf"(?<![^.])({NUMBER})(?![^.])").split
_split_at_first_unknown = re.compile(r"[*?\[]|(?<![^.])[0-9]").split
_DIGITS_BESIDE_A_STAR = re.compile(r"\*[0-9]+(?![^.*])|(?<![^.])[0-9]+\*")
_MANY = 32  # from one in so many of all names, sorting all again is quicker than going name by name


def packed(numbers: Sequence[Any]) -> Any:
    """The key of some integers, or the keys of some arrays. None if they do not fit."""
    key, bits = 0, KEY_BITS // max(len(numbers), 1)
    for number in numbers:
        if number >> bits if type(number) is int else (number >> bits).any():
            return None
        key = key << bits | number
    return key


def unpacked(outline: Outline, keys: Any) -> list[Any]:
    bits = KEY_BITS // max(len(outline) - 1, 1)
    return [keys >> bits * place & (1 << bits) - 1 for place in reversed(range(len(outline) - 1))]


def outline_and_key(name: str) -> tuple[Outline, int]:
    parts = _split_at_numbers(name)
    key = packed(list(map(int, parts[1::2]))) if len(parts) > 1 else None
    return ((name,), 0) if key is None else (tuple(parts[::2]), key)


def filled(outline: Outline, numbers: Iterable[object]) -> str:
    return outline[0] + "".join(map("{}{}".format, numbers, outline[1:]))


def texts_of(outline: Outline, keys: Ints) -> list[str]:
    """The outline has at least one number."""
    form = "%d".join(text.replace("%", "%%") for text in outline)
    return list(map(form.__mod__, zip(*(column.tolist() for column in unpacked(outline, keys)), strict=True)))


def _matches(outline: Outline, keys: Ints, pattern: str) -> Bools:
    alike = examples = np.arange(len(keys))
    if not ("?" in pattern or "[" in pattern or _DIGITS_BESIDE_A_STAR.search(pattern)):
        # Such a pattern cannot tell apart the numbers that it does not name.
        named = list(map(int, _split_at_numbers(pattern)[1::2]))
        alike, examples = distinct(*(np.where(np.isin(each, named), each, -1) for each in unpacked(outline, keys)))
    return np.array([fnmatch.fnmatchcase(name, pattern) for name in texts_of(outline, keys[examples])], bool)[alike]


class Names:
    """A list of names, which can grow. A *row* is a place in it. Only distinct names can be searched."""

    def __init__(self) -> None:
        self.codes = array("q")
        self.work = 0  # how many names its searches have looked at, one by one
        self._outlines: list[Outline] = []
        self._place_of: dict[Outline, int] = {}
        self._sorted_outlines: list[Outline] = []  # as far as a search has needed them
        # Rows are found among the sorted codes, or if they are few and recent, in a dict.
        self._sorted = ints([]), ints([])  # the codes, and their rows
        self._recent: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.codes)

    def first_code(self, outline: Outline, adding: bool) -> int:
        """That of the key 0. It is negative for an outline that no name has, unless one is being added."""
        if adding and self._place_of.setdefault(outline, len(self._outlines)) == len(self._outlines):
            self._outlines.append(outline)
        return self._place_of.get(outline, -1) << KEY_BITS

    def code_of(self, name: str, adding: bool) -> int:
        outline, key = outline_and_key(name)
        return self.first_code(outline, adding) | key

    def split(self, rows: Ints) -> tuple[Ints, Ints]:
        """The place of each one's outline in the table, and its key."""
        codes = ints(self.codes)[rows]
        return codes >> KEY_BITS, codes & _KEY_MASK

    def outline(self, place: int) -> Outline:
        return self._outlines[place]

    def texts(self, rows: Ints) -> list[str]:
        places, keys = self.split(rows)
        texts = np.array([outline[0] for outline in self._outlines], object)[places]
        with_numbers = np.flatnonzero(ints(list(map(len, self._outlines)))[places] > 1)
        order = with_numbers[order_by(places[with_numbers])]
        for group in groups_of(order, places[order]):
            texts[group] = texts_of(self._outlines[places[group[0]]], keys[group])
        return texts.tolist()

    def _index_new_rows(self, wanted: int) -> None:
        """Before `wanted` names are looked for."""
        codes, rows = self._sorted
        indexed = len(codes) + len(self._recent)
        if len(self) > len(codes) and max(wanted, len(self) - indexed) > _MANY + len(self) // _MANY:
            new = np.arange(len(codes), len(self))
            codes, rows = np.concatenate([codes, ints(self.codes)[new]]), np.concatenate([rows, new])
            order = codes.argsort(kind="stable")
            self._sorted, self._recent = (codes[order], rows[order]), {}
            self.work += len(self) // _MANY
        elif len(self) > indexed:
            self._recent.update(zip(self.codes[indexed:], count(indexed)))

    def row_of(self, name: str) -> int:
        """Or -1."""
        if (code := self.code_of(name, adding=False)) < 0:
            return -1
        self._index_new_rows(1)
        codes, rows = self._sorted
        place = bisect_left(codes.data, code)
        return int(rows[place]) if place < len(codes) and codes[place] == code else self._recent.get(code, -1)

    def rows_of(self, wanted: Ints) -> Ints:
        """The same for many codes."""
        self._index_new_rows(wanted.size)
        codes, rows = self._sorted
        if len(codes):
            place = codes.searchsorted(wanted.T)  # the last axis is the outermost loop's, so they come nearly in order
            found = rows.take(place, mode="clip")
            found[codes.take(place, mode="clip") != wanted.T] = -1
            found = found.T
        else:
            found = np.full(wanted.shape, -1)
        if self._recent:
            found[found < 0] = [self._recent.get(code, -1) for code in wanted[found < 0].tolist()]
        return found

    def matching(self, pattern: str) -> Ints:
        """The rows of the names that match a shell-style pattern, ascending."""
        if pattern == "*":
            return np.arange(len(self))
        if not WILDCARD.search(pattern):
            return ints([row] if (row := self.row_of(pattern)) >= 0 else [])
        outlines = self._starting(_split_at_first_unknown(pattern)[0])
        word = max(re.split(r"[*?0-9]", pattern.partition("[")[0]), key=len)
        self.work += len(outlines)
        outlines = [outline for outline in outlines if word in "0".join(outline)]  # most searches find nothing
        plain = (each for each in outlines if len(each) == 1 and fnmatch.fnmatchcase(each[0], pattern))
        found = [self.rows_of(ints([self.first_code(outline, adding=False) for outline in plain]))]
        for outline in outlines:
            if len(outline) > 1:
                keys, rows = self._with_outline(outline)
                found.append(rows[_matches(outline, keys, pattern)])
                self.work += _MANY + len(rows) // _MANY
        rows = np.sort(np.concatenate(found))
        return rows[rows >= 0]

    def _starting(self, prefix: str) -> list[Outline]:
        outlines = self._sorted_outlines
        if len(outlines) < len(self._outlines):
            outlines = self._sorted_outlines = sorted(outlines + self._outlines[len(outlines) :])
            self.work += len(outlines) // _MANY
        start = bisect_left(outlines, (prefix,))
        return outlines[start : bisect_left(outlines, True, start, key=lambda each: not each[0].startswith(prefix))]

    def _with_outline(self, outline: Outline) -> tuple[Ints, Ints]:
        """The keys and the rows."""
        self._index_new_rows(2 * _MANY + len(self))
        (codes, rows), first = self._sorted, self.first_code(outline, adding=False)
        start, stop = codes.searchsorted([first, first + _KEY_MASK + 1])
        return codes[start:stop] - first, rows[start:stop]
