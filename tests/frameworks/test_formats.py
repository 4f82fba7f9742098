"""Checkpoints that the real DeepSpeed, Megatron-Core and torchtitan write and load."""

import importlib.util
import json
import os
import subprocess
import sys
import types

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import affinec
from affinec.layouts.presets.specs import Preset
from tests.frameworks import save_deepspeed
from tests.layouts.presets import zoo

pytestmark = [pytest.mark.timeout(900), pytest.mark.filterwarnings("ignore:torch.distributed is disabled")]


def run_module(name, *arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-m", f"tests.frameworks.{name}", *arguments], env=environment, check=True)


def converted(folder, out, **options):
    affinec.convert(folder, out, to="hf", **options)
    return load_file(out / "model.safetensors")


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tied DeepSeek-V3, for its stacked experts and the buffer in its router. 3 divides few of its sizes."""
    root = tmp_path_factory.mktemp("deepspeed")
    zoo.random_model("deepseek_v3", num_hidden_layers=2, tie_word_embeddings=True).config.save_pretrained(root)
    run_module("save_deepspeed", root)
    return root


@pytest.mark.parametrize("case", save_deepspeed.CASES)
def test_zero_equals_deepspeed_s_own_merge(trained, tmp_path, case):
    merged = dict(torch.load(trained / f"{case}.pt"))
    assert {*save_deepspeed.FROZEN, "lm_head.weight", "model.layers.1.mlp.gate.e_score_correction_bias"} <= {*merged}
    assert_equal(converted(trained / case, tmp_path / "as_trained"), merged)

    del merged["lm_head.weight"]
    stem = "model.layers.1.mlp.experts"
    gate, up = merged.pop(f"{stem}.gate_up_proj").chunk(2, dim=1)
    for role, stack in {"gate": gate, "up": up, "down": merged.pop(f"{stem}.down_proj")}.items():
        merged |= {f"{stem}.{number}.{role}_proj.weight": weight for number, weight in enumerate(stack)}
    assert_equal(converted(trained / case, tmp_path / "published", config=trained / "config.json"), merged)


@pytest.mark.parametrize("case", ["stage 2, bf16", "stage 3, bf16"])
def test_zero_in_bf16_resumes_from_its_master_weights(trained, tmp_path, case):
    affinec.convert(trained / case, tmp_path / "new", "deepspeed", optimizer=True)
    merged, folders = torch.load(trained / f"{case}.pt"), list(tmp_path.glob("new/zero/*/"))
    assert len(folders) > 20 and not {folder.name for folder in folders} & {*save_deepspeed.FROZEN}
    for folder in folders:
        weight, first, second = (
            torch.load(folder / f"{role}.pt")["param"] for role in ("fp32", "exp_avg", "exp_avg_sq")
        )
        assert torch.equal(weight, merged[folder.name])
        torch.testing.assert_close(first**2, 10 * second, rtol=1e-4, atol=1e-20)  # as after Adam's first step


MEGATRON = [
    ("qwen2", "tp=2,pp=2", "stacked"),
    ("qwen2", "tp=4", "stacked"),
    ("llama", "tp=2,pp=2,vpp=2", "singleton"),
    ("qwen3", "tp=2,pp=2,first=1", "stacked"),
    ("mixtral", "tp=2,pp=2", "stacked"),
    ("mixtral", "tp=2,ep=4,etp=1", "stacked"),
    ("qwen2_moe", "tp=2,ep=2", "singleton"),
    ("deepseek_v3", "tp=2,pp=2,ep=2,etp=1", "by layer"),
    ("glm4_moe", "ep=4,mtp=1", "by layer"),
    ("gpt_oss", "pp=2,ep=2", "stacked"),
]


@pytest.fixture(scope="module")
def in_megatron(saved, tmp_path_factory):
    """The folder and the weights of each case, once Megatron has loaded our checkpoint and saved its own."""
    root, cases = tmp_path_factory.mktemp("megatron"), {}
    for number, (kind, options, form) in enumerate(MEGATRON):
        files = zoo.with_prediction_layer(saved(kind)[1]) if "mtp" in options else saved(kind)[1]
        (folder := root / str(number)).mkdir()
        (folder / "config.json").write_text(json.dumps({"num_nextn_predict_layers": 1} | files.config))
        save_file(files.weights, folder / "model.safetensors")
        affinec.convert(folder, folder / "ours", to="torch_dist" if form != "singleton" else "torch_dist_by_layer")
        preset = f"megatron:{options},te=0"
        for rank, held in zoo.reshard(files.config, {0: files.weights}, "hf", preset, zoo.forms(files.weights)).items():
            save_file(held, folder / f"shards-{rank}.safetensors")
        forms = {"stacked": form == "stacked", "singleton": form == "singleton"}
        (folder / "options.json").write_text(json.dumps(Preset.parse(preset).options | forms))
        for name in ("torch_dist", "mp_rank"):
            (folder / name / "iter_0000010").mkdir(parents=True)
            (folder / name / "latest_checkpointed_iteration.txt").write_text("10")
        cases[kind, options, form] = folder, files.weights
    run_module("save_megatron", *(folder for folder, _ in cases.values()))
    return cases


@pytest.mark.parametrize("case", MEGATRON, ids=" ".join)
def test_megatron_loads_our_torch_dist(in_megatron, case):
    assert [path.read_text() for path in in_megatron[case][0].glob("verdict-*")] == ["agrees"] * 4


@pytest.mark.parametrize("format", ["torch_dist", "mp_rank", "ours"])
@pytest.mark.parametrize("case", MEGATRON, ids=" ".join)
def test_what_megatron_saved_is_the_model_that_it_held(in_megatron, tmp_path, case, format):
    folder, weights = in_megatron[case]
    # Published files repeat these in a prediction layer, and Megatron has them once.
    repeated = ("model.layers.4.embed_tokens.weight", "model.layers.4.shared_head.head.weight")
    found = converted(folder / format, tmp_path / "out", config=folder / "config.json")
    assert_equal(*({name: x for name, x in each.items() if name not in repeated} for each in (found, weights)))


@pytest.fixture(scope="module")
def torchtitan():
    """Imports its modules. Empty ones stand in for those that bring in its trainer, which needs Triton and more."""
    root = importlib.util.find_spec("torchtitan").submodule_search_locations[0]
    packages = ["", ".models", ".models.llama3", ".models.qwen3", ".protocols"]
    with pytest.MonkeyPatch.context() as patch:
        for package in packages:
            module = types.ModuleType(f"torchtitan{package}")
            module.__path__ = [root + package.replace(".", "/")]
            patch.setitem(sys.modules, module.__name__, module)
        for name in ("config", "components.tokenizer", "protocols.train_spec", "models.moe.kernels"):
            patch.setitem(sys.modules, f"torchtitan.{name}", module := types.ModuleType(f"torchtitan.{name}"))
            for unused in ("JobConfig", "BaseTokenizer", "BaseModelArgs", "ModelProtocol", "generate_permute_indices"):
                setattr(module, unused, type(unused, (), {}))
        yield lambda name: importlib.import_module(f"torchtitan.{name}")


def titan_model(torchtitan, kind, hf):
    """The model, and its adapter to Hugging Face's names."""
    sizes = {"dim": hf["hidden_size"], "n_layers": hf["num_hidden_layers"], "vocab_size": hf["vocab_size"]}
    sizes |= {"n_heads": hf["num_attention_heads"], "n_kv_heads": hf["num_key_value_heads"], "max_seq_len": 32}
    sizes |= {"norm_eps": hf["rms_norm_eps"], "rope_theta": hf["rope_parameters"]["rope_theta"]}
    family = "llama3" if kind == "llama" else "qwen3"
    arguments, model, adapter = (
        torchtitan(f"models.{family}.model.{x}") for x in ("args", "model", "state_dict_adapter")
    )
    if kind == "llama":
        arguments = arguments.TransformerModelArgs(**sizes, multiple_of=hf["intermediate_size"])
        return model.Transformer(arguments), adapter.Llama3StateDictAdapter(arguments, None)
    arguments = arguments.Qwen3ModelArgs(**sizes, head_dim=hf["head_dim"], hidden_dim=hf["intermediate_size"])
    if kind == "qwen3_moe":
        arguments.moe_enabled, arguments.moe_inter_dim = True, hf["moe_intermediate_size"]
        arguments.moe_args.num_experts, arguments.moe_args.num_shared_experts = 6, 0
    return model.Qwen3Model(arguments), adapter.Qwen3StateDictAdapter(arguments, None)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": False, "mlp_bias": False, "intermediate_size": 107}),
        ("qwen3", {}),
        ("qwen3_moe", {"mlp_only_layers": []}),
    ],
)
def test_torchtitan_loads_ours_and_its_own_equals_its_export(torchtitan, tmp_path, kind, changes):
    zoo.random_model(kind, **changes).save_pretrained(tmp_path / "hf")
    files = zoo.read_saved(tmp_path / "hf")
    model, adapter = titan_model(torchtitan, kind, files.config)
    affinec.convert(tmp_path / "hf", tmp_path / "ours", to="torchtitan")
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path / "ours")
    exported = adapter.to_hf(state)
    if files.config["tie_word_embeddings"]:
        assert_equal(exported.pop("lm_head.weight"), files.weights["model.embed_tokens.weight"])
    assert_equal(exported, files.weights)

    training = {"optimizer": {"state.norm.weight.exp_avg": torch.ones(3)}, "train_state": {"step": torch.tensor(5)}}
    dcp.save(state | training, checkpoint_id=tmp_path / "outputs" / "checkpoint" / "step-5")
    assert_equal(converted(tmp_path / "outputs", tmp_path / "out", config=tmp_path / "hf"), exported)
