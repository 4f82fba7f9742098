"""Buffers that are no longer where, or what, they were when they were bound."""

import collections
import gc
import random
import weakref
from unittest import mock

import pytest
import torch

import affinec
from affinec.errors import TransferError
from affinec.runtime.bind.buffers import Side


def program_for(names, dtype="f32"):
    tensors = "".join(f"tensor {name} : {dtype}[4, 4]\n" for name in names)
    buffers = "".join(f'"{name}" = {name}\n' for name in names)
    layouts = "".join(f"layout {name} on mesh(r = 1) {{\n{buffers}}}\n" for name in ("before", "after"))
    return affinec.compile(affinec.parse(f"{tensors}{layouts}reshard before -> after"))


def source_of(given):
    return Side(program_for(given), 0, "source", given)


def weight():
    return torch.zeros(20)[:16].view(4, 4).data


CHANGES = {
    "new data": lambda w: setattr(w, "data", w.clone()),
    "dtype": lambda w: setattr(w, "data", w.view(torch.int32)),
    "fewer rows": lambda w: setattr(w, "data", w[:2]),
    "strides": lambda w: w.t_(),
    "axes": lambda w: w.unsqueeze_(0),
    "offset": lambda w: w.as_strided_(w.shape, w.stride(), 1),
    "negated": lambda w: torch._C._set_neg(w, True),
    "freed": lambda w: w.untyped_storage().resize_(0),
    "shared": lambda w: w.share_memory_(),
    "swapped": lambda w: torch.utils.swap_tensors(w, w.clone()),
    "other storage": lambda w: w.set_(w.clone()),
    "grown storage": lambda w: w.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("change", CHANGES)
def test_every_change_of_a_buffer_is_seen_again_and_again(change):
    side = source_of(given := {"v": weight(), "w": weight()})
    assert not side.has_moved()
    CHANGES[change](given["w"])
    assert side.has_moved() and side.has_moved()


@pytest.mark.parametrize(
    "value", [None, 3, torch.zeros(4, 4).to_sparse(), torch.zeros(4, 4, device="meta")], ids=range(4)
)
def test_a_value_with_no_memory_has_moved(value):
    side = source_of(given := {"w": weight()})
    given["w"] = value
    assert side.has_moved()


def test_a_conjugate_view_has_moved_and_is_refused():
    program = program_for("w", "c64")
    given = {"w": torch.ones(4, 4, dtype=torch.complex64)}
    side = Side(program, 0, "source", given)
    given["w"] = given["w"].conj()
    assert side.has_moved()
    with pytest.raises(TransferError, match="conjugate view"):
        Side(program, 0, "source", given)


def test_a_target_that_is_copied_on_write_leaves_its_clone_alone():
    target = {"w": weight()}
    with affinec.prepare(program_for("w"), {"w": weight() + 1}, target) as transfer:
        clone = torch._lazy_clone(target["w"])
        transfer.run()
    assert target["w"].all() and not clone.any()


def test_a_proxy_stands_for_its_tensor():
    w, target = torch.arange(16.0).view(4, 4), {"w": weight()}
    with affinec.prepare(program_for("w"), {"w": weakref.proxy(w)}, target) as transfer:
        for _ in range(2):
            transfer.start().wait()
            assert torch.equal(target["w"], w)
            w.t_()


def test_an_alias_in_the_place_of_a_target_has_its_counter_raised_too():
    target = {"w": (first := weight())}
    with affinec.prepare(program_for("w"), {"w": weight()}, target) as transfer:
        target["w"] = first.data
        transfer.run()
    assert target["w"]._version > 0 and first._version > 0


def test_a_rebind_that_fails_midway_leaves_no_table_on_the_refused_buffers():
    source, target = {"w": weight()}, {"w": weight().half()}
    with affinec.prepare_state_dicts(source, target) as transfer:
        with (
            mock.patch.object(transfer._wiring, "bind", side_effect=TransferError("no staging")),
            pytest.raises(TransferError, match="no staging"),
        ):
            transfer.rebind(source=(refused := {"w": weight()}))
        source["w"].fill_(1e5)
        with pytest.raises(TransferError, match="`w` has the value 100000"):
            transfer.run()
        source["w"].fill_(1), refused["w"].fill_(1e5)
        transfer.run()
    assert target["w"].eq(1).all()


def test_a_cycle_through_a_buffer_is_collected():
    w = torch.nn.Parameter(weight())
    w.side, alive = source_of({"w": w}), weakref.ref(w)
    del w
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict, collections.UserDict])
def test_a_run_follows_random_changes_of_a_dict_or_touches_nothing(kind):
    rng, names = random.Random(0), list("abc")
    source, target = (kind({name: torch.randn(4, 4) for name in names}) for _ in range(2))
    changes = [torch.Tensor.detach, torch.nn.Parameter, torch.Tensor.t, torch.Tensor.clone, torch.Tensor.double]
    refused = 0
    with affinec.prepare(program_for(names), source, target) as transfer:
        for _ in range(30):
            side, name = rng.choice([source, target]), rng.choice(names)
            old = side[name].detach()
            if rng.random() < 0.5:
                side[name] = rng.choice(changes)(old)
            else:
                side[name].data = rng.choice(changes)(old)
            source[rng.choice(names)].data.add_(1)
            if side[name].dtype == torch.float64:
                with pytest.raises(TransferError, match=f"`{name}` .* has the dtype .*no target was touched"):
                    transfer.run()
                side[name], refused = old, refused + 1
            transfer.run()
            assert all(torch.equal(target[name], source[name]) for name in names)
    assert refused
