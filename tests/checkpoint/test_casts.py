"""`--dtype`: what it keeps, what it refuses, and quantized checkpoints."""

import itertools

import pytest
import torch
import transformers

import affinec
from affinec.layouts.presets.family import family_traits
from affinec.layouts.presets.preset import names_in
from tests.checkpoint.models import (
    LLAMA,
    assert_equal,
    config_dict,
    config_in,
    dcp_folder,
    hf_folder,
    ranks_in,
    weights_of,
)
from tests.checkpoint.support import run
from tests.model.tiny_models import tiny

pytestmark = pytest.mark.usefixtures("quick_disk")

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(("kind", "dtype"), [("glm4_moe", torch.bfloat16), ("gpt_oss", torch.float16)])
def test_what_transformers_keeps_in_f32_stays(kind, dtype, tmp_path, capsys):
    model = tiny(kind)
    source = dcp_folder(tmp_path / "in", config_dict(model), model.state_dict())
    affinec.convert(source, tmp_path / "out", to="hf", dtype=dtype)
    assert "because they need their precision" in capsys.readouterr().err
    model.save_pretrained(tmp_path / "f32")
    type(model).from_pretrained(tmp_path / "f32", dtype=dtype).save_pretrained(tmp_path / "cast")
    assert_equal(ranks_in(tmp_path / "out"), ranks_in(tmp_path / "cast"))
    assert {t.dtype for t in ranks_in(tmp_path / "out")[0].values()} == {dtype, torch.float32}


@pytest.mark.parametrize("kind", [kind for kind in names_in("families") if family_traits(kind).keeps_nothing_in_f32])
def test_the_families_that_are_not_asked_about_keep_nothing(kind):
    model = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    assert not model._keep_in_fp32_modules and not model._keep_in_fp32_modules_strict


def test_counters_router_biases_and_listed_tensors_stay(tmp_path):
    kept = {"optim.w.step": torch.tensor(1001.0), "gate.e_score_correction_bias": torch.rand(4), "a.n": torch.rand(3)}
    cast = {"w": torch.rand(5), "time_step": torch.rand(2)}
    source = hf_folder(tmp_path / "in", None, kept | cast)
    assert run("convert", source, tmp_path / "out", "--to", "fsdp:dtype=bf16", "--keep-dtype", "*.n") == 0
    assert_equal(ranks_in(tmp_path / "out"), [kept | {name: t.bfloat16() for name, t in cast.items()}])
    assert "matches no tensor" in run("convert", source, tmp_path / "no", "--to=hf", "--dtype=f16", "--keep-dtype=n")


def test_the_config_of_each_part_names_the_new_dtype(tmp_path):
    config = {"dtype": "float32", "text_config": {"dtype": "float32"}, "other": {"dtype": "int8"}}
    affinec.convert(hf_folder(tmp_path / "in", config, {"w": torch.ones(2)}), tmp_path / "out", to="hf", dtype="f16")
    assert config_in(tmp_path / "out") == config | {"dtype": "float16", "text_config": {"dtype": "float16"}}


NARROWING = [
    (torch.float32, torch.float16, 65519.0, 65520.0),
    (torch.bfloat16, torch.float16, 65280.0, 65536.0),
    (torch.float32, torch.bfloat16, 3.39e38, torch.finfo(torch.float32).max),
    (torch.float64, torch.float32, 3.4e38, 3.5e38),
    (torch.float16, torch.float8_e4m3fn, 460.0, 480.0),
    (torch.float32, torch.float8_e5m2, 61000.0, 61440.0),
]


@pytest.mark.parametrize(("wide", "narrow", "fits", "overflows"), NARROWING)
def test_a_value_that_overflows_is_an_error_and_no_other(wide, narrow, fits, overflows, tmp_path):
    special = [float("nan")] + [float("inf"), -float("inf")] * (narrow != torch.float8_e4m3fn)
    cast = {"dtype": narrow, "allow_unscaled": True}
    for count, sign in itertools.product((1, 40), (1, -1)):
        tensors = {f"w{number}": torch.ones(4, 6, dtype=wide) for number in range(count)}
        last = tensors[name := f"w{count - 1}"]
        last[0, : len(special)], last[3, 5] = torch.tensor(special), sign * fits
        affinec.convert(hf_folder(tmp_path / "in", None, tensors), tmp_path / "out", to="hf", force=True, **cast)
        assert_equal(ranks_in(tmp_path / "out")[0][name].double(), last.to(narrow).double())
        last[0], last[3, 4] = 1, sign * overflows
        with pytest.raises(affinec.TransferError, match=f"`{name}` has the value {'-' * (sign < 0)}[0-9]"):
            affinec.convert(hf_folder(tmp_path / "in", None, tensors), tmp_path / "no", to="fsdp:dp=2", **cast)
        assert not (tmp_path / "no").exists()


@pytest.mark.parametrize(("second", "fits"), [(40000.0, False), (-40000.0, True)])
def test_a_sum_overflows_by_its_own_value(second, fits, tmp_path):
    (tmp_path / "spec").write_text(
        "tensor w : f32[3]\nlayout a on mesh(r = 2) { w = partial(w, r) }\nlayout b on mesh(r = 1) { w = w }\n"
        "reshard a -> b"
    )
    for rank, value in enumerate((40000.0, second)):
        hf_folder(tmp_path / "in", None, {"w": torch.full((3,), value)}, f"rank-{rank:05}.safetensors")
    said = run("convert", tmp_path / "in", tmp_path / "out", "--spec", tmp_path / "spec", "--dtype", "f16")
    assert said == 0 if fits else "`w` has the value 80000" in said


MODULE = UP.removesuffix("weight")
QUANTIZED = {
    "GPTQ": ("gptq", {"qweight": torch.ones(1, 12, dtype=torch.int32), "scales": torch.ones(1, 12)}),
    "AWQ": ("awq", {"qweight": torch.ones(8, 2, dtype=torch.int32), "scales": torch.ones(1, 12)}),
    "bitsandbytes": (None, {"weight": torch.ones(48, 1, dtype=torch.uint8), "weight.absmax": torch.ones(2)}),
    "scaled weights": (None, {"weight": torch.ones(12, 8, dtype=torch.int8), "scale": torch.ones(1)}),
    "new-method": ("new-method", {"weight": torch.ones(12, 8, dtype=torch.int8), "factor": torch.ones(1)}),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_checkpoint_is_copied_but_never_cast_or_cut(name, tmp_path, capsys):
    method, own = QUANTIZED[name]
    tensors = {n: t for n, t in weights_of(LLAMA).items() if n != UP} | {MODULE + n: t for n, t in own.items()}
    config = LLAMA | ({"quantization_config": {"quant_method": method}} if method else {})
    source = hf_folder(tmp_path / "in", config, tensors)
    for options in ("--to hf --dtype bf16", "--to vllm:tp=2", "--to megatron", "--to fsdp:tp=2"):
        assert f"quantized ({name}, as `{MODULE}" in run("convert", source, tmp_path / "no", *options.split())
    with pytest.raises(affinec.AffinecError, match=UP):
        affinec.load_into(source, weights_of(LLAMA))
    affinec.convert(source, tmp_path / "fsdp", to="fsdp:dp=2")
    affinec.convert(tmp_path / "fsdp", tmp_path / "back", to="hf")
    assert_equal(ranks_in(tmp_path / "back"), [tensors])
    assert config_in(tmp_path / "back") == config
    assert capsys.readouterr().err == ""
