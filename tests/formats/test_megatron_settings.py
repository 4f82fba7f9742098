"""Settings against configs. tests/frameworks/test_megatron_settings.py judges each kind by Megatron's own logits."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import affinec
from affinec.errors import FormatError
from affinec.layouts.presets.computation import MODEL_TYPES, computation_of
from affinec.layouts.presets.megatron_settings import SETTINGS
from affinec.layouts.presets.specs import config_tensors
from tests.checkpoint.imitations import save_mp_rank
from tests.layouts.presets import zoo
from tests.trainers import SIZES

CONFIG = {"model_type": "llama", **SIZES}


@pytest.mark.parametrize("kind", sorted(MODEL_TYPES.keys() - {"kimi_k2"}))
def test_a_key_that_a_config_lacks_has_the_default_of_transformers(kind):
    sparse = {"model_type": kind, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    sparse |= {"num_hidden_layers": 4} | ({"head_dim": 64} if kind == "deepseek_v3" else {})
    sparse |= {"rope_parameters": {"rope_type": "default"}}
    sparse |= {"use_sliding_window": True, "max_window_layers": 2} if kind.startswith("qwen") else {}

    def values(config):
        found, _ = computation_of(config, [setting.key for setting in SETTINGS])
        return {each.key: each.usual if found[each.key] is None else found[each.key] for each in SETTINGS}

    full = transformers.AutoConfig.for_model(**json.loads(json.dumps(sparse))).to_dict()
    assert values(sparse) == values(full)


@pytest.fixture
def converted(tmp_path):
    """Saves a run whose embedding has some rows, and gives the rows that it converts to."""

    def convert(rows=128, yaml=None, config=CONFIG, from_=None, **arguments):
        grown = CONFIG | {"vocab_size": rows}
        weights = {name: torch.randn(shape) for name, (_, shape) in config_tensors(grown).items()}
        held = zoo.reshard(grown, {0: weights}, "hf", "megatron:vocab=1", zoo.forms(weights))
        save_mp_rank(tmp_path / "in" / "mp_rank_00", [held[0]], **arguments)
        if yaml is not None:
            (tmp_path / "in" / "run_config.yaml").write_text(yaml)
        affinec.convert(tmp_path / "in", tmp_path / "out", to="hf", config=config, from_=from_, force=True)
        found = load_file(tmp_path / "out" / "model.safetensors")["lm_head.weight"]
        assert torch.equal(found, weights["lm_head.weight"][: len(found)])
        return len(found)

    return convert


def test_rows_are_padding_only_if_the_run_pads_so(converted):
    assert converted(128) == converted(256, vocab_size=29) == converted(1280, make_vocab_size_divisible_by=1280) == 30
    with pytest.raises(FormatError, match=r"a vocabulary of 35 .* `vocab_size` is 30"):
        converted(128, vocab_size=35)
    assert converted(128, vocab_size=35, config=CONFIG | {"vocab_size": 35}) == 35
    with pytest.raises(FormatError, match=r"has 29 rows, .* is 30"):
        converted(29)
    with pytest.raises(FormatError, match=r"has 64 rows, .* would pad to 32"):
        converted(64, make_vocab_size_divisible_by=16)
    with pytest.raises(FormatError, match=r"has 35 rows, .* would pad to 128"):  # grown, and never padded
        converted(35)
    with pytest.raises(FormatError, match=r"has 256 rows, .* would pad to 128") as refusal:
        converted(256, vocab_size=None)
    assert converted(256, from_=refusal.value.help.split("'")[1]) == 30
    with pytest.raises(FormatError, match="a vocabulary of 128"):
        converted(128, "model: {vocab_size: 128, should_pad_vocab: false}")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"apply_layernorm_1p": True}, "`apply_layernorm_1p` is True in the run, and False in any llama model"),
        ({"num_attention_heads": 4, "num_query_groups": 2, "group_query_attention": False}, "is 4 in the run"),
        ({"swiglu": False, "squared_relu": True}, "`hidden_act` is 'relu2'"),
        ({"window_size": (7, 0)}, "`sliding_window` is 8"),
        ({"position_embedding_type": "none"}, "`rope_type` is 'none'"),
        ({"rotary_base": [1]}, r"`rope_theta` is \[1\]"),
        ({"vocab_size": "many"}, "cannot compare the settings"),
    ],
)
def test_arguments_that_differ_are_named(converted, arguments, words):
    with pytest.raises(FormatError, match=words):
        converted(**arguments)


def test_a_key_that_the_model_ignores_does_not_make_it_fit(converted):
    with pytest.raises(FormatError, match=r"is 0\.5 in the run .*, and 1 in any llama model"):
        converted(rotary_percent=0.5, config=CONFIG | {"partial_rotary_factor": 0.5})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("model:\n  layernorm_epsilon: 1e-6\n  rotary_base: 1.0e+4\n  vocab_size: '30'\n", None),
        ("\ufeffmodel:\r\n  transformer:\r\n    layernorm_epsilon: 1e-5\r\n", "`rms_norm_eps` is 1e-05"),
        ("model:\n  rotary_interleaved: 'true'\n", "`rope_interleave` is 'true'"),
        ("model:\n\trotary_base: 1", "not valid YAML"),
        ("model: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "no section `model`"),
    ],
)
def test_a_run_config_as_it_may_be_saved(converted, text, words):
    if words is None:
        assert converted(yaml=text) == 30
    else:
        with pytest.raises(FormatError, match=words):
            converted(yaml=text)
