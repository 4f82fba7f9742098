"""Checks the paths that users give, and writes a file whole or not at all."""

import os
import re
import secrets
from pathlib import Path

from affinec.errors import AffinecError, expect

# `Path` turns `s3://bucket` into `s3:/bucket`, so one slash is enough. A single letter is a drive, not a scheme.
_URL = re.compile(r"([a-z][a-z0-9+.:_-]*[a-z0-9]):(/|$)", re.IGNORECASE)


def local_path(path: str | os.PathLike[str], error: type[AffinecError] = AffinecError) -> Path:
    """Refuses a URL, which would pass for a relative path, with `error`."""
    expect("a path", path, str | os.PathLike, "a string or a Path")
    if url := _URL.match(os.fsdecode(path)):
        help = "use a local or mounted path; if this is one, write it as an absolute path"
        raise error(f"{url[1]}://{os.fsdecode(path)[url.end() :].lstrip('/')} is a URL, not a local path", help=help)
    return Path(path)


def write_whole(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Replaces the file at `path`, or the one that it links to. A device or a pipe is written as it is."""
    path = local_path(path)
    content = data.encode() if isinstance(data, str) else data
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        final = path.resolve()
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
    """A command never writes over a file that it reads. It asks before its work, so a URL is refused here too."""
    output = output and local_path(output)
    for given in inputs:
        if output and given and output.exists() and given.exists() and output.samefile(given):
            raise AffinecError(f"writing {output} would replace the input {given}")
