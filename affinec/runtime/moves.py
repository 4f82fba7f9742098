"""Tells which buffers are no longer where, or what, they were when they were bound.

Every run asks, so native code looks at all buffers in one call. Only those that it flags are compared one by one.
"""

import operator
import threading
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch

from affinec.cluster.torch_private import SHARD_ATTRIBUTE, local_tensors_of
from affinec.engines.host.dict_watch import DictWatch
from affinec.engines.host.slot_watch import SlotWatch
from affinec.runtime.tensor_structs import ChangeFlags, Objects, find_form_start, is_tensor


def _is_as_bound(tensor: Any, view: torch.Tensor, address: int) -> bool:
    """The address counts beside the view, as their storage can get new memory."""
    try:
        if not is_tensor(tensor) or tensor.data_ptr() != address:
            return False
    except RuntimeError:  # it has no storage
        return False
    if tensor.dtype != view.dtype or tensor.is_neg() or tensor.is_conj() or tensor.device != view.device:
        return False
    return tensor.is_set_to(view) or (tensor.shape, tensor.stride()) == (view.shape, view.stride())


def _others(values: Sequence[Any], compared_with: Sequence[Any]) -> list[Any]:
    """Those of `values` that are not the very object in the same place of the other list."""
    return list(compress(values, map(operator.is_not, values, compared_with)))


class _Lookup:
    """The tensors that a mapping has under some names, at one moment."""

    def __init__(self, given: Mapping[str, Any], names: list[str], wrapped: bool) -> None:
        self._items = DictWatch(given)
        self.values = list(map(given.get, names))
        tensors = local_tensors_of(self.values) if wrapped else self.values
        self._shards = SlotWatch(_others(self.values, tensors), SHARD_ATTRIBUTE, _others(tensors, self.values))
        self.tensors = Objects(tensors)

    def still_holds(self, given: Mapping[str, Any]) -> bool:
        return self._items.is_same(given) and self._shards.is_same()


class MoveWatch:
    """Asking torch about a tensor may change it: its address ends a copy on write. So a look follows all asking."""

    def __init__(self, names: list[str], values: list[Any], tensors: list[torch.Tensor]) -> None:
        """Each value is its tensor, or a wrapper of it, such as a DTensor."""
        self._names, self._values, self._tensors = names, values, tensors
        self.wrappers = _others(values, tensors)
        self.stand_ins: list[Any] = []
        """The tensors and wrappers that have taken the place of a bound one, with the same memory."""
        now = Objects(tensors)
        self._flags = ChangeFlags(now, find_form_start())
        self.views = [tensor.detach() for tensor in tensors]
        """These keep the memory alive, and remember where each buffer was."""
        self._addresses = list(map(torch.Tensor.data_ptr, self.views))
        self._flags.look(now)
        self._lookup: _Lookup | None = None
        self._passed: _Lookup | None = None  # the last in which nothing had moved
        self._lock = threading.Lock()  # or one thread could clear a flag that another's look has just set

    def moved(self, given: Mapping[str, Any]) -> list[int]:
        """The positions in `names` of the buffers that have moved."""
        with self._lock:
            if self._lookup is None or not self._lookup.still_holds(given):
                self._lookup = _Lookup(given, self._names, bool(self.wrappers))
            now = self._lookup
            if not (moved := self._moved_among(now.tensors)) and self._passed is not now:
                self.stand_ins = _others(now.values, self._values)
                self.stand_ins += _others(now.tensors.values, self._tensors) if self.wrappers else []
                self._passed = now
            return moved

    def _moved_among(self, now: Objects) -> list[int]:
        flagged, moved = np.flatnonzero(self._flags.look(now)).tolist(), []
        for at in flagged:
            if _is_as_bound(now.values[at], self.views[at], self._addresses[at]):
                self._flags.clear(at, now.values[at])
            else:
                moved.append(at)
        if flagged:
            self._flags.look(now)
        return moved
