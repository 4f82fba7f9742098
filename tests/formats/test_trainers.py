"""The runs that today's trainers wrote, in tests/fixtures/trainers/, against the logits of their own models."""

import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import affinec
from affinec.errors import FormatError
from tests.trainers import CONFIGS, FIXTURES, TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

TORCH_DIST, MP_RANK, TITAN = "megatron-0.21-torch_dist", "megatron-0.21-mp_rank", "torchtitan-0.4-qwen3_moe"


def assert_computes_as(model, run):
    expected = torch.from_numpy(np.load(FIXTURES / run / "logits.npy"))
    torch.testing.assert_close(model.eval()(TOKENS[None]).logits[0], expected, rtol=0, atol=1e-4)


def assert_converts(folder, out, run, **options):
    affinec.convert(folder, out, to="hf", config=CONFIGS[run], **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(out, experts_implementation="eager")
    assert_computes_as(model, run)


@pytest.mark.parametrize("run", CONFIGS)
def test_a_run_converts_to_a_model_with_the_trainer_s_logits(tmp_path, run):
    assert_converts(FIXTURES / run, tmp_path / "out", run)


def test_load_into_moves_interleaved_pairs_too():
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**CONFIGS[TORCH_DIST]))
    affinec.load_into(FIXTURES / TORCH_DIST, model)
    assert_computes_as(model, TORCH_DIST)


@pytest.mark.parametrize("run", [TORCH_DIST, MP_RANK])
def test_megatron_s_arguments_alone_are_held_against_the_config(tmp_path, run):
    shutil.copytree(FIXTURES / run, tmp_path / "run", ignore=shutil.ignore_patterns("*.yaml"))
    assert_converts(tmp_path / "run", tmp_path / "out", run)
    with pytest.raises(FormatError, match=r"`rope_theta` is \d+ in the run \(by `rotary_base`\), and 77 in the config"):
        affinec.convert(tmp_path / "run", tmp_path / "other", to="hf", config=CONFIGS[run] | {"rope_theta": 77})


def test_megatron_s_run_config_alone_is_held_against_the_config(tmp_path):
    """Beside a checkpoint with no arguments, as Megatron-Bridge keeps it."""
    config = CONFIGS[TORCH_DIST]
    affinec.convert(FIXTURES / TORCH_DIST, tmp_path / "run", to="torch_dist:interleaved=4,vocab=32", config=config)
    assert_converts(tmp_path / "run", tmp_path / "by_our_own_record", TORCH_DIST)
    torch.save({}, tmp_path / "run" / "common.pt")
    text = (FIXTURES / TORCH_DIST / "iter_0000005" / "run_config.yaml").read_text()
    (tmp_path / "run" / "run_config.yaml").write_text(text.replace("vocab_size: 32", "vocab_size: 30"))
    assert_converts(tmp_path / "run", tmp_path / "out", TORCH_DIST)
    changes = {"hidden_act": "gelu", "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 2}
    with pytest.raises(FormatError) as refusal:
        affinec.convert(tmp_path / "run", tmp_path / "other", to="hf", config=config | changes)
    assert all(f"`{key}` is " in str(refusal.value) for key in changes)


def test_our_torch_dist_records_its_version_and_which_rows_are_no_padding(tmp_path):
    config, run = CONFIGS[MP_RANK], tmp_path / "run"
    affinec.convert(FIXTURES / MP_RANK, run, to="torch_dist:vocab=50", config=config)
    assert torch.load(run / "common.pt")["checkpoint_version"] == 3.0  # with none, Megatron-LM reorders q, k and v
    assert_converts(run, tmp_path / "out", MP_RANK)
    size = config["vocab_size"]
    with pytest.raises(FormatError, match=f"a vocabulary of {size} .* `vocab_size` is {size - 1}"):
        affinec.convert(run, tmp_path / "cut", to="hf", config=config | {"vocab_size": size - 1})


def test_a_megatron_target_must_say_whether_it_interleaves_as_the_run_did(tmp_path):
    with pytest.raises(FormatError, match=r"add interleaved=4 .* or interleaved=0"):
        affinec.convert(FIXTURES / TORCH_DIST, tmp_path / "out", to="torch_dist", config=CONFIGS[TORCH_DIST])
    affinec.convert(
        FIXTURES / TORCH_DIST, tmp_path / "out", to="megatron:tp=2,interleaved=4", config=CONFIGS[TORCH_DIST]
    )
    assert_converts(tmp_path / "out", tmp_path / "back", TORCH_DIST)


def test_a_run_s_settings_do_not_stay_with_weights_that_they_no_longer_describe(tmp_path):
    step = shutil.copytree(FIXTURES / TORCH_DIST / "iter_0000005", tmp_path / "step")
    (step / "config.json").write_text(json.dumps(CONFIGS[TORCH_DIST]))
    for out in (tmp_path / "new", shutil.copytree(step, tmp_path / "replaced")):
        affinec.convert(step, out, to="torch_dist:interleaved=0", force=True)
        assert_converts(out, tmp_path / f"{out.name}_again", TORCH_DIST)


def entries(folder):
    described = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size) for name, each in described.items() if hasattr(each, "size")}
    dcp.load(state, checkpoint_id=folder)
    return {name: value for name, value in state.items() if not name.startswith(("optimizer", "train_state"))}


