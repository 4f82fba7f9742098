"""The built-in functions. Each takes the nodes of its arguments."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any, NamedTuple

from affinec.errors import InvalidMapError, SpecError, option, suggest
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import MAX_BYTES, Tensor, components_of
from affinec.ir.names import WILDCARD
from affinec.ir.quantization import VIEWS, Derivation, Quantization, block_fp8
from affinec.layouts.dsl.algebra import Slots
from affinec.layouts.dsl.config import ConfigUse, ModelConfig, config_value, from_json, missing_key
from affinec.layouts.dsl.expressions import Items
from affinec.layouts.dsl.hints import LIBRARIES, how_to_write
from affinec.layouts.dsl.limits import check_list
from affinec.layouts.dsl.operators import Operators
from affinec.layouts.dsl.per_item import PerItem, example, examples, kind_of
from affinec.layouts.dsl.ranks import sample
from affinec.layouts.dsl.strings import STRING_METHODS
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.tiling import PlacementError
from affinec.layouts.dsl.values import NONE, MeshAxis, NoValue, Place, TypeValue, View, shape_text
from affinec.quant.scheme import WHOLE_ROW, Component, Scheme

_ONE_OR_MORE = range(1, 1 << 30)
_PART_USAGE = "{0}(v, axis, parts, index) or {0}(v, axis, mesh_axis)"


def _counted(arguments: int) -> str:
    return f"{arguments} argument{'' if arguments == 1 else 's'}"


class Importer(NamedTuple):
    """What `outer` reads."""

    params: dict[str, Any]
    scope: dict[str, Any]


class Calls(Operators):
    def __init__(self, algebra: Any = None) -> None:
        super().__init__(algebra)
        self.importers: list[Importer] = []  # the files that are importing this one with `as`
        self.config: ModelConfig | None = None
        self.config_was_read = False
        self.config_use = ConfigUse()
        # By name: the function, the numbers of arguments that it takes, and how to write it.
        self._builtins: dict[str, tuple[Callable[..., Any], Sequence[int], str]] = {
            "range": (self._call_range, (1, 2, 3), "range(stop) or range(start, stop, step)"),
            "len": (self._call_len, (1,), "len(list)"),
            "sum": (self._call_sum, (1, 2), "sum(list)"),
            "min": (partial(self._extreme, "min"), _ONE_OR_MORE, "min(list) or min(a, b, ...)"),
            "max": (partial(self._extreme, "max"), _ONE_OR_MORE, "max(list) or max(a, b, ...)"),
            "ceildiv": (self._call_ceildiv, (2,), "ceildiv(a, b)"),
            "any": (self._call_any, (1,), "any(list)"),
            "all": (self._call_all, (1,), "all(list)"),
            "enumerate": (self._call_enumerate, (1,), "enumerate(list)"),
            "zip": (self._call_zip, _ONE_OR_MORE, "zip(list, list, ...)"),
            "int": (self._call_int, (1,), "int(string)"),
            "config": (self._call_config, (1, 2), 'config("key") or config("key", default)'),
            "outer": (self._call_outer, (2,), "outer(param, default)"),
            "tensors": (self._call_tensors, (1,), 'tensors("pattern")'),
            "transpose": (partial(self._rearrange, self.algebra.transpose), (2,), "transpose(v, [perm])"),
            "reshape": (partial(self._rearrange, self.algebra.reshape), (2,), "reshape(v, [dims])"),
            "flatten": (self._call_flatten, (1,), "flatten(v)"),
            "concat": (partial(self._join, self.algebra.concat), (2,), "concat([v, ...], axis)"),
            "stack": (partial(self._join, self.algebra.stack), (2,), "stack([v, ...], axis)"),
            "split": (partial(self._part, "split"), (3, 4), _PART_USAGE.format("split")),
            "chunk": (partial(self._part, "chunk"), (3, 4), _PART_USAGE.format("chunk")),
            "pad": (self._call_pad, (3,), "pad(v, axis, multiple)"),
            "strided": (self._call_strided, (4,), "strided(t, offset, [shape], [strides])"),
            "place": (self._call_place, (2,), "place(v, [origin])"),
            "assemble": (self._call_assemble, (2,), "assemble([shape], [place(v, [origin]), ...])"),
            "cast": (self._call_cast, (2,), "cast(v, dtype)"),
            "scale": (self._call_scale, (2,), "scale(v, factor)"),
            **{
                view: (partial(self._quantized, component), (2, 3), f'{view}(t, "scheme")')
                for component, view in VIEWS.items()
            },
            "block_of": (self._call_block_of, (1,), 'block_of("scheme")'),
            "suffixes_of": (self._call_suffixes_of, (1,), 'suffixes_of("scheme")'),
            "partial": (self._call_partial, (2,), "partial(v, mesh_axis)"),
        }
        self.usages = {name: usage for name, (_, _, usage) in self._builtins.items()}

    def unknown_function(self, name: Node) -> SpecError:
        defined = [key.removesuffix("()") for key in self.scope if key.endswith("()")]
        hint = how_to_write(name.value, self.usages, defined)
        return SpecError(f"unknown function `{name.value}`", name.at(), help=hint)

    def _by_position(self, name: str, arguments: Sequence[Node], usage: str) -> None:
        for argument in arguments:
            if argument.kind == "keyword":
                message = f"`{name}` takes its arguments by position, with no `{argument.children[0].value}=`"
                raise SpecError(message, argument.at(), help=f"write {usage}")

    def _on_keyword(self, node: Node) -> None:
        raise SpecError(f"a built-in takes its arguments by position, with no `{node.children[0].value}=`")

    def _on_method(self, node: Node) -> Any:
        """Only strings have methods. For the others, the error says what to write."""
        owner, name, *nodes = node.children
        if owner.value in LIBRARIES and not (owner.value in self.scope | self.params or self.catalog.view(owner.value)):
            raise SpecError(f"there is no `{owner.value}.{name.value}`", help=how_to_write(name.value, self.usages))
        text, method = self.evaluate(owner), STRING_METHODS.get(name.value)
        if kind_of(text) is not str or method is None:
            hint = how_to_write(name.value, self.usages)
            if type(text) is str and (hasattr(str, name.value) or not hint.startswith("write")):
                hint = f"a string has {', '.join(STRING_METHODS)}"
            if method and type(text) is View and name.value not in self.usages:
                hint = f"write t.name.{method.usage.partition('.')[2]}"
            raise SpecError(f"{self.describe(text)} has no method `{name.value}`", name.at(), help=hint)
        self._by_position(name.value, nodes, method.usage)
        if len(nodes) != len(method.arguments):
            hint = f"write {method.usage}"
            hint += f", or for a tensor {self.usages[name.value]}" if name.value in self.usages else ""
            raise SpecError(f"`{name.value}` cannot take {_counted(len(nodes))}", help=hint)
        arguments = [self.evaluate(argument) for argument in nodes]
        for value, kinds, argument in zip(arguments, method.arguments, nodes, strict=True):
            self.expect_each(value, kinds, "a string" if str in kinds else "a list", argument)
            for item in value if type(value) is tuple else ():
                self.expect(item, (str,), "strings in this list", argument)
        self.meter.spend(sum(len(example(each)) for each in (text, *arguments)) // 16 * self.loops.weight)
        result = self.loops.search(method.function, text, *arguments)
        return self.loops.map(int, result) if kind_of(result) is bool else result

    def call_builtin(self, node: Node) -> Any:
        name, arguments = node.children[0], node.children[1:]
        if name.value not in self._builtins:
            raise self.unknown_function(name)
        function, counts, usage = self._builtins[name.value]
        self._by_position(name.value, arguments, usage)
        if len(arguments) not in counts:
            raise SpecError(f"`{name.value}` cannot take {_counted(len(arguments))}", help=f"write {usage}")
        result = function(*arguments)
        if type(result) is Place:
            result.node = node
        return result

    def _call_range(self, *nodes: Node) -> tuple[Any, ...]:
        bounds = [self.uniform(self.integer(node)) for node in nodes]
        if bounds[2:] == [0]:
            raise SpecError("the step of a range must not be zero")
        numbers = range(*bounds)
        length = max(0, -((numbers.start - numbers.stop) // numbers.step))
        check_list(length)
        self.meter.spend(3 * length)
        return tuple(numbers)

    def _call_len(self, node: Node) -> int:
        value = self.evaluate(node)
        if type(value) in (View, str):
            hint = "write v.shape[0] for the length of a view; a string has none"
            raise SpecError(f"expected a list, found {self.describe(value)}", node.at(), help=hint)
        return len(self.expect(value, (tuple,), "a list", node))

    def _call_sum(self, node: Node, start: Node | None = None) -> Any:
        total = self.evaluate(start) if start else 0
        if type(total) is tuple:
            return reduce(self.joined, self.items(node, (tuple,), "lists"), total)
        return self._fold("+", (total, *self.items(node)))

    def _fold(self, sign: str, numbers: Sequence[Any]) -> Any:
        if not numbers:
            raise SpecError(f"an empty list has no `{sign}`")
        self.meter.spend(2 * len(numbers))
        return reduce(partial(self.apply, sign), map(self.number, numbers))

    def _extreme(self, which: str, *nodes: Node) -> Any:
        return self._fold(which, self.items(nodes[0]) if len(nodes) == 1 else list(map(self.evaluate, nodes)))

    def _call_ceildiv(self, left: Node, right: Node) -> Any:
        return self.apply("ceildiv", self.integer(left), self.integer(right))

    def _truths(self, node: Node) -> Iterator[bool]:
        items = self.items(node)
        self.meter.spend(len(items))
        return (self.is_true(item, node) for item in items)

    def _call_any(self, node: Node) -> int:
        return int(any(self._truths(node)))

    def _call_all(self, node: Node) -> int:
        return int(all(self._truths(node)))

    def _call_enumerate(self, node: Node) -> tuple[Any, ...]:
        items = self.items(node)
        self.meter.spend(3 * len(items))
        return tuple(enumerate(items))

    def _call_zip(self, *nodes: Node) -> tuple[Any, ...]:
        lists = [self.items(node) for node in nodes]
        if len(set(map(len, lists))) > 1:
            raise SpecError(f"`zip` takes lists of one length, and these have {shape_text(map(len, lists))} items")
        self.meter.spend(3 * sum(map(len, lists)))
        return tuple(zip(*lists, strict=True))

    def _call_int(self, node: Node) -> Any:
        return self.loops.map(self._integer_in, self.expect_each(self.evaluate(node), (str,), "a string", node), node)

    def _integer_in(self, text: str, node: Node) -> int:
        if not re.fullmatch("-?[0-9]{1,70}", text):
            raise SpecError(f"{self.describe(text)} is not an integer", node.at())
        return int(text)

    def _call_config(self, key: Node, default: Node | None = None) -> Any:
        name = self.string(key)
        if (found := config_value(self.config or {}, name)) is not None:
            self.config_was_read = True
            value = from_json(name, found)
            self.meter.spend(len(value) if type(value) is tuple else 0)
            return value
        if default is None and self.config:
            raise missing_key(self.config, name, more_help="" if key.is_shipped else suggest(name, self.config))
        if default is None:
            help = f"give one with {option('config')}"
            raise SpecError(f"`{name}` is read from a config, and there is none", help=help)
        return self.evaluate(default)

    def _call_outer(self, name: Node, default: Node) -> Any:
        if name.kind != "NAME":
            raise SpecError("`outer` takes the name of a param, or a call of a function", name.at())
        value = self.importers[-1].params.get(name.value) if self.importers else None
        return self.evaluate(default) if value is None else value

    def _pattern(self, node: Node) -> Any:
        self.catalog.searches += 1
        return self.expect_each(self.evaluate(node), (str,), "a string", node)

    def _matching(self, pattern: Any) -> tuple[View, ...]:
        if type(pattern) is PerItem and not any(map(WILDCARD.search, examples(pattern))):
            return (view,) if (view := self.catalog.view(pattern)) else ()
        return self.loops.map(self.catalog.matching, pattern)

    def _call_tensors(self, pattern: Node) -> tuple[View, ...]:
        return self._matching(self._pattern(pattern))

    def loop_items(self, node: Node) -> Items:
        """A loop over all tensors needs no list of them."""
        is_a_search = node.kind == "call" and node.children[0].value == "tensors" and "tensors()" not in self.scope
        if not is_a_search or [argument.kind for argument in node.children[1:]] != ["STRING"]:
            return self.items(node)
        pattern = self._pattern(node.children[1])
        return self.catalog.search(pattern) if type(pattern) is str and "*" in pattern else self._matching(pattern)

    def _rearrange(self, operation: Any, view: Node, numbers: Node) -> View:
        return self.derive(self.view(view), operation, *self.sizes(numbers))

    def _call_flatten(self, view: Node) -> View:
        return self.derive(self.view(view), self.algebra.reshape, -1)

    def _slots(self, views: Sequence[View | Place]) -> tuple[Slots, tuple[str, ...]]:
        """One slot for each distinct tensor of the views."""
        if not views:
            raise SpecError("this needs at least one part, to know its dtype", help="an empty part is `t[0:0]`")
        numbers: dict[str, int] = {}
        slots = {
            tensors: tuple([numbers.setdefault(name, len(numbers)) for name in tensors])
            for tensors in dict.fromkeys([view.tensors for view in views])
        }
        self.meter.spend(sum(len(view.tensors) for view in views))
        self.loops.require_distinct(numbers)
        return tuple([slots[view.tensors] for view in views]), tuple(numbers)

    def _join(self, operation: Any, parts: Node, axis: Node) -> View:
        views = self.items(parts, (View,), "views")
        slots, tensors = self._slots(views)
        return View(self.map(operation, slots, self.integer(axis), *[view.form for view in views]), tensors)

    def _named_axis(self, node: Node, hint: str) -> MeshAxis:
        axis = self.mesh_axis(node)
        if axis is None:
            raise SpecError(f"expected a mesh axis, found {self.describe(self.evaluate(node))}", node.at(), help=hint)
        return axis

    def _part(self, name: str, view: Node, axis: Node, parts: Node, index: Node | None = None) -> View:
        whole, along, operation = self.view(view), self.integer(axis), getattr(self.algebra, name)
        if index:
            return self.derive(whole, operation, along, self.integer(parts), self.integer(index))
        _, size, coordinate = self._named_axis(parts, f"it gives one part: write {self.usages[name]}")
        return self.derive(whole, operation, along, size, coordinate)

    def _call_pad(self, view: Node, axis: Node, multiple: Node) -> View:
        return self.derive(self.view(view), self.algebra.pad, self.integer(axis), self.integer(multiple))

    def _call_strided(self, tensor: Node, offset: Node, shape: Node, strides: Node) -> View:
        view, first, sizes, steps = self.view(tensor), self.integer(offset), self.sizes(shape), self.sizes(strides)
        if len(sizes) != len(steps):
            raise SpecError(f"a shape of {len(sizes)} axes needs as many strides, not {len(steps)}", strides.at())
        if not self.catalog.view(example(view.tensors[0])):  # a derived tensor, which may not be declared yet
            self.loops.require_none()
        numel = self.catalog.trait(view.tensors[0], attrgetter("numel"))
        return self.derive(view, self.algebra.strided, numel, first, *sizes, *steps)

    def _call_place(self, part: Node, origin: Node) -> Place:
        view, corner = self.view(part), self.sizes(origin)
        if len(corner) != (count := len(sample(view.form).shape)):
            raise SpecError(
                f"a view of {count} axes needs an origin of as many numbers, not {len(corner)}", origin.at()
            )
        return Place(view.form, view.tensors, corner, part)

    def _call_assemble(self, shape: Node, parts: Node) -> View:
        sizes, places = self.sizes(shape), self.items(parts, (Place,), "`place(v, [origin])`")
        if not places and all(map(self.is_true, sizes)):
            raise InvalidMapError(f"there is a gap: no piece fills {shape_text(f'0:{self.uniform(n)}' for n in sizes)}")
        for place in places:
            if len(place.origin) != len(sizes):
                raise SpecError(
                    f"this piece has {len(place.origin)} axes, and the whole has {len(sizes)}", place.node.at()
                )
        slots, tensors = self._slots(places)
        forms = [place.form for place in places]
        origins = [number for place in places for number in place.origin]
        nodes = [place.node for place in places]
        del places  # a million of them take room that the pieces can use
        try:
            return View(self.map(self.algebra.assemble, slots, len(sizes), *sizes, *forms, *origins), tensors)
        except PlacementError as error:
            labels = [label for part, note in error.notes for label in nodes[part].at(note)]
            raise InvalidMapError(error.message, labels, error.help) from None

    def _call_cast(self, view: Node, dtype: Node) -> View:
        whole, wanted = self.view(view), self.dtype(dtype, (TypeValue, NoValue))
        if wanted is NONE:
            return whole
        result = self.derive(whole, self.algebra.cast, wanted.dtype)
        result.is_cast_tensor = whole.is_tensor
        return result

    def _scheme(self, node: Node) -> Scheme:
        if not isinstance(text := self.evaluate(node), str):
            raise SpecError(f'expected a scheme such as "int4:group=32", found {self.describe(text)}', node.at())
        return Scheme.parse(text)

    def _call_block_of(self, scheme: Node) -> tuple[Any, ...]:
        return tuple(NONE if size == WHOLE_ROW else size for size in self._scheme(scheme).block)

    def _call_suffixes_of(self, scheme: Node) -> tuple[Any, ...]:
        components = self._scheme(scheme).components
        return tuple(components.get(component, NONE) for component in Component)

    def _scheme_and_block(self, how: Node, rounding: Node | None) -> tuple[Scheme, Sequence[Any]]:
        """Block-scaled FP8 may be given by its block alone, whose sizes may be formulas."""
        if rounding is None and kind_of(self.evaluate(how)) is str:
            return self._scheme(how), self._scheme(how).block
        sizes = self.sizes(how)
        steps = [self.ranks.uniform(self.given(size)) for size in sizes]
        if len(steps) != 2 or not all(0 < step < MAX_BYTES for step in steps):
            raise SpecError(f"a block is two positive sizes, not {shape_text(steps)}", how.at())
        word = self.evaluate(rounding) if rounding else NONE
        if rounding and word is not NONE and word != "power_of_two":
            raise SpecError(f'expected "power_of_two" or None, found {self.describe(word)}', rounding.at())
        return block_fp8(steps[0], steps[1], word is not NONE), sizes

    def _quantized(self, component: Component, whole: Node, how: Node, rounding: Node | None = None) -> View:
        view, (scheme, block) = self.view(whole), self._scheme_and_block(how, rounding)
        if component not in scheme.components:
            raise SpecError(f"{scheme} has no `{VIEWS[component]}`", how.at())
        if not view.is_tensor and not view.is_cast_tensor:
            message = "only a whole tensor, or a `cast` of one, has blocks to quantize"
            raise SpecError(message, whole.at(), help='take the view afterwards: split(quantize(t, "fp8"), 0, tp)')
        base, dtype = view.tensors[0], sample(view.form).dtype
        # The tensors of a loop's items must also be alike before a cast.
        own_dtype, own_shape = self.catalog.trait(base, attrgetter("dtype", "shape"))
        tensor = Tensor(example(base), own_dtype, own_shape, self.catalog.trait(example(base), attrgetter("span")))
        if dtype not in FLOAT_BITS or len(tensor.shape) < 2:
            found = f"`{tensor.name}` is {dtype}{shape_text(map(self.given, tensor.shape))}"
            raise SpecError(f"only a floating tensor of two axes or more can be quantized, and {found}", whole.at())
        quantization, sizes = Quantization(scheme, dtype), tuple(map(self.given, tensor.shape))
        scheme.check_fits(tensor.name, sizes)
        form = components_of(Tensor("{}", tensor.dtype, sizes), quantization)[component]

        def ceildiv(size: Any, step: Any) -> Any:
            if isinstance(step, int) and step in (1, WHOLE_ROW):
                return size if step == 1 else 1
            return self.ranks.narrowed(self.apply("ceildiv", size, step))

        # The shape is made again from the sizes as they were evaluated, which may be formulas.
        shape = scheme._replace(block=(block[0], block[1])).shape_of(component, tensor.shape, ceildiv)
        before, _, after = form.name.partition("{}")
        name = self.loops.format([before, base, after])
        derivation = Derivation(tensor.name, quantization, component)
        derived = Tensor(example(name), form.dtype, shape, tensor.span, derivation)
        self.declare(derived, name, [base])
        return View(self.algebra.whole(derived), (name,))

    def _call_scale(self, view: Node, factor: Node) -> View:
        return self.derive(self.view(view), self.algebra.scale, self.number(self.evaluate(factor), factor))

    def _call_partial(self, view: Node, axis: Node) -> View:
        along = self._named_axis(axis, "name an axis of this layout's mesh")
        return self.derive(self.view(view), self.algebra.partial, along.number)
