"""Compiles what a group runs, from the source's layout and the workers' needs.

That is mostly one program. But staged buffers need memory of their own on a worker. If they are many, they follow in
further *instalments*, one for each layer. Those have `*` for the layer's number in their names, so that equal layers
share one program, and with it one set of connections and one arena.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from affinec.api.program import Program, compile
from affinec.ir.budget import StagingBudget
from affinec.ir.layout import LayoutIR, Spec
from affinec.ir.topology import Topology
from affinec.layouts.builder import LayoutBuilder, Shard, Sharding, merged_axes, row_major
from affinec.sync.needs import Needs, TensorSlice
from affinec.sync.quantized import ServedForm

MOST_STAGED_BYTES = 64 << 20
"""A worker that stages more than this gets it a layer at a time."""

_LAYER_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")

WorkerSlices = Sequence[Mapping[str, TensorSlice]]
"""By worker, then by the name of the buffer."""


class Instalment(NamedTuple):
    """One run of one program."""

    program: int  # its place in `Delivery.programs`
    sources: dict[str, str]  # by the program's name for a source buffer, the real one, where they differ
    targets: dict[str, str]  # the same for a tensor or a worker's buffer


class Delivery(NamedTuple):
    programs: list[Program]
    instalments: list[Instalment]


class DeliveryCompiler(NamedTuple):
    served: ServedForm
    trainers: int
    budget: StagingBudget | None
    topology: Topology | None

    def at_once(self, workers: Sequence[Needs]) -> Delivery:
        """One program that moves everything."""
        spec = self._spec(self.served, [needs.slices for needs in workers])
        return Delivery([self._compile(spec, self.budget)], [Instalment(0, {}, {})])

    def by_layer(self, workers: Sequence[Needs]) -> Delivery:
        """First what goes straight into the weights, and then each layer's staged buffers."""
        staged = [{name: needs.slices[name] for name in needs.staged} for needs in workers]
        direct = [
            {name: each for name, each in needs.slices.items() if name not in its_staged}
            for needs, its_staged in zip(workers, staged, strict=True)
        ]
        specs = [self._spec(self.served, direct)] if any(direct) else []
        instalments = [Instalment(0, {}, {}) for _ in specs]
        layers = [group_by_layer(buffers) for buffers in staged]
        numbers: dict[Hashable, int] = {}
        for layer in dict.fromkeys(layer for its_layers in layers for layer in its_layers):
            wanted = [
                {name: buffers[name] for name in its_layers.get(layer, ())}
                for buffers, its_layers in zip(staged, layers, strict=True)
            ]
            spec, sources, targets = self._layer_spec(wanted)
            number = numbers.setdefault((_geometry(spec.source), _geometry(spec.target)), len(specs))
            specs += [spec] if number == len(specs) else []
            instalments.append(Instalment(number, sources, targets))
        budget = self.budget or StagingBudget()
        share = replace(budget, total_bytes=max(budget.total_bytes // len(specs), 1))
        return Delivery([self._compile(spec, share) for spec in specs], instalments)

    def _compile(self, spec: Spec, budget: StagingBudget | None) -> Program:
        return compile(spec, budget=budget, topology=self.topology)

    def _spec(self, served: ServedForm, workers: WorkerSlices) -> Spec:
        """A target with a rank for each worker. It may leave anything behind, as checks.py has judged that."""
        builder = LayoutBuilder(served.tensors().values())
        holders = defaultdict[tuple[str, str, int], dict[int, TensorSlice]](dict)
        for rank, buffers in enumerate(workers):
            for name, each in buffers.items():
                holders[name, each.tensor, each.dtype][rank] = each
        shardings: dict[Hashable, Sharding] = {}
        for (name, tensor, _), by_rank in holders.items():
            key = tuple((rank, each.offset, each.shape, each.strides) for rank, each in by_rank.items())
            if key not in shardings:
                shardings[key] = builder.sharding({rank: _shard(each) for rank, each in by_rank.items()})
            builder.add(name, next(iter(by_rank.values())).dtype, shardings[key], [tensor])
        processes = range(self.trainers, self.trainers + len(workers))
        target = builder.finish("servers", (("worker", len(workers)),), processes)
        return served.spec_to(replace(target, drops=("*",)))

    def _layer_spec(self, workers: WorkerSlices) -> tuple[Spec, dict[str, str], dict[str, str]]:
        """The transfer of one layer's staged buffers, and the `sources` and `targets` of its instalment."""
        names = dict.fromkeys(each.tensor for buffers in workers for each in buffers.values())
        layer, new_source, new_tensor = _layer_of(self.served, names)
        new_target = _without_layer_numbers(dict.fromkeys(name for buffers in workers for name in buffers))
        renamed = [
            {new_target[name]: each._replace(tensor=new_tensor[each.tensor]) for name, each in buffers.items()}
            for buffers in workers
        ]
        sources = {new: old for old, new in new_source.items()}
        return self._spec(layer, renamed), sources, {new: old for old, new in (new_tensor | new_target).items()}


def stages_much(needs: Needs) -> bool:
    staged = map(needs.slices.__getitem__, needs.staged)
    return sum(math.prod(each.shape) * each.dtype.size for each in staged) > MOST_STAGED_BYTES


def _shard(each: TensorSlice) -> Shard:
    axes = merged_axes(zip(each.shape, each.strides, row_major(each.shape), strict=True))
    return Shard(each.shape, [] if 0 in each.shape else [(0, None, each.offset, 0, axes)])


def group_by_layer(names: Iterable[str]) -> dict[str, list[str]]:
    """Tensors outside the layers go by module."""
    layers = defaultdict[str, list[str]](list)
    for name in names:
        number = _LAYER_NUMBER.search(name)
        layers[name[: number.end()] if number else name.rpartition(".")[0]].append(name)
    return layers


def _without_layer_numbers(names: Collection[str]) -> dict[str, str]:
    """The new name of each. They stay as they are if two would be the same."""
    renamed = {name: _LAYER_NUMBER.sub("*", name, count=1) for name in names}
    return renamed if len(set(renamed.values())) == len(renamed) else {name: name for name in names}


def _layer_of(served: ServedForm, names: Collection[str]) -> tuple[ServedForm, dict[str, str], dict[str, str]]:
    """The part of the source that gives these tensors, and the new names of its buffers and of all its tensors."""
    source, wanted = served.source, {each for name in names for each in served.made_from(name)}
    buffers = [buffer for buffer in source.buffers if any(part.tensor in wanted for part in buffer.parts)]
    new_buffer = _without_layer_numbers(dict.fromkeys(buffer.name for buffer in buffers))
    held = [part.tensor for buffer in buffers for part in buffer.parts]
    new_tensor = _without_layer_numbers(dict.fromkeys([*held, *names]))
    layer = replace(
        source,
        tensors={new: source.tensors[old]._replace(name=new) for old in held for new in [new_tensor[old]]},
        buffers=tuple(
            buffer._replace(
                name=new_buffer[buffer.name],
                parts=tuple(part._replace(tensor=new_tensor[part.tensor]) for part in buffer.parts),
            )
            for buffer in buffers
        ),
    )
    quantized = frozenset(new_tensor[name] for name in held if name in served.quantized)
    return served._replace(source=layer, quantized=quantized), new_buffer, new_tensor


def _geometry(layout: LayoutIR) -> Hashable:
    """Equal for layouts that differ only in the lines of a spec that they came from."""

    def by_value(fields: Iterable[object]) -> Hashable:
        return tuple(getattr(field, "key", field) for field in fields)

    tensors = tuple(tensor._replace(span=None) for tensor in layout.tensors.values())
    buffers = tuple((by_value(b._replace(parts=(), span=None)), *map(by_value, b.parts)) for b in layout.buffers)
    return tensors, buffers
