"""Bindings whose messages pass through the snapshot."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from affinec.engines.table import Copies
from affinec.geometry.columns import Bools, Ints
from affinec.ir.dtypes import SIZES
from affinec.runtime.bind.binding import Binding, BoundSteps, Holdings
from affinec.runtime.bind.tables import CopyTable, TableBuilder, through_staging
from affinec.runtime.delta.messages import MessageList, Slots
from affinec.runtime.delta.receiver import DeltaReceiver
from affinec.runtime.delta.sender import DeltaSender, SnapshotSender
from affinec.runtime.delta.snapshot import Snapshot
from affinec.runtime.delta.versions import Versions
from affinec.runtime.devices import Device
from affinec.runtime.transports.base import Lengths
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import Steps

_CHUNKS_A_TICK = 32


class Codec(NamedTuple):
    """What outlasts a binding."""

    snapshot: Snapshot
    slots: Callable[[Ints], Slots]  # given their addresses
    deltas: tuple[Versions, Lengths] | None  # None where all messages go plain

    @property
    def staged_directions(self) -> tuple[int, ...]:
        return (SEND, RECEIVE) if self.deltas else (SEND,)


class SnapshotBinding(Binding):
    """With `copies_all`, the process's own copies and addends pass through the snapshot too.

    Then a run reads nothing of the source after `copy_source`.
    """

    def __init__(
        self,
        codec: Codec,
        copies_all: bool,
        holdings: Holdings,
        steps: Steps,
        devices: tuple[Device, Device],
        staged: Bools,
        address: Ints,
        arena: int,
    ) -> None:
        self._codec, self._copies_all = codec, copies_all
        self.receiver: DeltaReceiver | None = None
        super().__init__(holdings, steps, devices, staged, address, arena)

    def _bind_own_reads(self, builder: TableBuilder, early: Copies, arena: int) -> Copies:
        if not self._copies_all:
            return super()._bind_own_reads(builder, early, arena)
        snapshot = self._codec.snapshot
        nbytes = int((early.blocks.sizes * SIZES[early.dtypes].min(axis=1)).sum())
        halves = through_staging(early, snapshot.local_memory("copies", nbytes), nbytes or 1)
        addends = builder.keep_own_addends(partial(snapshot.local_memory, "addends"))
        reads = Copies.concatenate([halves.copies[~halves.on_target], addends])
        table = CopyTable(reads, np.zeros(len(reads), np.int64), np.zeros(len(reads), dtype=bool))
        self._own_reads = BoundSteps(table, 1, self.devices)
        self.bounce = BoundSteps.of(through_staging(early[:0], arena, 1), self.devices)
        return halves.copies[halves.on_target]

    def _bind_messages(self, builder: TableBuilder, staged: Bools, address: Ints) -> None:
        snapshot, slots, deltas = self._codec
        outbound = slots(address[snapshot.sends.row])
        if not deltas:
            self.pack = SnapshotSender(snapshot, outbound)
            self.unpack = BoundSteps(builder.unpacks(staged, address), len(builder.steps), self.devices)
            return
        receives = MessageList(builder.mine, builder.steps, RECEIVE)
        self.pack = DeltaSender(snapshot, outbound, *deltas)
        self.unpack = self.receiver = DeltaReceiver(receives, slots(address[receives.row]), *deltas)
        self.receiver.bind(self.holdings, builder, address, self.devices)

    def copy_source(self, tick: Callable[[], None]) -> None:
        """Takes all that the run will read of the source. `tick` keeps the heartbeat going."""
        snapshot = self._codec.snapshot
        chunks = np.flatnonzero(snapshot.chunks.of_source).tolist()
        for first in range(0, len(chunks), _CHUNKS_A_TICK):
            snapshot.take(chunks[first : first + _CHUNKS_A_TICK])
            tick()
        self._own_reads.run(0)
