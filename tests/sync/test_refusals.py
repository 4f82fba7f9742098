"""What connect_vllm refuses. Each message names the cause and the cure, and no server is touched."""

import re
import socket
import sys
import time
import traceback
import types

import pytest
import torch

import affinec
from affinec.integrations.vllm import register
from affinec.sync import supervisor
from tests.sync.conftest import SHAPES, fail
from tests.sync.mock_vllm import MockCore


def refusal(weights, server, **options):
    with pytest.raises(affinec.AffinecError) as caught:
        affinec.connect_vllm(weights, server.url, **{"timeout": 20} | options)
    assert not server.paused and not any(model.reloads for model in server.models)
    return "".join(traceback.format_exception(caught.value))


PLUGIN = ("does not run affinec's plug-in", """--weight-transfer-config '{"backend": "affinec"}'""")
ANOTHER_MODEL = "serve the model that is trained"


@pytest.mark.parametrize(
    ("server", "cause", "cure"),
    [
        ({"lacks": ["/version"]}, "is no vLLM server", "give the URL"),
        ({"lacks": ["/get_world_size"]}, "lacks vLLM's development routes", "VLLM_SERVER_DEV_MODE=1"),
        ({"backend": None}, *PLUGIN),
        ({"backend": "nccl"}, *PLUGIN),
        ({"backend": None, "lacks": ["/server_info"]}, *PLUGIN),
        ({"backend": "nccl", "lacks": ["/server_info"]}, *PLUGIN),
        ({"storage": {"quantization_config": {"quant_method": "awq"}}}, "is quantized (AWQ)", "serve the unquantized"),
        ({"key": "k"}, "needs an API key", "api_key="),
        ({"shapes": SHAPES | {"more.weight": (2,)}}, "no tensor of the trainer's fills `more.weight`", ANOTHER_MODEL),
        ({"shapes": SHAPES | {"embed.weight": (8, 4)}}, "room for only 32 of its 48 elements", ANOTHER_MODEL),
        ({"shapes": dict(list(SHAPES.items())[:-1]), "ties_head": True}, "ties its output layer", "tie the trainer's"),
    ],
)
def test_an_unfit_server(serve, weights, server, cause, cure):
    server = serve(2, **server)
    message, _, help = refusal(weights, server).rpartition("help: ")
    assert f"{server.url} " in message and cause in message and cure in help


def test_a_server_that_is_gone(serve, weights):
    server = serve()
    server.stop()
    assert f"cannot reach {server.url}" in refusal(weights, server)


def test_a_server_that_does_not_answer(serve, weights):
    server = serve()
    server.hooks["/version"] = lambda: time.sleep(1)
    assert re.search("did not answer.* within 0.2 s", refusal(weights, server, timeout=0.2))


def test_a_server_with_another_release_of_affinec(serve, weights, monkeypatch):
    monkeypatch.setattr(supervisor, "PROTOCOLS", [0, 0])
    assert "has another release of affinec" in refusal(weights, serve(2))


def test_a_vllm_that_lacks_something_is_refused_by_its_name(serve, weights, monkeypatch):
    monkeypatch.delattr(MockCore, "reset_encoder_cache")
    assert "runs a vLLM that lacks `MockCore.reset_encoder_cache`" in refusal(weights, serve())


def test_the_plug_in_lets_any_vllm_start(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "vllm", types.ModuleType("vllm"))
    register()
    assert "affinec cannot update this vLLM" in caplog.text


def test_workers_that_cannot_reach_the_trainer(serve, weights):
    def give_a_closed_port():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            server.calls[-1][1]["init_info"]["ticket"]["address"] = f"127.0.0.1:{probe.getsockname()[1]}"

    server = serve()
    server.hooks["join"] = give_a_closed_port
    text = refusal(weights, server, timeout=0.5)
    assert "cannot join the trainer: cannot reach 127.0.0.1:" in text and "pass address=" in text


def test_the_cures_work(serve, weights):
    server = serve(key="k", lacks=["/server_info"])
    with affinec.connect_vllm(weights, server.url, api_key="k", address="localhost") as sync:
        sync.run()
    torch.testing.assert_close(server.weights(), weights)


