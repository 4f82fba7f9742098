"""Simulates a schedule that is written out process by process."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from affinec.analysis.machine import Machine, Played, Recorder, Simulation
from affinec.analysis.script import Message, Script, ScriptStep, pair_up
from affinec.geometry.columns import Bools, Floats, Ints, changes, ints, order_by, rows_of
from affinec.ir.schedule import Columns
from affinec.ir.topology import Topology
from affinec.schedule.expand.process import RECEIVE, SEND


@dataclass(frozen=True, eq=False)
class MessageEnds(Columns):
    """The sends and the receives of some processes. One process's are in order for each peer and direction."""

    process: Ints
    step: Ints
    round: Ints  # of that step, as is the next
    waits: Bools
    direction: Ints
    peer: Ints
    nbytes: Ints
    staging: Floats  # seconds to pack it, or to unpack it


def _scripts(ends: MessageEnds) -> Mapping[int, Script]:
    steps: dict[int, dict[int, ScriptStep]] = {}
    for process, step, number, waits, direction, peer, nbytes, _ in rows_of(*ends.columns().values()):
        own = steps.setdefault(process, {}).setdefault(step, ScriptStep(number, [], [], waits))
        (own.sends if direction == SEND else own.receives).append(Message(peer, nbytes))
    return {process: [own[step] for step in sorted(own)] for process, own in steps.items()}


def _paired(ends: MessageEnds, depth: int) -> tuple[MessageEnds, MessageEnds]:
    """Both ends of each message, by round, sender and receiver. Where they disagree, `pair_up` says how."""
    sends, receives = (ends[ends.direction == direction] for direction in (SEND, RECEIVE))
    sends = sends[order_by(sends.round, sends.process, sends.peer)]
    receives = receives[order_by(receives.round, receives.peer, receives.process)]
    sent, received = (
        (sends.round, sends.process, sends.peer, sends.nbytes),
        (receives.round, receives.peer, receives.process, receives.nbytes),
    )
    in_order = np.array_equal(order_by(ends.process, ends.step), order_by(ends.process, ends.round))
    if not in_order or not all(map(np.array_equal, sent, received)):
        pair_up(_scripts(ends), depth)
    return sends, receives


def simulate(
    ends: MessageEnds, processes: Ints, local: Floats, last: Floats, topology: Topology, depth: int
) -> Simulation:
    """Plays every process's steps in their order, with `depth` of them in flight. `local` and `last` are by process.

    Raises `ScheduleError` if the two ends of a message disagree, and `DeadlockError` for a cycle of waiting processes.
    """
    sends, receives = _paired(ends, depth)
    sender, receiver = np.searchsorted(processes, [sends.process, sends.peer])
    steps = np.zeros_like(processes)
    np.maximum.at(steps, np.searchsorted(processes, ends.process), ends.step + 1)
    recorder = Recorder(len(processes), sends.round[changes(sends.round)].tolist(), len(sends))
    machine = Machine(topology, ints(processes), depth, local, steps, recorder)
    machine.play(
        Played(
            sends.round, sender, receiver, sends.nbytes, sends.staging, receives.staging, sends.waits, receives.waits
        )
    )
    return machine.finish(last)
