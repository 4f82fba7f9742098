"""Facts about the machine that this process runs on."""

import contextlib
import fcntl
import ipaddress
import math
import os
import re
import secrets
import socket
import struct
import sys
from pathlib import Path

_SIOCGIFADDR = 0x8915


def host_identity() -> str:
    """Equal for processes of one user that can reach each other's abstract Unix sockets; else unique."""
    with contextlib.suppress(OSError):
        if sys.platform == "linux":
            boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}/{os.geteuid()}"
    return secrets.token_hex(16)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    """The bytes that this process could still take, before its machine or its container runs out."""

    def figure(path: str, name: str) -> int:
        return int(re.findall(rf"^{name}:? +(\d+)", Path(path).read_text(), re.MULTILINE)[0])

    available = figure("/proc/meminfo", "MemAvailable") << 10
    with contextlib.suppress(OSError, ValueError):  # there is no container, or its limit is "max"
        limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in ("memory.max", "memory.current"))
        available = min(available, limit - used + figure("/sys/fs/cgroup/memory.stat", "inactive_file"))
    return available


def address_towards(host: str) -> str | None:
    """This machine's address on the route to `host`. No packet is sent."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return probe.getsockname()[0]
    return None


def gloo_interfaces() -> list[str]:
    """The network interfaces that the user has told torch's gloo to use."""
    return [name for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",") if name]


def interface_address(name: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket() as probe:
        return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()[:15]))[20:24])
    with contextlib.suppress(OSError):  # it has no IPv4 address
        for digits, _, _, scope, _, interface in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if (interface, scope) == (name, "00"):
                return str(ipaddress.IPv6Address(int(digits, 16)))
    return None


def own_addresses() -> set[str]:
    """Every address that a connection from this machine may come from, as far as Linux tells."""
    found = {interface_address(name) or "127.0.0.1" for _, name in socket.if_nameindex()}
    with contextlib.suppress(OSError):
        found.update(re.findall(r"([\d.]+)\s+/32 host LOCAL", Path("/proc/net/fib_trie").read_text()))
    with contextlib.suppress(OSError):
        lines = Path("/proc/net/if_inet6").read_text().splitlines()
        found.update(str(ipaddress.IPv6Address(int(line.split()[0], 16))) for line in lines)
    return found


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def listen(address: str, port: int = 0) -> socket.socket:
    """A TCP socket that listens at a numeric address, or on all interfaces for ""."""
    both = address in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, dualstack_ipv6=both, backlog=4096)


def same_user(connection: socket.socket) -> bool:
    """Whether the other end of a Unix socket belongs to this user."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()
