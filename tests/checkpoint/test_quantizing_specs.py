"""Checkpoints that a spec quantizes, dequantizes or copies."""

import json

import pytest
from safetensors.torch import load_file, save_file

import affinec
from affinec.checkpoint import convert
from affinec.checkpoint.execute import bands
from tests.quantized_support import Case, SchemeCase


@pytest.mark.parametrize("seed", [*range(200, 212), 233])
def test_any_layout_gives_the_bits_of_the_formula(seed, tmp_path, monkeypatch):
    if seed % 2:
        window = 4096 if seed == 233 else 2048  # its large fused stacks would else go in thousands of parts
        monkeypatch.setattr(convert, "share_memory", lambda memory: (2, window))
        monkeypatch.setattr(bands, "_FEW_BLOCKS", 0)
    case, source, out = (SchemeCase if seed % 3 else Case)(seed), tmp_path / "in", tmp_path / "out"
    source.mkdir()
    (tmp_path / "a.shard").write_text(case.text)
    for rank in range(case.spec.source.size):
        save_file(case.buffers("source", rank), source / f"rank-{rank:05}.safetensors")
    files = affinec.convert(source, out, spec=tmp_path / "a.shard").files
    assert len(files) == case.spec.target.size
    assert not [fault for rank, file in enumerate(files) for fault in case.faults(rank, load_file(file))]
    target = case.spec.target
    held = [target.tensors[part.tensor].derived for buffer in target.buffers for part in buffer.parts]
    version = 1 if not any(held) else 3 if isinstance(case, SchemeCase) else 2
    assert json.loads((out / "affinec.json").read_text())["version"] == version
