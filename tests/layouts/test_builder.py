"""The layout builder, used as a new source of layouts would use it."""

import re
import textwrap
from fractions import Fraction

import pytest
import torch

import affinec
from affinec.ir.dtypes import DType
from affinec.ir.layout import Tensor
from affinec.layouts import builder as builder_module
from affinec.layouts.builder import Encoding, LayoutBuilder, Shard
from tests.layouts.dsl.support import expand

F32 = DType.f32


def columns(start, count, encoding=None):
    shard = Shard((2, count))
    shard.add(0, (2, 4), start=(0, start), size=(2, count), at=(0, 0), encoding=encoding)
    return shard


@pytest.fixture
def builder():
    return LayoutBuilder(Tensor(name, F32, (2, 4)) for name in "ab")


def test_the_example_of_the_docstring_is_the_layout_that_it_draws():
    names = {"DType": DType, "Tensor": Tensor, "LayoutBuilder": LayoutBuilder, "Shard": Shard}
    exec(textwrap.dedent(re.search(r"(?s)    builder = .*?\n\n", builder_module.__doc__)[0]), names)
    layout = names["layout"]
    assert (layout.mesh, layout.processes) == ((("rank", 2),), (0, 1))
    assert [expand(layout, rank)["flat"][1].tolist() for rank in (0, 1)] == [[1, 2, 3, 4], [5, 6, 7, 0]]


def test_two_built_layouts_compile_and_run(builder):
    halves = builder.sharding({0: columns(0, 2), 1: columns(2, 2, Encoding(Fraction(2)))})
    for name in "ab":
        builder.add(name, F32, halves, [name])
    source = builder.finish("columns")
    fused = Shard((2, 9))
    for slot in (0, 1):
        fused.add(slot, (2, 4), start=(0, 0), size=(2, 4), at=(0, 4 * slot))
    fused.pad(size=(2, 1), at=(0, 8))
    builder.add("fused", F32, builder.sharding({0: fused}), ["b", "a"])
    program = affinec.compile(affinec.plan_transfers(source, builder.finish("fused")))

    a, b = torch.arange(1.0, 17.0).view(2, 2, 4)
    sources = {0: {"a": a[:, :2].clone(), "b": b[:, :2].clone()}, 1: {"a": 2 * a[:, 2:], "b": 2 * b[:, 2:]}}
    target = affinec.run_local(program, sources)[0]["fused"]
    assert torch.equal(target, torch.cat([b, a, torch.zeros(2, 1)], 1))


def test_equal_geometry_is_one_object_and_replicas_are_one_variant(builder):
    for name in "ab":
        builder.add(name, F32, builder.sharding({rank: columns(rank % 2 * 2, 2) for rank in (3, 0, 1, 2)}), [name])
    first, second = builder.finish("l", (("dp", 2), ("tp", 2)), [4, 5, 6, 7]).buffers
    assert first.spread.variants.tolist() == [0, 1, 0, 1]
    assert first.spread is second.spread and first.shapes is second.shapes
    assert first.parts[0].pieces is second.parts[0].pieces


@pytest.mark.parametrize(
    ("start", "size", "at"),
    [((0, 3), (2, 2), (0, 0)), ((0, 0), (2, 2), (1, 0)), ((-1, 0), (1, 1), (0, 0)), ((0,), (2,), (0,))],
)
def test_a_box_out_of_bounds_is_refused(start, size, at):
    with pytest.raises(affinec.InvalidMapError, match="out of the bounds"):
        Shard((2, 2)).add(0, (2, 4), start, size, at)


def test_wrong_tensors_ranks_and_second_buffers_are_refused(builder):
    builder.tensors["small"] = Tensor("small", F32, (2, 2))
    for name in ("absent", "small"):
        with pytest.raises(affinec.InvalidMapError, match=f"needs a tensor `{name}` of 8 elements"):
            builder.add("x", F32, builder.sharding({0: columns(0, 2)}), [name])
    for rank in (0, 2):
        builder.add("x", F32, builder.sharding({rank: columns(0, 2)}), ["a"])
    with pytest.raises(affinec.SpecError, match="`x` is declared twice"):
        builder.add("x", F32, builder.sharding({1: columns(0, 2), 2: columns(2, 2)}), ["a"])
    with pytest.raises(affinec.InvalidMapError, match="rank 2 has a buffer, but the mesh of `l` has 2 ranks"):
        builder.finish("l", (("dp", 2),))
