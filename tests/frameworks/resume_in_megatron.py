"""The real distributed optimizer of Megatron-Core takes two steps and is saved. Other sizes then take the third.

The processes are forked, so that Megatron is imported once. Each has the same batch, so their number changes no step.
"""

import argparse
import contextlib
import gc
import queue
import sys
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers

import affinec
from tests.checkpoint.training import two_groups
from tests.trainers import EXPERTS, SIZES, randomized
from tests.trainers.in_megatron import OnTheCpu

ROWS = 36  # of the embedding, which is then no multiple of a bucket's padding
CONFIGS = {
    "padded": {"model_type": "qwen3", **SIZES, "tie_word_embeddings": True, "num_hidden_layers": 4},
    "tied": {"model_type": "qwen3", **SIZES, "tie_word_embeddings": True, "vocab_size": ROWS},
    "untied": {"model_type": "qwen3", **SIZES, "num_hidden_layers": 4},
    "moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS, "num_experts": 4, "vocab_size": ROWS},
}
FORMATS = ("dp_reshardable", "fully_reshardable")


class Run(NamedTuple):
    model: str
    processes: int = 2
    sizes: Mapping = MappingProxyType({})
    bucket: int | None = None
    young: bool = False  # in bf16, and all its norms are still 1


RUNS = {
    "tp": Run("padded", sizes={"tp": 2}),
    "pp": Run("padded", sizes={"pp": 2}),
    "dp": Run("tied", bucket=500),
    "ep": Run("moe", sizes={"ep": 2}),
    "moe pp": Run("moe", sizes={"pp": 2}),
    "moe tp": Run("moe", sizes={"tp": 2}),  # only to be read: without sequence parallelism, its steps are not the usual
    "young": Run("untied", sizes={"tp": 2}, young=True),
    "young stages": Run("untied", sizes={"pp": 2, "vpp": 2}, young=True),
    "young twins": Run("moe", sizes={"ep": 2}, young=True),
}

CASES = {  # the run, its format, the target, and the run that resumes
    "TP 2 to PP 2": ("tp", FORMATS[0], "torch_dist", RUNS["pp"]),
    "TP 2 to PP 2, from names": ("tp", FORMATS[1], "torch_dist", RUNS["pp"]),
    "PP 2 to TP 2": ("pp", FORMATS[0], "torch_dist", RUNS["tp"]),
    "2 to 3 ranks": ("dp", FORMATS[0], "torch_dist", Run("tied", 3, bucket=900)),
    "EP 2 to 3 ranks": ("ep", FORMATS[0], "torch_dist_by_layer:ep=1", Run("moe", 3)),
    "EP 2 again": ("ep", FORMATS[1], "torch_dist_by_layer", RUNS["ep"]),
    "PP 2 to EP 2": ("moe pp", FORMATS[0], "torch_dist_by_layer:ep=2", RUNS["ep"]),
    "torch to TP 2": ("torch", "dcp", "torch_dist", Run("tied", sizes={"tp": 2})),
}


def in_transformers(name):
    config = transformers.AutoConfig.for_model(**CONFIGS[name])
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")


def tokens_at(step):
    return torch.randint(SIZES["vocab_size"], (1, 13), generator=torch.Generator().manual_seed(step))


