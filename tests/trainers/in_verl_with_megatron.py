"""verl's own `MegatronCheckpointManager` saves an actor as `torch_dist`, with the Megatron-Core of the other tests."""

import multiprocessing
import shutil
import tempfile
from types import SimpleNamespace

import torch
import transformers

from tests.frameworks.presets_in_megatron import build, megatron_config, run_on_the_cpu
from tests.trainers import CONFIGS, TOKENS, fresh_folder, randomized, save_logits


def main(scratch):
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

    run_on_the_cpu()
    torch.cuda.synchronize = lambda: None
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    parallel_state.initialize_model_parallel()
    folder = fresh_folder("verl-0.9-megatron")
    hf = transformers.AutoConfig.for_model(**CONFIGS[folder.name])
    config = megatron_config(hf.to_dict(), {}, {})
    model = randomized(build(hf.to_dict(), config, None, True, True))
    mask = torch.ones(1, 1, len(TOKENS), len(TOKENS), dtype=torch.bool).triu(1)
    save_logits(folder, model(TOKENS[None], torch.arange(len(TOKENS))[None], mask)[..., : hf.vocab_size])

    class Contents(dict):
        async_save = False

    MegatronCheckpointManager(
        config=SimpleNamespace(model=SimpleNamespace(path="")),
        checkpoint_config=Contents(save_contents=["model", "extra"], load_contents=["model"]),
        model_config=hf,
        transformer_config=config,
        role="actor",
        model=torch.nn.ModuleList([model]),
        arch="Qwen3ForCausalLM",
        hf_config=hf,
        param_dtype=torch.float32,
        share_embeddings_and_output_weights=False,
        processing_class=None,
        optimizer=None,
        optimizer_scheduler=None,
        use_distributed_optimizer=False,
        use_dist_checkpointing=True,
    ).save_checkpoint(f"{scratch}/global_step_5/actor", global_step=5)  # the files record their whole path
    shutil.copytree(f"{scratch}/global_step_5", folder / "global_step_5")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
        main(scratch)
