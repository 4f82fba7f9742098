"""The transfers that calibration times. Each leans on one figure of a topology."""

from __future__ import annotations

from typing import NamedTuple

import affinec
from affinec.ir.budget import StagingBudget
from affinec.schedule.program import ProgramIR


class Probe(NamedTuple):
    """Every process has some byte matrices. It keeps the first columns of each, and passes the others on in a ring."""

    tensors: int
    rows: int
    kept: int
    passed: int
    cut_kept: bool = False  # it keeps its columns as two buffers, so that its rows are short
    stacked: bool = False  # all matrices share their buffers
    per_peer: int = StagingBudget.bytes_per_peer

    def scaled(self, factor: float) -> Probe:
        """A large probe with `factor` times its rows, or with fewer of its many tensors. A small one as it is."""
        if self.tensors > 1000:
            return self._replace(tensors=max(1, round(self.tensors * min(factor, 1))))
        return self._replace(rows=max(1, round(self.rows * factor))) if self.rows > 1000 else self

    def _buffers(self, name: str, view: str) -> str:
        if self.stacked:
            return f'{name} = stack([{view} for t in tensors("*")], 0)'
        return f'for t in tensors("*") {{ "{{t}}.{name}" = {view} }}'

    def program(self, nodes: int, per_node: int, across: bool = False) -> ProgramIR:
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
            f"layout before on {mesh} {{",
            self._buffers("whole", "t[node, r]"),
            f"}}\nlayout after on {mesh} {{",
            *(self._buffers(name, view) for name, view in views.items()),
            "}\nreshard before -> after",
        ]
        # On one large node, no process relays.
        topology = affinec.Topology(nodes * per_node)
        return affinec.compile(affinec.parse("\n".join(lines)), budget=StagingBudget(self.per_peer), topology=topology)


COPY_PROBES = {
    "long rows": Probe(3, 3100, 10240, 0, cut_kept=True),
    "short rows": Probe(24, 50_000, 80, 0, cut_kept=True),  # each is read twice while cached, as in a run
    "many copies": Probe(4500, 7, 1280, 0, cut_kept=True, stacked=True),
    "many buffers": Probe(4500, 7, 1280, 0, cut_kept=True),
}

LINK_PROBES = {
    "one byte": Probe(1, 1, 0, 1),
    "one at a time": Probe(1, 40, 0, 1, per_peer=1),
    "two at a time": Probe(1, 40, 0, 1000, per_peer=2000),
    "large messages": Probe(1, 9000, 0, 10240),
    "messages and copies": Probe(3, 3100, 5120, 5120),
}
