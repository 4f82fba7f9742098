"""`affinec inspect` on large models: python benchmarks/inspection.py [OPTION OF INSPECT ...]

Each runs in a process of its own, from the spec. The estimates are for the default topology. For llama-8b the lower
bound is the time in which one copy of the model leaves the trainers' node.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import duration, print_table
from workloads import LLAMA_70B, LLAMA_405B, Llama, llama_spec

MODELS = {
    "llama-8b": Llama(32, 4096, 14336, 1024, 128256, trainers=8, replicas=16, tp=2),
    "llama-70b": LLAMA_70B,
    "llama-405b": LLAMA_405B,
}


EXAMPLES = Path(__file__).parents[1] / "examples"


def inspect(spec: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as printed:
        Path(folder, "model.shard").write_text(spec)
        arguments = ["inspect", "model.shard", "--json", *sys.argv[1:]]
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "affinec", *arguments], cwd=folder, stdout=printed)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        if child.returncode:
            return ["failed"] * 7
        printed.seek(0)
        report = json.load(printed)
    return [
        f"{len(report['processes']):,}",
        f"{report['messages']:,}",
        duration(report["seconds"]),
        f"{report['seconds'] / report['lower_bound_seconds']:.2f}",
        f"{report['gather_and_broadcast']['seconds'] / report['seconds']:.1f}",
        duration(seconds),
        f"{usage.ru_maxrss >> 10} MiB",
    ]


if __name__ == "__main__":
    specs = {name: llama_spec(model) for name, model in MODELS.items()}
    specs["deepseek-v3"] = (EXAMPLES / "deepseek_v3.shard").read_text()
    header = ["model", "processes", "messages", "estimate", "/ lower bound", "broadcast / estimate", "inspect"]
    print_table([*header, "peak memory"], ([name, *inspect(spec)] for name, spec in specs.items()))
