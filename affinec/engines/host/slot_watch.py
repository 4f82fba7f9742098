"""Tells whether an attribute of many objects still has the same values, in one native call. See also `dict_watch`."""

import ctypes
from types import MemberDescriptorType
from typing import Any

import numpy as np

from affinec.engines.host.driver import WORD, Record
from affinec.engines.host.engine import native_function
from affinec.engines.host.jit import Code, Cpu
from affinec.geometry.columns import ints


def words_at(address: int, first: int, count: int = 1) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address + first * WORD))


def _gather_kernel(cpu: Cpu) -> Code:
    """`gather(addresses, count, words)` reads the word at each address."""
    code = Code(cpu, 3)
    addresses, count, words = code.arguments
    for number in code.range(0, count):
        (words + number * WORD).store(Record(addresses)[number].load())
    return code


def _slot_word(example: object, attribute: str) -> int | None:
    """The word of the Python object that holds the attribute. None unless that is one of its class's `__slots__`."""
    if not isinstance(getattr(type(example), attribute, None), MemberDescriptorType):
        return None
    words, value = words_at(id(example), 0, type(example).__basicsize__ // WORD), id(getattr(example, attribute))
    return words.index(value) if words.count(value) == 1 else None


class SlotWatch:
    def __init__(self, objects: list[Any], attribute: str, values: list[Any]) -> None:
        """`values` are the attribute's, now. Both lists are kept, or their addresses could be used again."""
        self.objects, self.values = objects, values
        examples = dict(zip(map(type, objects), objects, strict=True))
        words = {kind: _slot_word(example, attribute) for kind, example in examples.items()}
        self._value_addresses, self._slots = ints(list(map(id, values))), None
        if None not in words.values():
            self._slots = ints(list(map(id, objects))) + WORD * ints(list(map(words.get, map(type, objects))))

    def is_same(self) -> bool:
        """Whether that is certain, which it never is if some object has the attribute in no slot."""
        if not self.objects or self._slots is None:
            return not self.objects
        now = np.empty_like(self._value_addresses)
        native_function(_gather_kernel, holds_gil=True)(self._slots.ctypes.data, len(now), now.ctypes.data)
        return np.array_equal(now, self._value_addresses)
