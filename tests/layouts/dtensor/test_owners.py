"""A transfer follows the model that owns the memory, or raises: through `prepare` and `prepare_state_dicts` alike."""

import copy
import gc
import itertools
import time
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import affinec
from affinec.layouts.dtensor import owners
from tests.api.test_live_sources import assert_equal, network, offload, train
from tests.heap import leaving_frozen
from tests.launch import launch


def plain_prepare(source, target):
    """For the keys of `network`."""
    layout = affinec.Layout.from_state_dict(network())
    return affinec.prepare(affinec.compile(affinec.plan_transfers(layout, layout)), source, target)


EITHER_CALL = pytest.mark.parametrize("prepare", [plain_prepare, affinec.prepare_state_dicts])

FORMS = {
    "module": lambda model: model,
    "wrapped module": nn.DataParallel,
    "method": lambda model: model.state_dict,
    "state dict": lambda model: model.state_dict(),
    "parameters": lambda model: dict(model.named_parameters()),
    "data": lambda model: {name: each.data for name, each in model.named_parameters()},
    "old dict from a function": lambda model: partial(lambda state: state, model.state_dict()),
    "new views of an old dict": lambda model: partial(lambda old: {k: old[k][:] for k in old}, model.state_dict()),
}


def assign(model):
    model.load_state_dict({name: value.clone() for name, value in model.state_dict().items()}, assign=True)


def replace_a_layer(model):
    model[1][0] = nn.Linear(5, 3)


@EITHER_CALL
@pytest.mark.parametrize("form", FORMS)
def test_both_sides_follow_their_models_through_any_move(prepare, form):
    source, target = network(), network(1)
    with prepare(FORMS[form](source), FORMS[form](target)) as transfer:
        for move, model in itertools.product((offload, assign, replace_a_layer), (source, target)):
            move(model)
            train(source)
            transfer.run() if model is source else transfer.start().wait()
            assert_equal(target, source)


@EITHER_CALL
def test_any_number_of_transfers_follow_one_state_dict(prepare):
    source, targets = network(), [network(1), network(2)]
    state, shared = source.state_dict(), targets[0].state_dict()
    transfers = [prepare(state, each) for each in (shared, shared, targets[1])]
    for transfer, target in [*zip(transfers, [targets[0], *targets], strict=True)] * 2:
        for model in (source, *targets):
            offload(model)
        train(source)
        transfer.run()
        assert_equal(target, source)
    transfers[0].run()
    torch.testing.assert_close(shared, source.state_dict())


def test_rebind_goes_on_following_and_leaves_a_source_dict_as_it_is():
    source, target = network(), network(1)
    state = source.state_dict()
    with affinec.prepare_state_dicts(state, target) as transfer:
        offload(source)
        train(source)
        transfer.rebind(source=dict(state))
        transfer.run()
        assert_equal(target, source)
        torch.testing.assert_close(state, network().state_dict())
        transfer.rebind(source=(other := network(2)).state_dict())
        offload(other)
        train(other)
        transfer.run()
        assert_equal(target, other)


def test_a_part_of_a_parameter_is_followed_under_any_name():
    model, target = nn.Linear(4, 6), {"q": torch.zeros(4, 2), "k": torch.zeros(4, 4)}
    with affinec.prepare_state_dicts({"q": model.weight.data[:2].t(), "k": model.weight.data[2:]}, target) as transfer:
        offload(model)
        model.weight.data.add_(1)
        transfer.run()
    assert torch.equal(torch.cat([target["q"].t(), target["k"]]), model.weight)


def test_a_models_own_buffers_are_followed():
    model, target = nn.BatchNorm1d(2, affine=False), nn.BatchNorm1d(2, affine=False)
    with affinec.prepare_state_dicts(dict(model.named_buffers()), target) as transfer:
        offload(model)
        model(torch.randn(3, 2))
        transfer.run()
    assert_equal(target, model)


def test_the_process_is_searched_only_for_memory_that_no_known_model_has():
    source, target = network(), {name: value.clone() for name, value in network(1).state_dict().items()}
    with mock.patch.object(owners, "_all_models", wraps=owners._all_models) as search:
        with affinec.prepare_state_dicts(source.state_dict, target) as transfer:
            offload(source)
            target["0.bias"] = torch.zeros(5)
            transfer.run()
        assert search.call_count == 1


