"""What a copy engine is given and what it must do. The host and CUDA engines give the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from affinec.geometry.blocks import Blocks, narrow
from affinec.geometry.columns import Bools, Ints, bounds_of, ints
from affinec.ir.dtypes import COPY_ONLY, SIZES, DType
from affinec.quant.scheme import Codes

READ, WRITE = 0, 1
"""The two spaces of a copy."""

STORED_SCALE, WANTED_SCALE = 2, 3
"""The further spaces of a block copy: where the f32 *factor* of each element's block is. `SCALE_RUN` makes those."""

ZERO = -1
"""As the dtype that is read: the row reads nothing and writes zero bytes."""

CHECKSUM_STEP = 0x9E3779B97F4A7C15
CHECKSUM_MIX = (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)

_INTEGERS = {1: DType.u8, 2: DType.i16, 4: DType.i32, 8: DType.i64, 16: DType.i64}
_ENGINE_TYPES = ints([*(_INTEGERS[dtype.size] if dtype in COPY_ONLY else dtype for dtype in DType), ZERO])
"""By code. ZERO, being -1, finds itself at the end."""


@dataclass(frozen=True, eq=False)
class Repeats:
    """Runs row i of some copies `count[i]` times: the same copy for many tensors.

    The row's own offsets are those of the first time. Time n is further on by `bases[first + n] - bases[first]`.
    """

    count: Ints
    first: Ints
    bases: Ints  # [any, READ or WRITE], in bytes. Many rows share them

    @staticmethod
    def once(rows: int) -> Repeats:
        return Repeats(np.ones(rows, np.int64), np.zeros(rows, np.int64), np.zeros((1, 2), np.int64))

    @staticmethod
    def concatenate(parts: Sequence[Repeats]) -> Repeats:
        starts = bounds_of([len(part.bases) for part in parts])
        return Repeats(
            np.concatenate([part.count for part in parts]),
            np.concatenate([part.first + start for part, start in zip(parts, starts, strict=False)]),
            np.concatenate([part.bases for part in parts]),
        )

    def __getitem__(self, rows: Ints | Bools | slice) -> Repeats:
        return Repeats(self.count[rows], self.first[rows], self.bases)

    def low_bits(self, alignment: int) -> Ints:
        """By row and space: the bits below `alignment`, a power of two, that are set in some step between two times."""
        bits = np.zeros((len(self.count), 2), np.int64)
        for space, steps in enumerate(np.diff(self.bases, axis=0).T):
            anywhere = int(np.bitwise_or.reduce(steps)) % alignment
            for bit in (1 << n for n in range(anywhere.bit_length()) if anywhere >> n & 1):
                before = bounds_of(steps & bit)
                bits[:, space] |= bit * (before[self.first + self.count - 1] > before[self.first])
        return bits


