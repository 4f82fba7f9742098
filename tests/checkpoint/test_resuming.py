"""A trainer's state in DCP and live optimizers. tests/frameworks/test_resuming.py has real trainers."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import SequentialLR

import affinec
from affinec import AffinecError, FormatError, InvalidMapError
from affinec.api.optimizers import describe_optimizer
from affinec.formats.registry import open_checkpoint
from tests.checkpoint.models import assert_equal, dcp_folder
from tests.checkpoint.saved_runs import OPTIMIZERS, assert_same_run, dcp_load, saved_run
from tests.checkpoint.support import run, snapshot
from tests.checkpoint.training import CONFIGS, new_model, new_scheduler, train, two_groups

pytestmark = pytest.mark.usefixtures("quick_disk")


@pytest.mark.parametrize(("kind", "flatten"), [("tied", True), ("moe", False)])
def test_dcp_resumes_with_its_own_loader(tmp_path, capsys, kind, flatten):
    others = {"rng_state": torch.get_rng_state(), "best": {"loss": 0.5}}
    first = saved_run(tmp_path / "run", kind, flatten=flatten, **others)
    assert run("convert", tmp_path / "run", tmp_path / "new", "--to", "dcp", "--optimizer") == 0
    notes = capsys.readouterr().err
    assert "`rng_state`" in notes and "RNG and place in the data; they start as in a new run" in notes
    assert "exp_avg" not in notes

    model = new_model(kind, blank=True)
    scheduler = new_scheduler(optimizer := two_groups(model, lr=5.0))
    weights, state = get_state_dict(model, optimizer)
    entries = {"model": weights, "optim": state, "lr_scheduler": scheduler.state_dict(), "iteration": 0}
    entries = dcp_load(entries | {"best": {"loss": 0}}, tmp_path / "new")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=entries["optim"])
    assert_same_run((model, optimizer), first)
    assert (entries["iteration"], entries["lr_scheduler"]["last_epoch"], entries["best"]) == (2, 2, {"loss": 0.5})


@pytest.mark.parametrize(("others", "iteration"), [({"iteration": 77}, 77), ({}, 2)])
def test_the_scheduler_and_the_iteration_are_found_beside_the_optimizer(tmp_path, others, iteration):
    def with_milestones(optimizer):
        decay = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1])
        return SequentialLR(optimizer, [torch.optim.lr_scheduler.ConstantLR(optimizer), decay], [3])

    model, resumed = new_model("tied"), new_model("tied", blank=True)
    scheduler = with_milestones(optimizer := two_groups(model))
    train(model, optimizer, range(2), scheduler)
    weights, state = get_state_dict(model, optimizer)
    app = {"model": weights, "optim": state, "lr_scheduler": scheduler.state_dict()}
    dcp_folder(tmp_path, CONFIGS["tied"], {"app": app | others})
    later = with_milestones(second := two_groups(resumed))
    progress = affinec.load_into(tmp_path, resumed, optimizer=second)
    later.load_state_dict(progress.scheduler)
    train(model, optimizer, range(2, 5), scheduler)
    train(resumed, second, range(2, 5), later)
    assert progress.iteration == iteration
    assert_same_run((resumed, second), (model, optimizer))


def test_a_scheduler_of_another_optimizer_is_not_saved(tmp_path):
    model = new_model("tied")
    with pytest.raises(AffinecError, match="that of another optimizer"):
        affinec.save(
            model, tmp_path / "out", "dcp", optimizer=two_groups(model), scheduler=new_scheduler(two_groups(model))
        )


@pytest.mark.parametrize(("name", "has_stepped"), [*((name, False) for name in OPTIMIZERS), ("AdamW", True)])
def test_load_into_fills_an_optimizer(tmp_path, name, has_stepped):
    first = saved_run(tmp_path, "tied", OPTIMIZERS[name])
    model = new_model("tied", blank=True)
    scheduler = new_scheduler(optimizer := OPTIMIZERS[name](model))
    train(model, optimizer, range(has_stepped))
    progress = affinec.load_into(tmp_path, model, optimizer=optimizer)
    scheduler.load_state_dict(progress.scheduler)
    assert (progress.iteration, scheduler.last_epoch) == (2, 2)
    for each in (first, (model, optimizer)):
        train(*each, [2])
    assert_equal(model.state_dict(), first[0].state_dict())


def test_groups_go_by_their_parameters_and_not_by_their_order(tmp_path):
    first = saved_run(tmp_path)
    model = new_model("tied", blank=True)
    optimizer = torch.optim.AdamW([{"params": [each]} for each in reversed(list(model.parameters()))])
    affinec.load_into(tmp_path, model, optimizer=optimizer)
    for each in (first, (model, optimizer)):
        train(*each, [2])
    assert_equal(model.state_dict(), first[0].state_dict())


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_scheduler_follows_groups_that_have_moved(tmp_path, is_nested):
    def new_run(blank):
        model = new_model("tied", blank)
        groups = [{"params": [each], "lr": 0.001 * (1 + n)} for n, each in enumerate(model.parameters())]
        scheduler = new_scheduler(optimizer := torch.optim.AdamW(groups[::-1] if blank else groups))
        return model, optimizer, SequentialLR(optimizer, [scheduler], []) if is_nested else scheduler

    first, second = new_run(blank=False), new_run(blank=True)
    train(*first[:2], range(2), first[2])
    affinec.save(first[0], tmp_path / "run", "dcp", optimizer=first[1], scheduler=first[2])
    second[2].load_state_dict(affinec.load_into(tmp_path / "run", second[0], optimizer=second[1]).scheduler)
    for model, optimizer, scheduler in (first, second):
        train(model, optimizer, [2, 3], scheduler)
    assert_equal(second[0].state_dict(), first[0].state_dict())


def test_a_rate_that_is_a_tensor_is_saved_as_a_number(tmp_path):
    model = new_model("tied")
    scheduler = new_scheduler(optimizer := torch.optim.AdamW(model.parameters(), torch.tensor(0.5)))
    affinec.save(model, tmp_path / "run", "dcp", optimizer=optimizer, scheduler=scheduler)
    assert open_checkpoint(tmp_path / "run").read_state().scheduler["base_lrs"] == [0.5]
    optimizer.param_groups[0]["state_dtype"] = torch.bfloat16
    with pytest.raises(FormatError, match="a parameter group is not plain data: it has a dtype"):
        affinec.save(model, tmp_path / "never", "dcp", optimizer=optimizer)


def test_an_iteration_that_nothing_gives_is_named(tmp_path, capsys):
    train(model := new_model("tied"), optimizer := OPTIMIZERS["momentum"](model), [0])
    affinec.save(model, tmp_path / "run", "dcp", optimizer=optimizer)
    assert "not carried over: the iteration" in capsys.readouterr().err


def test_the_keys_of_dcp_outrank_param_names(tmp_path):
    first = saved_run(tmp_path / "run")
    weights, state = copy.deepcopy(get_state_dict(*first))
    state["param_groups"][1]["param_names"] = state["param_groups"][1]["params"][::-1]  # all have one shape
    dcp_folder(tmp_path / "named", CONFIGS["tied"], {"model": weights, "optim": state})
    model = new_model("tied", blank=True)
    affinec.load_into(tmp_path / "named", model, optimizer=(optimizer := two_groups(model)))
    assert_same_run((model, optimizer), first)


def as_torchtitan(tmp_path, kind, release):
    """A run whose moments are its weights times 2 and 3, under torchtitan's names. Returns those weights in memory."""
    config = CONFIGS[kind] | {"tie_word_embeddings": False}
    model = new_model(kind)
    dcp_folder(tmp_path / "plain", config, model.state_dict())
    affinec.convert(tmp_path / "plain", tmp_path / "titan", f"torchtitan:release={release}")
    forms = open_checkpoint(tmp_path / "titan", "").forms(0)
    weights = dcp_load({name: torch.empty(shape) for name, (_, shape) in forms.items()}, tmp_path / "titan")
    state = {}
    for name, weight in ((name, weight) for name, weight in weights.items() if "expert_bias" not in name):
        state |= {f"state.{name}.exp_avg": 2 * weight, f"state.{name}.exp_avg_sq": 3 * weight}
        state |= {f"state.{name}.step": torch.tensor(7.0), f"param_groups.{name}.lr": 0.25}
    others = {"lr_scheduler": {"last_epoch": 7, "base_lrs": [1.0]}, "train_state": {"step": 7}}
    return model.state_dict(), config, weights | {"optimizer": state} | others


