"""The kernel that makes scales and factors. `engines/table.py` has its arithmetic, under `SCALE_RUN`.

It compares magnitudes by their bits, so that a NaN is the largest of all.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from affinec.engines.host.floats import bits_type, rounded, rounded_single, single_bits, widened
from affinec.engines.host.jit import F32, I8, I32, Code, Cpu, Value
from affinec.engines.table import SCALE_RUN, ScaleWork
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.quant.scheme import Codes, Rule

_INFINITY, _MANTISSA = single_bits(math.inf), (1 << 23) - 1
_LEAST_POWER = 2.0**-127


class ScaleKernel(NamedTuple):
    """The fields of a record that a kernel's code depends on."""

    work: ScaleWork
    rule: Rule
    codes: Codes
    dtype: DType
    scale_type: DType


@cache
def scale_kernel(work: int, rule: int, codes: int, dtype: int, scale_type: int) -> Callable[[Cpu], Code]:
    """Writes the function of two addresses, between which it runs those records that have these fields."""
    return partial(_kernel, ScaleKernel(ScaleWork(work), Rule(rule), Codes(codes), DType(dtype), DType(scale_type)))


def _kernel(kernel: ScaleKernel, cpu: Cpu) -> Code:
    code = Code(cpu, 2)
    for address in code.range(code.arguments[0], code.arguments[1], SCALE_RUN.itemsize):
        run = {name: (address + 8 * number).load() for number, name in enumerate(SCALE_RUN.names or ())}
        first, *others = (run[name].equals(int(value)) for name, value in kernel._asdict().items())
        for other in others:
            first &= other
        with code.when(first):
            done = code.i64(0)
            for lanes in (16, 1):
                with code.loop(done, run["count"] - (lanes - 1)) as loop:
                    _make(kernel, run, loop.index, lanes)
                    loop.advance(loop.index + lanes)
                done = loop.index
    return code


def _make(kernel: ScaleKernel, run: dict[str, Value], index: Value, lanes: int) -> None:
    stored = kernel.scale_type
    has_global = kernel.rule in (Rule.NVFP4, Rule.MODELOPT) and kernel.work != ScaleWork.GLOBAL
    global_scale = (run["global_scale"].load(F32) if has_global else index.code.constant(F32, [1])).spread(lanes)
    if kernel.work == ScaleWork.STORED:
        bits = (run["read"] + index * stored.size).load(bits_type(stored), lanes)
        scale = _power(bits.to("zext", I32)) if stored == DType.u8 else widened(bits, stored, DType.f32)
        (run["factors"] + index * 4).store(_with_global(kernel.rule, scale, global_scale))
        return
    maximum = (run["read"] + index * 4).load(F32, lanes)
    scale = _global_scale(kernel, maximum) if kernel.work == ScaleWork.GLOBAL else _scale(kernel, maximum, global_scale)
    if kernel.rule not in (Rule.FP8, Rule.FP8_POWER_OF_TWO):
        scale = scale.where(_bits(maximum) >= _INFINITY, math.nan)
    bits = (_bits(scale) >> 23).to("trunc", I8) if stored == DType.u8 else rounded(scale, DType.f32, stored)
    (run["scales"] + index * stored.size).store(bits)
    if kernel.work == ScaleWork.BLOCKS:
        (run["factors"] + index * 4).store(_factor(kernel, maximum, scale, global_scale))


def _bits(value: Value) -> Value:
    return value.to("bitcast", I32)


def _at_least(value: Value, least: float) -> Value:
    return _bits(value).at_least(single_bits(least)).to("bitcast", F32)


def _instead_of(number: float, value: Value, other: float) -> Value:
    return value.where(_bits(value).equals(single_bits(number)), other)


def _power(exponent: Value) -> Value:
    """The f32 that a scale in a byte stands for."""
    return _at_least((exponent << 23).to("bitcast", F32), _LEAST_POWER).where(exponent.equals(255), math.nan)


def _global_scale(kernel: ScaleKernel, maximum: Value) -> Value:
    if kernel.rule == Rule.MODELOPT:
        return _instead_of(0, maximum / 2688, 1)
    least_normal = 2.0 ** (2 - 2 ** (FLOAT_BITS[kernel.dtype][0] - 1))
    inverse = rounded_single(maximum.like(1) / _at_least(maximum, least_normal), kernel.dtype)
    return _instead_of(math.inf, rounded_single(inverse * 2688, kernel.dtype), 1)


def _scale(kernel: ScaleKernel, maximum: Value, global_scale: Value) -> Value:
    rule, dtype = kernel.rule, kernel.dtype
    if rule in (Rule.FP8, Rule.FP8_POWER_OF_TWO):
        scale = _at_least(maximum, 1e-4) / 448
        power = (_bits(scale) + _MANTISSA & _INFINITY).to("bitcast", F32)
        return scale if rule == Rule.FP8 else scale.where(_bits(maximum) < _INFINITY, power)
    if rule == Rule.ABSMAX:
        scale = rounded_single(maximum / (7.5 if kernel.codes == Codes.INT4 else 448), dtype)
        return _instead_of(0, scale, 2.0 ** -FLOAT_BITS[dtype][1])
    if rule == Rule.QAT:
        return _at_least(maximum / 7, 1e-5)
    if rule == Rule.NVFP4:
        return _instead_of(0, rounded_single(global_scale * rounded_single(maximum / 6, dtype), DType.f8e4m3), 0.125)
    if rule == Rule.MODELOPT:
        return rounded_single(_at_least(_instead_of(0, maximum / (global_scale * 6), 1), 2.0**-9), DType.f8e4m3)
    return _power(_exponent(kernel, maximum))


def _exponent(kernel: ScaleKernel, maximum: Value) -> Value:
    """Of a scale that is a power of two."""
    if kernel.rule == Rule.RCEIL:
        bits = _bits(maximum / kernel.codes.largest)
        return (bits + _MANTISSA >> 23).where(bits <= single_bits(_LEAST_POWER), 0)
    bits, headroom = _bits(maximum), int(math.log2(kernel.codes.largest))
    if kernel.rule == Rule.EVEN and kernel.dtype == DType.f16:
        # compressed-tensors rounds the bits of the f16. A subnormal becomes the least normal, or has the scale 1.
        bits = bits.at_least(single_bits(2.0**-14)).where(bits < single_bits(0.75 * 2**-14), single_bits(2**headroom))
    return ((bits + (1 << 21 if kernel.rule == Rule.EVEN else 0) >> 23) - headroom).at_least(0)


def _with_global(rule: Rule, scale: Value, global_scale: Value) -> Value:
    return scale / global_scale if rule == Rule.NVFP4 else scale * global_scale if rule == Rule.MODELOPT else scale


def _factor(kernel: ScaleKernel, maximum: Value, scale: Value, global_scale: Value) -> Value:
    if kernel.rule == Rule.EVEN:  # a thread that flushes subnormals would else divide zero by zero
        return scale.where(_bits(maximum).equals(0), 1)
    if kernel.rule == Rule.FLOOR:
        return _at_least(scale, 2 * _LEAST_POWER)
    if kernel.rule == Rule.RCEIL:
        return _instead_of(_LEAST_POWER, scale, 1)
    return _with_global(kernel.rule, scale, global_scale)
