"""Where a process listens, and what strangers can do there."""

import contextlib
import os
import socket
import time

import psutil
import pytest
import torch.distributed as dist

import affinec
from affinec.cluster import host
from tests.launch import launch
from tests.ports import free_port
from tests.runtime.test_jobs import free_address
from tests.support import buffers_at, compiled, halves


def listening():
    return {tuple(each.laddr) for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}


@pytest.mark.parametrize(
    ("name", "address"), [("localhost", "127.0.0.1"), ("127.0.0.2", "127.0.0.2"), ("[::1]", "::1")]
)
def test_connect_listens_only_at_the_address_that_it_was_given(name, address):
    try:
        host.listen(address).close()
    except OSError:
        pytest.skip(f"this machine has no address {address}")
    before, port = listening(), free_port()
    group = affinec.connect(f"{name}:{port}", process=0, size=1, timeout=20)
    opened = listening() - before
    assert group.size() == 1 and {ip for ip, at in opened if at == port} == {address}
    assert all(host.is_loopback(ip) for ip, _ in opened)


def control_listeners(address):
    """The processes pose as two hosts, so that process 0 has to listen on the network."""
    me, listen, seen = dist.get_rank(), host.listen, []
    host.host_identity = lambda: f"host {me}"
    program, samples = compiled(halves())
    source, target, faults = buffers_at(program, samples, me)
    group = None
    if address:
        del os.environ["GLOO_SOCKET_IFNAME"]
        group = affinec.connect(address, me, 2, timeout=60)

    def spy(*arguments):
        listener = listen(*arguments)
        seen.append(listener.getsockname()[0])
        return listener

    host.listen = spy
    affinec.execute_transfers(program, source, target, group, timeout=60)
    return seen, faults()


def test_the_control_listener_keeps_to_the_interface_or_the_address_that_was_given():
    assert launch(control_listeners, 2, None) == [(["127.0.0.1"], []), ([], [])]
    address = free_address().replace("127.0.0.1", "127.0.0.3")
    assert launch(control_listeners, 2, address) == [(["127.0.0.3"], []), ([], [])]


def probe_the_ports_of_a_transfer():
    program, samples = compiled(halves())
    source, target, faults = buffers_at(program, samples, dist.get_rank())
    before = listening()
    with host.listen("127.0.0.1") as own_server, affinec.prepare(program, source, target, transport="gloo") as transfer:
        ports, descriptors = listening() - before - {own_server.getsockname()}, psutil.Process().num_fds()
        for address in [*ports] * 30:
            with contextlib.suppress(OSError):
                socket.create_connection(address, timeout=0.01).close()
        time.sleep(0.2)
        leaked = psutil.Process().num_fds() - descriptors
        socket.create_connection(own_server.getsockname(), timeout=5).close()
        transfer.run()
    return len(ports), leaked, faults()


def test_probes_of_a_gloo_port_leak_nothing():
    assert launch(probe_the_ports_of_a_transfer, 2) == [(2, 0, [])] * 2
