"""One process's scales: the stage before a transfer that quantizes or dequantizes.

    fetch stored scales -> find maxima -> share maxima -> make scales -> the transfer, which quantizes as it packs

The first and the third are small transfers of their own (plan/exchanges.py), which the owner of the stage runs. The
scales are the only memory that the stage needs: values are computed straight into messages and targets.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from affinec.compiler import run_passes
from affinec.engines.table import (
    READ,
    STORED_SCALE,
    WANTED_SCALE,
    WRITE,
    BlockCopies,
    BlockWork,
    BoundCopies,
    Copies,
    Engine,
)
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Bools, Ints, expand, ints
from affinec.ir.budget import TransferEndpoints, rank_at
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL, LOGICAL, Spec
from affinec.lower.computed import ComputedSpace, ScalePlace, turn_into_scales
from affinec.lower.spaces import AddressSpace
from affinec.plan.exchanges import Inbox, maxima_exchange, scale_fetch
from affinec.plan.readings import Readings
from affinec.runtime.devices import HOST, Device
from affinec.schedule.expand.process import ProcessSchedule
from affinec.schedule.program import ProgramIR


class ScalePrograms(NamedTuple):
    """What all processes of a program derive alike."""

    readings: Readings
    fetch: ProgramIR | None
    share: ProgramIR | None
    inboxes: dict[int, Inbox]

    @staticmethod
    def of(program: ProgramIR) -> ScalePrograms | None:
        """None if the program only copies."""
        plan = program.plan
        if not plan.computes:
            return None

        def compiled(spec: Spec | None) -> ProgramIR | None:
            if spec is None:
                return None
            endpoints = TransferEndpoints(program.endpoints.source, program.endpoints.source)
            (small,), schedule = run_passes([spec], endpoints, program.budget, program.topology)
            return ProgramIR(small, endpoints, program.topology, schedule)

        readings = Readings(plan.source, plan.target)
        share, inboxes = maxima_exchange(plan.source, readings)
        return ScalePrograms(readings, compiled(scale_fetch(plan.source, readings)), compiled(share), inboxes)


class ScaleStage:
    """Its table has the new scales, then the new ones that are powers of two, then the stored ones."""

    def __init__(self, program: ProgramIR, programs: ScalePrograms, mine: ProcessSchedule) -> None:
        self.programs, self._space = programs, ComputedSpace(program.plan, programs.readings)
        rank = rank_at(program.endpoints.source, mine.process)
        variants = (reading.use.buffer.spread.variant_of(rank) for reading in self._space.readings)
        self._variants = {number: variant for number, variant in enumerate(variants) if variant is not None}
        self._places: dict[int, dict[int, ScalePlace]] = {WANTED_SCALE: {}, STORED_SCALE: {}}
        self._size = 0
        self._plain_end = self._lay_out(WANTED_SCALE, power_of_two=False)
        self._new_end = self._lay_out(WANTED_SCALE, power_of_two=True)
        self._lay_out(STORED_SCALE)
        self.mine = self._with_computed_addresses(mine)
        """The schedule to build copy tables from."""

    def _lay_out(self, space: int, power_of_two: bool | None = None) -> int:
        for number, variant in self._variants.items():
            reading = self._space.readings[number]
            cover = reading.wanted if space == WANTED_SCALE else reading.stored
            if cover and power_of_two in (None, cover.power_of_two):
                place = self._places[space][number] = ScalePlace(
                    self._size, cover.corner[variant], cover.extent[variant]
                )
                self._space.keep(number, space, cover, place)
                self._size = place.stop
        return self._size

    def _with_computed_addresses(self, mine: ProcessSchedule) -> ProcessSchedule:
        members = mine.series.members(mine.series.members_of(mine.is_computed))
        if not len(members):
            return mine
        offset, strides = self._space.address(members.blocks, members.buffer, members.tensor, members.use, LOCAL)
        other = ProcessSchedule(mine.overview, mine.process)
        other.series = mine.series.with_addresses(mine.is_computed, offset, strides)
        return other

    def open(self, device: Device) -> Engine:
        """Gets its memory, on the source's device. Returns the engine that the transfer must use there."""
        self._device, self._engine, nbytes = device, device.engine, max(self._size, 1) * DType.f32.size
        self._on_host = self._on_device = device.allocate(nbytes, on_host=True).view(torch.float32)
        if device.name != HOST:
            self._on_device = device.allocate(nbytes, on_host=False).view(torch.float32)
            self._upload, self._download = (
                self._copier(*ends) for ends in ((self._on_host, self._on_device), (self._on_device, self._on_host))
            )
        self._new: NDArray[np.float32] = self._on_host.numpy()[: self._new_end]
        self._open_inbox()
        return _ComputingEngine(device.engine, self._space, self._on_device.data_ptr(), lambda: self._memory)

    def _copier(self, source: torch.Tensor, target: torch.Tensor) -> BoundCopies:
        """Of the new scales."""
        blocks = Blocks(ints([[self._new_end]]), ints([[source.data_ptr(), target.data_ptr()]]), np.full((1, 2, 1), 4))
        copies = Copies.of(blocks, DType.f32, DType.f32)[: int(self._new_end > 0)]
        return self._engine.bind(copies, ints([0, len(copies)]))

    def _open_inbox(self) -> None:
        inboxes = self.programs.inboxes
        self._sharing = [number for number in self._variants if number in inboxes]
        places = [ints([])]
        for number in self._sharing:
            blocks = inboxes[number].in_cover.of(self._variants[number])  # they lie end to end in the inbox
            places.append(self._places[WANTED_SCALE][number].start + blocks.address_of(*expand(blocks.sizes), LOGICAL))
        self._inbox_sizes, self._inbox_places = list(map(len, places[1:])), np.concatenate(places)
        self._inbox = torch.empty(len(self._inbox_places), dtype=torch.int32, device=HOST)

    def fetched(self) -> dict[str, torch.Tensor]:
        """The target buffers of `programs.fetch`. Its source buffers are the transfer's."""
        return {str(n): self._on_device[place.start : place.stop] for n, place in self._places[STORED_SCALE].items()}

    def maxima(self) -> dict[str, torch.Tensor]:
        """The source buffers of `programs.share`, in host memory."""
        bits, places = self._on_host.view(torch.int32), self._places[WANTED_SCALE]
        return {str(number): bits[places[number].start : places[number].stop] for number in self._sharing}

    def inboxes(self) -> dict[str, torch.Tensor]:
        """Its target buffers."""
        return dict(zip(map(str, self._sharing), self._inbox.split(self._inbox_sizes or [0]), strict=False))

    def bind(self, memory: AddressSpace) -> None:
        """Comes before any table of the transfer is bound to these buffers."""
        self._memory, readings = memory, self._space.readings
        held = (
            (number, readings[number].use.part.pieces.of(self._variants[number]), readings[number].use.number)
            for number in self._places[WANTED_SCALE]
        )
        reading, blocks = self._space.whole_reads(held, memory)
        copies = self._space.maxima_copies(reading, blocks, self._on_device.data_ptr())
        self._maxima = self._engine.bind_blocks(copies, ints([0, len(copies)]), BlockWork.MAXIMA)

    def find_maxima(self) -> None:
        """Of what this process holds. They are in host memory once the device's queued work is done."""
        self._new[:] = 0
        for work in [self._maxima] if self._device.name == HOST else [self._upload, self._maxima, self._download]:
            work.run(0)

    def make_scales(self) -> None:
        # Magnitudes compare as their bits do, and a NaN is then the largest of all.
        np.maximum.at(self._new.view(np.int32), self._inbox_places, self._inbox.numpy())
        turn_into_scales(self._new[: self._plain_end], power_of_two=False)
        turn_into_scales(self._new[self._plain_end :], power_of_two=True)
        if self._device.name != HOST:
            self._upload.run(0)


