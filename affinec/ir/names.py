"""Names as integers, so that those of many layers and experts are compared and found with no string for each.

The *numbers* of a name are its parts between dots that are whole numbers, and its *template* is the text around them.
The numbers are packed into one *key*, and a *code* is that key under the template's place in a table:

    name                      template                         numbers
    layers.3.experts.17.up    "layers.", ".experts.", ".up"    3, 17

A name whose numbers do not fit a key is a template of its own. So each name has exactly one code.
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

Template = tuple[str, ...]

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


def unpacked(template: Template, keys: Any) -> list[Any]:
    bits = KEY_BITS // max(len(template) - 1, 1)
    return [keys >> bits * place & (1 << bits) - 1 for place in reversed(range(len(template) - 1))]


def template_and_key(name: str) -> tuple[Template, int]:
    parts = _split_at_numbers(name)
    key = packed(list(map(int, parts[1::2]))) if len(parts) > 1 else None
    return ((name,), 0) if key is None else (tuple(parts[::2]), key)


def filled(template: Template, numbers: Iterable[object]) -> str:
    return template[0] + "".join(map("{}{}".format, numbers, template[1:]))


def texts_of(template: Template, keys: Ints) -> list[str]:
    """The template has at least one number."""
    form = "%d".join(text.replace("%", "%%") for text in template)
    return list(map(form.__mod__, zip(*(column.tolist() for column in unpacked(template, keys)), strict=True)))


def _matches(template: Template, keys: Ints, pattern: str) -> Bools:
    alike = examples = np.arange(len(keys))
    if not ("?" in pattern or "[" in pattern or _DIGITS_BESIDE_A_STAR.search(pattern)):
        # Such a pattern cannot tell apart the numbers that it does not name.
        named = list(map(int, _split_at_numbers(pattern)[1::2]))
        alike, examples = distinct(*(np.where(np.isin(each, named), each, -1) for each in unpacked(template, keys)))
    return np.array([fnmatch.fnmatchcase(name, pattern) for name in texts_of(template, keys[examples])], bool)[alike]


class Names:
    """A list of names, which can grow. A *row* is a place in it. Only distinct names can be searched."""

    def __init__(self) -> None:
        self.codes = array("q")
        self.work = 0  # how many names its searches have looked at, one by one
        self._templates: list[Template] = []
        self._numbers: dict[Template, int] = {}
        self._sorted_templates: list[Template] = []  # as far as a search has needed them
        # Rows are found among the sorted codes, or if they are few and recent, in a dict.
        self._sorted = ints([]), ints([])  # the codes, and their rows
        self._recent: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.codes)

    def first_code(self, template: Template, adding: bool) -> int:
        """That of the key 0. It is negative for a template that no name has, unless one is being added."""
        if adding and self._numbers.setdefault(template, len(self._templates)) == len(self._templates):
            self._templates.append(template)
        return self._numbers.get(template, -1) << KEY_BITS

    def code_of(self, name: str, adding: bool) -> int:
        template, key = template_and_key(name)
        return self.first_code(template, adding) | key

    def split(self, rows: Ints) -> tuple[Ints, Ints]:
        """The number of each one's template, and its key."""
        codes = ints(self.codes)[rows]
        return codes >> KEY_BITS, codes & _KEY_MASK

    def template(self, number: int) -> Template:
        return self._templates[number]

    def texts(self, rows: Ints) -> list[str]:
        numbers, keys = self.split(rows)
        texts = np.array([template[0] for template in self._templates], object)[numbers]
        numbered = np.flatnonzero(ints(list(map(len, self._templates)))[numbers] > 1)
        order = numbered[order_by(numbers[numbered])]
        for group in groups_of(order, numbers[order]):
            texts[group] = texts_of(self._templates[numbers[group[0]]], keys[group])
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
        templates = self._starting(_split_at_first_unknown(pattern)[0])
        word = max(re.split(r"[*?0-9]", pattern.partition("[")[0]), key=len)
        self.work += len(templates)
        templates = [template for template in templates if word in "0".join(template)]  # most searches find nothing
        plain = (each for each in templates if len(each) == 1 and fnmatch.fnmatchcase(each[0], pattern))
        found = [self.rows_of(ints([self.first_code(template, adding=False) for template in plain]))]
        for template in templates:
            if len(template) > 1:
                keys, rows = self._with_template(template)
                found.append(rows[_matches(template, keys, pattern)])
                self.work += _MANY + len(rows) // _MANY
        rows = np.sort(np.concatenate(found))
        return rows[rows >= 0]

    def _starting(self, prefix: str) -> list[Template]:
        templates = self._sorted_templates
        if len(templates) < len(self._templates):
            templates = self._sorted_templates = sorted(templates + self._templates[len(templates) :])
            self.work += len(templates) // _MANY
        start = bisect_left(templates, (prefix,))
        return templates[start : bisect_left(templates, True, start, key=lambda each: not each[0].startswith(prefix))]

    def _with_template(self, template: Template) -> tuple[Ints, Ints]:
        """The keys and the rows."""
        self._index_new_rows(2 * _MANY + len(self))
        (codes, rows), first = self._sorted, self.first_code(template, adding=False)
        start, stop = codes.searchsorted([first, first + _KEY_MASK + 1])
        return codes[start:stop] - first, rows[start:stop]
