"""Which weights of a run's folder are read, and that the user must choose where nothing says."""

import os

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import affinec
from tests.checkpoint.imitations import save_zero
from tests.model.tiny_models import tiny

pytestmark = [pytest.mark.usefixtures("quick_disk"), pytest.mark.filterwarnings("ignore:torch.distributed is")]

IDS = torch.arange(3, 15)[None]


def assert_same_logits(folder, model):
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(loaded(IDS).logits, model.eval()(IDS).logits)


def save(run, *names):
    """Weights that hold their place among the names."""
    for number, name in enumerate(names):
        path = run / name if "." in name else run / name / "model.safetensors"
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"number": torch.tensor(number)}
        if path.suffix == ".safetensors":
            save_file(tensors, path)
        else:
            torch.save({"global_step": number, "state_dict": tensors}, path)
    return run


def number_in(path):
    affinec.load_into(path, state := {"number": torch.tensor(-1)})
    return int(state["number"])


def choices_for(path):
    with pytest.raises(affinec.FormatError) as caught:
        affinec.convert(path, path.with_name("refused"), to="hf")
    return caught.value.help.removeprefix("give one of these as the input: ").split(", ")


@pytest.mark.parametrize(("older", "newer"), [("checkpoint-100", "checkpoint-final"), ("", "checkpoint-100")])
def test_each_choice_that_a_refusal_lists_gives_its_model(tmp_path, older, newer):
    models = tiny("llama"), tiny("llama", seed=1)
    for model, name in zip(models, (older, newer), strict=True):
        model.save_pretrained(tmp_path / "run" / name)
    for model, choice in zip(models, choices_for(tmp_path / "run"), strict=True):
        affinec.convert(choice, tmp_path / "out", to="hf", force=True)
        assert_same_logits(tmp_path / "out", model)


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-9 best",
        "step-9 merged",
        "step-9 checkpoint-5",
        "step-9 final.pt",
        "step-9 model",
        "checkpoint/step-9 final",
        "model ema",
        "first second",
        "model.safetensors checkpoints/step-9",
        "pytorch_model.bin last",
        "step-9 head.safetensors",
        "model.safetensors ema.safetensors",
        "lightning_logs/version_0/checkpoints/step=1.ckpt lightning_logs/version_1/checkpoints/step=2.ckpt",
        "checkpoints/last.ckpt checkpoints/last-v1.ckpt",
        "step=9.ckpt step=9-EMA.ckpt",
        "checkpoint-9 model.safetensors",
        "model adapter",
        "step-9/actor step-9/policy",
        "model weights",
        "model.safetensors policy",
    ],
)
def test_weights_that_nothing_orders_are_listed(tmp_path, names):
    run = save(tmp_path / "run", *names.split())
    assert sorted(map(number_in, choices_for(run))) == [0, 1]


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-9 optimizer.pt checkpoint-10",
        "global_step_9/critic global_step_9/ref global_step_9/actor",
        "value_head.safetensors pytorch_model_fsdp_0",
        "value_head.safetensors pytorch_model.bin",
        "value_head.safetensors adapter_model.safetensors",
        "checkpoints/epoch=0-step=9.ckpt checkpoints/epoch=0-step=10.ckpt",
        "lightning_logs/version_3/checkpoints/epoch=0-step=0.ckpt lightning_logs/version_3/checkpoints/last.ckpt",
        "best.ckpt val_loss=0.5.ckpt",
        "last.ckpt step=0.ckpt",
    ],
)
def test_the_last_is_read_where_something_says_that_it_is(tmp_path, names):
    run = save(tmp_path / "run", *names.split())
    if (run / "value_head.safetensors").exists():
        save_file({"v_head.weight": torch.ones(1)}, run / "value_head.safetensors")
    assert number_in(run) == len(names.split()) - 1


def test_an_export_in_the_run_s_folder_is_no_rival_of_its_steps(tmp_path):
    run = save(tmp_path / "run", "step-1")
    affinec.convert(run, run / "exported", to="hf")
    assert number_in(save(run, "step-1", "step-2")) == 1


def test_two_exports_under_usual_names_are_rivals_of_each_other(tmp_path):
    for name in ("actor", "policy"):
        affinec.convert(save(tmp_path / "run", "step-1"), tmp_path / "exports" / name, to="hf")
    assert choices_for(tmp_path / "exports") == [str(tmp_path / "exports" / name) for name in ("actor", "policy")]


def test_other_weights_are_the_model_s_if_they_have_each_of_its_layers(tmp_path):
    names = [f"layers.{n}.{part}" for n in range(3) for part in ("attention", "gate", "up")]
    weights = {name: torch.ones(1, 1) for name in names} | {f"layers.{n}.norm": torch.ones(1) for n in range(3)}
    (run := tmp_path / "run").mkdir()
    save_file(weights, run / "model.safetensors")
    torch.save({name: x for name, x in weights.items() if "2" not in name or "norm" in name}, run / "draft.pt")
    affinec.convert(run, tmp_path / "out", to="hf")
    assert (tmp_path / "out" / "draft.pt").read_bytes() == (run / "draft.pt").read_bytes()
    # As a compiled model that has stacked its experts
    save_file({f"_orig_mod.{name}": weights[name] for name in names[::3]}, run / "ema.safetensors")
    assert choices_for(run) == [str(run / "model.safetensors"), str(run / "ema.safetensors")]


