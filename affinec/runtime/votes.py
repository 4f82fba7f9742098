"""What the processes tell each other as a run starts and as it ends."""

from typing import Any, NamedTuple

from affinec.cluster.control import Control
from affinec.cluster.faults import Fault, joint_error
from affinec.errors import TransferError

UNTOUCHED = "no target was touched"


class AgreedError(TransferError):
    """Raised alike on all processes, so the transfer stays usable."""

    def as_transfer_error(self) -> TransferError:
        """What the user gets."""
        return TransferError(
            self.message, help=self.help, processes=self.processes, targets_touched=self.targets_touched
        )


class Vote(NamedTuple):
    """One process's word before a run. A field that is not set does not travel."""

    fault: Fault | None = None
    verify: bool = False
    full: bool = False
    exposed: bool = False  # its caller goes on, and could write to a buffer that the run needs
    has_replicas: bool = False  # of its source, which must be compared
    note: str | None = None  # of its codec

    @property
    def checks_targets(self) -> bool:
        return self.verify or self.exposed


def _raise_together(faults: dict[int, Fault], touched: bool) -> None:
    if faults:
        state = "the targets were written" if touched else UNTOUCHED
        error = joint_error(faults)
        raise AgreedError(f"{error.message}; {state}", help=error.help, processes=list(faults), targets_touched=touched)


def agree_to_start(control: Control, vote: Vote) -> tuple[Vote, dict[int, str]]:
    """All that any process asks for, and the codecs' notes by process. Raises `AgreedError` if the run cannot start."""
    said: dict[int, dict[str, Any]] = control.agree(
        {k: v for k, v in vote._asdict().items() if v} if any(vote) else None
    )
    _raise_together({process: fields["fault"] for process, fields in said.items() if "fault" in fields}, touched=False)
    notes = {process: fields["note"] for process, fields in said.items() if "note" in fields}
    return Vote(**{name: value for fields in said.values() for name, value in fields.items()}), notes


def agree_on_faults(control: Control, fault: str | None, touched: bool, help: str = "") -> None:
    """Raises `AgreedError` if any process has one."""
    _raise_together(control.agree(Fault(fault, help) if fault else None), touched)
