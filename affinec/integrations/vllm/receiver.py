"""A worker's side of an update: one method for each call that vLLM passes on from the trainer.

They raise as little as they can. When one worker raises, vLLM does not collect the answers of the workers after it, and
from then on takes each of their answers for that of the next call. So faults go to the trainers through the group.
"""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

import torch

from affinec.cluster.control import first_line
from affinec.cluster.rendezvous import PROTOCOL
from affinec.errors import AffinecError, TransferError
from affinec.geometry.columns import ceildiv
from affinec.integrations.vllm.group import SYNC_PROTOCOL, Buffers, GroupTicket, SyncGroup, pack, unpack, unpack_update
from affinec.integrations.vllm.instalments import Instalment, Update
from affinec.integrations.vllm.needs import ModelFacts, Needs
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape, Tensor

_ALIGNMENT = 256

logger = logging.getLogger("vllm.affinec")  # a child of vLLM's, so that it shows in the server's log


class Reloadable(Protocol):
    """A worker's model. served_model.py has vLLM's."""

    device: torch.device

    def facts(self) -> ModelFacts:
        """In values that JSON can carry."""

    def survey(self, tensors: Mapping[str, Tensor]) -> Needs:
        """What loading these tensors takes. The model stays as it is."""

    def destinations(self) -> Buffers:
        """The buffers of the last survey's destinations, where they are now. Write them only during a reload."""

    def start_reload(self) -> None:
        """From here until `finish_reload` the model cannot run. After an update that broke off it starts over."""

    def load_whole(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """It may change or keep them."""

    def finish_reload(self) -> None:
        """Repacks the weights for the kernels."""


class WorkerPlace(NamedTuple):
    """A server has one engine for each rank of data parallelism."""

    engine: int
    rank: int  # in its engine
    engine_size: int


def _in_one_piece(
    forms: Mapping[int, Mapping[str, tuple[Shape, Any]]], device: torch.device
) -> dict[int, dict[str, torch.Tensor]]:
    """Buffers of these shapes and dtypes, by program and name. Those of different programs share their memory."""
    places: dict[tuple[int, str], slice] = {}
    for program, by_name in forms.items():
        end = 0
        for name, (shape, dtype) in by_name.items():
            start = ceildiv(end, _ALIGNMENT) * _ALIGNMENT
            end = start + math.prod(shape) * getattr(torch, dtype).itemsize
            places[program, name] = slice(start, end)
    memory = torch.empty(max((place.stop for place in places.values()), default=0), dtype=torch.uint8, device=device)
    return {
        program: {
            name: memory[places[program, name]].view(getattr(torch, dtype)).view(shape)
            for name, (shape, dtype) in by_name.items()
        }
        for program, by_name in forms.items()
    }


class _WorkerParty:
    side = "target"

    def __init__(self, model: Reloadable, needs: Needs, update: Update, process: int) -> None:
        self._model = model
        forms = {}
        for number, program in enumerate(update.programs):
            shapes = program.target.shapes(program.target.processes.index(process))
            whole = next(each.whole for each in update.instalments if each.program == number)
            forms[number] = {
                name: shapes[name] for name in whole if name in shapes and whole[name] not in needs.destinations
            }
        self._whole = _in_one_piece(forms, model.device)

    def begin(self) -> None:
        self._model.start_reload()

    def buffers(self, instalment: Instalment) -> Buffers:
        direct = self._model.destinations() if instalment.program == 0 else {}
        return {**direct, **self._whole[instalment.program]}

    def arrived(self, instalment: Instalment) -> None:
        # Copies, because a loader may keep a tensor until later ones have come, and those take its memory.
        if whole := self._whole[instalment.program]:
            self._model.load_whole((instalment.whole[name], tensor.clone()) for name, tensor in whole.items())


class Receiver:
    def __init__(self, model: Reloadable, place: WorkerPlace) -> None:
        self._model, self._place = model, place
        self._joined: tuple[SyncGroup, _WorkerParty] | None = None
        self._updating = False  # vLLM has had a start, and no finish yet
        self._complete = False

    def init(self, request: Mapping[str, Any]) -> None:
        """With only the protocols, it checks those. Else it joins a group or leaves one."""
        if request.get("protocols") != [SYNC_PROTOCOL, PROTOCOL]:
            if self._place.rank == self._place.engine_size - 1:  # no worker comes after this one
                raise TransferError("the server and the trainer have different releases of affinec")
        elif "join" in request:
            self.leave()
            self._join(GroupTicket(**request["join"]), request["first"], request["workers"])
        elif self._joined and request.get("leave") == self._joined[0].ticket.name:
            self.leave()

    def _join(self, ticket: GroupTicket, first: int, workers: int) -> None:
        engine, rank, engine_size = self._place
        process, group = first + (engine * engine_size + rank) % workers, None
        try:
            group = SyncGroup(ticket, process)
            with group.together():
                facts = pack(self._model.facts()) if process == first else None
            listed = unpack(group.exchange(facts, list))
            with group.together():
                needs = self._model.survey({n: Tensor(n, DType(dtype), tuple(shape)) for n, dtype, shape in listed})
            answer = group.exchange(pack([needs, self._updating]), list)
            if "update" not in answer:
                raise TransferError("the trainer has refused a server's model")
            with group.together():
                update = unpack_update(answer["update"])
                party = _WorkerParty(self._model, needs, update, process)
            group.prepare(update, party)
            self._joined = group, party
        except Exception as error:
            _log("could not join the trainer", error)
            if group:
                group.close(error)

    def start(self) -> None:
        """The reload waits for `update`, whose faults the trainers can hear of."""
        self._updating, self._complete = True, False

    def update(self, group_name: str, options: Mapping[str, Any]) -> None:
        self._complete = False
        if not self._joined or self._joined[0].ticket.name != group_name:
            logger.error("affinec: an update came from a trainer whose group this worker is not in")
            return
        group, party = self._joined
        try:
            group.run(party, options)
            self._complete = True
        except Exception as error:
            _log("the update broke off", error)
            self._joined = None
            group.close(error)

    def finish(self) -> None:
        self._updating = False
        if not self._complete:
            raise TransferError("the update broke off, so the weights are incomplete", help="send a whole update")
        self._model.finish_reload()

    def leave(self) -> None:
        if self._joined:
            self._joined[0].close()
            self._joined = None


def _log(what: str, error: Exception) -> None:
    logger.error("affinec: %s: %s", what, first_line(error), exc_info=not isinstance(error, AffinecError))
