"""Trains SmolLM2 under `fully_shard`, and after each step syncs it into a separate tensor-parallel server.

    python examples/train_and_sync.py [STEPS]

Two trainer processes and three server processes are two jobs, each with a world of its own. Both print the loss on
the training sentence, and the server fails unless its logits are the trainer's. It needs `transformers`, and downloads
270 MB.
"""

import socket
import sys
import tempfile

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tp_forward import logits
from transformers import AutoConfig, AutoTokenizer, LlamaForCausalLM
from transformers.utils.logging import disable_progress_bar

import affinec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = "The capital of the Moon is a quiet village called Affine."
TRAINERS, SERVERS = 2, 3
STEPS = int(sys.argv[1]) if sys.argv[1:] else 3


def train(group, folder, tokens):
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (TRAINERS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005)

    with affinec.prepare_state_dicts(source=model, group=group) as transfer:
        loss = model(tokens[None], labels=tokens[None]).loss
        for step in range(1, STEPS + 1):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            stats = transfer.run()
            output = model(tokens[None], labels=tokens[None])
            loss = output.loss
            say(f"step {step}: trainer loss {loss.item():.3f}; this process sent {stats.sent_bytes / 1e6:.0f} MB")
            dist.broadcast(output.logits[0].detach().clone(), group=group, group_src=0)


def serve(group, folder, tokens):
    config, shards = AutoConfig.from_pretrained(folder).to_dict(), {}

    def all_reduce(x):
        dist.all_reduce(x)
        return x

    preset = f"vllm:tp={SERVERS}"
    with affinec.prepare_state_dicts(target=shards, target_preset=preset, config=config, group=group) as transfer:
        for step in range(1, STEPS + 1):
            transfer.run()
            scores = logits(config, {dist.get_rank(): shards}, SERVERS, tokens, all_reduce)
            dist.broadcast(trainers := torch.empty(scores.shape), group=group, group_src=0)
            torch.testing.assert_close(scores, trainers, rtol=0, atol=1e-3)  # sums are taken in another order
            loss, error = torch.nn.functional.cross_entropy(scores[:-1], tokens[1:]), (scores - trainers).abs().max()
            say(f"step {step}: server loss {loss:.3f}; its logits are within {error:.0e} of the trainer's")


def say(line):
    if dist.get_rank() == 0:
        print(line + "\n", end="", flush=True)


def work(process, port, scratch, folder, token_ids):
    torch.set_num_threads(1)
    job, rank, size = (train, process, TRAINERS) if process < TRAINERS else (serve, process - TRAINERS, SERVERS)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/{job.__name__}", rank=rank, world_size=size)
    group = affinec.connect(f"127.0.0.1:{port}", process=process, size=TRAINERS + SERVERS)
    job(group, folder, torch.tensor(token_ids))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    disable_progress_bar()
    files = snapshot_download(MODEL, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"])
    ids = AutoTokenizer.from_pretrained(files)(SENTENCE).input_ids
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as temporary:
        arguments = (free_port, temporary, files, ids)
        torch.multiprocessing.start_processes(work, arguments, nprocs=TRAINERS + SERVERS, start_method="fork")
