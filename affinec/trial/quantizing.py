"""The schemes as plain torch on whole tensors: the oracle of `run --verify`. engines/table.py has the arithmetic."""

import math
from collections.abc import Mapping, Sequence

import torch

from affinec.ir.dtypes import DType
from affinec.ir.quantization import Quantization
from affinec.quant.scheme import Codes, Component, Quotient, Rule, Scheme

Components = Mapping[Component, torch.Tensor]

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device="cpu", dtype=torch.float32)
_E4M3 = torch.float8_e4m3fn


def in_torch(dtype: DType | None) -> torch.dtype:
    assert dtype is not None
    return getattr(torch, dtype.torch_name)


def _spread(factors: torch.Tensor, scheme: Scheme, shape: Sequence[int]) -> torch.Tensor:
    """The factor of each element."""
    rows, columns = (torch.arange(size) // step for size, step in zip(shape[-2:], scheme.block, strict=True))
    return factors[..., rows[:, None], columns]


def _global_scale(peak: torch.Tensor, rule: Rule, dtype: torch.dtype) -> torch.Tensor:
    scale = peak / 2688 if rule == Rule.MODELOPT else (2688 / peak.to(dtype).clamp(min=torch.finfo(dtype).tiny)).float()
    return torch.where(scale.isinf() | (scale == 0), 1, scale)


def _power_of_two(maxima: torch.Tensor, scheme: Scheme, dtype: torch.dtype) -> torch.Tensor:
    if scheme.rule == Rule.RCEIL:
        return (maxima / scheme.codes.largest).double().log2().ceil().clamp(min=-127).exp2().float()
    headroom = int(math.log2(scheme.codes.largest))
    if scheme.rule == Rule.EVEN and dtype == torch.float16:
        maxima = torch.where(maxima < 0.75 * 2**-14, 2**headroom, maxima.clamp(min=2**-14))
    power = maxima.double().log2().floor()
    power += (maxima / power.exp2() >= 1.75) & (scheme.rule == Rule.EVEN)
    return (power - headroom).clamp(min=-127).exp2().float()


def _scales(maxima: torch.Tensor, overall: torch.Tensor, scheme: Scheme, dtype: torch.dtype) -> torch.Tensor:
    """As f32. `overall` is the global scale."""
    if scheme.rule in (Rule.FP8, Rule.FP8_POWER_OF_TWO):
        scales = maxima.clamp(min=1e-4) / 448
        return scales if scheme.rule == Rule.FP8 else scales.double().log2().ceil().exp2().float()
    if scheme.rule == Rule.ABSMAX:
        scales = (maxima / (7.5 if scheme.codes == Codes.INT4 else 448)).to(dtype).float()
        return torch.where(scales == 0, torch.finfo(dtype).eps, scales)
    if scheme.rule == Rule.QAT:
        return (maxima / 7).clamp(min=1e-5)
    if scheme.rule == Rule.NVFP4:
        scales = (overall * (maxima / 6).to(dtype)).clamp(max=448).to(_E4M3).float()
        return torch.where(scales == 0, 0.125, scales)
    if scheme.rule == Rule.MODELOPT:
        scales = maxima / (6 * overall)
        return torch.where(scales == 0, 1, scales).clamp(2**-9, 448).to(_E4M3).float()
    return _power_of_two(maxima, scheme, dtype)


def _factors(scales: torch.Tensor, overall: torch.Tensor, rule: Rule) -> torch.Tensor:
    return scales / overall if rule == Rule.NVFP4 else scales * overall if rule == Rule.MODELOPT else scales


def _words(quotients: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if scheme.codes == Codes.FP8:
        return quotients.clamp(-448, 448).to(_E4M3)
    if scheme.codes == Codes.INT4:
        codes = (quotients.clamp(-8, 7).round() + 8).long()
    else:
        middles, magnitudes = (_FP4[1:] + _FP4[:-1]) / 2, quotients.abs().contiguous()
        below, above = (torch.bucketize(magnitudes, middles, right=right) for right in (False, True))
        negative = quotients.signbit() if scheme.quotient == Quotient.BY_RECIPROCAL else quotients < 0
        codes = torch.where(below % 2 == 0, below, above) + 8 * negative
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).contiguous().view(in_torch(scheme.word))


def quantized(x: torch.Tensor, quantization: Quantization, fused: Sequence[torch.Tensor] = ()) -> Components:
    """The components of an f32 tensor. `fused` has the others that share its global scale."""
    scheme, shape = quantization.scheme, tuple(x.shape)
    dtype = in_torch(quantization.dtype if quantization.dtype.size == 2 else DType.f32)
    x = x.mT if scheme.transposed else x
    maxima = x.abs()
    for axis, step in zip((-2, -1), scheme.block, strict=True):
        maxima = torch.stack([part.amax(axis) for part in maxima.split(min(step, x.shape[axis]), axis)], axis)
    peak = torch.stack([each.abs().amax((-2, -1), keepdim=True) for each in (x, *fused)]).amax(0)
    overall = _global_scale(peak, scheme.rule, dtype)
    scales = _scales(maxima, overall, scheme, dtype)
    factors = _factors(scales, overall, scheme.rule)
    if scheme.rule in (Rule.FLOOR, Rule.RCEIL):
        factors = torch.where(factors == 2**-127, 2**-126 if scheme.rule == Rule.FLOOR else 1, factors)
    factors = _spread(factors, scheme, x.shape)
    quotients = x * (1 / factors) if scheme.quotient == Quotient.BY_RECIPROCAL else x / factors
    quotients = quotients.to(in_torch(quantization.dtype)).float() if scheme.quotient == Quotient.ROUNDED else quotients
    made = (
        _words(quotients, scheme),
        scales.log2() + 127 if scheme.scale_dtype == DType.u8 else scales,
        overall,
        torch.tensor(shape),
    )
    return {
        each: tensor.to(in_torch(scheme.dtype_of(each, quantization.dtype))).reshape(scheme.shape_of(each, shape))
        for each, tensor in zip(Component, made, strict=True)
        if each in scheme.components
    }


def dequantized(components: Components, scheme: Scheme) -> torch.Tensor:
    """As f32."""
    values, scales = components[Component.VALUES], components[Component.SCALES]
    if scheme.codes != Codes.FP8:
        halves = (values.flatten(-2) if scheme.transposed else values).contiguous().view(torch.uint8).long()
        codes = torch.stack([halves % 16, halves // 16], -1).flatten(-2)
        values = codes - 8 if scheme.codes == Codes.INT4 else torch.cat([_FP4, -_FP4])[codes]
    scales = (scales.double() - 127).exp2() if scheme.scale_dtype == DType.u8 else scales
    overall = (
        components.get(Component.GLOBAL_SCALE, torch.ones(scales.shape[:-2])).float().view(*scales.shape[:-2], 1, 1)
    )
    x = values.float() * _spread(_factors(scales.float(), overall, scheme.rule), scheme, values.shape)
    return x.mT if scheme.transposed else x
