"""Proves arrival from the shards, with no gather.

A checksum is a sum of hashes of (index, value), so those of the regions of a tensor add up to the tensor's, whatever
the layout. Every region has one *owner*. Each process adds up, tensor by tensor, the checksums of its members, and the
owner takes its own away once for each member. Over all processes that comes to zero just when all members are equal.
"""

from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from affinec.cluster.control import Control
from affinec.engines.table import Copies
from affinec.errors import first_few
from affinec.geometry.columns import Bools, Ints, changes, order_by, sum_by
from affinec.ir.schedule import PlacedBatch
from affinec.lower.assignments import BlockLowering
from affinec.lower.plans import Replicas
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.tables import slices
from affinec.runtime.blame import processes_that_differ
from affinec.runtime.devices import Device
from affinec.runtime.votes import UNTOUCHED, AgreedError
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


class Verifier:
    def __init__(
        self, program: ProgramIR, holdings: Holdings, devices: tuple[Device, Device], control: Control
    ) -> None:
        self._control, self._devices = control, devices
        self._names = [tensor.name for tensor in program.plan.tensors]
        schedule, members = program.transfer_schedule, holdings.mine.members
        weights = np.zeros((len(members.flow), 3), np.int64)
        self._region = np.zeros(len(members.flow), np.int64)  # -1 for an addend, which equals nothing
        batch_of = np.zeros(len(self._names), np.int64)
        self._unverified, self._listed = np.zeros((2, len(self._names)), dtype=bool)
        for number, placed in enumerate(schedule.batches):
            template, tensors = placed.batch.template, placed.batch.tensors
            batch_of[tensors] = number
            self._unverified[tensors] = template.is_addend.any()
            self._listed[tensors] = len(set(template.storages[template.sources :])) == 1
        order = order_by(batch_of[members.tensor])
        for rows in np.split(order, np.flatnonzero(changes(batch_of[members.tensor[order]])))[1:]:
            placed = schedule.batches[batch_of[members.tensor[rows[0]]]]
            template = placed.batch.template
            weights[rows] = _weights(placed, control.process)[members.in_template[rows]]
            self._region[rows] = np.where(template.is_addend, -1, template.region_of)[members.in_template[rows]]

        self._tensor, self._weights = members.tensor, weights.view(np.uint64)
        needed = weights.any(axis=1)
        self._steps = [self._tables(holdings, needed & side) for side in (~members.is_target, members.is_target)]
        self._totals = np.zeros((len(self._names), 3), np.uint64)
        self._is_target, self._by_member = members.is_target, np.zeros(len(members.flow), np.uint64)

    @staticmethod
    def _tables(holdings: Holdings, chosen: Bools) -> list[tuple[Ints, Copies]]:
        """Reads the chosen members as the targets store them, in steps that leave time for heartbeats."""
        schedule, members, member = holdings.mine.schedule, holdings.mine.members, np.flatnonzero(chosen)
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

    def _reduce(self, columns: slice) -> Sums:
        def total(notes: list[str]) -> str:
            return sum(np.frombuffer(bytes.fromhex(note), "<u8") for note in notes).tobytes().hex()  # type: ignore[union-attr]

        mine = self._totals[:, columns]
        result = self._control.reduce(mine.astype("<u8").tobytes().hex(), total)
        return np.frombuffer(bytes.fromhex(result), "<u8").reshape(mine.shape)

    def _processes_behind(self, tensors: Ints, of_targets: bool) -> list[int]:
        counted = np.isin(self._tensor, tensors) & (self._region >= 0)
        table = np.column_stack([self._tensor, self._region, self._by_member.view(np.int64)])
        owned, held = table[counted & (self._weights[:, 2] == 1)], table[counted & (self._is_target == of_targets)]
        return processes_that_differ(self._control, owned, held)

    def _fail(self, wrong: Sums, problem: str, touched: bool) -> NoReturn:
        tensors = np.flatnonzero(wrong)
        names = first_few([f"`{self._names[tensor]}`" for tensor in tensors], _TENSORS_SHOWN)
        processes = self._processes_behind(tensors[:_TENSORS_SHOWN], of_targets=touched)
        where = f"{'process' if len(processes) == 1 else 'processes'} {first_few(processes, 8)}"
        state = "the targets were written" if touched else UNTOUCHED
        raise AgreedError(f"{where}: {problem} {names}; {state}", processes=processes, targets_touched=touched)

    def read_sources(self) -> None:
        """Before the run, which may overwrite sources that are also targets. It needs no peer."""
        self._totals[:] = self._by_member[:] = 0
        self._add(0)

    def check_sources(self) -> None:
        balance = self._reduce(slice(0, 1))[:, 0]
        if balance.any():
            self._fail(balance, "the source's replicas differ in", touched=False)

    def check_targets(self) -> tuple[dict[str, str], tuple[str, ...]]:
        """Returns the checksums by tensor, and the tensors whose values could not be checked."""
        self._add(1)
        balance, sums = self._reduce(slice(1, 3)).T
        if balance.any():
            self._fail(balance, "the targets do not hold the source's values of", touched=True)
        checksums = {self._names[tensor]: f"{int(sums[tensor]):016x}" for tensor in np.flatnonzero(self._listed)}
        return checksums, tuple(self._names[tensor] for tensor in np.flatnonzero(self._unverified))
