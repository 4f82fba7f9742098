"""An ahead-of-time compiler from affine shard maps to transfer programs.

Names load on first use, so importing the package loads no torch, lark, sympy or cuda.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from affinec.errors import (
    AffinecError,
    FormatError,
    InvalidMapError,
    LimitError,
    ModelWarning,
    SpecError,
    TransferError,
)

if TYPE_CHECKING:
    from affinec.api.checkpoints import convert
    from affinec.api.layout import Layout, load, parse
    from affinec.api.loading import load_into
    from affinec.api.program import Program, compile, schedule_transfers
    from affinec.api.report import Report, inspect
    from affinec.api.save.command import save
    from affinec.api.state_dicts import prepare_state_dicts
    from affinec.cluster.group import connect
    from affinec.integrations.sglang.connect import connect_sglang
    from affinec.integrations.trl.patch import patch_trl
    from affinec.integrations.vllm.connect import connect_vllm
    from affinec.ir.budget import PlanBudget, StagingBudget, TransferEndpoints
    from affinec.ir.topology import Topology
    from affinec.plan.planner import plan_transfers
    from affinec.runtime.local import run_local
    from affinec.runtime.stats import TransferStats
    from affinec.runtime.transfer import execute_transfers, prepare
    from affinec.schedule.expand.process import ProcessSchedule, ScheduledRound

_HOMES = {
    "Layout": "api.layout",
    "PlanBudget": "ir.budget",
    "ProcessSchedule": "schedule.expand.process",
    "Program": "api.program",
    "Report": "api.report",
    "ScheduledRound": "schedule.expand.process",
    "StagingBudget": "ir.budget",
    "Topology": "ir.topology",
    "TransferEndpoints": "ir.budget",
    "TransferStats": "runtime.stats",
    "compile": "api.program",
    "connect": "cluster.group",
    "convert": "api.checkpoints",
    "connect_sglang": "integrations.sglang.connect",
    "connect_vllm": "integrations.vllm.connect",
    "execute_transfers": "runtime.transfer",
    "inspect": "api.report",
    "load": "api.layout",
    "load_into": "api.loading",
    "parse": "api.layout",
    "patch_trl": "integrations.trl.patch",
    "plan_transfers": "plan.planner",
    "prepare": "runtime.transfer",
    "prepare_state_dicts": "api.state_dicts",
    "run_local": "runtime.local",
    "save": "api.save.command",
    "schedule_transfers": "api.program",
}

__all__ = ["AffinecError", "FormatError", "InvalidMapError", "LimitError", "ModelWarning", "SpecError", "TransferError"]
__all__ += _HOMES


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("affinec")
    if name not in _HOMES:
        raise AttributeError(f"module 'affinec' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"affinec.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
