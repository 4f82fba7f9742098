"""Expands the templates for one process: every block of its buffers that takes part in a transfer.

A large model has millions of these *members*, as layers times experts times peers. So they are kept as *series*: one
member of a template, for all the tensors of its batch. The members of a series differ only in their *instance*: the
tensor, the buffer and the base address. All series of one use share one list of instances.

    series 0, from peer 0: 16 x 192 at offset 0      instances: tensor 3 in buffer 0 at base 0
    series 1, from peer 1: 16 x 192 at offset 3,072             tensor 4 in buffer 0 at base 6,144
                                                                tensor 9 in buffer 1 at base 0

Members are numbered series after series, here from 0 to 5, and are listed only when asked for.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Bools, Ints, bounds_of, changes, expand, gather_runs, ints, order_by
from affinec.ir.layout import LOCAL, Spread
from affinec.ir.schedule import Columns, Placement, Schedule

_TARGET_KEY = 1 << 40


def alignment_order(sizes: Ints) -> Ints:
    """Sorts multiples of 16 first and odd sizes last. Laid end to end in that order, each is aligned as its size is."""
    return -np.minimum(sizes & -sizes, 16)


def flow_key(is_target: Bools | bool, flow: Ints) -> Ints:
    """Sorts by flow, with all sources before all targets."""
    return is_target * _TARGET_KEY + flow


@dataclass(frozen=True, eq=False)
class Members(Columns):
    """A list of members. Where a process stores a region more than once, the first of these *leads* the others."""

    blocks: Blocks  # spaces LOGICAL and LOCAL
    buffer: Ints
    tensor: Ints
    storage: Ints
    flow: Ints
    in_template: Ints  # its number in the tensor's template
    use: Ints  # in that template
    is_target: Bools
    leads: Bools

    @cached_property
    def sizes(self) -> Ints:
        return self.blocks.sizes


def paired(read: Members, write: Members) -> Blocks:
    """Members of one region each, as blocks in the buffers of both."""
    return read.blocks.only(LOCAL).with_space(write.blocks.offset[:, LOCAL], write.blocks.strides[:, LOCAL])


@dataclass(frozen=True, eq=False)
class Instances(Columns):
    tensor: Ints
    buffer: Ints
    base: Ints  # is added to the LOCAL offset of a series


@dataclass(frozen=True, eq=False)
class Series(Columns):
    """The series of one process, by side, flow, alignment, batch and region.

    Every process that holds or needs a flow has all its regions, in the same order.
    """

    batch: Ints
    region: Ints  # in the batch's template, as are the next two
    in_template: Ints
    use: Ints
    storage: Ints
    flow: Ints
    is_target: Bools
    first_instance: Ints
    count: Ints  # of its instances, and so of its members
    blocks: Blocks  # spaces LOGICAL and LOCAL
    instances: Instances  # not by series

    @cached_property
    def sizes(self) -> Ints:
        return self.blocks.sizes

    @cached_property
    def leads(self) -> Bools:
        return changes(self.is_target, self.batch, self.region)

    @cached_property
    def bounds(self) -> Ints:
        """The number of each one's first member, and how many there are in all."""
        return bounds_of(self.count)

    def split(self, members: Ints) -> tuple[Ints, Ints]:
        """The series of some members, and the index of each in it."""
        series = np.searchsorted(self.bounds, members, side="right") - 1
        return series, members - self.bounds[series]

    def members(self, numbers: Ints) -> Members:
        series, index = self.split(numbers)
        blocks, instances = self.blocks[series], self.instances[self.first_instance[series] + index]
        blocks.offset[:, LOCAL] += instances.base
        shared = ("storage", "flow", "in_template", "use", "is_target", "leads")
        columns = {name: getattr(self, name)[series] for name in shared}
        return Members(blocks, instances.buffer, instances.tensor, **columns)

    def members_of(self, chosen: Bools) -> Ints:
        """The numbers of all members of the chosen series."""
        series, index = expand(self.count * chosen)
        return self.bounds[series] + index

    def members_in(self, buffers: Ints) -> Ints:
        """The numbers of all members in some buffers, ascending."""
        found = np.flatnonzero(np.isin(self.instances.buffer, buffers))
        first, end = np.searchsorted(found, [self.first_instance, self.first_instance + self.count])
        series, nth = expand(end - first)
        return self.bounds[series] + found[first[series] + nth] - self.first_instance[series]

    def for_all(self, by_instance: Bools) -> Bools:
        """By series: whether something holds for all its instances."""
        exceptions = bounds_of(~by_instance)
        return exceptions[self.first_instance] == exceptions[self.first_instance + self.count]

    def address_of(self, members: Ints, element: Ints) -> tuple[Ints, Ints]:
        """The buffer of each member, and where in it one of its elements is."""
        series, index = self.split(members)
        instance = self.first_instance[series] + index
        address = self.instances.base[instance] + self.blocks.address_of(series, element, LOCAL)
        return self.instances.buffer[instance], address

    def leader_of(self, members: Ints) -> Ints:
        series, index = self.split(members)
        return self.bounds[np.flatnonzero(self.leads)[np.cumsum(self.leads)[series] - 1]] + index

    def source_of(self, targets: Ints) -> Ints:
        """The source member of the same region as each target member. The process must hold them."""
        series, index = self.split(targets)
        leaders, flow = np.flatnonzero(self.leads), self.flow[series]
        keys = flow_key(self.is_target[leaders], self.flow[leaders])
        in_flow = np.cumsum(self.leads)[series] - 1 - np.searchsorted(keys, flow_key(True, flow))
        return self.bounds[leaders[np.searchsorted(keys, flow) + in_flow]] + index

    def with_addresses(self, chosen: Bools, offset: Ints, strides: Ints) -> Series:
        """The same with other LOCAL addresses for `members_of(chosen)`. Those of one series have the same strides."""
        series, index = expand(self.count * chosen)
        instances = replace(self.instances[self.first_instance[series] + index], base=offset)
        heads, first_instance = np.flatnonzero(index == 0), self.first_instance.copy()
        first_instance[chosen] = len(self.instances) + heads
        blocks = Blocks(self.blocks.shape, self.blocks.offset.copy(), self.blocks.strides.copy())
        blocks.offset[chosen, LOCAL], blocks.strides[chosen, LOCAL] = 0, strides[heads]
        instances = Instances.concatenate([self.instances, instances])
        return replace(self, blocks=blocks, first_instance=first_instance, instances=instances)


