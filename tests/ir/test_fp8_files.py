"""Stored files with derived tensors, which every later release must open."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file

import affinec
from tests.fp8_support import decoded, formula, same_bits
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


def test_only_a_program_that_needs_it_takes_version_2(tmp_path):
    page = (FIXTURES.parents[1] / "docs/fp8.md").read_text()
    for version, text in [(1, halves()), (2, re.search(r"## In a spec\s+```\n(.*?)```", page, re.DOTALL)[1])]:
        compiled(text)[0].save(tmp_path / "a.aprog")
        assert (tmp_path / "a.aprog").read_bytes()[8] == version
