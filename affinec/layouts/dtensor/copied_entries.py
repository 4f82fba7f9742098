"""Finds the entries of a target that are only copies, so that the model behind them would not see a write."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from affinec.cluster.torch_private import local_tensor, registered_tensors, write_count
from affinec.layouts.dtensor.modules import merged_chunks
from affinec.layouts.dtensor.values import storage_of, view_of
from affinec.model.wrappers import own_names


def copied_entries(
    entries: Mapping[str, Any], modules: Sequence[torch.nn.Module], read_again: Callable[[], Mapping[str, Any]]
) -> list[str]:
    """`entries` are from the state dict of `modules`, or from a function, and then these own some of them.

    An entry outside the modules' memory is a copy if it has the name of a parameter or a buffer. Any other may be a
    tensor that is kept elsewhere. Then a second reading gives the same memory, and does not write to it.
    """
    registered = merged_chunks(list(map(registered_tensors, modules)))
    inside = {None, *map(storage_of, registered.values())}
    outside = {name: local_tensor(entry) for name, entry in entries.items() if storage_of(entry) not in inside}
    if not (before := {name: (view_of(t), write_count(t)) for name, t in outside.items() if t.numel()}):
        return []
    names = {name for key, name in own_names(registered).items() if storage_of(registered[key]) is not None}
    again = read_again()
    return [n for n in before if n in names or before[n] != (view_of(again.get(n)), write_count(outside[n]))]
