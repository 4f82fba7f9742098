"""What a copy engine is given and what it must do. The host and CUDA engines give the same bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Bools, Ints, bounds_of, ints
from affinec.ir.dtypes import COPY_ONLY, SIZES, DType

READ, WRITE = 0, 1
"""The two spaces of a copy."""

STORED_SCALE, WANTED_SCALE = 2, 3
"""The further spaces of a block copy: where the f32 scale of each element's block is."""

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
    """Copies that quantize or dequantize. They are as `Copies`, with at most five axes and aligned scales.

    Each step but the first and the last is in f32, and each rounding is to nearest even:

        x = read * before                   in f64 if it reads f64
        x = x * stored scale                if it dequantizes
        x = rounding(x)
        x = f8e4m3(x * (1 / wanted scale))  if it quantizes
        write(x * after)                    in f64 if it writes f64
    """

    blocks: Blocks  # spaces READ, WRITE, STORED_SCALE and WANTED_SCALE
    dtypes: Ints  # [row, READ or WRITE]
    before: NDArray[np.float64]
    dequantizes: Bools
    rounding: Ints  # a floating dtype no wider than f32
    quantizes: Bools
    after: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.blocks)

    def __getitem__(self, rows: Ints | slice) -> BlockCopies:
        return BlockCopies(*(getattr(self, column.name)[rows] for column in fields(self)))


class BlockWork(IntEnum):
    WRITE = 0
    MAXIMA = 1  # writes nothing, and raises each wanted scale to the largest magnitude of `rounding(x)`, or to a NaN
    CHECKSUM = 2  # for `Engine.checksums`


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


class Engine(Protocol):
    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        """Builds the tables for steps of `copies`: step i is the rows from `bounds[i]` to `bounds[i + 1]`.

        A step may be empty. No row of a step reads what another writes, and rows that write one place write the same
        bytes. `reread` marks the steps whose output is read again at once, as staging is, and so should stay in cache.
        """

    def bind_blocks(self, copies: BlockCopies, bounds: Ints, work: BlockWork) -> BoundCopies:
        """Like `bind`. The scales are read at each run."""

    def bind_merges(self, merges: NDArray[Any], bounds: Ints) -> BoundCopies:
        """Like `bind`, for `MERGE` records of fewer than 2**30 elements. The factors are read at each run."""

    def checksums(self, copies: Copies | BlockCopies) -> NDArray[np.uint64]:
        """For each row, the sum modulo 2**64 of a hash of each element that it would write. It writes nothing.

        Here the WRITE space holds no addresses but each element's flat index in its tensor, and no row is an addend
        or repeats. With `bits` the element as an unsigned integer, and all arithmetic modulo 2**64, the hash is

            x = bits + (index + 1) * CHECKSUM_STEP
            x = (x ^ x >> 30) * CHECKSUM_MIX[0]
            x = (x ^ x >> 27) * CHECKSUM_MIX[1]
            x ^ x >> 31
        """
