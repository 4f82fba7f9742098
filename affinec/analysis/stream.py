"""Simulates a schedule that is too large to write out, making each round from the links' table when it is due."""

from collections.abc import Iterator

import numpy as np

from affinec.analysis.machine import MAX_CELLS, THREAD, Machine, Recorder, Round, Simulation
from affinec.geometry.columns import Floats, Ints, ceildiv, ints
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
        links, routes, traffic = self._schedule.links, self._schedule.routes, self._overview.traffic
        self.ends = np.searchsorted(self._schedule.processes, [links.sender, links.receiver])
        relays = routes.is_forward
        self._forwards = np.zeros(len(links), dtype=bool)
        self._forwards[self._schedule.link_of(routes.sender[relays], routes.receiver[relays])] = True
        self._wave_before = np.zeros(len(self._schedule.processes), np.int64)
        self._edges = np.union1d(traffic.start, traffic.stop)
        self._stretch = -1
        self._by_period: dict[int, tuple[Ints, Ints]] = {}

    def _candidates(self, wave: int, index: int) -> Ints:
        """The rows of the traffic whose links may use this round of the wave."""
        links, traffic = self._schedule.links, self._overview.traffic
        stretch = int(np.searchsorted(self._edges, wave, side="right"))
        if stretch != self._stretch:
            rows = np.flatnonzero((traffic.start <= wave) & (wave < traffic.stop))
            rows = rows[np.argsort(links.first_round[self._overview.link[rows]], kind="stable")]
            link = self._overview.link[rows]
            period, first = links.period[link], links.first_round[link]
            self._stretch = stretch
            self._by_period = {each: (rows[period == each], first[period == each]) for each in np.unique(period)}
        found = [
            rows[slice(*np.searchsorted(first, [index % period, index % period + 1]))]
            for period, (rows, first) in self._by_period.items()
        ]
        return found[0] if len(found) == 1 else np.sort(np.concatenate([ints([]), *found]))

    def between(self, start: int, stop: int) -> Iterator[Round]:
        schedule, links = self._schedule, self._schedule.links
        for number in range(start, stop):
            wave, index = divmod(number, schedule.rounds_per_wave)
            rows = self._candidates(wave, index)
            link = self._overview.link[rows]
            period, most = links.period[link], links.messages[link]
            message, slack = np.divmod(links.stagger[link] - index // period * most, schedule.rounds_per_wave // period)
            due = np.flatnonzero((slack < most) & (-message < self._overview.wave_messages[rows]))
            if not len(due):
                continue
            link, size = link[due], links.size[link[due]]
            nbytes = np.minimum(size, self._overview.traffic.nbytes[rows[due]] + message[due] * size)
            sender, receiver = self.ends[0][link], self.ends[1][link]
            waiting = np.unique(sender[self._forwards[link]])
            waiting = waiting[wave - self._wave_before[waiting] >= schedule.lag]
            self._wave_before[sender] = self._wave_before[receiver] = wave
            pack, unpack = (seconds[link] * nbytes for seconds in self._staging)
            yield Round(number, sender, receiver, nbytes, pack, unpack, waiting)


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
    return (stride, half) if stride > 2 * half else (0, 0)


def simulate_links(
    program: ProgramIR, topology: Topology, staging: Floats, local: Floats, last: Floats, step_counts: Ints
) -> Simulation:
    """`staging` is the seconds for a byte, by direction and link. The rest is by process, as in `Script`."""
    overview, processes, span = program.overview, ints(program.transfer_schedule.processes), round_span(program)
    rounds, messages = _RoundMaker(program, staging), int(overview.link_messages.sum())
    stride, half = _windows(program)
    played = messages * 2 * half // stride if stride else messages
    recorder = Recorder(len(processes), range(span), played, stride)
    machine = Machine(topology, processes, program.transfer_schedule.depth, local, step_counts, recorder)
    if not stride:
        for each in rounds.between(0, span):
            machine.play(each)
        return machine.finish(last)

    for start in range(0, span, stride):
        length = min(stride, span - start)
        active, frontier = np.zeros(len(processes), dtype=bool), [0.0, 0.0]
        for part in (0, 1):
            for each in rounds.between(start + part * half, start + min((part + 1) * half, length)):
                who, arrival = machine.play(each)
                active[who], frontier[part] = True, max(frontier[part], arrival)
        # The first half lets the pipeline settle, and the second gives its pace.
        if length > 2 * half and all(frontier):
            seconds = max(frontier[1] - frontier[0], 0) * (length / half - 2)
            machine.skip(active, seconds)
            recorder.stretch(start // stride, seconds, length / (2 * half))

    # Whatever the windows missed, no resource finishes before its work is done.
    nbytes, (sender, receiver) = overview.link_bytes, rounds.ends
    everything = Round(0, sender, receiver, nbytes, staging[0] * nbytes, staging[1] * nbytes, ints([]))
    ports, pack, unpack, toll = machine.loads(everything, overview.link_messages)
    machine.work[:THREAD], machine.work[THREAD] = ports, pack + unpack + toll + local * (step_counts > 0)
    near, far = topology.intra_node.latency, topology.inter_node.latency
    ends = machine.work + (machine.work > 0) * np.array([near, far, near, far, min(near, far)])[:, None]
    ends[THREAD] += last + local * (step_counts == 0)
    note = f"Of every {stride:,} rounds, {2 * half:,} were simulated and the others taken at the same pace."
    return machine.finish(last, ends.max(axis=0), (note,))
