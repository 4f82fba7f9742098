"""Strings, functions, None, elif and unpacking."""

import re
from pathlib import Path

import pytest

from affinec.api.layout import parse
from affinec.errors import LimitError, SpecError
from affinec.layouts.dsl import limits
from affinec.layouts.dsl.formulas import report
from tests.layouts.dsl.support import assert_matches_numpy, expand, spec_of

TOP = 'tensor w : f32[4, 6]\ntensor "a.0.q" : f32[6, 6]'


def value(expression, before=""):
    return parse(spec_of("", top=f"{TOP}\n{before}\nparam X = {expression}")).params["X"]


@pytest.mark.parametrize(
    "expression",
    [
        '"a." + "b"',
        '"a.b.a".replace("a", "xy")',
        '["a.b".startswith("a."), "a.b".endswith("a"), "." in "a.b", "c" not in "a.b", "a" == "b", "a" in ["b", "a"]]',
        '"a.b".removeprefix("a.") + "a.b".removesuffix(".b")',
        '"-".join("a.0.q".split(".")[::-1])',
        'int("a.12.q".split(".")[1]) + 1',
        '["" or "x", None or 3, None is None, [] is not None, None == 0, "a" != None, None in [1, None], not None]',
        "[i * a + b for i, [a, b] in enumerate(zip([1, 2], [3, 4]))]",
        "[any([0, 2]), any([]), all([1, 0]), all(x for x in [1, 2]), [1, 2, 3][None:2]]",
    ],
)
def test_an_expression_means_what_it_does_in_python(expression):
    assert value(expression) == eval(expression)


def test_a_string_means_a_tensor_where_a_view_is_expected():
    names = (
        '[s.shape, s[0].ndim, s == w, s in tensors("a*"), w in [s, "w"], tensors(s)[0].name, concat([w, s], 0).numel]'
    )
    assert value(names, 'let s = "a.{0}." + "q"') == [[6, 6], 1, 0, 1, 1, "a.0.q", 60]
    assert value('[cast(w, None) == w, w.dtype.is_floating_point, i8.is_floating_point, "w".endswith(["x", "w"])]') == [
        *(1, 1, 0, 1)
    ]


def test_the_new_words_are_still_names():
    words = ["def", "return", "elif", "is", "None", "none", "config", "zip", "int"]
    top = "\n".join(f"tensor {word} : f32[2]" for word in words)
    body = "\n".join(f"if r {{ }}\n{word} = {word}[r:]\nlet {word} = 1\nfor {word} in [{word}] {{ }}" for word in words)
    assert list(assert_matches_numpy(spec_of(body, "r = 2", top)).target.shapes(1)) == words


WITH_FUNCTIONS = """
def cut(t, axis, along = 0) {
    let size, _ = t.shape
    for n in range(3) {
        if n == axis { return chunk(t, along, axis) if n else t[: size // 2] }
    }
    return t
}
def name(n) = "even" if n % 2 == 0 else "odd"
def both(prefix, t, n = r) {
    let kind, v = [name(n), cut(t, n)]
    "{prefix}.{kind}" = v
    if n == 0 { "{prefix}.first" = t } elif n == 1 { "{prefix}.second" = t.T }
    elif n == 2 { }
    else { "{prefix}.last" = t[0] }
}
for prefix, t in [["x", w], ["y", "a.0.q"]] { both(prefix, t = t) }
"""
WRITTEN_OUT = """
if r == 0 { "P.even" = T[: T.shape[0] // 2] }
if r == 1 { "P.odd" = chunk(T, 0, 4, 1) }
if r == 2 { "P.even" = chunk(T, 0, 4, 2) }
if r == 3 { "P.odd" = T }
if r == 0 { "P.first" = T }
if r == 1 { "P.second" = transpose(T, [1, 0]) }
if r == 3 { "P.last" = T[0] }
"""


def test_functions_mean_their_bodies_on_every_rank():
    plain = "".join(WRITTEN_OUT.replace("P", p).replace("T", t) for p, t in [("x", "w"), ("y", '"a.0.q"')])
    layouts = [assert_matches_numpy(spec_of(body, "r = 4", TOP)).target for body in (WITH_FUNCTIONS, plain)]
    for rank in range(4):
        got, wanted = ({name: ids.tolist() for name, (_, ids, _) in expand(each, rank).items()} for each in layouts)
        assert got == wanted


def test_a_function_sees_the_names_before_its_def():
    assert value("[f(), max(1, 2)]", "let n = 1\ndef f() = n\nlet n = 2\ndef max(a, b) = max([a, b]) + 1") == [1, 3]


