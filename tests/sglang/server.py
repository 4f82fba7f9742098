"""Starts real SGLang servers on loopback, for tests and benchmarks.

Importing SGLang takes far longer than starting it. So one process imports it, and each server and worker is a fork.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import time
import urllib.request
from pathlib import Path

from tests.frameworks.following import PROMPT
from tests.ports import free_port

KEY = "a-key-for-the-tests"
LLAMA = {"mlp_bias": False, "tie_word_embeddings": False}
"""SGLang's Llama has no such bias, and cannot tie its head across pipeline stages."""
SETTINGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "context_length": 256,
    "max_total_tokens": 1024,
    "max_running_requests": 4,
    "max_mamba_cache_size": 32,  # or a model with linear attention takes most of the host's memory
    "skip_tokenizer_init": True,
    "skip_server_warmup": True,
    "disable_overlap_schedule": True,
    "sleep_on_idle": True,
}


def call(url, route, body=None):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
    request = urllib.request.Request(url + route, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.loads(response.read() or "null")


def question(tokens=3):
    sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
    return {"input_ids": PROMPT, "sampling_params": sampling, "return_logprob": True}


def generate(url, tokens=3):
    return call(url, "/generate", question(tokens))


def answer_of(reply):
    return [(token, logprob) for logprob, token, _ in reply["meta_info"]["output_token_logprobs"]]


def _serve(*arguments):
    from tests.sglang.launcher import serve

    serve(*arguments)


class SglangServer:
    """`patches` are functions that run in its process before it starts. The keywords are SGLang's options."""

    def __init__(self, model, log, has_plugin=True, patches=(), **settings):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        settings = SETTINGS | {"model_path": model, "host": "127.0.0.1", "port": port, "admin_api_key": KEY} | settings
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.sglang.launcher"])
        self.process = context.Process(target=_serve, args=(settings, log, has_plugin, patches))
        self.process.start()

    def wait(self):
        while self.process.is_alive():
            with contextlib.suppress(OSError):
                call(self.url, "/model_info")
                return self
            time.sleep(0.1)
        raise RuntimeError(f"SGLang has ended:\n{self.log.read_text()[-5000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
