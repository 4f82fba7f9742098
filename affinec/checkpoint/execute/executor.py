"""The executor: runs assignments from a checkpoint into any address space, in tasks that fit in memory.

An addressable target is filled in place. Files are filled in windows and tiles.

A *window* is a range of bytes of each of a few files. It is filled in memory and written with one call a file. Files
are filled side by side because the ranks of a target tend to need the same part of the source at the same time.

A window of a large transposed piece would need a few bytes of every row of its source. Such a piece is cut into
*tiles* instead, whose runs are long on both sides.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from affinec.checkpoint.execute.system import PAGE
from affinec.checkpoint.execute.workers import CACHED_BYTES, TASK_BYTES, Task, Workers
from affinec.engines.table import READ, WRITE
from affinec.geometry.blocks import Blocks, cut, dense_strides, limit_axes, merge_axes, run_lengths, sort_axes
from affinec.geometry.columns import Bools, Ints, ceildiv, expand, max_by
from affinec.lower.assignments import Assignments
from affinec.lower.gather import Gatherer, element_addresses, elements_below, reach
from affinec.lower.spaces import AddressSpace, Bytes


def fill(assignments: Assignments, target: AddressSpace, workers: Workers) -> None:
    """Runs assignments. In a file, no others may write between the first and the last byte that these write."""
    if not len(assignments):
        return
    if target.addressable:
        workers.run(partial(_run_in_place, part) for part in in_tasks(assignments))
        return
    assignments = _nested(assignments)
    files, file = np.unique(target.file_of(assignments.blocks.offset[:, WRITE]), return_inverse=True)
    width = workers.window // len(files)
    width -= width % (PAGE if width >= PAGE else 16)  # so that no element is cut
    tiled = _wants_tiles(assignments, width, workers.window)
    if not tiled.all():
        workers.run(_Windows(assignments[~tiled], file[~tiled], target, len(files), width).tasks())
        target.settle()
    # Tiles come second, because a window also writes the bytes between its assignments.
    rows = np.flatnonzero(tiled)
    workers.run(task for row in rows for task in _tiles(assignments[row : row + 1], target, workers.window))


def in_tasks(assignments: Assignments) -> Iterator[Assignments]:
    """Shares for the threads, in the order of the source. Rows are cut to what the caches hold."""
    blocks = merge_axes(sort_axes(assignments.blocks, READ))
    every, axis = np.arange(len(blocks)), (blocks.shape > 1).argmax(axis=1)
    extent, stride = blocks.shape[every, axis], blocks.strides[every, :, axis]
    step = ceildiv(extent, ceildiv(assignments.nbytes(READ), CACHED_BYTES))
    rows, index = expand(ceildiv(extent, step))
    start, shape = index * step[rows], blocks.shape[rows]
    shape[np.arange(len(rows)), axis[rows]] = np.minimum(step[rows], extent[rows] - start)
    parts = assignments.parts(
        rows, Blocks(shape, blocks.offset[rows] + stride[rows] * start[:, None], blocks.strides[rows])
    )
    return parts[np.argsort(parts.blocks.offset[:, READ], kind="stable")].split(TASK_BYTES)


def halves(assignments: Assignments, target: AddressSpace) -> list[Assignments]:
    """Those before and those after the middle of what they write in each file. Each half can be filled on its own."""
    assignments = _nested(assignments)
    blocks, start = assignments.blocks, assignments.blocks.offset[:, WRITE]
    files, file = np.unique(0 * start if target.addressable else target.file_of(start), return_inverse=True)
    low = np.full(len(files), start.max())
    np.minimum.at(low, file, start)
    before = elements_below(blocks, WRITE, (low + max_by(file, blocks.last(WRITE), len(files)) + 1)[file] // 2)
    parts = (cut(blocks, *ends) for ends in ((0 * before, before), (before, blocks.sizes)))
    return [assignments.parts(rows, half) for rows, _, half in parts if len(rows)]


def _run_in_place(assignments: Assignments, gatherer: Gatherer, _: Bytes) -> int:
    gatherer.run(assignments)
    return int(assignments.nbytes(WRITE).sum())


def _nested(assignments: Assignments) -> Assignments:
    """The same assignments as rows whose target addresses rise from each element to the next."""
    done = []
    while len(assignments):
        assignments = assignments.with_blocks(merge_axes(sort_axes(assignments.blocks, WRITE)))
        shape, strides = assignments.blocks.shape, assignments.blocks.strides[:, WRITE]
        rises = ((shape == 1) | (strides >= reach(shape, strides, assignments.widths(WRITE))[:, 1:])).all(axis=1)
        done.append(assignments[rises])
        assignments = assignments[~rises]
        assignments = assignments.parts(*limit_axes(assignments.blocks, max(1, assignments.blocks.axes - 1)))
    return Assignments.concatenate(done)


def _target_runs(assignments: Assignments) -> Ints:
    """The elements of each row that are adjacent in its target."""
    blocks = assignments.blocks
    return run_lengths(
        Blocks(blocks.shape, blocks.offset, blocks.strides // assignments.widths(WRITE)[:, None, None]), WRITE
    )


def _wants_tiles(assignments: Assignments, width: int, capacity: int) -> Bools:
    """The rows that are transposed along an axis that outgrows a window, and still have long runs in the target."""
    shape, strides = assignments.blocks.shape, assignments.blocks.strides
    largest = np.maximum.accumulate(strides[:, READ, ::-1], axis=1)[:, ::-1]
    transposed = (shape > 1) & (strides[:, READ] < largest)
    wide = reach(shape, strides[:, WRITE], assignments.widths(WRITE))[:, :-1] > width
    return (transposed & wide).any(axis=1) & (
        _target_runs(assignments) * assignments.widths(WRITE) >= math.isqrt(capacity) // 2
    )


class _Windows:
    """Window n is the nth `width` bytes of each file. `file` has the file of each assignment, counted from 0."""

    def __init__(self, assignments: Assignments, file: Ints, target: AddressSpace, files: int, width: int) -> None:
        self._assignments, self._file, self._target, self._width = assignments, file, target, width
        start, last = assignments.blocks.offset[:, WRITE], assignments.blocks.last(WRITE)
        self._low, self._high = np.full(files, start.max()), np.zeros(files, np.int64)
        np.minimum.at(self._low, file, start)
        np.maximum.at(self._high, file, last + assignments.widths(WRITE))
        self._origin = self._low - self._low % min(width, PAGE)  # so that windows start where pages do
        self._first, self._last = ((at - self._origin[file]) // width for at in (start, last))

    def tasks(self) -> Iterator[Task]:
        return (partial(self._run, number) for number in range(int(self._last.max()) + 1))

    def _run(self, number: int, gatherer: Gatherer, memory: Bytes) -> int:
        inside = (self._first <= number) & (number <= self._last)
        assignments, files = self._assignments[inside], self._file[inside]
        if not len(assignments):
            return 0
        start = self._origin + number * self._width
        low, high = np.maximum(start, self._low), np.minimum(start + self._width, self._high)
        rows, _, blocks = cut(
            assignments.blocks, *(elements_below(assignments.blocks, WRITE, at[files]) for at in (low, high))
        )
        shift = np.arange(len(start)) * self._width - start  # from an address in each file to one in `memory`
        assignments = assignments.parts(rows, blocks).shifted(shift[files[rows]])
        written = np.bincount(files[rows], assignments.nbytes(WRITE), len(start)).astype(np.int64)
        views = {f: memory[shift[f] + low[f] : shift[f] + high[f]] for f in np.flatnonzero(written).tolist()}
        for file, view in views.items():
            if written[file] < len(view):  # the rest is padding, or is left to tiles
                view[:] = 0
        gatherer.fill(assignments, memory)
        for file, view in views.items():
            self._target.write(int(low[file]), view.data, aligned=True)
        return int(written.sum())


def _tile_shape(shape: list[int], strides: Ints, elements: int) -> list[int]:
    """Grows a tile along the innermost unfinished axis of whichever side has the shorter runs."""
    tile = [1] * len(shape)

    def growing(space: int) -> tuple[int, int]:
        run = 1
        for axis in np.argsort(strides[space], kind="stable").tolist():
            run *= tile[axis]
            if tile[axis] < shape[axis]:
                break
        return run, axis

    while tile != shape:
        _, axis = min(growing(WRITE), growing(READ))
        extent = min(shape[axis], 2 * tile[axis], elements // (math.prod(tile) // tile[axis]))
        if extent == tile[axis]:
            break
        tile[axis] = extent
    return tile


def _tiles(assignment: Assignments, target: AddressSpace, capacity: int) -> Iterator[Task]:
    shape, strides = assignment.blocks.shape[0], assignment.blocks.strides[0]
    tile = _tile_shape(shape.tolist(), strides, capacity // int(assignment.widths(WRITE)[0]))
    for corner in itertools.product(*(range(0, extent, step) for extent, step in zip(shape, tile, strict=True))):
        blocks = Blocks(
            np.minimum(tile, shape - corner)[None], assignment.blocks.offset + strides @ corner, strides[None]
        )
        yield partial(_run_tile, assignment.with_blocks(blocks), target)


def _run_tile(assignment: Assignments, target: AddressSpace, gatherer: Gatherer, memory: Bytes) -> int:
    blocks, size = assignment.blocks, int(assignment.widths(WRITE)[0])
    units, run = dense_strides(blocks.shape), int(_target_runs(assignment)[0])
    packed = Blocks(blocks.shape, blocks.offset.copy(), blocks.strides.copy())
    packed.offset[:, WRITE], packed.strides[:, WRITE] = 0, units * size
    gatherer.fill(assignment.with_blocks(packed), memory)
    outer = np.where(units >= run, blocks.shape, 1)
    _, starts = element_addresses(outer, blocks.offset[:, WRITE], blocks.strides[:, WRITE])
    view, length = memory.data, run * size
    for index, start in enumerate(starts):
        target.write(int(start), view[index * length : (index + 1) * length])
    return len(starts) * length
