"""Lowers a plan for a reader that can reach every source shard, as in a checkpoint, so that no schedule is needed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from affinec.engines.table import READ
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Bools, Ints, bounds_of, changes, expand, gather_runs, ints, order_by
from affinec.ir.layout import LOCAL, Spread
from affinec.ir.plan import Batch, Plan, Template
from affinec.lower.assignments import Assignments, BlockLowering
from affinec.lower.computed import ComputedSpace
from affinec.lower.spaces import AddressSpace, Shards
from affinec.plan.addends import addend_groups

ROWS_AT_ONCE = 1 << 14
"""About how many assignments are held at once. This bounds the memory of their tables."""


class Replicas:
    """The ranks that store each member of a template: all, or only the `wanted` ones."""

    def __init__(self, template: Template, spreads: Sequence[Spread], wanted: Ints | None = None) -> None:
        # The variants of all uses are numbered on from one use to the next.
        first = bounds_of([len(spread.ranks_by_variant) for spread in spreads])
        ranks = np.concatenate([spread.ranks for spread in spreads])
        variants = np.concatenate([first[use] + spread.variants for use, spread in enumerate(spreads)])
        if wanted is not None:
            kept = np.isin(ranks, wanted)
            ranks, variants = ranks[kept], variants[kept]
        self._ranks, self._bounds = ranks[order_by(variants)], bounds_of(np.bincount(variants, minlength=first[-1]))
        self._variant = first[template.use] + template.variant
        self.count = np.diff(self._bounds)[self._variant]  # by member

    def lowest(self, members: Ints) -> Ints:
        """The lowest rank of each of some members."""
        return self._ranks[self._bounds[self._variant[members]]]

    def of(self, members: Ints) -> tuple[Ints, Ints]:
        """The member and the rank of every replica of some members, in their order."""
        rows, index = gather_runs(self._bounds, self._variant[members])
        return members[rows], self._ranks[index]


class BatchSources:
    """A batch of a plan, and which of its source members are read."""

    def __init__(self, plan: Plan, batch: Batch) -> None:
        self.batch, self.template, self._mesh = batch, batch.template, plan.source.mesh
        self.spreads = [plan.buffers[number].spread for number in batch.buffers[0]]
        self.target_buffers = batch.buffers[:, self.template.sources :] - len(plan.source.buffers)  # [tensor, use]

    def blocks(self, tensors: Ints, members: Ints) -> tuple[Blocks, Ints]:
        """A member of each tensor as a block in the spaces LOGICAL and LOCAL, and its buffer in the plan."""
        blocks, use = self.template.blocks(members), self.template.use[members]
        blocks.offset[:, LOCAL] += self.batch.bases[tensors, use]
        return blocks, self.batch.buffers[tensors, use]

    @cached_property
    def storage_numbers(self) -> Ints:
        """By member, a number that is equal where their storages are."""
        numbers = {storage: use for use, storage in enumerate(self.template.storages)}
        return ints([numbers[storage] for storage in self.template.storages])[self.template.use]

    @cached_property
    def stored_as_target(self) -> Bools:
        """Whether each member has the storage of the targets of its region."""
        return self.storage_numbers == self.storage_numbers[self.template.bounds[1:] - 1][self.template.region_of]

    @cached_property
    def chosen(self) -> tuple[Ints, Ints, Ints]:
        """The members to read, their ranks, and the bounds of each region's: one replica, or the addends of one sum.

        The planner left only replicas that give the same result, so the best is one that needs no conversion.
        """
        template, replicas = self.template, Replicas(self.template, self.spreads)
        order = order_by(template.region_of, template.use >= template.sources, ~self.stored_as_target)
        best = order[changes(template.region_of[order])]
        is_sum = template.is_addend[best]
        reads = [np.column_stack([best, replicas.lowest(best)])[~is_sum]]
        reads += [self._addends(member, replicas) for member in best[is_sum]]
        members, ranks = np.concatenate(reads).T
        order = order_by(template.region_of[members])
        return members[order], ranks[order], bounds_of(np.bincount(template.region_of[members]))

    def _addends(self, first: int, replicas: Replicas) -> Ints:
        """The member and the rank of each addend of the first complete group, in the region of the member `first`."""
        template = self.template
        members = np.arange(*template.bounds[template.region_of[first] :][:2])
        members, ranks = replicas.of(members[template.use[members] < template.sources])
        member_at = dict(zip(ranks.tolist(), members.tolist(), strict=True))
        group, *_ = addend_groups(self._mesh, template.storages[template.use[first]].partial, member_at)
        return ints([(member_at[rank], rank) for rank in group])


class PlanLowering:
    """Both address spaces number their shards as `Shards` does."""

    def __init__(
        self, plan: Plan, source: AddressSpace, target: AddressSpace, computed: ComputedSpace | None = None
    ) -> None:
        """`computed` is needed if the plan quantizes or dequantizes. Its members last for one run of assignments."""
        self._plan, self._source, self._target, self._computed = plan, source, target, computed
        self._batches = [BatchSources(plan, batch) for batch in plan.batches]
        self._source_shards, self._target_shards = Shards(plan.source), Shards(plan.target)

    def assignments(self, shards: Ints, order: Ints) -> Iterator[Assignments]:
        """What fills some target shards, a run of buffers at a time. `order` lists all the target's buffers.

        The key of an assignment is the number of its tensor in the plan.
        """
        buffers, ranks = self._target_shards.buffers_and_ranks(shards)
        wanted_ranks = np.unique(ranks)
        rows, needs = np.zeros(len(order), np.int64), []  # how many assignments each buffer takes, and their targets
        for batch in self._batches:
            template, replicas = batch.template, Replicas(batch.template, batch.spreads, wanted_ranks)
            by_use = order_by(template.use)
            members, ranks = replicas.of(by_use[template.use[by_use] >= template.sources])
            counts = np.bincount(template.use[members], minlength=len(batch.spreads))[template.sources :]
            np.add.at(rows, batch.target_buffers, np.broadcast_to(counts, batch.target_buffers.shape))
            needs.append((batch, members, ranks, bounds_of(counts)))
        rows[np.bincount(buffers, minlength=len(order)) == 0] = 0
        run_of = np.full_like(rows, -1)
        run_of[order] = np.where(rows[order], bounds_of(rows[order])[:-1] // ROWS_AT_ONCE, -1)

        for run in np.unique(run_of[rows > 0]):
            parts = []
            if self._computed:
                self._computed.forget_members()
            for batch, members, ranks, bounds in needs:
                tensors, uses = np.nonzero(run_of[batch.target_buffers] == run)
                if len(tensors):
                    each, index = gather_runs(bounds, uses)
                    parts.append(self._assign(batch, tensors[each], members[index], ranks[index], shards))
            yield Assignments.concatenate(parts)

    def _assign(self, batch: BatchSources, tensors: Ints, members: Ints, ranks: Ints, wanted: Ints) -> Assignments:
        """One assignment for each target member of a tensor on a rank, if its shard is wanted."""
        template, (read_members, read_ranks, bounds) = batch.template, batch.chosen
        targets, buffers = batch.blocks(tensors, members)
        shards = self._target_shards.number(buffers - len(self._plan.source.buffers), ranks)
        kept = np.flatnonzero(np.isin(shards, wanted))
        regions = template.region_of[members[kept]]
        addends = np.diff(bounds)[regions]
        each, addend = expand(addends)
        rows, reads = kept[each], bounds[regions[each]] + addend

        sources, buffers = batch.blocks(tensors[rows], read_members[reads])
        blocks = sources.only(LOCAL).with_space(targets.offset[rows, LOCAL], targets.strides[rows, LOCAL])
        ends = [self._source_shards.number(buffers, read_ranks[reads]), shards[rows]]
        if self._computed and template.storages[0].computed:
            blocks.offset[:, READ], blocks.strides[:, READ] = self._computed.address(
                sources, ends[0], batch.batch.tensors[tensors[rows]], template.use[read_members[reads]]
            )
        read, write = template.use[read_members[bounds[regions]]], template.use[members[kept]]
        made = BlockLowering(template.storages, self._source, self._target).assign(blocks, ends, read, write, addends)
        return replace(made, key=batch.batch.tensors[tensors[kept]][made.key])
