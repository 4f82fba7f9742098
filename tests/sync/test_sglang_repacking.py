"""Reloads of modules that SGLang has repacked, in a mock of its runner. tests/sglang has its real repackings."""

import contextlib
import gc
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch

from affinec.errors import TransferError
from affinec.integrations.sglang.model import SglangModel
from affinec.integrations.sglang.repacking import around_building
from affinec.sync.engine import Coverage

WRITTEN = Coverage(written={"0.weight"})
VALUES = torch.arange(6.0).reshape(2, 3)


@pytest.fixture(autouse=True)
def sglang(monkeypatch):
    utils = SimpleNamespace(set_default_torch_dtype=contextlib.nullcontext)
    monkeypatch.setitem(sys.modules, "sglang.srt.model_loader.utils", utils)


def transpose(layer):
    layer.weight = torch.nn.Parameter(layer.weight.T.contiguous(), requires_grad=False)


def halve(layer):
    layer.weight = torch.nn.Parameter(layer.weight.half(), requires_grad=False)


def derive_if_positive(layer):
    if layer.weight.sum() > 0:
        layer.weight.doubled = 2 * layer.weight.data


def built(repack):
    layer = torch.nn.Linear(3, 2, bias=False).requires_grad_(False)
    layer.quant_method = type("Method", (), {"process_weights_after_loading": staticmethod(repack)})()
    return torch.nn.Sequential(layer)


def started(repack, first=1.0, load_format="auto", build=around_building):
    """The model, and the runner's updater."""
    model = build(built, repack)
    updater = MagicMock(**{"load_rejection.return_value": ""})
    updater.end_weight_update = lambda **_: model[0].quant_method.process_weights_after_loading(model[0])
    model[0].weight.fill_(first)
    updater.end_weight_update()
    config, load_config = MagicMock(dtype=torch.float32), SimpleNamespace(load_format=load_format)
    runner = SimpleNamespace(model=model, model_config=config, weight_updater=updater, load_config=load_config)
    return SglangModel(runner, torch.device("cpu")), updater


def update(model, values):
    weights = model.weights()
    model.start_reload(WRITTEN)
    weights["0.weight"].copy_(values)
    model.finish_reload(WRITTEN.written)


@pytest.mark.parametrize(
    ("repack", "expected", "borrows"), [(transpose, VALUES.T, True), (halve, VALUES.half(), False)]
)
def test_an_update_is_repacked_into_the_tensor_that_was_served(repack, expected, borrows):
    model, _ = started(repack)
    served = model.module[0].weight
    address = served.data_ptr()
    assert model.why_not_reloadable(WRITTEN) == ""
    assert (model.weights()["0.weight"].data_ptr() == address) == borrows
    for values in (-VALUES, VALUES):
        update(model, values)
    assert model.module[0].weight is served and served.data_ptr() == address
    torch.testing.assert_close(served, expected, rtol=0, atol=0)


@pytest.mark.parametrize("first", [1, -1])
def test_a_tensor_that_only_one_repacking_derives_is_a_fault(first):
    model, _ = started(derive_if_positive, first)
    with pytest.raises(TransferError, match="now gives `0` another `weight`"):
        update(model, torch.tensor(-first))
    assert hasattr(model.module[0].weight, "doubled") == (first > 0)


def with_scale(tensor):
    tensor.scale = torch.ones(1)
    return tensor


def deriving(derive, derive_at_start=torch.clone):
    """A model whose `post_load_weights` gives it a value, which has been derived once from a weight of zeros."""
    model, _ = started(transpose)
    model.module.derived = derive_at_start(torch.zeros(2, 3))
    model.module.post_load_weights = lambda: setattr(model.module, "derived", derive(model.module[0].weight.clone()))
    return model, model.module.derived


def test_what_the_model_derives_goes_into_the_tensor_that_was_served():
    model, served = deriving(torch.neg)
    update(model, VALUES)
    assert model.module.derived is served and torch.equal(served, -VALUES)


def test_a_derived_tensor_in_a_dict_goes_into_the_one_that_was_served():
    model, _ = started(transpose)
    cache = model.module.cache = {"negated": (served := torch.zeros(2, 3))}
    model.module.post_load_weights = lambda: cache.update(negated=-model.module[0].weight)
    update(model, VALUES)
    assert cache["negated"] is served and torch.equal(served, -VALUES)


