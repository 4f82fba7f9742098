"""Tells which buffers are no longer where, or what, they were when they were bound.

Every run asks, so native code looks at all buffers in one call. Only those that it flags are compared one by one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from affinec.cluster.torch_private import local_tensors_of
from affinec.engines.host.dict_watch import DictWatch
from affinec.runtime.tensor_structs import ChangeFlags, ShardSlots, form_start, object_array


def _is_as_bound(tensor: Any, view: torch.Tensor, address: int) -> bool:
    """The address counts beside the view, as their storage can get new memory."""
    try:
        if not isinstance(tensor, torch.Tensor) or tensor.data_ptr() != address:
            return False
    except RuntimeError:  # it has no storage
        return False
    if tensor.dtype != view.dtype or tensor.is_neg() or tensor.is_conj() or tensor.device != view.device:
        return False
    return tensor.is_set_to(view) or (tensor.shape, tensor.stride()) == (view.shape, view.stride())


class _Lookup:
    """The tensors that a mapping has under some names, at one moment."""

    def __init__(self, given: Mapping[str, Any], names: list[str], wrapped: bool) -> None:
        self._items = DictWatch(given)
        self._values = list(map(given.get, names))
        tensors = local_tensors_of(self._values) if wrapped else self._values
        self._shards = ShardSlots(self._values, tensors) if wrapped else None
        self.tensors = object_array(tensors, len(names))

    def still_holds(self, given: Mapping[str, Any]) -> bool:
        return self._items.is_same(given) and (self._shards is None or self._shards.are_same())


class MoveWatch:
    def __init__(self, names: list[str], tensors: list[torch.Tensor], views: list[torch.Tensor], wrapped: bool) -> None:
        """`views` remember each tensor as it is now. With `wrapped`, some are the shards of DTensors."""
        self._names, self._views, self._wrapped = names, views, wrapped
        self._addresses = list(map(torch.Tensor.data_ptr, views))
        self._flags = ChangeFlags(tensors, form_start())
        self._lookup: _Lookup | None = None

    def moved(self, given: Mapping[str, Any]) -> Iterator[int]:
        """The positions in `names` of the buffers that have moved."""
        if self._lookup is None or not self._lookup.still_holds(given):
            self._lookup = _Lookup(given, self._names, self._wrapped)
        now = self._lookup.tensors
        for at in np.flatnonzero(self._flags.look(now)).tolist():
            if _is_as_bound(now[at], self._views[at], self._addresses[at]):
                self._flags.clear(at, now[at])
            else:
                yield at
