"""Every scheme in real vLLM workers and in transformers, and block FP8 against vLLM's own function."""

import contextlib
import functools
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load, load_file
from vllm.distributed.weight_transfer import base
from vllm.utils.deep_gemm import per_block_cast_to_fp8

import affinec
from affinec.sync import instalments
from tests.frameworks.quantized_zoo import saved_twice
from tests.frameworks.test_vllm_models import check_two_updates, differing, engine_for
from tests.frameworks.vllm_workers import WorkerPair
from tests.layouts.presets import zoo
from tests.quantized_support import decoded, same_bits

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MODELOPT, CT = "nvfp4:format=modelopt", "CompressedTensors"
CASES = [
    # The model, the scheme, whether it is calibrated, and the methods that vLLM must choose for its config.
    # qwen3_moe has a dense layer too, and llama has biases.
    ("qwen3_moe", "fp8", False, {"Fp8LinearMethod", "Fp8MoEMethod"}),
    ("qwen3_moe", "fp8_channel", False, {CT + "W8A8Fp8", CT + "W8A8Fp8MoEMethod"}),
    ("qwen3_moe", "mxfp8", False, {CT + "W8A8Mxfp8", CT + "W8A8Mxfp8MoEMethod"}),
    ("qwen3_moe", "int4", False, {CT + "WNA16", CT + "WNA16MoEMethod"}),
    ("deepseek_v3", "int4:group=32,rule=qat", False, {"UnquantizedLinearMethod", CT + "WNA16MoEMethod"}),
    ("qwen3_moe", "mxfp4", False, {CT + "W4A4Mxfp4", CT + "W4A4Mxfp4MoEMethod"}),
    ("mixtral", "nvfp4", False, {CT + "W4A4Fp4", CT + "W4A4Nvfp4MoEMethod"}),
    ("qwen3_moe", "nvfp4", True, {CT + "W4A4Fp4", CT + "W4A4Nvfp4MoEMethod"}),
    ("qwen3_moe", MODELOPT, False, {"ModelOptLinearMethod", "ModelOptNvFp4FusedMoE"}),
    ("qwen3_moe", MODELOPT, True, {"ModelOptLinearMethod", "ModelOptNvFp4FusedMoE"}),
    ("gpt_oss", "mxfp4", False, {"GptOssMxfp4MoEMethod"}),
    ("llama", "fp8_channel", True, {CT + "W8A8Fp8"}),
    ("llama", "int4", False, {CT + "WNA16"}),
    ("llama", "nvfp4", False, {CT + "W4A4Fp4"}),
]
UNUSED = ("input_scale", "input_global_scale")
"""With 16-bit activations vLLM may still make these, and neither fills nor reads them."""
each_case = functools.partial(pytest.mark.parametrize, "case", ids=lambda case: "-".join(map(str, case[:3])))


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


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind, scheme, calibrated):
        folder = tmp_path_factory.mktemp(kind)
        return saved_twice(folder, kind, scheme, calibrated=calibrated), folder

    return save


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.closing(WorkerPair(tmp_path_factory.mktemp("workers"))) as pair:
        pair.choose_gpu_kernels()
        yield pair


def update_once(workers, model, **options):
    engine = engine_for(workers, base.ModuleSource(model), **options)
    engine.send_weights()
    engine.shutdown()


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
@each_case(CASES)
def test_after_a_sync_a_worker_has_the_bits_of_its_own_load(workers, saved, case, reload_mode, monkeypatch):
    kind, scheme, calibrated, methods = case
    model, folder = saved(kind, scheme, calibrated)
    monkeypatch.setattr(instalments, "MOST_STAGED_BYTES", 1 << 30 if kind == "llama" else 0)  # 0 goes layer by layer
    workers.serve(folder, dtype="bfloat16", reload_mode=reload_mode, cache="fp8" if calibrated else "auto")
    workers.leave_out(() if calibrated else UNUSED)
    assert methods <= workers.methods()[0] and all(len(names) > 3 for names in differing(workers))
    options = {"quantize": "int4:rule=qat"} if "qat" in scheme else {}
    assert check_two_updates(workers, model, options=options).plan.computes


