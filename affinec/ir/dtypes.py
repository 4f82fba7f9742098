"""Element types."""

import math
from enum import IntEnum

import numpy as np

from affinec.errors import InvalidMapError, suggest


class DType(IntEnum):
    """The values are the codes in program files and in copy tables, so they never change."""

    f64 = 0
    f32 = 1
    f16 = 2
    bf16 = 3
    f8e4m3 = 4
    f8e5m2 = 5
    i64 = 6
    i32 = 7
    i16 = 8
    i8 = 9
    u8 = 10
    bool = 11

    # These are only copied, and files that name one have a version of their own.
    u16 = 12
    u32 = 13
    u64 = 14
    c32 = 15
    c64 = 16
    c128 = 17
    f8e4m3fnuz = 18
    f8e5m2fnuz = 19
    f8e8m0 = 20
    f4e2m1x2 = 21  # an element is a byte with two values
    f6e2m3bytes = 22  # an element is one of three bytes that hold four values
    f6e3m2bytes = 23
    bits1x8 = 24
    bits2x4 = 25
    bits4x2 = 26
    bits8 = 27
    bits16 = 28

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return _SIZES[self]

    @property
    def torch_name(self) -> str:
        return _TORCH_NAMES[self]


_SIZES = (8, 4, 2, 2, 1, 1, 8, 4, 2, 1, 1, 1, 2, 4, 8, 4, 8, 16, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 2)
_TORCH_NAMES = (
    *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
    *("int64", "int32", "int16", "int8", "uint8", "bool"),
    *("uint16", "uint32", "uint64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2", "f6e2m3bytes", "f6e3m2bytes"),
    *("bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
)
_TORCH_ALIASES = {
    "double": DType.f64,
    "float": DType.f32,
    "half": DType.f16,
    "long": DType.i64,
    "int": DType.i32,
    "short": DType.i16,
}

SIZES = np.array(_SIZES, dtype=np.int64)
"""Bytes an element, by code."""

NAMES: dict[str, DType] = {d.name: d for d in DType} | {d.torch_name: d for d in DType} | _TORCH_ALIASES

COPY_ONLY = frozenset(dtype for dtype in DType if dtype > DType.bool)
"""Engines do not know these. They are given integers of the same width."""

WITHOUT_TORCH_NAME = (DType.f6e2m3bytes, DType.f6e3m2bytes)
"""Only safetensors has these."""

FLOAT_BITS = {
    DType.f64: (11, 52),
    DType.f32: (8, 23),
    DType.f16: (5, 10),
    DType.bf16: (8, 7),
    DType.f8e4m3: (4, 3),
    DType.f8e5m2: (5, 2),
}
"""The exponent and mantissa bits of each floating type that can be cast."""

LARGEST = {dtype: (2 - 2.0**-m) * 2.0 ** (2 ** (e - 1) - 1) for dtype, (e, m) in FLOAT_BITS.items()}
"""The largest finite value of each."""
LARGEST[DType.f8e4m3] = 448.0  # it has no infinity, and uses the highest exponent too

OVERFLOWS_FROM = {d: top + 2.0 ** (math.frexp(top)[1] - 2 - FLOAT_BITS[d][1]) for d, top in LARGEST.items()}
"""The least magnitude that rounds to more than that."""


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if wide not in FLOAT_BITS or narrow not in FLOAT_BITS:
        return wide == narrow
    return all(w >= n for w, n in zip(FLOAT_BITS[wide], FLOAT_BITS[narrow], strict=True))


def as_dtype(value: object) -> DType:
    """The type that a name, a torch dtype or a NumPy dtype stands for."""
    if isinstance(value, type) and issubclass(value, np.generic):
        value = value.__name__.removesuffix("_")
    name = str(value).removeprefix("torch.")
    if name not in NAMES:
        known = ", ".join(d.name for d in DType)
        raise InvalidMapError(f"unknown dtype `{name}`", help=suggest(name, NAMES) or f"the dtypes are {known}")
    return NAMES[name]
