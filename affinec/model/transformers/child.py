"""Runs what needs transformers in a child process, because importing it takes hundreds of MiB that never come back."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import IO, Any, TypeVar

from affinec.errors import AffinecError

T = TypeVar("T")


class ChildFailedError(AffinecError):
    """The child ended with no answer."""


class _Child:
    """It starts at the first call. Only this module writes the pickles that the two exchange."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self._running: tuple[Any, IO[bytes]] | None = None  # the process, and what it prints

    def _start(self) -> tuple[Any, IO[bytes]]:
        log = self._cleanup.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
        command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)
        self._cleanup.callback(process.communicate)
        self._cleanup.callback(process.kill)  # it has nothing to save, and would take a second to unload torch
        return process, log

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._running = process, log = self._running or self._start()
        try:
            pickle.dump((function, arguments), process.stdin)
            process.stdin.flush()
            result = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status, _ = process.wait(), log.seek(0)
            last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ChildFailedError(f"transformers failed: {last_words or f'exit status {status}'}") from None
        if isinstance(result, AffinecError):
            raise result
        return result


_current: ContextVar[_Child] = ContextVar("child")


@contextmanager
def one_child() -> Iterator[None]:
    """All calls within share a child, which ends with the outermost `with`."""
    with ExitStack() as cleanup:
        if _current.get(None) is None:
            cleanup.callback(_current.reset, _current.set(_Child(cleanup)))
        yield


def transformers_is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def with_transformers(function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function that may import transformers: in the child of `one_child`, unless it is imported already."""
    child = None if "transformers" in sys.modules else _current.get(None)
    return child.call(function, *arguments) if child else function(*arguments)


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as answers, suppress(EOFError):
        os.dup2(2, 1)  # so that nothing that a library prints gets into an answer
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                result = function(*arguments)
            except AffinecError as error:
                result = error
            pickle.dump(result, answers)
            answers.flush()


if __name__ == "__main__":
    _serve()
