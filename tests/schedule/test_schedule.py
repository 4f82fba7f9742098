import itertools

import numpy as np
import pytest

import affinec
from affinec import StagingBudget
from affinec.geometry.columns import rows_of
from affinec.ir.layout import LOCAL
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import lay_out_arena, steps_of
from tests.random_specs import random_spec
from tests.support import random_options, slow_network


def plan_of(text):
    spec = affinec.parse(text)
    return affinec.plan_transfers(source=spec.source, target=spec.target)


def reshard(tensors, source, target, meshes="r = 1;r = 1", at=1):
    a, b = meshes.split(";")
    return plan_of(
        f'{tensors}\nlayout a on mesh({a}) {{ for t in tensors("*") {{ "{{t}}" = {source} }} }}\n'
        f'layout b on mesh({b}) at {at} {{ for t in tensors("*") {{ "{{t}}" = {target} }} }}\nreshard a -> b'
    )


def one_run(mine, way, number):
    """Whether a message is one run of one buffer that needs no conversion, from its elements' addresses."""
    payload, members, places = mine.payloads[way], mine.members, []
    chunks = payload.chunks(payload.messages(np.array([number])))
    for member, start, stop, route, wire in rows_of(
        chunks.member, chunks.start, chunks.stop, chunks.route, chunks.wire
    ):
        if (way == RECEIVE and payload.routes.is_addend[route]) or members.storage[member] != wire:
            return False
        places += [(members.buffer[member], address) for address in members.blocks.addresses(member, LOCAL)[start:stop]]
    return all((b, y) == (a, x + 1) for (a, x), (b, y) in itertools.pairwise(places))


def check_schedules(schedules, budget):
    """What every schedule promises. Returns which kinds of message it has, direct or staged."""
    kinds = set()
    for process, mine in schedules.items():
        steps = steps_of(mine)
        assert mine.rounds == len(steps) and mine.staging_bytes <= budget.total_bytes
        assert len({*zip(steps.step, steps.direction, steps.peer, strict=True)}) == len(steps.step)
        for peer, rounds in mine.sends.items():
            theirs = schedules[peer]
            assert [each[:3] for each in rounds] == [each[:3] for each in theirs.receives[process]]
            inbound = theirs.payloads[RECEIVE].messages(np.array(theirs.payloads[RECEIVE].numbers_of(process)))
            assert inbound.round.tolist() == steps.messages[SEND].round[steps.messages[SEND].peer == peer].tolist()
        for by_peer, arenas in ((mine.sends, mine.send_arena_bytes), (mine.receives, mine.receive_arena_bytes)):
            for peer, rounds in by_peer.items():
                largest = max(each.nbytes * (not each.direct) for each in rounds)
                assert all(0 < each.nbytes <= budget.bytes_per_peer for each in rounds)
                assert largest <= arenas[peer] <= min(budget.bytes_per_peer, 2 * (largest + 15) * bool(largest))
                kinds |= {each.direct for each in rounds}
        assert mine.sent_bytes == sum(each.nbytes for rounds in mine.sends.values() for each in rounds)

        direct = np.concatenate(
            [payload.direct(each) for payload, each in zip(mine.payloads, steps.messages, strict=True)]
        )
        assert lay_out_arena(mine, steps, ~direct, reserved=True)[1] == mine.staging_bytes
        offset, size = lay_out_arena(mine, steps, np.ones_like(direct), reserved=False)
        assert (offset + steps.nbytes).max(initial=0) <= size <= budget.total_bytes
        for step in range(min(len(steps), 50)):
            live = (step <= steps.step) & (steps.step < step + mine.schedule.depth)
            ranges = sorted(zip(offset[live], (offset + steps.nbytes)[live], strict=True))
            assert all(a[1] <= b[0] for a, b in itertools.pairwise(ranges))
    return kinds


