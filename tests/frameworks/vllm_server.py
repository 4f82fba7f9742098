"""Starts a real `vllm serve` on loopback, for tests and benchmarks."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from tests.frameworks.following import PROMPT
from tests.ports import free_port

ENVIRONMENT = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
}
OPTIONS = (
    *("--host=127.0.0.1", "--served-model-name=model", "--enforce-eager", "--max-model-len=256", "--max-num-seqs=4"),
    *("--kv-cache-memory-bytes=50000000", '--weight-transfer-config={"backend": "affinec"}'),
)
ENGINE_OPTIONS = {
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 256,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 50_000_000,
    "weight_transfer_config": {"backend": "affinec"},
}
GREEDY = {"max_tokens": 3, "temperature": 0, "logprobs": 0, "detokenize": False, "ignore_eos": True}


def greedy():
    from vllm import SamplingParams

    return SamplingParams(**GREEDY)


def answer_of(output):
    (sequence,) = output.outputs
    return [(token, each[token].logprob) for token, each in zip(sequence.token_ids, sequence.logprobs, strict=True)]


def generate(url, key=None, **sampling):
    """The answer to the prompt, and the versions that it came from."""
    body = {"token_ids": PROMPT, "sampling_params": GREEDY | sampling}
    (choice,) = call(url, "/inference/v1/generate", body, key)["choices"]
    served = [each["logprob"] for each in choice["logprobs"]["content"]]
    return list(zip(choice["token_ids"], served, strict=True)), choice.get("weight_versions")


def call(url, route, body=None, key=None):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    request = urllib.request.Request(url + route, None if body is None else json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.loads(response.read() or "null")


class RealServer:
    def __init__(self, model, log, *options, environment=()):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", Path(log)
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            model,
            f"--port={port}",
            *OPTIONS,
            *options,
        ]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(
                command,
                env=os.environ | ENVIRONMENT | dict(environment),
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its workers can be ended with it
            )

    def wait(self):
        while self.process.poll() is None:
            try:
                call(self.url, "/health")
                return self
            except OSError:
                time.sleep(0.5)
        raise RuntimeError(f"vllm serve has ended:\n{self.log.read_text()[-5000:]}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()  # it then frees its shared memory
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
