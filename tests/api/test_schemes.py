"""The schemes other than block FP8 where users meet them. tests/frameworks/quantizers has their libraries."""

import json

import pytest
import torch
from safetensors.torch import load_file

import affinec
from affinec.layouts.presets.specs import Preset, config_tensors, spec_text
from affinec.quant.configs import Settings, with_settings
from affinec.quant.scheme import Scheme
from tests.api.test_fp8 import CONFIG, QUANTIZED, UP, assert_same, converted, loaded, saved, synced
from tests.quantized_support import in_files, restored_files, weights

CONFIG = CONFIG | {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "moe_intermediate_size": 64}
GPT_OSS = CONFIG | {"model_type": "gpt_oss", "num_local_experts": 2, "hidden_size": 96}
USUAL = ["fp8_channel", "mxfp8", "int4:group=32", "mxfp4", "nvfp4", "nvfp4:format=modelopt"]
INT4, PACKED = "int4:group=32", UP + "_packed"


def random_model(config):
    tensors = config_tensors(config).items()
    return {name: weights([1, *shape], n)[0].clone() for n, (name, (_, shape)) in enumerate(tensors)}


PLAIN = random_model(CONFIG)


def config_in(scheme, *unquantized, **changes):
    config = with_settings(CONFIG, Settings(Scheme.parse(scheme), unquantized))
    config["quantization_config"] |= changes
    return config


def with_weights_as(**changes):
    config = config_in(INT4)
    config["quantization_config"]["config_groups"]["group_0"]["weights"] |= changes
    return config


def stacked(tensors):
    """With the experts as transformers has them in memory."""
    start = "model.layers.1.mlp.experts."
    result = {name: x for name, x in tensors.items() if not name.startswith(start)}
    for kind in {name.rpartition(".")[2] for name in tensors if name.startswith(start)}:
        gate, up, down = (
            [tensors[f"{start}{x}.{role}_proj.{kind}"] for x in (0, 1)] for role in ("gate", "up", "down")
        )
        result[start + "gate_up_proj" + kind.removeprefix("weight")] = torch.cat(
            [torch.stack(gate), torch.stack(up)], 1
        )
        result[start + "down_proj" + kind.removeprefix("weight")] = torch.stack(down)
    return result


@pytest.mark.parametrize("scheme", USUAL)
def test_to_a_scheme_between_layouts_and_back(tmp_path, scheme):
    source, wanted = saved(tmp_path / "in", PLAIN, CONFIG), in_files(PLAIN, scheme)
    (got,), config = converted(source, "a", quantize=scheme)
    assert_same(got, wanted)
    assert sorted(config["quantization_config"]["ignore"]) == [
        "lm_head",
        "model.embed_tokens",
        "model.layers.1.mlp.gate",
    ]

    shards, same = converted(tmp_path / "a", "vllm", "vllm:tp=2")
    assert same == config
    for ours, direct in zip(shards, converted(source, "direct", "vllm:tp=2", quantize=scheme)[0], strict=True):
        assert_same(ours, direct)
    assert_same(converted(tmp_path / "vllm", "again")[0][0], wanted)
    assert converted(tmp_path / "again", "fsdp", "fsdp:dp=3")[1] == config
    (got,), config = converted(tmp_path / "fsdp", "back", dtype="bf16")
    assert_same(got, restored_files(wanted, scheme))
    assert config == CONFIG


def test_from_one_scheme_to_another(tmp_path):
    tensors, folder = PLAIN, saved(tmp_path / "in", PLAIN, CONFIG)
    for number, scheme in enumerate(["nvfp4", "int4:group=32,rule=qat", "nvfp4:format=modelopt", "mxfp4:rule=rceil"]):
        (got,), _ = converted(folder, str(number), quantize=scheme)
        assert_same(got, in_files(tensors, scheme))
        tensors, folder = restored_files(got, scheme), tmp_path / str(number)


