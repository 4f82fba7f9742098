"""A group with a secret: its members work as ever, and nobody else gets in. All of it stays on loopback."""

import contextlib
import gc
import socket
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import affinec
from affinec.cluster import gloo, host, rendezvous, torch_private
from affinec.cluster.doorman import GREETING
from affinec.cluster.threads import in_thread
from tests.launch import launch
from tests.runtime.test_jobs import free_address
from tests.support import buffers_at, compiled, halves

SECRET = "correct horse battery staple"


def joining(address, process, size=2, timeout=20, **options):
    return in_thread(lambda: affinec.connect(address, process, size, timeout, **options), "test")


def caller(address):
    name, port = address.split(":")
    for _ in range(200):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection((name, int(port)), timeout=5)
        time.sleep(0.02)
    raise TimeoutError


def all_that_comes(connection):
    data = b""
    with connection, contextlib.suppress(ConnectionResetError):
        while more := connection.recv(4096):
            data += more
    return data


def test_only_processes_with_the_secret_join():
    address = free_address()
    first = joining(address, 0, secret=SECRET)
    with pytest.raises(affinec.TransferError, match="it has another secret"):
        affinec.connect(address, 1, 2, 20, secret="a guess")
    with pytest.raises(affinec.TransferError, match="it asks for a secret"):
        affinec.connect(address, 1, 2, 20)

    # Nonsense is answered with the greeting, a challenge and a refusal, and silence holds few descriptors.
    (talker := caller(address)).sendall(b"x" * 64)
    answer = all_that_comes(talker)
    assert answer.startswith(GREETING) and answer[len(GREETING) + 32 :] == bytes(32)
    before = psutil.Process().num_fds()
    with contextlib.ExitStack() as silent:
        for _ in range(300):
            silent.enter_context(caller(address)).recv(100)
        assert psutil.Process().num_fds() - before <= 300 + 128
        assert not first.done()
        groups = [affinec.connect(address, 1, 2, 20, secret=SECRET), first.result()]
    assert [group.rank() for group in groups] == [1, 0]


def test_a_secret_is_not_dropped_in_silence():
    address = free_address()
    group = affinec.connect(address, 0, 1)
    with pytest.raises(affinec.TransferError, match="it does not ask for a secret"):
        affinec.connect(address, 1, 2, 0.5, secret=SECRET)
    with pytest.raises(affinec.AffinecError, match="not empty"):
        affinec.connect(address, 0, group.size(), secret="")


def test_the_port_is_free_once_the_group_has_gone_or_has_failed_to_form():
    address = free_address()
    with pytest.raises(affinec.TransferError, match="process 1 did not join"):
        affinec.connect(address, 0, 2, 0.2, secret=SECRET)
    for _ in range(2):
        assert affinec.connect(address, 0, 1, secret=SECRET).size() == 1
        gc.collect()


def test_gloo_lets_in_only_the_members_hosts():
    def gets_through(source, destination):
        with host.listen(destination) as listener, contextlib.suppress(TimeoutError):
            gloo._filter([listener.fileno()], gloo._only_from(["::2", "127.0.0.5", "127.0.0.6", "::1"]))
            socket.create_connection(listener.getsockname()[:2], 0.2, (source, 0)).close()
            return True
        return False

    assert [gets_through(f"127.0.0.{n}", "127.0.0.1") for n in (4, 5, 6)] == [False, True, True]
    if "::1" in host.own_addresses():
        assert gets_through("::1", "::1")


def test_a_gloo_connection_that_a_member_did_not_make_is_refused():
    """Rank 1 knows where gloo listens, but not the key in the store."""
    store = dist.HashStore()

    def connect(rank):
        device = torch_private.gloo_device({"hostname": "127.0.0.1"})
        communicator = torch_private.new_gloo(store, rank, 2, [device], 20)
        with pytest.raises(RuntimeError, match="was not made by a member"):
            gloo._prove_members(communicator, dist.HashStore() if rank else store, 1)
        return communicator

    both = [in_thread(lambda: connect(0), "test"), in_thread(lambda: connect(1), "test")]
    assert [each.result().rank() for each in both] == [0, 1]


def transfer_among_strangers(address):
    """The processes pose as two hosts, and 200 connections without the token crowd the control port."""
    me, crowd = dist.get_rank(), contextlib.ExitStack()
    host.host_identity = lambda: f"host {me}"
    group = affinec.connect(address, me, 2, timeout=60, secret=SECRET)
    program, samples = compiled(halves())
    source, target, faults = buffers_at(program, samples, me)
    connect = rendezvous._connect

    def after_strangers(store, invitation):
        if invitation["port"]:
            strangers = [crowd.enter_context(caller(f"127.0.0.1:{invitation['port']}")) for _ in range(200)]
            strangers[-1].sendall(b"\0\0\0\0\1" + b"x" * 5000)  # the start of a very long frame
            assert all_that_comes(strangers[0]) == all_that_comes(strangers[-1]) == b""
        return connect(store, invitation)

    proved = mock.patch.object(gloo, "_prove_members", wraps=gloo._prove_members)
    with crowd, proved as proofs, mock.patch.object(rendezvous, "_connect", after_strangers):
        affinec.execute_transfers(program, source, target, group, timeout=60, verify=True)
    total = torch.ones(1)
    dist.all_reduce(total, group=group)
    left = [key for key in group.get_group_store().list_keys() if key.startswith("affinec/") and "listen" not in key]
    dist.barrier()
    return faults(), total.item(), proofs.call_count, left


def test_members_transfer_while_strangers_call():
    assert launch(transfer_among_strangers, 2, free_address()) == [([], 2, 1, [])] * 2
