"""Models with many tensors of few shapes, whose copies are kept once for all of them."""

import random

import numpy as np

import affinec
from affinec.geometry.columns import ints, rows_of
from affinec.runtime.local import LocalTransfer
from affinec.schedule.expand.members import alignment_order
from affinec.trial.run import filled
from tests.support import POISON, compiled, scattered, slow_network


def deep_spec(seed):
    """Layers of three kinds of tensor, one of which not every layer has, with ragged shards, casts and stacks."""
    rng = random.Random(seed)
    layers, dtype = rng.randint(8, 14), rng.choice(["f32", "bf16"])
    shapes = [[rng.choice([4, 6, 7, 16]), rng.choice([3, 6, 8, 16])] for _ in "abc"]
    partial = rng.random() < 0.15
    source = "partial({}, r)" if partial else "chunk({}, 0, r)"
    views = ["chunk({}, 1, r)", "{}", "transpose({}, [1, 0])", "cast(chunk({}, 1, r), f16)"]
    stacked = rng.choice(views[:2]).format("t")
    return f"""
for l in range({layers}) {{
    tensor "a{{l}}" : {dtype}{shapes[0]}
    tensor "b{{l}}" : {dtype}{shapes[1]}
    if l % 3 != 1 {{ tensor "c{{l}}" : {rng.choice(["f32", "bf16"])}{shapes[2]} }}
}}
layout train on mesh(r = {rng.randint(1, 3)}) {{
    for t in tensors("*") {{ "{{t}}" = {source.format("t")} }}
}}
layout serve on mesh(copy = {rng.randint(1, 3)}, r = 2) at {rng.choice([0, 3])} {{
    a = stack([{stacked} for t in tensors("a*")], 0)
    for t in tensors("b*") {{ "{{t}}" = {rng.choice(views).format("t")} }}
    for t in tensors("c*") {{
        "{{t}}" = {rng.choice(views).format("t")}
        "{{t}}.again" = {rng.choice(views).format("t")}
    }}
}}
reshard train -> serve
"""


def deep_program(seed):
    rng = random.Random(seed)
    budget = affinec.StagingBudget(rng.choice([1000, 3000, 1 << 20]), 1 << 22)
    return compiled(deep_spec(seed), budget=budget, topology=rng.choice([None, slow_network(1)]))


def table_bytes(transfer, process):
    binding = transfer._bindings[process]
    return sum(steps.nbytes for steps in (binding.pack, binding.unpack, binding.local, *binding.last))


def test_deep_models_match_numpy_bit_for_bit():
    repeated = 0
    for seed in range(30):
        (program, samples), rng = deep_program(seed), random.Random(seed)
        sources = {rank: samples.sources(rank) for rank in range(program.source.size)}
        targets = {rank: filled(program.target, rank, POISON) for rank in range(program.target.size)}
        for buffers in [*sources.values(), *targets.values()] if seed % 3 == 0 else ():
            name = rng.choice(list(buffers))
            buffers[name] = scattered(buffers[name], rng)[0]
        transfer = LocalTransfer(program, sources, targets)
        transfer.run()
        assert [fault for rank in targets for fault in samples.faults(rank, targets[rank])] == [], seed
        tables = [bound for binding in transfer._bindings for bound in binding.unpack.parts]
        repeated += any(len(bound._tables[1]) > 2 for bound in tables)
    assert repeated >= 15


def test_the_line_has_the_members_in_the_order_that_sorting_a_list_of_them_gives():
    for seed in range(10):
        program, rng = deep_program(seed)[0], np.random.default_rng(seed)
        mine = program.schedule(program.size - 1)
        members, line = mine.members, mine.line
        columns = members.is_target, members.flow, alignment_order(members.sizes), members.tensor, members.in_template
        keys = list(rows_of(*columns))
        leaders = sorted(np.flatnonzero(members.leads).tolist(), key=keys.__getitem__)
        expected = [(member, element) for member in leaders for element in range(members.sizes[member])]
        assert list(rows_of(*line.member_at(np.arange(len(expected))))) == expected

        for start, stop in np.sort(rng.choice(len(expected) + 1, (5, 2), replace=False)):
            chunks, found = line.repeating_chunks(ints([start]), ints([stop])), [None] * (stop - start)
            chunks = line.unrolled(chunks, np.ones(len(chunks), dtype=bool))
            for member, first, end, distance in rows_of(chunks.member, chunks.start, chunks.stop, chunks.distance):
                found[distance : distance + end - first] = [(member, element) for element in range(first, end)]
            assert found == expected[start:stop]


def mixture_of_experts(layers, trainers=32):
    """The bytes of one server's tables, and the members that they copy."""
    program = affinec.compile(
        affinec.parse(f"""
for l in range({layers}) {{
    tensor "norm{{l}}" : bf16[{trainers}]
    tensor "q{{l}}" : bf16[{2 * trainers}, 16]
    for e in range(4) {{
        tensor "up{{l}}.{{e}}" : bf16[{trainers}, 32]
        tensor "down{{l}}.{{e}}" : bf16[{4 * trainers}, 8]
    }}
}}
layout train on mesh(r = {trainers}) {{ for t in tensors("*") {{ "{{t}}" = split(t, 0, r) }} }}
layout serve on mesh(r = 1) at {trainers} {{ for t in tensors("*") {{ "{{t}}" = t }} }}
reshard train -> serve
""")
    )
    transfer = LocalTransfer(program, {rank: filled(program.source, rank, 0) for rank in range(trainers)})
    return table_bytes(transfer, trainers), program.schedule(trainers).series.bounds[-1]


def test_ten_times_the_layers_in_as_many_messages_cost_at_most_twice_the_table_memory():
    (few, members), (many, more_members) = mixture_of_experts(4), mixture_of_experts(40)
    assert more_members == 10 * members
    assert 0 < many <= 2 * few


def test_a_plain_transfer_never_lists_its_members():
    program, samples = deep_program(1)
    transfer = LocalTransfer(program, {rank: samples.sources(rank) for rank in range(program.source.size)})
    for holdings in transfer._holdings.values():
        assert "members" not in vars(holdings.mine)
