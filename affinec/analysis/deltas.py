"""Prices a run that sends only what changed."""

import contextlib
import math
import numbers
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from affinec.analysis.estimate import estimate
from affinec.errors import AffinecError
from affinec.geometry.columns import Floats, Ints, bounds_of, distinct, ints, sum_by
from affinec.ir.schedule import Routes, Schedule
from affinec.ir.topology import BANDWIDTHS, Link, Topology
from affinec.schedule.deltas import MOST_CHANGED, recoverable
from affinec.schedule.program import ProgramIR

# What one core of the machine in docs/benchmarks.md does. The work is on the host wherever the buffers are.
_SCAN_RATE = 6e9  # bytes compared a second
_SECONDS_A_CHANGE = 30e-9  # to send one, or to apply one
_HEADER_BYTES = 50


class DeltaCost(NamedTuple):
    changed_share: float
    wire_bytes: int
    snapshot_bytes: int  # the most on a process
    host_seconds: float  # the most that a process spends on comparing, coding and applying
    seconds: float


def share_of(changed: object) -> float:
    """A share from 0 to 1, given as a number or as text such as `1%`. Text needs its sign, as `1` could mean either."""
    share = math.nan
    if isinstance(changed, str) and changed.strip().endswith("%"):
        with contextlib.suppress(ValueError):
            share = float(changed.strip().removesuffix("%")) / 100
    elif isinstance(changed, numbers.Real) and not isinstance(changed, bool):
        share = float(changed)
    if not 0 <= share <= 1:
        form = "with its % sign" if isinstance(changed, str) else "or 0.01"
        raise AffinecError(f"the changed share must be from 0% to 100%, such as 1% {form}, not {changed!r}")
    return abs(share)


def _bytes_a_change(share: float, widths: Ints) -> Floats:
    """The entropy of a gap between changes at random places, and half a byte for each byte of a small difference."""
    return math.log2(math.e / share) / 8 + np.maximum(widths - 1, 1) / 2 if share else np.zeros(len(widths))


def snapshot_bytes(schedule: Schedule, routes: Routes, size: int) -> Ints:
    """By process, the bytes of the elements that these routes send, each counted once."""
    origin, width = bounds_of(schedule.flows.elements)[routes.flow], schedule.wire_widths(routes)
    edges = np.concatenate([origin + routes.start, origin + routes.stop])
    sender, is_forward, width = (ints(np.tile(column, 2)) for column in (routes.sender, routes.is_forward, width))
    place, example = distinct(sender, is_forward, width, edges)
    # Between two edges in a row, the elements are sent if more routes have started than stopped.
    covered = np.cumsum(sum_by(place, np.repeat([1, -1], len(routes)), len(example)))[:-1] > 0
    return sum_by(sender[example[:-1]], np.diff(edges[example]) * width[example[:-1]] * covered, size)


def _faster(link: Link, factor: float) -> Link:
    return link if link.shared_memory else replace(link, bandwidth=min(link.bandwidth * factor, BANDWIDTHS[1]))


def delta_cost(program: ProgramIR, topology: Topology, share: float) -> DeltaCost:
    """The changes are taken to be spread evenly."""
    schedule, overview = program.transfer_schedule, program.overview
    routes = schedule.routes[~schedule.routes.is_local]
    widths, link = schedule.wire_widths(routes), schedule.link_of(routes.sender, routes.receiver)
    as_delta = recoverable(schedule, routes.wire(schedule.flows), routes.flow) & (share <= MOST_CHANGED)
    sent = routes.elements * np.where(as_delta, share * _bytes_a_change(share, widths), widths)
    by_link = np.bincount(link, sent, len(schedule.links)) + overview.link_messages * _HEADER_BYTES * (share > 0)
    wire, full = int(np.minimum(by_link, overview.link_bytes).sum()), int(overview.link_bytes.sum())

    snapshot, changes = snapshot_bytes(schedule, routes, program.size), routes.elements * share * as_delta
    handled = sum(np.bincount(end, changes, program.size) for end in (routes.sender, routes.receiver))
    host = float((snapshot / _SCAN_RATE + handled * _SECONDS_A_CHANGE).max(initial=0))
    # Shorter messages on these links take as long as the whole ones on faster links. The host works meanwhile.
    factor = max(full, 1) / max(wire, 1)
    faster = replace(
        topology, intra_node=_faster(topology.intra_node, factor), inter_node=_faster(topology.inter_node, factor)
    )
    seconds = max(estimate(program, faster).outcome.seconds, host)
    return DeltaCost(share, wire, int(snapshot.max(initial=0)), host, seconds)
