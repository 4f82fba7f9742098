"""Changes to a server under test. Each runs in its first process, which the workers are forks of."""

import hashlib
import json
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.frameworks.vllm_kernels import marlin_repack


def obey_files(folder):
    """While `slow` exists there, each step takes 50 ms. While `refuse` or `fail` does, the last worker's update fails:
    before it is touched, or as it repacks. A paused worker rests, where SGLang's would keep a core busy."""
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
    from sglang.srt.runtime_context import get_parallel

    def rest_in_a_step(name):
        time.sleep(0.05 * Path(folder, name).exists())

    def fail_on_last_worker(name):
        at = get_parallel()
        if Path(folder, name).exists() and (at.pp_rank + 1, at.tp_rank + 1) == (at.pp_size, at.tp_size):
            raise MemoryError("a pretended fault")

    _before(Scheduler, "run_batch", lambda: rest_in_a_step("slow"))
    _before(Scheduler, "wait_for_launched_forward", lambda: fail_on_last_worker("refuse"))
    _before(WeightUpdater, "end_weight_update", lambda: fail_on_last_worker("fail"))
    rest_while_paused()


def hold_requests_asleep():
    """As with `--enable-memory-saver`, which needs a GPU. No memory is really released here."""
    from sglang.srt.managers.scheduler import KVReleaseGate, Scheduler

    def make_gate(scheduler):
        scheduler.kv_release_gate = KVReleaseGate(offload_tags=scheduler.weight_updater.offload_tags)

    Scheduler.maybe_init_kv_release_gate = make_gate


def rest_while_paused():
    from sglang.srt.managers.scheduler import Scheduler

    _before(Scheduler, "_record_scheduler_state_for_paused_engine", lambda: time.sleep(0.002))


def _before(owner, name, step):
    method = getattr(owner, name)

    def with_step(*arguments, **keywords):
        step()
        return method(*arguments, **keywords)

    setattr(owner, name, with_step)


def report_bits(folder):
    """At `/weights_checker` each worker writes a digest and the address of every tensor, derived ones included."""
    from sglang.srt.managers.io_struct import CheckWeightsReqOutput
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
    from sglang.srt.runtime_context import get_parallel

    def check_weights(manager, _):
        digests = {
            f"{role}.{prefix}.{name}": [_digest(tensor), tensor.data_ptr()]
            for role, runner in manager._select_runners()
            for prefix, module in runner.model.named_modules()
            for name, tensor in _attributes(module).items()
            if isinstance(tensor, torch.Tensor)
        }
        file = Path(folder, f"{get_parallel().pp_rank}-{get_parallel().tp_rank}.part")
        file.write_text(json.dumps(digests))
        file.rename(file.with_suffix(".bits"))
        return CheckWeightsReqOutput(success=True, message="")

    SchedulerWeightUpdaterManager.check_weights = check_weights
    rest_while_paused()


def _attributes(module):
    found = vars(module) | module._parameters | module._buffers
    for helper in ("quant_method", "scheme"):
        found |= {f"{helper}.{name}": x for name, x in getattr(found.get(helper), "__dict__", {}).items()}
    return found


def without_image_processor():
    """A tiny model has no files for one."""
    from sglang.srt.managers import tokenizer_manager

    for name in ("import_processors", "register_token_space_models", "get_processor_wrapper", "get_mm_processor"):
        setattr(tokenizer_manager, name, _nothing)


def _digest(tensor):
    values = tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
    return f"{tensor.dtype} {tuple(tensor.shape)} {hashlib.sha256(values.numpy()).hexdigest()}"


def load_as_on_a_gpu():
    """On a CPU, SGLang pads the model, its loaders take branches of their own, and FP8 asks for AMX."""
    from sglang.srt.layers import linear, parameter
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.model_executor import model_runner
    from sglang.srt.models import qwen3_5, qwen3_next

    model_runner.adjust_config_with_unaligned_cpu_tp = lambda config, *_: config
    linear._is_cpu = parameter._is_cpu = fp8._is_cpu = FusedMoE.use_padded_loading = False
    qwen3_5._is_cpu = qwen3_next._is_cpu = False


