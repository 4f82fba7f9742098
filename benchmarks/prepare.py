"""Times one server's `prepare` for transfers among hundreds of processes, beside an earlier commit.

    python benchmarks/prepare.py [--base DIR] [--layers N] [--repeats N] [WORKLOAD ...]

DIR is a checkout of the commit to compare with. Each figure comes from a fresh process, which compiles the program and
then calls `prepare` as one of its servers. It builds real tables, but its buffers are address space that is never
touched, and it connects to nobody: all peers seem to agree. Times are CPU times. It needs Linux.
The program's digest is a part of `prepare`, except for a program that was loaded from a file.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import importlib
import json
import math
import mmap
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from common import duration, median_of, print_table

MIB = 1 << 20
_MAP_NORESERVE = 0x4000


class Model(NamedTuple):
    layers: int
    dense_layers: int
    experts: int
    hidden: int
    expert_rows: int
    heads: int
    key_value_heads: int
    vocabulary: int


class Workload(NamedTuple):
    title: str
    model: Model
    trainers: int
    servers: str  # the arguments of the vLLM preset


QWEN3_235B = Model(94, 0, 128, 4096, 1536, 64, 4, 151936)
MOE = Model(61, 3, 256, 7168, 2048, 128, 16, 129280)
WORKLOADS = {
    "qwen": Workload("Qwen3-235B, FSDP 256 to 16 replicas of TP 8", QWEN3_235B, 256, "TP = 8, REPLICAS = 16"),
    "moe": Workload("the MoE, FSDP 256 to 16 replicas of TP 16", MOE, 256, "TP = 16, REPLICAS = 16"),
    "experts": Workload("the MoE, FSDP 1,024 to expert parallel 32", MOE, 1024, "TP = 8, EP = 32, REPLICAS = 4"),
}
WARM_UP = """
tensor w : f32[4, 4]
layout a on mesh(r = 1) { w = w }
layout b on mesh(r = 2) { w = split(w, 1, r) }
reshard a -> b
"""
"""Run first, so that neither side is timed while it imports the runtime and starts LLVM."""


def spec_text(workload: Workload, layers: int | None) -> str:
    model = workload.model
    layers = layers or model.layers
    return f"""
