"""The real DeepSpeed's engines as live sources. Each of 3 processes runs these checks."""

import pytest
import torch
import torch.distributed as dist

import affinec
from tests.frameworks.zero import with_deepspeed
from tests.layouts.presets.slicing import sliced
from tests.model.tiny_models import tiny

CASES = [
    ("llama", {"stage": 1}),
    ("llama", {"stage": 2}),
    ("llama", {"stage": 3, "param_persistence_threshold": 0}),
    ("llama", {"stage": 3, "param_persistence_threshold": 200, "sub_group_size": 500}),
    ("llama", {"stage": 3, "offload_param": {"device": "cpu"}, "offload_optimizer": {"device": "cpu"}}),
    ("qwen3_moe", {"stage": 3, "param_persistence_threshold": 20}),
]


def gathered(model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: value.clone() for name, value in model.state_dict().items()}


def check_steps(kind, zero):
    model, target = (tiny(kind, seed, experts_implementation="eager").bfloat16() for seed in (0, 1))
    model.model.layers[0].self_attn.o_proj.requires_grad_(False)
    engine, tokens = with_deepspeed(model, **zero), torch.arange(16)[None] + dist.get_rank()
    with affinec.prepare_state_dicts(engine, target) as transfer:
        for _ in range(2):
            before = target.lm_head.weight.clone()
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
            transfer.run(verify=True)
            torch.testing.assert_close(target.state_dict(), gathered(model), rtol=0, atol=0)
            assert not torch.equal(target.lm_head.weight, before)
    return model


def check_every_stage_of_zero():
    models = [check_steps(*case) for case in CASES]
    model, shards, rank = models[2], {}, dist.get_rank()
    with affinec.prepare_state_dicts(model, shards, target_preset="vllm:tp=2") as transfer:
        transfer.run()
        assert all(parameter.numel() == 0 for parameter in model.parameters()), "nothing was gathered"
    whole = gathered(model)
    del whole["lm_head.weight"]
    expected = sliced(model.config.to_dict(), whole, "vllm:tp=2")
    torch.testing.assert_close(shards, expected[rank] if rank < 2 else {}, rtol=0, atol=0)
    with pytest.raises(affinec.InvalidMapError, match="under ZeRO-3 cannot be a target"):
        affinec.prepare_state_dicts(tiny("llama"), model)
