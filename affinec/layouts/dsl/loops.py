"""Values that differ by the item of a loop, so that a loop's body is evaluated once for all items that are alike.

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
from affinec.layouts.dsl.limits import MAX_BUFFERS, StepMeter, check_list
from affinec.layouts.dsl.values import Place, View

LEAST_ITEMS = 4
"""A shorter loop is faster one item at a time."""

_MOST_ITEMS = 1 << 20  # over all the loops that run together
_ITEMS_A_STEP = 8

Shape = tuple[int, ...]


class PerItem:
    """Integers, or strings, that are not all equal. The last axis is the outermost loop's, so that they broadcast."""

    __slots__ = ("_hash", "values")

    def __init__(self, values: np.ndarray) -> None:
        self.values, self._hash = values, 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash(tuple(listed(self)))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return type(other) is PerItem and self.values.shape == other.values.shape and listed(self) == listed(other)


class OneAtATime(Exception):
    """No loop around this statement can run its items together."""


class ItemsDiffer(Exception):
    """Some keys must be equal, and are not. It is for the outermost loop in whose items they differ."""

    def __init__(self, keys: Sequence[Any], shape: Shape) -> None:
        table = numbered(keys).reshape(shape).T
        self.depth = next(axis for axis in range(table.ndim) if np.diff(table, axis=axis).any())
        rows = np.moveaxis(table, self.depth, 0).reshape(table.shape[self.depth], -1)
        group = rows[:, 0] if rows.shape[1] == 1 else numbered(map(np.ndarray.tobytes, rows))
        order = np.argsort(group, kind="stable")
        self.count = int(changes(group[order]).sum())
        self.groups = lambda: groups_of(order, group[order])

    @staticmethod
    def of(value: PerItem) -> "ItemsDiffer":
        return ItemsDiffer(listed(value), value.values.shape)


def listed(value: Any) -> list[Any]:
    """All that a value is, for one item or another."""
    return value.values.ravel().tolist() if type(value) is PerItem else [value]


def example(value: Any) -> Any:
    return value.values.item(0) if type(value) is PerItem else value


def kind_of(value: Any) -> type:
    return type(example(value))


def _objects(values: Sequence[Any], shape: Shape) -> np.ndarray:
    return np.fromiter(values, object, len(values)).reshape(shape)


def _spread(value: Any, shape: Shape) -> list[Any]:
    """An integer or a string for each item."""
    if type(value) is not PerItem:
        return [value] * math.prod(shape)
    return (value.values if value.values.shape == shape else np.broadcast_to(value.values, shape)).ravel().tolist()


def _joint_shape(values: Sequence[Any]) -> Shape:
    shapes = {value.values.shape for value in values if type(value) is PerItem}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _per_item(values: np.ndarray) -> Any:
    first = values.item(0)
    return (
        first if first == values.item(-1) and values.ravel().tolist().count(first) == values.size else PerItem(values)
    )


def _same(keys: list[Any], shape: Shape) -> Any:
    if keys.count(keys[0]) < len(keys):
        raise ItemsDiffer(keys, shape)
    return keys[0]


class _Run(NamedTuple):
    """What a loop's body gave for some of its items."""

    items: Ints
    results: list[Any]
    declared: list[np.ndarray]


