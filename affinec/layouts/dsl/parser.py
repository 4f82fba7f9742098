"""Text to syntax tree.

The loop that runs the tables is here, not in lark, because a spec may list thousands of tensors and this one is
several times as fast (docs/benchmarks.md), and because it decides by its state whether a word is a keyword.
"""

import re
from collections.abc import Iterator
from typing import Any

from affinec.errors import LimitError, SpecError, suggest
from affinec.layouts.dsl.limits import MAX_DEPTH, MAX_INTEGER_BITS, MAX_TOKENS
from affinec.layouts.dsl.syntax import Node, Source, too_deep
from affinec.layouts.dsl.tables import END, State, tables

_ASSIGNS = re.compile(r"[^\S\n]*=(?!=)")
_GOES_ON = re.compile(r"\{|(?:else|elif)\b(?!\s*=)")
_STRING_PART = re.compile(r"\\.|\{\{|\}\}|[{}]")
_PREFIXED = re.compile(r"\bf\Z")
_OPENERS = {")": "(", "]": "[", "}": "{"}
_STATEMENTS = ("param", "let", "def", "return", "require", "tensor", "layout", "for", "if", "import", "drop", "reshard")
_DESCRIPTIONS = {"NAME": "a name", "STRING": "a string", "_NEWLINE": "the end of the line", END: "the end of the file"}


def parse_source(source: Source) -> Node:
    """The statements of a file, as a block."""
    return _parse(source, 0, len(source.text), tables().start)


def _tokens(source: Source, begin: int, stop: int, brackets: list[int]) -> Iterator[tuple[str, str, int, int, Any]]:
    """The kind, text, start, end and value of each token. `brackets` gets the place of each bracket that opens."""
    text, literals = source.text, tables().literals
    for count, match in enumerate(tables().token.finditer(text, begin, stop)):
        kind: Any = match.lastgroup
        word, end, value = match[kind], match.end(), None
        start = end - len(word)
        if kind == "literal":
            kind = literals[word]
            if word in "([{":
                brackets.append(start)
                if len(brackets) > MAX_DEPTH:
                    raise too_deep(source, start, end)
        elif kind == "_NEWLINE":
            if (brackets and text[brackets[-1]] != "{") or _GOES_ON.match(text, end):
                continue
        elif kind == "STRING":
            value = _string(source, start, end, word)
        elif kind != "stray":
            value = Node(kind, source, start, end, (), _number(source, start, word) if kind == "NUMBER" else word)
        elif not word:
            kind = END
        if count > MAX_TOKENS:
            raise LimitError(f"the file has more than {MAX_TOKENS:,} tokens, which is the limit", source.at(start, end))
        yield kind, word, start, end, value


def _parse(source: Source, begin: int, stop: int, *opening: State) -> Node:
    """An LR parser. Its stack is three lists: the states, and the value and the start of what led to each."""
    _, accept, _, literals = tables()
    states, starts = list(opening), [begin] * len(opening)
    values: list[Any] = [None] * len(states)
    brackets: list[int] = []
    state, end = states[-1], begin  # `end` is that of the last token taken
    for kind, word, start, after, value in _tokens(source, begin, stop, brackets):
        # A word is a keyword where one can stand, unless it is assigned to, as in `layout = ...`.
        may_be_keyword = kind == "NAME" and literals.get(word) in state
        if may_be_keyword and not ("NAME" in state and _ASSIGNS.match(source.text, after)):
            kind, value = literals[word], None
        action: Any
        while type(action := state.get(kind)) is not dict:  # reduce, until the token can be shifted
            if type(action) is str:
                state = states[-1] = states[-2][action]
            elif action is not None:
                origin, length, kept, made, lends = action
                first = len(values) - length
                children = _children(values, first, kept)
                left = starts[first] if length else start
                result = Node(made, source, left, end, children) if made else children if lends else children[0]
                state = states[first - 1][origin]
                states[first:], values[first:], starts[first:] = (state,), (result,), (left,)
            elif kind == END and state is accept:
                return values[-1]
            else:
                raise _unexpected(source, states, values, brackets, kind, start, word)
        if word in _OPENERS:
            brackets.pop()
        state, end = action, after
        states.append(state)
        values.append(value)
        starts.append(start)
    raise AssertionError("the last token is always the end")


def _children(values: list[Any], first: int, places: list[int]) -> list[Node]:
    """The values at some places from `first`, with the lists among them spread out."""
    children: list[Node] = []
    for place in places:
        child = values[first + place]
        if type(child) is not list:
            children.append(child)
        elif children:
            children += child
        else:
            children = child  # not copied, or a long list would take quadratic time
    return children


