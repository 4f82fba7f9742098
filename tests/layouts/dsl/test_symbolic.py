import itertools
import math
import re

import pytest
import sympy

from affinec.api.layout import parse
from affinec.cli import main
from affinec.errors import AffinecError
from affinec.layouts.dsl.formulas import Analysis, report
from affinec.layouts.dsl.symbolic import formula_of
from affinec.layouts.dsl.syntax import Source
from tests.layouts.dsl.support import spec_of
from tests.random_specs import random_spec

MODEL = """
param H = 48
param TP = 2
param KV = 4
param L = 4
require KV % TP == 0 or TP % KV == 0, "TP must fit the KV heads"
for i in range(L) {
    tensor "l.{i}.up" : bf16[4 * H, H]
    tensor "l.{i}.k" : bf16[KV * 6, H]
}
tensor e : f32[H + 5, H]
layout train on mesh(dp = 3) {
    for t in tensors("*") { "{t}" = chunk(t, 0, dp) }
}
layout serve on mesh(tp = TP) {
    for i in range(L) {
        "l.{i}.up" = split("l.{i}.up", 1, tp).T
        "l.{i}.k" = reshape(split("l.{i}.k", 0, min(TP, KV), tp // max(1, TP // KV)), [-1, 3 * H])
    }
    e = concat([split(pad(e, 0, 8 * TP), 0, tp), e[tp::TP], e[-2:]], 0)
}
reshard train -> serve
"""


def at(formula, values):
    return formula.xreplace({symbol: sympy.Integer(values[symbol.name]) for symbol in formula.free_symbols})


def test_the_formulas_and_conditions_hold_at_other_params():
    analysis = Analysis(Source("m", MODEL), {})
    compiled = 0
    for size, ways, heads in itertools.product((8, 12, 30), (1, 2, 3, 4, 6), (2, 3)):
        params = {"H": size, "TP": ways, "KV": heads}
        allowed = all(at(condition, params) for condition in analysis.conditions())
        try:
            spec = parse(MODEL, params)
        except AffinecError:
            assert not allowed, params
            continue
        assert allowed, params
        compiled += 1
        for header, layout in zip(analysis.headers, (spec.source, spec.target), strict=True):
            for rank in range(layout.size):
                values = params | {"dp": rank, "tp": rank}
                shapes = {name: tuple(at(formula_of(n), values) for n in o.shape) for _, name, o in header.buffers}
                assert shapes == {name: shape for name, (shape, _) in layout.shapes(rank).items()}
    assert 5 < compiled < 25


def test_the_report_gives_shapes_bytes_conditions_and_allowed_sizes():
    lines = report(MODEL, {}, "m")
    assert "  l.*.up : bf16[H/TP, 4*H] for 4 buffers" in lines
    assert "  TP divides KV or KV divides TP  (m:6:1)" in lines
    assert "  TP divides H  (m:17:22)" in lines
    assert "  TP may be 1, 2, 4, 8, 12, 16, 24, 48 (tried 1 to 64)" in lines
    formula = re.fullmatch(r"  bytes a rank: (.*) = .*; fitted at L = 4, 5, 6", [s for s in lines if "bytes" in s][1])[
        1
    ]
    params = {"H": 24, "TP": 4, "KV": 2, "L": 11}
    held = sum(math.prod(b.shapes[v]) * b.dtype.size for _, b, v in parse(MODEL, params).target.held_by(1))
    assert sympy.sympify(formula, params | {"tp": sympy.Integer(1)}).subs(params) == held


def test_the_report_says_where_there_is_no_formula():
    top = 'param N = 3\nparam WIDE = 1\nfor i in range(N) { tensor "t{i}" : u8[2 ** i * (2 if WIDE else 1)] }'
    lines = report(spec_of('flat = concat(tensors("*"), 0)', top=top), {}, "m")
    assert "  flat : u8[14]; no formula in N" in lines
    assert lines[-2:] == [
        "there is no formula beyond these, which decide a branch, a loop or a name:",
        "  WIDE != 0  (m:3:50)",
    ]


@pytest.mark.parametrize("seed", range(12))
def test_the_shapes_of_random_specs_equal_the_compiled_ones(seed):
    text = random_spec(seed, values=True)
    spec = parse(text)
    for header, layout in zip(Analysis(Source("m", text), {}).headers, (spec.source, spec.target), strict=True):
        names, sizes = zip(*layout.mesh, strict=True)
        for rank, position in enumerate(itertools.product(*map(range, sizes))):
            values = dict(zip(names, position, strict=True))
            held = {name: o.shape for ranks, name, o in header.buffers if rank in ranks.ranks}
            shapes = {name: tuple(at(formula_of(size), values) for size in shape) for name, shape in held.items()}
            assert shapes == {name: shape for name, (shape, _) in layout.shapes(rank).items()}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["check", *map(str, arguments)])
    return stop.value.code


def test_the_check_command(tmp_path, capsys):
    path = tmp_path / "m.shard"
    path.write_text(MODEL)
    assert run(path, "-D", "TP=4", "-D", "L=1", "--symbolic") == 0
    assert capsys.readouterr().out.startswith(
        "ok: train (3 ranks) -> serve (4 ranks), 3 tensors\nparams: H = 48, TP = 4"
    )
    assert "TP must fit the KV heads" in run(path, "-D", "TP=3")
    path.write_text(MODEL.replace("chunk(t, 0, dp)", "chunk(t, 0, 4, dp)"))
    assert run(path).startswith("error[A200]")


def test_the_sizes_that_are_listed_pass_the_whole_check():
    text = """
param TP = 2
tensor w : f32[12]
layout a on mesh(r = 1) { w = w }
layout b on mesh(tp = TP) { w = w[tp * (12 // TP) : (tp + 1) * (12 // TP)] }
reshard a -> b
"""
    assert "  TP may be 1, 2, 3, 4, 6, 12 (tried 1 to 64)" in list(report(text, {}, "s.shard"))
