"""Merges an adapter into a checkpoint's weights as they are read.

An adapted shard gets an address among the checkpoint's chunked tensors. So whatever reads the checkpoint, to copy,
cast, quantize or compare, gets merged values, and knows nothing of it.
"""

import itertools
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.checkpoint.execute.executor import fill
from affinec.checkpoint.execute.workers import Workers
from affinec.engines.table import WRITE, Copies
from affinec.formats.base import Checkpoint
from affinec.geometry.blocks import Blocks, cut
from affinec.geometry.columns import Ints, bounds_of, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL, LOGICAL, LayoutIR, Shape
from affinec.lower.assignments import Assignments
from affinec.lower.gather import Gatherer, LoadCopier, elements_below, host_engine
from affinec.lower.merges import SQUARE_PLACES, Factors, dora_gains, merge_records, square_sums
from affinec.lower.plans import PlanLowering
from affinec.lower.spaces import AddressSpace, Bytes, Reads
from affinec.model.lora import LoraTerm, as_matrices
from affinec.plan.planner import plan_transfers

_SCRATCH = 1 << 20
_KEPT_BYTES = 32 << 20  # of the factors that were used last
_SQUARED_AT_ONCE = 32 << 10


class WholeTensors(AddressSpace):
    """Some tensors of a checkpoint, whole and end to end in f32, and the assignments that would fill them."""

    def __init__(self, source: LayoutIR, addresses: Ints, whole: LayoutIR) -> None:
        """`addresses` are those of the shards of `source`."""
        self.shapes = {buffer.name: buffer.shapes[0] for buffer in whole.buffers}
        self._bounds = bounds_of([math.prod(shape) * DType.f32.size for shape in self.shapes.values()])
        self._numbers = {name: number for number, name in enumerate(self.shapes)}
        stored, every = AddressSpace(), np.arange(len(self.shapes))
        stored.place(addresses)
        self.place(self._bounds[:-1])
        plan, none = plan_transfers(source, replace(whole, drops=("*",))), Assignments.plain(Blocks.empty(2), 0)
        rows = Assignments.concatenate([none, *PlanLowering(plan, stored, self).assignments(every, every)])
        self._rows = rows[np.argsort(rows.blocks.offset[:, WRITE], kind="stable")]
        self._first_rows = self._rows.blocks.offset[:, WRITE].searchsorted(self._bounds)

    def assignments(self, name: str, address: int) -> Assignments:
        """Those that put one tensor at an address."""
        number = self._numbers[name]
        rows = self._rows[self._first_rows[number] : self._first_rows[number + 1]]
        return rows.shifted(address - int(self._bounds[number]))


@dataclass(eq=False)
class AdaptedTensor:
    shape: Shape
    term: LoraTerm
    gains: NDArray[np.float64] | None = field(default=None, init=False)  # DoRA's, once `find_gains` has found them


class _FactorArrays(NamedTuple):
    arrays: list[NDArray[Any]]
    addresses: Factors


class FactorReader:
    """Reads an adapter's factors when they are needed, and keeps the latest. Any thread may use it."""

    def __init__(self, checkpoint: Checkpoint, tensors: WholeTensors) -> None:
        self._tensors, self._gatherer = tensors, Gatherer(checkpoint.loader(_SCRATCH), _SCRATCH)
        self._kept: dict[AdaptedTensor, _FactorArrays] = {}
        self._kept_bytes, self._lock = 0, threading.Lock()

    def whole(self, name: str) -> NDArray[np.float32]:
        array = np.empty(self._tensors.shapes[name], np.float32)
        self._gatherer.run(self._tensors.assignments(name, array.ctypes.data))
        return array

    def factors(self, tensor: AdaptedTensor) -> _FactorArrays:
        with self._lock:
            if tensor not in self._kept:
                while self._kept_bytes > _KEPT_BYTES:
                    self._kept_bytes -= sum(array.nbytes for array in self._kept.pop(next(iter(self._kept))).arrays)
                self._kept[tensor] = self._read(tensor)
                self._kept_bytes += sum(array.nbytes for array in self._kept[tensor].arrays)
            return self._kept[tensor]

    def forget(self) -> None:
        self._kept, self._kept_bytes = {}, 0

    def _read(self, tensor: AdaptedTensor) -> _FactorArrays:
        left, right = map(np.ascontiguousarray, tensor.term.factors(self.whole))
        (_, rank, rows), columns = left.shape, right.shape[2]
        gains = [np.ones(rows), np.ones(columns)]
        if tensor.gains is not None:
            gains[tensor.term.transposed] = tensor.gains
        arrays = [left, right, np.full(rank, tensor.term.scale, np.float64), *gains]
        return _FactorArrays(arrays, Factors(rows, columns, rank, *(array.ctypes.data for array in arrays)))


