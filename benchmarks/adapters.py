"""Times `affinec convert --adapter`, beside peft's `merge_and_unload` and `save_pretrained`.

    .venv-frameworks/bin/python benchmarks/adapters.py

The model is a bf16 Llama with LoRA on all its linear layers. Each side is a whole command that ends with safetensors
flushed to disk.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from common import duration, print_table
from convert import measure
from zero import HIDDEN, VOCABULARY, WIDTH, shapes_of

PREFIX = "base_model.model."


def make(work: Path, options: argparse.Namespace) -> None:
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    shapes, rank, factors = shapes_of(options.layers), options.rank, {}
    noise = (0.02 * torch.randn(HIDDEN * WIDTH)).bfloat16()
    weights = {name: noise[: math.prod(shape)].roll(n).view(shape) for n, (name, shape) in enumerate(shapes.items())}
    for name, shape in shapes.items():
        if name.endswith("_proj.weight"):
            stem = PREFIX + name.removesuffix("weight")
            factors[stem + "lora_A.weight"] = 0.02 * torch.randn(rank, shape[1])
            factors[stem + "lora_B.weight"] = 0.02 * torch.randn(shape[0], rank)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCABULARY}
    config |= {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "num_hidden_layers": options.layers}
    config |= {"num_attention_heads": 16, "tie_word_embeddings": False, "dtype": "bfloat16"}
    lora = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": r".*_proj"}
    for folder, start, tensors, settings in (("base", "", weights, config), ("adapter", "adapter_", factors, lora)):
        (work / folder).mkdir()
        save_file(tensors, work / folder / f"{start}model.safetensors", {"format": "pt"})
        (work / folder / f"{start}config.json").write_text(json.dumps(settings))


def merge_with_peft(work: Path, options: argparse.Namespace) -> None:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(work / "base"), work / "adapter")
    model.merge_and_unload().save_pretrained(work / "out")


def check(work: Path, options: argparse.Namespace) -> None:
    """The first layer and the last, against a merge in f32."""
    import torch
    from safetensors.torch import load_file

    base, merged = (load_file(work / name / "model.safetensors") for name in ("base", "out"))
    factors = load_file(work / "adapter" / "adapter_model.safetensors")
    assert merged.keys() == base.keys()
    for name in (n for n in base if "_proj" in n and n.split(".")[2] in ("0", str(options.layers - 1))):
        a, b = (factors[f"{PREFIX}{name.removesuffix('weight')}lora_{side}.weight"] for side in "AB")
        torch.testing.assert_close(merged[name].float(), base[name] + 2 * b @ a, rtol=2**-7, atol=1e-7)


ROLES = {"make": make, "peft": merge_with_peft, "check": check}


def compare(work: Path, options: argparse.Namespace) -> None:
    def role(name: str) -> list[str]:
        """In a process of its own, so that this one stays small: its children inherit its peak memory."""
        return [sys.executable, __file__, *sys.argv[1:], "--role", name, str(work)]

    subprocess.run(role("make"), check=True)
    base, out = str(work / "base"), work / "out"
    convert = [sys.executable, "-m", "affinec", "convert", base, str(out), "--to", "hf"]
    sides = {"affinec": [*convert, "--adapter", str(work / "adapter")], "peft": role("peft")}
    sides["file copy"] = ["cp", "-r", "--reflink=never", base, str(out)]
    samples: dict[str, list[tuple[float, int]]] = {name: [] for name in sides}
    for repeat in range(options.repeats):
        for name, command in sides.items():
            samples[name].append(measure(command, out))
            if repeat == 0 and name != "file copy":
                subprocess.run(role("check"), check=True)

    seconds = {name: statistics.median(time for time, _ in runs) for name, runs in samples.items()}
    peaks = {name: max(memory for _, memory in runs) for name, runs in samples.items()}
    size = sum(map(math.prod, shapes_of(options.layers).values())) * 2 / 2**30
    print(f"\n{size:.1f} GiB, rank {options.rank}, median of {options.repeats}")
    rows = ([n, duration(seconds[n]), f"{seconds[n] / seconds['affinec']:.2f}", f"{peaks[n] >> 20} MiB"] for n in sides)
    print_table(["side", "time", "times affinec", "peak memory"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to work; a tmpfs would make flushing free")
    parser.add_argument("--role", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role:
        ROLES[options.role[0]](Path(options.role[1]), options)
        return
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        compare(Path(work), options)


if __name__ == "__main__":
    main()
