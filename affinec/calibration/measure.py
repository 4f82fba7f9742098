"""Times the probes on every process of a group, through the real runtime."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist

import affinec
from affinec.calibration.probes import COPY_PROBES, LINK_PROBES, Probe
from affinec.cluster import host
from affinec.cluster.agreement import connected
from affinec.errors import TransferError
from affinec.runtime.transports.choice import transport_class
from affinec.trial.run import choose_device, filled

_TIMEOUT = 300.0
_BURST = 3  # runs in a row; the first only warms the caches and brings the processes into step


def node_size(hosts: Sequence[object]) -> int:
    """The processes of a node, from each process's host."""
    sizes = [len(list(run)) for _, run in groupby(hosts)]
    if len(sizes) != len(set(hosts)) or len(set(sizes)) > 1:
        raise TransferError(
            "a topology needs equally many processes on each host, numbered host by host, "
            f"but the hosts take turns with {', '.join(map(str, sizes[:8]))}{', ...' * (len(sizes) > 8)} processes"
        )
    return sizes[0]


def _time(
    probes: Mapping[str, Probe], ring: tuple[int, int, bool], device: str, transport: str, repeat: int
) -> tuple[dict[str, float], bool]:
    """Each probe's median, over runs, of the slowest process's seconds; and whether any went through shared memory."""
    rank, transfers = dist.get_rank(), []
    times = torch.zeros(repeat, len(probes), _BURST, dtype=torch.float64)
    with contextlib.ExitStack() as stack:
        for probe in probes.values():
            program = probe.program(*ring)
            source, target = filled(program.source, rank, 1, device), filled(program.target, rank, 0, device)
            transfers.append(stack.enter_context(affinec.prepare(program, source, target, transport=transport)))
        for repetition in times:  # the probes alternate, so that a noisy moment spoils few runs of each
            for transfer, burst in zip(transfers, repetition, strict=True):
                dist.barrier()
                marks = [time.perf_counter()]
                for _ in burst:
                    transfer.run()
                    marks.append(time.perf_counter())
                burst[:] = torch.tensor(marks, dtype=torch.float64).diff()
        shared = any(transfer.shares_memory for transfer in transfers)
    dist.all_reduce(times, dist.ReduceOp.MAX)
    medians = times[:, :, 1:].transpose(0, 1).flatten(1).median(dim=1).values
    return dict(zip(probes, medians.tolist(), strict=True)), shared


def measure(kind: str, transport: str, repeat: int, scale: float) -> dict[str, Any]:
    """Every process calls it. The result is plain JSON, for `fit.fitted_topology`."""
    device = choose_device(kind, int(os.environ.get("LOCAL_RANK", dist.get_rank())))
    with connected(None, _TIMEOUT, "hosts") as control:
        per_node = node_size(control.reduce(host.host_identity(), list))
    nodes = dist.get_world_size() // per_node
    result: dict[str, Any] = {"nodes": nodes, "processes_per_node": per_node, "scale": scale}
    copies = COPY_PROBES
    for name, across in (("intra_node", False), ("inter_node", True)):
        if (nodes if across else per_node) > 1:
            chosen = "auto" if across and transport != "auto" and transport_class(transport).one_host else transport
            probes = {name: probe.scaled(scale) for name, probe in (LINK_PROBES | copies).items()}
            seconds, shared = _time(probes, (nodes, per_node, across), device, chosen, repeat)
            result[name], copies = {"seconds": seconds, "shared_memory": shared}, {}
    return result
