"""Proves arrival from the shards, with no gather.

A checksum is a sum of hashes of (index, value), so those of the regions of a tensor add up to the tensor's, whatever
the layout. Every region has one *owner*. Each process adds up, tensor by tensor, the checksums of its members, and the
owner takes its own away once for each member. Over all processes that comes to zero just when all members are equal.
"""

import base64
import zlib
from functools import reduce
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from affinec.cluster.control import Control
from affinec.engines.table import Copies
from affinec.errors import first_few
from affinec.geometry.columns import Bools, Ints, changes, sum_by
from affinec.ir.schedule import PlacedBatch
from affinec.lower.assignments import BlockLowering
from affinec.lower.plans import Replicas
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.buffers import Memory
from affinec.runtime.bind.tables import slices
from affinec.runtime.blame import processes_that_differ
from affinec.runtime.devices import Device
from affinec.runtime.votes import UNTOUCHED, AgreedError, agree_on_faults
from affinec.schedule.expand.members import Members
from affinec.schedule.program import ProgramIR

_STEP_ELEMENTS = 1 << 26
_TENSORS_SHOWN = 20
Sums = NDArray[np.uint64]


def _weights(placed: PlacedBatch, process: int) -> Ints:
    """By member, what its checksum counts for in: the source's balance, the target's balance, and the tensor's sum."""
    template, replicas = placed.batch.template, Replicas(placed.batch.template, placed.spreads)
    is_target = template.use >= template.sources
    side = is_target.astype(np.int64)
    counted = np.flatnonzero(~template.is_addend)  # an addend equals nothing, so the first target owns a sum's region
    weights = np.zeros((len(side), 3), np.int64)
    weights[counted, side[counted]] = 1

    # The owner of a region is the lowest rank of its first member.
    owner = counted[changes(template.region_of[counted])]
    own_rank = np.where(
        is_target[owner], placed.target.rank_of.get(process, -1), placed.source.rank_of.get(process, -1)
    )
    owner = owner[replicas.lowest(owner) == own_rank]
    by_side = sum_by((2 * template.region_of + side)[counted], replicas.count[counted], 2 * len(template.regions))
    weights[owner, :2] -= by_side.reshape(-1, 2)[template.region_of[owner]]
    weights[owner, 2] = 1
    return weights


def _joining_ties(memory: Memory, members: Members, region: Ints, weights: Ints) -> Ints:
    """Members that are the same bytes, as under the two names of a tie, cannot differ. The first gets their weights."""
    blocks, buffer = members.blocks, members.buffer
    places = memory.address_of(buffer), memory.form[buffer], blocks.offset, blocks.strides.reshape(len(blocks), -1)
    keys = np.column_stack([members.tensor, region, members.storage, *places])
    _, first, same = np.unique(keys, axis=0, return_index=True, return_inverse=True)
    joined = np.zeros_like(weights)
    np.add.at(joined, first[same], weights)
    return joined


