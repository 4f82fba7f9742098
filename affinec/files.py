"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import secrets
from pathlib import Path

from affinec.errors import AffinecError, expect


def write_whole(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Replaces the file at `path`, or the one that it links to. A device or a pipe is written as it is."""
    expect("a path", path, str | os.PathLike, "a string or a Path")
    content = data.encode() if isinstance(data, str) else data
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(content)
            return
        final = Path(path).resolve()
        draft = final.with_name(f".{final.name[:100]}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(final)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as fault:
        raise AffinecError(f"cannot write {path}: {getattr(fault, 'strerror', None) or fault}") from None


def refuse_to_replace(output: Path | None, *inputs: Path | None) -> None:
    """A command never writes over a file that it reads."""
    for given in inputs:
        if output and given and output.exists() and given.exists() and output.samefile(given):
            raise AffinecError(f"writing {output} would replace the input {given}")
