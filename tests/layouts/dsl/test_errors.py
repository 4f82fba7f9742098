import random
import re

import pytest

from affinec.api.layout import load, parse
from affinec.errors import AffinecError, InvalidMapError, LimitError, SpecError
from affinec.layouts.dsl import limits
from affinec.layouts.dsl.load import load_layout
from tests.layouts.dsl.support import spec_of
from tests.random_specs import random_spec

TOP = "tensor w : f32[4, 6]\ntensor n : i32[4, 6]"


def failure(text, params=None):
    with pytest.raises(AffinecError) as caught:
        parse(text, params, "a.shard")
    return caught.value


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        ("x = w +", SpecError, "expected an expression, found the end of the line"),
        ("x = w w", SpecError, "found `w`"),
        ("x = (w]", SpecError, "found `]`"),
        ("x = w $", SpecError, "unexpected character `$`"),
        ('x = "w', SpecError, "never closed"),
        ('"x{r" = w', SpecError, "never closed"),
        ('"x{}" = w', SpecError, "expected an expression, found `}`"),
        ("x = scale(w, 0.5)", SpecError, "`1 / 8`"),
        ("lett x = 1", SpecError, "did you mean `let`"),
        ("x = ww", SpecError, "did you mean `w`"),
        ('x = "w{r}"', SpecError, "unknown tensor `w0`"),
        ("x = spilt(w, 0, r)", SpecError, "did you mean `split`"),
        ("x = w.shap", SpecError, "did you mean `shape`"),
        ("x = split(w, 0)", SpecError, "split(v, axis, parts, index)"),
        ("x = split(w, 0, r)", SpecError, "size 4 does not split into 3 equal parts, in `w`"),
        ("x = split(w, 2, r)", SpecError, "no axis 2"),
        ("x = split(w, 0, 2)", SpecError, "expected a mesh axis"),
        ("x = chunk(w, 0, 2, r)", SpecError, "no part 2 of 2"),
        ("x = chunk(w, 0, 0, 0)", SpecError, "must be positive"),
        ("x = w[: 3 + r]", SpecError, "on rank 2 of `l`, where r = 2"),
        ("x = w[4]", SpecError, "index 4 is out of bounds"),
        ("x = w[0, 0, 0]", SpecError, "too many"),
        ("x = w[::0]", SpecError, "positive, not 0"),
        ("x = w[::-1]", SpecError, "positive, not -1"),
        ("x = w[4 / 2]", SpecError, "`//` divides integers"),
        ("x = w[1 // (r - 1)]", SpecError, "division by zero: 1 // 0"),
        ("x = w[1 % 0]", SpecError, "division by zero"),
        ("x = w[ceildiv(1, 0)]", SpecError, "division by zero"),
        ("x = w[0 ** -1]", SpecError, "division by zero"),
        ("x = w[[0, 1][r]]", SpecError, "a list of 2"),
        ("x = w[f32]", SpecError, "found the dtype f32"),
        ("x = 3", SpecError, "expected a view"),
        ("x = w + w", SpecError, "expected a number"),
        ("x = reshape(w, [5, -1])", SpecError, "cannot reshape [4, 6]"),
        ("x = reshape(w, [-1, -1])", SpecError, "more than one -1"),
        ("x = reshape(w, [-4, -6])", SpecError, "negative"),
        ("x = reshape(w[:0], [0, -1])", SpecError, "cannot reshape"),
        ("x = transpose(w, [0, 0])", SpecError, "not an order"),
        ("x = concat([w, w.T], 0)", SpecError, "part 1 has shape [6, 4]"),
        ("x = concat([w, n], 0)", SpecError, "part 1 is i32"),
        ("x = concat([], 0)", SpecError, "at least one part"),
        ("x = stack([w, w[1:]], 0)", SpecError, "part 1 has shape [3, 6]"),
        ("x = pad(w, 0, 0)", SpecError, "multiple of 0"),
        ("x = strided(w, 1, [4, 6], [6, 1])", InvalidMapError, "element 24 of a tensor of 24"),
        ("x = strided(w, 9, [2], [-1])", InvalidMapError, "negative"),
        ("x = strided(w.T, 0, [2], [1])", SpecError, "whole tensor"),
        ("x = assemble([4, 6], [place(w[:3], [0, 0])])", InvalidMapError, "no piece fills [3:4, 0:6]"),
        ("x = assemble([4, 6], [])", InvalidMapError, "no piece fills [0:4, 0:6]"),
        ("x = assemble([4, 6], [place(w, [r, 0])])", InvalidMapError, "would fill [1:5, 0:6]"),
        ("x = assemble([4, 6], [place(w, [-(2 ** 90), 0])])", InvalidMapError, "out of the bounds"),
        ("x = assemble([], [place(w[0, 0], []), place(w[0, 1], [])])", InvalidMapError, "overlap"),
        ("x = assemble([24], [place(w, [0, 0])])", SpecError, "has 2 axes"),
        ("x = cast(cast(w, f16).T, bf16)", SpecError, "already cast"),
        ("x = cast(concat([cast(w, f32), w], 0), f16)", SpecError, "already cast"),
        ("x = cast(w, i8)", SpecError, "not a floating"),
        ("x = cast(n, f32)", SpecError, "these are i32"),
        ("x = scale(n, 2)", SpecError, "these are i32"),
        ("x = scale(w, r)", InvalidMapError, "zero"),
        ("x = partial(w, r)", InvalidMapError, "target `l` is partial"),
        ("x = partial(partial(w, r), r)", SpecError, "already partial"),
        ("if r > 0 { x = w }\nif r < 2 { x = w }", SpecError, "declared twice (on rank 1"),
        ('require r < 2, "rank {r} of {[1, 2, 4]} in {w}"', SpecError, "rank 2 of 1, 2, 4 in w"),
        ('"{w.T}" = w', SpecError, "no name"),
        ('"" = w', SpecError, "empty"),
        ('import "{r}"', SpecError, "depend on the rank"),
        ("tensor u : f32[1]", SpecError, "inside a layout"),
        ("if w { x = w }", SpecError, "expected a condition"),
        ("for i in 3 { x = w }", SpecError, "expected a list"),
    ],
)
def test_a_fault_in_a_layout_names_its_cause_and_line(body, kind, words):
    error = failure(spec_of(body, "r = 3", TOP))
    assert type(error) is kind
    assert words in str(error)
    assert error.labels[0].span[:2] == ("a.shard", 4 + body.count("\n"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no `reshard`"),
        ("layout a on mesh(r = 1) {", "`{` is never closed"),
        ("param A = 1\nparam A = 2", "param `A` is declared twice"),
        ("param A = [1 / 2]", "an integer, a dtype, a string or None"),
        ("tensor w : f32[1]\ntensor w : f32[1]", "tensor `w` is declared twice"),
        ("tensor w : bflaot16[1]", "did you mean `bfloat16`"),
        ("tensor w : f32[-1]", "negative"),
        ("w = 1", "only in a layout"),
        ("if 1 { let x = 1 }\nrequire x", "unknown name `x`"),
        ("param H = 3\nrequire H % 2 == 0", "is false with H = 3"),
        ("layout a on mesh(r = 0) { }", "positive, not 0"),
        ("layout a on mesh(r = 1, r = 1) { }", "given twice"),
        ("layout a on mesh(r = 2) at [1] { }", "lists 1 processes"),
        ("layout a on mesh(r = 2) at [1, 1] { }", "listed twice"),
        ("layout a on mesh(r = 2) at -1 { }", "negative"),
        ("layout a on mesh(r = 1) { }\nlayout a on mesh(r = 1) { }", "layout `a` is declared twice"),
        ("layout train on mesh(r = 1) { }\nreshard train -> trian", "did you mean `train`"),
        ("reshard a -> b\nreshard a -> b", "one `reshard`"),
        ('import "affinec:../frontend/api"', "is shipped"),
        ('import "no such file.shard"', "cannot read"),
        ('import "."', "not a regular file"),
    ],
)
def test_a_fault_at_the_top_level(text, words):
    error = failure(text)
    assert type(error) is SpecError
    assert words in str(error)
    assert error.labels[0].span.line == 1 + text.count("\n")