import "affinec:qwen3_moe" (
    dtype = bf16, vocab_size = {model.vocabulary}, hidden_size = {model.hidden}, num_hidden_layers = {layers},
    num_attention_heads = {model.heads}, num_key_value_heads = {model.key_value_heads}, head_dim = 128,
    intermediate_size = 18432, num_experts = {model.experts}, moe_intermediate_size = {model.expert_rows},
    mlp_only_layers = range({model.dense_layers * layers // model.layers}),
)
import "affinec:fsdp" as train (DP = {workload.trainers})
import "affinec:vllm" as serve ({workload.servers}, AT = {workload.trainers})
reshard train -> serve
"""


def untouched_buffers(program: Any, rank: int) -> dict[str, Any]:
    """A target rank's buffers, with uneven gaps between them, as an allocator leaves."""
    import torch

    shapes = {buffer.name: buffer.shapes[variant] for _, buffer, variant in program.target.held_by(rank)}
    sizes = [math.prod(shape) + 256 * (1 + number * number % 7) for number, shape in enumerate(shapes.values())]
    space = mmap.mmap(-1, 2 * sum(sizes), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    parts = torch.frombuffer(space, dtype=torch.bfloat16).split(sizes)
    return {
        name: part[: math.prod(shape)].view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


@contextlib.contextmanager
def without_peers(process: int, size: int) -> Iterator[None]:
    """In a group of `size`, every other process says what this one says, and gloo connects to none."""
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from affinec.runtime import transfer

    gloo = importlib.import_module("affinec.runtime.transports.gloo").GlooTransport
    if hasattr(gloo, "open"):
        unconnected = mock.patch.object(gloo, "open", lambda self: {})
    else:  # the first release connects in the constructor
        unconnected = mock.patch.multiple(gloo, __init__=lambda self, *_: None, close=lambda self: None)
    votes = {"reduce": lambda self, note, combine: combine([note] * size), "agree": lambda self, note=None: {}}
    dist.init_process_group("fake", store=FakeStore(), rank=process, world_size=size)
    meeting = mock.patch.object(transfer, "meet", lambda *_: transfer.Meeting("", ""))
    with unconnected, meeting, mock.patch.multiple(transfer.Control, **votes):
        yield
    dist.destroy_process_group()


def resident_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def measure(workload: Workload, layers: int | None) -> dict[str, float]:
    """Staging is never touched, so it is no part of the memory."""
    import ctypes

    import torch

    import affinec

    affinec.run_local(affinec.compile(affinec.parse(WARM_UP)), {0: {"w": torch.ones(4, 4)}})
    program = affinec.compile(affinec.parse(spec_text(workload, layers)))
    rank = len(program.endpoints.target) // 3  # in the middle of a chain of relays, if there is one
    target = untouched_buffers(program, rank)

    def settled() -> int:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # or memory that is free would count, and then be used again unseen
        return resident_bytes("VmRSS")

    with without_peers(program.endpoints.target[rank], program.size):
        before = settled()
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        start = time.process_time()
        _ = program.digest  # the first thing that `prepare` asks for
        digest = time.process_time() - start
        with affinec.prepare(program, target=target, transport="gloo") as transfer:
            times = {"seconds": time.process_time() - start, "digest": digest}
            memory = {"peak": resident_bytes("VmHWM") - before, "kept": settled() - before}
            return times | memory | table_figures(transfer)


def table_figures(transfer: Any) -> dict[str, float]:
    if not hasattr(transfer, "_runner"):  # the first release does not tell the size of its tables
        return {}
    binding = transfer._runner.binding
    tables = binding.pack, binding.unpack, binding.local, *binding.last
    return {"tables": sum(each.nbytes for each in tables), "messages": len(transfer._wiring.steps.step)}


def measured_in(tree: Path, name: str, layers: int | None) -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).resolve()), "--measure-this-tree", "--layers", str(layers or 0), name]
    return json.loads(subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)}))


def rows_for(title: str, ours: dict[str, float], base: dict[str, float] | None) -> Iterator[list[str]]:
    for figure, show, value in (
        ("prepare (target 8x)", duration, lambda side: side["seconds"]),
        ("without the digest", duration, lambda side: side["seconds"] - side["digest"]),
        ("peak added (target 256 MiB)", mebibytes, lambda side: side["peak"]),
        ("kept", mebibytes, lambda side: side["kept"]),
    ):
        beside = [show(value(base)), f"{value(base) / value(ours):.1f}x"] if base else ["", ""]
        yield [title, figure, show(value(ours)), *beside]
        title = ""
    yield ["", f"copy tables, for {ours['messages']:,.0f} messages", f"{ours['tables'] / MIB:.1f} MiB", "", ""]


def mebibytes(nbytes: float) -> str:
    return f"{nbytes / MIB:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--base", type=Path)
    parser.add_argument("--layers", type=int, help="in place of the model's own")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--measure-this-tree", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure_this_tree:
        print(json.dumps(measure(WORKLOADS[options.workloads[0]], options.layers)))
        return
    trees = [Path(__file__).resolve().parents[1], *([options.base.resolve()] if options.base else [])]
    rows: list[list[str]] = []
    for name in options.workloads:
        runs = [[measured_in(tree, name, options.layers) for tree in trees] for _ in range(options.repeats)]
        ours, *base = map(median_of, zip(*runs, strict=True))
        rows += rows_for(WORKLOADS[name].title, ours, base[0] if base else None)
    print_table(["transfer", "figure", "affinec", "at the base", "ratio"], rows)


if __name__ == "__main__":
    main()
