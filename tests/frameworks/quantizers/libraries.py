"""Each scheme as its own library computes it. The install puts those apart, as other frameworks would import them."""

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from affinec.quant.configs import Settings, with_settings
from affinec.quant.scheme import Rule, Scheme


def _compressor(scheme):
    """The one that compressed-tensors takes for the config that affinec writes."""
    config = QuantizationConfig.model_validate(with_settings({}, Settings(scheme))["quantization_config"])
    return BaseCompressor.get_value_from_registry(config.format), config.config_groups["group_0"]


def _compressed_tensors(x, scheme, fused):
    compressor, group = _compressor(scheme)
    state, groups = {"weight": x}, x.unflatten(-1, (-1, group.weights.group_size or x.shape[-1]))
    if scheme.rule == Rule.NVFP4:
        low, high = (torch.stack([end(each) for each in (x, *fused)]) for end in (torch.min, torch.max))
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    overall = state.get("weight_global_scale")
    state["weight_scale"], _ = calculate_qparams(groups.amin(-1), groups.amax(-1), group.weights, overall)
    state = compressor.compress(state, group)
    return [state["weight" + suffix] for suffix in scheme.components.values()]


def _torchao(x, scheme):
    dtype = torch.float8_e4m3fn if scheme.pack == 1 else torch.float4_e2m1fn_x2
    scales, values = to_mx(x.float().contiguous(), dtype, 32, ScaleCalculationMode[scheme.rule.name])
    return [values, scales.view(torch.uint8)]


def _modelopt(x, fused):
    overall = torch.stack([NVFP4QTensor.get_weights_scaling_factor_2(each) for each in (x, *fused)]).max()
    packed, scales, overall = NVFP4QTensor.quantize(x, 16, weights_scaling_factor_2=overall)
    return [packed._quantized_data, scales, overall]


def _qat(x, group):
    """slime's own kernel needs a GPU, so this is its formula."""
    groups = x.float().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).clamp(min=1e-5)
    values = (groups / scales).round().flatten(-2).to(torch.int8)
    return [pack_to_int32(values, 4), scales.squeeze(-1).to(x.dtype), torch.tensor(x.shape)]


def by_its_library(x, text, fused=()):
    """The components of a matrix, or for gpt-oss of a stack, in the order of the scheme's."""
    scheme = Scheme.parse(text)
    if scheme.transposed:
        values, scales = by_its_library(
            x.mT.flatten(0, -2), str(Scheme.parse("mxfp4:format=compressed_tensors", scheme))
        )
        return [values.view(*x.mT.shape[:-1], -1, 16), scales.view(*x.mT.shape[:-1], -1)]
    if scheme.rule in (Rule.FLOOR, Rule.RCEIL):
        return _torchao(x, scheme)
    if scheme.rule == Rule.QAT:
        return _qat(x, scheme.block[1])
    return _modelopt(x, fused) if scheme.rule == Rule.MODELOPT else _compressed_tensors(x, scheme, fused)


def restored_by_its_library(parts, text):
    """In bf16."""
    scheme = Scheme.parse(text)
    if scheme.transposed:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        return convert_moe_packed_tensors(*parts)
    if scheme.rule == Rule.MODELOPT:
        packed = NVFP4QTensor(torch.Size(scheme.weight_shape(parts[0].shape)), torch.bfloat16, parts[0])
        return packed.dequantize(scale=parts[1], double_scale=parts[2], block_sizes={-1: 16})
    compressor, group = _compressor(scheme)
    state = {"weight" + suffix: part for suffix, part in zip(scheme.components.values(), parts, strict=True)}
    return compressor.decompress(state, group)["weight"].bfloat16()
