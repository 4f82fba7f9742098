"""What the checks of a live transfer cost: python benchmarks/checks.py

One process sends 256 MiB of bf16 to another through shared memory, with one thread each. A time is the median over
runs of the slower process. The narrowed source is the same in f32, and the replicated one is on both processes.
"""

from __future__ import annotations

import statistics

import torch
import torch.distributed as dist
from common import duration, print_table
from group import together

import affinec
from affinec.cluster.launch import launch

TENSORS, SHAPE, REPEATS = 16, (2048, 4096), 11


def held(process: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    torch.manual_seed(0)
    return {f"w{n}": torch.randn(SHAPE).to(dtype) for n in range(TENSORS)} if dist.get_rank() == process else {}


def measure() -> dict[str, float]:
    torch.set_num_threads(1)
    source, masters, target = held(0, torch.bfloat16), held(0, torch.float32), held(1, torch.bfloat16)
    with (
        affinec.prepare_state_dicts(source, target) as plain,
        affinec.prepare_state_dicts(masters, target) as checked,
        affinec.prepare(checked.program, masters, target) as unchecked,
    ):
        sides = {
            "run": plain.run,
            "run(verify=True)": lambda: plain.run(verify=True),
            "start, and wait": lambda: plain.start().wait(),
            "narrowed by a spec": unchecked.run,
            "narrowed by affinec": checked.run,
        }
        times = together(sides, REPEATS)
        times |= together({"start(snapshot=True), and wait": lambda: plain.start(snapshot=True).wait()}, REPEATS)
    with affinec.prepare_state_dicts(held(dist.get_rank(), torch.bfloat16), target) as replicated:
        replicated.timeline = []
        times |= together({"run, from a replicated source": replicated.run}, REPEATS)
        compared = [each.end - each.start for each in replicated.timeline if each.phase == "verify"]
        times["of which, comparing the replicas"] = statistics.median(compared)
    if not all(map(torch.equal, target.values(), held(1, torch.bfloat16).values())):
        raise SystemExit("the result is wrong")
    return times


if __name__ == "__main__":
    times = launch(measure, 2)[0]
    rows = [[name, duration(seconds), f"{seconds / times['run']:.1f}"] for name, seconds in times.items()]
    print_table(["call", "time", "times a run"], rows)
