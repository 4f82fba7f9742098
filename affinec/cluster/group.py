"""Groups: a process's place in one, and joining separately launched jobs in a new one."""

import contextlib
import errno
import ipaddress
import re
import socket
import time
import weakref
from datetime import timedelta

import torch.distributed as dist

from affinec.cluster import host
from affinec.cluster.control import checked_timeout, first_line, name_processes
from affinec.cluster.doorman import GREETING
from affinec.cluster.gloo import open_gloo
from affinec.cluster.private_store import PrivateStore
from affinec.cluster.rendezvous import LISTEN_KEY
from affinec.cluster.torch_private import group_around
from affinec.errors import AffinecError, TransferError
from affinec.ir.budget import whole_number
from affinec.ir.layout import MAX_PROCESSES

_LOCALHOST = re.compile(r"(ip6-)?localhost[46]?(\.localdomain[46]?)?|.+\.localhost", re.IGNORECASE)


def membership(group: dist.ProcessGroup | None) -> tuple[dist.ProcessGroup | None, int, int]:
    """The group, this process's number in it, and its size. With no group at all, the process is alone."""
    group = dist.group.WORLD if group is None else group
    if group is None:
        return None, 0, 1
    if not isinstance(group, dist.ProcessGroup):
        raise TransferError("this process is not a member of the group that it was given")
    return group, group.rank(), group.size()


def _split(address: str) -> tuple[str, int]:
    name, _, port = str(address).removeprefix("tcp://").rpartition(":")
    if not name or not port.isdecimal() or not 0 < int(port) < 65536:
        raise AffinecError(f"{address!r} is not an address such as `trainer-0:29600`")
    return name.strip("[]"), int(port)


def _secret_bytes(secret: str | bytes | None) -> bytes | None:
    if secret is not None and not (isinstance(secret, str | bytes) and secret):
        raise AffinecError("the secret must be a string that is not empty, such as `secrets.token_hex(32)` makes")
    return secret.encode() if isinstance(secret, str) else secret


def _serve_store(name: str, port: int, timeout: float, secret: bytes | None) -> dist.Store:
    listener = _listener(name, port)
    own = listener.getsockname()[0]
    store: dist.Store
    if secret:
        store = PrivateStore(name, port, secret, timeout, listener)
    else:
        wait, descriptor = timedelta(seconds=timeout), listener.detach()
        store = dist.TCPStore(
            name, port, is_master=True, timeout=wait, wait_for_workers=False, master_listen_fd=descriptor
        )
    store.set(LISTEN_KEY, "" if ipaddress.ip_address(own).is_unspecified else own)
    return store


def _reach_store(name: str, port: int, timeout: float, secret: bytes | None) -> dist.Store:
    if secret:
        return PrivateStore(name, port, secret, timeout, None)
    deadline = time.monotonic() + timeout
    while True:  # torch would try for longer than it is told to, and log each try
        try:
            with socket.create_connection((name, port), timeout=min(timeout, 3)) as probe:
                # torch's store hangs up in silence, and one that asks for a secret speaks first.
                probe.shutdown(socket.SHUT_WR)
                with contextlib.suppress(OSError):
                    if probe.recv(len(GREETING)) == GREETING:
                        raise TransferError("it asks for a secret", help="give all processes the same `secret`")
            return dist.TCPStore(name, port, timeout=timedelta(seconds=timeout))
        except OSError:
            if time.monotonic() + 0.1 > deadline:
                raise
            time.sleep(0.05)


def open_private_store(address: str, secret: str, timeout: float, serves: bool) -> PrivateStore:
    """A store for groups that come and go. One process `serves` it at `address`, and the others must find it there."""
    name, port = _split(address)
    try:
        store = (_serve_store if serves else _reach_store)(name, port, timeout, secret.encode())
    except (RuntimeError, OSError) as error:
        raise TransferError(f"cannot {'listen at' if serves else 'reach'} {address}: {first_line(error)}") from None
    assert isinstance(store, PrivateStore)
    store.addresses(sorted(host.own_addresses()))
    return store


