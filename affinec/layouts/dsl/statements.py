"""Runs the statements of a spec, apart from what stands in a layout's body."""

import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from affinec.errors import AffinecError, Label, LimitError, SpecError, suggest
from affinec.files.text import read_text
from affinec.ir.layout import MAX_PROCESSES, Tensor
from affinec.layouts.dsl.calls import Importer
from affinec.layouts.dsl.config import ModelConfig, config_value
from affinec.layouts.dsl.expressions import Choice
from affinec.layouts.dsl.limits import MAX_AXES, MAX_IMPORT_DEPTH
from affinec.layouts.dsl.params import ParamValues
from affinec.layouts.dsl.parser import parse_source
from affinec.layouts.dsl.per_item import example, examples, kind_of
from affinec.layouts.dsl.ranks import RankSet, sample
from affinec.layouts.dsl.syntax import SHIPPED, Node, Source
from affinec.layouts.dsl.values import MeshAxis, TypeValue, View

_PRESETS = Path(__file__).parent.parent / "presets"


@cache
def shipped_paths() -> dict[str, Path]:
    """Every file that `import "affinec:NAME"` can read, by NAME."""
    return {path.stem: path for path in sorted(_PRESETS.rglob("*.shard"))}


@cache
def _shipped_tree(path: Path, shown: str) -> Node:
    return _tree(path, shown)


def _is_family(name: str) -> bool:
    return name in shipped_paths() and shipped_paths()[name].parent.name == "families"


def original_family(name: str) -> str:
    """A family whose file only imports another one is that other one, under a second `model_type`."""
    if not _is_family(name):
        return name
    first, *others = _shipped_tree(shipped_paths()[name], SHIPPED + name).children
    return name if others else first.children[0].text.strip('"').removeprefix(SHIPPED)


def _tree(path: Path, shown: str) -> Node:
    return parse_source(Source(shown, read_text(path, SpecError)))


@dataclass(eq=False)
class DeclaredLayout:
    """A layout statement whose mesh and processes are known."""

    name: str
    mesh: tuple[tuple[str, Any], ...]
    processes: tuple[int, ...]
    node: Node
    buffers: Any = field(default_factory=list)  # as each kind of evaluator keeps them

    @property
    def sizes(self) -> list[Any]:
        return [size for _, size in self.mesh]


@dataclass
class Namespace:
    """A file and those that it reads in place: what shares params and layout names."""

    overrides: Mapping[str, Any]
    declared: dict[str, Node] = field(default_factory=dict)  # the params
    layouts: dict[str, DeclaredLayout] = field(default_factory=dict)
    reshard: Node | None = None


