"""Real trainers into real servers of a tiny Llama, which start once."""

import contextlib
import os
import signal
import time
import urllib.error
from concurrent.futures import wait
from functools import partial

import pytest
import torch
import torch.distributed as dist

import affinec
from affinec.cluster.threads import in_thread
from affinec.runtime.pipeline import Pipeline
from tests.frameworks.following import PROMPT, FsdpTrainer, error_of, tiny_llama
from tests.launch import launch
from tests.sglang.patches import hold_requests_asleep, obey_files
from tests.sglang.server import KEY, LLAMA, SglangServer, answer_of, call, generate
from tests.sync.conftest import soon

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

WAYS = {"tp1": {"load_format": "dummy"}, "tp2": {"tp_size": 2}, "pp2": {"pp_size": 2}}
each_server = pytest.mark.parametrize("server", ["tp2", "pp2"], indirect=True)
connect = partial(affinec.connect_sglang, api_key=KEY, timeout=60)
llama = partial(tiny_llama, **LLAMA)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    llama(seed=0).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def servers(folder):
    with contextlib.ExitStack() as stack:
        start = partial(SglangServer, folder, patches=[partial(obey_files, folder), hold_requests_asleep])
        started = {name: stack.enter_context(start(folder / f"{name}.log", **way)) for name, way in WAYS.items()}
        yield {name: server.wait() for name, server in started.items()}
        for server in started.values():
            assert server.process.is_alive() and KEY not in server.log.read_text()


@pytest.fixture
def server(servers, request):
    return servers[request.param]


@contextlib.contextmanager
def present(file):
    file.touch()
    try:
        yield
    finally:
        file.unlink()


def ask(url):
    return answer_of(generate(url))


def held_request(url):
    """One that the server does not answer yet."""
    request = in_thread(partial(generate, url), "request")
    assert not wait([request], 1).done
    return request


def request_under_way(url, tokens):
    request = in_thread(partial(generate, url, tokens), "request")
    time.sleep(0.5)
    return request


def follow(urls):
    """Returns the largest error after any step."""

    def ask_twice(url):
        first, cached = generate(url), generate(url)
        assert cached["meta_info"]["cached_tokens"] >= len(PROMPT) - 1 and first["output_ids"] == cached["output_ids"]
        return answer_of(cached)

    trainer = FsdpTrainer(ask_twice, **LLAMA)
    with connect(trainer.model, urls) as sync:
        first = int(sync.run().version)
        trainer.step_and_sync(sync, verify=True)
        trainer.step_and_sync(sync, lambda: sync.start().wait())
    for options in ({"delta": True}, {"delta": True, "prefetch": True}):
        with connect(trainer.model, urls, **options) as sync:
            full = trainer.step_and_sync(sync)
            trainer.model.model.norm.weight.data.mul_(1.25)
            delta = sync.run()
            trainer.errors += [error_of(trainer.model, ask(url)) for url in urls]
            assert all(delta.servers[url].wire_bytes < full.servers[url].wire_bytes / 20 for url in urls)
    assert int(delta.version) == first + 6, "versions go on from the servers' own"
    assert {generate(url)["meta_info"]["weight_version"] for url in urls} == {delta.version}
    dist.barrier()
    return max(trainer.errors)


def test_log_probabilities_follow_an_fsdp_trainer(servers):
    errors = launch(follow, 2, [server.url for server in servers.values()])
    print("largest errors:", errors)
    assert max(errors) < 1e-4


@each_server
def test_each_way_to_treat_a_request_under_way(server, folder):
    def outcome(tokens, **options):
        with connect(lambda: models[-1], server.url, **options) as sync:
            sync.run(version="old")
            models.append(llama(seed=len(models) + 1))
            with present(folder / "slow"):
                request = request_under_way(server.url, tokens)
                sync.run(version="new")
        assert error_of(models[-1], ask(server.url)) < 1e-4
        reply = request.result(60)
        return reply, reply["meta_info"]["finish_reason"]["type"], reply["meta_info"]["weight_versions"]

    models = [llama(seed=1)]
    reply, end, spans = outcome(40, pause="wait")
    assert (end, [span["version"] for span in spans]) == ("length", ["old"])
    assert error_of(models[-2], answer_of(reply)) < 1e-4

    for options in ({"pause": "abort"}, {"drain": 0.2}):
        reply, end, spans = outcome(110, **options)
        assert end == "abort" and 0 < len(reply["output_ids"]) < 110

    reply, end, spans = outcome(110, pause="keep")
    assert (end, [span["version"] for span in spans]) == ("length", ["old", "new"])
    answer, turn = answer_of(reply), spans[1]["start"]
    assert error_of(models[-2], answer[:turn]) < 1e-4
    tokens, served = map(torch.tensor, zip(*answer[turn:], strict=True))
    with torch.no_grad():  # the rest must come from a KV cache of the new weights
        logits = models[-1](torch.tensor([PROMPT + reply["output_ids"]])).logits[0, len(PROMPT) + turn - 1 : -1]
    assert (logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - served).abs().max() < 1e-4


@each_server
@pytest.mark.parametrize("mode", ["abort", "retract"])
def test_a_users_pause_is_left_as_it_was_found(server, mode):
    model = llama(seed=len(mode))
    ask(server.url)
    call(server.url, "/pause_generation", {"mode": mode})
    with connect(model, server.url) as sync:
        sync.run()
    request = held_request(server.url)
    call(server.url, "/continue_generation", {})
    assert error_of(model, answer_of(request.result(60))) < 1e-4