class ThreadLoaders(threading.local):
    """A checkpoint's loader, made once for each thread."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.load = checkpoint.loader(_SCRATCH)


class MergedFileShard(NamedTuple):
    """A shard of the base model or of the adapter, with factors merged into those of its pieces that have any."""

    loaders: ThreadLoaders
    address: int
    stored: DType
    dtype: DType  # that, or f32
    numel: int
    pieces: Blocks  # in the spaces LOGICAL and LOCAL. Their local addresses rise
    tensors: Sequence[AdaptedTensor]  # by piece
    reader: FactorReader

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.size

    def load(self, reads: Reads, gatherer: Gatherer, memory: Bytes) -> None:
        size = self.dtype.size
        start, count, address = reads.start // size, reads.length // size, memory.ctypes.data + reads.offset
        if self.dtype == self.stored:
            self.loaders.load(reads._replace(start=self.address + reads.start), memory)
        else:
            self._load_widened(start, count, address)
        first, last = self.pieces.offset[:, LOCAL], self.pieces.last(LOCAL)
        read, piece = np.nonzero((start[:, None] <= last) & (first < (start + count)[:, None]))
        pieces = self.pieces[piece]
        rows, _, blocks = cut(pieces, *(elements_below(pieces, LOCAL, at[read]) for at in (start, start + count)))
        read, piece, blocks = read[rows], piece[rows], blocks.only(LOCAL, LOCAL, LOGICAL)
        blocks.offset[:, :2] = (address[read] + (blocks.offset[:, 0] - start[read]) * size)[:, None]
        blocks.strides[:, :2] *= size
        if len(blocks):
            used, owners = np.unique(piece, return_inverse=True)
            factors = [self.reader.factors(self.tensors[number]) for number in used.tolist()]
            dtypes = np.full((len(blocks), 2), int(self.dtype))
            _, records = merge_records(blocks, dtypes, owners, [each.addresses for each in factors])
            host_engine().bind_merges(records, ints([0, len(records)])).run(0)

    def _load_widened(self, start: Ints, count: Ints, address: Ints) -> None:
        size = self.stored.size
        bounds = bounds_of(count * size)
        stored = np.empty(bounds[-1], np.uint8)
        self.loaders.load(Reads(self.address + start * size, count * size, bounds[:-1]), stored)
        offsets = np.column_stack([stored.ctypes.data + bounds[:-1], address])
        runs = Blocks(count[:, None], offsets, np.tile([[size], [self.dtype.size]], (len(count), 1, 1)))
        LoadCopier().run(count, Copies.of(runs, self.stored, self.dtype))


class _SquareSums(AddressSpace):
    """Stands for a file with one tensor in f32, and adds up the `square_sums` of what is written to it."""

    def __init__(self, tensor: AdaptedTensor) -> None:
        _, *sides = as_matrices(tensor.shape, 1)
        self._columns, self._by_column, self._lock = sides[1], tensor.term.transposed, threading.Lock()
        self.sums = np.zeros((len(SQUARE_PLACES), sides[self._by_column]))

    def file_of(self, addresses: Ints) -> Ints:
        return np.zeros_like(addresses)

    def write(self, address: int, view: memoryview, aligned: bool = False) -> None:
        values, columns = np.frombuffer(view, np.float32), self._columns
        row, skipped = divmod(address // DType.f32.size, columns)
        step = max(1, _SQUARED_AT_ONCE // columns) * columns
        for start, stop in itertools.pairwise([*range(-skipped, len(values), step), len(values)]):
            padding = max(-start, 0), (start - stop) % columns  # zeros add nothing
            tile = np.pad(values[max(start, 0) : stop].astype(np.float64), padding).reshape(-1, columns)
            sums = np.stack(list(square_sums(tile, int(not self._by_column))))
            with self._lock:
                self.sums[:, slice(None) if self._by_column else slice(row, row + len(tile))] += sums
            row += len(tile)

    def settle(self) -> None:
        """Nothing is under way."""


def find_gains(
    tensors: Mapping[str, AdaptedTensor], merged: WholeTensors, reader: FactorReader, workers: Workers
) -> None:
    """Reads each of DoRA's tensors once more, for its norms. Until then they are merged with gains of 1."""
    for name, tensor in tensors.items():
        fill(merged.assignments(name, 0), sums := _SquareSums(tensor), workers)
        tensor.gains = dora_gains(reader.whole(str(tensor.term.magnitude)), sums.sums)
    reader.forget()
