"""Transfers across real processes. Each test starts one group and runs many transfers in it."""

import itertools
import random
import resource
import statistics
import threading
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import affinec
from affinec import StagingBudget, TransferError
from affinec.engines.host.engine import HostEngine
from affinec.runtime.bind import binding
from affinec.runtime.transports import peer_arena
from affinec.trial.run import filled
from tests.launch import launch
from tests.random_specs import random_spec
from tests.support import (
    CASES,
    POISON,
    buffers_at,
    compiled,
    counts,
    halves,
    listed,
    random_options,
    rank_at,
    same,
    scattered,
    slow_network,
)


def run_cases():
    me = dist.get_rank()
    for path in CASES:
        for budget, transport in ((None, "gloo"), (StagingBudget(32, 32), "gloo"), (StagingBudget(32, 32), "shm")):
            program = affinec.compile(affinec.load(path), budget=budget)
            source = listed(path, "source", program.source).get(rank_at(program.source, me), {})
            rank = rank_at(program.target, me)
            target = filled(program.target, rank, POISON)
            stats = affinec.execute_transfers(program, source=source, target=target, transport=transport)
            assert same(target, listed(path, "target", program.target).get(rank, {})), path.stem
            assert counts(stats) == counts(program.schedule(me))
    return True


def test_cases():
    assert all(launch(run_cases, 8))


def run_random_specs(seeds, transports=("gloo", "shm")):
    me, size, kinds = dist.get_rank(), dist.get_world_size(), set()
    for seed in seeds:
        program, samples = compiled(random_spec(seed, seed % 3 == 0, size), **random_options(seed))
        mine = program.schedule(me)
        kinds |= {each.direct for rounds in (*mine.sends.values(), *mine.receives.values()) for each in rounds}
        for transport in transports:
            source, target, faults = buffers_at(program, samples, me)
            with affinec.prepare(program, source, target, transport=transport) as transfer:
                assert counts(transfer.run()) == counts(mine) and not faults(), seed
                staging = len(transfer._wiring.arena)
                assert staging == mine.staging_bytes if transport == "gloo" else staging <= program.budget.total_bytes

                rng, fresh = random.Random(seed), buffers_at(program, samples, me)
                source, target = ({name: scattered(t, rng)[0] for name, t in side.items()} for side in fresh[:2])
                transfer.rebind(source, target)
                assert counts(transfer.run(verify=True)) == counts(mine) and not faults(target), seed
                assert len(transfer._wiring.arena) <= program.budget.total_bytes
    return kinds


@pytest.mark.parametrize("size", [2, 4])
def test_random_specs_run_exactly_their_schedule(size):
    assert set().union(*launch(run_random_specs, size, range(100 * size, 100 * size + 16))) == {True, False}


RELAYED = """
for i in range(3) {
    tensor "up{i}" : bf16[256, 192]
    tensor "down{i}" : bf16[192, 256]
}
layout train on mesh(dp = 2) { for t in tensors("*") { "{t}" = chunk(t, 0, dp) } }
layout serve on mesh(replica = 6, tp = 2) at 4 {
    for t in tensors("*") { "{t}" = split(t, 0 if t.shape[0] == 256 else 1, tp) }
}
reshard train -> serve
"""


def run_relays():
    me, peer_arena._FRAGMENT = dist.get_rank(), 1024
    for transport, budget in (("gloo", None), ("shm", None), ("gloo", StagingBudget(3000, 20_000))):
        program, samples = compiled(RELAYED, topology=slow_network(4), budget=budget)
        source, target, faults = buffers_at(program, samples, me)
        stats = affinec.execute_transfers(program, source, target, transport=transport)
        assert not faults() and counts(stats) == counts(program.schedule(me))
    return stats.sent_bytes, stats.rounds


def test_a_pipeline_of_relays():
    sent, rounds = zip(*launch(run_relays, 16), strict=True)
    assert sum(sent[:4]) == 6 * 256 * 192 * 2 and min(sent[4:]) > 0 and min(rounds[4:]) > 10


