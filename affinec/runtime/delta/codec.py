"""The codec that sends each message as a delta, where that is shorter."""

from collections.abc import Mapping
from typing import Any

from affinec.cluster.control import Control
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.bind.binding import Binding, Holdings, StepWork
from affinec.runtime.bind.tables import TableBuilder
from affinec.runtime.codec import Codec
from affinec.runtime.delta.messages import MessageList
from affinec.runtime.delta.receiver import DeltaReceiver
from affinec.runtime.delta.sender import DeltaSender
from affinec.runtime.delta.snapshot import Snapshot
from affinec.runtime.delta.versions import NO_VERSION, Versions
from affinec.runtime.wiring import Wiring
from affinec.schedule.expand.process import RECEIVE, SEND


class DeltaCodec(Codec):
    staged_directions = (SEND, RECEIVE)

    def __init__(self, control: Control, wiring: Wiring, holdings: Holdings, tensors: int) -> None:
        super().__init__(control, wiring)
        assert wiring.lengths
        self._lengths = wiring.lengths
        with control.busy():
            self.versions = Versions(holdings.mine, tensors)

    def bind(self, holdings: Holdings, copies_source: bool) -> Binding:
        with self._control.busy():
            self.versions.bind(holdings.memory, self._wiring.devices[1])
        return self._bind_to_snapshot(holdings, copies_source)

    def _pack_and_unpack(
        self, snapshot: Snapshot, holdings: Holdings, builder: TableBuilder, staged: Bools, address: Ints
    ) -> tuple[StepWork, StepWork]:
        receives = MessageList(builder.mine, builder.steps, RECEIVE)
        self._receiver = DeltaReceiver(receives, self._slots(address[receives.row]), self.versions, self._lengths)
        self._receiver.bind(holdings, builder, address, self._wiring.devices)
        sender = DeltaSender(snapshot, self._slots(address[snapshot.sends.row]), self.versions, self._lengths)
        return sender, self._receiver

    def begin(self, full: bool) -> str | None:
        assert self.snapshot
        self._wait_for_gpus()
        self._receiver.wire_bytes = 0
        with self._control.busy():
            stale = self.versions.begin(full)
        self.snapshot.begin(compare=self.versions.base != NO_VERSION)
        return stale

    def hear(self, notes: Mapping[int, str], full: bool) -> None:
        self.versions.hear(notes, full)

    def end(self, readable: bool) -> str | None:
        if readable:
            with self._control.busy():
                self.versions.end()
        fault, self._receiver.fault = self._receiver.fault, None
        return fault

    def succeed(self) -> None:
        self.versions.succeed()

    def statistics(self, sent: int, received: int) -> dict[str, Any]:
        assert self.snapshot
        return {
            "wire_bytes": sum(self._lengths.sent.values()),
            "received_wire_bytes": self._receiver.wire_bytes,
            "compared_elements": self.snapshot.compared_elements,
            "changed_elements": self.snapshot.changed_elements,
        }