def test_a_tracker_orders_only_what_its_own_trainer_saved(tmp_path):
    for number, tag in enumerate(("best", "warm")):
        save_zero(tmp_path / "run" / tag, {"number": torch.tensor([float(number)])}, 2)
    (tmp_path / "run" / "latest").write_text("warm")
    assert load_file(affinec.convert(tmp_path / "run", tmp_path / "out", to="hf").files[0])["number"] == 1
    assert choices_for(save(tmp_path / "run", "final")) == [str(tmp_path / "run" / name) for name in ("warm", "final")]


@pytest.mark.parametrize(("text", "tracked"), [("9", "iter_0000009"), ("release", "release")])
def test_a_tracker_does_not_hide_a_later_step_that_has_weights(tmp_path, text, tracked):
    run = save(tmp_path / "run", tracked)
    (run / "latest_checkpointed_iteration.txt").write_text(text)
    (run / "iter_0000010").mkdir()
    (run / "iter_0000010" / "__0_0.distcp").touch()  # a save that has not finished
    assert number_in(run) == 0
    assert list(map(number_in, choices_for(save(run, tracked, "iter_0000011")))) == [0, 1]


def test_the_run_s_own_weights_are_its_result_if_the_trainer_of_its_last_step_saved_them(tmp_path):
    run = save(tmp_path / "run", "checkpoint-9", "checkpoint-10", "model.safetensors")
    for place, arguments in {"checkpoint-9": "first", "checkpoint-10": "resumed", ".": "resumed"}.items():
        (run / place / "training_args.bin").write_text(arguments)
    os.utime(run / "model.safetensors", (0, 0))  # as a copy may leave it
    assert number_in(run) == 2
    (run / "training_args.bin").write_text("first")
    assert list(map(number_in, choices_for(run))) == [2, 1]


def test_deepspeed_s_files_within_a_step_of_transformers_are_that_step(tmp_path):
    step = save(tmp_path / "renamed", "model.safetensors")
    save_zero(step / "global_step7", {"number": torch.ones(1)}, 2)
    (step / "latest").write_text("global_step7")
    assert len(choices_for(step)) == 2
    (step / "trainer_state.json").write_text("{}")
    assert number_in(step) == 0


def test_a_file_that_a_save_in_parts_left_behind_is_not_taken_for_the_model(tmp_path):
    old, new = tiny("llama"), tiny("llama", seed=1)
    old.save_pretrained(tmp_path / "old")
    new.save_pretrained(run := tmp_path / "run", max_shard_size="10KB")
    os.replace(tmp_path / "old" / "model.safetensors", run / "model.safetensors")
    for model, choice in zip((old, new), choices_for(run), strict=True):
        affinec.convert(choice, tmp_path / "out", to="hf", force=True)
        assert_same_logits(tmp_path / "out", model)


def test_a_model_that_was_saved_into_an_output_is_not_passed_over(tmp_path):
    old, new = tiny("llama"), tiny("llama", seed=1)
    old.save_pretrained(tmp_path / "old")
    affinec.convert(tmp_path / "old", run := tmp_path / "run", to="fsdp:dp=2")
    new.save_pretrained(run)
    for model, choice in zip((old, new), choices_for(run), strict=True):
        affinec.convert(choice, tmp_path / "out", to="hf", force=True)
        assert_same_logits(tmp_path / "out", model)


@pytest.mark.parametrize("models", ["model", ""], ids=["0.9", "earlier"])
def test_verl_s_megatron_weights_are_its_safetensors(tmp_path, models):
    actor, model = tmp_path / "run" / "global_step_4" / "actor", tiny("llama")
    model.save_pretrained(actor / models / "huggingface")
    (actor / models / "dist_ckpt").mkdir()  # verl makes it even if it stays empty
    for name in ("optimizer/dist_ckpt", "extra/dist_ckpt") if models else ("dist_ckpt",):
        dcp.save({"optimizer": {"exp_avg": torch.ones(1)}}, checkpoint_id=actor / name, no_dist=True)
    torch.save({"samples": 4}, actor.parent / "data.pt")
    (tmp_path / "run" / "latest_checkpointed_iteration.txt").write_text("4")
    affinec.convert(tmp_path / "run", tmp_path / "out", to="hf")
    assert_same_logits(tmp_path / "out", model)
    assert "data.pt" not in os.listdir(tmp_path / "out")


def test_a_lightning_save_that_is_a_folder_is_ordered_by_its_own_record(tmp_path):
    run = save(tmp_path / "run", "checkpoints/epoch=0-step=5.ckpt")
    dcp.save({"model": {"number": torch.tensor(1)}}, checkpoint_id=run / "checkpoints" / "last.ckpt", no_dist=True)
    for step, number in (9, 1), (2, 0):
        torch.save({"global_step": step}, run / "checkpoints" / "last.ckpt" / "meta.pt")
        assert number_in(run) == number
