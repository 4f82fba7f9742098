"""A schedule as plain lists, one for each process, and the checks that it cannot hang."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from affinec.errors import AffinecError


class ScheduleError(AffinecError):
    """A schedule that would hang or deliver wrong data."""

    code = "A600"


class DeadlockError(ScheduleError):
    """Each process of `cycle` waits for the next, and the last for the first."""

    def __init__(self, message: str, cycle: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.cycle = tuple(cycle)


class Message(NamedTuple):
    """One end of a message. The n-th send to a peer meets that peer's n-th receive: there are no tags."""

    peer: int
    nbytes: int


class ScriptStep(NamedTuple):
    round: int
    sends: list[Message]
    receives: list[Message]
    waits: bool = False  # it is packed only once the step before has been unpacked


Script = Sequence[ScriptStep]


class Pairing(NamedTuple):
    """The two processes of a message, and the number of the step in which each has it."""

    sender: int
    receiver: int
    send_step: int
    receive_step: int


def pair_up(scripts: Mapping[int, Script], depth: int) -> None:
    """Raises `ScheduleError` unless the schedule is sound."""
    links: dict[tuple[int, int], tuple[list[tuple[int, Message]], ...]] = defaultdict(lambda: ([], []))
    for process, script in scripts.items():
        for number, step in enumerate(script):
            for message in step.sends:
                links[process, message.peer][0].append((number, message))
            for message in step.receives:
                links[message.peer, process][1].append((number, message))
    pairings = []
    for (sender, receiver), (sends, receives) in links.items():
        if len(sends) != len(receives):
            raise ScheduleError(
                f"the schedule would hang: process {sender} posts {len(sends)} sends to process {receiver}, "
                f"which posts {len(receives)} receives from it"
            )
        for (sent_in, send), (received_in, receive) in zip(sends, receives, strict=True):
            if send.nbytes != receive.nbytes:
                raise ScheduleError(
                    f"process {sender} sends {send.nbytes} bytes in its step {sent_in}, "
                    f"but process {receiver} expects {receive.nbytes} in its step {received_in}"
                )
            pairings.append(Pairing(sender, receiver, sent_in, received_in))
    if disorder := _disorder(scripts, pairings):
        _find_deadlock(scripts, pairings, depth)
        raise ScheduleError(disorder)


def _disorder(scripts: Mapping[int, Script], pairings: Sequence[Pairing]) -> str:
    """What breaks the order of rounds, if anything. In order, the earliest unfinished round can always finish."""
    for process, script in scripts.items():
        for before, after in pairwise(script):
            if before.round >= after.round:
                return f"process {process} has round {after.round} after round {before.round}"
    for sender, receiver, sent_in, received_in in pairings:
        sent, received = scripts[sender][sent_in].round, scripts[receiver][received_in].round
        if sent != received:
            return f"process {sender} sends in round {sent} what process {receiver} receives in round {received}"
    return ""


def _find_deadlock(scripts: Mapping[int, Script], pairings: Sequence[Pairing], depth: int) -> None:
    """Lets every process go as far as it can, on a transport that buffers nothing."""
    # By process and step: the peer, the step of its own that it must have reached to post its end, and our verb.
    needs: dict[tuple[int, int], list[tuple[int, int, str]]] = defaultdict(list)
    for sender, receiver, sent_in, received_in in pairings:
        ahead = 0 if scripts[sender][sent_in].waits else depth - 1
        needs[sender, sent_in].append((receiver, received_in - depth + 1, "send to"))
        needs[receiver, received_in].append((sender, sent_in - ahead, "receive from"))

    at = dict.fromkeys(scripts, 0)

    def unmet(process: int) -> tuple[int, int, str] | None:
        return next((need for need in needs[process, at[process]] if at[need[0]] < need[1]), None)

    while free := [process for process in scripts if at[process] < len(scripts[process]) and not unmet(process)]:
        at.update({process: at[process] + 1 for process in free})
    blocked = {process: need for process in scripts if (need := unmet(process))}
    if not blocked:
        return
    path = [min(blocked)]
    while (awaited := blocked[path[-1]][0]) not in path:
        path.append(awaited)
    cycle = path[path.index(awaited) :]
    waits = (f"process {p} waits in its step {at[p]} to {blocked[p][2]} process {blocked[p][0]}" for p in cycle)
    raise DeadlockError(f"the schedule would hang: {'; '.join(waits)}", cycle)
