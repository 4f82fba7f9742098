"""The declared tensors, found by name or by shell-style pattern."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from affinec.errors import LimitError, SpecError, labelled
from affinec.geometry.columns import Ints, are_distinct, distinct, groups_of, numbered, order_by
from affinec.ir.declared import DeclaredTensors
from affinec.ir.layout import Tensor
from affinec.ir.names import WILDCARD
from affinec.layouts.dsl.limits import MAX_TENSORS, StepMeter
from affinec.layouts.dsl.loops import GroupedItems, ItemsDiffer, OneAtATime, PendingDeclaration, in_order
from affinec.layouts.dsl.per_item import ItemShape, PerItem, codes_of, per_item
from affinec.layouts.dsl.values import View

_NAMES_A_STEP = 4
_LEAST_GROUP = 8  # on average. Smaller groups of tensors are better joined, though their outlines differ


class Catalog:
    """Derived tensors have no views here: no string or pattern finds them."""

    def __init__(self, meter: StepMeter, whole: Callable[[Tensor], Any]) -> None:
        self.tensors = DeclaredTensors()
        self.count = 0  # of those that are not derived
        self.searches = 0
        self._meter, self._whole = meter, whole
        self._forms: list[Any] = []  # by example. None for a derived one
        self._views: dict[str, View] = {}  # those that have been asked for
        self._last_asked: tuple[Any, ...] = ()  # how many tensors there were, some names, and the example of each
        self._found: dict[str, tuple[View, ...]] = {}

    def copy(self) -> Catalog:
        """The tensors declared so far."""
        other = Catalog(self._meter, self._whole)
        other.tensors = copy.deepcopy(self.tensors, {id(each): each for each in self.tensors.examples})
        other.count, other._forms = self.count, list(self._forms)
        return other

    def declare_one(self, tensor: Tensor) -> None:
        """A derived tensor is declared wherever it is used, and the first time counts."""
        form = None if tensor.derived else self._whole(tensor)
        if (row := self.tensors.names.row_of(tensor.name)) >= 0:
            first = self._example_at(row)
            if not tensor.derived:
                labels = labelled(tensor.span) + labelled(first.span, "first declared here")
                raise SpecError(f"tensor `{tensor.name}` is declared twice", labels)
            if not first.derived:
                raise SpecError(f"a tensor is named `{tensor.name}`, which is the name of this view", help="rename it")
            return
        self._count_more(0 if tensor.derived else 1)
        self.tensors.append(tensor, [self.tensors.names.row_of(tensor.base) if tensor.derived else len(self.tensors)])
        self._forms.append(form)

    def declare(self, declarations: Sequence[PendingDeclaration]) -> None:
        """All of them, or none. Any fault is left for `declare_one` to word."""
        examples, names = [each.example for each in declarations], self.tensors.names
        if len({bool(each.derived) for each in examples}) > 1:
            raise OneAtATime
        forms = [None if each.derived else self._whole(each) for each in examples]
        order, example_of, codes = in_order(declarations, names)
        is_new = (known := names.rows_of(codes)) < 0
        if not are_distinct(codes):
            number, firsts = distinct(codes)
            is_new &= firsts[number] == np.arange(len(codes))
        if examples[0].derived and self.tensors.are_derived(known[known >= 0]).all():
            bases = np.concatenate([self.rows_of(each.references, each.shape).ravel() for each in declarations])
            self.tensors.extend(examples, example_of[is_new], codes[is_new], bases[order[is_new]])
        elif is_new.all():
            self._count_more(len(codes))
            self.tensors.extend(examples, example_of, codes, len(self.tensors) + np.arange(len(codes)))
        else:
            raise OneAtATime
        self._forms += forms

    def _count_more(self, more: int) -> None:
        if self.count + more > MAX_TENSORS:
            raise LimitError(f"there are more than {MAX_TENSORS:,} tensors, which is the limit")
        if more:
            self.count += more
            self._found.clear()

    def _example_at(self, row: int) -> Tensor:
        return self.tensors.examples[self.tensors.example_of[row]]

    def rows_of(self, names: Sequence[Any], shape: ItemShape) -> Ints:
        """[name, *shape], with -1 where there is no such tensor."""
        return self.tensors.names.rows_of(codes_of(names, shape, self.tensors.names, adding=False))

    def _same(self, name: Any, key: Callable[[int], Hashable]) -> Any:
        """What `key` gives for the example of each named tensor, which must be one value. None for no tensor."""
        if type(name) is not PerItem:
            row = self.tensors.names.row_of(name)
            return key(self.tensors.example_of[row]) if row >= 0 else None
        if not len(self.tensors):
            return None
        if self._last_asked[:2] != (len(self.tensors), name):  # presets ask several things of the same names in a row
            (rows,) = self.rows_of([name], name.values.shape)
            self._meter.spend(10 + rows.size // (8 * _NAMES_A_STEP))
            self._last_asked = len(self.tensors), name, np.where(rows < 0, -1, self.tensors.example_of[rows])
        example_of = self._last_asked[2]
        examples = np.unique(example_of) if np.ptp(example_of) else example_of.flat[:1]
        keys = [key(example) if example >= 0 else None for example in examples.tolist()]
        if keys.count(keys[0]) < len(keys):
            raise ItemsDiffer(numbered(keys)[examples.searchsorted(example_of)])
        return keys[0]

    def trait(self, name: Any, of: Callable[[Tensor], Hashable]) -> Any:
        """Something that does not depend on a tensor's name, such as its dtype. None if there is no such tensor."""
        return self._same(name, lambda example: of(self.tensors.examples[example]))

    def view(self, name: Any) -> View | None:
        if type(name) is str and name in self._views:
            return self._views[name]
        if (form := self._same(name, self._forms.__getitem__)) is None:
            return None
        view = View(form, (name,), True)
        return self._views.setdefault(name, view) if type(name) is str else view

    def names(self) -> Iterator[str]:
        return iter(self.tensors.names.texts(self.search("*").rows))

    def search(self, pattern: str) -> Matches:
        names = self.tensors.names
        before, rows = names.work, names.matching(pattern)
        self._meter.spend(10 + (names.work - before) // _NAMES_A_STEP + len(rows))
        return Matches(self.tensors, self._forms, rows[~self.tensors.are_derived(rows)])

    def matching(self, pattern: str) -> tuple[View, ...]:
        """In order of declaration."""
        if not WILDCARD.search(pattern):
            return (view,) if (view := self.view(pattern)) else ()
        if pattern not in self._found:
            self._found[pattern] = self.search(pattern).listed()
        return self._found[pattern]


class Matches(GroupedItems):
    """The tensors that a pattern has found. A loop takes those of one form and outline with no view of each."""

    def __init__(self, tensors: DeclaredTensors, forms: list[Any], rows: Ints) -> None:
        self._tensors, self._forms, self.rows = tensors, forms, rows

    def __len__(self) -> int:
        return len(self.rows)

    def listed(self) -> tuple[View, ...]:
        if not len(self):
            return ()
        names, examples = self._tensors.names.texts(self.rows), self._tensors.example_of[self.rows].tolist()
        return tuple([View(self._forms[example], (name,), True) for name, example in zip(names, examples, strict=True)])

    def groups(self) -> list[Ints] | None:
        example_of = self._tensors.example_of[self.rows]
        examples, forms = np.flatnonzero(np.bincount(example_of)), np.zeros(len(self._forms), np.int64)
        forms[examples] = numbered(map(self._forms.__getitem__, examples.tolist()))
        form = forms[example_of]
        outline, _ = self._tensors.names.split(self.rows)
        order = order_by(form, outline)
        groups = groups_of(order, form[order], outline[order])
        return groups if len(groups) * _LEAST_GROUP <= len(self) else None

    def gathered(self, group: Ints, shape: ItemShape) -> View:
        rows, names = self.rows[group], self._tensors.names
        outline, keys = names.split(rows)
        name = per_item(keys.reshape(shape), names.outline(outline[0]))
        return View(self._forms[self._tensors.example_of[rows[0]]], (name,), True)
