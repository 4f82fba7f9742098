"""The pictures of the page, as SVG. They hold numbers and fixed words only, never a user's text."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from affinec.analysis.owners import OwnerMap
from affinec.analysis.report import Costs
from affinec.analysis.summary import range_text
from affinec.analysis.timeline import COPYING, TRACKS
from affinec.analysis.units import format_bytes, format_seconds
from affinec.geometry.columns import Floats, Ints, ceildiv, changes, ints

SHOWN_TRACKS = TRACKS[: COPYING + 1]

_MATRIX_CELLS = 48
_TIMELINE_ROWS = 12
_TIMELINE_CELLS = 260
_BARS = 48


def _svg(width: float, height: float, label: str, shapes: list[str]) -> str:
    return f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="{label}">{"".join(shapes)}</svg>'


def _rect(x: float, y: float, width: float, height: float, style: str, title: str = "") -> str:
    opening = f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" {style}'
    return f"{opening}><title>{title}</title></rect>" if title else f"{opening}/>"


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{text}</text>'


def _runs(*columns: Ints) -> Iterator[tuple[int, int]]:
    return pairwise([*np.flatnonzero(changes(*columns)).tolist(), len(columns[0])])


def layout_figure(owners: OwnerMap) -> str:
    rows, columns = owners.rank.shape
    cell_width, cell_height = 256 / columns, 256 / rows
    shapes = []
    for top, bottom in _runs(*owners.rank.T, *owners.holders.T):
        for left, right in _runs(owners.rank[top], owners.holders[top]):
            rank, others = int(owners.rank[top, left]), int(owners.holders[top, left]) - 1
            x, y = left * cell_width, top * cell_height
            width, height = (right - left) * cell_width, (bottom - top) * cell_height
            fill = f'fill="hsl({(210 + rank * 137.5) % 360:.0f} 55% {68 + rank % 3 * 5}%)"'
            title = f"rank {rank}" + (f" and {others} more" if others else "")
            shapes.append(_rect(x, y, width, height, *((fill, title) if rank >= 0 else ('class="none"', "not held"))))
            label = str(rank) + (f" +{others}" if others and width >= 60 else "")
            if rank >= 0 and height >= 14 and width >= 8 * len(label):
                shapes.append(_text(x + width / 2, y + height / 2, label, style='class="rank"'))
    return _svg(256, 256, "a layout, coloured by rank", shapes)


def _groups(processes: Ints, most: int) -> tuple[int, list[str]]:
    """How many neighbours to take together so that there are at most `most` groups, and the groups' names."""
    step = max(1, ceildiv(len(processes), most))
    return step, [range_text(*processes[at : at + step][[0, -1]].tolist()) for at in range(0, len(processes), step)]


def _ticks(names: list[str], room: int) -> Iterator[tuple[int, str]]:
    """As many of the groups' first processes as there is room for."""
    return ((at, names[at].partition("-")[0]) for at in range(0, len(names), ceildiv(len(names), room)))


