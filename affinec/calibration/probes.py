"""The transfers that calibration times. Each leans on one figure of a topology."""

from __future__ import annotations

from typing import NamedTuple

import affinec
from affinec.ir.budget import StagingBudget
from affinec.ir.program import Program


class Probe(NamedTuple):
    """Every process has some byte matrices. It keeps the first columns of each, and passes the others on in a ring."""

    tensors: int
    rows: int
    kept: int
    passed: int
    cut_kept: bool = False  # it keeps its columns as two buffers, so that its rows are short
    per_peer: int = StagingBudget.bytes_per_peer

    def scaled(self, factor: float) -> Probe:
        """A probe of bandwidth with `factor` times its rows, or any other as it is."""
        return self._replace(rows=max(1, round(self.rows * factor))) if self.rows > 1000 else self

    def program(self, nodes: int, per_node: int, across: bool = False) -> Program:
        """The ring joins the processes of each node or, with `across`, those at the same place in each."""
        before = f"(node + 1) % {nodes}, r" if across else f"node, (r + 1) % {per_node}"
        views = {"kept": f"t[node, r, :, :{self.kept}]"} if self.kept else {}
        if self.cut_kept:
            views = {
                "left": f"t[node, r, :, :{self.kept // 2}]",
                "right": f"t[node, r, :, {self.kept // 2}:{self.kept}]",
            }
        if self.passed:
            views["passed"] = f"t[{before}, :, {self.kept}:]"
        shape, mesh = [nodes, per_node, self.rows, self.kept + self.passed], f"mesh(node = {nodes}, r = {per_node})"
        lines = [
            f'for i in range({self.tensors}) {{ tensor "t{{i}}" : u8{shape} }}',
            f'layout before on {mesh} {{\nfor t in tensors("*") {{ "{{t}}" = t[node, r] }}\n}}',
            f'layout after on {mesh} {{\nfor t in tensors("*") {{',
            *(f'"{{t}}.{name}" = {view}' for name, view in views.items()),
            "}\n}\nreshard before -> after",
        ]
        # On one large node, no process relays.
        topology = affinec.Topology(nodes * per_node)
        return affinec.compile(affinec.parse("\n".join(lines)), budget=StagingBudget(self.per_peer), topology=topology)


COPY_PROBES = {
    "long rows": Probe(3, 3100, 10240, 0, cut_kept=True),
    "short rows": Probe(1, 500_000, 192, 0, cut_kept=True),
    "many copies": Probe(1500, 3, 640, 0, cut_kept=True),
}

LINK_PROBES = {
    "one byte": Probe(1, 1, 0, 1),
    "one at a time": Probe(1, 40, 0, 1, per_peer=1),
    "two at a time": Probe(1, 40, 0, 1000, per_peer=2000),
    "large messages": Probe(1, 9000, 0, 10240),
    "messages and copies": Probe(3, 3100, 5120, 5120),
}
