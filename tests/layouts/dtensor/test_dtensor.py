"""Layouts read from DTensors, against torch's own `distribute_tensor`, `full_tensor` and FSDP2."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import affinec
from affinec.layouts.dtensor.placements import Cut, held_runs, possible_cuts
from tests.launch import launch

MESHES = [
    [0, 1, 2, 3, 4, 5],
    [4, 1, 3],
    [2],
    [[0, 1, 2], [3, 4, 5]],
    [[0, 3], [1, 4], [2, 5]],
    [[5, 2], [4, 1]],
    [[[0, 1]], [[4, 5]]],
]


def numbered(shape, start=1):
    return torch.arange(start, start + torch.Size(shape).numel(), dtype=torch.float32).reshape(shape)


def random_placements(rng, mesh, shape):
    placements = []
    for _ in range(mesh.ndim):
        axis = rng.randrange(len(shape)) if shape else None
        strided = shape and _StridedShard(axis, split_factor=rng.randint(2, 3))
        placements.append(rng.choice([Replicate(), Shard(axis), Shard(axis), strided]) if shape else Replicate())
    return placements


def torch_can_scatter(mesh, placements, shape):
    """It needs sizes that divide for strided shards and for ranks that do not ascend. Its splitting takes any."""
    left, even = list(shape), True
    for size, p in zip(mesh.shape, placements, strict=True):
        if not isinstance(p, Replicate):
            even &= left[p.dim] % (size * getattr(p, "split_factor", 1)) == 0
            left[p.dim] //= size
    ascends = all((mesh.mesh.diff(dim=axis) > 0).all() for axis in range(mesh.ndim))
    return even or (ascends and not any(isinstance(p, _StridedShard) for p in placements))


def spread(whole, mesh, placements):
    if torch_can_scatter(mesh, placements, whole.shape) or mesh.get_coordinate() is None:
        return distribute_tensor(whole.clone(), mesh, placements)
    local = whole
    for axis, placement in enumerate(placements):
        if not isinstance(placement, Replicate):
            local = placement._split_tensor(local, mesh.size(axis), with_padding=False)[0][mesh.get_local_rank(axis)]
    return DTensor.from_local(local.clone(), mesh, placements, shape=whole.shape, stride=whole.stride())


def locals_of(state):
    return {name: x.to_local() if isinstance(x, DTensor) else x for name, x in state.items()}


def sync(source, target, **options):
    with affinec.prepare_state_dicts(source, target, timeout=60, **options) as transfer:
        return transfer.run()


def check_random_placements():
    meshes = [DeviceMesh("cpu", ranks) for ranks in MESHES]
    rng = random.Random(0)
    wholes, source, expected = {}, {}, {}
    for number in range(70):
        shape = [rng.choice([1, 2, 5, 7, 12, 12, 18]) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
        whole = wholes[f"t{number}"] = numbered(shape, 10_000 * number)
        for state in (source, expected):
            mesh = rng.choice(meshes)
            plain = rng.random() < 0.1
            state[f"t{number}"] = whole.clone() if plain else spread(whole, mesh, random_placements(rng, mesh, shape))

    # Each direction alone: out of DTensors into whole tensors, and out of whole tensors into DTensors.
    gathered = {name: torch.full_like(x, -1) for name, x in wholes.items()} if dist.get_rank() == 3 else None
    sync(source, gathered)
    if gathered:
        torch.testing.assert_close(gathered, wholes, rtol=0, atol=0)
    right = {name: x.clone() for name, x in locals_of(expected).items()}
    for origin in (wholes if dist.get_rank() == 1 else {}, source):
        for x in locals_of(expected).values():
            x.fill_(-1)
        sync(origin, expected)
        torch.testing.assert_close(locals_of(expected), right, rtol=0, atol=0)
    for name, x in expected.items():
        if isinstance(x, DTensor) and x.device_mesh.get_coordinate() is not None:
            strided = any(isinstance(p, _StridedShard) for p in x.placements)  # torch cannot gather all of those
            if not strided and torch_can_scatter(x.device_mesh, x.placements, x.shape):
                assert torch.equal(x.full_tensor(), wholes[name]), name

    with pytest.raises(affinec.InvalidMapError, match="ranks do not ascend"):
        sync({"x": distribute_tensor(numbered([7]), meshes[1], [Shard(0)])}, {"x": torch.zeros(7)})


def check_fsdp_over_tensor_parallelism():
    """7 rows at FSDP 3 and TP 2 lie elsewhere than `distribute_tensor` would put the same placements."""
    for names, shape in ((("dp", "tp"), (3, 2)), (("dp", "tp"), (2, 3)), (("copies", "dp", "tp"), (1, 3, 2))):
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(6, rows) for rows in (7, 5, 12, 13, 1, 9, 4)))
        wholes = {name: x.clone() for name, x in model.state_dict().items()}
        plan = {"0": ColwiseParallel(), "1": ColwiseParallel(), "2": ColwiseParallel(), "3": ColwiseParallel()}
        parallelize_module(model, mesh["tp"], plan | {"4": ColwiseParallel(), "5": RowwiseParallel()})
        fully_shard(model, mesh=mesh[names[:-1]])
        state = model.state_dict()
        assert isinstance(state["0.weight"].placements[-2], _StridedShard)
        gathered = {name: torch.zeros_like(x) for name, x in wholes.items()}
        sync(state, gathered)
        torch.testing.assert_close(gathered, wholes, rtol=0, atol=0)

        doubled = {name: 2 * x for name, x in locals_of(state).items()}
        sync({name: 2 * x for name, x in wholes.items()}, state)
        torch.testing.assert_close(locals_of(model.state_dict()), doubled, rtol=0, atol=0)


def check_the_fsdp_preset_is_what_fsdp_holds():
    """Only the names matter to the preset, so these sizes need not make a model."""
    sizes = {"q_proj": (7, 5), "k_proj": (2, 5), "v_proj": (13, 5), "o_proj": (5, 7)}
    attention = torch.nn.ModuleDict({name: torch.nn.Linear(size[1], size[0]) for name, size in sizes.items()})
    layer = torch.nn.ModuleDict({"self_attn": attention, "input_layernorm": torch.nn.RMSNorm(5)})
    model = torch.nn.Module()
    model.model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList([layer])})
    wholes = {name: numbered(x.shape, 100 * n) for n, (name, x) in enumerate(model.state_dict().items())}
    model.load_state_dict(wholes)
    mesh = init_device_mesh("cpu", (3, 2), mesh_dim_names=("dp", "tp"))
    plan = {name: RowwiseParallel() if name == "o_proj" else ColwiseParallel() for name in sizes}
    parallelize_module(attention, mesh["tp"], plan)
    fully_shard(model, mesh=mesh["dp"])
    shards = {}
    sync(wholes, shards, target_preset="fsdp:dp=3,tp=2")
    torch.testing.assert_close(shards, locals_of(model.state_dict()), rtol=0, atol=0)


def check_partial_sums_and_averages():
    mesh = DeviceMesh("cpu", [[0, 2, 4], [1, 3, 5]], mesh_dim_names=("a", "b"))
    rank = dist.get_rank()
    a, b = mesh.get_coordinate()

    def addend(key, on, placements):
        return DTensor.from_local(numbered([4, 3]) * 6 * (key + 1), on, placements)

    on_the_mesh = {
        "both": addend(rank, mesh, [Partial(), Partial("avg")]),
        "sharded": addend(rank, mesh, [Partial("avg"), Shard(0)]),
        "replicated": addend(b, mesh, [Replicate(), Partial()]),
    }
    on_its_axes = {"a": addend(a, mesh["a"], [Partial()]), "b": addend(b, mesh["b"], [Partial("avg")])}
    for source in (on_the_mesh | on_its_axes, on_its_axes | {"plain": numbered([3])}):
        sums = {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in source.items()}
        target = {
            name: distribute_tensor(torch.zeros_like(x), mesh, [Shard(0), Replicate()]) for name, x in sums.items()
        }
        sync(source, target)
        torch.testing.assert_close({name: x.full_tensor() for name, x in target.items()}, sums)

    whole = {"x": torch.zeros(4, 3)}
    with pytest.raises(affinec.InvalidMapError, match=r"`x` is placed as Partial\(max\)"):
        sync({"x": addend(rank, mesh, [Partial("max"), Replicate()])}, whole)
    with pytest.raises(affinec.InvalidMapError, match="only a source"):
        sync(whole, {"x": on_the_mesh["both"]})
    with pytest.raises(affinec.InvalidMapError, match="all the ranks of its mesh"):
        sync({"x": on_the_mesh["both"]} if rank else {}, whole)


def check_a_layout_is_the_same_everywhere():
    mesh = DeviceMesh("cpu", [[1, 2], [3, 4]])
    state = {"w": distribute_tensor(numbered([5, 2]), mesh, [Shard(0), Shard(0)])}
    layout = affinec.Layout.from_state_dict(state)
    assert layout.processes == (1, 2, 3, 4)
    assert [layout.shapes(rank)["w"] for rank in range(4)] == [((rows, 2), "float32") for rows in (2, 1, 1, 1)]

    whole = {"w": torch.zeros(5, 2, dtype=torch.bfloat16)}
    plan = affinec.plan_transfers(layout, affinec.Layout.from_state_dict(whole, like=layout))
    affinec.execute_transfers(affinec.compile(plan), state, whole)
    assert torch.equal(whole["w"], numbered([5, 2]).bfloat16())


def all_checks():
    check_random_placements()
    check_fsdp_over_tensor_parallelism()
    check_the_fsdp_preset_is_what_fsdp_holds()
    check_partial_sums_and_averages()
    check_a_layout_is_the_same_everywhere()
    return True


def test_dtensors_on_6_processes():
    assert launch(all_checks, 6) == [True] * 6


def test_the_two_readings_of_a_strided_shard_agree_where_only_one_is_offered():
    for rows, dp, tp in itertools.product(range(1, 26), range(1, 5), range(2, 5)):
        cuts = (Cut(0, 0, tp), Cut(1, 0))
        for d, t in itertools.product(range(dp), range(tp)):
            real = [*torch.arange(rows).chunk(tp), *[torch.arange(0)] * tp][t]
            real = [*real.chunk(dp), *[torch.arange(0)] * dp][d]
            (runs,) = held_runs((rows,), possible_cuts((rows,), cuts, (dp, tp))[0], (dp, tp), (d, t))
            assert [start + i for start, count in runs for i in range(count)] == real.tolist()