def test_a_call_sees_the_tensors_and_params_declared_since_the_last_one():
    before = """def count() = len(tensors("*"))\ndef size() = w if w in [None] else 0\nlet first = count()
        tensor v : f32[1]\nlet second = [count(), size()]\nparam w = None"""
    assert value("[first, second, size()]", before) == [2, [3, 0], None]


def test_a_function_of_a_layout_gives_each_rank_its_own_result():
    body = 'def name() = "x{r}"\ndef row(t) = t[r]\n"{name()}" = row("w")'
    layout = assert_matches_numpy(spec_of(body, "r = 2", TOP)).target
    assert [expand(layout, r)[f"x{r}"][1][0] for r in range(2)] == [1, 7]


def with_imported(tmp_path, before, library, after=""):
    """The arguments of `parse`, for a spec whose one layout is imported."""
    (tmp_path / "lib.shard").write_text(library)
    return f'{TOP}\n{before}\nimport "lib.shard" as a\n{after}\nreshard a -> a', None, str(tmp_path / "a.shard")


ASKS_OUTER = 'param N = 9\nlayout l on mesh(r = 2) { "{outer(name(r), 0)}.{outer(N, 7)}" = w }'


@pytest.mark.parametrize(
    ("before", "after", "names"),
    [
        ("", "", ["0.7", "0.7"]),
        ("param N = 3\ndef name(r) = N + r", "", ["3.3", "4.3"]),
        ("let N = 3\ndef name(r) = outer(name(r), 5)", "", ["5.7", "5.7"]),
        ("", "param N = 3\ndef name(r) = N + r", ["0.7", "0.7"]),
    ],
)
def test_outer_reads_the_params_and_functions_before_the_import(tmp_path, before, after, names):
    layout = assert_matches_numpy(*with_imported(tmp_path, before, ASKS_OUTER, after)).target
    assert [name for rank in range(2) for name in layout.shapes(rank)] == names


def test_require_all_held_names_what_is_neither_held_nor_dropped(tmp_path):
    library = 'layout l on mesh(r = 2) { if r { x = w[0] } }\nrequire_all_held("add it")'
    with pytest.raises(SpecError, match=r"`l` does not know 1 of the tensors, such as a\.0\.q(?s:.*)add it"):
        parse(*with_imported(tmp_path, "tensor empty : f32[0]", library))
    assert list(assert_matches_numpy(*with_imported(tmp_path, 'drop "a.*"', library)).target.shapes(1)) == ["x"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('require_all_held("a")', "after a layout"),
        ('layout l on mesh(r = 1) { }\nrequire_all_held(advice = "a")', "with no `advice=`"),
        ('param N = config(key = "n")', "with no `key=`"),
        ("let n = outer(1, 2)", "the name of a param, or a call"),
    ],
)
def test_a_built_in_that_is_written_wrongly(text, words):
    with pytest.raises(SpecError, match=words):
        parse(text)


def test_an_import_shares_functions_and_sets_defaults(tmp_path):
    (tmp_path / "lib.shard").write_text('param N = 1\nparam M\ndef declare(name) { tensor "{name}" : f32[N, M] }')
    text, file = spec_of("x = t", top='import "lib.shard" (N = 2, M = 3)\ndeclare("t")'), str(tmp_path / "a.shard")
    assert parse(text, file=file).source.tensors["t"].shape == (2, 3)
    assert parse(text, {"M": "5"}, file).source.tensors["t"].shape == (2, 5)
    with pytest.raises(SpecError, match=r"unknown param `n`(?s:.*)did you mean `N`"):
        parse(text.replace("N = 2", "n = 2"), file=file)


def test_formulas_pass_through_functions():
    top = 'param H = 8\nparam TP = 2\nparam P = "l."\nparam D = None\ntensor w : f32[H, 6]\nrequire D is None or D\n'
    top += (
        "def rows(t, axis) {\nlet h, _ = t.shape\nif h in [None, 0] { return t }\nreturn split(cast(t, D), 0, axis)\n}"
    )
    lines = report(spec_of('"{P + w.name}" = rows(w, tp)', "tp = TP", top), {}, "a.shard")
    assert lines[0] == 'params: H = 8, TP = 2, P = "l.", D = None'
    assert "  l.w : f32[H/TP, 6]" in lines
    assert lines[-1].startswith("  TP may be 1, 2, 4, 8 ")


