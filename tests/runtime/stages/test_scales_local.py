"""Quantizing and dequantizing with all ranks in one process."""

import random

import pytest
import torch

import affinec
from affinec.analysis.replay import replay
from affinec.layouts.dsl.formulas import report
from affinec.runtime.local import LocalTransfer
from affinec.trial.run import filled
from tests.quantized_support import Case, SchemeCase, decoded, formula, same_bits, weights
from tests.support import POISON, compiled, random_options, scattered


@pytest.mark.parametrize("seed", range(32))
def test_any_layout_gives_the_bits_of_the_formula(seed, tmp_path):
    case, rng = (SchemeCase if seed % 4 else Case)(seed), random.Random(seed)
    affinec.compile(case.spec, **random_options(seed)).save(tmp_path / "a.aprog")
    program = affinec.Program.load(tmp_path / "a.aprog")
    sources = {rank: case.buffers("source", rank) for rank in range(program.source.size)}
    targets = {rank: filled(program.target, rank, POISON) for rank in range(program.target.size)}
    if seed % 3 == 0:
        for buffers in (*sources.values(), *targets.values()):
            buffers |= {name: scattered(tensor, rng)[0] for name, tensor in buffers.items()}
    LocalTransfer(program, sources, targets).run()
    assert not [fault for rank, got in targets.items() for fault in case.faults(rank, got)]
    assert replay(program) > 0


def spec(source="w = chunk(w, 0, r)", target=None, top="tensor w : bf16[10, 70]", block="[4, 32]"):
    target = target or "q = Q\ns = S"
    text = f"{top}\nlayout a on mesh(r = 3) {{\n{source}\n}}\nlayout b on mesh(r = 2) {{\n{target}\n}}\nreshard a -> b"
    return text.replace("Q", f"quantize(w, {block})").replace("S", f"scales(w, {block})")


def run(text, x):
    return affinec.run_local(affinec.compile(affinec.parse(text)), dict(enumerate({"w": part} for part in x.chunk(3))))[
        0
    ]


@pytest.mark.parametrize("block", ["[5, 32]", '[5, 32], "power_of_two"'])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_block_with_a_nan_or_an_infinity_decodes_as_nan_on_every_rank(bad, block):
    x = weights([10, 70], 2)
    x[4, 40] = bad  # on rank 1, in a block that rank 0 holds most of
    got = run(spec(block=block), x)
    spoiled = torch.zeros(10, 70, dtype=torch.bool)
    spoiled[:5, 32:64] = True
    assert torch.equal(decoded(got["q"], got["s"], (5, 32)).isnan(), spoiled)
    assert all(map(same_bits, got.values(), formula(x, (5, 32), "power" in block)))


def test_every_bf16_is_quantized_as_torch_does():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    x = x[x.isfinite()].view(255, 256)
    for block in ([1, 256], [255, 16]):
        got = run(spec(top="tensor w : bf16[255, 256]", block=block), x)
        assert all(map(same_bits, got.values(), formula(x, block)))


def test_threads_share_a_large_tensor():
    x, threads = weights([3000, 1100], 5), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        got = run(spec(top="tensor w : bf16[3000, 1100]", block="[2048, 512]"), x)
    finally:
        torch.set_num_threads(threads)
    assert all(map(same_bits, got.values(), formula(x, (2048, 512))))


STORED_OTHERWISE = [
    spec("w = scale(cast(chunk(w, 0, r), f32), 3)", "q = cast(Q, bf16)\ns = scale(cast(S, f16), 448).T"),
    spec("w = chunk(w, 1, r)\nlow = cast(w, f8e5m2)", "q = Q\ns = S\nw = cast(w, f64)"),
    spec("top = chunk(w[:5], 1, r)\nend = cast(chunk(w[5:], 0, r), f32)", "q = Q[:4]\ns = S[:1]\nrest = w[4:]"),
    spec("q = chunk(Q, 0, r)\nif r == 2 { s = cast(S, bf16) }", "w = scale(split(w, 1, r), 1 / 3)\nx = cast(w, f64)"),
    spec("q = chunk(Q, 1, r)\ns = S", 'q = quantize(w, [3, 8], "power_of_two")\ns = scales(w, [3, 8], "power_of_two")'),
    spec(top='tensor w : f32[0, 8]\ntensor v : f32[2]\ndrop "v"'),
    spec(target="s = S", top='tensor w : f64[10, 70]\ndrop "w"'),
]


