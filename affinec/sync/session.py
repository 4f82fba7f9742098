"""A worker's connection to the first trainer, and the functions that the trainer calls through it.

They run on threads of their own while the engine serves. Only what writes the model runs on the engine's thread, which
an `update` request lends.
"""

import atexit
import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch

from affinec.cluster import host
from affinec.cluster.calls import answer_calls
from affinec.cluster.control import Control, first_line
from affinec.cluster.group import group_in, open_private_store
from affinec.cluster.rendezvous import meet
from affinec.errors import AffinecError, TransferError
from affinec.geometry.meter import collector_paused
from affinec.ir.dtypes import DType
from affinec.ir.layout import Tensor
from affinec.sync.buffers import Buffers, Forms, bytes_for, host_buffers, laid_out
from affinec.sync.group import SyncGroup, pack, unpack, unpack_delivery
from affinec.sync.instalments import MOST_STAGED_BYTES, Delivery, Instalment
from affinec.sync.protocol import Ticket
from affinec.sync.reload import WorkerWeights, compare_digests, needs_of
from affinec.sync.served_model import ServedModel

_JOIN_SECONDS = 3.0
"""The engine stands still while a worker looks for the trainer, which has just been heard from."""

logger = logging.getLogger("affinec.server")


class _IntoModel:
    """A group's party that writes the model."""

    side = "target"

    def __init__(self, weights: WorkerWeights, served: ServedModel, delivery: Delivery, process: int) -> None:
        self._weights, self._served = weights, served
        self._forms: dict[int, Forms] = {}  # by program: its staged buffers
        staged = set(served.needs.staged)
        for instalment in delivery.instalments:
            target = delivery.programs[instalment.program].target
            names = {
                name: instalment.targets.get(name, name) for name in target.shapes(target.processes.index(process))
            }
            real_forms = served.forms(real for real in names.values() if real in staged)
            self._forms[instalment.program] = {name: real_forms[real] for name, real in names.items() if real in staged}
        self._has_views = len(staged) < len(served.needs.slices)
        self._memory = torch.empty(0, dtype=torch.uint8)
        self._staged: dict[int, Buffers] = {}  # by program, in that memory

    def begin(self) -> None:
        self._weights.start(self._served)

    def buffers(self, instalment: Instalment) -> Buffers:
        if not self._staged:  # the programs take turns in one piece of memory
            size = max(map(bytes_for, self._forms.values()))
            self._memory = torch.empty(size, dtype=torch.uint8, device=self._served.device)
            self._staged = {number: laid_out(forms, self._memory) for number, forms in self._forms.items()}
        elif not self._memory.untyped_storage().nbytes():
            self._memory.untyped_storage().resize_(len(self._memory))
        views = self._served.views() if self._has_views and not instalment.program else {}
        return {**views, **self._staged[instalment.program]}

    def arrived(self, instalment: Instalment) -> None:
        staged = self._staged[instalment.program]
        self._served.write({instalment.targets.get(name, name): each for name, each in staged.items()})

    def give_memory_back(self) -> None:
        """An engine leaves little memory free, and may lend more only during an update."""
        if self._staged and len(self._memory) > MOST_STAGED_BYTES:
            self._memory.untyped_storage().resize_(0)


class _IntoHostMemory:
    """A group's party that prefetches."""

    side = "target"

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def begin(self) -> None:
        """The model is not touched."""

    def buffers(self, instalment: Instalment) -> Buffers:
        return self._buffers

    def arrived(self, instalment: Instalment) -> None:
        """They wait for the pause."""


class _Loan:
    """The engine's thread, during one `update` request."""

    def __init__(self) -> None:
        self.begun, self.outcome = Future[None](), Future[None]()
        self.jobs = queue.SimpleQueue[Callable[[], None] | None]()


