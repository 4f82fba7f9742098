"""The real DeepSpeed on the CPU, in a process that `launch` has started."""

import os
import sys

import torch
import torch.distributed as dist


def import_deepspeed():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # which would need a compiler
    return deepspeed


def with_deepspeed(model, **zero):
    """The engine that trains it. The keywords are those of `zero_optimization`."""
    deepspeed, size = import_deepspeed(), dist.get_world_size()
    config = {"train_batch_size": size, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    config |= {"bf16": {"enabled": model.dtype == torch.bfloat16}, "zero_force_ds_cpu_optimizer": False}
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
