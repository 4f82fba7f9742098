"""A program written out element by element: what each process's buffers hold, and what its schedule moves."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.columns import Ints, bounds_of, expand, ints, max_by, rows_of
from affinec.ir.layout import LOCAL, LOGICAL, Buffer, LayoutIR, Shape
from affinec.plan.readings import Readings
from affinec.schedule.expand.messages import slices_of
from affinec.schedule.expand.process import RECEIVE, SEND, ProcessSchedule
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR

MAX_CELLS = 1 << 24
MAX_MESSAGES = 1 << 18
NOTHING = -1


class _Arrays(NamedTuple):
    """Named arrays, laid end to end."""

    names: list[str]
    shapes: list[Shape]
    starts: Ints

    @staticmethod
    def of(names: list[str], shapes: list[Shape]) -> _Arrays:
        return _Arrays(names, shapes, bounds_of(ints([math.prod(shape) for shape in shapes])))

    def describe(self, position: int) -> str:
        at = int(np.searchsorted(self.starts, position, side="right")) - 1
        index = np.unravel_index(position - self.starts[at], self.shapes[at])
        return f"{self.names[at]}{[int(each) for each in index]}"


@dataclass(frozen=True, eq=False)
class ProcessCells:
    """The elements of a process's source buffers, then those of its target buffers."""

    element: Ints  # what each holds or must hold, numbered through all tensors; NOTHING for padding
    addend: Ints  # [3, cell]: of how many addends it is one, which one, and the rank that has the first
    sources: int
    first: Ints  # by index into `Plan.buffers`: the buffer's first cell
    buffers: _Arrays
    tensors: _Arrays
    first_computed: dict[tuple[int, int], int]  # by tensor of the plan and use: the first cell of what is computed


class Summand(NamedTuple):
    """Where values go."""

    cells: Ints
    position: Ints  # the value's place in its cell's sum, or -1 if it is simply stored


class CellStep(NamedTuple):
    """A step, with the cells of each peer's message in the order in which they travel."""

    round: int
    sends: dict[int, Ints]
    receives: dict[int, Summand]
    waits: bool


class CellMoves(NamedTuple):
    steps: list[CellStep]
    local: tuple[Ints, Summand]  # from its source, at any time
    repeats: tuple[Ints, Ints]  # from one target to another, at the end


def _addend(layout: LayoutIR, rank: int, axes: tuple[int, ...]) -> tuple[int, int, int]:
    if not axes:
        return 1, 0, 0
    sizes = [size for _, size in layout.mesh]
    place = np.unravel_index(rank, sizes)
    position = np.ravel_multi_index([place[axis] for axis in axes], [sizes[axis] for axis in axes])
    group = np.ravel_multi_index([0 if axis in axes else int(at) for axis, at in enumerate(place)], sizes)
    return math.prod(sizes[axis] for axis in axes), int(position), int(group)


def _check_size(program: ProgramIR) -> None:
    count = 0
    for buffer in program.plan.buffers:
        replicas = np.bincount(buffer.spread.variants).tolist()
        count += sum(math.prod(shape) * ranks for shape, ranks in zip(buffer.shapes, replicas, strict=True))
    messages = int(program.overview.link_messages.sum())
    if count > MAX_CELLS or messages > MAX_MESSAGES:
        raise LimitError(
            f"a replay takes up to {MAX_CELLS:,} stored elements and {MAX_MESSAGES:,} messages, "
            f"but the program has {count:,} and {messages:,}",
            help="replay the same spec with smaller sizes",
        )


def _computed(program: ProgramIR) -> Iterator[tuple[tuple[int, int], Buffer]]:
    """What the source computes, as if it were buffers, by tensor of the plan and use."""
    if program.plan.computes:
        readings = Readings(program.source, program.target)
        for number, tensor in enumerate(program.plan.tensors):
            for use, (_, buffer, part) in enumerate(readings.uses(tensor) if tensor.name in readings.of else ()):
                sizes = max_by(part.pieces.variant, part.base + part.pieces.blocks.last(LOCAL) + 1, len(buffer.shapes))
                shapes = tuple((size,) for size in sizes.tolist())
                yield (number, use), Buffer(tensor.name, tensor.dtype, buffer.spread, shapes, (part,))


