"""Simulates a program in as much detail as its size allows."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.analysis.copying import copy_costs
from affinec.analysis.machine import Simulation
from affinec.analysis.simulate import MessageEnds, simulate
from affinec.analysis.stream import MAX_ROUNDS, round_span, simulate_links
from affinec.errors import LimitError
from affinec.geometry.columns import Floats, Ints, expand, ints
from affinec.ir.topology import DURATIONS, Topology
from affinec.schedule.expand.process import RECEIVE, SEND, ProcessSchedule
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR

MAX_LISTED = 1 << 18
"""The most messages that are written out and paired up one by one."""

_EXAMINED = 1 << 21  # messages, over all links, of which it is decided whether they are direct
_COUNTED = 1 << 27  # messages, over all processes, that may be listed to count their rounds


class Estimate(NamedTuple):
    outcome: Simulation
    rounds: Ints  # by process, in the order of `Schedule.processes`, as is the next
    staging_bytes: Ints
    direct_bytes: tuple[int, int]  # sent, and received
    notes: tuple[str, ...]


def _direct_shares(mine: ProcessSchedule, direction: int, most: int) -> Floats:
    """By peer, the share of the bytes that go direct, among at most `most` messages spread over all."""
    payload, counts = mine.payloads[direction], mine.overview.link_messages[mine.links[direction]]
    peer, index = expand(np.minimum(counts, most))
    # Steps of the golden ratio cannot fall in with a period of the layout.
    index = np.where(counts[peer] > most, ints(index * 0.6180339887498949 % 1 * counts[peer]), index)
    messages = payload.messages((np.cumsum(counts) - counts)[peer] + index)
    nbytes = messages.end - messages.begin
    return np.bincount(peer, nbytes * payload.direct(messages), len(counts)) / np.bincount(peer, nbytes, len(counts))


def _most_buffers(program: ProgramIR) -> int:
    counts = np.zeros(program.size, np.int64)
    for layout, process_of in ((program.source, program.endpoints.source), (program.target, program.endpoints.target)):
        for spread, times in Counter(buffer.spread for buffer in layout.buffers).items():
            counts[[process_of[rank] for rank in spread.ranks.tolist()]] += times
    return int(counts.max(initial=0))


def estimate(
    program: ProgramIR, topology: Topology, progress: Callable[[float], None] = lambda share: None
) -> Estimate:
    """`progress` is told the share of the work that is done."""
    if topology.per_buffer:  # the opening agreement waits for the last process to check its buffers
        opening = topology.per_run + topology.per_buffer * _most_buffers(program)
        topology = replace(topology, per_run=min(opening, DURATIONS[1]))
    schedule, overview = program.transfer_schedule, program.overview
    costs, processes, span = copy_costs(program, topology), ints(schedule.processes), round_span(program)
    listed = overview.examined and span <= MAX_ROUNDS and overview.link_messages.sum() <= MAX_LISTED
    most = max(16, min(_EXAMINED // max(len(schedule.links), 1), 1 << 16))
    direct = np.zeros((2, len(schedule.links)))
    ends, rounds, staging_bytes, notes = [], [], [], {}
    for done, process in enumerate(schedule.processes):
        progress(done / len(processes) / 2)
        mine = program.schedule(process)
        staging_bytes.append(mine.staging_bytes)
        try:
            rounds.append(mine.count_rounds(min(_COUNTED // len(processes), 1 << 22) + MAX_LISTED * listed))
        except LimitError:
            rounds.append(min(span, int(overview.link_messages[np.concatenate(mine.links)].sum())))
            notes["rounds"] = "Some processes have too many messages to list, and their rounds are an upper bound."
        if listed:
            steps = steps_of(mine)
            link = np.concatenate([messages.link for messages in steps.messages])
            is_direct = np.concatenate(
                [mine.payloads[direction].direct(steps.messages[direction]) for direction in (SEND, RECEIVE)]
            )
            np.add.at(direct, (steps.direction, link), steps.nbytes * is_direct)
            staging = costs.staging[steps.direction, link] * steps.nbytes * (~is_direct | costs.shared[link])
            of_step = steps.step, steps.rounds[steps.step], steps.waits[steps.step]
            ends.append(
                MessageEnds(np.full_like(link, process), *of_step, steps.direction, steps.peer, steps.nbytes, staging)
            )
        elif overview.examined:
            for direction, links in enumerate(mine.links):
                direct[direction, links] = _direct_shares(mine, direction, most) * overview.link_bytes[links]

    local, last = costs.local[processes], costs.last[processes]
    if listed:
        outcome = simulate(MessageEnds.concatenate(ends), processes, local, last, topology, schedule.depth)
    else:
        staging = costs.staging * np.where(costs.shared, 1, 1 - direct / overview.link_bytes)
        outcome = simulate_links(
            program, topology, staging, local, last, ints(rounds), lambda share: progress((1 + share) / 2)
        )
        if not overview.examined:
            notes["direct"] = "There are too many copies to list, so every message is counted and priced as staged."
        elif overview.link_messages.max(initial=0) > most:
            notes["direct"] = f"The direct bytes are estimated from {most:,} messages of each link."
    if costs.shared.any():
        notes["shared"] = "Through shared memory, even direct messages are priced as packed and unpacked."
    sent, received = np.minimum(ints(np.rint(direct)), overview.link_bytes).sum(axis=1).tolist()
    return Estimate(outcome, ints(rounds), ints(staging_bytes), (sent, received), tuple(notes.values()))
