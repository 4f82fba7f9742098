"""Opens an input, and finds its layout from a spec, a preset, a manifest, or the files alone."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint.decide.locate import locate
from affinec.errors import AffinecError, FormatError, SpecError, any_option, expect, option
from affinec.files.model_config import CONFIG, read_config
from affinec.files.paths import local_path
from affinec.files.text import read_text
from affinec.formats.base import Checkpoint
from affinec.formats.hub import fetch
from affinec.formats.registry import open_checkpoint
from affinec.ir.dtypes import DType, holds
from affinec.ir.layout import LayoutIR, Shape, Tensor
from affinec.layouts.builder import LayoutBuilder, Shard, Sharding
from affinec.layouts.dsl.config import config_file
from affinec.layouts.dsl.load import load_spec_of_files
from affinec.layouts.presets.megatron_settings import check_run, fit_to_run
from affinec.layouts.presets.specs import Config, Preset, as_config, fitted_to_buffers, preset_layout, tensor_dtypes

PathText = str | os.PathLike[str]


class OptionError(AffinecError):
    """Options that do not go together. The command line reports it as a wrong call."""


class Opened(NamedTuple):
    checkpoint: Checkpoint
    layout: LayoutIR  # in which every shard has been found
    config: Config  # empty if there is none
    target: LayoutIR | None  # of the spec, if there is one


class Input(NamedTuple):
    """A checkpoint, and what the user says of it."""

    path: Path
    prefix: str | None  # None finds the model among what a trainer saved
    preset: Preset | None  # its layout
    spec: Path | None  # whose source is its layout
    params: Mapping[str, object]  # of the spec
    config_path: Path | None  # a file or a folder, in place of the checkpoint's own config
    config: Config | None  # likewise, as a value
    adapter: Path | None  # to merge into it
    with_state: bool = False  # whether the trainer's state is read too

    @staticmethod
    def of(
        path: PathText,
        prefix: str | None = None,
        from_: str | None = None,
        spec: PathText | None = None,
        params: Mapping[str, object] | None = None,
        config: object = None,
        adapter: PathText | None = None,
        with_state: bool = False,
    ) -> Input:
        """From the values that a user gives."""
        expect("a path", path, str | os.PathLike, "a string or a Path")
        expect("`adapter`", adapter, str | os.PathLike | None, "a string or a Path")
        expect("`prefix`", prefix, str | None, "a string")
        if spec is not None and from_ is not None:
            raise OptionError(f"{option('from_')} does not go with {option('spec')}: a spec has its own source layout")
        if spec is None and params:
            raise OptionError(f"{option('params')} is for {option('spec')}; a preset takes its options as in vllm:tp=4")
        for keyword, given in (("spec", spec), ("prefix", prefix), ("adapter", adapter)):
            if with_state and given is not None:
                raise OptionError(
                    f"{option(keyword)} does not go with {option('optimizer')}, which resumes a whole run"
                )
        preset, spec = None if from_ is None else Preset.parse(from_), None if spec is None else local_path(spec)
        config_path = fetch(config, weights=False) if isinstance(config, str | os.PathLike) else None
        value = None if config is None or config_path else as_config(config)
        adapter = None if adapter is None else fetch(adapter)
        return Input(Path(path), prefix, preset, spec, params or {}, config_path, value, adapter, with_state)

    def open(self, spare_config: Config | None = None, lazy: bool = False) -> Opened:
        """`spare_config` is for a checkpoint that has none, and is given none. `lazy` is for reading a small part."""
        # A spec names the entries as they are stored, optimizer state among them.
        checkpoint = open_checkpoint(self.path, self.prefix if self.spec is None else self.prefix or "")
        checkpoint.chunked.lazy = lazy
        if self.with_state:
            checkpoint.state = checkpoint.read_state()
            if checkpoint.state is None:
                message = f"{checkpoint.path} has no optimizer state that affinec reads"
                raise FormatError(message, help=f"without {option('optimizer')}, the weights are taken alone")
        config = self.config_of(checkpoint) or spare_config or {}
        if self.spec is None:
            with self.naming_config(checkpoint):
                source = source_layout(checkpoint, self.preset, config)
            locate(checkpoint, source)
            return Opened(checkpoint, source, config, None)
        if checkpoint.settings:
            check_run(checkpoint.settings, config)
        text, asked_for = read_text(self.spec, SpecError), self.config is not None or self.config_path is not None
        spec = load_spec_of_files(text, self.params, str(self.spec), config, asked_for, partial(locate, checkpoint))
        return Opened(checkpoint, spec.source, config, spec.target)

    def naming_config(self, checkpoint: Checkpoint) -> AbstractContextManager[None]:
        """Within it, an error about a value of the config names its file."""
        place = self.config_path or checkpoint.config_folder
        path = place / CONFIG if place.is_dir() else place
        return config_file(path if self.config is None and path.is_file() else None)

    def config_of(self, checkpoint: Checkpoint) -> Config:
        if self.config is not None:
            return self.config
        if self.config_path is not None or os.path.lexists(checkpoint.config_folder / CONFIG):
            return read_config(self.config_path or checkpoint.config_folder)
        return {}


def tensors_in(checkpoint: Checkpoint) -> dict[str, tuple[DType, Shape]]:
    """The logical tensors of a checkpoint that has one rank or records its layout."""
    if checkpoint.layout:
        tensors = as_stored(checkpoint.layout).tensors
        return {
            name: (tensor.dtype, tensor.shape)
            for name, tensor in tensors.items()
            if tensor.dtype is not None and not tensor.derived
        }
    if checkpoint.ranks != [0]:
        raise FormatError(
            f"{checkpoint.path} has the files of several ranks and no manifest, so its layout is unknown",
            help=f"give it with {any_option(from_='PRESET', spec='SPEC')}",
        )
    return checkpoint.forms(0)


def as_stored(layout: LayoutIR) -> LayoutIR:
    """The layout with only the tensors that it holds, each in the narrowest dtype that has all its stored values.

    After a cast, what the tensor was declared as is history.
    """
    dtypes: dict[str, set[DType]] = {}
    for buffer in layout.buffers:
        for part in buffer.parts:
            if buffer.dtype is not None:
                dtypes.setdefault(part.tensor, set()).add(buffer.dtype)

    def common(stored: set[DType]) -> DType:
        return next((d for d in sorted(stored) if all(holds(d, other) for other in stored)), DType.f32)

    # The names of derived tensors depend on their dtypes and on that of their base, so those stay.
    quantized = {layout.tensors[name].base for name in dtypes if layout.tensors[name].derived}
    tensors = {}
    for name, tensor in layout.tensors.items():
        if tensor.base in quantized and (name in dtypes or not tensor.derived):
            tensors[name] = tensor
        elif name in dtypes or not (tensor.numel or tensor.derived):
            tensors[name] = tensor._replace(dtype=common(dtypes[name])) if name in dtypes else tensor
    return replace(layout, tensors=tensors)


def require_config(checkpoint: Checkpoint, config: Config, preset: Preset) -> None:
    """Only a preset that cuts by heads needs one."""
    if not config and preset.cuts_by_heads and "head_dim" not in preset.options:
        raise FormatError(
            f"{checkpoint.folder} has no {CONFIG}, which `{preset}` needs", help=f"give it with {option('config')}"
        )


def source_layout(checkpoint: Checkpoint, preset: Preset | None, config: Config) -> LayoutIR:
    """The layout of a checkpoint: the one that `preset` says, else the one that it states, else whole tensors."""
    manifest = checkpoint.manifest
    if preset is None and checkpoint.layout:
        if manifest and checkpoint.prefix:
            raise FormatError(
                f"{option('prefix')} cannot cut down the layout of {checkpoint.path}",
                help=f"give {any_option(from_='PRESET', spec='SPEC')}",
            )
        return as_stored(checkpoint.layout)
    if preset is None and checkpoint.preset:
        preset = Preset.parse(checkpoint.preset)
    is_whole = preset and (preset.holds_whole_tensors or (preset.holds_dtensors and checkpoint.joins_shards))
    if preset is None or (is_whole and not manifest):
        return whole_layout(Tensor(name, *form) for name, form in tensors_in(checkpoint).items())
    require_config(checkpoint, config, preset)
    if checkpoint.settings:
        preset = fit_to_run(preset, checkpoint.settings, config)
    forms = {name: form for rank in checkpoint.ranks for name, form in checkpoint.forms(rank).items()}
    config, preset = fitted_to_buffers(config, preset, forms)
    if manifest and manifest.preset:
        tensors = tensors_in(checkpoint)
    else:
        tensors = tensor_dtypes(config, preset, {name: dtype for name, (dtype, _) in forms.items()})
    return as_stored(preset_layout(config, preset, tensors))


def whole_layout(tensors: Iterable[Tensor], ranks: Iterable[int] = (0,)) -> LayoutIR:
    """Each of the ranks holds every tensor, under its own name."""
    builder, holders = LayoutBuilder(tensors), list(ranks)

    @cache
    def whole(shape: Shape) -> Sharding:
        shard, origin = Shard(shape), (0,) * len(shape)
        shard.add(0, shape, start=origin, size=shape, at=origin)
        return builder.sharding(dict.fromkeys(holders, shard))

    for name, tensor in builder.tensors.items():
        builder.add(name, tensor.dtype, whole(tensor.shape), [name])
    return builder.finish("input")
