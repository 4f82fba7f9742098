"""What `--force` does with each file of the folder that an output replaces. A file with no fate stays."""

import os
import re
from collections.abc import Collection
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path

from affinec.errors import FormatError, TransferError, option, some
from affinec.files.model_config import ADAPTER_CONFIG, CHAT_TEMPLATES, CONFIG, is_side_folder
from affinec.formats import registry
from affinec.formats.file_names import is_weights, stem_of
from affinec.formats.manifest import MANIFEST, read_manifest
from affinec.formats.safetensors import ADAPTER_FILE
from affinec.formats.side_files import HEADER_METADATA, is_model_file, superseded

_LOADED = re.compile(r"[^.].*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin(\.index\.json)?")
"""Files that transformers or vLLM may take for a folder's model."""


class Fate(Enum):
    DELETED = auto()
    SET_ASIDE = auto()  # under a name that ends in `.old`, which no loader reads


def fates_in(folder: Path, new: Collection[str]) -> dict[str, Fate]:
    """By name, given the names of the new files."""
    templates = [str(path.relative_to(folder)) for path in folder.glob(f"{CHAT_TEMPLATES}/*")]
    names = {*os.listdir(folder), *templates}
    # A loader would mix these with the new files.
    misleading = superseded(names, new) | {ADAPTER_CONFIG} | ({CONFIG} if ADAPTER_FILE in new else set())
    fates = dict.fromkeys(misleading.difference(new), Fate.SET_ASIDE)
    weights = _own_weights(folder) | _of_the_same_trainer(folder, new)
    if weights:  # with none beside it, even a `config.json` is the user's own
        replaced = (name for name in new if is_weights(name) or is_model_file(name) or is_model_file(Path(name).name))
        fates |= dict.fromkeys([*weights, *replaced, HEADER_METADATA], Fate.DELETED)
    return fates


def _of_the_same_trainer(folder: Path, new: Collection[str]) -> set[str]:
    names, new_names = os.listdir(folder), list({Path(name).parts[0] for name in new})
    return {name for each in registry.FORMATS if each.trainer_files(new_names) for name in each.trainer_files(names)}


def _own_weights(folder: Path) -> set[str]:
    names = os.listdir(folder)
    own = {name for format in registry.FORMATS for name in format.own_files(names)}
    if MANIFEST in names and not own:  # the files have the name that the model's loader reads
        with suppress(FormatError):
            own = {name for files in read_manifest(folder / MANIFEST).files for name in files if name in names}
            own |= {each for name in own for each in (f"{stem_of(name)}.safetensors.index.json", MANIFEST)}
    return own


def refuse_leftovers(folder: Path, new: Collection[str], shown: Path) -> None:
    """Refuses a folder in which other weights, or steps of a run, would stay beside the new files."""
    force = option("force", True)
    new_folders = {Path(name).parts[0] for name in new if len(Path(name).parts) > 1}
    names = set(os.listdir(folder)) - new_folders
    folders = [name for name in sorted(names) if (folder / name).is_dir() and name != ".cache"]
    if folders := [name for name in folders if not is_side_folder(name, (folder / CONFIG).is_file())]:
        message = f"{shown} exists and has folders of its own; even {force} does not replace it: {some(folders)}"
        raise TransferError(message, help="remove it yourself, or write the output somewhere else")
    if strays := sorted(set(filter(_LOADED.fullmatch, names.difference(new))) - _own_weights(folder)):
        message = f"{shown} has weights that {force} does not delete, and that could pass for the new ones"
        raise TransferError(f"{message}: {some(strays)}", help="move them, or write the output somewhere else")
