"""An ahead-of-time compiler from affine shard maps to transfer programs.

Names load on first use, so importing the package loads no torch, lark, sympy or cuda.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from affinec.errors import AffinecError, FormatError, InvalidMapError, LimitError, SpecError, TransferError

if TYPE_CHECKING:
    from affinec.analysis.report import Report, inspect
    from affinec.compiler import compile, schedule_transfers
    from affinec.frontend.api import load, parse
    from affinec.interop.live import prepare_state_dicts
    from affinec.ir.budget import PlanBudget, StagingBudget, TransferEndpoints
    from affinec.ir.layout import Layout
    from affinec.ir.program import Program
    from affinec.ir.topology import Topology
    from affinec.plan.planner import plan_transfers
    from affinec.runtime.group import connect
    from affinec.runtime.local import run_local
    from affinec.runtime.stats import TransferStats
    from affinec.runtime.transfer import execute_transfers, prepare
    from affinec.schedule.process import ProcessSchedule, ScheduledRound

_HOMES = {
    "Layout": "ir.layout",
    "PlanBudget": "ir.budget",
    "ProcessSchedule": "schedule.process",
    "Program": "ir.program",
    "Report": "analysis.report",
    "ScheduledRound": "schedule.process",
    "StagingBudget": "ir.budget",
    "Topology": "ir.topology",
    "TransferEndpoints": "ir.budget",
    "TransferStats": "runtime.stats",
    "compile": "compiler",
    "connect": "runtime.group",
    "execute_transfers": "runtime.transfer",
    "inspect": "analysis.report",
    "load": "frontend.api",
    "parse": "frontend.api",
    "plan_transfers": "plan.planner",
    "prepare": "runtime.transfer",
    "prepare_state_dicts": "interop.live",
    "run_local": "runtime.local",
    "schedule_transfers": "compiler",
}

__all__ = [
    "AffinecError",
    "FormatError",
    "InvalidMapError",
    "Layout",
    "LimitError",
    "PlanBudget",
    "ProcessSchedule",
    "Program",
    "Report",
    "ScheduledRound",
    "SpecError",
    "StagingBudget",
    "Topology",
    "TransferEndpoints",
    "TransferError",
    "TransferStats",
    "compile",
    "connect",
    "execute_transfers",
    "inspect",
    "load",
    "parse",
    "plan_transfers",
    "prepare",
    "prepare_state_dicts",
    "run_local",
    "schedule_transfers",
]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("affinec")
    if name not in _HOMES:
        raise AttributeError(f"module 'affinec' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"affinec.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
