"""Tells whether a dict still has the same items, without touching their objects.

Any loop in Python touches each key and value to count a reference, and with many tensors those are not in the cache.
It copies nothing, and is here because it is native code that both the runtime and the readers of live models need.
"""

import ctypes
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import numpy as np

from affinec.engines.host.driver import WORD
from affinec.engines.host.engine import native_function
from affinec.engines.host.jit import Code, Cpu
from affinec.geometry.columns import Ints

_READING_METHODS = ("__getitem__", "get", "__iter__", "items", "keys", "values")


def _items_kernel(cpu: Cpu) -> Code:
    """`list_items(dict, count, items)` writes the addresses of each key and value. It stops where the dict ends."""
    code = Code(cpu, 3)
    mapping, count, items = code.arguments
    next_item = code.i64(ctypes.cast(ctypes.pythonapi.PyDict_Next, ctypes.c_void_p).value or 0)
    position = code.scratch(WORD)
    position.store(code.i64(0))
    for item in code.range(items, items + count * (2 * WORD), 2 * WORD):
        code.call(next_item, mapping, position, item, item + WORD)
    return code


def _item_addresses(mapping: Mapping[str, Any]) -> Ints | None:
    """None unless the mapping gives just what it stores as a dict."""
    kind = type(mapping)
    base = OrderedDict if issubclass(kind, OrderedDict) else dict
    if not issubclass(kind, dict) or any(getattr(kind, name) is not getattr(base, name) for name in _READING_METHODS):
        return None
    items = np.zeros((len(mapping), 2), np.int64)
    native_function(_items_kernel, holds_gil=True)(id(mapping), len(items), items.ctypes.data)
    return items


class DictWatch:
    """It compares addresses, which Python may use again. So the caller must keep alive the values that matter to it."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        self._items = _item_addresses(mapping)
        self._keys = None if self._items is None else list(mapping)

    def is_same(self, mapping: Mapping[str, Any]) -> bool:
        """Whether it is certain that this mapping has the very keys and values that the first one had."""
        now = None if self._items is None else _item_addresses(mapping)
        return now is not None and self._items is not None and np.array_equal(now, self._items)