@pytest.mark.parametrize("values", [False, True])
def test_random_schedules_keep_their_promises(values):
    kinds = set()
    for seed in range(60):
        options = random_options(seed)
        schedules = affinec.schedule_transfers(plan_of(random_spec(seed, values, 6)), **options)
        kinds |= check_schedules(schedules, options["budget"])
        for mine, way in itertools.product(schedules.values(), (SEND, RECEIVE)):
            direct = mine.payloads[way].direct(mine.payloads[way].messages())[:6]
            assert direct.tolist() == [one_run(mine, way, number) for number in range(len(direct))], seed
    assert kinds == {True, False}


@pytest.mark.parametrize("total", [2, 6, 200, 5000, 40_000, 1 << 20])
def test_many_uneven_peers_share_a_total_budget(total):
    tensors = "tensor w : bf16[60, 250]\ntensor big : bf16[1, 3000]"
    plan = reshard(tensors, "chunk(t, 0, r)", "chunk(t, 1, r) if t.shape[0] > 1 or r < 2 else t", "r = 20;r = 13", 9)
    budget = StagingBudget(4096, total)
    check_schedules(affinec.schedule_transfers(plan, budget=budget), budget)


def test_sums_that_go_one_at_a_time_fit_an_odd_budget():
    plan = reshard("tensor w : f64[4000]", "partial(t, r)", "t", "r = 20;r = 20", at=0)
    mine = affinec.schedule_transfers(plan, budget=StagingBudget(1024, 1070), process=3)[3]
    steps = steps_of(mine)
    offset, size = lay_out_arena(mine, steps, steps.nbytes > 0, reserved=False)
    assert 1056 < (offset + steps.nbytes).max() <= size <= 1070


def test_a_side_is_direct_just_when_it_is_one_run():
    rows = affinec.schedule_transfers(reshard("tensor w : f32[8, 6]", "t", "split(t, 1, r)", "r = 1;r = 2"))
    assert list(rows[0].sends[1]) == [(96, 24, 1, False)] and list(rows[1].receives[0]) == [(96, 24, 1, True)]
    assert (rows[0].staging_bytes, rows[1].staging_bytes) == (192, 0)
    one_row = affinec.schedule_transfers(reshard("tensor w : f32[1, 6]", "t", "split(t, 1, r)", "r = 1;r = 2"))
    assert one_row[0].sends[2][0].direct


def test_small_tensors_of_mixed_dtypes_share_a_message():
    plan = reshard("tensor a : u8[3]\ntensor b : f64[2]\ntensor c : bf16[5]", "t", "t")
    assert list(affinec.schedule_transfers(plan)[0].sends[1]) == [(29, 10, 3, False)]


def test_neighbours_in_one_buffer_go_direct_together():
    flat = 'flat = concat([t for t in tensors("*")], 0)'
    text = f"layout a on mesh(r = 1) {{ {flat} }}\nlayout b on mesh(r = 1) at 1 {{ {flat} }}\nreshard a -> b"
    schedules = affinec.schedule_transfers(plan_of(f"tensor x : f32[32]\ntensor y : f32[64]\n{text}"))
    assert list(schedules[0].sends[1]) == [(384, 96, 2, True)]


def test_a_budget_must_hold_one_element():
    plan = reshard("tensor w : f64[4]", "t", "t")
    assert affinec.schedule_transfers(plan, budget=StagingBudget(8, 8))[0].rounds == 4
    for budget in (StagingBudget(7, 100), StagingBudget(100, 7)):
        with pytest.raises(affinec.LimitError, match="one element of 8 bytes"):
            affinec.schedule_transfers(plan, budget=budget)


def test_rounds_are_not_listed_until_asked_for():
    plan = reshard("tensor w : bf16[1000000000, 2]", "t", "split(t, 1, r)", "r = 1;r = 2")
    mine = affinec.schedule_transfers(plan, budget=StagingBudget(32, 1024), process=0)[0]
    assert len(mine.sends[1]) == mine.rounds == 125_000_000
    assert mine.sends[1][-1] == (16, 8, 1, False) and mine.staging_bytes == 64


