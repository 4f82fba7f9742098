"""Evaluates names, strings, lists and loops, for many ranks at once. operators.py and calls.py add the rest."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from operator import call
from typing import Any, NamedTuple

from affinec.errors import AffinecError, LimitError, SpecError, suggest
from affinec.ir.layout import Tensor
from affinec.layouts.dsl.algebra import Algebra
from affinec.layouts.dsl.catalog import Catalog
from affinec.layouts.dsl.hints import CONSTANT_SPELLINGS, NO_SLICES
from affinec.layouts.dsl.limits import MAX_NAME, LoopProgress, StepMeter, check_list
from affinec.layouts.dsl.loops import GroupedItems, ItemsDiffer, Loops, OneAtATime, PendingDeclaration
from affinec.layouts.dsl.per_item import PerItem, examples, kind_of
from affinec.layouts.dsl.ranks import Ranks, sample
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import (
    CONSTANTS,
    NONE,
    TYPES,
    MeshAxis,
    NoValue,
    Place,
    Ratio,
    TypeValue,
    View,
    truth,
)

_SUGGEST_AMONG = 200


Items = Sequence[Any] | GroupedItems


class Choice(NamedTuple):
    """What `let` binds where ranks differ in more than geometry. A statement that reads it forks."""

    which: Any
    values: Sequence[Any]


class Expressions:
    """The method `_on_KIND` evaluates the nodes of that kind, as with `ast.NodeVisitor`."""

    integers: tuple[type, ...] = (int,)

    def __init__(self, algebra: Any = None) -> None:
        """`algebra` replaces the operations on views, for an evaluator whose views never vary by rank."""
        self.meter = StepMeter()
        self.ranks = Ranks(self.meter)
        self.loops = Loops(self.meter)
        self.algebra: Any = algebra or Algebra(self.meter)
        self.catalog = Catalog(self.meter, self.algebra.whole)
        self.map: Callable[..., Any] = call if algebra else self.ranks.map
        self.is_compiler = algebra is None  # the others take no short cut
        self.results: dict[tuple[Any, ...], Any] = {}  # of calls of functions
        self.layout: Any = None  # the one whose body is running
        self.scope: dict[str, Any] = {}
        self.params: dict[str, Any] = {}
        self._handler = cache(lambda kind: getattr(self, f"_on_{kind.lower()}"))

    def evaluate(self, node: Node) -> Any:
        try:
            return self._handler(node.kind)(node)
        except AffinecError as error:
            error.labels = error.labels or tuple(node.at())
            raise

    def uniform(self, value: Any) -> Any:
        """The one value that all current ranks and items have."""
        if type(value) is PerItem:
            raise ItemsDiffer.of(value)
        return self.ranks.uniform(value)

    def given(self, value: Any) -> Any:
        """A top-level integer that is read only to size the mesh or place it."""
        return value

    def describe(self, value: Any) -> str:
        if isinstance(value, View):
            return f"the tensor `{value.name}`" if value.is_tensor else "a view"
        if type(value) is str:
            return f'the string "{value[:80]}"'
        kinds = {tuple: "a list", NoValue: "None", Place: "a `place`", Ratio: "a fraction", TypeValue: "a dtype"}
        kind = kinds.get(type(sample(value)), "an integer")
        return f"the {kind.split()[1]} {value}" if isinstance(value, int | Ratio | TypeValue) else kind

    def expect(self, value: Any, kinds: tuple[type, ...], wanted: str, node: Node | None = None) -> Any:
        if type(value) not in kinds and type(sample(value)) not in kinds:
            if type(value) is PerItem:  # so an operation that does not know of them never gets one
                raise ItemsDiffer.of(value)
            hint = "`/` makes a fraction; `//` divides integers" if type(sample(value)) is Ratio else ""
            if type(value) is View and str in kinds:
                hint = NO_SLICES if node and node.kind == "index" else "the name of a tensor is `t.name`"
            raise SpecError(f"expected {wanted}, found {self.describe(value)}", node.at() if node else (), help=hint)
        return value

    def expect_each(self, value: Any, kinds: tuple[type, ...], wanted: str, node: Node | None = None) -> Any:
        """Like `expect`, but the value may differ by item."""
        return value if kind_of(value) in kinds else self.expect(value, kinds, wanted, node)

    def integer(self, node: Node) -> Any:
        value = self.evaluate(node)
        return value if type(value) is int else self.expect(value, self.integers, "an integer", node)

    def number(self, value: Any, node: Node | None = None) -> Any:
        return self.expect(value, (*self.integers, Ratio), "a number", node)

    def view(self, node: Node) -> View:
        value = self.evaluate(node)
        return value if type(value) is View else self.expect(self.as_view(value, node), (View,), "a view", node)

    def as_view(self, value: Any, node: Node) -> Any:
        """Where a view is expected, a string means the tensor of that name."""
        if kind_of(value) is not str:
            return value
        if (view := self.catalog.view(value)) is None:
            raise self._unknown("tensor", self.uniform(value), self.catalog.names(), node)
        return view

    def string(self, node: Node) -> str:
        value = self.evaluate(node)
        return value if type(value) is str else self.expect(value, (str,), "a string", node)

    def name_in(self, value: Any) -> Any:
        """A string itself, or the name of a whole tensor."""
        return value.name if type(value) is View else value if kind_of(value) is str else None

    def items(self, node: Node, kinds: tuple[type, ...] = (), wanted: str = "") -> tuple[Any, ...]:
        """A list, all of whose items are of `kinds` if those are given."""
        items = self.expect(self.evaluate(node), (tuple,), "a list", node)
        if kinds:
            self.meter.spend(len(items))
            if View in kinds and not {str, PerItem}.isdisjoint(map(type, items)):
                places = node.children if node.kind == "list" else [node] * len(items)
                items = tuple(map(self.as_view, items, places))
            for item in items:
                if type(item) not in kinds:
                    self.expect(item, kinds, f"{wanted} in this list", node)
        return items

    def sizes(self, node: Node) -> tuple[Any, ...]:
        return self.items(node, self.integers, "integers")

    def dtype(self, node: Node, kinds: tuple[type, ...] = (TypeValue,)) -> Any:
        """Here the name of a dtype means that dtype even if a tensor has the same name."""
        if node.kind == "NAME" and node.value not in self.scope and node.value not in self.params:
            if node.value in TYPES:
                return TYPES[node.value]
            if node.value not in CONSTANTS:
                hint = suggest(node.value, [*TYPES, *self.params]) or f"the dtypes are {' '.join(islice(TYPES, 12))}"
                raise SpecError(f"unknown dtype `{node.value}`", node.at(), help=hint)
        return self.uniform(self.expect(self.evaluate(node), kinds, "a dtype", node))

    def mesh_axis(self, node: Node) -> MeshAxis | None:
        if node.kind == "conditional":
            return self.mesh_axis(node.children[0 if self.holds(node.children[1]) else 2])
        found = self.scope.get(node.value) if node.kind == "NAME" else None
        if type(found) is Choice:
            found = found.values[self.uniform(found.which)]
        return found if type(found) is MeshAxis else None

    def bound_value(self, node: Node) -> Any:
        """What a name is bound to for this expression. A mesh axis stays one."""
        if node.kind == "conditional":
            return self.bound_value(node.children[0 if self.holds(node.children[1]) else 2])
        if node.kind == "NAME" and (value := self.scope.get(node.value)) is not None:
            return value.values[self.uniform(value.which)] if type(value) is Choice else value
        return self.evaluate(node)

    def unpacked(self, pattern: Node, value: Any) -> dict[str, Any]:
        """The value of each name of a pattern such as `x` or `i, [a, b]`."""
        if pattern.kind == "NAME":
            return {pattern.value: value}
        value = value.coordinate if type(value) is MeshAxis else value
        if len(self.expect(value, (tuple,), "a list to unpack", pattern)) != len(pattern.children):
            raise SpecError(f"a list of {len(value)} does not unpack into {len(pattern.children)} names", pattern.at())
        names: dict[str, Any] = {}
        for part, item in zip(pattern.children, value, strict=True):
            names |= self.unpacked(part, item)
        return names

    def is_true(self, value: Any, node: Node | None = None) -> bool:
        if type(value) in (int, tuple, str):
            return bool(value)
        if value is NONE:
            return False
        if type(value) is PerItem:
            return self.uniform(self.loops.map(truth, value)) == 1
        return self.uniform(self.map(truth, self.expect(value, (*self.integers, Ratio), "a condition", node))) == 1

    def holds(self, node: Node) -> bool:
        value = self.evaluate(node)
        return value != 0 if type(value) is int else self.is_true(value, node)

    def text(self, node: Node) -> Any:
        """A name, or a string with its holes filled."""
        if node.kind == "NAME":
            return node.value
        parts = [node.value[0]]
        for number, hole in enumerate(node.children, 1):
            value = self.evaluate(hole)
            shown = value if type(value) in (str, int, PerItem) else self.name_in(value) or self.show(value, hole)
            parts += shown, node.value[number]
        text = self.loops.format(parts)
        if max(map(len, examples(text))) > MAX_NAME:
            raise LimitError(f"this string is over the limit of {MAX_NAME:,} characters", node.at())
        return text

    def show(self, value: Any, node: Node, depth: int = 0) -> str:
        if type(value) is tuple:
            text = ""
            for item in value:
                if len(text) > MAX_NAME // 2 or depth > 4:
                    text += ", ..."
                    break
                text += (", " if text else "") + self.show(item, node, depth + 1)
            self.meter.spend(len(text))
            return f"[{text}]" if depth else text
        if type(value) is View and value.is_tensor:
            return self.uniform(value.name)
        if type(value) in (View, Place):
            message = f"{self.describe(value)} has no name to put in a string; only a tensor has"
            raise SpecError(message, node.at(), help=NO_SLICES if node.kind == "index" else "")
        return str(self.uniform(value))

    def iterate(self, pattern: Node, items: Sequence[Any], cost: int) -> Iterator[None]:
        """Binds a pattern to each item in turn. The caller restores the scope and the meter's loops."""
        self.scope = scope = dict(self.scope)
        loop, weight = LoopProgress(len(items), self.meter.steps), self.loops.weight
        self.meter.loops.append(loop)
        self.meter.spend(len(scope) // 16)
        for item in items:
            if pattern.kind == "NAME":
                scope[pattern.value] = item
            else:
                scope.update(self.unpacked(pattern, item))
            self.meter.spend(cost * weight)
            yield
            loop.done += 1
        self.meter.loops.pop()

    def loop_items(self, node: Node) -> Items:
        return self.items(node)

    def run_loop(self, pattern: Node, items: Items, cost: int, body: Callable[[], list[Any]]) -> list[Any]:
        """What `body` gives for each item, end to end. Items that are alike are evaluated together."""
        can_try = self.is_compiler and self.loops.can_take(len(items))
        if can_try and (results := self._together(pattern, items, cost, body)) is not None:
            return results
        scope, results = self.scope, []
        for _ in self.iterate(pattern, items.listed() if isinstance(items, GroupedItems) else items, cost):
            results += body()
            check_list(len(results))
        self.scope = scope
        return results

    def _together(self, pattern: Node, items: Items, cost: int, body: Callable[[], list[Any]]) -> Any:
        """None if the items must go one at a time. So they do after an error, which then names the item at fault."""
        before, loops = (self.scope, self.ranks.current, self.ranks.at_fault, self.results), len(self.meter.loops)
        searches = self.catalog.searches

        def run(item: Any) -> list[Any]:
            self.meter.spend(cost * self.loops.weight + len(self.scope) // 16)
            # A remembered call would not derive its tensors again, and other items may be the first to need them.
            self.scope, self.results = self.scope | self.unpacked(pattern, item), {}
            try:
                return body()
            finally:
                self.scope, self.ranks.current, self.ranks.at_fault, self.results = before
                del self.meter.loops[loops:]

        try:
            if (outcome := self.loops.together(items, run)) is None:
                return None
            results, declared = outcome
            tensors = [each for each in declared if not each.example.derived] if self.layout is None else []
            names = [name for each in tensors for name in examples(each.name)]
            if names and (self.catalog.searches > searches or not {*TYPES, *CONSTANTS}.isdisjoint(names)):
                return None  # later items might have found the tensors of earlier ones
            self.commit(declared)
        except (AffinecError, OneAtATime, RecursionError):
            if self.loops.shape:
                raise
            return None
        return results

    def declare(self, example: Any, name: Any, references: Sequence[Any] = ()) -> None:
        """Declares a tensor or a buffer for each item. The arguments are those of a `PendingDeclaration`."""
        self.meter.spend((16 + 3 * len(references)) * math.prod(self.loops.shape))
        if self.loops.shape:
            self.loops.declare(example, name, references)
        else:
            self.commit_one(example)

    def commit_one(self, declared: Any) -> None:
        self.catalog.declare_one(declared)

    def commit(self, declarations: Sequence[PendingDeclaration]) -> None:
        """After an error, nothing but derived tensors has been declared."""
        if tensors := [each for each in declarations if type(each.example) is Tensor]:
            self.catalog.declare(tensors)

    def _unknown(self, what: str, name: str, known: Iterator[str], node: Node) -> SpecError:
        # `suggest` is slow on a million names, so it gets those that share most letters at either end.
        def shared(other: str) -> int:
            return sum(map(str.__eq__, name, other)) + sum(map(str.__eq__, name[::-1], other[::-1]))

        near = sorted(known, key=shared, reverse=True)[: _SUGGEST_AMONG if len(name) < 100 else 5]
        return SpecError(f"unknown {what} `{name}`", node.at(), help=suggest(name, near))

    def _on_number(self, node: Node) -> int:
        return node.value

    def _on_nothing(self, node: Node) -> None:
        return None

    def _on_name(self, node: Node) -> Any:
        name = node.value
        value = self.scope.get(name)
        if value is None:
            value = self.params.get(name)
            if value is None and (value := self.catalog.view(name) or TYPES.get(name)) is None:
                if name in CONSTANTS:
                    return CONSTANTS[name]
                if f"{name}()" in self.scope:
                    raise SpecError(f"`{name}` is a function, which can only be called")
                if name in CONSTANT_SPELLINGS:
                    raise SpecError(f"unknown name `{name}`", help=f"write `{CONSTANT_SPELLINGS[name]}`")
                types = TYPES if len(name) > 1 else ()
                raise self._unknown("name", name, chain(self.scope, self.params, self.catalog.names(), types), node)
        if type(value) is Choice:
            value = value.values[self.uniform(value.which)]
        return value.coordinate if type(value) is MeshAxis else value

    def _on_string(self, node: Node) -> str:
        return self.text(node) if node.children else node.value[0]

    def _on_tuple(self, node: Node) -> None:
        raise SpecError("there are no tuples", help=f"write a list: `[{node.text[1:-1].strip()[:80]}]`")

    def _on_list(self, node: Node) -> tuple[Any, ...]:
        return tuple([self.evaluate(child) for child in node.children])

    def _on_comprehension(self, node: Node) -> tuple[Any, ...]:
        scope, loops = self.scope, len(self.meter.loops)
        try:
            return tuple(self._comprehend(node, 1))
        finally:
            self.scope = scope
            del self.meter.loops[loops:]

    def _comprehend(self, node: Node, place: int) -> list[Any]:
        """The results of the clauses from `place` on."""
        if place == len(node.children):
            return [self.evaluate(node.children[0])]
        if (clause := node.children[place]).kind != "each":
            return self._comprehend(node, place + 1) if self.holds(clause) else []
        pattern, items = clause.children
        return self.run_loop(
            pattern, self.loop_items(items), node.size - clause.size, partial(self._comprehend, node, place + 1)
        )

    def _on_conditional(self, node: Node) -> Any:
        return self.evaluate(node.children[0 if self.holds(node.children[1]) else 2])
