"""Like items of a loop are evaluated together, and like tensors planned once. One at a time must give the very same."""

import dataclasses
import math
import random
import warnings

import numpy as np
import pytest

import affinec
from affinec.ir import names
from affinec.ir.codec import Writer
from affinec.layouts.dsl import loops, per_item
from affinec.layouts.dsl.evaluator import Evaluator
from affinec.layouts.presets.specs import Preset, spec_text
from affinec.plan import alike

MOE = {"model_type": "deepseek_v3", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "dtype": "bfloat16"}
MOE |= {"num_hidden_layers": 5, "first_k_dense_replace": 1, "num_attention_heads": 4, "moe_intermediate_size": 16}
MOE |= {"q_lora_rank": 16, "kv_lora_rank": 12, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
FP8 = "fp8=1,block_rows=4,block_columns=4"


def moe(source, target, experts=8, layers=5):
    config = MOE | {"n_routed_experts": experts, "num_hidden_layers": layers}
    with warnings.catch_warnings(action="ignore"):
        return spec_text(config, Preset.parse(source), Preset.parse(target))


def outcome(text, listed=False):
    """Both layouts and the plan as they are stored, or the whole error. A copy of a layout has `listed` tensors."""
    try:
        spec = affinec.parse(text)
    except affinec.AffinecError as error:
        return str(error)
    layouts, writer = (spec.source, spec.target), Writer()
    stored = writer.plan(affinec.plan_transfers(*(map(dataclasses.replace, layouts) if listed else layouts)))
    return stored, writer.shared, [array.tolist() for array in writer.arrays]


def both_ways(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loops, "LEAST_ITEMS", 2)
        together = outcome(text)
        patch.setattr(loops, "LEAST_ITEMS", math.inf)
        patch.setattr(alike, "distinct_runs", lambda bounds, _: (np.arange(len(bounds) - 1),) * 2)
        assert together == outcome(text, listed=True), text
    return together


def random_loops(seed):
    pick = random.Random(seed).choice

    def index():
        return pick(["x", "x", "x", "(x + l) % 6", "x // 2", "5 - x", "l", "0", "(x + r) % 6", "x + l // 3"])

    def name():
        return pick(['"w.{l}.{%s}"', 'stem + "{%s}"', '"v.{l}.{%s}".replace("v", "w")', 'tensors("w.{l}.{%s}")[0]'])

    def whole():
        return name() % index()

    def view():
        return pick(
            ["%s", "chunk(%s, 0, r)", "cast(%s, f16)", "%s[x % 2:]", "split(%s, 0, 2, r)", "cut(%s, x)"]
        ).replace("%s", f"({whole()})")

    def condition():
        of_numbers = [
            "True",
            "True",
            "l > 0",
            "x % 2",
            "x != l",
            "x in [1, 4]",
            f"x in [{index()}, 2]",
            "r == x % 2",
            "r",
        ]
        of_names = [f"{whole()} in few", f"{whole()} == {whole()}", f"'{{{whole()}}}'.endswith('.1')", 'int("{x}") < 4']
        return pick(of_numbers + of_names)

    def statement(number):
        return pick(
            [
                f'for x in range(6) {{ if {condition()} {{ "b{number}.{{l}}.{{x}}" = {view()} }} }}',
                f'for x in range(6) {{ "b{number}.{{l}}.{{{index()}}}" = concat([{view()}, {view()}], 0) }}',
                f'"b{number}.{{l}}" = concat([{view()} for x in range(6) if {condition()}] + [stem + "0"], 0)',
                f'for n, v in [["{{x}}", {view()}] for x in range(6) if {condition()}] '
                f'{{ "b{number}.{{l}}.{{n}}" = v }}',
                f"for x in range(6) {{\nlet v = {view()} if {condition()} else {view()}\n"
                f'"b{number}.{{x}}.{{l}}" = v }}',
                f'for x in range(6) {{\nlet t = {whole()}\n"q{number}.{{l}}.{{x}}" = quantize(t, [2, 2])\n'
                f'"s{number}.{{l}}.{{x}}" = scales(t, [2, 2]) }}',
            ]
        )

    rows = pick(["4", "4", "4 if l else 8", "4 + 2 * (x > 2)", "4 + (x == 3 and l == 2)", "2 + 2 * (x + l)"])
    dtype = pick(["f32", "f32", "f32", "(f32 if l < 3 else bf16)"])
    seen = pick(["", "", 'require len(tensors("w.*")) == 6 * l + x + 1'])
    return f"""
for l in range(4) {{ for x in range(6) {{
    tensor "w.{{l}}.{{x}}" : {dtype}[{rows}, 2]
    {seen}
}} }}
let few = tensors("w.*.[25]")
def cut(t, at) = t[:2] if at < 4 else t
layout a on mesh(r = 2) {{ for t in tensors("*") {{ "{{t}}" = chunk(t, 0, r) }} }}
layout b on mesh(r = 2) {{ for l in range(4) {{
    let stem = "w.{{l}}."
    {statement(0)}
    {statement(1)}
}} }}
drop "*"
reshard a -> b
"""


def test_random_loops_and_their_errors(monkeypatch):
    failed = [type(both_ways(random_loops(seed), monkeypatch)) is str for seed in range(30)]
    assert 3 < sum(failed) < 22


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("fsdp:dp=3", f"vllm:tp=2,pp=2,{FP8}"),
        ("megatron:tp=2,ep=2,etp=1", "vllm:tp=2,ep=4"),
        (f"hf:{FP8}", "fsdp:dp=2"),
    ],
)
def test_presets(source, target, monkeypatch):
    assert type(both_ways(moe(source, target), monkeypatch)) is not str


