"""Native kernels that find the bytes in which two arrays differ, and that add such differences to strided memory.

A *change* is a byte's position and its difference modulo 256. So the kernels know no dtype, and NaNs and signed zeros
need no care.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.engines.host.driver import WORD, Record
from affinec.engines.host.engine import native_function
from affinec.engines.host.jit import I8, I32, I64, Code, Cpu, Value
from affinec.engines.host.rows import LINE
from affinec.geometry.blocks import Blocks, merge_axes
from affinec.geometry.columns import Ints

Bytes = NDArray[np.uint8]

_BLOCK = 64 * LINE  # is compared before its changes are listed, which are then still in the first-level cache
_AHEAD = 32 * LINE

# A line that differs is noted as its position, a mask with a bit for each of its bytes that does, and its differences.
_MASK, _DIFFERENCES, _ENTRY = WORD, LINE, 2 * LINE

# The bit of each element's last byte in such a mask, by the element's width.
_LAST_BYTES = {1: 0xFFFFFFFFFFFFFFFF, 2: 0xAAAAAAAAAAAAAAAA, 4: 0x8888888888888888, 8: 0x8080808080808080}

# The words of a row of `Patcher`. An extent and a stride follow for each inner axis, the innermost first.
_SHIFT, _ADDRESS, _INNER_AXES, _OUTER_STRIDE, _FIRST_AXIS = range(5)


class Changes(NamedTuple):
    positions: NDArray[np.integer]  # ascending
    differences: Bytes  # the new byte less the old one


class Found(NamedTuple):
    elements: int  # that changed
    changes: Changes | None  # None if they were too many


class _ScanCode(Code):
    """`scan(runs, runs_end, old, last_bytes, limit, slope, positions, differences, counts)`.

    It compares the runs, laid end to end, with `old`, and makes that equal to them. A row of `runs` has an address, the
    bytes of a run, a count and a stride. `counts` has the changed bytes and elements so far. Changes are listed while
    the elements stay within `limit + position * slope / 256`, and after that the count of bytes is -1.

    It touches no byte beyond the runs' length in `old`: another thread may be working on those.
    """

    def __init__(self, cpu: Cpu) -> None:
        super().__init__(cpu, 9)
        runs, runs_end, self._old, self._last_bytes, self._limit, self._slope, *lists = self.arguments
        self._positions, self._differences, self._counts = lists
        self._entries, self._spare = self.scratch((_BLOCK // LINE + 2) * _ENTRY), self.scratch(LINE)
        self._new_tail, self._old_tail = self.scratch(LINE), self.scratch(LINE)
        with self.loop(runs, runs_end, self.i64(0)) as rows:
            address, nbytes, count, stride = (Record(rows.index)[word] for word in range(4))
            for index in self.range(0, count):
                run, position = address + index * stride, rows.state[0] + index * nbytes
                for start in self.range(0, nbytes, _BLOCK):
                    # The bytes after a run may not be read for long, so its last block fetches the next run instead.
                    ahead = (run + start + _BLOCK).where(start + _BLOCK >= nbytes, run + stride)
                    self._block(run + start, ahead, position + start, (nbytes - start).at_most(_BLOCK))
            rows.advance(rows.index + 4 * WORD, rows.state[0] + count * nbytes)

    def _line(self, new_at: Value, old_at: Value, position: Value, entry: Value) -> Value:
        """Returns the next free entry. It has no branch, and dirties no line that is as it was."""
        new, old = new_at.load(I8, LINE), old_at.load(I8, LINE)
        mask = new.equals(old).as_bits() ^ -1
        entry.store(position)
        (entry + _MASK).store(mask)
        (entry + _DIFFERENCES).store(new - old)
        old_at.where(mask.equals(0), self._spare).store(new)
        return (entry + _ENTRY).where(mask.equals(0), entry)

    def _tail(self, new_at: Value, old_at: Value, nbytes: Value, position: Value, entry: Value) -> Value:
        """As `_line`, for fewer bytes. It compares copies of them, which zeros fill up to a line."""
        for copy in (self._new_tail, self._old_tail):
            copy.store(self.constant(I8, [0] * LINE))
        for byte in self.range(0, nbytes):
            (self._new_tail + byte).store(new := (new_at + byte).load(I8))
            (self._old_tail + byte).store((old_at + byte).load(I8))
            (old_at + byte).store(new)
        return self._line(self._new_tail, self._old_tail, position, entry)

    def _block(self, new: Value, ahead: Value, position: Value, nbytes: Value) -> None:
        """`ahead` is the address of the next block."""
        old, whole = self._old + position, nbytes & -LINE
        with self.loop(0, whole, self._entries) as lines:
            start = lines.index
            (ahead + start).prefetch()
            (old + start + _AHEAD).prefetch()
            lines.advance(start + LINE, self._line(new + start, old + start, position + start, lines.state[0]))
        with self.loop(whole, nbytes, lines.state[0]) as tail:  # once at most
            tail.advance(nbytes, self._tail(new + whole, old + whole, nbytes - whole, position + whole, tail.state[0]))

        listed, other_bytes = self._counts.load(), self._last_bytes ^ -1
        with self.loop(self._entries, tail.state[0], listed, (self._counts + WORD).load()) as totals:
            mask = (totals.index + _MASK).load()
            # The sum carries into the bit of an element's last byte if any of its other bytes differs.
            changed = (((mask & other_bytes) + other_bytes) | mask) & self._last_bytes
            totals.advance(totals.index + _ENTRY, totals.state[0] + mask.ones(), totals.state[1] + changed.ones())
        count, elements = totals.state
        gives_up = (listed < 0) | (elements > self._limit + ((position + nbytes) * self._slope >> 8))
        self._counts.store(count := count.where(gives_up, -1))
        (self._counts + WORD).store(elements)
        self._list(listed, count)

    def _list(self, start: Value, stop: Value) -> None:
        with self.loop(start, stop, self._entries, (self._entries + _MASK).load()) as loop:
            entry, mask = loop.state
            byte = mask.lowest_one()
            (self._positions + loop.index * 4).store((entry.load() + byte).to("trunc", I32))
            (self._differences + loop.index).store((entry + _DIFFERENCES + byte).load(I8))
            rest, following = mask & (mask - 1), entry + _ENTRY
            done = rest.equals(0)
            loop.advance(loop.index + 1, entry.where(done, following), rest.where(done, (following + _MASK).load()))


def _patch(cpu: Cpu) -> Code:
    """`patch(rows, row_bytes, count, ends, positions, differences)`. `ends` has where each row's changes end."""
    code = Code(cpu, 6)
    rows, row_bytes, count, ends, positions, differences = code.arguments
    with code.loop(0, count, code.i64(0)) as by_row:
        row, end = Record(rows + by_row.index * row_bytes), (ends + by_row.index * WORD).load()
        shift, origin, outer_stride = row[_SHIFT], row[_ADDRESS], row[_OUTER_STRIDE]
        axes = row.address + _FIRST_AXIS * WORD
        axes_end = axes + row[_INNER_AXES] * (2 * WORD)
        for change in code.range(by_row.state[0], end):
            with code.loop(axes, axes_end, (positions + change * WORD).load(I64) + shift, origin) as by_axis:
                (number, address), extent, stride = by_axis.state, by_axis.index.load(), (by_axis.index + WORD).load()
                outer = number // extent
                by_axis.advance(by_axis.index + 2 * WORD, outer, address + (number - outer * extent) * stride)
            address = by_axis.state[1] + by_axis.state[0] * outer_stride
            address.store(address.load(I8) + (differences + change).load(I8))
        by_row.advance(by_row.index + 1, end)
    return code


