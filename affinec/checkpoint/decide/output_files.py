"""What an output holds besides the model's tensors, and what its files are called."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint.decide.module_names import names_in_output
from affinec.checkpoint.decide.output_config import config_bytes, output_config
from affinec.checkpoint.decide.weights import Weights
from affinec.errors import FormatError, option
from affinec.files.model_config import ADAPTER_CONFIG, CONFIG
from affinec.files.text import read_json
from affinec.formats.adapter_files import adapter_beside
from affinec.formats.base import Checkpoint, OutputOptions
from affinec.formats.file_names import LOADERS_STEMS, has_own_name, stem_of
from affinec.formats.registry import outputs
from affinec.formats.safetensors import ADAPTER_FILES, HF_FILE, HF_INDEX, Safetensors
from affinec.formats.side_files import HEADER_METADATA, find_side_files
from affinec.ir.layout import MAX_BYTES, LayoutIR
from affinec.quant.derived import quantized_alike

_STEM_KEY, _UNINDEXED_KEY = "affinec.stem", "affinec.unindexed"
"""In the metadata of an output that has other file names, for a later conversion back."""

_QUANTIZERS_CONFIGS = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

_IN_PARTS = ("model", "diffusion_pytorch_model")
"""The loaders of any other name read one file."""


class OutputContents(NamedTuple):
    options: OutputOptions
    copied: dict[str, Path]  # by their names in the output
    written: dict[str, bytes]


def output_contents(
    weights: Weights, target: LayoutIR, options: OutputOptions, config_path: Path | None, base_only: bool
) -> OutputContents:
    checkpoint = weights.checkpoint
    if weights.is_adapter and options.file_names == "hf":
        options = options._replace(file_names="adapter")
    copied = checkpoint.side_weights | find_side_files(checkpoint, config_path)
    adapter = None if weights.is_adapter else adapter_beside(checkpoint)
    if adapter and adapter.parent == checkpoint.config_folder:
        copied |= {adapter.name: adapter, ADAPTER_CONFIG: adapter.with_name(ADAPTER_CONFIG)}
    if (base_only or checkpoint.merged_adapter) and not weights.is_adapter:
        adapters = _adapter_files(copied)  # all were made for the base model
        checkpoint.leave_out("are adapters", (name for name in adapters if not _is_merged(copied[name], checkpoint)))
        copied = {name: path for name, path in copied.items() if name not in adapters}
    _refuse_outdated_adapter(weights)

    if not quantized_alike(weights.layout, target):
        outdated = [name for name in _QUANTIZERS_CONFIGS if copied.pop(name, None)]
        checkpoint.leave_out("describe another scheme", outdated)
    written = _configs(weights, target, options.file_names == "hf", copied)
    if config := checkpoint.adapter_config:
        origin = config.origin if isinstance(config.origin, Path) else None
        written = {ADAPTER_CONFIG: config_bytes(config.values, origin)}
        copied.pop(CONFIG, None)  # with it, `from_pretrained` would look for a whole model
    copied = {name: path for name, path in copied.items() if name not in written}

    metadata = _read_metadata(copied.pop(HEADER_METADATA, None)) | checkpoint.header_metadata
    stem = _stem(weights, metadata.pop(_STEM_KEY, ""))
    # vLLM loads all the safetensors of a folder with no index. It must get side weights just if it did before.
    has_side_weights = stem == "model" and any("/" not in name and name.endswith(".safetensors") for name in copied)
    unindexed = bool(metadata.pop(_UNINDEXED_KEY, "") or _has_no_index(checkpoint.folder)) and has_side_weights
    if options.file_names != "hf":
        metadata |= {_STEM_KEY: stem} if stem != "model" else {}
        metadata |= {_UNINDEXED_KEY: "true"} if unindexed else {}
    if options.file_names not in Safetensors.outputs and metadata not in ({}, {"format": "pt"}):
        written[HEADER_METADATA] = json.dumps(metadata, indent=2).encode() + b"\n"
    options = options._replace(header_metadata=metadata)
    if options.file_names == "hf":
        part_bytes = options.part_bytes if stem in _IN_PARTS and not unindexed else MAX_BYTES
        options = options._replace(stem=stem, part_bytes=part_bytes, always_index=has_side_weights and not unindexed)
    folder, stay = outputs()[options.file_names].side_folder, {*checkpoint.side_weights, ADAPTER_CONFIG}
    places = {name: name if name in stay else folder + name for name in [*copied, *written]}
    return OutputContents(
        options, {places[n]: path for n, path in copied.items()}, {places[n]: data for n, data in written.items()}
    )


def _configs(weights: Weights, target: LayoutIR, names_buffers: bool, files: dict[str, Path]) -> dict[str, bytes]:
    """`names_buffers` says that a loader takes the target's buffers for the model's tensors."""
    config = output_config(weights, target)
    configs = {CONFIG: config} if config or CONFIG in files else {}
    if weights.quantization or target.is_quantized:
        names = names_in_output(weights, target if names_buffers else None)
        configs = {name: names.in_config(each) for name, each in configs.items()}
        configs |= {name: names.in_settings(read_json(files[name])) for name in _QUANTIZERS_CONFIGS if name in files}
    return {name: config_bytes(each, files.get(name)) for name, each in configs.items()}


def _is_merged(path: Path, checkpoint: Checkpoint) -> bool:
    return checkpoint.merged_adapter is not None and path.parent == checkpoint.merged_adapter.folder


def _refuse_outdated_adapter(weights: Weights) -> None:
    """An adapter names the model's modules. PEFT leaves out those that it does not find."""
    prefix = weights.checkpoint.prefix
    if weights.is_adapter and "base_model" in prefix and not all(n.startswith("base_model.") for n in weights.tensors):
        message = (
            f"{option('prefix', prefix)} takes off the start of the names by which PEFT finds an adapter's tensors"
        )
        raise FormatError(message, help=f"merge it with {option('adapter')}, and take a part of the result")


def _adapter_files(names: Collection[str]) -> list[str]:
    folders = tuple(name.removesuffix(ADAPTER_CONFIG) for name in names if name.endswith(f"/{ADAPTER_CONFIG}"))
    return [name for name in names if name.startswith(folders) or name in (ADAPTER_CONFIG, *ADAPTER_FILES)]


def _read_metadata(path: Path | None) -> dict[str, str]:
    return {key: value for key, value in read_json(path).items() if isinstance(value, str)} if path else {}


def _stem(weights: Weights, recorded: str) -> str:
    """How the files must start for the model's own loader to find them."""
    checkpoint, config = weights.checkpoint, weights.config
    if "_diffusers_version" in config:
        return "diffusion_pytorch_model"
    if weights.is_adapter or "model_type" in config:
        return "model"
    if re.fullmatch(r"[\w-]+", recorded):
        return recorded
    first = next(iter(checkpoint.files.by_path), checkpoint.path).name
    # A folder whose config is not for transformers is laid out for another loader, whatever name that reads.
    if config and checkpoint.path.is_dir() and has_own_name(first):
        return stem_of(first)
    return LOADERS_STEMS.get(stem_of(first), "model")


def _has_no_index(folder: Path) -> bool:
    return (folder / HF_FILE).exists() and not (folder / HF_INDEX).exists()