def test_the_model_may_reset_a_flag():
    model, _ = deriving(lambda weight: None, lambda weight: True)
    update(model, VALUES)
    assert model.module.derived is None


@pytest.mark.parametrize(
    ("derive", "derive_at_start"),
    [
        *((derive, torch.clone) for derive in (torch.t, torch.Tensor.half, with_scale, lambda weight: None)),
        (lambda weight: (weight.half(),), lambda weight: (weight,)),
        (lambda weight: {"parts": [weight.T]}, lambda weight: {"parts": [weight]}),
        (lambda weight: weight.max().item(),) * 2,
    ],
)
def test_a_derived_value_that_is_unlike_the_served_one_is_a_fault_in_every_update(derive, derive_at_start):
    model, served = deriving(derive, derive_at_start)
    for _ in range(2):
        with pytest.raises(TransferError, match="`post_load_weights` now gives another `derived`"):
            update(model, VALUES)
        assert model.module.derived is served


def test_the_update_after_a_derivation_that_broke_off_writes_the_tensor_that_was_served():
    def break_off():
        derive()
        raise RuntimeError("out of memory")

    model, served = deriving(torch.neg)
    derive, model.module.post_load_weights = model.module.post_load_weights, break_off
    with pytest.raises(RuntimeError, match="out of memory"):
        update(model, -VALUES)
    model.module.post_load_weights = derive
    update(model, VALUES)
    assert model.module.derived is served and torch.equal(served, -VALUES)


def test_the_model_may_reshape_a_weight_that_is_then_repacked():
    model, _ = started(halve)
    served, model.module.post_load_weights = model.module[0].weight, lambda: halve(model.module[0])
    update(model, VALUES)
    assert model.module[0].weight is served and torch.equal(served, VALUES.half())


def test_a_frozen_module_keeps_its_repacked_weight():
    model, _ = started(transpose, first=3.0)
    served, model.module.post_load_weights = model.module[0].weight, lambda: halve(model.module[0])
    model.start_reload(Coverage(left_out={"0.weight"}))
    model.finish_reload(set())
    assert model.module[0].weight is served and torch.equal(served, torch.full((3, 2), 3.0))


def test_a_method_may_pass_its_layer_on_to_that_of_another_module():
    def transpose_and_halve(layer):
        other[0].quant_method.process_weights_after_loading(layer)
        halve(layer)

    other = around_building(built, transpose)
    model, _ = started(transpose_and_halve)
    served = model.module[0].weight
    address = served.data_ptr()
    update(model, VALUES)
    assert model.module[0].weight is served and served.data_ptr() == address
    assert torch.equal(served, VALUES.T.half())


def test_a_module_that_is_not_repacked_again_is_a_fault_that_the_next_update_repairs():
    model, updater = started(transpose)
    repack, updater.end_weight_update = updater.end_weight_update, lambda **_: None
    with pytest.raises(TransferError, match="has not repacked `0` again"):
        update(model, -VALUES)
    assert "mixed" in model.module._weights_invalid_error
    updater.end_weight_update = repack
    update(model, VALUES)
    assert torch.equal(model.module[0].weight, VALUES.T)


@pytest.mark.parametrize("options", [{"load_format": "flash_rl"}, {"build": lambda build, repack: build(repack)}])
def test_a_model_that_was_built_unseen_is_refused(options):
    assert "cannot see how it is repacked" in started(transpose, **options)[0].why_not_reloadable(WRITTEN)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: halve(model[0]), "`0` has changed since its repacking"),
        (lambda model: setattr(model[0], "w_kc_qrep", torch.ones(1)), "--no-dcp-replicate-q-proj"),
        (lambda model: model.register_buffer("view", model[0].weight.data), "another module shares the result"),
    ],
)
def test_what_an_update_would_leave_stale_is_refused(change, reason):
    model, _ = started(transpose)
    change(model.module)
    assert reason in model.why_not_reloadable(WRITTEN)


def test_a_loader_that_cannot_be_traced_is_refused_only_for_reshaped_weights():
    unknown = Coverage(is_known=False)
    assert "may not fill it" in started(transpose)[0].why_not_reloadable(unknown)
    assert started(derive_if_positive)[0].why_not_reloadable(unknown) == ""


def test_a_module_that_the_engine_drops_is_freed():
    weight = weakref.ref(around_building(built, transpose)[0].weight)
    gc.collect()
    assert weight() is None
