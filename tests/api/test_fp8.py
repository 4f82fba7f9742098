"""FP8 where users meet it: `convert`, `load_into`, the presets and `prepare_state_dicts`."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import affinec
from affinec.layouts.presets.specs import Preset, config_tensors, spec_text
from tests.quantized_support import decoded, formula, same_bits, weights

SIZES = {"vocab_size": 70, "hidden_size": 160, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 128}
SIZES |= {"num_key_value_heads": 2, "intermediate_size": 256, "dtype": "bfloat16", "tie_word_embeddings": False}
CONFIG = SIZES | {"model_type": "qwen3_moe", "num_experts": 2, "moe_intermediate_size": 256, "mlp_only_layers": [0]}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
PLAIN = {
    name: weights([1, *shape], n)[0].clone() for n, (name, (_, shape)) in enumerate(config_tensors(CONFIG).items())
}


def quantized(tensors, **how):
    result = dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        result[name], result[f"{name}_scale_inv"] = formula(tensors[name], **how)
    return result


def dequantized(tensors):
    plain = {name: x for name, x in tensors.items() if not name.endswith("_scale_inv")}
    scaled = {name: tensors[f"{name}_scale_inv"] for name in plain if f"{name}_scale_inv" in tensors}
    return plain | {name: decoded(plain[name], scales).bfloat16() for name, scales in scaled.items()}


QUANTIZED = quantized(PLAIN)
VALUES = {name: QUANTIZED[name] for name in PLAIN}
GRANITES = {"layers.1.block_sparse_moe.input_linear.weight": torch.ones(2, 8, 8)}
UP = "model.layers.0.mlp.up_proj.weight"


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    assert [name for name in wanted if not same_bits(got[name], wanted[name])] == []


def saved(folder, tensors, config):
    folder.mkdir()
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def converted(source, name, to="hf", **options):
    files = affinec.convert(source, source.parent / name, to, **options).files
    return list(map(load_file, files)), json.loads((source.parent / name / "config.json").read_text())


def vllm_shard(tensors, rank):
    """Rank `rank` of 2, cut by hand."""
    shard = {}
    for kind in ("weight", "weight_scale_inv"):

        def part(name, axis, kind=kind):
            return tensors[f"model.layers.{name}_proj.{kind}"].chunk(2, axis)[rank]

        for layer in (0, 1):
            attention = f"model.layers.{layer}.self_attn"
            shard[f"{attention}.qkv_proj.{kind}"] = torch.cat([part(f"{layer}.self_attn.{r}", 0) for r in "qkv"])
            shard[f"{attention}.o_proj.{kind}"] = part(f"{layer}.self_attn.o", 1)
        shard[f"model.layers.0.mlp.gate_up_proj.{kind}"] = torch.cat([part("0.mlp.gate", 0), part("0.mlp.up", 0)])
        shard[f"model.layers.0.mlp.down_proj.{kind}"] = part("0.mlp.down", 1)
        experts = [f"1.mlp.experts.{x}" for x in (0, 1)]
        w13 = [torch.cat([part(f"{x}.gate", 0), part(f"{x}.up", 0)]) for x in experts]
        shard[f"model.layers.1.mlp.experts.w13_{kind}"] = torch.stack(w13)
        shard[f"model.layers.1.mlp.experts.w2_{kind}"] = torch.stack([part(f"{x}.down", 1) for x in experts])
    return shard


def assert_vllm_shard(got, tensors, rank):
    linear = {name: x for name, x in got.items() if "_proj." in name or ".experts." in name}
    assert_same(linear, vllm_shard(tensors, rank))


def test_to_fp8_between_layouts_and_back(tmp_path):
    source = saved(tmp_path / "in", PLAIN, CONFIG)
    (got,), config = converted(source, "fp8", quantize="fp8")
    assert_same(got, QUANTIZED)
    left_alone = ["model.embed_tokens", "model.layers.1.mlp.gate", "lm_head"]
    assert sorted(config["quantization_config"].pop("modules_to_not_convert")) == sorted(left_alone)
    assert config == CONFIG | {"quantization_config": FP8}

    for origin, options in [(source, {"quantize": "fp8"}), (tmp_path / "fp8", {})]:
        shards, config = converted(origin, "vllm", "vllm:tp=2", force=True, **options)
        assert config["quantization_config"]["weight_block_size"] == [128, 128]
        for rank, shard in enumerate(shards):
            assert_vllm_shard(shard, QUANTIZED, rank)
    assert_same(converted(tmp_path / "vllm", "again")[0][0], QUANTIZED)
    (got,), config = converted(tmp_path / "vllm", "back", dtype="bf16")
    assert_same(got, dequantized(QUANTIZED))
    assert config == CONFIG
    with pytest.raises(affinec.FormatError, match="add dtype='bf16'"):
        converted(tmp_path / "vllm", "no", "megatron")

    (tmp_path / "vllm/affinec.json").unlink()
    for rank, shard in enumerate(shards):
        save_file(shard, tmp_path / f"vllm/rank-{rank:05}.safetensors")
    assert_same(converted(tmp_path / "vllm", "found", from_="vllm:tp=2")[0][0], QUANTIZED)


def test_a_published_checkpoint_with_bf16_scales_and_a_module_left_alone(tmp_path):
    alone = "model.layers.0.self_attn.o_proj.weight"
    tensors = {n: x.bfloat16() if "scale" in n else x for n, x in QUANTIZED.items() if alone not in n}
    tensors[alone] = PLAIN[alone]
    source = saved(tmp_path / "in", tensors, CONFIG | {"quantization_config": FP8})
    assert_same(converted(source, "copy")[0][0], tensors)
    (got,), config = converted(source, "plain", dtype="bf16")
    assert_same(got, dequantized(tensors))
    assert config == CONFIG
    shard = converted(source, "vllm", "vllm")[0][0]
    assert same_bits(shard[alone], PLAIN[alone]) and f"{alone}_scale_inv" not in shard

    model = {name: torch.empty_like(x) for name, x in PLAIN.items()}
    affinec.load_into(source, model)
    assert_same(model, dequantized(tensors))
    loaded = {}
    affinec.load_into(source, loaded, preset="vllm")
    assert_same(loaded, shard)


def test_other_blocks_and_powers_of_two(tmp_path):
    source = saved(
        tmp_path / "in", {name: x.float() * 1.001 for name, x in PLAIN.items()}, CONFIG | {"dtype": "float32"}
    )
    (got,), config = converted(source, "a", "hf:block_rows=64,power_of_two=1", quantize="fp8", dtype="bf16")
    assert_same(got, quantized(PLAIN, block=(64, 128), power_of_two=True))
    settings = config["quantization_config"]
    assert (config["dtype"], settings["weight_block_size"], settings["scale_fmt"]) == ("bfloat16", [64, 128], "ue8m0")


@pytest.mark.parametrize(
    ("tensors", "settings", "options", "words"),
    [
        (PLAIN, None, {"to": "vllm:tp=4", "quantize": "fp8"}, "cuts FP8 blocks of 128 x 128.*tp may be 1, 2"),
        (PLAIN, None, {"to": "vllm:block_rows=96", "quantize": "fp8"}, "joins weights of 512, 256, 256 rows"),
        (PLAIN, None, {"to": "megatron", "quantize": "fp8"}, "no place for FP8 scales"),
        (PLAIN, None, {"to": "hf:fp8=0,power_of_two=1"}, "fp8=0 says not to"),
        (PLAIN | {UP: PLAIN[UP] / 0}, None, {"quantize": "fp8"}, f"`{UP}` has a NaN or an infinity"),
        (PLAIN | {UP: PLAIN[UP] + 1e5}, None, {"quantize": "fp8", "dtype": "f16"}, f"`{UP}` has a NaN .* as f16"),
        (quantized(PLAIN | {UP: PLAIN[UP] + 1e5}), FP8, {"dtype": "f16"}, f"`{UP}` give values up to .* f16"),
        (QUANTIZED, FP8, {"ignore": "*_scale_inv"}, "mean nothing without their scales"),
        (QUANTIZED, FP8, {"ignore": "*_scale_inv", "dtype": "bf16"}, "mean nothing without their scales"),
        (QUANTIZED, FP8, {"to": "fsdp", "dtype": "bf16", "keep_dtype": UP}, "no place for scales"),
        (VALUES, FP8, {"dtype": "bf16"}, "_scale_inv` is missing"),
        (VALUES, FP8, {"to": "vllm", "allow_mismatch": True}, "the checkpoint has no scales"),
        (PLAIN, None, {"to": "vllm", "quantize": "fp8", "keep_dtype": UP}, "must be FP8 or none"),
        (PLAIN, None, {"to": "vllm", "quantize": "fp8", "keep_dtype": "*experts.1.*"}, "name all or none"),
        (PLAIN, None, {"quantize": "awq"}, "AWQ needs calibration"),
        (PLAIN | GRANITES, None, {"quantize": "fp8", "allow_mismatch": True}, "stacked experts"),
        ({"w": torch.ones(4, 4)}, None, {"quantize": "fp8", "config": {}}, "nothing to quantize"),
        (QUANTIZED, FP8 | {"weight_block_size": [64, 64]}, {"dtype": "bf16"}, "_scale_inv` has the shape"),
        (QUANTIZED | {UP + "_scale_inv": None}, FP8, {}, f"`{UP}_scale_inv` is missing"),
        (PLAIN | {"a.qweight": torch.ones(2, 2).int()}, {"quant_method": "gptq"}, {"quantize": "fp8"}, "GPTQ"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_refusals_of_convert(tmp_path, tensors, settings, options, words):
    source = saved(tmp_path / "in", tensors, CONFIG | ({"quantization_config": settings} if settings else {}))
    with pytest.raises(affinec.AffinecError, match=words):
        converted(source, "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_table_with_a_row_for_each_expert_is_not_taken_for_experts(tmp_path):
    table = {"vision_tower.pos_emb.weight": torch.ones(2, 2, 8)}
    (files,), _ = converted(saved(tmp_path / "in", PLAIN | table, CONFIG), "out", quantize="fp8", allow_mismatch=True)
    assert_same(files, QUANTIZED | table)


def test_an_fp8_config_gives_a_spec_that_quantizes():
    text = spec_text(CONFIG | {"quantization_config": FP8}, Preset.parse("fsdp"), Preset.parse("vllm:tp=2"))
    spec = affinec.parse(text)
    assert spec.source.tensors.keys() == PLAIN.keys()
    for rank, shard in affinec.run_local(affinec.compile(spec), {0: PLAIN}).items():
        assert_vllm_shard(shard, QUANTIZED, rank)


def synced(source, like, **options):
    target = {name: torch.zeros_like(x) for name, x in like.items()}
    with affinec.prepare_state_dicts(source, target, **options) as transfer:
        transfer.run(verify=True)
    return target


def test_state_dicts_are_quantized_and_dequantized_with_no_option():
    masters = {name: x.float() * 1.001 for name, x in PLAIN.items()}  # they round to PLAIN
    assert_same(synced(masters, QUANTIZED), QUANTIZED)
    assert_same(synced(QUANTIZED, QUANTIZED), QUANTIZED)
    assert_same(synced(QUANTIZED, PLAIN), dequantized(QUANTIZED))
    shard = synced(PLAIN, {}, target_preset="vllm", config=CONFIG | {"quantization_config": FP8})
    assert shard["model.layers.1.mlp.experts.w13_weight_scale_inv"].shape == (2, 4, 2)
    for source in (masters, QUANTIZED):
        assert_same(synced(source, shard, target_preset="vllm", config=CONFIG), shard)
    assert_same(synced(shard, QUANTIZED, source_preset="vllm", config=CONFIG), QUANTIZED)
    assert_same(synced(shard, PLAIN, source_preset="vllm", config=CONFIG), dequantized(QUANTIZED))


@pytest.mark.parametrize(("mark", "method"), [("a.qweight", "GPTQ or AWQ"), ("gate_up_proj_blocks", "MXFP4")])
def test_a_target_that_is_quantized_otherwise_is_refused_by_name(mark, method):
    with pytest.raises(affinec.InvalidMapError, match=rf"target is quantized \({method}"):
        synced(PLAIN, PLAIN | {mark: torch.zeros(2, 2, dtype=torch.uint8)})


def test_a_block_option_is_enough_to_quantize(tmp_path):
    source = saved(tmp_path / "in", PLAIN, CONFIG)
    assert_same(converted(source, "a", "hf:power_of_two=1")[0][0], quantized(PLAIN, power_of_two=True))
    published = saved(tmp_path / "fp8", QUANTIZED, CONFIG | {"quantization_config": FP8})
    assert_same(converted(published, "b", "hf:block_rows=64")[0][0], quantized(dequantized(QUANTIZED), block=(64, 128)))


def test_keep_dtype_and_ignore_take_a_weight_with_its_scales(tmp_path):
    source, both = saved(tmp_path / "in", PLAIN, CONFIG), (UP, f"{UP}_scale_inv")
    others = {name: x for name, x in QUANTIZED.items() if name not in both}
    (got,), config = converted(source, "a", quantize="fp8", keep_dtype=UP)
    assert_same(got, others | {UP: PLAIN[UP]})
    assert UP.removesuffix(".weight") in config["quantization_config"]["modules_to_not_convert"]

    published = saved(tmp_path / "fp8", QUANTIZED, CONFIG | {"quantization_config": FP8})
    (got,), config = converted(published, "b", dtype="bf16", keep_dtype=UP)
    assert_same(got, dequantized(QUANTIZED) | {name: QUANTIZED[name] for name in both})
    assert "model.layers.0.mlp.down_proj" in config["quantization_config"]["modules_to_not_convert"]
    assert_same(converted(published, "c", ignore=UP)[0][0], others)
    assert_same(converted(published, "d", ignore=f"{UP}*", dtype="bf16")[0][0], dequantized(others))


def test_a_trainers_preset_copies_values_and_scales(tmp_path):
    _, config = converted(saved(tmp_path / "in", PLAIN, CONFIG), "fp8", quantize="fp8")
    assert converted(tmp_path / "fp8", "fsdp", "fsdp:dp=2")[1] == config
    assert_same(converted(tmp_path / "fsdp", "back", dtype="bf16")[0][0], dequantized(QUANTIZED))
    for preset, like in [("hf", {}), ("fsdp", {}), ("fsdp", QUANTIZED)]:
        assert_same(synced(QUANTIZED, like, target_preset=preset), QUANTIZED)
    assert_same(synced(QUANTIZED, {}, target_preset="fsdp:dtype=bf16"), dequantized(QUANTIZED))


class Configured(torch.nn.Module):
    """A model of one weight, with a config that knows no quantization."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(200, 200))
        self.config = transformers.PretrainedConfig()


