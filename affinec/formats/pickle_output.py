"""Writes a pickle that names torch's classes. Python's pickler would import them, so this writes the opcodes itself."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple


class Global(NamedTuple):
    """A class, a function or a constant of a module."""

    module: str
    name: str


class Constructed(NamedTuple):
    """The result of a call."""

    function: Global | Constructed
    arguments: tuple[Any, ...]
    state: Any = None  # that it is then given


class Instance(NamedTuple):
    """An object that is made bare and then given its state. It can be the key of a `Pairs`."""

    kind: Global
    state: Any


class Pairs(NamedTuple):
    """A dict whose keys cannot be hashed here."""

    items: list[tuple[Any, Any]]


class Persistent(NamedTuple):
    """A reference to something outside the pickle."""

    key: Any


class Shared(NamedTuple):
    """One of the `shared` values of `write_pickle`, each of which is made only once."""

    number: int


def write_pickle(value: Any, shared: Sequence[Any] = ()) -> bytes:
    first = (_opcodes(each) + pickle.LONG_BINPUT + struct.pack("<I", n) + pickle.POP for n, each in enumerate(shared))
    return pickle.PROTO + b"\2" + b"".join(first) + _opcodes(value) + pickle.STOP


def _opcodes(value: Any) -> bytes:
    match value:
        case Global(module, name):
            return pickle.GLOBAL + f"{module}\n{name}\n".encode()
        case Constructed(function, arguments, state):
            call = _opcodes(function) + _opcodes(arguments) + pickle.REDUCE
            return call if state is None else call + _opcodes(state) + pickle.BUILD
        case Shared(number):
            return pickle.LONG_BINGET + struct.pack("<I", number)
        case Instance(kind, state):
            return _opcodes(kind) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + _opcodes(state) + pickle.BUILD
        case Persistent(key):
            return _opcodes(key) + pickle.BINPERSID
        case Pairs(items):
            body = b"".join(_opcodes(key) + _opcodes(item) for key, item in items)
            return pickle.EMPTY_DICT + pickle.MARK + body + pickle.SETITEMS
        case dict():
            return _opcodes(Pairs(list(value.items())))
        case tuple():
            return pickle.MARK + b"".join(map(_opcodes, value)) + pickle.TUPLE
        case list():
            return pickle.EMPTY_LIST + pickle.MARK + b"".join(map(_opcodes, value)) + pickle.APPENDS
        case str():
            return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    return pickle.dumps(value, 2)[2:-1]  # None, a bool or a number, without PROTO and STOP
