"""The schedule of a whole transfer, in a form whose size does not grow with the model's depth or the tensors' size.

- A *flow* is all the regions, of all tensors, that the same processes hold and the same processes need. Laid end to
  end they are one stream of elements.
- A *hop* moves a range of a flow from one process to another. A *route* is a hop with its timing: it moves one *slice*
  of the range in each *wave*. A transfer with no relay and no sum has one wave.
- A *link* is an ordered pair of processes. In a wave, the slices of its routes are one stream of bytes, cut into
  messages of the link's `size`, at most one in each of the wave's rounds.

Rounds are numbered alike on all processes, and both ends of a message put it in the same round.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from affinec.errors import AffinecError
from affinec.geometry.columns import Bools, Ints, ceildiv, ints
from affinec.ir.budget import StagingBudget, TransferEndpoints
from affinec.ir.layout import LayoutIR, Spread
from affinec.ir.plan import Batch, Plan, Storage

_names: Callable[[Any], list[str]] = cache(lambda table: [item.name for item in fields(table)])


class Columns:
    """A table whose fields are columns of one length."""

    @classmethod
    def of(cls, **columns: ArrayLike) -> Self:
        """A table from columns that broadcast against each other."""
        arrays = np.broadcast_arrays(*columns.values())
        return cls(**{name: array.flatten() for name, array in zip(columns, arrays, strict=True)})

    def __len__(self) -> int:
        return len(getattr(self, _names(type(self))[0]))

    def __getitem__(self, rows: Ints | Bools | slice) -> Self:
        if not isinstance(rows, slice) and rows.dtype == bool:
            rows = np.flatnonzero(rows)
        return type(self)(*[getattr(self, name)[rows] for name in _names(type(self))])

    def columns(self) -> dict[str, Ints]:
        return {name: getattr(self, name) for name in _names(type(self))}

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        names, filled = _names(cls), [part for part in parts if len(part)]
        if len(filled) == 1:
            return filled[0]
        if not filled:
            return cls(**dict.fromkeys(names, ints([])))
        return cls(**{name: np.concatenate([getattr(part, name) for part in filled]) for name in names})


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the ranks of one side run."""

    process_of: Mapping[int, int]

    @cached_property
    def rank_of(self) -> dict[int, int]:
        return {process: rank for rank, process in self.process_of.items()}


@dataclass(frozen=True, eq=False)
class PlacedBatch:
    """A batch of the plan, with its ranks placed on processes."""

    batch: Batch
    spreads: tuple[Spread, ...]  # by use
    mesh: tuple[tuple[str, int], ...]  # the source's
    source: Placement
    target: Placement


def _placement(layout: LayoutIR, side: str, endpoints: TransferEndpoints) -> Placement:
    process_of = getattr(endpoints, side)
    for spread in {buffer.spread.key: buffer.spread for buffer in layout.buffers}.values():
        for rank in spread.ranks.tolist():
            if rank not in process_of:
                raise AffinecError(f"the endpoints give {side} rank {rank} no process")
    return Placement(process_of)


def place(plans: Sequence[tuple[Plan, TransferEndpoints]]) -> tuple[tuple[PlacedBatch, ...], tuple[int, ...]]:
    """The batches of all plans, with tensors and buffers numbered on from plan to plan, and the processes named."""
    batches = []
    processes: set[int] = set()
    tensors = buffers = 0
    for plan, endpoints in plans:
        source, target = _placement(plan.source, "source", endpoints), _placement(plan.target, "target", endpoints)
        processes.update(source.rank_of, target.rank_of)
        for batch in plan.batches:
            spreads = tuple(plan.buffers[number].spread for number in batch.buffers[0].tolist())
            batch = replace(batch, tensors=batch.tensors + tensors, buffers=batch.buffers + buffers)
            batches.append(PlacedBatch(batch, spreads, plan.source.mesh, source, target))
        tensors, buffers = tensors + len(plan.tensors), buffers + len(plan.buffers)
    return tuple(batches), tuple(sorted(processes))


@dataclass(frozen=True, eq=False)
class Flows(Columns):
    elements: Ints
    sent_as: Ints  # the storage in which a holder sends it, an index into `Schedule.storages`
    relayed_as: Ints  # the storage in which a target passes it on
    stored_as: Ints  # the storage of its targets


@dataclass(frozen=True, eq=False)
class Ranges(Columns):
    """The elements of a flow from `start` to `stop`."""

    flow: Ints
    start: Ints
    stop: Ints

    @property
    def elements(self) -> Ints:
        return self.stop - self.start