class WorkerSession:
    def __init__(self, ticket: Ticket, weights: WorkerWeights) -> None:
        self.ticket, self._weights, self._engine = ticket, weights, weights.engine
        self.server_state: Mapping[str, Any] = {}  # as the supervisor last told it
        self.ended = threading.Event()
        self._groups: dict[str, SyncGroup] = {}
        self.is_pausing = False  # from its pause until the resume
        self._ways: list[ServedModel] = []  # to fill the models: the usual one, and maybe one to check it with
        self._prefetched: dict[str, torch.Tensor] = {}
        self._has_arrived = False  # all of an update, in the model or in host memory
        self._digests: Mapping[str, bytes] | None = None  # before a check
        self._loan = _Loan()
        try:
            self._store = open_private_store(ticket.address, ticket.secret, min(ticket.timeout, _JOIN_SECONDS), False)
            process = self._store.add(f"{ticket.session}/joined", 1)
            self._store.add(f"{ticket.session}/expected", 0 if self._engine.place[1] else self._engine.size)
        except (TransferError, RuntimeError) as error:
            help = "pass address= with a name of the first trainer's host that the servers can reach"
            raise TransferError(f"cannot join the trainer: {first_line(error)}", help=help) from None
        self._store.seconds = ticket.timeout
        self._control = Control(process, 0, ticket.timeout)  # its size is known once all workers have joined
        self._thread = threading.Thread(target=self._serve, name="affinec-session", daemon=True)

    def start(self) -> None:
        self._thread.start()
        atexit.register(self._end_and_wait)

    def _end_and_wait(self) -> None:
        """Python would stop the thread wherever it is, and inside torch that aborts the process."""
        self.end("the server is exiting")
        self._thread.join(_JOIN_SECONDS)

    def _serve(self) -> None:
        to_join = self.describe, self.facts, self.survey, self.memory_to_prefetch, self.reserve
        to_update = self.open, self.run, self.close, self.wait_for_update, self.end_update
        try:
            self._control.size = size = int(self._store.get(f"{self.ticket.session}/size"))
            if size:  # or the trainer has given this server up
                self._control.begin()
                meet(self._control, group_in(self._store, self.ticket.session, self._control.process, size), "", "")
                answer_calls(self._control, {each.__name__: each for each in (*to_join, *to_update)})
        except (TransferError, RuntimeError) as error:
            logger.info("affinec: the trainer's session has ended: %s", first_line(error))
        finally:
            self.end()
            self._control.close()
            for name in list(self._groups):
                self.close(name)
            self._store.close()
            if not self.is_pausing:  # or the update may still come, and the resume lets go of the whole session
                self._has_arrived = False
                self._prefetched.clear()
            atexit.unregister(self._end_and_wait)

    def end(self, reason: str = "") -> None:
        """The trainer hears the reason."""
        self.ended.set()
        self._control.interrupt(reason)
        self._loan.jobs.put(None)

    # What the trainer calls

    def describe(self) -> dict[str, Any]:
        engine = self._engine
        return {
            **self.server_state,
            "place": engine.place,
            "last_update": self._weights.last_update,
            "on_gpu": engine.device.type != "cpu",
            "takes_turns": engine.takes_turns,
            "host": host.host_identity().partition("/")[0],
        }

    @collector_paused()
    def facts(self) -> str:
        return pack(self._engine.origin().facts())

    @collector_paused()
    def survey(self, listed: str, ignore: Sequence[str]) -> list[str]:
        """What it needs of the listed tensors, in each way."""
        tensors = {name: Tensor(name, DType(dtype), tuple(shape)) for name, dtype, shape in unpack(listed)}
        found = self._weights.survey(tensors, ignore, self.server_state["asleep"])
        self._ways = found if isinstance(found, list) else []
        return list(map(pack, needs_of(found)))

    def memory_to_prefetch(self) -> tuple[int, int]:
        """The bytes of host memory that it takes, and those that are available."""
        return bytes_for(self._ways[0].forms(self._ways[0].needs.slices)), host.available_memory()

    def reserve(self) -> None:
        """Takes the host memory to prefetch into."""
        forms = self._ways[0].forms(self._ways[0].needs.slices)
        self._prefetched = host_buffers(forms, beside_gpu=self._engine.device.type == "cuda")

    @collector_paused()
    def open(self, name: str, kind: str, processes: Sequence[int], size: int, packed: Any, options: Any) -> None:
        """`processes` has the number in the group of each worker of this session."""
        process, delivery = processes[self._control.process - 1], unpack_delivery(packed)
        group = self._groups[name] = SyncGroup(self._store, name, process, size, self.ticket.timeout)
        if self.ended.is_set():
            self.close(name)
        if kind == "prefetch":
            return group.open(delivery, _IntoHostMemory(self._prefetched), options)
        party = _IntoModel(self._weights, self._ways[kind == "check"], delivery, process)
        with self._engine.connecting():
            group.open(delivery, party, options)
        party.give_memory_back()

    def run(self, name: str, kind: str, options: Mapping[str, Any]) -> int:
        """Returns the bytes that it has received."""
        group, done = self._groups[name], Future[int]()

        def job() -> None:
            try:
                done.set_result(self._run_group(group, kind, options))
            except Exception as error:
                _log_break(error)
                done.set_exception(error)

        if kind == "prefetch":
            job()
        else:
            self._loan.jobs.put(job)
        return self._unless_ended(done)

    def _run_group(self, group: SyncGroup, kind: str, options: Mapping[str, Any]) -> int:
        self._has_arrived, self._digests = False, None
        if kind == "check":  # it follows an update in the usual way, whose result the loader must now give again
            self._weights.repack()
            self._digests = self._ways[1].digests()
        try:
            runs = group.run(options)
        finally:
            if isinstance(group.party, _IntoModel):
                group.party.give_memory_back()
        self._has_arrived = True
        return sum(stats.received_wire_bytes for _, stats in runs)

    def close(self, name: str) -> None:
        if group := self._groups.pop(name, None):
            group.close()

    def wait_for_update(self) -> None:
        """Returns once the engine has passed an `update` request on."""
        self._unless_ended(self._loan.begun)

    def end_update(self) -> None:
        """Gives the engine its thread back, once the weights are repacked. Raises the update's fault, if any."""
        loan = self._loan
        loan.jobs.put(None)
        try:
            self._unless_ended(loan.outcome)
        finally:
            self._loan = _Loan()

    def _unless_ended(self, future: Future[Any]) -> Any:
        while not wait([future], 1).done:
            if self.ended.is_set():
                raise TransferError("the session has ended")
        return future.result()

    # On the engine's thread

    def update(self, update: str, version: str, prefetched: bool) -> None:
        """If all has arrived, the update is finished, whatever becomes of the trainer."""
        loan, weights = self._loan, self._weights
        if loan.begun.done():  # the request has come twice
            return
        self._digests = None
        loan.begun.set_result(None)
        try:
            if not prefetched:
                self._has_arrived = False
                while not self.ended.is_set() and (job := loan.jobs.get()):
                    job()
            elif self._has_arrived:
                weights.take(self._ways[0], self._prefetched)
            if self._has_arrived:
                self._finish(update, version)
            weights.abort()
        except Exception as error:
            _log_break(error)
            with contextlib.suppress(Exception):
                weights.abort()
            loan.outcome.set_exception(error)
        else:
            loan.outcome.set_result(None)

    def _finish(self, update: str, version: str) -> None:
        self._weights.repack()
        if self._digests is not None:
            compare_digests(self._digests, self._ways[1].digests())
        self._weights.finish(update, version)


def _log_break(error: Exception) -> None:
    logger.error("affinec: the update broke off: %s", first_line(error), exc_info=not isinstance(error, AffinecError))