@each_server
def test_a_pause_that_keeps_the_kv_cache_is_refused(server, folder):
    model = llama(seed=8)
    with connect(lambda: model, server.url) as sync:
        sync.run()
        served, model = model, llama(seed=9)
        with present(folder / "slow"):
            request = request_under_way(server.url, 60)
            call(server.url, "/pause_generation", {"mode": "in_place"})
        with pytest.raises(affinec.TransferError, match="requests hold its KV cache"), pytest.warns(RuntimeWarning):
            sync.run()
    call(server.url, "/continue_generation", {})
    assert error_of(served, answer_of(request.result(60))) < 1e-4


@each_server
def test_sleeping_weights_are_refused_and_a_sleeping_cache_sleeps_on(server):
    url, model = server.url, llama(seed=10)
    with connect(model, url) as sync:
        call(url, "/release_memory_occupation", {})
        with pytest.raises(affinec.TransferError, match="has its weights asleep"):
            sync.run()
        call(url, "/resume_memory_occupation", {"tags": ["weights"]})
        early = held_request(url)
        sync.run()
        late = held_request(url)
    assert not early.done()
    call(url, "/resume_memory_occupation", {})
    assert max(error_of(model, answer_of(request.result(60))) for request in (early, late)) < 1e-4


def test_what_its_user_asks_during_an_update_holds_after_it(servers, monkeypatch):
    url, model, run, calls = servers["tp2"].url, llama(seed=11), Pipeline.run, []

    def call_and_run(route, *arguments):
        calls.append(in_thread(partial(call, url, route, {}), "user"))
        assert bool(wait(calls[-1:], 1).done) == (route == "/pause_generation")
        return run(*arguments)

    with connect(model, url) as sync:
        monkeypatch.setattr(Pipeline, "run", lambda *each: call_and_run("/pause_generation", *each))
        sync.run()
        request = held_request(url)
        monkeypatch.setattr(Pipeline, "run", lambda *each: call_and_run("/continue_generation", *each))
        sync.run()
    assert error_of(model, answer_of(request.result(60))) < 1e-4 and calls[-1].result(60)


def die_in_the_pause(url):
    sync = connect(llama(seed=13), url)
    sync._director.fleet.servers[url].pause("wait", None)
    held_request(url)
    os.kill(os.getpid(), signal.SIGKILL)


@each_server
def test_a_server_outlives_its_trainer(server):
    model = llama(seed=12)
    with connect(model, server.url) as sync:
        sync.run()
        with pytest.raises(affinec.TransferError, match="is held by another trainer"):
            connect(model, server.url)
    with pytest.raises(affinec.TransferError, match="process 0 died"):
        launch(die_in_the_pause, 1, server.url)
    assert error_of(model, ask(server.url)) < 1e-4
    assert "trainer has gone, and its weights are whole" in server.log.read_text()


def check_silent_until_repaired(server, earlier_log):
    soon(lambda: "trainer has gone, and its weights are mixed" in server.log.read_text().removeprefix(earlier_log))
    with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
        call(server.url, "/continue_generation", {})
    assert b"its weights are mixed" in refusal.value.read()
    request, model = held_request(server.url), llama(seed=14)
    with pytest.warns(RuntimeWarning, match="its weights are mixed"):
        sync = connect(model, server.url)
    with sync:
        sync.run()
    assert error_of(model, answer_of(request.result(60))) < 1e-4


def test_a_trainer_that_fails_in_mid_update_leaves_the_server_silent(servers, monkeypatch):
    server, run = servers["tp2"], Pipeline.run
    log = server.log.read_text()

    def break_off(*arguments):
        run(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch, connect(llama(seed=15), server.url) as sync:
        patch.setattr(Pipeline, "run", break_off)
        with pytest.raises(MemoryError):
            sync.run()
    check_silent_until_repaired(server, log)


@pytest.mark.parametrize(
    ("server", "fault"), [("tp2", "fail"), ("pp2", "fail"), ("pp2", "refuse")], indirect=["server"]
)
def test_a_fault_on_the_last_worker_leaves_the_server_silent(server, folder, fault):
    log = server.log.read_text()
    with (
        connect(llama(seed=16), server.url) as sync,
        present(folder / fault),
        pytest.raises(affinec.TransferError, match="a pretended fault"),
        pytest.warns(RuntimeWarning, match="dropped the server"),
    ):
        sync.run()
    check_silent_until_repaired(server, log)


@pytest.mark.parametrize(("key", "message"), [("another", "refuses the API key"), (None, "needs an API key")])
def test_a_wrong_or_missing_key_is_refused(servers, key, message):
    with pytest.raises(affinec.TransferError, match=f"{message}, .*\nhelp: start the server with --admin-api-key"):
        connect(llama(seed=2), servers["tp1"].url, api_key=key)


@pytest.mark.parametrize(
    ("layers", "message"),
    [(3, "no tensor of the trainer's fills `model.layers.3"), (5, "fewer layers, and no place for `model.layers.4`")],
)
def test_another_model_is_refused(servers, layers, message):
    with pytest.raises(affinec.InvalidMapError, match=message):
        connect(llama(seed=2, num_hidden_layers=layers), servers["tp2"].url)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"has_plugin": False}, "does not run affinec's plug-in\nhelp: .* AFFINEC_SGLANG=1"),
        ({"admin_api_key": None}, "start the server with --admin-api-key"),
        ({"dp_size": 2}, "has --dp-size, where SGLang's hook does not reach all of it"),
    ],
)
def test_a_server_that_is_refused_goes_on_serving(folder, tmp_path, settings, message):
    with SglangServer(folder, tmp_path / "log", **settings) as server:
        with pytest.raises(affinec.TransferError, match=message):
            connect(llama(seed=2), server.wait().url)
        assert error_of(llama(seed=0), ask(server.url)) < 1e-4
