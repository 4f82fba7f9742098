"""Proves a schedule right by moving names in place of values, element by element.

A *cell* is one element of one process's buffers. What each source cell holds and what each target cell must hold come
from the layouts' own pieces; the plan has no say in either.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from affinec.analysis.cells import NOTHING, CellMoves, CellStep, ProcessCells, Summand, cells_of, moves_of
from affinec.analysis.script import Message, ScheduleError, ScriptStep, pair_up
from affinec.geometry.columns import Ints, ints, order_by
from affinec.ir.schedule import Columns
from affinec.schedule.program import ProgramIR

_NEVER = 1 << 62


class _Values(NamedTuple):
    """Elements on their way."""

    element: Ints  # as in `ProcessCells`
    addends: Ints  # how many make up the element: 1 unless this is one of them
    position: Ints  # which of them it is, in mesh order
    group: Ints  # the rank that holds the first


@dataclass(frozen=True, eq=False)
class _Addends(Columns):
    """Addends that wait for their sum. The last three columns are as in `_Values`."""

    step: Ints
    cell: Ints
    addends: Ints
    position: Ints
    group: Ints


class _Process:
    def __init__(self, process: int, cells: ProcessCells) -> None:
        self.process, self.cells = process, cells
        # From which of its steps each cell can be read. A target's value is checked as it is written.
        self.since = np.where(np.arange(len(cells.element)) < cells.sources, -_NEVER, _NEVER)
        self._addends = _Addends.concatenate([])

    def fail(self, cell: int, problem: str) -> NoReturn:
        raise ScheduleError(f"process {self.process}: {self.cells.buffers.describe(int(cell))} {problem}")

    def _check(self, cells: Ints, wrong: np.ndarray, problem: str) -> None:
        if wrong.any():
            self.fail(cells[wrong][0], problem)

    def _check_range(self, cells: Ints) -> None:
        if ((cells < 0) | (cells >= len(self.since))).any():
            raise ScheduleError(f"process {self.process} reaches outside its buffers")

    def read(self, cells: Ints, finished: int) -> _Values:
        """Reads when the process has finished this many steps."""
        self._check_range(cells)
        self._check(cells, self.cells.element[cells] == NOTHING, "is padding, and is read")
        self._check(cells, self.since[cells] > finished, "is passed on before it has arrived")
        return _Values(self.cells.element[cells], *self.cells.addend[:, cells])

    def _check_origin(self, cells: Ints, values: _Values) -> None:
        self._check_range(cells)
        self._check(cells, cells < self.cells.sources, "is in a source, and is written")
        wrong = np.flatnonzero(values.element != self.cells.element[cells])
        if len(wrong):
            self.fail(cells[wrong[0]], f"is filled with {self.cells.tensors.describe(int(values.element[wrong[0]]))}")

    def _mark(self, cells: Ints, since: int) -> None:
        ordered = np.sort(cells)
        self._check(ordered[1:], ordered[1:] == ordered[:-1], "is written twice")
        self._check(cells, self.since[cells] != _NEVER, "is written twice")
        self.since[cells] = since

    def write(self, summand: Summand, values: _Values, step_number: int) -> None:
        """Writes plain values at once, and keeps addends for `add_up`. The step of a local copy is -1."""
        cells, position = summand
        self._check_origin(cells, values)
        plain = position < 0
        self._check(cells, plain & (values.addends > 1), "is filled with one addend, not the sum")
        self._check(cells, ~plain & (values.addends == 1), "has a whole value added to it")
        self._check(cells, ~plain & (values.position != position), "has its addends out of mesh order")
        self._mark(cells[plain], step_number + 1 if step_number >= 0 else _NEVER - 1)
        if not plain.all():
            arrived = _Addends(np.full_like(cells, step_number), cells, values.addends, values.position, values.group)
            self._addends = _Addends.concatenate([self._addends, arrived[~plain]])

    def add_up(self, step_number: int) -> None:
        """Takes the sums of a step: its addends are gone from staging after it."""
        due = np.unique(self._addends.cell[self._addends.step == step_number])
        if not len(due):
            return
        used = np.isin(self._addends.cell, due)
        terms, self._addends = self._addends[used], self._addends[~used]
        terms = terms[order_by(terms.cell, terms.position)]
        first = np.searchsorted(terms.cell, terms.cell)
        count = np.searchsorted(terms.cell, terms.cell, side="right") - first
        incomplete = (count != terms.addends) | (terms.position != np.arange(len(terms)) - first)
        self._check(terms.cell, incomplete, "does not get each addend once, in one round")
        self._check(terms.cell, terms.group != terms.group[first], "sums the addends of different replicas")
        self._mark(due, step_number + 1)

    def finish(self, repeats: tuple[Ints, Ints]) -> None:
        self.write(Summand(repeats[1], np.full_like(repeats[1], -1)), self.read(repeats[0], _NEVER - 1), -1)
        if len(self._addends):
            self.fail(self._addends.cell[0], "has an addend that is in no sum")
        missing = (self.since == _NEVER) & (self.cells.element != NOTHING)
        self._check(np.arange(len(missing)), missing, "is never written")


def _script_step(step: CellStep) -> ScriptStep:
    sends = [Message(peer, len(cells)) for peer, cells in step.sends.items()]
    receives = [Message(peer, len(summand.cells)) for peer, summand in step.receives.items()]
    return ScriptStep(step.round, sends, receives, step.waits)


def replay(program: ProgramIR, moves: Mapping[int, CellMoves] | None = None) -> int:
    """Proves that every target element is written once, from the right origin. Returns how many there are.

    `moves` are the program's own unless given. Raises `ScheduleError` at the first fault.
    """
    cells = cells_of(program)
    moves = moves_of(program, cells) if moves is None else moves
    depth = program.transfer_schedule.depth
    pair_up({process: list(map(_script_step, mine.steps)) for process, mine in moves.items()}, depth)
    processes = {process: _Process(process, each) for process, each in cells.items()}
    rounds: dict[int, list[tuple[int, int, CellStep]]] = defaultdict(list)
    for process, mine in moves.items():
        processes[process].write(mine.local[1], processes[process].read(mine.local[0], 0), -1)
        for step_number, step in enumerate(mine.steps):
            rounds[step.round].append((process, step_number, step))

    for number in sorted(rounds):
        in_flight = {}
        for process, step_number, step in rounds[number]:
            finished = step_number if step.waits else step_number - depth + 1
            for peer, read in step.sends.items():
                in_flight[process, peer] = processes[process].read(read, finished)
        for process, step_number, step in rounds[number]:
            for peer, summand in step.receives.items():
                processes[process].write(summand, in_flight[peer, process], step_number)
            processes[process].add_up(step_number)

    for process, state in processes.items():
        state.finish(moves[process].repeats if process in moves else (ints([]), ints([])))
    return sum(int((each.element[each.sources :] != NOTHING).sum()) for each in cells.values())
