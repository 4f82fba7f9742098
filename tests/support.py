"""What the tests of the compiler and the runtime share."""

import json
import random
from pathlib import Path

import torch

import affinec
from affinec.ir.topology import Link
from affinec.layouts.dsl.reference import Reference
from affinec.trial.run import filled
from affinec.trial.samples import Samples

CASES = sorted((Path(__file__).parent / "cases").glob("*.shard"))
POISON = 0xA5


def slow_network(per_node=2):
    """A cluster on which relaying pays even for tiny tensors."""
    return affinec.Topology(per_node, Link(1e9, 1e-9), Link(1e3, 1e-9))


def random_options(seed):
    """A budget, from one element up, and a topology."""
    rng = random.Random(seed)
    per_peer, total = rng.choice([8, 16, 24, 32, 100, 8 << 20]), rng.choice([64, 64, 100, 700, 256 << 20])
    topology = rng.choice([None, slow_network(1), slow_network(2), slow_network(3)])
    return {"budget": affinec.StagingBudget(per_peer, total), "topology": topology}


def compiled(text, **options):
    """The program, and data that comes from NumPy's views."""
    spec = affinec.parse(text)
    return affinec.compile(spec, **options), Samples(spec, Reference(text))


def rank_at(layout, process):
    return layout.processes.index(process) if process in layout.processes else None


def buffers_at(program, samples, process):
    """One process's sources and poisoned targets, and a function that lists what is wrong with the targets."""
    source, target = rank_at(program.source, process), rank_at(program.target, process)
    targets = filled(program.target, target, POISON)
    sources = {} if source is None else samples.sources(source)
    return sources, targets, lambda given=targets: [] if target is None else samples.faults(target, given)


def listed(path, side, layout):
    """A case's buffers, by rank, as its JSON file lists them. A source's padding is not zero."""
    result = {}
    for rank, buffers in json.loads(path.with_suffix(".json").read_text())[side].items():
        for name, (shape, dtype) in layout.shapes(int(rank)).items():
            values = torch.tensor(buffers[name]).reshape(shape)
            values = values.masked_fill(values == 0, 99) if side == "source" else values
            result.setdefault(int(rank), {})[name] = values.to(getattr(torch, dtype))
    return result


def same(got, wanted):
    """Whether two dicts of tensors have the same names, types, shapes and values."""
    return got.keys() == wanted.keys() and all(
        got[name].dtype == tensor.dtype and torch.equal(got[name].double(), tensor.double())
        for name, tensor in wanted.items()
    )


def scattered(tensor, rng):
    """A view with the tensor's values, permuted and spaced out in poisoned memory; and that memory, as bytes."""
    order = rng.sample(range(tensor.ndim), tensor.ndim)
    strides, reach = [0] * tensor.ndim, rng.choice([1, 1, 2])
    for axis in order:
        strides[axis] = reach
        reach = reach * max(tensor.shape[axis], 1) + rng.choice([0, 0, 3])
    offset = rng.randrange(4)
    memory = torch.full(((offset + reach) * tensor.element_size(),), POISON, dtype=torch.uint8)
    view = memory.view(tensor.dtype).as_strided(tensor.shape, strides, offset)
    integers = getattr(torch, f"int{8 * tensor.element_size()}")
    view.view(integers).copy_(tensor.view(integers))
    return view, memory


def counts(stats):
    """The figures that a run and its schedule share."""
    return stats.sent_bytes, stats.received_bytes, stats.local_copy_bytes, stats.rounds


def halves(rows=64, columns=48, ranks=2):
    """A spec that turns row shards of `w` into column shards, on the same processes."""
    return f"""
tensor w : f32[{rows}, {columns}]
layout rows on mesh(r = {ranks}) {{ w = split(w, 0, r) }}
layout columns on mesh(r = {ranks}) {{ w = split(w, 1, r) }}
reshard rows -> columns
"""
