"""The estimate after `affinec calibrate` beside the measured median: python benchmarks/estimate.py [--uneven]

Calibration runs probes of its own, and sees none of these workloads. A measured time is the median, over bursts of
three runs, of the slower of two processes. The workloads take turns. The target is an error within 30%.
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist
from common import duration, print_table
from group import together
from running import UNEVEN, WORKLOADS, Workload

import affinec
from affinec.cluster.launch import launch
from affinec.trial.run import filled

TARGET = 0.3


def measure(workloads: dict[str, Workload], transport: str, repeats: int) -> dict[str, float]:
    sides, rank = {}, dist.get_rank()
    with contextlib.ExitStack() as stack:
        for name, workload in workloads.items():
            program = affinec.compile(affinec.parse(workload.spec()))
            source, target = filled(program.source, rank, 1), filled(program.target, rank, 0)
            sides[name] = stack.enter_context(affinec.prepare(program, source, target, transport=transport)).run
            sides[name]()
            if not all(tensor.eq(source["w0"][0, 0]).all() for tensor in target.values()):
                raise SystemExit(f"{transport} left part of a target unwritten on {name}")
        return together(sides, repeats, burst=3)


def calibrated(transport: str) -> affinec.Topology:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "here.toml")
        command = [sys.executable, "-m", "affinec", "calibrate", "-o", path, "--transport", transport]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return affinec.Topology.load(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transport", choices=("shm", "gloo"), help="only this one")
    parser.add_argument("--uneven", action="store_true", help="also the shapes that are not powers of two")
    parser.add_argument("--repeats", type=int, default=11)
    options = parser.parse_args()
    workloads, rows = WORKLOADS | (UNEVEN if options.uneven else {}), []
    for transport in [options.transport] if options.transport else ["shm", "gloo"]:
        topology = calibrated(transport)
        for name, seconds in launch(measure, 2, workloads, transport, options.repeats)[0].items():
            estimate = affinec.inspect(affinec.parse(workloads[name].spec()), topology).seconds
            error = estimate / seconds - 1
            verdict = f"{error:+.0%}" + f" (past {TARGET:.0%})" * (abs(error) > TARGET)
            rows.append([name, transport, duration(estimate), duration(seconds), verdict])
    print_table(["workload", "transport", "estimate", "measured", "error"], rows)


if __name__ == "__main__":
    main()
