"""A worker's side of the requests in protocol.py.

It never raises. When one of its workers does, vLLM does not collect the answers of the workers after it, and from then
on takes each of their answers for that of the next call.
"""

import contextlib
from typing import Any

import torch

from affinec.cluster.faults import as_fault
from affinec.errors import TransferError
from affinec.sync.engine import WorkerEngine
from affinec.sync.protocol import TAKEN_OVER, Request, Ticket
from affinec.sync.reload import WorkerWeights
from affinec.sync.session import WorkerSession

_LEAVING_SECONDS = 1.0
"""A trainer that has just closed its sync is given this long for its session to end."""


class Worker:
    def __init__(self, engine: WorkerEngine) -> None:
        self._weights = WorkerWeights(engine)
        self._session: WorkerSession | None = None
        self._pausing: WorkerSession | None = None  # what it has prefetched lasts, on all workers, until the resume

    def handle(self, request: Request) -> dict[str, Any]:
        """Returns the session that holds it, the last update, and the request's fault."""
        fault = None
        try:
            self._handle(request)
        except Exception as error:
            fault = as_fault(error)
        if self._session and self._session.ended.is_set():
            self._session = None
        holder = self._session.ticket.session if self._session else None
        return {"holder": holder, "last_update": self._weights.last_update, "fault": fault}

    def _handle(self, request: Request) -> None:
        if request["do"] == "join":
            self._join(Ticket(**request["ticket"]), request["state"])
        elif request["do"] == "status" and self._session and "state" in request:
            self._session.server_state = {**self._session.server_state, **request["state"]}
        elif request["do"] == "pause" and self._session and self._session.ticket.session == request["session"]:
            self._pausing, self._session.is_pausing = self._session, True
        elif request["do"] == "update" and self._pausing and self._pausing.ticket.session == request["session"]:
            with _on(self._weights.engine.device), self._weights.engine.configured():
                self._pausing.update(request["update"], request["version"], request["prefetched"])
        elif request["do"] == "resume" and self._pausing:
            self._pausing.is_pausing = False
            self._pausing = None

    def _join(self, ticket: Ticket, state: dict[str, Any]) -> None:
        earlier = self._session
        if earlier and earlier.ticket.session == ticket.session:
            return  # another trainer has been given the same engine
        self._weights.engine.check()
        if earlier and not earlier.ended.wait(0 if ticket.take_over else _LEAVING_SECONDS):
            if earlier.ticket.secret == ticket.secret:
                raise TransferError(f"and {earlier.ticket.server} are the same server", help="give only one of the two")
            if not ticket.take_over:
                help = "close that sync, or pass take_over=True"
                raise TransferError(f"is held by another trainer, {earlier.ticket.trainer}", help=help)
        self._session = WorkerSession(ticket, self._weights)
        self._session.server_state = state
        self._session.start()
        if earlier:
            earlier.end(f"{TAKEN_OVER} {ticket.trainer}")

    def shutdown(self) -> None:
        if self._session:
            self._session.end("the engine has ended the session")


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """An engine in the trainer's process is called on a thread of the sync's, which begins on the first GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
