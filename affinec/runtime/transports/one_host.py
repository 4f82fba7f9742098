"""Links within one host: the sender maps the receiver's arena, and packs straight into it.

Each link has a Unix socket. It hands over the arena, and then carries the tokens: one byte each, or for a full slot its
length, where lengths vary. The kernel orders those bytes after the writes before them on every CPU, a process that
waits for one sleeps, and a process that dies hangs up.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from affinec.cluster import host
from affinec.cluster.control import Control
from affinec.cluster.threads import in_thread
from affinec.errors import TransferError
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.transports.base import Setup
from affinec.runtime.transports.peer_arena import PeerArenaTransport
from affinec.schedule.expand.process import RECEIVE, SEND

_PROCESS = _LENGTH = struct.Struct("<q")
_OFFER = struct.Struct("<q64s")  # how many slots start out free, and the handle's bytes. Each slot's offset follows


class ArenaHandle(NamedTuple):
    """What another process needs to map an arena."""

    data: bytes = b""  # at most 64
    descriptors: Sequence[int] = ()  # at most one


class _TokenSocket:
    """Either end of a link. `_tokens` are the bytes that have come and are not yet used."""

    def __init__(self, peer: int, connection: socket.socket, setup: Setup) -> None:
        self.peer, self.socket = peer, connection
        self._control: Control = setup.control
        self._lengths_vary = setup.lengths is not None
        self._tokens = b""
        self._ended = False

    def read(self) -> None:
        try:
            data = self.socket.recv(4096)
        except OSError:
            data = b""
        self._tokens += data
        if not data:
            self._ended = True
            self._control.unwatch(self.socket.fileno())

    def _take(self, size: int) -> bytes:
        if len(self._tokens) < size:
            self._control.wait(lambda: len(self._tokens) >= size or self._ended)
            if len(self._tokens) < size:
                self._control.suspect([self.peer], f"process {self.peer} died or closed the transfer")
        token, self._tokens = self._tokens[:size], self._tokens[size:]
        return token

    def _give(self, token: bytes) -> None:
        try:
            self.socket.sendall(token)
        except OSError:
            self._control.suspect([self.peer], f"process {self.peer} died or closed the transfer")

    def give_free(self) -> None:
        self._give(b".")

    def take_free(self) -> None:
        self._take(1)

    def give_full(self, message: int, length: int | None) -> None:
        self._give(b"." if length is None else _LENGTH.pack(length))

    def take_full(self, step: int) -> int:
        return int.from_bytes(self._take(_LENGTH.size if self._lengths_vary else 1), "little")


def _receive(connection: socket.socket, nbytes: int) -> bytes:
    data = b""
    while len(data) < nbytes:
        if not (more := connection.recv(nbytes - len(data))):
            raise ConnectionError("a peer hung up")
        data += more
    return data


class OneHostTransport(PeerArenaTransport):
    """A back end has the three methods that come first. They raise `TransferError` where the host will not have it."""

    one_host = packs_into_receiver = True

    def make_arena(self) -> tuple[int, Ints, ArenaHandle]:
        """Returns its address, the offset of each message in it, and its handle."""
        raise NotImplementedError

    def map_arena(self, handle: ArenaHandle) -> int:
        """Returns the address of a peer's arena in this process."""
        raise NotImplementedError

    def release(self, outbound: list[socket.socket], inbound: list[socket.socket]) -> None:
        """Lets go of all arenas, and closes the sockets to the receivers and those from the senders."""
        raise NotImplementedError

    def __init__(self, setup: Setup, links: Bools) -> None:
        super().__init__(setup, links)
        self._outbound: list[socket.socket] = []
        self._inbound: list[socket.socket] = []
        self._fault: str | None = None

    def open(self) -> dict[int, str]:
        """A host on which some process cannot make or map an arena gives all its links back."""
        self.addresses, ends = np.zeros(len(self.steps.step), np.int64), []
        with contextlib.ExitStack() as stack:
            listener = None
            if self.carried(RECEIVE).any():
                name = self._name_of(self.control.process)
                listener = stack.enter_context(socket.create_server(name, family=socket.AF_UNIX, backlog=4096))
                with self.control.busy():
                    self._make_own_arena()
            faults = self._give_back()
            if self.control.process in self.processes:
                ends = self.control.call(lambda: self._connect(listener), "share memory on its host")
        faults = self._give_back() | faults
        if self.control.process not in self.processes:
            self.close()
            return faults
        for end in ends:
            end.socket.settimeout(None)
            self.control.watch(end.socket.fileno(), end.read)
        return faults

    def _make_own_arena(self) -> None:
        try:
            address, self._offsets, self._handle = self.make_arena()
        except TransferError as error:
            self._fault = error.message
        else:
            self.addresses += address + self._offsets

    def _give_back(self) -> dict[int, str]:
        faults, hosts = self.control.agree(self._fault), self.setup.processes.host
        self.links = self.links & ~np.isin(hosts[self.setup.mine.schedule.links.sender], hosts[list(faults)])
        return faults

    def _name_of(self, process: int) -> str:
        return f"\0affinec-{self.setup.nonce}-{type(self).__name__}-{process}"

    def _connect(self, listener: socket.socket | None) -> list[_TokenSocket]:
        """Every process calls its receivers before it answers its senders, so none waits for another's answer.

        An answer may be too long for its socket, so another thread gives those while this one reads its own.
        """
        sent = self.messages_by_peer(SEND)
        outbound = [self._call(peer) for peer in sent]
        answering = in_thread(lambda: self._answer_senders(listener) if listener else [], "arena")
        for link in outbound:
            self._take_offer(link, sent[link.peer])
        return outbound + answering.result()

    def _call(self, peer: int) -> _TokenSocket:
        self._outbound.append(connection := socket.socket(socket.AF_UNIX))
        connection.connect(self._name_of(peer))
        connection.settimeout(self.control.timeout)
        if not host.same_user(connection):
            raise PermissionError(f"the socket of process {peer} belongs to another user")
        connection.sendall(_PROCESS.pack(self.control.process))
        return _TokenSocket(peer, connection, self.setup)

    def _answer_senders(self, listener: socket.socket) -> list[_TokenSocket]:
        """Answers in the order of their numbers, as they read theirs, so that long answers never wait in a circle."""
        received, callers = self.messages_by_peer(RECEIVE), dict[int, _TokenSocket]()
        listener.settimeout(self.control.timeout)
        while callers.keys() != received.keys():
            while not host.same_user(connection := listener.accept()[0]):
                connection.close()
            self._inbound.append(connection)
            connection.settimeout(self.control.timeout)
            (peer,) = _PROCESS.unpack(_receive(connection, _PROCESS.size))
            callers[peer] = _TokenSocket(peer, connection, self.setup)
        for peer, messages in received.items():
            offer = _OFFER.pack(self.free_at_start(messages), self._handle.data)
            socket.send_fds(callers[peer].socket, [offer], self._handle.descriptors)
            callers[peer].socket.sendall(self._offsets[messages].astype("<i8").tobytes())
            self.add_inbound(callers[peer], messages)
        return list(callers.values())

    def _take_offer(self, link: _TokenSocket, messages: Ints) -> None:
        offer, descriptors, _, _ = socket.recv_fds(link.socket, _OFFER.size, 1)
        try:
            free, data = _OFFER.unpack(offer + _receive(link.socket, _OFFER.size - len(offer)))
            offsets = np.frombuffer(_receive(link.socket, 8 * len(messages)), "<i8")
            self.addresses[messages] = self.map_arena(ArenaHandle(data, descriptors)) + offsets
            self.add_outbound(link, messages, free)
        except TransferError as error:
            self._fault = f"it cannot map the arena of process {link.peer}: {error.message}"
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def close(self) -> None:
        outbound, inbound, self._outbound, self._inbound = self._outbound, self._inbound, [], []
        self.release(outbound, inbound)
        super().close()
