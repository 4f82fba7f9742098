"""An SGLang worker and its models. `affinec/sync/engine.py` documents the methods."""

import contextlib
import copy
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.nn import Module

from affinec.cluster import host
from affinec.errors import TransferError
from affinec.integrations.sglang import HANDLER
from affinec.integrations.sglang.held_values import (
    Holder,
    UnlikeValue,
    is_plain_object,
    is_tensor,
    keeping_addresses,
    memory_of,
    own_holders,
    put,
)
from affinec.integrations.sglang.module_reload import FillingReload, SkippingReload, unlike_value_fault
from affinec.integrations.sglang.reload_memory import lenders, reshaped_memory, spare_bytes
from affinec.integrations.sglang.repacking import RepackedModule, is_for_activation_order, record_of
from affinec.quant.recognise import is_calibrated
from affinec.sync.engine import Coverage, Reloadable, WorkerEngine
from affinec.sync.instalments import MOST_STAGED_BYTES
from affinec.sync.origin import ModelOrigin
from affinec.sync.protocol import ASLEEP
from affinec.sync.skeleton import SkeletonCopier
from affinec.sync.strided import Strided
from affinec.sync.supervisor import MIXED
from affinec.sync.worker import Worker


def around_plugin_update(original: Any, manager: Any, call: Any) -> Any:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    if call.handler != HANDLER:
        return original(manager, call)
    if HANDLER not in manager._plugin_state:
        manager._plugin_state[HANDLER] = Worker(SglangWorker(manager))
    answer, gate = manager._plugin_state[HANDLER].handle(call.payload), manager.scheduler.kv_release_gate
    answer |= {"sleeping": sorted(manager.offload_tags), "holds_requests": bool(gate and gate.closed)}
    return PluginWeightUpdateReqOutput(success=True, message=json.dumps(control_request_all_gather_object(answer)))


