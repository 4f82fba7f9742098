"""Binds one process's schedule to its buffers, once, so that a run only replays steps."""

from __future__ import annotations

from functools import partial
from typing import Protocol

import numpy as np
import torch

from affinec.engines.table import WRITE, BoundInTurn, Copies
from affinec.errors import TransferError
from affinec.geometry.columns import Bools, Ints, bounds_of, ceildiv, sum_by
from affinec.ir.dtypes import SIZES
from affinec.lower.assignments import clear_padding
from affinec.runtime.bind.aliasing import find_aliases
from affinec.runtime.bind.buffers import Memory, Side
from affinec.runtime.bind.tables import CopyTable, TableBuilder, in_steps, through_staging
from affinec.runtime.devices import HOST, Device
from affinec.schedule.expand.process import RECEIVE, SEND, ProcessSchedule
from affinec.schedule.expand.steps import Steps
from affinec.schedule.program import ProgramIR

_LOCAL_STEP = (1 << 20, 32 << 20)  # the least and the most bytes that the CPU copies between two looks at its peers
_BOUNCE = 8 << 20


class StepWork(Protocol):
    busy: list[bool]  # by step: whether there is anything to do

    def run(self, step: int) -> None: ...


class BoundSteps(BoundInTurn):
    """A table, bound to the engine of each side's device."""

    def __init__(self, table: CopyTable, count: int, devices: tuple[Device, Device], reread: bool = False) -> None:
        self.count = count
        self.busy: list[bool] = (np.bincount(table.step, minlength=count) > 0).tolist()
        super().__init__([])
        side = table.on_target & (devices[0] is not devices[1])
        for on_target in np.unique(side).tolist():
            rows = np.flatnonzero(side == on_target)
            rows = rows[np.argsort(table.step[rows], kind="stable")]
            bounds = bounds_of(np.bincount(table.step[rows], minlength=count))
            self.parts.append(devices[on_target].engine.bind(table.copies[rows], bounds, np.full(count, reread)))

    @staticmethod
    def of(table: CopyTable, devices: tuple[Device, Device], reread: bool = False) -> BoundSteps:
        return BoundSteps(table, int(table.step.max(initial=-1)) + 1, devices, reread)


class Holdings:
    """A process's buffers, checked against its schedule. Making it touches no buffer and talks to no peer."""

    def __init__(self, program: ProgramIR, mine: ProcessSchedule, source: Side, target: Side) -> None:
        self.mine = mine
        self.memory = Memory(program, source, target)
        self.aliases = find_aliases(program, mine.series, self.memory)
        self.device_names = (source.device or target.device or HOST, target.device or source.device or HOST)
        self.two_devices = len(set(self.device_names)) > 1
        routes = mine.routes(RECEIVE)
        self.makes_sums = bool(routes.is_addend.any())
        self.has_addends = bool(mine.routes(SEND).is_addend.any())
        if self.two_devices and (routes.is_local & routes.is_addend).any():
            raise TransferError(
                f"a process that sums its own addend needs source and target on one device, "
                f"not on {source.device} and {target.device}"
            )

    @property
    def bounce_bytes(self) -> int:
        """The staging that local copies need on their way from one device to the other."""
        if not self.two_devices or not self.mine.local_copy_bytes:
            return 0
        budget = self.mine.schedule.budget
        room = min(_BOUNCE, budget.bytes_per_peer, budget.total_bytes)
        return 1 << room.bit_length() - 1


class Runs:
    """Which messages are one run of memory, and so need no staging."""

    def __init__(self, holdings: Holdings, steps: Steps) -> None:
        mine, self._memory, self._nbytes = holdings.mine, holdings.memory, steps.nbytes
        sides = list(zip(mine.payloads, steps.messages, strict=True))
        direct = [payload.direct(messages) for payload, messages in sides]
        self._buffer, self._element = np.hstack([payload.first_address(messages) for payload, messages in sides])
        self.contiguous: Bools = np.concatenate(direct) & (self._memory.form[self._buffer] == 0)
        on_host = np.array([name == HOST for name in holdings.device_names])
        self.on_host: Bools = on_host[(self._buffer >= self._memory.first_target).astype(np.int64)]

    def bytes_of(self, message: int) -> torch.Tensor:
        return self._memory.bytes_of(*(int(column[message]) for column in (self._buffer, self._element, self._nbytes)))


class Binding:
    """Every step of a run."""

    def __init__(
        self, holdings: Holdings, steps: Steps, devices: tuple[Device, Device], staged: Bools, address: Ints, arena: int
    ) -> None:
        """`staged` and `address` are by message; `arena` is the address of the process's own staging."""
        self.holdings, self.devices = holdings, devices
        self.sent, self.received = (
            sum_by(steps.step[steps.of(way)], steps.nbytes[steps.of(way)], len(steps)).tolist()
            for way in (SEND, RECEIVE)
        )
        builder = TableBuilder(holdings.mine, steps, holdings.memory, holdings.aliases)
        early, late, between_targets, self.local_bytes = builder.local()
        padding = clear_padding(holdings.memory.target.held, holdings.memory)
        early = Copies.concatenate([self._bind_own_reads(builder, early, arena), padding])
        self._bind_messages(builder, staged, address)
        self.sums = partial(builder.sums, staged, address)
        """Builds the table of the sums among the unpacks."""

        # The CPU spreads its local copies over the steps of the messages, so that they fill the time it waits.
        share = ceildiv(int((early.blocks.sizes * SIZES[early.dtypes[:, WRITE]]).sum()), max(len(steps), 1))
        step = int(np.clip(share, *_LOCAL_STEP)) if devices[1].name == HOST else None
        self.local = BoundSteps.of(in_steps(early, step), devices)
        self.last = [BoundSteps.of(in_steps(each, step), devices) for each in (late, between_targets) if len(each)]

    def _bind_own_reads(self, builder: TableBuilder, early: Copies, arena: int) -> Copies:
        """Of the copies from the process's source to its target, returns those that the target's device runs."""
        crossing = early if self.holdings.two_devices else early[:0]
        table = through_staging(crossing, arena, self.holdings.bounce_bytes or 1)
        self.bounce = BoundSteps.of(table, self.devices, reread=True)
        return early[len(crossing) :]

    def _bind_messages(self, builder: TableBuilder, staged: Bools, address: Ints) -> None:
        count = len(builder.steps)
        self.pack: StepWork = BoundSteps(builder.packs(staged, address), count, self.devices, reread=True)
        self.unpack: StepWork = BoundSteps(builder.unpacks(staged, address), count, self.devices)
