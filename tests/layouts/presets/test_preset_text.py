"""Presets as text: their options, their errors, `import`, and `affinec spec`."""

import json
import math
import random
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import affinec
from affinec.ir.dtypes import DType
from affinec.layouts.dsl.load import load_layout
from affinec.layouts.presets.declarations import declare
from affinec.layouts.presets.specs import Preset, config_tensors, preset_layout, spec_text
from tests.layouts.presets.zoo import command

LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 6,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
MOE = LLAMA | {"model_type": "qwen3_moe", "head_dim": 128, "num_experts": 6, "moe_intermediate_size": 12}


def layout(config, preset, tensors=None):
    return preset_layout(config, Preset.parse(preset), tensors)


def imported(tensors, line):
    return affinec.parse(f'{declare(tensors)}import "affinec:fsdp" as train (DP = 8)\n{line}\nreshard train -> serve\n')


def test_a_preset_is_read_as_people_write_it():
    preset = Preset.parse(" vLLM: TP = 4, pp=2,dtype=bfloat16,")
    assert (preset.name, preset.options) == ("vllm", {"tp": 4, "pp": 2, "dtype": DType.bf16})
    assert str(preset) == "vllm:tp=4,pp=2,dtype=bf16"
    assert Preset.parse(str(preset)) == preset