def train_in_torch(model, optimizer, steps):
    for tokens in map(tokens_at, steps):
        torch.nn.functional.cross_entropy(model(tokens[:, :-1]).logits[0], tokens[0, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()


class AsIfOnAGpu(OnTheCpu):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return (
            result.replace("torch.", "torch.cuda.") if function is torch.Tensor.type and len(arguments) == 1 else result
        )


class Trainer:
    def __init__(self, run, folder):
        from megatron.core import parallel_state
        from megatron.core.distributed import (
            DistributedDataParallel,
            DistributedDataParallelConfig,
            finalize_model_grads,
        )
        from megatron.core.models.gpt import GPTModel
        from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
        from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

        from tests.frameworks.presets_in_megatron import megatron_config

        tp, pp, vpp, ep = (run.sizes.get(key, 1) for key in ("tp", "pp", "vpp", "ep"))
        sizes = {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp, "expert_model_parallel_size": ep}
        sizes["virtual_pipeline_model_parallel_size"] = vpp if vpp > 1 else None
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(**sizes)
        self.run, self.config = run, transformers.AutoConfig.for_model(**CONFIGS[run.model])
        self.preset = ",".join([f"megatron:te=0,vocab={ROWS // tp}", *(f"{k}={n}" for k, n in run.sizes.items())])
        self.preset += f",dp={run.processes // tp // pp}"
        config = megatron_config(self.config.to_dict(), {}, sizes)
        config.finalize_model_grads_func, config.batch_p2p_comm = finalize_model_grads, True
        config.moe_layer_freq = config.moe_layer_freq if config.num_moe_experts else 1
        config.sequence_parallel, dtype = False, torch.bfloat16 if run.young else torch.float32
        config.pipeline_dtype = config.params_dtype = dtype
        stage, chunks = parallel_state.get_pipeline_model_parallel_rank(), []
        for chunk in range(vpp):
            vp_stage = chunk if vpp > 1 else None
            chunks.append(
                GPTModel(
                    config,
                    get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=vp_stage),
                    ROWS,
                    32,
                    pre_process=(stage, chunk) == (0, 0),
                    post_process=(stage, chunk) == (pp - 1, vpp - 1),
                    share_embeddings_and_output_weights=self.config.tie_word_embeddings,
                    position_embedding_type="rope",
                    rotary_base=self.config.rope_parameters["rope_theta"],
                    vp_stage=vp_stage,
                ).to(dtype)
            )
        affinec.load_into(folder / f"{run.model}{' young' * run.young}", chunks, preset=self.preset)
        ddp = DistributedDataParallelConfig(
            use_distributed_optimizer=True, overlap_grad_reduce=bool(run.bucket), bucket_size=run.bucket
        )
        # While it trains, a MoE with TP asks for sequence parallelism, which torch's norms lack. There is no dropout.
        self.chunks = [DistributedDataParallel(config, ddp, chunk.eval()) for chunk in chunks]
        rates = {"lr": 1e-7 if run.young else 0.01, "min_lr": 0.0, "weight_decay": 0.5, "clip_grad": 0}
        settings = OptimizerConfig(**rates, use_distributed_optimizer=True, bf16=run.young, params_dtype=dtype)
        self.optimizer = get_megatron_optimizer(settings, self.chunks)
        for group in self.optimizer.param_groups:
            group["weight_decay"] *= group["wd_mult"]  # as its scheduler does

    def train(self, steps):
        from megatron.core.pipeline_parallel import get_forward_backward_func

        def forward(batches, model):
            tokens, mask = next(batches), torch.ones(1, 1, 12, 12, dtype=torch.bool).triu(1)
            losses = model(tokens[:, :-1], torch.arange(12)[None], mask, labels=tokens[:, 1:])
            return losses, lambda losses: (losses.mean(), {})

        for step in steps:
            self.optimizer.zero_grad()
            for chunk in self.chunks:
                chunk.zero_grad_buffer()
            batches = [iter([tokens_at(step)] * 2) for _ in self.chunks]
            sizes = {"num_microbatches": 2, "seq_length": 12, "micro_batch_size": 1, "forward_only": False}
            get_forward_backward_func()(forward_step_func=forward, data_iterator=batches, model=self.chunks, **sizes)
            self.optimizer.step()

    def sharded(self, metadata, is_loading=False):
        from megatron.core import parallel_state

        metadata = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
        state = {f"model{n}": chunk.module.sharded_state_dict(metadata=metadata) for n, chunk in enumerate(self.chunks)}
        return state | {"optimizer": self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)}

    def save(self, folder, format):
        from megatron.core import dist_checkpointing

        metadata = {"distrib_optim_sharding_type": format, "chained_optim_avoid_prefix": False}
        arguments = argparse.Namespace(vocab_size=self.config.vocab_size, consumed_train_samples=8, dtype=torch.int8)
        state = self.sharded(metadata) | {"iteration": 2, "args": arguments, "opt_param_scheduler": {"num_steps": 8}}
        folder.mkdir(parents=True, exist_ok=True)
        dist.barrier()
        with without_the_mode():
            dist_checkpointing.save(state, str(folder), content_metadata=metadata)
        if dist.get_rank() == 0:
            self.config.save_pretrained(folder)

    def load(self, folder):
        from megatron.core import dist_checkpointing

        self.train([9])  # with torch's Adam, it can describe no state before it has any
        state = self.sharded(dist_checkpointing.load_content_metadata(str(folder)), is_loading=True)
        with without_the_mode():
            state = dist_checkpointing.load(state, str(folder))
        for number, chunk in enumerate(self.chunks):
            chunk.module.load_state_dict(state[f"model{number}"])
        self.optimizer.load_state_dict(state["optimizer"])
        # It gives all parameters one tensor for a step count, to which torch's Adam would add once for each.
        for each in (each for part in self.optimizer.chained_optimizers for each in part.optimizer.state.values()):
            each["step"] = each["step"].clone()

    def export(self, folder):
        with without_the_mode():
            affinec.save(self.chunks, folder, "hf", from_=self.preset, config=self.config)


