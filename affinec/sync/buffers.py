"""Memory that a sync allocates: many buffers in one piece."""

import math
import weakref
from collections.abc import Mapping
from typing import Any

import torch

from affinec.geometry.columns import ceildiv
from affinec.ir.layout import Shape

Buffers = Mapping[str, Any]
"""Tensors. A trainer has a `MergedShard` for a weight with an adapter."""

Forms = Mapping[str, tuple[Shape, torch.dtype]]

_ALIGNMENT = 256


def _padded(shape: Shape, dtype: torch.dtype) -> int:
    return ceildiv(math.prod(shape) * dtype.itemsize, _ALIGNMENT) * _ALIGNMENT


def bytes_for(forms: Forms) -> int:
    return sum(_padded(*form) for form in forms.values())


def laid_out(forms: Forms, memory: torch.Tensor) -> dict[str, torch.Tensor]:
    """Buffers of these shapes and dtypes, one after another in these bytes."""
    buffers, start = {}, 0
    for name, (shape, dtype) in forms.items():
        buffers[name] = memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
        start += _padded(shape, dtype)
    return buffers


def host_buffers(forms: Forms, beside_gpu: bool) -> dict[str, torch.Tensor]:
    """They are zeroed, so that the system has given the memory by now."""
    memory = torch.zeros(bytes_for(forms), dtype=torch.uint8, device="cpu")
    # torch's own pinned memory would be rounded up to a power of two. If pinning fails, copies are only slower.
    if beside_gpu and not int((cuda := torch.cuda.cudart()).cudaHostRegister(memory.data_ptr(), len(memory), 0)):
        weakref.finalize(memory.untyped_storage(), cuda.cudaHostUnregister, memory.data_ptr())
    return laid_out(forms, memory)


def wait_for_device(device: torch.device) -> None:
    """Returns when the work that this thread has queued there is done."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
