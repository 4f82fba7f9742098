"""What stands for a message on the wire."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from affinec.cluster.control import Control
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.bind.binding import Binding, BoundSteps, Holdings, StepWork
from affinec.runtime.bind.tables import TableBuilder
from affinec.runtime.delta.binding import SnapshotBinding
from affinec.runtime.delta.messages import Slots
from affinec.runtime.delta.sender import SnapshotSender
from affinec.runtime.delta.snapshot import Snapshot
from affinec.runtime.devices import wait_for_gpus
from affinec.runtime.wiring import Wiring
from affinec.schedule.expand.process import SEND


class Codec:
    """This one sends each message as it is. A subclass sends something else in its place.

    A run calls `begin`, maybe `copy_source`, `hear`, then packs and unpacks, and calls `end` and `succeed`. However it
    ends, it calls `stop`.
    """

    staged_directions: tuple[int, ...] = (SEND,)
    """Those in which no message is direct, where messages pass through the snapshot."""

    def __init__(self, control: Control, wiring: Wiring) -> None:
        self._control, self._wiring = control, wiring
        self._wait_for_gpus = partial(wait_for_gpus, control, wiring.gpus)
        self.snapshot: Snapshot | None = None

    def bind(self, holdings: Holdings, copies_source: bool) -> Binding:
        """The steps of a run. With `copies_source` they read nothing of the source after `copy_source`."""
        return self._bind_to_snapshot(holdings, True) if copies_source else self._wiring.bind(holdings, Binding)

    def _bind_to_snapshot(self, holdings: Holdings, copies_source: bool) -> Binding:
        wiring = self._wiring
        with self._control.busy():
            snapshot = self.snapshot = self.snapshot or Snapshot(
                holdings.mine, wiring.steps, wiring.devices, wiring.threads, self._wait_for_gpus
            )
        make_binding = partial(SnapshotBinding, snapshot, partial(self._pack_and_unpack, snapshot), copies_source)
        binding = wiring.bind(holdings, make_binding, self.staged_directions)
        with self._control.busy():
            snapshot.bind(holdings, len(wiring.arena))
        return binding

    def _pack_and_unpack(
        self, snapshot: Snapshot, holdings: Holdings, builder: TableBuilder, staged: Bools, address: Ints
    ) -> tuple[StepWork, StepWork]:
        unpack = BoundSteps(builder.unpacks(staged, address), len(builder.steps), self._wiring.devices)
        return SnapshotSender(snapshot, self._slots(address[snapshot.sends.row])), unpack

    def _slots(self, addresses: Ints) -> Slots:
        return Slots(addresses, self._wiring.gpus[0] if self._wiring.stages_on_gpu else None, self._wait_for_gpus)

    def begin(self, full: bool) -> str | None:
        """Returns a note for the other processes. With `full` it relies on no earlier run, and reads no buffer."""
        if self.snapshot:
            self.snapshot.begin(compare=False)
        return None

    def copy_source(self, binding: Binding) -> None:
        assert isinstance(binding, SnapshotBinding)
        self._wait_for_gpus()
        binding.copy_source(self._control.tick)
        self._wait_for_gpus()

    def hear(self, notes: Mapping[int, str], full: bool) -> None:
        """Takes what `begin` returned, by process, and whether any process asked for a full run."""

    def end(self, readable: bool) -> str | None:
        """Follows the last write to the targets, which are `readable` unless they have moved.

        Returns what was wrong with a message, if anything."""
        return None

    def succeed(self) -> None:
        """Hears that the run is right on all processes."""

    def stop(self) -> None:
        """Returns when no thread reads a buffer."""
        if self.snapshot:
            self.snapshot.stop()

    def statistics(self, sent: int, received: int) -> dict[str, Any]:
        """Its fields of `TransferStats`, for a run whose messages have these bytes."""
        return {"wire_bytes": sent, "received_wire_bytes": received}
