"""The copy engine for host memory: native kernels, compiled on first use, and one call for a whole step."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from affinec.engines.host.blocks import FIRST_BLOCK_KERNEL, block_kernel, block_records
from affinec.engines.host.convert import convert_kernel
from affinec.engines.host.copy import copy_kernel
from affinec.engines.host.driver import driver, starter, walker
from affinec.engines.host.jit import Code, Compiler, Cpu, this_cpu
from affinec.engines.host.merge import merge_kernel
from affinec.engines.host.rows import KERNEL, REST, TOTAL, Kernel, Kind, Rows
from affinec.engines.host.scales import ScaleKernel, scale_kernel
from affinec.engines.table import READ, BlockCopies, BlockWork, Copies
from affinec.geometry.blocks import cut, sort_axes
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, expand, ints
from affinec.ir.budget import whole_number
from affinec.ir.dtypes import DType

_STREAM_FROM = 4 << 20
"""A table that writes this many bytes, not to be read again, would only flush the caches with them."""

_BYTES_PER_THREAD = 512 << 10
"""Less than this is done sooner than a thread wakes."""

_BLOCK_SHARE = 1 << 20
"""Block copies are cut to this many elements, for threads to share."""

_Writer = Callable[[Cpu], Code]
_Run = Callable[[int, int, int, int], None]
_RUN = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)

# LLVM is not thread-safe, and a child must not be forked in the middle of a compilation.
_compiling = threading.Lock()


@cache
def _pool() -> futures.ThreadPoolExecutor:
    return futures.ThreadPoolExecutor(os.cpu_count(), "affinec-copy")


os.register_at_fork(before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release)
os.register_at_fork(after_in_child=_pool.cache_clear)


def kernel_code(cpu: Cpu, kernel: Kernel) -> Code:
    return (convert_kernel if kernel.kind in (Kind.DENSE, Kind.SPARSE) else copy_kernel)(cpu, kernel)


class _Library:
    """The native code for one kind of CPU. Each function is compiled once, when a table first needs it."""

    def __init__(self, cpu: Cpu) -> None:
        self._cpu = cpu
        self._compiler = Compiler(cpu)
        self._kernels: dict[int, int] = {}
        self._functions: dict[object, Callable[..., None]] = {}
        self.run: _Run = _RUN(self._compiler.compile(driver(cpu)))
        self.start = 0

    def link(self, table: Ints) -> None:
        """Replaces the kernels' numbers with their addresses."""
        numbers = table[:, KERNEL]
        is_long = len(numbers) > 256 and numbers[0] < FIRST_BLOCK_KERNEL
        used = np.flatnonzero(np.bincount(numbers)) if is_long else np.unique(numbers)
        with _compiling:
            if not self.start and table[:, REST].any():
                self.start = self._compiler.compile(starter(self._cpu, self._compiler.compile(walker(self._cpu))))
            addresses = ints([self._kernel(number) for number in used.tolist()])
        table[:, KERNEL] = addresses[used.searchsorted(numbers)]

    def function(self, write: _Writer) -> Callable[..., None]:
        if write not in self._functions:
            code = write(self._cpu)
            signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(code.arguments))
            self._functions[write] = signature(self._compiler.compile(code))
        return self._functions[write]

    def _kernel(self, number: int) -> int:
        if number not in self._kernels:
            is_copy = number < FIRST_BLOCK_KERNEL
            code = kernel_code(self._cpu, Kernel.numbered(number)) if is_copy else block_kernel(self._cpu, number)
            self._kernels[number] = self._compiler.compile(code)
        return self._kernels[number]


_library = cache(_Library)


def native_function(write: _Writer) -> Callable[..., None]:
    """The function that `write` writes for this machine, compiled once."""
    with _compiling:
        return _library(this_cpu()).function(write)


class _BoundTable:
    def __init__(
        self, library: _Library, table: Ints, bounds: Ints, shares: dict[int, list[int]], bases: Ints | None = None
    ) -> None:
        """`shares` has the bounds of each thread's rows, for the steps that are shared."""
        library.link(table)
        base, size = table.ctypes.data, table.shape[1] * table.itemsize
        self._tables = table, bases  # the native code holds only their addresses
        self.nbytes = sum(each.nbytes for each in self._tables if each is not None)
        self._native, self._record_bytes, self._start = library.run, size, library.start
        self._bounds: list[int] = (base + bounds * size).tolist()
        self._shares = {step: list(pairwise(base + row * size for row in rows)) for step, rows in shares.items()}

    def run(self, step: int) -> None:
        if step in self._shares:
            self._run_shared(self._shares[step])
        else:
            self._native(self._bounds[step], self._bounds[step + 1], self._record_bytes, self._start)

    def _run_shared(self, shares: list[tuple[int, int]]) -> None:
        offered = [self._offer(share) for share in shares[1:]]
        try:
            self._run_share(shares[0])
            for share, future in zip(shares[1:], offered, strict=True):
                if future.cancel():  # no thread of the pool was free for it
                    self._run_share(share)
        finally:
            futures.wait([future for future in offered if not future.cancel()])

    def _offer(self, share: tuple[int, int]) -> futures.Future[None]:
        try:
            return _pool().submit(self._run_share, share)
        except RuntimeError:  # Python shuts its pools down once the main thread has returned
            return futures.Future()

    def _run_share(self, share: tuple[int, int]) -> None:
        self._native(*share, self._record_bytes, self._start)


