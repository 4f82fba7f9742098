"""The syntax tree. Its kinds of node are the aliases and the named terminals of the grammar."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

from affinec.errors import Label, LimitError, Span
from affinec.layouts.dsl.limits import MAX_DEPTH

SHIPPED = "affinec:"
"""What the name of a file starts with if it comes with the package."""


class Source:
    """The text of one file."""

    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text

    @cached_property
    def _lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self._lines)]

    def span(self, start: int, end: int) -> Span:
        """The characters from `start` to `end`, as far as they are on one line."""
        line = bisect_right(self._line_starts, start) - 1
        column, text = start - self._line_starts[line], self._lines[line]
        return Span(self.file, line + 1, column + 1, max(1, min(end - start, len(text) - column)), text)

    def at(self, start: int, end: int, note: str = "") -> list[Label]:
        return [Label(self.span(start, end), note)]


class Node:
    """`value` is the text of a name or operator, the integer of a number, or the text around the holes of a string."""

    __slots__ = ("_span", "children", "depth", "end", "kind", "size", "source", "start", "value")

    def __init__(
        self, kind: str, source: Source, start: int, end: int, children: Sequence[Node] = (), value: Any = None
    ) -> None:
        self.kind = kind
        self.source = source
        self.start = start
        self.end = end
        self.children = children
        self.value = value
        self._span: Span | None = None
        size = depth = 0
        for child in children:
            size += child.size
            if child.depth > depth:
                depth = child.depth
        self.size: int = size + 1
        self.depth: int = depth + 1
        if depth > MAX_DEPTH:
            raise too_deep(source, start, end)

    @property
    def span(self) -> Span:
        self._span = self._span or self.source.span(self.start, self.end)
        return self._span

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def at(self, note: str = "") -> list[Label]:
        return self.source.at(self.start, self.end, note)

    @property
    def is_shipped(self) -> bool:
        return self.source.file.startswith(SHIPPED)


def too_deep(source: Source, start: int, end: int) -> LimitError:
    return LimitError(
        f"brackets, blocks and operators are nested more than {MAX_DEPTH} deep, which is the limit",
        source.at(start, end),
        help="name a part with `let`, or use `sum` on a list",
    )
