"""Chrome traces, for Perfetto: one form for a simulated run and a measured one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from affinec.analysis.timeline import RECEIVING, SENDING, TRACKS, Activities, Arrows, Timeline
from affinec.geometry.columns import ints, rows_of
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR

Event = dict[str, Any]

_ROWS = 100  # thread ids for each track. Activities that overlap go on different rows, as viewers demand


def _roles(program: ProgramIR, process: int) -> str:
    batches = program.transfer_schedule.batches[:1]
    sides = [side for placed in batches for side in ((program.source, placed.source), (program.target, placed.target))]
    ranks = [f"{layout.name} {side.rank_of[process]}" for layout, side in sides if process in side.rank_of]
    return f"process {process}" + (f" ({', '.join(ranks)})" if ranks else "")


def _metadata(kind: str, process: int, thread: int, name: str) -> list[Event]:
    common = {"ph": "M", "pid": process, "tid": thread}
    return [
        {**common, "name": f"{kind}_name", "args": {"name": name}},
        {**common, "name": f"{kind}_sort_index", "args": {"sort_index": thread or process}},
    ]


def chrome_trace(program: ProgramIR, timeline: Timeline) -> dict[str, Any]:
    events = [event for each in timeline.processes for event in _metadata("process", each, 0, _roles(program, each))]
    activities = timeline.activities[np.argsort(timeline.activities.start, kind="stable")]
    start, end = (ints(np.rint(times * 1e9)) for times in (activities.start, activities.end))
    end = np.maximum(end, start + 1) + (activities.track == RECEIVING)  # its arrows end in its last nanosecond
    columns = activities.process, activities.track, activities.round, start, end, activities.busy
    viewer_rows: dict[tuple[int, int], list[int]] = {}
    placed: dict[tuple[int, int, int], Event] = {}
    for process, track, number, begin, stop, busy in rows_of(*columns):
        ends = viewer_rows.setdefault((process, track), [])
        row = next((row for row, until in enumerate(ends) if until <= begin), len(ends))
        thread = ((process * len(TRACKS) + track + 1) * _ROWS + row) % (1 << 31)
        if row == len(ends):
            events += _metadata("thread", process, thread, TRACKS[track] + (f" {row + 1}" if row else ""))
        ends[row : row + 1] = [stop]
        details = {"round": number} if number >= 0 else {}
        if details and timeline.rounds_each > 1:
            details.update(rounds=timeline.rounds_each, busy_us=round(busy * 1e6, 3))
        where = {"pid": process, "tid": thread, "ts": begin / 1e3, "dur": (stop - begin) / 1e3}
        events.append({"ph": "X", "name": TRACKS[track], "cat": "transfer", **where, "args": details})
        placed[process, track, number] = events[-1]

    arrows = rows_of(*timeline.arrows.columns().values())
    for serial, (sender, receiver, number, nbytes) in enumerate(arrows, 1):
        send, receive = placed.get((sender, SENDING, number)), placed.get((receiver, RECEIVING, number))
        if send and receive:
            common = {"name": "message", "cat": "message", "id": serial, "args": {"bytes": nbytes}}
            arrival = round(receive["ts"] + receive["dur"] - 0.001, 3)
            events.append({"ph": "s", **common, "pid": sender, "tid": send["tid"], "ts": send["ts"]})
            events.append({"ph": "f", "bp": "e", **common, "pid": receiver, "tid": receive["tid"], "ts": arrival})
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"notes": list(timeline.notes)}}


def measured_trace(program: ProgramIR, spans: Mapping[int, Sequence[tuple[str, int, float, float]]]) -> dict[str, Any]:
    """The trace of a real run, from each process's phase, step, start and end, in seconds on one clock.

    The phases are "agree", "pack", "exchange", "unpack", "local" and "verify". The step is -1 where there is none.
    """
    origin = min((span[2] for mine in spans.values() for span in mine), default=0.0)
    rows, arrows = [], []
    for process, mine in spans.items():
        steps = steps_of(program.schedule(process))
        sends = steps.of(SEND)
        peers = steps.peer[sends]
        arrows.append(Arrows(np.full_like(peers, process), peers, steps.rounds[steps.step[sends]], steps.nbytes[sends]))
        used = {
            track: set(steps.step[steps.of(direction)].tolist())
            for track, direction in ((SENDING, SEND), (RECEIVING, RECEIVE))
        }
        for phase, step, start, end in mine:
            tracks = [each for each in used if step in used[each]] if phase == "exchange" else [TRACKS.index(phase)]
            number = steps.rounds[step] if 0 <= step < len(steps) else -1
            rows += [(process, track, number, start - origin, end - origin) for track in tracks]
    owner, track_of, round_of, starts, ends = np.array(rows, np.float64).reshape(-1, 5).T
    activities = Activities(ints(owner), ints(track_of), ints(round_of), starts, ends, ends - starts)
    return chrome_trace(program, Timeline(tuple(sorted(spans)), activities, Arrows.concatenate(arrows)))