def test_a_skipped_module_is_named_if_the_servers_files_have_it_and_else_refused(serve, weights):
    weights = weights | {"draft.weight": torch.ones(2)}
    with pytest.warns(RuntimeWarning, match="skips `draft.weight`"):
        affinec.connect_vllm(weights, serve(files=SHAPES | {"draft.weight": (2,)}).url).close()
    for server in (serve(files=SHAPES), serve()):
        text = refusal(weights, server)
        assert "has no place for `draft.weight`" in text and "name them in ignore=" in text
        affinec.connect_vllm(weights, server.url, ignore=["draft.*"]).close()


def test_a_further_layer_is_refused_unless_it_predicts_further_tokens(serve, weights):
    weights, server = weights | {"layers.9.up.weight": torch.ones(2)}, serve()
    assert "it has fewer layers, and no place for `layers.9`" in refusal(weights, server)
    with pytest.warns(RuntimeWarning, match="skips `layers.9"):
        affinec.connect_vllm(weights | {"layers.9.eh_proj.weight": torch.ones(2)}, server.url).close()


def test_a_module_that_a_served_layer_lacks_is_refused(serve, weights):
    text = refusal(weights | {"layers.1.q_norm.weight": torch.ones(6)}, serve())
    assert "has no place for `layers.1.q_norm.weight`" in text


def test_a_bias_that_a_served_module_lacks_is_refused(serve, weights):
    text = refusal(weights | {"layers.1.up.bias": torch.ones(6)}, serve(2))
    assert "has no place for `layers.1.up.bias`" in text and "ignore" not in text.rpartition("help: ")[2]


def test_a_bias_that_the_engine_passes_over_in_its_own_files_is_refused_too(serve, weights):
    weights, server = weights | {"layers.1.up.bias": torch.ones(6)}, serve(files=SHAPES | {"layers.1.up.bias": (6,)})
    message, _, help = refusal(weights, server).rpartition("help: ")
    assert "has no place for `layers.1.up.bias`" in message and "ignore=" in help
    with affinec.connect_vllm(weights, server.url, ignore=["*.up.bias"]) as sync:
        sync.run()
    torch.testing.assert_close(server.weights(), {name: weights[name] for name in SHAPES})


LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "sliding_window": 16,
    "final_logit_softcapping": None,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    "vision_config": {"num_heads": 2},
    "max_position_embeddings": 64,
    "dtype": "float32",
    "use_cache": True,
}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "granite", "architectures": None}, "`model_type` is 'granite' in the trainer's config and 'l"),
        ({"num_attention_heads": 8}, "`num_attention_heads` is 8 in the trainer's config and 4 in the server's"),
        ({"hidden_act": "gelu"}, "`hidden_act` is 'gelu'"),
        ({"rms_norm_eps": 1e-5}, "`rms_norm_eps`"),
        ({"sliding_window": None}, "`sliding_window`"),
        ({"final_logit_softcapping": 30}, "`final_logit_softcapping`"),
        ({"rope_parameters": {"rope_theta": 500}}, "`rope_theta` is 500"),
        ({"rope_parameters": None, "rope_theta": 500}, "`rope_theta` is 500"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "`rope_type` is 'llama3'"),
        ({"text_config": {"num_attention_heads": 8}}, "`num_attention_heads` is 8"),
        ({"vision_config": {"num_heads": 1}}, "`vision_config.num_heads` is 1"),
    ],
)
def test_another_model_with_the_same_shapes(serve, weights, changes, cause):
    text = refusal(weights, serve(config=LLAMA), config=LLAMA | changes)
    assert f"does not run the trainer's model: {cause}" in text and ANOTHER_MODEL in text


@pytest.mark.parametrize(
    "changes",
    [
        {"max_position_embeddings": 256, "rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 10000}},
        {"dtype": "bfloat16", "use_cache": False, "sliding_window": None, "hidden_act": "swish", "head_dim": 2},
        {"model_type": "another name"},
        {"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"], "text_config": LLAMA},
    ],
)
def test_what_a_server_may_set_for_itself(serve, weights, changes):
    server = serve(config=LLAMA | changes)
    with affinec.connect_vllm(weights, server.url, config=LLAMA, timeout=20) as sync:
        sync.run()
    torch.testing.assert_close(server.weights(), weights)


