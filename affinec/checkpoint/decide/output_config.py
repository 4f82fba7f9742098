"""The config of an output: the input's, with the dtype that the tensors now have."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from affinec.checkpoint.decide.weights import Weights
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import LayoutIR


def output_config(weights: Weights, target: LayoutIR) -> dict[str, Any]:
    config = {key: value for key, value in weights.config.items() if key != "transformers_weights"}  # a file's name
    dtype, is_merged = main_dtype(target), weights.checkpoint.merged_adapter  # merged weights may be read as f32
    # transformers builds no model in an 8-bit type.
    if config and dtype is not None and dtype.size > 1 and (is_merged or dtype != main_dtype(weights.layout)):
        config = with_dtype(config, dtype)
    return config


def main_dtype(layout: LayoutIR) -> DType | None:
    """The floating dtype that most elements are stored in, or that they are quantized from."""
    elements: Counter[DType] = Counter()
    for buffer in layout.buffers:
        derived = layout.tensors[buffer.parts[0].tensor].derived if buffer.parts else None
        if (dtype := derived.quantization.dtype if derived else buffer.dtype) in FLOAT_BITS:
            elements[dtype] += sum(map(math.prod, buffer.shapes))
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
