"""A trainer's state in the files of DeepSpeed, verl and Megatron. tests/frameworks/ has those trainers themselves."""

import argparse
import collections
import copy
import shutil

import numpy as np
import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict

import affinec
from affinec import AffinecError, FormatError
from affinec.formats.registry import open_checkpoint
from tests.checkpoint.imitations import save_zero
from tests.checkpoint.models import assert_equal, dcp_folder
from tests.checkpoint.saved_runs import OPTIMIZERS, assert_same_run, saved_run
from tests.checkpoint.training import CONFIGS, new_model, train, two_groups

pytestmark = pytest.mark.usefixtures("quick_disk")


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return folder, saved_run(folder, "moe")


@pytest.mark.parametrize("to", ["deepspeed", "verl:dp=4", "verl"])
def test_a_trainers_files_are_read_back_whole(tmp_path, experts, to):
    """With 4 ranks, one has no row of the 3 experts."""
    affinec.convert(experts[0], tmp_path / "new", to, optimizer=True)
    model = new_model("moe", blank=True)
    progress = affinec.load_into(tmp_path / "new", model, optimizer=(optimizer := two_groups(model)))
    assert_same_run((model, optimizer), experts[1])
    assert (progress.iteration, progress.scheduler["last_epoch"]) == (2, 2)


@pytest.mark.parametrize(("old", "new"), [("verl:dp=3", "verl:dp=2"), ("deepspeed", "deepspeed")])
def test_force_leaves_nothing_of_the_earlier_run(tmp_path, experts, old, new):
    saved_run(tmp_path / "run")
    affinec.convert(experts[0], tmp_path / "out", old, optimizer=True)
    for name in ("out", "fresh"):
        affinec.convert(tmp_path / "run", tmp_path / name, new, optimizer=True, force=True)
    out, fresh = (
        {p.relative_to(f): p.read_bytes() for p in f.rglob("*") if p.is_file()}
        for f in (tmp_path / "out", tmp_path / "fresh")
    )
    assert out == fresh


def test_a_later_step_in_a_universal_checkpoint_is_neither_deleted_nor_passed_over(tmp_path, experts):
    affinec.convert(experts[0], tmp_path / "out", "deepspeed", optimizer=True)
    (tmp_path / "out/latest").unlink()
    save_zero(tmp_path / "out/latest", {"w": torch.ones(4)}, stage=2)
    with pytest.raises(AffinecError, match=r"has folders of its own.*`latest`"):
        affinec.convert(experts[0], tmp_path / "out", "deepspeed", optimizer=True, force=True)
    with pytest.raises(FormatError, match="may be newer") as error:
        open_checkpoint(tmp_path / "out")
    assert error.value.help == f"give one of these as the input: {tmp_path / 'out/latest'}"


def test_force_keeps_a_folder_of_the_user_s_that_is_called_zero(tmp_path, experts):
    (notes := tmp_path / "out/zero/notes.txt").parent.mkdir(parents=True)
    notes.write_text("mine")
    affinec.convert(experts[0], tmp_path / "out", "deepspeed", optimizer=True, force=True)
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    ("config", "is_coupled"),
    [
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, True),
        ({"optimizer": {"type": "AdamW", "params": {"adam_w_mode": False}}}, False),
        ("ds_config.json", False),
    ],
)
def test_deepspeed_s_config_says_how_weights_decay(tmp_path, experts, config, is_coupled):
    affinec.convert(experts[0], tmp_path / "run", "deepspeed", optimizer=True)
    path = tmp_path / "run/mp_rank_00_model_states.pt"
    torch.save(torch.load(path) | {"ds_config": config}, path)
    assert open_checkpoint(tmp_path / "run").read_state().groups[0]["decoupled_weight_decay"] != is_coupled


def test_a_universal_checkpoint_is_not_read_from_one_file_and_its_other_data_is_named(tmp_path, experts, capsys):
    affinec.convert(experts[0], tmp_path / "run", "deepspeed", optimizer=True)
    path = tmp_path / "run/mp_rank_00_model_states.pt"
    torch.save(torch.load(path) | {"epoch": 4, "module": {"buffer": torch.ones(2)}}, path)
    with pytest.raises(FormatError, match="is one file of a DeepSpeed checkpoint, and lacks `model"):
        affinec.convert(path, tmp_path / "new", "hf")
    affinec.load_into(tmp_path / "run", model := new_model("moe"), optimizer=two_groups(model), ignore=["buffer"])
    assert "`epoch`; `load_into` has no place" in capsys.readouterr().err


