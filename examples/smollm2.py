"""Reshards the real SmolLM2-135M-Instruct from FSDP over 4 processes to fused TP over 3, with smollm2.shard.

    python examples/smollm2.py

It needs `huggingface_hub` and `safetensors`, and downloads 270 MB.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import affinec

DP, TP = 4, 3


def sliced_by_hand(weights, rank):
    """The shards of one TP rank in plain torch, to compare with."""
    shards = {}
    for name, weight in weights.items():
        if "q_proj" in name:
            parts = [weights[name.replace("q_proj", role)] for role in ("q_proj", "k_proj", "v_proj")]
            shards[name.replace("q_proj", "qkv_proj")] = torch.cat([part.chunk(TP)[rank] for part in parts])
        elif "gate_proj" in name:
            parts = [weight, weights[name.replace("gate_proj", "up_proj")]]
            shards[name.replace("gate_proj", "gate_up_proj")] = torch.cat([part.chunk(TP)[rank] for part in parts])
        elif "o_proj" in name or "down_proj" in name:
            shards[name] = weight.chunk(TP, dim=1)[rank]
        elif "embed_tokens" in name:
            shards[name] = weight.chunk(TP)[rank]
        elif "norm" in name:
            shards[name] = weight
    return shards


def work(rank, weights_file, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=DP)
    weights = load_file(weights_file)
    mine = {name: weight.chunk(DP)[rank].clone() for name, weight in weights.items()}

    spec = affinec.load(Path(__file__).with_suffix(".shard"))
    shapes = spec.target.shapes(rank)
    shards = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, (shape, dtype) in shapes.items()}
    stats = affinec.execute_transfers(affinec.compile(spec), source=mine, target=shards)

    report = f"process {rank}: sent {stats.sent_bytes / 1e6:.1f} MB, received {stats.received_bytes / 1e6:.1f} MB"
    if rank < TP:
        torch.testing.assert_close(shards, sliced_by_hand(weights, rank), rtol=0, atol=0)
        report += f"; its {len(shards)} shards equal plain torch slicing"
    print(report + "\n", end="", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    file = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(work, (file, scratch), nprocs=DP, start_method="fork")
