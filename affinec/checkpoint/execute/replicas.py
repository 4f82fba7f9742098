"""Reads the replicas of regions and hashes them: to add up a checksum, or to find replicas that differ."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from affinec.checkpoint.execute.workers import TASK_BYTES, Workers
from affinec.engines.table import READ
from affinec.formats.base import Checkpoint
from affinec.geometry.columns import Ints, changes, ints
from affinec.ir.dtypes import SIZES
from affinec.ir.layout import ONE
from affinec.ir.plan import Plan, Storage
from affinec.lower.assignments import Assignments, BlockLowering
from affinec.lower.gather import Gatherer, host_engine
from affinec.lower.plans import ROWS_AT_ONCE, BatchSources, Replicas
from affinec.lower.spaces import Shards
from affinec.plan.planner import plan_transfers

_CONFLICTS_SHOWN = 20


class ReplicaReader:
    """Reads every replica of some source members of a batch, region by region.

    If they are `counted` they make up the checksum, and are hashed unscaled and in the tensor's dtype. Otherwise they
    are only compared, as they are stored.
    """

    def __init__(self, plan: Plan, shards: Shards, batch: BatchSources, members: Ints, counted: bool) -> None:
        self._plan, self._batch, self.counted, template = plan, batch, counted, batch.template
        self._shards = shards  # of the plan's source
        self._members, self._ranks = Replicas(template, batch.spreads).of(members)
        self.first = changes(template.region_of[self._members])  # whether a replica is the first of its region
        self.elements = int(template.sizes.sum())
        widths = SIZES[ints([storage.dtype for storage in template.storages])][template.use[self._members]]
        self.nbytes = len(batch.batch.tensors) * int(template.sizes[template.region_of[self._members]] @ widths)

    def sums(self, source: Checkpoint, workers: Workers, share: slice = slice(None)) -> Iterator[tuple[str, str, int]]:
        """For each tensor: its name, two replicas that differ if any do, and the sum over its regions."""
        tensors, step = self._batch.batch.tensors, max(1, ROWS_AT_ONCE // len(self._members))
        first_of_region = np.flatnonzero(self.first)[np.cumsum(self.first) - 1]
        mine = np.arange(len(tensors))[share]
        for start in range(0, len(mine), step):
            some = mine[start : start + step]
            sums = _checksums(self._reads(some, source), workers).reshape(len(some), -1)
            for tensor, row in zip(some.tolist(), sums, strict=True):
                odd = np.flatnonzero(row != row[first_of_region])[:1]
                conflict = " and ".join(self._describe(tensor, index) for index in (*first_of_region[odd], *odd))
                yield self._plan.tensors[tensors[tensor]].name, conflict, sum(row[self.first].tolist())

    def _reads(self, tensors: Ints, source: Checkpoint) -> Assignments:
        template, members = self._batch.template, np.tile(self._members, len(tensors))
        blocks, buffers = self._batch.blocks(np.repeat(tensors, len(self._members)), members)
        unscaled = Storage(self._plan.tensors[self._batch.batch.tensors[0]].dtype, ONE, ())
        read = template.use[members]
        write = np.full_like(read, len(template.storages)) if self.counted else read
        lowering = BlockLowering((*template.storages, unscaled), source, source)
        shards = self._shards.number(buffers, np.tile(self._ranks, len(tensors)))
        return lowering.checksum_reads(blocks, shards, read, write)

    def _describe(self, tensor: int, replica: int) -> str:
        buffer = self._batch.batch.buffers[tensor, self._batch.template.use[self._members[replica]]]
        return f"`{self._plan.buffers[buffer].name}` on rank {self._ranks[replica]}"


def _checksums(reads: Assignments, workers: Workers) -> NDArray[np.uint64]:
    sums = np.zeros(len(reads), np.uint64)

    def task(part: Assignments, gatherer: Gatherer, _: object) -> int:
        for rows, copies in gatherer.loads(part):
            np.add.at(sums, rows, host_engine().checksums(copies))  # no other task has these rows
        return int(part.nbytes(READ).sum())

    workers.run(partial(task, part) for part in reads.split(TASK_BYTES))
    return sums


def _plan_of_reads(plan: Plan) -> Plan:
    """Copies the source's buffers that a plan reads, in whatever form, as they are."""
    source = plan.source
    wanted = {tensor.base for tensor in plan.target.held_tensors().values()}
    read = (
        buffer
        for buffer in source.buffers
        if any(source.tensors[part.tensor].base in wanted for part in buffer.parts)
        and not any(part.partial for part in buffer.parts)
    )
    plain = source.without_derivations()
    return plan_transfers(plain, replace(plain, buffers=tuple(read), drops=("*",)))


def readers_of_replicas(plan: Plan) -> list[ReplicaReader]:
    """For each region that a plan reads from one of several replicas, all that are stored as that one is."""
    plan = _plan_of_reads(plan) if plan.computes else plan
    readers, shards = [], Shards(plan.source)
    for batch in (BatchSources(plan, batch) for batch in plan.batches):
        template, (chosen, _, bounds) = batch.template, batch.chosen
        alike = batch.storage_numbers == batch.storage_numbers[chosen[bounds[:-1]]][template.region_of]
        members = np.flatnonzero(alike & (template.use < template.sources) & ~template.is_addend)
        regions = template.region_of[members]
        replicas = np.bincount(regions, Replicas(template, batch.spreads).count[members])
        if len(members := members[replicas[regions] > 1]):
            readers.append(ReplicaReader(plan, shards, batch, members, counted=False))
    return readers


def differing(
    readers: list[ReplicaReader], source: Checkpoint, workers: Workers, share: slice = slice(None)
) -> dict[str, str]:
    """By tensor, two replicas that differ. `share` picks some of each reader's tensors."""
    sums = (each for reader in readers for each in reader.sums(source, workers, share))
    return {name: conflict for name, conflict, _ in sums if conflict}


def describe_conflicts(conflicts: Mapping[str, str]) -> str:
    """A line for each of the first tensors whose replicas differ."""
    lines = [f"replicas of `{name}` differ: {conflict}" for name, conflict in conflicts.items()]
    if len(lines) > _CONFLICTS_SHOWN:
        lines[_CONFLICTS_SHOWN:] = [f"and those of {len(lines) - _CONFLICTS_SHOWN} more"]
    return "\n".join(lines)
