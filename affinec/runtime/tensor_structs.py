"""Reads torch's C++ structs in native code, since asking torch takes longer than copying a small tensor.

    the tensor's Python object  ->  TensorImpl  ->  StorageImpl: the address and the size of the memory
                                    shape, strides, dtype, device and flags
                                                ->  VersionCounter: how often it was written

Torch does not promise this layout. So it is tried on sample tensors first, and if it does not fit, torch is asked after
all. The native code never writes to a struct. It holds the GIL, which keeps the Python objects as they are.
"""

import ctypes
import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeGuard

import numpy as np
import torch

from affinec.cluster.torch_private import local_shards, struct_address, write_count
from affinec.engines.host.driver import WORD, Record
from affinec.engines.host.engine import native_function
from affinec.engines.host.jit import I8, I32, I64, Code, Cpu, Value
from affinec.engines.host.rows import LINE
from affinec.engines.host.slot_watch import words_at
from affinec.geometry.columns import Bools, Ints, ints

# The words of each struct, as in torch's python_variable.h, TensorImpl.h and StorageImpl.h.
_CLASS, _IMPL = 1, 2  # of the Python object
_STORAGE, _COUNTER = 2, 5  # of TensorImpl
_FORM_STARTS = (7, 8)  # of TensorImpl, depending on torch's version
_FORM_WORDS = 15  # the number of axes, five sizes, five strides, the offset, the elements, dtype and device, and flags
_MOST_AXES = 5  # the sizes and strides of more are kept elsewhere
_MEMORY, _MEMORY_WORDS = 2, 5  # of StorageImpl: the address, two words on who owns it, the device and the size
_COUNT = 2  # of VersionCounter

# The words of a row, which is what the last look saw of one tensor. Its two addresses are only for prefetching.
_SEEN_CLASS, _SEEN_IMPL, _SEEN_STORAGE, _SEEN_FORM = range(4)
_SEEN_MEMORY = _SEEN_FORM + _FORM_WORDS
_ROW_WORDS = _SEEN_MEMORY + _MEMORY_WORDS

_TENSORS_AHEAD = 8
_IMPL_LINES = 4  # the cache lines that a TensorImpl may touch


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it has a tensor's structs. `isinstance` would also pass a proxy."""
    return issubclass(type(value), torch.Tensor)


def has_counter(value: object) -> bool:
    """A DTensor has a version counter beside that of its shard. A ShardedTensor has none."""
    return is_tensor(value) and local_shards(value) is None


class Objects:
    """Values, and their addresses for native code. An array of objects would hide them from the garbage collector."""

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)
        self.addresses = np.fromiter(map(id, self.values), np.int64, len(self.values))


def _look_kernel(cpu: Cpu) -> Code:
    """`look(objects, rows, count, form_start, changed)` brings the rows up to date, and flags those that differed."""
    code = Code(cpu, 5)
    objects, rows, count, form_start, changed = code.arguments
    for number in code.range(0, count):
        coming = (number + _TENSORS_AHEAD).at_most(count - 1)
        _prefetch(Record(objects)[coming], Record(rows + coming * (_ROW_WORDS * WORD)))
        value = Record(Record(objects)[number])
        row = Record(rows + number * (_ROW_WORDS * WORD))
        flag = changed + number
        with code.when(value[_CLASS].differs(row[_SEEN_CLASS])):  # it may be no tensor at all
            _set(flag)
        with code.when(value[_CLASS].equals(row[_SEEN_CLASS])):
            _look_at_impl(Record(value[_IMPL]), form_start, row, flag)
    return code


def _prefetch(value: Value, row: Record) -> None:
    (value + _IMPL * WORD).prefetch()
    for line in range(_IMPL_LINES):
        (row[_SEEN_IMPL] + line * LINE).prefetch()
    for word in (_MEMORY, _MEMORY + _MEMORY_WORDS - 1):
        (row[_SEEN_STORAGE] + word * WORD).prefetch()


def _look_at_impl(impl: Record, form_start: Value, row: Record, flag: Value) -> None:
    code, storage = flag.code, impl[_STORAGE]
    (row.address + _SEEN_IMPL * WORD).store(impl.address)
    (row.address + _SEEN_STORAGE * WORD).store(storage)
    with code.when((impl[form_start] > _MOST_AXES) | storage.equals(0)):
        _set(flag)
    _update(row.address + _SEEN_FORM * WORD, impl.address + form_start * WORD, _FORM_WORDS, flag)
    with code.when(storage.differs(0)):
        _update(row.address + _SEEN_MEMORY * WORD, storage + _MEMORY * WORD, _MEMORY_WORDS, flag)


