"""Evaluates a loop's body once for all items that are alike.

    for l in range(61) { for x in range(256) { tensor "layers.{l}.experts.{x}" : bf16[2048, 7168] } }

Here `l` is one `PerItem` of 61 integers, the name is one of 256 x 61 strings, and the statement runs once. Only
integers and strings may differ, and with them the tensors of a view. Where items differ in a shape, a branch or
anything else, `ItemsDiffer` has the loop start again on each group of items that agree.

So nothing is declared while items run together. It is set aside, and declared at the end in the order of the items.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np

from affinec.geometry.columns import Ints, changes, groups_of, numbered
from affinec.ir.names import Names
from affinec.layouts.dsl.limits import MAX_BUFFERS, StepMeter, check_list
from affinec.layouts.dsl.per_item import (
    ItemShape,
    PerItem,
    by_outline,
    codes_of,
    for_each_item,
    joint_shape,
    kind_of,
    may_meet_numbers,
    objects,
    outline_and_keys,
    per_item,
)
from affinec.layouts.dsl.values import Place, View

LEAST_ITEMS = 4
"""A shorter loop is faster one item at a time."""

_MOST_ITEMS = 1 << 20  # over all the loops that run together
_ITEMS_A_STEP = 8
_ITEMS_AN_OUTLINE = 8  # with so many, a loop is faster once for each outline than once on all the strings


class OneAtATime(Exception):
    """No loop around this statement can run its items together."""


class ItemsDiffer(Exception):
    """Some keys must be equal, and are not. It is for the outermost loop in whose items they differ."""

    def __init__(self, keys: Ints) -> None:
        table = keys.T
        self.depth = next(axis for axis in range(table.ndim) if np.diff(table, axis=axis).any())
        rows = np.moveaxis(table, self.depth, 0).reshape(table.shape[self.depth], -1)
        group = numbered(rows[:, 0].tolist()) if rows.shape[1] == 1 else numbered(map(np.ndarray.tobytes, rows))
        self._order = np.argsort(group, kind="stable")
        self._group = group[self._order]
        self.count = int(changes(self._group).sum())

    def groups(self) -> list[Ints]:
        """The items of that loop that agree, in `count` groups."""
        return groups_of(self._order, self._group)

    @staticmethod
    def of(value: PerItem) -> "ItemsDiffer":
        return ItemsDiffer(numbered(value.values.flat).reshape(value.values.shape))


def _same(keys: list[Any], shape: ItemShape) -> Any:
    if keys.count(keys[0]) < len(keys):
        raise ItemsDiffer(numbered(keys).reshape(shape))
    return keys[0]


class GroupedItems:
    """The items of a loop, which know which of them are alike without being listed."""

    def __len__(self) -> int:
        raise NotImplementedError

    def listed(self) -> tuple[Any, ...]:
        raise NotImplementedError

    def groups(self) -> list[Ints] | None:
        """None if few are alike."""
        raise NotImplementedError

    def gathered(self, group: Ints, shape: ItemShape) -> Any:
        """One value for some items of one group."""
        raise NotImplementedError


class PendingDeclaration(NamedTuple):
    """The tensors, or the buffers, that a statement declares for the items of a shape."""

    example: Any  # that of the first item
    name: Any
    references: Sequence[Any]  # the name of a derived tensor's base, or of the tensor in each part of a buffer
    shape: ItemShape
    places: Ints  # by item: its place among all that the outermost loop declares


def in_order(declarations: Sequence[PendingDeclaration], names: Names) -> tuple[Ints, Ints, Ints]:
    """The order of the items of all these, end to end; and in that order, the declaration and the code of each."""
    places = np.concatenate([each.places for each in declarations])
    order = np.full(places.max() + 1, -1)
    order[places] = np.arange(len(places))
    order = order[order >= 0]
    number = np.repeat(np.arange(len(declarations)), [len(each.places) for each in declarations])
    codes = np.concatenate([codes_of([each.name], each.shape, names, adding=True).ravel() for each in declarations])
    return order, number[order], codes[order]


class _Run(NamedTuple):
    """What a loop's body gave for some of its items."""

    items: Ints
    results: list[Any]
    declared: list[Ints]


