"""Bindings whose messages pass through the snapshot."""

from collections.abc import Callable
from functools import partial

import numpy as np

from affinec.engines.table import Copies
from affinec.geometry.columns import Bools, Ints
from affinec.ir.dtypes import SIZES
from affinec.runtime.bind.binding import Binding, BoundSteps, Holdings, StepWork
from affinec.runtime.bind.tables import CopyTable, TableBuilder, through_staging
from affinec.runtime.delta.snapshot import Snapshot
from affinec.runtime.devices import Device
from affinec.schedule.expand.steps import Steps

_CHUNKS_A_TICK = 32


MakeSteps = Callable[[Holdings, TableBuilder, Bools, Ints], tuple[StepWork, StepWork]]
"""Makes the pack and the unpack, given by message whether it is staged and its address."""


class SnapshotBinding(Binding):
    """With `copies_all`, the process's own copies and addends pass through the snapshot too.

    Then a run reads nothing of the source after `copy_source`.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        pack_and_unpack: MakeSteps,
        copies_all: bool,
        holdings: Holdings,
        steps: Steps,
        devices: tuple[Device, Device],
        staged: Bools,
        address: Ints,
        arena: int,
    ) -> None:
        self._snapshot, self._pack_and_unpack, self._copies_all = snapshot, pack_and_unpack, copies_all
        super().__init__(holdings, steps, devices, staged, address, arena)

    def _bind_own_reads(self, builder: TableBuilder, early: Copies, arena: int) -> Copies:
        if not self._copies_all:
            return super()._bind_own_reads(builder, early, arena)
        snapshot = self._snapshot
        nbytes = int((early.blocks.sizes * SIZES[early.dtypes].min(axis=1)).sum())
        halves = through_staging(early, snapshot.local_memory("copies", nbytes), nbytes or 1)
        addends = builder.keep_own_addends(partial(snapshot.local_memory, "addends"))
        reads = Copies.concatenate([halves.copies[~halves.on_target], addends])
        table = CopyTable(reads, np.zeros(len(reads), np.int64), np.zeros(len(reads), dtype=bool))
        self._own_reads = BoundSteps(table, 1, self.devices)
        self.bounce = BoundSteps.of(through_staging(early[:0], arena, 1), self.devices)
        return halves.copies[halves.on_target]

    def _bind_messages(self, builder: TableBuilder, staged: Bools, address: Ints) -> None:
        self.pack, self.unpack = self._pack_and_unpack(self.holdings, builder, staged, address)

    def copy_source(self, tick: Callable[[], None]) -> None:
        """Takes all that the run will read of the source. `tick` keeps the heartbeat going."""
        snapshot = self._snapshot
        chunks = np.flatnonzero(snapshot.chunks.of_source).tolist()
        for first in range(0, len(chunks), _CHUNKS_A_TICK):
            snapshot.take(chunks[first : first + _CHUNKS_A_TICK])
            tick()
        self._own_reads.run(0)
