"""Plays every process of a program in this one."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping

import numpy as np
import torch

from affinec.errors import LimitError, TransferError
from affinec.geometry.columns import Ints
from affinec.runtime import devices
from affinec.runtime.bind.binding import Binding, Holdings
from affinec.runtime.bind.buffers import Side, torch_dtype
from affinec.runtime.stages.scales import ScalePrograms, ScaleStage, largest_peaks
from affinec.schedule.expand.process import RECEIVE, SEND
from affinec.schedule.expand.steps import Steps, lay_out_arena, steps_of
from affinec.schedule.program import ProgramIR

ByRank = Mapping[int, Mapping[str, torch.Tensor]]


def check_program(program: object) -> None:
    if not isinstance(program, ProgramIR):
        raise TransferError(f"expected a Program, not {type(program).__name__}", help="see affinec.compile")


def _sides(program: ProgramIR, name: str, given: ByRank) -> dict[int, Side]:
    if not isinstance(given, Mapping):
        raise TransferError(f"the {name}s must map ranks to their buffers, not be a {type(given).__name__}")
    process_of = getattr(program.endpoints, name)
    for rank in given:
        if rank not in process_of:
            raise TransferError(f"the {name}s name rank {rank!r}, but the {name} has ranks 0 to {len(process_of) - 1}")
    by_process = {process: given.get(rank) for rank, process in process_of.items()}
    return {
        process: Side(program, process, name, by_process.get(process))
        for process in program.transfer_schedule.processes
    }


def _one_device(sides: list[Side]) -> str:
    names = sorted({side.device for side in sides if side.device})
    if len(names) > 1:
        raise TransferError(f"run_local needs all buffers on one device, not on {' and '.join(names)}")
    return names[0] if names else devices.HOST


class LocalTransfer:
    """A sender packs straight into its receiver's arena, and the rounds are played in order."""

    def __init__(self, program: ProgramIR, sources: ByRank, targets: ByRank | None = None) -> None:
        check_program(program)
        source = _sides(program, "source", sources)
        self.device = devices.open_device(
            _one_device(list(source.values())), min(torch.get_num_threads(), devices.MOST_THREADS)
        )
        self.targets = self._allocate(program) if targets is None else targets
        target = _sides(program, "target", self.targets)
        _one_device([*source.values(), *target.values()])

        processes = program.transfer_schedule.processes
        schedules, scales = {process: program.schedule(process) for process in processes}, ScalePrograms.of(program)
        self._stages = {p: ScaleStage(program, scales, mine) for p, mine in schedules.items()} if scales else {}
        schedules |= {process: stage.mine for process, stage in self._stages.items()}
        self._holdings = {p: Holdings(program, schedules[p], source[p], target[p]) for p in processes}
        engines = {process: stage.open(self.device) for process, stage in self._stages.items()}
        self._small: list[LocalTransfer | None] = self._small_transfers(scales, sources) if scales else []
        steps = {process: steps_of(holdings.mine) for process, holdings in self._holdings.items()}
        self._arenas: list[torch.Tensor] = []
        addresses = {process: self._make_arena(process, steps[process]) for process in processes}

        self._bindings = []
        rounds: dict[int, list[tuple[Binding, int]]] = {}
        for process, holdings in self._holdings.items():
            own, address = steps[process], addresses[process]
            for peer in holdings.mine.peers(SEND).tolist():
                inbound = (steps[peer].direction == RECEIVE) & (steps[peer].peer == process)
                address[(own.direction == SEND) & (own.peer == peer)] = addresses[peer][inbound]
            staged = np.ones(len(address), dtype=bool)
            device = self.device
            if process in self._stages:
                self._stages[process].bind(holdings.memory)
                device = copy.copy(device)
                device.engine = engines[process]
            self._bindings.append(Binding(holdings, own, (device, device), staged, address, 0))
            for step, number in enumerate(own.rounds.tolist()):
                rounds.setdefault(number, []).append((self._bindings[-1], step))
        self._rounds = [rounds[number] for number in sorted(rounds)]

    def _small_transfers(self, scales: ScalePrograms, sources: ByRank) -> list[LocalTransfer | None]:
        """Those that fetch scales and that share maxima."""

        def by_rank(program: ProgramIR, buffers: Callable[[ScaleStage], dict[str, torch.Tensor]]) -> ByRank:
            return {rank: buffers(self._stages[process]) for rank, process in program.endpoints.source.items()}

        fetch, share = scales.fetch, scales.share
        return [
            LocalTransfer(fetch, sources, by_rank(fetch, ScaleStage.fetched)) if fetch else None,
            LocalTransfer(share, by_rank(share, ScaleStage.maxima), by_rank(share, ScaleStage.inboxes))
            if share
            else None,
        ]

    def _make_scales(self) -> None:
        fetch, share = self._small
        if fetch:
            fetch.run()
        for stage in self._stages.values():
            stage.find_maxima()
        self.device.synchronize()
        if share:
            share.run()
        peaks = largest_peaks([stage.peaks() for stage in self._stages.values()])
        for stage in self._stages.values():
            stage.make_scales(peaks)

    def _make_arena(self, process: int, steps: Steps) -> Ints:
        """Returns, by message, the address of each that the process receives."""
        offset, size = lay_out_arena(self._holdings[process].mine, steps, steps.direction == RECEIVE, reserved=False)
        self._arenas.append(self.device.allocate(size, on_host=False))
        return offset + self._arenas[-1].data_ptr()

    def _allocate(self, program: ProgramIR) -> dict[int, dict[str, torch.Tensor]]:
        targets: dict[int, dict[str, torch.Tensor]] = {}
        for rank in sorted(program.endpoints.target):
            for _, buffer, variant in program.target.held_by(rank):
                shape, dtype = buffer.shapes[variant], torch_dtype(buffer)
                try:
                    targets.setdefault(rank, {})[buffer.name] = torch.empty(shape, dtype=dtype, device=self.device.name)
                except RuntimeError:
                    raise LimitError(f"no memory for target buffer `{buffer.name}` of shape {list(shape)}") from None
        return targets

    def run(self) -> None:
        with self.device.using(self.device.current_stream()):
            if self._stages:
                self._make_scales()
            for parts in self._rounds:
                for binding, step in parts:
                    binding.pack.run(step)
                for binding, step in parts:
                    binding.unpack.run(step)
            for binding in self._bindings:
                for steps in (binding.local, *binding.last):
                    for step in range(steps.count):
                        steps.run(step)
            self.device.synchronize()


def run_local(program: ProgramIR, sources: ByRank) -> dict[int, dict[str, torch.Tensor]]:
    """Runs every rank in this process: `{rank: {buffer name: tensor}}` in and out, all on one device."""
    transfer = LocalTransfer(program, sources)
    transfer.run()
    return {rank: dict(buffers) for rank, buffers in transfer.targets.items()}
