"""Times a steady sync of SmolLM2 from DeepSpeed's ZeRO-3 into a real `vllm serve`, beside a gather and a broadcast.

    .venv-frameworks/bin/python benchmarks/zero3_sync.py

Both sides pause the same server, write inside vLLM's reload cycle, and resume it, as in vllm_sync.py.
"""

import torch
import torch.distributed as dist
from common import medians
from vllm_sync import BroadcastSync, checksums, download, print_ratios, serving

import affinec
from affinec.cluster.launch import launch
from tests.frameworks.zero import with_deepspeed

RANK = 16


class GatheringSync(BroadcastSync):
    """One gather and one broadcast for each bucket. An adapter is merged into the gathered copy of each weight."""

    def follow(self, model: torch.nn.Module) -> None:
        self.modules = {name: model.get_submodule(name.removesuffix(".weight")) for name in self.parameters}

    def gather(self, places: dict[str, slice]) -> None:
        from deepspeed.runtime.zero import GatheredParameters

        modules = {name: self.modules[name] for name in places}
        with GatheredParameters([each for module in modules.values() for each in module.parameters()]):
            for name, module in modules.items() if self.first else ():
                adapted = hasattr(module, "lora_A")
                whole = module.weight + module.get_delta_weight("default") if adapted else module.weight
                self.bucket[places[name]] = whole.flatten()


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
    folder = download()
    with serving(folder) as url:
        print_ratios("trained", launch(train, 2, folder, url)[0])


if __name__ == "__main__":
    main()
