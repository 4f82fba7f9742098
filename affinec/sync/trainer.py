"""The functions that the first trainer calls on every trainer, itself included."""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from affinec.cluster.calls import Functions
from affinec.cluster.group import open_private_store
from affinec.cluster.private_store import PrivateStore
from affinec.errors import AffinecError, TransferError
from affinec.sync.buffers import Buffers
from affinec.sync.clients import Client
from affinec.sync.group import Runs, SyncGroup, unpack_delivery
from affinec.sync.instalments import Instalment
from affinec.sync.protocol import Request, refusal_in
from affinec.sync.settings import SyncSettings


def _pass_on(client: Client, request: Request) -> None:
    if request["do"] == "join":
        client.check()
    (client.update if request["do"] == "update" else client.send)(request)


def _without_secret(text: str, request: Request) -> str:
    """An engine's error may repeat what it was sent."""
    return text.replace(request["ticket"]["secret"], "[hidden]") if "ticket" in request else text


class Trainer:
    """It is also the party of each of its groups."""

    side = "source"

    def __init__(self, process: int, settings: SyncSettings) -> None:
        self._process, self._settings = process, settings
        self.clients: dict[str, Client | None] = {}  # by the server's name
        self.source: Buffers = {}  # as it was read for the call under way
        self.runs: Runs = []  # of that call
        self.own_error: BaseException | None = None  # that it has met in that call, with its traceback
        self.store: PrivateStore | None = None
        self._groups: dict[str, SyncGroup] = {}
        self._in_call = defaultdict[str, threading.Lock](threading.Lock)  # by the server's name
        self._closed = False

    def functions(self) -> Functions:
        return {each.__name__: each for each in (self.reach_store, self.ask, self.open, self.run, self.close)}

    def reach_store(self, address: str, secret: str) -> None:
        self._close_groups()
        self.store = open_private_store(address, secret, self._settings.timeout, serves=not self._process)

    def ask(self, server: str, request: Request) -> None:
        """Passes a request on to its own client of the server."""
        if not (client := self.clients[server]):
            return
        try:
            with self._in_call[server]:
                if client.runs_with_its_user:  # asked under the lock, since its loop runs during a call of ours
                    return _pass_on(client, request)
            _pass_on(client, request)
        except AffinecError:
            raise
        except Exception as error:
            text = _without_secret(f"{type(error).__name__}: {error}", request)
            raise refusal_in(text, server) or TransferError(text.partition("\n")[0]) from None

    def open(self, name: str, size: int, packed: Any) -> list[str]:
        """Returns the transports of the group."""
        assert self.store
        group = self._groups[name] = SyncGroup(self.store, name, self._process, size, self._settings.timeout)
        if self._closed:
            group.close()
        group.open(unpack_delivery(packed), self, self._settings.options)
        return [transport for transfer in group.transfers.values() for transport in transfer.transports]

    def run(self, name: str, options: Mapping[str, Any]) -> None:
        try:
            self.runs += self._groups[name].run(options)
        except TransferError as error:
            self.own_error = self.own_error or error.__cause__
            raise

    def close(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def _close_groups(self) -> None:
        for name in list(self._groups):
            self.close(name)
        if self.store:
            self.store.close()

    def shutdown(self) -> None:
        self._closed = True
        self._close_groups()
        self.source = {}  # which may be the copy that `start` has made

    def begin(self) -> None:
        """The source was read before any server was paused."""

    def buffers(self, instalment: Instalment) -> Buffers:
        if not instalment.sources:
            return self.source
        return {new: self.source[old] for new, old in instalment.sources.items() if old in self.source}

    def arrived(self, instalment: Instalment) -> None:
        """Nothing arrives."""
