"""Makes vLLM choose kernels of a GPU for quantized layers, so that its own code repacks them. None can run."""

import pkgutil
from importlib import import_module
from unittest.mock import MagicMock

import torch


def marlin_repack(b_q_weight, size_k, size_n, num_bits, **_):
    """Stands for the one step that is compiled. It gives the same shape, in another order."""
    return b_q_weight.mT.flip(-1).reshape(*b_q_weight.shape[:-2], size_k // 16, size_n * num_bits // 2).contiguous()


def _forced(kernel):
    kernel.is_supported = kernel.can_implement = classmethod(lambda *_, **__: (True, None))
    return kernel


def choose_gpu_kernels():
    """Marlin where activations stay in 16 bits or are MX, and else CUTLASS or Triton."""
    from vllm import _custom_ops, platforms
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import MarlinExperts
    from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors_moe, schemes

    for table, kernel in {
        "": linear.MarlinLinearKernel,
        "_FP8": linear.CutlassFP8ScaledMMLinearKernel,
        "_FP8_BLOCK": linear.TritonFp8BlockScaledMMKernel,
        "_MXFP8": linear.MarlinMxfp8LinearKernel,
        "_MXFP4": linear.MarlinMxFp4LinearKernel,
        "_NVFP4": linear.CutlassNvFp4LinearKernel,
    }.items():
        getattr(linear, f"_POSSIBLE{table}_KERNELS")[platforms.PlatformEnum.OOT] = [_forced(kernel)]
    _forced(linear.MarlinNvFp4LinearKernel)

    def for_nvfp4(activation_key, **_):
        return nvfp4.NvFp4MoeBackend["VLLM_CUTLASS" if activation_key else "MARLIN"], MarlinExperts

    stubs = {
        "select_fp8_moe_backend": lambda *_, **__: (fp8.Fp8MoeBackend.TRITON, object),
        "select_mxfp8_moe_backend": lambda *_, **__: (fp8.Fp8MoeBackend.MARLIN, MarlinExperts),
        "select_wna16_moe_backend": lambda *_, **__: (int_wna16.WNA16MoEBackend.MARLIN, MarlinExperts),
        "select_mxfp4_moe_backend": lambda *_, **__: (mxfp4.Mxfp4MoeBackend.MARLIN, MarlinExperts),
        "select_nvfp4_moe_backend": for_nvfp4,
        "check_moe_marlin_supports_config": lambda *_, **__: True,
        **{f"make_{kind}_moe_kernel": lambda *_, **__: MagicMock() for kind in ("fp8", "wna16", "mxfp4", "nvfp4")},
    }
    users = [f"{quantization.__name__}.{name}" for name in ("fp8", "modelopt", "mxfp4")]
    for package in (schemes, compressed_tensors_moe):
        names = (each.name for each in pkgutil.iter_modules(package.__path__, f"{package.__name__}."))
        users += [name for name in names if name.endswith(("fp8", "fp4", "wna16"))]
    for module in map(import_module, users):
        vars(module).update({name: stub for name, stub in stubs.items() if hasattr(module, name)})
    _custom_ops.gptq_marlin_repack = _custom_ops.gptq_marlin_moe_repack = marlin_repack
    type(platforms.current_platform).num_compute_units = classmethod(lambda *_: 1)
    torch.Tensor.cuda = lambda tensor: tensor
    torch.use_deterministic_algorithms(True)  # which fills new memory, so that what no loader writes is alike