def traffic_figure(report: Costs) -> str:
    links, nbytes = report.program.transfer_schedule.links, report.program.overview.link_bytes
    if not len(links):
        return "<p>No process sends anything.</p>"
    senders, row = np.unique(links.sender, return_inverse=True)
    receivers, column = np.unique(links.receiver, return_inverse=True)
    (down, rows), (across, columns) = _groups(senders, _MATRIX_CELLS), _groups(receivers, _MATRIX_CELLS)
    matrix = np.zeros((len(rows), len(columns)))
    np.add.at(matrix, (row // down, column // across), nbytes)
    width, height, peak = 256 / len(columns), 224 / len(rows), matrix.max()
    shapes = [_rect(44, 16, 256, 224, 'class="none"')]
    for y, x in zip(*np.nonzero(matrix), strict=True):
        style = f'class="send" opacity="{0.15 + 0.85 * matrix[y, x] / peak:.2f}"'
        title = f"{rows[y]} to {columns[x]}: {format_bytes(matrix[y, x])}"
        shapes.append(_rect(44 + x * width, 16 + y * height, width, height, style, title))
    shapes += [_text(38, 16 + (at + 0.5) * height, name, "end") for at, name in _ticks(rows, 8)]
    shapes += [_text(44 + (at + 0.5) * width, 7, name) for at, name in _ticks(columns, 6)]
    shapes.append(_text(172, 251, f"full colour: {format_bytes(peak)}"))
    return _svg(310, 258, "bytes from each sender to each receiver", shapes)


def _coverage(start: Floats, end: Floats, busy: Floats, edges: Floats) -> Floats:
    """The share of the time between each two edges that some activities fill."""
    rate = busy / np.maximum(end - start, 1e-18)
    times = np.concatenate([start, end])
    order = np.argsort(times)
    slopes = np.cumsum(np.concatenate([rate, -rate])[order])[:-1]
    filled = np.concatenate([[0], np.cumsum(slopes * np.diff(times[order]))])
    return np.diff(np.interp(edges, times[order], filled)) / np.diff(edges)


def timeline_rows(report: Costs) -> list[int]:
    """Evenly spaced processes, the busiest, and the last to finish."""
    rows = report.processes
    if not report.busiest or len(rows) <= _TIMELINE_ROWS:
        return [row.process for row in rows[:_TIMELINE_ROWS]]
    spaced = ints(np.linspace(0, len(rows) - 1, _TIMELINE_ROWS - 2)).tolist()
    slowest = max(rows, key=lambda row: row.seconds)
    return sorted({report.busiest.process, slowest.process, *(rows[at].process for at in spaced)})


def timeline_figure(report: Costs) -> str:
    if not report.seconds:
        return "<p>There is nothing to do.</p>"
    activities, shown = report.timeline.activities, timeline_rows(report)
    edges, cell = np.linspace(0, report.seconds, _TIMELINE_CELLS + 1), 1040 / _TIMELINE_CELLS
    tracks = np.unique(activities.track).tolist()
    pitch = 5 * len(tracks) + 4
    shapes = []
    for row, process in enumerate(shown):
        mine, top = activities[activities.process == process], row * pitch
        shapes += [_rect(50, top, 1040, pitch - 4, 'class="none"'), _text(44, top + pitch / 2 - 2, str(process), "end")]
        for track in np.unique(mine.track).tolist():
            spans = mine[mine.track == track]
            share = _coverage(spans.start, spans.end, spans.busy, edges)
            levels = ints(np.clip(np.ceil(share * 8 - 1e-4), 0, 8))
            for left, right in _runs(levels):
                if levels[left]:
                    style = f'class="{TRACKS[track]}" opacity="{0.2 + levels[left] / 10:.1f}"'
                    y = top + 5 * tracks.index(track)
                    shapes.append(_rect(50 + left * cell, y, (right - left) * cell, 5, style))
    bottom = len(shown) * pitch + 8
    for tick, anchor in enumerate(("start", "middle", "middle", "middle", "end")):
        shapes.append(_text(50 + tick * 260, bottom, format_seconds(report.seconds * tick / 4), anchor))
    return _svg(1092, bottom + 8, "what each process does over time", shapes)


def staging_figure(report: Costs) -> str:
    if not report.staging_bytes:
        return "<p>No process needs staging.</p>"
    step, names = _groups(ints([row.process for row in report.processes]), _BARS)
    staging, width = [row.staging_bytes for row in report.processes], 1020 / len(names)
    shapes = [_text(64, 8, format_bytes(report.staging_bytes), "end"), _text(64, 64, "0", "end")]
    shapes.append(_rect(70, 4, 1020, 64, 'class="none"'))
    for at, name in enumerate(names):
        most = max(staging[at * step : (at + 1) * step])
        height = 64 * most / report.staging_bytes
        title = f"{name}: {format_bytes(most)}"
        shapes.append(_rect(71 + at * width, 68 - height, width - 2, height, 'class="pack"', title))
    shapes += [_text(70 + (at + 0.5) * width, 79, name) for at, name in _ticks(names, 16)]
    return _svg(1092, 88, "the staging of each process", shapes)
