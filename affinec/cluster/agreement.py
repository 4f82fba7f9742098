"""The one way in which processes agree: a step succeeds on all of them, or raises on all.

with connected(group, timeout, "state dicts") as control:
    with all_or_none(control):
        ...  # work of this process alone, which may be long and may fail
"""

import contextlib
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

from affinec.cluster.control import Control, checked_timeout
from affinec.cluster.faults import as_fault, joint_error
from affinec.errors import TransferError

ALONE = object()
"""In place of a group: this process alone, even where there is a default group. It needs no torch."""


@contextlib.contextmanager
def connected(group: Any, timeout: float, subject: str, tag: str = "") -> Iterator[Control]:
    """Control connections among the processes of a group. Calls with the same `subject` and `tag` meet.

    They use only the group's store, so the group may have any back end, and stays usable after a failure. An error
    that leaves the body is announced, so the others raise at their next wait or `tick`.
    """
    process, size = 0, 1
    if group is not ALONE:
        from affinec.cluster.group import membership
        from affinec.cluster.rendezvous import meet

        group, process, size = membership(group)
    control = Control(process, size, checked_timeout(timeout))
    # A body that never ends gets GeneratorExit, maybe when Python has emptied its modules and nothing can be called.
    # So the connections are closed before that, as the process exits.
    close = weakref.finalize(control, control.close)
    try:
        control.begin()
        if size > 1:
            meet(control, group, f"describe/{tag}", subject)
        yield control
    except GeneratorExit:
        raise
    except BaseException as error:
        if not control.failed_together:
            control.announce(error)
        raise
    finally:
        close()


def share_texts(control: Control, text: str, note: Any) -> list[tuple[str, dict[int, Any]]]:
    """Every distinct text, each with the notes of the processes that have it.

    The text may be long, and is mostly the same on many processes. So all send its digest, and one of them the text.
    """

    def by_digest(votes: list[Any]) -> list[list[Any]]:
        alike: dict[str, list[Any]] = {}
        for process, (digest, its_note) in enumerate(votes):
            alike.setdefault(digest, []).append([process, its_note])
        return list(alike.values())

    groups = [dict(group) for group in control.reduce([hashlib.sha256(text.encode()).hexdigest(), note], by_digest)]
    if len(groups) == 1:
        return [(text, groups[0])]
    senders = [min(group) for group in groups]
    texts = control.reduce(text if control.process in senders else None, lambda sent: [sent[each] for each in senders])
    return list(zip(texts, groups, strict=True))


@contextlib.contextmanager
def all_or_none(control: Control) -> Iterator[None]:
    """Sends heartbeats while the body runs, then waits for all processes. If the body raised on any, all raise."""
    try:
        with control.busy():
            yield
    except Exception as error:
        faults = control.agree(as_fault(error))
        control.failed_together = True
        if not isinstance(error, TransferError) or control.size == 1:
            raise  # its own error has the traceback, the labels and the help
    else:
        faults = control.agree()
        control.failed_together = bool(faults)
    if faults:
        raise joint_error(faults)
