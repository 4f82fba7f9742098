"""An SGLang worker and its models. `affinec/sync/engine.py` documents the methods."""

import contextlib
import copy
import json
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from affinec.errors import TransferError
from affinec.integrations.sglang import HANDLER
from affinec.quant.recognise import is_calibrated
from affinec.sync.engine import Reloadable, WorkerEngine
from affinec.sync.origin import ModelOrigin
from affinec.sync.protocol import ASLEEP
from affinec.sync.skeleton import SkeletonCopier, without_memory
from affinec.sync.supervisor import MIXED
from affinec.sync.worker import Worker

_built: WeakKeyDictionary[Module, dict[str, Any]] = WeakKeyDictionary()
"""Each module's parameters before they were loaded and repacked. SGLang keeps no record of that."""


def around_building(original: Any, *args: Any, **kwargs: Any) -> Module:
    model = original(*args, **kwargs)
    for module in model.modules():
        _built[module] = {
            name: None if each is None or is_lazy(each) else without_memory(each)
            for name, each in module._parameters.items()
        }
    return model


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


def _form(tensor: torch.Tensor | None) -> object:
    return tensor is not None and (tensor.shape, tensor.stride(), tensor.dtype)


def _is_for_activation_order(name: str) -> bool:
    """INT4 experts have such parameters even if no checkpoint fills them, and repacking then empties them."""
    return "g_idx" in name


def _is_repacked(module: Module, parameters: dict[str, Any]) -> bool:
    built = (item for item in _built.get(module, {}).items() if not _is_for_activation_order(item[0]))
    return any(_form(each) != _form(parameters.get(name)) for name, each in built)


def _can_be_restored(module: Module) -> bool:
    """A method may undo only some of its ways to repack. So it is tried, on a copy that has no memory."""
    twin = SkeletonCopier(module).skeleton()
    restore = getattr(copy.copy(getattr(twin, "quant_method", None)), "restore_weights_before_loading", lambda _: None)
    try:
        restore(twin)
    except RuntimeError:
        return True  # it has set to work on the values
    return not _is_repacked(module, twin._parameters)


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


class _SglangSkeleton(SkeletonCopier):
    def as_built(self, module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
        return _built.get(module, dict(module._parameters)), {}

    def skeleton(self) -> Module:
        skeleton = super().skeleton()
        if hasattr(skeleton, "post_load_weights"):  # every reload ends with it, so what it reads need not go whole
            vars(skeleton)["post_load_weights"] = lambda *_, **__: None
        for module in skeleton.modules():
            if discard := getattr(module, "discard_pending_weight_halves", None):
                discard()  # or it would keep halves of fused weights in the real model's store
        return skeleton


class SglangModel(Reloadable):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner.model, runner.model_config.hf_text_config)
        self._updater, self._load_format = runner.weight_updater, runner.load_config.load_format
        self._repacked = {
            name: each for name, each in self.module.named_modules() if _is_repacked(each, each._parameters)
        }
        self.writes_in_place = not self._repacked

    def skeleton(self) -> Module:
        return _SglangSkeleton(self.module).skeleton()

    def may_stay_unloaded(self, skeleton: Module, name: str, weight: torch.Tensor) -> bool:
        return not isinstance(weight, torch.nn.Parameter) or is_calibrated(name) or _is_for_activation_order(name)

    def why_not_frozen(self, name: str) -> str:
        from sglang.srt.runtime_context import get_context

        option = get_context().config_leaf
        if self._load_format == "dummy":
            return "the server was started with dummy weights"
        if option("enable_memory_saver") and not option("enable_weights_cpu_backup"):
            return "releasing memory discards it: start the server with --enable-weights-cpu-backup"
        return ""

    def why_not_reloadable(self) -> str:
        if not any(module in _built for module in self.module.modules()):
            return "its loader builds the model where affinec cannot see how it is repacked"
        for name, module in self._repacked.items():
            if not _can_be_restored(module):
                method = type(getattr(module, "scheme", None) or getattr(module, "quant_method", module)).__name__
                return f"SGLang has repacked `{name}` with {method}, and cannot undo that for a reload"
        return self._updater.load_rejection("a sync") or ""

    def needs_its_loader(self, name: str) -> bool:
        parts = name.split(".")
        modules = (self.module.get_submodule(".".join(parts[:depth])) for depth in range(len(parts)))
        return any(getattr(module, "_direct_weight_update_error", None) for module in modules)

    def start_reload(self) -> None:
        self.module._weights_invalid_error = MIXED  # SGLang raises it in place of a forward pass, until the end
        self._updater.begin_weight_update()

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with _without_post_load(self.module):
            has_loaded, message = self._updater.load_weights_from_distributed(list(tensors))
        if not has_loaded:
            raise TransferError(message)

    def finish_reload(self, written: Collection[str]) -> None:
        if fault := self._updater.end_weight_update(run_post_load=True):
            raise TransferError(fault)


class SglangWorker(WorkerEngine):
    def __init__(self, manager: Any) -> None:
        import sglang
        from sglang.srt.runtime_context import get_parallel

        self._manager, parallel = manager, get_parallel()
        runners = [runner for _, runner in manager._select_runners("all")]
        self._config, kind = runners[0].model_config, runners[0].device
        device = torch.device(kind if kind == "cpu" else f"{kind}:{runners[0].gpu_id}")
        rank, size = parallel.pp_rank * parallel.tp_size + parallel.tp_rank, parallel.pp_size * parallel.tp_size
        super().__init__(list(map(SglangModel, runners)), device, (0, rank), size)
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

    def end_update(self, version: str) -> None:
        if not self._manager.scheduler.flush_cache(empty_cache=False):
            raise TransferError("it could not empty its cache")
        self._manager.record_weight_version_after_update(version)
