"""vLLM loads Hugging Face files by itself, and its parameters must be the preset's shards, bit for bit."""

import importlib
import os
import re
import sys
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
import transformers.utils
import vllm.platforms
from safetensors.torch import load_file
from vllm.platforms.cpu import CpuPlatform

from tests.frameworks.preset_cases import run_cases

MODELS = (
    "transformers",
    "mistral",
    "qwen3_moe",
    "mixtral",
    "deepseek_v2",
    "glm4_moe",
    "gpt_oss",
    "gemma3_mm",
    "qwen3_vl",
    "qwen3_5",
    "gemma4_mm",
)
CACHE_SCALE = re.compile(r"attn\.(q|k|v|prob)_scale$")  # in a quantized model, and in no file


class LoadingOnly(CpuPlatform):
    """No kernel runs, so the CPU platform is used as a plug-in would be."""

    _enum = vllm.platforms.PlatformEnum.OOT

    @classmethod
    def check_and_update_config(cls, config):
        pass

    @classmethod
    def get_device_communicator_cls(cls):
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


def without_sparse_kernels():
    """GLM-5's kernel of attention needs a GPU. The dense one has the same parameters, and the indexer stays."""
    kernel = importlib.import_module("vllm.model_executor.layers.attention.mla_attention").MLAAttention
    build = kernel.__init__
    kernel.__init__ = lambda *arguments, **options: build(*arguments, **options | {"use_sparse": False})


def without_fp8_kernels():
    """They need a GPU too. vLLM still builds and loads the layers."""
    fp8 = importlib.import_module("vllm.model_executor.layers.quantization.fp8")
    backends = importlib.import_module("vllm.model_executor.layers.fused_moe.oracle.fp8").Fp8MoeBackend
    fp8.init_fp8_linear_kernel = MagicMock()
    fp8.select_fp8_moe_backend = MagicMock(return_value=(backends.TRITON, None))


def import_vllm():
    vllm.platforms.current_platform = LoadingOnly()
    registry = importlib.import_module("vllm.model_executor.models.registry")
    registry._run_in_subprocess = lambda inspect: inspect()  # else each model costs a new Python
    importlib.import_module("vllm.model_executor.model_loader.utils")
    if not transformers.utils.is_torchvision_available():  # the vision models import it, and loading never calls it
        for part in ("", ".io", ".transforms", ".transforms.functional", ".transforms.v2", ".transforms.v2.functional"):
            sys.modules["torchvision" + part] = MagicMock()
    for model in MODELS:
        importlib.import_module(f"vllm.model_executor.models.{model}")


def check(folder, options, shards):
    from vllm import distributed
    from vllm.config import ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.model_executor.models import utils
    from vllm.utils.torch_utils import set_default_torch_dtype

    tp, pp, ep = (options.get(key, 1) for key in ("tp", "pp", "ep"))
    utils._model_to_pp_missing_layer_names.clear()  # by the id of a module, which a later model may have again
    os.environ["RANK"] = str(dist.get_rank())
    config = VllmConfig(
        model_config=ModelConfig(
            str(folder), skip_tokenizer_init=True, dtype="bfloat16", enforce_eager=True, max_model_len=32
        ),
        parallel_config=ParallelConfig(
            tensor_parallel_size=tp,
            pipeline_parallel_size=pp,
            data_parallel_size=max(1, ep // tp),
            enable_expert_parallel=ep > 1,
            distributed_executor_backend="external_launcher" if ep > tp else "mp",
        ),
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        distributed.init_distributed_environment(dist.get_world_size(), dist.get_rank(), "env://", 0, "gloo")
        distributed.initialize_model_parallel(tp, pp)
        model = initialize_model(config)
        loaded = model.load_weights(load_file(folder / "model.safetensors").items())
        distributed.destroy_model_parallel()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name in loaded}
    weights = {name: x.data for name, x in model.named_parameters() if not CACHE_SCALE.search(name)}
    return weights | buffers, shards, 0


if __name__ == "__main__":
    import_vllm()
    without_fp8_kernels()
    without_sparse_kernels()
    run_cases(check)
