"""Saves checkpoints with the real torch.distributed.checkpoint from 4 processes, and their whole tensors too."""

import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor, init_device_mesh

PROCESSES = 4


def sharded():
    mesh = init_device_mesh("cpu", (2, 2))

    def spread(tensor, *placements):
        return distribute_tensor(tensor, mesh, placements)

    tagged = torch.randn(3)
    tagged.origin = "an attribute"
    return {
        "rows": spread(torch.randn(37, 19).bfloat16(), Shard(0), Shard(0)),
        "columns": spread(torch.randn(30, 41), Replicate(), Shard(1)),
        "blocks": spread(torch.randn(5, 6, 7).half(), Shard(2), Shard(0)),
        "few": spread(torch.arange(3), Shard(0), Shard(0)),
        "wide": spread(torch.randn(130, 1000), Shard(0), Replicate()),
        "transposed": torch.randn(9, 14).T,
        "permuted": torch.randn(2, 3, 4, 5).double().to(memory_format=torch.channels_last),
        "slice": torch.randn(50)[7:40:3],
        "f8": torch.randn(4, 5).to(torch.float8_e4m3fn),
        "mask": torch.randn(11) > 0,
        "scalar": torch.tensor(7, dtype=torch.int16),
        "empty": torch.zeros(0, 3),
        "tagged": tagged,
    }


def trained():
    model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Linear(9, 3, bias=False))
    fully_shard(model, mesh=init_device_mesh("cpu", (PROCESSES,)))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 6)).sum().backward()
    optimizer.step()
    return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))


def wholes(state, prefix=""):
    for key, value in state.items():
        if isinstance(value, dict):
            yield from wholes(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor):
            yield prefix + key, (value.full_tensor() if isinstance(value, DTensor) else value).contiguous()


def work(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=PROCESSES)
    torch.manual_seed(0)
    for make in (sharded, trained):
        state = make()
        dcp.save(state, checkpoint_id=folder / make.__name__)
        tensors = dict(wholes(state))
        if rank == 0:
            save_file(tensors, folder / f"{make.__name__}.safetensors")
    dist.barrier()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.zeros(1)])  # its imports are slow, and the children share them
    for rank in range(PROCESSES):
        if not os.fork():
            try:
                work(Path(sys.argv[1]), rank)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
    sys.exit(sum(os.wait()[1] != 0 for _ in range(PROCESSES)))
