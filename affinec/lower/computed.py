"""The address space of computed members: the components of quantized tensors, and dequantized values.

They are nowhere in the source. Their members get addresses that no memory has, so messages, windows and checksums cut
them like any others. Only when a copy is about to reach an engine is its address turned back: for values into the real
source, the place in the tensor and the factor of each block; for the other components into the table of scales.

A member of shape (3, 4) gets the strides (8, 1). The gaps keep axes from being merged, so each digit of an address
stays the index along one axis.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.engines.table import READ, WRITE, BlockCopies
from affinec.geometry.blocks import Blocks, dense_strides, merge_axes
from affinec.geometry.columns import Bools, Ints, bounds_of, distinct, ints
from affinec.geometry.meter import Meter
from affinec.ir.dtypes import SIZES, DType, holds
from affinec.ir.layout import LOCAL, LOGICAL
from affinec.ir.plan import Plan
from affinec.lower.assignments import Assignments
from affinec.lower.scale_table import COLUMN_OF, ScaleTable
from affinec.lower.spaces import COMPUTED, NO_SHARD, AddressSpace
from affinec.plan.grid import Grid, by_tile_axes
from affinec.plan.readings import Cover, Reading, Readings
from affinec.quant.scheme import Codes, Component

_IN_TENSOR, _IN_WORD = 2, 3
"""The further spaces of a *real read*: each element's place in its tensor, and in the packed word that is read."""

_STORED, _WANTED = 0, 1  # the two sides of a reading
_UNIT = 8  # of the computed strides: the widest element
_MANY_PIECES = 1 << 26


class _ComputedMembers(NamedTuple):
    start: Ints  # the computed address of the first element, ascending
    units: Ints  # [member, axis]: the computed strides
    blocks: Blocks  # spaces LOGICAL and LOCAL, as the plan has them
    shard: Ints
    tensor: Ints
    reading: Ints


