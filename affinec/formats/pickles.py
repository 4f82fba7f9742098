"""Reads a pickle as plain data. It neither imports nor calls anything that the pickle names."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
import reprlib
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import numpy as np

from affinec.errors import FormatError
from affinec.formats.inputs import counts
from affinec.ir.layout import Shape

MAX_PICKLE_BYTES = 1 << 30

MAX_DEPTH, MAX_NESTED_ITEMS = 64, 1 << 16
"""For tuples within tuples. Python hashes those by recursion with no guard, and a shared one each time it meets it."""

MAX_ARGUMENTS = 256
"""Each call copies its arguments, so a short pickle could else copy one long tuple until the memory is full."""

_RECENT_OBJECTS, _MAX_REPEATED_BYTES = 16, 1 << 17

_MOST_MISSES = 1024
"""After so many objects of a class in a row that repeat none, no more are compared."""

_DATA_MODULES = (
    *("argparse", "collections", "copyreg", "datetime", "decimal", "enum", "fractions", "functools", "logging"),
    *("pathlib", "random", "re", "signal", "types", "typing", "uuid", "_codecs"),
)
_DATA_NAMES = (
    *("BytesIO", "bool", "bytearray", "bytes", "complex", "dict", "float", "frozenset", "getattr", "int", "list"),
    *("long", "object", "range", "set", "slice", "str", "tuple", "unicode", "xrange"),
)


class StandIn:
    """Stands in for an object. It keeps what the real class or function would have been given."""

    __slots__ = ("arguments", "state")
    kind: ClassVar[str]  # the name of that class or function, without its module
    arguments: tuple[Any, ...]
    state: Any

    def __new__(cls, *arguments: Any, **_: Any) -> StandIn:
        if len(arguments) > MAX_ARGUMENTS:
            raise pickle.UnpicklingError(f"it makes an object of over {MAX_ARGUMENTS} arguments")
        stand_in = object.__new__(cls)
        stand_in.arguments, stand_in.state = arguments, None
        return stand_in

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> StandIn:
        """As of a `functools.partial`."""
        return type(self)(*arguments)

    def __setitem__(self, key: Any, value: Any) -> None:
        """Items of a dict's subclass, which no reader needs."""

    def extend(self, values: Any) -> None:
        """Likewise for a list's."""

    append = extend


class _OrderedItems(dict[Any, Any]):
    """Stands in for an OrderedDict. The attributes of a state dict are dropped, so none can hide a method."""

    def __init__(self, pairs: list[Any] | None = None, /) -> None:
        """Python 2 gave the items as a list. That is emptied, so that no pickle can have it copied again and again."""
        if pairs is not None:
            self.update(pairs)
            del pairs[:]

    def __setstate__(self, state: Any) -> None:
        pass


@functools.lru_cache(maxsize=256)
def _stand_in(name: str) -> type:
    return type("StandIn", (StandIn,), {"kind": name, "__slots__": ()})


def _measuring(load: Callable[[Any], None]) -> Callable[[Any], None]:
    def load_and_measure(reader: _Unpickler) -> None:
        load(reader)
        reader.measure(reader.stack[-1])

    return load_and_measure


_OPCODES: dict[int, Callable[[Any], None]] = pickle._Unpickler.dispatch

_RecentObjects = dict[bytes, list[Any]]
"""By the bytes of an object: all that they put in the memo, of which that object is the first."""


