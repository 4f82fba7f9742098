"""What keeps a started run right, while its caller goes on and may write to any buffer.

    in `start`                 the sources are hashed
    once all have come         their checksums are taken, and they are hashed again: those are the checksums of `start`
    at the end                 the targets' checksums must equal them

A sum has no checksum. So its addends are copied along with the checksums, and its targets are watched by `WatchedSums`.
"""

import numpy as np

from affinec.engines.table import WRITE
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.ir.dtypes import SIZES
from affinec.runtime.bind.binding import Binding, BoundSteps, Holdings
from affinec.runtime.devices import Device
from affinec.runtime.fingerprints import Fingerprints, Hashes


def source_fingerprints(holdings: Holdings, device: Device) -> Fingerprints:
    """By the number of each source buffer."""
    memory = holdings.memory.unmerged  # the factors of adapters are copies, which nobody else can write
    numbers = ints([number for number, _, _ in memory.source.held])
    sizes = ints([view.numel() for view in memory.source.views]).reshape(-1, 1)
    whole = Blocks(sizes, np.zeros_like(sizes), np.ones_like(sizes)[:, None])
    return Fingerprints.in_buffers(device, memory, whole, numbers, numbers, memory.first_target)


class WatchedSums:
    """Stands in for a binding's `unpack`. It hashes each sum as it is made, and then makes it once more.

    So a write is either undone, or leaves the target with other bytes than those that were hashed.
    """

    def __init__(self, binding: Binding) -> None:
        self._unpack, self.busy, table = binding.unpack, binding.unpack.busy, binding.sums()
        self._sums = BoundSteps(table, len(self.busy), binding.devices)
        self._fingerprints: dict[int, Fingerprints] = {}
        self._hashes: dict[int, Hashes] = {}
        for step in np.unique(table.step).tolist():
            sums = table.copies[(table.step == step) & ~table.copies.addend]
            blocks, widths = sums.blocks.only(WRITE), SIZES[sums.dtypes[:, WRITE]]
            self._fingerprints[step] = Fingerprints(binding.devices[1], blocks, widths, np.zeros_like(widths), 1)

    def run(self, step: int) -> None:
        self._unpack.run(step)
        if step in self._fingerprints:
            self._hashes[step] = self._fingerprints[step].take()
            self._sums.run(step)

    def were_written(self) -> bool:
        """Since the last run made them."""
        return any(each.take() != self._hashes[step] for step, each in self._fingerprints.items())