class ComputedSpace:
    """For one reader: a process of a transfer, or a conversion. Its owner fills a `ScaleTable` before each use."""

    def __init__(self, plan: Plan, readings: Readings) -> None:
        self._first_reading = ints([readings.first.get(tensor.name, -1) for tensor in plan.tensors])
        self._component = ints(
            [COLUMN_OF[t.derived.component if t.derived else Component.VALUES] for t in plan.tensors]
        )
        self._widths = ints([tensor.dtype.size if tensor.dtype is not None else 0 for tensor in plan.tensors])
        # The others are by reading.
        every = readings.numbered
        self.is_gathered = np.array([bool(reading.words.gathered) for reading in every], dtype=bool)
        self._read, self._step = ints([each.dtype for each in every]), ints([each.words.step for each in every])
        self._base = ints([reading.use.part.base for reading in every])
        self._before = np.where(self.is_gathered, 1.0, [float(1 / reading.use.part.scale) for reading in every])
        self._rounding = ints(list(map(_rounding, every)))
        self._codes = ints([(_codes(reading.stored), _codes(reading.wanted)) for reading in every])
        self._quotient = ints([each.wanted.quantization.scheme.quotient if each.wanted else 0 for each in every])
        self.forget_members()

    def forget_members(self) -> None:
        self._end: int = COMPUTED
        self._members = _ComputedMembers(ints([]), np.ones((0, 1), np.int64), Blocks.empty(2), *[ints([])] * 3)

    def address(self, blocks: Blocks, shard: Ints, tensor: Ints, use: Ints) -> tuple[Ints, Ints]:
        """The offsets and strides, in bytes, that some computed members get in place of their LOCAL ones."""
        # The strides are in the order of the real ones, so that the executor can tell what is transposed.
        order = np.argsort(-blocks.strides[:, LOCAL], axis=1, kind="stable")
        digits = np.take_along_axis(_radix(blocks.shape), order, axis=1)
        units = np.empty_like(digits)
        np.put_along_axis(units, order, dense_strides(digits) * _UNIT, axis=1)
        bounds = self._end + bounds_of(digits.prod(axis=1) * _UNIT)
        self._end = int(bounds[-1])
        self._add(_ComputedMembers(bounds[:-1], units, blocks, shard, tensor, self._first_reading[tensor] + use))
        return bounds[:-1], units

    def _add(self, new: _ComputedMembers) -> None:
        both = self._members, new
        blocks = Blocks.concatenate([members.blocks for members in both])
        units = [np.pad(each.units, ((0, 0), (blocks.axes - each.blocks.axes, 0)), constant_values=1) for each in both]
        start, *rest = (np.concatenate(pair) for pair in zip(*((m.start, *m[3:]) for m in both), strict=True))
        self._members = _ComputedMembers(start, np.concatenate(units), blocks, *rest)

    def _member(self, address: Ints) -> Ints:
        return np.searchsorted(self._members.start, address, side="right") - 1

    def reads_values(self, address: Ints) -> Bools:
        """Whether an address is one of quantized or dequantized values."""
        values = address >= COMPUTED
        tensors = self._members.tensor[self._member(address[values])]
        values[values] = self._component[tensors] == COLUMN_OF[Component.VALUES]
        return values

    def as_planned(self, blocks: Blocks) -> tuple[Ints, Blocks]:
        """The member that each block reads, and the block with the spaces LOGICAL and LOCAL of that, and WRITE."""
        members, member = self._members, self._member(blocks.offset[:, READ])
        real, units = members.blocks[member], members.units[member, None]
        steps = np.column_stack([blocks.offset[:, READ] - members.start[member], blocks.strides[:, READ]])
        digits = steps[:, :, None] // units % _radix(real.shape)[:, None]  # [row, offset or axis, axis of the member]
        moved = np.einsum("rak,rsk->rsa", digits, real.strides)
        planned = Blocks(blocks.shape, real.offset + moved[:, :, 0], moved[:, :, 1:])
        return member, planned.with_space(blocks.offset[:, WRITE], blocks.strides[:, WRITE])

    def from_table(self, blocks: Blocks, table: ScaleTable) -> Blocks:
        """Blocks that read real memory or computed scales, as blocks that read real memory alone."""
        rows = np.flatnonzero(blocks.offset[:, READ] >= COMPUTED)
        member, planned = self.as_planned(blocks[rows])
        tensor, reading = self._members.tensor[member], self._members.reading[member]
        start, width = table.address + table.components[reading, self._component[tensor]], self._widths[tensor]
        blocks = Blocks(blocks.shape, blocks.offset.copy(), blocks.strides.copy())
        blocks.offset[rows, READ] = start + planned.offset[:, table.numbering] * width
        blocks.strides[rows, READ] = planned.strides[:, table.numbering] * width[:, None]
        return blocks

    def real_reads(self, blocks: Blocks, source: AddressSpace, table: ScaleTable) -> tuple[Ints, Ints, Blocks]:
        """Turns blocks that read computed values into real reads. Returns the row and the reading of each too."""
        member, blocks = self.as_planned(blocks)
        reading, blocks = self._members.reading[member], blocks.only(LOCAL, 2, LOGICAL)
        blocks.offset[:, READ] -= self._base[reading]

        def unpacking(rows: Ints, grid: Grid) -> tuple[Ints, Blocks]:
            words = blocks[rows]
            if grid.pack <= 1:
                return np.arange(len(rows)), words
            words.offset[:, WRITE] *= 2  # half bytes
            words.strides[:, WRITE] *= 2
            steps = np.column_stack([self._step[reading[rows]], np.ones((len(rows), 2), np.int64)])
            parents, elements = grid.as_elements(words, _IN_TENSOR, steps, _meter())
            return parents, merge_axes(elements)

        rows, elements = _by_grid(table.grids[reading, _WANTED], blocks.spaces, unpacking)
        parts, reads = self._in_memory(elements, reading[rows], self._members.shard[member[rows]], source, table)
        return rows[parts], reading[rows[parts]], reads

    def whole_reads(
        self, held: Iterable[tuple[int, Blocks, Ints | int]], source: AddressSpace, table: ScaleTable
    ) -> tuple[Ints, Blocks]:
        """Like `real_reads`, for elements of readings. Each is given by a reading's number, pieces and shards."""
        parts, owners = [Blocks.empty(2)], [np.zeros((0, 2), np.int64)]
        for number, pieces, shards in held:
            parts.append(pieces)
            owners.append(np.full((len(pieces), 2), number))
            owners[-1][:, 1] = shards
        blocks, (reading, shard) = Blocks.concatenate(parts).only(LOCAL, LOCAL, LOGICAL), np.vstack(owners).T
        blocks.offset[:, WRITE], blocks.strides[:, WRITE] = 0, 0
        rows, reads = self._in_memory(blocks, reading, shard, source, table)
        return reading[rows], reads

    def _in_memory(
        self, blocks: Blocks, reading: Ints, shard: Ints, source: AddressSpace, table: ScaleTable
    ) -> tuple[Ints, Blocks]:
        """From blocks whose READ space counts the elements of readings, to real reads. Returns the row of each too."""

        def by_words(rows: Ints, grid: Grid) -> tuple[Ints, Blocks]:
            parents, parts, pack = np.arange(len(rows)), blocks[rows], max(grid.pack, 1)
            if pack > 1:
                parents, parts, _ = grid._replace(block_rows=1, block_columns=pack).tiles(parts, _IN_TENSOR, _meter())
            parts = parts.with_space(parts.offset[:, READ] % pack, parts.strides[:, READ] % pack)
            parts.offset[:, READ] //= pack
            parts.strides[:, READ] //= pack
            return parents, parts

        rows, words = _by_grid(table.grids[reading, _STORED], blocks.spaces + 1, by_words)
        reading = reading[rows]
        gathered, widths = self.is_gathered[reading], SIZES[self._read[reading]]
        start = np.where(gathered, table.address + table.gathered[reading], self._base[reading])
        units = np.where(gathered, widths, 1)  # gathered words are in no shard, so their addresses are made here
        words.offset[:, READ] = start + words.offset[:, READ] * units
        words.strides[:, READ] *= units[:, None]
        parts, reads = source.resolve(words, READ, np.where(gathered, NO_SHARD, shard[rows]), widths)
        return rows[parts], reads

    def as_assignments(self, reading: Ints, blocks: Blocks, write: Ints, factor: NDArray[np.float64]) -> Assignments:
        """Real reads in the form that is loaded from files. The key of each is its reading."""
        return Assignments(
            blocks, np.column_stack([self._read[reading], write]), factor, np.ones_like(reading), reading
        )

    def maxima_copies(self, reading: Ints, blocks: Blocks, table: ScaleTable) -> BlockCopies:
        _, copies = self.block_copies(reading, blocks, table, np.full_like(reading, DType.f32), np.ones(len(reading)))
        return replace(copies, wanted=0 * copies.wanted)

    def block_copies(
        self, reading: Ints, blocks: Blocks, table: ScaleTable, write: Ints, factor: NDArray[np.float64]
    ) -> tuple[Ints, BlockCopies]:
        """Cuts real reads at the edges of their blocks. Returns the rows too."""
        packed = self._codes[reading, _STORED] >= Codes.FP4
        in_words, blocks = blocks.only(_IN_WORD), blocks.only(READ, WRITE, _IN_TENSOR)
        blocks.offset[packed, READ] = 2 * blocks.offset[packed, READ] + in_words.offset[packed, 0]
        blocks.strides[packed, READ] = 2 * blocks.strides[packed, READ] + in_words.strides[packed, 0]
        rows, blocks = np.arange(len(blocks)), merge_axes(blocks) if packed.any() else blocks
        for side in (_STORED, _WANTED):
            places = table.factors[reading[rows], side] + [table.address, 0, 0, 0]
            with_factors = partial(_with_factors, blocks, places)
            parts, blocks = _by_grid(table.grids[reading[rows], side], blocks.spaces + 1, with_factors)
            rows = rows[parts]
        reading = reading[rows]
        return rows, BlockCopies(
            blocks=blocks.only(READ, WRITE, _IN_TENSOR + 1, _IN_TENSOR + 2),
            dtypes=np.column_stack([self._read[reading], write[rows]]),
            before=self._before[reading],
            stored=self._codes[reading, _STORED],
            rounding=self._rounding[reading],
            wanted=self._codes[reading, _WANTED],
            quotient=self._quotient[reading],
            after=factor[rows],
            block_size=table.grids[reading, _WANTED, 2:4].prod(axis=1),
        )


