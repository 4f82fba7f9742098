"""A tensor-parallel all-reduce as a reshard, in place, at the shapes of Qwen3-8B.

torchrun --standalone --nproc-per-node 2 examples/all_reduce.py
"""

from pathlib import Path

import torch
import torch.distributed as dist

import affinec

HIDDEN, TOKENS = 4096, 32
INPUTS = {"attention output": 4096, "MLP output": 12288}


def row_parallel_errors():
    """For each layer, how far the summed output is from that of the whole layer, relative to its largest value."""
    rank, size = dist.get_rank(), dist.get_world_size()
    spec = affinec.load(Path(__file__).with_suffix(".shard"), params={"TOKENS": TOKENS, "HIDDEN": HIDDEN, "TP": size})
    output = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16)
    errors = {}
    with affinec.prepare(affinec.compile(spec), source={"output": output}, target={"output": output}) as all_reduce:
        for layer, inputs in INPUTS.items():
            torch.manual_seed(0)
            x, weight = torch.rand(TOKENS, inputs) - 0.5, torch.rand(HIDDEN, inputs) - 0.5
            output.copy_(x.chunk(size, 1)[rank] @ weight.chunk(size, 1)[rank].T)
            all_reduce.run()
            whole = x @ weight.T
            errors[layer] = float((output - whole).abs().max() / whole.abs().max())
    return errors


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for layer, error in row_parallel_errors().items():
        if dist.get_rank() == 0:
            print(f"{layer}: within {error:.1e} of the whole layer")
    dist.destroy_process_group()
