"""The factors of one process's shard of an adapted weight."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch

from affinec.engines.table import BoundCopies, Engine
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ceildiv, ints
from affinec.ir.dtypes import DType, as_dtype
from affinec.layouts.dtensor.placements import Runs, length
from affinec.layouts.dtensor.shares import Share, box_of
from affinec.lower.gather import host_engine
from affinec.lower.merges import SQUARE_PLACES, Factors, merge_records, square_sums
from affinec.model.lora import LoraTerm, as_matrices, matrix_axis

_HOST_TILE, _GPU_TILE = 64 << 10, 4 << 20  # elements that are merged at once to find their norms


class LocalFactors:
    """The memory of its `Factors`, which have only the matrices, rows and columns that the shard touches.

    A *side* is 0 for the rows and 1 for the columns.
    """

    def __init__(self, weight: Share, experts: int, rank: int) -> None:
        self.form = self.form_of(weight, experts, rank)
        self.start, runs = _touched(weight)
        """The number of the shard's first element among those that it touches."""
        axis = matrix_axis(experts)
        self._matrices = runs[0] if axis else ((0, 1),)
        self._sides = [(weight.shape[axes], runs[axes]) for axes in (slice(axis, axis + 1), slice(axis + 1, None))]
        matrices, *sizes = as_matrices(tuple(map(length, runs)), experts)
        self._factors = [weight.local.new_zeros(matrices, rank, size, dtype=torch.float32) for size in sizes]
        self._scales, *self._gains = (weight.local.new_ones(size, dtype=torch.float64) for size in (rank, *sizes))
        self._host_copy: LocalFactors | None = None

    @property
    def _arrays(self) -> list[torch.Tensor]:
        return [*self._factors, self._scales, *self._gains]

    @property
    def addresses(self) -> Factors:
        return Factors._make([*map(len, self._gains), len(self._scales), *(each.data_ptr() for each in self._arrays)])

    def on_host(self) -> "LocalFactors":
        """The same in host memory, as they are now. Each call gives the same object, so nothing is bound anew."""
        if self._scales.is_cpu:
            return self
        if (other := self._host_copy) is None:
            other = self._host_copy = copy.copy(self)
            left, right, other._scales, *other._gains = (torch.empty_like(each, device="cpu") for each in self._arrays)
            other._factors = [left, right]
        for theirs, mine in zip(other._arrays, self._arrays, strict=True):
            theirs.copy_(mine)
        return other

    @staticmethod
    def form_of(weight: Share, experts: int, rank: int) -> Hashable:
        return weight.shape, weight.runs, weight.local.device, experts, rank

    def _own(self, side: int, whole: torch.Tensor, *before: Runs) -> torch.Tensor:
        """The shard's entries of a tensor whose last axis is a side. `before` has the runs to take of the others."""
        shape, runs = self._sides[side]
        chosen = whole.reshape(*whole.shape[:-1], *shape)[box_of([*before, *runs])]
        return chosen.reshape(*chosen.shape[: len(before)], len(self._gains[side]))

    def fill(self, terms: Sequence[LoraTerm], whole: Mapping[str, torch.Tensor]) -> None:
        """From the whole tensors that the terms name. All gains become 1."""
        first = 0
        for term in terms:
            factors = term.factors(whole.__getitem__)
            rank = factors[0].shape[1]
            for side, factor in enumerate(factors):
                self._factors[side][:, first : first + rank] = self._own(side, factor, self._matrices, ((0, rank),))
            self._scales[first : first + rank] = term.scale
            first += rank
        for gains in self._gains:
            gains.fill_(1)

    def set_gains(self, side: int, whole: torch.Tensor) -> None:
        self._gains[side].copy_(self._own(side, whole))

    def square_sums(self, side: int, shard: torch.Tensor) -> torch.Tensor:
        """What the merged shard adds to the `square_sums` of each of the weight's rows or columns."""
        size, shard = math.prod(self._sides[side][0]), shard.contiguous()
        sums = shard.new_zeros(len(SQUARE_PLACES), size, dtype=torch.float64)
        if not shard.numel():
            return sums
        rows, columns = map(len, self._gains)
        step, own = ceildiv(_HOST_TILE if shard.is_cpu else _GPU_TILE, columns), torch.arange(size, device=shard.device)
        tile, own = shard.new_empty(step, columns, dtype=torch.float32), self._own(side, own)
        merges = self._merges_into(tile, shard, ceildiv(rows, step))
        for number, first in enumerate(range(0, rows, step)):
            tile.zero_()  # a flat shard has only a part of its first row and of its last, and zeros add nothing
            merges.run(number)
            parts = square_sums(tile[: rows - first].double(), axis=1 - side)
            sums[:, own if side else own[first : first + step]] += torch.stack(list(parts))
        return sums

    def _merges_into(self, tile: torch.Tensor, shard: torch.Tensor, count: int) -> BoundCopies:
        """Step n merges the elements of the nth tile."""
        corners, width = np.arange(count) * tile.numel(), shard.element_size()
        start, stop = np.maximum(corners, self.start), np.minimum(corners + tile.numel(), self.start + shard.numel())
        read, write = shard.data_ptr() + (start - self.start) * width, tile.data_ptr() + (start - corners) * 4
        strides = ints([[[width], [4], [1]]] * count)
        runs = Blocks((stop - start)[:, None], np.column_stack([read, write, start]), strides)
        dtypes = ints([[as_dtype(shard.dtype), DType.f32]] * count)
        numbers, records = merge_records(runs, dtypes, np.zeros_like(start), [self.addresses])
        return _engine_of(shard).bind_merges(records, ints(numbers.searchsorted(np.arange(count + 1))))


def _touched(weight: Share) -> tuple[int, tuple[Runs, ...]]:
    """A box that has the shard, and the number of the shard's first element in it."""
    if len(weight.runs) == len(weight.shape):
        return 0, weight.runs
    # A range of the flattened weight touches a range of its first axis.
    (start, size), inner = weight.runs[0][0] if weight.runs[0] else (0, 0), math.prod(weight.shape[1:])
    first, skipped = divmod(start, inner)
    return skipped, (((first, ceildiv(skipped + size, inner)),), *(((0, extent),) for extent in weight.shape[1:]))


def _engine_of(tensor: torch.Tensor) -> Engine:
    if tensor.is_cpu:
        return host_engine()
    from affinec.engines.cuda.engine import CudaEngine

    return CudaEngine(tensor.device.index, lambda: torch.cuda.current_stream(tensor.device).cuda_stream)
