"""Evaluates expressions, for many ranks at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import chain, islice
from operator import call, contains, eq
from typing import Any, NamedTuple

from affinec.errors import AffinecError, LimitError, SpecError, suggest
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import Tensor
from affinec.layouts.dsl.algebra import Algebra
from affinec.layouts.dsl.catalog import Catalog
from affinec.layouts.dsl.hints import CONSTANT_SPELLINGS, NO_SLICES, for_arithmetic, how_to_write
from affinec.layouts.dsl.limits import MAX_NAME, LoopProgress, StepMeter, check_list
from affinec.layouts.dsl.loops import ItemsDiffer, Loops, OneAtATime, PerItem, kind_of, listed
from affinec.layouts.dsl.ranks import Ranks, Varying, sample
from affinec.layouts.dsl.strings import check_string
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import (
    CONSTANTS,
    NONE,
    OPERATORS,
    TYPES,
    MeshAxis,
    NoValue,
    Place,
    Ratio,
    TypeValue,
    View,
    shape_text,
    truth,
)

_SUGGEST_AMONG = 200
_SETS_KEPT = 16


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
        self.catalog = Catalog(self.meter)
        self.algebra: Any = algebra or Algebra(self.meter)
        self.map: Callable[..., Any] = call if algebra else self.ranks.map
        self.is_compiler = algebra is None  # the others take no short cut
        self.results: dict[tuple[Any, ...], Any] = {}  # of calls of functions
        self.layout: Any = None  # the one whose body is running
        self.scope: dict[str, Any] = {}
        self.params: dict[str, Any] = {}
        self._members: dict[int, tuple[Any, ...]] = {}  # by id: a list, the types of its items, and their set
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
        if type(value) is PerItem:
            return self.loops.map(self.as_view, value, node)
        if type(value) is not str:
            return value
        if value not in self.catalog.views:
            raise self._unknown("tensor", value, iter(self.catalog.views), node)
        return self.catalog.views[value]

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
        text = self.loops.map(("{}" * len(parts)).format, *parts)
        if max(map(len, listed(text))) > MAX_NAME:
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

    def run_loop(self, pattern: Node, items: Sequence[Any], cost: int, body: Callable[[], list[Any]]) -> list[Any]:
        """What `body` gives for each item, end to end. Items that are alike are evaluated together."""
        can_try = self.is_compiler and self.loops.can_take(len(items))
        if can_try and (results := self._together(pattern, items, cost, body)) is not None:
            return results
        scope, results = self.scope, []
        for _ in self.iterate(pattern, items, cost):
            results += body()
            check_list(len(results))
        self.scope = scope
        return results

    def _together(self, pattern: Node, items: Sequence[Any], cost: int, body: Callable[[], list[Any]]) -> Any:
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
            names = [each.name for each in declared if not each.derived] if self.layout is None else []
            if names and (self.catalog.searches > searches or not {*TYPES, *CONSTANTS}.isdisjoint(names)):
                return None  # later items might have found the tensors of earlier ones
            self.commit(declared)
        except (AffinecError, OneAtATime, RecursionError):
            if self.loops.shape:
                raise
            return None
        return results

    def declare(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Declares the tensor or the buffer that `make` gives."""
        self.meter.spend((7 + 3 * len(arguments)) * math.prod(self.loops.shape))
        if self.loops.shape:
            self.loops.declare(make, *arguments)
        else:
            self.commit([make(*arguments)])

    def commit(self, declared: Sequence[Any]) -> None:
        """After an error, nothing but derived tensors has been declared."""
        self.catalog.declare([each for each in declared if type(each) is Tensor], self.algebra.whole)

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
            if value is None and (value := self.catalog.views.get(name) or TYPES.get(name)) is None:
                if name in CONSTANTS:
                    return CONSTANTS[name]
                if f"{name}()" in self.scope:
                    raise SpecError(f"`{name}` is a function, which can only be called")
                if name in CONSTANT_SPELLINGS:
                    raise SpecError(f"unknown name `{name}`", help=f"write `{CONSTANT_SPELLINGS[name]}`")
                types = TYPES if len(name) > 1 else ()
                raise self._unknown("name", name, chain(self.scope, self.params, self.catalog.views, types), node)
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
            pattern, self.items(items), node.size - clause.size, partial(self._comprehend, node, place + 1)
        )

    def _on_conditional(self, node: Node) -> Any:
        return self.evaluate(node.children[0 if self.holds(node.children[1]) else 2])

    def _on_or(self, node: Node) -> Any:
        left = self.evaluate(node.children[0])
        return left if self.is_true(left, node.children[0]) else self.evaluate(node.children[1])

    def _on_and(self, node: Node) -> Any:
        left = self.evaluate(node.children[0])
        return self.evaluate(node.children[1]) if self.is_true(left, node.children[0]) else left

    def _on_not(self, node: Node) -> int:
        return int(not self.holds(node.children[0]))

    def apply(self, sign: str, left: Any, right: Any) -> Any:
        if type(left) is Varying or type(right) is Varying:
            return self.loops.map(self.ranks.map, OPERATORS[sign], left, right)
        return self.loops.map(OPERATORS[sign], left, right)

    def _on_unary(self, node: Node) -> Any:
        sign, operand = node.children
        value = self.evaluate(operand)
        if type(value) is View:
            raise SpecError(f"`{sign.value}` cannot take {self.describe(value)}", help="write scale(v, factor)")
        return self.apply(sign.value, 0, self.number(value, operand))

    def _on_binary(self, node: Node) -> Any:
        return self._binary(node, self.evaluate(node.children[0]), self.evaluate(node.children[2]))

    def _binary(self, node: Node, left: Any, right: Any) -> Any:
        first, sign, second = node.children
        if type(left) is int and type(right) is int:
            return OPERATORS[sign.value](left, right)
        if PerItem in (kinds := {type(left), type(right)}) and kinds <= {PerItem, int, str}:
            return self.loops.map(self._binary, node, left, right)
        if sign.value == "+" and type(left) is tuple:
            return self.joined(left, self.expect(right, (tuple,), "a list", second))
        if sign.value == "+" and type(left) is str and type(right) in (str, View):
            check_string(len(left) + len(self.expect(right, (str,), "a string", second)))
            return left + right
        if sign.value == "*" and tuple in (type(left), type(right)):
            items, times = (left, right) if type(left) is tuple else (right, left)
            times = max(0, self.uniform(self.expect(times, self.integers, "an integer"))) if items else 0
            check_list(len(items) * times)
            self.meter.spend(len(items) * times)
            return items * times
        try:
            left, right = self.number(left, first), self.number(right, second)
        except SpecError as error:
            if {str, View} & kinds:
                error.help = for_arithmetic(sign.value, str in kinds)
            raise
        return self.apply(sign.value, left, right)

    def joined(self, left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...]:
        check_list(len(left) + len(right))
        self.meter.spend(len(left) + len(right))
        return left + right

    def _on_comparison(self, node: Node) -> Any:
        """Its children are operands with a relation between each two, as in `a < b <= c`."""
        children = node.children
        left, result = self.evaluate(children[0]), 1
        for place in range(2, len(children), 2):
            if place > 2 and not self.is_true(result):
                return 0
            right = self.evaluate(children[place])
            result = self._compare(left, children[place - 1], right, children[place])
            left = right
        return result

    def _compare(self, left: Any, relation: Node, right: Any, operand: Node) -> Any:
        """`operand` is where `right` stands."""
        if relation.kind in ("is", "is_not"):
            if right is not NONE:
                raise SpecError("`is` compares with None only", operand.at(), help="write `==` or `!=`")
            return int((left is NONE) == (relation.kind == "is"))
        if relation.kind in ("in", "not_in"):
            if kind_of(right) is str:
                found = self.loops.test(contains, right, self.expect_each(left, (str,), "a string"))
            else:
                found = self.contains(self.expect(right, (tuple,), "a list or a string", operand), left)
            return self.apply("==", found, int(relation.kind == "in"))
        if relation.value in ("==", "!="):
            return self.apply(relation.value, self.equal(left, right), 1)
        numbers = (*self.integers, Ratio)
        left, right = self.expect_each(left, numbers, "a number"), self.expect_each(right, numbers, "a number", operand)
        return self.apply(relation.value, left, right)

    def contains(self, items: tuple[Any, ...], value: Any) -> Any:
        """Presets ask `t in list` for every tensor, so a list of integers or of names is made a set, once."""
        name = self.name_in(value)
        if name is not None or kind_of(sample(value)) is int:
            if id(items) not in self._members:
                self.meter.spend(len(items) // 2)
                if len(self._members) == _SETS_KEPT:
                    self._members.clear()
                kinds = set(map(type, items))
                members = frozenset(items if kinds == {int} else map(self.name_in, items))
                self._members[id(items)] = items, kinds | {PerItem} & set(map(type, members)), members
            _, kinds, found_in = self._members[id(items)]
            if name is not None and kinds <= {str, View}:
                return self.loops.test(found_in.__contains__, name)
            if name is None and kinds <= {int}:
                return (self.map if type(value) is Varying else self.loops.map)(_member, found_in, value)
        self.meter.spend(4 * len(items))
        found = 0
        for item in items:
            if (found := self.apply("max", found, self.equal(value, item))) == 1:
                break
        return found

    def _equal_lists(self, left: tuple[Any, ...], right: tuple[Any, ...]) -> int:
        waiting, seen = [(left, right)], set()
        while waiting:
            left, right = waiting.pop()
            if len(left) != len(right):
                return 0
            self.meter.spend(2 * len(left))
            for a, b in zip(left, right, strict=True):
                if type(a) is not tuple or type(b) is not tuple:
                    if a is not b and not self.is_true(self.equal(a, b)):
                        return 0
                elif (id(a), id(b)) not in seen:  # lists may share their items many times over
                    seen.add((id(a), id(b)))
                    waiting.append((a, b))
        return 1

    def equal(self, left: Any, right: Any) -> Any:
        if type(left) is type(right) and type(left) in (int, str):
            return int(left == right)
        self.meter.spend(8)
        if type(left) is tuple and type(right) is tuple:
            return self._equal_lists(left, right)
        kinds = {kind_of(sample(left)), kind_of(sample(right))}
        if kinds == {TypeValue} or kinds <= {*self.integers, Ratio}:
            return self.apply("==", left, right)
        if NoValue in kinds:
            return int(left is right)
        if None not in (names := (self.name_in(left), self.name_in(right))):
            return self.loops.test(eq, *names)
        raise SpecError(f"cannot compare {self.describe(left)} with {self.describe(right)}")

    def _on_attribute(self, node: Node) -> Any:
        owner, name = node.children[0], node.children[1].value
        if name == "size" and (axis := self.mesh_axis(owner)):
            return axis.size
        if owner.value == "torch" and name in TYPES:
            return TYPES[name]
        value = self.as_view(self.evaluate(owner), owner)
        if name == "is_floating_point" and type(sample(value)) is TypeValue:
            return int(self.uniform(value).dtype in FLOAT_BITS)
        known = ["shape", "ndim", "numel", "dtype", "T", "name"] if type(value) is View else []
        if name not in known:
            hint = "only a mesh axis has a `size`; a view has `numel`" if name == "size" else suggest(name, known)
            hint = hint or (how_to_write(name, {}) if known else "")
            raise SpecError(f"{self.describe(value)} has no `{name}`", node.children[1].at(), help=hint)
        if name == "name":
            return value.name or self.show(value, owner)
        form = sample(value.form)
        if name == "dtype":
            return TYPES[form.dtype.name]
        if name == "ndim":
            return len(form.shape)
        if name == "T":
            return self.derive(value, self.algebra.transpose, *reversed(range(len(form.shape))))
        if name == "numel":
            return self.map(_numel, value.form)
        if form is value.form:
            return form.shape
        return tuple(self.map(_size, value.form, axis) for axis in range(len(form.shape)))

    def derive(self, view: View, operation: Callable[..., Any], *arguments: Any) -> View:
        try:
            return View(self.map(operation, view.form, *arguments), view.tensors)
        except AffinecError as error:
            names = ", ".join(f"`{name}`" for name in view.tensors[:3]) + (", ..." if view.tensors[3:] else "")
            if view.is_tensor:
                error.message += f", in {names} of shape {shape_text(view.form.shape)}"
            else:
                error.message += f", in a view of {names}"
            raise

    def _bound(self, node: Node) -> Any:
        value = self.evaluate(node)
        return None if value is NONE else self.expect(value, self.integers, "an integer", node)

    def _bounds(self, node: Node) -> list[Any]:
        bounds = [None if bound.kind == "nothing" else self._bound(bound) for bound in node.children]
        return bounds if len(bounds) == 3 else [*bounds, None]

    def _on_index(self, node: Node) -> Any:
        owner, *subscripts = node.children
        if owner.kind == "attribute" and owner.children[1].value == "name":
            raise SpecError("this would slice the tensor, and not its name", help=NO_SLICES)
        value = self.as_view(self.evaluate(owner), owner)
        if type(value) is not View:
            return self._index_list(self.expect(value, (tuple,), "a view or a list", owner), subscripts)
        count = len(sample(value.form).shape)
        skips = [subscript.kind for subscript in subscripts].count("ellipsis")
        if skips > 1:
            raise SpecError("an index can have only one `...`")
        if len(subscripts) - skips > count:
            raise SpecError(
                f"{len(subscripts) - skips} indices are too many for {self.describe(value)}, which has {count} axes"
            )
        axis = 0
        for subscript in subscripts:
            if subscript.kind == "slice":
                value = self.derive(value, self.algebra.narrow, axis, *self._bounds(subscript))
                axis += 1
            elif subscript.kind == "ellipsis":
                axis += count - len(subscripts) + 1
            elif subscript.kind == "NAME" and subscript.value == "None" and self.evaluate(subscript) is NONE:
                raise SpecError("an index cannot add an axis", subscript.at(), help="write reshape(v, [dims])")
            elif subscript.kind == "list":
                hint = "write stack([v[i] for i in list], axis)"
                raise SpecError("an index cannot be a list", subscript.at(), help=hint)
            else:
                value = self.derive(value, self.algebra.take, axis, self.integer(subscript))
        return value

    def _index_list(self, items: tuple[Any, ...], subscripts: Sequence[Node]) -> Any:
        if len(subscripts) > 1 or subscripts[0].kind == "ellipsis":
            raise SpecError("a list takes one index or one slice")
        if subscripts[0].kind == "slice":
            start, stop, step = map(self.uniform, self._bounds(subscripts[0]))
            if step == 0:
                raise SpecError("the step of a slice must not be zero")
            items = items[start:stop:step]
            self.meter.spend(len(items))
            return items
        index = self.ranks.narrowed(self.integer(subscripts[0]))
        if type(index) is Varying:
            self.meter.spend(len(items) // 8)
            if set(map(type, items)) == {int}:
                return self.map(_item, items, index)
        return _item(items, self.uniform(index))


def _item(items: tuple[Any, ...], index: int) -> Any:
    if not -len(items) <= index < len(items):
        raise SpecError(f"index {index} is out of bounds for a list of {len(items)}")
    return items[index]


def _member(members: frozenset[Any], value: Any) -> int:
    return int(value in members)


def _size(form: Any, axis: int) -> int:
    return form.shape[axis]


def _numel(form: Any) -> int:
    return math.prod(form.shape)
