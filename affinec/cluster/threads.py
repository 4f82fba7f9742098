"""Threads that also start after the main thread has returned, when `ThreadPoolExecutor` refuses all work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_PREFIX = "affinec-"
"""Every thread that affinec starts has it before its name."""

_MAY_WRITE = (_PREFIX + "run", _PREFIX + "telemetry")
"""A started run writes its targets, and telemetry calls the user's `on_window`."""


def in_thread(function: Callable[[], T], name: str, daemon: bool = True) -> Future[T]:
    """Calls `function` on a new thread."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=_PREFIX + name, daemon=daemon).start()
    return future


def others_may_write() -> bool:
    """Whether another thread could write a tensor while this one is busy."""
    others = (thread.name for thread in threading.enumerate() if thread is not threading.current_thread())
    return any(name in _MAY_WRITE or not name.startswith(_PREFIX) for name in others)
