"""The control connections, over which processes vote and learn who failed.

Every process has a connection to process 0, apart from those that carry data. While a process is in `prepare` or a
run it sends heartbeats, and every wait of the runtime happens in this module's loop. Process 0 names whoever hangs up
or falls silent and tells all the others, who watch only process 0. So an error on a data connection, which may be the
echo of a fault elsewhere, never decides the blame on its own.
"""

import contextlib
import math
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

from affinec.cluster.channel import Channel, frame
from affinec.cluster.threads import in_thread
from affinec.errors import AffinecError, TransferError, first_few

T = TypeVar("T")

HELLO, _VOTE, _RESULT, _HEARTBEAT, _SUSPECT, _FAILURE, _HELP = range(7)
"""The kinds of frames. A failure keeps its form in all releases, so its help goes before it in a frame of its own."""

_PLAIN_VOTE, _PLAIN_RESULT = frame(_VOTE), frame(_RESULT)
_LONGEST_TIMEOUT = 1e7


def name_processes(processes: Sequence[int]) -> str:
    return first_few([f"process {process}" for process in processes], 8)


def checked_timeout(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds > 0:
        raise AffinecError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return min(float(seconds), _LONGEST_TIMEOUT)


class Control:
    """One process's connections: to process 0, or on process 0 to all others. One thread at a time waits on it."""

    def __init__(self, process: int, size: int, timeout: float) -> None:
        self.process, self.size, self.timeout = process, size, timeout
        self.spin = 0.0  # seconds to poll before sleeping, where there is a core to spare
        self.failed_together = False  # all know of the failure, and an announcement could overtake what they know
        self.channels: dict[int, Channel] = {}
        self._peers = [0] if process else list(range(1, size))
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._inbox: dict[int, deque[Any]] = {peer: deque() for peer in self._peers}
        self._empty_inboxes = len(self._peers)
        self._unsent: set[int] = set()
        self._answering = self._between_runs = False
        self._heard = dict.fromkeys(self._peers, 0.0)
        self._lost: list[int] = []
        self._suspicion: tuple[float, list[int], str] | None = None
        self._failure: tuple[list[int], str, str] | None = None  # the arguments of `fail`
        self._help: dict[int, str] = {}  # for the failure that a peer is about to announce
        self._operation = 0
        self._began = self._next_heartbeat = 0.0
        self._wake_reader, self._wake_writer = os.pipe()
        self._write_lock = threading.Lock()  # other threads send heartbeats and wake the loop
        os.set_blocking(self._wake_writer, False)
        self.watch(self._wake_reader, lambda: os.read(self._wake_reader, 4096))

    @property
    def _interval(self) -> float:
        """The seconds between heartbeats."""
        return min(self.timeout / 50, 1.0)

    # The loop

    def watch(self, descriptor: int, handler: Callable[[], object]) -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._handlers[descriptor] = handler

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def wake(self, _: object = None) -> None:
        """Makes the loop look at its condition again. Any thread may call it."""
        with self._write_lock:
            if self._wake_writer >= 0:
                os.write(self._wake_writer, b"!")

    def interrupt(self, reason: str = "") -> None:
        """Makes the wait that is under way fail, or else the next one. Any thread may call it."""
        self._failure = self._failure or ([self.process], reason or f"process {self.process} was interrupted", "")
        self.wake()

    def begin(self) -> None:
        """Starts the clock of a `prepare` or a run."""
        self._operation += 1
        self._began = time.monotonic()
        self._next_heartbeat = self._began + self._interval

    def wait(self, done: Callable[[], object], look_every: float = math.inf) -> None:
        """Returns when `done()`, or raises `TransferError` when a process has failed."""
        if done():
            return
        now = time.monotonic()
        spin_until = now + self.spin
        while True:
            self._dispatch(
                0 if now < spin_until else min(self._next_heartbeat - now, 1e-3 if self._unsent else look_every)
            )
            if done():
                return
            now = time.monotonic()
            self._check_peers(now)
            if now < spin_until:
                os.sched_yield()  # the peer may be on this very core

    def tick(self) -> None:
        """Keeps the heartbeat going between long steps."""
        if not self._between_runs and time.monotonic() >= self._next_heartbeat:
            self._dispatch(0)
            self._check_peers(time.monotonic())

    @contextlib.contextmanager
    def between_runs(self) -> Iterator[None]:
        """For work that the peers take no part in. They may have been silent for hours, and are not judged by it."""
        self._between_runs = True
        try:
            yield
        finally:
            self._between_runs = False

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Sends heartbeats from another thread while the body does long work."""
        done = threading.Event()

        def keep_beating() -> None:
            while self.channels and not done.wait(self._interval):
                self._send_heartbeats()

        beating = in_thread(keep_beating, "heartbeat")
        try:
            yield
        finally:
            done.set()
            beating.result()

    def call(self, function: Callable[[], T], what: str, blame: Sequence[int] = ()) -> T:
        """Runs a call that may block on a peer in a thread of its own, and goes on watching the peers."""
        future = in_thread(function, "setup")
        future.add_done_callback(self.wake)
        deadline = time.monotonic() + self.timeout - self._interval
        self.wait(lambda: future.done() or time.monotonic() > deadline)
        if not future.done():
            self.suspect(blame, f"process {self.process} could not {what} within {self.timeout:g} s")
        if isinstance(future.exception(), RuntimeError | OSError):
            self.suspect(blame, f"process {self.process} could not {what}: {first_line(future.exception())}")
        return future.result()

    def _dispatch(self, seconds: float) -> None:
        for peer in list(self._unsent) if self._unsent else ():
            self._send(peer, b"")
        for descriptor, _ in self._poll.poll(max(seconds, 0) * 1000):
            if descriptor in self._handlers:
                self._handlers[descriptor]()

    # Peers

    def adopt(self, peer: int, channel: Channel, frames: Sequence[tuple[int, Any]] = ()) -> None:
        self.channels[peer] = channel
        self.watch(channel.socket.fileno(), lambda: self._read(peer, channel.receive()))
        self._read(peer, frames)

    def _send(self, peer: int, data: bytes) -> None:
        channel = self.channels[peer]
        with self._write_lock:
            channel.send(data)
            if channel.outbox:
                self._unsent.add(peer)
            else:
                self._unsent.discard(peer)

    def _read(self, peer: int, frames: Sequence[tuple[int, Any]]) -> None:
        now = self._heard[peer] = time.monotonic()
        for kind, value in frames:
            if kind in (_VOTE, _RESULT):
                self._empty_inboxes -= not self._inbox[peer]
                self._inbox[peer].append(value)
            elif kind == _HEARTBEAT and value[0] == self._operation:
                # The clock of the process that has waited longest is the one that counts.
                self._began = min(self._began, now - value[1])
            elif kind == _SUSPECT:
                self._note_suspicion(*value)
            elif kind == _HELP:
                self._help[peer] = value
            elif kind == _FAILURE:
                self._failure = self._failure or (value[0], value[1], self._help.get(peer, ""))
        if self.channels[peer].ended:
            self.unwatch(self.channels[peer].socket.fileno())
            self._lost.append(peer)

    def _note_suspicion(self, processes: list[int], reason: str) -> None:
        self._suspicion = self._suspicion or (time.monotonic() + min(self.timeout / 10, 1.0), processes, reason)

    def _send_heartbeats(self) -> None:
        for peer in self.channels:
            self._send(peer, frame(_HEARTBEAT, [self._operation, time.monotonic() - self._began]))

    def _check_peers(self, now: float) -> None:
        if self._failure and not self._answering:
            self.fail(*self._failure)
        if self._lost and not self._answering:
            self.fail(self._lost, f"{name_processes(self._lost)} died or closed the transfer")
        if now < self._next_heartbeat:
            return
        self._next_heartbeat = now + self._interval
        self._send_heartbeats()
        longest = self.timeout - 2 * self._interval  # so that all have raised within the timeout
        watched = sorted(self._unsent) if self._answering else self._peers
        stalled = [peer for peer in watched if now - max(self._heard[peer], self._began) > longest]
        if stalled:
            self.fail(
                stalled,
                f"{name_processes(stalled)} stalled or never came: nothing was heard for {longest:g} s",
            )
        if self._suspicion and now >= self._suspicion[0]:
            self.fail(*self._suspicion[1:])

    def announce(self, error: BaseException) -> TransferError:
        """Tells the other processes of an error that ends the work. Returns the error that they will raise."""
        if not isinstance(error, TransferError):
            error = TransferError(f"process {self.process} failed: {first_line(error)}", processes=[self.process])
        self._send_failure(error.processes, error.message, error.help)
        return error

    def _send_failure(self, processes: Sequence[int], reason: str, help: str) -> None:
        frames = (frame(_HELP, help) if help else b"") + frame(_FAILURE, [list(processes), reason])
        for peer in self.channels:
            self._send(peer, frames)

    def fail(self, processes: Sequence[int], reason: str, help: str = "") -> NoReturn:
        self._send_failure(processes, reason, help)
        raise TransferError(reason, help=help, processes=processes)

    def suspect(self, processes: Sequence[int], reason: str) -> NoReturn:
        """Reports trouble with some peers. It stands as the failure unless process 0 soon finds the real cause."""
        if self.process and self.channels:
            self._send(0, frame(_SUSPECT, [list(processes), reason]))
        elif self.channels:
            self._note_suspicion(list(processes), reason)
        else:
            self.fail(processes, reason)
        self.wait(lambda: False)
        raise AssertionError

    def longest_silence(self) -> float:
        """The seconds since each of its peers was last heard, while another thread waits."""
        return time.monotonic() - min(self._heard.values())

    # Messages, for connections that are not used to agree

    def post(self, peer: int, value: Any) -> None:
        """Sends a JSON value. Any thread may call it, while one is in `collect`."""
        with contextlib.suppress(KeyError):  # it is closed, and the thread that waited has heard why
            self._send(peer, frame(_VOTE, value))
            if self._unsent:
                self.wake()

    def collect(self) -> list[tuple[int, Any]]:
        """Waits until something has been posted. Returns values with their senders."""
        self.wait(lambda: self._empty_inboxes < len(self._peers))
        return [(peer, self._take(peer)) for peer in self._peers if self._inbox[peer]]

    # Agreement

    def _take(self, peer: int) -> Any:
        value = self._inbox[peer].popleft()
        self._empty_inboxes += not self._inbox[peer]
        return value

    def _ask(self, note: Any) -> Any:
        self._send(0, _PLAIN_VOTE if note is None else frame(_VOTE, note))
        self.wait(lambda: not self._empty_inboxes and not self._unsent)
        if self._failure:
            self.fail(*self._failure)
        return self._take(0)

    def _answer(self, peers: Sequence[int], result: Any) -> None:
        data = _PLAIN_RESULT if result is None else frame(_RESULT, result)
        for peer in peers:
            self._send(peer, data)

    def _finish_answering(self) -> None:
        """Those who have their answer are free to leave while a long one is still on its way to others."""
        self._answering = True
        try:
            self.wait(lambda: not self._unsent)
        finally:
            self._answering = False

    def reduce(self, note: Any, combine: Callable[[list[Any]], T]) -> T:
        """Process 0 combines the notes of all, in order, and all get the result. Both are JSON values."""
        if self.process:
            return self._ask(note)
        self.wait(lambda: not self._empty_inboxes)
        with self.busy():
            result = combine([note, *map(self._take, self._peers)])
        self._answer(self._peers, result)
        self._finish_answering()
        return result

    def agree(self, note: Any = None) -> dict[int, Any]:
        """Waits for all processes, and returns the notes that are not None, by process."""
        own = [] if note is None else [(self.process, note)]
        if self.process:
            return dict(sorted(dict([*(self._ask(note) or ()), *own]).items()))
        # The last to arrive needs no answer to its own vote, so it is sent the others' beforehand.
        self.wait(lambda: self._empty_inboxes <= 1)
        late = [peer for peer in self._peers if not self._inbox[peer]]
        if late:
            others = [(peer, votes[0]) for peer, votes in self._inbox.items() if votes and votes[0] is not None]
            self._answer(late, own + others or None)
            self.wait(lambda: not self._empty_inboxes)
        notes = own + [(peer, vote) for peer in self._peers if (vote := self._take(peer)) is not None]
        self._answer([peer for peer in self._peers if peer not in late], notes or None)
        self._finish_answering()
        return dict(notes)

    def close(self) -> None:
        with self._write_lock:
            if self._wake_writer >= 0:
                os.close(self._wake_writer)
                os.close(self._wake_reader)
                self._wake_writer = -1
        for channel in self.channels.values():
            channel.close()
        self.channels.clear()
        self._handlers.clear()


def first_line(error: BaseException | None) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
