"""What the benchmarks share: fair timing and plain tables."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence


def medians(sides: Mapping[str, Callable[[], object]], repeats: int = 7, warmups: int = 1) -> dict[str, float]:
    """The median seconds of each side. The sides take turns, so that a noisy moment slows them alike."""
    samples: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(warmups + repeats):
        for name, side in sides.items():
            start = time.perf_counter()
            side()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times[warmups:]) for name, times in samples.items()}


def median_of(runs: Sequence[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median(run[key] for run in runs) for key in runs[0]}


def duration(seconds: float) -> str:
    """Seconds in a unit that suits them, such as `12.3 ms`."""
    unit, name = (1.0, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "us")
    value = seconds / unit
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {name}"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a Markdown table with aligned columns."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |", flush=True)
