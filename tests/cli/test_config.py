"""Params: their kinds, and how a model's config fills them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import affinec
from affinec.errors import ModelWarning, SpecError
from affinec.ir.dtypes import DType
from tests.layouts.dsl.support import spec_of

CONFIG = {
    "torch_dtype": "bfloat16",
    "model_type": "outer",
    "head_dim": None,
    "text_config": {"model_type": "inner", "heads": 4, "tied": True, "dense": [0, 2], "eps": 0.5},
    "vision_config": {"depth": 3},
}


def params(top, given=None, config=CONFIG):
    return affinec.parse(spec_of("", top=top), given, config=config).params


def test_a_config_fills_the_params_that_are_named_as_its_keys():
    top = """param dtype = f32\nparam DTYPE = None\nparam model_type = ""\nparam heads\nparam head_dim = 64 // heads
        param tied = 0\nparam dense = []\nparam D = config("vision_config.depth", 0)
        param E = config("e", config("d", 7))
        require config("eps") == 1 / 2 and "depth" in config("vision_config")"""
    assert params(top) == {
        **{"dtype": DType.bf16, "DTYPE": None, "model_type": "outer", "heads": 4, "head_dim": 16},
        **{"tied": 1, "dense": [0, 2], "D": 3, "E": 7},
    }
    assert params(top, {"heads": "4", "dtype": "f32", "E": 1})["dtype"] == DType.f32


def test_text_is_read_as_the_default_is_written():
    top = 'param S = ""\nparam L = []\nparam A = None\nparam B = None\nparam C = None\nparam T = 0'
    given = {"S": "12", "L": '[1, "a"]', "A": "f16", "B": "model.", "C": "none", "T": "true"}
    assert params(top, given, None) == {"S": "12", "L": [1, "a"], "A": DType.f16, "B": "model.", "C": None, "T": 1}


@pytest.mark.parametrize(
    ("top", "given", "words"),
    [
        ("param heads = 2", {"heads": 2}, "given as 2, which contradicts the config: its `heads` is 4"),
        ('param H = config("h", config("heads", 2))', {"H": "8"}, "its `heads` is 4"),
        ("param dense = None", {"dense": [0]}, "its `dense` is [0, 2]"),
        ("param model_type = 1", {}, '`model_type` of the config must be an integer, not the string "outer"'),
        ("param eps", {}, "must be a value with no fraction"),
        ("param layers", {}, "the config has no `layers`"),
        ('let x = config("layers")', {}, "the config has no `layers`"),
        ("param N = 1", {"N": None}, "is an integer, but was given None"),
    ],
)
def test_a_param_that_cannot_be_right(top, given, words):
    with pytest.raises(SpecError) as caught:
        params(top, given)
    assert words in str(caught.value)


def test_an_import_cannot_contradict_the_config(tmp_path):
    (tmp_path / "l.shard").write_text("param heads = 1\nlayout l on mesh(h = heads) { }")
    file = str(tmp_path / "a.shard")
    assert affinec.parse('import "l.shard" as a\nreshard a -> a', file=file, config=CONFIG).source.size == 4
    with pytest.raises(SpecError, match="contradicts"):
        affinec.parse('import "l.shard" as a (heads = 2)\nreshard a -> a', file=file, config=CONFIG)


INTERLEAVE = """param heads = 2
tensor q : f32[8]
layout a on mesh(r = 1) { q = q }
layout b on mesh(r = 1) { q = flatten(transpose(reshape(q, [heads, 2, -1]), [0, 2, 1])) }
reshard a -> b
"""


def test_every_command_takes_the_config(tmp_path, cli):
    spec, model, config = tmp_path / "a.shard", tmp_path / "model.safetensors", tmp_path / "config.json"
    spec.write_text(INTERLEAVE)
    config.write_text(json.dumps({"heads": 1}))
    save_file({"q": torch.arange(8.0)}, model)
    commands = [
        ["check", spec, "--symbolic"],
        ["compile", spec, "-o", tmp_path / "a.aprog"],
        ["inspect", spec],
        ["run", spec, "--local", "--verify"],
        ["checksum", model, "--spec", spec],
        ["convert", model, tmp_path / "out", "--spec", spec, "--file-names", "hf"],
    ]
    for command in commands:
        status, _, errors = cli(*command, "--config", config, "-D", "heads=2")
        assert (status, "contradicts the config" in errors) == (1, True)
        assert cli(*command, "--config", config)[0] == 0
    assert load_file(tmp_path / "out/model.safetensors")["q"].tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def converted(folder, text, own_config, **options):
    """The `q` that a spec makes of a model's folder."""
    (model := folder / "model").mkdir(exist_ok=True)
    (model / "config.json").write_text(json.dumps(own_config))
    save_file({"q": torch.arange(8.0)}, model / "model.safetensors")
    (folder / "a.shard").write_text(text)
    affinec.convert(model, folder / "out", spec=folder / "a.shard", file_names="hf", force=True, **options)
    return load_file(folder / "out/model.safetensors")["q"]


@pytest.mark.filterwarnings("error::affinec.errors.ModelWarning")
def test_the_inputs_own_config_fills_a_spec(tmp_path):
    by_call = INTERLEAVE.replace("heads = 2", 'heads = config("groups", 2)')
    too_long = "param size = 16\n" + INTERLEAVE.replace("f32[8]", "f32[size]")
    for text, config in [(INTERLEAVE, {"heads": 1}), (by_call, {"groups": 1}), (too_long, {"heads": 1, "size": 8})]:
        assert converted(tmp_path, text, config).tolist() == [0, 4, 1, 5, 2, 6, 3, 7]
    with pytest.raises(SpecError, match="contradicts the config"):
        converted(tmp_path, INTERLEAVE, {"heads": 1}, params={"heads": 2})


def test_where_the_spec_and_the_inputs_config_both_fit_the_files_the_user_chooses(tmp_path):
    text = """param dtype = bf16\nparam vocab_size = 6\ntensor q : f32[8]\ndrop "q"
        layout a on mesh(r = 1) { q = q }
        layout b on mesh(r = 1) { q = cast(q[:vocab_size], dtype) }
        reshard a -> b"""
    config = {"torch_dtype": "float32", "vocab_size": 8}
    with pytest.raises(SpecError, match="`vocab_size` is 6 in the spec and 8 in the input's config, and both fit"):
        converted(tmp_path, text, config)
    assert len(converted(tmp_path, text, config, params={"vocab_size": 8})) == 8
    with pytest.warns(ModelWarning, match="`vocab_size` stays 6, which fits the files, but the config has 8"):
        q = converted(tmp_path, text, config, params={"vocab_size": 6})
    assert (q.dtype, len(q)) == (torch.bfloat16, 6)
    with pytest.warns(ModelWarning, match="`dtype` stays bf16"):
        q = converted(tmp_path, text, {}, config=config)
    assert (q.dtype, len(q)) == (torch.bfloat16, 8)


def test_the_files_decide_only_for_the_params_that_they_show(tmp_path):
    text = "param size = 8\n" + INTERLEAVE.replace("f32[8]", "f32[size]")
    with pytest.warns(ModelWarning, match="`size` stays 8"):
        assert len(converted(tmp_path, text, {"size": 16})) == 8
    with pytest.raises(SpecError, match="`heads` is 2 in the spec and 1 in the input's config"):
        converted(tmp_path, text, {"size": 16, "text_config": {"heads": 1}})


def test_a_config_that_fills_nothing_gets_a_warning():
    with pytest.warns(ModelWarning, match="fills no param"):
        assert params("param HEADS = 2") == {"HEADS": 2}
