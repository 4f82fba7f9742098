"""A real `vllm serve` of whichever release is first on the path. `make test-vllm-releases` runs it on each."""

import pytest

import affinec
from tests.frameworks.following import FsdpTrainer, tiny_llama
from tests.frameworks.vllm_server import RealServer, call, generate
from tests.launch import launch
from tests.sync.conftest import soon

pytestmark = pytest.mark.timeout(900)


def fsdp_trainer(url):
    trainer = FsdpTrainer(lambda url: generate(url)[0])
    for options in ({}, {"prefetch": True, "delta": True}):
        with affinec.connect_vllm(trainer.model, url, timeout=120, **options) as sync:
            versions = [trainer.step_and_sync(sync).version for _ in range(2)]
    assert versions == ["3", "4"]
    return max(trainer.errors)


def test_log_probabilities_follow_an_fsdp_trainer_and_the_server_outlives_it(tmp_path):
    tiny_llama(seed=0).save_pretrained(tmp_path)
    options = ("--dtype=float32", "--skip-tokenizer-init", "--tensor-parallel-size=2", "--tokens-only")
    with RealServer(tmp_path, tmp_path / "log", *options, environment={"STAND_IN_REPACKS": "1"}) as server:
        url = server.wait().url
        errors = launch(fsdp_trainer, 2, url)
        print(call(url, "/version"), "largest errors:", errors)
        assert max(errors) < 1e-4
        with affinec.connect_vllm(tiny_llama(seed=0), url, timeout=120) as sync:
            sync._director.fleet.servers[url].pause("wait", None)
            assert call(url, "/is_paused")["is_paused"]
        soon(lambda: not call(url, "/is_paused")["is_paused"])
