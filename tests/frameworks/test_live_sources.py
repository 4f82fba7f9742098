"""Live sources in the real FSDP1 and megatron-core."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import affinec
from tests.launch import launch
from tests.layouts.presets.slicing import assert_same, sliced
from tests.model.tiny_models import tiny


def assert_saves(source, wanted, folder, **keywords):
    affinec.save(source, folder, to="hf", force=True, **keywords)
    loaded = type(wanted).from_pretrained(folder)
    torch.testing.assert_close(loaded.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def check_a_tied_model_under_fsdp1(rank, folder):
    """FSDP1 copies the tied head, which must not become a tensor of its own."""
    model, shards = tiny("llama"), {}
    expected = sliced(
        model.config.to_dict(), {name: x.detach().clone() for name, x in model.named_parameters()}, "vllm:tp=2"
    )
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    with affinec.prepare_state_dicts(wrapped, shards, target_preset="vllm:tp=2") as transfer:
        transfer.run()
    assert_same({rank: shards}, {rank: expected[rank]})
    assert_saves(wrapped, tiny("llama"), folder)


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


def check_megatron_with_virtual_stages(rank, folder):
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
    assert_saves(chunks, model, folder, from_=preset, config=model.config)


def all_checks(folder):
    warnings.simplefilter("ignore")
    rank = dist.get_rank()
    check_a_tied_model_under_fsdp1(rank, folder)
    torch.cuda.current_device = lambda: "cpu"  # Megatron puts its buffers there
    check_megatron_with_overlap_param_gather()
    check_megatron_with_virtual_stages(rank, folder)
    return True


def test_wrapped_models_on_2_processes(tmp_path):
    assert launch(all_checks, 2, tmp_path / "out") == [True] * 2
