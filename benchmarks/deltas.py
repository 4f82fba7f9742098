"""Delta runs beside full runs: python benchmarks/deltas.py

A trainer process sends 256 MiB of bf16 to a server process, with one thread each. Before each pair of runs a share of
the elements, drawn at random, changes by one to three units in the last place. A time is the median over runs of the
slower process, and the two targets are compared after the last.
"""

from __future__ import annotations

import argparse
import json
import time

import numpy as np
import torch
import torch.distributed as dist
from common import duration, print_table
from slow_link import on_slow_link, over_slow_link

import affinec
from affinec.cluster.launch import launch

LAYOUTS = {
    "whole": '"{t}" = t',  # a full run neither packs nor unpacks, which is its best case
    "strided": '"{t}.left" = split(t, 1, 2, 0)\n"{t}.right" = split(t, 1, 2, 1)',
}
SHAPE = (2048, 4096)


def spec(layout: str, tensors: int) -> str:
    return f"""
for i in range({tensors}) {{ tensor "w{{i}}" : bf16[{SHAPE[0]}, {SHAPE[1]}] }}
layout train on mesh(dp = 1) {{ for t in tensors("*") {{ "{{t}}" = t }} }}
layout serve on mesh(tp = 1) at 1 {{
    for t in tensors("*") {{
        {LAYOUTS[layout]}
    }}
}}
reshard train -> serve
"""


def buffers(layout: affinec.Layout, process: int) -> dict[str, torch.Tensor]:
    shapes = layout.shapes(0) if dist.get_rank() == process else {}
    return {name: torch.zeros(shape, dtype=torch.bfloat16) for name, (shape, _) in shapes.items()}


def train(source: dict[str, torch.Tensor], share: float, rng: np.random.Generator) -> None:
    for tensor in source.values():
        bits = tensor.view(-1).view(torch.int16).numpy()
        if share == 1:
            bits += 1
            continue
        places = np.cumsum(rng.geometric(share, int(len(bits) * share * 1.05))) - 1
        places = places[places < len(bits)]
        bits[places] += rng.choice(np.array([1, -1] * 8 + [2, -2, 3, -3], np.int16), len(places))


def measure(cases: list[tuple[str, str, list[float]]], tensors: int, repeats: int, peer_mib: int) -> list[list]:
    """By case and share: the seconds of a full run and of a delta run, and the share of the bytes that this sends."""
    torch.set_num_threads(1)
    rng, rows = np.random.default_rng(0), []
    for transport, layout, shares in cases:
        program = affinec.compile(affinec.parse(spec(layout, tensors)), budget=affinec.StagingBudget(peer_mib << 20))
        source, targets = buffers(program.source, 0), [buffers(program.target, 1) for _ in range(2)]
        for tensor in source.values():
            tensor.view(torch.int16).copy_(torch.from_numpy(rng.integers(0, 0x7000, SHAPE, np.int16)))
        with (
            affinec.prepare(program, source, targets[0], transport=transport) as full,
            affinec.prepare(program, source, targets[1], transport=transport, delta=True) as delta,
        ):
            delta.run()
            for share in shares:
                times = torch.zeros(repeats, 2, dtype=torch.float64)
                for row in times:
                    train(source, share, rng)
                    for side, transfer in enumerate((full, delta)):
                        dist.barrier()
                        start = time.perf_counter()
                        stats = transfer.run()
                        row[side] = time.perf_counter() - start
                dist.all_reduce(times, dist.ReduceOp.MAX)
                for one, other in zip(*(target.values() for target in targets), strict=True):
                    if not torch.equal(one.view(torch.int16), other.view(torch.int16)):
                        raise SystemExit(f"a delta run over {transport} gave a wrong result")
                sent = stats.wire_bytes / max(stats.sent_bytes, 1)
                rows.append([transport, layout, share, *times.median(dim=0).values.tolist(), sent])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=16, help="of 16 MiB each")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--peer-mib", type=int, default=8, help="the budget for each peer, which holds two messages")
    parser.add_argument("--no-slow-link", action="store_true", help="it needs root, or user namespaces")
    options = parser.parse_args()
    if on_slow_link():
        print(json.dumps(launch(measure, 2, [("gloo", "whole", [0.01, 1])], options.tensors, 3, options.peer_mib)[0]))
        return
    results = [] if options.no_slow_link else [["1 Gb/s", *row[1:]] for row in over_slow_link()]
    cases = [("gloo", "whole", [0.001, 0.01, 0.1, 1]), ("gloo", "strided", [0.01, 1]), ("shm", "whole", [0.01])]
    results += launch(measure, 2, cases, options.tensors, options.repeats, options.peer_mib)[0]
    rows = []
    for link, layout, share, full, delta, sent in results:
        lead = f"{full / delta:.2f}x"
        rows.append([link, layout, f"{100 * share:g}%", duration(full), duration(delta), lead, f"{sent:.2%}"])
    print_table(["link", "layout", "changed", "full", "delta", "lead", "bytes sent"], rows)


if __name__ == "__main__":
    main()