def run_in_fragments():
    """Large messages pass through shared memory in parts. Here the parts are made small."""
    me, fragmented = dist.get_rank(), 0
    peer_arena._FRAGMENT = 16
    for seed in range(300, 340):
        budget = StagingBudget(*[(8 << 20, 256 << 20), (150, 10_000), (400, 800)][seed % 3])
        program, samples = compiled(random_spec(seed, seed % 4 == 0), **random_options(seed) | {"budget": budget})
        source, target, faults = buffers_at(program, samples, me)
        with affinec.prepare(program, source, target, transport="shm") as transfer:
            transfer.timeline = []
            stats = transfer.run()
            assert counts(stats) == counts(program.schedule(me)) and not faults(), seed
            assert len(transfer._wiring.arena) <= budget.total_bytes
            assert [interval.step for interval in transfer.timeline if interval.phase == "exchange"] == list(
                range(stats.rounds)
            )
            fragmented += len(transfer._wiring.steps) > stats.rounds
    return fragmented


def test_fragments_change_no_count_and_no_byte():
    assert max(launch(run_in_fragments, 4)) > 10


def run_subgroups():
    me, members = dist.get_rank(), [1, 2, 3]
    group = dist.new_group(members)
    program, samples = compiled(halves())
    if me not in members:
        with pytest.raises(TransferError, match="not a member"):
            affinec.prepare(program, group=group)
        return None
    source, target, faults = buffers_at(program, samples, members.index(me))
    stats = affinec.execute_transfers(program, source, target, group=group)
    assert not faults()
    return stats.rounds


def test_a_subgroup_with_an_idle_process():
    assert launch(run_subgroups, 4) == [None, 1, 1, 0]


def run_refusals():
    me = dist.get_rank()
    program, samples = compiled(halves())
    source, target, faults = buffers_at(program, samples, me)

    def refused(message, *arguments, **options):
        with pytest.raises(TransferError, match=message) as caught:
            affinec.prepare(*arguments, **{"timeout": 30, **options})
        assert not caught.value.targets_touched and all((t.view(torch.uint8) == POISON).all() for t in target.values())
        return caught.value.processes

    assert refused("process 1: source buffer `w` of rank 1 is missing", program, {} if me == 1 else source, target) == (
        1,
    )
    other = affinec.compile(affinec.parse(halves()), budget=StagingBudget(64, 640))
    assert refused("process 2: it runs another program", other if me == 2 else program, source, target) == (2,)
    assert refused("another transport", program, source, target, transport="auto" if me else "gloo") == (0,)
    refused("must be one of", program, source, target, transport="mpi")
    assert refused("window must be", program, source, target, window=me) == (0,)
    assert refused("`nccl` needs", program, source, target, transport="nccl") == (0, 1)
    refused("expected a Program", program if me else None, source, target)
    refused("needs 4 processes, but the group has 3", affinec.compile(affinec.parse(halves(ranks=4))))

    with affinec.prepare(program, source, target) as transfer:
        for move in ("data", "key", "shape"):
            if me == 1 and move == "data":
                source["w"].data = source["w"].clone()
            elif me == 1 and move == "key":
                target["w"] = torch.zeros_like(target["w"])
            elif me == 1:
                source["w"].data = source["w"][1:]
            if move == "shape":
                with pytest.raises(TransferError, match=r"process 1: source buffer `w` of rank 1 has the shape"):
                    transfer.run()
            else:
                transfer.run()
                assert not faults()
            if me == 1:
                with pytest.raises(TransferError, match="is missing"):
                    transfer.rebind(source={})
                source = samples.sources(1)
                transfer.rebind(source=source)
            transfer.run()
            assert not faults()
    with pytest.raises(TransferError, match="closed"):
        transfer.run()
    return True


def test_one_processs_fault_is_raised_on_all():
    assert all(launch(run_refusals, 3))


