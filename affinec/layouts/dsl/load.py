"""Spec text to layouts."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from itertools import takewhile
from typing import Any

from affinec.errors import AffinecError, InvalidMapError, ModelWarning, expect, labelled
from affinec.files.text import normalize
from affinec.ir.layout import LayoutIR, Spec
from affinec.layouts.dsl.config import ConfigUse, ModelConfig
from affinec.layouts.dsl.evaluator import Evaluator
from affinec.layouts.dsl.params import plain
from affinec.layouts.dsl.parser import parse_source
from affinec.layouts.dsl.syntax import Source

Params = Mapping[str, object] | None


def _evaluate(source: Source, evaluator: Evaluator) -> Evaluator:
    evaluator.run_file(parse_source(source))
    evaluator.release()
    return evaluator


def load_spec(text: str, params: Params = None, file: str = "<spec>", config: ModelConfig | None = None) -> Spec:
    """Reads a spec from text. Errors name `file`, and imports are relative to its folder."""
    spec, evaluator = _spec(text, params, file, config, ConfigUse())
    _warn(evaluator, file)
    return spec


def load_spec_of_files(
    text: str, params: Params, file: str, config: ModelConfig, asked_for: bool, check: Callable[[LayoutIR], None]
) -> Spec:
    """Reads a spec whose source is some stored files. `check` raises if a source does not fit them.

    The files first get to vouch for what the spec says. If it does not fit them, the config fills all that it can.
    If both fit and they differ, the user must choose.
    """
    vouched = ConfigUse(asked_for, files_vouch=True)

    def fits_with_configured(keys: Iterable[str]) -> bool:
        try:
            check(_spec(text, params, file, config, vouched._replace(also_fills=frozenset(keys)))[0].source)
        except AffinecError:
            return False
        return True

    try:
        spec, evaluator = _spec(text, params, file, config, vouched)
        check(spec.source)
    except AffinecError:
        if not config:
            raise
        spec, evaluator = _spec(text, params, file, config, ConfigUse(asked_for))
        try:
            check(spec.source)
        except AffinecError as error:
            if evaluator.config_was_read and not error.help:
                error.help = "the config has filled the params that are named as its keys"
            raise
    for key, contradiction in evaluator.contradictions.items():
        if fits_with_configured([key]) or fits_with_configured(evaluator.contradictions):
            raise contradiction
    _warn(evaluator, file)
    return spec


def _warn(evaluator: Evaluator, file: str) -> None:
    if evaluator.config and evaluator.config_use.asked_for and not evaluator.config_was_read:
        advice = 'name a param as its key, or write param N = config("key")'
        evaluator.warnings.append(f"the config fills no param of {file}, so nothing is checked against it; {advice}")
    for message in evaluator.warnings:
        warnings.warn(message, ModelWarning, stacklevel=4)


def _spec(text: str, params: Params, file: str, config: ModelConfig | None, use: ConfigUse) -> tuple[Spec, Evaluator]:
    expect("the text of a spec", text, str, "a string")
    expect("params", params, Mapping | None, "a dict")
    source, evaluator = Source(file, normalize(text)), Evaluator(params, config)
    evaluator.config_use = use
    _evaluate(source, evaluator)
    first, second = evaluator.source_and_target(source)
    layouts = evaluator.finish(first, drops=False), evaluator.finish(second, drops=True)
    for buffer in layouts[1].example_buffers:
        for part in buffer.parts:
            if part.partial:
                raise InvalidMapError(
                    f"buffer `{buffer.name}` of the target `{second.name}` is partial",
                    labelled(buffer.span),
                    help="only a source can hold addends; a transfer delivers their sum",
                )
    values = {name: plain(value) for name, value in evaluator.params.items()}
    return Spec(*layouts, values), evaluator


def load_layout(text: str, params: Params = None) -> LayoutIR:
    """Reads text that has exactly one layout and no `reshard`. The layout carries the text's drops."""
    evaluator = _evaluate(Source("<layout>", normalize(text)), Evaluator(params, None))
    return evaluator.finish(evaluator.only_layout("<layout>"), drops=True)


def early_value(text: str, name: str, params: Mapping[str, object]) -> Any:
    """What a `let` before a file's first import gives a name, else None. It takes the `params` that it declares."""
    tree = parse_source(Source("<spec>", normalize(text)))
    start = list(takewhile(lambda statement: statement.kind != "import", tree.children))
    declared = {statement.children[0].value for statement in start if statement.kind == "param"}
    evaluator = Evaluator({key: value for key, value in params.items() if key in declared})
    for statement in start:
        if statement.kind in ("param", "let"):
            evaluator.evaluate(statement)
    return plain(evaluator.scope.get(name))


def declared_names(text: str, kind: str) -> list[str]:
    """What a file itself declares with a `param` or a `def`, outside any block."""
    statements = parse_source(Source("<spec>", normalize(text))).children
    return [statement.children[0].value for statement in statements if statement.kind == kind]
