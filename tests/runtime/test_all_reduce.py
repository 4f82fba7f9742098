"""The tensor-parallel all-reduce at Qwen3-8B's shapes. Its attention and MLP outputs are both [tokens, 4096]."""

import hashlib
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import affinec
from examples.all_reduce import row_parallel_errors
from tests.launch import launch

SPEC = Path(__file__).parents[2] / "examples" / "all_reduce.shard"
PERIOD = 67  # rows repeat, so that the reference stays small; no cut falls on a multiple of it


def run_all_reduces():
    me, size, digests = dist.get_rank(), dist.get_world_size(), []
    addends = torch.randn(size, PERIOD, 4096, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact, in_order = addends.double().sum(0), sum(addends.float()).bfloat16()
    assert ((in_order - exact).abs() <= 2**-8 * exact.abs() + size * 2**-24 * addends.abs().sum(0)).all()
    for tokens in (1, 32, 2048):
        program = affinec.compile(affinec.load(SPEC, params={"TOKENS": tokens, "TP": size}))
        rows = torch.arange(tokens) % PERIOD
        for transport in ("shm", "gloo"):
            flat = torch.zeros(tokens * 4096 + 3, dtype=torch.bfloat16)
            buffers = {"output": flat[3:].view(tokens, 4096).copy_(addends[me, rows])}
            affinec.execute_transfers(program, buffers, buffers, transport=transport)
            assert torch.equal(buffers["output"], in_order[rows]) and not flat[:3].any()
            digests.append(hashlib.sha256(flat.view(torch.uint8).numpy()).hexdigest())

    scatter = affinec.compile(affinec.load(SPEC, params={"TP": size, "SCATTER": 1}))
    whole = addends[me, :32].clone()
    affinec.execute_transfers(scatter, {"output": whole}, {"output": whole.chunk(size)[me]})
    assert torch.equal(whole.chunk(size)[me], in_order[:32].chunk(size)[me])
    return tuple(digests)


@pytest.mark.parametrize("size", [2, 4, 8])
def test_it_is_the_f64_sum_within_rounding_and_the_same_bits_everywhere(size):
    assert len(set(launch(run_all_reduces, size))) == 1


def test_the_example_matches_the_whole_layers():
    assert all(0 < error < 2**-7 for errors in launch(row_parallel_errors, 2) for error in errors.values())
