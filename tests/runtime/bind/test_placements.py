"""What `prepare` holds against a program before it trusts a process: its DTensors' placements, and its replicas."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import affinec
from tests.launch import launch

W = torch.arange(64.0).view(8, 8)
WHOLE = "w"


def program(source, target=WHOLE):
    layouts = (f"layout {name} on mesh(x = 2, y = 2) {{ w = {view} }}" for name, view in (("a", source), ("b", target)))
    return affinec.compile(affinec.parse("\n".join(["tensor w : f32[8, 8]", *layouts, "reshard a -> b"])))


def placed(mesh, placements, whole=W):
    return {"w": distribute_tensor(whole, mesh, placements, src_data_rank=None)}


def only_the_layouts_own_placements_pass(mesh):
    views = {
        "split(split(w, 0, x), 1, y)": [Shard(0), Shard(1)],
        "split(split(w, 1, x), 0, y)": [Shard(1), Shard(0)],
        "split(w, 0, x)": [Shard(0), Replicate()],
        "split(w, 0, y)": [Replicate(), Shard(0)],
    }
    for (view, own), other, turned in itertools.product(views.items(), views.values(), (False, True)):
        text, whole = (view.replace("w", "w.T"), W.T.contiguous()) if turned else (view, W)
        source, target = placed(mesh, other, whole), {"w": torch.zeros(8, 8)}
        if other == own:
            affinec.execute_transfers(program(text), source, target)
            assert torch.equal(target["w"], W)
            continue
        with pytest.raises(affinec.TransferError, match=r"source buffer `w` .* (but the layout has|has the shape)"):
            affinec.prepare(program(text), source, target)
    with pytest.raises(affinec.TransferError, match=r"target .* holds \[4:8, 0:8\], but the layout has \[0:4, 0:8\]"):
        affinec.prepare(program(WHOLE, "split(w, 0, x)"), {"w": W}, placed(mesh, [Replicate(), Shard(0)]))


def a_shard_of_a_permuted_tensor_passes(mesh):
    source, target = placed(mesh, [Shard(0), Replicate()], torch.cat([W[::2], W[1::2]])), {"w": torch.zeros(8, 8)}
    affinec.execute_transfers(program("w[x::2]"), source, target)
    assert torch.equal(target["w"], W)


def addends_are_addends_on_both_sides(mesh):
    for view, placements, message in (
        (WHOLE, [Partial(), Replicate()], "addend 0 of 2, but the layout has no addend"),
        ("partial(w, x)", [Replicate(), Replicate()], "no addend, but the layout has addend 0 of 2"),
        ("partial(w, x)", [Replicate(), Partial()], "addend 1 of 2, but the layout has addend 0 of 2"),
        ("partial(w, x)", [Partial("avg"), Replicate()], "averaged, but the layout sums them"),
    ):
        with pytest.raises(affinec.TransferError, match=message):
            affinec.prepare(program(view), {"w": DTensor.from_local(W, mesh, placements)}, {"w": torch.zeros(8, 8)})


def rebind_takes_no_other_placements(mesh):
    target, addends = {"w": torch.zeros(8, 8)}, DTensor.from_local(W, mesh, [Partial(), Replicate()])
    with affinec.prepare(program("partial(w, x)"), {"w": addends}, target) as transfer:
        with pytest.raises(affinec.TransferError, match="no longer sharded"):
            transfer.rebind(source={"w": addends.full_tensor()})
        transfer.run()
        assert torch.equal(target["w"], 2 * W)
    source = placed(mesh, [Shard(0), Shard(1)])
    with affinec.prepare(program("split(split(w, 0, x), 1, y)"), {"w": source["w"].to_local()}, target) as transfer:
        if dist.get_rank() in (1, 2):  # the others hold the same either way
            with pytest.raises(affinec.TransferError, match="but the layout has"):
                transfer.rebind(source=placed(mesh, [Shard(1), Shard(0)]))
        transfer.rebind(source=source)
        transfer.run()
        assert torch.equal(target["w"], W)


def replicas_are_compared_whenever_the_source_is_new(mesh):
    source, target = {"w": W + (dist.get_rank() == 2)}, {"w": torch.zeros(8, 8)}
    with affinec.prepare(program(WHOLE), source, target) as transfer:
        for _ in range(2):
            for _ in range(2):
                with pytest.raises(affinec.TransferError, match=r"process 2: .* replicas differ in `w`; no target"):
                    transfer.run()
            assert not target["w"].any()
            source["w"].copy_(W)
            transfer.run()
            assert torch.equal(target["w"], W)
            target["w"].zero_()
            if dist.get_rank() == 2:
                source["w"] = W + 1


def all_checks():
    mesh = init_device_mesh("cpu", (2, 2))
    only_the_layouts_own_placements_pass(mesh)
    a_shard_of_a_permuted_tensor_passes(mesh)
    addends_are_addends_on_both_sides(mesh)
    rebind_takes_no_other_placements(mesh)
    replicas_are_compared_whenever_the_source_is_new(mesh)
    return True


def test_placements_and_replicas_on_4_processes():
    assert all(launch(all_checks, 4))
