"""The errors that users meet, as records: a code, labelled spans and one line of help."""

import difflib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

_EXCERPT_WIDTH = 160


class Span(NamedTuple):
    """A stretch of one line of a user's file. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int = 1
    text: str = ""  # the whole line

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class Label(NamedTuple):
    span: Span
    note: str = ""


def labelled(span: Span | None, note: str = "") -> list[Label]:
    """A list of one label, or of none where the input had no place in a file."""
    return [Label(span, note)] if span else []


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def first_few(items: Sequence[object], shown: int) -> str:
    """A list for a message: `1, 2, 3 and 5 more`."""
    return ", ".join(map(str, items[:shown])) + (f" and {len(items) - shown} more" if len(items) > shown else "")


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    return first_few([f"`{name}`" for name in names], 4)


def suggest(name: str, known: Iterable[str]) -> str:
    """A line of help that names the nearest of `known`, or nothing."""
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean `{near[0]}`?" if near else ""


_keywords: ContextVar[Collection[str] | None] = ContextVar("keywords", default=None)


@contextmanager
def caller_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Within it, the caller has only these keywords, so `option` spells the others as the command line does."""
    token = _keywords.set(keywords)
    try:
        yield
    finally:
        _keywords.reset(token)


def option(keyword: str, value: str | bool | None = None) -> str:
    """An option for a message, as its reader types it: `--to hf` on the command line, and `to='hf'` in Python."""
    keywords = _keywords.get()
    if keywords is None or keyword in keywords:
        return f"`{keyword}`" if value is None else f"{keyword}={value!r}"
    flag = "-D" if keyword == "params" else "--" + keyword.rstrip("_").replace("_", "-")
    if not isinstance(value, str):
        return flag
    return f"{flag} {value}" if value.isidentifier() else f"{flag} '{value}'"


def any_option(**values: str) -> str:
    """The same for a choice among options, of which it names those that the caller has."""
    keywords = _keywords.get() or ()
    return " or ".join(option(key, value) for key, value in values.items() if not keywords or key in keywords)


class ModelWarning(UserWarning):
    """A model is taken for something that it may not be."""


class AffinecError(Exception):
    """Bad input or a failed run. The first label is the place of the fault."""

    code = "A000"

    def __init__(self, message: str, labels: Sequence[Label] = (), help: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.labels = tuple(labels)
        self.help = help

    def __str__(self) -> str:
        lines = self.message.split("\n")
        gutter = max((len(str(label.span.line)) for label in self.labels), default=0)
        for index, (span, note) in enumerate(self.labels):
            lines.append(f"{' ' * gutter}--> {span}")
            if span.text:
                skip = max(0, span.column - _EXCERPT_WIDTH // 2) if len(span.text) > _EXCERPT_WIDTH else 0
                text = span.text[skip : skip + _EXCERPT_WIDTH].replace("\t", " ")
                before = len(printable(text[: span.column - 1 - skip]))
                marks = ("-" if index else "^") * max(1, min(span.width, len(text) - before))
                lines.append(f"{span.line:>{gutter}} | {text}")
                lines.append(f"{' ' * gutter} | {' ' * before}{marks} {note}".rstrip())
            elif note:
                lines[-1] += f": {note}"
        if self.help:
            lines.append(f"help: {self.help}")
        return "\n".join(map(printable, lines))


def expect(what: str, value: object, kind: Any, wanted: str) -> None:
    """Refuses an argument of the wrong type."""
    if not isinstance(value, kind):
        raise AffinecError(f"{what} must be {wanted}, not {type(value).__name__}")


class SpecError(AffinecError):
    """A spec that cannot be read or evaluated."""

    code = "A100"


class InvalidMapError(AffinecError):
    """A shard map with a gap, an overlap, a piece out of bounds, or data that is missing or left behind."""

    code = "A200"


class LimitError(AffinecError):
    """A stated limit or a budget ran out. The input may be valid."""

    code = "A300"


class FormatError(AffinecError):
    """A program, topology or checkpoint file that is damaged, too new or not what it should be."""

    code = "A400"


class TransferError(AffinecError):
    """A transfer that was refused or failed.

    `processes` are those at fault, where known. `targets_touched` says whether this process's targets may have been
    written.
    """

    code = "A500"

    def __init__(
        self, message: str, *, help: str = "", processes: Sequence[int] = (), targets_touched: bool = False
    ) -> None:
        super().__init__(message, help=help)
        self.processes = tuple(processes)
        self.targets_touched = targets_touched
