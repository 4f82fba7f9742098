"""Models from a config alone: the shipped families, a user's own, those of transformers, and near misses.

tests/frameworks/test_presets.py compares each family's buffers with vLLM and Megatron-Core.
"""

import re
from pathlib import Path

import pytest
import torch

import affinec
from affinec.errors import ModelWarning
from affinec.ir.layout import Spec
from affinec.layouts.presets.preset import names_in
from affinec.layouts.presets.specs import Preset, config_tensors, preset_layout, spec_text, tensor_dtypes
from tests.layouts.dsl.support import assert_matches_numpy
from tests.layouts.presets import slicing, zoo
from tests.layouts.presets.slicing import assert_same, sliced
from tests.layouts.presets.zoo import FAMILIES, KINDS, forms, reshard

NEWER = [kind for kind in FAMILIES if kind not in KINDS]
FOR_VLLM_ONLY = ("gemma", "qwen3_vl", "qwen3_5", "glm_moe_dsa")
DOCS = Path(__file__).parents[3] / "docs" / "presets.md"


def moved(config, weights, preset):
    """With no spec, and with no word of the weights' names."""
    source, target = (affinec.Layout.from_preset(each, config) for each in ("hf", preset))
    return affinec.run_local(affinec.compile(Spec(source, target, {})), {0: weights})


def assert_held_as_in_memory(model, config, weights):
    parameters = {name: x.detach() for name, x in model.named_parameters()}
    buffers = {name: x for name, x in model.state_dict().items() if name in dict(model.named_buffers())}
    by_rank = {r: {name: slicing.chunk(x, 3, r) for name, x in parameters.items()} | buffers for r in range(3)}
    assert_same(moved(config, weights, "fsdp:dp=3,stacked=1"), by_rank)
    flat = sliced(config, parameters, "zero:stage=2,dp=3")
    assert_same(moved(config, weights, "zero:stage=2,dp=3"), {rank: held | buffers for rank, held in flat.items()})


def test_every_family_has_a_small_model():
    assert {kind.partition("/")[0] for kind in FAMILIES} | {"kimi_k2"} == set(names_in("families"))


@pytest.mark.parametrize("kind", NEWER)
def test_a_config_gives_the_tensors_of_the_files_and_those_in_memory(saved, kind):
    model, (_, config, weights) = saved(kind)
    assert config_tensors(config) == forms(weights)
    assert_held_as_in_memory(model, config, weights)


@pytest.mark.parametrize("kind", [kind for kind in NEWER if "/" not in kind])
def test_the_names_in_memory_give_the_same_shards_and_the_shards_give_the_files(saved, kind):
    model, (_, config, weights) = saved(kind)
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    memory = {name: x for name, x in model.state_dict().items() if not (tied and name == "lm_head.weight")}
    for preset in ["vllm:tp=2,pp=2"] + ["megatron:tp=2,ep=2"] * (not kind.startswith(FOR_VLLM_ONLY)):
        shards = reshard(config, {0: weights}, "hf", preset)
        assert_same(reshard(config, {0: memory}, "hf", preset, forms(memory)), shards)
        assert_same(reshard(config, shards, preset, "hf"), {0: weights})


def test_kimi_k2_is_deepseek_v3(saved):
    config = saved("deepseek_v3")[1].config
    assert config_tensors(config | {"model_type": "kimi_k2"}) == config_tensors(config)


def test_transformer_engine_fuses_the_latent_norms_and_keeps_the_way_down_whole(saved):
    shapes = affinec.Layout.from_preset("megatron:tp=2", saved("deepseek_v3")[1].config).shapes(1)
    attention = "decoder.layers.0.self_attention."
    assert {name.removeprefix(attention): shape for name, (shape, _) in shapes.items() if attention in name} == {
        "linear_q_down_proj.weight": (20, 40),
        "linear_q_up_proj.layer_norm_weight": (20,),
        "linear_q_up_proj.weight": (20, 20),
        "linear_kv_down_proj.weight": (32, 40),
        "linear_kv_up_proj.layer_norm_weight": (28,),
        "linear_kv_up_proj.weight": (40, 28),
        "linear_proj.weight": (40, 28),
    }
    assert "decoder.layers.0.input_layernorm.weight" in shapes