def test_gpt_oss_goes_to_its_own_form_and_back_with_the_same_values(tmp_path):
    plain, scheme = random_model(GPT_OSS), "mxfp4:format=gpt_oss"
    (got,), config = converted(saved(tmp_path / "in", plain, GPT_OSS), "a", quantize="mxfp4:rule=rceil")
    assert_same(got, in_files(plain, scheme + ",rule=rceil"))
    assert got["model.layers.0.mlp.experts.gate_up_proj_blocks"].shape == (2, 128, 3, 16)
    left_alone = config["quantization_config"].pop("modules_to_not_convert")
    assert config == GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}}
    assert "model.layers.0.self_attn.q_proj" in left_alone and not any("experts" in name for name in left_alone)

    (back,), _ = converted(tmp_path / "a", "b", dtype="bf16")
    assert_same(back, restored_files(got, scheme))
    again = restored_files(converted(tmp_path / "b", "c", quantize="mxfp4")[0][0], scheme)
    assert all(torch.equal(again[name], back[name]) for name in back)
    assert_same(synced(plain, got), in_files(plain, scheme))
    assert_same(loaded(tmp_path / "a", plain), back)
    for options, words in [
        ({"quantize": INT4}, "only in gpt-oss's own form"),
        ({"quantize": "fp8"}, "only in gpt-oss's own form"),
        ({"to": "vllm", "quantize": "mxfp4"}, "take `hf`"),
    ]:
        with pytest.raises(affinec.SpecError, match=words):
            converted(tmp_path / "in", "d", **options)


