"""Tells whether memory was written, by whomever and however: it hashes every byte."""

import numpy as np
from numpy.typing import NDArray

from affinec.engines.table import Copies
from affinec.geometry.blocks import Blocks, dense_strides, merge_axes
from affinec.geometry.columns import Ints, bounds_of, ints
from affinec.ir.dtypes import SIZES, DType
from affinec.runtime.bind.buffers import Memory
from affinec.runtime.devices import Device

Hashes = NDArray[np.uint64]

_WORD_TYPES = ints([0, DType.u8, DType.i16, 0, DType.i32, 0, 0, 0, DType.i64])  # by their bytes


class Fingerprints:
    """One hash for each key, of all the blocks that have it. Their addresses do not count."""

    def __init__(self, device: Device, blocks: Blocks, widths: Ints, keys: Ints, key_count: int) -> None:
        """`blocks` count elements of these widths, and have addresses in their one space."""
        self._device, self._keys, self._key_count = device, keys, key_count
        bytes_apart = np.concatenate([blocks.strides, np.ones((len(blocks), 1, 1), np.int64)], axis=2)
        blocks = merge_axes(Blocks(np.column_stack([blocks.shape, widths]), blocks.offset, bytes_apart))
        # A hash costs the same for any width, so runs are read in the widest words that they can be cut into.
        shape, strides = blocks.shape.copy(), blocks.strides.copy()
        word = np.where(strides[:, 0, -1] == 1, np.gcd(shape[:, -1], 8), 1)
        shape[:, -1] //= word
        strides[:, 0, -1] *= word
        words = Blocks(shape, blocks.offset, strides)
        numbered = words.with_space(bounds_of(words.sizes)[:-1], dense_strides(shape))
        self._reads = Copies.of(numbered, _WORD_TYPES[word], _WORD_TYPES[word])

    @staticmethod
    def in_buffers(
        device: Device, memory: Memory, blocks: Blocks, buffers: Ints, keys: Ints, key_count: int
    ) -> "Fingerprints":
        """Of blocks that count the elements of buffers."""
        widths = SIZES[memory.dtypes[buffers]]
        rows, blocks = memory.resolve(blocks, 0, buffers, widths)
        return Fingerprints(device, blocks, widths[rows], keys[rows], key_count)

    def take(self) -> Hashes:
        hashes = np.zeros(self._key_count, np.uint64)
        np.add.at(hashes, self._keys, self._device.engine.checksums(self._reads))
        return hashes