def test_prediction_layers_go_to_megatron_and_back_unless_it_has_none(saved):
    _, config, weights = zoo.with_prediction_layer(saved("glm4_moe")[1])
    shards = reshard(config, {0: weights}, "hf", "megatron:pp=2", forms(weights))
    assert torch.equal(shards[1]["mtp.layers.0.hnorm.weight"], weights["model.layers.4.hnorm.weight"])
    own = {name: x for name, x in weights.items() if not re.search(r"\.4\.(embed_tokens|shared_head.head)", name)}
    assert_same(reshard(config, shards, "megatron:pp=2,mtp=1", "hf"), {0: own})
    dtypes = {name: dtype for held in shards.values() for name, (dtype, _) in forms(held).items()}
    assert tensor_dtypes(config, Preset.parse("megatron:pp=2"), dtypes) == forms(own)
    without = reshard(config, {0: weights}, "hf", "megatron:mtp=0", forms(weights))
    assert_same(without, reshard(config, {0: saved("glm4_moe")[1].weights}, "hf", "megatron"))


@pytest.mark.parametrize("preset", ["hf", "fsdp:dp=2", "zero:dp=2", "vllm", "megatron"])
def test_the_bias_of_a_router_stays_f32(saved, preset):
    shapes = affinec.Layout.from_preset(
        f"{preset}{',' if ':' in preset else ':'}dtype=bf16", saved("deepseek_v3")[1].config
    )
    kept = [(name[-5:], shape) for name, (shape, dtype) in shapes.shapes(0).items() if dtype != "bfloat16"]
    assert kept == [("_bias", (8,))] * 3


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
        ("phimoe", {"num_local_experts": 4}),  # its files rename the experts
    ],
)
def test_the_general_presets_take_any_model_of_transformers(tmp_path, kind, changes):
    model = zoo.random_model(kind, **changes)
    _, config, weights = zoo.save_as_published(model, tmp_path)
    chunks = {rank: {name: slicing.chunk(x, 3, rank) for name, x in weights.items()} for rank in range(3)}
    assert_same(reshard(config, {0: weights}, "hf", "fsdp:dp=3"), chunks)
    assert_held_as_in_memory(model, config, weights)


def test_a_quantized_config_gives_the_unquantized_model_and_says_so(saved):
    config = saved("gpt_oss")[1].config
    with pytest.warns(ModelWarning, match="quantized .MXFP4"):
        layout = affinec.Layout.from_preset("vllm", config | {"quantization_config": {"quant_method": "mxfp4"}})
    assert layout.shapes(0) == affinec.Layout.from_preset("vllm", config).shapes(0)


@pytest.mark.filterwarnings("error::affinec.errors.ModelWarning")
@pytest.mark.parametrize("preset", ["megatron", "vllm", "megatron:family=qwen3_moe"])
def test_olmoe_is_not_taken_for_another_model(tmp_path, preset):
    model = zoo.random_model("olmoe", num_experts=4, num_experts_per_tok=2)
    _, config, weights = zoo.save_as_published(model, tmp_path)
    with pytest.raises(affinec.SpecError, match=r"no family for the model_type `olmoe`|the config has no"):
        preset_layout(config, Preset.parse(preset), forms(weights))


@pytest.mark.filterwarnings("error")
def test_a_model_with_no_family_is_refused_and_the_advice_works(saved):
    _, (_, config, weights) = saved("llama")
    other = config | {"model_type": "helium"}
    with pytest.raises(affinec.SpecError, match=r"no family for the model_type `helium`\n.*add family=llama"):
        reshard(other, {0: weights}, "hf", "vllm:tp=2", forms(weights))
    shards = reshard(other, {0: weights}, "hf", "vllm:tp=2,family=llama", forms(weights))
    assert_same(shards, sliced(config, weights, "vllm:tp=2"))

    _, (_, config, weights) = saved("deepseek_v3")
    other = config | {"model_type": "deepseek_v2"}
    with pytest.raises(affinec.SpecError, match=r"no family for .*\n.*add family=deepseek_v3"):
        preset_layout(other, Preset.parse("vllm"), forms(weights))
    assert preset_layout(other, Preset.parse("vllm:family=deepseek_v3"), forms(weights)).size == 1


