"""The store of a group that has a secret.

torch's TCPStore lets whoever reaches its port list, read and change every key: the invitations to transfers with their
tokens, and the addresses of gloo and NCCL. This one serves only the connections that `Doorman` lets in.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import struct
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from affinec.cluster.doorman import Doorman, knock, read_exactly
from affinec.errors import TransferError

_LENGTH = struct.Struct("<I")

_made: list[PrivateStore] = []
"""torch calls a store's Python methods for as long as any communicator has it, but does not keep the object alive."""


def _send(connection: socket.socket, value: Any) -> None:
    data = json.dumps(value).encode()
    connection.sendall(_LENGTH.pack(len(data)) + data)


def _receive(connection: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(read_exactly(connection, _LENGTH.size))
    return json.loads(read_exactly(connection, length))


def _text(value: str | bytes) -> str:
    """Bytes as JSON can carry them."""
    return (value.encode() if isinstance(value, str) else value).decode("latin-1")


class _KeyServer:
    """The keys, on process 0, with a thread for each member's connection."""

    def __init__(self, listener: socket.socket, secret: bytes) -> None:
        self._values: dict[str, str] = {}
        self._changed = threading.Condition()
        self._connections: set[socket.socket] = set()
        self._addresses: set[str] = set()
        self._doorman = Doorman(listener, secret, self._admit)

    def _admit(self, connection: socket.socket) -> None:
        self._connections.add(connection)
        threading.Thread(target=self._serve, args=(connection,), name="affinec-store", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.answer(["addresses", [connection.getpeername()[0].removeprefix("::ffff:")]])
            while True:
                _send(connection, self.answer(_receive(connection)))
        self._connections.discard(connection)

    def answer(self, request: list[Any]) -> Any:
        with self._changed:
            match request:
                case ["wait", keys, seconds]:
                    found = self._changed.wait_for(lambda: all(key in self._values for key in keys), seconds)
                    return [self._values[key] for key in keys] if found else None
                case ["set", key, value]:
                    return self._set(key, value)
                case ["add", key, amount]:
                    return self._set(key, str(int(self._values.get(key, 0)) + amount))
                case ["compare_set", key, expected, value]:
                    known = self._values.get(key)
                    return self._set(key, value) if (known or "") == expected else expected if known is None else known
                case ["delete", key]:
                    return self._values.pop(key, None) is not None
                case ["keys"]:
                    return list(self._values)
                case ["addresses", more]:
                    self._addresses.update(more)
                    return sorted(self._addresses)
        raise ConnectionError("an unknown request")

    def _set(self, key: str, value: str) -> str:
        self._values[key] = value
        self._changed.notify_all()
        return value

    def close(self) -> None:
        self._doorman.close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class PrivateStore(dist.Store):
    """Any thread may use it: each call takes a connection that is idle, or opens one. Process 0 has the `listener`."""

    def __init__(self, host: str, port: int, secret: bytes, seconds: float, listener: socket.socket | None) -> None:
        super().__init__()
        self.host, self._port, self.secret, self.seconds = host, port, secret, seconds
        self._server = _KeyServer(listener, secret) if listener else None
        self._idle = [] if listener else [self._connect(seconds, first=True)]
        self._owner, self._closed = os.getpid(), False
        _made.append(self)

    def _connect(self, seconds: float, first: bool = False) -> socket.socket:
        """The `first` connection waits for process 0 to listen."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                with contextlib.ExitStack() as on_failure:
                    connection = socket.create_connection((self.host, self._port), timeout=min(seconds, 3))
                    on_failure.enter_context(connection)
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    connection.settimeout(max(deadline - time.monotonic(), 0.1))
                    knock(connection, self.secret)
                    on_failure.pop_all()
                    return connection
            except OSError as error:
                if time.monotonic() + 0.1 > deadline or (isinstance(error, ConnectionRefusedError) and not first):
                    raise
                time.sleep(0.05)

    def _ask(self, *request: Any, waiting: float = 0) -> Any:
        if self._closed:
            raise dist.DistStoreError("the group is closed")
        if self._server:
            return self._server.answer(list(request))
        connection = None
        try:
            with contextlib.suppress(IndexError):
                connection = self._idle.pop()
            connection = connection or self._connect(self.seconds)
            connection.settimeout(self.seconds + waiting)
            _send(connection, request)
            answer = _receive(connection)
        except (OSError, TransferError) as error:
            if connection:
                connection.close()
            raise dist.DistStoreError(f"the store on process 0 does not answer: {error}") from None
        self._idle.append(connection)
        return answer

    def _values(self, keys: Sequence[str], timeout: timedelta | None) -> list[str]:
        seconds = timeout.total_seconds() if timeout else self.seconds
        values = self._ask("wait", list(keys), seconds, waiting=seconds)
        if values is None:
            raise dist.DistStoreError(f"the keys {list(keys)} were not set within {seconds:g} s")
        return values

    def addresses(self, own: Sequence[str] = ()) -> list[str]:
        """The network addresses of all members so far: as process 0 sees them, and those that they called their own."""
        return self._ask("addresses", list(own))

    def close(self) -> None:
        """A forked child must leave its parent's connections alone."""
        if not self._closed and os.getpid() == self._owner:
            self._closed = True
            server, self._server = self._server, None
            if server:
                server.close()
            while self._idle:
                self._idle.pop().close()

    # What torch calls

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, _text(value))

    def get(self, key: str) -> bytes:
        return self._values([key], None)[0].encode("latin-1")

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._values(keys, timeout)

    def check(self, keys: list[str]) -> bool:
        return self._ask("wait", list(keys), 0) is not None

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return self._ask("compare_set", key, _text(expected_value), _text(desired_value)).encode("latin-1")

    def delete_key(self, key: str) -> bool:
        return self._ask("delete", key)

    def list_keys(self) -> list[str]:
        return self._ask("keys")

    def num_keys(self) -> int:
        return len(self.list_keys())

    def clone(self) -> PrivateStore:
        return self

    # torch's C++ looks for these under its own names.
    deleteKey, getNumKeys = delete_key, num_keys
