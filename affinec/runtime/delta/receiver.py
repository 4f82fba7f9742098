"""Applies the deltas and the plain messages that a process receives."""

from dataclasses import replace

import numpy as np

from affinec.engines.host.changes import Patcher
from affinec.geometry.blocks import cut
from affinec.geometry.columns import Ints
from affinec.ir.layout import LOCAL
from affinec.lower.assignments import BlockLowering
from affinec.lower.spaces import NO_SHARD
from affinec.runtime.bind.binding import BoundSteps, Holdings
from affinec.runtime.bind.tables import CopyTable, TableBuilder, with_staging
from affinec.runtime.delta.encoding import DamagedDelta, Delta, DeltaEncoding
from affinec.runtime.delta.messages import MessageList, Slots
from affinec.runtime.delta.versions import NO_VERSION, Versions
from affinec.runtime.devices import HOST, Device
from affinec.runtime.transports.base import Lengths
from affinec.schedule.deltas import recoverable


class DeltaReceiver:
    """It stands in for a binding's `unpack`.

    Changes are added straight to a target in host memory that stores the bytes as they travel. For any other, the last
    message is packed again from the target into its slot, is changed there, and is unpacked like a plain one.
    """

    def __init__(self, receives: MessageList, slots: Slots, versions: Versions, lengths: Lengths) -> None:
        self._receives, self._slots, self._versions, self._lengths = receives, slots, versions, lengths
        self._encoding = DeltaEncoding()
        self.busy = receives.busy
        self.wire_bytes = 0  # of this run
        self.fault: str | None = None
        """What was wrong with a delta, which was then left out."""

    def bind(self, holdings: Holdings, builder: TableBuilder, address: Ints, devices: tuple[Device, Device]) -> None:
        """Builds tables with one step for each message. `address` is by row of the builder's steps."""
        receives, number = self._receives, np.zeros(len(address), np.int64)
        number[receives.row] = np.arange(len(receives))
        unpacks = builder.with_steps(replace(builder.steps, step=number)).unpacks(np.ones(len(address), bool), address)
        self._unpack = BoundSteps(unpacks, len(receives), devices)
        self._repack = BoundSteps(self._repacks(holdings, address[receives.row]), len(receives), devices, reread=True)

        members, memory = holdings.mine.members, holdings.memory
        member, buffer = receives.member, members.buffer[receives.member]
        as_sent = (members.storage[member] == receives.wire) & (memory.form[buffer] == 0)
        others = np.bincount(receives.part_message[~as_sent], minlength=len(receives))
        self._in_place: list[bool] = ((others == 0) & (devices[1].name == HOST)).tolist()
        if any(self._in_place):
            shards = np.where(as_sent, buffer, NO_SHARD)  # the rows of other parts are never used
            _, blocks = memory.resolve(members.blocks[member].only(LOCAL), 0, shards, receives.width)
            self._patcher = Patcher(blocks, receives.width, receives.first * receives.width - receives.start)

    def _repacks(self, holdings: Holdings, address: Ints) -> CopyTable:
        """From the targets to the slots. What cannot be recovered is always stale, and so comes plain."""
        receives, schedule, members = self._receives, holdings.mine.schedule, holdings.mine.members
        part = np.flatnonzero(recoverable(schedule, receives.wire, members.flow[receives.member]))
        first, width, start = receives.first[part], receives.width[part], receives.start[part]
        origin = address[receives.part_message[part]] + start - first * width
        blocks = with_staging(members.blocks[receives.member[part]].only(LOCAL), origin, width)
        row, _, blocks = cut(blocks, first, first + receives.elements[part])
        part = part[row]
        member, lowering = receives.member[part], BlockLowering(schedule.storages, holdings.memory, holdings.memory)
        shards = [members.buffer[member], np.full_like(member, NO_SHARD)]
        rows, copies = lowering.assign(blocks, shards, members.storage[member], receives.wire[part]).copies()
        return CopyTable(copies, receives.part_message[part[rows]], np.ones(len(rows), dtype=bool))

    def run(self, step: int) -> None:
        for message in self._receives.of_step(step):
            peer = self._receives.peer[message]
            length = self._lengths.received.pop((step, peer))
            self.wire_bytes += length
            if length == self._receives.nbytes[message]:
                self._unpack.run(message)
                continue
            try:
                self._apply(message, self._decode(message, length))
            except DamagedDelta as error:
                self.fault = self.fault or f"a delta from process {peer} is damaged: {error}"

    def _decode(self, message: int, length: int) -> Delta:
        nbytes = self._receives.nbytes[message]
        if not 0 <= length < nbytes:
            raise DamagedDelta(f"it claims {length:,} bytes for a message of {nbytes:,}")
        if self._versions.base == NO_VERSION:
            raise DamagedDelta("the target holds no version for it to apply to")
        return self._encoding.decode(self._slots.read(message, length), self._versions.base, nbytes)

    def _apply(self, message: int, delta: Delta) -> None:
        if not len(delta.ranges) and not len(delta.changes.positions):
            return
        if self._in_place[message] and not len(delta.ranges):
            parts = self._receives.parts_of(message)
            self._patcher.apply(parts.start, self._receives.stop[parts], delta.changes)
        else:
            self._repack.run(message)
            self._slots.edit(message, self._receives.nbytes[message], delta.apply)
            self._unpack.run(message)