class Statements(ParamValues):
    """A subclass says what a layout's body yields, in `run_layout` and `run_buffer`."""

    def __init__(self, params: Mapping[str, object] | None, config: ModelConfig | None, algebra: Any = None) -> None:
        super().__init__(algebra, config)
        self.namespace = self.top_namespace = Namespace(params or {})
        self.drops: list[str] = []
        self.layout: DeclaredLayout | None = None
        self._reading: list[str] = []
        self._parsed: dict[str, Node] = {}

    def run_layout(self, header: DeclaredLayout) -> None:
        raise NotImplementedError

    def bind_axes(self, header: DeclaredLayout, coordinates: Iterable[Any]) -> None:
        axes = enumerate(zip(header.mesh, coordinates, strict=False))
        self.scope = self.scope | {name: MeshAxis(number, size, at) for number, ((name, size), at) in axes}

    def run_file(self, tree: Node) -> None:
        self._reading.append(os.path.realpath(tree.source.file))
        try:
            self._run(tree.children)
        except RecursionError:
            raise LimitError(
                "blocks, imports and expressions are nested too deep for Python's stack", tree.at()
            ) from None
        self._check_overrides({})

    def source_and_target(self, source: Source) -> tuple[DeclaredLayout, DeclaredLayout]:
        layouts = self.namespace.layouts
        if self.namespace.reshard is None:
            pair = " -> ".join(layouts) if len(layouts) == 2 else "SOURCE -> TARGET"
            end = len(source.text.rstrip())
            raise SpecError("the spec has no `reshard` statement", source.at(end, end), help=f"add `reshard {pair}`")
        for name in self.namespace.reshard.children:
            if name.value not in layouts:
                raise SpecError(f"unknown layout `{name.value}`", name.at(), help=suggest(name.value, layouts))
        first, second = self.namespace.reshard.children
        return layouts[first.value], layouts[second.value]

    def only_layout(self, file: str) -> DeclaredLayout:
        if self.namespace.reshard:
            raise SpecError(f"{file} should hold one layout and no `reshard`", self.namespace.reshard.at())
        if len(self.namespace.layouts) != 1:
            raise SpecError(f"{file} should hold one layout, but has {len(self.namespace.layouts)}")
        return next(iter(self.namespace.layouts.values()))

    def _check_overrides(self, places: Mapping[str, Node]) -> None:
        for name in self.namespace.overrides:
            if name not in self.params:
                raise self._unknown_param(str(name), list(self.params), places[name].at() if places else [])

    def _unknown_param(self, name: str, known: list[str], labels: list[Label]) -> SpecError:
        listed = f"the params are {', '.join(known)}" if known else "the file has no params"
        near = [other for other in known if other.lower() == name.lower()]
        return SpecError(f"unknown param `{name}`", labels, help=suggest(near[0] if near else name, known) or listed)

    def _run(self, statements: Sequence[Node]) -> None:
        for statement in statements:
            self.evaluate(statement)

    def _top_level(self, node: Node) -> None:
        if node.kind != "tensor":
            self.loops.require_none()
        if self.layout:
            raise SpecError(f"`{node.text.split()[0]}` cannot stand inside a layout", help="move it to the top level")

    def _on_block(self, node: Node) -> None:
        scope = self.scope
        self._run(node.children)
        self.scope = scope

    def _on_let(self, node: Node) -> None:
        pattern, expression = node.children
        cases = self.ranks.cases(lambda: self.unpacked(pattern, self.bound_value(expression)))
        names = cases[0][1]
        if len(cases) > 1:
            names = {name: self.merged([(ranks, values[name]) for ranks, values in cases]) for name in names}
        self.meter.spend(len(self.scope) // 16)
        self.scope = self.scope | names

    def let_value(self, node: Node) -> Any:
        cases = self.ranks.cases(self.bound_value, node)
        return cases[0][1] if len(cases) == 1 else self.merged(cases)

    def merged(self, cases: list[tuple[RankSet, Any]]) -> Any:
        """One value for a `let` that was evaluated apart for several sets of ranks."""
        values = [value for _, value in cases]
        if all(kind_of(sample(value)) is int for value in values):
            return self.ranks.merge([(ranks, self.expect(value, (int,), "an integer")) for ranks, value in cases])[1]
        nameless = all(type(value) is View and not value.is_tensor for value in values)
        self.loops.require_distinct(name for value in values if nameless for name in value.tensors)
        if nameless and not values[0].is_cast_tensor and len(set(map(merge_key, values))) == 1:
            return View(self.ranks.merge([(ranks, view.form) for ranks, view in cases])[1], values[0].tensors)
        return self.choice(cases)

    def choice(self, cases: list[tuple[RankSet, Any]]) -> Choice:
        which = self.ranks.merge([(ranks, number) for number, (ranks, _) in enumerate(cases)])[1]
        return Choice(which, [value for _, value in cases])

    def _on_for(self, node: Node) -> None:
        pattern, items, body = node.children
        outer = self.ranks.current

        def run_body() -> list[Any]:
            self._on_block(body)
            return []

        for ranks, values in self.ranks.cases(self.loop_items, items):
            self.ranks.current = ranks
            self.run_loop(pattern, values, body.size, run_body)
        self.ranks.current = outer

    def _on_if(self, node: Node) -> None:
        condition, *branches = node.children
        outer = self.ranks.current
        cases = self.ranks.cases(self.holds, condition)
        for wanted, branch in zip((True, False), branches, strict=False):
            if chosen := [(ranks, 0) for ranks, result in cases if result == wanted]:
                self.ranks.current = chosen[0][0] if len(chosen) == 1 else self.ranks.merge(chosen)[0]
                self.evaluate(branch)
        self.ranks.current = outer

    def _on_require(self, node: Node) -> None:
        self.ranks.cases(self.require, *node.children)

    def require(self, condition: Node, message: Node | None = None) -> None:
        if not self.holds(condition):
            names = dict.fromkeys(re.findall(r"[^\W\d]\w*", condition.text))
            values = {name: self.ranks.narrowed(self.scope.get(name, self.params.get(name))) for name in names}
            shown = [f"{name} = {value}" for name, value in values.items() if type(value) in (int, TypeValue, str)]
            note = "is false" + (f" with {', '.join(shown[:8])}" if shown else "")
            raise SpecError(self.text(message) if message else "a requirement is not met", condition.at(note))

    def _on_param(self, node: Node) -> None:
        self._top_level(node)
        name, *default = node.children
        if name.value in self.params:
            first = self.namespace.declared[name.value].at("first declared here")
            raise SpecError(f"param `{name.value}` is declared twice", name.at() + first)
        from_caller = self.namespace is self.top_namespace
        value = self.resolve_param(name, default[0] if default else None, self.namespace.overrides, from_caller)
        self.namespace.declared[name.value] = name
        self.bind_param(name.value, value)

    def bind_param(self, name: str, value: Any) -> None:
        self.params[name] = value

    def name(self, node: Node) -> Any:
        names = examples(name := self.text(node))
        if "" in names or not all(map(str.isprintable, names)):
            raise SpecError("a name must not be empty or hold control characters", node.at())
        return name

    def _on_tensor(self, node: Node) -> None:
        self._top_level(node)
        name, dtype, shape = node.children
        text = self.name(name)
        self.declare(Tensor(example(text), self.dtype(dtype).dtype, self.sizes(shape), name.span), text)

    def _on_drop(self, node: Node) -> None:
        self._top_level(node)
        self.drops.append(self.text(node.children[0]))

    def _on_reshard(self, node: Node) -> None:
        self._top_level(node)
        if self.namespace.reshard:
            raise SpecError("a spec has one `reshard` statement", node.at() + self.namespace.reshard.at("the first"))
        self.namespace.reshard = node

    def _bindings(self, node: Node, what: str) -> dict[str, tuple[Node, Node]]:
        found: dict[str, tuple[Node, Node]] = {}
        for name, value in zip(node.children[::2], node.children[1::2], strict=True):
            if name.value in found:
                raise SpecError(f"{what} `{name.value}` is given twice", name.at())
            found[name.value] = name, value
        return found

    def _add_layout(self, name: Node, header: DeclaredLayout) -> None:
        if name.value in self.namespace.layouts:
            first = self.namespace.layouts[name.value].node.children[0].at("first declared here")
            raise SpecError(f"layout `{name.value}` is declared twice", name.at() + first)
        header.name = name.value
        self.namespace.layouts[name.value] = header

    def _on_layout(self, node: Node) -> None:
        self._top_level(node)
        name, axes, at, _ = node.children
        mesh = {}
        for axis, (_, size) in self._bindings(axes, "mesh axis").items():
            mesh[axis] = self.integer(size)
            if self.given(mesh[axis]) < 1:
                raise SpecError(f"the size of mesh axis `{axis}` must be positive, not {mesh[axis]}", size.at())
        if len(mesh) > MAX_AXES:
            raise LimitError(f"a mesh of {len(mesh)} axes is over the limit of {MAX_AXES}", axes.at())
        count = math.prod(map(self.given, mesh.values()))
        if count > MAX_PROCESSES:
            raise LimitError(f"a mesh of {count:,} ranks is over the limit of {MAX_PROCESSES:,}", axes.at())
        self.meter.spend(count)
        header = DeclaredLayout(name.value, tuple(mesh.items()), self._processes(at, count), node)
        self._add_layout(name, header)
        self.layout, scope = header, self.scope
        self.run_layout(header)
        self.layout, self.scope = None, scope

    def _processes(self, node: Node, count: int) -> tuple[int, ...]:
        given = 0 if node.kind == "nothing" else self.evaluate(node)
        listed = given if type(given) is tuple else (given,)
        processes = tuple(self.given(self.expect(item, self.integers, "a process number", node)) for item in listed)
        if type(given) is not tuple:
            processes = tuple(range(processes[0], processes[0] + count))
        if len(processes) != count:
            raise SpecError(f"the mesh has {count} ranks, but `at` lists {len(processes)} processes", node.at())
        if min(processes) < 0:
            raise SpecError(f"process {min(processes)} is negative", node.at())
        if max(processes) >= MAX_PROCESSES:
            raise LimitError(f"process {max(processes):,} is over the limit of {MAX_PROCESSES - 1:,}", node.at())
        if len(set(processes)) < count:
            twice = next(a for a, b in pairwise(sorted(processes)) if a == b)
            raise SpecError(f"process {twice} is listed twice; a process is one rank of a layout", node.at())
        return processes

    def _locate(self, node: Node) -> tuple[Path, str]:
        """The file that an import names, and what to call it."""
        (_, name), *others = self.ranks.cases(self.name, node)
        if others:
            raise SpecError("the name of an imported file must not depend on the rank", node.at())
        if name.startswith(SHIPPED):
            shipped, stem = shipped_paths(), name.removeprefix(SHIPPED)
            if stem not in shipped:
                hint = suggest(stem, shipped) or f"the files are {', '.join(sorted(shipped))}"
                raise SpecError(f"no file `{stem}` is shipped with affinec", node.at(), help=hint)
            return shipped[stem], name
        importer = node.source.file
        path = (_PRESETS if importer.startswith(SHIPPED) else Path(importer).parent) / name
        if os.path.exists(path) and not os.path.isfile(path):
            raise SpecError(f"cannot import {path}: it is not a regular file", node.at())
        return path, str(path)

    def _read(self, node: Node) -> None:
        """Runs the file that a string names."""
        path, shown = self._locate(node)
        real = os.path.realpath(path)
        if real in self._reading:
            cycle = " -> ".join(Path(file).name for file in [*self._reading[self._reading.index(real) :], real])
            raise SpecError(f"import cycle: {cycle}", node.at())
        if len(self._reading) > MAX_IMPORT_DEPTH:
            raise LimitError(f"imports are nested more than {MAX_IMPORT_DEPTH} deep, which is the limit", node.at())
        self._reading.append(real)
        try:
            if shown not in self._parsed:
                self._parsed[shown] = (_shipped_tree if path.is_relative_to(_PRESETS) else _tree)(path, shown)
            self.meter.spend(3000 + self._parsed[shown].size)
            self._run(self._parsed[shown].children)
        except AffinecError as error:
            if 0 < len(error.labels) < 4:
                error.labels += (Label(node.span, "imported here"),)
            raise
        self._reading.pop()

    def _check_family(self, file: Node) -> None:
        """Another model's config would fill a family's params just as well. An imported file may build on a family."""
        config = self.config or {}
        if not config.get("model_type") or self.config_use.files_vouch or len(self._reading) > 1:
            return
        family, kind = self._locate(file)[1].removeprefix(SHIPPED), str(config["model_type"])
        kinds = [kind, str(config_value(config, "text_config.model_type"))]
        if not _is_family(family) or original_family(family) in map(original_family, kinds):
            return
        if kind not in (self.imported_defaults.get("MODEL_TYPE"), self.namespace.overrides.get("MODEL_TYPE")):
            same = f'write import "{SHIPPED}{family}" (MODEL_TYPE = "{kind}") if it is that family under another name'
            raise SpecError(
                f"the config has the model_type `{kind}`, and the spec imports the family `{family}`",
                file.at(),
                help=f'write import "{SHIPPED}{kind}"' if _is_family(kind) else same,
            )

    def _on_import(self, node: Node) -> None:
        self.loops.require_none()
        file, *rest = node.children
        given = self._bindings(rest[0], "param") if rest else {}
        self.imported_defaults |= {param: self.param_value(value) for param, (_, value) in given.items()}
        declared = len(self.params)
        self._check_family(file)
        self._read(file)
        for param, (place, _) in given.items():
            if param in self.imported_defaults:
                raise self._unknown_param(param, list(self.params)[declared:], place.at())

    def _on_import_as(self, node: Node) -> None:
        self._top_level(node)
        file, name, *rest = node.children
        given = self._bindings(rest[0], "param") if rest else {}
        namespace = Namespace({param: self.param_value(value) for param, (_, value) in given.items()})
        outer = self.namespace, self.params, self.scope, self.imported_defaults
        self.importers.append(Importer(self.params, self.scope))
        self.namespace, self.params, self.scope, self.imported_defaults = namespace, {}, {}, {}
        self._read(file)
        self.importers.pop()
        self._check_overrides({param: place for param, (place, _) in given.items()})
        header = self.only_layout(file.text)
        self.namespace, self.params, self.scope, self.imported_defaults = outer
        self._add_layout(name, header)

    def _on_call_statement(self, node: Node) -> None:
        name, *arguments = node.children
        if name.value != "require_all_held" or "require_all_held()" in self.scope:
            super()._on_call_statement(node)
        elif self.layout or not self.namespace.layouts or len(arguments) != 1:
            raise SpecError('write `require_all_held("advice")` after a layout')
        else:
            self.loops.require_none()
            self.require_all_held([*self.namespace.layouts.values()][-1], self.string(arguments[0]))

    def require_all_held(self, header: DeclaredLayout, advice: str) -> None:
        """Only the compiler's evaluator checks this, and it has run before any other."""

    def _on_buffer(self, node: Node) -> None:
        if not self.layout:
            name = node.children[0].text
            raise SpecError("a buffer can stand only in a layout", help=f"to name a value, write `let {name} = ...`")
        self.run_buffer(self.layout, *node.children)

    def run_buffer(self, header: DeclaredLayout, name: Node, view: Node) -> None:
        raise NotImplementedError


def merge_key(view: View) -> tuple[Any, ...]:
    """What the views of different ranks must share to be one varying view."""
    form = sample(view.form)
    return view.tensors, form.dtype, len(form.shape)