@pytest.mark.parametrize(("kind", "release"), [("tied", 4), ("moe", 2)])
def test_moments_are_reordered_fused_and_stacked_as_their_weights(tmp_path, kind, release):
    wanted, config, entries = as_torchtitan(tmp_path, kind, release)
    affinec.convert(dcp_folder(tmp_path / "run", config, entries), tmp_path / "new", "dcp", optimizer=True)
    state = {
        name: {"exp_avg": 0 * each, "exp_avg_sq": 0 * each, "step": torch.zeros(())} for name, each in wanted.items()
    }
    found = dcp_load(
        {"optim": {"state": state, "param_groups": [{"lr": 0, "amsgrad": 1}]}, "iteration": 0}, tmp_path / "new"
    )
    assert_equal(
        state, {n: {"exp_avg": 2 * w, "exp_avg_sq": 3 * w, "step": torch.tensor(7.0)} for n, w in wanted.items()}
    )
    assert (found["optim"]["param_groups"], found["iteration"]) == ([{"lr": 0.25, "amsgrad": False}], 7)


@pytest.mark.parametrize("change", [{"state.{}.step": torch.tensor(6.0)}, {"param_groups.{}.lr": 0.5}])
def test_parts_of_one_parameter_must_have_one_step_and_group(tmp_path, change):
    _, config, entries = as_torchtitan(tmp_path, "moe", 2)
    entries["optimizer"] |= {key.format("layers.1.moe.experts.w3"): value for key, value in change.items()}
    with pytest.raises(FormatError, match=r"layers\.1\.mlp\.experts\.gate_up_proj` is one parameter in the target"):
        affinec.convert(dcp_folder(tmp_path / "run", config, entries), tmp_path / "new", "dcp", optimizer=True)