def test_a_local_replica_is_read_first_and_the_others_share_the_load():
    schedules = affinec.schedule_transfers(reshard("tensor w : f32[600, 100]", "t", "t", "r = 3;r = 2", at=2))
    assert (schedules[2].local_copy_bytes, schedules[2].received_bytes) == (240_000, 0)
    assert [schedules[p].sent_bytes for p in range(3)] == pytest.approx([80_000] * 3, abs=2048)
    many = reshard('for i in range(8) { tensor "w{i}" : f32[16] }', "t", "t", "r = 2;r = 1", at=2)
    assert [mine.sent_bytes for mine in affinec.schedule_transfers(many).values()] == [256, 256, 0]


def test_tied_targets_are_sent_once():
    text = "tensor e : f32[10]\nlayout a on mesh(r = 1) { e = e }\nlayout b on mesh(r = 1) at 1 {\ne = e\nhead = e\n}"
    mine = affinec.schedule_transfers(plan_of(text + "\nreshard a -> b"))[1]
    assert (mine.received_bytes, mine.local_copy_bytes) == (40, 40)


def entering(schedules, per_node):
    nodes = {}
    for process, mine in schedules.items():
        for peer, rounds in mine.receives.items():
            if peer // per_node != process // per_node:
                nodes[process // per_node] = nodes.get(process // per_node, 0) + sum(each.nbytes for each in rounds)
    return nodes


def test_relays_let_one_copy_into_each_node_and_out_of_the_first():
    plan = reshard("tensor w : bf16[512, 512]", "chunk(t, 0, r)", "split(t, 1, tp)", "r = 4;copy = 6, tp = 2", at=4)
    schedules = affinec.schedule_transfers(plan, topology=slow_network(4))
    assert entering(schedules, 4) == dict.fromkeys([1, 2, 3], 512 * 512 * 2)
    assert sum(schedules[process].sent_bytes for process in range(4)) == 512 * 512 * 2
    assert all(schedules[process].received_bytes == 512 * 512 for process in range(4, 16))
    check_schedules(schedules, StagingBudget())


def test_a_small_transfer_is_not_worth_relaying():
    plan = reshard("tensor w : bf16[64]", "t", "t", "r = 1;r = 32", at=8)
    assert affinec.schedule_transfers(plan, topology=affinec.Topology())[0].sent_bytes == 32 * 128


@pytest.mark.parametrize(("elements", "sent", "rounds"), [(1024, 3 * 2048, 1), (1 << 21, 2 * 3 * (1 << 20), 2)])
def test_an_all_reduce_is_one_exchange_when_small_and_two_steps_when_large(elements, sent, rounds):
    plan = reshard(f"tensor w : bf16[{elements}]", "partial(t, r)", "t", "r = 4;r = 4", at=0)
    assert {(mine.sent_bytes, mine.rounds) for mine in affinec.schedule_transfers(plan).values()} == {(sent, rounds)}


@pytest.mark.parametrize(("source", "target"), [("t", "cast(t, bf16)"), ("cast(t, bf16)", "t")])
def test_the_narrower_type_travels(source, target):
    assert affinec.schedule_transfers(reshard("tensor w : f32[100]", source, target))[0].sent_bytes == 200


def test_several_plans_share_messages_and_endpoints_place_them():
    plans = [reshard(f"tensor w : f32[{size}]", "t", "t") for size in (3, 5)]
    schedules = affinec.schedule_transfers(plans, affinec.TransferEndpoints(source={0: 4, 1: 7}, target={0: 2}))
    assert list(schedules) == [2, 4, 7] and list(schedules[4].sends[2]) == [(32, 8, 2, False)]
    assert (schedules[7].rounds, schedules[7].sends, schedules[7].staging_bytes) == (0, {}, 0)
    assert affinec.schedule_transfers(plans, process=50)[50].local_copy_bytes == 0
    with pytest.raises(affinec.AffinecError, match="target rank 0 no process"):
        affinec.schedule_transfers(plans, affinec.TransferEndpoints({0: 0}, {}))
    with pytest.raises(affinec.AffinecError, match="both on process 1"):
        affinec.TransferEndpoints({0: 1, 1: 1}, {})
