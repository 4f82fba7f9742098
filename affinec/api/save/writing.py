"""Fills an output's windows from live tensors, by a transfer for each round, and writes them."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from affinec.api.program import Program, compile
from affinec.api.save.windows import FileRange, OutputWindows, Round
from affinec.checkpoint.decide.layouts import whole_layout
from affinec.checkpoint.execute.destination import Destination
from affinec.checkpoint.execute.scales import spoilt_block
from affinec.checkpoint.execute.system import PAGE, page_aligned
from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.cluster.host import host_identity
from affinec.cluster.threads import in_thread
from affinec.formats.base import Output, OutputFile, OutputOptions
from affinec.formats.safetensors import SafetensorsOutput
from affinec.ir.budget import StagingBudget
from affinec.ir.layout import LayoutIR, Spec
from affinec.layouts.dtensor.live_state import LiveState
from affinec.lower.spaces import Bytes
from affinec.quant.scheme import Component
from affinec.runtime.bind.buffers import torch_dtype
from affinec.runtime.stats import TransferStats
from affinec.runtime.transfer import Transfer


class LiveWriter:
    """All processes make one, and call its methods, together."""

    def __init__(
        self, control: Control, group: dist.ProcessGroup | None, values: Mapping[str, Any], memory: int
    ) -> None:
        self._control, self._group, self._values = control, group, values
        hosts, memories = zip(*control.reduce([host_identity(), memory], list), strict=True)
        # Each round costs a transfer's set-up, so the two windows get most of the memory. Tables take the rest.
        self._hosts, self._window = hosts, min(memories) // 3
        self._budget = StagingBudget(total_bytes=max(min(memories) // 6, PAGE))

    def unequal(self, source: LayoutIR, twins: Mapping[str, str]) -> set[str]:
        """The keys of `twins` whose values are not those of their twins."""
        target = whole_layout(source.tensors[name] for name in dict.fromkeys([*twins, *twins.values()]))
        sums = Counter[str]()
        for _, _, stats in self._filled(source, SafetensorsOutput(target, OutputOptions()), verify=True):
            sums.update({name: int(text, 16) for name, text in stats.checksums.items()})
        return {name for name, twin in twins.items() if (sums[name] - sums[twin]) % 2**64}

    def write(self, source: LayoutIR, output: Output, destination: Destination) -> None:
        """One window goes to the disk while the next is filled."""
        ends: list[tuple[OutputFile, bytes]] = []
        written: Future[None] = Future()
        written.set_result(None)
        try:
            for ranges, window, _ in self._filled(source, output):
                with all_or_none(self._control):
                    written.result()
                    written = in_thread(partial(_write, ranges, window, destination, ends), "save")
            with all_or_none(self._control):
                written.result()
        finally:
            wait([written])
        # These go through the page cache, and so must wait until no process writes past it.
        with all_or_none(self._control):
            for file, end in ends:
                with destination.create(file.name, file.size, shared=True) as writer:
                    for offset, data in [(file.size - len(end), end), *output.seal(file).items()]:
                        writer.write(offset, memoryview(data))
                    writer.flush()

    def _filled(
        self, source: LayoutIR, output: Output, verify: bool = False
    ) -> Iterator[tuple[list[FileRange], Bytes, TransferStats]]:
        """This process's window of each round. It stays as it is until the round after the next begins."""
        control, windows = self._control, OutputWindows(output, self._hosts, self._window)
        width = windows.widths[self._hosts[control.process]]
        memories = page_aligned(width), page_aligned(width)
        for number in range(windows.rounds):
            with all_or_none(control):
                round, window = windows.round(number, control.process), memories[number % 2]
                program = self._compile(source, round.target)
                held = self._values.keys() & {buffer.name for buffer in program.source.buffers}
                sides = _side("source", {key: self._values[key] for key in held}), self._views(round, window)
            with (
                control.busy(),
                Transfer(program, *sides, self._group, timeout=control.timeout, refuses_overflow=True) as transfer,
            ):
                stats = transfer.run(verify)
            if round.target.is_quantized:
                with all_or_none(control):
                    _refuse_spoilt_blocks(round.target, control.process, sides[1])
            yield round.ranges, window, stats

    def _compile(self, source: LayoutIR, target: LayoutIR) -> Program:
        """With only the tensors of the round, so that all rounds together cost about as much as one whole program."""
        wanted = {name for tensor in target.held_tensors().values() for name in tensor.made_from}
        buffers = tuple(b for b in source.buffers if any(source.tensors[p.tensor].base in wanted for p in b.parts))
        wanted |= {source.tensors[part.tensor].base for buffer in buffers for part in buffer.parts}
        source, target = (
            replace(each, tensors={name: tensor for name, tensor in each.tensors.items() if tensor.base in wanted})
            for each in (replace(source, buffers=buffers), target)
        )
        program = compile(Spec(source, target, {}), budget=self._budget)
        _ = program.digest  # a transfer needs it before it can send heartbeats
        return program

    def _views(self, round: Round, window: Bytes) -> LiveState:
        """The buffers of this process in its window. What lies between them is zeroed."""
        views, end = {}, 0
        for _, buffer, _ in round.target.held_by(self._control.process):
            start, dtype = round.places[buffer.name], torch_dtype(buffer)
            window[end:start], end = 0, start + math.prod(buffer.shapes[0]) * dtype.itemsize
            views[buffer.name] = torch.from_numpy(window[start:end]).view(dtype)
        window[end:] = 0
        return _side("target", views)


def _refuse_spoilt_blocks(target: LayoutIR, process: int, values: Mapping[str, Any]) -> None:
    """A block with a NaN or an infinity has such a scale. As an exponent in a byte, that is 255."""
    for _, buffer, _ in target.held_by(process):
        derived = target.tensors[buffer.parts[0].tensor].derived if buffer.parts else None
        if derived and derived.component == Component.SCALES:
            scales = values[buffer.name]
            if not (scales != 255 if scales.dtype == torch.uint8 else scales.float().isfinite()).all():
                raise spoilt_block(derived)


def _side(name: str, values: Mapping[str, Any]) -> LiveState:
    live = LiveState(values, name, unwrap=False, follows_owners=False)
    live.read()
    return live


def _write(
    ranges: list[FileRange], window: Bytes, destination: Destination, ends: list[tuple[OutputFile, bytes]]
) -> None:
    """Writes the whole pages. A file that ends in the window joins `ends`, with what is left of it."""
    for file, start, stop, at in ranges:
        data = window[at : at + stop - start]
        whole = len(data) - len(data) % PAGE
        with destination.create(file.name, file.size, shared=True) as writer:
            writer.reserve(whole)
            writer.stream(start, data[:whole].data)
        if stop == file.size:
            ends.append((file, data[whole:].tobytes()))
