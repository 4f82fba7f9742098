"""Times a vLLM worker's set-up for a sync of 11,520 expert tensors, beside its own load of them.

    .venv-frameworks/bin/python benchmarks/worker_setup.py [--base TREE] [--experts 128]

The model is a narrow Qwen3-MoE with as many layers as that takes, at TP 2. The times are the CPU seconds of the first
worker. The set-up is all that it does while a trainer connects. TREE is a checkout of an earlier commit.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil
from common import duration, print_table

ROOT = Path(__file__).resolve().parents[1]
TENSORS = 11_520


def measure(folder: Path) -> None:
    """With the affinec and the tests of the tree that is first on the path."""
    from safetensors.torch import load_file

    from tests.frameworks.test_vllm_models import Streamed, differing, engine_for
    from tests.frameworks.vllm_workers import WorkerPair

    with tempfile.TemporaryDirectory() as meeting, contextlib.closing(WorkerPair(meeting)) as workers:
        worker, files = psutil.Process(workers._processes[0].pid), load_file(folder / "trained/model.safetensors")

        def seconds_of(work: Callable[[], object]) -> tuple[float, object]:
            before, result = sum(worker.cpu_times()[:2]), work()
            return sum(worker.cpu_times()[:2]) - before, result

        workers.serve(folder / "small")  # so that vLLM has imported all that it needs
        loads, _ = seconds_of(lambda: workers.serve(folder))
        set_up, engine = seconds_of(lambda: engine_for(workers, Streamed(lambda: files)))
        engine.send_weights()
        engine.shutdown()
        assert differing(workers) == [[], []]
    print(loads / 2, set_up)


def save_models(folder: Path, experts: int) -> None:
    sys.path.insert(0, str(ROOT))
    from tests.frameworks.vllm_zoo import tiny_model

    for seed, name in enumerate(("initial", "trained")):
        tiny_model("qwen3_moe", seed).save_pretrained(folder / "small" / name)
        sizes = {"num_hidden_layers": TENSORS // (3 * experts), "num_experts": experts, "moe_intermediate_size": 16}
        tiny_model("qwen3_moe", seed, **sizes).save_pretrained(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base", type=Path)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(options.measure)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder), options.experts)
        for name, tree in {"affinec": ROOT, **({"base": options.base} if options.base else {})}.items():
            command, path = [sys.executable, __file__, "--measure", folder], {"PYTHONPATH": str(tree)}
            output = subprocess.run(command, env=os.environ | path, stdout=subprocess.PIPE, text=True, check=True)
            load, set_up = map(float, output.stdout.splitlines()[-1].split())
            rows.append([name, duration(set_up), duration(load), f"{set_up / load:.1f}x"])
    print_table(["tree", "set-up", "vLLM's own load", "ratio"], rows)


if __name__ == "__main__":
    main()
