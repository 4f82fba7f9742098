"""After an update, every tensor of each worker has the bits that it has in a server started from the trained files."""

import contextlib
import copy
import json
from functools import partial

import pytest

import affinec
from tests.frameworks.quantized_zoo import KINDS, save_quantized
from tests.frameworks.vllm_zoo import randomize, save_as_its_makers_did, save_with_prediction_layer, tiny_model
from tests.sglang import patches
from tests.sglang.server import KEY, SglangServer, call
from tests.sync.conftest import soon

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ARCHITECTURES = (
    *("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl"),
    *("qwen3_vl_moe", "qwen3_5", "deepseek_v3", "glm4", "glm4_moe", "gemma", "gemma2", "gemma3_text", "granite"),
    *("granitemoe", "phi3", "cohere", "stablelm", "gpt2", "opt"),
)
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 32}
AS_PUBLISHED = {
    "deepseek_v3": {"rope_parameters": YARN, "moe_layer_freq": 1, "scoring_func": "sigmoid"},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh", "sliding_window": 16},
    "qwen3_5": {"full_attention_interval": 2},
    "qwen3_next": {"full_attention_interval": 2},
}
"""What SGLang expects of a config, and the defaults of transformers lack."""
connect = partial(affinec.connect_sglang, api_key=KEY, timeout=60)


class Served(SglangServer):
    """It has two workers."""

    def __init__(self, folder, more_patches, on_cpu=False, **settings):
        all_patches = [partial(patches.report_bits, folder), patches.without_image_processor, *more_patches]
        all_patches += [] if on_cpu else [patches.load_as_on_a_gpu]
        super().__init__(folder, folder / "log", patches=all_patches, **{"tp_size": 2, "context_length": 64} | settings)

    def bits(self):
        return {key: digest for key, (digest, _) in self._report().items()}

    def addresses(self):
        return {key: address for key, (_, address) in self._report().items()}

    def _report(self):
        call(self.url, "/weights_checker", {})
        soon(lambda: len(list(self.log.parent.glob("*.bits"))) == 2)
        files = sorted(self.log.parent.glob("*.bits"))
        found = {(file.stem, name): each for file in files for name, each in json.loads(file.read_text()).items()}
        for file in files:
            file.unlink()
        return found

    def differing(self, reference):
        return sorted({name for (_, name), _ in self.bits().items() ^ reference.items()})


@pytest.fixture
def serve(tmp_path):
    """Returns a server of the folder `initial`, and the bits of one of `trained`."""

    def start(*more_patches, load_format=None, **settings):
        server = stack.enter_context(Served(tmp_path / "initial", more_patches, load_format=load_format, **settings))
        with Served(tmp_path / "trained", more_patches, **settings) as reference:
            expected = reference.wait().bits()
        assert len(server.wait().differing(expected)) > 8
        return server, expected

    with contextlib.ExitStack() as stack:
        yield start


def saved_twice(kind, folder, save=save_as_its_makers_did, **changes):
    """Returns the trainer's model, which has the weights of `trained`."""
    model = tiny_model(kind, seed=0, **changes)
    model.config.get_text_config().update(copy.deepcopy(AS_PUBLISHED.get(kind, {})))
    save(model, folder / "initial")
    randomize(model, seed=1)
    save(model, folder / "trained")
    return model


def check_updates(model, server, expected, **options):
    initial, addresses = server.bits(), server.addresses()
    with connect(model, server.url, **options) as sync:
        assert server.differing(initial) == [], "connecting leaves the model as it was"
        sync.run(verify=True)
        assert server.differing(expected) == []
        randomize(model, seed=2)
        sync.run()
        assert len(server.differing(expected)) > 8
        randomize(model, seed=1)
        sync.run()
        assert server.differing(expected) == []
        assert server.addresses() == addresses, "CUDA graphs have captured them"
        return sync.program


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_at_tp_2(serve, tmp_path, kind):
    """DeepSeek-V3's loader works on a thread pool."""
    model = saved_twice(kind, tmp_path)
    server, expected = serve()
    program = check_updates(model, server, expected)
    assert program.schedule(1).received_bytes < sum(each.nbytes for each in model.parameters())
    assert kind != "deepseek_v3" or {"w_kc", "w_vc"} < {name.rpartition(".")[2] for _, name in expected}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_moe", {"ep_size": 2, "load_format": "dummy"}),
        ("deepseek_v3", {"ep_size": 2, "dtype": "bfloat16"}),
        ("deepseek_v3", {"tp_size": 1, "pp_size": 2}),
        ("qwen3_moe", {"on_cpu": True}),
    ],
)
def test_other_ways_to_serve(serve, tmp_path, kind, settings):
    check_updates(saved_twice(kind, tmp_path), *serve(**settings))


