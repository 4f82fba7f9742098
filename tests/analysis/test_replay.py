import dataclasses

import numpy as np
import pytest

import affinec
from affinec.analysis.cells import Summand, cells_of, moves_of
from affinec.analysis.replay import replay
from affinec.analysis.script import ScheduleError
from tests.analysis.support import HALVES, random_program
from tests.support import CASES, slow_network

RELAY = """
tensor w : u8[16384]
layout one on mesh(r = 1) { w = w }
layout many on mesh(r = 3) at 1 { w = w }
reshard one -> many
"""

SUM = """
tensor w : f32[6]
layout parts on mesh(replica = 2, tp = 3) { w = partial(w, tp) }
layout whole on mesh(r = 1) at 6 { w = w }
reshard parts -> whole
"""


def written_out(text, **options):
    program = affinec.compile(affinec.parse(text), **options)
    return program, moves_of(program, cells_of(program))


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_cases(path):
    spec = affinec.load(path)
    assert replay(affinec.compile(spec)) == replay(affinec.compile(spec, budget=affinec.StagingBudget(32, 32))) > 0


def test_random_programs():
    kinds = set()
    for seed in range(80):
        program = random_program(seed)
        replay(program)
        routes = program.transfer_schedule.routes
        kinds.update((routes.is_forward + 2 * routes.is_addend).tolist())
    assert kinds == {0, 1, 2}


def test_it_counts_the_elements():
    assert replay(written_out(HALVES)[0]) == 64 * 32


def test_swapped_elements():
    program, moves = written_out(HALVES)
    moves[0].steps[0].sends[1][:2] = [17, 16]
    with pytest.raises(ScheduleError, match=r"process 1: target w\[0, 0\] is filled with w\[0, 17\]"):
        replay(program, moves)


def test_a_lost_element_and_a_repeated_one():
    program, moves = written_out(HALVES)
    read, (cells, position) = moves[1].local
    for rows, words in ((np.arange(1, 512), "is never written"), (np.arange(513) % 512, "is written twice")):
        broken = {**moves, 1: moves[1]._replace(local=(read[rows], Summand(cells[rows], position[rows])))}
        with pytest.raises(ScheduleError, match=rf"process 1: target w\[32, 0\] {words}"):
            replay(program, broken)


def test_a_message_that_is_sent_twice_or_not_received():
    program, moves = written_out(HALVES)
    twice = {p: mine._replace(steps=[*mine.steps, mine.steps[0]._replace(round=1)]) for p, mine in moves.items()}
    with pytest.raises(ScheduleError, match="is written twice"):
        replay(program, twice)
    with pytest.raises(ScheduleError, match="would hang"):
        replay(program, {**moves, 0: twice[0]})


@pytest.mark.parametrize(("shift", "words"), [(-1024, "is in a source"), (10**6, "outside its buffers")])
def test_writes_in_the_wrong_place(shift, words):
    program, moves = written_out(HALVES)
    moves[1].steps[0].receives[0].cells[:] += shift
    with pytest.raises(ScheduleError, match=words):
        replay(program, moves)


def test_a_wrong_plan_is_caught_by_the_layouts():
    program = affinec.compile(affinec.parse(HALVES))
    template = program.plan.batches[0].template
    sources = np.flatnonzero(template.use < template.sources)
    template.offset[sources] = 16 - template.offset[sources]
    with pytest.raises(ScheduleError, match="is filled with"):
        replay(program)


def test_a_relay_that_does_not_wait():
    program, moves = written_out(RELAY.replace("16384", "64"), topology=slow_network(2))
    assert program.transfer_schedule.routes.is_forward.any() and replay(program, moves) == 3 * 64
    hasty = {p: mine._replace(steps=[s._replace(waits=False) for s in mine.steps]) for p, mine in moves.items()}
    with pytest.raises(ScheduleError, match="is passed on before it has arrived"):
        replay(program, hasty)


def test_a_pipeline_that_runs_too_early():
    program, _ = written_out(RELAY.replace("16384", "65536"), topology=slow_network(1))
    routes = program.transfer_schedule.routes
    assert program.transfer_schedule.lag == 2 and replay(program) == 3 * 65536
    early = dataclasses.replace(program.transfer_schedule, routes=dataclasses.replace(routes, wave=routes.wave // 2))
    with pytest.raises(ScheduleError, match="is passed on before it has arrived"):
        replay(dataclasses.replace(program, transfer_schedule=early))


def test_sums_need_each_addend_of_one_replica_in_order():
    def check(change, words):
        program, moves = written_out(SUM)
        assert sorted(moves[6].steps[0].receives) == [0, 1, 2]
        change(moves, moves[6].steps[0].receives)
        with pytest.raises(ScheduleError, match=words):
            replay(program, moves)

    def lose(moves, receives):
        del receives[2], moves[2]

    def borrow(moves, receives):
        receives[5], moves[5] = receives.pop(2), moves.pop(2)

    def swap(moves, receives):
        receives[0], receives[1] = receives[1], receives[0]

    def store(moves, receives):
        receives[0].position[:] = -1

    def delay(moves, receives):
        moves[2].steps[0] = moves[2].steps[0]._replace(round=1)
        moves[6].steps.append(moves[6].steps[0]._replace(round=1, receives={2: receives.pop(2)}))

    check(lose, "does not get each addend once")
    check(delay, "does not get each addend once, in one round")
    check(borrow, "addends of different replicas")
    check(swap, "out of mesh order")
    check(store, "one addend, not the sum")


def test_a_large_program_is_refused():
    with pytest.raises(affinec.LimitError, match="a replay takes up to"):
        replay(affinec.compile(affinec.parse(HALVES, {"N": 1 << 40}), budget=affinec.StagingBudget(1 << 30, 1 << 32)))
