"""Ports for the servers that tests start."""

import contextlib
import random
import socket

_BELOW_EPHEMERAL = range(20000, 32768)
"""Linux gives higher ones to any new socket, so one of those may be taken before its server has started."""


def free_port():
    for port in random.SystemRandom().sample(_BELOW_EPHEMERAL, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free on 127.0.0.1")
