"""Turns the grammar into the tables that the parser runs on. Lark does the LALR analysis."""

from __future__ import annotations

import re
from functools import cache
from typing import Any, NamedTuple

from affinec.resources import data_path

END = "$END"


class Reduction(NamedTuple):
    origin: str
    length: int
    kept: tuple[int, ...]  # the places of the children that are not punctuation
    kind: str | None  # of the node to make
    lends: bool  # whether the children go to the parent


State = dict[str, Any]
"""By terminal or rule name: the next state, a `Reduction`, or the name of a rule that stands for its one child."""


class Tables(NamedTuple):
    start: State
    accept: State
    token: re.Pattern[str]  # skips spaces; the group that matched is a terminal, `literal` or `stray`
    literals: dict[str, str]  # the terminal of each keyword and sign


def _reduction(rule: Any) -> Reduction | str:
    origin = str(rule.origin.name)
    kept = tuple(place for place, symbol in enumerate(rule.expansion) if not (symbol.is_term and symbol.filter_out))
    lends = origin.startswith("_")
    if len(rule.expansion) == 1 and kept and not rule.alias and not lends:
        return origin
    return Reduction(origin, len(rule.expansion), kept, str(rule.alias) if rule.alias else None, lends)


@cache
def tables() -> Tables:
    from lark import Lark

    lark = Lark(data_path("grammar", "shard.lark").read_text("utf-8"), parser="lalr", lexer="basic")
    analysis = lark.parse_interactive("").parser_state.parse_conf
    reductions = {id(rule): _reduction(rule) for rule in lark.rules}
    states: dict[int, State] = {number: {} for number in analysis.states}
    for number, actions in analysis.states.items():
        for symbol, (_, argument) in actions.items():
            states[number][str(symbol)] = states[argument] if isinstance(argument, int) else reductions[id(argument)]

    literals = {t.pattern.value: str(t.name) for t in lark.terminals if t.pattern.type == "str"}
    patterns = {str(t.name): t.pattern.value for t in lark.terminals if t.pattern.type == "re"}
    space = patterns.pop("SPACE")
    signs = sorted((text for text in literals if not text.isalpha()), key=len, reverse=True)
    patterns |= {"literal": "|".join(map(re.escape, signs)), "stray": r".|\Z"}
    token = f"(?:{space})*+(?:" + "|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items()) + ")"
    return Tables(states[analysis.start_state], states[analysis.end_state], re.compile(token), literals)