def _codes(cover: Cover | None) -> Codes:
    return cover.quantization.scheme.codes if cover else Codes.NONE


def _rounding(reading: Reading) -> DType:
    """f32 stands for no rounding beyond that of the arithmetic."""
    dtype = reading.wanted.quantization.dtype if reading.wanted else DType.f32
    return DType.f32 if holds(dtype, DType.f32) else dtype


def _radix(shape: Ints) -> Ints:
    return np.where(shape > 1, 2 * shape, 1)


def _meter() -> Meter:
    return Meter(max_pieces=_MANY_PIECES, subject="quantizing")


def _by_grid(grids: Ints, spaces: int, cut: Callable[[Ints, Grid], tuple[Ints, Blocks]]) -> tuple[Ints, Blocks]:
    """Calls `cut` with the rows that have each grid, and joins its blocks. A grid of zeros stands for none."""
    numbers, examples = distinct(*grids.T)
    parents, parts = [ints([])], [Blocks.empty(spaces)]
    for number, example in enumerate(examples):
        rows = np.flatnonzero(numbers == number)
        parent, part = cut(rows, Grid(*grids[example].tolist()))
        parents.append(rows[parent])
        parts.append(part)
    return np.concatenate(parents), Blocks.concatenate(parts)


def _with_factors(blocks: Blocks, places: Ints, rows: Ints, grid: Grid) -> tuple[Ints, Blocks]:
    """Adds the space of each element's factor to some blocks, which is all zeros if there is no grid."""
    blocks = blocks[rows]
    if not grid.rows:
        return np.arange(len(blocks)), blocks.with_space(np.zeros(len(blocks), np.int64), np.zeros_like(blocks.shape))
    parents, tiles, corner = grid.tiles(blocks, _IN_TENSOR, _meter())
    origin, strides = places[rows[parents], 0], places[rows[parents], 1:]
    return parents, tiles.with_space(origin + (corner * strides).sum(axis=1), by_tile_axes(strides, 0 * strides))
