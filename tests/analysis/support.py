"""Programs and clusters for the tests of the analyses."""

import random

import affinec
from affinec.ir.topology import Copier, Link
from tests.random_specs import random_spec
from tests.support import random_options

HALVES = """
param N = 64
tensor w : bf16[N, 32]
layout rows on mesh(r = 2) { w = split(w, 0, r) }
layout columns on mesh(r = 2) { w = split(w, 1, r) }
reshard rows -> columns
"""


def llama(layers, hidden, intermediate, key_values, vocabulary, trainers, replicas, tp):
    """FSDP to replicas of TP on the processes after the trainers."""
    return f"""
tensor embed : bf16[{vocabulary}, {hidden}]
tensor head : bf16[{vocabulary}, {hidden}]
for i in range({layers}) {{
    tensor "{{i}}.q.rows" : bf16[{hidden}, {hidden}]
    tensor "{{i}}.k.rows" : bf16[{key_values}, {hidden}]
    tensor "{{i}}.v.rows" : bf16[{key_values}, {hidden}]
    tensor "{{i}}.gate.rows" : bf16[{intermediate}, {hidden}]
    tensor "{{i}}.up.rows" : bf16[{intermediate}, {hidden}]
    tensor "{{i}}.o.columns" : bf16[{hidden}, {hidden}]
    tensor "{{i}}.down.columns" : bf16[{hidden}, {intermediate}]
    tensor "{{i}}.norm" : bf16[{hidden}]
}}
layout train on mesh(dp = {trainers}) {{
    for t in tensors("*") {{ "{{t}}" = chunk(t, 0, dp) }}
}}
layout serve on mesh(replica = {replicas}, tp = {tp}) at {trainers} {{
    for t in [embed, head] + tensors("*.rows") {{ "{{t}}" = split(t, 0, tp) }}
    for t in tensors("*.columns") {{ "{{t}}" = split(t, 1, tp) }}
    for t in tensors("*.norm") {{ "{{t}}" = t }}
}}
reshard train -> serve
"""


def random_program(seed):
    return affinec.compile(affinec.parse(random_spec(seed, seed % 2 == 1, 6)), **random_options(seed))


def random_topology(seed):
    rng = random.Random(seed)

    def link(shared):
        costs = rng.choice([0, 1e-6]), rng.choice([0, 0.4, 1])
        return Link(10 ** rng.uniform(5, 9), rng.choice([0, 10 ** rng.uniform(-8, -4)]), *costs, shared)

    copier = Copier(10 ** rng.uniform(5, 12), rng.choice([0, 1e-7]), rng.choice([0, 1e-8]))
    return affinec.Topology(rng.randint(1, 6), link(rng.random() < 0.3), link(False), copier, rng.choice([0, 1e-5]))