def _update(seen: Value, now: Value, words: int, flag: Value) -> None:
    with flag.code.when(now.load(I64, words).differs(seen.load(I64, words)).as_bits().differs(0)):
        seen.store(now.load(I64, words))
        _set(flag)


def _set(flag: Value) -> None:
    flag.store(flag.code.constant(I8, [1]))


def _counts_kernel(cpu: Cpu) -> Code:
    """`read(tensors, count, counts)` leaves out a tensor that has no counter."""
    code = Code(cpu, 3)
    tensors, count, counts = code.arguments
    for number in code.range(0, count):
        counter = Record(Record(Record(tensors)[number])[_IMPL])[_COUNTER]
        with code.when(counter.differs(0)):
            (counts + number * WORD).store((counter + _COUNT * WORD).load(I32).to("zext", I64))
    return code


class ChangeFlags:
    """Flags the tensors that may differ from the last look, in class, form or memory. It may flag others too.

    A flag stays until it is cleared. Where torch's structs cannot be read, each look flags all.
    """

    def __init__(self, tensors: Objects, form_start: int | None) -> None:
        self._form_start, self._flags = form_start, np.zeros(len(tensors.values), dtype=bool)
        self._rows = np.zeros((len(tensors.values), _ROW_WORDS), np.int64)
        self._classes = list(map(type, tensors.values))  # or a class's address could be used again
        self._rows[:, _SEEN_CLASS] = list(map(id, self._classes))
        self.look(tensors)
        self._flags[:] = False

    def look(self, now: Objects) -> Bools:
        """`now` is whatever stands in the tensors' places."""
        assert now.addresses.shape == self._flags.shape
        if self._form_start is None:
            self._flags[:] = True
        else:
            arguments = now.addresses.ctypes.data, self._rows.ctypes.data, len(now.values), self._form_start
            native_function(_look_kernel, holds_gil=True)(*arguments, self._flags.ctypes.data)
        return self._flags

    def clear(self, number: int, tensor: torch.Tensor) -> None:
        """Accepts the tensor that the last look saw in this place."""
        if self._classes[number] is not type(tensor):  # then that look read nothing, and the next must flag it again
            self._classes[number], self._rows[number] = type(tensor), 0
            self._rows[number, _SEEN_CLASS] = id(type(tensor))
        self._flags[number] = False


def write_counts(tensors: Objects) -> Ints:
    """How often autograd has seen each tensor, or a view of it, written. It is 0 for one made in inference mode."""
    if not structs_fit():
        return ints(list(map(write_count, tensors.values)))
    counts = np.zeros_like(tensors.addresses)
    native_function(_counts_kernel, holds_gil=True)(tensors.addresses.ctypes.data, len(counts), counts.ctypes.data)
    return counts


def structs_fit() -> bool:
    """Whether this torch's structs are as this module expects."""
    return find_form_start() is not None


@cache
def find_form_start() -> int | None:
    """The word of TensorImpl at which the form starts. None if the structs do not fit."""
    with torch.inference_mode(False):
        sample = torch.zeros(2, 3, 4, 5, 6, device="cpu")
        if not _pointers_fit(sample):
            return None
        form = [sample.dim(), *sample.shape, *sample.stride(), sample.storage_offset(), math.prod(sample.shape)]
        starts = (start for start in _FORM_STARTS if words_at(struct_address(sample), start, len(form)) == form)
        return next(filter(_flags_every_change, starts), None)


def _pointers_fit(sample: torch.Tensor) -> bool:
    """No word is followed before it is known to be the pointer."""
    impl, storage = struct_address(sample), struct_address(sample.untyped_storage())
    if words_at(id(sample), _CLASS, 2) != [id(type(sample)), impl] or words_at(impl, _STORAGE) != [storage]:
        return False
    address, *_, nbytes = words_at(storage, _MEMORY, _MEMORY_WORDS)
    relatives = sample, sample.detach(), sample.data  # all share the storage, and only the first two the counter
    counter, shared, other = (words_at(struct_address(each), _COUNTER)[0] for each in relatives)
    if (address, nbytes) != (sample.data_ptr(), sample.nbytes) or counter != shared or counter == other:
        return False
    sample.add_(1).add_(1).add_(1)
    return ctypes.c_uint32.from_address(counter + _COUNT * WORD).value == write_count(sample)


def _flags_every_change(start: int) -> bool:
    """For the words of the form whose values torch does not tell: they hold the dtype and the flags."""
    sample = torch.zeros(4, dtype=torch.complex64, device="cpu")
    views: list[Callable[[torch.Tensor], torch.Tensor]] = [torch.Tensor.conj, lambda each: each.view(torch.int64)]
    return all(ChangeFlags(Objects([sample]), start).look(Objects([view(sample)]))[0] for view in views)
