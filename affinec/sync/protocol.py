"""What a trainer asks of a server through the engine's own routes. All else goes through the workers' sessions.

join     each worker begins a session with the trainer, on a thread of its own
status   the workers hear the server's version, and whether it sleeps
pause    returns when the server has drained
update   the workers take the new weights
resume   undoes the pause, if the weights are whole
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from affinec.cluster.rendezvous import PROTOCOL
from affinec.errors import AffinecError, TransferError

PROTOCOLS = [4, PROTOCOL]
"""Raise the first with any change to what trainers and servers say to each other in this folder."""

Request = dict[str, Any]

# These follow a server's name in an error.
ANOTHER_RELEASE = "has another release of affinec than the trainer"
ASLEEP = "has its weights asleep"
TAKEN_OVER = "was taken over by"


@dataclass(frozen=True)
class Ticket:
    """What a worker needs to join."""

    session: str  # new for each join of each server
    server: str  # as the trainer calls it
    trainer: str  # in words, for a second trainer that is refused
    address: str
    timeout: float
    take_over: bool
    secret: str = field(repr=False)


def request(do: str, session: str, **more: Any) -> Request:
    return {"protocols": PROTOCOLS, "do": do, "session": session, **more}


def common_update(by_worker: Iterable[list[str] | None]) -> list[str] | None:
    """The update that all workers hold whole, or None if the server's weights are mixed."""
    first, *others = by_worker
    return first if all(each == first for each in others) else None


def as_refusal(error: AffinecError) -> RuntimeError:
    """An engine passes on only an error's text, somewhere in its own."""
    return RuntimeError(f"affinec: the server {error.message} (help: {error.help}).")


def refusal_in(text: str, server: str) -> TransferError | None:
    if "different releases of affinec" in text:  # as the first releases put it
        return TransferError(f"{server} {ANOTHER_RELEASE}", help="install the same release for both")
    found = re.findall(r"affinec: the server (.*?) \(help: (.*)\)\.", text)
    return TransferError(f"{server} {found[-1][0]}", help=found[-1][1]) if found else None
