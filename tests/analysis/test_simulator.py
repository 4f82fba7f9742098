import random
from collections import defaultdict, namedtuple

import numpy as np
import pytest

import affinec
from affinec.analysis import estimate, machine, stream
from affinec.analysis import simulate as simulator
from affinec.analysis.script import DeadlockError, ScheduleError
from affinec.geometry.columns import rows_of
from affinec.ir.topology import Link
from affinec.schedule.expand.process import SEND
from affinec.schedule.expand.steps import steps_of
from tests.analysis.support import HALVES, llama, random_program, random_topology

# 100 bytes take 1 s within a node and 10 s between nodes.
CLUSTER = affinec.Topology(4, Link(100, 0.25), Link(10, 0.5))


Message = namedtuple("Message", "peer nbytes staging", defaults=[0.0])
ScriptStep = namedtuple("ScriptStep", "round sends receives waits", defaults=[(), (), False])
Script = namedtuple("Script", "steps local last", defaults=[0.0, 0.0])


def simulate(scripts, topology, depth=2):
    rows = [
        (process, number, step.round, step.waits, direction, *message)
        for process, script in scripts.items()
        for number, step in enumerate(script.steps)
        for direction, messages in enumerate((step.sends, step.receives))
        for message in messages
    ]
    ends = (
        simulator.MessageEnds(*map(np.array, zip(*rows, strict=True)))
        if rows
        else simulator.MessageEnds.concatenate([])
    )
    local, last = np.array([scripts[process][1:] for process in sorted(scripts)], float).T
    return simulator.simulate(ends, np.array(sorted(scripts)), local, last, topology, depth)


def pipe(count, pack=0.0, unpack=0.0, waits=False, receiver=1):
    return {
        0: Script([ScriptStep(n, [Message(receiver, 100, pack)], waits=waits) for n in range(count)]),
        receiver: Script([ScriptStep(n, [], [Message(0, 100, unpack)]) for n in range(count)]),
    }


def test_one_message_is_packed_sent_and_unpacked():
    outcome = simulate(pipe(1, 2, 3), CLUSTER)
    assert outcome.seconds == 2 + 1 + 0.25 + 3
    assert outcome.finish.tolist() == [3.25, 6.25]
    assert outcome.bubbles.tolist() == [1.25, 3.25]
    assert simulate(pipe(1, receiver=4), CLUSTER).seconds == 10.5


def test_a_second_step_in_flight_hides_copies_and_latency():
    assert simulate(pipe(8, pack=0.5), CLUSTER, depth=2).seconds == 0.5 + 8 + 0.25
    assert simulate(pipe(8, pack=0.5), CLUSTER, depth=1).seconds == 8 * 1.75
    assert simulate(pipe(8, pack=0.5, waits=True), CLUSTER, depth=2).seconds == 8 * 1.75


def test_senders_contend_for_a_receiver_but_only_on_the_same_kind_of_link():
    scripts = {sender: Script([ScriptStep(0, [Message(0, 100)])]) for sender in (1, 2, 3)}
    scripts[0] = Script([ScriptStep(0, [], [Message(sender, 100) for sender in (1, 2, 3)])])
    assert simulate(scripts, CLUSTER).seconds == 3.25
    scripts[4] = Script([ScriptStep(0, [Message(0, 20)])])
    scripts[0].steps[0].receives.append(Message(4, 20))
    assert simulate(scripts, CLUSTER).seconds == 3.25


def test_it_never_reorders():
    scripts = {
        0: Script([ScriptStep(0, [], [Message(1, 100)]), ScriptStep(1, [], [Message(2, 100)])]),
        1: Script([ScriptStep(0, [Message(0, 100, staging=50)])]),
        2: Script([ScriptStep(1, [Message(0, 100)])]),
    }
    assert simulate(scripts, CLUSTER).finish.tolist() == [52.25, 51.25, 52.25]


