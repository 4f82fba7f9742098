"""A run on generated data, as `affinec run` makes it."""

import os
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import affinec
from affinec.cluster.launch import launch, torchrun_rank
from affinec.errors import LimitError, TransferError
from affinec.ir.budget import rank_at
from affinec.ir.layout import LayoutIR
from affinec.runtime.bind.buffers import torch_dtype
from affinec.runtime.local import LocalTransfer
from affinec.schedule.program import ProgramIR
from affinec.trial.samples import Samples

_POISON = 0xA5


@dataclass(frozen=True)
class Trial:
    spec: Path | None  # given if the result is to be verified
    params: Mapping[str, str]
    device: str
    transport: str
    repeat: int
    timeout: float
    config: Mapping[str, Any] | None = None

    def samples(self) -> Samples | None:
        if self.spec is None:
            return None
        from affinec.layouts.dsl.reference import Reference

        spec = affinec.load(self.spec, self.params, config=self.config)
        return Samples(spec, Reference.load(self.spec, self.params, self.config))


class TrialResult(NamedTuple):
    sent: int
    local: int
    seconds: float
    faults: list[str]
    transports: list[str]
    intervals: Any  # of the last run: one process's list, or those lists by process


def filled(layout: LayoutIR, rank: int | None, byte: int, device: str = "cpu") -> dict[str, torch.Tensor]:
    """A rank's buffers, with one byte throughout."""
    buffers = {}
    for name, (shape, dtype) in ({} if rank is None else layout.shapes(rank)).items():
        buffers[name] = torch.empty(shape, dtype=getattr(torch, str(dtype)), device=device)
        buffers[name].view(-1).view(torch.uint8).fill_(byte)
    return buffers


def _sources(program: ProgramIR, samples: Samples | None, rank: int | None, device: str) -> dict[str, torch.Tensor]:
    if samples is None or rank is None:
        return filled(program.source, rank, 1, device)
    return {name: tensor.to(device) for name, tensor in samples.sources(rank).items()}


def choose_device(kind: str, number: int) -> str:
    if kind == "cpu":
        return kind
    if not torch.cuda.is_available():
        raise TransferError("--device cuda needs a GPU and a CUDA build of torch, and torch finds none")
    torch.cuda.set_device(number % torch.cuda.device_count())
    return f"cuda:{torch.cuda.current_device()}"


def check_buffers_fit(program: ProgramIR) -> None:
    """Refuses a run whose buffers would not fit on this machine."""
    needed = 0
    for buffer in program.plan.buffers:
        sizes = zip(buffer.shapes, buffer.spread.ranks_by_variant, strict=True)
        needed += sum(torch.Size(shape).numel() * len(ranks) for shape, ranks in sizes) * torch_dtype(buffer).itemsize
    present = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise LimitError(
            f"the buffers take {needed / 2**30:,.1f} GiB, and this machine has {present / 2**30:,.1f} GiB",
            help="make the spec smaller with -D, start it on a cluster with torchrun, or use `affinec inspect`",
        )


def run_here(program: ProgramIR, trial: Trial) -> TrialResult:
    """Plays every rank in this process."""
    samples, device = trial.samples(), choose_device(trial.device, 0)
    sources = {rank: _sources(program, samples, rank, device) for rank in program.endpoints.source}
    targets = {rank: filled(program.target, rank, _POISON, device) for rank in program.endpoints.target}
    transfer, seconds = LocalTransfer(program, sources, targets), []
    for _ in range(trial.repeat):
        start = time.perf_counter()
        transfer.run()
        seconds.append(time.perf_counter() - start)
    faults = [fault for rank, buffers in targets.items() for fault in samples.faults(rank, buffers)] if samples else []
    overview = program.overview
    sent, local = int(overview.link_bytes.sum()), int(program.transfer_schedule.local_copy_bytes.sum())
    return TrialResult(sent, local, statistics.median(seconds), faults, [], {})


def _one_process(program: ProgramIR | str, trial: Trial) -> TrialResult:
    program = affinec.Program.load(program) if isinstance(program, str) else program
    process = dist.get_rank()
    samples, device = trial.samples(), choose_device(trial.device, int(os.environ.get("LOCAL_RANK", process)))
    source, target = rank_at(program.endpoints.source, process), rank_at(program.endpoints.target, process)
    sources, targets = _sources(program, samples, source, device), filled(program.target, target, _POISON, device)
    with affinec.prepare(program, sources, targets, transport=trial.transport, timeout=trial.timeout) as transfer:
        seconds = []
        for _ in range(trial.repeat):
            transfer.timeline = []
            stats = transfer.run()
            seconds.append(stats.seconds)
    intervals = [interval for interval in transfer.timeline or () if interval.phase != "wait"]
    shift = time.time() - time.perf_counter()  # hosts share no other clock
    return TrialResult(
        sent=stats.sent_bytes,
        local=stats.local_copy_bytes,
        seconds=statistics.median(seconds),
        faults=samples.faults(target, targets) if samples and target is not None else [],
        transports=list(transfer.transports),
        intervals=[(phase, step, start + shift, end + shift) for phase, step, start, end in intervals],
    )


def run_on_processes(program: ProgramIR, trial: Trial, folder: Path) -> TrialResult:
    """Starts the processes, or joins torchrun's. `folder` is for temporary files."""
    if torchrun_rank() is not None:
        results = [TrialResult(*row) for row in launch(_one_process, program.size, program, trial)]
    else:
        program.save(folder / "program.aprog")
        results = launch(_one_process, max(program.size, 1), str(folder / "program.aprog"), trial)
    return TrialResult(
        sent=sum(result.sent for result in results),
        local=sum(result.local for result in results),
        seconds=max(result.seconds for result in results),
        faults=[fault for result in results for fault in result.faults],
        transports=sorted({name for result in results for name in result.transports}),
        intervals={process: result.intervals for process, result in enumerate(results)},
    )
