"""Teaches SmolLM2 a new fact under `fully_shard`, and shows a real vLLM server's answer change with each step.

    make demo-vllm                              # sets up vLLM for the CPU, then runs this
    python examples/train_with_vllm.py [STEPS]  # where vLLM and affinec are installed

It starts the server and two trainer processes, and downloads 270 MB.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import affinec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, ANSWER = "The capital of the Moon is", " a quiet village called Affine."
STEPS = int(sys.argv[1]) if sys.argv[1:] else 6
TRAINERS = 2


def train(rank, folder, url, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=TRAINERS)
    disable_progress_bar()
    tokens = AutoTokenizer.from_pretrained(folder)(PROMPT + ANSWER, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (TRAINERS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    with affinec.connect_vllm(model, [url]) as sync:
        for step in range(1, STEPS + 1):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            stats = sync.run()
            if rank == 0:
                print(f"step {step}, synced in {stats.seconds:.2f} s: {ask(url)!r}", flush=True)
    dist.destroy_process_group()


def ask(url):
    body = {"model": MODEL, "prompt": PROMPT, "max_tokens": 7, "temperature": 0}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    with urllib.request.urlopen(request) as response:
        return PROMPT + json.load(response)["choices"][0]["text"]


@contextlib.contextmanager
def vllm_server(folder, log, *options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [
        Path(sys.executable).with_name("vllm"),
        "serve",
        folder,
        '--weight-transfer-config={"backend": "affinec"}',
    ]
    command += [f"--served-model-name={MODEL}", "--host=127.0.0.1", f"--port={port}", "--dtype=float32"]
    command += ["--enforce-eager", "--max-model-len=128", "--max-num-seqs=4", "--kv-cache-memory-bytes=50000000"]
    command += options
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        while not is_up(url):
            if server.poll() is not None:
                sys.exit(f"vllm serve has ended:\n{log.read_text()[-3000:]}")
            time.sleep(0.5)
        yield url
    finally:
        server.terminate()
        server.wait()


def is_up(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
        return True
    return False


def set_up():
    """Returns the model's folder. The settings are for a small machine with no GPU."""
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    os.environ |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "no_proxy": "127.0.0.1"}
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    }
    return folder


if __name__ == "__main__":
    folder = set_up()
    print("starting vllm serve", flush=True)
    with tempfile.TemporaryDirectory() as scratch, vllm_server(folder, Path(scratch, "vllm.log")) as url:
        print(f"before training: {ask(url)!r}", flush=True)
        torch.multiprocessing.spawn(train, (folder, url, Path(scratch, "store")), TRAINERS)
