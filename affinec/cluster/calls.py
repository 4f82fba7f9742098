"""Process 0 calls functions on the other processes of a `Control`, from any thread and many at a time.

    caller = Caller(control)                                   on process 0
    answer_calls(control, {"add": operator.add})               on the others
    caller.call("add", 1, 2).result()                          [3, 3, ...]

Arguments and results are JSON values. Heartbeats go both ways all the time, so each end knows whether the other lives.
"""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from affinec.cluster.control import Control
from affinec.cluster.faults import as_error, as_fault
from affinec.cluster.threads import in_thread
from affinec.errors import TransferError

Functions = Mapping[str, Callable[..., Any]]


def _answer(functions: Functions, name: str, arguments: Sequence[Any], reply: Callable[[list[Any]], None]) -> None:
    def work() -> None:
        try:
            reply([functions[name](*arguments), None])
        except Exception as error:
            reply([None, as_fault(error)])

    in_thread(work, name)


def answer_calls(control: Control, functions: Functions) -> NoReturn:
    """Runs each call on a thread of its own. It raises `TransferError` when the caller has gone."""
    while True:
        for _, (number, name, arguments) in control.collect():
            _answer(functions, name, arguments, partial(_post_answer, control, number))


def _post_answer(control: Control, number: int, answer: list[Any]) -> None:
    control.post(0, [number, answer])


class Caller:
    """With `own` functions, process 0 answers its calls too."""

    def __init__(self, control: Control, own: Functions | None = None) -> None:
        self.control, self._own = control, own
        self.failure: TransferError | None = None
        """Why the connections have ended, if they have. Every call then fails so."""
        self._lock, self._numbers = threading.Lock(), itertools.count()
        self._pending: dict[int, tuple[Future[list[Any]], Sequence[int], dict[int, Any]]] = {}
        self._listening = threading.Thread(target=self._listen, name="affinec-calls", daemon=True)
        self._listening.start()

    def call(self, name: str, *arguments: Any, on: Sequence[int] | None = None) -> Future[list[Any]]:
        """The results of the processes `on`, or of all, in order. It fails as soon as one of them does."""
        processes = range(0 if self._own else 1, self.control.size) if on is None else on
        future: Future[list[Any]] = Future()
        with self._lock:
            if self.failure and any(processes):
                future.set_exception(self.failure)
                return future
            number = next(self._numbers)
            self._pending[number] = future, processes, {}
        for process in processes:
            if process:
                self.control.post(process, [number, name, arguments])
            else:
                _answer(self._own or {}, name, arguments, partial(self._take, 0, number))
        return future

    def _take(self, process: int, number: int, answer: list[Any]) -> None:
        result, fault = answer
        with self._lock:
            if number not in self._pending:  # another process has failed it
                return
            future, processes, results = self._pending[number]
            results[process] = result
            if not fault and len(results) < len(processes):
                return
            del self._pending[number]
        if fault:
            future.set_exception(as_error(fault))
        else:
            future.set_result([results[each] for each in processes])

    def _listen(self) -> None:
        try:
            while True:
                for process, (number, answer) in self.control.collect():
                    self._take(process, number, answer)
        except TransferError as error:
            with self._lock:
                self.failure = error
                remote = [number for number, (_, processes, _) in self._pending.items() if any(processes)]
                futures = [self._pending.pop(number)[0] for number in remote]
            self.control.close()
            for future in futures:
                future.set_exception(error)

    def close(self) -> None:
        self.control.interrupt("the trainer has left")
        if threading.current_thread() is not self._listening:  # as it may be, in a collection of garbage
            self._listening.join()
