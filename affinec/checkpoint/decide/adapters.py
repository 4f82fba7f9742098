"""What becomes of an adapter: one that was named, one within a trainer's checkpoint, or one beside a model."""

import copy
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint.decide.layouts import Input, Opened, OptionError
from affinec.checkpoint.decide.located import LocatedLayout
from affinec.checkpoint.decide.merging import merge
from affinec.checkpoint.decide.stored_adapter import StoredAdapter, stored_adapter
from affinec.errors import FormatError, option, some
from affinec.files.model_config import ADAPTER_CONFIG
from affinec.formats.adapter_files import adapter_beside, adapter_file_in
from affinec.formats.base import Checkpoint
from affinec.model.transformers.child import one_child
from affinec.model.wrappers import PEFT_PREFIX


class AdapterUse(NamedTuple):
    """What the output can do with one."""

    memory: int
    file_names: str | None = None  # None for tensors in memory
    casts: bool = True  # whether a weight may get another dtype


class ModelParts(NamedTuple):
    """A base model, an adapter, or both."""

    base: LocatedLayout | None
    adapter: StoredAdapter | None


def open_adapter(path: Path, config_path: Path | None = None) -> StoredAdapter:
    """From its own folder or file, or from a trainer's checkpoint."""
    opened = Input.of(adapter_file_in(path) or path).open()
    if (adapter := stored_adapter(opened, config_path)) is None and (beside := adapter_beside(opened.checkpoint)):
        adapter = stored_adapter(Input.of(beside).open(), config_path)
    if adapter is None:
        help = f"an adapter has peft's tensors, and an {ADAPTER_CONFIG} in its folder or in that of its step"
        raise FormatError(f"{path} holds no adapter", help=help)
    adapter.check()
    return adapter


def parts_of(opened: Opened, input: Input, base_only: bool, needs_beside: bool = True) -> ModelParts:
    """An adapter beside the model is opened only if it `needs_beside`."""
    checkpoint, as_stored = opened.checkpoint, input.spec is not None or input.prefix == ""
    own = stored_adapter(opened, input.config_path)
    if own and own.base is None:
        if input.adapter:
            raise OptionError(f"{checkpoint.path} is an adapter itself, and {option('adapter')} needs a whole model")
        own.check()
        return ModelParts(None, own)
    own = None if as_stored and not input.adapter else own
    base, beside = own.base if own else LocatedLayout.of(checkpoint, opened.layout), adapter_beside(checkpoint)
    if input.adapter:
        named = open_adapter(input.adapter, input.config_path)
        other = checkpoint.path if own else beside
        if other and not base_only and other.resolve() != named.checkpoint.path.resolve():
            help = f"{option('base_only', True)} merges only the one that is named"
            raise FormatError(f"the model has an adapter of its own, in {other}", help=help)
        return ModelParts(base, named._replace(base=named.base if other == named.checkpoint.path else None))
    if own and not base_only:
        own.check()
        return ModelParts(base, own)
    if base_only or not needs_beside:
        return ModelParts(base, None)
    if beside is None:
        _refuse_adapters_in_subfolders(checkpoint)
    return ModelParts(base, open_adapter(beside) if beside else None)


def _refuse_adapters_in_subfolders(checkpoint: Checkpoint) -> None:
    """Under a name such as `lora/`, one may be what was trained, or one of several that the model can take."""
    if folders := [str(path.parent) for path in checkpoint.side_weights.values() if path.name == ADAPTER_CONFIG]:
        raise FormatError(
            f"the model has an adapter in {some(folders)}, and nothing says whether to merge it",
            help=f"merge it with {option('adapter', folders[0])}; for the base model alone, pass "
            f"{option('base_only', True)}",
        )


@one_child()
def with_adapter_applied(opened: Opened, input: Input, base_only: bool, use: AdapterUse) -> Opened:
    """The one model, or the one adapter, that is to be written."""
    if opened.checkpoint.state:  # a run goes on with its adapter as it is
        own = stored_adapter(opened, input.config_path)
        opened.checkpoint.adapter_config = own.config if own else None
        return opened
    carries = use.file_names == "hf" and not input.prefix
    base, adapter = parts_of(opened, input, base_only, needs_beside=not carries)
    if adapter and (base is None or use.file_names == "adapter"):
        if use.file_names in ("hf", "adapter") and not input.spec and "base_model" not in (input.prefix or ""):
            return as_adapter(adapter, PEFT_PREFIX)
        opened.checkpoint.adapter_config = adapter.config
        return opened  # under the names that the trainer, or the user, has given it
    assert base
    if adapter is None:
        if use.file_names == "adapter" and opened.config:
            raise FormatError(f"{opened.checkpoint.path} is a whole model with no adapter")
        return as_base(opened, base)
    merged = merge(opened, base, adapter, use.casts, use.memory)
    opened.checkpoint.merged_adapter = adapter.checkpoint
    for path in adapter.checkpoint.files.by_path:
        opened.checkpoint.files.add(path)  # so that it is never overwritten, and a change to it is noticed
    return merged


def as_base(opened: Opened, base: LocatedLayout) -> Opened:
    opened.checkpoint.place(base.addresses)
    return opened._replace(layout=base.layout)


def as_adapter(adapter: StoredAdapter, prefix: str) -> Opened:
    """Its tensors alone, under their saved names after a prefix."""
    tensors = adapter.tensors.only({name: prefix + name for name in adapter.tensors.shapes})
    checkpoint = copy.copy(adapter.checkpoint)  # its base may be read too
    checkpoint.place(tensors.addresses)
    checkpoint.adapter_config = adapter.config
    return Opened(checkpoint, tensors.layout, {}, None)
