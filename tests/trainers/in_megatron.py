"""Megatron-LM's own command line, model builder and `save_checkpoint` write a run, on one CPU process.

Its `load_checkpoint` then loads what affinec makes of that.
"""

import contextlib
import os
import sys
import tempfile
import typing
from pathlib import Path

import torch
import typing_extensions
from torch.overrides import TorchFunctionMode

import affinec
from tests.trainers import CONFIGS, TOKENS, fresh_folder, randomized, save_logits

typing.override = typing_extensions.override  # all that Megatron-Core 0.21 needs of Python 3.12

COMMAND = """
    --num-layers 2 --hidden-size 16 --ffn-hidden-size 12 --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --kv-channels 4 --swiglu --normalization RMSNorm --disable-bias-linear
    --untie-embeddings-and-output-weights --position-embedding-type rope --seq-length 12 --max-position-embeddings 12
    --tokenizer-type NullTokenizer --vocab-size 30 --make-vocab-size-divisible-by 16 --mock-data
    --micro-batch-size 1 --train-iters 5 --lr 0.1 --save . --save-interval 5 --no-save-optim --no-save-rng
    --load . --no-load-optim --no-load-rng --finetune
    --transformer-impl local --use-cpu-initialization --distributed-backend gloo --no-one-logger
    --no-persist-layer-norm --no-rope-fusion --no-masked-softmax-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --no-gradient-accumulation-fusion
"""
RUNS = {
    "torch_dist": "--rotary-interleaved --qk-layernorm --rotary-base 500 --norm-epsilon 1e-3",
    "mp_rank": "--ckpt-format torch --num-experts 3 --moe-router-topk 2 --moe-token-dispatcher-type allgather",
}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return arguments[0]
        if function is torch.device:
            return torch.device("cpu")
        keywords = {name: "cpu" if name == "device" else value for name, value in (keywords or {}).items()}
        return function(*map(moved, arguments), **keywords)


def logits(model):
    mask = torch.ones(1, 1, len(TOKENS), len(TOKENS), dtype=torch.bool).triu(1)
    return model(TOKENS[None], torch.arange(len(TOKENS))[None], mask)[..., :30]


def main(name, scratch):
    from megatron.core import parallel_state
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
    from megatron.training import argument_utils, arguments, checkpointing, global_vars
    from megatron.training.models.gpt import GPTModelBuilder

    torch.cuda.current_device, torch.cuda.synchronize = lambda: 0, lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_rng_state = torch.get_rng_state
    type(get_cuda_rng_tracker()).fork = lambda *_: contextlib.nullcontext()
    parallel_state.initialize_model_parallel()

    os.chdir(folder := fresh_folder(f"megatron-0.21-{name}"))
    sys.argv[1:] = [*COMMAND.split(), *RUNS[name].split()]
    args = arguments.validate_args(arguments.parse_args())
    run = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_global_variables(args, run)
    with OnTheCpu(), torch.no_grad():
        model = randomized(GPTModelBuilder(run.model).build_model(ProcessGroupCollection.use_mpu_process_groups()))
        save_logits(folder, expected := logits(model))
        checkpointing.save_checkpoint(5, [model], None, None, 0)
    if name != "torch_dist":
        return

    os.chdir(scratch)
    affinec.convert(folder, "release", to="torch_dist:interleaved=4", config=CONFIGS[folder.name])
    Path("latest_checkpointed_iteration.txt").write_text("release")
    for parameter in model.parameters():
        parameter.data.zero_()
    tensor = torch.tensor  # Megatron's sharded tensors cannot be loaded under `OnTheCpu`
    torch.tensor = lambda *given, device=None, **named: tensor(*given, **named)
    checkpointing.load_checkpoint([model], None, None)
    with OnTheCpu(), torch.no_grad():
        assert torch.equal(logits(model), expected), "Megatron computes something else from what affinec wrote"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.distributed.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=0, world_size=1)
        main(sys.argv[1], scratch)