def test_a_flat_buffer_that_its_parameters_leave_is_refused():
    model, flat, target = nn.Linear(2, 2), torch.arange(6.0), {"flat": torch.zeros(6)}
    model.weight.data, model.bias.data = flat[:4].view(2, 2), flat[4:]
    with affinec.prepare_state_dicts({"flat": flat}, target) as transfer:
        transfer.run()
        assert torch.equal(target["flat"], flat)
        offload(model)
        with pytest.raises(affinec.TransferError, match=r"`flat` shared memory with a model's(?s:.*)pass the module"):
            transfer.run()


def test_memory_of_two_models_that_part_is_refused():
    one, other = network(), network(1)
    other.load_state_dict(one.state_dict(), assign=True)
    with affinec.prepare_state_dicts(one.state_dict(), network(2)) as transfer:
        offload(one)
        with pytest.raises(affinec.TransferError, match="has lost it"):
            transfer.run()


def follow_a_frozen_model():
    leaving_frozen.stop()
    source, target = network(), network(1)
    gc.freeze()
    with affinec.prepare_state_dicts(source.state_dict(), target) as transfer:
        assert gc.get_freeze_count()
        offload(source)
        train(source)
        transfer.run()
    assert_equal(target, source)


def test_a_model_that_the_garbage_collector_has_frozen_is_followed():
    launch(follow_a_frozen_model, 1)  # in a process of its own, as it thaws what the suite has frozen


def test_odd_modules_elsewhere_in_the_process_do_no_harm():
    odd = [nn.LazyLinear(2), nn.Linear(2, 2, device="meta"), nn.Module.__new__(nn.Module), nn.Sequential(nn.Module())]
    odd[3][0].itself = odd[3][0]
    odd[3].register_buffer("sparse", torch.eye(2).to_sparse())
    with affinec.prepare_state_dicts((source := network()).state_dict(), target := network(1)) as transfer:
        transfer.run()
    assert_equal(target, source)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("form", ["module", "method", "parameters", "state dict"])
def test_the_memory_that_a_model_has_left_is_freed_by_the_next_run(form, delta):
    """A source's state dict is the user's own hold on that memory."""
    source, target = network(), network(1)
    given = source if form == "state dict" else FORMS[form](source), FORMS[form](target)
    with affinec.prepare_state_dicts(*given, delta=delta) as transfer:
        for run in (transfer.run, lambda: transfer.start().wait(), transfer.run):
            old = [weakref.ref(model[0].weight.untyped_storage()) for model in (source, target)]
            assert all(each() is not None for each in old)
            offload(source), offload(target)
            run()
            assert [each() for each in old] == [None, None]


def test_rebind_to_a_module_lets_the_old_model_go():
    source = network()
    with affinec.prepare_state_dicts(source.state_dict(), network(1)) as transfer:
        alive, source = weakref.ref(source), network(2)
        transfer.rebind(source=source)
        gc.collect()
        assert alive() is None


def test_a_closed_transfer_lets_its_models_go():
    source = network()
    transfer, alive = affinec.prepare_state_dicts(source.state_dict(), network(1)), weakref.ref(source)
    transfer.close()
    del source
    gc.collect()
    assert alive() is None


