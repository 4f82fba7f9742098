"""Times `affinec convert` beside a file copy, the usual script and torch's own checkpoint tools.

The workload is bf16 tensors of (4096, 4096), from 4 row-sharded files to 2 column-sharded files. Each side is a whole
command in a process of its own, reads input that is in the page cache, and ends with its output flushed to disk.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import duration, print_table

SIZE, SOURCES, TARGETS = 4096, 4, 2

SPEC = f"""\
param N = 48
for i in range(N) {{ tensor "w{{i}}" : bf16[{SIZE}, {SIZE}] }}
layout rows on mesh(rank = {SOURCES}) {{ for t in tensors("*") {{ "{{t}}" = split(t, 0, rank) }} }}
layout whole on mesh(rank = 1) {{ for t in tensors("*") {{ "{{t}}" = t }} }}
layout columns on mesh(rank = {TARGETS}) {{ for t in tensors("*") {{ "{{t}}" = split(t, 1, rank) }} }}
"""


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.safetensors"


def shard(index: int, rank: int) -> Any:
    """One source rank's rows of one tensor: seeded random bits."""
    import numpy as np
    import torch

    bits = np.random.default_rng([index, rank]).integers(0, 2**64, (SIZE // SOURCES, SIZE // 4), np.uint64)
    return torch.from_numpy(bits.view(np.int16)).view(torch.bfloat16)


def make_files(folder: Path, _: Path, count: int) -> None:
    from safetensors.torch import save_file

    folder.mkdir()
    for rank in range(SOURCES):
        save_file({f"w{index}": shard(index, rank) for index in range(count)}, rank_file(folder, rank))


def make_dcp(folder: Path, _: Path, count: int) -> None:
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    mesh = init_device_mesh("cpu", (SOURCES,))
    state = {f"w{i}": DTensor.from_local(shard(i, dist.get_rank()), mesh, [Shard(0)]) for i in range(count)}
    dcp.save(state, checkpoint_id=folder)
    dist.destroy_process_group()


def check(_: Path, out: Path, count: int) -> None:
    import torch
    from safetensors import safe_open

    for index in range(count):
        whole = torch.cat([shard(index, rank) for rank in range(SOURCES)]).view(torch.int16)
        for rank, expected in enumerate(whole.chunk(TARGETS, 1)):
            with safe_open(rank_file(out, rank), "pt") as file:
                assert torch.equal(file.get_tensor(f"w{index}").view(torch.int16), expected), (index, rank)


def save_columns(tensors: dict[str, Any], out: Path) -> None:
    from safetensors.torch import save_file

    out.mkdir(exist_ok=True)
    for rank in range(TARGETS):
        save_file({name: t.chunk(TARGETS, 1)[rank].contiguous() for name, t in tensors.items()}, rank_file(out, rank))


def usual_script(folder: Path, out: Path, _: int) -> None:
    import torch
    from safetensors.torch import load_file

    shards = [load_file(rank_file(folder, rank)) for rank in range(SOURCES)]
    save_columns({name: torch.cat([each[name] for each in shards]) for name in shards[0]}, out)


def torch_consolidated(folder: Path, out: Path, _: int) -> None:
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    out.mkdir()
    dcp_to_torch_save(folder, out / "whole.pt")
    save_columns(torch.load(out / "whole.pt", mmap=True), out)
    (out / "whole.pt").unlink()


def torch_resharded(folder: Path, out: Path, count: int) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from safetensors.torch import save_file
    from torch.distributed.tensor import Shard, empty, init_device_mesh

    mesh = init_device_mesh("cpu", (TARGETS,))
    state = {
        f"w{index}": empty(SIZE, SIZE, dtype=torch.bfloat16, device_mesh=mesh, placements=[Shard(1)])
        for index in range(count)
    }
    dcp.load(state, checkpoint_id=folder)
    out.mkdir(exist_ok=True)
    save_file({name: tensor.to_local() for name, tensor in state.items()}, rank_file(out, dist.get_rank()))
    dist.destroy_process_group()


ROLES: dict[str, Callable[[Path, Path, int], None]] = {
    role.__name__: role for role in (make_files, make_dcp, check, usual_script, torch_consolidated, torch_resharded)
}


def role(name: str, folder: Path, out: Path, count: int, processes: int = 1) -> list[str]:
    """This script as the command that does one thing. The timing process stays small, as its children inherit that."""
    launcher = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={processes}",
    ]
    arguments = ["--role", name, str(folder), str(out), "--tensors", str(count)]
    return [sys.executable, *launcher * (processes > 1), __file__, *arguments]


def measure(command: list[str], out: Path) -> tuple[float, int]:
    """The seconds until the output is on disk, and the peak memory of the largest process."""
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read().decode()[-2000:])
    for path in [*out.rglob("*"), out]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)
    return time.perf_counter() - start, usage.ru_maxrss * 1024


def compare(work: Path, count: int, repeats: int, peers: bool) -> None:
    files, dcp, out = work / "files", work / "dcp", work / "out"

    def affinec(folder: Path, source: str) -> list[str]:
        spec = work / f"{source}.shard"
        spec.write_text(f"{SPEC}reshard {source} -> columns\n")
        return [sys.executable, "-m", "affinec", "convert", str(folder), str(out), "--spec", str(spec), f"-DN={count}"]

    sides = {"file copy": ["cp", "-r", "--reflink=never", str(files), str(out)], "affinec": affinec(files, "rows")}
    measure(role("make_files", files, out, count), files)
    if peers:
        measure(role("make_dcp", dcp, out, count, SOURCES), dcp)
        sides["load, concatenate, slice, save"] = role("usual_script", files, out, count)
        sides["affinec, from DCP"] = affinec(dcp, "whole")
        sides["dcp_to_torch_save, slice, save"] = role("torch_consolidated", dcp, out, count)
        sides[f"dcp.load on {TARGETS} processes, save"] = role("torch_resharded", dcp, out, count, TARGETS)

    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in list(samples):
            try:
                samples[name].append(measure(sides[name], out))
                if repeat == 0 and name != "file copy":
                    subprocess.run(role("check", files, out, count), check=True)
            except (RuntimeError, subprocess.CalledProcessError) as fault:
                print(f"{name} failed: {fault}", file=sys.stderr)
                del samples[name]

    seconds = {name: statistics.median(time for time, _ in runs) for name, runs in samples.items()}

    def cells(name: str) -> list[str]:
        if name not in samples or "file copy" not in samples:
            return ["failed", "", ""]
        peak = max(memory for _, memory in samples[name])
        return [duration(seconds[name]), f"{seconds[name] / seconds['file copy']:.2f}", f"{peak >> 20} MiB"]

    print(f"\n{count} tensors, {count * SIZE * SIZE * 2 / 2**30:.1f} GiB, median of {repeats}")
    print_table(["side", "time", "times the copy", "largest process"], ([name, *cells(name)] for name in sides))
    for folder in (files, dcp, out):
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, default=48)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-peers", action="store_true", help="time only affinec and the file copy")
    parser.add_argument("--tenfold", action="store_true", help="also run those two once at ten times the size")
    parser.add_argument("--folder", type=Path, help="where to work; a tmpfs would make flushing free")
    parser.add_argument("--role", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        name, folder, out = options.role
        ROLES[name](Path(folder), Path(out), options.tensors)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        compare(Path(work), options.tensors, options.repeats, not options.no_peers)
        if options.tenfold:
            compare(Path(work), options.tensors * 10, 1, peers=False)


if __name__ == "__main__":
    main()