class _BoundRecords:
    """Each of the kernels is given all records of a step, and runs those of its own kind."""

    def __init__(self, library: _Library, records: NDArray[Any], bounds: Ints, kernels: Iterable[_Writer]) -> None:
        self._table, self.nbytes = np.ascontiguousarray(records), records.nbytes
        self._bounds: list[int] = (self._table.ctypes.data + bounds * records.itemsize).tolist()
        with _compiling:
            self._kernels = list(map(library.function, kernels))

    def run(self, step: int) -> None:
        for kernel in self._kernels:
            kernel(self._bounds[step], self._bounds[step + 1])


class _Idle:
    nbytes = 0

    def run(self, step: int) -> None:
        """A table of no rows has nothing to do."""


class HostEngine:
    """Runs copies between host addresses, as `table.Engine` describes, without holding the GIL.

    Large steps are shared among up to `threads` threads. `cpu` is the instruction set to use, by default all of this
    machine's.
    """

    def __init__(self, threads: int = 1, cpu: Cpu | None = None) -> None:
        self.threads = whole_number(threads, "threads", 1)
        self._cpu = cpu or this_cpu()

    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> _BoundTable | _Idle:
        if not len(copies):
            return _Idle()
        rows, bounds = Rows(copies.in_engine_types()), ints(bounds)
        written = rows.written
        total = int(written.sum())
        shares = {}
        if self.threads > 1 and total >= 2 * _BYTES_PER_THREAD:
            bounds = rows.split(np.clip(written // _BYTES_PER_THREAD, 1, self.threads))[bounds]
            written = rows.written
            shares = self._share(written, bounds)
        stream = None
        if total >= _STREAM_FROM and self._cpu.is_x86:  # ARM cores notice streams of stores by themselves
            stream = np.zeros(len(written), dtype=bool)
            stream[bounds[0] : bounds[-1]] = True if reread is None else np.repeat(~reread, np.diff(bounds))
            stream &= written[stream].sum() >= _STREAM_FROM
        return _BoundTable(self._native(), rows.records(stream), bounds, shares, rows.bases)

    def bind_blocks(self, copies: BlockCopies, bounds: Ints, work: BlockWork) -> _BoundTable | _Idle:
        if not len(copies):
            return _Idle()
        bounds = ints(bounds)
        if self.threads > 1:
            sizes = copies.blocks.sizes
            rows, number = expand(ceildiv(sizes, _BLOCK_SHARE))
            start, stop = number * _BLOCK_SHARE, np.minimum((number + 1) * _BLOCK_SHARE, sizes[rows])
            part, _, blocks = cut(sort_axes(copies.blocks, READ)[rows], start, stop)
            copies, bounds = replace(copies[rows[part]], blocks=blocks), np.searchsorted(rows[part], bounds)
        rows, sizes, records = block_records(copies, work)
        bounds = np.searchsorted(rows, bounds)
        return _BoundTable(self._native(), records, bounds, self._share(sizes, bounds) if self.threads > 1 else {})

    def bind_merges(self, merges: NDArray[Any], bounds: Ints) -> _BoundRecords:
        dtypes = set(zip(merges["read_type"].tolist(), merges["write_type"].tolist(), strict=True))
        kernels = (merge_kernel(DType(read), DType(write)) for read, write in dtypes)
        return _BoundRecords(self._native(), merges, ints(bounds), kernels)

    def bind_scales(self, runs: NDArray[Any], bounds: Ints) -> _BoundRecords:
        kernels = (scale_kernel(*kind) for kind in set(runs[list(ScaleKernel._fields)].tolist()))
        return _BoundRecords(self._native(), runs, ints(bounds), kernels)

    def checksums(self, copies: Copies) -> NDArray[np.uint64]:
        if not len(copies):
            return np.zeros(0, dtype=np.uint64)
        rows = Rows(copies.in_engine_types(checksum=True), checksum=True)
        table = rows.records()
        _BoundTable(self._native(), table, ints([0, len(table)]), {}, rows.bases).run(0)
        return table[:, TOTAL].astype(np.uint64)

    def _native(self) -> _Library:
        with _compiling:
            return _library(self._cpu)

    def _share(self, written: Ints, bounds: Ints) -> dict[int, list[int]]:
        """Cuts each large step into shares of about equal bytes.

        A cut may fall among a sum's addends: the thread that has its first row does all of it.
        """
        before = bounds_of(written)
        sizes = np.diff(before[bounds])
        steps = np.flatnonzero(sizes >= 2 * _BYTES_PER_THREAD)
        parts = np.minimum(sizes[steps] // _BYTES_PER_THREAD, self.threads)[:, None]
        marks = np.minimum(np.arange(parts.max(initial=0) + 1), parts) * sizes[steps, None] // parts
        cuts = (before[:-1] + written // 2).searchsorted(before[bounds[steps], None] + marks)  # at the nearest end
        cuts = cuts.clip(bounds[steps, None], bounds[steps + 1, None])
        cuts[:, 0], cuts[:, -1] = bounds[steps], bounds[steps + 1]
        return {step: sorted(set(rows)) for step, rows in zip(steps.tolist(), cuts.tolist(), strict=True)}