def _number(source: Source, start: int, word: str) -> int:
    if len(word) <= MAX_INTEGER_BITS:
        try:
            number = int(word, 0)
        except ValueError:
            where = source.at(start, start + len(word))
            raise SpecError(f"`{word}` is not an integer", where, help="write a fraction as in `1 / 8`") from None
        if number.bit_length() <= MAX_INTEGER_BITS:
            return number
    raise LimitError(f"this integer is over the limit of {MAX_INTEGER_BITS} bits", source.at(start, start + len(word)))


def _string(source: Source, start: int, end: int, word: str) -> Node:
    """A string's children are its holes, and its value is the text before, between and after them."""
    if "{" not in word and "}" not in word and "\\" not in word:
        return Node("STRING", source, start, end, (), (word[1:-1],))
    texts, holes, position = [""], [], start + 1
    while match := _STRING_PART.search(source.text, position, end - 1):
        texts[-1] += source.text[position : match.start()]
        mark, position = match[0], match.end()
        if mark in ("{{", "}}", "\\\\", '\\"', "\\'"):
            texts[-1] += mark[1]
        elif mark == "{":
            close = _hole_end(source, position, end - 1)
            first = tables().start
            holes.append(_parse(source, position, close, first, first["_HOLE"]))
            texts.append("")
            position = close + 1
        else:
            hint = "write `}}` for a brace" if mark == "}" else "the escapes are \\\\, \\\" and \\'"
            raise SpecError(f"`{mark}` means nothing in a string", source.at(match.start(), position), help=hint)
    texts[-1] += source.text[position : end - 1]
    return Node("STRING", source, start, end, holes, tuple(texts))


def _hole_end(source: Source, start: int, stop: int) -> int:
    depth = 1
    for position in range(start, stop):
        depth += (source.text[position] == "{") - (source.text[position] == "}")
        if not depth:
            return position
    raise SpecError("this `{` is never closed", source.at(start - 1, start), help="write `{{` for a brace")


def _takes(states: list[State], kind: str) -> bool:
    """Whether the parser can go on with a token of this kind."""
    states = list(states)
    while not isinstance(action := states[-1].get(kind), dict | None):
        origin, length = (action, 1) if isinstance(action, str) else action[:2]
        del states[len(states) - length :]
        states.append(states[-1][origin])
    return action is not None


def _unexpected(
    source: Source, states: list[State], values: list[Any], brackets: list[int], kind: str, start: int, word: str
) -> SpecError:
    here = source.at(start, start + len(word))
    if kind == "stray":
        if word in "\"'":
            return SpecError("this string is never closed", here)
        hint = "use straight quotes" if word in "\u201c\u201d\u2018\u2019" else ""
        return SpecError(f"unexpected character `{word}` (U+{ord(word):04X})", here, help=hint)
    if kind == END and brackets:
        return SpecError(f"this `{source.text[brackets[-1]]}` is never closed", source.at(brackets[-1], brackets[-1]))

    literals = tables().literals
    names = _DESCRIPTIONS | {terminal: f"`{text}`" for text, terminal in literals.items()}
    taken = [terminal for terminal in names if _takes(states, terminal)]
    if literals["let"] in taken:
        wanted = ["a statement"]
    elif _takes(states, "NUMBER"):
        wanted = ["an expression"]
    elif _takes(states, "TIMES"):
        goes_on = {literals[text] for text in ("(", "[", ".", "if", "or", "and", "not", "in", "is", "for")}
        wanted = ["an operator", *(names[terminal] for terminal in taken if terminal not in goes_on)]
    else:
        wanted = [names[terminal] for terminal in taken] or ["the end of the hole"]
    found = f"`{word[:40]}`" if kind not in ("_NEWLINE", END) else names[kind]
    if kind == END and start < len(source.text):
        found = "`}`"
    if (
        brackets
        and source.text[brackets[-1]] != "{"
        and (word in _OPENERS or "\n" in source.text[brackets[-1] : start])
    ):
        here += source.at(brackets[-1], brackets[-1], "is still open")
    hint = ""
    if kind == "STRING" and _PREFIXED.search(source.text, max(0, start - 2), start):
        hint = 'leave out the `f`: every string has holes, as in "layers.{i}"'
    elif word == "{" and wanted == ["an expression"]:
        hint = "there are no dicts or sets: write a list, as in `[[a, b], [c, d]]`"
    elif set(taken) == {literals["="], literals["("]} and values[-1].kind == "NAME":
        defines = values[-1].value in ("fn", "fun", "func", "function")
        hint = "a function starts with `def`" if defines else suggest(values[-1].value, _STATEMENTS)
    elif word == ":" and literals["{"] in taken:
        hint = "a block stands in braces, as in `if c { ... }`"
    elif word == "," and "_NEWLINE" in taken:
        hint = "write a list in square brackets, as in `[a, b]`"
    return SpecError(f"expected {' or '.join(wanted)}, found {found}", here, help=hint)
