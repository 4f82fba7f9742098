"""The engine of a source that quantizes or dequantizes: it also reads the addresses of lower/computed.py."""

import threading
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from affinec.engines.table import READ, WRITE, BlockWork, BoundCopies, BoundInTurn, Copies
from affinec.geometry.columns import Bools, Ints, bounds_of
from affinec.ir.dtypes import SIZES
from affinec.lower.computed import ComputedSpace
from affinec.lower.scale_table import ScaleTable
from affinec.lower.spaces import AddressSpace
from affinec.runtime.bind.tables import slices, with_staging
from affinec.runtime.devices import HOST, Device

_HOST_SCRATCH, _GPU_SCRATCH = 2 << 20, 32 << 20
_SCRATCH = 2  # the space that `with_staging` adds to a copy


class ComputingEngine:
    memory: AddressSpace  # tables are bound to the one that it has at that time

    def __init__(self, device: Device, space: ComputedSpace, table: ScaleTable) -> None:
        engine = device.engine
        self._engine, self._allocate, self._space, self._table = engine, device.allocate, space, table
        self._capacity = _HOST_SCRATCH if device.name == HOST else _GPU_SCRATCH
        self._scratch: torch.Tensor | None = None
        self._lock = threading.Lock()
        self.bind_blocks, self.bind_scales = engine.bind_blocks, engine.bind_scales
        self.bind_merges = engine.bind_merges

    def _plain(self, copies: Copies) -> Copies:
        return replace(copies, blocks=self._space.from_table(copies.blocks, self._table))

    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        computes = self._space.reads_values(copies.blocks.offset[:, READ])
        plain, computed = np.flatnonzero(~computes), np.flatnonzero(computes)
        bound = [self._engine.bind(self._plain(copies[plain]), plain.searchsorted(bounds), reread)]
        if len(computed):
            bound.append(self._bind_values(copies[computed], computed.searchsorted(bounds)))
        return BoundInTurn(bound)

    def _bind_values(self, copies: Copies, bounds: Ints) -> BoundCopies:
        rows, reading, reads = self._space.real_reads(copies.blocks, self.memory, self._table)
        write, factor = copies.dtypes[rows, WRITE], copies.factor[rows]
        parts, block_copies = self._space.block_copies(reading, reads, self._table, write, factor)
        order = np.argsort(rows[parts], kind="stable")  # cutting has grouped them by grid, and steps need them by row
        return self._engine.bind_blocks(block_copies[order], rows[parts][order].searchsorted(bounds), BlockWork.WRITE)

    def checksums(self, copies: Copies) -> NDArray[np.uint64]:
        computes = self._space.reads_values(copies.blocks.offset[:, READ])
        sums = np.zeros(len(copies), np.uint64)
        sums[~computes] = self._engine.checksums(self._plain(copies[~computes]))
        if computes.any():
            with self._lock:
                sums[computes] = self._checksums_of_values(copies[computes])
        return sums

    def _checksums_of_values(self, copies: Copies) -> NDArray[np.uint64]:
        """A checksum needs whole words. So values are computed into a scratch area, a slice at a time."""
        if self._scratch is None:
            self._scratch = self._allocate(self._capacity, on_host=False)
        dtype = copies.dtypes[:, WRITE]
        widest = np.full_like(dtype, SIZES[dtype].max())  # so that every element is aligned
        rows, step, position, blocks = slices(copies.blocks, widest, self._capacity)
        blocks = with_staging(blocks, self._scratch.data_ptr() + position, SIZES[dtype[rows]])
        bounds, to_scratch = bounds_of(np.bincount(step)), replace(copies[rows], blocks=blocks.only(READ, _SCRATCH))
        compute = self.bind(to_scratch, bounds, reread=np.ones(len(bounds) - 1, dtype=bool))
        read, sums = Copies.of(blocks.only(_SCRATCH, WRITE), dtype[rows], dtype[rows]), np.zeros(len(copies), np.uint64)
        for number, some in enumerate(map(slice, bounds[:-1], bounds[1:])):
            compute.run(number)
            np.add.at(sums, rows[some], self._engine.checksums(read[some]))
        return sums
