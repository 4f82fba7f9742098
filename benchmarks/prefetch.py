"""Times the pause of a real `vllm serve` at 1 Gb/s, with and without `prefetch`, and how long `start` holds a trainer.

    .venv-frameworks/bin/python benchmarks/prefetch.py

One trainer sends SmolLM2 in bf16. A pause counts from the request to pause until the server is resumed.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import duration, medians, print_table
from slow_link import on_slow_link, over_slow_link

import affinec

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.frameworks.vllm_server import RealServer, call

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pause_and_hold(model: torch.nn.Module, url: str, repeats: int, prefetch: bool) -> tuple[float, float]:
    """The median seconds for which the server is paused, and for which `start` holds the trainer."""
    pauses, holds = [], []
    with affinec.connect_vllm(model, url, transport="gloo", prefetch=prefetch) as sync:
        for _ in range(1 + repeats):
            began = time.perf_counter()
            handle = sync.start()
            holds.append(time.perf_counter() - began)
            server = handle.wait().servers[url]
            pauses.append(server.drain_seconds + server.paused_seconds)
    return statistics.median(pauses[1:]), statistics.median(holds[1:])


def measure(folder: str) -> dict[str, float]:
    from transformers import AutoModelForCausalLM

    options = ("--dtype=bfloat16", "--skip-tokenizer-init")
    with tempfile.NamedTemporaryFile() as log, RealServer(folder, log.name, *options) as server:
        torch.set_num_threads(1)
        model, url = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16), server.wait().url
        checksums = []
        times = {}
        for name, repeats, factor in (("plain", 3, 2), ("prefetch", 5, 0.5)):
            checksums.append(call(url, "/weight_checker", {"action": "checksum"}))
            for parameter in model.parameters():
                parameter.data = parameter.data * factor
            times[name], times["start"] = pause_and_hold(model, url, repeats, prefetch=name == "prefetch")
        assert checksums[1] != checksums[0] == call(url, "/weight_checker", {"action": "checksum"})
        source = torch.ones(sum(each.nbytes for each in model.parameters()), dtype=torch.uint8)
        target = source.clone()
        return times | medians(
            {
                "memcpy": lambda: target.copy_(source),
                "empty": lambda: [call(url, route, {}) for route in ("/pause?mode=wait", "/resume")],
            }
        )


def main() -> None:
    from huggingface_hub import snapshot_download

    files = {"allow_patterns": ["*.json", "model.safetensors"]}
    folder = snapshot_download(MODEL, local_files_only=on_slow_link(), **files)
    if on_slow_link():
        print(json.dumps(measure(folder)))
        return
    times = over_slow_link()
    beyond = (times["prefetch"] - times["empty"]) / times["memcpy"]
    rows = [
        ("a memcpy of the weights", "memcpy", ""),
        ("an empty pause and resume", "empty", ""),
        ("the pause", "plain", ""),
        ("the pause with `prefetch`", "prefetch", f"{times['plain'] / times['prefetch']:.1f}x shorter"),
        ("`start`", "start", f"{times['start'] / times['memcpy']:.2f}x the memcpy"),
    ]
    print_table(["what", "time", "ratio"], [[name, duration(times[key]), ratio] for name, key, ratio in rows])
    print(f"\nThe pause with `prefetch` is an empty one and {beyond:.2f}x the memcpy.")


if __name__ == "__main__":
    main()