def test_an_overlap_shows_both_pieces():
    error = failure(spec_of("qkv = assemble([6, 6], [\n  place(w, [0, 0]),\n  place(w[:2], [4 - r, 0]),\n])", "r = 2"))
    assert type(error) is InvalidMapError
    assert error.message == "two pieces overlap in [3:4, 0:6] (buffer `qkv` on rank 1 of `l`, where r = 1)"
    assert [(span.line, span.column, note) for span, note in error.labels] == [
        (5, 3, "also fills [3:4, 0:6]"),
        (4, 3, "fills [0:4, 0:6]"),
    ]


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"tp": 2}, "did you mean `TP`"),
        ({"TP": "two"}, "neither"),
        ({"TP": 2.0}, "neither"),
        ({"TP": "f16"}, "is an integer"),
    ],
)
def test_bad_params(params, words):
    assert words in str(failure(spec_of("", top="param TP = 1"), params))


def test_faults_of_imports(tmp_path):
    (tmp_path / "a.shard").write_text('import "b.shard"')
    (tmp_path / "b.shard").write_text('\nimport "./a.shard"')
    with pytest.raises(SpecError, match=r"import cycle: a.shard -> b.shard -> a.shard\n.*b.shard:2:8"):
        load(tmp_path / "a.shard")
    (tmp_path / "b.shard").write_text("param TP = 1")
    for statement, words in (("(PT = 1)", "unknown param `PT`"), ("", "one layout, but has 0")):
        with pytest.raises(SpecError, match=words):
            parse(f'import "b.shard" as b {statement}', file=str(tmp_path / "a.shard"))
    with pytest.raises(SpecError, match="no `reshard`"):
        load_layout(spec_of(""))


