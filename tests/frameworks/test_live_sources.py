"""Live sources in the real peft and megatron-core."""

import copy
import warnings

import peft
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import affinec
from tests.launch import launch
from tests.layouts.presets.slicing import assert_same, sliced
from tests.model.tiny_models import tiny


def with_lora(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(tiny("llama", tie_word_embeddings=False), config)
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 1
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}, {"use_dora": True}])
def test_an_adapter_must_be_merged_and_then_arrives(options):
    model, target = with_lora(**options), tiny("llama", seed=1, tie_word_embeddings=False)
    expected = merged(model)
    for source in (model, model.state_dict()):
        with pytest.raises(affinec.InvalidMapError, match=r"call `model.merge_adapter\(\)`"):
            affinec.prepare_state_dicts(source, {}, target_preset="vllm", config=model.config)

    model.merge_adapter()
    with affinec.prepare_state_dicts(model, target) as transfer:
        transfer.run()
        torch.testing.assert_close(target.state_dict(), expected)
        model.unmerge_adapter()
        with pytest.raises(affinec.TransferError, match="`default` is not merged"):
            transfer.run()
        torch.testing.assert_close(target.state_dict(), expected)


def test_an_adapter_that_transformers_added_is_merged_layer_by_layer():
    model, target = tiny("llama"), tiny("llama", seed=1)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    tokens = torch.arange(8)[None]
    expected = model(tokens).logits
    with pytest.raises(affinec.InvalidMapError, match=r"call `merge\(\)` on each of `model.modules\(\)` that has it"):
        affinec.prepare_state_dicts(model, target)
    for part in model.modules():
        if hasattr(part, "merge"):
            part.merge()
    with affinec.prepare_state_dicts(model, target) as transfer:
        transfer.run()
    torch.testing.assert_close(target(tokens).logits, expected)


@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learnt_prompt_is_refused_by_name(kind):
    model = peft.get_peft_model(tiny("llama"), kind(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for source in (model, model.state_dict()):
        with pytest.raises(affinec.InvalidMapError, match="prompt or prefix tuning, which cannot be merged"):
            affinec.prepare_state_dicts(source, tiny("llama"))


def check_lora_under_fsdp2(rank):
    model, shards = with_lora(), {}
    expected = sliced(model.config.to_dict(), merged(model), "vllm:tp=2")
    for part in (*model.base_model.model.model.layers, model):
        fully_shard(part, mesh=DeviceMesh("cpu", [0, 1]))
    model.merge_adapter()
    with affinec.prepare_state_dicts(model, shards, target_preset="vllm:tp=2") as transfer:
        transfer.run()
    torch.testing.assert_close(shards, expected[rank])


def check_a_tied_model_under_fsdp1(rank):
    """FSDP1 copies the tied head, which must not become a tensor of its own."""
    model, shards = tiny("llama"), {}
    expected = sliced(
        model.config.to_dict(), {name: x.detach().clone() for name, x in model.named_parameters()}, "vllm:tp=2"
    )
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with affinec.prepare_state_dicts(wrapped, shards, target_preset="vllm:tp=2") as transfer:
        transfer.run()
    assert_same({rank: shards}, {rank: expected[rank]})


def megatron_chunk(config, **options):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec

    return GPTModel(
        config, get_gpt_layer_local_spec(normalization="RMSNorm"), 128, 8, position_embedding_type="rope", **options
    )


def megatron_config(**options):
    from megatron.core.transformer import TransformerConfig

    sizes = {"hidden_size": 16, "ffn_hidden_size": 24, "num_attention_heads": 4, "num_query_groups": 2}
    kinds = {"normalization": "RMSNorm", "gated_linear_unit": True, "add_bias_linear": False}
    kinds |= {"activation_func": torch.nn.functional.silu, "layernorm_epsilon": 1e-6}
    return TransformerConfig(**sizes, **kinds, use_cpu_initialization=True, **options)


def check_megatron_with_overlap_param_gather():
    """After a step each replica has only its own part of the new values, as the distributed optimizer leaves it."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    parallel_state.initialize_model_parallel()
    config, target = megatron_config(num_layers=2), tiny("llama", tie_word_embeddings=False)
    late = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_param_gather=True)
    chunk = DistributedDataParallel(config, late, megatron_chunk(config))
    with affinec.prepare_state_dicts([chunk], target, source_preset="megatron:dp=2,te=0") as transfer:
        for step in (1, 2):
            for bucket in chunk.buffers[0].buckets:
                bucket.param_data.chunk(2)[dist.get_rank()].fill_(step)
            transfer.run(verify=True)
            assert all((parameter == step).all() for parameter in target.parameters())
    parallel_state.destroy_model_parallel()


def check_megatron_with_virtual_stages(rank):
    from megatron.core import parallel_state

    sizes = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    parallel_state.initialize_model_parallel(**sizes)
    config, preset = megatron_config(num_layers=4, pipeline_dtype=torch.float32, **sizes), "megatron:pp=2,vpp=2,te=0"
    chunks = [
        megatron_chunk(config, vp_stage=v, pre_process=rank == v == 0, post_process=rank == v == 1) for v in (0, 1)
    ]
    model, target = (tiny("llama", seed, num_hidden_layers=4, tie_word_embeddings=False) for seed in (0, 1))
    for name, values in sliced(model.config.to_dict(), model.state_dict(), preset)[rank].items():
        chunks[int(name[5])].get_parameter(name[7:]).data.copy_(values)  # the names start with `model0.`
    with affinec.prepare_state_dicts(chunks, target, source_preset=preset) as transfer:
        transfer.run()
    torch.testing.assert_close(target.state_dict(), model.state_dict(), rtol=0, atol=0)


def all_checks():
    warnings.simplefilter("ignore")
    rank = dist.get_rank()
    check_lora_under_fsdp2(rank)
    check_a_tied_model_under_fsdp1(rank)
    torch.cuda.current_device = lambda: "cpu"  # Megatron puts its buffers there
    check_megatron_with_overlap_param_gather()
    check_megatron_with_virtual_stages(rank)
    return True


def test_wrapped_models_on_2_processes():
    assert launch(all_checks, 2) == [True] * 2