def test_local_copies_overlap_a_link_unless_it_occupies_the_process():
    scripts = pipe(1)
    scripts[0] = scripts[0]._replace(local=3, last=2)
    assert simulate(scripts, CLUSTER).seconds == 5
    assert simulate(scripts, affinec.Topology(4, Link(100, 0.25, 0.5, occupancy=1), per_run=10)).seconds == 16.5


def crossed(ring, steps):
    """Each process sends to the next, and only then receives."""
    return {
        p: Script(
            [ScriptStep(n, [Message((p + 1) % ring, 8)]) for n in range(steps)]
            + [ScriptStep(steps + n, [], [Message((p - 1) % ring, 8)]) for n in range(steps)]
        )
        for p in range(ring)
    }


@pytest.mark.parametrize(("ring", "depth"), [(2, 1), (3, 2), (5, 2)])
def test_a_deadlock_names_its_cycle(ring, depth):
    with pytest.raises(DeadlockError, match="process 0 waits in its step 0 to send to process 1") as caught:
        simulate(crossed(ring, depth), CLUSTER, depth)
    assert caught.value.cycle == tuple(range(ring))


def test_a_process_behind_a_cycle_is_not_in_it():
    scripts = {
        0: Script([ScriptStep(2, [], [Message(1, 8)])]),
        1: Script([ScriptStep(0, [Message(2, 8)]), ScriptStep(1, [], [Message(2, 8)]), ScriptStep(2, [Message(0, 8)])]),
        2: Script([ScriptStep(0, [Message(1, 8)]), ScriptStep(1, [], [Message(1, 8)])]),
    }
    with pytest.raises(DeadlockError) as caught:
        simulate(scripts, CLUSTER, 1)
    assert caught.value.cycle == (1, 2)


def test_ends_that_disagree():
    with pytest.raises(ScheduleError, match="posts 2 sends to process 1, which posts 1 receives"):
        simulate({**pipe(2), 1: pipe(1)[1]}, CLUSTER)
    with pytest.raises(ScheduleError, match=r"sends 100 bytes .* expects 99"):
        simulate({**pipe(1), 1: Script([ScriptStep(0, [], [Message(0, 99)])])}, CLUSTER)
    with pytest.raises(ScheduleError, match="sends in round 0 what process 1 receives in round 1"):
        simulate(crossed(2, 1), CLUSTER, 2)


def random_scripts(rng):
    steps = defaultdict(list)
    for number in range(rng.randint(1, 8)):
        pairs = [(a, b) for a in range(6) for b in range(6) if a != b and rng.random() < 0.15]
        sizes = {pair: rng.randint(1, 1000) for pair in pairs}
        for p in {end for pair in pairs for end in pair}:
            sends = [Message(b, sizes[a, b], rng.random() * 1e-4) for a, b in pairs if a == p]
            receives = [Message(a, sizes[a, b], rng.random() * 1e-4) for a, b in pairs if b == p]
            steps[p].append(ScriptStep(number, sends, receives, rng.random() < 0.2))
    return {p: Script(steps[p], rng.random() * 1e-3, rng.random() * 1e-4) for p in range(6)}


