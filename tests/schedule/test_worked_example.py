"""The numbers of the example in affinec/schedule/__init__.py."""

import textwrap

import pytest

import affinec
import affinec.schedule
from affinec.ir.topology import Link
from affinec.schedule import copies
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import steps_of


def compile_example():
    spec = affinec.parse(textwrap.dedent(affinec.schedule.__doc__.split("\n\n")[2]))
    topology = affinec.Topology(1, Link(1e9, 1e-7), Link(1e9, 1e-7))
    return affinec.compile(spec, budget=affinec.StagingBudget(bytes_per_peer=4096), topology=topology)


def rows(table, *names):
    return list(zip(*(getattr(table, name).tolist() for name in names), strict=True))


def test_the_relay_is_faster_than_sending_twice(monkeypatch):
    best_waves, seen = copies.best_waves, []

    def record(demand, hops, *rest):
        seen.append((rows(hops, "sender", "receiver", "hops_before"), *best_waves(demand, hops, *rest)))
        return seen[-1][1:]

    monkeypatch.setattr(copies, "best_waves", record)
    compile_example()
    assert seen == [
        ([(0, 1, 0), (0, 2, 0)], pytest.approx(49.3e-6, abs=5e-8), 1),
        ([(0, 1, 0), (0, 2, 0), (1, 2, 1), (2, 1, 1)], pytest.approx(33.2e-6, abs=5e-8), 3),
    ]


def test_the_whole_transfer():
    program = compile_example()
    schedule = program.transfer_schedule
    assert [batch.template.sizes.tolist() for batch in program.plan.batches] == [[1280], [4864]]
    assert (schedule.processes, schedule.flows.elements.tolist()) == ((0, 1, 2), [6144])
    routes = rows(schedule.routes, "start", "stop", "sender", "receiver", "is_forward", "wave", "slice_size")
    assert routes == [
        (0, 3072, 0, 1, False, 0, 1024),
        (3072, 6144, 0, 2, False, 0, 1024),
        (0, 3072, 1, 2, True, 2, 1024),
        (3072, 6144, 2, 1, True, 2, 1024),
    ]
    assert rows(schedule.links, "sender", "receiver", "size") == [
        (0, 1, 2048),
        (0, 2, 2048),
        (1, 2, 2048),
        (2, 1, 2048),
    ]
    assert (schedule.lag, schedule.depth, schedule.rounds_per_wave) == (2, 2, 2)
    assert steps_of(program.schedule(0)).rounds.tolist() == [0, 1, 2, 3, 4, 5]


def test_process_1():
    program = compile_example()
    mine = program.schedule(1)
    members = [(program.plan.buffers[buffer].name, size) for buffer, size in rows(mine.members, "buffer", "sizes")]
    assert members == [("a", 1280), ("b", 4864)]
    for direction, waves in ((RECEIVE, [0, 1, 1, 2, 2, 3, 4]), (SEND, [2, 3, 3, 4])):
        payload = mine.payloads[direction]
        assert payload.segments.wave.tolist() == waves
        segments = rows(mine.line.chunks(payload.segments.start, payload.segments.stop), "member", "start", "stop")
        assert segments[:4] == [(0, 0, 1024), (0, 1024, 1280), (1, 0, 768), (1, 768, 1792)]
        assert payload.bounds[:5].tolist() == [0, 4096, 5120, 8192, 12288]
    assert [(each.nbytes, each.direct) for each in mine.receives[0]] == [(2048, n != 2) for n in range(6)]
    steps = steps_of(mine)
    assert steps.rounds.tolist() == list(range(10))
    assert steps.step[steps.of(RECEIVE)].tolist() == [0, 1, 2, 3, 4, 5, 4, 5, 6, 7, 8, 9]
    assert steps.step[steps.of(SEND)].tolist() == [4, 5, 6, 7, 8, 9]
    assert (mine.receive_arena_bytes, mine.send_arena_bytes, mine.staging_bytes) == ({0: 4096, 2: 0}, {2: 4096}, 8192)
