"""The running workloads: two processes, bf16, the same two holding source and target."""

from __future__ import annotations

from typing import NamedTuple


class Workload(NamedTuple):
    tensors: int
    rows: int
    columns: int
    interleaved: bool = False  # alternate rows to row halves; else row halves to column halves

    @property
    def nbytes(self) -> int:
        return 2 * self.tensors * self.rows * self.columns

    def spec(self, processes: int = 2) -> str:
        source = f"t[r::{processes}]" if self.interleaved else "chunk(t, 0, r)"
        return f"""
for i in range({self.tensors}) {{ tensor "w{{i}}" : bf16[{self.rows}, {self.columns}] }}
layout before on mesh(r = {processes}) {{
    for t in tensors("*") {{ "{{t}}" = {source} }}
}}
layout after on mesh(r = {processes}) {{
    for t in tensors("*") {{ "{{t}}" = chunk(t, {0 if self.interleaved else 1}, r) }}
}}
reshard before -> after
"""


WORKLOADS = {
    "bulk": Workload(8, 4096, 4096),
    "narrow": Workload(1, 2097152, 64),
    "interleaved": Workload(16, 1024, 4096, interleaved=True),
    "small": Workload(2000, 64, 128),
}

UNEVEN = {
    "bulk, uneven": Workload(7, 4099, 4501),
    "narrow, uneven": Workload(1, 2500001, 50),
    "interleaved, uneven": Workload(17, 1001, 3999, interleaved=True),
    "small, uneven": Workload(1999, 61, 134),
}
"""The same kinds, in shapes that are not powers of two."""
