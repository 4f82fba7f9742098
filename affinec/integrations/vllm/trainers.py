"""The trainers among themselves. Only process 0 talks to the servers, and it tells the others what came of it."""

import contextlib
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from affinec import errors
from affinec.cluster import host
from affinec.cluster.agreement import all_or_none, connected
from affinec.cluster.control import first_line
from affinec.cluster.group import membership
from affinec.cluster.threads import in_thread
from affinec.cluster.torch_private import store_host
from affinec.errors import AffinecError, TransferError
from affinec.integrations.vllm.servers import Server

Fault = list[str]
"""An error as it travels: the name of its class, its message and its help."""


def as_fault(error: BaseException) -> Fault:
    if isinstance(error, AffinecError):
        return [type(error).__name__, error.message, error.help]
    return [TransferError.__name__, f"{type(error).__name__}: {first_line(error)}", ""]


def as_error(fault: Fault) -> AffinecError:
    kind, message, help = fault
    return getattr(errors, kind, TransferError)(message, help=help)


def call_each(servers: Sequence[Server], call: Callable[[Server], Any]) -> dict[str, Future[Any]]:
    """Starts the call on all servers at once. The result is by name."""
    return {server.name: in_thread(partial(call, server), "http") for server in servers}


class Trainers:
    def __init__(self, group: Any, timeout: float, tag: str) -> None:
        self._resources = contextlib.ExitStack()
        self.control = self._resources.enter_context(connected(group, timeout, "vllm trainers", tag))
        self.process, self.size = self.control.process, self.control.size
        self._group = membership(group)[0]
        self._on_one_host = self.control.reduce(host.host_identity(), lambda hosts: len(set(hosts)) == 1)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """For work of this process alone. If it fails on any process, all raise."""
        self.control.begin()
        with all_or_none(self.control):
            yield

    def decide(self, decision: Callable[[list[Any]], Any], note: Any = None) -> Any:
        """Process 0 decides from the notes of all, taking as long as it needs, and all get the result."""
        self.control.begin()
        return self.control.reduce(note, decision)

    def ask(self, servers: Sequence[Server], call: Callable[[Server], Any]) -> tuple[dict[str, Any], dict[str, Fault]]:
        """The results of the servers that answer, and the faults of the others, by name."""

        def ask_all(_: object) -> Any:
            calls = call_each(servers, call)
            faults = {name: as_fault(error) for name, future in calls.items() if (error := future.exception())}
            return {name: future.result() for name, future in calls.items() if name not in faults}, faults

        results, faults = self.decide(ask_all)
        return results, faults

    def meeting_address(self, wanted: str | None, servers: Sequence[Server]) -> str:
        """On process 0: where it will listen for a new group. `wanted` is a host, with a port or without."""
        name, colon, port = (wanted or "").rpartition(":")
        if colon and port.isdecimal():
            return f"{name}:{port}"
        with host.listen("127.0.0.1") as probe:
            return f"{wanted or self._own_address(servers)}:{probe.getsockname()[1]}"

    def _own_address(self, servers: Sequence[Server]) -> str:
        """Loopback if all are on this host, else the address on the route to those that are not."""
        others = [server.host for server in servers]
        if self._group and not self._on_one_host:
            others.append(store_host(self._group.get_group_store()) or "")
        for other in others:
            own = host.address_towards(other) if other else None
            if own and not host.is_loopback(own):
                return f"[{own}]" if ":" in own else own
        return "127.0.0.1" if self._on_one_host and all(others) else socket.gethostname()

    def close(self) -> None:
        self._resources.close()