def test_load_into_takes_the_blocks_from_the_checkpoints_config(tmp_path):
    values, scales = formula(weights([200, 200], 2), (100, 100))  # blocks of 128 would have as many scales
    config, model = {"quantization_config": FP8 | {"weight_block_size": [100, 100]}}, Configured()
    affinec.load_into(saved(tmp_path / "a", {"weight": values, "weight_scale_inv": scales}, config), model)
    assert torch.equal(model.weight, decoded(values, scales, (100, 100)))
    with pytest.raises(affinec.InvalidMapError, match="has no scales for `weight`"):
        affinec.load_into(saved(tmp_path / "b", {"weight": values}, config), model)


def loaded(source, like, **options):
    affinec.load_into(source, target := {name: torch.zeros_like(x) for name, x in like.items()}, **options)
    return target


def test_load_into_between_forms(tmp_path):
    plain, fp8 = saved(tmp_path / "a", PLAIN, CONFIG), saved(tmp_path / "b", QUANTIZED, CONFIG)
    assert_same(loaded(plain, QUANTIZED), QUANTIZED)
    assert_same(loaded(plain, QUANTIZED, preset="hf"), QUANTIZED)
    assert_same(loaded(fp8, QUANTIZED, preset="hf"), QUANTIZED)
    assert not loaded(fp8, PLAIN, preset="hf", ignore=[f"{UP}*"])[UP].any()
    gptq = PLAIN | {UP: None, UP.replace("weight", "qweight"): torch.ones(2, 2).int()}
    for source, like, options, words in [
        (fp8, QUANTIZED, {"ignore": "*_scale_inv"}, "mean nothing without their scales"),
        (fp8, VALUES, {}, "the target has no scales"),
        (fp8, VALUES, {"preset": "hf"}, "the target has no scales"),
        (fp8, quantized(PLAIN, block=(64, 64)), {}, "right `weight_block_size`"),
        (saved(tmp_path / "c", gptq, {"quantization_config": {"quant_method": "gptq"}}), PLAIN, {}, "quantized .GPTQ"),
    ]:
        with pytest.raises(affinec.AffinecError, match=words):
            loaded(source, like, **options)


