"""Times a steady sync of SmolLM2 from DeepSpeed's ZeRO-3 into a real `vllm serve`, beside a gather and a broadcast.

    .venv-frameworks/bin/python benchmarks/zero3_sync.py

Both sides pause the same server, write inside vLLM's reload cycle, and resume it, as in vllm_sync.py.
"""

import os
import tempfile

import torch
import torch.distributed as dist
from common import duration, medians, print_table
from vllm_sync import MODEL, ROOT, BroadcastSync, RealServer, call, checksums, filled, on_worker

import affinec
from affinec.cluster.launch import launch
from affinec.cluster.threads import in_thread
from tests.frameworks.zero import with_deepspeed

RANK = 16


class GatheringSync(BroadcastSync):
    """One gather and one broadcast for each bucket. An adapter is merged into the gathered copy of each weight."""

    def follow(self, model: torch.nn.Module) -> None:
        self.modules = {name: model.get_submodule(name.removesuffix(".weight")) for name in self.parameters}

    @torch.no_grad()
    def run(self) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        if self.first:
            call(self.url, "/pause?mode=wait", {})
            received = in_thread(lambda: on_worker(self.url, "receive_broadcast"), "http")
        for places in self.buckets:
            modules = {name: self.modules[name] for name in places}
            with GatheredParameters([each for module in modules.values() for each in module.parameters()]):
                for name, module in modules.items() if self.first else ():
                    adapted = hasattr(module, "lora_A")
                    whole = module.weight + module.get_delta_weight("default") if adapted else module.weight
                    self.bucket[places[name]] = whole.flatten()
            if self.first:
                self.group.broadcast(filled(self.bucket, places), 0).wait()
        if self.first:
            received.result()
            call(self.url, "/resume", {})
        dist.barrier()


def train(folder: str, url: str) -> dict[str, dict[str, float]]:
    import peft
    from transformers import AutoModelForCausalLM

    results = {}
    for case in ("all weights", f"LoRA of rank {RANK}"):
        model = trained = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        usual = GatheringSync(model, url)
        if "LoRA" in case:
            trained = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        usual.follow(model)
        with affinec.connect_vllm(with_deepspeed(trained, stage=3), url) as sync:
            check(sync, usual, url)
            results[case] = medians({"affinec": sync.run, "usual": usual.run}, repeats=5)
    return results


def check(sync, usual: GatheringSync, url: str) -> None:
    """Both sides must bring a change, and give the same bits. A new adapter adds zeros, which both add exactly."""

    def scale(factor: float) -> None:
        for module in (module for name, module in usual.modules.items() if "norm" not in name):
            module.weight.ds_tensor.mul_(factor)

    sync.run()
    before = checksums(url)
    scale(2)
    usual.run()
    doubled = checksums(url)
    for factor, expected in ((0.5, before), (2, doubled)):
        scale(factor)
        sync.run()
        assert checksums(url) == expected and (doubled != before or dist.get_rank())


def main() -> None:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    path = os.pathsep.join([str(ROOT / "benchmarks"), *filter(None, [os.environ.get("PYTHONPATH")])])
    options = ("--dtype=bfloat16", "--skip-tokenizer-init", "--worker-extension-cls=vllm_sync.BroadcastWorker")
    with (
        tempfile.NamedTemporaryFile() as log,
        RealServer(folder, log.name, *options, environment={"PYTHONPATH": path}) as server,
    ):
        results = launch(train, 2, folder, server.wait().url)[0]
    print_table(
        ["trained", "affinec", "gather, broadcast and load", "ratio"],
        [
            [name, duration(times["affinec"]), duration(times["usual"]), f"{times['usual'] / times['affinec']:.1f}x"]
            for name, times in results.items()
        ],
    )


if __name__ == "__main__":
    main()
