"""`hf://OWNER/NAME[@REVISION][/FOLDER]`: a model on the Hugging Face Hub, which is read from the Hub's local cache."""

import os
import re
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from affinec.errors import FormatError, expect
from affinec.files.model_config import is_side_folder
from affinec.files.paths import local_path
from affinec.formats.file_names import has_own_name, is_any_weights, is_loaders_file
from affinec.formats.safetensors import ADAPTER_FILES
from affinec.formats.side_weights import holds_side_weights

# `Path` turns `hf://name` into `hf:/name`.
_NAME = re.compile(r"hf:/+(?P<model>[^/@]+(?:/[^/@]+)?)(?:@(?P<revision>[^/]+))?(?:/+(?P<folder>.*))?")

_TIMEOUT = 10
"""Seconds to wait for the list of files, which the library would wait for without end."""

_FORMS = (
    ("model.safetensors",),
    ("model.safetensors.index.json", "model*-of-*.safetensors"),
    ("*.safetensors", "*.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
    ("*.distcp",),
)
"""A repository may have its weights in several forms. The first whose first pattern matches a file is downloaded."""


def fetch(path: str | os.PathLike[str], weights: bool = True) -> Path:
    """A local path as it is. For an `hf://` name, the folder that its files were downloaded to."""
    expect("a path", path, str | os.PathLike, "a string or a Path")
    name = _NAME.fullmatch(os.fsdecode(path))
    if name is None:
        return local_path(path, FormatError)
    shown, folder = "hf://" + name[0][3:].lstrip("/"), PurePosixPath(name["folder"] or "")
    try:
        import huggingface_hub
    except ImportError:
        raise FormatError(f"reading {shown} needs huggingface_hub", help="pip install huggingface_hub") from None
    model, revision = name["model"], name["revision"] and unquote(name["revision"])
    try:
        try:
            listed = huggingface_hub.model_info(model, revision=revision, timeout=_TIMEOUT)
        except Exception as fault:  # offline, perhaps
            return _cached(model, revision, fault) / folder
        files = [PurePosixPath(file.rfilename) for file in listed.siblings or ()]
        wanted = [re.sub(r"([*?[])", r"[\1]", str(file)) for file in _wanted(files, folder, weights)]
        if not wanted:
            raise ValueError("it has no such files")
        return Path(huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=wanted)) / folder
    except Exception as fault:  # the library raises its own errors, the system's and those of its HTTP client
        reason = next((line for line in str(fault).splitlines() if line.strip()), type(fault).__name__)
        help = "check the name, as in hf://OWNER/NAME@REVISION, and the network; a gated model needs `hf auth login`"
        raise FormatError(f"cannot download {shown}: {reason}", help=help) from None


def _cached(model: str, revision: str | None, fault: Exception) -> Path:
    """What an earlier download left. With none, it raises `fault`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, revision=revision, local_files_only=True, allow_patterns=["config.json"]))
    except OSError:
        raise fault from None


def _wanted(files: list[PurePosixPath], folder: PurePosixPath, weights: bool) -> list[PurePosixPath]:
    """The small files of a folder, one form of its model, and the weights that lie beside that."""
    here = [file for file in files if file.parent == folder]
    inner: dict[str, list[str]] = {}
    for file in (file for file in files if file.parent != folder == file.parent.parent):
        inner.setdefault(file.parent.name, []).append(file.name)
    folders = [name for name in inner if is_side_folder(name) or (weights and holds_side_weights(name, inner[name]))]
    beside = [folder / name / file for name in folders for file in inner[name]]
    if weights and any(is_loaders_file(file.name) for file in here):
        beside += [file for file in here if has_own_name(file.name)]
    here = [file for file in here if file not in beside]
    models = [file.name for file in here if file.name not in ADAPTER_FILES]
    forms = (form for form in _FORMS if any(fnmatchcase(name, form[0]) for name in models))
    patterns = (*next(forms, ()), *ADAPTER_FILES) if weights else ()  # an adapter may lie beside a whole model
    return beside + [f for f in here if not is_any_weights(f.name) or any(fnmatchcase(f.name, p) for p in patterns)]
