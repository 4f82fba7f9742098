"""Turns copies into the tables that runtime/tiles.cu describes. It needs no CUDA."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.cuda.accesses import DOUBLE_LANES, SINGLE_LANES, Accesses, WorkKind, copy_accesses, hash_accesses
from affinec.engines.table import (
    CHECKSUM_MIX,
    CHECKSUM_STEP,
    MERGE,
    READ,
    SCALE_RUN,
    WRITE,
    BlockWork,
    Copies,
    ScaleWork,
)
from affinec.errors import LimitError
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, bounds_of, ceildiv, expand, ints, order_by
from affinec.ir.dtypes import COPY_ONLY, FLOAT_BITS, DType
from affinec.quant.scheme import Codes, Quotient, Rule

THREADS = 256
COPY_ACCESSES, _HASH_ACCESSES = 4, 32  # a thread
_MOST_ACCESSES = 1 << 30  # a record; the kernel's indices must stay below 2**31
_MOST_TILES = (1 << 31) - 1  # a launch


def _struct(**names_by_type: str) -> np.dtype[Any]:
    return np.dtype([(name, code) for code, names in names_by_type.items() for name in names.split()])


_AXIS = _struct(uint64="read_stride write_stride", uint32="extent multiplier shift unused")
_COPY = _struct(
    uint64="read write",
    float64="factor",
    uint32="accesses first_axis terms row width times first_base unused_0 unused_1",
    uint8="kind axes read_type write_type",
)
BLOCK_AXIS = _struct(uint64="read write stored_scale wanted_scale", uint32="extent multiplier shift unused")
BLOCK_COPY = _struct(
    uint64="read write stored_scale wanted_scale read_step",
    float64="before after",
    uint32="accesses first_axis row width",
    uint8="axes work read_type write_type rounding stored wanted quotient",
)
NUMBERED_SCALE_RUN = np.dtype([("run", SCALE_RUN), ("accesses", np.int64), ("row", np.int64)])
_MERGE = np.dtype([("box", MERGE), ("accesses", np.int64), ("row", np.int64)])
_STEP = _struct(uint64="copies first_tiles count axes bases sums")

_CHOICES = BlockWork, ScaleWork, Codes, Rule, Quotient

DEFINES: dict[str, int] = {
    "THREADS": THREADS,
    "COPY_ACCESSES": COPY_ACCESSES,
    "HASH_ACCESSES": _HASH_ACCESSES,
    "SINGLE_LANES": SINGLE_LANES,
    "DOUBLE_LANES": DOUBLE_LANES,
    "AXIS_BYTES": _AXIS.itemsize,
    "COPY_BYTES": _COPY.itemsize,
    "BLOCK_AXIS_BYTES": BLOCK_AXIS.itemsize,
    "BLOCK_COPY_BYTES": BLOCK_COPY.itemsize,
    "SCALE_RUN_BYTES": NUMBERED_SCALE_RUN.itemsize,
    "MERGE_BYTES": _MERGE.itemsize,
    "STEP_BYTES": _STEP.itemsize,
    "HASH_STEP": CHECKSUM_STEP,
    "HASH_MIX_0": CHECKSUM_MIX[0],
    "HASH_MIX_1": CHECKSUM_MIX[1],
    "TYPE_SIZES": sum(dtype.size << 4 * dtype for dtype in DType if dtype not in COPY_ONLY),
    **{f"TYPE_{dtype.name.upper()}": dtype.value for dtype in FLOAT_BITS},
    "TYPE_U8": DType.u8.value,
    **{
        f"{prefix}_{each.name}": each.value
        for prefix, choices in zip(("BLOCK", "MAKE", "CODES", "RULE", "DIVIDE"), _CHOICES, strict=True)
        for each in choices
    },
    **{kind.name: kind.value for kind in WorkKind},
}
"""The macros that the kernel source is compiled with."""


@dataclass(frozen=True, eq=False)
class Tables:
    """The tables of some steps. A sum is one record for each term, and only its first has tiles."""

    copies: NDArray[Any]
    axes: NDArray[Any]
    first_tiles: NDArray[np.uint32]  # of each record, within its step
    bounds: Ints  # each step's records
    tiles: Ints  # of each step
    bases: Ints = field(default_factory=lambda: np.zeros((0, 2), np.int64))  # of the records that repeat

    def image(self) -> NDArray[np.uint8]:
        """The bytes to put on the device."""
        tables = self.copies, self.axes, self.bases.reshape(-1), self.first_tiles
        return np.concatenate([table.view(np.uint8) for table in tables])

    def arguments(self, image: int, sums: int = 0) -> NDArray[Any]:
        """The kernel's one argument for each step, given the addresses of the image and of the checksums."""
        steps = np.zeros(len(self.tiles), _STEP)
        steps["copies"] = image + self.bounds[:-1] * self.copies.itemsize
        steps["axes"] = image + self.copies.nbytes
        steps["bases"] = steps["axes"] + self.axes.nbytes
        steps["first_tiles"] = ints(steps["bases"]) + self.bases.nbytes + self.bounds[:-1] * 4
        steps["count"] = np.diff(self.bounds)
        steps["sums"] = sums
        return steps


def copy_tables(copies: Copies, bounds: Ints) -> Tables:
    """The tables for `run_copies`."""
    copies, bounds = copies[int(bounds[0]) : int(bounds[-1])].in_engine_types(), bounds - bounds[0]
    return _tables(copies, list(copy_accesses(copies)), bounds, THREADS * COPY_ACCESSES)


