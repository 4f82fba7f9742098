"""Connects the processes of a new transfer to process 0, through the group's store and none of its connections.

Process 0 listens on a Unix socket, and puts an invitation in the store: where to connect, and a token to say there. It
listens on the network only once a process of another host asks for that. When all have come, it deletes the keys.
"""

from __future__ import annotations

import contextlib
import json
import math
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from affinec.cluster import host
from affinec.cluster.channel import Channel, frame
from affinec.cluster.control import HELLO, Control, name_processes
from affinec.cluster.torch_private import store_host
from affinec.errors import TransferError

PROTOCOL = 3
"""Processes run together only if this agrees. Raise it once for each release that changes what they say to each other:
the frames and notes of the control connection, a transport's handshake, tags or tokens, or the checksum's hash. A
tuning constant that shapes messages must be agreed in `prepare` instead, as shared memory agrees on its fragments.

The invitation, the HELLO and the frame that announces a failure keep their form for ever, so that any two releases
can refuse each other in words. Protocol 1 states no number."""

LISTEN_KEY = "affinec/listen"
"""In the store of a group that `connect` made: the one address at which process 0 listens."""

_MISMATCH_AFTER = 1.5
"""An invitation for another program may be meant for another thread of this process, or the processes may have been
given different programs. The main thread waits this many seconds for a better one. Then it answers the invitation, so
that all report the mismatch. Any other thread is likely one of several, and waits half the timeout."""

_MOST_STRANGERS = 128
"""How many more connections than the group has processes may wait to say the token. Then the oldest is closed."""

_LONGEST_HELLO = 4096

_preparing: set[tuple[str, str]] = set()
_preparing_lock = threading.Lock()


class Meeting(NamedTuple):
    nonce: str  # names this transfer's sockets and keys
    address: str  # at which the others reach this process


def _peek(store: dist.Store, key: str) -> str:
    """A key's value, or "". Unlike `get`, it does not wait for a key that is missing or has just been withdrawn."""
    return store.compare_set(key, "?", "?").decode().strip("?")


@contextlib.contextmanager
def _alone(scope: str, digest: str) -> Iterator[None]:
    with _preparing_lock:
        if (scope, digest) in _preparing:
            raise TransferError(
                "two threads prepare the same program at once, and the peers could not tell them apart",
                help="give each `prepare` a `tag` of its own, the same on all processes",
            )
        _preparing.add((scope, digest))
    try:
        yield
    finally:
        _preparing.discard((scope, digest))


def meet(control: Control, group: dist.ProcessGroup, tag: str, digest: str) -> Meeting:
    """Returns when this process is connected; on process 0, when all are."""
    store, scope = dist.PrefixStore(f"affinec/{tag}", group.get_group_store()), f"{id(group)}/{tag}"
    with _alone(scope, digest), contextlib.ExitStack() as cleanup:
        if not control.process:
            return _Invitation(control, group, store, digest, cleanup).gather()
        main = threading.current_thread() is threading.main_thread()
        mismatch_after, stop = min(_MISMATCH_AFTER if main else math.inf, control.timeout / 2), threading.Event()
        cleanup.callback(stop.set)
        found = control.call(
            lambda: _find(store, scope, digest, mismatch_after, stop), "reach process 0 through the group's store", [0]
        )
        connection, invitation = found
        channel = Channel(connection)
        theirs = invitation.get("protocol", 1)
        hello = [invitation["token"], control.process, control.size]
        channel.send(frame(HELLO, [*hello, PROTOCOL] if theirs > 1 else hello))
        control.adopt(0, channel)
        if theirs == 1:
            # Process 0 checks nothing, so this one refuses: once all have come, so that all of them hear it.
            control.call(lambda: _wait_until_withdrawn(store, invitation, stop), "reach the group's store")
            _refuse_protocol(control, {0: theirs})
        return Meeting(invitation["nonce"], "" if connection.family == socket.AF_UNIX else connection.getsockname()[0])


def _refuse_protocol(control: Control, protocols: dict[int, int]) -> None:
    """`protocols` has those of the processes that differ from this one."""
    if protocols:
        others = sorted(protocols)
        control.fail(
            others,
            f"another release of affinec runs on {name_processes(others)}: it has protocol {protocols[others[0]]}, "
            f"and process {control.process} has protocol {PROTOCOL}. Install the same release for all processes",
        )


def _wait_until_withdrawn(store: dist.Store, invitation: dict[str, Any], stop: threading.Event) -> None:
    while invitation["nonce"] in _peek(store, invitation["digest"]) and not stop.wait(0.02):
        pass


def _find(
    store: dist.Store, scope: str, digest: str, mismatch_after: float, stop: threading.Event
) -> tuple[socket.socket, dict[str, Any]]:
    """Waits for an invitation that can be answered. One left by a process that died cannot."""
    pause, first_seen = 0.001, ("", 0.0)
    while not stop.is_set():
        invitation = json.loads(_peek(store, digest) or "null")
        other = None if invitation else json.loads(_peek(store, "any") or "null")
        if other and (scope, other["digest"]) not in _preparing:
            first_seen = first_seen if first_seen[0] == other["nonce"] else (other["nonce"], time.monotonic())
            invitation = other if time.monotonic() - first_seen[1] > mismatch_after else None
        connection = invitation and _connect(store, invitation)
        if connection:
            return connection, invitation
        stop.wait(pause)
        pause = min(pause * 1.5, 0.05)
    raise TimeoutError


