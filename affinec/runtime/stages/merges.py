"""Merges adapters into the source as it is read, below every cast, scale, checksum and delta.

Whatever reads a merged shard reads made-up addresses. This engine cuts such copies into pieces that fit a scratch area.
For each piece it merges those elements there, and then runs the copies on that. So the trainer is never written, and
the scratch area is all the memory that it takes.
"""

import threading
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from affinec.engines.table import READ, BlockCopies, BlockWork, BoundCopies, Copies
from affinec.geometry.blocks import Blocks, sort_axes
from affinec.geometry.columns import Bools, Ints, changes, ints
from affinec.ir.dtypes import SIZES, DType
from affinec.lower.merges import IN_WEIGHT, MERGED, merge_records
from affinec.runtime.bind.buffers import Memory
from affinec.runtime.bind.tables import slices, with_staging
from affinec.runtime.devices import HOST, Device

_HOST_SCRATCH, _GPU_SCRATCH = 1 << 20, 32 << 20  # the first stays in a core's cache

AnyCopies = TypeVar("AnyCopies", Copies, BlockCopies)


class _MergedPieces(NamedTuple):
    merges: BoundCopies  # a step for each piece
    copies: Any  # that read the scratch area
    rows: Ints  # of the copies that those were cut from
    bounds: Ints  # the copies of each piece


class _BoundPieces(NamedTuple):
    plain: BoundCopies
    merges: BoundCopies
    copies: BoundCopies
    pieces: list[int]  # the bounds of each step's
    lock: threading.Lock

    @property
    def nbytes(self) -> int:
        return self.plain.nbytes + self.merges.nbytes + self.copies.nbytes

    def run(self, step: int) -> None:
        self.plain.run(step)
        for piece in range(self.pieces[step], self.pieces[step + 1]):
            with self.lock:
                self.merges.run(piece)
                self.copies.run(piece)


class MergingEngine:
    """Stands in for the engine of the source's device. Tables are bound to the `memory` that it has at that time."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self._engine, self._allocate, self.memory = device.engine, device.allocate, memory
        self._capacity = _HOST_SCRATCH if device.name == HOST else _GPU_SCRATCH
        self._scratch: torch.Tensor | None = None
        self._lock = threading.Lock()  # the threads of a snapshot share the scratch area
        self.bind_merges, self.bind_scales = self._engine.bind_merges, self._engine.bind_scales

    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        if not len(merged := self._merged_rows(copies)):
            return self._engine.bind(copies, bounds, reread)
        plain, pieces = np.setdiff1d(np.arange(len(copies)), merged), self._pieces(copies, merged, bounds)
        first_rows = pieces.rows[pieces.bounds[:-1]]
        rereads = None if reread is None else reread[bounds.searchsorted(first_rows, "right") - 1]
        return _BoundPieces(
            self._engine.bind(copies[plain], plain.searchsorted(bounds), reread),
            pieces.merges,
            self._engine.bind(replace(pieces.copies, repeats=None), pieces.bounds, rereads),
            first_rows.searchsorted(bounds).tolist(),
            self._lock,
        )

    def bind_blocks(self, copies: BlockCopies, bounds: Ints, work: BlockWork) -> BoundCopies:
        if not len(merged := self._merged_rows(copies)):
            return self._engine.bind_blocks(copies, bounds, work)
        plain, pieces = np.setdiff1d(np.arange(len(copies)), merged), self._pieces(copies, merged, bounds)
        return _BoundPieces(
            self._engine.bind_blocks(copies[plain], plain.searchsorted(bounds), work),
            pieces.merges,
            self._engine.bind_blocks(pieces.copies, pieces.bounds, work),
            pieces.rows[pieces.bounds[:-1]].searchsorted(bounds).tolist(),
            self._lock,
        )

    def checksums(self, copies: Copies) -> NDArray[np.uint64]:
        if not len(merged := self._merged_rows(copies)):
            return self._engine.checksums(copies)
        plain, sums = np.setdiff1d(np.arange(len(copies)), merged), np.zeros(len(copies), np.uint64)
        sums[plain] = self._engine.checksums(copies[plain])
        pieces = self._pieces(copies, merged, ints([0, len(copies)]))
        for piece, rows in enumerate(map(slice, pieces.bounds[:-1], pieces.bounds[1:])):
            with self._lock:
                pieces.merges.run(piece)
                np.add.at(sums, pieces.rows[rows], self._engine.checksums(pieces.copies[rows]))
        return sums

    def _merged_rows(self, copies: Copies | BlockCopies) -> Ints:
        return np.flatnonzero(copies.blocks.offset[:, READ] >= MERGED) if self.memory.merged else ints([])

    def _pieces(self, copies: AnyCopies, merged: Ints, bounds: Ints) -> _MergedPieces:
        """Lays the merged rows end to end, and cuts them where the scratch area is full and where a step ends."""
        if self._scratch is None:
            self._scratch = self._allocate(self._capacity, on_host=False)
        widest = np.full_like(merged, DType.f32.size)  # so that every element is aligned
        part, number, position, blocks = slices(sort_axes(copies.blocks[merged], READ), widest, self._capacity)
        rows = merged[part]
        starts = np.append(np.flatnonzero(changes(bounds.searchsorted(rows, "right"), number)), len(rows))
        dtypes = copies.dtypes[rows, READ]
        blocks = with_staging(blocks, self._scratch.data_ptr() + position, SIZES[dtypes])
        scratch = blocks.spaces - 1
        parent, records = self._records(blocks.only(READ, scratch, READ), dtypes)
        from_scratch = replace(copies[rows], blocks=blocks.only(scratch, *range(1, scratch)))
        return _MergedPieces(self._engine.bind_merges(records, parent.searchsorted(starts)), from_scratch, rows, starts)

    def _records(self, blocks: Blocks, dtypes: Ints) -> tuple[Ints, NDArray[Any]]:
        """The merges of blocks that have their made-up addresses in the spaces READ and IN_WEIGHT."""
        memory, width = self.memory, SIZES[dtypes]
        numbers, factors = ints(list(memory.merged)), list(memory.merged.values())
        owner = memory.address_of(numbers).searchsorted(blocks.offset[:, READ], "right") - 1
        buffer, offset, strides = numbers[owner], blocks.offset.copy(), blocks.strides.copy()
        for space in (READ, IN_WEIGHT):
            offset[:, space] = (offset[:, space] - memory.address_of(buffer)) // width
            strides[:, space] //= width[:, None]
        offset[:, IN_WEIGHT] += ints([each.start for each in factors])[owner]
        stored = memory.unmerged.dtypes[buffer]
        rows, blocks = memory.unmerged.resolve(Blocks(blocks.shape, offset, strides), READ, buffer, SIZES[stored])
        order, pairs = np.argsort(rows, kind="stable"), np.column_stack([stored, dtypes])
        rows, addresses = rows[order], [each.addresses for each in factors]
        block, records = merge_records(blocks[order], pairs[rows], owner[rows], addresses)
        return rows[block], records
