"""Evaluates the body of a layout once for all of its ranks, into the buffers of the IR."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from affinec.errors import AffinecError, LimitError, SpecError
from affinec.ir.layout import Buffer, LayoutIR
from affinec.layouts.builder import LayoutBuilder, Shard, Sharding
from affinec.layouts.dsl.config import ModelConfig
from affinec.layouts.dsl.forms import Form
from affinec.layouts.dsl.limits import MAX_BUFFERS
from affinec.layouts.dsl.ranks import RankSet, Varying
from affinec.layouts.dsl.statements import DeclaredLayout, Statements, merge_key
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import View


class Evaluator(Statements):
    """The compiler's evaluator. `Symbolic` and the NumPy reference run the same statements on other kinds of view."""

    def __init__(self, params: Mapping[str, object] | None, config: ModelConfig | None = None) -> None:
        super().__init__(params, config)
        self._builder = LayoutBuilder()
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
        span, tensors = header.node.children[0].span, self.catalog.tensors
        if others := self.catalog.derived.keys() - header.held:  # a layout has only the derived tensors that it holds
            tensors = dict(tensors)
            for name in others:
                del tensors[name]
        return LayoutIR(header.name, header.mesh, header.processes, tensors, tuple(header.buffers), patterns, span)

    def run_layout(self, header: DeclaredLayout) -> None:
        outer = self.ranks.current
        self.bind_axes(header, self.ranks.enter(header.sizes))
        everyone = self.ranks.current
        try:
            self.evaluate(header.node.children[-1])
        except AffinecError as error:
            error.message += self._context(header, everyone)
            error.args = (error.message,)
            raise
        header.buffers += self._builder.finish(header.name, header.mesh, header.processes).buffers
        header.held = {part.tensor for buffer in header.buffers for part in buffer.parts}
        self.ranks.current = outer

    def require_all_held(self, header: DeclaredLayout, advice: str) -> None:
        bases = {base for name, base in self.catalog.derived.items() if name in header.held}
        left = [name for name in self.catalog.views if name not in bases and name not in header.held]
        left = [name for name in left if self.catalog.tensors[name].numel]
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
        self.declare(partial(sharding.buffer, forms[0].dtype, node.span), name, *tensors)

    def commit(self, declared: Sequence[Any]) -> None:
        super().commit(declared)
        buffers = [each for each in declared if type(each) is Buffer]
        if len(self._builder.buffers) + len(buffers) > MAX_BUFFERS:
            raise LimitError(f"the layout has more than {MAX_BUFFERS:,} distinct buffers, which is the limit")
        if len(buffers) == 1:  # if there is such a rank, `extend` raises
            self.ranks.at_fault = self._builder.first_holder(buffers[0].name, buffers[0].spread)
        self._builder.extend(buffers)