class Loops:
    """The loops whose items are running together."""

    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter
        self.shape: Shape = ()  # how many items of each loop, from the innermost
        self._declared: list[np.ndarray] = []  # each is [declaration, *shape]
        self._waiting = 0  # declarations, over all loops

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
        shape = _joint_shape(arguments)
        return self._gathered(self._apply(function, arguments, shape), shape)

    def test(self, predicate: Callable[..., bool], *arguments: Any) -> Any:
        """Like `map`, with 1 or 0 for an answer."""
        return self.map(int, self.map(predicate, *arguments))

    def _apply(self, function: Callable[..., Any], arguments: Sequence[Any], shape: Shape) -> list[Any]:
        self._meter.spend(math.prod(shape) * len(arguments) // _ITEMS_A_STEP)
        return list(map(function, *[_spread(argument, shape) for argument in arguments]))

    def require_distinct(self, given: Iterable[Any]) -> None:
        """Names that are not equal for all items must be equal for none."""
        names = list(dict.fromkeys(given)) if self.shape else []
        differing = [name for name in names if type(name) is PerItem] if len(names) > 1 else []
        if differing and min(self._apply(lambda *each: len(set(each)), names, _joint_shape(names))) < len(names):
            raise ItemsDiffer.of(differing[0])

    def declare(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Sets aside what `make` gives for each item."""
        self._waiting += math.prod(self.shape)
        if self._waiting > MAX_BUFFERS:
            raise OneAtATime  # which finds the limit that it passes, before the memory is full
        self._declared.append(_objects(self._apply(make, arguments, self.shape), (1, *self.shape)))

    def together(self, items: Sequence[Any], body: Callable[[Any], list[Any]]) -> tuple[list[Any], list[Any]] | None:
        """Calls `body` with one value for each group of like items. None, and no change, if too few are alike.

        Returns the items' results end to end, and for an outermost loop all that they declare.
        """
        self._waiting = self._waiting if self.shape else 0
        groups = [np.arange(len(items))]
        runs, attempts = [], 1
        while groups:
            group = groups.pop()
            try:
                with self._entered(len(group)) as declared:
                    shape = (len(group), *[1] * (len(self.shape) - 1))
                    runs.append(
                        _Run(group, body(self._gathered([items[at] for at in group.tolist()], shape)), declared)
                    )
            except ItemsDiffer as differ:
                if differ.depth < len(self.shape):
                    raise
                attempts += differ.count
                if attempts > len(items) // 2 + 1:
                    return None
                groups += [group[part] for part in reversed(differ.groups())]
        results, declared_in_order = self._results(runs, len(items)), self._in_order(runs)
        if not self.shape:
            return results, declared_in_order.tolist()
        self._declared.append(declared_in_order)
        return results, []

    @contextmanager
    def _entered(self, count: int) -> Iterator[list[np.ndarray]]:
        outer = self.shape, self._declared
        self.shape = (count, *self.shape)
        self._declared = [np.empty((0, *self.shape), object)]
        try:
            yield self._declared
        finally:
            self.shape, self._declared = outer

    def _in_order(self, runs: list[_Run]) -> np.ndarray:
        tables = [np.concatenate(run.declared) for run in runs]
        item = np.concatenate([np.tile(run.items, len(table)) for run, table in zip(runs, tables, strict=True)])
        return np.concatenate([table.reshape(-1, *self.shape) for table in tables])[np.argsort(item, kind="stable")]

    def _results(self, runs: list[_Run], count: int) -> list[Any]:
        check_list(total := sum(len(run.items) * len(run.results) for run in runs))
        self._meter.spend(total)
        by_item: list[Sequence[Any]] = [()] * count
        for items, results, _ in runs if total else ():
            for item, own in zip(
                items.tolist(), self._scattered(tuple(results), len(items), {}) or repeat(results), strict=False
            ):
                by_item[item] = own
        return [result for results in by_item for result in results]

    def _gathered(self, values: Sequence[Any], shape: Shape) -> Any:
        """One value that is each of `values` for its item. Those of a loop may differ by the items of outer loops."""
        self._meter.spend(10 + len(values) // _ITEMS_A_STEP)
        first, kinds = values[0], list(map(type, values))
        if all(map(is_, values, repeat(first))):
            return first
        if PerItem in kinds:
            _same(list(map(kind_of, values)), shape)
            outer = np.broadcast_shapes(_joint_shape(values), shape[1:])
            return _per_item(_objects([one for value in values for one in _spread(value, outer)], (-1, *outer)))
        kind = _same(kinds, shape)
        if kind in (int, str, bool):
            return _per_item(_objects(values, shape))
        if kind is tuple:
            _same(list(map(len, values)), shape)
            return tuple([self._gathered(column, shape) for column in zip(*values, strict=True)])
        if kind is View:
            for field in ("form", "is_tensor", "is_cast_tensor"):
                _same(list(map(attrgetter(field), values)), shape)
            return first.of(self._gathered([view.tensors for view in values], shape))
        return _same(list(values), shape)

    def _scattered(self, value: Any, count: int, known: dict[int, Any]) -> list[Any] | None:
        """The inverse of `_gathered`, for the loop that has just ended. None if the value is the same for its items."""
        if type(value) is PerItem and value.values.ndim > len(self.shape):
            rows = np.broadcast_to(value.values, (count, *value.values.shape[1:]))
            return list(map(_per_item, rows)) if self.shape else rows.tolist()
        if type(value) in (View, Place) and (names := self._scattered(value.tensors, count, known)):
            return [value.of(tensors) for tensors in names]
        if type(value) is tuple and id(value) not in known:  # lists may share their items many times over
            columns = [self._scattered(item, count, known) for item in value]
            self._meter.spend(len(value) * (count if any(columns) else 1))
            filled = (column or repeat(item) for column, item in zip(columns, value, strict=True))
            known[id(value)] = list(zip(*filled, strict=False)) if any(columns) else None
        return known.get(id(value))
