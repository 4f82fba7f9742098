"""Times `affinec convert` of a ZeRO-3 checkpoint, beside DeepSpeed's own scripts.

The checkpoint is an f32 Llama on 4 ranks, written here in DeepSpeed's form. It goes to Hugging Face files, beside
`zero_to_fp32`. With --optimizer it has Adam's moments, and goes to a universal checkpoint, beside `ds_to_universal`.
Each side is a whole command that ends with its files flushed to disk.
"""

from __future__ import annotations

import argparse
import importlib.util
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import duration, print_table
from convert import measure

RANKS, HIDDEN, WIDTH, VOCABULARY = 4, 2048, 5461, 1001
"""A layer is 192 MiB."""

ROLES = ("fp32", "exp_avg", "exp_avg_sq")

Shapes = dict[str, tuple[int, ...]]


def shapes_of(layers: int) -> Shapes:
    layer: Shapes = {f"self_attn.{role}_proj": (HIDDEN, HIDDEN) for role in "qkvo"}
    layer |= {"mlp.gate_proj": (WIDTH, HIDDEN), "mlp.up_proj": (WIDTH, HIDDEN), "mlp.down_proj": (HIDDEN, WIDTH)}
    layer |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}
    shapes: Shapes = {"model.embed_tokens": (VOCABULARY, HIDDEN)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(layers) for name, shape in layer.items()}
    shapes |= {"model.norm": (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def part_of(shapes: Shapes, name: str, rank: int, role: str = "fp32") -> Any:
    """One rank's part of a parameter: seeded random values."""
    import numpy as np
    import torch

    generator = np.random.default_rng([list(shapes).index(name), rank, ROLES.index(role)])
    return torch.from_numpy(generator.random(-(-math.prod(shapes[name]) // RANKS), np.float32))


def make(folder: Path, layers: int, optimizer: bool) -> None:
    """In two groups, as Hugging Face's Trainer makes them."""
    import torch

    shapes, step = shapes_of(layers), folder / "global_step1"
    groups = [{name: torch.Size(shape) for name, shape in shapes.items() if len(shape) == axes} for axes in (2, 1)]
    step.mkdir(parents=True)
    for rank in range(RANKS):
        model = {"module": dict.fromkeys(shapes, torch.empty(0)), "param_shapes": groups}
        model |= {"buffer_names": [], "shared_params": {}, "global_steps": 1}
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        roles = ROLES if optimizer else ROLES[:1]
        flat = [{r: torch.cat([part_of(shapes, name, rank, r) for name in group]) for r in roles} for group in groups]
        state = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [each.pop("fp32") for each in flat]}
        state["optimizer_state_dict"] = {
            "state": {number: {"step": 1, **moments} for number, moments in enumerate(flat)},
            "param_groups": [{"lr": 1e-3, "params": [number]} for number in range(len(groups))],
        }
        torch.save({"optimizer_state_dict": state}, step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY}
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 16, "tie_word_embeddings": False}))
    (folder / "latest").write_text(step.name)


def check(out: Path, layers: int, optimizer: bool) -> None:
    import torch
    from safetensors import safe_open

    def assert_is(found: Any, name: str, role: str = "fp32") -> None:
        whole = torch.cat([part_of(shapes, name, rank, role) for rank in range(RANKS)])
        assert torch.equal(found.flatten(), whole[: math.prod(shapes[name])]), (name, role)
        seen.add(name)

    shapes, seen = shapes_of(layers), set()
    for name, role in itertools.product(shapes, ROLES if optimizer else ()):
        saved = torch.load(out / "zero" / name / f"{role}.pt")
        assert_is(saved["param"] if isinstance(saved, dict) else saved, name, role)
    for path in out.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 (it is no dict)
                assert_is(file.get_tensor(name), name)
    assert seen == set(shapes)


def commands(folder: Path, out: Path, peer: bool, optimizer: bool) -> dict[str, list[str]]:
    to, step = ["deepspeed", "--optimizer"] if optimizer else ["hf"], str(folder / "global_step1")
    sides = {"affinec": [sys.executable, "-m", "affinec", "convert", str(folder), str(out), "--to", *to]}
    if peer and (package := importlib.util.find_spec("deepspeed")) and package.origin:
        if optimizer:
            folders = ["--input_folder", step, "--output_folder", str(out)]
            sides["ds_to_universal"] = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal", *folders]
        else:
            script = Path(package.origin).parent / "utils" / "zero_to_fp32.py"
            sides["zero_to_fp32"] = [sys.executable, "-P", str(script), str(folder), str(out), "--safe_serialization"]
        sides["file copy"] = ["cp", "-r", "--reflink=never", step, str(out)]
    return sides


def compare(work: Path, layers: int, repeats: int, peer: bool, optimizer: bool) -> None:
    folder, out = work / "checkpoint", work / "out"

    def role(name: str, path: Path) -> None:
        """In a process of its own, so that this one stays small: its children inherit its peak memory."""
        options = [f"--layers={layers}", *(["--optimizer"] if optimizer else [])]
        subprocess.run([sys.executable, __file__, "--role", name, str(path), *options], check=True)

    role("make", folder)
    sides = commands(folder, out, peer, optimizer)
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name, command in sides.items():
            samples[name].append(measure(command, out))
            if repeat == 0 and name != "file copy":
                role("check", out)

    seconds = {name: statistics.median(time for time, _ in runs) for name, runs in samples.items()}
    peaks = {name: max(memory for _, memory in runs) for name, runs in samples.items()}
    nbytes = sum(map(math.prod, shapes_of(layers).values())) * 4 * (len(ROLES) if optimizer else 1)
    print(f"\n{nbytes / 2**30:.1f} GiB, median of {repeats}")
    rows = ([n, duration(seconds[n]), f"{seconds[n] / seconds['affinec']:.2f}", f"{peaks[n] >> 20} MiB"] for n in sides)
    print_table(["side", "time", "times affinec", "peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--optimizer", action="store_true", help="with the moments, to a universal checkpoint")
    parser.add_argument("--no-peers", action="store_true", help="time only affinec")
    parser.add_argument("--folder", type=Path, help="where to work; a tmpfs would make flushing free")
    parser.add_argument("--role", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["DS_ACCELERATOR"] = "cpu"
    if options.role:
        {"make": make, "check": check}[options.role[0]](Path(options.role[1]), options.layers, options.optimizer)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        compare(Path(work), options.layers, options.repeats, not options.no_peers, options.optimizer)


if __name__ == "__main__":
    main()