def around_rpc_request(original: Any, scheduler: Any, call: Any) -> Any:
    """It succeeds if all workers of this stage hold the update that the call names."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers.io_struct import RpcReqOutput

    if call.method != HANDLER:
        return original(scheduler, call)
    own = scheduler.weight_updater._plugin_state[HANDLER].handle({"do": "status"})["last_update"]
    holds = control_request_all_gather_object(own == json.loads(call.parameters["update"]))
    return RpcReqOutput(success=all(holds), message="")


@contextlib.contextmanager
def _without_post_load(model: Module) -> Iterator[None]:
    """A loader ends with `post_load_weights`, which must run once in a reload, when all has been written."""
    own = vars(model).get("post_load_weights")
    vars(model)["post_load_weights"] = lambda *_, **__: None
    try:
        yield
    finally:
        del vars(model)["post_load_weights"]
        if own:
            vars(model)["post_load_weights"] = own


def _discard_halves(model: Module) -> None:
    """A loader that fuses two tensors keeps the first until the second comes."""
    for module in model.modules():
        if discard := getattr(module, "discard_pending_weight_halves", None):
            discard()


class _SglangSkeleton(SkeletonCopier):
    def __init__(self, model: Module) -> None:
        super().__init__(model)
        self._earlier = defaultdict[int, Holder](dict)  # by the id of a holder: what repacking has replaced in it
        records = filter(None, map(record_of, model.modules()))
        for repacking in (record.repacking for record in records if record.repacking):
            for (number, key), (_, value) in repacking.replaced.items():
                self._earlier[number].setdefault(key, value)

    def as_built(self, module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
        return record.built if (record := record_of(module)) else dict(module._parameters), {}

    def attribute(self, value: Any, owner: Module) -> Any:
        if is_plain_object(value) and id(vars(value)) in self._earlier:
            return self._before_repacking(value, copy.copy(value))
        return super().attribute(value, owner)

    def _before_repacking(self, real: object, twin: object) -> object:
        for key, value in self._earlier.get(id(vars(real)), {}).items():
            put(vars(twin), key, value)
        return twin

    def skeleton(self) -> Module:
        skeleton = super().skeleton()
        for module, twin in self._twins.items():
            self._before_repacking(module, twin)
        if hasattr(skeleton, "post_load_weights"):  # every reload ends with it, so what it reads need not go whole
            vars(skeleton)["post_load_weights"] = lambda *_, **__: None
        _discard_halves(skeleton)  # or it would keep them in the real model's store
        return skeleton


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return host.available_memory()
    cached = torch.accelerator.memory_reserved(device) - torch.accelerator.memory_allocated(device)
    return torch.accelerator.get_memory_info(device)[0] + cached


def _method_of(model: Module, weight: str) -> Any:
    return getattr(model.get_submodule(weight.rpartition(".")[0]), "quant_method", None)


class SglangModel(Reloadable):
    def __init__(self, runner: Any, device: torch.device) -> None:
        super().__init__(runner.model, runner.model_config.hf_text_config)
        self._updater, self._load_format = runner.weight_updater, runner.load_config.load_format
        self._device, self._dtype = device, runner.model_config.dtype
        self._records = {name: record for name, each in self.module.named_modules() if (record := record_of(each))}
        self._repacked = [
            RepackedModule(name, record, record.repacking)
            for name, record in self._records.items()
            if record.repacking and record.repacking.can_be_undone
        ]
        self._spare_bytes = sum(spare_bytes(each) for each in self._repacked if each.record.has_known_forms())
        self.writes_in_place = self._spare_bytes <= MOST_STAGED_BYTES  # or that memory is taken only for an update
        self._spare = defaultdict[str, dict[str, torch.Tensor]](dict)  # by module, if it is kept
        self._skipped: list[RepackedModule] = []  # of the reload that is under way

    def skeleton(self) -> Module:
        return _SglangSkeleton(self.module).skeleton()

    def is_filled(self, name: str, weight: torch.Tensor, writes: Collection[Strided]) -> bool:
        """gpt-oss's experts come as one stack, which SGLang may pad. No loader writes that padding."""
        if super().is_filled(name, weight, writes):
            return True
        is_stack = [(len(each.shape), each.shape[:1]) for each in writes] == [(weight.ndim, weight.shape[:1])]
        return is_stack and type(_method_of(self.module, name)).__name__ == "Mxfp4MoEMethod"

    def may_stay_unloaded(self, skeleton: Module, name: str, weight: torch.Tensor) -> bool:
        method = _method_of(skeleton, name)
        is_unused = is_for_activation_order(name) or (name.endswith("_bias") and not getattr(method, "with_bias", True))
        return not isinstance(weight, torch.nn.Parameter) or is_calibrated(name) or is_unused

    def why_not_frozen(self, name: str) -> str:
        from sglang.srt.runtime_context import get_context

        option = get_context().config_leaf
        if self._load_format == "dummy":
            return "the server was started with dummy weights"
        if option("enable_memory_saver") and not option("enable_weights_cpu_backup"):
            return "releasing memory discards it: start the server with --enable-weights-cpu-backup"
        return ""

    def why_not_reloadable(self, coverage: Coverage) -> str:
        if not self._records or self._load_format == "flash_rl":
            return "its loader builds the model where affinec cannot see how it is repacked"
        for name, record in self._records.items():
            if not record.has_known_forms():
                return f"`{name}` has changed since its repacking, as in a failed update of SGLang's: restart it"
        if any(getattr(module, "w_kc_qrep", None) is not None for module in self.module.modules()):
            return "it has gathered copies of weights, which would be stale: start it with --no-dcp-replicate-q-proj"
        return self._updater.load_rejection("a sync") or self._why_not_opened(coverage) or self.lack_of_memory()

    def _why_not_opened(self, coverage: Coverage) -> str:
        users = Counter[int]()  # modules, by memory
        for module in self.module.modules():
            users.update({memory_of(x) for holder in own_holders(module) for x in holder.values() if is_tensor(x)})
        for repacked in self._repacked:
            name, left_out = repacked.name, repacked.among(coverage.left_out)
            if any(users[memory_of(each)] > 1 for each in lenders(repacked)):
                return f"SGLang has repacked `{name}`, and another module shares the result, as with LoRA"
            if repacked.reshaped() and not coverage.is_known:
                return f"SGLang has repacked `{name}`, and a loader that needs the tensors' values may not fill it"
            if left_out and repacked.among(coverage.written) and repacked.derives_tensors():
                return f"`{name}.{left_out[0]}` can only be left out with all of its module, which SGLang has repacked"
        return ""

    def lack_of_memory(self) -> str:
        if self.writes_in_place or self._spare_bytes <= (free := _free_bytes(self._device)):
            return ""
        return (
            f"its weights take {self._spare_bytes >> 20} MiB more before SGLang repacks them, and {free >> 20} MiB are "
            "free: start it from a quantized checkpoint, or with a lower --mem-fraction-static"
        )

    def needs_its_loader(self, name: str) -> bool:
        parts = name.split(".")
        modules = (self.module.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
        return any(getattr(module, "_direct_weight_update_error", None) for module in modules)

    def weights(self) -> dict[str, torch.Tensor]:
        weights = super().weights()
        for module in self._repacked:
            memory = reshaped_memory(module, self._device, self._spare[module.name])
            weights |= {f"{module.name}.{name}": each for name, each in memory.items()}
        return weights

    def start_reload(self, coverage: Coverage) -> None:
        self.module._weights_invalid_error = MIXED  # SGLang raises it in place of a forward pass, until the end
        _discard_halves(self.module)
        self._skipped, filled = [], []
        for module in self._repacked:
            if self._is_skipped(module, coverage):
                self._skipped.append(module)
            else:
                spare = self._spare[module.name] if self.writes_in_place else {}  # a new dict is freed with the reload
                module.record.reload = reload = FillingReload(module, reshaped_memory(module, self._device, spare))
                filled.append(reload)
        for each in filled:
            each.open(coverage.unfilled)

    def _is_skipped(self, module: RepackedModule, coverage: Coverage) -> bool:
        """A reload skips a frozen module, and one that has only scales that it does not write, as of a KV cache.

        Unless those may not be the files' any more: they then get their first values again.
        """
        if module.among(coverage.written):
            return False
        built = list(module.record.built)
        is_optional = bool(built) and module.among(coverage.unfilled) == built
        return bool(module.among(coverage.left_out)) or (is_optional and not self.why_not_frozen(module.name))

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with _without_post_load(self.module):
            has_loaded, message = self._updater.load_weights_from_distributed(list(tensors))
        if not has_loaded:
            raise TransferError(message)

    def finish_reload(self, written: Collection[str]) -> None:
        from sglang.srt.model_loader.utils import set_default_torch_dtype

        try:
            for module in self._skipped:
                module.record.reload = SkippingReload(module)
            with set_default_torch_dtype(self._dtype):
                self._derive()
                if fault := self._updater.end_weight_update(run_post_load=False):
                    raise TransferError(fault)
            if still_open := [module.name for module in self._repacked if module.record.reload]:
                self.module._weights_invalid_error = MIXED
                raise TransferError(f"SGLang has not repacked `{still_open[0]}` again")
        finally:
            self.abort_reload()

    def _derive(self) -> None:
        """As at the start, the model derives tensors from its weights before those are repacked."""
        try:
            if hasattr(self.module, "post_load_weights"):
                reloads = (module.record.reload for module in self._repacked)
                own_slots = {slot for reload in reloads if reload for slot in reload.own_slots()}
                with self._updater.weight_scope(), keeping_addresses(self.module, own_slots):
                    self.module.post_load_weights()
        except UnlikeValue as error:
            raise unlike_value_fault(f"the model's `post_load_weights` now gives another `{error}`") from None
        except RuntimeError as error:
            if self._skipped and "meta" in str(error).lower():
                message = "the model derives tensors from a frozen module, which SGLang has repacked"
                raise TransferError(message, help="do not ignore it") from error
            raise

    def abort_reload(self) -> None:
        for module in self._repacked:
            if module.record.reload:
                module.record.reload.abort()


class SglangWorker(WorkerEngine):
    def __init__(self, manager: Any) -> None:
        import sglang
        from sglang.srt.runtime_context import get_parallel

        self._manager, parallel = manager, get_parallel()
        runners = [runner for _, runner in manager._select_runners("all")]
        self._config, kind = runners[0].model_config, runners[0].device
        device = torch.device(kind if kind == "cpu" else f"{kind}:{runners[0].gpu_id}")
        rank, size = parallel.pp_rank * parallel.tp_size + parallel.tp_rank, parallel.pp_size * parallel.tp_size
        self._models = [SglangModel(each, device) for each in runners]
        super().__init__(self._models, device, (0, rank), size)
        self.takes_turns = parallel.pp_size > 1
        self.is_tested = sglang.__version__.startswith("1.0.")

    def origin(self) -> ModelOrigin:
        return ModelOrigin(self._config.model_path, self._config.revision, self._config.hf_config, self._config.dtype)

    def begin_update(self) -> None:
        scheduler = self._manager.scheduler
        scheduler.wait_for_launched_forward()
        if "weights" in self._manager.offload_tags:
            raise TransferError(f"it {ASLEEP}")
        if not scheduler.is_fully_idle(ignore_waiting=scheduler.pause_state.paused):
            help = 'pause it with mode "retract", not "in_place"'
            raise TransferError("requests hold its KV cache, which would be stale after an update", help=help)
        for model in self._models:  # there may have been more when the trainer connected
            if lack := model.lack_of_memory():
                raise TransferError(lack)

    def end_update(self, version: str) -> None:
        if not self._manager.scheduler.flush_cache(empty_cache=False):
            raise TransferError("it could not empty its cache")
        self._manager.record_weight_version_after_update(version)
