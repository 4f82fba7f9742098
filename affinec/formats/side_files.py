"""The side files, which travel with the weights: the config, the tokenizer and their kin."""

import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from affinec.files.model_config import ADAPTER_CONFIG, CHAT_TEMPLATES, CONFIG, is_side_folder
from affinec.formats.base import Checkpoint
from affinec.formats.file_names import is_any_weights
from affinec.formats.manifest import MANIFEST
from affinec.formats.steps import run_folders

HEADER_METADATA = "safetensors_metadata.json"
"""What the input's safetensors said of the model, in an output whose files have no place for that."""

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*", "*.model", "*.tiktoken")
_TOKENIZER = (
    *_VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json"),
)
_TEMPLATES = ("chat_template.*", f"{CHAT_TEMPLATES}/*")
_SETTINGS = (
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_TRAINED_WITH = (*_TOKENIZER, *_TEMPLATES, *_SETTINGS, "tokenization_*.py")
"""What a run may have changed, so that the base model's files cannot stand in for its own."""

_MODEL_FILES = (*_TRAINED_WITH, CONFIG, ADAPTER_CONFIG, "modules.json")
_USUAL_FILES = (
    *_MODEL_FILES,
    "*_config.json",
    "tokenizer.*",
    "LICENSE*",
    "NOTICE*",
    "spk_dict.pt",
    "params.json",
    HEADER_METADATA,
)

_TRAINER_FILES = (
    *("trainer_state.json", "metadata.json", "run_config.yaml"),
    *("latest", "latest_universal", "latest_checkpointed_iteration.txt"),
    *("random_states_*", "events.out.*", "*.log", "*.out", "*.jsonl", "*.shard", "*.old"),
)
"""In a model's folder every file travels, but for these, weights, and code that the model does not use."""


def _matches(name: str, patterns: Collection[str]) -> bool:
    """A pattern for a file matches none in a folder."""
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def is_model_file(name: str) -> bool:
    """Whether a file beside weights is certainly theirs. `train_config.json` may be the user's."""
    return _matches(name, _MODEL_FILES)


def _has_own_code(folder: Path) -> bool:
    """Whether transformers would load the model, its tokenizer or its processor with Python files from the folder."""
    configs = (path for path in folder.glob("*config.json") if path.is_file())
    return any(b'"auto_map"' in path.read_bytes() for path in configs)


def _side_files(folder: Path) -> Iterator[tuple[str, Path]]:
    has_config = (folder / CONFIG).is_file()
    takes_all = has_config or (folder / ADAPTER_CONFIG).is_file()
    unwanted = (MANIFEST, *_TRAINER_FILES) + (() if _has_own_code(folder) else ("*.py",))

    def travels(name: str) -> bool:
        if name == ADAPTER_CONFIG:
            return False  # it goes only where its weights do
        if _matches(name, _USUAL_FILES):
            return not name.endswith((".safetensors", ".old"))
        is_unwanted = is_any_weights(name) or _matches(name, unwanted)
        return takes_all and (folder / name).is_file() and name.isprintable() and not is_unwanted

    for path in (folder / name for name in sorted(os.listdir(folder)) if not name.startswith(".")):
        if not path.is_dir():
            found = [path] if travels(path.name) else []
        else:
            found = list(filter(Path.is_file, path.rglob("[!.]*"))) if is_side_folder(path.name, has_config) else []
        yield from ((str(each.relative_to(folder)), each) for each in sorted(found))


def superseded(old: Collection[str], new: Collection[str]) -> set[str]:
    """The names in `old` of a tokenizer or a chat template for which `new` has another.

    Either is replaced whole: a loader would mix the `added_tokens.json` of one tokenizer into the other.
    """
    old = [name for name in old if not name.endswith(".old")]
    if any(_matches(name, _VOCABULARIES) for name in new):
        return {name for name in old if _matches(name, _TOKENIZER + _TEMPLATES)}
    has_template = any(_matches(name, _TEMPLATES) for name in new)
    return {name for name in old if has_template and _matches(name, _TEMPLATES)}


def _trained_with(folder: Path) -> dict[str, Path]:
    files = dict(_side_files(folder)) if os.access(folder, os.R_OK) and folder.is_dir() else {}
    return {name: path for name, path in files.items() if _matches(name, _TRAINED_WITH)}


def find_side_files(checkpoint: Checkpoint, config: Path | None) -> dict[str, Path]:
    """The files to copy, by their names in the output. A `config` that was given is a file or a folder.

    The tokenizer, the chat template and the settings are the nearest of the run, a merged adapter's first, and those of
    `config` only if it has none. For any other file, `config` wins.
    """
    found = dict(_side_files(checkpoint.config_folder))
    if config is not None:
        given = dict(_side_files(config)) if config.is_dir() else {CONFIG: config}
        found |= {name: path for name, path in given.items() if name != HEADER_METADATA}
    # NeMo and Megatron-Bridge give the tokenizer a folder of its own.
    runs = filter(None, (checkpoint.merged_adapter, checkpoint))
    places = [place for run in runs for folder in run_folders(run.folder) for place in (folder, folder / "tokenizer")]
    for own in map(_trained_with, reversed(places)):
        outdated = superseded(found, own)
        if "tokenizer_config.json" in own and b'"chat_template"' in own["tokenizer_config.json"].read_bytes():
            outdated |= superseded(found, ["chat_template.jinja"])
        found = {name: path for name, path in found.items() if name not in outdated} | own
    return {name: path for name, path in found.items() if path not in checkpoint.files.by_path}