def slow_finishes(scripts, topology, depth):
    """Each process walks its steps as the runtime does, and stops where it needs the times of a round."""

    def kind(a, b):
        return "intra_node" if a // topology.processes_per_node == b // topology.processes_per_node else "inter_node"

    def wire(a, b, nbytes):
        link = getattr(topology, kind(a, b))
        return 0 if link.shared_memory else nbytes / link.bandwidth

    posted, listening, arrived, finishes = {}, defaultdict(float), {}, {}

    def walk(p, script):
        clock, steps, launched = 0.0, script.steps, -1
        for t, step in enumerate(steps):
            ahead = t + 1 < len(steps) and depth == 2 and not steps[t + 1].waits
            for each in steps[launched + 1 : t + 1 + ahead]:
                yield each.round, "launch"
                clock = max([clock, *(listening[m.peer, each.round] for m in each.sends if not wire(p, m.peer, 1))])
                posted[p, each.round] = clock = clock + sum(m.staging for m in each.sends)
                clock += script.local / len(steps)
            launched = t + ahead
            while (p, step.round) not in arrived:
                yield step.round, "wait"
            for name in ("intra_node", "inter_node"):
                ways = [[m for m in way if kind(p, m.peer) == name] for way in (step.sends, step.receives)]
                link = getattr(topology, name)
                clock += link.occupancy * max(sum(wire(p, m.peer, m.nbytes) for m in way) for way in ways)
                clock += link.per_message * sum(map(len, ways))
            clock = max(clock, arrived[p, step.round]) + sum(m.staging for m in step.receives)
            if t + depth < len(steps):
                listening[p, steps[t + depth].round] = clock
        finishes[p] = clock + script.last + script.local * (not steps)

    walkers = {p: walk(p, script) for p, script in scripts.items()}
    stops, free = {p: next(walker, None) for p, walker in walkers.items()}, defaultdict(float)
    for number in range(8):
        for p in walkers:
            if stops[p] == (number, "launch"):
                stops[p] = next(walkers[p], None)
        sent = [(p, m) for p in scripts for step in scripts[p].steps if step.round == number for m in step.sends]
        queue = []
        for p, m in sent:
            ports = (p, "out", kind(p, m.peer)), (m.peer, "in", kind(p, m.peer))
            queue.append((max(posted[p, number], listening[m.peer, number], *(free[x] for x in ports)), p, m, ports))
        for ready, p, m, ports in sorted(queue):
            for port in ports:
                free[port] = max(free[port], ready) + wire(p, m.peer, m.nbytes)
            done = max(free[port] for port in ports) + getattr(topology, kind(p, m.peer)).latency
            for end in (p, m.peer):
                arrived[end, number] = max(arrived.get((end, number), 0), done)
        for p in walkers:
            while stops[p] and stops[p][1] == "wait" and stops[p][0] <= number:
                stops[p] = next(walkers[p], None)
    return [finishes[p] for p in sorted(scripts)]


def test_against_a_walk_of_each_process(monkeypatch):
    for seed in range(200):
        monkeypatch.setattr(machine, "_CELLS_AT_ONCE", 6 * (1 + seed % 9))
        scripts, topology, depth = random_scripts(random.Random(seed)), random_topology(seed), 1 + seed % 2
        assert simulate(scripts, topology, depth).finish == pytest.approx(slow_finishes(scripts, topology, depth)), seed


def hangs(scripts, depth):
    """Completes any step whose messages are posted at the other end, until none can be."""
    at = dict.fromkeys(scripts, 0)

    def posted(p, peer, way):
        steps = scripts[p].steps[: at[p] + depth]
        if way == "sends" and len(steps) == at[p] + 2 and steps[-1].waits:
            steps = steps[:-1]
        return sum(m.peer == peer for step in steps for m in getattr(step, way))

    def can_finish(p):
        so_far = scripts[p].steps[: at[p] + 1]
        return at[p] < len(scripts[p].steps) and all(
            sum(each.peer == m.peer for step in so_far for each in getattr(step, way)) <= posted(m.peer, p, other)
            for way, other in (("sends", "receives"), ("receives", "sends"))
            for m in getattr(so_far[-1], way)
        )

    while movers := [p for p in scripts if can_finish(p)]:
        at[movers[0]] += 1
    return any(at[p] < len(script.steps) for p, script in scripts.items())


def test_shuffled_steps_deadlock_just_when_a_slow_check_says_so():
    verdicts = set()
    for seed in range(300):
        rng, depth = random.Random(seed), 1 + seed % 2
        scripts = random_scripts(rng)
        for script in scripts.values():
            for way in (way for step in script.steps for way in (step.sends, step.receives)):
                way[:] = [Message(m.peer, 8) for m in way]
        rng.shuffle(scripts[0].steps)
        try:
            simulate(scripts, CLUSTER, depth)
            verdict = None
        except ScheduleError as error:
            verdict = type(error)
        assert (verdict is DeadlockError) == hangs(scripts, depth), seed
        verdicts.add(verdict)
    assert verdicts == {None, ScheduleError, DeadlockError}


