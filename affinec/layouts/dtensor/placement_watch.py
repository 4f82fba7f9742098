"""Notices a DTensor that stays the same object and yet is placed anew, as by `torch.utils.swap_tensors`."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from torch.distributed.tensor import DTensor

from affinec.cluster.torch_private import SPEC_ATTRIBUTE, place_alike
from affinec.engines.host.slot_watch import SlotWatch


def _watch_specs(dtensors: list[DTensor]) -> SlotWatch:
    return SlotWatch(dtensors, SPEC_ATTRIBUTE, list(map(attrgetter(SPEC_ATTRIBUTE), dtensors)))


class PlacementWatch:
    def __init__(self, values: Mapping[str, Any]) -> None:
        self._names = [name for name, value in values.items() if isinstance(value, DTensor)]
        self._specs = _watch_specs(list(map(values.__getitem__, self._names)))

    def changed(self) -> list[str]:
        """The names of the DTensors that are not placed as they were."""
        if self._specs.is_same():
            return []
        now = _watch_specs(self._specs.objects)
        specs = zip(self._names, self._specs.values, now.values, strict=True)
        changed = [name for name, old, new in specs if new is not old and not place_alike(old, new)]
        if not changed:
            self._specs = now
        return changed
