"""Decides what to do about buffers that share memory.

Two buffers may share memory only where it stands for the same elements of the same tensor in both. Then one of them
lies wholly in the other, as with tied weights, an all-gather in place or an all-reduce in place.
"""

from collections.abc import Iterator, Mapping
from itertools import chain, product
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from affinec.engines.table import READ, WRITE
from affinec.errors import TransferError
from affinec.geometry.columns import Bools, Ints, distinct, ints, rows_of, sum_by
from affinec.ir.layout import LOGICAL
from affinec.lower.assignments import BlockLowering
from affinec.runtime.bind.buffers import Memory, byte_range
from affinec.schedule.expand.members import Members, Series, paired
from affinec.schedule.program import ProgramIR

_EFFORT: Any = 100_000


class Aliases(NamedTuple):
    """Members, by their numbers."""

    filled: Ints  # the targets that are the same memory as a source, or an earlier target, that stores them alike
    overwriting: Ints  # the targets that are the same memory as a source that stores them otherwise
    overwritten: Ints  # that source, for each
    in_place: bool  # whether any source shares memory with a target


def _outline(tensor: torch.Tensor) -> np.ndarray:
    """An array with the tensor's addresses, which is never read."""
    size = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{size}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * size for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _shares(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.device != b.device:
        return False
    try:
        return (a.is_contiguous() and b.is_contiguous()) or np.shares_memory(_outline(a), _outline(b), max_work=_EFFORT)
    except np.exceptions.TooHardError:
        return True


def _ranges_that_meet(tensors: Mapping[int, torch.Tensor]) -> Iterator[tuple[int, int, int]]:
    """The start, the stop and the number of each buffer whose range of bytes meets another's, in rising order."""
    start, stop = np.fromiter(chain.from_iterable(map(byte_range, tensors.values())), np.int64).reshape(-1, 2).T
    numbers = ints(list(tensors))
    order = np.lexsort((numbers, stop, start))
    begins_inside = start[order[1:]] < np.maximum.accumulate(stop[order[:-1]])
    # A range that meets only later ones also meets the very next, as the starts rise.
    meets = order[np.union1d(*(np.flatnonzero(begins_inside) + shift for shift in (0, 1)))]
    return rows_of(start[meets], stop[meets], numbers[meets])


def overlapping(tensors: Mapping[int, torch.Tensor], first_target: int = 0) -> Iterator[tuple[int, int]]:
    """The pairs of numbered buffers that share a byte, the second being a target."""
    open_ranges: list[tuple[int, int]] = []
    for start, stop, number in _ranges_that_meet(tensors):
        open_ranges = [(end, other) for end, other in open_ranges if end > start]
        for _, other in open_ranges:
            if max(number, other) >= first_target and _shares(tensors[number], tensors[other]):
                yield min(number, other), max(number, other)
        open_ranges.append((stop, number))


def _same_elements(pairs: Ints, members: Members) -> tuple[Ints, Ints, Ints]:
    """For pairs of buffers, the members of both that are the same block of one tensor: the pair's row, and the two."""
    logical = members.blocks.only(LOGICAL)
    block, _ = distinct(members.tensor, *logical.offset.T, *logical.shape.T, *logical.strides[:, 0].T)
    found: dict[int, dict[int, list[int]]] = {buffer: {} for buffer in pairs.reshape(-1).tolist()}
    for member, (buffer, key) in enumerate(zip(members.buffer.tolist(), block.tolist(), strict=True)):
        found[buffer].setdefault(key, []).append(member)
    rows = [
        (row, one, other)
        for row, (first, second) in enumerate(pairs.tolist())
        for key in found[first].keys() & found[second].keys()
        for one, other in product(found[first][key], found[second][key])
    ]
    row, one, other = ints(rows).reshape(-1, 3).T
    return row, one, other


def _same_addresses(one: Ints, other: Ints, members: Members, lowering: BlockLowering) -> Bools:
    # Lowered together, the two are cut alike, whatever the strides of their tensors.
    ends = [members.buffer[one], members.buffer[other]]
    copies = lowering.assign(paired(members[one], members[other]), ends, members.storage[one], members.storage[other])
    shape, offset, strides = copies.blocks.shape, copies.blocks.offset, copies.blocks.strides
    differs = (offset[:, READ] != offset[:, WRITE]) | ((strides[:, READ] != strides[:, WRITE]) & (shape > 1)).any(
        axis=1
    )
    return np.bincount(copies.key[differs], minlength=len(one)) == 0


def _lies_within(first: int, second: int, shared: int, memory: Memory, padding: dict[int, int]) -> bool:
    """Whether one buffer lies wholly in the other, given how many elements both have at the same addresses."""
    a, b = memory.tensors[first], memory.tensors[second]
    # A source's padding is never read, so anything may lie on it. A target's is zeroed, so only padding may.
    form_a, form_b = ((each.data_ptr(), each.shape, each.stride()) for each in (a, b))
    harmless = first < memory.first_target or (form_a, padding[first]) == (form_b, padding[second])
    return shared == b.numel() or shared + (padding[first] if harmless else 0) == a.numel()


def find_aliases(program: ProgramIR, series: Series, memory: Memory) -> Aliases:
    """Raises `TransferError` for an overlap that could give a wrong result."""
    pairs = ints(list(overlapping(memory.tensors, memory.first_target))).reshape(-1, 2)
    in_place = bool((pairs < memory.first_target).any())
    if not len(pairs):
        return Aliases(ints([]), ints([]), ints([]), in_place)
    numbers = series.members_in(pairs)
    members = series.members(numbers)
    held = memory.source.held + memory.target.held
    padding = {number: int(b.padding.of(variant).sizes.sum()) if b.padding else 0 for number, b, variant in held}
    # A source that several storages of the target need must outlast the first of them, so it is never overwritten.
    read_again = np.zeros(len(program.plan.tensors), dtype=bool)
    for batch in program.plan.batches:
        read_again[batch.tensors] = len(set(batch.template.storages[batch.template.sources :])) > 1

    row, one, other = _same_elements(pairs, members)
    same = _same_addresses(one, other, members, BlockLowering(program.transfer_schedule.storages, memory, memory))
    same &= np.array([memory.tensors[a].dtype == memory.tensors[b].dtype for a, b in pairs.tolist()])[row]
    alike = same & (members.storage[one] == members.storage[other])
    rescaled = same & ~alike & ~members.is_target[one] & ~read_again[members.tensor[one]]
    overwriting, first_match = np.unique(numbers[other[rescaled]], return_index=True)
    filled = np.unique(numbers[np.maximum(one, other)[alike]])
    aliases = Aliases(filled, overwriting, numbers[one[rescaled]][first_match], in_place)

    # A tensor that repeats its elements with a stride of 0 has several members at one address. They count once.
    matches = np.flatnonzero(alike | rescaled)
    matches = matches[distinct(row[matches], other[matches])[1]]
    shared = sum_by(row[matches], members.sizes[other[matches]], len(pairs))
    for (first, second), elements in zip(pairs.tolist(), shared.tolist(), strict=True):
        if not _lies_within(first, second, elements, memory, padding):
            side = "source" if first < memory.first_target else "target"
            raise TransferError(
                f"{side} buffer `{program.plan.buffers[first].name}` and target buffer "
                f"`{program.plan.buffers[second].name}` share memory but do not keep the same elements in it",
                help="give one of them memory of its own",
            )
    return aliases
