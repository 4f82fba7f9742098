"""An output has all that lay beside the model, in every format and after a conversion onward."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import affinec
from tests.checkpoint.models import LLAMA, assert_equal, config_in, hf_folder, reloaded, weights_of
from tests.checkpoint.support import snapshot
from tests.model.tiny_models import tiny

pytestmark = [pytest.mark.usefixtures("quick_disk"), pytest.mark.filterwarnings("ignore:torch.distributed is")]

TARGETS = ["hf", "vllm:tp=2", "dcp", "torch_dist"]
LORA = {"base_model.model.lm_head.lora_A.weight": torch.ones(2, 8)}


def through(to, source, **keywords):
    """The output of `source` as `to`, converted onward for `from_pretrained`."""
    affinec.convert(source, middle := source.with_name("middle"), to=to, force=True, **keywords)
    affinec.convert(middle, out := source.with_name("out"), to="hf", force=True)
    return out


def adapter_in(folder, value=1):
    hf_folder(folder, None, {name: value * t for name, t in LORA.items()}, "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text("{}")
    return folder


def add_side_weights(folder, value=1, with_adapter=True):
    before = snapshot(folder)
    save_file({"v_head.weight": torch.full((8,), value)}, folder / "value_head.safetensors")
    save_file({"mtp.fc.weight": torch.full((8,), value)}, folder / "model.mtp.safetensors")
    torch.save({"model.norm.weight": torch.full((8,), value)}, folder / "mm_projector.bin")
    torch.save(torch.nn.Linear(1, 1), folder / "pickled_module.pt")
    hf_folder(folder / "vocoder", {"rate": value}, {"w": torch.ones(1)})
    if with_adapter:
        adapter_in(folder / "second", value)
    return dict(snapshot(folder).items() - before.items())


@pytest.mark.parametrize("to", TARGETS)
def test_side_weights_arrive_and_replace_those_of_an_earlier_output(tmp_path, to):
    source = hf_folder(tmp_path / "in", LLAMA, weights_of(LLAMA))
    torch.save(weights_of(LLAMA), source / "pytorch_model.bin")
    torch.save({"state": {0: {"exp_avg": torch.ones(1)}}}, source / "adam.pt")
    for name in ("optimizer.pt", "rng_state_0.pth", "training_args.bin", "consolidated.safetensors"):
        (source / name).write_text(name)
    hf_folder(source / "merged", LLAMA, weights_of(LLAMA, seed=1))
    names = add_side_weights(source, with_adapter=to == "hf").keys()
    for value in (1, 2):
        add_side_weights(source, value, with_adapter=to == "hf")
        found = snapshot(out := through(to, source))
        assert {name: found.pop(name) for name in names} == {name: snapshot(source)[name] for name in names}
        assert found.keys() - {"model.safetensors.index.json"} == {"affinec.json", "config.json", "model.safetensors"}
        assert_equal(reloaded(out), weights_of(LLAMA))


def test_side_weights_of_a_step_arrive_and_those_of_the_base_model_do_not(tmp_path):
    step, base = tmp_path / "run" / "checkpoint-5", hf_folder(tmp_path / "base", LLAMA, weights_of(LLAMA, seed=1))
    dcp.save({"model": weights_of(LLAMA)}, checkpoint_id=step / "pytorch_model_fsdp_0", no_dist=True)
    for folder, name in (step, "value_head"), (base, "base_head"), (step.parent, "dataset"):
        torch.save({name: torch.ones(1)}, folder / f"{name}.pt")
    affinec.convert(step.parent, tmp_path / "out", to="hf", config=base)
    assert [path.name for path in (tmp_path / "out").glob("*.pt")] == ["value_head.pt"]


@pytest.mark.parametrize("to", ["hf", "fsdp:dp=2", "dcp"])
@pytest.mark.parametrize("limit", ["10KB", "1GB"])
def test_an_index_keeps_side_weights_from_a_server_just_if_it_did_in_the_input(tmp_path, to, limit):
    for name, size in ("parts", "10KB"), ("whole", "1GB"):
        tiny("llama").save_pretrained(tmp_path / name, max_shard_size=size)
        save_file({"v_head.weight": torch.ones(1)}, tmp_path / name / "value_head.safetensors")
        affinec.convert(tmp_path / name, tmp_path / "middle", to=to, force=True, max_file_size=limit)
        affinec.convert(tmp_path / "middle", tmp_path / "out", to="hf", force=True, max_file_size=limit)
        assert (tmp_path / "out" / "model.safetensors.index.json").exists() == (name == "parts")
        assert_equal(reloaded(tmp_path / "out"), reloaded(tmp_path / name))


def test_side_weights_are_fetched_from_the_hub(tmp_path, monkeypatch):
    (hub := tmp_path / "hub").mkdir()
    torch.save(weights_of(LLAMA), hub / "pytorch_model.bin")
    wanted = add_side_weights(hub)

    def snapshot_download(model, revision, allow_patterns, **_):
        for name in allow_patterns:
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub / name, tmp_path / "cache" / name)
        return tmp_path / "cache"

    files = SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name, data in snapshot(hub).items() if data])
    library = SimpleNamespace(model_info=lambda *_, **__: files, snapshot_download=snapshot_download)
    monkeypatch.setitem(sys.modules, "huggingface_hub", library)
    affinec.convert("hf://owner/name", tmp_path / "out", to="hf")
    assert wanted.items() <= snapshot(tmp_path / "out").items()
    assert_equal(load_file(tmp_path / "out" / "model.safetensors"), weights_of(LLAMA))


@pytest.mark.parametrize("to", ["hf", "fsdp:dp=2", "dcp"])
@pytest.mark.parametrize(
    ("name", "config", "written"),
    [
        ("pytorch_lora_weights", None, "pytorch_lora_weights"),
        ("diffusion_pytorch_model.fp16", {"_diffusers_version": "0.44.0"}, "diffusion_pytorch_model"),
        ("weights", {"n_mels": 80}, "weights"),
        ("weights", None, "model"),
    ],
)
def test_a_file_keeps_its_metadata_and_the_name_that_its_loader_reads(tmp_path, to, name, config, written):
    source, metadata = hf_folder(tmp_path / "in", config, {}, f"{name}.safetensors"), {"alpha": '{"é": 64}'}
    save_file(LORA, source / f"{name}.safetensors", metadata)
    for _ in range(2):
        out = through(to, source, dtype="bf16")
        assert set(os.listdir(out)) - {"config.json"} == {"affinec.json", f"{written}.safetensors"}
        with safe_open(out / f"{written}.safetensors", "pt") as file:
            assert {k: v for k, v in file.metadata().items() if "affinec" not in k} == metadata | {"format": "pt"}


@pytest.mark.parametrize(
    ("name", "settings", "written"),
    [
        ("diffusion_pytorch_model.bin", "config.json", "diffusion_pytorch_model"),
        ("diffusion_pytorch_model.fp16-00001-of-00001.safetensors", "config.json", "diffusion_pytorch_model"),
        ("consolidated.safetensors", "params.json", "consolidated"),
    ],
)
def test_another_library_s_folder_comes_back_as_it_reads_it(tmp_path, name, settings, written):
    (source := tmp_path / "in").mkdir()
    (torch.save if name.endswith(".bin") else save_file)(LORA, source / name)
    (source / settings).write_text('{"size": 1}')
    if "fp16" in name:
        index = {"weight_map": dict.fromkeys(LORA, name)}
        (source / f"{written}.safetensors.index.fp16.json").write_text(json.dumps(index))
    out = through("dcp", source)
    assert set(os.listdir(out)) == {"affinec.json", settings, f"{written}.safetensors"}
    assert_equal(load_file(out / f"{written}.safetensors"), LORA)


def test_metadata_that_differs_among_the_parts_is_said_to_be_left_out(tmp_path, capsys):
    (source := tmp_path / "in").mkdir()
    for name in "ab":
        save_file({name: torch.ones(1)}, source / f"{name}.safetensors", {"part": name, "alpha": "4", name: "own"})
    index = {"weight_map": {name: f"{name}.safetensors" for name in "ab"}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    with safe_open(affinec.convert(source, tmp_path / "out", to="hf").files[0], "pt") as file:
        assert {key for key in file.metadata() if "affinec" not in key} == {"format", "alpha", "a", "b"}
    assert "differ from file to file: `part`" in capsys.readouterr().err


def save_tokenizer(folder, eos, template):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=eos, chat_template=template).save_pretrained(
        folder
    )


def tokenizer_in(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.eos_token, len(tokenizer), tokenizer.chat_template


@pytest.fixture
def base(tmp_path):
    save_tokenizer(base := hf_folder(tmp_path / "base", LLAMA, weights_of(LLAMA, seed=1)), "<base>", "base")
    (base / "special_tokens_map.json").write_text('{"eos_token": "<base>"}')
    (base / "generation_config.json").write_text('{"eos_token_id": 2}')
    return base


@pytest.mark.parametrize(
    ("to", "weights", "place"),
    [
        ("hf", "step-5", "step-5"),
        ("vllm:tp=2", "step-5/pytorch_model_fsdp_0", "step-5"),
        ("dcp", "step-5/policy/weights", "step-5/policy/tokenizer"),
        ("torch_dist", "step-5/actor", "step-5/actor/huggingface"),
        ("hf", "step-5", "."),
    ],
)
def test_the_run_s_tokenizer_comes_before_the_base_model_s(tmp_path, base, to, weights, place):
    source = tmp_path / "run"
    dcp.save({"model": weights_of(LLAMA)}, checkpoint_id=source / weights, no_dist=True)
    assert tokenizer_in(through(to, source, config=base)) == ("<base>", 3, "base")
    save_tokenizer(source / place, "<end>", "tuned")
    (source / place / "generation_config.json").write_text('{"eos_token_id": 7}')
    for config in (base, base / "config.json"):
        assert tokenizer_in(out := through(to, source, config=config)) == ("<end>", 3, "tuned")
        assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == 7


def test_a_template_and_a_tokenizer_are_each_taken_whole(tmp_path, base):
    source = hf_folder(tmp_path / "in", None, weights_of(LLAMA))
    (source / "chat_template.jinja").write_text("tuned")
    assert tokenizer_in(through("hf", source, config=base)) == ("<base>", 3, "tuned")
    (source / "chat_template.jinja").unlink()
    save_tokenizer(source, "<end>", None)
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "within"}))
    assert tokenizer_in(through("hf", source, config=base)) == ("<end>", 3, "within")


def test_force_keeps_a_config_and_a_tokenizer_that_are_not_replaced(base):
    affinec.convert(hf_folder(base.with_name("in"), None, weights_of(LLAMA)), base, to="hf", force=True)
    assert_equal(reloaded(base), weights_of(LLAMA))
    assert tokenizer_in(base) == ("<base>", 3, "base")


def test_force_sets_aside_what_a_loader_would_mix_into_the_new_files(base):
    save_tokenizer(source := hf_folder(base.with_name("in"), None, weights_of(LLAMA)), "<end>", None)
    adapter_in(base)
    for _ in range(2):
        affinec.convert(source, base, to="hf", force=True)
        assert tokenizer_in(base) == ("<end>", 3, None)
        aside = {path.stem for path in base.glob("*.old")}
        assert aside == {"chat_template.jinja", "special_tokens_map.json", "adapter_config.json"}


@pytest.mark.parametrize("place", ["", "lora_adapter"])
def test_an_adapter_that_would_have_no_effect_is_merged_unless_the_base_model_is_wanted(tmp_path, place):
    source, weights = hf_folder(tmp_path / "in", LLAMA, weights_of(LLAMA)), weights_of(LLAMA)
    name = "model.layers.0.mlp.up_proj.weight"
    rows, columns = weights[name].shape
    a, b = torch.arange(2.0 * columns).view(2, -1), torch.arange(2.0 * rows).view(-1, 2)
    factors = {f"base_model.model.{name[:-7]}.lora_{side}.weight": each for side, each in (("A", a), ("B", b))}
    hf_folder(source / place, None, factors, "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 2, "lora_alpha": 0.5, "target_modules": ["layers.0.mlp.up_proj"]}
    (source / place / "adapter_config.json").write_text(json.dumps(settings))
    merged = weights | {name: (weights[name].double() + (b @ a).double() / 4).to(weights[name].dtype)}
    for to in TARGETS:
        assert bool(list(through(to, source).rglob("adapter*"))) == (to == "hf")
        assert_equal(load_file(tmp_path / "out" / "model.safetensors"), weights if to == "hf" else merged)
        for name in ("middle", "out"):
            shutil.rmtree(tmp_path / name)
        assert not list(through(to, source, base_only=True).rglob("adapter*"))
        assert_equal(reloaded(tmp_path / "out"), weights)
    for keywords in {}, {"preset": "hf"}:
        affinec.load_into(source, state := weights_of(LLAMA, seed=1), **keywords)
        assert_equal(state, merged)
        affinec.load_into(source, state, base_only=True, **keywords)
        assert_equal(state, weights)
    if place:  # under any other name, the user must say
        folder = (source / place).rename(source / "lora")
        with pytest.raises(affinec.FormatError, match=r"adapter='.*/lora'.* base_only=True"):
            through("vllm", source)
        with pytest.raises(affinec.FormatError, match=r"adapter='.*/lora'.* base_only=True"):
            affinec.load_into(source, state)
        assert_equal(reloaded(through("vllm", source, base_only=True)), weights)
        affinec.load_into(source, state, adapter=folder)
        assert_equal(state, merged)


def test_a_prefix_does_not_leave_an_adapter_under_names_that_fit_no_model(tmp_path):
    with pytest.raises(affinec.FormatError, match="by which PEFT finds"):
        through("hf", adapter_in(tmp_path / "adapter"), prefix="base_model.model.")
    source = hf_folder(tmp_path / "in", LLAMA, {f"lm.{name}": tensor for name, tensor in weights_of(LLAMA).items()})
    adapter_in(source / "second")
    with pytest.raises(affinec.FormatError, match=r"(?s)in/second.*base_only=True"):
        through("hf", source, prefix="lm.")
    assert_equal(reloaded(through("hf", source, prefix="lm.", base_only=True)), weights_of(LLAMA))


def test_modules_and_their_patterns_in_a_config_follow_the_tensors_new_names(tmp_path):
    tensors = {f"lm.{name}": torch.ones(2, 2) for name in ("model.layers.0.up.weight_packed", "lm_head.weight")}
    entries = {
        "lm.lm_head": "lm_head",
        r"re:lm\.model\.layers\.\d+\.up$": r"re:model.layers\.\d+\.up$",
        "re:lm.*head": "re:.*head",
        "lm.model.layers.0*": "model.layers.0*",
        "re:.*gate$": "re:.*gate$",
        "vision.lm": "vision.lm",
    }
    source = hf_folder(tmp_path / "in", {"quantization_config": {"ignore": list(entries)}}, tensors)
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"exclude_modules": list(entries)}}))
    assert config_in(through("hf", source)) == config_in(source)
    assert config_in(out := through("hf", source, prefix="lm."))["quantization_config"]["ignore"] == [*entries.values()]
    assert json.loads((out / "hf_quant_config.json").read_text())["quantization"]["exclude_modules"] == [
        *entries.values()
    ]
