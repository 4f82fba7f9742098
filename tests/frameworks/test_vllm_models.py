"""After an update, each worker's weights have the bits of vLLM's own load. The trainer uses vLLM's trainer API."""

import contextlib
import warnings
from functools import cached_property, partial

import pytest
import torch
import vllm
from safetensors.torch import load_file, save_file
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

import affinec
from affinec.integrations.vllm.engines import AffinecInitInfo
from affinec.integrations.vllm.model import VllmModel
from affinec.sync import instalments
from affinec.sync.strided import Strided
from tests.frameworks.vllm_workers import WorkerPair
from tests.frameworks.vllm_zoo import CONFIGS, randomize, save_as_its_makers_did, save_with_prediction_layer, tiny_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    with contextlib.closing(WorkerPair(tmp_path_factory.mktemp("workers"))) as pair:
        yield pair


def serve(workers, folder, kind, **options):
    """Returns the trainer's model. The workers have other weights."""
    model = tiny_model(kind, seed=0)
    save_as_its_makers_did(model, folder / "initial")
    randomize(model, seed=1)
    save_as_its_makers_did(model, folder / "trained")
    workers.serve(folder, **options)
    assert all(len(differing) > 3 for differing, _ in workers.differing())
    return model


def engine_for(workers, source, **options):
    info = AffinecInitInfo(rank=0, workers=2, timeout=120, **options)
    return WeightTransferTrainerFactory.trainer_init(info, client=workers, source=source)


def differing(workers, reference="expected"):
    return [names for names, _ in workers.differing(reference)]


def check_two_updates(workers, model, source=None, **options):
    """Where the model has experts, the workers repack them: see `_repack_experts`."""
    engine = engine_for(workers, source or base.ModuleSource(model), **options)
    assert differing(workers, "initial") == [[], []], "connecting leaves the model as it was"
    engine.send_weights(verify=True)
    assert differing(workers) == [[], []]
    randomize(model, seed=2)
    engine.send_weights()
    assert all(differing(workers))
    randomize(model, seed=1)
    engine.send_weights()
    assert differing(workers) == [[], []]
    engine.shutdown()
    return engine.sync.program


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_architecture_at_tp_2(workers, tmp_path, kind):
    model = serve(workers, tmp_path, kind)
    program = check_two_updates(workers, model)
    assert program.schedule(1).received_bytes < sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen3_moe", {"enable_expert_parallel": True}),
        ("deepseek_v3", {"enable_expert_parallel": True, "dtype": "bfloat16"}),
        ("qwen3_moe", {"tp": 1, "dp": 2, "enable_expert_parallel": True}),
        ("llama", {"tp": 1, "pp": 2}),
        ("qwen3_next", {"dtype": "bfloat16", "load_format": "dummy"}),
    ],
)
def test_other_ways_to_serve(workers, tmp_path, kind, options):
    check_two_updates(workers, serve(workers, tmp_path, kind, **options))


@pytest.mark.parametrize(
    ("kind", "options"),
    [("qwen3_moe", {}), ("qwen3_next", {}), ("gpt_oss", {}), ("deepseek_v3", {}), ("llama", {"tp": 1, "pp": 2})],
)
def test_a_layerwise_reload_gets_slices_too(workers, tmp_path, kind, options, monkeypatch):
    monkeypatch.setattr(instalments, "MOST_STAGED_BYTES", 0 if "qwen" in kind else 1 << 30)
    model = serve(workers, tmp_path, kind, reload_mode="layerwise", **options)
    program = check_two_updates(workers, model)
    assert program.schedule(1).received_bytes < 0.75 * sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_a_prefetch_is_repacked_too(workers, tmp_path, reload_mode):
    model = serve(workers, tmp_path, "qwen3_next", reload_mode=reload_mode)
    check_two_updates(workers, model, options={"prefetch": True, "delta": True})


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_a_later_release_passes_the_check_against_its_own_loader(workers, tmp_path, reload_mode):
    model = serve(workers, tmp_path, "qwen3_moe", reload_mode=reload_mode)
    workers.pretend_release("0.99.0")
    engine = engine_for(workers, base.ModuleSource(model))
    workers.pretend_release(vllm.__version__)
    first, second = (engine.send_weights().sent_bytes for _ in range(2))
    engine.shutdown()
    assert first > 2 * second and differing(workers) == [[], []]


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_frozen_parts_keep_their_repacked_weights(workers, tmp_path, reload_mode):
    model = serve(workers, tmp_path, "qwen3_vl_moe", reload_mode=reload_mode)
    engine = engine_for(workers, base.ModuleSource(model), ignore=["model.visual.*", "*layers.1.mlp.experts.*"])
    engine.send_weights()
    engine.shutdown()
    for stale, written in zip(differing(workers), differing(workers, "initial"), strict=True):
        assert {"visual." in name or "layers.1.mlp.experts." in name for name in stale} == {True}
        assert len(stale) > 10 and written and not set(stale) & set(written)


