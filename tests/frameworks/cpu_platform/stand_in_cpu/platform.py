"""vLLM's CPU platform, with the runner that it keeps for machines without Triton."""

import os
from importlib import import_module
from unittest.mock import patch

import torch
from vllm.platforms.cpu import CpuPlatform

from stand_in_cpu.kernels import KERNELS, fill_slots


def pretend_to_repack():
    """Linear layers keep their weights' columns in reverse, under the same name and shape."""
    from vllm.model_executor.layers.linear import UnquantizedLinearMethod

    def repack(_, layer):
        layer.weight.data.copy_(layer.weight.flip(1))

    def apply(_, layer, inputs, bias=None):
        return torch.nn.functional.linear(inputs.flip(-1), layer.weight, bias)

    UnquantizedLinearMethod.process_weights_after_loading, UnquantizedLinearMethod.apply = repack, apply


class StandInCpu(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for the CPU."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        has_own_runner = hasattr(CpuPlatform, "uses_standalone_cpu_model_runner")  # from vLLM 0.35
        operations = import_module("vllm._cpu_ops" if has_own_runner else "vllm._custom_ops")
        for kernel in KERNELS:
            setattr(operations, kernel.__name__, kernel)
        if not has_own_runner:
            torch.ops._C.compute_slot_mapping_kernel_impl, torch.ops._C.silu_and_mul = fill_slots, None
        if os.environ.get("STAND_IN_REPACKS"):
            pretend_to_repack()
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        torch.compiler.set_stance("force_eager")  # vLLM compiles some helpers even when eager, which takes minutes
        config.compilation_config.custom_ops = ["none"]
        if has_own_runner:
            config.kernel_config.enable_jit_warmup = False
        with patch("vllm.triton_utils.HAS_TRITON", has_own_runner):
            super().check_and_update_config(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # workers inherit the kernels, and start sooner
