"""What a run asks of a stage."""

from typing import Protocol

from affinec.runtime.bind.binding import Holdings


class Stage(Protocol):
    """Work on a source, which every run does before it packs. All processes of a transfer have the same stages."""

    sent_bytes: int  # to other processes, by the last run
    reads_source: bool  # whether it has anything to do with the buffers that were last bound

    def bind(self, holdings: Holdings) -> None:
        """Takes the buffers, before any copy table of the transfer is bound to them. It may not wait for a peer."""

    def run(self, ready: bool) -> str | None:
        """Returns a fault, which refuses the run on all processes. One that is not `ready` may not read its buffers."""