class _Unpickler(pickle._Unpickler):
    """The one written in Python. The one in C allocates whatever a damaged length or memo index asks for."""

    dispatch: ClassVar[dict[int, Callable[[Any], None]]] = dict(_OPCODES)
    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]
    read: Callable[[int], bytes]

    def __init__(self, stream: io.BytesIO, references: list[Any]) -> None:
        super().__init__(stream, encoding="utf-8")
        self._stream, self._data, self._references = stream, stream.getvalue(), references
        self._recent: dict[type, _RecentObjects] = defaultdict(dict)
        self._misses: dict[type, int] = defaultdict(int)
        # Of each object that awaits its state: its class's `_recent`, where its bytes start, and its place in the memo.
        self._unbuilt: list[tuple[_RecentObjects, int, int]] = []
        self._nested: dict[int, tuple[int, int, object]] = {}  # by id: depth, items, and the value to keep the id taken

    def load(self) -> Any:
        """The base class's loop spends most of its time on frames, which only say how much may be read ahead."""
        self.read, self.readline, self.readinto = self._stream.read, self._stream.readline, self._stream.readinto
        self.stack, self.metastack, self.proto = [], [], 0
        self.append = self.stack.append
        read, memo, dispatch, uint32 = self.read, self.memo, self.dispatch, struct.Struct("<I").unpack
        while True:
            # The first four are half of a checkpoint's metadata.
            if (code := read(1)[0]) == 0x94:  # MEMOIZE
                memo[len(memo)] = self.stack[-1]
            elif code == 0x6A:  # LONG_BINGET
                self.stack.append(memo[uint32(read(4))[0]])
            elif code == 0x68:  # BINGET
                self.stack.append(memo[read(1)[0]])
            elif code == 0x4B:  # BININT1
                self.stack.append(read(1)[0])
            elif code == 0x2E:  # STOP
                return self.stack.pop()
            else:
                dispatch[code](self)

    def load_newobj(self) -> None:
        """An object whose bytes are those of a recent one of its class is that one, and is not read again.

        Like tensors of a distributed checkpoint have the same description, of their chunks and all. So a reader must
        not change a `StandIn`, nor take two that are one object for a tie.
        """
        kind, arguments = self.stack[-2], self.stack[-1]
        # Earlier protocols number what they remember.
        if self.proto < 4 or arguments != () or self._misses[kind] > _MOST_MISSES:
            return _OPCODES[pickle.NEWOBJ[0]](self)
        start, recent = self._stream.tell(), self._recent[kind]
        if self._data.startswith(tuple(recent), start):
            text = next(text for text in recent if self._data.startswith(text, start))
            self.stack[-2:], self._misses[kind] = recent[text][:1], 0
            self.memo.update(enumerate(recent[text], len(self.memo)))
            self._stream.seek(start + len(text))
            return
        _OPCODES[pickle.NEWOBJ[0]](self)
        self._misses[kind] += 1
        self._unbuilt.append((recent, start, len(self.memo)))

    def load_build(self) -> None:
        _OPCODES[pickle.BUILD[0]](self)
        if self._unbuilt and self.memo.get(self._unbuilt[-1][2]) is self.stack[-1]:
            recent, start, first = self._unbuilt.pop()
            if (stop := self._stream.tell()) - start <= _MAX_REPEATED_BYTES:
                recent[self._data[start:stop]] = list(map(self.memo.__getitem__, range(first, len(self.memo))))
            if len(recent) > _RECENT_OBJECTS:
                del recent[next(iter(recent))]

    def load_frame(self) -> None:
        self.read(8)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return _OrderedItems
        # A stand-in would be harmless here too, but a checkpoint that names `os.system` should not pass in silence.
        package = module.partition(".")[0].replace("__builtin__", "builtins").replace("copy_reg", "copyreg")
        is_data = package in _DATA_MODULES or (package in ("builtins", "io", "_io") and name in _DATA_NAMES)
        if package in sys.stdlib_module_names and not is_data:
            raise pickle.UnpicklingError(f"it would call `{module}.{name}`, which no checkpoint needs")
        return _stand_in(name)

    def get_extension(self, code: int) -> None:
        """The base class would take a real class from a cache that all unpicklers share."""
        raise pickle.UnpicklingError("it names a class by an extension code")

    def persistent_load(self, key: Any) -> Any:
        self._references.append(key)
        return key

    def load_bytearray(self) -> None:
        self.stack.append(self.read(min(int.from_bytes(self.read(8), "little"), MAX_PICKLE_BYTES)))

    def measure(self, value: Any) -> None:
        depth, items = 1, len(value)
        for item in value:
            if type(item) in (tuple, frozenset):
                inner = self._nested.get(id(item)) or (1, len(item))
                depth, items = max(depth, 1 + inner[0]), items + inner[1]
        if depth > 1:
            if depth > MAX_DEPTH or items > MAX_NESTED_ITEMS:
                raise pickle.UnpicklingError(f"its tuples nest over {MAX_DEPTH} deep, or {MAX_NESTED_ITEMS} items")
            self._nested[id(value)] = depth, items, value


