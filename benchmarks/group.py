"""Timing on all the processes of a group at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist


def together(sides: Mapping[str, Callable[[], object]], repeats: int, burst: int = 1) -> dict[str, float]:
    """Each side's median, over runs, of the slowest process's seconds. The sides take turns.

    A run is `burst` calls in a row, for calls so short that leaving the barrier would hide them.
    """
    times = torch.zeros(repeats + 1, len(sides), dtype=torch.float64)
    for row in times:
        for index, side in enumerate(sides.values()):
            dist.barrier()
            start = time.perf_counter()
            for _ in range(burst):
                side()
            row[index] = (time.perf_counter() - start) / burst
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(sides, times[1:].median(dim=0).values.tolist(), strict=True))
