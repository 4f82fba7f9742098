"""Tells which of a worker's buffers no longer hold what the last update left in them.

A delta needs those very bytes. But a reload zeroes padded parameters and repacks others in place, under their old names
and shapes, and sleep mode discards them. Torch sees none of that, so the bytes themselves are compared, by hash.
"""

from collections.abc import Mapping

import numpy as np
import torch

from affinec.engines.table import Copies
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.runtime.bind.buffers import byte_range
from affinec.runtime.devices import device_name, open_device


def fingerprints(buffers: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """A hash of the memory from each buffer's first byte to its last. It changes with the order of the bytes too."""
    held = {name: tensor for name, tensor in buffers.items() if tensor.numel()}
    if not held:
        return {}
    start, stop = ints(list(map(byte_range, held.values()))).T
    words, rest = np.divmod(stop - start, 8)
    device, sums = open_device(device_name(next(iter(held.values())))), np.zeros(len(held), np.uint64)
    for dtype, address, count in ((DType.i64, start, words), (DType.u8, stop - rest, rest)):
        rows = np.flatnonzero(count)
        offset, strides = np.column_stack([address, 0 * address]), np.tile([[dtype.size], [1]], (len(held), 1, 1))
        with device.using(device.current_stream()):
            sums[rows] += device.engine.checksums(
                Copies.of(Blocks(count[:, None], offset, strides)[rows], dtype, dtype)
            )
    return dict(zip(held, sums.tolist(), strict=True))
