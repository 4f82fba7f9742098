"""The side files, which travel with the weights: the config, the tokenizer and their kin."""

import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from affinec.files.model_config import CONFIG, is_side_folder
from affinec.formats.manifest import MANIFEST
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import LayoutIR

ADAPTER_CONFIG = "adapter_config.json"

MODEL_FILES = (
    *(CONFIG, "generation_config.json", "preprocessor_config.json", "processor_config.json", "tokenizer_config.json"),
    *("tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja", "chat_template.json"),
    *(ADAPTER_CONFIG, "normalizer.json", "video_preprocessor_config.json", "modules.json"),
)
"""Beside weights, these are certainly the model's. The patterns also match files such as `train_config.json`."""

_PATTERNS = (
    *("*_config.json", "tokenizer.*", "vocab.*", "*.model", "*.tiktoken", "chat_template.*"),
    *("LICENSE*", "NOTICE*", "spk_dict.pt"),
)

_WEIGHTS = (
    *("*.safetensors", "*.index.json", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.distcp", "*.h5", "*.msgpack", "*.ot"),
    *("*.onnx", "*.onnx[_.]data", "*.gguf", "*.tflite", "*.nemo", "*.tar", "*.gz", "*.zip", MANIFEST),
)
_TRAINER_FILES = (
    *("trainer_state.json", "latest", "latest_checkpointed_iteration.txt", "metadata.json"),
    *("random_states_*", "events.out.*", "*.log", "*.out", "*.jsonl", "*.shard", "*.old"),
)
"""In a model's folder every file travels, but for these, other weights and code that the model does not use."""


def _matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _has_own_code(folder: Path) -> bool:
    """Whether transformers would load the model, its tokenizer or its processor with Python files from the folder."""
    configs = (path for path in folder.glob("*config.json") if path.is_file())
    return any(b'"auto_map"' in path.read_bytes() for path in configs)


def _side_files(folder: Path, weights: Collection[Path]) -> Iterator[Path]:
    has_config, has_adapter = (folder / CONFIG).is_file(), (folder / ADAPTER_CONFIG).is_file()
    unwanted = _WEIGHTS + _TRAINER_FILES + (() if _has_own_code(folder) else ("*.py",))
    has_weights = any(path.parent == folder for path in weights)

    def travels(name: str) -> bool:
        if has_config and has_adapter and name.startswith(("adapter_model.", ADAPTER_CONFIG)):
            return has_weights  # transformers applies an adapter that lies beside a whole model
        if _matches(name, MODEL_FILES + _PATTERNS):
            return not name.endswith(".safetensors")
        is_file = (folder / name).is_file() and name.isprintable()
        return (has_config or has_adapter) and is_file and not _matches(name, unwanted)

    for path in (folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")):
        if not path.is_dir():
            found = [path] if travels(path.name) else []
        else:
            found = list(filter(Path.is_file, path.rglob("[!.]*"))) if is_side_folder(path.name, has_config) else []
        yield from (each for each in sorted(found) if each not in weights)


def find_sidecars(folder: Path, config: Path | None, weights: Collection[Path] = ()) -> dict[str, Path]:
    """The files to copy, by their names in the output. A `config` that was given, a file or a folder, wins.

    `weights` are the files that the conversion reads.
    """
    places = [folder, config] if config is not None and config.is_dir() else [folder]
    found = {str(path.relative_to(place)): path for place in places for path in _side_files(place, weights)}
    if config is not None and not config.is_dir():
        found[CONFIG] = config
    return found


def main_dtype(layout: LayoutIR) -> DType | None:
    """The floating dtype that most elements are stored in, or for FP8, that they are quantized from."""
    elements: Counter[DType] = Counter()
    for buffer in layout.buffers:
        derived = layout.tensors[buffer.parts[0].tensor].derived if buffer.parts else None
        if buffer.dtype in FLOAT_BITS:
            elements[derived.quantization.dtype if derived else buffer.dtype] += sum(map(math.prod, buffer.shapes))
    return max(elements, key=elements.__getitem__, default=None)


def with_dtype(config: Mapping[str, Any], dtype: DType, nested: bool = False) -> dict[str, Any]:
    """The config of weights that are stored in `dtype`. The configs of a model's parts may name their own."""
    parts = {key: with_dtype(part, dtype, True) for key, part in config.items() if _is_part(key, part)}
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ([] if nested else ["dtype"])
    return {**config, **parts, **dict.fromkeys(keys, dtype.torch_name)}


def _is_part(key: str, value: object) -> bool:
    return isinstance(value, dict) and (key == "text_config" or "model_type" in value)


def config_bytes(config: Mapping[str, Any], path: Path | None) -> bytes:
    """`config` as `from_pretrained` needs it, in UTF-8. That is the file at `path` itself, if it says the same."""
    with suppress(ValueError):
        if path and json.dumps(json.loads((original := path.read_bytes()).decode())) == json.dumps(config):
            return original
    return json.dumps(config, indent=2, default=str).encode() + b"\n"