def test_a_tie_may_be_trained_under_either_name(tmp_path):
    first = saved_run(tmp_path / "run")
    weights, state = get_state_dict(*first)
    state["state"]["lm_head.weight"] = state["state"].pop("model.embed_tokens.weight")
    state["param_groups"][0]["params"][0] = "lm_head.weight"
    dcp_folder(tmp_path / "head", CONFIGS["tied"], {"model": weights, "optim": state})
    affinec.convert(tmp_path / "head", tmp_path / "new", "dcp", optimizer=True)
    for folder in ("head", "new"):
        model = new_model("tied", blank=True)
        affinec.load_into(tmp_path / folder, model, optimizer=(optimizer := two_groups(model)))
        assert_same_run((model, optimizer), first)


def test_dtype_casts_no_moment(tmp_path):
    saved_run(tmp_path / "run")
    affinec.convert(tmp_path / "run", tmp_path / "new", "dcp", optimizer=True, dtype="bf16")
    forms = open_checkpoint(tmp_path / "new", "").forms(0)
    assert {(name.split(".")[0], str(dtype)) for name, (dtype, _) in forms.items()} == {
        ("model", "bf16"),
        ("optim", "f32"),
    }


def eight_bits(state):
    for each in state["state"].values():
        each["exp_avg"] = each["exp_avg"].to(torch.uint8)


def of_another_model(state):
    state["param_groups"][0]["params"].append("tower.weight")


def misshapen(state):
    state["state"]["model.norm.weight"]["exp_avg"] = torch.ones(3)


