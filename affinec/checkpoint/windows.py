"""Cuts the moves into jobs that fit in memory, and runs each: it reads, copies and writes.

A *window* is a range of bytes of each of a few files. It is filled in memory and written with one call a file. Files
are filled side by side because the ranks of a target tend to need the same part of the source at the same time.

A window of a large transposed piece would need a few bytes of every row of its source. Such a piece is cut into
*tiles* instead, whose runs are long on both sides.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from affinec.checkpoint.gather import Gatherer
from affinec.checkpoint.inputs import Memory
from affinec.checkpoint.moves import SOURCE, TARGET, Moves, run_starts, spans
from affinec.checkpoint.system import PAGE
from affinec.checkpoint.workers import Job
from affinec.checkpoint.writer import FileWriter
from affinec.geometry.blocks import Blocks, cut, dense_strides, limit_axes, merge_axes, run_lengths, sort_axes
from affinec.geometry.columns import Bools, Ints, ints


def stages(moves: Moves, files: Sequence[FileWriter], capacity: int) -> Iterator[Iterator[Job]]:
    """The jobs for moves whose tags index `files`. Each stage must end, and settle, before the next.

    Between the first and the last byte that the moves write in a file, no other moves may write.
    """
    moves = _nested(moves)
    width = capacity // len(files)
    width -= width % (PAGE if width >= PAGE else 8)
    tiled = _wants_tiles(moves, width, capacity)
    if not tiled.all():
        yield _Windows(moves[~tiled], files, width).jobs()
    if tiled.any():  # second, because a window also writes the bytes between its moves
        yield (job for row in np.flatnonzero(tiled) for job in _tiles(moves[row : row + 1], files, capacity))


def _nested(moves: Moves) -> Moves:
    """The same moves as rows whose target addresses rise from each element to the next."""
    done = []
    while len(moves):
        moves = moves.with_blocks(merge_axes(sort_axes(moves.blocks, TARGET)))
        shape, strides = moves.blocks.shape, moves.blocks.strides[:, TARGET]
        rises = ((shape == 1) | (strides >= spans(shape, strides, moves.target_sizes)[:, 1:])).all(axis=1)
        done.append(moves[rises])
        moves = moves[~rises]
        moves = moves.parts(*limit_axes(moves.blocks, max(1, moves.blocks.axes - 1)))
    return Moves.concatenate(done)


def _target_runs(moves: Moves) -> Ints:
    """The elements of each row that are adjacent in its target."""
    blocks = moves.blocks
    return run_lengths(Blocks(blocks.shape, blocks.offset, blocks.strides // moves.target_sizes[:, None, None]), TARGET)


def _wants_tiles(moves: Moves, width: int, capacity: int) -> Bools:
    shape, strides = moves.blocks.shape, moves.blocks.strides
    largest = np.maximum.accumulate(strides[:, SOURCE, ::-1], axis=1)[:, ::-1]
    transposed = (shape > 1) & (strides[:, SOURCE] < largest)
    wide = spans(shape, strides[:, TARGET], moves.target_sizes)[:, :-1] > width
    return (transposed & wide).any(axis=1) & (_target_runs(moves) * moves.target_sizes >= math.isqrt(capacity) // 2)


def _elements_below(blocks: Blocks, address: Ints) -> Ints:
    """How many elements of each nested block have their target below an address."""
    rest = np.maximum(address - blocks.offset[:, TARGET], 0)
    count = np.zeros_like(rest)
    for axis in range(blocks.axes):
        extent, stride = blocks.shape[:, axis], blocks.strides[:, TARGET, axis]
        index = np.minimum(rest // np.maximum(stride, 1), extent - 1)
        count, rest = count * extent + index, rest - index * stride
    return count + (rest > 0)


class _Windows:
    def __init__(self, moves: Moves, files: Sequence[FileWriter], width: int) -> None:
        self._moves, self._files, self._width = moves, files, width
        start, last = moves.blocks.offset[:, TARGET], moves.blocks.last(TARGET)
        self._low, self._high = np.full(len(files), start.max()), np.zeros(len(files), np.int64)
        np.minimum.at(self._low, moves.tag, start)
        np.maximum.at(self._high, moves.tag, last + moves.target_sizes)
        self._origin = self._low - self._low % min(width, PAGE)
        self._first, self._last = ((at - self._origin[moves.tag]) // width for at in (start, last))

    def jobs(self) -> Iterator[Job]:
        return (partial(self._run, number) for number in range(int(self._last.max()) + 1))

    def _run(self, number: int, gatherer: Gatherer, memory: Memory) -> int:
        moves = self._moves[(self._first <= number) & (number <= self._last)]
        if not len(moves):
            return 0
        start = self._origin + number * self._width
        low, high = np.maximum(start, self._low), np.minimum(start + self._width, self._high)
        rows, _, blocks = cut(moves.blocks, *(_elements_below(moves.blocks, at[moves.tag]) for at in (low, high)))
        place = np.arange(len(start)) * self._width - start
        moves = moves.parts(rows, blocks).shifted(place[moves.tag[rows]])
        written = np.bincount(moves.tag, moves.written, len(start)).astype(np.int64)
        views = {f: memory[place[f] + low[f] : place[f] + high[f]] for f in np.flatnonzero(written).tolist()}
        for file, view in views.items():
            if written[file] < len(view):
                view[:] = 0
        gatherer.fill(moves, memory)
        for file, view in views.items():
            self._files[file].stream(int(low[file]), view.data)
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
        _, axis = min(growing(TARGET), growing(SOURCE))
        extent = min(shape[axis], 2 * tile[axis], elements // (math.prod(tile) // tile[axis]))
        if extent == tile[axis]:
            break
        tile[axis] = extent
    return tile


def _tiles(move: Moves, files: Sequence[FileWriter], capacity: int) -> Iterator[Job]:
    shape, strides = move.blocks.shape[0], move.blocks.strides[0]
    tile = _tile_shape(shape.tolist(), strides, capacity // int(move.target_sizes[0]))
    for corner in itertools.product(*(range(0, extent, step) for extent, step in zip(shape, tile, strict=True))):
        blocks = Blocks(np.minimum(tile, shape - corner)[None], move.blocks.offset + strides @ corner, strides[None])
        yield partial(_run_tile, move.with_blocks(blocks), files[move.tag[0]])


def _run_tile(move: Moves, file: FileWriter, gatherer: Gatherer, memory: Memory) -> int:
    blocks, size = move.blocks, int(move.target_sizes[0])
    units, run = dense_strides(blocks.shape), int(_target_runs(move)[0])
    packed = Blocks(blocks.shape, ints([[0]]), units[:, None] * size)
    for space in range(SOURCE, blocks.spaces):
        packed = packed.with_space(blocks.offset[:, space], blocks.strides[:, space])
    gatherer.fill(move.with_blocks(packed), memory)
    outer = np.where(units >= run, blocks.shape, 1)
    _, starts = run_starts(outer, blocks.offset[:, TARGET], blocks.strides[:, TARGET])
    view, length = memory.data, run * size
    for index, start in enumerate(starts):
        file.write(int(start), view[index * length : (index + 1) * length])
    return len(starts) * length
