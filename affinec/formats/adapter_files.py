"""Finds a peft adapter's files and its config, in the folders that trainers put them in."""

from collections.abc import Collection
from pathlib import Path

from affinec.errors import FormatError
from affinec.files.model_config import ADAPTER_CONFIG
from affinec.files.text import read_json
from affinec.formats.base import Checkpoint
from affinec.formats.safetensors import ADAPTER_FILES
from affinec.formats.steps import run_folders
from affinec.model.peft_files import AdapterConfig

_OF_VERL = ("adapter", "lora_adapter")
_VERL_SETTINGS = "lora_train_meta.json"


def adapter_file_in(folder: Path) -> Path | None:
    files = (folder / name for name in ADAPTER_FILES if (folder / ADAPTER_CONFIG).is_file())
    return next(filter(Path.is_file, files), None)


def adapter_beside(checkpoint: Checkpoint) -> Path | None:
    """The file of an adapter that lies beside a whole model."""
    folders = checkpoint.config_folder, *(checkpoint.folder / name for name in _OF_VERL)
    return next(filter(None, map(adapter_file_in, folders)), None)


def find_adapter_config(checkpoint: Checkpoint, given: Path | None, layers: Collection[str]) -> AdapterConfig | None:
    """That of the factors of these `layers`: in the folder that was `given`, or else the nearest of the run."""
    folders = [given] if given and given.is_dir() else []
    folders += [checkpoint.folder, *(checkpoint.folder / name for name in _OF_VERL), *run_folders(checkpoint.folder)]
    for path in (folder / ADAPTER_CONFIG for folder in folders):
        if path.is_file():
            return AdapterConfig(read_json(path), path)
    settings = next(filter(Path.is_file, (folder / _VERL_SETTINGS for folder in folders)), None)
    return _from_verl(settings, layers) if settings and layers else None


def _from_verl(path: Path, layers: Collection[str]) -> AdapterConfig:
    """verl records only what its own options can set."""
    settings = read_json(path)
    if lacking := [key for key in ("r", "lora_alpha") if not settings.get(key)]:
        raise FormatError(f"{path} has no `{lacking[0]}`", help=f"put the run's {ADAPTER_CONFIG} beside it")
    recorded = {key: settings.get(key) for key in ("r", "lora_alpha", "task_type")}
    return AdapterConfig({"peft_type": "LORA", **recorded, "target_modules": sorted(layers)}, path)