@dataclass(frozen=True, eq=False)
class Copies:
    """Strided copies at real addresses.

    Shapes count elements and are never empty; offsets and strides count bytes, and no stride is negative. Axes may
    be any in number, in any order and unmerged. Addresses need not be aligned, not even to their element.

    A row with equal dtypes, a factor of 1 and no addends copies bits. Any other row, whose dtypes are floating, reads
    its element as f32 (f64 if either dtype is f64), adds the addends in row order, multiplies by the factor rounded
    to that type, and rounds once, to nearest even. f8e4m3 saturates, infinities too. A NaN is written as the
    positive pattern with all other bits set. Such a row may read the very elements that it writes, unless it repeats.
    """

    blocks: Blocks  # spaces READ and WRITE
    dtypes: Ints  # [row, space], DType codes
    factor: NDArray[np.float64]
    addend: Bools  # the row is added to the row before, and differs from it only in its READ offset and strides
    repeats: Repeats | None = None  # None if every row runs once. A sum always does

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Ints | Bools | slice) -> Copies:
        repeats = None if self.repeats is None else self.repeats[rows]
        return Copies(self.blocks[rows], self.dtypes[rows], self.factor[rows], self.addend[rows], repeats)

    def in_engine_types(self, checksum: bool = False) -> Copies:
        """The same rows with integers for the dtypes that are only copied. An element of 16 bytes becomes two."""
        if not len(self) or self.dtypes.max() < min(COPY_ONLY):
            return self
        words, blocks = np.maximum(SIZES[self.dtypes[:, WRITE]] // 8, 1), self.blocks
        strides = np.concatenate([blocks.strides, np.full((len(self), 2, 1), 8)], axis=2)
        blocks = Blocks(np.column_stack([blocks.shape, words]), blocks.offset.copy(), strides)
        if checksum:  # the indices then count words
            blocks.offset[:, WRITE] *= words
            blocks.strides[:, WRITE] *= words[:, None]
            blocks.strides[:, WRITE, -1] = 1
        return replace(self, blocks=blocks, dtypes=_ENGINE_TYPES[self.dtypes])

    @staticmethod
    def of(blocks: Blocks, read: Ints | int, write: Ints | int, factor: NDArray[np.float64] | float = 1.0) -> Copies:
        """Rows with no addends."""
        dtypes = np.empty((len(blocks), 2), dtype=np.int64)
        dtypes[:, READ], dtypes[:, WRITE] = read, write
        return Copies(blocks, dtypes, np.full(len(blocks), factor, np.float64), np.zeros(len(blocks), dtype=bool))

    @staticmethod
    def concatenate(parts: Sequence[Copies]) -> Copies:
        if not parts:
            return Copies.of(Blocks.empty(2), 0, 0)
        repeats = None
        if any(part.repeats for part in parts):
            repeats = Repeats.concatenate([part.repeats or Repeats.once(len(part)) for part in parts])
        return Copies(
            Blocks.concatenate([part.blocks for part in parts]),
            np.concatenate([part.dtypes for part in parts]),
            np.concatenate([part.factor for part in parts]),
            np.concatenate([part.addend for part in parts]),
            repeats,
        )


@dataclass(frozen=True, eq=False)
class BlockCopies:
    """Copies that quantize or dequantize. They are as `Copies`, with at most five axes and aligned factors.

    A space that has 4-bit codes counts half bytes, with the low half first, and its dtype means nothing. So a row may
    be cut anywhere. Each step but the first and the last is in f32, and each rounding is to nearest even:

        x = read * before                   in f64 if it reads f64
        x = x * stored factor               if it has `stored` codes
        x = rounding(x)
        x = code(x / wanted factor)         if it has `wanted` codes, with the division as `quotient` says
        write(x * after)                    in f64 if it writes f64

    Codes saturate, and a NaN gets the highest positive one. An FP4 code of a true division is negative only if the
    quotient is below zero; that of a product by the reciprocal keeps the sign of a zero too.
    """

    blocks: Blocks  # spaces READ, WRITE, STORED_SCALE and WANTED_SCALE
    dtypes: Ints  # [row, READ or WRITE]
    before: NDArray[np.float64]
    stored: Ints  # `Codes`
    rounding: Ints  # a floating dtype no wider than f32
    wanted: Ints  # `Codes`
    quotient: Ints  # `Quotient`
    after: NDArray[np.float64]
    block_size: Ints  # the elements that share a wanted factor, if that is known

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Ints | slice) -> BlockCopies:
        return BlockCopies(*(getattr(self, column.name)[rows] for column in fields(self)))

    @staticmethod
    def for_maxima(blocks: Blocks, read: Ints | int, before: NDArray[np.float64] | float = 1.0) -> BlockCopies:
        """Rows that read plain values. `blocks` has two spaces: those, and their maxima."""
        none, single = np.zeros(len(blocks), np.int64), np.full(len(blocks), int(DType.f32))
        spaces = blocks.with_space(none, 0 * blocks.shape).only(0, 2, 2, 1)
        dtypes, ones = np.column_stack([none + read, single]), np.ones(len(blocks))
        return BlockCopies(spaces, dtypes, ones * before, none, single, none, none, ones, none)

    @property
    def packed(self) -> Bools:
        """[row, READ or WRITE]: whether that space counts half bytes."""
        return np.column_stack([self.stored, self.wanted]) >= Codes.FP4

    @property
    def units(self) -> Ints:
        """[row, READ or WRITE]: the stride of elements that follow one another."""
        return np.where(self.packed, 1, SIZES[self.dtypes])

    def in_whole_bytes(self) -> tuple[Ints, BlockCopies, Bools]:
        """Cuts the odd ends off the last axis, where that writes half bytes in a row.

        Returns the row of each part, the parts, and which of them write whole bytes along that axis, in one block.
        """
        blocks, extent = self.blocks, self.blocks.shape[:, -1]
        in_a_row = self.packed[:, WRITE] & (blocks.strides[:, WRITE, -1] == 1)
        in_a_row &= ~blocks.strides[:, STORED_SCALE:, -1].any(axis=1) & ~(blocks.strides[:, WRITE, :-1] % 2).any(axis=1)
        head = blocks.offset[:, WRITE] % 2 * in_a_row
        tail = (extent - head) % 2 * in_a_row
        extents = np.column_stack([head, extent - head - tail, tail])
        rows, part = np.nonzero(extents)
        start = (extents.cumsum(axis=1) - extents)[rows, part]
        parts = replace(self[rows], blocks=narrow(blocks[rows], blocks.axes - 1, start, extents[rows, part]))
        return rows, parts, in_a_row[rows] & (part == 1)


class BlockWork(IntEnum):
    WRITE = 0
    MAXIMA = 1  # writes nothing, and raises each wanted factor to the largest magnitude of `rounding(x)`, or to a NaN


class ScaleWork(IntEnum):
    GLOBAL = 0  # reads the largest magnitude of a matrix, and writes its global scale to `scales`
    BLOCKS = 1  # reads the largest magnitude of each block, and writes `scales` and `factors`
    STORED = 2  # reads stored scales, and writes `factors`


