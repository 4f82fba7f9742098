"""Runs the stage of `scales.py` among real processes. Its small transfers share the control of the main one."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch.distributed as dist

from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.cluster.rendezvous import Meeting
from affinec.ir.dtypes import DType
from affinec.runtime.bind.binding import Binding, Holdings
from affinec.runtime.bind.buffers import Side
from affinec.runtime.devices import HOST, wait_for_gpus
from affinec.runtime.pipeline import Pipeline
from affinec.runtime.stages.merges import MergingEngine
from affinec.runtime.stages.overflow import too_large
from affinec.runtime.stages.scales import ScaleStage, largest_peaks
from affinec.runtime.wiring import Wiring, describe, summarize
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR


class Connection(NamedTuple):
    """What the main transfer was opened with."""

    control: Control
    transport: str
    meeting: Meeting
    store: dist.Store
    resources: contextlib.ExitStack


class _SmallTransfer:
    def __init__(
        self, name: str, program: ProgramIR, source: Mapping[str, Any], target: Mapping[str, Any], main: Connection
    ) -> None:
        self._program, self._target, self._control = program, target, (control := main.control)
        with all_or_none(control):
            self._mine = program.schedule(control.process)
            holdings = self._hold(source)
        note = describe(holdings, program.digest, main.transport, False) | {"address": main.meeting.address}
        summary = control.reduce(note, summarize)
        self._wiring = Wiring(control, holdings, steps_of(self._mine), summary, main.resources, False)
        # A second NCCL communicator would take more memory than all the scales.
        on_host = main.transport != "gloo" and set(summary["devices"]) == {HOST}
        meeting, spin = main.meeting._replace(nonce=f"{main.meeting.nonce}-{name}"), control.spin
        self._wiring.open("auto" if on_host else "gloo", meeting, dist.PrefixStore(name, main.store))
        control.spin = spin
        self._merging = self._wiring.devices[0].engine = MergingEngine(self._wiring.devices[0], holdings.memory)

    def _hold(self, source: Mapping[str, Any]) -> Holdings:
        sides = (
            Side(self._program, self._mine.process, *side) for side in (("source", source), ("target", self._target))
        )
        return Holdings(self._program, self._mine, *sides)

    def bind(self, source: Mapping[str, Any]) -> None:
        holdings = self._hold(source)
        self._merging.memory = holdings.memory
        binding = self._wiring.bind(holdings, Binding)
        self._pipeline = Pipeline(self._control, self._wiring, binding, self._program.transfer_schedule.depth)

    def run(self) -> int:
        """Returns the bytes sent."""
        return self._pipeline.run([], lambda: None, None)[0]


class ScaleExchanges:
    """The `Stage` of a transfer that quantizes or dequantizes."""

    reads_source = True

    def __init__(
        self, stage: ScaleStage, holdings: Holdings, wiring: Wiring, main: Connection, narrowest: Mapping[str, DType]
    ) -> None:
        """`narrowest` has the dtype that a tensor's dequantized values must fit in, if that is to be checked."""
        self._narrowest = narrowest
        device, self._wait_for_gpus = wiring.devices[0], partial(wait_for_gpus, main.control, wiring.gpus)
        self._stage, self._control, (_, fetch, share, _) = stage, main.control, stage.programs
        with all_or_none(main.control):
            device.engine = stage.open(device)
        source = holdings.memory.source.with_adapters
        self._fetch = fetch and _SmallTransfer("fetch", fetch, source, stage.fetched(), main)
        self._share = share and _SmallTransfer("share", share, stage.maxima(), stage.inboxes(), main)
        if self._share:
            self._share.bind(stage.maxima())
        self.sent_bytes = 0

    def bind(self, holdings: Holdings) -> None:
        self._stage.bind(holdings.memory)
        if self._fetch:
            self._fetch.bind(holdings.memory.source.with_adapters)

    def run(self, ready: bool) -> str | None:
        """If any process is not `ready`, nothing is read. The vote that follows then refuses the run."""
        self.sent_bytes, has_peaks = 0, self._stage.programs.readings.peak_count > 0
        if (self._fetch or self._share or has_peaks) and self._control.agree(None if ready else True):
            return None
        if not ready:
            return None
        if self._fetch:
            self.sent_bytes += self._fetch.run()
        with self._control.busy():
            self._stage.find_maxima()
        self._wait_for_gpus()
        if self._share:
            self.sent_bytes += self._share.run()
        self._stage.make_scales(self._control.reduce(self._stage.peaks(), largest_peaks) if has_peaks else [])
        self._wait_for_gpus()
        largest = self._stage.largest_values() if self._narrowest else ()
        faults = (too_large(name, "may reach", value, self._narrowest) for name, value in largest)
        return next(filter(None, faults), None)