@pytest.mark.parametrize(
    ("kind", "changes", "preset", "message"),
    [
        ("gemma3_text", {}, "megatron", "no layout for Gemma 3"),
        ("mixtral", {}, "torchtitan", "no layout for Mixtral"),
        ("deepseek_v3", {"rope_interleave": False}, "megatron", "rope_interleave off"),
        ("deepseek_v3", {}, "fsdp:tp=2", "whatever the family; hf, zero and fsdp with no tp"),
        ("qwen3_moe", {}, "vllm:family=llama", "affinec:llama lacks .* of this `qwen3_moe` model"),
        ("mistral", {}, "vllm:family=qwen2", "declares tensors that this `mistral` model lacks: .*q_proj.bias"),
        ("llama", {"model_type": "gpt2"}, "vllm", "`vllm` has no family for the model_type `gpt2`"),
        ("deepseek_v3", {}, "torchtitan", "no layout for DeepSeek-V3"),
        ("gemma4", {}, "megatron", "`megatron` has no layout for Gemma 4"),
        ("gemma4", {}, "vllm:tp=3", "tp may be 1, 2, 4"),
        ("glm_moe_dsa", {}, "megatron", "`megatron` has no layout for GLM-5"),
        ("qwen3_5_moe", {}, "megatron", "`megatron` has no layout for Qwen3.5"),
        ("qwen3_5_text", {"linear_num_key_heads": 2}, "vllm:tp=4", "tp may be 1, 2$"),
        ("llama", {"model_type": "phi3", "pad_token_id": 0}, "vllm:family=llama", "lacks 8 tensors .*qkv_proj"),
        ("deepseek_v3", {"kv_lora_rank": None}, "hf", "`kv_lora_rank` of the config is null"),
        ("mixtral", {"num_local_experts": "8"}, "hf", "`num_local_experts` of the config must be an integer"),
        ("mixtral", {"model_type": "Mixtral "}, "vllm", "did you mean `mixtral`"),
        ("llama", {}, "megatron:mtp=1", "has 0 prediction layers"),
        ("gpt_oss", {}, "megatron:etp=2", "etp may be 1"),
        ("gpt_oss", {}, "vllm:ep=3", "ep may be 1, 2, 4, 8"),
        ("llama", {"model_type": "nothing"}, "hf", "does not know the"),
    ],
)
def test_what_was_not_checked_or_cannot_work_is_refused(saved, kind, changes, preset, message):
    with pytest.raises(affinec.SpecError, match=message):
        affinec.Layout.from_preset(preset, saved(kind)[1].config | {"architectures": None} | changes)


