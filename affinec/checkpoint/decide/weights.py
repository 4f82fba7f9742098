"""What the steps of a conversion pass on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint.decide.quantized import Quantization, find_quantization
from affinec.files.model_config import ADAPTER_CONFIG
from affinec.formats.base import Checkpoint
from affinec.formats.safetensors import ADAPTER_FILES
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.presets.specs import Config, tensors_of
from affinec.model.description import Model


class Choices(NamedTuple):
    """What the user says of the tensors."""

    dtype: DType | None = None
    keep_dtype: Sequence[str] = ()  # patterns of those that are not cast
    ignore: Sequence[str] = ()  # patterns of those that are left behind
    allow_mismatch: bool = False  # with the config, and between replicas
    to_safetensors: bool = True  # False for a trainer's format
    allow_unscaled: bool = False  # whether 8-bit floats with no scales may be cast to and from
    base_only: bool = False  # whether adapters beside the model are left behind


@dataclass(frozen=True)
class Weights:
    """The tensors of an open checkpoint. A step may change their names, and never the buffers of the layout."""

    checkpoint: Checkpoint
    layout: LayoutIR
    config: Config = field(default_factory=dict)
    model: Model | None = None  # None if there is no config, or its architecture is unknown
    stays_safetensors: bool = False  # whether the files are safetensors, and so is what they become
    left_behind: frozenset[str] = frozenset()  # tensors of the layout that no target gets
    kept: frozenset[str] = frozenset()  # that must not be cast
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @cached_property
    def tensors(self) -> dict[str, tuple[DType, Shape]]:
        """Those that a target gets."""
        return {name: form for name, form in tensors_of(self.layout).items() if name not in self.left_behind}

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: shape for name, (_, shape) in self.tensors.items()}

    @cached_property
    def quantization(self) -> Quantization | None:
        return find_quantization(self.config, self.tensors)

    @property
    def is_adapter(self) -> bool:
        """Whether they are a PEFT adapter, which has a config of its own kind."""
        has_config = (self.checkpoint.config_folder / ADAPTER_CONFIG).is_file()
        has_names = self._is_adapter_file or all(name.startswith("base_model.") for name in self.tensors)
        return has_config and (has_names or not (self.config or self.adapter_beside))

    @property
    def _is_adapter_file(self) -> bool:
        return self.checkpoint.home(0).name in ADAPTER_FILES

    @property
    def adapter_beside(self) -> Path | None:
        """The file of a PEFT adapter that lies beside these weights, and is not read."""
        if self._is_adapter_file or all(name.startswith("base_model.") for name in self.tensors):
            return None
        of_verl = (self.checkpoint.folder / name for name in ("adapter", "lora_adapter"))
        folders = self.checkpoint.config_folder, *of_verl
        files = (folder / name for folder in folders if (folder / ADAPTER_CONFIG).is_file() for name in ADAPTER_FILES)
        return next(filter(Path.is_file, files), None)

    def leaving(self, names: Iterable[str], reason: str) -> Weights:
        """Without some tensors. `reason` follows the words "because they"."""
        names = list(names)
        self.checkpoint.leave_out(reason, names)
        return replace(self, left_behind=self.left_behind.union(names))

    def noting(self, text: str) -> Weights:
        return replace(self, notes=(*self.notes, text))

    def warning(self, text: str) -> Weights:
        return replace(self, warnings=(*self.warnings, text))