def group_in(store: dist.Store, name: str, process: int, size: int) -> dist.ProcessGroup:
    """A group for transfers, which need only its store. It has no collectives, and making it waits for nobody."""
    return dist.ProcessGroup(dist.PrefixStore(name, store), process, size)


def _listener(name: str, port: int) -> socket.socket:
    """Listens at the address that was given, or at the one that a host's name stands for.

    Some say nothing of where other hosts arrive, and get all interfaces: a host's name that resolves to loopback here,
    as Debian sets it up, or to several addresses; and an address that is not this machine's own, as behind NAT.
    """
    address, *others = sorted({str(found[4][0]) for found in socket.getaddrinfo(name, port)})  # 127.0.0.1 before ::1
    if _LOCALHOST.fullmatch(name) or host.is_loopback(name) or not (others or host.is_loopback(address)):
        try:
            return host.listen(address, port)
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:
                raise
    return host.listen("", port)


def _join(store: dist.Store, address: str, process: int, size: int, deadline: float, notice: float) -> None:
    """Returns when all have joined. The others give up `notice` seconds before process 0 closes the store."""
    if not process:
        store.set("size", str(size))
    agreed = int(store.get("size"))
    if agreed != size:
        raise TransferError(f"process {process} expects a group of {size}, and process 0 one of {agreed}")
    if store.add(f"joined/{process}", 1) > 1:
        raise TransferError(f"another process has already joined {address} as process {process}")
    missing = list(range(size))
    while not store.check([f"joined/{peer}" for peer in missing]):
        missing = [peer for peer in missing if not store.check([f"joined/{peer}"])]
        if missing and time.monotonic() > deadline - notice:
            time.sleep(0 if process else notice)
            raise TransferError(f"{name_processes(missing)} did not join {address} in time", processes=missing)
        time.sleep(0.02)


def connect(
    address: str, process: int, size: int, timeout: float = 300, *, secret: str | bytes | None = None
) -> dist.ProcessGroup:
    """A group of `size` processes, apart from any default group. Process 0 listens at `address`, which is "host:port".

    With a `secret`, only processes that have the same one can join. Without one, whoever can reach the address can.
    Nothing is encrypted.
    """
    size = whole_number(size, "size", 1, MAX_PROCESSES)
    process, timeout = whole_number(process, "process", 0, size - 1), checked_timeout(timeout)
    (name, port), secret = _split(address), _secret_bytes(secret)
    deadline, failure = time.monotonic() + timeout, f"process {process} cannot join process 0 at {address}"
    try:
        store = (_reach_store if process else _serve_store)(name, port, timeout, secret)
    except TransferError as error:
        raise TransferError(f"{failure}: {error.message}", help=error.help) from None
    except (RuntimeError, OSError) as error:
        raise TransferError(f"{failure}: {first_line(error)}") from None
    with contextlib.ExitStack() as closing:
        try:
            if isinstance(store, PrivateStore):
                closing.callback(store.close)
                store.addresses(sorted(host.own_addresses()))
            own = host.address_towards(name) or name
            if not host.is_loopback(own):  # where process 0's host knows its name as loopback, it needs a better one
                store.set("outward", str(socket.getaddrinfo(name, port)[0][4][0]))
            _join(store, address, process, size, deadline, min(timeout / 10, 1))
            if host.is_loopback(own) and store.check(["outward"]):
                own = host.address_towards(store.get("outward").decode()) or own
            group = group_around(open_gloo(dist.PrefixStore("gloo", store), process, size, own, timeout), store)
        except (RuntimeError, OSError) as error:
            raise TransferError(f"{failure}: {first_line(error)}") from None
        weakref.finalize(group, closing.pop_all().close)
    return group
