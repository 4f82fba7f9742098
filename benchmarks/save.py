"""Times `affinec.save` of a model under FSDP2, beside gathering it on one process and `save_pretrained`.

affinec's time includes flushing it to the disk, and the other's does not.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from common import duration, print_table
from group import together
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers import AutoModelForCausalLM, logging

import affinec
from affinec.cluster.launch import launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
USUAL, OURS = "gather and save_pretrained", "affinec.save"


def measure(name: str, folder: Path, dtype: torch.dtype, repeats: int) -> dict[str, float]:
    logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    if dist.get_rank() == 0:
        affinec.convert(name, folder / "converted", to="hf", dtype="bf16")
    mesh, out = init_device_mesh("cpu", (dist.get_world_size(),)), folder / "out"
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)

    def usual() -> None:
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            if model.config.tie_word_embeddings:
                del state["lm_head.weight"]  # gathered, it is a copy, which would be written too
            model.save_pretrained(out, state_dict={key: value.bfloat16() for key, value in state.items()})

    def check_and_remove() -> None:
        """So that neither side waits for the disk to take what the other has left in the page cache."""
        if dist.get_rank() == 0:
            found, wanted = (load_file(each / "model.safetensors") for each in (out, folder / "converted"))
            if found.keys() != wanted.keys() or not all(torch.equal(found[key], wanted[key]) for key in wanted):
                raise RuntimeError("a side wrote other tensors than `convert`")
            shutil.rmtree(out)

    ours = partial(affinec.save, model, out, to="hf", dtype="bf16")
    return together({USUAL: usual, "check": check_and_remove, OURS: ours, "check again": check_and_remove}, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=7)
    options, rows = parser.parse_args(), []
    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    for label, dtype in (("bf16", torch.bfloat16), ("f32", torch.float32)):
        with tempfile.TemporaryDirectory() as folder:
            seconds = launch(measure, options.processes, model, Path(folder), dtype, options.repeats)[0]
        rows.append([label, duration(seconds[USUAL]), duration(seconds[OURS]), f"{seconds[USUAL] / seconds[OURS]:.1f}"])
    print_table(["weights", USUAL, OURS, "ratio"], rows)


if __name__ == "__main__":
    main()
