"""Stored files with derived tensors, which every later release must open."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

import affinec
from tests.quantized_support import components, decoded, formula, restored, same_bits
from tests.support import compiled, halves

FIXTURES = Path(__file__).parents[1] / "fixtures"
W = ((torch.arange(30.0).view(5, 6) - 11) ** 3 / 7).bfloat16()


def test_a_stored_program_quantizes():
    targets = affinec.run_local(
        affinec.Program.load(FIXTURES / "program-v2/fp8.aprog"), {0: {"w": W[:3]}, 1: {"w": W[3:]}}
    )
    for name, wanted in zip("qs", formula(W, (4, 3)), strict=True):
        assert same_bits(torch.cat([targets[rank][name] for rank in (0, 1)], 1), wanted)


def test_a_stored_checkpoint_is_dequantized(tmp_path):
    (file,) = affinec.convert(FIXTURES / "checkpoint-v2-fp8", tmp_path / "out", "fsdp", dtype="f32").files
    assert same_bits(load_file(file)["w"], decoded(*formula(W, (4, 3)), (4, 3)))
    assert json.loads((tmp_path / "out/affinec.json").read_text())["version"] == 1


V = (torch.arange(96.0).view(3, 32).sin() ** 3).bfloat16()
STORED = {"int4:group=8,rule=qat": ["q", "s", "shape"], "nvfp4": ["packed", "scale", "global"]}


def test_a_stored_program_has_the_other_schemes():
    sources = {0: {"v": V[:, :19].clone()}, 1: {"v": V[:, 19:].clone()}}
    target = affinec.run_local(affinec.Program.load(FIXTURES / "program-v3/schemes.aprog"), sources)[0]
    for scheme, names in STORED.items():
        assert list(map(same_bits, map(target.get, names), components(V, scheme))) == [True] * 3


def test_a_stored_checkpoint_in_another_scheme_is_dequantized(tmp_path):
    (file,) = affinec.convert(FIXTURES / "checkpoint-v3", tmp_path / "out", "fsdp", dtype="f32").files
    assert same_bits(load_file(file)["v"], restored(components(V, "nvfp4"), "nvfp4"))


def test_a_program_takes_the_lowest_version_that_holds_it(tmp_path):
    page = (FIXTURES.parents[1] / "docs/quantizing.md").read_text()
    documented = re.search(r"## In a spec\s+```\n(.*?)```", page, re.DOTALL)[1]
    for version, text in [(1, halves()), (2, (FIXTURES / "program-v2/fp8.shard").read_text()), (3, documented)]:
        compiled(text)[0].save(tmp_path / "a.aprog")
        assert (tmp_path / "a.aprog").read_bytes()[8] == version