@dataclass(frozen=True, eq=False)
class ProcessPairs(Columns):
    sender: Ints
    receiver: Ints

    @property
    def is_local(self) -> Bools:
        return self.sender == self.receiver

    def crosses_nodes(self, per_node: int) -> Ints:
        """0 within a node and 1 between nodes."""
        return ints(self.sender // per_node != self.receiver // per_node)


@dataclass(frozen=True, eq=False)
class _SentRanges(ProcessPairs, Ranges):
    """What hops and routes share. One whose sender is its receiver is a local copy, or the receiver's own addend.

    A forwarded range may go on past the end of its flow, into the next ones that have the same receivers.
    """

    is_forward: Bools  # it reads what has arrived in the sender's target, and not the sender's source
    addend: Ints  # which addend of its sum it carries, in mesh order, or -1

    @property
    def is_addend(self) -> Bools:
        return self.addend >= 0

    @property
    def is_copy(self) -> Bools:
        return ~self.is_forward & ~self.is_addend

    def wire(self, flows: Flows) -> Ints:
        """The storage in which each travels."""
        return np.where(self.is_forward, flows.relayed_as[self.flow], flows.sent_as[self.flow])


@dataclass(frozen=True, eq=False)
class Hops(_SentRanges):
    """Who sends what to whom, with no timing yet. Only the scheduler sees these."""

    hops_before: Ints  # how many the range has made before this one

    def timed(self, wave: Ints, slice_size: Ints) -> Routes:
        shared = {item.name: getattr(self, item.name) for item in fields(_SentRanges)}
        return Routes(**shared, wave=wave, slice_size=np.minimum(slice_size, self.elements))


@dataclass(frozen=True, eq=False)
class Routes(_SentRanges):
    wave: Ints  # of the first slice
    slice_size: Ints  # in elements

    @property
    def slices(self) -> Ints:
        return ceildiv(self.elements, self.slice_size)


@dataclass(frozen=True, eq=False)
class Links(ProcessPairs):
    """By rising sender and receiver. A link has every `period`-th round, and spreads its messages evenly over those."""

    size: Ints  # bytes of every message but the last of a wave
    messages: Ints  # the most in any wave
    period: Ints
    first_round: Ints  # the first round of a wave that it may use, below `period`
    stagger: Ints  # delays links with few messages, so that they do not all start at once


@dataclass(frozen=True, eq=False)
class FlowTable:
    """The flows of a transfer, and which regions they are made of."""

    flows: Flows
    flow_of: tuple[Ints, ...]  # by batch and region
    storages: tuple[Storage, ...]
    widths: Ints  # bytes an element, by storage

    def wire_widths(self, sent: Hops | Routes) -> Ints:
        """The bytes of an element of each, as it travels."""
        return self.widths[sent.wire(self.flows)]

    def counted_widths(self, routes: Routes) -> Ints:
        """Like `wire_widths`, but a local copy does not travel, and counts as its target stores it."""
        is_stored = routes.is_local & ~routes.is_addend
        return np.where(is_stored, self.widths[self.flows.stored_as[routes.flow]], self.wire_widths(routes))


@dataclass(frozen=True, eq=False)
class Schedule(FlowTable):
    batches: tuple[PlacedBatch, ...]
    routes: Routes
    links: Links
    processes: tuple[int, ...]  # all that the endpoints name, ascending
    local_copy_bytes: Ints  # by process number, as long as the largest plus one
    budget: StagingBudget
    rounds_per_wave: int
    lag: int  # a slice is passed on no sooner than this many waves after it arrived
    depth: int  # how many rounds a process may have in flight: 1 or 2

    def round_of(self, link: Ints, wave: Ints, message: Ints) -> Ints:
        """The round of message number `message` of a link in a wave."""
        links = self.links
        period = links.period[link]
        own_round = (message * (self.rounds_per_wave // period) + links.stagger[link]) // links.messages[link]
        return wave * self.rounds_per_wave + own_round * period + links.first_round[link]

    def link_of(self, sender: Ints, receiver: Ints) -> Ints:
        return np.searchsorted(self._link_keys, sender << 32 | receiver)

    @cached_property
    def _link_keys(self) -> Ints:
        return self.links.sender << 32 | self.links.receiver

    @cached_property
    def storage_numbers(self) -> dict[Storage, int]:
        return {storage: number for number, storage in enumerate(self.storages)}
