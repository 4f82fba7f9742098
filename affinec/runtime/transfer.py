"""Transfers: a program bound to one process's buffers, ready to run again and again."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from affinec.cluster.agreement import all_or_none, fault_of
from affinec.cluster.control import Control, checked_timeout
from affinec.cluster.group import membership
from affinec.cluster.rendezvous import Meeting, meet
from affinec.cluster.threads import in_thread, others_may_write
from affinec.errors import AffinecError, TransferError, expect, suggest
from affinec.ir.budget import whole_number
from affinec.live import LiveBuffers
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.buffers import Side
from affinec.runtime.devices import streams_end_within
from affinec.runtime.handle import Handle
from affinec.runtime.local import check_program
from affinec.runtime.pipeline import Interval
from affinec.runtime.runner import Runner, RunRequest
from affinec.runtime.stages.scale_exchanges import Connection, ScaleExchanges
from affinec.runtime.stages.scales import ScalePrograms, ScaleStage
from affinec.runtime.stats import TransferStats
from affinec.runtime.telemetry import Telemetry, Window, size_classes
from affinec.runtime.transports import TRANSPORTS
from affinec.runtime.votes import UNTOUCHED, AgreedError
from affinec.runtime.wiring import Wiring, describe, refusal, summarize
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR

Buffers = Mapping[str, torch.Tensor]

_DEFAULT_TIMEOUT = 300.0
_GPU_GRACE = 5.0

_never_freed: list[torch.Tensor] = []


def _release(resources: contextlib.ExitStack, owner: int) -> None:
    """A forked child, such as a data loader's, must leave its parent's connections open."""
    if os.getpid() == owner:
        resources.close()


@contextlib.contextmanager
def _keys_of_its_own(control: Control, group: dist.ProcessGroup | None, meeting: Meeting) -> Iterator[dist.Store]:
    """A part of the group's store for the transports to connect through. Process 0 then empties it, if it can."""
    store, prefix = group.get_group_store() if group else dist.HashStore(), f"affinec/{meeting.nonce}"
    yield dist.PrefixStore(prefix, store)
    if not control.process:
        with contextlib.suppress(RuntimeError, AttributeError):
            for key in store.list_keys():
                if key.startswith(prefix):
                    store.delete_key(key)


def _in_place_of(old: Buffers, new: Buffers | None) -> Buffers:
    if new is None:
        return old
    return old.replaced_by(new) if isinstance(old, LiveBuffers) else new


