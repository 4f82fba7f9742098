"""Pauses and resumes a server for the trainer, in the process that has its scheduler.

It is here that a server is left as it was found, and that it outlives its trainer: only a pause of the trainer's is
ever undone, and only while the weights are whole.
"""

import logging
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial
from typing import Any, Protocol

from affinec.cluster.faults import as_error
from affinec.cluster.threads import in_thread
from affinec.errors import AffinecError, TransferError
from affinec.sync.protocol import ANOTHER_RELEASE, ASLEEP, PROTOCOLS, Request, as_refusal, common_update

MIXED = "its weights are mixed, as an update broke off. It does not answer until an update succeeds"

_LOOK_EVERY = 0.5

logger = logging.getLogger("affinec.server")


class Scheduler(Protocol):
    def ask_workers(self, request: Request) -> list[dict[str, Any]]:
        """What `Worker.handle` returns on each."""

    def is_paused(self) -> bool: ...

    def sleeping(self) -> Collection[str]:
        """The parts that have no memory. One may be "weights"."""

    def pause(self, mode: str) -> Future[Any] | None:
        """With a future, it has drained when that is done. It may be called again, to abort what is left."""

    def resume(self) -> None: ...

    def version(self) -> str | None:
        """None if the engine keeps none."""

    def publish(self, version: str) -> None:
        """Follows a whole update. It forgets all that was computed from the old weights."""

    def soon(self, function: Callable[[], None]) -> None:
        """Has the function called where requests are handled, as soon as it could resume. Any thread may call it."""

    def when_drained(self, function: Callable[[], None]) -> None:
        """The same, but only after any pause has drained."""


class Supervisor:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.lock = threading.RLock()
        """Around every call to the workers, since the thread that watches the trainer makes some too."""
        self.is_mixed = False
        self._has_paused = False  # whether the server's pause is a trainer's, and not its user's
        self._pausing_session: str | None = None  # until it asks to resume, or is found gone
        self._published: list[str] = []  # the last update, as the workers name it

    @property
    def is_held(self) -> bool:
        """Whether a trainer is between its pause and its resume."""
        return self._pausing_session is not None

    def refuse_to_resume_if_mixed(self) -> None:
        """For a user who resumes or wakes the server. The update that repairs it will resume it instead."""
        if self.is_mixed:
            self._has_paused = True
            raise ValueError(f"affinec: the server says that {MIXED}")  # SGLang answers only this class in words

    def handle(self, request: Request) -> Future[Any] | None:
        """With a future, the request is done when that is."""
        try:
            if request.get("protocols") != PROTOCOLS:
                raise TransferError(ANOTHER_RELEASE, help="install the same release for both")
            with self.lock:
                return self._handle(request)
        except AffinecError as error:
            raise as_refusal(error) from None

    def _handle(self, request: Request) -> Future[Any] | None:
        if request["do"] == "pause":
            return self._pause(request)
        if request["do"] == "update":
            self._update(request)
        elif request["do"] == "resume":
            if request["session"] == self._pausing_session:
                self._resume()
        else:
            version = self._scheduler.version() or (self._published[1] if self._published else "default")
            self._ask(request | {"state": {"version": version, "asleep": "weights" in self._scheduler.sleeping()}})
        return None

    def _ask(self, request: Request) -> list[dict[str, Any]]:
        answers = self._scheduler.ask_workers(request)
        for answer in answers:
            if answer["fault"]:
                raise as_error(answer["fault"])
        return answers

    def _pause(self, request: Request) -> Future[Any] | None:
        self._refuse_if_asleep(request)
        if any(answer["holder"] != request["session"] for answer in self._ask(request)):
            raise TransferError("is not held by this trainer any more", help="add it again")
        if self._pausing_session is None:
            in_thread(self._watch_trainer, "supervisor")
        ends_the_drain = self._pausing_session == request["session"] and request["mode"] == "abort"
        self._pausing_session = request["session"]
        if not self._scheduler.is_paused():
            self._has_paused = True
        elif self.is_mixed:
            return None  # a pause of data-parallel engines runs the model once, which a mixed one cannot
        elif not self._has_paused and not ends_the_drain:
            drained = Future[None]()  # its user's pause stays as it is, but requests may still be under way
            self._scheduler.when_drained(partial(drained.set_result, None))
            return None if drained.done() else drained
        return self._scheduler.pause(request["mode"])

    def _refuse_if_asleep(self, request: Request) -> None:
        if "weights" in self._scheduler.sleeping():
            if request["session"] == self._pausing_session:  # its user has put it to sleep during the drain
                self._resume()
            raise TransferError(ASLEEP, help="wake them before a run. Its KV cache may sleep on")

    def _update(self, request: Request) -> None:
        self._refuse_if_asleep(request)
        try:
            self._scheduler.ask_workers(request)
        finally:
            self._note_update()

    def _note_update(self) -> None:
        """It counts as mixed unless its workers say otherwise, and its caches could be emptied."""
        is_whole = False
        try:
            last = common_update(answer["last_update"] for answer in self._ask({"do": "status"}))
            if last is not None:
                if last != self._published:
                    self._scheduler.publish(last[1])
                self._published, is_whole = last, True
        finally:
            self.is_mixed = not is_whole
            if self.is_mixed:
                logger.error("affinec: the server says that %s", MIXED)

    def _resume(self) -> None:
        self._pausing_session = None
        self._ask({"do": "resume"})
        if self._has_paused and not self.is_mixed:
            self._has_paused = False
            self._scheduler.resume()

    def _watch_trainer(self) -> None:
        """For as long as a trainer holds the pause."""
        while True:
            time.sleep(_LOOK_EVERY)
            if self._pausing_session is None:
                return
            looked = threading.Event()
            self._scheduler.soon(partial(self._resume_if_left, looked))
            looked.wait()

    def _resume_if_left(self, looked: threading.Event) -> None:
        try:
            with self.lock:
                session = self._pausing_session
                if session and any(answer["holder"] != session for answer in self._ask({"do": "status"})):
                    state = MIXED if self.is_mixed else "its weights are whole"
                    logger.warning("affinec: the server's trainer has gone, and %s", state)
                    self._resume()
        except Exception:
            logger.exception("affinec: could not look for the trainer")
        finally:
            looked.set()