@pytest.mark.parametrize("scheme", USUAL)
def test_state_dicts_and_load_into_need_no_option(tmp_path, scheme):
    masters, wanted = {name: x.float() * 1.001 for name, x in PLAIN.items()}, in_files(PLAIN, scheme)
    plain, folder = saved(tmp_path / "a", masters, CONFIG), saved(tmp_path / "b", wanted, config_in(scheme))
    for source, files, like in [(stacked(masters), plain, wanted), (wanted, folder, restored_files(wanted, scheme))]:
        assert_same(synced(source, like), like)
        assert_same(loaded(files, like), like)
    assert_same(loaded(folder, wanted), wanted)
    assert_same(loaded(plain, wanted, preset="hf"), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_target_of_components_alone_is_quantized_in_the_sources_dtype(tmp_path, dtype):
    plain = {UP: PLAIN[UP].to(dtype)}
    wanted = in_files(plain, "nvfp4")
    assert_same(synced(plain, wanted), wanted)
    assert_same(loaded(saved(tmp_path / "in", plain, {}), wanted), wanted)


def test_quantize_chooses_the_rule_or_for_new_buffers_the_scheme(tmp_path):
    folder, wanted = saved(tmp_path / "a", PLAIN, CONFIG), in_files(PLAIN, INT4 + ",rule=qat")
    assert_same(synced(PLAIN, wanted, quantize="int4:rule=qat"), wanted)
    assert_same(loaded(folder, wanted, quantize="int4:rule=qat"), wanted)
    assert_same(synced(PLAIN, {}, target_preset="hf", quantize=INT4 + ",rule=qat"), wanted)
    affinec.load_into(folder, shard := {}, preset="vllm", quantize="nvfp4")
    assert shard["model.layers.1.mlp.experts.w13_weight_global_scale"].shape == (2, 2)
    assert_same(synced(PLAIN, shard, target_preset="vllm", config=CONFIG), shard)
    assert_same(synced(shard, in_files(PLAIN, "nvfp4"), source_preset="vllm", config=CONFIG), in_files(PLAIN, "nvfp4"))
    for like, scheme in [(wanted, "mxfp4"), (wanted, "int4:group=64"), (PLAIN, "int4")]:
        with pytest.raises(affinec.InvalidMapError, match="does not fit the target"):
            synced(PLAIN, like, quantize=scheme)


def test_stacked_and_separate_experts_pair_when_both_are_quantized(tmp_path):
    assert_same(synced(QUANTIZED, stacked(QUANTIZED)), stacked(QUANTIZED))
    assert_same(synced(stacked(QUANTIZED), QUANTIZED), QUANTIZED)
    assert_same(loaded(saved(tmp_path / "a", QUANTIZED, {}), stacked(QUANTIZED)), stacked(QUANTIZED))
    assert_same(synced(PLAIN, stacked(in_files(PLAIN, "mxfp8"))), stacked(in_files(PLAIN, "mxfp8")))
    assert_same(
        converted(saved(tmp_path / "b", stacked(PLAIN), CONFIG), "c", quantize=INT4)[0][0], in_files(PLAIN, INT4)
    )


def test_a_config_says_what_is_left_alone(tmp_path):
    """As Kimi's does, whose routed experts alone are quantized."""
    config = config_in(INT4, "lm_head", "re:.*self_attn.*", r"re:.*mlp\.(gate|up|down)_proj.*")
    wanted = in_files(PLAIN, INT4, lambda name: ".experts." in name)
    assert_same(converted(saved(tmp_path / "in", PLAIN, config), "out", quantize=INT4)[0][0], wanted)
    spec = affinec.parse(spec_text(config, Preset.parse("fsdp"), Preset.parse("hf")))
    assert_same(affinec.run_local(affinec.compile(spec), {0: PLAIN})[0], wanted)
    only = config_in(INT4)
    only["quantization_config"]["config_groups"]["group_0"]["targets"] = [r"re:.*\.experts\."]
    assert_same(synced(PLAIN, {}, target_preset="hf", config=only), wanted)


def test_calibrated_scales_stay_with_their_scheme(tmp_path):
    tensors = in_files(PLAIN, "nvfp4")
    calibrated = {n.replace("weight_g", "input_g"): torch.rand(1) for n in tensors if n.endswith("global_scale")}
    config = config_in("nvfp4", "lm_head", version="of its maker")
    source = saved(tmp_path / "in", tensors | calibrated, config)
    (source / "hf_quant_config.json").write_text("{}")
    assert converted(source, "vllm", "vllm:tp=2")[1] == config
    assert_same(converted(tmp_path / "vllm", "again")[0][0], tensors | calibrated)
    plain = restored_files(tensors, "nvfp4")
    assert_same(converted(source, "plain", dtype="bf16")[0][0], plain)
    assert not (tmp_path / "plain/hf_quant_config.json").exists()
    assert_same(loaded(source, PLAIN), plain)
    assert_same(synced(tensors | calibrated, PLAIN), plain)

    target = {name: torch.zeros_like(x) for name, x in tensors.items()} | {n: x.clone() for n, x in calibrated.items()}
    with affinec.prepare_state_dicts(PLAIN, target) as transfer:
        transfer.run()
    assert_same(target, tensors | calibrated)
    affinec.load_into(tmp_path / "plain", target)
    assert_same(target, in_files(plain, "nvfp4") | calibrated)


def test_a_live_target_takes_no_calibrated_scales_of_another_scheme(tmp_path):
    name, scheme = UP.replace("weight", "input_scale"), "nvfp4:format=modelopt"
    source = in_files(PLAIN, "fp8_channel") | {name: torch.tensor(6.0)}
    wanted = in_files(restored_files(in_files(PLAIN, "fp8_channel"), "fp8_channel"), scheme)
    like = wanted | {name: torch.tensor(0.0)}  # as the helpers fill a target
    assert_same(synced(source, like), like)
    other, plain = saved(tmp_path / "in", source, config_in("fp8_channel")), saved(tmp_path / "plain", PLAIN, CONFIG)
    for preset in (None, "hf"):
        assert_same(loaded(other, like, preset=preset), like)
    own = in_files(PLAIN, scheme) | {name: like[name]}
    for folder in (plain, saved(tmp_path / "alike", in_files(PLAIN, scheme), config_in(scheme))):
        assert_same(loaded(folder, own, preset="hf"), own)
    with pytest.raises(affinec.InvalidMapError, match=r"the target has `.*input_scale`, which rank 0"):
        loaded(plain, PLAIN | {name: like[name]}, preset="hf")
    assert_same(synced(source, {}, target_preset="hf", config=CONFIG, quantize=scheme), wanted)
    assert_same(synced(source, source), source)
    shard = synced(source, {}, target_preset="vllm", config=config_in(scheme))
    assert shard and not any(key.endswith("input_scale") for key in shard)


def test_keep_dtype_and_ignore_take_a_weight_with_all_its_components(tmp_path):
    wanted = in_files(PLAIN, INT4, lambda name: name != UP)
    assert_same(converted(saved(tmp_path / "in", PLAIN, CONFIG), "a", quantize=INT4, keep_dtype=UP)[0][0], wanted)
    source = saved(tmp_path / "b", in_files(PLAIN, INT4), config_in(INT4))
    del wanted[UP]
    assert_same(converted(source, "c", ignore=UP)[0][0], wanted)
    assert_same(converted(source, "d", ignore=PACKED, dtype="bf16")[0][0], restored_files(wanted, INT4))


@pytest.mark.parametrize(("scheme", "shape"), [(INT4, (0, 64)), ("nvfp4", (64, 0)), ("fp8_channel", (64, 0))])
def test_an_empty_weight_has_nothing_to_compute_scales_from(tmp_path, scheme, shape):
    tensors, words = {UP: torch.zeros(shape)}, f"`{UP}` of .* has no elements, so it cannot be quantized"
    with pytest.raises(affinec.SpecError, match=words):
        converted(saved(tmp_path / "in", tensors, {}), "out", quantize=scheme)
    with pytest.raises(affinec.SpecError, match=words):
        synced(tensors, {}, target_preset="hf", quantize=scheme)


INT4_FILES, HUGE = in_files(PLAIN, INT4), PLAIN | {UP: PLAIN[UP] + 1e5}


@pytest.mark.parametrize(
    ("tensors", "config", "options", "words"),
    [
        (
            PLAIN,
            CONFIG,
            {"quantize": "int4"},
            "groups of 128, which do not divide the 64 inputs of .*take int4:group=64",
        ),
        (PLAIN, CONFIG, {"quantize": "int4:group=12"}, "whole words of 8"),
        (PLAIN, CONFIG, {"quantize": "int4:rule=floor"}, "must be absmax or qat"),
        (PLAIN, CONFIG, {"quantize": "nvfp4:group=32"}, "no option `group`"),
        (PLAIN, CONFIG, {"quantize": "int8"}, "unknown scheme `int8`"),
        (PLAIN, CONFIG, {"quantize": "gptq"}, "GPTQ needs calibration"),
        (PLAIN, CONFIG, {"quantize": "mxfp4", "to": "hf:fp8=1"}, "contradicts"),
        (PLAIN, CONFIG, {"quantize": "mxfp4", "to": "vllm:tp=4"}, "cuts mxfp4 blocks of 1 x 32.*tp may be 1, 2"),
        (PLAIN, CONFIG, {"quantize": "mxfp4", "to": "vllm", "keep_dtype": UP}, "must be mxfp4 or none"),
        (PLAIN, CONFIG, {"quantize": "nvfp4", "keep_dtype": UP}, "shares its global scale with"),
        (PLAIN | {UP: PLAIN[UP] / 0}, CONFIG, {"quantize": "nvfp4"}, f"`{UP}` has a NaN or an infinity"),
        (in_files(HUGE, "mxfp4"), config_in("mxfp4"), {"dtype": "f16"}, f"`{UP}` give values up to .* f16"),
        (INT4_FILES, CONFIG, {"dtype": "bf16"}, "quantized .compressed-tensors"),
        (INT4_FILES, config_in("int4:group=64"), {}, r"has the shape \[\d+, 2\] and not \[\d+, 1\]"),
        (INT4_FILES, config_in("int4:group=64"), {"dtype": "bf16", "allow_mismatch": True}, "right `group_size`"),
        (INT4_FILES | {UP + "_scale": None}, config_in(INT4), {"dtype": "bf16"}, f"`{UP}_scale` is missing"),
        (in_files(PLAIN, "nvfp4") | {UP + "_global_scale": None}, config_in("nvfp4"), {}, "global_scale` is missing"),
        (in_files(PLAIN, "mxfp8") | {UP + "_scale": None}, config_in("mxfp8"), {}, "_scale` is missing"),
        (PLAIN, CONFIG, {"quantize": "fp8", "keep_dtype": "*experts.0.*"}, "some of a layer's experts, but not"),
        (PLAIN, CONFIG, {"quantize": "mxfp4:format=gpt_oss"}, "named as gpt-oss's experts"),
        (INT4_FILES, config_in(INT4), {"ignore": "*_scale"}, "mean nothing without their scales"),
        (INT4_FILES, with_weights_as(num_bits=8), {"dtype": "bf16"}, "8-bit int by group"),
        (INT4_FILES, with_weights_as(symmetric=False), {"dtype": "bf16"}, "with zero points"),
        (INT4_FILES, with_weights_as(actorder="group"), {"quantize": "mxfp4"}, "with activation ordering"),
        (INT4_FILES, config_in(INT4, transform_config={"a": 1}), {"dtype": "bf16"}, "with transforms"),
        (PLAIN, config_in(INT4, "re:("), {"quantize": INT4}, "no regular expression"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_of_convert(tmp_path, tensors, config, options, words):
    with pytest.raises(affinec.AffinecError, match=f"(?s){words}"):
        converted(saved(tmp_path / "in", tensors, config), "out", **options)
    assert not (tmp_path / "out").exists()


def test_scales_under_another_name_are_copied(tmp_path):
    tensors = in_files(PLAIN, "mxfp8")
    tensors[UP.replace("weight", "scale")] = tensors.pop(UP + "_scale")
    assert_same(converted(saved(tmp_path / "in", tensors, config_in("mxfp8")), "out")[0][0], tensors)


def test_a_further_fused_set_never_parts_those_of_the_engines():
    scheme = Scheme.parse("nvfp4:fused=q_proj+o_proj")
    assert sorted(scheme.fused_with("a.k_proj.w")) == [f"a.{letter}_proj.w" for letter in "koqv"]
    assert scheme.fused_with("a.up_proj.w") == ["a.gate_proj.w", "a.up_proj.w"]


def test_a_transfer_refuses_scales_that_give_more_than_the_target_holds():
    with pytest.raises(affinec.TransferError, match=f"`{UP}` may reach the value"):
        synced(in_files(HUGE, "mxfp4"), {name: x.half() for name, x in PLAIN.items()})


@pytest.mark.parametrize("scheme", ["nvfp4", "mxfp4:format=gpt_oss"])
def test_a_tensor_with_more_scales_than_fit_in_memory(tmp_path, monkeypatch, scheme):
    monkeypatch.setattr("affinec.checkpoint.convert.share_memory", lambda memory: (2, 1 << 16))
    name, shape = (UP, [1100, 512]) if scheme == "nvfp4" else ("model.layers.0.mlp.experts.down_proj", [18, 256, 256])
    plain = {name: weights(shape, 2)}
    (got,), _ = converted(saved(tmp_path / "in", plain, {"dtype": "bfloat16"}), "a", quantize=scheme)
    assert_same(got, in_files(plain, scheme))
    assert_same(
        load_file(affinec.convert(tmp_path / "a", tmp_path / "b", "hf", dtype="bf16").files[0]),
        restored_files(got, scheme),
    )
    assert "quantization_config" not in json.loads((tmp_path / "b/config.json").read_text())
