"""The declared tensors, found by name or by shell-style pattern."""

from __future__ import annotations

import fnmatch
import re
from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from itertools import count, islice
from operator import attrgetter

from affinec.errors import LimitError, SpecError, labelled
from affinec.ir.layout import Tensor
from affinec.layouts.dsl.limits import MAX_TENSORS, StepMeter
from affinec.layouts.dsl.values import View

_WILDCARD = re.compile(r"[*?\[]")
_NAMES_A_STEP = 4


class Catalog:
    def __init__(self, meter: StepMeter) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.views: dict[str, View] = {}
        self.derived: dict[str, str] = {}  # the base of each. They have no views: no string or pattern finds them
        self.searches = 0
        self._meter = meter
        self._sorted: list[str] = []  # the names, as far as a search has needed them
        self._order: dict[str, int] = {}  # of those
        self._found: dict[str, tuple[View, ...]] = {}

    def declare(self, tensors: Sequence[Tensor], whole: Callable[[Tensor], object]) -> None:
        """All of them, or none. A derived tensor is declared wherever it is used, and the first time counts."""
        views = {each.name: View(whole(each), (each.name,), True) for each in tensors if not each.derived}
        derived = {each.name: each.derived.of for each in tensors if each.derived}
        if len(views) + len(derived) < len(tensors) or not self.tensors.keys().isdisjoint(views):
            self._refuse_twins([each for each in tensors if not each.derived])
        for name in (self.views.keys() & derived.keys()) | (views.keys() & derived.keys()):
            raise SpecError(f"a tensor is named `{name}`, which is the name of this view", help="rename it")
        if len(self.views) + len(views) > MAX_TENSORS:
            raise LimitError(f"there are more than {MAX_TENSORS:,} tensors, which is the limit")
        self.tensors.update(zip(map(attrgetter("name"), tensors), tensors, strict=True))
        self.views |= views
        self.derived |= derived
        if views:
            self._found.clear()

    def _refuse_twins(self, tensors: Sequence[Tensor]) -> None:
        seen: dict[str, Tensor] = {}
        for tensor in tensors:
            if first := self.tensors.get(tensor.name) or seen.get(tensor.name):
                labels = labelled(tensor.span) + labelled(first.span, "first declared here")
                raise SpecError(f"tensor `{tensor.name}` is declared twice", labels)
            seen[tensor.name] = tensor

    def copy(self) -> Catalog:
        """The tensors declared so far."""
        other = Catalog(self._meter)
        other.tensors, other.views = dict(self.tensors), dict(self.views)
        return other

    def matching(self, pattern: str) -> tuple[View, ...]:
        """In order of declaration. Only names that start as the pattern does are looked at."""
        if pattern not in self._found:
            if not (wildcard := _WILDCARD.search(pattern)):
                return (self.views[pattern],) if pattern in self.views else ()
            prefix = pattern[: wildcard.start()]
            names = self._starting(prefix) if prefix else list(self.views)
            self._meter.spend(10 + len(names) // _NAMES_A_STEP)
            if (rest := pattern[len(prefix) :]) != "*":
                # Matching after the prefix lets the patterns of all layers share one compiled expression.
                longest = max(re.split(r"[*?]", rest.partition("[")[0]), key=len)
                matches = re.compile(fnmatch.translate(rest)).match
                names = names if longest in " ".join(names) else []  # most searches of presets find nothing
                names = [name for name in names if longest in name and matches(name, len(prefix))]
            self._meter.spend(len(names))
            self._found[pattern] = tuple(
                map(self.views.__getitem__, sorted(names, key=self._order.__getitem__) if prefix else names)
            )
        return self._found[pattern]

    def _starting(self, prefix: str) -> list[str]:
        new = list(islice(reversed(self.views), len(self.views) - len(self._sorted)))[::-1]
        self._order.update(zip(new, count(len(self._sorted))))
        if len(new) * 64 < len(self._sorted):
            for name in new:
                insort(self._sorted, name)
        else:
            self._sorted += new
            self._sorted.sort()
        start = bisect_left(self._sorted, prefix)
        return self._sorted[
            start : bisect_left(self._sorted, True, start, key=lambda name: not name.startswith(prefix))
        ]
