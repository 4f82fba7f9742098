"""The formats that affinec knows."""

import os
import re
from pathlib import Path

from affinec.errors import FormatError, SpecError, some, suggest
from affinec.formats.base import Checkpoint, Output
from affinec.formats.dcp import DistributedCheckpoint
from affinec.formats.dcp_output import METADATA
from affinec.formats.dcp_safetensors import ShardedSafetensors
from affinec.formats.deepspeed import Zero
from affinec.formats.deepspeed_universal import Universal
from affinec.formats.file_names import is_weights
from affinec.formats.hub import fetch
from affinec.formats.mp_rank import MpRank
from affinec.formats.safetensors import Safetensors
from affinec.formats.side_weights import find_side_weights
from affinec.formats.steps import Search, config_folder
from affinec.formats.torch_dist import TorchDist
from affinec.formats.torch_save import TorchSave
from affinec.formats.torchtitan import Torchtitan
from affinec.formats.unsupported import refuse_unsupported
from affinec.formats.verl import VerlFsdp
from affinec.layouts.presets.preset import Preset, names_in

FORMATS: list[type[Checkpoint]] = [
    *(TorchDist, Torchtitan, DistributedCheckpoint, ShardedSafetensors, Universal, Zero, VerlFsdp, MpRank),
    *(TorchSave, Safetensors),
]
"""The first that detects a path reads it. Safetensors takes any single file, so it stays last."""

_BEHIND_SAFETENSORS = (Universal, Zero, VerlFsdp, MpRank)
"""A model's safetensors among their files were exported from those, or written over them with `--force`."""


def format_of(path: Path) -> type[Checkpoint] | None:
    hidden = _BEHIND_SAFETENSORS if path.is_dir() and Safetensors.own_files(os.listdir(path)) else ()
    return next((format for format in FORMATS if format not in hidden and format.detect(path)), None)


def outputs() -> dict[str, type[Output]]:
    """What can be written, by the value of `--file-names`."""
    return {name: output for format in FORMATS for name, output in format.outputs.items()}


def resolve_target(to: str, with_state: bool = False) -> tuple[Preset, str]:
    """For what follows `--to`: the preset that gives the layout, and the usual `--file-names`."""
    name, colon, options = to.partition(":")
    name, presets = name.strip().lower(), {name: p for format in FORMATS for name, p in format.targets.items()}
    if name not in (known := sorted({*presets, *names_in(".")})):
        help = f"the presets and formats are {', '.join(known)}, written like vllm:tp=4,pp=2"
        raise SpecError(f"unknown preset `{name}`", help=suggest(name, known) or help)
    if name not in presets:
        return Preset.parse(to), "rank"
    preset = "fsdp" if name == "dcp" and with_state else presets[name]
    if name == "dcp" and (stacked := re.search(r"\bstacked *= *([01])\b", options.lower())):
        # FSDP on one rank holds the tensors as a model does in memory.
        preset, options = ("fsdp", options) if stacked[1] == "1" else ("hf", options.lower().replace(stacked[0], ""))
    return Preset.parse(preset + colon + options, called=f"`{name}`"), name


def open_checkpoint(path: str | os.PathLike[str], prefix: str | None = None) -> Checkpoint:
    """Opens a checkpoint in any format. `prefix` is as in `Checkpoint`."""
    path = fetch(path)
    if not os.path.lexists(path):
        raise FormatError(f"{path} does not exist")
    try:
        return _open(path, prefix)
    except OSError as fault:  # of listing a folder
        raise FormatError(f"cannot read {fault.filename or path}: {fault.strerror}") from None


def _open(path: Path, prefix: str | None) -> Checkpoint:
    """Goes down from the folder of a run to that of its latest step's model."""
    if not path.is_dir():
        refuse_unsupported(path)
    search = Search(format_of)
    found = search.find(path)
    if (format := format_of(found)) is None:
        refuse_unsupported(found)
        raise _no_checkpoint(found, "; or give the folder of another step" if search.passed_over else "")
    checkpoint = format(found, prefix)
    checkpoint.config_folder = config_folder(checkpoint.folder)
    checkpoint.side_weights = find_side_weights(checkpoint, path, format_of)
    for step, others in search.passed_over.items():
        checkpoint.leave_out(f"are other steps than `{step}`", others)
    return checkpoint


def _no_checkpoint(folder: Path, more_help: str) -> FormatError:
    names = sorted(os.listdir(folder))
    if DistributedCheckpoint.own_files(names):
        help = "the save may not have finished; or it was copied with `cp DIR/*`, which leaves hidden files behind"
        return FormatError(f"{folder / METADATA} is missing", help=help + more_help)
    if parts := [name for name in names if name.startswith("pytorch_model-")]:
        return FormatError(f"{folder / 'pytorch_model.bin.index.json'} is missing, so {some(parts)} may not be all")
    if weights := list(filter(is_weights, names)):
        message = f"{folder} has {some(weights)}, and no format that affinec knows has such names"
        return FormatError(message, help="give the file that holds the model's state dict" + more_help)
    help = "docs/formats.md lists the formats" + more_help
    return FormatError(f"{folder} holds no checkpoint: it has no safetensors files and no {METADATA}", help=help)
