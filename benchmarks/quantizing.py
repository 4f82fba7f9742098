"""FP8 syncs beside torch's formula and beside bf16, and the memory of a conversion: python benchmarks/quantizing.py

A trainer process sends 128 MiB of bf16 to a server process, with one thread each. A time is the median over runs of the
slower process. The targets of both ways to quantize are compared after the last run.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from common import duration, print_table
from safetensors.torch import save_file
from slow_link import on_slow_link, over_slow_link

import affinec
from affinec.cluster.launch import launch

SHAPE = (2048, 4096)
PLAIN = '"{t}" = t'
QUANTIZED = '"{t}" = quantize(t, [128, 128])\n"{t}_scale_inv" = scales(t, [128, 128])'
SIDES = {"FP8": (PLAIN, QUANTIZED), "bf16": (PLAIN, PLAIN), "torch, then transfer": (QUANTIZED, QUANTIZED)}


def program_for(source: str, target: str, tensors: int) -> affinec.Program:
    lines = [f'for i in range({tensors}) {{ tensor "w{{i}}" : bf16{list(SHAPE)} }}']
    for process, (name, body) in enumerate([("train", source), ("serve", target)]):
        lines.append(f'layout {name} on mesh(r = 1) at {process} {{ for t in tensors("*") {{\n{body}\n}} }}')
    return affinec.compile(affinec.parse("\n".join([*lines, "reshard train -> serve"])))


def buffers(layout: affinec.Layout, process: int) -> dict[str, torch.Tensor]:
    shapes = layout.shapes(0) if dist.get_rank() == process else {}
    return {name: torch.zeros(shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in shapes.items()}


def quantize_with_torch(weights: dict[str, torch.Tensor], quantized: dict[str, torch.Tensor]) -> None:
    for name, weight in weights.items():
        blocks = weight.view(SHAPE[0] // 128, 128, SHAPE[1] // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True).float().clamp(min=1e-4) / 448
        quantized[name].view_as(blocks).copy_(blocks * (1 / scales))
        quantized[f"{name}_scale_inv"].copy_(scales[:, 0, :, 0])


def measure(transport: str, sides: list[str], tensors: int, repeats: int) -> dict[str, float]:
    torch.set_num_threads(1)
    programs = {side: program_for(*SIDES[side], tensors) for side in sides}
    weights = {name: tensor.normal_(0, 0.02) for name, tensor in buffers(programs["FP8"].source, 0).items()}
    sources = {side: weights if SIDES[side][0] == PLAIN else buffers(each.source, 0) for side, each in programs.items()}
    targets = {side: buffers(program.target, 1) for side, program in programs.items()}
    transfers = {
        side: affinec.prepare(programs[side], sources[side], targets[side], transport=transport) for side in sides
    }
    times = torch.zeros(1 + repeats, len(sides), dtype=torch.float64)
    for row in times:
        for number, side in enumerate(sides):
            dist.barrier()
            start = time.perf_counter()
            if sources[side] is not weights:
                quantize_with_torch(weights, sources[side])
            transfers[side].run()
            row[number] = time.perf_counter() - start
    for transfer in transfers.values():
        transfer.close()
    for name, theirs in targets.get("torch, then transfer", {}).items():
        if not torch.equal(targets["FP8"][name].view(torch.uint8), theirs.view(torch.uint8)):
            raise SystemExit(f"`{name}` differs from torch's formula")
    dist.all_reduce(times, dist.ReduceOp.MAX)
    return dict(zip(sides, times[1:].median(dim=0).values.tolist(), strict=True))


# A child starts with its parent's peak, so a small process stands between this one and the conversion.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
PEAK += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def conversions(folder: Path) -> list[list[str]]:
    """One tensor of 1 GiB, to FP8 and back."""
    weight = torch.randn(512, 16384).bfloat16().repeat(64, 1)
    (folder / "bf16").mkdir()
    save_file({"model.layers.0.mlp.up_proj.weight": weight}, folder / "bf16/model.safetensors")
    os.sync()
    rows = []
    for source, out, options in [("bf16", "fp8", "--quantize fp8"), ("fp8", "back", "--dtype bf16")]:
        arguments = ["convert", folder / source, folder / out, "--to", "hf", *options.split()]
        start = time.perf_counter()
        kibibytes = subprocess.check_output([sys.executable, "-c", PEAK, sys.executable, "-m", "affinec", *arguments])
        peak = int(kibibytes) >> 10
        rows.append([options, duration(time.perf_counter() - start), f"{peak} MiB" + " (above 512)" * (peak > 512)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=8, help="of 16 MiB each")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-slow-link", action="store_true", help="it needs root, or user namespaces")
    options = parser.parse_args()
    if on_slow_link():
        print(json.dumps(launch(measure, 2, "gloo", ["FP8", "bf16"], options.tensors, 3)[0]))
        return
    results = {
        name: launch(measure, 2, name, list(SIDES), options.tensors, options.repeats)[0] for name in ("shm", "gloo")
    }
    results |= {} if options.no_slow_link else {"1 Gb/s": over_slow_link()}
    rows = []
    for link, times in results.items():
        for peer in [side for side in times if side != "FP8"]:
            speed = f"{times[peer] / times['FP8']:.2f}x"
            rows.append([link, peer, duration(times[peer]), duration(times["FP8"]), speed])
    print_table(["link", "peer", "the peer", "FP8 sync", "lead"], rows)
    with tempfile.TemporaryDirectory() as folder:
        print_table(["convert", "time", "peak memory"], conversions(Path(folder)))


if __name__ == "__main__":
    main()
