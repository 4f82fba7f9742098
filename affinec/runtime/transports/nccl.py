"""Messages between GPUs, over an NCCL communicator that belongs to one transfer.

A step is one batch of sends and receives. Torch queues it on a stream of its own, after the work of the current stream,
and `Work.wait` makes the current stream wait for it. Neither blocks the host.

Both ends must know a message's length. So where lengths vary, a step is two batches, and the host waits for each.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from affinec.cluster.control import first_line
from affinec.cluster.threads import in_thread
from affinec.cluster.torch_private import nccl_batch, nccl_error, new_nccl
from affinec.geometry.columns import Bools, Ints
from affinec.runtime.devices import wait_for_marks
from affinec.runtime.transports.base import Lengths, MessageBuffer, Processes, Setup, Transport
from affinec.schedule.expand.process import RECEIVE, SEND

_WATCHDOG_DELAY = 60.0
"""Torch's watchdog ends the process, so it waits this much longer than the transfer, which can name a failed peer."""

_STEPS_AHEAD = 32
"""The host stays within twice this many steps of the GPU. A launch into a full queue would block, deaf to the peers."""

_ABORT_WAIT = 5.0
"""The seconds that `close` waits for an abort, which can wait for peers that have not aborted yet."""


class NcclTransport(Transport):
    needs = "for each process a GPU of its own that has all its buffers"
    library, how_to_install = "NCCL", "install a build of torch with NCCL"
    ordered_on_stream = stages_on_gpu = True

    @staticmethod
    def installed() -> bool:
        return dist.is_nccl_available()

    @staticmethod
    def version() -> str:
        """NCCL refuses ranks whose versions differ."""
        return ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else ""

    @staticmethod
    def takes_buffers(processes: Processes, members: Ints) -> Bools:
        gpus, number, users = np.unique(processes.gpu[members], return_inverse=True, return_counts=True)
        return ((gpus >= 0) & (users == 1))[number]

    def __init__(self, setup: Setup, links: Bools) -> None:
        super().__init__(setup, links)
        self._device = setup.devices[0]
        self._rank_of = {process: rank for rank, process in enumerate(self.processes)}
        self._posted: dict[int, dist.Work | None] = {}
        self._marks: deque[Any] = deque()
        self._nccl: Any = None
        self._is_closed = False
        self._inside = threading.Lock()  # held by the thread that is inside NCCL

    def open(self) -> dict[int, str]:
        member = self.control.process in self._rank_of
        if member:
            self.control.call(self._make_communicator, "set up NCCL")
            if self.setup.lengths:
                self._length_memory = self._device.allocate(8 * int(np.bincount(self.steps.step).max()), on_host=False)
            connect = self._connector()
        # A thread that waits inside NCCL for a failed peer can never be got out. So all get ready first.
        self.control.agree()
        if member:
            self.control.call(connect, "connect to its peers through NCCL")
        return {}

    def _make_communicator(self) -> None:
        """A peer's failure may close the transport meanwhile, which must then find the communicator to abort."""
        timeout = self.control.timeout + _WATCHDOG_DELAY
        links = self.setup.mine.schedule.links
        most_peers = max(int(np.bincount(end[self.links]).max()) for end in (links.sender, links.receiver))
        store = self.setup.store.clone()
        with self._inside, self._device.using(self._device.current_stream()):
            if not self._is_closed:
                self._nccl = new_nccl(store, self.control.process, self.processes, timeout, most_peers)

    def _connector(self) -> Callable[[], None]:
        """A first collective makes the communicator, and a first message each link. Both block on the peers."""
        to, of = (np.unique(self.steps.peer[self.steps.of(way)]).tolist() for way in (SEND, RECEIVE))
        device = self._device
        scratch, *greetings = device.allocate(16 * (1 + len(to) + len(of)), on_host=False).split(16)
        stream = device.side_stream()

        def connect() -> None:
            with device.using(stream):
                with self._inside:
                    self._nccl.allreduce([scratch]).wait()
                buffers = list(map(MessageBuffer, to + of, greetings))
                if work := self._post(buffers[: len(to)], buffers[len(to) :]):
                    work.wait()
                device.synchronize()

        return connect

    def _post(self, sends: Sequence[MessageBuffer], receives: Sequence[MessageBuffer]) -> dist.Work | None:
        def post() -> None:
            for operation, buffers in ((self._nccl.recv, receives), (self._nccl.send, sends)):
                for peer, data in buffers:
                    operation([data], self._rank_of[peer], 0)

        with self._inside:
            return nccl_batch(self._nccl, post)

    def expect(self, step: int) -> None:
        """The receives wait for `send`: in a batch of their own, they would hold up the sends that they need."""

    def send(self, step: int) -> None:
        if self.setup.lengths:
            return  # the host cannot wait for the peers' lengths here, a step ahead
        try:
            self._posted[step] = self._post(self.sends[step], self.receives[step])
        except RuntimeError as error:
            self._fail(first_line(error))

    def wait(self, step: int) -> None:
        if self.setup.lengths:
            self._exchange_in_part(step, self.setup.lengths)
            return
        try:
            if work := self._posted.pop(step):
                work.wait()
        except RuntimeError as error:
            self._fail(first_line(error))
        if step % _STEPS_AHEAD == _STEPS_AHEAD - 1:
            self._marks.append(self._device.mark())
            if len(self._marks) > 1:
                wait_for_marks(self.control, [(self._device, self._marks.popleft())])

    def _exchange_in_part(self, step: int, lengths: Lengths) -> None:
        """Exchanges the lengths of a step's messages, and then that much of each."""
        count, messages = len(self.sends[step]), [*self.sends[step], *self.receives[step]]
        if not messages:
            return
        values, memory = np.zeros(len(messages), np.int64), self._length_memory
        values[:count] = [lengths.sent[step, peer] for peer, _ in self.sends[step]]
        self._device.copy_bytes(memory.data_ptr(), values.ctypes.data, values.nbytes)
        self._exchange([MessageBuffer(peer, memory[8 * n : 8 * n + 8]) for n, (peer, _) in enumerate(messages)], count)
        self._device.copy_bytes(values.ctypes.data, memory.data_ptr(), values.nbytes)
        used = list(zip(messages, values.tolist(), strict=True))
        lengths.received.update({(step, peer): nbytes for (peer, _), nbytes in used[count:]})
        self._exchange([MessageBuffer(peer, data[: max(nbytes, 1)]) for (peer, data), nbytes in used], count)

    def _exchange(self, buffers: Sequence[MessageBuffer], sends: int) -> None:
        """One batch, whose first buffers are sent. It returns when the batch is done."""
        try:
            if work := self._post(buffers[:sends], buffers[sends:]):
                work.wait()
        except RuntimeError as error:
            self._fail(first_line(error))
        wait_for_marks(self.control, [(self._device, self._device.mark())])
        self.finish()

    def finish(self) -> None:
        """Raises if the watchdog has seen a fault. It may then have aborted, which lets the streams go on."""
        if error := nccl_error(self._nccl):
            self._fail(error)

    def _fail(self, reason: str) -> None:
        self.control.suspect([], f"NCCL failed on process {self.control.process}: {reason}")

    def _abort(self) -> None:
        """Unlike `shutdown`, it does not finish what is under way. It is safe only with no thread inside NCCL."""
        with self._inside, contextlib.suppress(RuntimeError):
            if self._nccl is not None:
                self._nccl.abort()

    def close(self) -> None:
        self._is_closed = True
        with contextlib.suppress(TimeoutError):
            in_thread(self._abort, "abort").result(_ABORT_WAIT)
        self._posted.clear()
        super().close()