def by_position(state):
    state["param_groups"][0]["params"] = [0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (eight_bits, r"`exp_avg` of `model.embed_tokens.weight` is u8\[30, 16\]"),
        (of_another_model, "does not match the model: it has `tower.weight`"),
        (misshapen, r"`exp_avg` of `model.norm.weight` is f32\[3\] for a parameter of \[16\]"),
        (by_position, "keyed by position"),
        (dict.clear, "has no optimizer state"),
    ],
)
def test_a_state_that_cannot_be_resharded_is_refused(tmp_path, change, message):
    model = new_model("tied")
    weights, state = get_state_dict(model, two_groups(model))
    change(state)
    dcp_folder(tmp_path / "run", CONFIGS["tied"], {"model": weights, "optim": state})
    before = snapshot(tmp_path)
    with pytest.raises(FormatError, match=message):
        affinec.convert(tmp_path / "run", tmp_path / "new", "dcp", optimizer=True)
    assert snapshot(tmp_path) == before


def test_adafactor_is_refused_by_name(tmp_path):
    model, optimizer = saved_run(tmp_path / "run", "tied", lambda model: torch.optim.Adafactor(model.parameters()))
    with pytest.raises(FormatError, match=r"`col_var` of `model.embed_tokens.weight` is f32\[1, 16\]"):
        affinec.convert(tmp_path / "run", tmp_path / "new", "dcp", optimizer=True)
    with pytest.raises(FormatError, match=r"`col_var` of `model\.embed_tokens\.weight`"):
        describe_optimizer(optimizer, model.state_dict(keep_vars=True))


@pytest.mark.parametrize(
    ("make_optimizer", "message"),
    [
        (lambda model: torch.optim.AdamW(model.parameters()), "in one group, and they had another `weight_decay`"),
        (lambda model: two_groups(model, torch.optim.RAdam), "it is RAdam, and that was Adam or AdamW"),
        (lambda model: two_groups(model, torch.optim.SGD, momentum=0.9), r"it keeps \['momentum_buffer'\]"),
        (lambda model: two_groups(model, torch.optim.Adamax), "exp_inf"),
        (lambda model: two_groups(model.model.layers), "it lacks `model.embed_tokens.weight`"),
        (lambda model: two_groups(new_model("tied")), "none of its parameters"),
    ],
)
def test_another_optimizer_is_refused_and_nothing_is_written(tmp_path, make_optimizer, message):
    saved_run(tmp_path)
    model = new_model("tied", blank=True)
    optimizer, before = make_optimizer(model), {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(InvalidMapError, match=message):
        affinec.load_into(tmp_path, model, optimizer=optimizer)
    assert_equal(model.state_dict(), before)
    assert not optimizer.state


def test_a_parameter_that_the_run_did_not_train_is_refused(tmp_path):
    saved_run(tmp_path, "tied", lambda model: two_groups(model.model.layers))
    model = new_model("tied")
    with pytest.raises(InvalidMapError, match=r"it trains `model\.embed_tokens\.weight`"):
        affinec.load_into(tmp_path, model, optimizer=two_groups(model))


def test_an_optimizer_with_no_state_does_not_pass_for_adam(tmp_path):
    model, _ = saved_run(tmp_path, "tied", OPTIMIZERS["SGD"])
    with pytest.raises(InvalidMapError, match="it has the setting `amsgrad`"):
        affinec.load_into(tmp_path, model, optimizer=two_groups(model))


@pytest.mark.parametrize("options", [{"to": "hf"}, {"to": "dcp", "prefix": "model."}, {"to": "dcp", "adapter": "."}])
def test_options_that_cannot_resume_are_refused(tmp_path, options):
    with pytest.raises(AffinecError, match="`optimizer`"):
        affinec.convert(tmp_path, tmp_path / "new", optimizer=True, **options)


def test_a_live_optimizer_is_described_as_its_checkpoint_is(tmp_path):
    model, optimizer = saved_run(tmp_path)
    state, tensors = describe_optimizer(optimizer, model.state_dict(keep_vars=True))
    stored = open_checkpoint(tmp_path).read_state()
    assert (state.groups, state.parameters) == (stored.groups, stored.parameters)
    assert tensors.keys() == {name for name, _ in stored.addresses}
    assert tensors["model.norm.weight:exp_avg"] is optimizer.state[model.model.norm.weight]["exp_avg"]