def test_zero_needs_one_step_count(tmp_path, experts):
    weights, state = copy.deepcopy(get_state_dict(*experts[1]))
    state["state"]["model.norm.weight"]["step"] += 1
    dcp_folder(tmp_path / "run", CONFIGS["moe"], {"model": weights, "optim": state})
    with pytest.raises(FormatError, match=r"`model\.norm\.weight` has group 1, step 3"):
        affinec.convert(tmp_path / "run", tmp_path / "new", "deepspeed", optimizer=True)


def test_a_universal_step_beside_zeros_own_does_not_hide_it(tmp_path, experts):
    save_zero(tmp_path / "global_step2", {"w": torch.ones(4)}, stage=2)
    affinec.convert(experts[0], tmp_path / "global_step2_universal", "deepspeed", optimizer=True)
    (tmp_path / "latest_universal").write_text("global_step2_universal")
    assert open_checkpoint(tmp_path).path.name == "global_step2_universal"
    (tmp_path / "latest").write_text("global_step2")
    assert open_checkpoint(tmp_path).path.name == "global_step2"


def test_verl_needs_the_order_of_the_parameters(tmp_path, experts):
    shutil.copytree(experts[0], tmp_path / "run", ignore=shutil.ignore_patterns("config.json"))
    with pytest.raises(FormatError, match="goes by the order of the parameters"):
        affinec.convert(tmp_path / "run", tmp_path / "new", "verl:dp=2", optimizer=True)


@pytest.mark.parametrize(
    ("groups_of", "message"),
    [
        (
            lambda each: [each[::-1]],
            r"position 0 of group 0 is \[16\], where the model has `model.embed_tokens.weight`",
        ),
        (lambda each: [each[:10], each[10:]], "the shapes do not show which 10 of the parameters group 0 has"),
        (lambda each: [each[:1] + each[2:]], "the shapes do not show which 19"),
    ],
)
def test_positions_that_the_shapes_do_not_prove_are_refused(tmp_path, groups_of, message):
    model = new_model("tied")
    optimizer = torch.optim.AdamW([{"params": group} for group in groups_of(list(model.parameters()))])
    train(model, optimizer, [0])
    torch.save(model.state_dict(), tmp_path / "model_world_size_1_rank_0.pt")
    torch.save(optimizer.state_dict(), tmp_path / "optim_world_size_1_rank_0.pt")
    with pytest.raises(FormatError, match=message):
        affinec.convert(tmp_path, tmp_path / "new", "dcp", optimizer=True)


def test_a_scheduler_travels_as_plain_data(tmp_path, capsys):
    model = new_model("tied")
    train(model, optimizer := torch.optim.AdamW(model.parameters(), np.float64(0.5)), [0])
    scheduler = {"milestones": collections.Counter([3]), "last_epoch": torch.tensor(1), "shape": argparse.Namespace()}
    (step := tmp_path / "global_step_9" / "actor").mkdir(parents=True)
    for kind, value in (
        ("model", model.state_dict()),
        ("optim", optimizer.state_dict()),
        ("extra_state", {"lr_scheduler": scheduler}),
    ):
        torch.save(value, step / f"{kind}_world_size_1_rank_0.pt")
    affinec.convert(step, tmp_path / "new", "dcp", optimizer=True)
    affinec.load_into(step, model, optimizer=optimizer)
    notes = capsys.readouterr().err
    assert notes.count("the scheduler's `shape`; it is not plain data") == notes.count("each rank's RNG") == 2
    state = open_checkpoint(tmp_path / "new").read_state()
    assert (state.scheduler, state.iteration, state.groups[0]["lr"]) == (
        {"milestones": {3: 1}, "last_epoch": 1},
        9,
        0.5,
    )


def test_ranks_of_two_steps_are_refused(tmp_path, experts):
    weights, state = copy.deepcopy(get_state_dict(*experts[1]))
    for each in state["state"].values():
        each["step"] += 1
    later = dcp_folder(tmp_path / "run", CONFIGS["moe"], {"model": weights, "optim": state})
    for run_folder, name in ((experts[0], "mixed"), (later, "later")):
        affinec.convert(run_folder, tmp_path / name, "verl:dp=2", optimizer=True)
    shutil.copy(tmp_path / "later" / "optim_world_size_2_rank_1.pt", tmp_path / "mixed")
    with pytest.raises(FormatError, match=r"the ranks disagree .* step 2, .* step 3"):
        affinec.convert(tmp_path / "mixed", tmp_path / "new", "dcp", optimizer=True)


