"""Native code that widens the bits of a floating type to f32 or f64, and rounds back to bits."""

from typing import Any

import numpy as np
from llvmlite import ir

from affinec.engines.host.jit import F16, F32, F64, I8, I32, Value
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.quant.scheme import Codes

_F8E4M3_LARGEST = 0x7E
_LAST_PLACE_IS_ONE = 1.5 * 2**23


def single_bits(number: float) -> int:
    return int(np.float32(number).view(np.int32))


def bits_type(dtype: DType) -> Any:
    return ir.IntType(8 * dtype.size)


def _bias(dtype: DType) -> int:
    return (1 << FLOAT_BITS[dtype][0] - 1) - 1


def _magnitude_mask(dtype: DType) -> int:
    """Every bit but the sign. It is also the NaN that is written."""
    return (1 << 8 * dtype.size - 1) - 1


def _infinity(dtype: DType) -> int:
    exponent, mantissa = FLOAT_BITS[dtype]
    return (1 << exponent) - 1 << mantissa


def widened(bits: Value, dtype: DType, wide: DType) -> Value:
    """The exact value of `bits`, as f32 or f64."""
    if dtype == DType.f64:
        return bits.to("bitcast", F64)
    single = _single(bits, dtype)
    return single.to("fpext", F64) if wide == DType.f64 else single


def _single(bits: Value, dtype: DType) -> Value:
    if dtype == DType.f32:
        return bits.to("bitcast", F32)
    if dtype == DType.bf16:
        return (bits.to("zext", I32) << 16).to("bitcast", F32)
    if dtype == DType.f8e5m2:
        return _single(bits.to("zext", bits_type(DType.f16)) << 8, DType.f16)
    if dtype == DType.f16 and bits.code.cpu.converts_f16:
        return bits.to("bitcast", F16).to("fpext", F32)
    mantissa, bias = FLOAT_BITS[dtype][1], _bias(dtype)
    bits = bits.to("zext", I32)
    magnitude = bits & _magnitude_mask(dtype)
    normal = (magnitude << 23 - mantissa) + (_bias(DType.f32) - bias << 23)
    subnormal = (magnitude.to("sitofp", F32) * 2.0 ** (1 - bias - mantissa)).to("bitcast", I32)
    special = magnitude > _F8E4M3_LARGEST if dtype == DType.f8e4m3 else magnitude >= _infinity(dtype)
    result = normal.where(magnitude < 1 << mantissa, subnormal).where(special, normal | _infinity(DType.f32))
    return (result | (bits ^ magnitude) << 32 - 8 * dtype.size).to("bitcast", F32)


def rounded(value: Value, wide: DType, dtype: DType) -> Value:
    """The bits of the `dtype` nearest to `value`, ties to even."""
    if dtype == wide:
        bits = value.to("bitcast", bits_type(dtype))
    elif dtype == DType.f32 or (dtype == DType.f16 and wide == DType.f32 and value.code.cpu.converts_f16):
        bits = value.to("fptrunc", F32 if dtype == DType.f32 else F16).to("bitcast", bits_type(dtype))
    elif dtype == DType.f8e4m3 and wide == DType.f32:
        bits = _small_float(value, *FLOAT_BITS[dtype], Codes.FP8.largest)
    else:
        bits = _rounded_as_integer(value, wide, dtype)
    return bits.where(value.is_nan(), _magnitude_mask(dtype)).to("trunc", bits_type(dtype))


def rounded_single(value: Value, dtype: DType) -> Value:
    """An f32 as the nearest `dtype`, and as f32 again."""
    return value if dtype == DType.f32 else widened(rounded(value, DType.f32, dtype), dtype, DType.f32)


def four_bit_code(value: Value, codes: Codes) -> Value:
    """The code nearest to an f32, in a byte."""
    if codes == Codes.FP4:
        return _small_float(value, 2, 1, codes.largest).where(value.is_nan(), 7).to("trunc", I8) & 15
    bits = value.to("bitcast", I32)
    magnitude = bits & _magnitude_mask(DType.f32)
    clamped = (magnitude.at_most(single_bits(8)) | bits ^ magnitude).to("bitcast", F32)
    counted = (clamped + (_LAST_PLACE_IS_ONE + 8)).to("bitcast", I32) - single_bits(_LAST_PLACE_IS_ONE)
    return counted.at_most(15).where(value.is_nan(), 15).to("trunc", I8)


def four_bit_value(code: Value, codes: Codes) -> Value:
    """The f32 of a code in a byte."""
    code = code.to("zext", I32)
    if codes == Codes.INT4:
        return (code - 8).to("sitofp", F32)
    magnitude = code & 7
    bits = ((magnitude << 22) + single_bits(0.5)).where(magnitude < 2, magnitude * single_bits(0.5))
    return (bits | (code ^ magnitude) << 28).to("bitcast", F32)


def _small_float(value: Value, exponent: int, mantissa: int, largest: float) -> Value:
    """The bits of any f32 but a NaN in a format that saturates. Only the lowest byte of each lane counts."""
    bits, dropped = value.to("bitcast", I32), 23 - mantissa
    least_normal = single_bits(2.0 ** (2 - 2 ** (exponent - 1)))
    magnitude = (bits & _magnitude_mask(DType.f32)).at_most(single_bits(largest))
    power = (magnitude & _infinity(DType.f32)).at_least(least_normal)
    # Adding a number whose last place is the format's makes the hardware round to a count of those places.
    anchor = power + ((dropped << 23) + -(least_normal >> dropped) % 256)
    places = (magnitude.to("bitcast", F32) + anchor.to("bitcast", F32)).to("bitcast", I32)
    sign = 1 << exponent + mantissa
    return places + (power >> dropped) | bits >> 31 - exponent - mantissa & sign


def _rounded_as_integer(value: Value, wide: DType, dtype: DType) -> Value:
    """The rounded bits of any value but a NaN, in lanes as wide as the value's."""
    mantissa, wide_mantissa = FLOAT_BITS[dtype][1], FLOAT_BITS[wide][1]
    dropped = wide_mantissa - mantissa

    def shortened(bits: Value) -> Value:
        return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1) >> dropped

    bits = value.to("bitcast", bits_type(wide))
    if _bias(wide) == _bias(dtype):
        return shortened(bits)
    magnitude = bits & _magnitude_mask(wide)
    rebias = _bias(wide) - _bias(dtype)
    largest = _F8E4M3_LARGEST if dtype == DType.f8e4m3 else _infinity(dtype)
    normal = (shortened(magnitude) - (rebias << mantissa)).at_most(largest)
    # Adding a power of two whose last place is the smallest subnormal makes the hardware round to a multiple of that.
    anchor = bits.like(rebias + 1 + dropped << wide_mantissa)
    anchored = magnitude.to("bitcast", value.element) + anchor.to("bitcast", value.element)
    subnormal = anchored.to("bitcast", bits.element) - anchor
    sign = (bits ^ magnitude) >> 8 * (wide.size - dtype.size)
    return normal.where(magnitude < rebias + 1 << wide_mantissa, subnormal) | sign
