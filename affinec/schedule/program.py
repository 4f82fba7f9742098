"""Programs: every process's schedule, with no addresses."""

import os
from dataclasses import dataclass
from functools import cached_property

from affinec.ir.budget import StagingBudget, TransferEndpoints
from affinec.ir.layout import LayoutIR
from affinec.ir.plan import Plan
from affinec.ir.program_file import Contents, digest_of, save_program
from affinec.ir.schedule import Schedule
from affinec.ir.topology import Topology
from affinec.schedule.expand.process import Overview, ProcessSchedule


@dataclass(frozen=True, eq=False, repr=False)
class ProgramIR:
    """A compiled transfer. Users get it as an `affinec.Program`."""

    plan: Plan
    endpoints: TransferEndpoints
    topology: Topology  # the one that it was scheduled for
    transfer_schedule: Schedule

    def __repr__(self) -> str:
        return f"<Program {self.source.name} -> {self.target.name} on {self.size} processes>"

    @property
    def source(self) -> LayoutIR:
        return self.plan.source

    @property
    def target(self) -> LayoutIR:
        return self.plan.target

    @property
    def budget(self) -> StagingBudget:
        return self.transfer_schedule.budget

    @property
    def size(self) -> int:
        """The least number of processes in a group that runs it."""
        return len(self.transfer_schedule.local_copy_bytes)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the program, in hex. Processes run together only if theirs agree."""
        return digest_of(self._contents)

    @cached_property
    def overview(self) -> Overview:
        return Overview(self.transfer_schedule)

    def schedule(self, process: int) -> ProcessSchedule:
        """The schedule of one process. No other's is expanded."""
        return ProcessSchedule(self.overview, process)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program file, whole or not at all."""
        save_program(self._contents, path)

    @property
    def _contents(self) -> Contents:
        return self.plan, self.endpoints, self.topology, self.transfer_schedule