_Unpickler.dispatch[pickle.NEWOBJ[0]] = _Unpickler.load_newobj
_Unpickler.dispatch[pickle.BUILD[0]] = _Unpickler.load_build
_Unpickler.dispatch[pickle.FRAME[0]] = _Unpickler.load_frame
_Unpickler.dispatch[pickle.BYTEARRAY8[0]] = _Unpickler.load_bytearray
for _code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3 + pickle.FROZENSET:
    _Unpickler.dispatch[_code] = _measuring(_Unpickler.dispatch[_code])


def read_pickle(data: bytes | bytearray | io.BytesIO, references: list[Any] | None = None) -> Any:
    """The pickled value, with a `StandIn` for each object. A fault is a `ValueError`.

    What it refers to outside itself, such as a storage, appears as its key, and is also added to `references`.
    """
    stream = data if isinstance(data, io.BytesIO) else io.BytesIO(data)
    try:
        return _Unpickler(stream, [] if references is None else references).load()
    except (KeyError, IndexError, EOFError, struct.error):
        raise ValueError("its pickle is damaged or cut short") from None
    except pickle.UnpicklingError as fault:
        raise ValueError(f"{fault!s:.200}") from None
    except Exception as fault:  # a damaged pickle raises nearly anything
        raise ValueError(f"its pickle is damaged ({type(fault).__name__}: {fault!s:.200})") from None


@contextmanager
def reading(what: object, writer: str) -> Iterator[None]:
    """Reports pickled data of an unexpected form, so that a reader may take the expected one for granted."""
    try:
        yield
    except (ValueError, struct.error) as fault:
        raise FormatError(f"cannot read {what}: {fault}") from None
    except (AttributeError, LookupError, TypeError, ArithmeticError):
        raise FormatError(f"cannot read {what}: it is not what {writer} writes") from None


def shape_of(value: Any) -> Shape:
    """A `torch.Size`, a tuple or a list."""
    return counts(value.arguments[0] if isinstance(value, StandIn) else value)


def text_of(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{reprlib.repr(value)} is not a name")
    value.encode()  # a pickle may hold half a surrogate pair, which no other file can
    return value


def attributes(value: StandIn | Any) -> dict[str, Any]:
    """Those of an object, from the state that it was given. With `__slots__`, that is a pair of dicts."""
    states = value if isinstance(value, tuple) else (value,)
    return {name: item for state in states if state is not None for name, item in state.items()}


def plain_data(value: Any, resolve: Callable[[StandIn], Any] = lambda each: each) -> Any:
    """A copy that has only numbers, text, None, lists, tuples and dicts, or else a `ValueError`.

    `resolve` may make a number of an object.
    """
    counter = itertools.count()

    def copied(each: Any, depth: int) -> Any:
        if depth > MAX_DEPTH or next(counter) > MAX_NESTED_ITEMS:
            raise ValueError(f"it nests over {MAX_DEPTH} deep, or has over {MAX_NESTED_ITEMS} items")
        each = resolve(_held_by(each)) if isinstance(each, StandIn) else each
        if isinstance(each, dict):
            return {copied(key, depth + 1): copied(item, depth + 1) for key, item in each.items()}
        if type(each) in (list, tuple):
            return type(each)(copied(item, depth + 1) for item in each)
        if not isinstance(each, str | int | float | None):
            raise ValueError(f"it has a {getattr(each, 'kind', type(each).__name__)}")
        return text_of(each) if isinstance(each, str) else each

    return copied(value, 0)


def _held_by(value: StandIn) -> Any:
    """Schedulers keep a `Counter`, and NumPy's numbers if they compute with it. Any other object stays."""
    match value.kind, value.arguments:
        case "Counter", (dict() as items,):
            return items
        case "scalar", (StandIn(arguments=("f8" | "f4" | "i8" | "i4" as code, *_)), data):
            data = data.arguments[0].encode("latin1") if isinstance(data, StandIn) else data  # bytes, in protocol 2
            return np.frombuffer(data, code).item()
    return value