@each_case([("qwen3_moe", "fp8", False), ("llama", "int4", False), *(case for case in CASES if case[1] == MODELOPT)])
def test_dummy_weights_are_all_replaced(workers, saved, case):
    model, folder = saved(*case[:3])
    workers.serve(folder, dtype="bfloat16", load_format="dummy")
    workers.leave_out((".self_attn.attn.", *(() if case[2] else UNUSED)))
    update_once(workers, model)
    assert differing(workers) == [[], []]


def test_dummy_scales_of_a_quantized_cache_are_refused(workers, saved):
    model, folder = saved("llama", "fp8_channel", True)
    workers.serve(folder, dtype="bfloat16", load_format="dummy", cache="fp8")
    with pytest.raises(affinec.TransferError, match="quantized KV cache has dummy scales"):
        update_once(workers, model)


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_calibrated_experts_that_are_frozen_or_spread_keep_their_scales(workers, saved, reload_mode):
    model, folder = saved("qwen3_moe", MODELOPT, True)
    workers.serve(folder, dtype="bfloat16", reload_mode=reload_mode, enable_expert_parallel=True)
    update_once(workers, model, ignore=["*layers.1.mlp.experts.*"], options={"prefetch": True, "delta": True})
    for stale, written in zip(differing(workers), differing(workers, "initial"), strict=True):
        assert {"layers.1.mlp.experts." in name for name in stale} == {True} and not set(stale) & set(written)


def test_a_calibrated_server_whose_files_are_gone_is_refused(workers, saved, tmp_path):
    model, folder = saved("llama", "fp8_channel", True)
    workers.serve(shutil.copytree(folder, tmp_path / "copy"), dtype="bfloat16")
    (tmp_path / "copy/initial/model.safetensors").unlink()
    with pytest.raises(affinec.TransferError, match=r"calibrated scales.*cannot read the files of .*copy/initial"):
        update_once(workers, model)
    assert differing(workers, "initial") == [[], []]


@each_case([case for case in CASES if case[0] != "gpt_oss"])
def test_the_presets_shards_are_what_vllm_loads(workers, saved, case):
    _, folder = saved(*case[:3])
    workers.serve(folder, dtype="bfloat16")
    files = affinec.convert(folder / "initial", folder / "shards", "vllm:tp=2,routed=1").files
    cast = ("_weight_shape", ".gate.weight", ".k_scale", ".v_scale", *["weight_scale"] * (case[1] == "fp8_channel"))
    for shard, parameters in zip(map(load_file, files), map(load, workers.parameters()), strict=True):
        for name, tensor in shard.items():
            is_cast = name.endswith(cast)
            assert same_bits(tensor.to(parameters[name].dtype) if is_cast else tensor, parameters[name]), name
        filled = [name for name, x in parameters.items() if name not in shard and not x.isnan().all()]
        assert [name for name in filled if ".attn." not in name and ".mla_attn." not in name] == []
        assert sum(name.endswith(("attn.k_scale", "attn.v_scale")) for name in shard) >= 2 * case[2]
    back = load_file(affinec.convert(folder / "shards", folder / "again", "hf").files[0])
    assert all(same_bits(back[name], x) for name, x in load_file(folder / "initial/model.safetensors").items())


@each_case([("llama", "mxfp8"), *(case[:2] for case in CASES if case[1] != MODELOPT and not case[2])])
def test_transformers_loads_what_convert_writes(saved, case, request):
    """With no GPU it dequantizes, as it loads or in the first pass."""
    if case in (("qwen3_moe", "mxfp8"), ("mixtral", "nvfp4")):
        reason = "transformers takes no scales of MXFP8 and no global scale for experts"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True, raises=(RuntimeError, AssertionError)))
    _, folder = saved(*case, False)
    affinec.convert(folder / "trained", folder / "back", "hf", dtype="bf16")
    model, notes = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained", output_loading_info=True)
    assert not any(notes.values())
    model(torch.arange(8)[None])
    loaded = model.state_dict()
    for name, weight in transformers.AutoModelForCausalLM.from_pretrained(folder / "back").state_dict().items():
        assert torch.equal(loaded[name], weight), name
