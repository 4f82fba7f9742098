import fnmatch
import random

import numpy as np
import pytest

from affinec.api.layout import load, parse
from affinec.files.resources import data_path
from affinec.ir.dtypes import DType
from affinec.layouts.dsl.load import load_layout
from affinec.layouts.dsl.tables import stored_analysis
from tests.layouts.dsl.support import assert_matches_numpy, expand, spec_of


def value_of(expression):
    return parse(spec_of("", top=f"tensor w : bf16[4, 6]\nparam X = {expression}")).params["X"]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2 * 3 - 4 - 5", -2),
        ("-7 // 2 * 10 + -7 % 3", -38),
        ("-2 ** 2 + 2 ** 3 ** 2", 508),
        ("1 < 2 < 2", 0),
        ("3 > 2 >= 2 != 1", 1),
        ("not 1 == 2 and 5 or 1 // 0", 5),
        ("0 and 1 // 0", 0),
        ("1 if 0 else 2 if [] else 3", 3),
        ("1_000 + 0x10", 1016),
        ("sum([i * j for i in range(4) if i != 2 for j in range(i)])", 9),
        ("sum(i for i in range(10, 0, -3))", 22),
        ("len(sum([[1], [2, 3]], []) + [0] * 3)", 6),
        ("[1, 2, 3, 4][::-1][1:][-1]", 1),
        ("min(3, 1, 2) + max([4, 9]) + ceildiv(9, 4)", 13),
        ("2 in [1, 2] and 3 not in [1, 2] and [1, [2]] in [[1, [2]]] and [1, [2]] != [1, [3]]", 1),
        ("1 / 3 + 1 / 6 == 2 ** -1", 1),
        ("w.shape[1] * 100 + w.T.shape[-1] * 10 + w.ndim + w.numel * 1000", 24642),
        ("w.dtype == bfloat16 and w.dtype in [f32, torch.bfloat16] and cast(w, f16).dtype != bf16", 1),
        ("w in tensors('w*') and w == 'w' and w not in []", 1),
        ("f32 if w.dtype == f16 else w.dtype", DType.bf16),
    ],
)
def test_expressions_mean_what_they_do_in_python(expression, expected):
    value = value_of(expression)
    assert (type(value), value) == (type(expected), expected)


def test_keywords_and_builtins_are_names_elsewhere():
    names = ["scale", "on", "at", "layout", "mesh", "tensor", "let", "if", "for", "in", "else", "drop", "split", "half"]
    top = "\n".join(f"tensor {name} : half[2]" for name in names)
    body = "if 1 { }\n" + "\n".join(f"{name} = scale(split({name}, 0, r), 2)" for name in reversed(names))
    spec = assert_matches_numpy(spec_of(body, "r = 2", top))
    assert [(b.name, b.parts[0].tensor) for b in spec.source.buffers] == [(name, name) for name in reversed(names)]


def test_a_name_is_the_nearest_binding_and_a_string_is_a_tensor():
    top = "param w = 1\ntensor w : f32[4]\nlet i = 3"
    body = 'a = "w"[w]\nfor i in [0] { let w = 2\n b = "w"[w + i] }\nc = "w"[i]\n"{{d}}\\"{\'w\'.numel}" = "w"[w - 1]'
    held = expand(parse(spec_of(body, top=top)).source, 0)
    assert {name: int(ids) for name, (_, ids, _) in held.items()} == {"a": 2, "b": 3, "c": 4, '{d}"4': 1}


def test_params_may_be_values_or_text():
    text = spec_of("", top="param N = 1\nparam T = f32\nparam M = 2 * N\ntensor w : T[M]\nparam K = w.numel")
    for params in (
        {"N": 4, "T": DType.f16},
        {"N": " 4", "T": "torch.float16"},
        {"N": np.int32(4), "T": np.dtype("f2")},
    ):
        spec = parse(text, params)
        assert spec.params == {"N": 4, "T": DType.f16, "M": 8, "K": 8}
        assert spec.source.tensors["w"][1:3] == (DType.f16, (8,))


def test_imports(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/model.shard").write_text('param TP = 3\nlet rows = 12\nimport "tensors.shard"')
    (tmp_path / "parts/tensors.shard").write_text("tensor w : f32[rows]")
    (tmp_path / "cut.shard").write_text(
        "param TP = 1\nparam AT = 0\n"
        'layout x on mesh(tp = TP) at AT { for t in tensors("*") { "{t}" = split(t, 0, tp) } }'
    )
    text = """import "parts/model.shard"
        import "cut.shard" as x
        tensor late : f32[rows]
        import "cut.shard" as y (TP = TP + 1, AT = 8)
        drop "l*"
        reshard y -> x"""
    spec = assert_matches_numpy(text, {"TP": 1}, str(tmp_path / "main.shard"))
    assert (spec.source.name, spec.source.processes, spec.source.drops) == ("y", (8, 9), ())
    assert (spec.target.name, spec.target.processes, spec.target.drops) == ("x", (0,), ("l*",))
    assert spec.source.shapes(1) == {"w": ((6,), "float32"), "late": ((6,), "float32")}
    assert spec.target.shapes(0) == {"w": ((12,), "float32")}
    assert spec.params == {"TP": 1}
    assert load_layout((tmp_path / "cut.shard").read_text(), {"TP": 2, "AT": 1}).processes == (1, 2)


def test_patterns_match_fnmatch_while_tensors_are_being_declared():
    rng = random.Random(0)
    names, lines = [], []
    for number in range(300):
        names.append("".join(rng.choices("ab.", k=rng.randint(1, 4))) + str(number))
        pattern = "".join(rng.choices(["a", "b", ".", "*", "*", "?", "[ab]", "[!a]", "1", "["], k=rng.randint(1, 4)))
        listed = ", ".join(f'"{name}"' for name in names if fnmatch.fnmatchcase(name, pattern))
        lines += [f'tensor "{names[-1]}" : u8[]', f'require tensors("{pattern}") == [{listed}]']
    assert list(parse(spec_of("", top="\n".join(lines))).source.tensors) == names


SAVED = """# Gr\u00f6\u00dfe
tensor w : f32[4,
               2]   # rows, columns

layout l on mesh(r = 2)
{
    if r == 0 { w = w[:1] }

    # otherwise
    else { w = w[1:] }
}
reshard l -> l
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_spec_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "a.shard"
    path.write_bytes(SAVED.replace("    ", "\t").rstrip().replace("\n", newline).encode(encoding))
    (first, second) = load(path).source.buffers
    assert (first.shapes, second.shapes, second.span.line) == (((1, 2),), ((3, 2),), 10)


def test_stored_parser_tables_are_made_anew_when_damaged_or_out_of_date(tmp_path):
    grammar, path = data_path("grammar", "shard.lark").read_text(), tmp_path / "tables.json"
    fresh = stored_analysis(grammar, path)
    assert stored_analysis(grammar, path) == fresh
    path.write_bytes(path.read_bytes().replace(b'"drop"', b'"drip"'))
    assert "drop" in stored_analysis(grammar, path)["literals"]
    assert "omit" in stored_analysis(grammar.replace('"drop"', '"omit"'), path)["literals"]
    assert "drop" in stored_analysis(grammar, path / "cannot be written")["literals"]