def test_the_adam_of_deepspeed_and_apex_becomes_adamw(tmp_path, experts):
    """It has none of torch's switches, and counts its steps in the groups."""
    weights, state = copy.deepcopy(get_state_dict(*experts[1]))
    own = ("params", "lr", "initial_lr", "betas", "eps", "weight_decay")
    state["param_groups"] = [{key: each[key] for key in own} | {"step": 2} for each in state["param_groups"]]
    for each in state["state"].values():
        del each["step"]
    dcp_folder(tmp_path / "run", CONFIGS["moe"], {"model": weights, "optim": state})
    affinec.convert(tmp_path / "run", tmp_path / "zero", "deepspeed", optimizer=True)
    assert repr(torch.load(tmp_path / "zero/zero/lm_head.weight/step.pt")) == "2"
    model = new_model("moe", blank=True)
    affinec.load_into(tmp_path / "zero", model, optimizer=(optimizer := two_groups(model, torch.optim.Adam)))
    assert_same_run((model, optimizer), experts[1])


def test_published_files_become_verls_shards_in_memory(tmp_path, experts):
    """They open with no process group, as verl's merger opens them."""
    affinec.convert(experts[0], tmp_path / "hf", "hf")
    affinec.convert(tmp_path / "hf", tmp_path / "new", "verl:dp=2")
    ranks = [torch.load(tmp_path / f"new/model_world_size_2_rank_{rank}.pt", weights_only=False) for rank in range(2)]
    whole = {name: torch.cat([each[name].to_local() for each in ranks]) for name in ranks[0]}
    assert_equal(whole, dict(experts[1][0].state_dict()))
    assert (tmp_path / "new/huggingface/config.json").is_file()


def test_frozen_parameters(tmp_path, capsys):
    """verl's optimizer has a position for each, and DeepSpeed's loader skips them."""
    saved_run(tmp_path / "run", "tied", lambda model: torch.optim.AdamW(model.model.layers.parameters()))
    for name, to in (("verl", "verl:dp=2"), ("zero", "deepspeed")):
        affinec.convert(tmp_path / "run", tmp_path / name, to, optimizer=True)
    saved = torch.load(tmp_path / "verl/optim_world_size_2_rank_0.pt", weights_only=False)
    assert saved["param_groups"][0]["param_names"] == [name for name, _ in new_model("tied").named_parameters()]
    assert list(saved["state"]) == list(range(1, 19))
    assert "any frozen parameter among `model.embed_tokens.weight`, `model.norm.weight`" in capsys.readouterr().err


@pytest.mark.parametrize(("kind", "to"), [("tied", "torch_dist"), ("moe", "torch_dist_by_layer:ep=2")])
def test_a_run_comes_back_from_megatrons_format(tmp_path, kind, to):
    """tests/frameworks/test_resuming_megatron.py has Megatron itself on either side."""
    first = saved_run(tmp_path / "run", kind)
    affinec.convert(tmp_path / "run", tmp_path / "new", to, optimizer=True)
    assert (0 in torch.load(tmp_path / "new/common.pt")["optimizer"]) == ("ep=2" in to)
    optimizer = two_groups(model := new_model(kind, blank=True), lr=5.0)
    assert affinec.load_into(tmp_path / "new", model, optimizer=optimizer).iteration == 2
    for each in (first, (model, optimizer)):
        train(*each, [2])
    assert_equal(model.state_dict(), first[0].state_dict())


def with_a_group_for_the_embedding(model):
    embedding, *others = model.parameters()
    return torch.optim.AdamW([{"params": [embedding], "lr": 0.5}, {"params": others}])


@pytest.mark.parametrize(
    ("make_optimizer", "words"),
    [
        (OPTIMIZERS["momentum"], "optimizer is Adam"),
        (lambda model: two_groups(model, torch.optim.Adam), "decays weights as Adam does"),
        (with_a_group_for_the_embedding, "one group for all matrices"),
    ],
)
def test_what_megatrons_optimizer_cannot_go_on_with_is_refused(tmp_path, make_optimizer, words):
    saved_run(tmp_path / "run", "tied", make_optimizer)
    with pytest.raises(FormatError, match=words):
        affinec.convert(tmp_path / "run", tmp_path / "new", "torch_dist", optimizer=True)
    assert not (tmp_path / "new").exists()
