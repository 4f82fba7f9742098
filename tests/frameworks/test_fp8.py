"""Block-scaled FP8 against vLLM's own function and loader, and against transformers."""

import contextlib
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from vllm.distributed.weight_transfer import base
from vllm.utils.deep_gemm import per_block_cast_to_fp8

import affinec
from tests.frameworks.test_vllm_models import check_two_updates, engine_for
from tests.frameworks.vllm_workers import WorkerPair
from tests.frameworks.vllm_zoo import CONFIGS, randomize
from tests.layouts.presets import zoo
from tests.quantized_support import decoded, same_bits

SIZES = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 256, "moe_intermediate_size": 256, "mlp_only_layers": [0]}
SIZES |= {"vocab_size": 128}  # no padding, which an update leaves as it is


def test_smollm2_goes_to_fp8_as_vllm_would_quantize_it_and_back(tmp_path):
    real = zoo.download("HuggingFaceTB/SmolLM2-135M-Instruct")
    stored = load_file(affinec.convert(real.folder, tmp_path / "fp8", "hf", quantize="fp8").files[0])
    linear = [name for name in real.weights if name.endswith("_proj.weight")]
    assert len(linear) == 7 * 30 and len(stored) == len(real.weights) + len(linear)
    affinec.convert(tmp_path / "fp8", tmp_path / "back", "hf", dtype="bf16")
    assert json.loads((tmp_path / "back/config.json").read_text()) == real.config

    model, notes = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back", output_loading_info=True)
    assert not any(notes.values())
    loaded = model.state_dict()
    for name in linear:
        values, scales = per_block_cast_to_fp8(real.weights[name], [128, 128])
        assert torch.equal(stored[name].view(torch.uint8), values.view(torch.uint8))
        assert torch.equal(stored[f"{name}_scale_inv"], scales)
        assert torch.equal(loaded[name], decoded(values, scales).bfloat16())

    rounded = affinec.convert(real.folder, tmp_path / "ue8m0", "hf:power_of_two=1", quantize="fp8")
    stored = load_file(rounded.files[0])
    for name in linear[:7]:
        wanted = per_block_cast_to_fp8(real.weights[name], [128, 128], use_ue8m0=True)
        assert all(map(same_bits, (stored[name], stored[f"{name}_scale_inv"]), wanted))


def saved_in_fp8(model, folder, seed):
    randomize(model, seed)
    model.save_pretrained(folder.with_name("plain"))
    affinec.convert(folder.with_name("plain"), folder, "hf", quantize="fp8", dtype="bf16")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model in f32, and a folder with two of its states as FP8 checkpoints. It has the second."""
    folder, config = (
        tmp_path_factory.mktemp("fp8"),
        transformers.AutoConfig.for_model("qwen3_moe", **CONFIGS["qwen3_moe"] | SIZES),
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    saved_in_fp8(model, folder / "initial", seed=0)
    saved_in_fp8(model, folder / "trained", seed=1)
    return model, folder


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.closing(WorkerPair(tmp_path_factory.mktemp("workers"))) as pair:
        pair.without_fp8_kernels()
        yield pair


def test_transformers_loads_the_fp8_checkpoint(tiny):
    """With no GPU it dequantizes as it loads."""
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tiny[1] / "trained").state_dict()
    for name, weight in tiny[0].state_dict().items():
        assert (loaded[name].float() - weight).abs().max() < weight.abs().max() / 14, name


def test_the_presets_shards_are_what_vllm_loads(workers, tiny):
    folder = tiny[1]
    workers.serve(folder, dtype="bfloat16")
    files = affinec.convert(folder / "initial", folder / "shards", "vllm:tp=2,routed=1").files
    for file, parameters in zip(files, workers.parameters(), strict=True):
        shard = load_file(file)
        assert sum(name.endswith("_scale_inv") for name in shard) == 8
        for name, tensor in shard.items():
            assert parameters[name][0] == tensor.shape, name
            assert parameters[name][1].tobytes() == tensor.flatten().view(torch.uint8).numpy().tobytes(), name
        assert [name for name in parameters if name not in shard and ".attn." not in name] == []


@pytest.mark.parametrize("options", [{}, {"reload_mode": "layerwise"}], ids=["direct", "layerwise"])
def test_a_sync_quantizes_for_an_fp8_server_with_no_option(workers, tiny, options):
    model, folder = tiny
    workers.serve(folder, dtype="bfloat16", **options)
    assert all(len(differing) > 8 for differing, _ in workers.differing())
    assert check_two_updates(workers, model, base.ModuleSource(model)).plan.computes


def test_dummy_weights_are_all_replaced_and_dummy_scales_of_a_quantized_cache_are_refused(workers, tiny):
    model, folder = tiny
    workers.serve(folder, dtype="bfloat16", load_format="dummy")
    engine = engine_for(workers, base.ModuleSource(model))
    engine.send_weights()
    engine.shutdown()
    for differing, _ in workers.differing():
        assert [name for name in differing if ".self_attn.attn." not in name] == []
    workers.serve(folder, dtype="bfloat16", load_format="dummy")
    workers.pretend_a_quantized_cache()
    with pytest.raises(affinec.TransferError, match="quantized KV cache has dummy scales"):
        engine_for(workers, base.ModuleSource(model))
