"""Times a steady sync of SmolLM2 from FSDP2 into a real `vllm serve`, beside a gather, a broadcast and `load_weights`.

    make test-frameworks        # sets up the environment
    .venv-frameworks/bin/python benchmarks/vllm_sync.py

Both sides pause the same server, write inside vLLM's reload cycle, and resume it, all over HTTP. It downloads 270 MB.
"""

import contextlib
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from common import duration, medians, print_table

import affinec
from affinec.cluster.launch import launch
from affinec.cluster.threads import in_thread

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))
from tests.frameworks.vllm_server import RealServer, call  # noqa: E402
from tests.ports import free_port  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BUCKET_ELEMENTS = 32 << 20  # of bf16. The embedding fits in one


def buckets(shapes: dict[str, list[int]]) -> list[dict[str, slice]]:
    found, used = [{}], 0
    for name, shape in shapes.items():
        if used + math.prod(shape) > BUCKET_ELEMENTS:
            found, used = [*found, {}], 0
        found[-1][name] = slice(used, used := used + math.prod(shape))
    return found


def filled(bucket: torch.Tensor, places: dict[str, slice]) -> torch.Tensor:
    return bucket[: max(place.stop for place in places.values())]


def gather(parameters: dict[str, torch.Tensor], places: dict[str, slice], bucket: torch.Tensor | None) -> None:
    """`full_tensor()` of each parameter, cast first so that less is gathered. Only the first trainer has a bucket."""
    for name, place in places.items():
        whole = parameters[name].detach().to(torch.bfloat16).full_tensor()
        if bucket is not None:
            bucket[place] = whole.flatten()


def download() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


def sharded_model(folder: str, dtype: torch.dtype) -> torch.nn.Module:
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def scale(model: torch.nn.Module, factor: float) -> None:
    for parameter in model.parameters():
        parameter.data.mul_(factor)


def mebibytes(field: str) -> float:
    """The peak is then counted anew."""
    value = int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    Path("/proc/self/clear_refs").write_text("5")
    return value


class BroadcastWorker:
    """vLLM mixes this into its worker: the receiving end of the usual way."""

    def memory(self, field: str) -> list[float]:
        return [mebibytes(field)]

    def join_broadcast(self, address: str, shapes: str) -> None:
        self.broadcast_group, self.shapes = affinec.connect(address, 1, 2), json.loads(shapes)
        self.bucket = torch.empty(BUCKET_ELEMENTS, dtype=torch.bfloat16)

    def receive_broadcast(self) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        model = self.model_runner.get_model()
        with set_current_vllm_config(self.vllm_config):
            start_reload(model)
            for places in buckets(self.shapes):
                self.broadcast_group.broadcast(filled(self.bucket, places), 0).wait()
                model.load_weights((name, self.bucket[at].view(self.shapes[name])) for name, at in places.items())
            finish_reload(model, self.model_config, self.device)


def on_worker(url: str, method: str, *arguments: str) -> list:
    return call(url, "/collective_rpc", {"method": method, "args": arguments})["results"][0]


class BroadcastSync:
    """One gather and one broadcast for each bucket."""

    def __init__(self, model: torch.nn.Module, url: str) -> None:
        self.parameters, self.url, self.first = dict(model.named_parameters()), url, dist.get_rank() == 0
        shapes = {name: list(parameter.shape) for name, parameter in self.parameters.items()}
        self.buckets = buckets(shapes)
        if self.first:
            address = f"127.0.0.1:{free_port()}"
            joined = in_thread(lambda: on_worker(url, "join_broadcast", address, json.dumps(shapes)), "http")
            self.group, self.bucket = affinec.connect(address, 0, 2), torch.empty(BUCKET_ELEMENTS, dtype=torch.bfloat16)
            joined.result()

    def gather(self, places: dict[str, slice]) -> None:
        gather(self.parameters, places, self.bucket if self.first else None)

    @torch.no_grad()
    def run(self) -> None:
        if self.first:
            call(self.url, "/pause?mode=wait", {})
            received = in_thread(lambda: on_worker(self.url, "receive_broadcast"), "http")
        for places in self.buckets:
            self.gather(places)
            if self.first:
                self.group.broadcast(filled(self.bucket, places), 0).wait()
        if self.first:
            received.result()
            call(self.url, "/resume", {})
        dist.barrier()


def checksums(url: str) -> dict[str, str]:
    found = call(url, "/weight_checker", {"action": "checksum"})["checksums"] if dist.get_rank() == 0 else {}
    dist.barrier()
    return found


def train(folder: str, url: str, dtype: torch.dtype) -> tuple[dict[str, float], list[float]]:
    """The median seconds of each side; and how far this process and the worker grow with affinec, and then without."""
    model = sharded_model(folder, dtype)

    def memory(field: str) -> list[float]:
        return [mebibytes(field), on_worker(url, "memory", field)[0] if dist.get_rank() == 0 else 0]

    start = memory("VmRSS")
    with affinec.connect_vllm(model, url) as sync:
        for _ in range(3):
            sync.run()
        growth = [peak - before for peak, before in zip(memory("VmHWM"), start, strict=True)]
        start = memory("VmRSS")
        usual, before = BroadcastSync(model, url), checksums(url)
        scale(model, 2)
        usual.run()
        growth += [peak - before for peak, before in zip(memory("VmHWM"), start, strict=True)]
        doubled = checksums(url)
        for factor, expected in ((0.5, before), (2, doubled)):
            scale(model, factor)
            sync.run()
            assert checksums(url) == expected and (doubled != before or dist.get_rank())
        return medians({"affinec": sync.run, "usual": usual.run}), growth


@contextlib.contextmanager
def serving(folder: str) -> Iterator[str]:
    """Yields the URL of a server that can also take a broadcast."""
    path = os.pathsep.join([str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = ("--dtype=bfloat16", "--skip-tokenizer-init", "--worker-extension-cls=vllm_sync.BroadcastWorker")
    with (
        tempfile.NamedTemporaryFile() as log,
        RealServer(folder, log.name, *options, environment={"PYTHONPATH": path}) as server,
    ):
        yield server.wait().url


def print_ratios(case: str, results: dict[str, dict[str, float]]) -> None:
    print_table(
        [case, "affinec", "gather, broadcast and load", "ratio"],
        [
            [name, duration(times["affinec"]), duration(times["usual"]), f"{times['usual'] / times['affinec']:.1f}x"]
            for name, times in results.items()
        ],
    )


def main() -> None:
    folder = download()
    with serving(folder) as url:
        results = {name: launch(train, 2, folder, url, getattr(torch, name))[0] for name in ("bfloat16", "float32")}
    print_ratios("trainer's dtype", {name: times for name, (times, _) in results.items()})
    growth = [f"{each:.0f} MiB" for each in results["bfloat16"][1]]
    print()
    print_table(
        ["peak growth, bfloat16", "first trainer", "worker"],
        [["affinec", *growth[:2]], ["gather, broadcast and load", *growth[2:]]],
    )


if __name__ == "__main__":
    main()