def test_the_family_in_the_docs_works_from_a_config_and_from_weights(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = re.search(r"```\n(# GLM-4, dense.*?)```", DOCS.read_text(), re.DOTALL)[1]
    Path("GLM.shard").write_text(text)
    _, config, weights = zoo.save_as_published(zoo.random_model("glm", head_dim=8, pad_token_id=0), tmp_path / "model")
    apart = {name: x for name, x in weights.items() if "gate_up" not in name}
    for name in weights.keys() - apart.keys():
        apart[name.replace("_up", "")], apart[name.replace("gate_", "")] = weights[name].chunk(2)
    expected = sliced(config, apart, "vllm:tp=2")
    for tensors in (None, forms(weights)):
        assert_same(reshard(config, {0: weights}, "hf", "vllm:tp=2,family=GLM.shard", tensors), expected)
    by_hand = 'import "GLM.shard"\nimport "affinec:hf" as a\nimport "affinec:vllm" as b (TP = 2)\nreshard a -> b'
    assert_same(affinec.run_local(affinec.compile(affinec.parse(by_hand, config=config)), {0: weights}), expected)
    zoo.command("convert", "model", "shards", "--to", "vllm:tp=2,family=GLM.shard")
    assert_same({0: zoo.load_file(next(Path("shards").glob("*1.safetensors")))}, {0: expected[1]})

    for broken, message in (("", "no family's file"), (text + "tensor w : f32[]", "with a `tensor` statement")):
        Path("GLM.shard").write_text(broken)
        with pytest.raises(affinec.SpecError, match=message):
            spec_text(config, Preset.parse("hf"), Preset.parse("vllm:family=GLM.shard"))


PHI3 = """
import "affinec:modules"
param vocab_size
param hidden_size
param intermediate_size
param num_hidden_layers
param num_attention_heads
param num_key_value_heads = num_attention_heads
param head_dim = hidden_size // num_attention_heads
param tie_word_embeddings = False
let q, kv = [num_attention_heads * head_dim, num_key_value_heads * head_dim]

embedding()
for l in range(num_hidden_layers) {
    let layer = "model.layers.{l}."
    linear(layer + "self_attn.o_proj", hidden_size, q)
    linear(layer + "self_attn.qkv_proj", q + 2 * kv, hidden_size)
    linear(layer + "mlp.gate_up_proj", 2 * intermediate_size, hidden_size)
    linear(layer + "mlp.down_proj", hidden_size, intermediate_size)
    layer_norms(layer)
}
final_norm_and_head()

def view_of(name) {
    if name.endswith(".q_proj.weight") { return name.replace("q_proj", "qkv_proj")[:q] }
    if name.endswith(".k_proj.weight") { return name.replace("k_proj", "qkv_proj")[q : q + kv] }
    if name.endswith(".v_proj.weight") { return name.replace("v_proj", "qkv_proj")[q + kv :] }
    if name.endswith(".gate_proj.weight") { return name.replace("gate_proj", "gate_up_proj")[:intermediate_size] }
    if name.endswith(".up_proj.weight") { return name.replace("up_proj", "gate_up_proj")[intermediate_size:] }
    return None
}
"""


@pytest.mark.parametrize("preset", ["vllm:tp=4", "megatron:tp=2,pp=2"])
def test_phi3_can_be_added_as_the_docs_say(tmp_path, preset):
    (tmp_path / "phi3.shard").write_text(PHI3)
    _, config, weights = zoo.save_as_published(zoo.random_model("phi3", pad_token_id=0), tmp_path / "model")
    apart = dict(weights)
    for fused, roles, rows in [("qkv", "q k v", [40, 20, 20]), ("gate_up", "gate up", [24, 24])]:
        for name in [name for name in weights if fused in name]:
            apart |= zip(
                [name.replace(fused, role) for role in roles.split()], apart.pop(name).split(rows), strict=True
            )
    shards = reshard(config, {0: weights}, "hf", f"{preset},family={tmp_path / 'phi3.shard'}")
    assert_same(shards, sliced(config, apart, preset))


@pytest.mark.filterwarnings("error::affinec.errors.ModelWarning")
def test_a_slip_in_adding_a_family_is_named(tmp_path):
    file = tmp_path / "phi3.shard"
    _, config, weights = zoo.save_as_published(zoo.random_model("phi3", pad_token_id=0), tmp_path / "model")
    for text, message in [
        (PHI3.partition("def view_of")[0], "says so in `view_of`"),
        (PHI3.replace("view_of", "viewof"), "did you mean `view_of`"),
        (PHI3 + "def vllm_names(name, routed) = name", "did you mean `vllm_name`"),
        (PHI3.replace("range(num_hidden_layers)", "range(1)"), "does not declare 18 of the weights"),
    ]:
        file.write_text(text)
        with pytest.raises(affinec.SpecError, match=message) as caught:
            preset_layout(config, Preset.parse(f"vllm:family={file}"), forms(weights))
        assert not caught.value.labels

    file.write_text(PHI3)
    affinec.convert(tmp_path / "model", tmp_path / "shards", to=f"megatron:family={file}")
    with pytest.raises(affinec.SpecError, match=f"written with family={file}; add that"):
        affinec.convert(tmp_path / "shards", tmp_path / "served", to="vllm")


def spec_of_family(family, options=""):
    return (
        f'import "affinec:{family}"\nimport "affinec:hf" as a\nimport "affinec:megatron" as b {options}\nreshard a -> b'
    )


@pytest.mark.filterwarnings("error::affinec.errors.ModelWarning")
def test_a_spec_takes_only_the_config_of_its_family(saved, tmp_path):
    folder, config, _ = saved("mistral")[1]
    with pytest.raises(affinec.SpecError, match='write import "affinec:mistral"'):
        affinec.parse(spec_of_family("llama"), config=config)
    other = config | {"model_type": "helium"}
    with pytest.raises(affinec.SpecError, match="`helium`, and the spec imports the family `llama`") as caught:
        affinec.parse(spec_of_family("llama"), config=other)
    advised = re.search(r"write (import .*\))", caught.value.help)[1]
    affinec.parse(spec_of_family("llama").replace('import "affinec:llama"', advised), config=other)
    affinec.parse(spec_of_family("llama"), {"MODEL_TYPE": "helium"}, config=other)
    affinec.parse(spec_text(config, Preset.parse("hf"), Preset.parse("vllm:family=llama")), config=config)
    affinec.parse(spec_of_family("deepseek_v3"), config=saved("deepseek_v3")[1].config | {"model_type": "kimi_k2"})

    # Files that fit a spec vouch for its family.
    (tmp_path / "a.shard").write_text(spec_of_family("llama"))
    sizes = {key: config[key] for key in ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers")}
    affinec.convert(folder, tmp_path / "by_spec", spec=tmp_path / "a.shard", params=sizes)
    affinec.convert(folder, tmp_path / "by_preset", to="megatron")
    by_spec, by_preset = (zoo.load_file(tmp_path / f"by_{way}/rank-00000.safetensors") for way in ("spec", "preset"))
    assert_same({0: by_spec}, {0: by_preset})


def test_the_size_of_a_head_must_give_the_configs_count_of_them(saved):
    config = saved("qwen2")[1].config
    assert "head_dim" not in config
    with pytest.raises(affinec.SpecError, match="heads of 10, which HEAD_DIM = 5 contradicts"):
        affinec.parse(spec_of_family("qwen2", "(HEAD_DIM = 5)"), config=config)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "gemma4", "qwen3_5_moe"])
