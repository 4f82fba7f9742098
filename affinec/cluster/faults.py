"""An error as it travels between processes."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from affinec import errors
from affinec.cluster.control import first_line
from affinec.errors import AffinecError, TransferError

_SHOWN = 4


class Fault(NamedTuple):
    """It travels as JSON, and so arrives as a list."""

    message: str
    help: str = ""
    kind: str = TransferError.__name__  # the name of its class
    processes: Sequence[int] = ()  # that it blames


def as_fault(error: BaseException) -> Fault:
    if not isinstance(error, AffinecError):
        return Fault(f"{type(error).__name__}: {first_line(error)}")
    message = str(AffinecError(error.message, error.labels)) if error.labels else error.message
    return Fault(message, error.help, type(error).__name__, getattr(error, "processes", ()))


def as_error(fault: Sequence[Any]) -> AffinecError:
    message, help, name, processes = fault
    kind = getattr(errors, name, TransferError)
    return TransferError(message, help=help, processes=processes) if kind is TransferError else kind(message, help=help)


def joint_error(faults: Mapping[int, Sequence[Any]]) -> AffinecError:
    """The faults of some processes as one error, of the class of the first."""
    shown = {process: Fault(*fault) for process, fault in list(faults.items())[:_SHOWN]}
    lines = [f"process {process}: {fault.message}" for process, fault in shown.items()]
    if len(faults) > _SHOWN:
        lines.append(f"and {len(faults) - _SHOWN} more processes")
    help = "; ".join(dict.fromkeys(fault.help for fault in shown.values() if fault.help))
    return as_error(Fault("\n".join(lines), help, next(iter(shown.values())).kind, list(faults)))