_SCALE_RUN_FIELDS = (
    *("work", "rule", "codes", "dtype", "scale_type", "count"),
    *("read", "scales", "factors", "global_scale"),
)
SCALE_RUN = np.dtype([(name, np.int64) for name in _SCALE_RUN_FIELDS])
"""The record that makes `count` scales or factors, which follow one another. The last four fields are addresses.

Scales have the `scale_type`, of which u8 is the exponent of an f32. All else is f32, and so is the arithmetic. With `m`
a block's largest magnitude, `M` its matrix's, `G` the global scale and `D` a rounding to the weight's `dtype`:

    rule       scale                                                   factor
    FP8        max(m, 1e-4) / 448, or that rounded up to a power of 2  the scale
    ABSMAX     D(m / 448), or D(m / 7.5) for INT4. Zero is D's eps     the scale
    QAT        max(m / 7, 1e-5)                                        the scale, before it is rounded to be stored
    EVEN       2 ** (floor(log2(m)) - E), doubled from 1.75 upwards    the scale
    FLOOR      2 ** (floor(log2(m)) - E)                               the scale, at least 2 ** -126
    RCEIL      m / the largest code, rounded up to a power of 2        the scale, and 1 in place of 2 ** -127
    NVFP4      e4m3(G * D(m / 6)). Zero is 1/8                         scale / G, with G = D(D(1 / M) * 2688)
    MODELOPT   e4m3(m / (6 * G)), at least 2 ** -9. Zero is 1          scale * G, with G = M / 2688

E is 2 for FP4 and 8 for FP8. A `G` that would be infinite or zero is 1. An infinity gives a NaN, but under FP8.
A stored scale is its own factor, but for `G`. host/scales.py has two more cases of EVEN, with their reasons.
"""

_MERGE_FIELDS = (
    *("rows", "columns", "rank"),
    *("read", "read_row", "read_column", "read_type", "write", "write_row", "write_column", "write_type"),
    *("left", "left_step", "right", "right_step", "scales", "row_gains", "column_gains"),
)
MERGE = np.dtype([(name, np.int64) for name in _MERGE_FIELDS])
"""The record that merges low-rank factors into a box of a matrix. Its addresses and strides count bytes.

The factors are aligned f32, with `left_step` and `right_step` from one k to the next. Scales and gains are f64. Then

    x = read[i, j]                                        in f64
    x = fma(scales[k] * left[k, i], right[k, j], x)       for each k below `rank`, in order
    write[i, j] = f32(x * row_gains[i] * column_gains[j]) rounded to `write_type`, as a copy rounds

An element's bits thus depend on nothing but its own numbers, which no library's matmul promises. A sum in f32 would
lose the last places wherever the terms nearly cancel. A record may write the very elements that it reads.
"""


class BoundCopies(Protocol):
    @property
    def nbytes(self) -> int:
        """The memory of its tables."""

    def run(self, step: int) -> None:
        """Runs the rows of one step, in any order. It builds no table and allocates nothing."""


class BoundInTurn:
    """Tables with the same steps, which run one after the other."""

    def __init__(self, parts: list[BoundCopies]) -> None:
        self.parts = parts

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def run(self, step: int) -> None:
        for part in self.parts:
            part.run(step)


class Engine(Protocol):
    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        """Builds the tables for steps of `copies`: step i is the rows from `bounds[i]` to `bounds[i + 1]`.

        A step may be empty. No row of a step reads what another writes, and rows that write one place write the same
        bytes. `reread` marks the steps whose output is read again at once, as staging is, and so should stay in cache.
        """

    def bind_blocks(self, copies: BlockCopies, bounds: Ints, work: BlockWork) -> BoundCopies:
        """Like `bind`. The factors are read at each run."""

    def bind_merges(self, merges: NDArray[Any], bounds: Ints) -> BoundCopies:
        """Like `bind`, for `MERGE` records of fewer than 2**30 elements. The factors are read at each run."""

    def bind_scales(self, runs: NDArray[Any], bounds: Ints) -> BoundCopies:
        """Like `bind`, for `SCALE_RUN` records of fewer than 2**30 scales. One may write the factors that it reads."""

    def checksums(self, copies: Copies) -> NDArray[np.uint64]:
        """For each row, the sum modulo 2**64 of a hash of each element that it would write. It writes nothing.

        Here the WRITE space holds no addresses but each element's flat index in its tensor, and no row is an addend
        or repeats. With `bits` the element as an unsigned integer, and all arithmetic modulo 2**64, the hash is

            x = bits + (index + 1) * CHECKSUM_STEP
            x = (x ^ x >> 30) * CHECKSUM_MIX[0]
            x = (x ^ x >> 27) * CHECKSUM_MIX[1]
            x ^ x >> 31
        """
