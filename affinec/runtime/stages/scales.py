"""One process's scales: the stage before a transfer that quantizes or dequantizes.

    fetch -> find maxima -> share maxima and peaks -> make scales -> the transfer, which quantizes as it packs

The first and the third are exchanges (plan/exchanges.py), which the owner of the stage runs. A table on the source's
device is the only memory that the stage needs: values are computed straight into messages and targets.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from affinec.compiler import run_passes
from affinec.engines.table import STORED_SCALE, WANTED_SCALE, BlockCopies, BlockWork, BoundCopies, Engine, ScaleWork
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.ir.budget import TransferEndpoints, rank_at
from affinec.ir.dtypes import DType
from affinec.ir.layout import LOCAL, LOGICAL, Spec
from affinec.lower.computed import ComputedSpace
from affinec.lower.scale_table import F32_BYTES, ScaleBox, ScaleTable
from affinec.lower.spaces import AddressSpace
from affinec.plan.exchanges import GATHERED, Inbox, buffer_name, fetch_for, maxima_exchange
from affinec.plan.readings import Readings
from affinec.runtime.devices import Device
from affinec.runtime.stages.computing import ComputingEngine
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
        return ScalePrograms(readings, compiled(fetch_for(plan.source, readings)), compiled(share), inboxes)


class ScaleStage:
    def __init__(self, program: ProgramIR, programs: ScalePrograms, mine: ProcessSchedule) -> None:
        readings, rank = programs.readings, rank_at(program.endpoints.source, mine.process)
        self.programs, self._space = programs, ComputedSpace(program.plan, readings)
        variants = (reading.use.buffer.spread.variant_of(rank) for reading in readings.numbered)
        self._variants = {number: variant for number, variant in enumerate(variants) if variant is not None}
        self._table, self._wanted = ScaleTable(readings, LOCAL), dict[int, ScaleBox]()
        self._fetched: dict[str, tuple[int, int, DType]] = {}  # the start, the count and the dtype of each buffer
        self._inboxes: dict[int, tuple[int, int, DType]] = {}
        for number, variant in self._variants.items():
            self._lay_out(number, variant)
        self._largest = self._table.take(len(self._table.boxes[STORED_SCALE]) * F32_BYTES)
        self.mine = self._with_computed_addresses(mine)
        """The schedule to build copy tables from."""

    def _lay_out(self, number: int, variant: int) -> None:
        table, reading = self._table, self.programs.readings.numbered[number]
        if cover := reading.wanted:
            box = table.add_box(number, WANTED_SCALE, cover, cover.corner[variant], cover.extent[variant])
            self._wanted[number] = box
        if cover := reading.stored:
            box = table.add_box(number, STORED_SCALE, cover, cover.corner[variant], cover.extent[variant])
            self._fetched |= {buffer_name(number, each): box.place_of(each) for each in cover.all_scales}
        if gathered := reading.words.gathered:
            start, stop = gathered.bounds[variant : variant + 2].tolist()
            place = table.add_gathered(number, start, stop)
            self._fetched[buffer_name(number, GATHERED)] = place, stop - start, reading.dtype
        if inbox := self.programs.inboxes.get(number):
            (count,) = inbox.shapes[variant]
            self._inboxes[number] = table.take(count * F32_BYTES), count, DType.i32

    def _with_computed_addresses(self, mine: ProcessSchedule) -> ProcessSchedule:
        members = mine.series.members(mine.series.members_of(mine.is_computed))
        if not len(members):
            return mine
        offset, strides = self._space.address(members.blocks, members.buffer, members.tensor, members.use)
        other = ProcessSchedule(mine.overview, mine.process)
        other.series = mine.series.with_addresses(mine.is_computed, offset, strides)
        return other

    def open(self, device: Device) -> Engine:
        """Gets its memory, on the source's device. Returns the engine that the transfer must use there."""
        table, self._device, self._engine = self._table, device, device.engine
        self._bytes = device.allocate(max(table.nbytes, 1), on_host=False)
        table.address = self._bytes.data_ptr()
        for shape, start in table.shapes.items():
            self._write(start, ints(shape))
        clearing = table.clearing_maxima()
        self._clear = self._engine.bind(clearing, ints([0, len(clearing)]))
        self._scales = self._engine.bind_scales(*table.scale_runs())
        self._find_peaks, self._take_inboxes = map(self._raising, (table.finding_peaks(), self._from_inboxes()))
        stored = table.boxes[STORED_SCALE]
        places = self._largest + F32_BYTES * np.arange(len(stored))
        self._find_largest = self._raising(table.finding_largest(stored, places, step=0))
        self._computing = ComputingEngine(device, self._space, table)
        return self._computing

    def _raising(self, copies: BlockCopies) -> BoundCopies:
        return self._engine.bind_blocks(copies, ints([0, len(copies)]), BlockWork.MAXIMA)

    def _from_inboxes(self) -> BlockCopies:
        parts = [Blocks.empty(2)]
        for number, (start, _, _) in self._inboxes.items():
            blocks = self.programs.inboxes[number].in_cover.of(self._variants[number]).only(LOCAL, LOGICAL)
            starts = self._table.address + ints([start, self._wanted[number].factors])
            parts.append(Blocks(blocks.shape, starts + blocks.offset * F32_BYTES, blocks.strides * F32_BYTES))
        return BlockCopies.for_maxima(Blocks.concatenate(parts), DType.f32)

    def _view(self, start: int, count: int, dtype: DType) -> torch.Tensor:
        return self._bytes[start : start + count * dtype.size].view(getattr(torch, dtype.torch_name))

    def _write(self, start: int, values: NDArray[np.generic]) -> None:
        if len(values):
            self._device.copy_bytes(self._table.address + start, values.ctypes.data, values.nbytes)

    def _read(self, start: int, count: int) -> NDArray[np.float32]:
        values = np.zeros(count, np.float32)
        if count:
            self._device.copy_bytes(values.ctypes.data, self._table.address + start, values.nbytes)
        return values

    def fetched(self) -> dict[str, torch.Tensor]:
        """The target buffers of `programs.fetch`. Its source buffers are the transfer's."""
        return {name: self._view(*place) for name, place in self._fetched.items()}

    def maxima(self) -> dict[str, torch.Tensor]:
        """The source buffers of `programs.share`."""
        boxes = ((number, self._wanted[number]) for number in self._inboxes)
        return {str(number): self._view(box.factors, box.blocks, DType.i32) for number, box in boxes}

    def inboxes(self) -> dict[str, torch.Tensor]:
        """Its target buffers."""
        return {str(number): self._view(*place) for number, place in self._inboxes.items()}

    def bind(self, memory: AddressSpace) -> None:
        """Comes before any table of the transfer is bound to these buffers."""
        self._computing.memory, readings = memory, self.programs.readings.numbered
        held = ((n, readings[n].words.elements.of(self._variants[n]), readings[n].use.number) for n in self._wanted)
        reading, blocks = self._space.whole_reads(held, memory, self._table)
        self._find_maxima = self._raising(self._space.maxima_copies(reading, blocks, self._table))

    def find_maxima(self) -> None:
        """Of what this process holds, and after the fetch. On a GPU this only queues the work."""
        self._scales.run(ScaleWork.STORED)
        for work in (self._clear, self._find_maxima, self._find_peaks):
            work.run(0)

    def peaks(self) -> list[int]:
        """This process's, as their bits."""
        return self._read(self._table.peaks, self.programs.readings.peak_count).view(np.int32).tolist()

    def make_scales(self, peaks: list[int]) -> None:
        """After the maxima are shared. `peaks` are the `largest_peaks` of all processes."""
        self._write(self._table.peaks, np.array(peaks, np.int32))
        self._take_inboxes.run(0)
        self._scales.run(ScaleWork.GLOBAL)
        self._scales.run(ScaleWork.BLOCKS)

    def largest_values(self) -> Iterator[tuple[str, float]]:
        """After `find_maxima`: each tensor that is dequantized, and the most that its scales can give."""
        boxes = self._table.boxes[STORED_SCALE]
        self._write(self._largest, np.zeros(len(boxes), np.float32))
        self._find_largest.run(0)
        for box, factor in zip(boxes, self._read(self._largest, len(boxes)).tolist(), strict=True):
            yield box.cover.scales.base, factor * box.cover.quantization.scheme.codes.largest


def largest_peaks(peaks: Sequence[list[int]]) -> list[int]:
    """Magnitudes compare as their bits do, and a NaN is then the largest of all."""
    return np.max(peaks, axis=0).tolist()
