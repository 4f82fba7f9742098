"""Transfers: a program bound to one process's buffers, ready to run again and again."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control, checked_timeout
from affinec.cluster.faults import Fault, as_fault
from affinec.cluster.group import membership
from affinec.cluster.rendezvous import Meeting, meet
from affinec.cluster.threads import in_thread
from affinec.errors import AffinecError, TransferError, expect, suggest
from affinec.ir.budget import rank_at, whole_number
from affinec.layouts.dtensor.live_state import LiveState, LiveTarget, Weights
from affinec.runtime.bind.binding import Holdings
from affinec.runtime.bind.buffers import Side
from affinec.runtime.codec import Codec
from affinec.runtime.delta.codec import DeltaCodec
from affinec.runtime.devices import streams_end_within
from affinec.runtime.handle import Handle
from affinec.runtime.local import check_program
from affinec.runtime.pipeline import Interval
from affinec.runtime.runner import Runner, RunRequest
from affinec.runtime.stages.base import Stage
from affinec.runtime.stages.merges import MergingEngine
from affinec.runtime.stages.overflow import OverflowCheck, narrowest_dtypes
from affinec.runtime.stages.scale_exchanges import Connection, ScaleExchanges
from affinec.runtime.stages.scales import ScalePrograms, ScaleStage
from affinec.runtime.stats import TransferStats
from affinec.runtime.telemetry import Telemetry, Window, size_classes
from affinec.runtime.transports import TRANSPORTS
from affinec.runtime.votes import UNTOUCHED, AgreedError
from affinec.runtime.wiring import Wiring, describe, refusal, summarize
from affinec.schedule.expand.steps import steps_of
from affinec.schedule.program import ProgramIR

_DEFAULT_TIMEOUT = 300.0
_GPU_GRACE = 5.0

_never_freed: list[torch.Tensor] = []


def close_unless_forked(resources: contextlib.ExitStack, owner: int) -> None:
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


class Transfer:
    """Made by `prepare`. Any thread may use it: runs queue behind one another."""

    def __init__(
        self,
        program: ProgramIR,
        source: Weights = None,
        target: Weights = None,
        group: dist.ProcessGroup | None = None,
        transport: str = "auto",
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        tag: str = "",
        on_window: Callable[[Window], object] | None = None,
        window: int = 32,
        delta: bool = False,
        refuses_overflow: bool = False,
    ) -> None:
        """As `prepare`. A side may also be a `LiveState` that has been read. `refuses_overflow` is for a program whose
        casts affinec chose."""
        self.program = program
        self.telemetry: Telemetry | None = None
        self.timeline: list[Interval] | None = None
        """Set it to a list, and each run adds its intervals, in the seconds of `time.perf_counter`."""
        self._lock = threading.RLock()  # for a run, and for what may not happen during one
        self._sides_lock = threading.Lock()  # for reading and binding the sides. It is taken first, and by no run
        self._last_started: Handle | None = None
        self._half_bound = False  # a binding has failed, and some tables may point at the buffers that it refused
        self._unusable: TransferError | None = None
        group, self.process, size = membership(group)
        self._control = control = Control(self.process, size, _DEFAULT_TIMEOUT)
        self._resources = contextlib.ExitStack()
        self._resources.callback(control.close)
        self._release = weakref.finalize(self, close_unless_forked, self._resources, os.getpid())
        with self._refusing():
            with contextlib.suppress(AffinecError):  # raised below, where all processes hear of it
                control.timeout = checked_timeout(timeout)
            digest = program.digest if isinstance(program, ProgramIR) else "none"
            control.begin()
            meeting = meet(control, group, str(tag), digest) if group and size > 1 else Meeting("", "")
            with all_or_none(control):
                try:
                    self._check_arguments(transport, timeout, window, delta)
                    self.schedule = program.schedule(self.process)
                    steps, scales = steps_of(self.schedule), ScalePrograms.of(program)
                    self._scales = ScaleStage(program, scales, self.schedule) if scales else None
                    self._sides = self._live("source", source), self._live("target", target)
                    holdings = self._hold(self._sides)
                    note = describe(holdings, digest, transport, delta) | {"address": meeting.address}
                except AffinecError as error:
                    raise TransferError(error.message, help=error.help) from None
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
                    self._runner = self._new_runner(holdings, main, refuses_overflow)
                self._note_ignored()
                self._count_users()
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

    def _live(self, side: str, given: Weights) -> LiveState:
        if isinstance(given, LiveState):
            return given
        held = getattr(self.program, side).held_by(rank_at(getattr(self.program.endpoints, side), self.process))
        live = (LiveTarget if side == "target" else LiveState)(given, side, only={buffer.name for _, buffer, _ in held})
        live.read()
        return live

    def _hold(self, sides: Sequence[LiveState]) -> Holdings:
        source, target = (Side(self.program, self.process, live.side, live) for live in sides)
        return Holdings(self.program, self._scales.mine if self._scales else self.schedule, source, target)

    def _new_runner(self, holdings: Holdings, main: Connection, refuses_overflow: bool) -> Runner:
        program, control, wiring = self.program, self._control, self._wiring
        # Any source may gain an adapter later. The stages read through this engine too.
        self._merging = wiring.devices[0].engine = MergingEngine(wiring.devices[0], holdings.memory)
        stages: list[Stage] = [OverflowCheck(program, control, wiring.devices[0])] if refuses_overflow else []
        if self._scales:
            narrowest = narrowest_dtypes(program.target) if refuses_overflow else {}
            stages.append(ScaleExchanges(self._scales, holdings, wiring, main, narrowest))
        tensors = len(program.plan.tensors)
        codec = DeltaCodec(control, wiring, holdings, tensors) if wiring.lengths else Codec(control, wiring)
        return Runner(program, control, wiring, holdings, stages, codec)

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

    def rebind(self, source: Weights = None, target: Weights = None) -> None:
        """Takes new buffers for one side or both, on the same devices. The other processes need not call it."""
        with self._sides_lock:
            self._check_usable()
            try:
                sides = self._sides[0].replaced_by(source), self._sides[1].replaced_by(target)
            except AffinecError as error:
                raise TransferError(error.message, help=error.help) from None
            self._bind(sides)
            self._count_users()

    def _count_users(self) -> None:
        """After binding, so that the transfer's own views are not taken for a model that has adopted an entry."""
        for live in self._sides:
            live.count_users()

    def _bind(self, sides: tuple[LiveState, LiveState]) -> None:
        self._wait_for_started_runs()  # one that is still queued would take the new buffers for its own
        with self._lock:
            self._check_usable()
            old, holdings = self._holdings, self._hold(sides)
            if holdings.device_names != old.device_names:
                before, after = (" and ".join(each.device_names) for each in (old, holdings))
                raise TransferError(f"source and target were on {before}, and are now on {after}", help="prepare anew")
            self._half_bound, self._merging.memory = True, holdings.memory
            with self._control.between_runs(), self._on_streams(self._streams(own_stream=False)):
                self._runner.bind(holdings)
            self._sides, self._half_bound = sides, False
            self._note_ignored()

    def _wait_for_started_runs(self) -> None:
        if self._last_started:
            self._last_started._ends_within(None)

    def mark_written(self, names: Iterable[str]) -> None:
        """Has the next delta run fill these target buffers in full, whatever they hold."""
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
            if isinstance(codec := self._runner.codec, DeltaCodec):
                codec.versions.mark_stale(numbers[name] for name in names if name in numbers)

    def run(self, verify: bool = False, *, full: bool = False) -> TransferStats:
        """Fills the targets. Every process of the group calls it. With `verify`, checksums prove that all arrived.

        With `full`, a transfer of deltas sends everything. Either holds for all processes if one passes it.
        """
        self._wait_for_started_runs()
        with self._sides_lock:
            request = RunRequest(bool(verify), bool(full), self._read_sides())
        return self._run(request, self._streams(own_stream=False))

    def start(self, verify: bool = False, *, full: bool = False, snapshot: bool = False) -> Handle:
        """Like `run`, on a thread of the transfer's. Leave the buffers alone until the handle is done.

        If one is written all the same, the run is right or raises. With `snapshot`, it returns once the source is
        copied, and the source may then be written.
        """
        copied: Future[None] | None = Future() if snapshot else None
        with self._sides_lock:
            request = RunRequest(bool(verify), bool(full), self._read_sides(), started=True, copied=copied)
            if not request.fault:
                self._note_buffers(request)
            run = partial(self._run_after, self._last_started, request, self._streams(own_stream=True))
            # The thread is no daemon, so a process that exits finishes its run first.
            handle = self._last_started = Handle(in_thread(run, "run", daemon=False), self.interrupt)
        if copied:
            handle._ends_within(None, copied)
        return handle

    def _run_after(self, earlier: Handle | None, request: RunRequest, streams: list[tuple[Any, Any]]) -> TransferStats:
        if earlier:
            earlier._ends_within(None)
        return self._run(request, streams)

    def _note_buffers(self, request: RunRequest) -> None:
        """Notes what the source holds, and where the target's model has its memory, before the caller goes on."""
        runner, target, earlier = self._runner, self._sides[1], self._last_started
        request.target_is_held = target.stays_in_place()
        # An earlier run in place is still to write the source.
        request.hashes_later = runner.holdings.aliases.in_place and earlier is not None and not earlier.done()
        if not request.copied and not request.hashes_later:
            with self._on_streams([(device, device.current_stream()) for device in self._wiring.gpus]):
                request.source_hashes = runner.hash_source()

    def _read_sides(self) -> Fault | None:
        """Reads them, and binds what has moved. Returns the fault, if any, for the run to put to all processes."""
        self._check_usable()
        try:
            # Reading a model fills the factors of its adapters anew, which no run may be using.
            if has_factors := bool(self._holdings.memory.merged):
                self._wait_for_started_runs()
            with self._lock if has_factors else contextlib.nullcontext():
                for live in self._sides:
                    live.read()
            memory = self._holdings.memory
            if self._half_bound or memory.source.has_moved() or memory.target.has_moved():
                self._bind(self._sides)
                self._count_users()
        except Exception as error:
            self._check_usable()
            if isinstance(error, TransferError) and not error.help:  # a buffer no longer fits the program
                error.help = "undo the change, or prepare anew"
            return as_fault(error)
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

    def interrupt(self) -> None:
        """Makes the run that is under way fail on all processes, or else the next one. Any thread may call it."""
        self._control.interrupt()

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
        self._wait_for_started_runs()
        with self._lock:
            self._unusable = TransferError("the transfer is closed")
            self._release()
            for name in ("_wiring", "_scales", "_merging", "_runner", "_sides"):
                self.__dict__.pop(name, None)
        if self.telemetry:
            self.telemetry.close(self._control.timeout)

    def __enter__(self) -> Transfer:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.interrupt()
        self.close()


def prepare(
    program: ProgramIR,
    source: Weights = None,
    target: Weights = None,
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

    A side is a dict of tensors, a module, or a function that returns one. It is read again before every run.
    `tag` tells apart calls for one program that processes might make in different orders. `on_window` is handed the
    telemetry of every `window` runs. With `delta`, runs after the first send only what has changed.
    """
    options: dict[str, Any] = {"tag": tag, "on_window": on_window, "window": window, "delta": delta}
    return Transfer(program, source, target, group, transport, timeout, **options)


def execute_transfers(
    program: ProgramIR,
    source: Weights = None,
    target: Weights = None,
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
