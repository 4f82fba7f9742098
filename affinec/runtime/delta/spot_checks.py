"""Notices writes that torch does not count, such as a broadcast into a target, from a sample of each buffer's bytes.

Reading a whole target twice would take longer than a delta run. A sample costs next to nothing, and shows a buffer that
was loaded, zeroed or trained. It misses most writes to a few elements, which only `verify=True` is sure to find.
"""

import numpy as np

from affinec.engines.table import Copies
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ceildiv, ints
from affinec.ir.dtypes import DType
from affinec.runtime.bind.buffers import Side, byte_range
from affinec.runtime.devices import Device

_SPOT = 64  # bytes in a row
_SPACING = 64 << 10
_LEAST_SPOTS = 16


class SpotChecks:
    def __init__(self, side: Side, device: Device) -> None:
        self._numbers, self._device = [number for number, _, _ in side.held], device
        start, stop = ints(list(map(byte_range, side.views))).reshape(-1, 2).T
        nbytes = stop - start
        count = np.minimum(ceildiv(nbytes, _SPOT), np.maximum(nbytes // _SPACING, _LEAST_SPOTS))
        length = np.minimum(nbytes, _SPOT)
        strides = np.tile([_SPOT, 1], (len(start), 2, 1))  # in memory, and of the index that is hashed with a byte
        strides[:, 0, 0] = (nbytes - length) // np.maximum(count - 1, 1)
        spots = Blocks(np.column_stack([count, length]), np.column_stack([start, 0 * start]), strides)
        self._reads = Copies.of(spots, DType.u8, DType.u8)

    def hashes(self) -> dict[int, int]:
        """By buffer. The buffers must still be where they were bound."""
        return dict(zip(self._numbers, self._device.engine.checksums(self._reads).tolist(), strict=True))