class Verifier:
    def __init__(
        self,
        program: ProgramIR,
        holdings: Holdings,
        devices: tuple[Device, Device],
        control: Control,
        replicas_only: bool,
    ) -> None:
        """With `replicas_only` it reads just the source members that have a replica, and can only `check_sources`."""
        self._control, self._devices, self._program = control, devices, program
        schedule, series = program.transfer_schedule, holdings.mine.series
        weights, region = np.zeros((len(series.flow), 3), np.int64), np.zeros(len(series.flow), np.int64)
        for number in np.unique(series.batch[~(series.is_target & replicas_only)]).tolist():
            placed, rows = schedule.batches[number], np.flatnonzero(series.batch == number)
            template = placed.batch.template
            weights[rows] = _weights(placed, control.process)[series.in_template[rows]]
            region[rows] = np.where(template.is_addend, -1, template.region_of)[series.in_template[rows]]

        needed = (weights[:, 0] != 0) & ~series.is_target if replicas_only else np.count_nonzero(weights, axis=1) > 0
        numbers = series.members_of(needed)
        members, of_series = series.members(numbers), series.split(numbers)[0]
        weights, region = weights[of_series], region[of_series]
        if replicas_only and len(numbers):
            weights = _joining_ties(holdings.memory, members, region, weights)
            members, weights, region = members[kept := weights[:, 0] != 0], weights[kept], region[kept]
        self.reads_any = bool(len(region))
        self._tensor, self._buffer, self._is_target = members.tensor, members.buffer, members.is_target
        self._weights, self._region = weights.view(np.uint64), region  # -1 for an addend
        self._steps = [self._tables(holdings, members, side) for side in (~members.is_target, members.is_target)]
        self._totals = np.zeros((len(program.plan.tensors), 3), np.uint64)
        self._by_member = np.zeros(len(region), np.uint64)

    @staticmethod
    def _tables(holdings: Holdings, members: Members, chosen: Bools) -> list[tuple[Ints, Copies]]:
        """Reads the chosen members as the targets store them, in steps that leave time for heartbeats."""
        schedule, member = holdings.mine.schedule, np.flatnonzero(chosen)
        if not len(member):
            return []
        read, write = members.storage[member], schedule.flows.stored_as[members.flow[member]]
        lowering = BlockLowering(schedule.storages, holdings.memory, holdings.memory)
        reads = lowering.checksum_reads(members.blocks[member], members.buffer[member], read, write)
        part, step, _, blocks = slices(reads.blocks, np.ones(len(reads), np.int64), _STEP_ELEMENTS)
        rows, copies = reads.parts(part, blocks).copies()
        return [(member[rows[step == each]], copies[step == each]) for each in np.unique(step)]

    def _add(self, side: int) -> None:
        for member, copies in self._steps[side]:
            sums = self._devices[side].engine.checksums(copies)
            np.add.at(self._totals, self._tensor[member], self._weights[member] * sums[:, None])
            np.add.at(self._by_member, member, sums)
            self._control.tick()

    def _reduce(self, column: int) -> Sums:
        """Over all processes. Zeros take next to no room, and most of them are zeros where nothing has a replica."""

        def as_text(sums: Sums) -> str:
            return base64.b64encode(zlib.compress(sums.astype("<u8").tobytes(), 1)).decode()

        def as_sums(text: str) -> Sums:
            return np.frombuffer(zlib.decompress(base64.b64decode(text)), "<u8")

        def total(notes: list[str]) -> str:
            return as_text(reduce(np.add, map(as_sums, notes)))

        return as_sums(self._control.reduce(as_text(self._totals[:, column]), total))

    def _processes_behind(self, tensors: Ints, of_targets: bool) -> list[int]:
        counted = np.isin(self._tensor, tensors) & (self._region >= 0)
        table = np.column_stack([self._tensor, self._region, self._by_member.view(np.int64)])
        owned, held = table[counted & (self._weights[:, 2] == 1)], table[counted & (self._is_target == of_targets)]
        return processes_that_differ(self._control, owned, held)

    def _fail(self, wrong: Sums, problem: str, touched: bool, help: str) -> NoReturn:
        tensors = np.flatnonzero(wrong)
        names = first_few([f"`{self._program.plan.tensors[tensor].name}`" for tensor in tensors], _TENSORS_SHOWN)
        processes = self._processes_behind(tensors[:_TENSORS_SHOWN], of_targets=touched)
        where = f"{'process' if len(processes) == 1 else 'processes'} {first_few(processes, 8)}"
        state = "the targets were written" if touched else UNTOUCHED
        raise AgreedError(
            f"{where}: {problem} {names}; {state}", help=help, processes=processes, targets_touched=touched
        )

    def read_sources(self) -> None:
        """Before the run, which may overwrite sources that are also targets. It needs no peer."""
        self._totals[:] = self._by_member[:] = 0
        self._add(0)

    def check_sources(self) -> None:
        if (balance := self._reduce(0)).any():
            help = "tie them again, or untie the target too and prepare anew"
            agree_on_faults(self._control, self._broken_tie(np.flatnonzero(balance)[0]), touched=False, help=help)
            help = (
                "processes that hold other values under one name, as pipeline stages and experts may, need a preset "
                "or a spec. If they are meant to differ, as running statistics are, pass the source as a dict that "
                "has them on one process only. `ignore` would leave the targets stale"
            )
            self._fail(balance, "the source's replicas differ in", False, help)

    def _broken_tie(self, tensor: int) -> str | None:
        """Two of this process's own source buffers that differ in a region of the tensor, in words."""
        first: dict[int, int] = {}
        for member in np.flatnonzero((self._tensor == tensor) & (self._region >= 0) & ~self._is_target).tolist():
            pair = [first.setdefault(self._region[member], member), member]
            names = [self._program.plan.buffers[number].name for number in self._buffer[pair]]
            if names[0] != names[1] and self._by_member[pair[0]] != self._by_member[member]:
                return f"the source's `{names[0]}` and `{names[1]}` were prepared as one tied tensor, and differ"
        return None

    def check_targets(self, help: str) -> None:
        self._add(1)
        if (balance := self._reduce(1)).any():
            self._fail(balance, "the targets do not hold the source's values of", True, help)

    def findings(self) -> tuple[dict[str, str], tuple[str, ...]]:
        """After `check_targets`: the checksums by tensor, and the tensors whose values could not be checked."""
        tensors, sums = self._program.plan.tensors, self._reduce(2).tolist()
        unverified, listed = np.zeros((2, len(tensors)), dtype=bool)
        for batch in self._program.plan.batches:
            unverified[batch.tensors] = batch.template.is_addend.any()
            listed[batch.tensors] = len(set(batch.template.storages[batch.template.sources :])) == 1
        checksums = {tensors[number].name: f"{sums[number]:016x}" for number in np.flatnonzero(listed)}
        return checksums, tuple(tensors[number].name for number in np.flatnonzero(unverified))