@pytest.mark.parametrize(
    ("source", "like", "options", "words"),
    [
        (VALUES, PLAIN, {"config": {"quantization_config": FP8}}, "the source has no scales"),
        (PLAIN, VALUES, {"config": {"quantization_config": FP8}}, "the target has no scales"),
        (VALUES, QUANTIZED, {}, "the source has no scales"),
        (QUANTIZED, VALUES, {}, "the target has no scales"),
        (QUANTIZED, PLAIN, {"ignore": "*_scale_inv"}, "mean nothing without their scales"),
        (PLAIN, QUANTIZED, {"ignore": "*_scale_inv"}, "mean nothing without their scales"),
        (VALUES | {UP + "_scale": torch.ones(1)}, {}, {"target_preset": "hf:dtype=bf16"}, "quantized .scaled weights"),
        (PLAIN, quantized(PLAIN, block=(64, 64)), {}, "right `weight_block_size`"),
        (QUANTIZED, quantized(PLAIN, block=(64, 64)), {}, "right `weight_block_size`"),
    ],
    ids=range(9),
)
def test_refusals_of_state_dicts(source, like, options, words):
    with pytest.raises(affinec.AffinecError, match=words):
        synced(source, like, **options)


def test_with_no_sign_of_quantization_8_bits_are_cast_on_request(tmp_path):
    source, cast = saved(tmp_path / "in", VALUES, CONFIG), {name: x.bfloat16() for name, x in VALUES.items()}
    for attempt, wanted in [
        (lambda **allowed: converted(source, "out", dtype="bf16", **allowed)[0][0], cast),
        (lambda **allowed: loaded(source, PLAIN, **allowed), cast),
        (lambda **allowed: loaded(source, PLAIN, preset="hf", **allowed), cast),
        (lambda **allowed: synced(VALUES, PLAIN, **allowed), cast),
        (lambda **allowed: synced(cast, VALUES, **allowed), VALUES),
    ]:
        with pytest.raises(affinec.InvalidMapError, match="allow_unscaled=True"):
            attempt()
        assert_same(attempt(allow_unscaled=True), wanted)


@pytest.mark.parametrize(
    ("others", "config", "rounding"),
    [
        ([], {}, torch.float32),
        ([torch.float32], {}, torch.float32),
        ([torch.float32], {"dtype": "float16"}, torch.float16),
        ([torch.float32, torch.float32, torch.bfloat16], {"dtype": "float32"}, torch.bfloat16),
    ],
)
def test_masters_are_rounded_to_the_targets_16_bits_whatever_it_has_in_f32(others, config, rounding):
    masters = {UP: weights([130, 130], 2, torch.float32)}
    rest = {str(number): torch.ones(2, dtype=dtype) for number, dtype in enumerate(others)}
    wanted = quantized({UP: masters[UP].to(rounding)}) | rest
    assert_same(synced(masters | rest, wanted, config=config), wanted)
