"""Quantizing syncs beside each scheme's library and beside bf16, and the memory of conversions.

    .venv-frameworks/bin/python benchmarks/quantizing.py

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
from affinec.ir.quantization import VIEWS
from affinec.quant.scheme import Scheme

sys.path[:0] = [str(Path(__file__).parents[1]), f"{sys.prefix}/quantizers"]

SHAPE = (2048, 4096)
SCHEMES = ["fp8", "fp8_channel", "mxfp8", "int4", "int4:group=32,rule=qat", "mxfp4", "mxfp4:rule=floor"]
SCHEMES += ["nvfp4", "nvfp4:format=modelopt"]


def body(scheme: str | None) -> str:
    components = Scheme.parse(scheme).components if scheme else ()
    return "\n".join(f'"{{t}}.{each}" = {VIEWS[each]}(t, "{scheme}")' for each in components) or '"{t}" = t'


def program_for(source: str | None, target: str | None, tensors: int) -> affinec.Program:
    lines = [f'for i in range({tensors}) {{ tensor "layer{{i}}" : bf16{list(SHAPE)} }}']
    for process, (name, scheme) in enumerate([("train", source), ("serve", target)]):
        lines.append(f'layout {name} on mesh(r = 1) at {process} {{ for t in tensors("*") {{\n{body(scheme)}\n}} }}')
    return affinec.compile(affinec.parse("\n".join([*lines, "reshard train -> serve"])))


def buffers(layout: affinec.Layout, process: int) -> dict[str, torch.Tensor]:
    shapes = layout.shapes(0) if dist.get_rank() == process else {}
    return {name: torch.zeros(shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in shapes.items()}


def quantize_with_library(weights: dict[str, torch.Tensor], scheme: str) -> dict[str, torch.Tensor]:
    """The transfer takes the library's own results, so the peer pays for no copy."""
    made = {}
    for name, weight in weights.items():
        if scheme == "fp8":
            from vllm.utils.deep_gemm import per_block_cast_to_fp8

            parts = per_block_cast_to_fp8(weight, [128, 128])
        else:
            from tests.frameworks.quantizers.libraries import by_its_library

            parts = by_its_library(weight, scheme)
        made |= {f"{name}.{each}": part for each, part in zip(Scheme.parse(scheme).components, parts, strict=True)}
    return made


def measure(transport: str, scheme: str, with_library: bool, tensors: int, repeats: int) -> dict[str, float]:
    """Seconds by side, and the bytes that the sync sends for each of bf16's."""
    sides = {"sync": (None, scheme), "bf16": (None, None)} | ({"library": (scheme, scheme)} if with_library else {})
    programs = {side: program_for(*ends, tensors) for side, ends in sides.items()}
    weights = {name: tensor.normal_(0, 0.02) for name, tensor in buffers(programs["sync"].source, 0).items()}
    sources = {side: buffers(each.source, 0) if side == "library" else weights for side, each in programs.items()}
    targets = {side: buffers(program.target, 1) for side, program in programs.items()}
    transfers = {
        side: affinec.prepare(programs[side], sources[side], targets[side], transport=transport) for side in sides
    }
    times, sent = torch.zeros(len(sides), 1 + repeats, dtype=torch.float64), {}
    for run in range(1 + repeats):
        for number, side in enumerate(sides):
            dist.barrier()
            start = time.perf_counter()
            if side == "library":
                sources[side].update(quantize_with_library(weights, scheme))
            sent[side] = transfers[side].run().wire_bytes
            times[number, run] = time.perf_counter() - start
    for transfer in transfers.values():
        transfer.close()
    for name, theirs in targets.get("library", {}).items():
        if not torch.equal(*(each.flatten().view(torch.uint8) for each in (targets["sync"][name], theirs))):
            raise SystemExit(f"`{name}` in {scheme} differs from its library's")
    dist.all_reduce(times, dist.ReduceOp.MAX)
    medians = dict(zip(sides, times[:, 1:].median(dim=1).values.tolist(), strict=True))
    return medians | {"bytes": sent["sync"] / max(sent["bf16"], 1)}


def measure_all(transport: str, schemes: list[str], *arguments: int) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    return {scheme: measure(transport, scheme, *arguments) for scheme in schemes}


# A child starts with its parent's peak, so a small process stands between this one and the conversion.
PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
PEAK += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def conversions(folder: Path) -> list[list[str]]:
    """One tensor of 1.5 GiB, to each scheme, and back from the last."""
    weight = torch.randn(512, 16384).bfloat16().repeat(96, 1)
    (folder / "bf16").mkdir()
    save_file({"model.layers.0.mlp.up_proj.weight": weight}, folder / "bf16/model.safetensors")
    os.sync()
    steps = [
        ("bf16", "out", f"--quantize {scheme}") for scheme in ("fp8", "fp8_channel", "mxfp8", "int4", "mxfp4", "nvfp4")
    ]
    rows = []
    for source, out, options in [*steps, ("out", "back", "--dtype bf16")]:
        arguments = ["convert", folder / source, folder / out, "--to", "hf", "--force", *options.split()]
        start = time.perf_counter()
        kibibytes = subprocess.check_output([sys.executable, "-c", PEAK, sys.executable, "-m", "affinec", *arguments])
        rows.append([options, duration(time.perf_counter() - start), f"{int(kibibytes) >> 10} MiB"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parts = ["shm", "slow-link", "convert"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="the slow link needs a namespace")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--tensors", type=int, default=8, help="of 16 MiB each")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--no-library", action="store_true")
    options = parser.parse_args()
    sizes = options.tensors, options.repeats
    if on_slow_link():
        print(json.dumps(launch(measure_all, 2, "gloo", options.schemes, False, *sizes)[0]))
        return
    if "shm" in options.parts:
        rows = []
        for scheme, got in launch(measure_all, 2, "shm", options.schemes, not options.no_library, *sizes)[0].items():
            library = (
                [duration(got["library"]), f"{got['library'] / got['sync']:.1f}x"] if "library" in got else ["", ""]
            )
            rows.append(
                [scheme, duration(got["sync"]), *library, duration(got["bf16"]), f"{got['sync'] / got['bf16']:.2f}"]
            )
        print_table(["over shm", "sync", "library, then transfer", "lead", "bf16", "time, of bf16's"], rows)
    if "slow-link" in options.parts:
        rows = [
            [
                scheme,
                f"{got['bytes']:.3f}",
                duration(got["sync"]),
                duration(got["bf16"]),
                f"{got['bf16'] / got['sync']:.2f}x",
            ]
            for scheme, got in over_slow_link().items()
        ]
        print_table(["at 1 Gb/s", "bytes, of bf16's", "sync", "bf16", "lead"], rows)
    if "convert" in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            print_table(["convert", "time", "peak memory"], conversions(Path(folder)))


if __name__ == "__main__":
    main()