def test_the_example_in_the_docs():
    page = (Path(__file__).parents[3] / "docs/language.md").read_text()
    spec = assert_matches_numpy(re.search(r"## Functions\s+```\n(.*?)```", page, re.DOTALL)[1])
    assert spec.target.shapes(1)["attention.o_proj.weight"][0] == (32, 32)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x = cat([w, w], 0)", "write concat([v, ...], axis)"),
        ("x = torch.cat([w, w], dim=0)", "write concat([v, ...], axis)"),
        ("x = np.stack([w, w])", "write stack([v, ...], axis)"),
        ("x = permute(w, [1, 0])", "write transpose(v, [perm])"),
        ("x = w.permute(1, 0)", "write transpose(v, [perm])"),
        ("x = concat([w, w], dim=0)", "by position, with no `dim=`"),
        ("x = w.reshape(6, 4)", "write reshape(v, [dims])"),
        ('x = "w".view(6, 4)', "write reshape(v, [dims])"),
        ('x = "w".split(2, 0)', "for a tensor split(v, axis"),
        ("x = reshape(w, (4, 6))", "write a list: `[4, 6]`"),
        ("x = w.to(f16)", "write cast(v, dtype)"),
        ("x = w[: w.size(0)]", "write v.shape"),
        ("x = w[None]", "write reshape"),
        ('let n = w.replace("a", "b")', "write t.name.replace(old, new)"),
        ('let n = "a" + w', "`t.name`"),
        ("let n = w.name.lower()", "a string has replace, startswith"),
        ('let n = f"{w}"', "leave out the `f`"),
        ("let n = true", "write `True`"),
        ("let n = null", "write `None`"),
        ("x = w * 2", "write scale(v, factor)"),
        ("x = -w", "write scale(v, factor)"),
        ("x = w + w", "concat([v, ...], axis) joins"),
        ("let n = len(w)", "write v.shape[0]"),
        ('let n = "w" + 1', "with a hole"),
        ('let n = "w%d" % 1', "with a hole"),
        ("x = w.name[:-1]", "s.removesuffix(end)"),
        ('let s = "w"\n"{s[:-1]}" = w', "s.removesuffix(end)"),
        ("x = chunk(w, 2, 0)", "write chunk(v, axis, parts, index)"),
        ("x = w[[0, 1]]", "write stack("),
        ('let d = {"a": 1}', "no dicts"),
        ("let a, b = 1, 2", "square brackets"),
        ("for i in range(2): x = w", "braces"),
        ("fn f(a) = a", "starts with `def`"),
        ("let a, b = [1, 2, 3]", "a list of 3 does not unpack into 2 names"),
        ("let a = zip([1], [1, 2])", "one length"),
        ('let s = "v"\nx = s', "unknown tensor `v`"),
        ("let a = 1 is 1", "None only"),
        ("def f(n) = f(n)\nx = f(1)", "cannot call itself"),
        ("def f(n) = w[n]\nx = f(9)", "called here"),
        ("def f(n) = w\nx = f()", "needs `n`"),
        ("def f(n) = w\nx = f(1, 2)", "write f(n)"),
        ("def f(n) = w\nx = f(1, n = 2)", "given twice"),
        ("def f(n) = w\nx = f(m = 2)", "no parameter `m`"),
        ("def f(n) = w\nf(1)", "not used"),
        ("def f(n) = w\nx = f", "can only be called"),
        ("def f(n, n) = w", "listed twice"),
        ("def f() { y = w }\nx = f()", "has no value"),
        ("def f() { if r { return w } }\nx = f()", "no `return` (buffer `x` on rank 0"),
        ("def f() {\ny = w\nreturn w\n}", "may hold only"),
        ("if r { def f() = w }\nx = f()", "unknown function `f`"),
        ("return w", "only in a function"),
    ],
)
def test_an_error_says_what_to_write(body, words):
    with pytest.raises(SpecError) as caught:
        parse(spec_of(body, "r = 2", TOP))
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        'let s = "ab"\n' + "let s = s + s\n" * 40,
        'let s = "aa"\n' + 'let s = s.replace("a", s)\n' * 9,
        'let s = "{[0] * 500}".join(["a"] * 10 ** 5)',
        "def f(n) = 1\n" + "def f(n) = f(2 * n) + f(2 * n + 1)\n" * 60 + "let x = f(1)",
        "def f() = 1\n" + "def f() = f()\n" * 2000 + "let x = f()",
    ],
    ids=range(5),
)
def test_strings_and_calls_meet_limits(text, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 500_000)
    with pytest.raises(LimitError):
        parse(text)
