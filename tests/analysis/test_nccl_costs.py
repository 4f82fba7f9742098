"""Schedules and prices follow what NCCL gives a peer, and what a message costs the host."""

from dataclasses import replace

import numpy as np
import pytest

import affinec
from affinec.analysis.summary import setting_of
from affinec.ir.topology import DEFAULT_TOPOLOGY, Link
from tests.analysis.support import llama

GATHER = """
tensor w : u8[{count}, 1000000]
layout parts on mesh(a = {count}) at 8 {{ w = split(w, 0, a) }}
layout whole on mesh(b = 1) {{ w = w }}
reshard parts -> whole
"""

FSDP = """
tensor rows : bf16[262144, 16384]
tensor columns : bf16[131072, 16384]
layout train on mesh(dp = {trainers}) {{ for t in tensors("*") {{ "{{t}}" = chunk(t, 0, dp) }} }}
layout serve on mesh(replica = {replicas}, tp = 8) at 64 {{
    rows = split(rows, 0, tp)
    columns = split(columns, 1, tp)
}}
reshard train -> serve
"""


@pytest.mark.parametrize(("nodes", "rate"), [(1, 1e6), (2, 2e6), (4, 3e6)])
def test_a_port_is_as_fast_as_its_peer_nodes_allow(nodes, rate):
    topology = affinec.Topology(inter_node=Link(3e6, 0), peer_bandwidth=1e6)
    report = affinec.inspect(affinec.parse(GATHER.format(count=8 * nodes)), topology=topology)
    assert report.seconds == pytest.approx(8e6 * nodes / rate, rel=1e-3)
    assert report.lower_bound_seconds == pytest.approx(report.seconds, rel=1e-3)
    assert report.gather_and_broadcast.seconds >= report.lower_bound_seconds
    assert "3 MB/s between nodes, 1 MB/s with any one other node" in setting_of(report).replace(".00", "")


def test_no_round_is_fed_by_one_node_alone():
    program = affinec.compile(affinec.parse(FSDP.format(trainers=64, replicas=8)), topology=affinec.Topology(1024))
    messages = program.schedule(100).payloads[1].messages()
    rounds = np.unique(np.stack([messages.round, messages.peer // 8]), axis=1)[0]
    assert len(set(rounds)) > 20 and np.bincount(rounds).min() >= 5


def test_a_cost_for_each_message_makes_them_fewer_and_the_run_shorter():
    spec = affinec.parse(FSDP.format(trainers=8, replicas=4).replace("16384", "2048"))
    blind, aware = (
        affinec.inspect(affinec.compile(spec, topology=with_message_cost(seconds)), topology=with_message_cost(20e-6))
        for seconds in (0, 20e-6)
    )
    assert aware.relayed_bytes and aware.messages < 0.6 * blind.messages and aware.seconds < blind.seconds


def with_message_cost(seconds):
    links = {
        name: replace(getattr(DEFAULT_TOPOLOGY, name), per_message=seconds) for name in ("intra_node", "inter_node")
    }
    return replace(DEFAULT_TOPOLOGY, **links)


def test_a_relay_keeps_two_peer_nodes_on_every_link_and_comes_near_the_bound():
    program = affinec.compile(affinec.parse(llama(32, 4096, 14336, 1024, 128256, trainers=8, replicas=16, tp=2)))
    report, links = affinec.inspect(program), program.transfer_schedule.links
    assert report.seconds <= 1.25 * report.lower_bound_seconds
    far = links[links.sender // 8 != links.receiver // 8]
    for process, peer in ((far.sender[far.sender < 8], far.receiver[far.sender < 8]), (far.receiver, far.sender)):
        assert all(len(set(peer[process == each] // 8)) >= 2 for each in set(process))


def test_no_relay_is_chosen_where_the_holders_fill_every_link():
    program = affinec.compile(affinec.parse(llama(8, 8192, 28672, 1024, 128256, trainers=64, replicas=2, tp=8)))
    assert not program.transfer_schedule.routes.is_forward.any()


def test_a_ring_takes_the_place_of_peers_that_would_take_turns():
    spec = affinec.parse(FSDP.format(trainers=256, replicas=16).replace("at 64", "at 256"))
    report = affinec.inspect(spec)
    assert report.relayed_bytes and report.seconds <= 1.25 * report.lower_bound_seconds