def hash_tables(copies: Copies) -> Tables:
    """The tables for `sum_hashes`, as one step."""
    copies = copies.in_engine_types(checksum=True)
    return _tables(copies, list(hash_accesses(copies)), ints([0, len(copies)]), THREADS * _HASH_ACCESSES)


def merge_tables(merges: NDArray[Any], bounds: Ints) -> Tables:
    """The tables for `run_merges`. An access is one element."""
    records = np.zeros(len(merges), _MERGE)
    records["box"], records["accesses"], records["row"] = merges, merges["rows"] * merges["columns"], range(len(merges))
    return in_tiles(records, np.zeros(0, _AXIS), bounds, THREADS * COPY_ACCESSES)


def within_records(blocks: Blocks, whole_rows: bool = False) -> tuple[Ints, Blocks]:
    """Halves the longest axis of each block until it fits one record. Returns each part's block, and the parts."""
    parent, may_cut = np.arange(len(blocks)), blocks.axes - whole_rows
    while (large := blocks.sizes > _MOST_ACCESSES).any():
        rows, second = expand(1 + large)
        parent, blocks = parent[rows], blocks[rows]
        cut = large[rows, None] & (np.arange(blocks.axes) == blocks.shape[:, :may_cut].argmax(axis=1)[:, None])
        start = cut * second[:, None] * (blocks.shape // 2)
        shape = np.where(cut & (second == 0)[:, None], blocks.shape // 2, blocks.shape - start)
        blocks = Blocks(shape, blocks.offset + (blocks.strides * start[:, None, :]).sum(axis=2), blocks.strides)
    return parent, blocks


def divisors(extent: Ints) -> tuple[Ints, Ints]:
    """A multiplier and a shift with which `((n * multiplier >> 32) + n) >> shift` is `n // extent` for n < 2**31."""
    shift = ints(np.frexp(extent - 1)[1])
    return (((1 << shift) - extent) << 32) // extent + 1, shift


def _records(copies: Copies, part: Accesses, first_axis: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """A record for each term of each block, and their axes."""
    parent, blocks = within_records(part.blocks, whole_rows=part.kind == WorkKind.TRANSPOSE)
    rows, terms = part.rows[parent, None], blocks.spaces - 1
    real = blocks.shape[:, ::-1] != 1
    records = np.zeros((len(blocks), terms), _COPY)
    records["read"], records["write"] = blocks.offset[:, 1:], blocks.offset[:, :1]
    records["read_type"], records["write_type"] = np.maximum(copies.dtypes[rows, READ], 0), copies.dtypes[rows, WRITE]
    records["factor"], records["row"] = copies.factor[rows], rows
    records["kind"], records["terms"], records["width"] = part.kind, terms, part.width[parent, None]
    records["accesses"][:, 0], records["times"] = blocks.sizes, 1
    records["axes"] = real.sum(axis=1, keepdims=True)
    flat = records.reshape(-1)
    flat["first_axis"] = first_axis + bounds_of(flat["axes"])[:-1]

    block, term, inwards = np.nonzero(real[:, None, :].repeat(terms, axis=1))
    axis = blocks.axes - 1 - inwards
    axes = np.zeros(len(block), _AXIS)
    axes["read_stride"], axes["write_stride"] = blocks.strides[block, 1 + term, axis], blocks.strides[block, 0, axis]
    axes["extent"] = blocks.shape[block, axis]
    axes["multiplier"], axes["shift"] = divisors(blocks.shape[block, axis])
    return flat, axes


def _tables(copies: Copies, parts: list[Accesses], bounds: Ints, tile: int) -> Tables:
    all_records, all_axes = [np.zeros(0, _COPY)], [np.zeros(0, _AXIS)]
    for part in parts:
        records, axes = _records(copies, part, sum(map(len, all_axes)))
        all_records.append(records)
        all_axes.append(axes)
    records, axes = np.concatenate(all_records), np.concatenate(all_axes)
    if not copies.repeats:
        return in_tiles(records, axes, bounds, tile)
    repeats = copies.repeats[records["row"]]
    records["times"], records["first_base"] = repeats.count, repeats.first
    first_base = (repeats.bases[repeats.first] * (repeats.count > 1)[:, None]).view(np.uint64)
    records["read"] -= first_base[:, READ]  # the kernel adds it again, modulo 2**64
    records["write"] -= first_base[:, WRITE]
    return replace(in_tiles(records, axes, bounds, tile, repeats.count), bases=repeats.bases)


def in_tiles(records: NDArray[Any], axes: NDArray[Any], bounds: Ints, tile: int, times: Ints | int = 1) -> Tables:
    """Gives each record its tiles, of `tile` accesses, for all the times it runs. `bounds` has each step's rows."""
    order, own_tiles = order_by(records["row"]), ceildiv(ints(records["accesses"]), tile) * times
    records = records.take(order)
    record_bounds = ints(np.searchsorted(records["row"], bounds))
    before = bounds_of(own_tiles[order])
    tiles = np.diff(before[record_bounds])
    if tiles.max(initial=0) > _MOST_TILES:
        raise LimitError(f"one step needs {tiles.max():,} CUDA blocks, and a launch may have {_MOST_TILES:,}")
    first_tiles = before[:-1] - before[record_bounds[:-1]].repeat(np.diff(record_bounds))
    return Tables(records, axes, first_tiles.astype(np.uint32), record_bounds, tiles)
