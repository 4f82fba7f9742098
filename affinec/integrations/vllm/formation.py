"""A trainer's part in the group: forming it, running updates in it, and finding the servers at fault if it breaks."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass
from typing import Any

import torch

from affinec.api.program import Program
from affinec.errors import AffinecError, TransferError
from affinec.integrations.vllm.checks import check_config, check_tensors
from affinec.integrations.vllm.group import Buffers, GroupTicket, SyncGroup, pack, pack_update, unpack, unpack_update
from affinec.integrations.vllm.instalments import Instalment, compile_update
from affinec.integrations.vllm.needs import ModelFacts, Needs
from affinec.integrations.vllm.quantized import served_form
from affinec.integrations.vllm.servers import Server
from affinec.integrations.vllm.source import TrainerWeights
from affinec.integrations.vllm.trainers import Fault, Trainers, as_error, as_fault, call_each
from affinec.ir.budget import StagingBudget
from affinec.ir.topology import Topology
from affinec.runtime.stats import TransferStats

_TRAINERS_ONLY = ("on_window", "window")
"""The keywords of `prepare` that the workers are not given."""


@dataclass(frozen=True)
class SyncSettings:
    timeout: float
    address: str | None
    budget: StagingBudget | None
    topology: Topology | None
    options: dict[str, Any]  # for `prepare`


class ServersAtFault(Exception):
    """Raised alike on all trainers."""

    def __init__(self, faults: Mapping[str, Fault]) -> None:
        self.faults = faults  # by name


def _devices(buffers: Buffers) -> set[torch.device]:
    return {buffer.device for buffer in buffers.values() if buffer.numel()}


class _TrainerParty:
    side = "source"

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers

    def begin(self) -> None:
        """The buffers were read before any server was paused."""

    def buffers(self, instalment: Instalment) -> Buffers:
        if not instalment.sources:
            return self._buffers
        return {new: self._buffers[old] for new, old in instalment.sources.items() if old in self._buffers}

    def arrived(self, instalment: Instalment) -> None:
        """Nothing arrives."""


class Formation:
    """One group, of the trainers and some servers. Every trainer makes each call. After an error it is closed."""

    program: Program
    notes: list[str]  # for the user

    def __init__(
        self,
        trainers: Trainers,
        servers: Sequence[Server],
        settings: SyncSettings,
        weights: TrainerWeights,
        buffers: Buffers,
    ) -> None:
        self._trainers, self._servers, self._settings, self._weights = trainers, list(servers), settings, weights
        self._group: SyncGroup | None = None
        self._devices = _devices(buffers)
        self._processes: dict[str, range] = {}
        size = trainers.size
        for server in servers:
            self._processes[server.name] = range(size, size + server.workers)
            size += server.workers
        ticket = GroupTicket(**trainers.decide(lambda _: asdict(self._new_ticket(size))))
        self.name = ticket.name
        self._beside_servers(
            lambda server: server.join(ticket, self._processes[server.name].start), lambda: self._join(ticket, buffers)
        )

    def _new_ticket(self, size: int) -> GroupTicket:
        settings = self._settings
        address = self._trainers.meeting_address(settings.address, self._servers)
        options = {key: value for key, value in settings.options.items() if key not in _TRAINERS_ONLY}
        return GroupTicket(secrets.token_hex(8), address, size, settings.timeout, options, secrets.token_hex(32))

    def _join(self, ticket: GroupTicket, buffers: Buffers) -> None:
        """The other side of `Receiver._join`."""
        try:
            group = self._group = SyncGroup(ticket, self._trainers.process)
        except TransferError as error:
            help = "pass address= with a name of the first trainer's host that the servers can reach"
            raise TransferError(error.message, help=error.help or help, processes=error.processes) from None
        with group.together():
            pass  # the workers look into their files
        group.exchange(None, self._list_tensors)
        with group.together():
            pass  # the workers survey their models
        answer = group.exchange(None, self._compile)
        if "refused" in answer:
            raise ServersAtFault(answer["refused"])
        with group.together():
            update = unpack_update(answer["update"])
        self.program, self.notes = update.overall, answer["notes"]
        own = {key: value for key, value in self._settings.options.items() if key in _TRAINERS_ONLY}
        group.prepare(update, _TrainerParty(buffers), **own)

    def _list_tensors(self, notes: list[Any]) -> str:
        """On process 0, from the shapes in the files of the first server that has any."""
        self._facts = {name: ModelFacts(*unpack(notes[workers.start])) for name, workers in self._processes.items()}
        files: Mapping[str, Any] = next((facts.shapes for facts in self._facts.values() if facts.shapes), {})
        layout = self._weights.layout_for({name: tuple(shape) for name, shape in files.items()})
        self._served = served_form(layout, files, {name: facts.storage for name, facts in self._facts.items()})
        return pack([tensor[:3] for tensor in self._served.source.tensors.values()])

    def _compile(self, notes: list[Any]) -> dict[str, Any]:
        """On process 0, from what each worker has said."""
        workers: dict[int, Needs] = {}
        refused, for_user = {}, []
        for server in self._servers:
            said = {process: unpack(notes[process]) for process in self._processes[server.name]}
            workers |= {process: Needs.from_json(needs) for process, (needs, _) in said.items()}
            server.updating = any(updating for _, updating in said.values())
            try:
                for_user += self._check_model(server.name, [workers[process] for process in said])
            except AffinecError as error:
                refused[server.name] = as_fault(error)
        if refused:
            return {"refused": refused}
        update = compile_update(self._served, workers, self._settings.budget, self._settings.topology)
        return {"update": pack_update(update), "notes": for_user}

    def _check_model(self, server: str, workers: Sequence[Needs]) -> list[str]:
        """Raises unless the server runs the trainer's model. Returns notes for the user."""
        check_config(server, self._facts[server], self._weights.config)
        if refusal := self._served.refusals.get(server):
            raise refusal
        return check_tensors(server, self._facts[server], self._served.source.tensors, workers)

    def fits(self, buffers: Buffers) -> bool:
        """Whether it can run: no process has left since the last update, and no trainer has changed its device."""
        same_devices = _devices(buffers) == self._devices
        return self._trainers.decide(
            lambda same: all(same) and bool(self._group and self._group.is_whole()), same_devices
        )

    def update(self, buffers: Buffers, options: Mapping[str, Any]) -> list[tuple[Instalment, TransferStats]]:
        """Moves the weights to servers that have had their `start`."""
        group = self._group
        assert group
        return self._beside_servers(
            lambda server: server.update(self.name, options), lambda: group.run(_TrainerParty(buffers), options)
        )

    def _beside_servers(self, call: Callable[[Server], None], work: Callable[[], Any]) -> Any:
        """Does `work` in the group, while process 0 has each server's workers do theirs by `call`."""
        calls = call_each(self._servers, call) if not self._trainers.process else {}
        for future in calls.values():
            future.add_done_callback(self._stop_if_failed)
        result, error = None, None
        with self._trainers.control.busy():
            try:
                result = work()
            except Exception as caught:
                error = caught
                self.close(error)
        at_fault, fault = self._trainers.decide(
            lambda notes: self._blame(calls, error, notes), error and as_fault(error)
        )
        if at_fault or fault:
            self.close()
            if at_fault:
                raise ServersAtFault(at_fault)
            raise error if error and not isinstance(error, TransferError) else as_error(fault)
        return result

    def _stop_if_failed(self, call: Future[Any]) -> None:
        """The server's workers may never come, and the wait for them would last the whole timeout."""
        if call.exception() and (group := self._group):
            group.control.interrupt()

    def _blame(
        self, calls: Mapping[str, Future[Any]], error: Exception | None, faults: Sequence[Fault | None]
    ) -> tuple[Mapping[str, Fault], Fault | None]:
        """On process 0: the faults of the servers that failed, by name, and the first fault of a trainer."""
        blamed = dict(error.faults) if isinstance(error, ServersAtFault) else {}
        if isinstance(error, TransferError) and min(error.processes, default=0) >= self._trainers.size:
            for name, processes in self._processes.items():
                if not set(processes).isdisjoint(error.processes):
                    workers = f"its workers are processes {processes[0]} to {processes[-1]}"
                    blamed[name] = as_fault(
                        TransferError(f"{name} failed ({workers}): {error.message}", help=error.help)
                    )
        wait([future for name, future in calls.items() if name not in blamed], self._settings.timeout)
        for name, future in calls.items():
            if future.done() and (failure := future.exception()):
                blamed[name] = as_fault(failure)
            elif not future.done() and name not in blamed:
                blamed[name] = as_fault(TransferError(f"{name} did not answer within {self._settings.timeout:g} s"))
        return blamed, next(filter(None, faults), None)

    def close(self, error: BaseException | None = None) -> None:
        if self._group:
            self._group.close(error)
            self._group = None