def test_an_error_names_the_one_tensor_among_many_that_has_it():
    text = """
    for l in range(9) { for x in range(9) { tensor "w.{l}.{x}" : f32[4 + (l == 7 and x == 5)] } }
    layout a on mesh(r = 2) { for t in tensors("*") { "{t}" = chunk(t, 0, r) } }
    layout b on mesh(r = 2) { for t in tensors("*") { "{t}" = VIEW } }
    reshard a -> b
    """
    with pytest.raises(affinec.SpecError, match=r"in `w.7.5` of shape \[5\] \(buffer `w.7.5` on rank 0"):
        affinec.parse(text.replace("VIEW", "split(t, 0, r)"))
    with pytest.raises(affinec.InvalidMapError, match=r"leaves behind `w.7.5\[4"):
        affinec.compile(affinec.parse(text.replace("VIEW", "t[:4]")))


def test_more_layers_and_experts_are_not_evaluated_again(monkeypatch):
    evaluate, nodes = Evaluator.evaluate, []
    monkeypatch.setattr(Evaluator, "evaluate", lambda self, node: nodes.append(node) or evaluate(self, node))

    def count(**sizes):
        text = moe("fsdp:dp=2", f"vllm:tp=2,{FP8}", **sizes)
        nodes.clear()
        affinec.parse(text)
        return len(nodes)

    assert count(experts=32, layers=20) < 1.2 * count(experts=8, layers=10)


def test_no_name_is_written_out_for_each_expert_of_each_layer(monkeypatch):
    texts_of, written = names.texts_of, []
    for module in (names, per_item):
        monkeypatch.setattr(module, "texts_of", lambda *given: written.append(given[1].size) or texts_of(*given))
    spec = affinec.parse(moe("fsdp:dp=2", f"vllm:tp=2,{FP8}", experts=64, layers=60))
    affinec.plan_transfers(spec.source, spec.target)
    assert 0 < sum(written) < spec.source.base_count / 2
    assert spec.source.base_count == len(spec.source.tensors) == len(spec.source.buffers) > 59 * 64 * 3


def test_random_strings_of_one_outline(monkeypatch):
    def text(rng, depth):
        word = rng.choice(["", ".", "a", "a.", ".b", "1", ".1", "1.", "0", ".10.", "b.2", "-", "%d", "1b"])
        if not depth:
            starts = ["a.{l}.b.{x}", "{x}.{l}", "{x}", "a.{x - 1}.1", "a{l}.{x}.1b", "{x * 9**5}.{l}"]
            return f'"{rng.choice(starts)}"'
        inner, other = text(rng, depth - 1), rng.choice(["", ".", "_", ".7."])
        methods = [f'replace("{word}", "{other}")', f'removeprefix("{word}")', f'removesuffix("{word}")']
        methods += [f'split("{word or "."}")[{rng.choice([0, -1])}]', f'join(["{word}", "{other}"])']
        tests = [f'{inner}.endswith("{word}")', f'{inner}.startswith(["{word}", "c"])', f'"{word}" in {inner}']
        tests += [f'{inner} in ["a.1.b.10", "10.1", "2"]', f"{inner} == {text(rng, 0)}", f'{inner} == "a.0.b.2"']
        joined = [f'({inner} + "{word}")', f'("{word}" + {inner})', f'({inner} + "." + {text(rng, 0)})']
        return rng.choice([*(f"{inner}.{each}" for each in methods), *joined, f'("y" if {rng.choice(tests)} else "n")'])

    for seed in range(150):
        rng = random.Random(seed)
        spec = f"""
        tensor w : f32[1]
        layout a on mesh(r = 1) {{ for l in range(2) {{ for x in [0, 1, 2, 10, 21] {{
            let text = {text(rng, rng.randint(1, 3))}
            "{{l}}_{{x}}.{{text}}" = w
        }} }} }}
        reshard a -> a
        """
        assert type(both_ways(spec, monkeypatch)) is not str


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ('for x in range(9) { tensor "w.{x % 7}" : f32[1] }', "tensor `w.0` is declared twice"),
        ('tensor "w.5" : f32[1]\nfor x in range(9) { tensor "w.{x}" : f32[1] }', "tensor `w.5` is declared twice"),
        ('for x in range(9) { tensor "w.{x}" : f32[1] }\ntensor "w.5" : f32[1]', "tensor `w.5` is declared twice"),
        (
            'tensor w : f32[1]\nlayout a on mesh(r = 2) { for x in range(9) { if r or x < 8 { "b.{x % 8}" = w } } }',
            "buffer `b.0` is declared twice (on rank 1",
        ),
    ],
)
def test_one_name_twice_among_many(statements, message, monkeypatch):
    assert message in both_ways(statements, monkeypatch)