def run_threads(transport):
    me = dist.get_rank()
    program = affinec.compile(affinec.parse(halves()), budget=StagingBudget(512, 4096))
    sources = [{"w": torch.full((32, 48), 10.0 * index + me)} for index in range(4)]
    targets = [{"w": torch.zeros(64, 24)} for _ in sources]

    def arrived(index):
        return torch.equal(targets[index]["w"], (10.0 * index + torch.arange(64) // 32)[:, None].expand(64, 24))

    def in_threads(function, members):
        threads = [threading.Thread(target=function, args=(item,)) for item in members[:: 1 - 2 * me]]
        for thread in threads:
            thread.start()
            time.sleep(0.01)
        for thread in threads:
            thread.join()

    transfers = [affinec.prepare(program, *sides, transport=transport) for sides in zip(sources, targets, strict=True)]
    handles = [transfer.start() for transfer in (transfers * 2)[:: 1 - 2 * me]]
    assert len({handle.id for handle in handles}) == 8
    assert {counts(handle.wait()) for handle in handles} == {counts(program.schedule(me))}
    assert all(handle.done() for handle in handles) and all(map(arrived, range(4)))

    seen = []
    for target in targets:
        target["w"].zero_()
    in_threads(lambda transfer: seen.extend(counts(transfer.run()) for _ in range(5)), transfers * 2)
    assert seen == [counts(program.schedule(me))] * 40 and all(map(arrived, range(4)))

    if me:
        dist.barrier()
        transfers[0].run()
    else:
        handle = transfers[0].start()
        with pytest.raises(TransferError, match="still under way"):
            handle.wait(timeout=0.05)
        assert not handle.done()
        dist.barrier()
        handle.wait()

    def one_shot(index):
        """The first two are told apart by their programs, and the others by their tags."""
        own = affinec.compile(program.plan, budget=StagingBudget(512 << index, 4096)) if index < 2 else program
        tag = "" if index < 2 else index
        affinec.execute_transfers(own, sources[index], targets[index], transport=transport, tag=tag, timeout=60)

    for target in targets:
        target["w"].zero_()
    in_threads(one_shot, [0, 1, 2, 3])
    return all(map(arrived, range(4)))


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_transfers_in_flight_together_in_any_order(transport):
    assert all(launch(run_threads, 2, transport))


def run_for_long(transport):
    program, samples = compiled(halves(), budget=StagingBudget(2048, 8192))
    source, target, faults = buffers_at(program, samples, dist.get_rank())
    me = psutil.Process()

    def usage():
        return me.num_fds(), threading.active_count(), me.memory_info().rss

    affinec.execute_transfers(program, source, target, transport=transport)
    dist.barrier()
    store = dist.group.WORLD.get_group_store()
    closed, keys = usage(), set(store.list_keys())
    dist.barrier()
    with affinec.prepare(program, source, target, transport=transport, on_window=lambda _: None) as transfer:
        transfer.run()
        with pytest.MonkeyPatch.context() as patch:
            for owner, name in ((HostEngine, "bind"), (binding.Binding, "__init__"), (torch, "empty")):
                patch.setattr(owner, name, None)
            usages = []
            for _ in range(11):
                for _ in range(100):
                    transfer.run()
                usages.append(usage())
    descriptors, threads, resident = zip(*usages, strict=True)
    assert len(set(descriptors)) == len(set(threads)) == 1 and not faults()
    # A leak grows with every hundred runs. The allocator's own steps come now and then.
    assert statistics.median(b - a for a, b in itertools.pairwise(resident)) <= 4096, resident
    assert usage()[:2] == closed[:2] and set(store.list_keys()) == keys
    return True


@pytest.mark.parametrize("transport", ["gloo", "shm"])
def test_a_thousand_runs_build_nothing_and_leak_nothing(transport):
    assert all(launch(run_for_long, 2, transport))


def run_with_little_shared_memory():
    program, samples = compiled(halves(2048, 2048))
    source, target, faults = buffers_at(program, samples, dist.get_rank())
    with affinec.prepare(program, source, target):
        opened = [file for file in Path("/proc/self/fd").iterdir() if str(file.resolve()).startswith("/dev/shm/#")]
        assert {file.stat().st_mode & 0o777 for file in opened} == {0o600}
    if dist.get_rank():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    with pytest.raises(TransferError, match="process 1: it cannot get shared memory"):
        affinec.prepare(program, source, target, transport="shm")
    with mock.patch("logging.Logger.warning") as warning, affinec.prepare(program, source, target) as transfer:
        transfer.run()
        assert not faults()
        return list(transfer.transports), warning.call_count


def test_auto_falls_back_when_shared_memory_is_too_small():
    assert launch(run_with_little_shared_memory, 2) == [(["gloo"], 0), (["gloo"], 1)]