@pytest.mark.parametrize("text", STORED_OTHERWISE, ids=range(len(STORED_OTHERWISE)))
def test_casts_and_scales_on_either_side_pass_the_check_of_run_verify(text):
    program, samples = compiled(text)
    targets = affinec.run_local(program, {rank: samples.sources(rank) for rank in range(3)})
    assert not [fault for rank, got in targets.items() for fault in samples.faults(rank, got)]
    for name, tensor in targets[0].items():
        if tensor.numel():
            assert samples.faults(0, targets[0] | {name: tensor.roll(1)})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (spec("q = Q", "w = w"), "holds `quantize(w, [4, 32])` without its scales"),
        (spec("q = Q", "q = Q"), "without its scales"),
        (spec("q = Q\ns = S[:2]", "w = w"), "no source rank holds `scales(w, [4, 32])[2"),
        (spec("w = w\ns = S"), "must come from one place"),
        (spec(target="q = Q"), "the target holds `quantize(w, [4, 32])` without its scales"),
        (spec(target="q = Q\ns = S[:2]"), "leaves behind `scales(w, [4, 32])[2"),
        (spec(target="q = Q[:9]\ns = S"), 'say `drop "w"`'),
        (spec("w = w[:9]", "q = Q[:4]\ns = S[:1]", 'tensor w : f32[10, 70]\ndrop "w"'), "only parts of `w`"),
        (spec("w = partial(w, r)"), "partial sum"),
        (spec("w = w[:5]\nv = cast(w, f8e5m2)"), "most precise copy"),
        (spec(target="q = quantize(w.T, [4, 4])"), "only a whole tensor"),
        (spec(target="q = quantize(Q, [4, 4])"), "only a whole tensor"),
        (spec(top="tensor w : i8[10, 70]"), "`w` is i8[10, 70]"),
        (spec(top="tensor w : f32[10]"), "two axes or more"),
        (spec(block="[0, 4]"), "two positive sizes"),
        (spec(block="[128]"), "two positive sizes"),
        (spec(block='[4, 4], "up"'), '"power_of_two"'),
    ],
    ids=lambda value: value[:30] if "\n" not in value else "",
)
def test_what_would_give_wrong_weights_is_refused(text, words):
    with pytest.raises(affinec.AffinecError) as caught:
        affinec.compile(affinec.parse(text))
    assert words in str(caught.value)


def test_the_same_form_on_both_sides_is_copied_as_bytes():
    program = affinec.compile(affinec.parse(spec("q = chunk(Q, 0, r)\ns = S")))
    q, s = torch.randint(256, (10, 70), dtype=torch.uint8), torch.randn(3, 3)  # no quantizer would make these
    sources = {rank: {"q": part.view(torch.float8_e4m3fn), "s": s} for rank, part in enumerate(q.chunk(3))}
    got = affinec.run_local(program, sources)[1]
    assert torch.equal(got["q"].view(torch.uint8), q) and torch.equal(got["s"], s)


def test_formulas_and_reports():
    text = spec(top="param H = 10\ntensor w : bf16[H, 70]")
    assert "  s : f32[ceiling(H/4), 3]" in report(text, {}, "a.shard")
    aligned, straddling = (affinec.inspect(affinec.compile(affinec.parse(text, {"H": rows}))) for rows in (12, 14))
    assert aligned.network_bytes == 4 * (4 * 70 + 3 * 4)
    assert "need no exchange" in aligned.notes[-1]
    assert "exchange at most 48 B" in straddling.notes[-1]
    assert "quantize(w, [4, 32])" in straddling.html()
