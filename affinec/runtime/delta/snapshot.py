"""The snapshot of one process: what it sent last, in host memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from affinec.cluster.threads import in_thread
from affinec.engines.host.changes import Bytes, ChangeFinder, Changes, Found
from affinec.engines.table import READ, WRITE
from affinec.errors import TransferError
from affinec.geometry.blocks import cut, merge_axes
from affinec.geometry.columns import Bools, Ints, ints, order_by, sum_by
from affinec.ir.dtypes import SIZES
from affinec.ir.layout import LOCAL
from affinec.lower.assignments import BlockLowering
from affinec.lower.spaces import NO_SHARD
from affinec.runtime.bind.binding import BoundSteps, Holdings
from affinec.runtime.bind.tables import CopyTable, with_staging
from affinec.runtime.delta.layout import SnapshotLayout
from affinec.runtime.delta.messages import MessageList
from affinec.runtime.devices import HOST, Device
from affinec.schedule.deltas import MOST_CHANGED, recoverable
from affinec.schedule.expand.process import SEND, ProcessSchedule
from affinec.schedule.expand.steps import Steps

_CHUNK = 4 << 20  # it stays in the cache from the pack to the comparison. Each costs Python calls, or a wait for a GPU
_THREADS_A_CHUNK = 4  # several threads take smaller chunks, so that they can share one message
_LEAST_RUN = 1024  # bytes, on average. A chunk of shorter runs is packed before it is compared
_THREADS_FROM = 256 << 10  # chunks that are smaller on average are done sooner than a thread wakes

_CHANGE_BYTES = 5  # that a change takes until it is sent
_LEAST_ROOM = 1 << 20  # for those

_CONVERTING = np.nextafter(1.0, 2.0)
"""A factor that engines round to 1. So a copy keeps every value, but writes all NaNs alike, as any conversion does."""


def _runs_in_place(table: CopyTable, readable: Bools, chunks: int) -> dict[int, Ints]:
    """The chunks that need no pack, each with its runs as `ChangeFinder` takes them.

    All of such a chunk's rows are `readable` by the host as they travel, and are evenly spaced runs of some length.
    """
    copies = table.copies
    assert copies.repeats is None, "a snapshot lists every piece"
    blocks, width = merge_axes(copies.blocks.only(READ)).widened(2), SIZES[copies.dtypes[:, READ]]
    length, count = blocks.shape[:, -1], blocks.shape[:, -2]
    fits = readable & (copies.factor == 1)
    fits &= (blocks.sizes == length * count) & ((blocks.strides[:, 0, -1] == width) | (length == 1))
    nbytes, run_count, misfits = (sum_by(table.step, each, chunks) for each in (blocks.sizes * width, count, ~fits))
    runs = np.column_stack([blocks.offset[:, 0], length * width, count, blocks.strides[:, 0, -2]])
    order = order_by(table.step, copies.blocks.offset[:, WRITE])
    runs, bounds = runs[order], table.step[order].searchsorted(np.arange(chunks + 1)).tolist()
    in_place = np.flatnonzero((misfits == 0) & (nbytes >= run_count * _LEAST_RUN))
    return {chunk: runs[bounds[chunk] : bounds[chunk + 1]] for chunk in in_place.tolist()}


class _Lane:
    """What one thread needs to take chunks. Of n lanes, each has every nth chunk."""

    def __init__(self, packed: Bytes) -> None:
        self.packed, self.address = packed, packed.ctypes.data

    @cached_property
    def finder(self) -> ChangeFinder:
        return ChangeFinder(len(self.packed), MOST_CHANGED)


class Snapshot:
    """A run takes each chunk once, when its first message needs it or earlier, and keeps its changes until its last.

    With several `threads`, they take large chunks of host memory while the caller codes and sends earlier ones.
    """

    def __init__(
        self,
        mine: ProcessSchedule,
        steps: Steps,
        devices: tuple[Device, Device],
        threads: int,
        wait_for_gpus: Callable[[], None],
    ) -> None:
        self._devices, self._wait_for_gpus = devices, wait_for_gpus
        self._allocator = next((device for device in devices if device.name != HOST), devices[0])
        on_host = self._allocator.name == HOST
        self.sends = MessageList(mine, steps, SEND)
        chunk_bytes = _CHUNK // _THREADS_A_CHUNK if on_host and threads > 1 else _CHUNK
        self.chunks = SnapshotLayout(self.sends, mine.members, chunk_bytes)
        self.nbytes = self.chunks.edges[-1]
        try:
            self.memory: Bytes = np.empty(self.nbytes, np.uint8)
        except MemoryError:
            raise TransferError(f"cannot get {self.nbytes:,} bytes of host memory for the snapshot") from None
        self._address = self.memory.ctypes.data
        threaded = on_host and threads > 1 and self.nbytes > _THREADS_FROM * len(self.chunks)
        self._pool = ThreadPoolExecutor(threads, "affinec-snapshot") if threaded else None
        rooms = (self._allocator.allocate(self.chunks.largest, on_host=True) for _ in range(threads if threaded else 1))
        self._lanes = [_Lane(room.numpy()) for room in rooms]
        self._under_way: list[Future[dict[int, Found]]] = []
        self._local: dict[str, torch.Tensor] = {}
        self.begin(compare=False)

    def bind(self, holdings: Holdings, arena_bytes: int) -> None:
        """Builds the table that packs each chunk. The contents stay valid wherever the buffers have moved."""
        schedule, members, parts = holdings.mine.schedule, holdings.mine.members, self.chunks.parts
        width = schedule.widths[parts.wire]
        lanes = ints([lane.address for lane in self._lanes])
        origin = lanes[parts.chunk % len(lanes)] + parts.position - parts.start * width
        row, _, blocks = cut(
            with_staging(members.blocks[parts.member].only(LOCAL), origin, width), parts.start, parts.stop
        )
        member, wire = parts.member[row], parts.wire[row]
        lowering = BlockLowering(schedule.storages, holdings.memory, holdings.memory)
        shards = [members.buffer[member], np.full_like(member, NO_SHARD)]
        rows, copies = lowering.assign(blocks, shards, members.storage[member], wire).copies()
        # A receiver that widens a NaN loses its payload. The snapshot must not keep it, or the two bases would differ.
        flow = members.flow[member]
        widened = (recoverable(schedule, wire, flow) & (wire != schedule.flows.stored_as[flow]))[rows]
        copies = replace(copies, factor=np.where(widened & (copies.factor == 1), _CONVERTING, copies.factor))
        table = CopyTable(copies, parts.chunk[row[rows]], members.is_target[member[rows]])
        self._pack = BoundSteps(table, len(self.chunks), self._devices, reread=True)
        on_host = np.array([device.name == HOST for device in self._devices])[table.on_target.astype(np.int64)]
        as_sent = (members.storage[member] == wire) & (holdings.memory.form[members.buffer[member]] == 0)
        self._runs = _runs_in_place(table, on_host & as_sent[rows], len(self.chunks))
        self._room = max(schedule.budget.total_bytes - arena_bytes, self.nbytes // 16, _LEAST_ROOM) // _CHANGE_BYTES

    def local_memory(self, purpose: str, nbytes: int) -> int:
        """The address of room for what the process reads for its own targets, which only `snapshot=True` needs."""
        if purpose not in self._local or nbytes > len(self._local[purpose]):
            self._local[purpose] = self._allocator.allocate(nbytes, on_host=True)
        return self._local[purpose].data_ptr()

    def begin(self, compare: bool) -> None:
        """Starts a run. Without `compare`, chunks are only copied."""
        self._compare = compare
        self._taken = [False] * len(self.chunks)
        self.changes: dict[int, Changes] = {}
        """By chunk, with positions in the chunk. One that was taken and is not here goes plain."""
        self._kept = self.compared_elements = self.changed_elements = 0

    def take(self, chunks: Sequence[int]) -> None:
        """Returns when these chunks are in the snapshot."""
        self._collect()
        if shares := self._claim(chunks):
            self._under_way = list(map(self._hand_over, shares[1:]))
            self._note(self._take_share(shares[0]))
            self._collect()

    def look_ahead(self, chunks: Sequence[int]) -> None:
        """Starts on chunks that a later `take` will ask for, if it has threads. It follows a `take`."""
        if self._pool:
            self._under_way = list(map(self._hand_over, self._claim(chunks)))

    def stop(self) -> None:
        """Returns when no thread reads a buffer."""
        wait(self._under_way)
        self._under_way = []

    def _claim(self, chunks: Sequence[int]) -> list[list[int]]:
        """Those that are not yet taken, lane by lane."""
        shares: list[list[int]] = [[] for _ in self._lanes]
        for chunk in chunks:
            if not self._taken[chunk]:
                self._taken[chunk] = True
                shares[chunk % len(shares)].append(chunk)
        return list(filter(None, shares))

    def _hand_over(self, share: list[int]) -> Future[dict[int, Found]]:
        assert self._pool
        try:
            return self._pool.submit(self._take_share, share)
        except RuntimeError:  # Python shuts its pools down once the main thread has returned
            return in_thread(partial(self._take_share, share), "snapshot")

    def _take_share(self, share: list[int]) -> dict[int, Found]:
        lane, found = self._lanes[share[0] % len(self._lanes)], {}
        for chunk in share:
            start, stop = self.chunks.edges[chunk : chunk + 2]
            runs = self._runs.get(chunk) if self._compare else None
            if runs is None:
                self._pack.run(chunk)
                self._wait_for_gpus()
                runs = ints([[lane.address, stop - start, 1, 0]])
            if self._compare:
                found[chunk] = lane.finder.update(runs, self._address + start, stop - start, self.chunks.width[chunk])
            else:
                self.memory[start:stop] = lane.packed[: stop - start]
        return found

    def _collect(self) -> None:
        for future in self._under_way:
            self._note(future.result())
        self._under_way = []

    def _note(self, found: dict[int, Found]) -> None:
        edges = self.chunks.edges
        for chunk, (elements, changes) in found.items():
            self.compared_elements += (edges[chunk + 1] - edges[chunk]) // self.chunks.width[chunk]
            self.changed_elements += elements
            if changes and self._kept + len(changes.positions) <= self._room:
                self.changes[chunk] = changes
                self._kept += len(changes.positions)

    def forget_changes(self, chunk: int) -> None:
        if found := self.changes.pop(chunk, None):
            self._kept -= len(found.positions)
