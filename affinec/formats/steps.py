"""Finds the folder of one step, and the model's config, in the folder that a trainer was told to save in."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from affinec.errors import FormatError
from affinec.files.model_config import CONFIG
from affinec.files.text import read_json, read_text
from affinec.formats.inputs import inside

_LATEST = "latest"  # DeepSpeed's: the name of a folder
_ITERATION = "latest_checkpointed_iteration.txt"  # Megatron's and verl's: a number, or "release"
_STEP = re.compile(r"(step|global_step|checkpoint|iter)[-_]?(\d+)")

_INNER = ("actor", "policy", "dist_ckpt", "pytorch_model_fsdp_0", "sharded", "weights", "model", "checkpoint")
"""Folders in which trainers keep a step's model, or all their steps."""


def _is_step(folder: Path) -> bool:
    return bool(_STEP.fullmatch(folder.name)) or folder.name == "release"


def steps_in(folder: Path) -> list[Path]:
    return [path for name in sorted(os.listdir(folder)) if _is_step(path := folder / name) and path.is_dir()]


def inner_folder(folder: Path) -> Path | None:
    """Where to look next, in a folder that is no checkpoint itself."""
    steps = [(match[1], int(match[2]), path) for path in steps_in(folder) if (match := _STEP.fullmatch(path.name))]
    if os.path.lexists(tracker := folder / _ITERATION):
        text = _tracked(tracker)
        named = [path for _, number, path in steps if re.fullmatch(f"0*{number}", text)]
        return _existing(tracker, text, named[0] if len(named) == 1 else inside(folder, text, tracker))
    if (tracker := folder / _LATEST).is_dir():  # a link, as some trainers keep
        return tracker
    if os.path.lexists(tracker):
        return _existing(tracker, text := _tracked(tracker), inside(folder, text, tracker))
    if len({kind for kind, _, _ in steps}) == 1:
        return max(steps)[2]
    return next((folder / name for name in _INNER if (folder / name).is_dir()), None)


def _tracked(tracker: Path) -> str:
    if text := tracker.is_file() and read_text(tracker, FormatError).strip():
        return text
    raise FormatError(f"{tracker} names no step", help="give the folder of one step")


def _existing(tracker: Path, text: str, step: Path) -> Path:
    if not os.path.isdir(step) or step == tracker.parent:
        message = f"{tracker} names the step `{text:.80}`, which is no folder there"
        raise FormatError(message, help="give the folder of one step")
    return step


def config_folder(folder: Path) -> Path:
    """The checkpoint's own folder if that has a config, else the nearest of its run's that has one."""
    if os.path.lexists(folder / CONFIG):
        return folder
    return next((place for place in _config_places(folder) if _has_model_config(place)), folder)


def _config_places(folder: Path) -> Iterator[Path]:
    folder = Path(os.path.abspath(folder))
    while True:
        yield from (folder, folder / "huggingface")
        is_tracked = os.path.isfile(folder.parent / _LATEST) and any(folder.glob("*_model_states.pt"))
        if not (_is_step(folder) or folder.name in (*_INNER, _LATEST) or is_tracked):
            return
        folder = folder.parent


def _has_model_config(folder: Path) -> bool:
    """A run's folder may have a `config.json` of the trainer's own, which need not be strict JSON."""
    path = folder / CONFIG
    return os.path.isfile(path) and b'"model_type"' in path.read_bytes() and "model_type" in read_json(path)
