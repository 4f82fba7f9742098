"""Sees through what trainers wrap a model in, to the names that the model itself gives its tensors."""

import re
from collections.abc import Collection, Iterable

from affinec.errors import InvalidMapError

_INSERTED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
"""The parts that `torch.compile`, activation checkpointing and FSDP1 put anywhere in a name."""

_AROUND = "module."
"""DDP, DeepSpeed and Megatron's wrappers put this before every name."""

PEFT_PREFIX = "base_model.model."
_WITHIN_PEFT = re.compile(r"(?<![^.])(base_layer|token_adapter|modules_to_save\.[^.]+)\.")
_ADAPTER = re.compile(r"(?<![^.])lora_(A|B|embedding_A|embedding_B|magnitude_vector)\.")
_LEARNT_PROMPT = re.compile(r"(?<![^.])prompt_encoder\.[^.]+\.embedding\.weight$")

_SIGNS = ("module", "_orig_mod", "base_", "token_adapter")
"""Every wrapper's part contains one of these, so most state dicts need no closer look."""


def without_wrappers(name: str) -> str:
    """A stored name without what DDP, FSDP, `torch.compile` and activation checkpointing add. peft's parts stay."""
    if "module" in name or "_orig_mod" in name:
        name = without_inserted(name)
        while name.startswith(_AROUND):
            name = name.removeprefix(_AROUND)
    return name


def may_be_wrapped(keys: Iterable[str]) -> bool:
    return any(map("\n".join(keys).__contains__, _SIGNS))


def own_names(keys: Collection[str], maybe_unmerged: bool = False) -> dict[str, str]:
    """The model's own name for each key of a state dict. A tensor that the model does not use has none.

    peft's parts stay where the keys have an adapter. With `maybe_unmerged` they also stay where one was left out, so
    that weights which lack what it has learnt do not pass for the model's.
    """
    if not may_be_wrapped(keys):
        return dict(zip(keys, keys, strict=True))
    names = {key: without_inserted(key) for key in keys}
    while names and all(name.startswith(_AROUND) for name in names.values()):
        names = {key: name.removeprefix(_AROUND) for key, name in names.items()}
    is_pefts = _first_lora(names.values()) or (maybe_unmerged and _first_base_layer(names.values()))
    return names if is_pefts else _without_peft(names)


def _without_peft(names: dict[str, str]) -> dict[str, str]:
    if all(name.startswith(PEFT_PREFIX) for name in names.values()):
        names = {key: name.removeprefix(PEFT_PREFIX) for key, name in names.items()}
    # `modules_to_save` is a trained copy, which stands in for the original beside it.
    copied = {name.partition("modules_to_save.")[0] for name in names.values() if "modules_to_save." in name}
    replaced = tuple(f"{stem}original_module." for stem in copied)
    return {key: _WITHIN_PEFT.sub("", name) for key, name in names.items() if not name.startswith(replaced)}


def _first_lora(names: Iterable[str]) -> str | None:
    return next((name for name in names if "lora_" in name and _ADAPTER.search(name)), None)


def _first_base_layer(names: Iterable[str]) -> str | None:
    return next((name for name in names if ".base_layer." in name), None)


def adapter_error(names: Collection[str]) -> InvalidMapError | None:
    """Why a source with these own names cannot stand for a plain model, if the cause is peft."""
    if prompt := next((name for name in names if "prompt_encoder" in name and _LEARNT_PROMPT.search(name)), None):
        return InvalidMapError(
            f"the source has `{prompt}` of peft's prompt or prefix tuning, which cannot be merged into the weights",
            help="train an adapter that can, such as LoRA",
        )
    if name := _first_lora(names) or _first_base_layer(names):
        return InvalidMapError(
            f"the source's `{name}` shows a LoRA adapter or the like, and a state dict does not say how that applies",
            help="pass the model itself: its active adapters are merged on the way",
        )
    return None


def adapted_target_error(names: Collection[str]) -> InvalidMapError | None:
    """Why a target with these own names cannot take a plain or merged model, if the cause is LoRA."""
    if name := _first_lora(names):
        return InvalidMapError(
            f"the target has `{name}` of a LoRA adapter, but the source gives weights that are plain or merged",
            help="pass a model with no adapter as the target. To copy an adapter as it is, pass both state dicts",
        )
    return None


def without_inserted(name: str) -> str:
    """A name without the parts that wrappers put anywhere in it."""
    return ".".join(part for part in name.split(".") if part not in _INSERTED)