@pytest.mark.parametrize("release", [3, 4])
def test_torchtitan_s_entries_are_written_as_it_does_with_a_learnt_bias(tmp_path, release):
    run = f"torchtitan-0.{release}-qwen3_moe"
    state = entries(FIXTURES / run / "checkpoint" / "step-5")
    biases = {name: torch.randn(3) for name in state if "expert_bias" in name}
    dcp.save(state | biases, checkpoint_id=tmp_path / "run")
    affinec.convert(tmp_path / "run", tmp_path / "out", to=f"torchtitan:release={release}", config=CONFIGS[run])
    assert len(biases) == 2
    torch.testing.assert_close(entries(tmp_path / "out"), state | biases, rtol=0, atol=0)


def test_a_learnt_bias_is_left_behind_only_on_request(tmp_path):
    state = entries(FIXTURES / TITAN / "checkpoint" / "step-5")
    state["layers.1.feed_forward.expert_bias_E"][2] = 0.5
    dcp.save(state, checkpoint_id=tmp_path / "run")
    config = transformers.AutoConfig.for_model(**CONFIGS[TITAN])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    refusal = r"(?s)no place for `layers.1.feed_forward.expert_bias_E`.*ignore=.*\*\.expert_bias_E"
    with pytest.raises(FormatError, match=refusal):
        affinec.convert(tmp_path / "run", tmp_path / "out", to="hf", config=config)
    with pytest.raises(FormatError, match=refusal):
        affinec.load_into(tmp_path / "run", model)
    assert_converts(tmp_path / "run", tmp_path / "out", TITAN, ignore="*.expert_bias_E")
    affinec.load_into(tmp_path / "run", model, ignore="*.expert_bias_E")
    assert_computes_as(model, TITAN)


def test_verl_s_record_of_its_megatron_config_is_held_against_the_config(tmp_path):
    config = CONFIGS["verl-0.9-megatron"] | {"rms_norm_eps": 1e-6}
    with pytest.raises(FormatError, match=r"transformer_config\.json are not .*\n.*`rms_norm_eps` is 0\.001"):
        affinec.convert(FIXTURES / "verl-0.9-megatron", tmp_path / "out", to="hf", config=config)


def test_verl_s_files_must_have_the_names_of_their_ranks(tmp_path):
    actor = shutil.copytree(FIXTURES / "verl-0.9" / "global_step_5" / "actor", tmp_path / "actor")
    shutil.copy(actor / "model_world_size_2_rank_0.pt", actor / "model_world_size_2_rank_1.pt")
    with pytest.raises(FormatError, match="saved as the file of rank 0, and has the name of rank 1"):
        affinec.convert(actor, tmp_path / "out", to="hf")