def test_a_server_with_lora(serve, tmp_path):
    lora = {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": "all", "lora_backend": "torch_native"}
    check_updates(saved_twice("qwen3", tmp_path), *serve(patches.without_pinned_memory, **lora))


def check_break(model, server, message, **options):
    raises, warns = pytest.raises(affinec.TransferError, match=message), pytest.warns(RuntimeWarning, match="dropped")
    with connect(model, server.url, **options) as sync, warns, raises:
        sync.run()


def check_repair(model, server, expected, **options):
    with pytest.warns(RuntimeWarning, match="its weights are mixed"):
        return check_updates(model, server, expected, **options)


def check_frozen_experts(model, server, expected):
    randomize(model, seed=3)
    with connect(model, server.url, ignore=["*layers.1.mlp.experts.*"]) as sync:
        sync.run()
    changed = server.differing(expected)
    assert any("layers.1.self_attn" in name for name in changed)
    assert not any("layers.1.mlp.experts" in name for name in changed), "frozen experts are not repacked twice"


def test_experts_that_are_repacked_in_place(serve, tmp_path):
    model = saved_twice("qwen3_moe", tmp_path)
    server, expected = serve(patches.repack_experts)
    model.model.layers[1].mlp.experts.gate_up_proj.data.fill_(200)
    check_break(model, server, "another `is_small`, which")
    randomize(model, seed=1)
    program = check_repair(model, server, expected, delta=True)
    assert program.schedule(1).received_bytes < 0.6 * sum(each.nbytes for each in model.parameters())
    check_frozen_experts(model, server, expected)


def test_experts_that_an_update_would_misplace_are_refused(tmp_path):
    model = saved_twice("qwen3_moe", tmp_path)
    with Served(tmp_path / "initial", [], ep_size=2, enable_eplb=True) as server:
        initial = server.wait().bits()
        with pytest.raises(affinec.TransferError, match="has --enable-eplb, which moves experts"):
            connect(model, server.url)
        assert server.differing(initial) == []


def test_biases_that_the_engine_computes_without_are_refused(tmp_path):
    model = saved_twice("llama", tmp_path, mlp_bias=True)
    with Served(tmp_path / "initial", []) as server, pytest.raises(affinec.InvalidMapError, match="has no place for"):
        connect(model, server.wait().url)


def saved_in_scheme(kind, folder, scheme, **options):
    sizes = {"intermediate_size": 256, "moe_intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    latent = {"q_lora_rank": 128, "qk_nope_head_dim": 128, "v_head_dim": 128}
    sizes |= latent if kind == "deepseek_v3" else {"head_dim": 128}
    return saved_twice(kind, folder, partial(save_quantized, scheme=scheme, **options), **sizes)


PLAIN_ATTENTION = {"keep_dtype": ["*self_attn*"]}
"""SGLang cannot reload DeepSeek's in 4 bits."""
QUANTIZED = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}


@pytest.mark.parametrize(
    ("kind", "scheme", "options"),
    [
        ("qwen3_moe", "fp8", {}),
        ("deepseek_v3", "fp8", {}),
        ("deepseek_v3", "int4:group=32", PLAIN_ATTENTION),
        ("deepseek_v3", "mxfp4", PLAIN_ATTENTION),
        ("qwen3", "mxfp8", {}),
        ("qwen3_moe", "nvfp4:format=modelopt", {}),
        ("qwen3_moe", "nvfp4:format=modelopt", {"calibrated": True}),
        ("qwen3_moe", "nvfp4", {"calibrated": True}),
    ],
)
def test_a_quantized_server(serve, tmp_path, kind, scheme, options):
    model = saved_in_scheme(kind, tmp_path, scheme, **options)
    server, expected = serve(patches.choose_gpu_kernels, **QUANTIZED)
    assert sum(digest.startswith(("torch.float8", "torch.int32")) for digest in expected.values()) >= 4
    assert check_updates(model, server, expected).plan.computes


def test_block_fp8_that_is_repacked(serve, tmp_path):
    model = saved_in_scheme("qwen3", tmp_path, "fp8")
    server, expected = serve(patches.marlin_for_fp8, **QUANTIZED)
    assert not any(digest.startswith("torch.float8") for digest in expected.values())
    check_updates(model, server, expected)


def test_gpt_oss_with_padded_experts_and_dummy_weights(serve, tmp_path):
    model = saved_twice("gpt_oss", tmp_path, partial(save_quantized, scheme="mxfp4"), **KINDS["gpt_oss"])
    backends = {"attention_backend": "triton", "moe_runner_backend": "marlin"}
    check_updates(model, *serve(patches.choose_gpu_kernels, load_format="dummy", **backends, **QUANTIZED))


def test_repacked_weights_after_an_update_that_broke_off(serve, tmp_path):
    model = saved_in_scheme("deepseek_v3", tmp_path, "nvfp4", **PLAIN_ATTENTION)
    server, expected = serve(patches.choose_gpu_kernels, partial(patches.obey_files, tmp_path), **QUANTIZED)
    addresses = server.addresses()
    (tmp_path / "fail").touch()
    check_break(model, server, "a pretended fault")
    (tmp_path / "fail").unlink()
    assert server.addresses() == addresses
    check_repair(model, server, expected, delta=True)
    check_frozen_experts(model, server, expected)
    with pytest.raises(affinec.TransferError, match="can only be left out with all of its module"):
        connect(model, server.url, ignore=["*.experts.*down_proj*", "*.experts.w2_*"])


def test_a_repacked_module_that_the_model_derives_from(serve, tmp_path):
    """SGLang transposes `kv_b_proj`, after it has made `w_kc` and a new `w_scale` of it."""
    model = saved_in_scheme("deepseek_v3", tmp_path, "fp8_channel")
    server, expected = serve(patches.choose_gpu_kernels, **QUANTIZED)
    check_break(model, server, "derives tensors from a frozen module", ignore=["*.kv_b_proj.*"])
    check_repair(model, server, expected, prefetch=True, delta=True)


def test_a_server_that_quantizes_as_it_loads_needs_memory_for_an_update(serve, tmp_path):
    model, free = saved_in_scheme("qwen3", tmp_path, None), tmp_path / "free"
    server, expected = serve(partial(patches.with_free_memory, free), quantization="fp8", **QUANTIZED)
    assert any(digest.startswith("torch.float8") for digest in expected.values())
    free.write_text("1000")
    with pytest.raises(affinec.TransferError, match="MiB more before SGLang repacks them, and 0 MiB are free"):
        connect(model, server.url)
    free.write_text(str(1 << 30))
    with connect(model, server.url) as sync, pytest.warns(RuntimeWarning, match="dropped"):
        free.write_text("1000")
        with pytest.raises(affinec.TransferError, match="0 MiB are free"):
            sync.run()
    free.write_text(str(1 << 30))
    check_updates(model, server, expected)


def test_a_frozen_tower_is_left_out(serve, tmp_path):
    model = saved_twice("qwen3_vl", tmp_path)
    server, expected = serve()
    initial = server.bits()
    with connect(model, server.url, ignore=["model.visual.*"]) as sync:
        sync.run()
    assert {".visual." in name for name in server.differing(expected)} == {True}
    assert {".visual." in name for name in server.differing(initial)} == {False}


def test_a_draft_is_updated_if_the_trainer_has_its_weights(serve, tmp_path):
    for seed, folder in enumerate(("initial", "trained")):
        files = save_with_prediction_layer(tmp_path / folder, seed)
    speculation = {"algorithm": "NEXTN", "num_steps": 1, "eagle_topk": 1, "num_draft_tokens": 2}
    server, expected = serve(
        patches.draft_without_kernels, **{f"speculative_{key}": x for key, x in speculation.items()}
    )
    without = {name: tensor for name, tensor in files.items() if ".layers.2." not in name}
    shared = ["*.2.embed_tokens.*", "*.shared_head.head.*"]  # with the model
    for source, ignore, stale in ((without, [], {"draft"}), (files, shared, set())):
        with connect(source, server.url, ignore=ignore) as sync:
            sync.run()
        assert {name.partition(".")[0] for name in server.differing(expected)} == stale


def test_a_later_release_gets_its_first_update_twice(serve, tmp_path):
    model = saved_twice("qwen3", tmp_path)
    server, expected = serve(patches.as_a_later_release)
    with connect(model, server.url) as sync:
        first, second = (sync.run().servers[server.url].wire_bytes for _ in range(2))
    assert first > second and server.differing(expected) == []


def test_a_module_that_forbids_plain_copies_goes_through_the_loader(serve, tmp_path):
    model = saved_twice("qwen3", tmp_path)
    server, expected = serve(patches.derive_in_the_loader)
    assert "target.model.norm.doubled" in server.differing(expected)
    check_updates(model, server, expected)
