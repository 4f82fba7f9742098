"""Compiles the kernel source with NVRTC, and keeps the cubins in the process and on disk. It needs no driver."""

import functools
import hashlib
import importlib
import os
import stat
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from affinec.engines.cuda.tables import DEFINES
from affinec.errors import TransferError
from affinec.files.resources import data_path

_INSTALL = "run `pip install 'affinec[cuda]'`, or `pip install 'affinec[cuda12]'` if torch is built for CUDA 12"
_DIGEST_BYTES = 32

_SOURCES = ("tiles.cu", "floats.cu", "copy.cu", "checksums.cu", "blocks.cu", "scales.cu", "merges.cu")
"""They are compiled as one text, in this order: the first two define what the others use."""


class Build(NamedTuple):
    cubin: bytes
    ptx: str
    log: str


def bindings(name: str) -> Any:
    """A module of `cuda.bindings`."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise TransferError(f"CUDA buffers need cuda-bindings: {error}", help=_INSTALL) from None


def _nvrtc(name: str, *arguments: object) -> Any:
    try:
        status, *results = getattr(bindings("nvrtc"), name)(*arguments)
    except RuntimeError as error:
        raise TransferError(f"NVRTC cannot be loaded: {error}", help=_INSTALL) from None
    if status:
        raise TransferError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def nvrtc_version() -> list[int]:
    """Major and minor."""
    return _nvrtc("nvrtcVersion")


def _output(program: object, name: str) -> bytes:
    output = bytearray(_nvrtc(f"nvrtcGet{name}Size", program))
    _nvrtc(f"nvrtcGet{name}", program, output)
    return bytes(output)


def kernel_source() -> bytes:
    """`#line` has the compiler's messages name the file."""
    return "".join(f'#line 1 "{name}"\n{data_path("runtime", name).read_text()}' for name in _SOURCES).encode()


def macro_options() -> list[str]:
    return [f"-D{name}={value}{'ULL' if value >> 31 else ''}" for name, value in DEFINES.items()]


def options_for(capability: int) -> list[str]:
    """NVRTC's options for a device. A cubin also runs on later devices of its major version."""
    known = _nvrtc("nvrtcGetSupportedArchs")
    fitting = [arch for arch in known if arch // 10 == capability // 10 and arch <= capability]
    if not fitting:
        raise TransferError(
            f"the installed NVRTC cannot compile for this GPU (sm_{capability})",
            help="it knows " + ", ".join(f"sm_{arch}" for arch in known),
        )
    exact = ["--fmad=false", "--ftz=false"]
    return [f"--gpu-architecture=sm_{max(fitting)}", "--std=c++17", "-default-device", *exact, *macro_options()]


def build(source: bytes, options: Sequence[str]) -> Build:
    program = _nvrtc("nvrtcCreateProgram", source, b"kernels.cu", 0, [], [])
    try:
        (status,) = bindings("nvrtc").nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise TransferError(f"NVRTC could not compile the kernels ({status.name}):\n{log}")
        return Build(_output(program, "CUBIN"), _output(program, "PTX").rstrip(b"\0").decode(), log)
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


@functools.cache
def cubin_for(capability: int) -> bytes:
    """The kernels for a compute capability such as 90."""
    return cached_build(kernel_source(), options_for(capability), _cache_folder())


def _cache_folder() -> Path | None:
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return base / "affinec" if base.is_absolute() else None


def cached_build(source: bytes, options: Sequence[str], folder: Path | None) -> bytes:
    """The cubin, from `folder` if it holds a sound one. A cache that cannot be used costs only the compilation."""
    if folder is None or not _is_private(folder):
        return build(source, options).cubin
    key = hashlib.sha256(repr((source, list(options), nvrtc_version())).encode()).digest()
    path = folder / f"{key.hex()}.cubin"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == hashlib.sha256(key + stored[_DIGEST_BYTES:]).digest():
            return stored[_DIGEST_BYTES:]
    cubin = build(source, options).cubin
    with suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, path.name)
        draft.write_bytes(hashlib.sha256(key + cubin).digest() + cubin)
        draft.replace(path)
    return cubin


def _is_private(folder: Path) -> bool:
    """Makes the folder if need be. Code is loaded from it, so nobody else may be able to write there."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError:
        return False
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
