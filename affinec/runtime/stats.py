"""What a run reports."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TransferStats:
    """One process's part of one run. Counts are of payload alone; the first four equal its `ProcessSchedule`'s."""

    sent_bytes: int
    received_bytes: int
    local_copy_bytes: int
    rounds: int
    seconds: float = field(default=0.0, compare=False)
    checksums: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """After `run(verify=True)`: each tensor's checksum as the targets store it, in hex."""
    unverified: tuple[str, ...] = field(default=(), compare=False)
    """After `run(verify=True)`: the partial sums, whose replicas were compared but whose values could not be."""
    wire_bytes: int = field(default=0, compare=False)
    """What it really sent: `sent_bytes`, less what deltas saved, and with what it took to agree on scales."""
    received_wire_bytes: int = field(default=0, compare=False, repr=False)
    """What it really received: `received_bytes`, less what deltas saved."""
    compared_elements: int = field(default=0, compare=False, repr=False)
    """Those that it sends and compared with the last run's, each once however many replicas get it."""
    changed_elements: int = field(default=0, compare=False)

    @property
    def changed_share(self) -> float | None:
        """Of the compared elements, from 0 to 1. None if there were none, as in a first run."""
        return self.changed_elements / self.compared_elements if self.compared_elements else None
