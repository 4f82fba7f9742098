"""Topology files: TOML, with units as people write them."""

import re
import tomllib
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from affinec.errors import FormatError, Label, Span, suggest
from affinec.files.text import read_text
from affinec.ir.layout import MAX_PROCESSES

BANDWIDTHS = (1.0, 1e18)
DURATIONS = (0.0, 3600.0)
SHARES = (0.0, 1.0)

_QUANTITY = re.compile(r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*?)\s*", re.ASCII | re.DOTALL)
_RATE = re.compile(r"([kmgtp]i?)?(b|bits?|bytes?) ?(?:/ ?s(?:ec(?:ond)?)?|ps)", re.IGNORECASE)
_TIME = re.compile(r"(|m|milli|u|\u03bc|micro|n|nano|p|pico)s(?:ec(?:ond)?s?)?", re.IGNORECASE)
_EXPONENTS = {"": 0, "m": 3, "milli": 3, "u": 6, "\u03bc": 6, "micro": 6, "n": 9, "nano": 9, "p": 12, "pico": 12}


def _quantity(value: object, unit: re.Pattern[str]) -> tuple[float, re.Match[str]]:
    match = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", value) if isinstance(value, str) else str(value))
    if not match:
        raise ValueError("is not a number with a unit")
    if not match[2]:
        raise ValueError("has no unit")
    if match[2].startswith(","):
        raise ValueError("has a comma, which may mark decimals or thousands")
    named = unit.fullmatch(match[2])
    if not named:
        raise ValueError(f"has the unknown unit `{match[2]}`")
    return float(match[1]), named


def _within(value: float, limits: tuple[float, float], unit: str = "") -> float:
    if not limits[0] <= value <= limits[1]:
        raise ValueError(f"is not from {limits[0]:.7g} to {limits[1]:.7g}{unit}")
    return value


def _bandwidth(value: object) -> float:
    number, unit = _quantity(value, _RATE)
    prefix, word = unit[1] or "", unit[2]
    if unit[0].endswith("BPS") or (word == "b" and prefix.islower() and prefix != "k" and "/" in unit[0]):
        raise ValueError("may mean bits or bytes")
    scale = (1024 if len(prefix) == 2 else 1000) ** " kmgtp".index(prefix[:1].lower() or " ")
    bits = word == "b" or word.lower().startswith("bit")
    return _within(number * scale / (8 if bits else 1), BANDWIDTHS, " B/s")


def _duration(value: object) -> float:
    number, unit = _quantity(value, _TIME)
    return _within(number / 10 ** _EXPONENTS[unit[1].lower()], DURATIONS, " s")


def _count(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value):
        value = int(value)
    if type(value) is not int:
        raise ValueError("is not a whole number")
    return int(_within(min(max(value, 0), MAX_PROCESSES + 1), (1, MAX_PROCESSES)))


def _share(value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError("is not a number")
    return float(_within(value, SHARES))


def _flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("is neither true nor false")
    return value


def _in_units(value: float, units: Mapping[str, float]) -> str:
    name = next((name for name, size in units.items() if value >= size), list(units)[-1])
    return f"{value / units[name]:.4g} {name}"


def _bandwidth_text(bandwidth: float) -> str:
    return _in_units(bandwidth, {"GB/s": 1e9, "MB/s": 1e6, "B/s": 1})


def _duration_text(seconds: float) -> str:
    return _in_units(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}) if seconds else "0 s"


class _Setting(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any], str]
    example: str


_BANDWIDTH = _Setting(_bandwidth, lambda value: f'"{_bandwidth_text(value)}"', '"50 GB/s" (bytes) or "400 Gb/s" (bits)')
_DURATION = _Setting(_duration, lambda value: f'"{_duration_text(value)}"', '"3 us" or "0.5 ms"')
_SETTINGS = {
    "processes_per_node": _Setting(_count, str, "8"),
    "bandwidth": _BANDWIDTH,
    "peer_bandwidth": _BANDWIDTH,
    "occupancy": _Setting(_share, "{:.3f}".format, "0.5"),
    "shared_memory": _Setting(_flag, lambda value: str(value).lower(), "true or false"),
    **dict.fromkeys(("latency", "per_message", "per_copy", "per_row", "per_run", "per_buffer"), _DURATION),
}


class _File:
    def __init__(self, name: str, text: str, defaults: dict[str, Any]) -> None:
        self._defaults = defaults
        self.name, self.text, self.lines = name, text, text.split("\n")

    def label(self, line: int, column: int, width: int = 1) -> list[Label]:
        return [Label(Span(self.name, line, column, width, self.lines[line - 1]))]

    def place_of(self, keys: Iterable[str]) -> list[Label]:
        """Where a key is written: tomllib does not say. Each part of its path is sought after the one before."""
        code = re.sub(r"#.*", lambda comment: " " * len(comment[0]), self.text)
        start = end = 0
        for key in keys:
            found = re.compile(rf"(?<![\w-]){re.escape(key)}(?=[\"']?[ \t]*[=.\]])").search(code, end)
            start, end = found.span() if found else (start, end)
        return self.label(code.count("\n", 0, start) + 1, start - code.rfind("\n", 0, start), max(end - start, 1))

    def parse(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except (ValueError, RecursionError) as fault:
            where = re.search(r" \(at (?:line (\d+), column (\d+)|end of document)\)$", str(fault))
            line, column = map(int, where.groups()) if where and where[1] else (len(self.lines), 1)
            raise FormatError(
                f"the topology is not valid TOML: {str(fault)[: where.start() if where else 100]}",
                self.label(line, column),
                help='a line is a [table] or, with straight quotes, a setting such as bandwidth = "50 GB/s"',
            ) from None

    def read(self, given: dict[str, Any], known: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
        values = {}
        for key, value in given.items():
            keys = (*path, key)
            name = ".".join(keys)
            if key not in known:
                misplaced = f"`{key}` belongs at the top, before the first table" if key in self._defaults else ""
                hint = misplaced or suggest(key.lower(), known) or f"the keys here are {', '.join(known)}"
                raise FormatError(f"unknown key `{name}`", self.place_of(keys), help=hint)
            if isinstance(known[key], dict):
                if not isinstance(value, dict):
                    raise FormatError(f"`{name}` must be a table", self.place_of(keys), help=f"write [{name}]")
                values[key] = self.read(value, known[key], keys)
                continue
            try:
                values[key] = _SETTINGS[key].read(value)
            except ValueError as fault:
                message = f"{name} = {repr(value)[:60]} {fault}"
                raise FormatError(message, self.place_of(keys), help=f"write it as {_SETTINGS[key].example}") from None
        return values


def read_topology(name: str, defaults: dict[str, Any]) -> dict[str, Any]:
    """The settings in a file, in bytes and seconds. It may have the keys and tables that `defaults` has."""
    file = _File(name, read_text(name, FormatError).replace("\N{NO-BREAK SPACE}", " "), defaults)
    given = file.parse()
    if not given:
        raise FormatError(f"{name} has no settings", help="for the default topology, name none")
    return file.read(given, defaults)


def settings_text(stored: dict[str, Any]) -> str:
    """The inverse of `read_topology`."""

    def settings(table: dict[str, Any]) -> str:
        return "".join(f"{key} = {_SETTINGS[key].write(value)}\n" for key, value in table.items() if key in _SETTINGS)

    tables = [f"[{name}]\n{settings(table)}" for name, table in stored.items() if name not in _SETTINGS]
    return "\n".join([settings(stored), *tables])
