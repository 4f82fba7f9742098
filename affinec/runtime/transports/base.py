"""What the pipeline asks of a transport."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch


class Parcel(NamedTuple):
    """One side of one message."""

    peer: int
    data: torch.Tensor  # contiguous uint8


class Transport(Protocol):
    """For each turn, in order, the calls are `expect`, `reserve`, `send` and `wait`. Two turns may be under way.

    A turn in which the transport has no message is passed to it all the same. Every wait for a peer goes through the
    transfer's `Control`, which raises when a process fails.
    """

    def expect(self, turn: int) -> None:
        """The places that this turn's messages arrive in are free."""

    def reserve(self, turn: int) -> None:
        """Returns when this turn's messages may be packed."""

    def send(self, turn: int) -> None:
        """This turn's messages are packed."""

    def wait(self, turn: int) -> None:
        """Whatever is done after this sees this turn's messages sent and received."""

    def close(self) -> None:
        """Gives up what is under way, without waiting for a peer. After it, no buffer is read or written."""


class GroupTransport(Transport, Protocol):
    """A transport over a communicator, which is given tensors."""

    def bind(self, sends: Sequence[Sequence[Parcel]], receives: Sequence[Sequence[Parcel]]) -> None:
        """The messages of each turn. It is called again when buffers move."""