@contextlib.contextmanager
def without_the_mode():
    with torch.overrides._pop_mode_temporarily():
        yield


def first_steps(folder, name):
    trainer = Trainer(RUNS[name], folder)
    trainer.train(range(2))
    for format in FORMATS:
        trainer.save(folder / "runs" / name / format, format)
    trainer.train([2])
    trainer.export(folder / "runs" / name / "third")


def third_step(folder, case):
    trainer = Trainer(CASES[case][3], folder)
    trainer.load(folder / "cases" / case / "converted")
    trainer.train([2])
    trainer.export(folder / "cases" / case / "third")


def on_each_process(rank, size, function, folder, names):
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    torch.set_num_threads(1)
    store = f"file://{folder / f'{function.__name__}-{size}'}"
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=size, rank=rank)
    filesystem_async._results_queue = queue.Queue()  # Megatron would spawn a process to own one
    with AsIfOnAGpu():
        for name in names:
            function(folder, name)


def prepare_models(folder):
    for name in CONFIGS:
        (model := randomized(in_transformers(name))).save_pretrained(folder / name)
        for key, parameter in model.named_parameters():
            if parameter.ndim == 1 or "experts" in key:
                parameter.data[:] = 1 if parameter.ndim == 1 else parameter[0].clone()  # as if made from a dense model
        model.bfloat16().save_pretrained(folder / f"{name} young")
    model = randomized(in_transformers("tied")).train()
    train_in_torch(model, optimizer := two_groups(model), range(2))
    affinec.save(model, folder / "runs/torch/dcp", "dcp", optimizer=optimizer)
    train_in_torch(model, optimizer, [2])
    model.save_pretrained(folder / "runs/torch/third")


def main(folder):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
    from megatron.core.tensor_parallel.random import get_cuda_rng_tracker

    from tests.frameworks.presets_in_megatron import run_on_the_cpu

    ties = GPTModel.setup_embeddings_and_output_layer
    run_on_the_cpu()
    GPTModel.setup_embeddings_and_output_layer = ties
    # Its loader expects the Adam of Transformer Engine, and misses a `step` for torch's, whoever wrote the files.
    fill = DistributedOptimizer._set_main_param_and_optimizer_states
    DistributedOptimizer._set_main_param_and_optimizer_states = lambda self, parameter, tensors: fill(
        self, parameter, self._get_main_param_and_optimizer_states(parameter) | tensors
    )
    type(get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    torch.cuda.synchronize, torch.cuda.is_current_stream_capturing = lambda *_: None, lambda: False
    torch.set_num_threads(1)

    def on_processes(size, function, names):
        torch.multiprocessing.start_processes(
            on_each_process, (size, function, folder, names), size, start_method="fork"
        )

    prepare_models(folder)
    gc.freeze()  # Megatron collects garbage at every save
    on_processes(2, first_steps, list(RUNS))
    for case, (run, format, to, _) in CASES.items():
        affinec.convert(folder / "runs" / run / format, folder / "cases" / case / "converted", to, optimizer=True)
    for size in (2, 3):
        on_processes(size, third_step, [case for case in CASES if CASES[case][3].processes == size])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
