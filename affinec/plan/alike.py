"""Finds the tensors that are held and needed alike, so that the planner looks at one example of each kind.

An *entry* is a tensor, or a part that holds one. A tensor's *run* is its entry and those of its parts, and then the
same for each of its derived forms, since those are computed from it and checked with it. Two tensors are alike if the
entries of their runs are. What the planner finds for an entry of the example holds for the same place in every run.
"""

import fnmatch
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from affinec.check.holders import Use
from affinec.geometry.columns import (
    Bools,
    Ints,
    bounds_of,
    distinct,
    distinct_runs,
    gather_runs,
    ints,
    numbered,
    order_by,
    rows_of,
)
from affinec.ir.declared import Declarations
from affinec.ir.layout import Buffer, LayoutIR, Tensor


class _SideColumns(NamedTuple):
    """A layout in columns. *Numbers* count the source's tensors, and then those that only the target has."""

    tensors: Sequence[Tensor]  # each stands for any that differ from it only in names
    buffers: Sequence[Buffer]  # likewise
    tensor_of: Ints  # by the layout's tensor, as are the next three
    number: Ints
    base: Ints  # a number
    is_dropped: Bools
    buffer_of: Ints  # by the layout's buffer
    held: Ints  # by part: the number of its tensor
    tensors_at: Callable[[Ints], list[Tensor]]
    buffers_at: Callable[[Ints], list[Buffer]]


def _listed_side(layout: LayoutIR, numbers: dict[str, int], drops: re.Pattern[str]) -> _SideColumns:
    tensors, buffers = list(layout.tensors.values()), layout.buffers
    return _SideColumns(
        tensors,
        buffers,
        tensor_of=np.arange(len(tensors)),
        number=ints([numbers[name] for name in layout.tensors]),
        base=ints([numbers[derived.of if derived else name] for name, _, _, _, derived in tensors]),
        is_dropped=np.array(list(map(bool, map(drops.match, layout.tensors))), bool),
        buffer_of=np.arange(len(buffers)),
        held=ints([numbers[part.tensor] for buffer in buffers for part in buffer.parts]),
        tensors_at=lambda rows: [tensors[row] for row in rows.tolist()],
        buffers_at=lambda rows: [buffers[row] for row in rows.tolist()],
    )


def _declared_side(declarations: Declarations, numbers: Ints, is_dropped: Bools) -> _SideColumns:
    """The two columns are by the rows of the spec's tensors."""
    tensors, own, buffers = declarations.tensors, declarations.own_tensors, declarations.buffers
    return _SideColumns(
        tensors.examples,
        buffers.examples,
        tensor_of=tensors.example_of[own],
        number=numbers[own],
        base=numbers[tensors.references[own]],
        is_dropped=is_dropped[own],
        buffer_of=buffers.example_of,
        held=numbers[buffers.references],
        tensors_at=lambda rows: tensors.at(own[rows]),
        buffers_at=declarations.buffers_at,
    )


def _sides(source: LayoutIR, target: LayoutIR, drops: re.Pattern[str]) -> tuple[_SideColumns, _SideColumns]:
    first, second = source.declarations, target.declarations
    if not (type(first) is Declarations and type(second) is Declarations and first.tensors is second.tensors):
        by_name = dict(zip({**source.tensors, **target.tensors}, count()))
        return _listed_side(source, by_name, drops), _listed_side(target, by_name, drops)
    numbers, is_dropped = np.full(len(first.tensors), -1), np.zeros(len(first.tensors), bool)
    numbers[first.own_tensors] = np.arange(len(first.own_tensors))
    others = second.own_tensors[numbers[second.own_tensors] < 0]
    numbers[others] = len(first.own_tensors) + np.arange(len(others))
    for pattern in target.drops:
        is_dropped[first.tensors.names.matching(pattern)] = True
    return _declared_side(first, numbers, is_dropped), _declared_side(second, numbers, is_dropped)


def _tensor_columns(sides: Sequence[_SideColumns], size: int) -> tuple[Ints, Ints]:
    """By number: its base, and a kind that is equal for tensors that both sides declare and drop alike."""
    base, kinds = np.empty(size, np.int64), np.zeros(size, np.int64)
    for side in sides:
        alike = numbered((dtype, shape, derived and derived[1:]) for _, dtype, shape, _, derived in side.tensors)
        # Each side adds a digit, which is 0 if it lacks the tensor.
        kinds *= 2 * len(alike) + 1
        kinds[side.number] += (1 + 2 * alike)[side.tensor_of] + side.is_dropped
        base[side.number] = side.base
    return base, kinds


def _entry_kinds(tensors: Ints, held: np.ndarray, needed: np.ndarray) -> np.ndarray:
    """End to end, in the narrowest dtype. Parts are negative, odd in the source and even in the target."""
    narrow = np.min_scalar_type(-2 - max(int(tensors.max(initial=0)), 2 * (len(held) + len(needed))))
    return np.concatenate([tensors, -1 - 2 * held, -2 - 2 * needed], dtype=narrow)


