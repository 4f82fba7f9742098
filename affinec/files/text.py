"""Reads the text files that users write. They are UTF-8, with or without a byte order mark."""

import json
import os
from pathlib import Path
from typing import Any

from affinec.errors import AffinecError, FormatError, Label, Span
from affinec.files.paths import local_path

MAX_TEXT_BYTES = 256 << 20


def normalize(text: str) -> str:
    """`text` with no byte order mark and with plain newlines."""
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str], error: type[AffinecError]) -> str:
    """The text of a file. A fault is raised as `error`."""
    try:
        with local_path(path, error).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
    except (OSError, ValueError) as fault:
        raise error(f"cannot read {path}: {getattr(fault, 'strerror', None) or fault}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise error(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file")
    if data.startswith(b"\x89APROG"):
        raise error(f"{path} is a compiled program, and this needs text")
    if b"\0" in data:  # which UTF-8 would let pass
        raise error(f"{path} is not UTF-8: it has zero bytes, as UTF-16 and binary files do", help="save it as UTF-8")
    try:
        return normalize(data.decode("utf-8"))
    except UnicodeDecodeError as fault:
        line = Label(Span(str(path), data.count(b"\n", 0, fault.start) + 1, 1))
        message = f"{path} is not UTF-8: it has the byte 0x{data[fault.start]:02x}, as older encodings do"
        raise error(message, [line], help="save it as UTF-8") from None


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` under which a repeated key cannot hide a different value."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"`{key}` is given twice")
    return result


def read_json(path: Path) -> dict[str, Any]:
    """The object in a JSON file."""
    text = read_text(path, FormatError)
    try:
        value = json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError as fault:
        span = Span(str(path), fault.lineno, fault.colno, text=text.split("\n")[fault.lineno - 1])
        raise FormatError(f"{path} is not valid JSON: {fault.msg}", [Label(span)]) from None
    except (ValueError, RecursionError) as fault:
        raise FormatError(f"{path} is not valid JSON: {fault}") from None
    if not isinstance(value, dict):
        raise FormatError(f"{path} should hold a JSON object")
    return value
