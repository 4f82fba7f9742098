"""Evaluates the body of a layout once for all of its ranks, into the buffers of the IR."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from affinec.errors import AffinecError, LimitError, SpecError
from affinec.geometry.columns import (
    Bools,
    are_distinct,
    bounds_of,
    changes,
    distinct,
    distinct_runs,
    gather_runs,
    ints,
    numbered,
    order_by,
)
from affinec.ir.declared import Declarations, Declared
from affinec.ir.layout import Buffer, LayoutIR
from affinec.layouts.builder import LayoutBuilder, Shard, Sharding
from affinec.layouts.dsl.config import ModelConfig
from affinec.layouts.dsl.forms import Form
from affinec.layouts.dsl.limits import MAX_BUFFERS
from affinec.layouts.dsl.loops import PendingDeclaration, in_order
from affinec.layouts.dsl.per_item import example
from affinec.layouts.dsl.ranks import RankSet, Varying
from affinec.layouts.dsl.statements import DeclaredLayout, Statements, merge_key
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import View


class Evaluator(Statements):
    """The compiler's evaluator. `Symbolic` and the NumPy reference run the same statements on other kinds of view."""

    def __init__(self, params: Mapping[str, object] | None, config: ModelConfig | None = None) -> None:
        super().__init__(params, config)
        self._builder = LayoutBuilder()
        self._buffers = Declared[Buffer]()  # of the layout whose body is running
        self._shardings: dict[Form | Varying, Sharding] = {}
        self._building: str | None = None  # the name of the buffer, for errors

    def release(self) -> None:
        """Frees the forms at once, so that the next stage does not share the memory with them."""
        self.ranks.forget()
        self.forget_calls()
        self._builder, self._shardings, self.scope = LayoutBuilder(), {}, {}

    def finish(self, header: DeclaredLayout, drops: bool) -> LayoutIR:
        """Waits for the end of the file, since tensors and drops may be declared after a layout."""
        patterns = tuple(dict.fromkeys(self.drops)) if drops else ()
        tensors = self.catalog.tensors
        own = np.flatnonzero(self._held(header) | ~tensors.are_derived(np.arange(len(tensors))))
        fields = {"name": header.name, "mesh": header.mesh, "processes": header.processes, "drops": patterns}
        declarations = Declarations(tensors, own, header.buffers)
        return LayoutIR.of(**fields, span=header.node.children[0].span, declarations=declarations)

    def _held(self, header: DeclaredLayout) -> Bools:
        """By tensor."""
        held = np.zeros(len(self.catalog.tensors), bool)
        held[header.buffers.references] = True
        return held

    def run_layout(self, header: DeclaredLayout) -> None:
        outer = self.ranks.current
        self.bind_axes(header, self.ranks.enter(header.sizes))
        everyone = self.ranks.current
        header.buffers = self._buffers = Declared[Buffer]()
        try:
            self.evaluate(header.node.children[-1])
            self._refuse_twins()
        except AffinecError as error:
            error.message += self._context(header, everyone)
            error.args = (error.message,)
            raise
        self.ranks.current = outer

    def _refuse_twins(self) -> None:
        """Buffers of one name must be on different ranks."""
        buffers, builder = self._buffers, LayoutBuilder()
        if are_distinct(ints(buffers.names.codes)):
            return
        name, _ = distinct(ints(buffers.names.codes))
        rows = order_by(name)
        rows = rows[np.bincount(name)[name[rows]] > 1]
        # One name stands for all whose buffers have the same spreads.
        bounds = np.append(np.flatnonzero(changes(name[rows])), len(rows))
        spreads = numbered(each.spread for each in buffers.examples)[buffers.example_of[rows]]
        _, examples = distinct_runs(bounds, spreads)
        rows = np.sort(rows[gather_runs(bounds, examples)[1]])
        for text, number in zip(buffers.names.texts(rows), buffers.example_of[rows].tolist(), strict=True):
            buffer = buffers.examples[number]._replace(name=text)
            self.ranks.at_fault = builder.first_holder(text, buffer.spread)  # if there is one, `extend` raises
            builder.extend([buffer])

    def require_all_held(self, header: DeclaredLayout, advice: str) -> None:
        tensors, held = self.catalog.tensors, self._held(header)
        held[tensors.references[held]] = True
        rows = np.flatnonzero(~held)
        left = [tensor.name for tensor in tensors.at(rows[~tensors.are_derived(rows)]) if tensor.numel]
        if unknown := [name for name in left if not any(fnmatchcase(name, pattern) for pattern in self.drops)]:
            message = f"`{header.name}` does not know {len(unknown)} of the tensors, such as {', '.join(unknown[:3])}"
            raise SpecError(message, help=advice)

    def _context(self, header: DeclaredLayout, everyone: RankSet) -> str:
        """Says which buffer an error is about, and on which rank if not on all."""
        rank = self.ranks.at_fault
        if rank is None and self.ranks.current is not everyone:
            rank = int(self.ranks.current.ranks[0])
        notes = [f"buffer `{self._building}`"] if self._building else []
        if rank is not None:
            position = np.unravel_index(rank, header.sizes)
            where = ", ".join(f"{axis} = {at}" for (axis, _), at in zip(header.mesh, position, strict=True))
            notes.append(f"on rank {rank} of `{header.name}`, where {where}")
        return f" ({' '.join(notes)})" if notes else ""

    def _named_view(self, name: Node, view: Node) -> tuple[str, View]:
        self._building = None
        self._building = self.name(name)
        return self._building, self.view(view)

    def run_buffer(self, header: DeclaredLayout, name: Node, view: Node) -> None:
        cases = self.ranks.cases(self._named_view, name, view)
        self._building = None
        if len(cases) == 1:
            ranks, (text, value) = cases[0]
            self._add(name, text, ranks, self.ranks.narrowed(value.form), value.tensors)
            return
        # Ranks that were evaluated apart share a buffer again if they differ only in geometry.
        self.meter.spend(len(cases) * view.size)
        self.loops.require_distinct(text for _, (text, _) in cases)
        self.loops.require_distinct(tensor for _, (_, value) in cases for tensor in value.tensors)
        alike: dict[tuple[Any, ...], list[tuple[RankSet, Any]]] = {}
        for ranks, (text, value) in cases:
            alike.setdefault((text, *merge_key(value)), []).append((ranks, value.form))
        for (text, tensors, *_), forms in alike.items():
            self._add(name, text, *self.ranks.merge(forms), tensors)

    def _add(self, node: Node, name: str, ranks: RankSet, form: Any, tensors: tuple[str, ...]) -> None:
        """A varying form must be over just `ranks`."""
        spread, forms = (form.partition.spread, form.values) if type(form) is Varying else (ranks.spread, [form])
        if (sharding := self._shardings.get(form)) is None:
            shards = [Shard(each.shape, each.pieces) for each in forms]
            self.meter.spend(sum(4 + 3 * len(shard.pieces) for shard in shards))
            sharding = self._shardings[form] = self._builder.sharding_by_variant(spread, shards)
        elif sharding.spread is not spread:  # the same form on other ranks
            sharding = sharding._replace(spread=spread)
        first = sharding.buffer(forms[0].dtype, node.span, example(name), *map(example, tensors))
        self.declare(first, name, [tensors[slot] for slot, *_ in sharding.parts])

    def _check_room(self, more: int) -> None:
        if len(self._buffers) + more > MAX_BUFFERS:
            raise LimitError(f"the layout has more than {MAX_BUFFERS:,} distinct buffers, which is the limit")

    def commit_one(self, declared: Any) -> None:
        if type(declared) is not Buffer:
            return super().commit_one(declared)
        self._check_room(1)
        self._buffers.append(declared, [self.catalog.tensors.names.row_of(part.tensor) for part in declared.parts])

    def commit(self, declarations: Sequence[PendingDeclaration]) -> None:
        super().commit(declarations)
        if buffers := [each for each in declarations if type(each.example) is Buffer]:
            order, example_of, codes = in_order(buffers, self._buffers.names)
            self._check_room(len(order))
            held = [np.moveaxis(self.catalog.rows_of(each.references, each.shape), 0, -1).ravel() for each in buffers]
            parts = np.repeat([len(each.references) for each in buffers], [len(each.places) for each in buffers])
            references = np.concatenate(held)[gather_runs(bounds_of(parts), order)[1]]
            self._buffers.extend([each.example for each in buffers], example_of, codes, references)