def cells_of(program: ProgramIR) -> dict[int, ProcessCells]:
    _check_size(program)
    declared = {**program.source.tensors, **program.target.tensors}
    tensors = _Arrays.of(list(declared), [tensor.shape for tensor in declared.values()])
    origin = dict(zip(declared, tensors.starts.tolist(), strict=False))
    as_buffers = list(_computed(program))
    sides = [
        ("source", program.source, 0, {process: rank for rank, process in program.endpoints.source.items()}),
        ("target", program.target, len(program.source.buffers), {p: r for r, p in program.endpoints.target.items()}),
    ]
    result = {}
    for process in program.transfer_schedule.processes:
        held = [
            (side, layout, rank_of[process], skip + index, buffer, variant)
            for side, layout, skip, rank_of in sides
            for index, buffer, variant in layout.held_by(rank_of.get(process))
        ]
        rank = sides[0][3].get(process)
        computed = [(key, buffer) for key, buffer in as_buffers if buffer.spread.variant_of(rank) is not None]
        held[:0] = [("source", program.source, rank, -1, b, b.spread.variant_of(rank)) for _, b in computed]  # type: ignore[misc]
        names = [f"{side} {buffer.name}" for side, *_, buffer, _ in held]
        buffers = _Arrays.of(names, [buffer.shapes[variant] for *_, buffer, variant in held])
        element, addend = np.full(buffers.starts[-1], NOTHING), np.zeros((3, buffers.starts[-1]), np.int32)
        first = np.zeros(len(program.plan.buffers), np.int64)
        for start, (_, layout, rank, number, buffer, variant) in zip(buffers.starts, held, strict=False):
            if number >= 0:
                first[number] = start
            for part in buffer.parts:
                pieces = part.pieces.of(variant)
                rows, index = expand(pieces.sizes)
                cells = start + part.base + pieces.address_of(rows, index, LOCAL)
                element[cells] = origin[part.tensor] + pieces.address_of(rows, index, LOGICAL)
                addend[:, cells] = ints(_addend(layout, rank, part.partial))[:, None]
        sources = int(buffers.starts[sum(side == "source" for side, *_ in held)])
        first_computed = {key: int(start) for (key, _), start in zip(computed, buffers.starts, strict=False)}
        result[process] = ProcessCells(element, addend, sources, first, buffers, tensors, first_computed)
    return result


def _moves(mine: ProcessSchedule, own_cells: ProcessCells) -> CellMoves:
    series, members, steps = mine.series, mine.members, steps_of(mine)
    first = own_cells.first[members.buffer]
    if own_cells.first_computed:
        first = ints(
            [own_cells.first_computed.get((t, use), at) for t, use, at in rows_of(members.tensor, members.use, first)]
        )

    def cells(member: Ints, start: Ints, stop: Ints) -> Ints:
        row, index = expand(stop - start)
        return first[member[row]] + members.blocks.address_of(member[row], start[row] + index, LOCAL)

    def whole(member: Ints) -> Ints:
        return cells(member, 0 * member, members.sizes[member])

    cell_steps = [CellStep(number, {}, {}, waits) for number, waits in rows_of(steps.rounds, steps.waits)]
    for direction in (SEND, RECEIVE):
        payload, rows = mine.payloads[direction], steps.of(direction)
        carried = payload.chunks(steps.messages[direction])
        moved, elements = cells(carried.member, carried.start, carried.stop), carried.stop - carried.start
        position = np.repeat(payload.routes.addend[carried.route], elements)
        edges = bounds_of(elements)[bounds_of(np.bincount(carried.row))].tolist()
        for at, (step, peer) in enumerate(rows_of(steps.step[rows], steps.peer[rows])):
            part = slice(edges[at], edges[at + 1])
            if direction == SEND:
                cell_steps[step].sends[peer] = moved[part]
            else:
                cell_steps[step].receives[peer] = Summand(moved[part], position[part])

    routes = mine.routes(RECEIVE)
    own = routes[routes.is_local]
    slices = slices_of(own, mine.line, in_target=True)
    chunks = mine.line.chunks(slices.start, slices.stop)
    position = np.repeat(own.addend[slices.route[chunks.row]], chunks.stop - chunks.start)
    read = cells(series.source_of(chunks.member), chunks.start, chunks.stop)
    written = cells(chunks.member, chunks.start, chunks.stop)
    # Where a process holds a region and stores it several times, it fills each from its source.
    again = members.is_target & ~members.leads
    is_held = np.isin(members.flow, own.flow[own.is_copy])
    held, repeated = np.flatnonzero(again & is_held), np.flatnonzero(again & ~is_held)
    read, written = np.concatenate([read, whole(series.source_of(held))]), np.concatenate([written, whole(held)])
    position = np.concatenate([position, np.full(len(read) - len(position), -1)])
    repeats = whole(series.leader_of(repeated)), whole(repeated)
    return CellMoves(cell_steps, (read, Summand(written, position)), repeats)


def moves_of(program: ProgramIR, cells: dict[int, ProcessCells]) -> dict[int, CellMoves]:
    return {process: _moves(program.schedule(process), mine) for process, mine in cells.items()}
