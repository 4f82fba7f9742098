"""Turns the grammar into the tables that the parser runs on.

Lark does the LALR analysis. That takes longer than compiling a small spec, so the result is kept as JSON beside this
module's bytecode, where that folder can be written.
"""

import hashlib
import json
import os
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from typing import Any, NamedTuple

from affinec.files.resources import data_path

END = "$END"


class Reduction(NamedTuple):
    origin: str
    length: int
    kept: list[int]  # the places of the children that are not punctuation
    kind: str | None  # of the node to make
    lends: bool  # whether the children go to the parent


State = dict[str, Any]
"""By terminal or rule name: the next state, a `Reduction`, or the name of a rule that stands for its one child."""


class ParseTables(NamedTuple):
    start: State
    accept: State
    token: re.Pattern[str]  # skips spaces; the group that matched is a terminal, `literal` or `stray`
    literals: dict[str, str]  # the terminal of each keyword and sign


def _reduction(rule: Any) -> Reduction | str:
    origin = str(rule.origin.name)
    kept = [place for place, symbol in enumerate(rule.expansion) if not (symbol.is_term and symbol.filter_out)]
    lends = origin.startswith("_")
    if len(rule.expansion) == 1 and kept and not rule.alias and not lends:
        return origin
    return Reduction(origin, len(rule.expansion), kept, str(rule.alias) if rule.alias else None, lends)


def _analyse(grammar: str) -> dict[str, Any]:
    """The tables as plain data. An action is an index into the states followed by the reductions."""
    from lark import Lark

    lark = Lark(grammar, parser="lalr", lexer="basic")
    # Lark has no public way to get its tables, so pyproject.toml admits only the releases that were tested.
    analysis = lark.parse_interactive("").parser_state.parse_conf
    numbers = {key: number for number, key in enumerate([*analysis.states, *lark.rules])}
    literals = {t.pattern.value: t.name for t in lark.terminals if t.pattern.type == "str"}
    patterns = {t.name: t.pattern.value for t in lark.terminals if t.pattern.type == "re"}
    space = patterns.pop("SPACE")
    signs = sorted((text for text in literals if not text.isalpha()), key=len, reverse=True)
    patterns |= {"literal": "|".join(map(re.escape, signs)), "stray": r".|\Z"}
    return {
        "states": [{symbol: numbers[goal] for symbol, (_, goal) in row.items()} for row in analysis.states.values()],
        "reductions": [_reduction(rule) for rule in lark.rules],
        "ends": [numbers[analysis.start_state], numbers[analysis.end_state]],
        "token": f"(?:{space})*+(?:" + "|".join(f"(?P<{name}>{text})" for name, text in patterns.items()) + ")",
        "literals": literals,
    }


def stored_analysis(grammar: str, path: Path) -> dict[str, Any]:
    """Reads the analysis from `path` if it is whole and was made by this code from this grammar, else makes it anew."""
    origin = grammar.encode() + Path(__file__).read_bytes()
    with suppress(OSError):
        digest, _, body = path.read_bytes().partition(b"\n")
        if digest == hashlib.sha256(origin + body).hexdigest().encode():
            return json.loads(body)
    body = json.dumps(_analyse(grammar)).encode()
    with suppress(OSError):
        path.parent.mkdir(exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        draft.write_bytes(hashlib.sha256(origin + body).hexdigest().encode() + b"\n" + body)
        draft.replace(path)
    return json.loads(body)


@cache
def tables() -> ParseTables:
    grammar = data_path("grammar", "shard.lark").read_text("utf-8")
    stored = stored_analysis(grammar, Path(cache_from_source(__file__)).with_name("shard-tables.json"))
    actions: list[Any] = [{} for _ in stored["states"]]
    actions += [sys.intern(rule) if isinstance(rule, str) else Reduction(*rule) for rule in stored["reductions"]]
    for state, row in zip(actions, stored["states"], strict=False):
        state.update({sys.intern(symbol): actions[number] for symbol, number in row.items()})
    start, accept = stored["ends"]
    return ParseTables(actions[start], actions[accept], re.compile(stored["token"]), stored["literals"])