def _connect(store: dist.Store, invitation: dict[str, Any]) -> socket.socket | None:
    if invitation["host"] == host.host_identity():
        connection = socket.socket(socket.AF_UNIX)
        if not connection.connect_ex(f"\0affinec-{invitation['nonce']}") and host.same_user(connection):
            return connection
        connection.close()
    elif not invitation["port"]:
        store.set("remote", invitation["nonce"])
    else:
        for address in filter(None, dict.fromkeys([*invitation["addresses"], store_host(store), invitation["name"]])):
            with contextlib.suppress(OSError):
                return socket.create_connection((address, invitation["port"]), timeout=3)
    return None


class _Invitation:
    """Process 0's side."""

    def __init__(
        self, control: Control, group: dist.ProcessGroup, store: dist.Store, digest: str, cleanup: contextlib.ExitStack
    ) -> None:
        self._group_store = group.get_group_store()
        self._control, self._store, self._cleanup = control, store, cleanup
        self._keys = (digest, "any")
        self._text: dict[str, Any] = {
            "protocol": PROTOCOL,
            "nonce": secrets.token_hex(12),
            "token": secrets.token_hex(16),
            "digest": digest,
            "host": host.host_identity(),
            "port": 0,
        }
        self._address = ""
        self._unproven: dict[Channel, Callable[[], None]] = {}  # with what dismisses each, oldest first
        self._other_protocols: dict[int, int] = {}

    def gather(self) -> Meeting:
        control, store = self._control, self._store
        if sys.platform == "linux":
            self._listen(socket.create_server(f"\0affinec-{self._text['nonce']}", family=socket.AF_UNIX, backlog=4096))
        self._cleanup.callback(lambda: [dismiss() for dismiss in list(self._unproven.values())])
        self._publish()
        while len(control.channels) < control.size - 1:
            until = time.monotonic() + 0.02
            control.wait(lambda: len(control.channels) == control.size - 1 or time.monotonic() > until, 0.02)  # noqa: B023
            if len(control.channels) < control.size - 1 and not self._text["port"] and self._asked():
                self._open_to_network()
        control.call(lambda: [store.delete_key(key) for key in (*self._keys, "remote")], "reach the group's store")
        _refuse_protocol(control, self._other_protocols)
        return Meeting(self._text["nonce"], self._address)

    def _asked(self) -> bool:
        asker = self._control.call(lambda: _peek(self._store, "remote"), "reach the group's store")
        return asker == self._text["nonce"]

    def _publish(self) -> None:
        def publish() -> None:
            for key in self._keys:
                self._store.set(key, json.dumps(self._text))

        self._control.call(publish, "reach the group's store")

    def _open_to_network(self) -> None:
        """Listens on the interface that the user gave gloo, else where `connect` listens, else on all interfaces."""
        interfaces = host.gloo_interfaces()
        if interfaces:
            address = host.interface_address(interfaces[0])
            if address is None:
                raise TransferError(f"the interface `{interfaces[0]}` in GLOO_SOCKET_IFNAME has no address")
        else:
            address = self._control.call(lambda: _peek(self._group_store, LISTEN_KEY), "reach the group's store")
        listener = host.listen(address)
        self._listen(listener)
        route = host.address_towards(store_host(self._store) or socket.gethostname())
        outward = [address or (route if route and not host.is_loopback(route) else "")]
        self._text |= {"port": listener.getsockname()[1], "addresses": outward, "name": socket.gethostname()}
        self._publish()

    def _listen(self, listener: socket.socket) -> None:
        self._cleanup.enter_context(listener)
        self._cleanup.callback(self._control.unwatch, listener.fileno())
        self._control.watch(listener.fileno(), lambda: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            control, channel = self._control, Channel(listener.accept()[0])
        except ConnectionError:  # the caller has gone already
            return
        descriptor, greeting = channel.socket.fileno(), (HELLO, self._text["token"])

        def dismiss() -> None:
            del self._unproven[channel]
            control.unwatch(descriptor)
            channel.close()

        def greet() -> None:
            frames = channel.receive()
            match frames:
                case [(kind, [token, int(peer), size, *stated]), *rest] if (kind, token) == greeting:
                    if size != control.size or peer in control.channels or not 0 < peer < size:
                        raise TransferError(
                            f"process {peer} came twice, or from a group of another size", processes=[peer]
                        )
                    if channel.socket.family != socket.AF_UNIX:
                        self._address = channel.socket.getsockname()[0].removeprefix("::ffff:")
                    if stated != [PROTOCOL]:
                        self._other_protocols[peer] = stated[0] if stated else 1
                    del self._unproven[channel]
                    control.adopt(peer, channel, rest)
                case _ if frames or channel.ended or channel.unread > _LONGEST_HELLO:
                    dismiss()

        if len(self._unproven) >= control.size + _MOST_STRANGERS:
            next(iter(self._unproven.values()))()
        self._unproven[channel] = dismiss
        control.watch(descriptor, greet)
