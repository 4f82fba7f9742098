"""The trainer's engine that vLLM's `WeightTransferTrainerFactory` finds under the name "affinec"."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vllm.distributed.weight_transfer import base

from affinec.cluster.control import checked_timeout
from affinec.cluster.group import membership
from affinec.errors import AffinecError
from affinec.integrations.vllm import BACKEND, register
from affinec.integrations.vllm.clients import VllmSyncClient
from affinec.integrations.vllm.weight_source import describe_weight_source
from affinec.ir.budget import StagingBudget
from affinec.ir.topology import Topology
from affinec.sync.settings import SyncSettings
from affinec.sync.source import describe_weights
from affinec.sync.stats import SyncStats
from affinec.sync.sync import Sync

register()  # a trainer imports this module for `AffinecInitInfo`, and may never load vLLM's plug-ins


@dataclass
class AffinecInitInfo(base.TrainerInitInfo):
    """For `WeightTransferTrainerFactory.trainer_init`. The fields after `workers` are as in `connect_vllm`."""

    backend: ClassVar[str] = BACKEND

    workers: int = 1  # the fewest that must join
    config: object = None  # this and `ignore` are for a `ModuleSource`
    ignore: Sequence[str] = ()
    address: str | None = None
    allow_untested: bool = False
    budget: StagingBudget | None = None
    topology: Topology | None = None
    group: Any = None
    timeout: float = 300
    options: dict[str, Any] = field(default_factory=dict)  # the other keywords of `connect_vllm`


class AffinecTrainerEngine(base.TrainerWeightTransferEngine):
    init_info_cls = AffinecInitInfo
    sync: Sync

    @classmethod
    def trainer_init(cls, init_info: AffinecInitInfo, *, client: Any, source: Any = None) -> AffinecTrainerEngine:
        if source is None:
            raise AffinecError("the engine needs a source", help="pass source=ModuleSource(model)")
        if type(source) is not base.ModuleSource and (init_info.config or init_info.ignore):
            message = f"`config` and `ignore` are for a ModuleSource, not for a {type(source).__name__}"
            raise AffinecError(message, help="have the source yield only the tensors that the server needs")
        process = membership(init_info.group)[1]
        if process != init_info.rank:
            message = f"the trainer of rank {init_info.rank} is process {process} of its group"
            raise AffinecError(message, help="pass the torch.distributed group of all trainers as `group`")

        def describe(control: Any) -> Any:
            if type(source) is base.ModuleSource:  # read in place, and under the names of its files
                return describe_weights(control, source._module, None, init_info.config, init_info.ignore)
            return describe_weight_source(control, source)

        keywords = {name: getattr(init_info, name) for name in ("address", "allow_untested", "budget", "topology")}
        settings = SyncSettings.of(checked_timeout(init_info.timeout), keywords | init_info.options)
        engine = cls(client=client, source=source, is_sender=init_info.is_sender, rank=init_info.rank)
        engine.sync = Sync(describe, [client], VllmSyncClient, settings, init_info.group, tag="")
        if (joined := len(engine.sync.program.target.processes)) < init_info.workers:
            engine.shutdown()
            message = f"only {joined} of {init_info.workers} workers have joined"
            raise AffinecError(message, help="give each trainer a client of its own engine")
        return engine

    def send_weights(self, **options: Any) -> SyncStats:
        """The keywords are those of `Sync.run`."""
        if not self.sync.servers:  # the last update lost it
            self.sync.add(self.client)
        return self.sync.run(**options)

    def shutdown(self) -> None:
        self.sync.close()
