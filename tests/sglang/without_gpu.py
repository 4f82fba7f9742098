"""Import this before SGLang, which then runs its plain PyTorch paths on a CPU.

SGLang imports its GPU packages wherever it runs. They are replaced by placeholders, under which kernels can be declared
but not launched.
"""

import os
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0|0|0",
}
ABSENT = {"triton", "sgl_kernel", "torchvision", "soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess"}

# Qwen3.5 and Qwen3-Next name these operators as they are imported.
_OPERATORS = (
    *("sigmoid_mul", "gdn_gating", "sigmoid_gating_delta_rule_update", "qkvzba_split_reshape_cat_contiguous"),
    *("qk_gemma_rmsnorm", "qk_gemma_rmsnorm_with_gate"),
)


class _CompileTimeInt(int):
    @property
    def value(self):
        return int(self)


class _Placeholder(ModuleType):
    """A module, a decorator, a kernel, a type or a base class, as its user likes."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _WORKING.get(name) or _Placeholder(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        if self.__name__.startswith(("sgl_kernel", "triton.runtime.driver")):
            self._refuse()
        return _Placeholder(f"{self.__name__}()")

    def _refuse(self, *_):
        raise RuntimeError(f"{self.__name__} needs a GPU")

    __getitem__ = _refuse  # which launches one of Triton's kernels
    __or__ = __ror__ = lambda self, _: self

    def __mro_entries__(self, _):
        return ()


class _Constexpr(_Placeholder):
    def __call__(self, value):
        return _CompileTimeInt(value) if type(value) is int else value


_WORKING = {
    "constexpr": _Constexpr("triton.language.constexpr"),
    "cdiv": lambda count, size: (count + size - 1) // size,
    "next_power_of_2": lambda count: 2 ** max(count - 1, 0).bit_length(),
}


class _PlaceholderImporter(MetaPathFinder, Loader):
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if {name, name.partition(".")[0]} & ABSENT else None

    def create_module(self, spec):
        return _Placeholder(spec.name)

    def exec_module(self, module):
        module.__version__ = "3.6.0"


def _install():
    os.environ.update(ENVIRONMENT)
    # These look for the real packages once, and must not find the placeholders.
    import torch._dynamo
    import torch._inductor.runtime.triton_compat
    import transformers.utils

    transformers.utils.is_torchvision_available()
    sys.meta_path.insert(0, _PlaceholderImporter())
    for name in _OPERATORS:
        setattr(torch.ops.sgl_kernel, f"fused_{name}_cpu", _Placeholder(f"sgl_kernel.{name}"))


_install()
