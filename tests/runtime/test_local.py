"""Whole programs in one process, against the listed cases and NumPy's views."""

import random

import numpy as np
import pytest
import torch

import affinec
from affinec import StagingBudget, TransferError
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.runtime.bind.buffers import TensorSpace
from affinec.runtime.local import LocalTransfer
from affinec.trial.run import filled
from tests.random_specs import random_spec
from tests.support import CASES, POISON, compiled, listed, random_options, same, scattered


@pytest.mark.parametrize("budget", [None, StagingBudget(32, 32), StagingBudget(8, 8)], ids=["default", "32", "8"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_cases(path, budget):
    program = affinec.compile(affinec.load(path), budget=budget)
    got, wanted = (
        affinec.run_local(program, listed(path, "source", program.source)),
        listed(path, "target", program.target),
    )
    assert got.keys() == wanted.keys() and all(same(got[rank], wanted[rank]) for rank in wanted)


def check_random_spec(seed, values):
    rng = random.Random(seed)
    program, samples = compiled(random_spec(seed, values, 6), **random_options(seed))
    sources = {rank: samples.sources(rank) for rank in range(program.source.size)}
    targets = {rank: filled(program.target, rank, POISON) for rank in range(program.target.size)}
    spaced = []
    for side in (sources, targets) if seed % 2 else ():
        for buffers in side.values():
            for name in buffers:
                buffers[name], memory = scattered(buffers[name], rng)
                spaced += [(buffers[name], memory)] * (side is targets)
    LocalTransfer(program, sources, targets).run()
    assert [fault for rank in targets for fault in samples.faults(rank, targets[rank])] == [], seed
    for view, memory in spaced:
        size = view.element_size()
        memory.as_strided(
            (*view.shape, size), (*(s * size for s in view.stride()), 1), view.storage_offset() * size
        ).fill_(POISON)
        assert (memory == POISON).all(), seed


@pytest.mark.parametrize("values", [False, True])
def test_random_specs_match_numpy_bit_for_bit(values):
    for seed in range(150):
        check_random_spec(seed, values)


def test_the_oracle_notices_one_wrong_bit():
    for view in ("w", "cast(w, bf16)"):
        program, samples = compiled(two_layouts("tensor w : f32[4, 4]", "w = w", f"w = {view}"))
        target = affinec.run_local(program, {0: samples.sources(0)})[0]
        assert samples.faults(0, target) == []
        target["w"].view(torch.uint8)[2, 0] ^= 1
        assert samples.faults(0, target) == ["`w` on target rank 0 has 1 wrong elements, the first at [2, 0]"]


def two_layouts(tensors, source, target, meshes=("r = 1", "r = 1")):
    layouts = zip("ab", meshes, (source, target), strict=True)
    blocks = [f"layout {name} on mesh({mesh}) {{\n{body}\n}}" for name, mesh, body in layouts]
    return "\n".join([tensors, *blocks, "reshard a -> b"])


def program_of(*arguments, **options):
    return affinec.compile(affinec.parse(two_layouts(*arguments)), **options)


def test_the_replica_that_keeps_the_targets_precision_is_read():
    source = "w = cast(w, bf16) if r == 0 else cast(w, f16) if r == 1 else w"
    target = "full = w\nhalf = cast(w, f16)\nsmall = cast(w, f8e4m3)"
    program = program_of("tensor w : f32[3]", source, target, ("r = 3", "r = 1"))
    w = torch.tensor([1 + 2**-20, 1 + 2**-4 + 2**-20, 3.3])
    got = affinec.run_local(program, {0: {"w": w.bfloat16()}, 1: {"w": w.half()}, 2: {"w": w}})[0]
    assert same(got, {"full": w, "half": w.half(), "small": w.to(torch.float8_e4m3fn)})


def test_the_ratio_of_scales_is_applied_once():
    program = program_of("tensor w : bf16[256]", "w = scale(w, 1 / 3)", "w = scale(w, 5 / 7)")
    stored = torch.linspace(-9, 9, 256).bfloat16()
    assert same(affinec.run_local(program, {0: {"w": stored}})[0], {"w": (stored.float() * (15 / 7)).bfloat16()})


@pytest.mark.parametrize("budget", [None, StagingBudget(4, 12), StagingBudget(16, 256)])
def test_all_replicas_sum_one_group_of_addends_in_mesh_order(budget):
    meshes = ("copy = 2, tp = 3", "r = 6")
    program = program_of("tensor w : f32[50]", "w = partial(w, tp)", "w = w", meshes, budget=budget)
    a, b, c = torch.randn(3, 50, generator=torch.Generator().manual_seed(0)) * torch.tensor([[1e4], [1], [1e-2]])
    got = affinec.run_local(program, {rank: {"w": w} for rank, w in enumerate([a, b, c, c, b, a])})
    assert not torch.equal(a + b + c, c + b + a)
    assert any(all(torch.equal(got[rank]["w"], total) for rank in range(6)) for total in (a + b + c, c + b + a))


def test_a_sum_says_how_much_staging_it_needs():
    with pytest.raises(affinec.LimitError, match="one element of each addend, 28 bytes"):
        program_of("tensor w : f32[50]", "w = partial(w, r)", "w = w", ("r = 8", "r = 8"), budget=StagingBudget(8, 8))


@pytest.mark.parametrize("budget", [None, StagingBudget(4, 12), StagingBudget(16, 256)])
@pytest.mark.parametrize("elements", [40, 1 << 19])
def test_an_all_reduce_in_place_on_views_with_an_offset(budget, elements):
    elements = elements if budget is None else elements % 999
    program = program_of(f"tensor w : f32[{elements}]", "w = partial(w, r)", "w = w", ("r = 4", "r = 4"), budget=budget)
    flat = torch.randn(4, elements + 3)
    before, buffers = flat.clone(), {rank: {"w": flat[rank, 3:]} for rank in range(4)}
    LocalTransfer(program, buffers, buffers).run()
    assert torch.equal(flat[:, 3:], sum(before[:, 3:]).expand(4, -1)) and torch.equal(flat[:, :3], before[:, :3])


def test_an_all_gather_and_a_rescale_in_place():
    program = program_of("tensor w : f32[4, 6]", "w = split(w, 1, r)", "w = scale(w, 2)", ("r = 2", "r = 2"))
    whole = torch.arange(24.0).view(4, 6)
    targets = {rank: {"w": whole * (torch.arange(6) // 3 == rank)} for rank in range(2)}
    LocalTransfer(program, {rank: {"w": targets[rank]["w"].chunk(2, 1)[rank]} for rank in range(2)}, targets).run()
    assert all(torch.equal(target["w"], 2 * whole) for target in targets.values())


def test_an_element_that_is_held_twice_is_rescaled_in_place_once():
    program = program_of(
        "tensor w : f32[2]", "x = concat([w, w], 0)\ny = w", "x = scale(concat([w, w], 0), 2)\ny = scale(w, 2)"
    )
    buffers = {"x": torch.ones(4), "y": torch.ones(2)}
    affinec.execute_transfers(program, buffers, buffers)
    assert buffers["x"].tolist() + buffers["y"].tolist() == [2] * 6


def test_an_all_gather_in_place_with_padding():
    program = program_of("tensor w : f32[5]", "w = split(pad(w, 0, 8), 0, r)", "w = pad(w, 0, 8)", ("r = 4", "r = 4"))
    targets = {rank: {"w": torch.arange(1.0, 9.0) * (torch.arange(8) // 2 == rank)} for rank in range(4)}
    LocalTransfer(program, {rank: {"w": targets[rank]["w"].chunk(4)[rank]} for rank in range(4)}, targets).run()
    assert all(target["w"].tolist() == [1, 2, 3, 4, 5, 0, 0, 0] for target in targets.values())


def test_a_targets_padding_may_not_lie_on_a_source():
    program = program_of("tensor w : f32[4]", "w = w", "w = pad(w[:3], 0, 4)\nlast = w[3]")
    shared = torch.ones(4)
    with pytest.raises(TransferError, match="share memory"):
        affinec.prepare(program, {"w": shared}, {"w": shared, "last": torch.ones(())})


@pytest.mark.parametrize("view", ["pad(e, 0, 4)", "scale(pad(e, 0, 4), 2)"])
def test_tied_targets_may_be_one_tensor(view):
    program = program_of(
        "tensor e : f32[7]", "e = split(pad(e, 0, 4), 0, r)", f"e = {view}\nhead = {view}", ("r = 2", "r = 1")
    )
    e, shared = torch.arange(1.0, 9.0), torch.full((8,), -1.0)
    LocalTransfer(program, {0: {"e": e[:4]}, 1: {"e": e[4:]}}, {0: {"e": shared, "head": shared}}).run()
    assert shared.tolist() == [value * (1 + ("scale" in view)) for value in [1, 2, 3, 4, 5, 6, 7, 0]]


def test_overlaps_that_could_go_wrong_are_refused_and_interleaved_views_are_not():
    program = program_of("tensor x : f32[4]\ntensor y : f32[4]", "x = x\ny = y", "x = x\ny = y")
    flat, x, y = torch.arange(12.0), torch.ones(4), torch.ones(4)
    for source, target in [
        ({"x": flat[:4], "y": y}, {"x": flat[2:6], "y": x}),
        ({"x": x, "y": y}, {"x": y, "y": x}),
        ({"x": x, "y": y}, {"x": flat[:4], "y": flat[:4]}),
    ]:
        with pytest.raises(TransferError, match="share memory"):
            LocalTransfer(program, {0: source}, {0: target})
    LocalTransfer(program, {0: {"x": flat[0::3], "y": y}}, {0: {"x": flat[1::3], "y": flat[2::3]}}).run()
    assert flat.tolist() == [0, 0, 1, 3, 3, 1, 6, 6, 1, 9, 9, 1]


def freed():
    tensor = torch.zeros(2, 3)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"wieght": torch.zeros(2, 3)}, "is missing .did you mean `wieght`"),
        (lambda: {"weight": torch.zeros(3, 2)}, r"shape \[3, 2\], not \[2, 3\]"),
        (lambda: {"weight": torch.zeros(2, 3).half()}, "torch.float16, not torch.float32"),
        (lambda: {"weight": torch.zeros(2, 3, device="meta")}, "device meta"),
        (lambda: {"weight": torch.zeros(2, 3).to_sparse()}, "not a plain strided tensor"),
        (lambda: {"weight": torch.zeros(2, 3).numpy()}, "ndarray, not a tensor"),
        (lambda: {"weight": torch.zeros(3).expand(2, 3)}, "may share memory"),
        (lambda: {"weight": freed()}, "has no memory"),
    ],
)
def test_a_wrong_buffer_is_refused(make, message):
    program = program_of("tensor weight : f32[2, 3]", "weight = weight", "weight = weight")
    with pytest.raises(TransferError, match=f"target buffer `weight` of rank 0 .*{message}"):
        affinec.prepare(program, {"weight": torch.ones(2, 3)}, make())


def test_parameters_are_filled_and_autograd_hears_of_it():
    program = program_of("tensor w : f32[2, 3]", "w = w", "w = w")
    weight = torch.nn.Parameter(torch.zeros(2, 3))
    loss = (weight * weight).sum()
    with affinec.prepare(program, {"w": torch.ones(3).expand(2, 3), "step": 3}, {"w": weight}) as transfer:
        transfer.run()
    assert transfer.ignored == ["step"] and weight.sum() == 6
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_past_two_to_the_31():
    rows = (1 << 31) + 8
    program = program_of(f'tensor w : u8[{rows}, 2]\ndrop "w"', "w = w", f"w = w[{rows - 4}:, 1]")
    source, target = torch.empty(rows, 2, dtype=torch.uint8), torch.empty(3 << 30, dtype=torch.uint8)[-4:]
    source[-4:, 1] = torch.arange(4)
    affinec.execute_transfers(program, {"w": source}, {"w": target})
    assert target.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("side", [0, 1], ids=["source", "target"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda tensor: tensor.view(torch.float16),
        lambda tensor: tensor.view(torch.int16),
        lambda tensor: tensor._neg_view(),
    ],
    ids=["f16", "i16", "negated"],
)
def test_a_buffer_that_is_read_otherwise_at_the_same_address_is_noticed(side, replace):
    program = program_of("tensor w : bf16[4, 4]", "w = w", "w = w")
    sides = [{"w": torch.ones(4, 4, dtype=torch.bfloat16)} for _ in range(2)]
    with affinec.prepare(program, *sides) as transfer:
        sides[side]["w"] = replace(sides[side]["w"])
        with pytest.raises(TransferError, match=r"buffer `w` of rank 0 (has the dtype|is not a plain)"):
            transfer.run(verify=True)


@pytest.mark.parametrize("view", ["w[::2]", "w[1::3, 1::2]", "w[:, ::2]"])
def test_steps_through_padded_rows_in_place_and_not(view):
    program = program_of('tensor w : f32[12, 4]\ndrop "w"', "w = w", f"w = {view}")
    w = torch.arange(12 * 7.0).reshape(12, 7)[:, :4]
    index = {"w[::2]": np.s_[::2], "w[1::3, 1::2]": np.s_[1::3, 1::2], "w[:, ::2]": np.s_[:, ::2]}[view]
    wanted = w[index].clone()
    for target in (w[index], torch.zeros_like(wanted)):
        affinec.execute_transfers(program, {"w": w}, {"w": target})
        assert torch.equal(target, wanted)


def test_steps_through_padded_rows_are_not_unrolled():
    rows = 1_000_000
    space = TensorSpace({0: torch.empty(rows, 7)[:, :4]}, 1)
    every_other_row = Blocks(ints([[rows // 2, 4]]), ints([[0]]), ints([[[8, 1]]]))
    _, blocks = space.resolve(every_other_row, 0, ints([0]), ints([4]))
    assert (blocks.shape.tolist(), blocks.strides.tolist()) == ([[rows // 2, 4]], [[[56, 4]]])
