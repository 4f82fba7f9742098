"""Simulates a schedule that is too large to write out, making each round from the links' table when it is due."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from affinec.analysis.machine import MAX_CELLS, MESSAGES_AT_ONCE, THREAD, Machine, Played, Recorder, Simulation
from affinec.geometry.columns import Floats, Ints, ceildiv, expand, ints
from affinec.ir.topology import Topology
from affinec.schedule.program import ProgramIR

MAX_ROUNDS = 1 << 13
MAX_MESSAGES = 1 << 25
"""Past either of these, evenly spaced windows of rounds are played, and each stands for the stretch after it."""

_WINDOWS = 64
_HALF_WINDOW = 32


def round_span(program: ProgramIR) -> int:
    """One more than the number of the last round, at most."""
    return int(program.overview.traffic.stop.max(initial=0)) * program.transfer_schedule.rounds_per_wave


class _RoundMaker:
    """The inverse of `Schedule.round_of`."""

    def __init__(self, program: ProgramIR, staging: Floats) -> None:
        self._schedule, self._overview, self._staging = program.transfer_schedule, program.overview, staging
        links, routes = self._schedule.links, self._schedule.routes
        self.ends = np.searchsorted(self._schedule.processes, [links.sender, links.receiver])
        relays = routes.is_forward
        self._forwards = np.zeros(len(links), dtype=bool)
        self._forwards[self._schedule.link_of(routes.sender[relays], routes.receiver[relays])] = True
        self._wave_before = np.zeros(len(self._schedule.processes), np.int64)
        # Making any rounds takes a look at all the traffic, so a call should yield at least as many messages.
        wanted = max(MESSAGES_AT_ONCE, len(self._overview.traffic))
        rounds = ceildiv(wanted * round_span(program), max(1, int(self._overview.link_messages.sum())))
        self._rounds_at_once = max(1, min(rounds, 16 * MAX_CELLS // max(1, len(self._wave_before))))

    def between(self, start: int, stop: int) -> Iterator[Played]:
        for first in range(start, stop, self._rounds_at_once):
            yield self._made(first, min(first + self._rounds_at_once, stop))

    def _made(self, start: int, stop: int) -> Played:
        schedule, overview, traffic = self._schedule, self._overview, self._overview.traffic
        per_wave, links = schedule.rounds_per_wave, schedule.links
        rows = np.flatnonzero((traffic.start < ceildiv(stop, per_wave)) & (start // per_wave < traffic.stop))
        first_wave = np.maximum(traffic.start[rows], start // per_wave)
        row, wave = expand(np.minimum(traffic.stop[rows], ceildiv(stop, per_wave)) - first_wave)
        rows, wave = rows[row], wave + first_wave[row]
        link = overview.link[rows]

        def messages_before(number: int) -> Ints:
            own_round = ceildiv(
                np.clip(number - wave * per_wave, 0, per_wave) - links.first_round[link], links.period[link]
            )
            count = ceildiv(own_round * links.messages[link] - links.stagger[link], per_wave // links.period[link])
            return np.clip(count, 0, overview.wave_messages[rows])

        first = messages_before(start)
        row, message = expand(messages_before(stop) - first)
        message += first[row]
        number = schedule.round_of(link[row], wave[row], message)
        order = np.argsort((number - start).astype(np.min_scalar_type(stop - start)), kind="stable")
        row, number, message = row[order], number[order], message[order]
        link, size = link[row], links.size[link[row]]
        nbytes = np.minimum(size, traffic.nbytes[rows[row]] - message * size)
        sender, receiver = self.ends[0][link], self.ends[1][link]
        waits = self._forwards[link] & (
            wave[row] - self._waves_before(number - start, wave[row], sender, receiver) >= schedule.lag
        )
        pack, unpack = (seconds[link] * nbytes for seconds in self._staging)
        return Played(number, sender, receiver, nbytes, pack, unpack, waits, np.zeros_like(waits))

    def _waves_before(self, row: Ints, wave: Ints, sender: Ints, receiver: Ints) -> Ints:
        """For each message, the wave of its sender's step before. `row` numbers their rounds."""
        waves = np.tile(self._wave_before, (row.max(initial=0) + 2, 1))
        size = waves.shape[1]
        waves.ravel()[(row + 1) * size + sender] = waves.ravel()[(row + 1) * size + receiver] = wave
        for before, after in pairwise(waves):
            np.maximum(before, after, out=after)
        self._wave_before = waves[-1]
        return waves.ravel()[row * size + sender]