def choose_gpu_kernels():
    """Quantized layers take the methods of a GPU, and SGLang's own code repacks them. Marlin's compiled step has a
    stand-in, which gives the same shape in another order."""
    from sglang.srt.layers.quantization import marlin_utils_fp4, modelopt_quant, mxfp4
    from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
    from sglang.srt.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w4a4_nvfp4_moe,
        compressed_tensors_w8a8_fp8,
        compressed_tensors_wNa16,
        compressed_tensors_wNa16_moe,
    )

    def repack(b_q_weight, perm, size_k, size_n, num_bits):
        return marlin_repack(b_q_weight, size_k, size_n, 4)

    compressed_tensors._is_cpu = compressed_tensors_w8a8_fp8._is_cpu = False
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    compressed_tensors_wNa16.gptq_marlin_repack = marlin_utils_fp4.gptq_marlin_repack = repack
    compressed_tensors_wNa16_moe.gptq_marlin_moe_repack = repack
    compressed_tensors_wNa16._check_marlin_supports_padded_shape = _nothing
    blackwell = SimpleNamespace(is_blackwell=True, is_sm100=True, is_sm90=False, is_sm120=False)
    for module in (modelopt_quant, mxfp4, compressed_tensors_w4a4_nvfp4_moe):
        module.get_platform = lambda: blackwell
    modelopt_quant.ModelOptNvFp4FusedMoEMethod.create_moe_runner = _without_a_runner
    compressed_tensors_w4a4_nvfp4_moe.CompressedTensorsW4A4Nvfp4MoE.create_moe_runner = _without_a_runner
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=1)
    torch.Tensor.cuda = lambda tensor: tensor
    torch.use_deterministic_algorithms(True)  # which fills new memory, so that what no loader writes is alike


def marlin_for_fp8():
    """As on GPUs before Ada."""
    from sglang.srt.layers.quantization import fp8, marlin_utils_fp8

    fp8.Fp8LinearMethod.use_marlin = property(lambda _: True, _nothing)
    marlin_utils_fp8.gptq_marlin_repack = lambda perm, **others: marlin_repack(**others)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(multi_processor_count=1)


def _without_a_runner(method, _, config):
    method.moe_runner_config = config


def draft_without_kernels():
    """It is loaded, and shares the model's embedding and head, but cannot run."""
    from sglang.srt.mem_cache import memory_pool
    from sglang.srt.speculative.eagle_worker_v2 import EAGLEWorkerV2

    torch.cuda.synchronize = memory_pool.copy_all_layer_kv_cache_func = _nothing
    EAGLEWorkerV2.init_attention_backends = EAGLEWorkerV2.init_cuda_graphs = _nothing


def without_pinned_memory():
    """LoRA asks for it."""
    torch.Tensor.pin_memory = lambda tensor: tensor
    for name in ("tensor", "zeros", "empty"):
        make = getattr(torch, name)
        setattr(torch, name, lambda *arguments, make=make, pin_memory=False, **more: make(*arguments, **more))


def _nothing(*_, **__):
    return None


def repack_experts():
    """It interleaves gate and up in place, as one of SGLang's GPU paths does. As others do, it runs only once, keeps a
    tensor on its method, and chooses a kernel by the values."""
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

    def repack(method, layer):
        if not getattr(method, "is_done", False):
            weight = layer.w13_weight
            weight.data.copy_(weight.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2).clone())
            method.is_done, method.largest = True, weight.max().expand(2)
            layer.is_small = bool(weight.max() < 100)

    UnquantizedFusedMoEMethod.process_weights_after_loading = repack


def with_free_memory(file):
    """The file has the number of bytes. A worker keeps no memory between updates."""
    from affinec.integrations.sglang import model

    model.MOST_STAGED_BYTES, model._free_bytes = 0, lambda _: int(file.read_text())


def as_a_later_release():
    import sglang

    sglang.__version__ = "9.0.0"


def derive_in_the_loader():
    """Qwen3's final norm gets a copy that only `load_weights` refreshes, by a way that no trace sees, and says so.

    The model also gets a `post_load_weights` that must not run twice.
    """
    from sglang.srt.models.qwen3 import Qwen3ForCausalLM

    load_weights = Qwen3ForCausalLM.load_weights

    def load_and_derive(model, weights):
        load_weights(model, weights)
        model.post_load_weights()
        norm = model.model.norm
        if not norm.weight.is_meta:
            norm.doubled = torch.mul(norm.weight, 2, out=getattr(norm, "doubled", None))
            norm._direct_weight_update_error = "only the loader refreshes `doubled`"

    Qwen3ForCausalLM.load_weights = load_and_derive
    Qwen3ForCausalLM.post_load_weights = lambda model: model.lm_head.weight.data.mul_(2)
