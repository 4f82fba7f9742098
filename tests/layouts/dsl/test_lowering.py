import json
import math
import random
from pathlib import Path

import pytest

from affinec.api.layout import load, parse
from affinec.layouts.dsl.reference import Reference
from tests.layouts.dsl.support import assert_matches_numpy, expand, spec_of
from tests.random_specs import Expr, random_spec, rearranged, some_of

CASES = sorted((Path(__file__).parents[2] / "cases").glob("*.shard"))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_the_layouts_and_the_oracle_give_the_listed_buffers(path):
    spec, reference = load(path), Reference.load(path)
    listed = json.loads(path.with_suffix(".json").read_text())
    for side, layout in (("source", spec.source), ("target", spec.target)):
        for rank in range(layout.size):
            expected = listed[side].get(str(rank), {})
            assert {name: ids.tolist() for name, (_, ids, _) in expand(layout, rank).items()} == expected
            assert {name: held.ids.tolist() for name, held in reference.buffers(side, rank).items()} == expected


@pytest.mark.parametrize("values", [False, True])
def test_random_specs_match_numpy(values):
    for seed in range(80):
        assert_matches_numpy(random_spec(seed, values, max_processes=6))


def long_chain(seed):
    rng = random.Random(seed)
    view = Expr("w", tuple(rng.randint(1, 14) for _ in range(rng.randint(1, 3))))
    top, lines = f"tensor w : i32{list(view.shape)}", []
    for number in range(8):
        if math.prod(view.shape) < 3000:
            view = rng.choice((rearranged, rearranged, some_of))(rng, view)
            lines += [f"let v = {view.text}", f"b{number} = v"]
            view = Expr("v", view.shape)
    return spec_of("\n".join(lines), top=top)


def test_long_chains_of_views_match_numpy():
    for seed in range(200):
        assert_matches_numpy(long_chain(seed))


@pytest.mark.parametrize(
    ("view", "most"),
    [
        ("w[r::7]", 1),
        ("reshape(w, [-1, 4, 8])[r::3, 1::2]", 1),
        ("flatten(split(w, 1, r))", 1),
        ("reshape(w.T, [-1, 10])", 1),
        ("flatten(split(w, 1, r))[5:-7]", 3),
        ("flatten(w.T)[12345:-7]", 3),
        ("flatten(split(w, 1, r))[1::3]", 12),
        (
            "chunk(reshape(concat([reshape(t, [8, -1, 4096]) for t in [w, u]], 1), [-1, 4096]), 0, 3, r % 3)",
            6,
        ),
        ("reshape(concat([w, u], 1), [-1, 1024]).T[r::4]", 2),
        ("reshape(flatten(split(w, 1, r))[3:-1021], [-1, 1024])[:, 2:9]", 6),
    ],
)
def test_views_of_huge_tensors_stay_a_few_pieces(view, most):
    top = "tensor w : bf16[10 ** 9, 4096]\ntensor u : bf16[10 ** 9, 4096]"
    (buffer,) = parse(spec_of(f"b = {view}", "r = 4", top)).source.buffers
    for variant, shape in enumerate(buffer.shapes):
        blocks = [part.pieces.of(variant) for part in buffer.parts]
        assert sum(map(len, blocks)) <= most
        assert sum(int(block.sizes.sum()) for block in blocks) == math.prod(shape)


@pytest.mark.parametrize("step", [2, 3, 7])
@pytest.mark.parametrize("stepped", range(3))
@pytest.mark.parametrize("padded", range(3))
def test_a_step_through_padding_is_not_unrolled(padded, stepped, step):
    body = f"b = pad(w, {padded}, 8)[{':, ' * stepped}1::{step}]"
    assert_matches_numpy(spec_of(body, top="tensor w : f32[11, 9, 5]"))
    (buffer,) = parse(spec_of(body, top="tensor w : f32[10 ** 6 + 1, 1001, 1003]")).source.buffers
    assert len(buffer.parts[0].pieces.blocks) <= 3
    assert buffer.padding is None or len(buffer.padding.blocks) <= 3


def test_layers_of_one_shape_share_their_geometry_and_replicas_share_a_variant():
    top = "tensor a : f32[8, 4]\ntensor b : f32[8, 4]"
    first, second = parse(spec_of("a = split(a, 0, tp)\nb = split(b, 0, tp)", "dp = 3, tp = 2", top)).source.buffers
    assert first.parts[0].pieces is second.parts[0].pieces
    assert first.spread is second.spread
    assert first.spread.variants.tolist() == [0, 1, 0, 1, 0, 1]


def test_stacked_experts_share_their_pieces():
    top = 'for e in range(6) { tensor "e.{e}" : f32[4, 4] }'
    body = 'w = stack([split("e.{ep * 3 + e}", 1, tp) for e in range(3)], 0)'
    buffers = assert_matches_numpy(spec_of(body, "ep = 2, tp = 2", top)).source.buffers
    assert [[part.base for part in buffer.parts] for buffer in buffers] == [[0, 8, 16]] * 2
    assert len({id(part.pieces) for buffer in buffers for part in buffer.parts}) == 1


@pytest.mark.parametrize(
    "body",
    [
        'let t = w if a == 1 else u\nlet k = 2 if b else 1\nx = t[b::k]\n"y{k}" = t',
        "let sizes = [1, 0, 3]\nx = w[sum(sizes[:b]) : sum(sizes[: b + 1])]",
        "let v = chunk(w, 0, b)\nif v.numel > 0 and a == 0 or b == 2 { x = v[:, a] } else { y = v.T }",
        'for i in range(a, b + 1) { for j in [i, a + 3] { "x{i}.{j}" = w[i, j:] } }',
        "let parts = [w[i] for i in range(b + 1)]\nif a { x = stack(parts, a) } else if b in [0, 2] { x = parts[-1] }",
        "x = cast(w, [bf16, f16][a])\ny = scale(concat([scale(w, b + 1), u], 0), 1 / 3)",
        "let axis = a if b == 0 else b\nx = chunk(w, a, axis)\ny = w[: axis.size]",
        "x = [w, u][a][..., b]\nlet r = w[0] if a else w\ny = r[: r.ndim]",
        "x = w[0 < b < 2, a != b]\ny = w[[b, a] == [1, 1]]\nz = w[min(a, b), max([a, b, 1])]",
    ],
)
def test_values_that_differ_by_rank_match_numpy(body):
    top = "tensor w : f32[4, 6]\ntensor u : f32[5, 6]"
    assert_matches_numpy(spec_of(body, "a = 2, b = 3", top))