def test_one_server_under_two_urls(serve, weights):
    server = serve()
    alias = server.url.replace("127.0.0.1", "localhost")
    with pytest.raises(affinec.AffinecError, match="are the same server"):
        affinec.connect_vllm(weights, [server.url, alias], timeout=20)
    with affinec.connect_vllm(weights, server.url, timeout=20) as sync:
        with pytest.raises(affinec.AffinecError, match="are the same server"):
            sync.add(alias)
        assert sync.run().lost == () and sync.servers == [server.url]


def test_no_error_has_the_key_or_the_secret(serve, weights, caplog):
    key = "-".join(["very", "private"])
    assert "refuses the API key" in (text := refusal(weights, serve(key="other"), api_key=key)) and key not in text
    assert "line break" in (text := refusal(weights, serve(), api_key=key + "\n")) and key not in text

    server = serve()
    server.hooks["join"] = fail
    text = refusal(weights, server, api_key=key, timeout=0.5) + caplog.text
    secret = server.calls[-1][1]["init_info"]["ticket"]["secret"]
    assert len(secret) == 64 and "answers /init_weight_transfer_engine with 500" in text
    assert secret[:8] not in text and key not in text


def test_no_error_of_an_engine_in_this_process_has_the_secret(weights):
    class Careless:
        def collective_rpc(self, method, kwargs):
            raise ValueError(f"cannot read {kwargs}")

    with pytest.raises(affinec.TransferError, match=r"ValueError: cannot read .*'secret': '\[hidden\]'"):
        affinec.connect_vllm(weights, [Careless()], timeout=20)


def test_a_part_of_an_engine_without_its_first_worker(serve, weights):
    assert "only 1 of the workers" in refusal(weights, serve(place=(0, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"servers": []}, "no server in the list"),
        ({"servers": None}, "servers must be a list of URLs"),
        ({"servers": [8000]}, "must be a URL, an LLM"),
        ({"servers": "ftp://127.0.0.1"}, "is not a URL"),
        ({"servers": "http://127.0.0.1:port"}, "is not a URL"),
        ({"servers": "http://me:word@127.0.0.1"}, "cannot have a user or a password"),
        ({"pause": "never"}, "pause must be one of wait, abort, keep"),
        ({"rolling": 0}, "rolling must be"),
        ({"drain": -1}, "drain must be a number of seconds"),
        ({"prefetch": "yes"}, "prefetch must be True or False"),
        ({"prefech": True}, "did you mean `prefetch`"),
        ({"budget": 5}, "budget must be a StagingBudget"),
        ({"transprot": "gloo"}, "no keyword `transprot`\nhelp: did you mean `transport`"),
        ({"transport": "pigeon"}, "the transport must be one of"),
        ({"timeout": 0}, "timeout must be a positive"),
    ],
)
def test_bad_arguments(serve, weights, arguments, message):
    with pytest.raises(affinec.AffinecError, match=message):
        affinec.connect_vllm(weights, **{"servers": serve().url, "timeout": 20} | arguments)


def test_a_bad_run_is_refused_before_any_server_is_paused(serve, weights):
    server = serve()
    with affinec.connect_vllm(lambda: weights, server.url, timeout=20) as sync:
        with pytest.raises(affinec.AffinecError, match="no keyword `verfy`"):
            sync.run(verfy=True)
        whole, weights = weights, weights | {"embed.weight": torch.ones(3)}
        with pytest.raises(affinec.AffinecError, match=r"embed\.weight"):
            sync.run()
        assert not server.paused and not server.models[0].reloads
        weights = whole
        sync.run()


def test_servers_that_are_not_quantized_alike(serve, weights):
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    servers = serve(), serve(storage=fp8)
    with pytest.raises(affinec.AffinecError, match="not quantized alike"):
        affinec.connect_vllm(weights, [server.url for server in servers], timeout=20)


def test_fp8_values_with_no_scales(serve, weights):
    values = {name: x.to(torch.float8_e4m3fn) for name, x in weights.items()}
    with pytest.raises(affinec.AffinecError, match="the trainer has no scales"):
        affinec.connect_vllm(values, [serve().url], timeout=20)
