"""Times `affinec.load_into` from safetensors and from DCP, beside `dcp.load` and safetensors' `get_slice` and `copy_`.

Every process fills its columns, or its rows, of a module's bf16 DTensors. The files are in the page cache: one
safetensors file, and a DCP folder that the same processes saved by rows. Each side starts from the path. One side gives
`load_into` the module's state dict, whose model it must then look for.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import duration, print_table
from group import together
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

import affinec
from affinec.cluster.launch import launch

SLICING, OURS, DCP, OURS_FROM_DCP = "get_slice and copy_", "load_into", "dcp.load", "load_into, from DCP"
OURS_AS_DICT = "load_into, a state dict"


class Workload(NamedTuple):
    count: int
    size: int  # of both axes
    axis: int  # that the target is cut along
    repeats: int
    with_peers: bool = True


WORKLOADS = {
    "columns": Workload(16, 4096, 1, 7),
    "rows": Workload(16, 4096, 0, 7),
    "small": Workload(20_000, 32, 0, 3, with_peers=False),
}


def whole(index: int, size: int) -> torch.Tensor:
    bits = np.random.default_rng(index).integers(0, 2**64, (size, size // 4), np.uint64)
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)


def measure(folder: Path, workload: Workload) -> dict[str, float]:
    rank, processes = dist.get_rank(), dist.get_world_size()
    mesh, file = init_device_mesh("cpu", (processes,)), folder / "model.safetensors"
    tensors = {f"w{index}": whole(index, workload.size) for index in range(workload.count)}
    if rank == 0:
        save_file(tensors, file)

    def sharded(axis: int) -> dict[str, DTensor]:
        parts = {name: tensor.chunk(processes, axis)[rank].contiguous().clone() for name, tensor in tensors.items()}
        return {name: DTensor.from_local(part, mesh, [Shard(axis)]) for name, part in parts.items()}

    dcp.save(sharded(0), checkpoint_id=folder / "dcp")
    model = torch.nn.ParameterDict(sharded(workload.axis)).requires_grad_(False)
    state = model.state_dict()
    local = {name: tensor.to_local() for name, tensor in state.items()}
    share = (slice(None),) * workload.axis + (
        slice(rank * workload.size // processes, (rank + 1) * workload.size // processes),
    )

    def slicing() -> None:
        with safe_open(file, "pt") as opened:
            for name, tensor in local.items():
                tensor.copy_(opened.get_slice(name)[share])

    sides = {
        OURS: lambda: affinec.load_into(file, model),
        OURS_FROM_DCP: lambda: affinec.load_into(folder / "dcp", model),
    }
    if workload.with_peers:
        sides |= {SLICING: slicing, DCP: lambda: dcp.load(state, checkpoint_id=folder / "dcp")}
        sides[OURS_AS_DICT] = lambda: affinec.load_into(file, state)
    for name, side in sides.items():
        for tensor in local.values():
            tensor.zero_()
        side()
        if not all(torch.equal(local[n].view(torch.int16), t[share].view(torch.int16)) for n, t in tensors.items()):
            raise RuntimeError(f"{name} gave wrong values")
    return together(sides, workload.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(WORKLOADS)}; all by default"
    )
    parser.add_argument("--processes", type=int, default=2, choices=[1, 2, 4, 8])
    options, rows = parser.parse_args(), []
    sides = SLICING, DCP, OURS_AS_DICT, OURS, OURS_FROM_DCP
    for name in options.workloads or WORKLOADS:
        with tempfile.TemporaryDirectory() as folder:
            seconds = launch(measure, options.processes, Path(folder), WORKLOADS[name])[0]
        times = [duration(seconds[side]) if side in seconds else "" for side in sides]
        rows.append([name, *times, f"{seconds[OURS_FROM_DCP] / seconds[OURS]:.2f}"])
    print_table(["workload", *sides, "DCP / safetensors"], rows)


if __name__ == "__main__":
    main()