def _part_columns(side: _SideColumns) -> tuple[Ints, Ints, np.ndarray]:
    """By part: its buffer, its base address, and a kind that is equal for parts that differ only in those."""
    parts, counts = list(chain.from_iterable(b.parts for b in side.buffers)), [len(b.parts) for b in side.buffers]
    # These objects are compared by identity, which is quick. The planner joins examples whose objects are equal.
    held = numbered([(part.pieces, id(part.scale), part.partial) for part in parts])
    stored = np.repeat(numbered(map(attrgetter("dtype", "spread"), side.buffers)), counts)
    buffer, part = gather_runs(bounds_of(counts), side.buffer_of)
    return buffer, ints([each.base for each in parts])[part], distinct(held, stored)[0].astype(np.int32)[part]


def _in_runs(base: Ints, held: Ints, needed: Ints) -> tuple[Ints, Ints]:
    """The order of the entries, which are the tensors and then the parts, and the bounds of the runs in it."""
    key = base << 31 | np.arange(len(base))
    key = np.concatenate([key, key[held], key[needed]])
    order = order_by(key)
    key >>= 31
    lengths = np.bincount(key)
    return order, bounds_of(lengths[lengths > 0])


class AlikeTensors:
    """`source` and `target` have only the examples, with a buffer for each of their parts."""

    def __init__(self, source: LayoutIR, target: LayoutIR) -> None:
        self.drops = re.compile("|".join(map(fnmatch.translate, target.drops)) or "(?!)")
        sides = first, second = _sides(source, target, self.drops)
        self._count = size = int(max(side.number.max(initial=-1) for side in sides)) + 1
        base, tensor_kinds = _tensor_columns(sides, size)
        self._in_target = np.full(size, -1)  # the place of each tensor there
        self._in_target[second.number] = np.arange(len(second.number))

        (held_in, held_at, held_kinds), (needed_in, needed_at, needed_kinds) = map(_part_columns, sides)
        self._buffer = np.concatenate([held_in, len(first.buffer_of) + needed_in])
        self._base_address = np.concatenate([held_at, needed_at])
        del held_at, needed_at  # with millions of parts, fresh memory is much of the time

        self._order, self._runs = _in_runs(base, first.held, second.held)
        kinds = _entry_kinds(tensor_kinds, held_kinds, needed_kinds)
        self._kind, examples = distinct_runs(self._runs, kinds[self._order])
        self._by_kind, self._kind_bounds = order_by(self._kind), bounds_of(np.bincount(self._kind))

        places = gather_runs(self._runs, examples)[1]
        self._places = places[self._order[places].argsort()]  # of the examples' entries, in the order of entries
        self._entries = entries = self._order[self._places]
        numbers, parts = entries[entries < size], entries[entries >= size] - size
        self._example_parts, self._numbers = parts, dict[str, int]()
        in_source, in_target = numbers[numbers < len(first.number)], self._in_target[numbers]
        held, needed = parts[parts < len(held_in)], parts[parts >= len(held_in)] - len(held_in)
        self.source = self._examples(source, first, in_source, held_in, held)
        self.target = self._examples(target, second, in_target[in_target >= 0], needed_in, needed)

    def _examples(
        self, layout: LayoutIR, side: _SideColumns, places: Ints, buffer_of_part: Ints, parts: Ints
    ) -> LayoutIR:
        """The layout with only the tensors at some places in it, and some of its parts."""
        tensors = {tensor.name: tensor for tensor in side.tensors_at(places)}
        self._numbers.update(zip(tensors, side.number[places].tolist(), strict=True))
        rows, nth_buffer = np.unique(buffer_of_part[parts], return_inverse=True)
        buffers, nth_part = side.buffers_at(rows), parts - buffer_of_part.searchsorted(buffer_of_part[parts])
        single = (buffers[b]._replace(parts=(buffers[b].parts[p],)) for b, p in rows_of(nth_buffer, nth_part))
        return replace(layout, tensors=tensors, buffers=tuple(single))

    def all_like(self, names: Sequence[str], uses: Sequence[Use]) -> tuple[int, Ints, Ints, Ints]:
        """From some examples and their uses, end to end, to the columns of a `Batch` of all tensors like them.

        First comes the number of the earliest of those, among the tensors of both layouts.
        """
        parts = self._example_parts[[use.number for use in uses]].reshape(len(names), -1)
        entries = np.column_stack([[self._numbers[name] for name in names], parts + self._count])
        places = self._places[self._entries.searchsorted(entries)]
        run = np.searchsorted(self._runs, places[:, 0], side="right") - 1
        example, alike = gather_runs(self._kind_bounds, self._kind[run])
        shift = self._runs[self._by_kind[alike]] - self._runs[run[example]]
        entries = self._order[places[example] + shift[:, None]]
        entries = entries.take(order_by(self._in_target[entries[:, 0]]), axis=0)
        tensors, parts = entries[:, 0], entries[:, 1:] - self._count
        return int(tensors.min()), self._in_target[tensors], self._buffer[parts], self._base_address[parts]
