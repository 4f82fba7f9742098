"""Makes the tables that runtime/blocks.cu and runtime/scales.cu read. It needs no CUDA."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.cuda import tables
from affinec.engines.cuda.accesses import SINGLE_LANES, widest_access
from affinec.engines.table import READ, STORED_SCALE, WRITE, BlockCopies, BlockWork
from affinec.geometry.blocks import Blocks, merge_axes, sort_axes
from affinec.geometry.columns import Bools, Ints, bounds_of
from affinec.ir.dtypes import DType

_TILE = tables.THREADS * tables.COPY_ACCESSES


def _widths(copies: BlockCopies, whole_bytes: Bools, work: BlockWork) -> Ints:
    """The elements of an access: a vector where the run is contiguous, aligned and in one block; else a byte or one."""
    touched = [READ, WRITE] if work == BlockWork.WRITE else [READ]
    width = widest_access(copies.blocks.only(*touched), copies.units[:, touched], [SINGLE_LANES])
    width[copies.blocks.strides[:, STORED_SCALE:, -1].any(axis=1) | (copies.dtypes == DType.f64).any(axis=1)] = 1
    return np.maximum(width, 1 + whole_bytes)


def block_tables(copies: BlockCopies, bounds: Ints, work: BlockWork) -> tables.Tables:
    copies, bounds = copies[int(bounds[0]) : int(bounds[-1])], bounds - bounds[0]
    blocks = merge_axes(sort_axes(copies.blocks, WRITE if work == BlockWork.WRITE else READ))
    parents, copies, whole_bytes = replace(copies, blocks=blocks).in_whole_bytes()
    width, shape, strides = _widths(copies, whole_bytes, work), copies.blocks.shape.copy(), copies.blocks.strides.copy()
    shape[:, -1] //= width
    strides[:, :, -1] *= width[:, None]
    rows, blocks = tables.within_records(Blocks(shape, copies.blocks.offset, strides))

    real = blocks.shape[:, ::-1] != 1
    records = np.zeros(len(blocks), tables.BLOCK_COPY)
    for space, name in enumerate(("read", "write", "stored_scale", "wanted_scale")):
        records[name] = blocks.offset[:, space]
    for name in ("before", "after", "rounding", "stored", "wanted", "quotient"):
        records[name] = getattr(copies, name)[rows]
    records["read_type"], records["write_type"] = copies.dtypes[rows].T
    records["read_step"] = copies.blocks.strides[rows, READ, -1]
    records["accesses"], records["row"], records["width"] = blocks.sizes, parents[rows], width[rows]
    records["work"], records["axes"] = work, real.sum(axis=1)
    records["first_axis"] = bounds_of(records["axes"])[:-1]

    block, inwards = np.nonzero(real)
    axis = blocks.axes - 1 - inwards
    axes = np.zeros(len(block), tables.BLOCK_AXIS)
    for space, name in enumerate(("read", "write", "stored_scale", "wanted_scale")):
        axes[name] = blocks.strides[block, space, axis]
    axes["extent"] = blocks.shape[block, axis]
    axes["multiplier"], axes["shift"] = tables.divisors(blocks.shape[block, axis])
    return tables.in_tiles(records, axes, bounds, _TILE)


def scale_tables(runs: NDArray[Any], bounds: Ints) -> tables.Tables:
    """An access is one scale."""
    records = np.zeros(len(runs), tables.NUMBERED_SCALE_RUN)
    records["run"], records["accesses"], records["row"] = runs, runs["count"], range(len(runs))
    return tables.in_tiles(records, np.zeros(0, tables.BLOCK_AXIS), bounds, _TILE)
