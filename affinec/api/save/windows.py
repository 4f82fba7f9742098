"""Cuts an output's files into windows: the bytes that one process fills in memory, and writes, in one round.

A file is written from one host, because network file systems do not promise to merge the writes of several. A host's
files lie end to end, each from the start of a page. In each round its processes take the next window each.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from affinec.checkpoint.execute.system import PAGE
from affinec.checkpoint.execute.writer import dealt
from affinec.formats.base import Output, OutputFile
from affinec.geometry.blocks import Blocks, cut, limit_axes, merge_axes, sort_axes
from affinec.geometry.columns import bounds_of, ceildiv, ints
from affinec.ir.layout import LOCAL, Buffer, LayoutIR, Pieces, Spread
from affinec.lower.gather import elements_below, reach


class FileRange(NamedTuple):
    file: OutputFile
    start: int
    stop: int
    at: int  # where it starts in the window


class Round(NamedTuple):
    target: LayoutIR  # a rank for each process, and a flat buffer for each shard that its window has a part of
    ranges: list[FileRange]  # of this process's window
    places: dict[str, int]  # where each of this process's buffers starts in its window


class OutputWindows:
    def __init__(self, output: Output, hosts: Sequence[str], most_bytes: int) -> None:
        """`hosts` has that of each process."""
        self._layout, self._hosts = output.layout, hosts
        self._files: dict[str, list[OutputFile]] = {host: [] for host in hosts}
        for number, process in dealt(output.files, len(hosts)).items():
            self._files[hosts[process]].append(output.files[number])
        self._starts = {h: bounds_of([ceildiv(f.size, PAGE) * PAGE for f in fs]) for h, fs in self._files.items()}
        shares = {host: ceildiv(int(starts[-1]) // PAGE, hosts.count(host)) for host, starts in self._starts.items()}
        self.rounds = ceildiv(max(shares.values()), max(most_bytes // PAGE, 1))
        self.widths = {host: ceildiv(pages, self.rounds) * PAGE for host, pages in shares.items()}
        self._spreads = [Spread(ints([process]), ints([0])) for process in range(len(hosts))]
        # Like shards share these, and are then checked and planned once.
        self._between, self._flat = cache(_between), cache(lambda size: ((size,),))

    def round(self, number: int, process: int) -> Round:
        ranges = [list(self._ranges(number, each)) for each in range(len(self._hosts))]
        placed = [[pair for span in spans for pair in self._buffers(span, each)] for each, spans in enumerate(ranges)]
        buffers = tuple(buffer for pairs in placed for buffer, _ in pairs)
        mesh, processes = (("process", len(ranges)),), tuple(range(len(ranges)))
        target = replace(self._layout, mesh=mesh, processes=processes, buffers=buffers, drops=("*",))
        return Round(target, ranges[process], {buffer.name: at for buffer, at in placed[process]})

    def _ranges(self, number: int, process: int) -> Iterator[FileRange]:
        host = self._hosts[process]
        starts, width = self._starts[host], self.widths[host]
        low = (number * self._hosts.count(host) + self._hosts[:process].count(host)) * width
        for index in range(starts.searchsorted(low, "right") - 1, starts[:-1].searchsorted(low + width)):
            file, origin = self._files[host][index], int(starts[index]) - low
            yield FileRange(file, max(-origin, 0), min(width - origin, file.size), max(origin, 0))

    def _buffers(self, span: FileRange, process: int) -> Iterator[tuple[Buffer, int]]:
        """The part of each shard that lies in a range, with its place in the window."""
        file = span.file
        rows = slice(max(file.offsets.searchsorted(span.start, "right") - 1, 0), file.offsets.searchsorted(span.stop))
        for index, offset in zip(file.buffers[rows].tolist(), file.offsets[rows].tolist(), strict=True):
            buffer = self._layout.buffers[index]
            variant = buffer.spread.variant_of(file.rank)
            assert buffer.dtype is not None and variant is not None
            start = max(span.start - offset, 0) // buffer.dtype.size
            stop = min((span.stop - offset) // buffer.dtype.size, math.prod(buffer.shapes[variant]))
            if start < stop:
                name, spread = f"{buffer.name} of rank {file.rank}", self._spreads[process]
                part = self._part_of(buffer, variant, start, stop)._replace(name=name, spread=spread)
                yield part, span.at + offset + start * buffer.dtype.size - span.start

    def _part_of(self, buffer: Buffer, variant: int, start: int, stop: int) -> Buffer:
        """The elements from `start` to `stop` of one variant."""
        parts = []
        for part in buffer.parts:
            if pieces := self._between(part.pieces, variant, max(start - part.base, 0), stop - part.base):
                parts.append(part._replace(pieces=pieces, base=max(part.base - start, 0)))
        padding = buffer.padding and self._between(buffer.padding, variant, start, stop)
        return buffer._replace(shapes=self._flat(stop - start), parts=tuple(parts), padding=padding)


def _between(pieces: Pieces, variant: int, start: int, stop: int) -> Pieces | None:
    """What a variant has at the local addresses from `start` to `stop`, which then count from `start`."""
    blocks = pieces.of(variant)
    if not len(blocks := blocks[(blocks.offset[:, LOCAL] < stop) & (blocks.last(LOCAL) >= start)]):
        return None
    if blocks.offset[:, LOCAL].min() < start or blocks.last(LOCAL).max() >= stop:
        blocks = _rising(blocks)
        blocks = cut(blocks, *(elements_below(blocks, LOCAL, np.full(len(blocks), at)) for at in (start, stop)))[2]
    moved = Blocks(blocks.shape, blocks.offset - ints([0, start]), blocks.strides)
    return Pieces(np.zeros(len(moved), np.int64), moved) if len(moved) else None


def _rising(blocks: Blocks) -> Blocks:
    """The same elements, as blocks whose local addresses rise from each element to the next."""
    blocks = merge_axes(sort_axes(blocks, LOCAL))
    shape, strides = blocks.shape, blocks.strides[:, LOCAL]
    rises = ((shape == 1) | (strides >= reach(shape, strides, np.ones(len(shape), np.int64))[:, 1:])).all()
    return blocks if rises else _rising(limit_axes(blocks, blocks.axes - 1)[1])
