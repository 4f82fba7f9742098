"""Block-scaled FP8 as plain torch on whole tensors: the oracle of `run --verify`."""

import torch

from affinec.ir.quantization import BlockQuantization


def _spread(scales: torch.Tensor, block: tuple[int, int], shape: torch.Size) -> torch.Tensor:
    """The scale of each element."""
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], block, strict=True))
    return scales[..., rows[:, None], columns]


def quantized(x: torch.Tensor, quantization: BlockQuantization) -> tuple[torch.Tensor, torch.Tensor]:
    """The values and the scales of an f32 tensor."""
    maxima = x.abs()
    for axis, step in zip((-2, -1), quantization.block, strict=True):
        maxima = torch.stack([part.amax(axis) for part in maxima.split(step, axis)], axis)
    scales = maxima.clamp(min=1e-4) / 448
    if quantization.power_of_two:
        scales = torch.exp2(torch.log2(scales.double()).ceil()).float()
    return (x * _spread(1 / scales, quantization.block, x.shape)).to(torch.float8_e4m3fn), scales


def dequantized(values: torch.Tensor, scales: torch.Tensor, quantization: BlockQuantization) -> torch.Tensor:
    return values.float() * _spread(scales.float(), quantization.block, values.shape)