@pytest.mark.parametrize("reload_mode", ["direct", "layerwise"])
def test_a_draft_is_updated_if_the_trainer_has_its_weights(workers, tmp_path, reload_mode):
    for seed, folder in enumerate(("initial", "trained")):
        files = save_with_prediction_layer(tmp_path / folder, seed)
    workers.serve(tmp_path, draft=True, reload_mode=reload_mode)
    without = {name: tensor for name, tensor in files.items() if ".layers.2." not in name}
    for source, stale in ((without, {"draft"}), (files, set())):
        with warnings.catch_warnings():  # the draft shares the model's embedding, and has no use for its own
            warnings.filterwarnings("ignore", "the loader of engine 0 skips `model.layers.2.embed_tokens.weight`$")
            engine = engine_for(workers, Streamed(lambda source=source: source))
        engine.send_weights()
        engine.shutdown()
        assert [{name.partition(".")[0] for name in names} for names in differing(workers)] == [stale, stale]


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_missing_expert_is_refused_and_the_repacked_weights_stay(workers, tmp_path, load_format):
    model = serve(workers, tmp_path, "qwen3_moe", load_format=load_format)
    files = load_file(tmp_path / "trained" / "model.safetensors")
    del files["model.layers.1.mlp.experts.2.up_proj.weight"], model
    with pytest.raises(affinec.InvalidMapError, match=r"fills all of `model.layers.1.mlp.experts\S*w13_weight`"):
        engine_for(workers, Streamed(lambda: files))
    assert differing(workers, "initial") == [[], []]


def test_another_model_is_refused_with_the_tensor_or_the_setting_at_fault(workers, tmp_path):
    serve(workers, tmp_path, "llama")
    for kind, changes, message in (
        ("llama", {"vocab_size": 104}, "embed_tokens.weight` has 104 rows, and the server's vocabulary has 100 tokens"),
        ("llama", {"intermediate_size": 40}, r"0.mlp.gate_proj.weight` has the shape \[40, 128\], and \[48, 128\] in"),
        ("llama", {"num_hidden_layers": 3}, r"refuses `model.layers.2.self_attn.q_proj.weight`[^{]*\nhelp: serve"),
        ("llama", {"mlp_bias": True}, "`model.layers.0.mlp.gate_proj.bias`"),
        ("llama", {"rope_theta": 500.0}, "`rope_theta` is 500.0 in the trainer's config and 10000.0 in the server's"),
        ("granite", CONFIGS["llama"], "`model_type` is 'granite'"),
    ):
        with pytest.raises(affinec.InvalidMapError, match=message):
            engine_for(workers, base.ModuleSource(tiny_model(kind, seed=1, **changes)))
    assert differing(workers, "initial") == [[], []]


def test_ignoring_is_advised_only_for_modules_that_the_server_does_not_need(workers, tmp_path):
    model = serve(workers, tmp_path, "qwen3")
    misnamed = {name.replace("lm_head", "head"): tensor for name, tensor in model.state_dict().items()}
    with pytest.raises(affinec.InvalidMapError, match=r"refuses `head.weight`.*\nhelp: serve the model"):
        engine_for(workers, Streamed(lambda: misnamed))
    model.v_head, model.critic = torch.nn.Linear(128, 1), torch.nn.Linear(128, 1)
    with pytest.raises(affinec.InvalidMapError, match=r"pass ignore=\['v_head.\*', 'critic.\*'\]"):
        engine_for(workers, base.ModuleSource(model))
    engine = engine_for(workers, base.ModuleSource(model), ignore=["v_head.*", "critic.*"])
    engine.send_weights()
    engine.shutdown()
    assert differing(workers) == [[], []]


def test_padded_experts_must_all_get_as_much():
    weight = torch.empty(3, 8, 4, device="meta")
    weight.fill_on_reload = True
    writes = [Strided(32 * expert + 16 * half, (3, 4), (4, 1), weight.dtype) for expert in range(3) for half in (0, 1)]
    fills = partial(VllmModel.is_filled, None, "w13_weight", weight)
    assert fills(writes) and fills([Strided(0, (3, 6, 4), (32, 4, 1), weight.dtype)])
    assert not any(map(fills, (writes[1:], writes[2:], [])))


def test_a_head_that_vllm_has_tied_again_takes_only_a_tied_trainer(workers, tmp_path):
    """As in Qwen3-0.6B, the files have the head although the config says that it is tied."""
    model = serve(workers, tmp_path, "llama")
    for folder in ("initial", "trained"):
        files = load_file(tmp_path / folder / "model.safetensors")
        files["lm_head.weight"] = files["model.embed_tokens.weight"].clone()
        save_file(files, tmp_path / folder / "model.safetensors")
    workers.serve(tmp_path)
    with pytest.raises(affinec.InvalidMapError, match="ties its output layer"):
        engine_for(workers, Streamed(lambda: files))
    check_two_updates(workers, model)


class Streamed(base.WeightSource):
    """Yields each tensor in memory that it then spoils."""

    def __init__(self, state_dict):
        self._state_dict = state_dict

    @cached_property
    def metadata(self):
        return [base.ParamMeta(name, each.dtype, each.shape) for name, each in self._state_dict().items()]

    def iter_full(self):
        for name, tensor in self._state_dict().items():
            yield name, (borrowed := tensor.clone())
            borrowed.zero_()


def test_a_weight_source_that_streams(workers, tmp_path):
    model = serve(workers, tmp_path, "qwen3")
    check_two_updates(workers, model, Streamed(model.state_dict))
