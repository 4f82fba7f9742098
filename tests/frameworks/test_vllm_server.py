"""Real trainers into real `vllm serve`s. The servers start once, so the order matters: the last test kills one."""

import contextlib
import os
import signal
import urllib.error

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import affinec
from affinec.runtime.pipeline import Pipeline
from tests.frameworks.vllm_server import RealServer, call
from tests.launch import launch
from tests.layouts.presets import zoo

pytestmark = pytest.mark.timeout(900)

KEY = "a key for the tests"
MEGATRON = "megatron:tp=2,te=0"
TOKENS = [5, 17, 3, 60, 41, 8, 8, 29, 70, 12]
SIZES = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 128, "tie_word_embeddings": True}


def tiny_llama(seed, **changes):
    return zoo.random_model("llama", seed, **SIZES | changes)


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    tiny_llama(seed=0).save_pretrained(folder)
    options = {
        "tp1": ["--load-format=dummy", f"--api-key={KEY}"],
        "tp2": ["--tensor-parallel-size=2"],
        "lora": ["--enable-lora"],  # vLLM then reloads layerwise, and has no load plan
    }
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(
                RealServer(folder, folder / f"{name}.log", "--dtype=float32", "--skip-tokenizer-init", *more)
            )
            for name, more in options.items()
        }
        yield {name: server.wait() for name, server in started.items()}
        for server in started.values():
            assert KEY not in server.log.read_text().partition("Application startup complete")[2]


def served_log_probabilities(url):
    body = {"token_ids": TOKENS, "sampling_params": {"max_tokens": 1, "prompt_logprobs": 0, "detokenize": False}}
    by_position = call(url, "/inference/v1/generate", body, KEY)["prompt_logprobs"]
    return torch.tensor([by_position[n][str(TOKENS[n])]["logprob"] for n in range(1, len(TOKENS))])


def log_probabilities(model):
    tokens = torch.tensor(TOKENS)
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def error_of(model, url):
    with torch.no_grad():
        return (served_log_probabilities(url) - log_probabilities(model)).abs().max().item()


def fsdp_trainer(urls, doomed):
    """Returns the largest error after any step."""
    model = tiny_llama(seed=1)
    for layer in model.model.layers:
        fully_shard(layer)
    fully_shard(model)
    optimizer, errors = torch.optim.SGD(model.parameters(), lr=0.01), []

    def step_and_sync(**options):
        log_probabilities(model).mean().neg().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert all(error_of(model, url) > 0.01 for url in sync.servers), "or the check below would prove nothing"
        stats = sync.run(**options)
        errors.extend(error_of(model, url) for url in sync.servers)
        assert sync.versions() == dict.fromkeys(sync.servers, stats.version)
        return stats

    with affinec.connect_vllm(model, [urls["tp1"], urls["tp2"]], api_key=KEY, timeout=120) as sync:
        sync.run()
        step_and_sync(verify=True)
        step_and_sync()

        model.to(torch.float64).to(torch.float32)  # new memory, as after an offload
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step_and_sync()

        with pytest.warns(RuntimeWarning, match="a layer at a time.*reloads layerwise"):
            sync.add(urls["lora"])
        step_and_sync(verify=True)

        run = Pipeline.run

        def kill_and_run(*arguments):
            Pipeline.run = run
            os.killpg(doomed, signal.SIGKILL)
            return run(*arguments)

        Pipeline.run = run if dist.get_rank() else kill_and_run
        with pytest.warns(RuntimeWarning, match=f"dropped the vLLM server {urls['tp1']}"):
            assert step_and_sync().lost == (urls["tp1"],)
        assert step_and_sync().lost == () and sync.servers == [urls["tp2"], urls["lora"]]
    return max(errors)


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
        max_sequence_length=128,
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
        ({}, "model.norm.weight", "no tensor of the trainer's fills `model.norm.weight`"),
        ({}, "model.layers.1.self_attn.k_proj.weight", r"fills all of `model.layers.1.self_attn.qkv_proj\S*weight`"),
        ({"num_hidden_layers": 5}, "", "vLLM's loader refuses `model.layers.4"),
        ({"intermediate_size": 32}, "", r"gate_proj.weight` has the shape \[32, 128\], and "),
        ({"hidden_size": 64}, "", r"embed_tokens.weight` has the shape \[\d+, 64\], and \[\d+, 128\]"),
        ({"hidden_act": "gelu"}, "", "`hidden_act` is 'gelu' in the trainer's config and 'silu' in the server's"),
        ({"tie_word_embeddings": False}, "", "ties its output layer"),
    ],
)
def test_another_model_is_refused_before_the_engine_is_touched(servers, name, changes, without, message):
    server = servers[name]
    before = weight_checksums(server), served_log_probabilities(server.url).tolist()
    with pytest.raises(affinec.InvalidMapError, match=message):
        affinec.connect_vllm(tiny_llama(seed=2, **changes), server.url, ignore=[without], timeout=120)
    assert (weight_checksums(server), served_log_probabilities(server.url).tolist()) == before


def test_one_server_under_two_urls_is_refused(servers):
    url = servers["tp2"].url
    with pytest.raises(affinec.AffinecError, match="are the same server"):
        affinec.connect_vllm(tiny_llama(seed=2), [url, url.replace("127.0.0.1", "localhost")], timeout=20)


def test_a_wrong_key_is_refused(servers):
    with pytest.raises(affinec.TransferError, match="refuses the API key"):
        affinec.connect_vllm(tiny_llama(seed=2), servers["tp1"].url, api_key="another")


@pytest.mark.filterwarnings("ignore:every tensor goes whole")
@pytest.mark.parametrize("name", ["tp2", "lora"])
def test_a_server_whose_update_broke_off_stays_paused_until_a_whole_one(servers, name, monkeypatch):
    server, run, runs = servers[name], Pipeline.run, []

    def break_off(*arguments):
        runs.append(1)
        if name == "tp2" or len(runs) == 3:
            raise MemoryError
        return run(*arguments)

    with monkeypatch.context() as patch, affinec.connect_vllm(tiny_llama(seed=2), server.url, timeout=120) as sync:
        patch.setattr(Pipeline, "run", break_off)
        with pytest.raises(MemoryError):
            sync.run()
    assert call(server.url, "/is_paused")["is_paused"]
    with pytest.raises(urllib.error.HTTPError, match="503"):
        served_log_probabilities(server.url)
    model = tiny_llama(seed=3)
    with affinec.connect_vllm(model, server.url, timeout=120) as sync:
        sync.run()
    assert error_of(model, server.url) < 1e-4


def test_log_probabilities_follow_an_fsdp_trainer(servers):
    urls = {name: server.url for name, server in servers.items()}
    errors = launch(fsdp_trainer, 2, urls, servers["tp1"].process.pid)
    print("largest errors:", errors)
    assert max(errors) < 1e-4