@pytest.mark.parametrize(
    "text",
    [
        "let x = 9 ** 9 ** 9",
        "let x = (1 / 3) ** 10 ** 9",
        "let x = " + "9" * 5000,
        "let x = 2\n" + "let x = x * x\n" * 40,
        "for i in range(10 ** 12) { }",
        "for i in range(10 ** 30) { }",
        "for i in range(10 ** 6) { for j in range(10 ** 6) { } }",
        "let x = [0 for i in range(10 ** 4) for j in range(10 ** 4) for k in range(10 ** 4) if 0]",
        "let x = [1]\n" + "let x = x + x\n" * 60,
        "let x = [1] * 10 ** 12",
        "let x = " + "(" * 5000 + "1" + ")" * 5000,
        "let x = " + "[" * 5000,
        "if 1 {" * 5000,
        "let x = " + "1 + " * 10000 + "1",
        "let x = " + "-" * 10000 + "1",
        "let x = [0" + " for i in [1]" * 5000 + "]",
        "tensor w : f32[2 ** 32, 2 ** 32]",
        "tensor w : f32[0, 2 ** 64]",
        "tensor w : f32[" + "1, " * 100 + "]",
        "layout a on mesh(a = 10 ** 6, b = 10 ** 6) { }",
        "layout a on mesh(a = 2) at 2 ** 64 { }",
        spec_of("x = pad(w, 0, 2 ** 62)"),
        spec_of("x = strided(w, 0, [2 ** 40, 2 ** 40], [0, 0])"),
        spec_of("x = flatten(w.T)[:: 10 ** 8 + 1]", top="tensor w : u8[10 ** 8, 10 ** 8]"),
    ],
    ids=lambda text: text[:40],
)
def test_limits(text):
    error = failure(text)
    assert type(error) is LimitError
    assert error.labels


def test_doubling_a_view_or_an_import_meets_a_limit(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_PIECES", 1000)
    monkeypatch.setattr(limits, "MAX_STEPS", 1_000_000)
    assert "pieces" in failure(spec_of("let v = w\n" + "let v = concat([v, v], 0)\n" * 50)).message
    for number in range(30):
        (tmp_path / f"{number}.shard").write_text(f'import "{number + 1}.shard"\n' * 2 * (number < 29))
    with pytest.raises(LimitError, match="steps"):
        load(tmp_path / "0.shard")


def test_damaged_specs_raise_only_affinec_errors():
    words = [
        "0",
        "-1",
        "7",
        "2 ** 70",
        "1 / 2",
        "[]",
        "[a]",
        "a",
        "t0",
        "f32",
        "range(a)",
        "t0.shape",
        "(t0 if a else 1)",
    ]
    refused = 0
    for seed in range(400):
        rng = random.Random(seed)
        tokens = re.findall(r"\w+|\s+|.", random_spec(seed % 50, values=True))
        at = rng.choice([at for at, token in enumerate(tokens) if token.isalnum() or seed % 4 == 0])
        tokens[at] = rng.choice([rng.choice(words), rng.choice(words), rng.choice(tokens)])
        try:
            parse("".join(tokens))
        except AffinecError as error:
            refused += 1
            assert error.labels, error
    assert 200 < refused < 400
