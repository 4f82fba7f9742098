"""What the steps of a conversion pass on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from affinec.formats.base import Checkpoint
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.presets.specs import Config
from affinec.model.description import Model
from affinec.quant.recognise import Quantized, find_quantization, is_calibrated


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
        return {name: form for name, form in self.layout.forms.items() if name not in self.left_behind}

    @property
    def shapes(self) -> dict[str, Shape]:
        """Those that a model is judged by, which the scales of a scheme's activations are not."""
        is_joined = self.layout.is_quantized
        return {name: shape for name, (_, shape) in self.tensors.items() if not (is_joined and is_calibrated(name))}

    @cached_property
    def quantization(self) -> Quantized | None:
        """None also once the components of a scheme are joined."""
        return find_quantization(self.config, self.tensors)

    @property
    def is_adapter(self) -> bool:
        """Whether they are a PEFT adapter, which has a config of its own kind."""
        return self.checkpoint.adapter_config is not None

    def leaving(self, names: Iterable[str], reason: str) -> Weights:
        """Without some tensors. `reason` follows the words "because they"."""
        names = list(names)
        self.checkpoint.leave_out(reason, names)
        return replace(self, left_behind=self.left_behind.union(names))

    def noting(self, text: str) -> Weights:
        return replace(self, notes=(*self.notes, text))

    def warning(self, text: str) -> Weights:
        return replace(self, warnings=(*self.warnings, text))
