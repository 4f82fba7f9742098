"""Reads the slots in which DTensors keep their shards, in one native call and without touching the shards."""

from itertools import compress
from typing import Any

import numpy as np

from affinec.cluster.torch_private import keeps_shard_in_slot, local_tensor
from affinec.engines.host.driver import WORD, Record
from affinec.engines.host.engine import native_function
from affinec.engines.host.jit import Code, Cpu
from affinec.geometry.columns import ints
from affinec.runtime.tensor_structs import words_at


def _gather_kernel(cpu: Cpu) -> Code:
    """`gather(addresses, count, words)` reads the word at each address."""
    code = Code(cpu, 3)
    addresses, count, words = code.arguments
    for number in code.range(0, count):
        (words + number * WORD).store(Record(addresses)[number].load())
    return code


class ShardSlots:
    """Tells whether DTensors still hold the same shards. The caller keeps both alive."""

    def __init__(self, values: list[Any], tensors: list[Any]) -> None:
        """Each value is its tensor, or wraps it."""
        value_addresses, tensor_addresses = (ints(list(map(id, each))) for each in (values, tensors))
        wrapped = value_addresses != tensor_addresses
        wrappers = list(compress(values, wrapped.tolist()))
        examples = dict(zip(map(type, wrappers), wrappers, strict=True))
        words = {kind: _shard_word(example) for kind, example in examples.items()}
        self._shards, self._slots = tensor_addresses[wrapped], None
        if None not in words.values():
            self._slots = value_addresses[wrapped] + WORD * ints(list(map(words.get, map(type, wrappers))))

    def are_same(self) -> bool:
        """False also if a wrapper keeps its shard in no slot."""
        if self._slots is None:
            return False
        now = np.empty_like(self._shards)
        native_function(_gather_kernel, holds_gil=True)(self._slots.ctypes.data, len(now), now.ctypes.data)
        return np.array_equal(now, self._shards)


def _shard_word(wrapper: Any) -> int | None:
    """The word of the Python object that is the slot of its shard."""
    if not keeps_shard_in_slot(type(wrapper)):
        return None
    words, shard = words_at(id(wrapper), 0, type(wrapper).__basicsize__ // WORD), id(local_tensor(wrapper))
    return words.index(shard) if words.count(shard) == 1 else None
