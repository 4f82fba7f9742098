"""Lets every process of a group learn what all of them hold. A fault on one process is raised on all."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from affinec import errors
from affinec.errors import AffinecError, InvalidMapError
from affinec.interop.describe import describe, local_tensors
from affinec.interop.holdings import Crew, Entry, Holdings, Seat
from affinec.interop.presets import Config, Preset, as_config
from affinec.runtime.control import Control, first_line
from affinec.runtime.group import checked_timeout, membership
from affinec.runtime.rendezvous import meet

T = TypeVar("T")

StateDict = Mapping[str, Any] | None


@dataclass(frozen=True)
class Side:
    """The source or the target, over the whole group."""

    holdings: Holdings
    preset: Preset | None
    config: Config
    named_by: list[int]  # the processes that named the preset


class _Report(NamedTuple):
    """What several processes said alike, and the seats of each."""

    sides: dict[str, tuple[list[Any], str | None]]  # the entries and the preset
    config: Config
    seats: dict[int, dict[str, Any]]


@contextlib.contextmanager
def conference(group: dist.ProcessGroup | None, timeout: float, tag: str = "") -> Iterator[Control]:
    """Connections of its own, so that it works on any backend and a timeout leaves the group usable."""
    group, process, size = membership(group)
    with contextlib.closing(Control(process, size, checked_timeout(timeout))) as control:
        control.begin()
        if group and size > 1:
            meet(control, group, f"describe/{tag}", "state dicts")
        yield control


def together(control: Control, step: Callable[[], T]) -> T:
    """Runs a step on every process. If it fails on any, all raise."""
    try:
        result = step()
    except Exception as error:
        known = isinstance(error, AffinecError)
        control.agree([type(error).__name__, str(error) if known else f"{type(error).__name__}: {first_line(error)}"])
        raise
    for process, (kind, message) in control.agree().items():
        raise getattr(errors, kind, AffinecError)(f"on process {process}: {message}")
    return result


def _merge(notes: list[tuple[str, Any]]) -> list[tuple[str, list[tuple[int, Any]]]]:
    """Most processes differ only in their seats, so the rest is passed on once for all that sent the same."""
    alike: dict[str, list[tuple[int, Any]]] = {}
    for process, (shared, seats) in enumerate(notes):
        alike.setdefault(shared, []).append((process, seats))
    return list(alike.items())


def gather_sides(
    control: Control, given: Mapping[str, tuple[StateDict, str | None]], config: object, ignore: Sequence[str]
) -> dict[str, Side]:
    """`given` has this process's state dict and preset for each side."""

    def note() -> tuple[str, dict[str, Seat]]:
        sides, seats = {}, {}
        for side, (state_dict, preset) in given.items():
            tensors = local_tensors(state_dict, [ignore] if isinstance(ignore, str) else ignore)
            entries, seats[side] = describe(state_dict or {}, tensors, placed=preset is None)
            sides[side] = entries, None if preset is None else str(Preset.parse(preset))
        return json.dumps([sides, dict(as_config(config))], default=str, skipkeys=True), seats

    merged = control.reduce(together(control, note), _merge)
    reports = [_Report._make([*json.loads(shared), dict(seats)]) for shared, seats in merged]
    return together(control, lambda: {name: _side(name, reports) for name in given})


def _side(name: str, reports: Sequence[_Report]) -> Side:
    crews: list[Crew] = []
    presets: dict[int, Preset | None] = {}
    for report in reports:
        entries, preset = report.sides[name]
        if entries:
            seats = {process: Seat(*by_side[name]) for process, by_side in report.seats.items()}
            crews.append(Crew(list(map(Entry.from_json, entries)), seats))
        if entries or preset:
            presets |= dict.fromkeys(report.seats, Preset.parse(preset) if preset else None)

    first = min(presets, default=0)
    for process, other in presets.items():
        if other != presets[first]:
            ours, theirs = (f"the preset `{each}`" if each else "no preset" for each in (presets[first], other))
            raise InvalidMapError(f"for the {name}, process {first} has {ours} and process {process} has {theirs}")
    # The config of those that named the preset comes first.
    configs = sorted((report for report in reports if report.config), key=lambda report: not report.sides[name][1])
    return Side(Holdings(name, crews), presets.get(first), configs[0].config if configs else {}, sorted(presets))
