"""Evaluates the operators of expressions: logic, arithmetic, comparisons, attributes and indices."""

import math
from collections.abc import Callable, Sequence
from operator import contains
from typing import Any

from affinec.errors import AffinecError, SpecError, suggest
from affinec.ir.dtypes import FLOAT_BITS
from affinec.layouts.dsl.expressions import Expressions
from affinec.layouts.dsl.hints import NO_SLICES, for_arithmetic, how_to_write
from affinec.layouts.dsl.limits import check_list
from affinec.layouts.dsl.per_item import PerItem, are_equal, examples, is_among, kind_of
from affinec.layouts.dsl.ranks import Varying, sample
from affinec.layouts.dsl.strings import check_string
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import (
    NONE,
    OPERATORS,
    TYPES,
    NoValue,
    Ratio,
    TypeValue,
    View,
    shape_text,
)

_SETS_KEPT = 16


class Operators(Expressions):
    def __init__(self, algebra: Any = None) -> None:
        super().__init__(algebra)
        self._members: dict[int, tuple[Any, ...]] = {}  # by id: a list, the types of its items, and their set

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
            if sign.value == "+" and kind_of(left) is kind_of(right) is str:
                text = self.loops.format([left, right])
                check_string(max(map(len, examples(text))))
                return text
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
                wanted = self.expect_each(left, (str,), "a string")
                found = self.loops.map(int, self.loops.search(contains, right, wanted))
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
                if type(name) is PerItem and name.outline and len(found_in) < name.values.size:
                    self.meter.spend(len(found_in))
                    return is_among(name, found_in - {None})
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
            return are_equal(*names)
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
