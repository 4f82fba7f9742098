"""Programs: every process's schedule, with no addresses."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from affinec.ir.budget import StagingBudget, TransferEndpoints
from affinec.ir.layout import Layout
from affinec.ir.plan import Plan
from affinec.ir.schedule import Schedule
from affinec.ir.topology import Topology

if TYPE_CHECKING:
    from affinec.schedule.process import Overview, ProcessSchedule


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A compiled transfer. Make one with `affinec.compile` or `Program.load`."""

    plan: Plan
    endpoints: TransferEndpoints
    topology: Topology  # the one that it was scheduled for
    whole: Schedule

    def __repr__(self) -> str:
        return f"<Program {self.source.name} -> {self.target.name} on {self.size} processes>"

    @property
    def source(self) -> Layout:
        return self.plan.source

    @property
    def target(self) -> Layout:
        return self.plan.target

    @property
    def budget(self) -> StagingBudget:
        return self.whole.budget

    @property
    def size(self) -> int:
        """The least number of processes in a group that runs it."""
        return len(self.whole.local_copy_bytes)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the program, in hex. Processes run together only if theirs agree."""
        from affinec.ir.program_file import digest_of

        return digest_of(self)

    @cached_property
    def overview(self) -> Overview:
        from affinec.schedule.process import Overview

        return Overview(self.whole)

    def schedule(self, process: int) -> ProcessSchedule:
        """The schedule of one process. No other's is expanded."""
        from affinec.schedule.process import ProcessSchedule

        return ProcessSchedule(self.overview, process)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the program file, whole or not at all."""
        from affinec.ir.program_file import save_program

        save_program(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Program:
        from affinec.ir.program_file import load_program

        return load_program(path)
