"""What packing, unpacking and local copies cost, from the templates alone: no process is expanded."""

from typing import NamedTuple

import numpy as np

from affinec.geometry.blocks import run_lengths
from affinec.geometry.columns import Floats, Ints, ints
from affinec.ir.layout import LOCAL
from affinec.ir.plan import Template
from affinec.ir.schedule import Schedule
from affinec.ir.topology import Topology
from affinec.schedule.program import ProgramIR


class CopyCosts(NamedTuple):
    staging: Floats  # [direction, link]: seconds for a byte of a message that is staged
    shared: np.ndarray  # by link: it goes through shared memory, so every message is staged
    local: Floats  # by process number: seconds of copies from its source
    last: Floats  # and from one of its targets to another


def _rows(template: Template) -> Floats:
    """[side, region]: the contiguous runs that a region takes in a buffer, as the mean over its members."""
    count, blocks = len(template.regions), template.blocks(np.arange(len(template.use)))
    cell = (template.use >= template.sources) * count + template.region_of
    runs = np.bincount(cell, blocks.sizes / run_lengths(blocks, LOCAL), 2 * count)
    return (runs / np.bincount(cell, minlength=2 * count)).reshape(2, count)


def _overheads(schedule: Schedule, topology: Topology) -> Floats:
    """[side, flow]: the seconds that copies and rows add to each element."""
    seconds = np.zeros((2, len(schedule.flows)))
    rows: dict[Template, Floats] = {}
    for placed, flow_of in zip(schedule.batches, schedule.flow_of, strict=True):
        template = placed.batch.template
        if template not in rows:
            rows[template] = _rows(template)
        each = (rows[template] * topology.copy.per_row + topology.copy.per_copy) * len(placed.batch.tensors)
        for side in (0, 1):
            np.add.at(seconds[side], flow_of, each[side])
    return seconds / schedule.flows.elements


def copy_costs(program: ProgramIR, topology: Topology) -> CopyCosts:
    schedule, size = program.transfer_schedule, program.size
    routes, flows, links = schedule.routes, schedule.flows, schedule.links
    overheads = _overheads(schedule, topology)

    own = routes[routes.is_local]
    local_bytes = np.bincount(own.sender, own.elements * schedule.counted_widths(own), size)
    extra = np.bincount(own.sender, own.elements * overheads.max(axis=0, initial=0)[own.flow], size)
    last = np.maximum(schedule.local_copy_bytes - local_bytes, 0) / topology.copy.bandwidth

    kinds = (topology.intra_node, topology.inter_node)
    far = links.crosses_nodes(topology.processes_per_node)
    shared = np.array([kind.shared_memory for kind in kinds])[far]
    bandwidth = np.where(shared, np.array([kind.bandwidth for kind in kinds])[far], topology.copy.bandwidth)

    remote = routes[~routes.is_local]
    link, flow = schedule.link_of(remote.sender, remote.receiver), remote.flow
    wire = schedule.wire_widths(remote)

    def per_byte(widths: Ints, overhead: Floats) -> Floats:
        seconds = remote.elements * (widths / bandwidth[link] + overhead)
        return np.bincount(link, seconds, len(links)) / program.overview.link_bytes

    pack = per_byte(wire, overheads[ints(remote.is_forward), flow])
    unpack = per_byte(np.maximum(wire, schedule.widths[flows.stored_as[flow]]), overheads[1, flow])
    return CopyCosts(np.stack([pack, unpack]), shared, local_bytes / topology.copy.bandwidth + extra, last)