class _BoundTogether(NamedTuple):
    parts: list[BoundCopies]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def run(self, step: int) -> None:
        for part in self.parts:
            part.run(step)


class _ComputingEngine:
    """An engine that also reads computed addresses."""

    def __init__(self, engine: Engine, space: ComputedSpace, table: int, memory: Callable[[], AddressSpace]) -> None:
        self._engine, self._space, self._table, self._memory = engine, space, table, memory
        self.bind_blocks, self.bind_merges = engine.bind_blocks, engine.bind_merges

    def _apart(self, copies: Copies) -> tuple[Ints, Copies, Ints, BlockCopies]:
        """The plain copies and the block copies, each after their rows."""
        computes = self._space.reads_values(copies.blocks.offset[:, READ])
        plain, computed = np.flatnonzero(~computes), np.flatnonzero(computes)
        part, reading, blocks = self._space.real_reads(copies.blocks[computed], self._memory())
        rows = computed[part]
        part, block_copies = self._space.block_copies(
            reading, blocks, self._table, copies.dtypes[rows, WRITE], copies.factor[rows]
        )
        order = np.argsort(rows[part], kind="stable")
        return plain, self._space.reading_scales_at(copies[plain], self._table), rows[part][order], block_copies[order]

    def bind(self, copies: Copies, bounds: Ints, reread: Bools | None = None) -> BoundCopies:
        plain_rows, plain, block_rows, blocks = self._apart(copies)
        return _BoundTogether(
            [
                self._engine.bind(plain, np.searchsorted(plain_rows, bounds), reread),
                self._engine.bind_blocks(blocks, np.searchsorted(block_rows, bounds), BlockWork.WRITE),
            ]
        )

    def checksums(self, copies: Copies | BlockCopies) -> NDArray[np.uint64]:
        if isinstance(copies, BlockCopies):
            return self._engine.checksums(copies)
        plain_rows, plain, block_rows, blocks = self._apart(copies)
        sums = np.zeros(len(copies), np.uint64)
        sums[plain_rows] = self._engine.checksums(plain)
        np.add.at(sums, block_rows, self._engine.checksums(blocks))
        return sums
