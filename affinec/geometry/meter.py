"""Counts the work of the array stages against the caller's limits."""

from __future__ import annotations

from dataclasses import dataclass

from affinec.errors import LimitError


@dataclass
class Meter:
    """Stages charge it before they allocate, so running out is quick."""

    max_pair_checks: int = 100_000_000
    max_pieces: int = 8_000_000
    checks: int = 0
    subject: str = "the map"

    def compare(self, count: int, stage: str) -> None:
        self.checks += count
        if self.checks > self.max_pair_checks:
            raise LimitError(
                f"{stage} {self.subject} needs more than max_pair_checks = {self.max_pair_checks:,} comparisons",
                help="the map may be valid: allow more with PlanBudget(max_pair_checks=...)",
            )

    def hold(self, count: float) -> None:
        if count > self.max_pieces:
            raise LimitError(
                f"{self.subject} expands to {count:,.0f} pieces or more, past max_pieces = {self.max_pieces:,}",
                help="the map may be valid: allow more with PlanBudget(max_pieces=...)",
            )
