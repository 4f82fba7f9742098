"""Tells which buffers torch says were written, from the counters that autograd keeps and from optimizers' steps.

Torch counts in-place operations on a tensor and on its views. It misses writes through `.data`, NumPy or a pointer, and
keeps no count for tensors made in inference mode.
"""

import contextlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from affinec.cluster.torch_private import local_tensors_of
from affinec.geometry.columns import Ints, ints
from affinec.runtime.bind.buffers import Side
from affinec.runtime.optimizer_steps import listen_to_steps, tell_listeners
from affinec.runtime.tensor_structs import Objects, has_counter, write_counts


class WriteCounts:
    def __init__(self, side: Side, buffers: Ints | None = None) -> None:
        """Watches the buffers of these numbers, or all."""
        numbers = ints([number for number, _, _ in side.held])
        chosen = np.arange(len(numbers)) if buffers is None else np.flatnonzero(np.isin(numbers, buffers))
        values, tensors = side.values, side.tensors
        wrappers = [at for at in chosen.tolist() if values[at] is not tensors[at] and has_counter(values[at])]
        self._positions = np.append(chosen, ints(wrappers))  # in `side.held`
        self._numbers = numbers[self._positions]
        watched = [*map(tensors.__getitem__, chosen.tolist()), *map(values.__getitem__, wrappers)]
        self._tensors, self._views = Objects(watched), side.views
        self._own = np.zeros(len(watched), np.int64)  # what to take from each counter
        self._may_count_own = True
        listen_to_steps(self)

    def counts(self) -> Ints:
        return write_counts(self._tensors) - self._own

    @cached_property
    def _storages(self) -> list[int]:
        """The address of the storage that each watched tensor was bound in."""
        return [self._views[at].untyped_storage().data_ptr() for at in self._positions.tolist()]

    def stepped(self, storages: set[int]) -> None:
        """Counts a write to the tensors in these storages."""
        if not storages.isdisjoint(self._storages):
            self._own = self._own - ints([storage in storages for storage in self._storages])

    def buffers_between(self, before: Ints, after: Ints) -> list[int]:
        """The numbers of the buffers that were written between two `counts`."""
        return sorted(set(self._numbers[before != after].tolist()))

    @contextlib.contextmanager
    def own_write(self, targets_as_bound: bool = True) -> Iterator[None]:
        """Leaves out what the transfer itself adds to its targets' counters, which a source may share.

        If one write reaches none of these counters, no later write to the same tensors will, so the counting stops.
        That holds only with `targets_as_bound`: no other tensor has taken the place of a target.
        """
        if targets_as_bound and not self._may_count_own:
            yield
            return
        before = self.counts()
        yield
        if (self.counts() == before).all():
            self._may_count_own = False
        else:
            self._own = write_counts(self._tensors) - before


def count_write(values: list[Any]) -> None:
    """Tells autograd that affinec writes these tensors or DTensors. Transfers hear of it even with other counters."""
    tensors = local_tensors_of(values)
    wrappers = [
        value for value, tensor in zip(values, tensors, strict=True) if value is not tensor and has_counter(value)
    ]
    torch.autograd.graph.increment_version(tensors + wrappers)
    tell_listeners(tensor.untyped_storage().data_ptr() for tensor in tensors)
