"""Threads that also start after the main thread has returned, when `ThreadPoolExecutor` refuses all work."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_thread(function: Callable[[], T], name: str, daemon: bool = True) -> Future[T]:
    """Calls `function` on a new thread."""
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name=f"affinec-{name}", daemon=daemon).start()
    return future
