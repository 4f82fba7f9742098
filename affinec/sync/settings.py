"""The arguments of `connect_vllm` and `connect_sglang` that all parts of a sync go by."""

import inspect
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from affinec.errors import AffinecError, expect, suggest
from affinec.ir.budget import StagingBudget, whole_number
from affinec.ir.topology import Topology
from affinec.quant.scheme import Scheme
from affinec.runtime.transfer import prepare

PAUSE_MODES = ("wait", "abort", "keep")

_TRAINERS_ONLY = ("on_window", "window")


@dataclass(frozen=True)
class SyncSettings:
    """docs/sync.md says what each means."""

    timeout: float = 300
    address: str | None = None
    pause: str = "wait"
    prefetch: bool = False
    rolling: int | None = None
    drain: float | None = None
    take_over: bool = False
    allow_untested: bool = False
    quantize: str | None = None
    budget: StagingBudget | None = None
    topology: Topology | None = None
    options: Mapping[str, Any] = field(default_factory=dict)  # for `prepare`

    @staticmethod
    def of(timeout: float, keywords: Mapping[str, Any]) -> "SyncSettings":
        own = {each.name for each in fields(SyncSettings)} - {"options"}
        options = {name: value for name, value in keywords.items() if name not in own}
        return SyncSettings(timeout, **{name: keywords[name] for name in own & keywords.keys()}, options=options)

    def check(self) -> None:
        expect("budget", self.budget, StagingBudget | None, "a StagingBudget")
        expect("topology", self.topology, Topology | None, "a Topology")
        expect("address", self.address, str | None, "a string")
        for name in ("prefetch", "take_over", "allow_untested"):
            expect(name, getattr(self, name), bool, "True or False")
        if self.quantize is not None:
            Scheme.parse(self.quantize)
        if self.pause not in PAUSE_MODES:
            raise AffinecError(f"pause must be one of {', '.join(PAUSE_MODES)}, not {self.pause!r}")
        if self.rolling is not None:
            whole_number(self.rolling, "rolling", 1)
        if self.drain is not None and (type(self.drain) not in (int, float) or not self.drain >= 0):
            raise AffinecError(f"drain must be a number of seconds, not {self.drain!r}")
        known = {*inspect.signature(prepare).parameters, *(each.name for each in fields(self))}
        check_keywords(known - {"program", "source", "target", "options"}, self.options)

    @property
    def workers_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in _TRAINERS_ONLY}


def check_keywords(known: Collection[str], options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name not in known:
            raise AffinecError(f"there is no keyword `{name}`", help=suggest(name, known))
        if name not in _TRAINERS_ONLY:
            try:
                json.dumps(value)  # the workers get it too
            except TypeError:
                raise AffinecError(f"`{name}` cannot be a {type(value).__name__}") from None
