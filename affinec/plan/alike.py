"""Finds the tensors that are held and needed alike, so that the planner looks at one example of each kind.

An *entry* is a tensor, or a part that holds one. A tensor's *run* is its entry and those of its parts, and then the
same for each of its derived forms, since those are computed from it and checked with it. Two tensors are alike if the
entries of their runs are. What the planner finds for an entry of the example holds for the same place in every run.
"""

import fnmatch
import re
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count
from operator import attrgetter, is_

import numpy as np

from affinec.check.holders import Use
from affinec.geometry.columns import (
    Ints,
    bounds_of,
    changes,
    distinct,
    distinct_runs,
    gather_runs,
    ints,
    numbered,
    order_by,
)
from affinec.ir.layout import LayoutIR, Tensor


class AlikeTensors:
    """`source` and `target` have only the examples, with a buffer for each of their parts."""

    def __init__(self, source: LayoutIR, target: LayoutIR) -> None:
        self.drops = re.compile("|".join(map(fnmatch.translate, target.drops)) or "(?!)")
        declared = {**source.tensors, **target.tensors}
        self._numbers = numbers = dict(zip(declared, count()))
        base, tensor_kinds = self._bases_and_kinds(declared.values())
        self._in_target = np.arange(len(declared))  # the number of each tensor there, or -1
        if list(target.tensors) != list(declared):
            self._in_target[:] = -1
            self._in_target[[numbers[name] for name in target.tensors]] = np.arange(len(target.tensors))
        in_source = np.where(np.arange(len(declared)) < len(source.tensors), 0, -1)
        if not all(map(is_, source.tensors.values(), declared.values())):  # the target has its own idea of some
            in_source[: len(source.tensors)] = self._bases_and_kinds(source.tensors.values())[1]
        tensor_kinds = distinct(tensor_kinds, in_source, self._in_target < 0)[0]

        buffers = source.buffers + target.buffers
        parts = list(chain.from_iterable(map(attrgetter("parts"), buffers)))
        self._buffer = np.repeat(np.arange(len(buffers)), ints([len(buffer.parts) for buffer in buffers]))
        self._base, tensor = ints([part.base for part in parts]), ints([numbers[part.tensor] for part in parts])
        # These objects are compared by identity, which is quick. The planner joins examples whose objects are equal.
        held = numbered([(part.pieces, id(part.scale), part.partial) for part in parts])
        stored = numbered(map(attrgetter("dtype", "spread"), buffers))[self._buffer]
        part_kinds = distinct(held, stored, self._buffer < len(source.buffers))[0]

        owner = np.concatenate([np.arange(len(declared)), tensor])  # by entry: the tensors, then the parts
        kinds = np.concatenate([tensor_kinds, -1 - part_kinds])
        self._order = order_by(base[owner], owner)
        self._place = np.argsort(self._order)
        self._runs = np.append(np.flatnonzero(changes(base[owner[self._order]])), len(owner))
        self._kind, examples = distinct_runs(self._runs, kinds[self._order])
        self._by_kind, self._kind_bounds = np.argsort(self._kind, kind="stable"), bounds_of(np.bincount(self._kind))

        entries, names = np.sort(self._order[gather_runs(self._runs, examples)[1]]), list(declared)
        self._example_parts = entries[entries >= len(names)] - len(names)

        def examples_of(layout: LayoutIR, rows: Ints) -> LayoutIR:
            kept = (names[at] for at in entries[entries < len(names)].tolist() if names[at] in layout.tensors)
            single = (buffers[self._buffer[row]]._replace(parts=(parts[row],)) for row in rows.tolist())
            return replace(layout, tensors={name: layout.tensors[name] for name in kept}, buffers=tuple(single))

        is_held = self._buffer[self._example_parts] < len(source.buffers)
        self.source = examples_of(source, self._example_parts[is_held])
        self.target = examples_of(target, self._example_parts[~is_held])

    def _bases_and_kinds(self, tensors: Iterable[Tensor]) -> tuple[Ints, Ints]:
        """By tensor: the number of its base, and one that is equal for tensors that differ only in their names."""
        bases, kinds, known = [], [], dict[Hashable, int]()
        for name, dtype, shape, _, derived in tensors:
            bases.append(self._numbers[derived.of if derived else name])
            kind = (dtype, shape, derived[1:] if derived else not self.drops.match(name))
            kinds.append(known.setdefault(kind, len(known)))
        return ints(bases), ints(kinds)

    def all_like(self, names: Sequence[str], uses: Sequence[Use]) -> tuple[int, Ints, Ints, Ints]:
        """From some examples and their uses, end to end, to the columns of a `Batch` of all tensors like them.

        First comes the number of the earliest of those, among the tensors of both layouts.
        """
        parts = self._example_parts[[use.number for use in uses]].reshape(len(names), -1)
        places = self._place[np.column_stack([[self._numbers[name] for name in names], parts + len(self._numbers)])]
        run = np.searchsorted(self._runs, places[:, 0], side="right") - 1
        example, alike = gather_runs(self._kind_bounds, self._kind[run])
        shift = self._runs[self._by_kind[alike]] - self._runs[run[example]]
        entries = self._order[places[example] + shift[:, None]]
        entries = entries[np.argsort(self._in_target[entries[:, 0]])]
        tensors, parts = entries[:, 0], entries[:, 1:] - len(self._numbers)
        return int(tensors.min()), self._in_target[tensors], self._buffer[parts], self._base[parts]
