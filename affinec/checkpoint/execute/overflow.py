"""Refuses a cast that would turn a finite value into an infinity, or clip it, and notices a tensor that underflows.

The magnitude of a float grows with its bits, so two integer maxima clear nearly every copy. Only one that they do not
clear is decoded.
"""

import ctypes
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.table import READ, WRITE, BlockCopies, BoundCopies, Copies
from affinec.errors import TransferError, first_few
from affinec.geometry.columns import Ints
from affinec.ir.dtypes import FLOAT_BITS, LARGEST, OVERFLOWS_FROM, DType
from affinec.ir.layout import Tensor
from affinec.lower.gather import LoadCopier
from affinec.lower.spaces import Bytes

_MANY_ROWS = 16
"""More copies than this are first cleared together, with all the bytes between them."""

_DECODED_AT_ONCE = 1 << 15
_SAMPLE = 256  # so many elements show of nearly every tensor that it does not underflow


def _bits_of_largest(dtype: DType) -> int:
    exponent, mantissa = FLOAT_BITS[dtype]
    return 0x7E if dtype == DType.f8e4m3 else ((1 << exponent) - 1 << mantissa) - 1  # f8e4m3 has no infinity


def _decoded(bits: NDArray[Any], dtype: DType) -> NDArray[np.float64]:
    exponent_bits, mantissa_bits = FLOAT_BITS[dtype]
    magnitude = (bits & (1 << 8 * dtype.size - 1) - 1).astype(np.int64)
    exponent, mantissa = magnitude >> mantissa_bits, magnitude & (1 << mantissa_bits) - 1
    bias = (1 << exponent_bits - 1) - 1
    value = np.ldexp(mantissa + (exponent > 0) * 2.0**mantissa_bits, np.maximum(exponent, 1) - bias - mantissa_bits)
    special = np.where(mantissa == 0, np.inf, np.nan)
    value = np.where(magnitude > _bits_of_largest(dtype), special, value)
    return np.where(bits >> 8 * dtype.size - 1, -value, value)


def _value(bits: int, dtype: DType) -> float:
    with np.errstate(over="ignore"):
        return float(_decoded(np.array([bits], np.uint64), dtype)[0])


_LEAST_NORMAL = {dtype: _value(1 << mantissa, dtype) for dtype, (_, mantissa) in FLOAT_BITS.items()}
"""Below it, a value loses digits, and at last rounds to zero."""


def _view(address: int, shape: Sequence[int], strides: Sequence[int], size: int) -> NDArray[Any]:
    length = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)) + size
    return np.ndarray(shape, f"u{size}", memoryview((ctypes.c_char * length).from_address(address)), strides=strides)


def _peak(bits: NDArray[Any], dtype: DType) -> float:
    """The largest magnitude, or NaN if there is one."""
    positive, negative = int(bits.view(f"i{dtype.size}").max()), int(bits.max()) - (1 << 8 * dtype.size - 1)
    return _value(max(positive, negative), dtype)


