"""The cluster that a schedule is made for and priced on."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Link:
    bandwidth: float  # bytes a second, for each process, in each direction
    latency: float  # seconds


@dataclass(frozen=True)
class Topology:
    """Process p is on node `p // processes_per_node`. The defaults are an 8-GPU H100 node with InfiniBand."""

    processes_per_node: int = 8
    intra_node: Link = Link(450e9, 3e-6)
    inter_node: Link = Link(50e9, 10e-6)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Topology:
        """Reads a topology file, or takes a built-in topology by name."""
        from affinec.ir.topology_file import load_topology

        return load_topology(path)


def topology_to_json(topology: Topology) -> dict[str, Any]:
    return asdict(topology)


def topology_from_json(stored: dict[str, Any]) -> Topology:
    return Topology(
        **{**stored, "intra_node": Link(**stored["intra_node"]), "inter_node": Link(**stored["inter_node"])}
    )