class Loops:
    """The loops whose items are running together."""

    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter
        self.shape: ItemShape = ()
        # Until the outermost loop ends, the places of declarations are in the order in which their statements ran.
        self._waiting: list[PendingDeclaration] = []
        self._declared: list[Ints] = []  # those places, each as [declaration, *shape]

    @property
    def weight(self) -> int:
        """What a step counts as, since it is for many items."""
        return 1 + math.prod(self.shape) // (4 * _ITEMS_A_STEP)

    def can_take(self, items: int) -> bool:
        return items >= LEAST_ITEMS and items * math.prod(self.shape) <= _MOST_ITEMS

    def require_none(self) -> None:
        if self.shape:
            raise OneAtATime

    def map(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Applies a pure function for each item. No list or view among the arguments may differ by item."""
        if PerItem not in map(type, arguments):
            return function(*arguments)
        shape = joint_shape(arguments)
        return self._gathered(self._apply(function, arguments, shape), shape)

    def test(self, predicate: Callable[..., bool], *arguments: Any) -> Any:
        """Like `map`, with 1 or 0 for an answer."""
        return self.map(int, self.map(predicate, *arguments))

    def format(self, parts: Sequence[Any]) -> Any:
        """Integers and strings, end to end."""
        return self._on_outlines(("{}" * len(parts)).format, parts)

    def search(self, function: Callable[..., Any], text: Any, *wanted: Any) -> Any:
        """Like `map`, for a function that does no more to a text than look for other strings in it."""
        if type(text) is not PerItem or any(map(may_meet_numbers, wanted)):
            return self.map(function, text, *wanted)
        return self._on_outlines(function, (text, *wanted))

    def _on_outlines(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        result = by_outline(function, arguments) if PerItem in map(type, arguments) else None
        return self.map(function, *arguments) if result is None else result

    def _apply(self, function: Callable[..., Any], arguments: Sequence[Any], shape: ItemShape) -> list[Any]:
        self._meter.spend(math.prod(shape) * len(arguments) // _ITEMS_A_STEP)
        return list(map(function, *[for_each_item(argument, shape) for argument in arguments]))

    def require_distinct(self, given: Iterable[Any]) -> None:
        """Names that are not equal for all items must be equal for none."""
        names = list(dict.fromkeys(given)) if self.shape else []
        differing = [name for name in names if type(name) is PerItem] if len(names) > 1 else []
        if differing:
            codes = codes_of(names, joint_shape(names), Names(), adding=True)
            self._meter.spend(codes.size // _ITEMS_A_STEP)
            if not np.diff(np.sort(codes, axis=0), axis=0).all():
                raise ItemsDiffer.of(differing[0])

    def declare(self, example: Any, name: Any, references: Sequence[Any]) -> None:
        """Sets aside the fields of a `PendingDeclaration`."""
        first = self._waiting[-1].places[-1] + 1 if self._waiting else 0
        places = first + np.arange(math.prod(self.shape))
        if places[-1] >= MAX_BUFFERS:
            raise OneAtATime  # which finds the limit that it passes, before the memory is full
        self._waiting.append(PendingDeclaration(example, name, references, self.shape, places))
        self._declared.append(places.reshape(1, *self.shape))

    def together(
        self, items: Sequence[Any] | GroupedItems, body: Callable[[Any], list[Any]]
    ) -> tuple[list[Any], list[PendingDeclaration]] | None:
        """Calls `body` with one value for each group of like items. None, and no change, if too few are alike.

        Returns the items' results end to end, and for an outermost loop all that they declare.
        """
        self._waiting = self._waiting if self.shape else []
        waiting = len(self._waiting)
        if (runs := self._runs(items, body)) is None:
            del self._waiting[waiting:]
            return None
        results, order = self._results(runs, len(items)), self._in_order(runs)
        if self.shape:
            self._declared.append(order)
            return results, []
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        declared, self._waiting = self._waiting, []
        return results, [each._replace(places=places[each.places[0] : each.places[-1] + 1]) for each in declared]

    def _runs(self, items: Sequence[Any] | GroupedItems, body: Callable[[Any], list[Any]]) -> list[_Run] | None:
        if isinstance(items, GroupedItems) and not (groups := items.groups()):
            items = items.listed()
        if not isinstance(items, GroupedItems):
            groups = [np.arange(len(items))]
        runs, attempts = [], 1
        while groups:
            group, waiting = groups.pop(), len(self._waiting)
            try:
                with self._entered(len(group)) as declared:
                    runs.append(_Run(group, body(self._item(items, group)), declared))
            except ItemsDiffer as differ:
                if differ.depth < len(self.shape):
                    raise
                del self._waiting[waiting:]
                attempts += differ.count
                if attempts > len(items) // 2 + 1:
                    return None
                groups += [group[part] for part in reversed(differ.groups())]
        return runs

    def _item(self, items: Sequence[Any] | GroupedItems, group: Ints) -> Any:
        shape = (len(group), *[1] * (len(self.shape) - 1))
        if isinstance(items, GroupedItems):
            return items.gathered(group, shape)
        return self._gathered([items[at] for at in group.tolist()], shape)

    @contextmanager
    def _entered(self, count: int) -> Iterator[list[Ints]]:
        outer = self.shape, self._declared
        self.shape = (count, *self.shape)
        self._declared = [np.empty((0, *self.shape), np.int64)]
        try:
            yield self._declared
        finally:
            self.shape, self._declared = outer

    def _in_order(self, runs: list[_Run]) -> Ints:
        tables = [np.concatenate(run.declared) for run in runs]
        item = np.concatenate([run.items.repeat(len(table)) for run, table in zip(runs, tables, strict=True)])
        by_item = np.concatenate([table.swapaxes(0, 1).reshape(-1, *self.shape) for table in tables])
        return by_item.take(item.argsort(kind="stable"), axis=0)

    def _results(self, runs: list[_Run], count: int) -> list[Any]:
        check_list(total := sum(len(run.items) * len(run.results) for run in runs))
        if not total:
            return []
        self._meter.spend(total)
        by_item: list[Sequence[Any]] = [()] * count
        for items, results, _ in runs:
            for item, own in zip(
                items.tolist(), self._scattered(tuple(results), len(items), {}) or repeat(results), strict=False
            ):
                by_item[item] = own
        return [result for results in by_item for result in results]

    def _gathered(self, values: Sequence[Any], shape: ItemShape) -> Any:
        """One value that is each of `values` for its item. Those of a loop may differ by the items of outer loops."""
        self._meter.spend(10 + len(values) // _ITEMS_A_STEP)
        first, kinds = values[0], list(map(type, values))
        if all(map(is_, values, repeat(first))):
            return first
        if PerItem in kinds:
            return self._stacked(values, shape)
        kind = _same(kinds, shape)
        if kind in (int, str, bool):
            return per_item(objects(values, shape))
        if kind is tuple:
            _same(list(map(len, values)), shape)
            return tuple([self._gathered(column, shape) for column in zip(*values, strict=True)])
        if kind is View:
            for field in ("form", "is_tensor", "is_cast_tensor"):
                _same(list(map(attrgetter(field), values)), shape)
            return first.of(self._gathered([view.tensors for view in values], shape))
        return _same(list(values), shape)

    def _stacked(self, values: Sequence[Any], shape: ItemShape) -> Any:
        """The same for integers or strings, of which some differ by the items of outer loops."""
        outer = np.broadcast_shapes(joint_shape(values), shape[1:])
        if _same(list(map(kind_of, values)), shape) is str:
            outlines, keys = zip(*map(outline_and_keys, values), strict=True)
            if None not in outlines and len(set(outlines)) <= max(1, len(values) // _ITEMS_AN_OUTLINE):
                outline, table = _same(list(outlines), shape), np.empty((len(values), *outer), np.int64)
                for row, own in enumerate(keys):
                    table[row] = own
                return per_item(table, outline)
        return per_item(objects([one for value in values for one in for_each_item(value, outer)], (-1, *outer)))

    def _scattered(self, value: Any, count: int, known: dict[int, Any]) -> list[Any] | None:
        """The inverse of `_gathered`, for the loop that has just ended. None if the value is the same for its items."""
        if type(value) is PerItem and value.values.ndim > len(self.shape):
            rows = np.broadcast_to(value.values, (count, *value.values.shape[1:]))
            return list(map(per_item, rows, repeat(value.outline))) if self.shape else for_each_item(value, (count,))
        if type(value) in (View, Place) and (names := self._scattered(value.tensors, count, known)):
            return [value.of(tensors) for tensors in names]
        if type(value) is tuple and id(value) not in known:  # lists may share their items many times over
            columns = [self._scattered(item, count, known) for item in value]
            self._meter.spend(len(value) * (count if any(columns) else 1))
            filled = (column or repeat(item) for column, item in zip(columns, value, strict=True))
            known[id(value)] = list(zip(*filled, strict=False)) if any(columns) else None
        return known.get(id(value))