@EITHER_CALL
@pytest.mark.parametrize("form", ["module", "state dict"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_model_that_gains_or_loses_a_parameter_is_refused(prepare, form, side):
    models = network(), network(1)
    with prepare(*map(FORMS[form], models)) as transfer:
        models[side].extra = nn.Parameter(torch.ones(1))
        with pytest.raises(affinec.TransferError, match="has gained"):
            transfer.run()
        del models[side].extra
        transfer.run()
        models[side][2].bias = None
        with pytest.raises(affinec.TransferError, match=r"`2.bias`"):
            transfer.run()


@EITHER_CALL
def test_a_dict_that_gains_a_tensor_is_refused(prepare):
    source, target = {name: value.clone() for name, value in network().state_dict().items()}, network(1)
    with prepare(source, target) as transfer:
        source["extra"] = torch.ones(1)
        for _ in range(2):
            with pytest.raises(affinec.TransferError, match="has gained `extra`"):
                transfer.run()
        if prepare is plain_prepare:  # its program says what moves
            transfer.rebind()
            assert transfer.ignored == ["extra"]
        else:
            with pytest.raises(affinec.TransferError, match="has gained `extra`"):
                transfer.rebind(source=source)
            del source["extra"]
        transfer.run()
    assert_equal(target, network())


@EITHER_CALL
def test_a_function_that_returns_copies_is_a_source_but_no_target(prepare):
    model, target = network(), network(1)
    cache = {name: value.clone() for name, value in model.state_dict().items()}

    def new_copies():
        return {name: value.clone() for name, value in model.state_dict().items()}

    def reused_copies():
        return {name: cache[name].copy_(value) for name, value in model.state_dict().items()}

    for copies in (new_copies, reused_copies):
        with pytest.raises(affinec.AffinecError, match=r"`0.weight` is a copy"):
            prepare(network(2), copies)
        with prepare(copies, target) as transfer:
            train(model)
            transfer.run()
        assert_equal(target, model)


@EITHER_CALL
@pytest.mark.parametrize("side", [0, 1])
def test_a_state_dict_that_its_model_has_left_is_refused(prepare, side):
    models = network(), network(1)
    states = [model.state_dict() for model in models]
    models[side].double().float()
    with pytest.raises(affinec.AffinecError, match=r"`0.weight` has moved since it was taken"):
        prepare(*states)
    for meant in (dict, copy.deepcopy):
        prepare(*map(meant, states)).run()


@pytest.mark.parametrize("side", [0, 1])
def test_a_dict_is_followed_into_the_model_that_adopts_it(side):
    models = [network(), network(1)]
    given = [*models]
    given[side] = {name: value.clone() for name, value in network(2).state_dict().items()}
    with affinec.prepare_state_dicts(*given) as transfer:
        models[side].load_state_dict(given[side], assign=True)
        for _ in range(2):
            train(models[0])
            transfer.run()
            assert_equal(models[1], models[0])
            offload(models[side])


def test_a_tie_costs_no_comparison_and_is_named_when_it_comes_apart():
    source, target = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    for model in (source, target):
        model[1].weight = model[0].weight
    with affinec.prepare_state_dicts(source, target) as transfer:
        transfer.timeline = []
        transfer.run()
        assert "verify" not in {interval.phase for interval in transfer.timeline}
        source[1].weight = nn.Parameter(torch.ones(2, 2))
        with pytest.raises(affinec.TransferError, match=r"`0.weight` and `1.weight` were .* touched\nhelp: tie them"):
            transfer.run()


@EITHER_CALL
def test_another_dtype_or_size_is_refused_with_the_cure(prepare):
    for change in (nn.Module.double, lambda model: setattr(model[0], "bias", nn.Parameter(torch.ones(9)))):
        with prepare(network(), target := network(1)) as transfer:
            change(target)
            with pytest.raises(affinec.TransferError, match=r"; no target was touched\nhelp: undo .* prepare anew$"):
                transfer.run()


def fsdp_targets_drop_their_gathered_copies():
    mesh, batch = DeviceMesh("cpu", [0, 1]), torch.ones(2, 3)
    for form in ("module", "method", "state dict", "parameters"):
        source, target = network(), fully_shard(network(1), mesh=mesh)
        given = FORMS[form](target)
        with torch.no_grad():
            target(batch)  # the root keeps what it has gathered
        with affinec.prepare_state_dicts(
            source, dict(target.named_parameters()) if form == "parameters" else given
        ) as t:
            for _ in range(2):
                train(source)
                t.run()
                with torch.no_grad():
                    assert torch.equal(target(batch), source(batch)), form

    with affinec.prepare_state_dicts(source, target.state_dict()) as transfer:
        first = transfer.start() if torch.distributed.get_rank() else None
        with torch.no_grad():
            target(batch)
        with pytest.raises(affinec.TransferError, match="process 1: its target was moved, or was gathered by FSDP"):
            first.wait() if first else transfer.run()

        for gather in (partial(target, batch), target.unshard):
            if torch.distributed.get_rank():
                time.sleep(0.3)  # so the other's gather begins within the run,
            handle = transfer.start()
            if torch.distributed.get_rank():
                handle._ends_within(None)  # and is still waiting at its end
            with torch.no_grad():
                gather()
            with pytest.raises(affinec.TransferError, match="process 0: its target was moved, or was gathered"):
                handle.wait()

        target.reshard()
        target.unshard(async_op=True)
        train(source)
        transfer.run()
        with torch.no_grad():
            assert torch.equal(target(batch), source(batch))
    return True


def test_an_fsdp2_target_computes_with_the_new_weights():
    assert all(launch(fsdp_targets_drop_their_gathered_copies, 2))
