"""Like items of a loop are evaluated together, and like tensors planned once. One at a time must give the very same."""

import math
import random
import warnings

import numpy as np
import pytest

import affinec
from affinec.ir.codec import Writer
from affinec.layouts.dsl import loops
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


def outcome(text):
    """Both layouts and the plan as they are stored, or the whole error."""
    try:
        spec = affinec.parse(text)
    except affinec.AffinecError as error:
        return str(error)
    writer = Writer()
    stored = writer.plan(affinec.plan_transfers(spec.source, spec.target))
    return stored, writer.shared, [array.tolist() for array in writer.arrays]


def both_ways(text, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loops, "LEAST_ITEMS", 2)
        together = outcome(text)
        patch.setattr(loops, "LEAST_ITEMS", math.inf)
        patch.setattr(alike, "distinct_runs", lambda bounds, _: (np.arange(len(bounds) - 1),) * 2)
        assert together == outcome(text), text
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