class Transfer:
    """Made by `prepare`. Any thread may use it: runs queue behind one another."""

    def __init__(
        self,
        program: ProgramIR,
        source: Buffers | None,
        target: Buffers | None,
        group: dist.ProcessGroup | None,
        transport: str,
        timeout: float,
        tag: str,
        on_window: Callable[[Window], object] | None,
        window: int,
        delta: bool,
    ) -> None:
        self.program = program
        self.telemetry: Telemetry | None = None
        self.timeline: list[Interval] | None = None
        """Set it to a list, and each run adds its intervals, in the seconds of `time.perf_counter`."""
        self._lock, self._start_lock = threading.RLock(), threading.Lock()
        self._last_started: Handle | None = None
        self._unusable: TransferError | None = None
        group, self.process, size = membership(group)
        self._control = control = Control(self.process, size, _DEFAULT_TIMEOUT)
        self._resources = contextlib.ExitStack()
        self._resources.callback(control.close)
        self._release = weakref.finalize(self, _release, self._resources, os.getpid())
        with self._refusing():
            with contextlib.suppress(AffinecError):  # raised below, where all processes hear of it
                control.timeout = checked_timeout(timeout)
            digest = program.digest if isinstance(program, ProgramIR) else "none"
            control.begin()
            meeting = meet(control, group, tag, digest) if group and size > 1 else Meeting("", "")
            with all_or_none(control):
                try:
                    self._check_arguments(transport, timeout, window, delta)
                    self.schedule = program.schedule(self.process)
                    steps, scales = steps_of(self.schedule), ScalePrograms.of(program)
                    self._stage = ScaleStage(program, scales, self.schedule) if scales else None
                    holdings = self._hold(source, target)
                    note = describe(holdings, digest, transport, delta) | {"address": meeting.address}
                except AffinecError as error:
                    raise TransferError(str(error)) from None
            summary = control.reduce(note, summarize)
            if summary["faults"]:
                raise refusal(dict(summary["faults"]))
            self._wiring = Wiring(control, holdings, steps, summary, self._resources, delta)
            with _keys_of_its_own(control, group, meeting) as store:
                self._wiring.open(transport, meeting, store)
                self.transports = tuple(self._wiring.transport_names)
                """The names of those that carry this process's messages."""
                with self._on_streams(self._streams(own_stream=False)):
                    main = Connection(control, transport, meeting, store, self._resources)
                    device = self._wiring.devices[0]
                    exchanges = ScaleExchanges(self._stage, holdings, device, main) if self._stage else None
                    self._runner = Runner(program, control, self._wiring, holdings, exchanges)
                self._note_ignored()
                control.agree()
        if on_window is not None:
            self.telemetry = Telemetry(on_window, int(window), size_classes(steps.nbytes.tolist()))
            weakref.finalize(self, self.telemetry.close, control.timeout)

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """Ends the transfer at any error of its set-up, and reports the expected ones as `TransferError`."""
        try:
            yield
        except BaseException as error:
            self._give_up(error)
            if isinstance(error, TransferError):
                raise TransferError(
                    f"{error.message}; {UNTOUCHED}", help=error.help, processes=error.processes
                ) from None
            if isinstance(error, OSError):
                help = "raise `ulimit -n`" if error.errno == errno.EMFILE else ""
                raise TransferError(
                    f"process {self.process} failed: {error}", help=help, processes=[self.process]
                ) from None
            raise

    def _check_arguments(self, transport: str, timeout: float, window: int, delta: bool) -> None:
        check_program(self.program)
        expect("delta", delta, bool, "True or False")
        checked_timeout(timeout)
        whole_number(window, "window", 1)
        if transport not in ("auto", *TRANSPORTS):
            raise TransferError(f"the transport must be one of auto, {', '.join(TRANSPORTS)}, not {transport!r}")
        if self.program.size > self._control.size:
            why = "" if self._control.size > 1 or dist.is_initialized() else " (torch.distributed is not initialized)"
            raise TransferError(
                f"the program needs {self.program.size} processes, but the group has {self._control.size}{why}"
            )

    def _hold(self, source: Buffers | None, target: Buffers | None) -> Holdings:
        sides = (Side(self.program, self.process, *side) for side in (("source", source), ("target", target)))
        return Holdings(self.program, self._stage.mine if self._stage else self.schedule, *sides)

    @property
    def _holdings(self) -> Holdings:
        return self._runner.holdings

    def _note_ignored(self) -> None:
        holdings = self._holdings
        self.ignored = list(dict.fromkeys(holdings.memory.source.ignored + holdings.memory.target.ignored))
        """The keys of `source` and `target` that the program does not name."""

    @property
    def shares_memory(self) -> bool:
        """Whether some of its messages are packed straight into their receiver's arena."""
        return any(transport.packs_into_receiver for transport in self._wiring.transports)

    def rebind(self, source: Buffers | None = None, target: Buffers | None = None) -> None:
        """Takes new buffers for one side or both, on the same devices. The other processes need not call it."""
        with self._lock:
            self._check_usable()
            memory = self._holdings.memory
            holdings = self._hold(_in_place_of(memory.source.given, source), _in_place_of(memory.target.given, target))
            if holdings.device_names != self._holdings.device_names:
                before, after = (" and ".join(each.device_names) for each in (self._holdings, holdings))
                raise TransferError(f"source and target were on {before}, and are now on {after}", help="prepare anew")
            if versions := self._runner.versions:
                versions.look_for_writes()
                replaced = memory.target.moved_buffers() if target is None else memory.target.held
                versions.mark_stale(number for number, *_ in replaced)
            with self._control.between_runs(), self._on_streams(self._streams(own_stream=False)):
                self._runner.bind(holdings)
            self._note_ignored()

    def mark_written(self, names: Iterable[str]) -> None:
        """Has the next delta run fill these target buffers in full. It is for writes that torch does not see."""
        with self._lock:
            self._check_usable()
            target = self._holdings.memory.target
            numbers = {buffer.name: number for number, buffer, _ in target.held}
            expect("names", names, Iterable, "the names of target buffers")
            names = [names] if isinstance(names, str) else list(names)
            for name in names:
                expect("a buffer's name", name, str, "a string")
                if name not in target.given:
                    raise TransferError(f"the target has no buffer `{name}`", help=suggest(name, numbers))
            if versions := self._runner.versions:
                versions.mark_stale(numbers[name] for name in names if name in numbers)

    def run(self, verify: bool = False, *, full: bool = False) -> TransferStats:
        """Fills the targets. Every process of the group calls it. With `verify`, checksums prove that all arrived.

        With `full`, a transfer of deltas sends everything. Either holds for all processes if one passes it.
        """
        request = self._request(verify, full, started=False)
        return self._run(request, self._streams(own_stream=False))

    def start(self, verify: bool = False, *, full: bool = False, snapshot: bool = False) -> Handle:
        """Like `run`, on a thread of the transfer's. Leave the buffers alone until the handle is done.

        With `snapshot`, it returns once the source is copied, and the source may then be written.
        """
        request = self._request(verify, full, started=True)
        request.copied = Future() if snapshot else None
        streams = self._streams(own_stream=True)

        def run_after(earlier: Handle | None) -> TransferStats:
            if earlier:
                earlier._ends_within(None)
            return self._run(request, streams)

        # The thread is no daemon, so a process that exits finishes its run first.
        with self._start_lock:
            future = in_thread(partial(run_after, self._last_started), "run", daemon=False)
            handle = self._last_started = Handle(future, self._control)
        if request.copied:
            handle._ends_within(None, request.copied)
        return handle

    def _request(self, verify: bool, full: bool, started: bool) -> RunRequest:
        fault = self._read_live_buffers()
        self._check_usable()
        writes = self._holdings.source_writes
        # Counting takes about as long as copying a small tensor, so a plain run that no thread can disturb does not.
        watched = started or self._runner.versions or others_may_write()
        return RunRequest(bool(verify), bool(full), fault, writes, writes.counts() if watched else None)

    def _live_sides(self) -> list[tuple[Side, LiveBuffers]]:
        sides = self._holdings.memory.source, self._holdings.memory.target
        return [(side, side.given) for side in sides if isinstance(side.given, LiveBuffers)]

    def _read_live_buffers(self) -> str | None:
        """Reads them, and binds what has moved. Returns the fault, if any, for the run to put to all processes."""
        self._check_usable()
        try:
            for _, live in self._live_sides():
                live.read()
            if any(side.moved() is not None for side, _ in self._live_sides()):
                self.rebind()
        except Exception as error:
            return fault_of(error)[1]
        return None

    def _streams(self, own_stream: bool) -> list[tuple[Any, Any]]:
        """Each GPU with its stream. Where a stream waits for peers, two transfers on one could deadlock."""
        self._check_usable()
        own_stream = own_stream or self._wiring.ordered_on_stream
        return [
            (device, device.side_stream() if own_stream else device.current_stream()) for device in self._wiring.gpus
        ]

    @staticmethod
    @contextlib.contextmanager
    def _on_streams(streams: list[tuple[Any, Any]]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for device, stream in streams:
                stack.enter_context(device.using(stream))
            yield

    def _run(self, request: RunRequest, streams: list[tuple[Any, Any]]) -> TransferStats:
        with self._lock:
            self._check_usable()
            try:
                with self._on_streams(streams) if streams else contextlib.nullcontext():
                    return self._runner.run(request, self.telemetry, self.timeline)
            except AgreedError as error:
                raise error.as_transfer_error() from None
            except BaseException as error:
                touched = self._runner.touched
                self._give_up(error)
                self._secure_staging(streams if touched or request.copied else ())
                if not isinstance(error, TransferError):
                    raise
                state = "the targets may be partly written" if touched else UNTOUCHED
                raise TransferError(
                    f"{error.message}; {state}", help=error.help, processes=error.processes, targets_touched=touched
                ) from None

    def _check_usable(self) -> None:
        if self._unusable:
            raise TransferError(self._unusable.message, help=self._unusable.help, processes=self._unusable.processes)

    def _give_up(self, error: BaseException) -> None:
        """Tells the peers, and stops all that could still write to a buffer."""
        told = self._control.announce(error)
        self._unusable = TransferError(
            f"the transfer has failed: {told.message}", help="prepare anew", processes=told.processes
        )
        self._release()

    def _secure_staging(self, streams: Sequence[tuple[Any, Any]]) -> None:
        """After a failed run. Staging that may yet be written is never freed, or it could become a user's tensor."""
        # Queued kernels cannot be taken back. The wait is short, as they may be behind work that will never end.
        idle = streams_end_within(streams, min(self._control.timeout, _GPU_GRACE))
        if not idle or any(transport.takes_late_writes for transport in self._wiring.transports):
            _never_freed.append(self._wiring.arena)

    def close(self) -> None:
        """Waits for the runs that were started, and frees the staging and the connections. It needs no peer."""
        if self._last_started:
            self._last_started._ends_within(None)
        with self._lock:
            self._unusable = TransferError("the transfer is closed")
            self._release()
            for name in ("_wiring", "_stage", "_runner"):
                self.__dict__.pop(name, None)
        if self.telemetry:
            self.telemetry.close(self._control.timeout)

    def __enter__(self) -> Transfer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self._control.interrupt()
        self.close()


def prepare(
    program: ProgramIR,
    source: Buffers | None = None,
    target: Buffers | None = None,
    group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    timeout: float = _DEFAULT_TIMEOUT,
    *,
    tag: str = "",
    on_window: Callable[[Window], object] | None = None,
    window: int = 32,
    delta: bool = False,
) -> Transfer:
    """Binds a program to this process's buffers. Every process of the group calls it, and all succeed or all raise.

    `tag` tells apart calls for one program that processes might make in different orders. `on_window` is handed the
    telemetry of every `window` runs. With `delta`, runs after the first send only what has changed.
    """
    return Transfer(program, source, target, group, transport, timeout, str(tag), on_window, window, delta)


def execute_transfers(
    program: ProgramIR,
    source: Buffers | None = None,
    target: Buffers | None = None,
    group: dist.ProcessGroup | None = None,
    transport: str = "auto",
    timeout: float = _DEFAULT_TIMEOUT,
    *,
    tag: str = "",
    verify: bool = False,
) -> TransferStats:
    """Prepares, runs once and closes."""
    with prepare(program, source, target, group, transport, timeout, tag=tag) as transfer:
        return transfer.run(verify)