def _cleared_together(copies: Copies, read: DType, write: DType) -> bool:
    blocks = copies.blocks
    low, high = int(blocks.offset[:, READ].min()), int(blocks.last(READ).max())
    if copies.addend.any() or ((blocks.offset[:, READ] - low) % read.size).any():
        return False
    span = _view(low, [(high - low) // read.size + 1], [read.size], read.size)
    return _peak(span, read) * float(abs(copies.factor).max()) < OVERFLOWS_FROM[write]


def _views(copies: Copies, read: DType) -> Iterator[NDArray[Any]]:
    """The bits that each copy reads."""
    blocks = copies.blocks
    rows = zip(blocks.offset[:, READ].tolist(), blocks.shape.tolist(), blocks.strides[:, READ].tolist(), strict=True)
    return (_view(*row, read.size) for row in rows)


def _too_large(addends: Copies, read: DType, write: DType) -> float | None:
    """A value of one copy, or of one sum, that `write` cannot hold."""
    views, factor = list(_views(addends, read)), float(addends.factor[0])
    if sum(_peak(view, read) for view in views) * abs(factor) < OVERFLOWS_FROM[write]:
        return None
    for runs in np.nditer(views, ["external_loop", "buffered"], buffersize=_DECODED_AT_ONCE):
        with np.errstate(over="ignore", invalid="ignore"):
            values = _decoded(np.atleast_2d(np.asarray(runs)), read).sum(axis=0) * factor
        lost = (abs(values) >= OVERFLOWS_FROM[write]) & (np.isfinite(values) | (write == DType.f8e4m3))
        if lost.any():
            return float(values[lost][0])
    return None


class OverflowGuard(LoadCopier):
    """Looks at what each cast reads, and then lets `copier` run it. The key of a copy is its index in `tensors`."""

    def __init__(self, copier: LoadCopier, tensors: Sequence[Tensor], help: str) -> None:
        self._copier, self._tensors, self._help = copier, tensors, help
        self.reads_any_memory = copier.reads_any_memory
        self._large: set[int] = set()  # the keys of which a value has been seen that keeps its digits
        self._small: dict[int, DType] = {}  # those of which a smaller one but zero has, with the dtype written

    def allocate(self, nbytes: int) -> Bytes:
        return self._copier.allocate(nbytes)

    def run(self, keys: Ints, copies: Copies) -> None:
        self._check_casts(keys, copies)
        self._copier.run(keys, copies)

    def prepare(self, keys: Ints, copies: Copies, bounds: Ints) -> BoundCopies:
        self._check_casts(keys, copies)
        return self._copier.prepare(keys, copies, bounds)

    def _check_casts(self, keys: Ints, copies: Copies) -> None:
        for read, write in set(map(tuple, copies.dtypes.tolist())):
            if read != write:
                rows = (copies.dtypes[:, READ] == read) & (copies.dtypes[:, WRITE] == write)
                self._check(keys[rows], copies[rows], DType(read), DType(write))
                self._watch_underflow(keys[rows], copies[rows], DType(read), DType(write))

    def run_blocks(self, copies: BlockCopies) -> None:
        self._copier.run_blocks(copies)

    def underflows(self) -> str:
        """A warning about the tensors of which all that was cast is too small, or nothing."""
        if not (keys := sorted(self._small.keys() - self._large)):
            return ""
        names, write = first_few([f"`{self._tensors[key].name}`" for key in keys], 4), self._small[keys[0]]
        limit = f"below {_LEAST_NORMAL[write]:.2g}, where {write} rounds to fewer digits or to zero"
        return f"all values of {names} are {limit}; {self._help}"

    def _watch_underflow(self, keys: Ints, copies: Copies, read: DType, write: DType) -> None:
        if _LEAST_NORMAL[write] <= _LEAST_NORMAL[read]:
            return
        for key in set(keys.tolist()) - self._large:
            mine = copies[keys == key]
            for view, factor in zip(_views(mine, read), abs(mine.factor).tolist(), strict=True):
                if (peak := _peak(view.flat[:_SAMPLE], read) * factor) < _LEAST_NORMAL[write]:
                    peak = _peak(view, read) * factor
                if not peak < _LEAST_NORMAL[write]:  # or it is NaN
                    self._large.add(key)
                    break
                if peak:
                    self._small[key] = write

    def _check(self, keys: Ints, copies: Copies, read: DType, write: DType) -> None:
        if LARGEST[read] <= LARGEST[write] and (copies.factor == 1).all() and not copies.addend.any():
            return
        if len(copies) > _MANY_ROWS and _cleared_together(copies, read, write):
            return
        for first, stop in pairwise([*np.flatnonzero(~copies.addend).tolist(), len(copies)]):
            if (value := _too_large(copies[first:stop], read, write)) is not None:
                name = self._tensors[keys[first]].name
                message = f"`{name}` has the value {value:g}, and {write} ends at {LARGEST[write]:g}"
                raise TransferError(message, help=self._help)
