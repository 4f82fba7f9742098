"""Real trainers into real `vllm serve`s. The servers start once, so the order matters: the last test kills one."""

import contextlib
import itertools
import os
import signal
import threading
import time
import urllib.error
from functools import partial

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec.cluster.threads import in_thread
from affinec.runtime.pipeline import Pipeline
from tests.frameworks.following import FsdpTrainer, error_of, tiny_llama
from tests.frameworks.vllm_server import RealServer, call, generate
from tests.launch import launch
from tests.layouts.presets import zoo
from tests.sync.conftest import soon

pytestmark = pytest.mark.timeout(900)

KEY = "a key for the tests"
F32 = ("--dtype=float32", "--skip-tokenizer-init")
MEGATRON = "megatron:tp=2,te=0"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny_llama(seed=0).save_pretrained(folder)
    options = {
        "tp1": ["--load-format=dummy", f"--api-key={KEY}"],
        "tp2": ["--tensor-parallel-size=2"],
        "lora": ["--enable-lora"],  # vLLM then reloads layerwise
    }
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(
                RealServer(folder, folder / f"{name}.log", *F32, *more, environment={"STAND_IN_REPACKS": "1"})
            )
            for name, more in options.items()
        }
        yield {name: server.wait() for name, server in started.items()}
        for server in started.values():
            assert KEY not in server.log.read_text().partition("Application startup complete")[2]


def ask(url):
    return generate(url, KEY)[0]


def fsdp_trainer(urls, doomed):
    """Returns the largest error after any step."""
    trainer = FsdpTrainer(ask)
    with affinec.connect_vllm(trainer.model, [urls["tp1"], urls["tp2"]], api_key=KEY, timeout=120) as sync:
        step_and_sync = partial(trainer.step_and_sync, sync)
        sync.run()
        step_and_sync(verify=True)
        step_and_sync(lambda: sync.start().wait())

        trainer.model.to(torch.float64).to(torch.float32)  # new memory, as after an offload
        step_and_sync()

        sync.add(urls["lora"])
        assert error_of(trainer.model, ask(urls["lora"])) < 1e-4
        step_and_sync(verify=True)

        run = Pipeline.run

        def kill_and_run(*arguments):
            Pipeline.run = run
            os.killpg(doomed, signal.SIGKILL)
            return run(*arguments)

        Pipeline.run = run if dist.get_rank() else kill_and_run
        with pytest.warns(RuntimeWarning, match=f"dropped the server {urls['tp1']}"):
            assert step_and_sync().lost == (urls["tp1"],)
        assert step_and_sync().lost == () and sync.servers == [urls["tp2"], urls["lora"]]
    return max(trainer.errors)


def weight_checksums(server):
    return call(server.url, "/weight_checker", {"action": "checksum"})["checksums"]


def megatron_trainer(url, config, shards):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    sizes = {
        "num_layers": 4,
        "hidden_size": 128,
        "ffn_hidden_size": 24,
        "num_attention_heads": 4,
        "num_query_groups": 2,
    }
    kinds = {"normalization": "RMSNorm", "gated_linear_unit": True, "use_cpu_initialization": True}
    kinds |= {"activation_func": torch.nn.functional.silu, "layernorm_epsilon": config["rms_norm_eps"]}
    model = GPTModel(
        TransformerConfig(**sizes, **kinds, tensor_model_parallel_size=2),
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=256,
        max_sequence_length=256,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=True,
    )
    for name, parameter in model.named_parameters():
        parameter.data.copy_(torch.from_numpy(shards[dist.get_rank()][name]))
    with affinec.connect_vllm(model, url, source_preset=MEGATRON, config=config, timeout=120) as sync:
        sync.run(verify=True)


def test_megatron_gives_the_bits_of_vllms_own_load(servers):
    server = servers["tp2"]
    loaded = weight_checksums(server)
    with affinec.connect_vllm(tiny_llama(seed=2), server.url, timeout=120) as sync:
        sync.run()
    assert len(loaded.items() - weight_checksums(server).items()) > 80
    _, config, weights = zoo.read_saved(server.log.parent)
    shards = zoo.reshard(config, {0: weights}, "hf", MEGATRON)
    launch(
        megatron_trainer, 2, server.url, config, [{n: x.numpy() for n, x in shards[rank].items()} for rank in (0, 1)]
    )
    assert weight_checksums(server) == loaded


