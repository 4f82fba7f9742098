"""Fills one rank's buffers in memory from a checkpoint, on the executor that conversions use."""

import contextlib
import mmap
import os
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from affinec.checkpoint.execute.executor import fill, in_tasks
from affinec.checkpoint.execute.overflow import OverflowGuard
from affinec.checkpoint.execute.scales import ScaledLowering
from affinec.checkpoint.execute.workers import CACHED_BYTES, MAX_THREADS, Workers
from affinec.cluster.host import usable_cores
from affinec.engines.table import READ
from affinec.errors import ModelWarning
from affinec.formats.base import Checkpoint
from affinec.formats.chunks import FIRST_ADDRESS
from affinec.formats.inputs import InputFile, InputFiles
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import bounds_of, changes, ints, rows_of
from affinec.ir.layout import Buffer
from affinec.ir.plan import Plan
from affinec.lower.assignments import Assignments, clear_padding
from affinec.lower.gather import Gatherer, LoadCopier
from affinec.lower.spaces import AddressSpace

_WINDOW = 8 << 20

_MAPPED_BYTES = 256 << 10
"""Less than this of one file is read sooner than the file is mapped."""


def readers_of(checkpoint: Checkpoint, copier: LoadCopier | None = None) -> Workers:
    return Workers(checkpoint, min(max(2, usable_cores()), MAX_THREADS), _WINDOW, lambda done: None, copier)


def load(
    checkpoint: Checkpoint,
    plan: Plan,
    held: Sequence[tuple[int, Buffer, int]],
    memory: AddressSpace,
    copier: LoadCopier,
) -> None:
    """`held` has the number, the buffer and the variant of each shard to fill. `copier` must reach them all."""
    guard = OverflowGuard(copier, plan.tensors, "load it into a tensor of a wider dtype")
    workers = readers_of(checkpoint, guard)
    shards, order = ints([shard for shard, _, _ in held]), np.arange(len(plan.target.buffers))
    for assignments in ScaledLowering(plan, checkpoint, memory, copier).assignments(shards, order, workers):
        usual_addresses = type(checkpoint).loader is Checkpoint.loader and not plan.computes
        if copier.reads_any_memory and usual_addresses:
            parts = in_tasks(checkpoint.chunked.in_files(assignments))
            workers.run(partial(_run_mapped, checkpoint.files, part) for part in parts)
        else:
            fill(assignments, memory, workers)
    if len(padding := clear_padding(held, memory)):
        copier.run(np.zeros(len(padding), np.int64), padding)
    checkpoint.files.check_unchanged()
    if text := guard.underflows():
        warnings.warn(text, ModelWarning, stacklevel=5)  # the caller of `load_into`


def _run_mapped(inputs: InputFiles, assignments: Assignments, gatherer: Gatherer, _: object) -> int:
    """Copies straight from the page cache. A read would first copy the bytes, and those between a share's columns."""
    files, addresses = list(inputs.by_path.values()), assignments.blocks.offset[:, READ]
    numbers = np.searchsorted([file.base for file in files], addresses, side="right") - 1
    left = (addresses >= FIRST_ADDRESS) | (assignments.blocks.spaces > 2)  # joined from chunks, or sums
    sizes = np.bincount(numbers, assignments.nbytes(READ) * ~left)
    left |= sizes[numbers] < _MAPPED_BYTES
    for number in np.unique(numbers[~left]).tolist():
        mine = ~left & (numbers == number)
        left |= mine & (not _copy_mapped(files[number], assignments[mine], gatherer.copier))
    gatherer.run(assignments[left])
    return 0


def _copy_mapped(file: InputFile, part: Assignments, copier: LoadCopier) -> bool:
    """False if the file is better read. `part` has no sums, so each of its rows is one copy."""
    with file.opened() as descriptor:
        if (mapping := _map_if_cached(file, descriptor, part)) is None:
            return False
        with mapping, memoryview(mapping) as whole:
            blocks, offset, nbytes = part.blocks, part.blocks.offset.copy(), part.nbytes(READ)
            offset[:, READ] += np.frombuffer(mapping, np.uint8).ctypes.data - file.base
            # It goes in steps, so that the CRCs are taken from the caches.
            bounds = np.append(np.flatnonzero(changes(bounds_of(nbytes)[:-1] // CACHED_BYTES)), len(part))
            steps = copier.prepare(*part.with_blocks(Blocks(blocks.shape, offset, blocks.strides)).copies(), bounds)
            start, stop = blocks.offset[:, READ] - file.base, blocks.last(READ) + part.widths(READ) - file.base
            ranges = list(rows_of(start, stop, stop - start == nbytes))
            for step, (first, end) in enumerate(pairwise(bounds.tolist())):
                steps.run(step)
                _check_crcs(file, ranges[first:end], whole)
    return True


def _check_crcs(file: InputFile, ranges: list[tuple[int, int, bool]], whole: memoryview) -> None:
    """Each range has a start and a stop, and says whether all between them has been read."""
    for start, stop, is_read in ranges:
        if is_read:
            with whole[start:stop] as data:
                file.crcs.saw(start, data)


def _map_if_cached(file: InputFile, descriptor: int, part: Assignments) -> mmap.mmap | None:
    """Page faults are a slow way to read a disk or a network, so a part whose ends are not cached is read as usual."""
    with contextlib.suppress(OSError, AttributeError):  # the system cannot tell
        for address in (part.blocks.offset[:, READ].min(), part.blocks.last(READ).max()):
            try:
                os.preadv(descriptor, [bytearray(1)], int(address) - file.base, os.RWF_NOWAIT)
            except BlockingIOError:
                return None
    try:
        return mmap.mmap(descriptor, file.size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):  # the file system maps no files, or the file has shrunk
        return None