@pytest.mark.parametrize(
    ("config", "preset", "message"),
    [
        (LLAMA, "vlm", "did you mean `vllm`"),
        (LLAMA, "roles", "the presets are fsdp, hf, megatron, torchtitan, vllm, zero"),
        (LLAMA, "vllm:dp=2", "no option `dp`"),
        (LLAMA, "vllm:tp=2,tp=4", "given twice"),
        *((LLAMA, f"vllm:tp{value}", "whole number") for value in ("", "=-1", "=2.0", "=" + "9" * 5000, "=1)\ndrop")),
        *((LLAMA, preset, "at least 1") for preset in ("vllm:tp=0", "fsdp:dp=0", "megatron:ep=0", "zero:dp=0")),
        (LLAMA, "hf:dtype=i32", "not a floating dtype"),
        (LLAMA, "zero:stage=4", "stage may be 1, 2, 3"),
        (LLAMA, "vllm:tp=3", "tp may be 1, 2, 4, 8, 16, 32$"),
        (LLAMA, "megatron:tp=64", "tp may be 1, 2, 4, 8, 16, 32$"),
        (LLAMA, "vllm:pp=7", "pp may be 1 to 6"),
        (LLAMA, "vllm:ep=2", "ep may be 1$"),
        (LLAMA, "vllm:head_dim=64", "heads of 128"),
        (LLAMA, "megatron:pp=4", "pp may be 1, 2, 3, 6, or add first=1,last=1"),
        (LLAMA, "megatron:pp=2,vpp=2", "vpp may be 1, 3"),
        (LLAMA, "megatron:vpp=2", "need pp of at least 2"),
        (LLAMA, "megatron:pp=3,first=1", "leave 5 layers"),
        (LLAMA, "megatron:pp=2,first=2,last=2", "leave 2 layers"),
        (MOE, "vllm:tp=8", "tp may be 1, 2, 4$"),
        (MOE, "vllm:tp=2,ep=3", "ep may be 1, 2, 4, 6"),
        (MOE, "vllm:tp=2,ep=4,replicas=3", "replicas may be 2, 4, 6"),
        (MOE, "megatron:ep=4", "ep may be 1, 2, 3, 6"),
        (MOE, "megatron:etp=5", "etp may be 1, 2, 3, 4, 6, 12"),
        (MOE, "megatron:tp=2,ep=3,dp=2", "dp may be 3, 6, 9"),
        (MOE | {"num_experts": None}, "hf", "`num_experts` of the config is null"),
        (MOE | {"mlp_only_layers": ["0]"]}, "hf", "cannot compare the integer 0"),
        (LLAMA | {"hidden_size": "1\ndrop"}, "hf", "`hidden_size` of the config must be an integer"),
        (LLAMA | {"num_hidden_layers": -1}, "hf", "must be a whole number"),
        (LLAMA | {"num_attention_heads": 0}, "hf", "hidden_size // num_attention_heads"),
        (LLAMA | {"hidden_size": None}, "hf", "`hidden_size` of the config is null"),
        (LLAMA | {"model_type": "gpt2"}, "vllm", "no family for the model_type `gpt2`"),
        (LLAMA | {"model_type": ["llama"]}, "vllm", "no family"),
        (LLAMA, "vllm:family=lama", "did you mean `llama`"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_what_cannot_work_says_what_would(config, preset, message):
    with pytest.raises(affinec.SpecError, match=message):
        layout(config, preset)


def test_the_stages_that_an_error_offers_work():
    for layers, stages in ((7, 2), (7, 3), (7, 5), (7, 6), (10, 4), (11, 9)):
        config = LLAMA | {"num_hidden_layers": layers}
        with pytest.raises(affinec.SpecError) as caught:
            layout(config, f"megatron:pp={stages}")
        offer = re.search(r"first=\d+,last=\d+", caught.value.message)[0]
        assert layout(config, f"megatron:pp={stages},{offer}").size == stages


@pytest.mark.parametrize("preset", ["vllm", "megatron", "fsdp:tp=2"])
@pytest.mark.parametrize(
    "name", ["value_head.weight", "model.layers.2.self_attn.q_proj.weight_scale", "model.layers.9.mlp.up_proj.weight"]
)
def test_an_unknown_tensor_is_an_error(preset, name):
    with pytest.raises(affinec.SpecError, match=f"does not know 1 of the tensors, such as {name}"):
        layout(LLAMA, preset, config_tensors(LLAMA) | {name: (DType.f32, (4,))})


def test_weights_must_be_those_of_the_config():
    tensors = config_tensors(LLAMA)
    with pytest.raises(affinec.SpecError, match=r"lack `lm_head.weight`"):
        layout(LLAMA, "megatron", {name: form for name, form in tensors.items() if name != "lm_head.weight"})
    with pytest.raises(affinec.SpecError, match=r"has the shape \[1024, 4096\], but the config implies \[512, 4096\]"):
        layout(LLAMA | {"num_key_value_heads": 4}, "vllm", tensors)


def test_weights_of_no_stated_type_need_only_known_names():
    known, unknown = (
        layout(LLAMA | {"model_type": kind}, "vllm:tp=16", config_tensors(LLAMA)) for kind in ("llama", None)
    )
    assert known.shapes(15) == unknown.shapes(15)


def test_importing_vllm_needs_the_head_size_only_where_it_is_in_doubt():
    tensors, qkv = config_tensors(LLAMA), "model.layers.0.self_attn.qkv_proj.weight"
    serve = imported(tensors, 'import "affinec:vllm" as serve (TP = 4, AT = 8)').target
    assert (serve.processes, serve.shapes(3)[qkv]) == ((8, 9, 10, 11), ((1536, 4096), "bfloat16"))

    for line in ('import "affinec:vllm" as serve (TP = 16)', 'import "affinec:megatron" as serve'):
        with pytest.raises(affinec.SpecError, match="add HEAD_DIM"):
            imported(tensors, line)
    told = imported(tensors, 'import "affinec:vllm" as serve (TP = 16, HEAD_DIM = 128)')
    shown = imported(
        config_tensors(LLAMA | {"model_type": "qwen3", "head_dim": 128}), 'import "affinec:vllm" as serve (TP = 16)'
    )
    assert told.target.shapes(0)[qkv][0] == shown.target.shapes(0)[qkv][0] == (512, 4096)


def test_an_architecture_can_be_imported_with_its_own_sizes():
    for kind in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe"):
        text = f'import "affinec:{kind}"\nimport "affinec:vllm" as serve (TP = 4)'
        assert load_layout(text, {"num_hidden_layers": 1}).size == 4


def test_importing_vllm_shares_kv_heads_of_a_known_size_and_splits_those_of_a_small_model():
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 8, "intermediate_size": 8}
    qkv, line = "model.layers.0.self_attn.qkv_proj.weight", 'import "affinec:vllm" as serve (TP = 4, AT = 8)'
    known = load_layout(f'import "affinec:llama"\n{line}', sizes | {"num_key_value_heads": 2})
    assert known.shapes(0)[qkv][0] == (8 + 4 + 4, 32)
    declared = imported(config_tensors(LLAMA | sizes | {"num_key_value_heads": 8, "head_dim": 4}), line)
    assert declared.target.shapes(0)[qkv][0] == (8 + 8 + 8, 32)


def test_a_spec_can_drop_what_a_preset_does_not_know():
    tensors = config_tensors(LLAMA) | {"value_head": (DType.f32, (4,))}
    line = 'import "affinec:vllm" as serve (STRICT = 0)'
    with pytest.raises(affinec.InvalidMapError, match="value_head"):
        affinec.compile(imported(tensors, line))
    assert "value_head" not in affinec.compile(imported(tensors, f'{line}\ndrop "value_head"')).target.shapes(0)


def test_declarations_keep_every_name_and_the_order():
    rng = random.Random(0)
    words = ["a", "0", "1", "2", "3", "01", "{i}", '"', "\\", "é", ""]
    for _ in range(200):
        stems = [rng.choice(words) for _ in range(3)]
        names = [f"{stems[0]}.{i}.{stems[1]}.{j}{rng.choice(['', '.w'])}" for i in range(4) for j in range(1, 3)]
        names += [f"{stems[2]}.{i}.{j}.{k}" for i in range(2) for j in range(2) for k in range(2)]
        names += ["x" + ".".join(rng.choices(words, k=3)) for _ in range(3)]
        tensors = {name: (DType.f32, (2,) if rng.random() < 0.9 else ()) for name in names if rng.random() < 0.95}
        declared = load_layout(declare(tensors) + "layout none on mesh(rank = 1) {}").forms
        assert list(declared.items()) == list(tensors.items())
    assert declare(config_tensors(MOE)).count("\n") < 25


def test_spec_prints_a_spec_whose_params_can_be_changed(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    command("spec", tmp_path, "--from", "fsdp:dp=8", "--to", "vllm:tp=16,at=8", "--dtype", "f16")
    text = capsys.readouterr().out
    assert text == spec_text(LLAMA, Preset.parse("fsdp:dp=8"), Preset.parse("vllm:tp=16,at=8,dtype=f16"))
    spec = affinec.parse(text, {"head_dim": 64, "num_hidden_layers": 1})
    assert spec.target.shapes(0)["model.layers.0.self_attn.qkv_proj.weight"] == ((256, 4096), "float16")
    with pytest.raises(SystemExit, match="tp may be"):
        command("spec", tmp_path / "config.json", "--from", "hf", "--to", "vllm:tp=3")


def test_spec_declares_the_stored_tensors_of_any_model(tmp_path, capsys):
    save_file({f"h.{i}.w": torch.zeros(3) for i in range(12)}, tmp_path / "model.safetensors")
    command("spec", tmp_path, "--from", "hf", "--to", "fsdp:dp=2")
    assert 'for i in range(12) {\n    tensor "h.{i}.w" : f32[3]\n}' in capsys.readouterr().out


def test_spec_unpacks_the_files_for_editing(saved, tmp_path):
    arguments = ("spec", saved("qwen2")[1].folder, "--from", "hf", "--to", "vllm", "--unpack", tmp_path)
    command(*arguments)
    assert not any("affinec:" in path.read_text() for path in tmp_path.iterdir())
    modules = tmp_path / "vllm_modules.shard"
    modules.write_text(modules.read_text().replace("qkv_proj", "wqkv"))
    assert "model.layers.0.self_attn.wqkv.bias" in affinec.load(tmp_path / "spec.shard").target.shapes(0)
    with pytest.raises(SystemExit, match="exists already"):
        command(*arguments)


def test_presets_need_no_torch():
    code = f"import affinec, sys; affinec.Layout.from_preset('vllm:tp=2', {LLAMA}); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("trainers", "replicas", "at"), [(8192, 1024, 8192), (16384, 2048, 0)])
def test_a_trillion_parameters_on_16384_processes_compile(trainers, replicas, at):
    sizes = {"hidden_size": 24576, "intermediate_size": 81920, "num_hidden_layers": 140, "num_attention_heads": 192}
    spec = affinec.parse(
        f'import "affinec:llama"\nimport "affinec:fsdp" as train (DP = {trainers})\n'
        f'import "affinec:vllm" as serve (TP = 8, REPLICAS = {replicas}, AT = {at})\nreshard train -> serve',
        sizes | {"dtype": "bf16"},
    )
    program = affinec.compile(spec)
    held = sum(2 * math.prod(shape) for shape, _ in spec.target.shapes(replicas * 8 - 1).values())
    last = program.schedule(program.size - 1)
    assert program.size == 16384 and sum(tensor.numel for tensor in spec.source.tensors.values()) > 10**12
    assert last.received_bytes + last.local_copy_bytes == held and last.staging_bytes <= 256 << 20
