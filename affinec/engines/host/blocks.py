"""The host kernels that quantize, dequantize and find the maxima of blocks, and the records that they read.

A record has a run of elements and four axes that repeat it. The driver of the copy kernels runs these too.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.engines.host import rows
from affinec.engines.host.driver import KernelCode
from affinec.engines.host.floats import bits_type, four_bit_code, four_bit_value, rounded, rounded_single, widened
from affinec.engines.host.jit import F32, F64, I8, I32, Cpu, Value
from affinec.engines.table import READ, STORED_SCALE, WANTED_SCALE, WRITE, BlockCopies, BlockWork
from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import Ints
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.quant.scheme import Codes, Quotient

FIRST_BLOCK_KERNEL = 1 << 20
"""Block kernels are numbered from here, after all others."""

_AXES, _SPACES = 5, 4
_BEFORE, _AFTER = rows.REST + 1, rows.REST + 2
_ADDRESSES = rows.TOTAL + 1  # the first address in each space
_FIRST_AXIS = _ADDRESSES + _SPACES  # from the outermost to the run: an extent, and a stride in each space
_BYTES_AHEAD = 2048


class BlockKernel(NamedTuple):
    """Everything that a kernel's code depends on."""

    work: int
    read: int
    write: int
    rounding: int
    stored: int
    wanted: int
    quotient: int
    before: int  # whether there is such a factor
    after: int
    reads_in_a_row: int  # whether the run is whole bytes that follow one another
    writes_in_a_row: int
    in_one_block: int
    is_whole_block: int  # so that no other run can raise its maximum


_FLOATS = max(FLOAT_BITS) + 1
_KERNEL_RANGES = (len(BlockWork), _FLOATS, _FLOATS, _FLOATS, len(Codes), len(Codes), len(Quotient), *[2] * 6)


def _in_loop_order(copies: BlockCopies, work: BlockWork) -> BlockCopies:
    blocks = merge_axes(sort_axes(copies.blocks, READ)).widened(_AXES)
    run, touched = blocks.strides[:, :, -1], [READ, WRITE] if work == BlockWork.WRITE else [READ]
    dense = (run[:, touched] == copies.units[:, touched]).all(axis=1) & ~run[:, STORED_SCALE:].any(axis=1)
    # What is not dense is mostly transposed. It goes block by block, so that both sides stay in the cache.
    in_one_block = ~blocks.strides[:, STORED_SCALE:].any(axis=1) & (blocks.shape > 1)
    order = np.argsort((in_one_block.astype(np.int64) - (blocks.shape == 1)) * ~dense[:, None], axis=1, kind="stable")
    strides = np.take_along_axis(blocks.strides, order[:, None], axis=2)
    return replace(copies, blocks=Blocks(np.take_along_axis(blocks.shape, order, axis=1), blocks.offset, strides))


def block_records(copies: BlockCopies, work: BlockWork) -> tuple[Ints, Ints, Ints]:
    """The row of each record, its elements, and the records."""
    parents, copies, whole_bytes = _in_loop_order(copies, work).in_whole_bytes()
    blocks, packed = copies.blocks, copies.packed
    run = blocks.strides[:, :, -1]
    in_a_row = run[:, :2] == copies.units
    starts_a_byte = (blocks.offset[:, READ] | np.bitwise_or.reduce(blocks.strides[:, READ, :-1], axis=1)) % 2 == 0
    in_a_row &= ~packed | np.column_stack([starts_a_byte, whole_bytes])
    in_one_block = ~run[:, STORED_SCALE:].any(axis=1)
    finds_maxima = work == BlockWork.MAXIMA
    kernel = (  # the fields of a `BlockKernel`
        *(int(work), *np.where(packed, DType.f32, copies.dtypes).T, copies.rounding),
        *(copies.stored, copies.wanted, copies.quotient, copies.before != 1, copies.after != 1),
        *(in_a_row[:, READ], in_a_row[:, WRITE] | finds_maxima, in_one_block),
        in_one_block & (blocks.shape[:, -1] == copies.block_size) & finds_maxima,
    )

    table = np.zeros((len(blocks), _FIRST_AXIS + _AXES * (1 + _SPACES)), np.int64)
    table[:, rows.KERNEL] = FIRST_BLOCK_KERNEL + np.ravel_multi_index(kernel, _KERNEL_RANGES)
    table[:, rows.READ_AT] = blocks.offset[:, READ] >> packed[:, READ]
    table[:, _BEFORE], table[:, _AFTER] = copies.before.view(np.int64), copies.after.view(np.int64)
    table[:, _ADDRESSES:_FIRST_AXIS] = blocks.offset
    axes = np.concatenate([blocks.shape[:, None], blocks.strides], axis=1)
    table[:, _FIRST_AXIS:] = axes.transpose(0, 2, 1).reshape(len(blocks), -1)
    return parents, blocks.sizes, table


