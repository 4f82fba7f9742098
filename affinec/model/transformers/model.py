"""A model as the installed transformers knows it.

model = known_model(config)                       # or raises UnknownModelError
layout = reexpress(layout, model.to_published)    # from the names in memory to those of the files
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any

import torch

from affinec.errors import InvalidMapError
from affinec.ir.dtypes import FLOAT_BITS, NAMES, DType, as_dtype
from affinec.ir.layout import Shape, Tensor
from affinec.model.tensor_map import MapBuilder, TensorMap, flipped
from affinec.model.transformers import installed
from affinec.model.transformers.installed import UnknownModelError, config_of
from affinec.model.transformers.trace import Traced, trace

__all__ = ["KnownModel", "UnknownModelError", "config_of", "known_model"]


def known_model(config: Mapping[str, Any] | torch.nn.Module) -> KnownModel:
    """The model of a config or of a live module, unquantized. The last few are kept."""
    config = config_of(config) if isinstance(config, torch.nn.Module) else config
    return _known_model(json.dumps(dict(config), default=str))


@lru_cache(maxsize=4)
def _known_model(text: str) -> KnownModel:
    return KnownModel(json.loads(text))


def _stated_dtype(config: Mapping[str, Any]) -> DType:
    for part in (config, config.get("text_config") or {}):
        dtype = NAMES.get(str(part.get("dtype") or part.get("torch_dtype")).removeprefix("torch."))
        if dtype is not None and dtype in FLOAT_BITS:
            return dtype
    return DType.f32


def _matcher(patterns: Iterable[str] | None) -> Callable[[str], bool]:
    regex = re.compile("|".join(f"(?:{pattern})" for pattern in patterns or ()) or "(?!)")
    return lambda name: regex.search(name) is not None


class KnownModel:
    """*In memory* are the keys of `state_dict()`. *Published* are the tensors that `save_pretrained` writes."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._model = installed.meta_model(config)
        self._state = self._model.state_dict(keep_vars=True)
        self.architecture: str = type(self._model).__name__
        self.base_model_prefix: str = self._model.base_model_prefix
        """What the names of the base model's own files lack, such as `model`."""
        self.dtype = _stated_dtype(config)

    @property
    def full_config(self) -> dict[str, Any]:
        """With the defaults that a file may leave out."""
        return json.loads(self._model.config.to_json_string(use_diff=False))

    @cached_property
    def in_memory(self) -> dict[str, Tensor]:
        """In the module's order, with the dtypes that `from_pretrained` gives. Both names of a tie are here."""
        kept = self._kept_in_memory(self.dtype)
        dtypes = {name: as_dtype(value.dtype) for name, value in self._state.items()}
        dtypes = {name: self.dtype if dtype == DType.bf16 else dtype for name, dtype in dtypes.items()}
        return {n: Tensor(n, DType.f32 if n in kept else dtypes[n], tuple(x.shape)) for n, x in self._state.items()}

    @cached_property
    def parameters(self) -> list[str]:
        """The names in memory that `named_parameters()` gives: no buffers, and one name of each tie."""
        return [name for name, _ in self._model.named_parameters()]

    @cached_property
    def transposed_modules(self) -> set[str]:
        """Those whose matrices are [inputs, outputs]: GPT-2's linear layers, and the experts of some models."""
        modules = self._model.named_modules()
        return {n for n, each in modules if type(each).__name__ == "Conv1D" or getattr(each, "is_transposed", False)}

    @cached_property
    def tied_in_memory(self) -> dict[str, str]:
        """Each name that is not saved because it is tied, and the name that is."""
        tied = {name: to for name, to in self._model.all_tied_weights_keys.items() if {name, to} <= self._state.keys()}
        first: dict[int, str] = {}
        for name, value in self._state.items():
            if name not in tied and first.setdefault(id(value), name) != name:
                tied[name] = first[id(value)]
        return {name: tied.get(to, to) for name, to in tied.items()}

    @cached_property
    def _saved(self) -> dict[str, Traced]:
        unsaved = self._model._keys_to_ignore_on_save or ()
        shapes = {name: tensor.shape for name, tensor in self.in_memory.items() if name not in unsaved}
        return self._trace(installed.saved, shapes, "save")

    @cached_property
    def published(self) -> dict[str, Tensor]:
        """In the order of the tensors in memory. The names in `tied` are here too, though files mostly lack them."""
        order = {name: number for number, name in enumerate(self.in_memory)}
        rows = []
        for name, traced in self._saved.items():
            origin, offset, *_ = traced.pieces[0] if traced.pieces else ((*traced.computed_from, name)[0], 0)
            dtype = self.in_memory[origin].dtype if origin in order else self.dtype
            rows.append((order.get(origin, len(order)), offset, Tensor(name, dtype, traced.shape)))
        return {tensor.name: tensor for _, _, tensor in sorted(rows, key=lambda row: row[:2])}

    @cached_property
    def tied(self) -> dict[str, str]:
        """As `tied_in_memory`, under the published names."""
        names = self.to_published.names
        return {a: b for name, to in self.tied_in_memory.items() for a, b in zip(names(name), names(to), strict=False)}

    @cached_property
    def untied(self) -> dict[str, Shape]:
        """The published tensors, with one name of each tie."""
        return {name: tensor.shape for name, tensor in self.published.items() if name not in self.tied}

    @cached_property
    def untied_in_memory(self) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self.in_memory.items() if name not in self.tied_in_memory}

    def order_of(self, names: Iterable[str]) -> list[str]:
        """The model's names in its order: those in memory if `names` are such, else the published ones."""
        return list(self.in_memory if self.in_memory.keys() >= set(names) else self.published)

    @cached_property
    def to_published(self) -> TensorMap:
        """The map from the tensors in memory to the published ones."""
        builder = MapBuilder({name: tensor.shape for name, tensor in self.in_memory.items()})
        for name, traced in self._saved.items():
            builder.new[name] = traced.shape
            builder.refused |= dict.fromkeys(traced.computed_from, f"transformers saves it through {traced.operation}")
            for origin, there, here, axes in traced.pieces:
                builder.link(origin, name, there, here, flipped(axes))
        return builder.finish()

    def to_files(self, shapes: Mapping[str, Shape]) -> TensorMap:
        """The map from the tensors in memory to those of some real files, as `from_pretrained` would read them.

        Files need not be as `published`: they may have older names, lack the base model's prefix, or hold experts
        transposed. A tensor that the files do not fill stays as it is.
        """
        builder = MapBuilder({name: tensor.shape for name, tensor in self.in_memory.items()})
        builder.new.update(shapes)
        for name, traced in self._trace(installed.loaded, shapes, "load").items():
            if name not in self.in_memory:
                continue
            if traced.shape != (shape := self.in_memory[name].shape):
                raise InvalidMapError(
                    f"the files give `{name}` the shape {list(traced.shape)}, but the config implies {list(shape)}"
                )
            if traced.operation:
                builder.refused[name] = f"transformers loads it through {traced.operation}"
            for origin, there, here, axes in traced.pieces:
                builder.link(name, origin, here, there, axes)
        return builder.finish()

    def _trace(self, function: Callable[..., Any], shapes: Mapping[str, Shape], verb: str) -> dict[str, Traced]:
        try:
            return trace(partial(function, self._model), shapes)
        except Exception as error:
            why = " ".join(str(error).split())[:300]
            raise InvalidMapError(f"transformers cannot {verb} these tensors as a {self.architecture}: {why}") from None

    def _kept_in_memory(self, dtype: DType) -> set[str]:
        patterns = list(self._model._keep_in_fp32_modules_strict or ()) if dtype != DType.f64 else []
        patterns += self._model._keep_in_fp32_modules or () if dtype == DType.f16 else ()
        listed = _matcher(pattern.replace("*", ".*") for pattern in patterns)
        floating = {name: value for name, value in self._state.items() if value.is_floating_point()}
        return {name for name, value in floating.items() if value.dtype == torch.float32 or listed(name)}

    def kept_in_f32(self, dtype: DType) -> set[str]:
        """The tensors that stay f32 when the model is loaded in `dtype`, by their names in memory and as published."""
        kept = self._kept_in_memory(dtype)
        return kept | {new for name in kept for new in self.to_published.names(name)}

    @cached_property
    def may_be_missing(self) -> Callable[[str], bool]:
        """Whether `from_pretrained` says nothing when files lack a tensor, by its name in memory. Ties are apart."""
        unsaved = map(re.escape, self._model._keys_to_ignore_on_save or ())
        return _matcher([*(self._model._keys_to_ignore_on_load_missing or ()), *unsaved])

    @cached_property
    def may_be_surplus(self) -> Callable[[str], bool]:
        """Whether `from_pretrained` skips a tensor of this name in silence, if the model has no place for it."""
        buffers = [name for name, _ in self._model.named_buffers()]
        # Older releases saved these two buffers.
        old = {"rotary_emb.inv_freq": r"rotary_emb\.inv_freq", "position_ids": r"(^|\.)position_ids$"}
        patterns = [pattern for end, pattern in old.items() if any(name.endswith(end) for name in buffers)]
        return _matcher([*patterns, *(self._model._keys_to_ignore_on_load_unexpected or ())])
