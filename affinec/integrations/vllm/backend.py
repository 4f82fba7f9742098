"""The class that a vLLM worker makes for the back end "affinec". It fits the base class of every release."""

from types import SimpleNamespace
from typing import Any

from vllm.distributed.weight_transfer.base import WeightTransferEngine

from affinec.cluster.faults import as_fault
from affinec.integrations.vllm.scheduler import lacking, log_with_vllm
from affinec.sync.protocol import as_refusal
from affinec.sync.worker import Worker


class AffinecBackend(WeightTransferEngine):
    supports_draft_weight_update = False  # in a session of its own. A draft is updated along with its model
    _worker: Worker | None = None

    def handle(self, vllm_worker: Any, request: dict[str, Any]) -> dict[str, Any]:
        """The engine core calls this, for every request but `update`."""
        if self._worker is None:
            try:
                from affinec.integrations.vllm.model import VllmWorker

                self._worker = Worker(VllmWorker(vllm_worker))
            except (ImportError, AttributeError) as error:
                return {"holder": None, "last_update": [], "fault": as_fault(lacking(error.name or str(error)))}
            log_with_vllm()
        return self._worker.handle(request)

    def parse_update_info(self, request: dict[str, Any]) -> Any:
        return SimpleNamespace(request=request, update_kind="dense")  # vLLM 0.24 reads the kind

    def update_weights(self, request: dict[str, Any]) -> None:
        if self._worker:
            self._worker.handle(request)

    def receive_weights(self, info: Any, load_weights: Any = None) -> None:
        self.update_weights(info.request)

    def shutdown(self) -> None:
        if self._worker:
            self._worker.shutdown()

    def parse_init_info(self, request: dict[str, Any]) -> None:
        """The engine core would have taken the request, if the plug-in had found its way in there."""
        raise as_refusal(lacking("EngineCore.collective_rpc"))

    def _do_nothing(self, *_: Any) -> None:
        """The whole reload is inside `update_weights`, so that no trainer can leave one half done."""

    init_transfer_engine = start_weight_update = finish_weight_update = trainer_send_weights = _do_nothing