def test_the_reference_of_verify_follows_the_family(saved, kind):
    source = Preset.parse("fsdp:dp=2,stacked=1" if kind.startswith(FOR_VLLM_ONLY) else "megatron:ep=2")
    assert_matches_numpy(spec_text(saved(kind)[1].config, source, Preset.parse("vllm:tp=2")))


@pytest.mark.parametrize("kind", ["gemma4", "glm_moe_dsa", "qwen3_5_moe"])
def test_a_spec_that_imports_a_family_takes_all_from_the_config(saved, kind):
    config = saved(kind)[1].config
    spec = affinec.parse(spec_of_family(kind, "(TP = 2)").replace("megatron", "vllm"), config=config)
    assert spec.target.shapes(1) == affinec.Layout.from_preset("vllm:tp=2", config).shapes(1)


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("llama", [0, 0, 0, 0, []]),
        ("mistral", [0, 0, 0, 0, []]),
        ("qwen2", [1, 0, 0, 0, []]),
        ("qwen3", [0, 0, 0, 1, []]),
        ("qwen3_moe", [0, 0, 0, 1, [0, 1]]),
    ],
)
def test_the_names_in_the_families_of_the_last_release_can_still_be_read(family, values):
    text = f"""import "affinec:{family}"
        param X = [qkv_bias, o_bias, mlp_bias, qk_norm, sparse_layers]
        layout empty on mesh(rank = 1) {{ }}
        reshard empty -> empty"""
    assert affinec.parse(text, {"num_hidden_layers": 2}).params["X"] == values
