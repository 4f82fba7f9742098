"""Finds the settings of a Megatron run, in each place where a trainer records them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from affinec.errors import FormatError
from affinec.files.text import read_json, read_text
from affinec.formats.pickles import StandIn, attributes
from affinec.layouts.presets.megatron_settings import RunSettings

RUN_CONFIG, VERL_CONFIG = "run_config.yaml", "transformer_config.json"
MAX_RUN_CONFIG_CHARACTERS = 1 << 20

OWN_ARGUMENTS = "affinec_args"
"""Where affinec records a setting. Under `args`, Megatron-LM would expect its whole command line."""


def training_arguments(saved: Any) -> dict[str, Any]:
    """The command line of Megatron-LM, if what it saved has that."""
    arguments = saved.get("args") or saved.get(OWN_ARGUMENTS) if isinstance(saved, dict) else None
    values = attributes(arguments.state) if isinstance(arguments, StandIn) else arguments
    values = values if isinstance(values, dict) else {}
    return {name: getattr(value, "kind", value) if isinstance(value, type) else value for name, value in values.items()}


def run_settings(folder: Path, arguments: Mapping[str, Any], seen: Mapping[str, Any]) -> RunSettings:
    """Those of the step in a folder. `seen` are what its files show, and stand in for what is not recorded.

    Megatron-LM 0.21 writes both its arguments and a run's config. It builds the model from the second, in which the
    vocabulary is already padded.
    """
    place, values = folder, dict(arguments)
    verl = [above / VERL_CONFIG for above in folder.absolute().parents[:2] if folder.name == "dist_ckpt"]
    for path in filter(Path.exists, [*verl, folder / RUN_CONFIG]):
        model = _read_run_config(path) if path.name == RUN_CONFIG else read_json(path)
        values |= {name: value for name, value in model.items() if not (arguments and name == "vocab_size")}
        place = folder if arguments else path
    return RunSettings(str(place), {**seen, **{k: v for k, v in values.items() if v is not None or k not in seen}})


def _read_run_config(path: Path) -> dict[str, Any]:
    """The section `model`. Megatron-Bridge has all its settings there, or some in a section `transformer` within."""
    if len(text := read_text(path, FormatError)) > MAX_RUN_CONFIG_CHARACTERS:
        raise FormatError(f"{path} is over {MAX_RUN_CONFIG_CHARACTERS >> 20} MiB, the limit for a run's config")
    try:
        sections = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as fault:
        raise FormatError(f"{path} is not valid YAML: {' '.join(str(fault).split()):.300}") from None
    if not isinstance(sections, dict) or not isinstance(sections.get("model", ""), dict | None):
        raise FormatError(f"{path} has no section `model`, which holds the settings of a Megatron run")
    model = sections["model"] or {}
    if isinstance(model.get("transformer"), dict):
        model = model["transformer"] | model
    return {name: _plain(value) for name, value in model.items()}


def _plain(value: Any) -> Any:
    """A function is written as `{_target_: torch.nn.functional.silu}`. And YAML takes `1e-6` for text."""
    if isinstance(value, dict) and "_target_" in value:
        return str(value["_target_"]).rpartition(".")[2]
    try:
        return json.loads(value) if isinstance(value, str) and value[:1].isdigit() else value
    except ValueError:
        return value