def test_rounds_made_from_the_links_are_those_of_the_processes(monkeypatch):
    for seed in range(80):
        monkeypatch.setattr(stream, "MESSAGES_AT_ONCE", 1 + seed * 7)
        program = random_program(seed)
        listed = []
        for process in program.transfer_schedule.processes:
            steps = steps_of(program.schedule(process))
            columns = (
                column[steps.of(SEND)].tolist() for column in (steps.rounds[steps.step], steps.peer, steps.nbytes)
            )
            listed += [(number, process, peer, nbytes) for number, peer, nbytes in zip(*columns, strict=True)]
        names, made = program.transfer_schedule.processes, []
        for each in stream._RoundMaker(program, np.zeros((2, len(program.transfer_schedule.links)))).between(
            0, stream.round_span(program)
        ):
            made += [(at, names[a], names[b], n) for at, a, b, n, *_ in rows_of(*each.columns().values())]
        assert made == sorted(listed), seed


@pytest.mark.parametrize(
    ("replicas", "per_peer", "total"), [(4, 1 << 17, 1 << 28), (4, 1 << 15, 1 << 28), (1, 4096, 8192)]
)
def test_less_detail_gives_about_the_same_time(monkeypatch, replicas, per_peer, total):
    size = (2, 1024, 2048, 256, 2048) if replicas > 1 else (1, 256, 512, 128, 1024)
    topology = affinec.Topology(4, Link(1e10, 1e-6), Link(1e9, 5e-6))
    spec, budget = affinec.parse(llama(*size, 4, replicas, 2)), affinec.StagingBudget(per_peer, total)
    program = affinec.compile(spec, budget=budget, topology=topology)
    exact = affinec.inspect(program)
    monkeypatch.setattr(estimate, "MAX_LISTED", 0)
    streamed = affinec.inspect(program)
    assert streamed.seconds == pytest.approx(exact.seconds, rel=0.02)
    assert streamed.direct_sent_bytes == exact.direct_sent_bytes
    monkeypatch.setattr(stream, "MAX_ROUNDS", 64)
    monkeypatch.setattr(stream, "_HALF_WINDOW", 8)
    sampled = affinec.inspect(program)
    assert any("at the same pace" in note for note in sampled.notes)
    assert sampled.seconds == pytest.approx(exact.seconds, rel=0.1)
    assert sampled.seconds >= sampled.lower_bound_seconds


def test_windows_do_not_all_fall_on_one_part_of_a_wave(monkeypatch):
    program = affinec.compile(
        affinec.parse(llama(80, 8192, 28672, 1024, 128256, 8, 16, 8)), budget=affinec.StagingBudget(1 << 19)
    )
    per_wave = program.transfer_schedule.rounds_per_wave
    for rounds in range(2000, 4000, 50):
        monkeypatch.setattr(stream, "MAX_ROUNDS", rounds)
        stride, _ = stream._windows(program)
        assert 4 * stream._HALF_WINDOW < per_wave < stride and 0.3 < stride % per_wave / per_wave < 0.7


@pytest.mark.parametrize(("total", "rounds"), [(1 << 20, 10**8), (2, 2 * 10**8)])
def test_a_hundred_million_rounds(total, rounds):
    program = affinec.compile(affinec.parse(HALVES, {"N": 12_500_000}), budget=affinec.StagingBudget(2, total))
    report = affinec.inspect(program, affinec.Topology())
    assert report.rounds == program.schedule(0).rounds == rounds
    assert report.seconds == pytest.approx(rounds * 3e-6, rel=0.01)
    assert report.direct_sent_bytes == report.network_bytes == 4 * 10**8
    assert len(report.trace()["traceEvents"]) < 50_000
    assert "<svg" in report.html()
