"""The functions that a spec defines.

A function keeps the scope from just before its `def`, so it cannot call itself. It lives in the scope as `name()`,
which no value can be called.

One that has a result runs as part of an expression. It changes nothing, so where ranks differ, the statement that
called it is simply evaluated again for each class of ranks. One with no result runs as a block of statements does.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from affinec.errors import AffinecError, Label, SpecError, suggest
from affinec.layouts.dsl.calls import Calls
from affinec.layouts.dsl.per_item import PerItem
from affinec.layouts.dsl.syntax import Node
from affinec.layouts.dsl.values import NoValue, TypeValue

_IN_A_RESULT = ("let", "if", "for", "require", "return")
_SAME_ON_ALL_RANKS = frozenset([str, int, PerItem, NoValue, TypeValue])
_RESULTS_KEPT = 1 << 14


@dataclass(eq=False, slots=True)
class DefinedFunction:
    name: str
    parameters: dict[str, Any]  # the default of each, or None
    body: Node  # a block, or an expression
    scope: dict[str, Any]
    has_result: bool
    in_a_layout: bool  # so its scope may differ by rank

    @property
    def usage(self) -> str:
        return f"{self.name}({', '.join(self.parameters)})"


def _statements(node: Node) -> Iterator[Node]:
    """Those of a block, with those in its loops and branches."""
    for child in node.children:
        if node.kind == "block":
            yield child
        if child.kind in ("block", "if", "for"):
            yield from _statements(child)


def _match(function: DefinedFunction, nodes: Sequence[Node]) -> list[tuple[str, Node]]:
    """The parameter that each argument of a call is for."""
    given: dict[str, Node] = {}
    names, hint = iter(function.parameters), f"write {function.usage}"
    for node in nodes:
        name, value = (node.children[0].value, node.children[1]) if node.kind == "keyword" else (None, node)
        if (name := name or next(names, None)) is None:
            raise SpecError(f"`{function.name}` cannot take {len(nodes)} arguments", help=hint)
        if name not in function.parameters:
            near = suggest(name, function.parameters)
            raise SpecError(f"`{function.name}` has no parameter `{name}`", node.at(), help=near or hint)
        if name in given:
            raise SpecError(f"`{name}` is given twice", node.at(), help=hint)
        given[name] = value
    for name, default in function.parameters.items():
        if default is None and name not in given:
            raise SpecError(f"`{function.name}` needs `{name}`", help=hint)
    return list(given.items())


class Functions(Calls):
    def __init__(self, algebra: Any = None) -> None:
        super().__init__(algebra)
        self._running: list[str] = []
        self._matched: dict[tuple[DefinedFunction, Node], list[tuple[str, Node]]] = {}

    def forget_calls(self) -> None:
        self._matched.clear()
        self.results.clear()

    def let_value(self, node: Node) -> Any:
        """What `let` would bind: it holds for all current ranks, however they differ."""
        raise NotImplementedError

    def require(self, condition: Node, message: Node | None = None) -> None:
        raise NotImplementedError

    def _on_def(self, node: Node) -> None:
        name, *listed, body = node.children
        parameters: dict[str, Any] = {}
        for parameter in listed:
            word, *default = parameter.children or [parameter]
            if word.value in parameters:
                raise SpecError(f"parameter `{word.value}` is listed twice", word.at())
            parameters[word.value] = self.let_value(default[0]) if default else None
        statements = list(_statements(body)) if body.kind == "block" else []
        has_result = body.kind != "block" or any(statement.kind == "return" for statement in statements)
        for statement in statements:
            if has_result and statement.kind not in _IN_A_RESULT:
                message = f"`{name.value}` returns a value, so it may hold only {', '.join(_IN_A_RESULT)}"
                raise SpecError(message, statement.at())
        # A copy, since a loop binds its names in place.
        function = DefinedFunction(name.value, parameters, body, dict(self.scope), has_result, self.layout is not None)
        self.meter.spend(len(self.scope) // 8)
        self.scope = {**self.scope, f"{name.value}()": function}

    def _on_return(self, node: Node) -> None:
        raise SpecError("`return` can stand only in a function")

    def _arguments(self, function: DefinedFunction, call: Node, value_of: Callable[[Node], Any]) -> dict[str, Any]:
        """The value of each parameter, in their order."""
        if (nodes := self._matched.get((function, call))) is None:
            if len(self._matched) == _RESULTS_KEPT:
                self._matched.clear()
            nodes = self._matched[function, call] = _match(function, call.children[1:])
        arguments = function.parameters.copy()
        for name, node in nodes:
            arguments[name] = value_of(node)
        return arguments

    def _run_body(self, function: DefinedFunction, arguments: dict[str, Any], call: Node) -> Any:
        body = function.body
        self.meter.spend(body.size + len(function.scope) // 16)
        outer, loops, self.scope = self.scope, len(self.meter.loops), function.scope | arguments
        self._running.append(function.name)
        try:
            return self._first_result(body) if function.has_result and body.kind == "block" else self.evaluate(body)
        except AffinecError as error:
            if 0 < len(error.labels) < 4:
                error.labels += (Label(call.span, "called here"),)
            raise
        finally:
            self.scope = outer
            self._running.pop()
            del self.meter.loops[loops:]

    def unknown_function(self, name: Node) -> SpecError:
        if name.value in self._running:
            return SpecError(f"`{name.value}` cannot call itself", name.at(), help="use a loop or a comprehension")
        return super().unknown_function(name)

    def _on_call(self, node: Node) -> Any:
        function = self.scope.get(node.children[0].value + "()")
        return self.call_builtin(node) if function is None else self._call(function, node, self.params)

    def _call_outer(self, name: Node, default: Node) -> Any:
        if name.kind != "call":
            return super()._call_outer(name, default)
        function = self.importers[-1].scope.get(f"{name.children[0].value}()") if self.importers else None
        return self.evaluate(default) if function is None else self._call(function, name, self.importers[-1].params)

    def _call(self, function: DefinedFunction, node: Node, params: dict[str, Any]) -> Any:
        """`params` are those of the function's own file."""
        if not function.has_result:
            raise SpecError(
                f"`{function.name}` has no `return`, so it has no value", help="call it on a line of its own"
            )
        arguments = self._arguments(function, node, self.bound_value)
        if not self.is_compiler or function.in_a_layout:  # the reference's views are too large to keep
            return self._value(function, arguments, node, params)
        if not _SAME_ON_ALL_RANKS.issuperset(map(type, arguments.values())):
            return self._value(function, arguments, node, params)
        # Presets look up the same names again and again. Only a new tensor or param can change the answer.
        key = (function, self.catalog.count, len(params), *arguments.values())
        if (result := self.results.get(key)) is None:
            result = self._value(function, arguments, node, params)
            if len(self.results) == _RESULTS_KEPT:
                self.results.clear()
            if type(result) is not tuple:  # a list may be long
                self.results[key] = result
        return result

    def _value(self, function: DefinedFunction, arguments: dict[str, Any], call: Node, params: dict[str, Any]) -> Any:
        ours, importers = self.params, self.importers
        if params is not ours:  # a function of the importing file must not reach itself through `outer`
            self.params, self.importers = params, importers[:-1]
        try:
            result = self._run_body(function, arguments, call)
        finally:
            self.params, self.importers = ours, importers
        if result is None:
            raise SpecError(f"`{function.name}` came to its end with no `return`")
        return result

    def _result(self, node: Node) -> Any:
        """Runs a statement of a function that has a result. Gives what it returns, or None if it does not."""
        if node.kind == "return":
            return self.evaluate(node.children[0])
        if node.kind == "let":
            self.scope = self.scope | self.unpacked(node.children[0], self.bound_value(node.children[1]))
        elif node.kind == "require":
            self.require(*node.children)
        elif node.kind == "if":
            branch = node.children[1:2] if self.holds(node.children[0]) else node.children[2:]
            return self._result(branch[0]) if branch else None
        else:
            return self._first_result(node)
        return None

    def _first_result(self, node: Node) -> Any:
        """Runs a block or a loop until it returns. After that, `_run_body` puts the scope back."""
        scope, statements = self.scope, iter(node.children)
        if node.kind == "for":
            pattern, items, body = node.children
            statements = (body for _ in self.iterate(pattern, self.items(items), body.size))
        for statement in statements:
            if (result := self._result(statement)) is not None:
                return result
        self.scope = scope
        return None

    def _on_call_statement(self, node: Node) -> None:
        name = node.children[0]
        function = self.scope.get(f"{name.value}()")
        if function is None and name.value not in self.usages:
            raise self.unknown_function(name)
        if function is None or function.has_result:
            raise SpecError(f"the result of `{name.value}` is not used", help="give it a name, as in `let x = ...`")
        self._run_body(function, self._arguments(function, node, self.let_value), node)