class ChangeFinder:
    """Compares up to `capacity` bytes at a time, which is below 2**32.

    It lists no changes where more than `most_changed` of the elements did, and gives up early if they start that way.
    """

    def __init__(self, capacity: int, most_changed: float) -> None:
        self._scan, self._most_changed = native_function(_ScanCode), most_changed
        self._positions, self._differences = np.empty(capacity, np.uint32), np.empty(capacity, np.uint8)
        self._counts = np.zeros(2, np.int64)
        self._outputs = [array.ctypes.data for array in (self._positions, self._differences, self._counts)]

    def update(self, runs: Ints, old: int, nbytes: int, width: int) -> Found:
        """Copies runs to the address `old`, and finds what that changes. They have `nbytes` of elements of `width`.

        A row of `runs` is an address, the bytes of a run, how many such runs there are, and their stride.
        """
        most, table = int(self._most_changed * nbytes / width), runs.ctypes.data
        head_start, slope = max(most // 16, min(most, _BLOCK)), int(256 * self._most_changed / width)
        self._counts[:] = 0
        self._scan(table, table + runs.nbytes, old, _LAST_BYTES[width], head_start, slope, *self._outputs)
        count, elements = self._counts.tolist()
        if count < 0 or elements > most:
            return Found(elements, None)
        return Found(elements, Changes(self._positions[:count].copy(), self._differences[:count].copy()))


class Patcher:
    """Adds changes to strided blocks, in place."""

    def __init__(self, blocks: Blocks, widths: Ints, shift: Ints) -> None:
        """`blocks` have addresses in their one space. A position plus `shift` numbers a byte of its block."""
        self._patch = native_function(_patch)
        ones = np.ones((len(blocks), 1, 1), np.int64)
        shape, strides = np.column_stack([blocks.shape, widths]), np.concatenate([blocks.strides, ones], axis=2)
        of_bytes = merge_axes(Blocks(shape, blocks.offset, strides))
        axes = np.stack([of_bytes.shape, of_bytes.strides[:, 0]], axis=2)[:, ::-1]
        inner = ((axes[:, :, 0] > 1) * np.arange(of_bytes.axes)).max(axis=1)
        outer_stride = axes[np.arange(len(axes)), inner, 1]
        columns = shift, of_bytes.offset[:, 0], inner, outer_stride, axes.reshape(len(axes), 2 * of_bytes.axes)
        self._rows = np.ascontiguousarray(np.column_stack(columns))

    def apply(self, first: int, stops: Ints, changes: Changes) -> None:
        """The blocks from number `first` on take the positions below each of `stops`, which ascend."""
        positions = np.ascontiguousarray(changes.positions, np.int64)
        ends, rows = positions.searchsorted(stops), self._rows[first:]
        addresses = (array.ctypes.data for array in (ends, positions, changes.differences))
        self._patch(rows.ctypes.data, self._rows.shape[1] * WORD, len(stops), *addresses)