def _largest_lane(vector: Value) -> Value:
    width = vector.lanes
    while width > 1:
        width //= 2
        vector = vector.at_least(
            vector.shuffled(vector, [(lane + width) % vector.lanes for lane in range(vector.lanes)])
        )
    return vector.lane(0)


def _shift_to_half(address: Value) -> Value:
    """How far up in its byte a half byte is."""
    return ((address & 1) << 2).to("trunc", I8)


class _BlockWriter:
    """Writes the loops of one kernel."""

    def __init__(self, code: KernelCode, kernel: BlockKernel) -> None:
        self.code, self.kernel = code, kernel
        self.read, self.write, self.rounding = DType(kernel.read), DType(kernel.write), DType(kernel.rounding)
        self.stored, self.wanted = Codes(kernel.stored), Codes(kernel.wanted)
        self.dense = kernel.reads_in_a_row and kernel.writes_in_a_row and kernel.in_one_block
        record = code.record
        axes = [
            [record[_FIRST_AXIS + axis * (1 + _SPACES) + word] for word in range(1 + _SPACES)] for axis in range(_AXES)
        ]
        *self.outer, (self.count, *self.strides) = axes
        self.first = [record[_ADDRESSES + space] for space in range(_SPACES)]
        self.before, self.after = (record[word].to("bitcast", F64) for word in (_BEFORE, _AFTER))
        self._run_factors: dict[int, Value] = {}

    def emit(self, axis: int, at: list[Value]) -> None:
        """`at` has an address in each space."""
        if axis < len(self.outer):
            extent, *strides = self.outer[axis]
            for index in self.code.range(0, extent):
                self.emit(axis + 1, [address + index * stride for address, stride in zip(at, strides, strict=True)])
            return
        for space, codes in ((STORED_SCALE, self.stored), (WANTED_SCALE, self.wanted)):
            if codes and self.kernel.in_one_block:
                self._run_factors[space] = self._as_used(space, at[space].load(F32))
        if self.kernel.work == BlockWork.MAXIMA:
            self._maxima(at)
            return
        done, least = self.code.i64(0), 2 if self.wanted >= Codes.FP4 and self.kernel.writes_in_a_row else 1
        for lanes in (32, 16, least) if self.dense else (8, least):
            with self.code.loop(done, self.count - (lanes - 1)) as loop:
                self._store(at, loop.index, self._bits(at, loop.index, lanes))
                loop.advance(loop.index + lanes)
            done = loop.index

    def _as_used(self, space: int, factor: Value) -> Value:
        is_inverted = space == WANTED_SCALE and self.kernel.quotient == Quotient.BY_RECIPROCAL
        return factor.like(1.0) / factor if is_inverted else factor

    def _lanes(self, at: list[Value], space: int, index: Value, lanes: int) -> Iterator[Value]:
        first = at[space] + index * self.strides[space]
        return (first + self.strides[space] * lane for lane in range(lanes))

    def _factor(self, at: list[Value], space: int, index: Value, lanes: int) -> Value:
        if self.kernel.in_one_block:
            return self._run_factors[space].spread(lanes)
        factors = [address.load(F32) for address in self._lanes(at, space, index, lanes)]
        return self._as_used(space, self.code.pack(factors))

    def _load(self, at: list[Value], index: Value, lanes: int) -> Value:
        """Elements as f32, or as f64 if they are that."""
        if self.stored >= Codes.FP4:
            if self.kernel.reads_in_a_row and lanes > 1:
                return four_bit_value((at[READ] + index >> 1).load(I8, lanes // 2).from_halves(), self.stored)
            halves = [(half >> 1).load(I8) >> _shift_to_half(half) for half in self._lanes(at, READ, index, lanes)]
            return four_bit_value(self.code.pack(halves) & 15, self.stored)
        element = bits_type(self.read)
        if self.kernel.reads_in_a_row:
            address = at[READ] + index * self.read.size
            for offset in range(0, lanes * self.read.size if lanes > 8 else 0, rows.LINE):
                (address + (offset + _BYTES_AHEAD)).prefetch()
            bits = address.load(element, lanes)
        else:
            bits = self.code.pack([address.load(element) for address in self._lanes(at, READ, index, lanes)])
        return widened(bits, self.read, DType.f64 if self.read == DType.f64 else DType.f32)

    def _values(self, at: list[Value], index: Value, lanes: int) -> Value:
        """Elements as f32, just before they are quantized."""
        value, wide = self._load(at, index, lanes), DType.f64 if self.read == DType.f64 else DType.f32
        if self.kernel.before:
            value *= (self.before if wide == DType.f64 else self.before.to("fptrunc", F32)).spread(lanes)
        if self.stored:
            value, wide = value.to("fptrunc", F32) if wide == DType.f64 else value, DType.f32
            value *= self._factor(at, STORED_SCALE, index, lanes)
        # Most weights are read in the very dtype that they are rounded to.
        if self.rounding == wide or (self.rounding == self.read and not self.kernel.before and not self.stored):
            return value
        return widened(rounded(value, wide, self.rounding), self.rounding, DType.f32)

    def _quotient(self, value: Value, factor: Value) -> Value:
        if self.kernel.quotient == Quotient.BY_RECIPROCAL:
            return value * factor
        value /= factor
        if self.kernel.quotient == Quotient.ROUNDED:
            value = rounded_single(value, self.rounding)
        return value + 0.0 if self.wanted == Codes.FP4 else value  # the sum makes a zero positive

    def _bits(self, at: list[Value], index: Value, lanes: int) -> Value:
        """What is to be written."""
        value, wide = self._values(at, index, lanes), DType.f32
        if self.wanted:
            value = self._quotient(value, self._factor(at, WANTED_SCALE, index, lanes))
            if self.wanted >= Codes.FP4:
                return four_bit_code(value, self.wanted)
            if self.write != DType.f8e4m3 or self.kernel.after:
                value = rounded_single(value, DType.f8e4m3)
        if self.write == DType.f64:
            value, wide = value.to("fpext", F64), DType.f64
        if self.kernel.after:
            value *= (self.after if wide == DType.f64 else self.after.to("fptrunc", F32)).spread(lanes)
        return rounded(value, wide, self.write)

    def _store(self, at: list[Value], index: Value, bits: Value) -> None:
        packs = self.wanted >= Codes.FP4
        if self.kernel.writes_in_a_row and packs:
            (at[WRITE] + index >> 1).store(bits.as_halves())
        elif self.kernel.writes_in_a_row:
            (at[WRITE] + index * self.write.size).store(bits)
        else:
            for lane, address in enumerate(self._lanes(at, WRITE, index, bits.lanes)):
                if packs:  # another thread may write the other half of the byte
                    shift = _shift_to_half(address)
                    (address >> 1).update("and", shift.like(0xF0) >> shift)
                    (address >> 1).update("or", bits.lane(lane) << shift)
                else:
                    address.store(bits.lane(lane))

    def _maxima(self, at: list[Value]) -> None:
        code = self.code

        def magnitudes(index: Value, lanes: int) -> Value:
            return self._values(at, index, lanes).to("bitcast", I32) & 0x7FFFFFFF

        if not self.kernel.in_one_block:
            for index in code.range(0, self.count):
                self._raise(at[WANTED_SCALE] + index * self.strides[WANTED_SCALE], magnitudes(index, 1))
            return
        width = 16 if self.dense else 8
        with code.loop(0, self.count - (width - 1), code.i32(0).spread(width)) as vectors:
            vectors.advance(vectors.index + width, vectors.state[0].at_least(magnitudes(vectors.index, width)))
        with code.loop(vectors.index, self.count, _largest_lane(vectors.state[0])) as rest:
            rest.advance(rest.index + 1, rest.state[0].at_least(magnitudes(rest.index, 1)))
        if self.kernel.is_whole_block:
            at[WANTED_SCALE].store(rest.state[0])
        else:
            self._raise(at[WANTED_SCALE], rest.state[0])

    def _raise(self, address: Value, magnitude: Value) -> None:
        """Other threads may work on the same block. A maximum only grows, so most runs need no atomic operation."""
        with self.code.when(magnitude > address.load(I32)):
            address.update("max", magnitude)


def block_kernel(cpu: Cpu, number: int) -> KernelCode:
    code = KernelCode(cpu)
    writer = _BlockWriter(code, BlockKernel(*map(int, np.unravel_index(number - FIRST_BLOCK_KERNEL, _KERNEL_RANGES))))
    writer.emit(0, writer.first)
    return code
