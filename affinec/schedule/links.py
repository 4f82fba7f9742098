"""Sizes each link's messages and gives it its rounds, so that no process ever stages more than its budget."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from affinec.errors import LimitError
from affinec.geometry.columns import Bools, Ints, ceildiv, changes, dense_ranks, distinct, ints, sum_by
from affinec.ir.budget import StagingBudget
from affinec.ir.schedule import FlowTable, Links, ProcessPairs, Routes

MAX_ROUNDS = 1 << 31

REST_CYCLE = 4
"""Links between nodes may rest in one of this many rounds, for larger messages. With more rest their ports idle."""

_ALIGNED_FROM = 1024  # slots of this size or more are multiples of 16 bytes; smaller ones waste no byte
_GOOD_MESSAGE = 1 << 20  # rather than send less to every peer at once, a process alternates between peers
_LEAST_PEERS = 32  # that a round has room for; a budget that cannot give each one element allows one peer a round
_GOLDEN_RATIO = 0.618


def padded(nbytes: Any) -> Any:
    """The staging that a message takes."""
    return np.where(nbytes < _ALIGNED_FROM, nbytes, ceildiv(nbytes, 16) * 16)


def fitted(room: Any, unit: int = 1) -> Any:
    """The largest multiple of `unit` that still fits in `room` when padded."""
    aligned = int(np.lcm(unit, 16))
    plain = np.minimum(room, _ALIGNED_FROM - 1) // unit * unit
    return np.maximum(plain, room // aligned * aligned)


@dataclass(frozen=True, eq=False)
class Traffic(ProcessPairs):
    """A link carries `nbytes` in each wave from `start` to `stop`. By rising sender, receiver and wave."""

    start: Ints
    stop: Ints
    nbytes: Ints


def traffic_of(routes: Routes, table: FlowTable) -> Traffic:
    """The bytes on every link in every wave, without listing the slices."""
    remote = np.flatnonzero(~routes.is_local)
    width, slices = table.wire_widths(routes)[remote], routes.slices[remote]
    # The routes of a link that have the same waves are summed: the bytes of a full slice, and of the last one.
    group, examples = distinct(routes.sender[remote], routes.receiver[remote], routes.wave[remote], slices)
    full = sum_by(group, routes.slice_size[remote] * width, len(examples))
    last = sum_by(group, ((routes.elements - 1) % routes.slice_size + 1)[remote] * width, len(examples))
    sender, receiver, start = (column[remote[examples]] for column in (routes.sender, routes.receiver, routes.wave))
    stop = start + slices[examples]
    if (slices == 1).all():
        return Traffic(sender, receiver, start, stop, last)

    # A link's bytes change where a group starts, where it has its last slice and where it stops. Add up the changes.
    sender, receiver, when = np.tile(sender, 3), np.tile(receiver, 3), np.concatenate([start, stop - 1, stop])
    event, examples = distinct(sender, receiver, when)
    level = np.cumsum(sum_by(event, np.concatenate([full, last - full, -last]), len(examples)))
    when = when[examples]
    return Traffic(sender[examples], receiver[examples], when, np.roll(when, -1), level)[level > 0]


@dataclass(frozen=True, eq=False)
class _LinkTotals(ProcessPairs):
    peak: Ints  # bytes in the fullest wave
    once: Bools  # whether it is used in one wave only

    def load(self, values: Ints) -> Ints:
        """The sum over each process's links, in both directions."""
        size = int(max(self.sender.max(initial=0), self.receiver.max(initial=0))) + 1
        return sum_by(self.sender, values, size) + sum_by(self.receiver, values, size)


def _link_totals(traffic: Traffic) -> _LinkTotals:
    first = np.flatnonzero(changes(traffic.sender, traffic.receiver))
    peak, waves = np.maximum.reduceat(traffic.nbytes, first), np.add.reduceat(traffic.stop - traffic.start, first)
    return _LinkTotals(traffic.sender[first], traffic.receiver[first], peak, waves == 1)


def whole_messages(traffic: Traffic) -> Links:
    """Links that send all of a wave as one message."""
    pairs = _link_totals(traffic)
    zeros = np.zeros_like(pairs.peak)
    return Links(pairs.sender, pairs.receiver, pairs.peak, zeros + 1, zeros + 1, zeros, zeros)


