"""Real Megatron-Core runs with each kind of setting, saved and live. Writes a verdict on each to a JSON file.

With the usual config a run must be refused, by name, or converted. With the config that says the same as the run, it
must be converted. Whatever is converted must compute Megatron's logits.
"""

import argparse
import dataclasses
import json
import multiprocessing
import sys
from pathlib import Path

import pytest
import torch
import transformers
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

import affinec
from tests.frameworks.presets_in_megatron import megatron_config, run_on_the_cpu
from tests.frameworks.test_megatron_settings import CASES
from tests.layouts.presets import zoo
from tests.trainers import TOKENS, randomized

_OF_THE_MODEL = ("rotary_base", "rotary_percent", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor")


def build(hf, changes):
    """The model, and the settings that a trainer would record."""
    rope = hf["rope_parameters"]
    options = {"rotary_base": rope["rope_theta"], "rotary_percent": rope.get("partial_rotary_factor", 1)}
    options |= {"position_embedding_type": "yarn" if rope["rope_type"] == "yarn" else "rope", "rope_scaling": False}
    options |= {name: value for name, value in changes.items() if name in _OF_THE_MODEL}
    config = megatron_config(hf, {}, {})
    if hf["model_type"] == "gpt_oss":
        config.window_size, config.window_attn_skip_freq = (hf["sliding_window"] - 1, 0), 2
    for name, value in changes.items():
        setattr(config, name, value)
    layers = get_gpt_decoder_block_spec(config, False, normalization="RMSNorm")
    tied = {"share_embeddings_and_output_weights": hf["tie_word_embeddings"]}
    model = randomized(GPTModel(config, layers, 128, 32, parallel_output=False, **options, **tied))
    recorded = {name: value for name, value in vars(config).items() if not name.endswith("init_method")}
    return model, options | {name: value for name, value in recorded.items() if not dataclasses.is_dataclass(value)}


def logits_of(model):
    if isinstance(model, GPTModel):
        mask = torch.ones(1, 1, len(TOKENS), len(TOKENS), dtype=torch.bool).triu(1)
        mask = None if model.config.window_size else mask  # it makes its own for a window
        return model(TOKENS[None], torch.arange(len(TOKENS))[None], mask)[..., :75]
    return model.eval()(TOKENS[None]).logits


def from_files(folder, model, target):
    affinec.load_into(folder, target)


def from_memory(folder, model, target):
    with affinec.prepare_state_dicts(model, target, source_preset="megatron:te=0") as transfer:
        transfer.run()


def verdicts(folder, kind, changes, config_changes):
    usual = zoo.random_model(kind)
    model, recorded = build(usual.config.to_dict(), changes)
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {"model": model.sharded_state_dict(metadata={"dp_cp_group": group}), "args": argparse.Namespace(**recorded)}
    folder.mkdir()
    dist_checkpointing.save(state, str(folder))
    for target in [usual, *([zoo.random_model(kind, **config_changes)] if config_changes else [])]:
        for transfer in (from_files, from_memory):
            for parameter in target.parameters():
                parameter.zero_()
            try:
                transfer(folder, model, target)
                gap = (logits_of(target) - logits_of(model)).abs().max()
                yield "agrees" if gap < 2e-4 else f"is off by {gap}"
            except affinec.AffinecError as error:
                yield str(error)


def check_megatron_as_the_target(folder):
    """Its settings count too. A source with the same settings needs no config that can describe them."""
    source = zoo.random_model("qwen2")
    source.save_pretrained(folder)
    target, _ = build(source.config.to_dict(), {"rotary_interleaved": True})
    affinec.load_into(folder, target, preset="megatron:te=0")
    torch.testing.assert_close(logits_of(target), logits_of(source), rtol=0, atol=2e-4)
    twin, _ = build(source.config.to_dict(), {"rotary_interleaved": True, "rotary_base": 50})
    other, _ = build(source.config.to_dict(), {"rotary_interleaved": True, "rotary_base": 50})
    other.decoder.final_layernorm.weight.zero_()
    options = {"source_preset": "megatron:te=0", "target_preset": "megatron:te=0", "config": source.config}
    with affinec.prepare_state_dicts(twin, other, **options) as transfer:
        transfer.run()
    assert torch.equal(logits_of(other), logits_of(twin))
    with pytest.raises(affinec.AffinecError, match="`rope_theta` is 50"):
        affinec.prepare_state_dicts(target, other, **options)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    transformers.logging.set_verbosity_error()
    run_on_the_cpu()
    torch.cuda.synchronize = lambda: None
    ones = torch.ones  # the mask of a window is made on the GPU
    torch.ones = lambda *shape, device=None, **options: ones(*shape, **options)
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()
    torch.distributed.init_process_group("gloo", init_method=f"file://{root}/store", rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    with torch.no_grad():
        found = {name: list(verdicts(root / str(n), *case)) for n, (name, case) in enumerate(CASES.items())}
        check_megatron_as_the_target(root / "hf")
    (root / "verdicts.json").write_text(json.dumps(found))
