"""Weights that lie beside a model and are no part of it: a value head, a projector, further adapters."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from affinec.errors import AffinecError
from affinec.files.model_config import ADAPTER_CONFIG, CONFIG, is_side_folder
from affinec.formats.base import Checkpoint
from affinec.formats.file_names import (
    has_own_name,
    is_loaders_file,
    is_training_state,
    is_weights,
)
from affinec.formats.inputs import choices_error
from affinec.formats.manifest import MANIFEST
from affinec.formats.steps import is_like_a_step, step_folders
from affinec.ir.layout import Shape
from affinec.model.mismatch import is_another_version
from affinec.model.wrappers import without_wrappers

_OTHER_FORMS = ("huggingface", "original", "metal", "openvino", "onnx", "coreml")
"""Folders in which the model itself is kept for other programs."""

FormatOf = Callable[[Path], type[Checkpoint] | None]


def find_side_weights(checkpoint: Checkpoint, given: Path, format_of: FormatOf) -> dict[str, Path]:
    """Their files, by the names that they have in an output. `given` is the path that the user named."""
    is_folder = checkpoint.path == checkpoint.folder
    if not (is_folder or is_loaders_file(checkpoint.path.name) or (checkpoint.folder / CONFIG).is_file()):
        return {}  # one file among any others
    folders = step_folders(checkpoint.folder, given)
    entries = [path for folder in folders for path in sorted(folder.iterdir()) if _is_side_file(path)]
    entries += filter(_is_side_folder, sorted(checkpoint.folder.iterdir()))
    model = _shapes(checkpoint) if entries else {}
    found: dict[str, Path] = {}
    for entry in (
        entry for entry in entries if not any(path.is_relative_to(entry) for path in checkpoint.files.by_path)
    ):
        other = _opened(entry, format_of)
        if other and not other.has_model:
            continue
        is_adapter = os.path.isfile(entry / ADAPTER_CONFIG)
        if other and not is_adapter and is_another_version(_shapes(other, checkpoint.model_prefix), model):
            if given.is_dir() and is_folder and entry.is_file() and not checkpoint.manifest:
                message = f"{entry} has other weights for the model in {checkpoint.path}"
                read = next(iter(checkpoint.files.by_path))  # an index comes before the files that it lists
                raise choices_error(message, [read, entry])
            checkpoint.leave_out("are other versions of the model", [entry.name])
            continue
        for file in [entry] if entry.is_file() else _files_in(entry):
            found.setdefault(str(file.relative_to(entry.parent)), file)
    return found


def _is_side_file(path: Path) -> bool:
    return has_own_name(path.name) and path.is_file()


def _is_side_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.R_OK | os.X_OK) and holds_side_weights(path.name, os.listdir(path))


def holds_side_weights(folder: str, names: Collection[str]) -> bool:
    """Of a folder in the model's, with these files. Those of sentence-transformers go with the config instead."""
    if folder.startswith(".") or MANIFEST in names or "trainer_state.json" in names or is_side_folder(folder):
        return False
    if ADAPTER_CONFIG in names:  # under the name that the user gave it, such as `best`
        return not (is_like_a_step(folder) and folder[-1].isdigit())
    has_weights = any(has_own_name(name) or is_loaders_file(name) for name in names)
    return has_weights and not (is_like_a_step(folder) or is_training_state(folder) or folder in _OTHER_FORMS)


def _files_in(folder: Path) -> list[Path]:
    files = (path for path in sorted(folder.glob("[!.]*")) if path.is_file())
    return [path for path in files if not (is_weights(path.name) and is_training_state(path.name))]


def _opened(path: Path, format_of: FormatOf) -> Checkpoint | None:
    """None for what affinec cannot read, such as a pickled module. That is copied all the same."""
    try:
        format = format_of(path)
        checkpoint = format(path, None) if format else None
        return checkpoint if checkpoint and checkpoint.forms(0) else None
    except AffinecError:
        return None


def _shapes(checkpoint: Checkpoint, without: str = "") -> dict[str, Shape]:
    """Of its first rank, under names with no wrappers and `without` a prefix."""
    forms = checkpoint.forms(checkpoint.ranks[0])
    return {without_wrappers(name.removeprefix(without)): shape for name, (_, shape) in forms.items()}
