"""verl's own `FSDPCheckpointManager` saves an actor that FSDP2 has cut in two. Ray is imported, and never started."""

import os

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.launch import launch
from tests.trainers import FIXTURES, SIZES, TOKENS, fresh_folder, randomized, save_logits


def save():
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    os.chdir(FIXTURES / "verl-0.9")
    model = randomized(transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**SIZES)))
    if dist.get_rank() == 0:
        save_logits(FIXTURES / "verl-0.9", model(TOKENS[None]).logits)
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    contents = {"save_contents": ["model", "optimizer"], "load_contents": ["model"]}
    manager = FSDPCheckpointManager(model, torch.optim.AdamW(model.parameters()), checkpoint_config=contents)
    manager.save_checkpoint("global_step_5/actor", global_step=5)


if __name__ == "__main__":
    fresh_folder("verl-0.9")
    launch(save, 2)