def _windows(program: ProgramIR) -> tuple[int, int]:
    """The rounds from one window to the next, and those of half a window: whole cycles of the links' periods."""
    schedule, span = program.transfer_schedule, round_span(program)
    messages = int(program.overview.link_messages.sum())
    if span <= MAX_ROUNDS and messages <= MAX_MESSAGES:
        return 0, 0
    cycle = schedule.rounds_per_wave
    if cycle > 4 * _HALF_WINDOW:
        cycle = int(schedule.links.period.max())
    half = ceildiv(_HALF_WINDOW, cycle) * cycle
    affordable = min(MAX_ROUNDS, MAX_MESSAGES * span // messages) // (2 * half)
    count = max(4, min(affordable, _WINDOWS, MAX_CELLS // len(schedule.processes)))
    stride = (span - 2 * half) // count // cycle * cycle
    if cycle < (per_wave := schedule.rounds_per_wave) < stride:
        # A wave's first rounds are fuller than its last. Steps of the golden ratio spread the windows over all of them.
        stride += min((int(per_wave * share) - stride) % per_wave for share in (0.382, 0.618)) // cycle * cycle
    return (stride, half) if stride > 2 * half else (0, 0)


def simulate_links(
    program: ProgramIR,
    topology: Topology,
    staging: Floats,
    local: Floats,
    last: Floats,
    step_counts: Ints,
    progress: Callable[[float], None],
) -> Simulation:
    """`staging` is the seconds for a byte, by direction and link. `local` and `last` are those of `CopyCosts`."""
    overview, processes, span = program.overview, ints(program.transfer_schedule.processes), round_span(program)
    rounds, messages = _RoundMaker(program, staging), int(overview.link_messages.sum())
    stride, half = _windows(program)
    played = messages * 2 * half // stride if stride else messages
    recorder = Recorder(len(processes), range(span), played, stride)
    machine = Machine(topology, processes, program.transfer_schedule.depth, local, step_counts, recorder)
    if not stride:
        for each in rounds.between(0, span):
            machine.play(each)
            progress(each.round.max(initial=0) / span)
        return machine.finish(last)

    for start in range(0, span, stride):
        length = min(stride, span - start)
        active, frontier = np.zeros(len(processes), dtype=bool), [0.0, 0.0]
        for part in (0, 1):
            for each in rounds.between(start + part * half, start + min((part + 1) * half, length)):
                frontier[part] = max(frontier[part], machine.play(each))
                active[each.sender] = active[each.receiver] = True
        progress(start / span)
        # The first half lets the pipeline settle, and the second gives its pace.
        if length > 2 * half and all(frontier):
            seconds = max(frontier[1] - frontier[0], 0) * (length / half - 2)
            machine.skip(active, seconds)
            recorder.stretch(start // stride, seconds, length / (2 * half))

    # Whatever the windows missed, no resource finishes before its work is done.
    nbytes, (sender, receiver) = overview.link_bytes, rounds.ends
    (packing, unpacking), never = staging * nbytes, nbytes < 0
    everything = Played(0 * nbytes, sender, receiver, nbytes, packing, unpacking, never, never)
    ports, pack, unpack, toll, _ = machine.loads(everything, everything.round, overview.link_messages)
    machine.work[:THREAD], machine.work[THREAD] = ports[:, 0], (pack + unpack + toll)[0] + local * (step_counts > 0)
    near, far = topology.intra_node.latency, topology.inter_node.latency
    ends = machine.work + (machine.work > 0) * np.array([near, far, near, far, min(near, far)])[:, None]
    ends[THREAD] += last + local * (step_counts == 0)
    note = f"Of every {stride:,} rounds, {2 * half:,} were simulated and the others taken at the same pace."
    return machine.finish(last, ends.max(axis=0), (note,))
