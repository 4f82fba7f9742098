"""Buffers that no file has, such as `inv_freq`. After `to_empty` they hold any bytes, and nothing shows it.

Not even the parameters' write counts do: after `to_empty` and `reset_parameters` they are those of a new module. So a
buffer that cannot be computed is refused, however the module was built, until the user vouches for it.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from affinec.cluster.torch_private import hollow_copy
from affinec.errors import InvalidMapError, some
from affinec.model.wrappers import own_names, without_wrappers


def computed_buffers(
    module: torch.nn.Module, is_ignored: Callable[[str], bool], strict: bool = True
) -> dict[str, torch.Tensor]:
    """What `from_pretrained` would put in each buffer that is not in the state dict.

    One that it would skip is an error if `strict`, and else is left out.
    """
    saved = set(map(without_wrappers, module.state_dict(keep_vars=True)))
    unsaved = [path for path, held in module.named_buffers() if held.numel() and without_wrappers(path) not in saved]
    names = {path: name for path, name in own_names(unsaved).items() if not (is_ignored(path) or is_ignored(name))}
    if not names:
        return {}
    # A buffer has been computed if it ends up the same, whatever it held before.
    values, again = (_initialised(module, list(names), before) for before in (0, 1))
    values = {path: value for path, value in values.items() if torch.equal(value, again[path])}
    if strict and (unset := [name for path, name in names.items() if path not in values]):
        patterns = sorted({name if "." not in name else f"*.{name.rpartition('.')[2]}" for name in unset})
        raise InvalidMapError(
            f"no checkpoint has the target's {some(unset)}, which cannot be computed here, and `to_empty` leaves unset",
            help=f"if the module was built with real memory, or you compute these yourself, pass ignore={patterns}",
        )
    return values


def set_buffers(module: torch.nn.Module, values: dict[str, torch.Tensor], keeps_rounded: bool = False) -> None:
    """With `keeps_rounded`, one that has only been through a 16-bit dtype stays, as its source's may have been too."""
    is_set = partial(torch.allclose, rtol=2**-7, atol=2**-24) if keeps_rounded else torch.equal
    for path, value in values.items():
        place, _, name = path.rpartition(".")
        owner: Any = module.get_submodule(place)
        held = getattr(owner, name)
        if held.is_meta:
            setattr(owner, name, value.to(next((each.device for each in module.parameters()), "cpu")))
        elif not is_set(held, value.to(held.device)):
            held.detach().copy_(value)
            longest = name.removesuffix("inv_freq") + "max_seq_len_cached"
            if hasattr(owner, longest) and hasattr(owner, "original_max_seq_len"):  # dynamic scaling starts anew
                setattr(owner, longest, owner.original_max_seq_len)


@torch.no_grad()
def _initialised(module: torch.nn.Module, paths: list[str], before: int) -> dict[str, torch.Tensor]:
    """The buffers of a hollow copy, after transformers has initialised the modules around them."""
    hollow, places = hollow_copy(module), set[str]()
    for path in paths:
        held, parts = module.get_buffer(path), path.split(".")
        fresh = torch.full(held.shape, before, dtype=held.dtype, device="cpu")
        setattr(hollow.get_submodule(".".join(parts[:-1])), parts[-1], fresh)
        places.update(".".join(parts[:count]) for count in range(len(parts)))

    def visit(part: torch.nn.Module, place: str, model: Any) -> None:
        model = part if is_pretrained_model(part) else model
        for name, child in part.named_children():
            if (inner := f"{place}.{name}".removeprefix(".")) in places:
                visit(child, inner, model)
        if model is not None:
            with suppress(Exception):  # the buffers that this leaves unset are then refused
                model._init_weights(part)

    visit(hollow, "", None)
    return {path: hollow.get_buffer(path) for path in paths}


def is_pretrained_model(module: torch.nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)
