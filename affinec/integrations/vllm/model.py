"""A vLLM worker and its models. `affinec/sync/engine.py` documents the methods.

vLLM reloads in one of two ways, which is fixed when it starts. *Directly*, from 0.35, it views each weight back into
the checkpoint's layout where it is. *Layerwise*, it gives one module at a time new memory, and copies the repacked
weights back.
"""

import contextlib
import fnmatch
import math
from collections import Counter
from collections.abc import Collection
from contextlib import AbstractContextManager
from types import MethodType
from typing import Any

import torch
import vllm
from torch.nn import Module
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload import layerwise, meta, sanitize
from vllm.model_executor.models import utils
from vllm.utils import nccl

from affinec.integrations.vllm.scheduler import lacking
from affinec.quant.recognise import is_calibrated
from affinec.sync.engine import Coverage, Reloadable, WorkerEngine
from affinec.sync.origin import ModelOrigin
from affinec.sync.skeleton import SkeletonCopier, loadable_tensors, without_memory
from affinec.sync.strided import Strided

TESTED_RELEASES = range(24, 37)
"""Of vLLM 0. This file and scheduler.py use parts that it does not promise to keep."""


def _require(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise lacking(f"{owner.__name__}.{name}")


class _VllmSkeleton(SkeletonCopier):
    def as_built(self, module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
        """vLLM keeps a record, but not of biases or of modules that were added later."""
        recorded, buffers = layerwise.get_layerwise_info(module).restore_metadata
        others = {name: each for name, each in module._parameters.items() if not recorded or name in meta.SKIP_TENSORS}
        built = {name: _as_reloaded(each, module._parameters.get(name)) for name, each in (others | recorded).items()}
        return built, buffers

    def attribute(self, value: Any, owner: Module) -> Any:
        while callable(value) and getattr(value, "__name__", None) == "online_process_loader":
            value = value.__wrapped__  # the wrapper would queue tensors for the real layer
        if isinstance(value, MethodType) and value.__self__ is sanitize.layer_ref_sentinel:
            value = MethodType(value.__func__, owner)
        return super().attribute(value, owner)

    def skeleton(self) -> Module:
        skeleton = super().skeleton()
        for module in skeleton.modules():
            # vLLM notes by a module's id which layers are on other stages, and an earlier skeleton may have had this.
            getattr(utils, "_model_to_pp_missing_layer_names", {}).pop(id(module), None)
            if getattr(vars(module).get("load_weights"), "_tracks_loads", False):
                del module.load_weights  # vLLM's wrapper, which calls the real model's
        return skeleton


def _as_reloaded(built: torch.Tensor | None, real: torch.Tensor | None) -> torch.Tensor | None:
    """A direct reload has a record of its own, which may differ."""
    if built is None or not (record := getattr(real, "_ckpt", None)):
        return built
    shape, strides, dtype = record[1][:3]
    return without_memory(built, like=torch.empty_strided(shape, strides, dtype=dtype, device="meta"))


class VllmModel(Reloadable):
    def __init__(self, module: Module, model_config: Any, vllm_config: Any, device: torch.device, prefix: str) -> None:
        super().__init__(module, model_config.hf_text_config)
        self._model_config, self._vllm_config, self._device, self._prefix = model_config, vllm_config, device, prefix
        self.writes_in_place = hasattr(reload, "direct") and reload.direct.reloads_directly(module)
        self._is_reloading = False

    def check(self) -> None:
        _require(layerwise, "get_layerwise_info", "initialize_layerwise_reload", "finalize_layerwise_reload")
        _require(meta, "SKIP_TENSORS")
        _require(sanitize, "layer_ref_sentinel")
        if self.writes_in_place:
            _require(reload, "start_reload", "finish_reload")
            _require(reload.direct, "mark_loaded", "_check_params_kept", "_checkpoint_views")
        else:
            _require(meta, "materialize_layer")
            _require(layerwise, "_layerwise_process")

    def skeleton(self) -> Module:
        return _VllmSkeleton(self.module).skeleton()

    def is_filled(self, name: str, weight: torch.Tensor, writes: Collection[Strided]) -> bool:
        """Loaders fill padding with constants, which counts as written, or they declare it."""
        written = Counter[int]()  # bytes, by the index on the first axis at which the writes start
        row = weight.nbytes // len(weight) if weight.ndim and weight.numel() else math.inf
        for each in writes:
            written[int(each.offset * each.dtype.itemsize // row)] += each.nbytes
        if hasattr(weight, "weight_loader_numel") or not getattr(weight, "fill_on_reload", False):
            return written.total() >= getattr(weight, "weight_loader_numel", weight.numel()) * weight.itemsize
        # Experts whose padding is not stated. Unless they come as one stack, each must get as much as the others.
        stacked = any(len(each.shape) == weight.ndim for each in writes)
        return stacked or (len(written) == len(weight) and len(set(written.values())) == 1)

    def _survives_sleep(self, name: str) -> bool:
        patterns = getattr(self._vllm_config.model_config, "sleep_preserve_parameter_names", ())
        return any(fnmatch.fnmatchcase(self._prefix + name, pattern) for pattern in patterns)

    def may_stay_unloaded(self, skeleton: Module, name: str, weight: torch.Tensor) -> bool:
        prefix, _, own_name = name.rpartition(".")
        module = self.module.get_submodule(prefix)
        is_recorded = own_name in {*layerwise.get_layerwise_info(module).restore_metadata[0], *meta.SKIP_TENSORS}
        is_loadable = is_recorded or hasattr(weight, "weight_loader")
        if not is_loadable and hasattr(module, "process_weights_after_loading"):
            return True  # it is derived from others, as latent attention's are
        if loaded_at_start := vars(skeleton).get("_required_params"):
            tied = dict(skeleton.named_parameters(remove_duplicate=False)) | dict(skeleton.named_buffers())
            return not any(tied.get(each) is weight for each in loaded_at_start)
        # The server began with dummy weights, or kept no record. These are the kinds that vLLM lets a checkpoint lack.
        method = getattr(module, "quant_method", None)
        computed_scale = getattr(method, "uses_meta_device", False) and "scale" in own_name
        is_optional = isinstance(method, BaseKVCacheMethod) or is_calibrated(name) or not weight.numel()
        return not isinstance(weight, torch.nn.Parameter) or is_optional or computed_scale

    def is_declared_frozen(self, name: str) -> bool:
        return self._survives_sleep(name)

    def why_not_frozen(self, name: str) -> str:
        if self._vllm_config.load_config.load_format == "dummy":
            return "the server was started with dummy weights"
        if self._vllm_config.model_config.enable_sleep_mode and not self._survives_sleep(name):
            return "sleep may discard it: name it in the server's --sleep-preserve-parameter-names"
        return ""

    def why_not_reloadable(self, coverage: Coverage) -> str:
        for module in self.module.modules():
            if hasattr(module, "validate_weight_reload"):
                module.validate_weight_reload()
            has_scales = isinstance(getattr(module, "quant_method", None), BaseKVCacheMethod)
            is_quantized = getattr(module, "kv_cache_dtype", "auto") not in ("auto", "float16", "bfloat16")
            if has_scales and is_quantized and self._vllm_config.load_config.load_format == "dummy":
                return (
                    "its quantized KV cache has dummy scales, which no update replaces: "
                    "start it without `--load-format dummy`, or without `--kv-cache-dtype`"
                )
        for option in ("draft_lm_head_quantization", "prefill_context_kv_only") if self._prefix else ():
            if getattr(self._vllm_config.speculative_config, option, None):
                return f"its draft model cannot be updated with `{option}`: name the draft's tensors in ignore="
        return ""

    def weights(self) -> dict[str, torch.Tensor]:
        restored = {}
        if not self._is_reloading:
            reload.direct._check_params_kept(self.module)
            restored = {id(repacked): view for repacked, view in reload.direct._checkpoint_views(self.module)}
        return {name: restored.get(id(each), each) for name, each in loadable_tensors(self.module)}

    def start_reload(self, coverage: Coverage) -> None:
        getattr(reload, "start_reload", layerwise.initialize_layerwise_reload)(self.module)
        self._is_reloading = True

    def open_module(self, module: Module) -> None:
        meta.materialize_layer(module, layerwise.get_layerwise_info(module))

    def close_module(self, module: Module) -> None:
        info = layerwise.get_layerwise_info(module)
        if info.can_load():  # or the module takes no part in reloads, and was written where it is
            layerwise._layerwise_process(module, info)

    def finish_reload(self, written: Collection[str]) -> None:
        self._is_reloading = False
        for name in written if self.writes_in_place else ():
            reload.direct.mark_loaded(self.module, name)
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(self.module, self._model_config, self._device)
        else:
            layerwise.finalize_layerwise_reload(self.module, self._model_config)

    def abort_reload(self) -> None:
        """A layerwise reload would add the next update's tensors to those that it still holds."""
        if self._is_reloading and not self.writes_in_place:
            self.finish_reload(())


def _draft_of(runner: Any) -> Module | None:
    if hasattr(runner, "get_draft_model"):
        return runner.get_draft_model()
    draft: Any = getattr(getattr(runner, "drafter", None), "model", None)
    return draft.unwrap() if hasattr(draft, "unwrap") else draft  # from its CUDA graphs


class VllmWorker(WorkerEngine):
    models: list[VllmModel]

    def __init__(self, worker: Any) -> None:
        self._config = config = worker.vllm_config
        runner, parallel, device = worker.model_runner, config.parallel_config, torch.device(worker.device)
        models = [VllmModel(runner.get_model(), config.model_config, config, device, "")]
        if draft := _draft_of(runner):
            models.append(VllmModel(draft, config.speculative_config.draft_model_config, config, device, "draft."))
        place = parallel.data_parallel_index, worker.rank % parallel.world_size
        super().__init__(models, device, place, parallel.world_size)
        major, minor, *_ = vllm.__version__.split(".")
        self.is_tested = major == "0" and minor in map(str, TESTED_RELEASES)

    def origin(self) -> ModelOrigin:
        model = self._config.model_config
        return ModelOrigin(model.model, model.revision, model.hf_config, model.dtype)

    def check(self) -> None:
        for model in self.models:
            model.check()

    def configured(self) -> AbstractContextManager[object]:
        return set_current_vllm_config(self._config)

    def connecting(self) -> AbstractContextManager[object]:
        """VLLM_BATCH_INVARIANT pins some of NCCL's settings, and a peer that lacks them would hang."""
        return getattr(nccl, "unpinned_nccl_env", contextlib.nullcontext)()
