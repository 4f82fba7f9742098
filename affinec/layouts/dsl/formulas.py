"""The report of `check --symbolic`: shapes and bytes as formulas in the params, and the conditions on the params."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import sympy
from sympy.printing.str import StrPrinter

from affinec.errors import AffinecError, LimitError, Span
from affinec.files.text import normalize
from affinec.geometry.columns import Ints, distinct
from affinec.layouts.dsl.config import ModelConfig
from affinec.layouts.dsl.evaluator import Evaluator
from affinec.layouts.dsl.parser import parse_source
from affinec.layouts.dsl.ranks import RankSet, Varying
from affinec.layouts.dsl.statements import DeclaredLayout
from affinec.layouts.dsl.symbolic import ChunkSize, Symbolic, formula_of, value_of
from affinec.layouts.dsl.syntax import Source
from affinec.layouts.dsl.values import shape_text
from affinec.plan.planner import plan_transfers

_TRIAL_STEPS = 6_000_000  # for all the evaluations at other values of the params, for each purpose
_TRIAL_VALUES = 64
_MOST_FITTED = 2
_MOST_ASSUMPTIONS = 8

Key = tuple[Any, ...]


class Line(NamedTuple):
    """Buffers whose names differ only in numbers and whose shapes have one formula, or the bytes of some ranks."""

    label: str
    formulas: tuple[Any, ...]
    remark: str
    fitted: tuple[str, ...] = ()  # the params that it was extended in
    no_formula_in: tuple[str, ...] = ()  # those that it depends on with no formula


class _Printer(StrPrinter):
    """Writes formulas much as a spec would."""

    def _print_Mod(self, formula: Any) -> str:
        return "({} % {})".format(*(self.parenthesize(part, 50) for part in formula.args))

    def _print_Relational(self, formula: Any) -> str:
        if pair := _division(formula):
            return f"{self._print(pair[1])} divides {self._print(pair[0])}"
        return f"{self._print(formula.lhs)} {formula.rel_op} {self._print(formula.rhs)}"

    def _print_Or(self, formula: Any) -> str:
        return " or ".join(self._print(part) for part in sympy.ordered(formula.args))

    def _print_And(self, formula: Any) -> str:
        return "(" + " and ".join(self._print(part) for part in sympy.ordered(formula.args)) + ")"

    def _print_ChunkSize(self, formula: Any) -> str:
        return f"chunk({self.stringify(formula.args, ', ')})"

    def _print_LatticeOp(self, formula: Any) -> str:
        return f"{type(formula).__name__.lower()}({self.stringify(sympy.ordered(formula.args), ', ')})"


def _text(formula: Any) -> str:
    return _Printer().doprint(formula)


def _division(condition: Any) -> tuple[Any, Any] | None:
    """The dividend and divisor of a condition `a % b == 0`."""
    if isinstance(condition, sympy.Eq) and condition.rhs == 0 and isinstance(condition.lhs, sympy.Mod):
        return condition.lhs.args
    return None


def _ranks_text(ranks: Ints, size: int) -> str:
    if len(ranks) == size:
        return ""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks.tolist()), lambda pair: pair[1] - pair[0])]
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f" on {'ranks' if len(ranks) > 1 else 'rank'} {_first_few(shown, 4)}"


def _first_few(texts: list[str], most: int) -> str:
    return ", ".join(texts if len(texts) <= most else [*texts[:most], "..."])


class Analysis:
    """The formulas of one spec at one choice of params."""

    def __init__(self, source: Source, params: Mapping[str, object], config: ModelConfig | None = None) -> None:
        self.source, self.params, self.config = source, params, config
        self.evaluator = Symbolic(params, config)
        self.evaluator.holds_to_config = False
        self.evaluator.run_file(parse_source(source))
        self.headers = list(dict.fromkeys(self.evaluator.source_and_target(source)))
        self._whole = [pair[0] / pair[1] for pair in map(_division, self.evaluator.conditions) if pair]
        self.lines: dict[Key, Line] = {}
        for header in self.headers:
            self._add_buffers(header)
            self._add_bytes(header)

    def simple(self, formula: Any) -> Any:
        """Drops the rounding of quotients that the conditions make whole."""

        def exact(part: Any) -> bool:
            rounds = isinstance(part, sympy.floor | sympy.ceiling)
            return rounds and any((part.args[0] / whole).is_integer for whole in self._whole)

        return formula.replace(exact, lambda part: part.args[0])

    def conditions(self) -> dict[Any, Span]:
        """Without those that plainly follow from another."""
        kept: dict[Any, Span] = {}
        for condition, span in self.evaluator.conditions.items():
            if pair := _division(condition):
                ratios = (pair[0] / pair[1] / whole for whole in self._whole)
                if not any(ratio.is_integer and ratio not in (1, -1) for ratio in ratios):
                    kept[condition] = span
            elif (simple := self.simple(condition)) is not sympy.true:
                kept.setdefault(simple, span)
        return kept

    def _add_buffers(self, header: DeclaredLayout) -> None:
        groups: dict[Key, dict[tuple[Any, ...], list[str]]] = {}
        for ranks, name, view in header.buffers:
            shapes = groups.setdefault((re.sub(r"(?<![^\W_])\d+(?![^\W_])", "*", name), ranks, view.dtype), {})
            shapes.setdefault(tuple(map(formula_of, view.shape)), []).append(name)
        for (pattern, ranks, dtype), shapes in groups.items():
            for number, (shape, names) in enumerate(shapes.items()):
                alone = len(shapes) == 1 and len(names) > 1
                label = pattern if alone else _first_few(names, 2)
                count = f" for {len(names)} buffers" if len(names) > 1 else ""
                remark = count + _ranks_text(ranks.ranks, len(header.processes))
                key = header.name, pattern, ranks.spread.key, dtype, number
                self.lines[key] = Line(f"{label} : {dtype}", tuple(map(self.simple, shape)), remark)

    def _add_bytes(self, header: DeclaredLayout) -> None:
        """One line for each formula of the total. Ranks that have the same buffers are summed once."""
        evaluator, size = self.evaluator, len(header.processes)
        views: dict[RankSet, list[Any]] = {}
        for ranks, _, view in header.buffers:
            views.setdefault(ranks, []).append(view)
        kinds = np.zeros(size, np.int64)  # equal for ranks that are in the same sets
        for number, ranks in enumerate(views, 1):
            kinds[ranks.ranks] += number * size
            kinds = distinct(kinds)[0]
        totals: dict[Any, tuple[list[int], list[int]]] = {}
        for kind in dict.fromkeys(kinds.tolist()):
            evaluator.ranks.current = evaluator.ranks.set_of(np.flatnonzero(kinds == kind))
            rank = int(evaluator.ranks.current.ranks[0])
            evaluator.meter.spend(size // 8 + 10 * len(views))
            held = [o for ranks, some in views.items() if ranks.spread.variant_of(rank) == 0 for o in some]
            for ranks, total in evaluator.ranks.cases(self._bytes, held):
                value = evaluator.ranks.narrowed(value_of(total))
                members, values = totals.setdefault(sympy.expand_mul(self.simple(formula_of(total))), ([], []))
                members += ranks.ranks.tolist()
                values += value.values if type(value) is Varying else [value]
        for formula, (members, values) in totals.items():
            amount = " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))
            label = "bytes" + (_ranks_text(np.sort(members), size) or " a rank")
            self.lines[header.name, None, tuple(sorted(members))] = Line(label, (formula,), f" = {amount}")

    def _bytes(self, views: Sequence[Any]) -> Any:
        return self.evaluator.total([math.prod(view.shape) * view.dtype.size for view in views])


class _Trials:
    """Evaluates the spec at other values of its params, within a budget of steps."""

    def __init__(self, analysis: Analysis) -> None:
        self._source, self._tree, self._config = analysis.source, parse_source(analysis.source), analysis.config
        self.steps_left = _TRIAL_STEPS

    def compiles(self, params: Mapping[str, object]) -> bool:
        evaluator = Evaluator(params, self._config)
        evaluator.holds_to_config = False
        try:
            evaluator.run_file(self._tree)
            source, target = evaluator.source_and_target(self._source)
            plan_transfers(evaluator.finish(source, drops=False), evaluator.finish(target, drops=True))
        except AffinecError:
            return False
        finally:
            self.steps_left -= evaluator.meter.steps
        return True


def _extended(points: Sequence[Any], symbol: Any, values: Sequence[int]) -> Any:
    """The formula through three points, if it is the same at all or they lie on a line."""
    if len(set(points)) == 1:
        return points[0]
    first, second, third = (point.subs(symbol, value) for point, value in zip(points, values, strict=True))
    if sympy.expand_mul(third - 2 * second + first) != 0:
        return None
    slope = sympy.expand_mul((second - first) / (values[1] - values[0]))
    return symbol * sympy.factor_terms(slope) + sympy.expand_mul(first - slope * values[0])


def _fitted(analysis: Analysis, symbols: Sequence[Any], trials: _Trials) -> dict[Key, Line]:
    """Extends the lines in params that count loops, such as the number of layers, by evaluating at two more values."""
    if not symbols:
        return analysis.lines
    symbol, rest = symbols[0], symbols[1:]
    lines, value = _fitted(analysis, rest, trials), analysis.evaluator.values.get(symbol, 0)
    done: dict[Key, Line] = {}
    for step in dict.fromkeys((1, max(value, 1))):
        values = [value, value + step, value + 2 * step]
        given = {**analysis.params, **{known.name: number for known, number in analysis.evaluator.values.items()}}
        others = [given | {symbol.name: other} for other in values[1:]]
        if len(done) == len(lines) or not all(trials.steps_left > 0 and trials.compiles(other) for other in others):
            continue
        try:
            second, third = (
                _fitted(Analysis(analysis.source, other, analysis.config), rest, trials) for other in others
            )
        except LimitError:
            break
        for key in (lines.keys() & second.keys() & third.keys()) - done.keys():
            three = lines[key], second[key], third[key]
            if len({(len(line.formulas), line.no_formula_in) for line in three}) == 1:
                columns = zip(*(line.formulas for line in three), strict=True)
                formulas = tuple(_extended(points, symbol, values) for points in columns)
                if None not in formulas:
                    note = (f"{symbol} = {', '.join(map(str, values))}",) if formulas != lines[key].formulas else ()
                    done[key] = lines[key]._replace(formulas=formulas, fitted=lines[key].fitted + note)
    return {
        key: done.get(key) or line._replace(no_formula_in=(*line.no_formula_in, symbol.name))
        for key, line in lines.items()
    }


def _allowed(analysis: Analysis, symbol: Any, trials: _Trials) -> str:
    """The values of one param at which the spec passes its check. The conditions spare most of the trials."""
    evaluator = analysis.evaluator
    others = {other: sympy.Integer(value) for other, value in evaluator.values.items() if other != symbol}

    def on_symbol(conditions: Iterable[Any]) -> list[Any]:
        known = [c for c in conditions if symbol in c.free_symbols and c.free_symbols <= evaluator.values.keys()]
        return [condition.xreplace(others) for condition in known]

    def all_hold(conditions: Iterable[Any], value: int) -> bool:
        return all(condition.xreplace({symbol: sympy.Integer(value)}) is sympy.true for condition in conditions)

    followed = symbol in evaluator.pinned or symbol in evaluator.in_defaults
    assumptions, conditions = on_symbol(evaluator.assumptions), on_symbol(evaluator.conditions)
    found, last = [], 0
    while last < _TRIAL_VALUES and trials.steps_left > 0:
        last += 1
        try:
            ruled_out = not followed and not all_hold(conditions, last) and all_hold(assumptions, last)
        except (ZeroDivisionError, TypeError, ValueError):  # how sympy meets a division by zero
            ruled_out = False
        if not ruled_out and trials.compiles({**analysis.params, symbol.name: last}):
            found.append(last)
    listed = f"1 to {last}" if len(found) == last else ", ".join(map(str, found)) or "none of those tried"
    return f"  {symbol} may be {listed} (tried 1 to {last})"


def _layout_lines(header: DeclaredLayout, lines: Mapping[Key, Line]) -> Iterator[str]:
    mesh = ", ".join(f"{axis} = {_text(formula_of(size))}" for axis, size in header.mesh)
    yield from ("", f"layout {header.name} on mesh({mesh})")
    for (layout, pattern, *_), line in lines.items():
        if layout == header.name:
            texts = list(map(_text, line.formulas))
            text = f"  {line.label}{shape_text(texts) if pattern else ': ' + texts[0]}"
            text += line.remark if pattern or line.formulas[0].free_symbols else ""
            text += "".join(f"; fitted at {values}" for values in line.fitted)
            yield text + (f"; no formula in {', '.join(line.no_formula_in)}" if line.no_formula_in else "")


def _assumed_lines(evaluator: Symbolic, fitted: Sequence[Any]) -> Iterator[str]:
    """What the formulas take for granted. Of too many branches, only the params that decide them are shown."""
    pinned, assumptions = dict(evaluator.pinned), evaluator.assumptions
    if len(assumptions) > _MOST_ASSUMPTIONS:
        pinned = {symbol: span for c, span in reversed(assumptions.items()) for symbol in c.free_symbols} | pinned
        assumptions = {}
    fixed = [symbol for symbol in evaluator.values if symbol in pinned and symbol not in fitted]
    if fixed or assumptions:
        yield from ("", "there is no formula beyond these, which decide a branch, a loop or a name:")
        yield from (f"  {symbol} = {evaluator.values[symbol]}  ({pinned[symbol]})" for symbol in fixed)
        yield from (f"  {_text(condition)}  ({span})" for condition, span in assumptions.items())


def _param_text(value: Any) -> str:
    if type(value) is tuple:
        return f"[{_first_few(list(map(_param_text, value)), 8)}]"
    return f'"{value}"' if type(value) is str else str(value_of(value))


def report(text: str, params: Mapping[str, object], file: str, config: ModelConfig | None = None) -> list[str]:
    """The lines of the report on a spec that compiles with `params`."""
    source = Source(file, normalize(text))
    try:
        analysis = Analysis(source, params, config)
    except LimitError as error:
        return [f"no formula: {error.message}"]
    evaluator = analysis.evaluator
    in_mesh = {s for header in analysis.headers for size in header.sizes for s in formula_of(size).free_symbols}
    counts = [symbol for symbol in evaluator.values if symbol in evaluator.pinned and symbol not in in_mesh]
    counts = counts[:_MOST_FITTED]
    lines = _fitted(analysis, counts, _Trials(analysis))

    shown = (f"{name} = {_param_text(value)}" for name, value in evaluator.params.items())
    result = ["params: " + (", ".join(shown) or "none")]
    if evaluator.values:
        result += ["the formulas take it that positive params stay positive"]
    for header in analysis.headers:
        result += _layout_lines(header, lines)
    if any(formula.has(ChunkSize) for line in lines.values() for formula in line.formulas):
        result += ["", "chunk(n, parts, i) is max(0, min(c, n - i*c)) with c = ceiling(n/parts)"]
    conditions = {_text(condition): span for condition, span in analysis.conditions().items()}
    result += ["", "conditions:" if conditions else "conditions: none"]
    result += [f"  {condition}  ({span})" for condition, span in conditions.items()]
    result += _assumed_lines(evaluator, counts)
    if in_mesh:
        result += ["", "with the other params as they are:"]
        result += [_allowed(analysis, symbol, _Trials(analysis)) for symbol in evaluator.values if symbol in in_mesh]
    return result