def assign_rounds(traffic: Traffic, budget: StagingBudget, unit: int, per_node: int) -> tuple[Links, int, int]:
    """The links, the rounds of a wave, and how many may be in flight. No message may split `unit` bytes."""
    pairs = _link_totals(traffic)
    depth = 2 if budget.bytes_per_peer >= 2 * unit and budget.total_bytes >= 4 * unit else 1
    most = fitted(budget.bytes_per_peer // depth, unit)
    # A link's shift is how far its receiver is from its sender. No process has two sends, or two receives, with the
    # same one, so rounds that are chosen by shift load all processes alike.
    senders, receivers = dense_ranks(pairs.sender), dense_ranks(pairs.receiver)
    shift = (receivers - senders) % (max(senders.max(initial=0), receivers.max(initial=0)) + 1)
    period, first_round, lockstep = np.ones_like(shift), np.zeros_like(shift), np.zeros(len(shift), bool)

    # A link with one message in all has no second in flight, so it may use the whole budget for a peer.
    single = pairs.once & (padded(pairs.peak) <= budget.bytes_per_peer)
    size = np.where(single, pairs.peak, np.minimum(pairs.peak, most))
    if pairs.load(padded(size) * np.where(single, 1, depth)).max() > budget.total_bytes:
        room = int(fitted(budget.total_bytes // depth, unit))
        size = np.minimum(pairs.peak, min(most, room))
        if room >= _LEAST_PEERS * unit:
            size, period, first_round = _share(pairs, size, shift, room, unit)
        else:
            # Each process has one message a round. Links share a round if their two ends' numbers have the same sum
            # and both send upward or both downward. Then they have no process in common.
            total = (pairs.sender + pairs.receiver) % len(pairs.load(shift))
            first_round, rounds_used = distinct(total, pairs.sender < pairs.receiver)
            period = np.full_like(first_round, len(rounds_used))
    else:
        size, lockstep = _in_lockstep(pairs, size, single, unit, per_node)

    messages = ceildiv(pairs.peak, size)
    cycle = int(period.max(initial=1))
    rounds = float((messages * period.astype(np.float64)).max(initial=1))
    if rounds * traffic.stop.max(initial=1) > MAX_ROUNDS:
        raise LimitError(
            f"the transfer would take {rounds * traffic.stop.max():.3g} rounds, past the limit of {MAX_ROUNDS:,}",
            help="give it a larger staging budget",
        )
    per_wave = ceildiv(int(rounds), cycle) * cycle
    stagger = np.where(lockstep, 0, _scattered(shift // period, per_wave // period))
    return Links(pairs.sender, pairs.receiver, size, messages, period, first_round, stagger), per_wave, depth


def _in_lockstep(pairs: _LinkTotals, size: Ints, single: Bools, unit: int, per_node: int) -> tuple[Ints, Bools]:
    """Has the busy links between nodes all send in the same rounds, since one peer node alone may not fill a port.

    Returns the sizes that give those equally many messages, and which links they are.
    """
    far, messages = pairs.crosses_nodes(per_node) == 1, ceildiv(pairs.peak, size)
    rounds = messages.max(initial=1)
    busy_rounds = max(messages[far].max(initial=1), rounds - rounds // REST_CYCLE)
    even = ceildiv(pairs.peak, busy_rounds * 16 * unit) * 16 * unit
    # A single message that is cut has two parts in flight, which must fit in the staging that it was given.
    lockstep = far & (even >= _GOOD_MESSAGE // 2) & (~single | (2 * even <= size))
    return np.where(lockstep, np.minimum(size, even), size), lockstep


def most_peers(budget: StagingBudget) -> int:
    """The most links of a process that can all have a good message in every round."""
    return max(_LEAST_PEERS // 2, budget.total_bytes // (4 * _GOOD_MESSAGE))


def _scattered(numbers: Ints, length: Ints) -> Ints:
    """Places below `length`. Any `length` numbers in a row take each place once, and fewer lie far apart.

    Neighbouring shifts are peers on one node, which share their channels on NCCL. So links that have a message only now
    and then are spread over all rounds, and each round has peers on many nodes. Steps of the golden ratio do that.
    """
    step = np.maximum(1, (length * _GOLDEN_RATIO).astype(np.int64))
    while (repeats_early := np.gcd(step, length) > 1).any():
        step += repeats_early
    return numbers * step % length


def _share(pairs: _LinkTotals, wanted: Ints, shift: Ints, room: int, unit: int) -> tuple[Ints, Ints, Ints]:
    """Shares `room`, the staging of one round, among each process's links. Returns sizes, periods, first rounds.

    The few heaviest links run in every round and the others alternate, with the shortest period that leaves each a
    good message. What room is left goes to links in proportion to their bytes, so that all finish together.
    """
    least = padded(np.minimum(wanted, fitted(max(unit, min(_GOOD_MESSAGE, room // _LEAST_PEERS)), unit)))
    load = pairs.load(pairs.peak)
    heavy = pairs.peak > load.max() // 8  # so a process has fewer than 8 of them

    def fullest(values: np.ndarray, cycle: int) -> np.ndarray:
        """For each process, the sum over the links of its fullest round."""
        total = np.zeros((len(load), cycle + 1))
        for end in (pairs.sender, pairs.receiver):
            cell = end * (cycle + 1) + np.where(heavy, cycle, shift % cycle)
            total += np.bincount(cell, values, total.size).reshape(total.shape)
        return total[:, :-1].max(axis=1) + total[:, -1]

    # The least messages get half of the room, which leaves the other half to be shared out by bytes.
    cycle = max(1, int(pairs.load(least * ~heavy).max()) // (room // 2))
    while fullest(least, cycle).max() > room // 2:
        cycle += ceildiv(cycle, 4)
    period = np.where(heavy, 1, cycle)
    weight = pairs.peak * period.astype(np.float64)
    spare = (room - fullest(least, cycle)) / np.maximum(fullest(weight, cycle), 1) * (1 - 1e-9)
    allowed = least + ints(weight * np.minimum(spare[pairs.sender], spare[pairs.receiver]))
    return np.where(allowed >= padded(wanted), wanted, fitted(allowed, unit)), period, shift % period