@pytest.mark.parametrize("name", ["tp2", "lora"])
@pytest.mark.parametrize(
    ("changes", "without", "message"),
    [
        ({"num_hidden_layers": 3}, "", "no tensor of the trainer's fills `model.layers.3"),
        ({}, "model.layers.1.self_attn.k_proj.weight", r"fills all of `model.layers.1.self_attn.qkv_proj\S*weight`"),
        ({"num_hidden_layers": 5}, "", "its loader refuses `model.layers.4"),
        ({"intermediate_size": 32}, "", r"gate_proj.weight` has the shape \[32, 128\], and "),
        ({"hidden_size": 64}, "", r"embed_tokens.weight` has the shape \[\d+, 64\], and \[\d+, 128\]"),
        ({"hidden_act": "gelu"}, "", "`hidden_act` is 'gelu' in the trainer's config and 'silu' in the server's"),
        ({"tie_word_embeddings": False}, "", "ties its output layer"),
    ],
)
def test_another_model_is_refused_before_the_engine_is_touched(servers, name, changes, without, message):
    server = servers[name]
    before = weight_checksums(server), [token for token, _ in ask(server.url)]
    with pytest.raises(affinec.InvalidMapError, match=message):
        affinec.connect_vllm(tiny_llama(seed=2, **changes), server.url, ignore=[without], timeout=120)
    assert (weight_checksums(server), [token for token, _ in ask(server.url)]) == before


def test_one_server_under_two_urls_is_refused(servers):
    url = servers["tp2"].url
    with pytest.raises(affinec.AffinecError, match="are the same server"):
        affinec.connect_vllm(tiny_llama(seed=2), [url, url.replace("127.0.0.1", "localhost")], timeout=20)


def test_a_wrong_key_is_refused(servers):
    with pytest.raises(affinec.TransferError, match="refuses the API key"):
        affinec.connect_vllm(tiny_llama(seed=2), servers["tp1"].url, api_key="another")


@pytest.mark.parametrize("name", ["tp2", "lora"])
def test_a_server_whose_update_broke_off_stays_paused_until_a_whole_one(servers, name, monkeypatch):
    server, run = servers[name], Pipeline.run

    def break_off(*arguments):
        run(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch, affinec.connect_vllm(tiny_llama(seed=2), server.url, timeout=120) as sync:
        patch.setattr(Pipeline, "run", break_off)
        with pytest.raises(MemoryError):
            sync.run()
    soon(lambda: "the server says that its weights are mixed" in server.log.read_text())
    with pytest.raises(urllib.error.HTTPError, match="503"):
        ask(server.url)
    model = tiny_llama(seed=3)
    with pytest.warns(RuntimeWarning, match="its weights are mixed"):
        sync = affinec.connect_vllm(model, server.url, timeout=120)
    with sync:
        sync.run()
    assert error_of(model, ask(server.url)) < 1e-4


def test_a_server_is_left_as_it_was_found_and_outlives_its_trainer(servers, monkeypatch):
    url, model = servers["tp2"].url, tiny_llama(seed=4)

    def is_paused():
        return call(url, "/is_paused")["is_paused"]

    with affinec.connect_vllm(model, url, timeout=120) as sync:
        call(url, "/sleep?level=2", {})
        with pytest.raises(affinec.TransferError, match="has its weights asleep"):
            sync.run()
        call(url, "/wake_up?tags=weights", {})
        sync.run()
        assert is_paused()
        call(url, "/wake_up?tags=kv_cache", {})
        assert error_of(model, ask(url)) < 1e-4
        with pytest.raises(affinec.TransferError, match="is held by another trainer"):
            affinec.connect_vllm(model, url, timeout=120)
        sync._director.fleet.servers[url].pause("wait", None)
        assert is_paused()
    soon(lambda: not is_paused())
    assert error_of(model, ask(url)) < 1e-4


@pytest.mark.parametrize("prefetch", [False, True])
def test_under_rolling_updates_one_server_always_answers_from_the_version_that_it_reports(servers, prefetch):
    """25 updates in each way."""
    urls, models = [server.url for server in servers.values()], [tiny_llama(seed) for seed in (5, 6, 7)]
    answers, pauses, over = [], [], threading.Event()

    def keep_asking(url):
        while not over.is_set():
            try:
                answers.append(generate(url, KEY))
            except urllib.error.HTTPError as error:
                assert error.code == 503
                time.sleep(0.05)

    number = 0
    options = {"rolling": 1, "prefetch": prefetch, "api_key": KEY, "timeout": 120}
    with affinec.connect_vllm(lambda: models[number % 3], urls, **options) as sync:
        sync.run(version=0)
        askers = [in_thread(partial(keep_asking, url), "asker") for url in urls]
        for number in range(1, 26):
            phases = sync.run(version=number).phases
            pauses.append(sorted((each.start, each.end) for each in phases if each.name in ("drain", "paused")))
        over.set()
        for asker in askers:
            asker.result()
    assert all(earlier[1] <= later[0] for run in pauses for earlier, later in itertools.pairwise(run))
    assert all(len(spans) == 1 for _, spans in answers)
    distinct = {(int(spans[0]["version"]) % 3, tuple(answer)) for answer, spans in answers}
    assert len(answers) > 25 and {which for which, _ in distinct} == {0, 1, 2}
    assert max(error_of(models[which], answer) for which, answer in distinct) < 1e-4


def test_log_probabilities_follow_an_fsdp_trainer(servers):
    urls = {name: server.url for name, server in servers.items()}
    errors = launch(fsdp_trainer, 2, urls, servers["tp1"].process.pid)
    print("largest errors:", errors)
    assert max(errors) < 1e-4
