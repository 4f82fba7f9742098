"""Checkpoints that a spec quantizes, dequantizes or copies."""

import json

import pytest
from safetensors.torch import load_file, save_file

import affinec
from affinec.checkpoint import convert
from tests.fp8_support import Case


@pytest.mark.parametrize("seed", range(200, 208))
def test_any_layout_gives_the_bits_of_the_formula(seed, tmp_path, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(convert, "share_memory", lambda memory: (2, 2048))
    case, source, out = Case(seed), tmp_path / "in", tmp_path / "out"
    source.mkdir()
    (tmp_path / "a.shard").write_text(case.text)
    for rank in range(case.spec.source.size):
        save_file(case.buffers("source", rank), source / f"rank-{rank:05}.safetensors")
    files = affinec.convert(source, out, spec=tmp_path / "a.shard").files
    assert len(files) == case.spec.target.size
    assert not [fault for rank, file in enumerate(files) for fault in case.faults(rank, load_file(file))]
    target = case.spec.target
    is_quantized = any(target.tensors[part.tensor].derived for buffer in target.buffers for part in buffer.parts)
    assert json.loads((out / "affinec.json").read_text())["version"] == (2 if is_quantized else 1)