@dataclass(frozen=True, eq=False)
class _Uses(Columns):
    batch: Ints
    use: Ints  # in the batch's template
    storage: Ints
    is_target: Ints
    spread: Ints  # numbers the distinct pairs of a spread and a placement
    number: Ints  # among the uses of all templates
    axes: Ints  # of the template's blocks


class SeriesTable:
    """The members of all templates and the uses of all batches, from which the series of any process are picked."""

    def __init__(self, schedule: Schedule) -> None:
        batches = [placed.batch for placed in schedule.batches]
        templates = list(dict.fromkeys(batch.template for batch in batches))
        # The uses and the members of all templates are numbered on from one to the next.
        first_use = dict(zip(templates, bounds_of([len(each.storages) for each in templates]).tolist(), strict=False))
        self._blocks = Blocks.concatenate(
            [Blocks.empty(2), *(each.blocks(np.arange(len(each.use))) for each in templates)]
        )
        self._in_template = expand(ints([len(each.use) for each in templates]))[1]
        self._region = _joined(each.region_of for each in templates)
        keys = _joined((first_use[each] + each.use) << 32 | each.variant for each in templates)
        self._by_key = np.argsort(keys, kind="stable")
        self._keys = keys[self._by_key]

        self._spreads: dict[tuple[Spread, Placement], int] = {}
        rows = []
        for number, placed in enumerate(schedule.batches):
            template = placed.batch.template
            for use, (spread, storage) in enumerate(zip(placed.spreads, template.storages, strict=True)):
                is_target = use >= template.sources
                placement = placed.target if is_target else placed.source
                held = self._spreads.setdefault((spread, placement), len(self._spreads))
                stored, among_all = schedule.storage_numbers[storage], first_use[template] + use
                rows.append((number, use, stored, is_target, held, among_all, template.regions.axes))
        self._uses = _Uses(*ints(rows).reshape(-1, 7).T)
        self._first_instance = bounds_of(ints([len(batch.tensors) for batch in batches])[self._uses.batch])
        self._instances = Instances(
            _joined(np.tile(batch.tensors, batch.buffers.shape[1]) for batch in batches),
            _joined(batch.buffers.T.ravel() for batch in batches),
            _joined(batch.bases.T.ravel() for batch in batches),
        )
        self._flow, self._first_region = _joined(schedule.flow_of), bounds_of(list(map(len, schedule.flow_of)))

    def series_of(self, process: int) -> Series:
        found = (spread.variant_of(placement.rank_of.get(process)) for spread, placement in self._spreads)
        variant = ints([-1 if each is None else each for each in found])[self._uses.spread]
        held = np.flatnonzero(variant >= 0)
        uses, first_instance = self._uses[held], self._first_instance[held]
        first, end = (self._keys.searchsorted(uses.number << 32 | variant[held], side) for side in ("left", "right"))
        row, nth = expand(end - first)
        member = self._by_key[first[row] + nth]
        blocks, region = self._blocks[member], self._region[member]
        flow = self._flow[self._first_region[uses.batch[row]] + region]
        order = order_by(uses.is_target[row], flow, alignment_order(blocks.sizes), uses.batch[row], region)
        row, counts, axes = row[order], self._first_instance[held + 1] - first_instance, -uses.axes.max(initial=1)
        return Series(
            batch=uses.batch[row],
            region=region[order],
            in_template=self._in_template[member[order]],
            use=uses.use[row],
            storage=uses.storage[row],
            flow=flow[order],
            is_target=uses.is_target[row] == 1,
            first_instance=bounds_of(counts)[row],
            count=counts[row],
            blocks=Blocks(blocks.shape[:, axes:], blocks.offset, blocks.strides[:, :, axes:])[order],
            instances=self._instances[gather_runs(self._first_instance, held)[1]],
        )


def _joined(columns: Iterable[Ints]) -> Ints:
    return np.concatenate([ints([]), *columns])
