"""A prepared transfer beside DeepSpeed's and a memcpy: python benchmarks/runtime.py [WORKLOAD ...]

Two processes with one thread each. A time is the median over runs of the slower process, each run begun at a barrier.
The memcpy copies all the bytes of a process's targets in one piece, on both processes at once.
"""

from __future__ import annotations

import argparse
import ctypes
import os

import torch
import torch.distributed as dist
from common import duration, print_table
from group import together
from running import UNEVEN, WORKLOADS, Workload

import affinec
from affinec.cluster.launch import launch


def shards(workload: Workload, rank: int) -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The source's buffers, and what the target's must become."""
    source, expected = {}, {}
    for number in range(workload.tensors):
        random = torch.Generator().manual_seed(number)
        whole = torch.randint(0, 0x7F00, (workload.rows, workload.columns), generator=random, dtype=torch.int16)
        whole = whole.view(torch.bfloat16)
        source[f"w{number}"] = (whole[rank::2] if workload.interleaved else whole.chunk(2)[rank]).clone()
        expected[f"w{number}"] = whole.chunk(2, 0 if workload.interleaved else 1)[rank].contiguous().clone()
    return source, expected


def prepare_peer(workload: Workload, source: dict[str, torch.Tensor], target: dict[str, torch.Tensor]):
    from deepspeed.checkpoint import affine, affine_transfer
    from deepspeed.checkpoint import affine_transfer_executor as executor

    shape, rank = (workload.rows, workload.columns), dist.get_rank()

    def halves(axis: int):
        return affine.contiguous_split_map(shape, [-(-shape[axis] // 2), shape[axis] // 2], axis)

    before, after = halves(0), halves(1)
    if workload.interleaved:
        before, after = affine.block_gather_map(shape, {r: list(range(r, shape[0], 2)) for r in (0, 1)}, 1, 0), before
    plan = affine_transfer.plan_transfer(after, before)
    requests = [executor.TransferRequest(name, plan, {rank: source[name]}, {rank: target[name]}) for name in source]
    endpoints = executor.TransferEndpoints({0: 0, 1: 1}, {0: 0, 1: 1})
    return executor.prepare_transfers(requests, endpoints, torch.bfloat16)


def measure(
    workloads: dict[str, Workload], repeats: int, with_peer: bool, with_nixl: bool
) -> dict[str, dict[str, float]]:
    torch.set_num_threads(1)
    os.environ |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
    if with_peer:
        os.environ |= {"DS_ACCELERATOR": "cpu", "RANK": str(dist.get_rank()), "WORLD_SIZE": "2", "LOCAL_SIZE": "2"}
        import deepspeed

        deepspeed.init_distributed("gloo", verbose=False)
    results, kinds = {}, ["shm", "gloo", *["nixl"] * with_nixl]
    for name, workload in workloads.items():
        source, expected = shards(workload, dist.get_rank())
        target = {key: torch.zeros_like(tensor) for key, tensor in expected.items()}
        program = affinec.compile(affinec.parse(workload.spec()))
        transfers = {kind: affinec.prepare(program, source, target, transport=kind) for kind in kinds}
        sides = {kind: transfer.run for kind, transfer in transfers.items()}
        if with_peer:
            sides["peer"] = prepare_peer(workload, source, target).run
        for kind, run in sides.items():
            for tensor in target.values():
                tensor.zero_()
            run()
            if not all(torch.equal(target[key], tensor) for key, tensor in expected.items()):
                raise SystemExit(f"{kind} gave a wrong result on {name}")
        flat = torch.ones(2, workload.nbytes // 2, dtype=torch.uint8)
        sides["memcpy"] = lambda flat=flat: ctypes.memmove(flat[0].data_ptr(), flat[1].data_ptr(), flat.shape[1])
        results[name] = together(sides, repeats)
        for transfer in transfers.values():
            transfer.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--no-peer", action="store_true", help="leave DeepSpeed out")
    parser.add_argument("--nixl", action="store_true", help="also time NIXL over TCP")
    options = parser.parse_args()
    chosen = {n: w for n, w in (WORKLOADS | UNEVEN).items() if not options.names or n.split(",")[0] in options.names}
    rows = []
    for name, times in launch(measure, 2, chosen, options.repeats, not options.no_peer, options.nixl)[0].items():
        row = [name, *(duration(times[side]) if side in times else "-" for side in ("peer", "shm", "gloo", "memcpy"))]
        row += [f"{times['peer'] / times[kind]:.1f}x" if "peer" in times else "-" for kind in ("shm", "gloo")]
        rows.append([*row, f"{times['shm'] / times['memcpy']:.2f}"])
        if options.nixl:
            rows[-1] += [duration(times["nixl"]), f"{times['nixl'] / times['gloo']:.2f}"]
    header = ["workload", "DeepSpeed", "shm", "gloo", "memcpy", "lead, shm", "lead, gloo", "shm / memcpy"]
    print_table(header + ["nixl", "nixl / gloo"] * options.nixl, rows)


if __name__ == "__main__":
    main()
