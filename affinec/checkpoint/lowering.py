"""Turns a plan into moves from addresses of the input to offsets in output files, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from affinec.checkpoint.moves import Moves
from affinec.checkpoint.places import Output, Places
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Bools, Ints, bounds_of, changes, gather_runs, ints, order_by
from affinec.ir.dtypes import SIZES
from affinec.ir.plan import Batch, Plan
from affinec.plan.addends import addend_groups

SLAB_ROWS = 1 << 14
"""About how many moves are held at once."""


class Holders(NamedTuple):
    """Members of a template, each on one rank."""

    member: Ints
    position: Ints  # of the rank in its buffer's spread


class BatchView:
    """A batch of a plan, with the addresses of its source."""

    def __init__(self, plan: Plan, batch: Batch, source: Places) -> None:
        self.batch, self.template, self._mesh, self.source = batch, batch.template, plan.source.mesh, source
        self.spreads = [plan.buffers[number].spread for number in batch.buffers[0]]
        self.dtypes = np.array([storage.dtype for storage in self.template.storages], np.int64)

    def holders(self, use: int, wanted: Bools | None = None) -> Holders:
        """The members of one use on every rank that has them, or on the wanted ranks."""
        spread = self.spreads[use]
        positions = np.arange(len(spread.ranks)) if wanted is None else np.flatnonzero(wanted[spread.ranks])
        positions = positions[np.argsort(spread.variants[positions], kind="stable")]
        bounds = bounds_of(np.bincount(spread.variants[positions], minlength=len(spread.ranks_by_variant)))
        members = np.flatnonzero(self.template.use == use)
        rows, items = gather_runs(bounds, self.template.variant[members])
        return Holders(members[rows], positions[items])

    def space(self, tensors: Ints, holders: Holders, places: Places, skip: int = 0) -> tuple[Ints, Ints, Ints]:
        """For each of some tensors and each holder: its row of `places`, and its address and strides in bytes.

        The plan's first `skip` buffers are not those of `places`.
        """
        use = self.template.use[holders.member]
        size = SIZES[self.dtypes[use]]
        rows = places.first[self.batch.buffers[tensors[:, None], use] - skip] + holders.position
        offset = (self.batch.bases[tensors[:, None], use] + self.template.offset[holders.member]) * size
        strides = np.tile(self.template.strides[holders.member] * size[:, None], (len(tensors), 1))
        return rows.reshape(-1), (places.address[rows] + offset).reshape(-1), strides

    def factors(self, read: Ints, written: int | None) -> np.ndarray:
        """What the values of the uses `read` are multiplied by, to be stored as the use `written` or unscaled."""
        scale = 1 if written is None else self.template.storages[written].scale
        return np.array([float(scale / storage.scale) for storage in self.template.storages])[read]

    @cached_property
    def stored_as_wanted(self) -> Bools:
        """Whether each member is stored as the targets of its region are."""
        template = self.template
        numbers = {storage: use for use, storage in enumerate(template.storages)}
        storage = ints([numbers[storage] for storage in template.storages])[template.use]
        return storage == storage[template.bounds[1:] - 1][template.region_of]

    @cached_property
    def _chosen(self) -> tuple[Holders, Ints]:
        """[region, addend]: what to read; and the number of addends. A replica that needs no conversion is best."""
        template = self.template
        order = order_by(template.region_of, template.use >= template.sources, ~self.stored_as_wanted)
        member = order[changes(template.region_of[order])]
        position = np.zeros_like(member)
        for use in range(template.sources):
            mine = template.use[member] == use
            position[mine] = np.unique(self.spreads[use].variants, return_index=True)[1][template.variant[member[mine]]]

        is_sum = np.array([bool(storage.partial) for storage in template.storages])[template.use[member]]
        sums = {region: self._addends(region, member[region]) for region in np.flatnonzero(is_sum).tolist()}
        counts = np.ones_like(member)
        counts[list(sums)] = [len(addends) for addends in sums.values()]
        member, position = (np.repeat(column[:, None], counts.max(initial=1), axis=1) for column in (member, position))
        for region, addends in sums.items():
            member[region, : len(addends)], position[region, : len(addends)] = zip(*addends, strict=True)
        return Holders(member, position), counts

    def _addends(self, region: int, first: int) -> list[tuple[int, int]]:
        template, held = self.template, {}
        for member in range(*template.bounds[region : region + 2]):
            if template.use[member] < template.sources:
                spread = self.spreads[template.use[member]]
                for rank in spread.ranks_by_variant[template.variant[member]]:
                    held[rank] = (member, int(spread.ranks.searchsorted(rank)))
        group, *_ = addend_groups(self._mesh, template.storages[template.use[first]].partial, held)
        return [held[rank] for rank in group]

    def moves(self, tensors: Ints, use: int, targets: Holders, output: Output, skip: int) -> Moves:
        """What fills one use of some tensors. A move's tag is the number of its file."""
        region = self.template.region_of[targets.member]
        chosen, counts = self._chosen
        rows, offset, strides = self.space(tensors, targets, output.places, skip)
        each = np.tile(region, len(tensors))
        blocks = Blocks(self.template.regions.shape[each], offset[:, None], strides[:, None])
        for addend in range(chosen.member.shape[1]):
            source = Holders(chosen.member[region, addend], chosen.position[region, addend])
            blocks = blocks.with_space(*self.space(tensors, source, self.source)[1:])
        read = self.template.use[chosen.member[each, 0]]
        dtypes = np.stack([self.dtypes[read], np.full_like(read, self.dtypes[use])], axis=1)
        return Moves(blocks, dtypes, self.factors(read, use), counts[each], output.file[rows])


class Lowering:
    def __init__(self, plan: Plan, source: Places, output: Output) -> None:
        self._views = [BatchView(plan, batch, source) for batch in plan.batches]
        self._output, self._skip = output, len(plan.source.buffers)

    def slabs(self, files: Sequence[int]) -> Iterator[Moves]:
        """The moves that fill some files, tagged by place in `files`. A slab is all the moves of a run of buffers."""
        output = self._output
        ranks, here = np.zeros(output.layout.size, bool), np.zeros(len(output.layout.buffers), bool)
        tags = np.full(len(output.files), -1)
        for tag, number in enumerate(files):
            ranks[output.files[number].rank], here[output.files[number].buffers], tags[number] = True, True, tag

        needs, rows = [], np.zeros(len(here), np.int64)
        for view in self._views:
            for use in range(view.template.sources, len(view.spreads)):
                buffers = view.batch.buffers[:, use] - self._skip
                if here[buffers].any() and len((targets := view.holders(use, ranks)).member):
                    needs.append((view, use, targets, buffers))
                    np.add.at(rows, buffers, len(targets.member) * here[buffers])
        slab = np.empty_like(rows)
        slab[output.order] = bounds_of(rows[output.order])[:-1] // SLAB_ROWS
        slab[~here] = -1

        for number in np.unique(slab[rows > 0]):
            parts = [
                view.moves(tensors, use, targets, output, self._skip)
                for view, use, targets, buffers in needs
                if len(tensors := np.flatnonzero(slab[buffers] == number))
            ]
            moves = Moves.concatenate(parts)
            moves.tag[:] = tags[moves.tag]
            yield moves[moves.tag >= 0]
