"""The schemes of quantization. Each is a value, and the rest of affinec follows its fields.

A weight is cut into *blocks*, and each block has a *scale*. Each element becomes a *code* of 8 or 4 bits, and the codes
of a row are packed into *words*. The tensors that files have in place of the weight are its *components*.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from enum import IntEnum, StrEnum
from functools import lru_cache
from typing import Any, NamedTuple

from affinec.errors import SpecError, suggest
from affinec.ir.dtypes import DType

WHOLE_ROW = 1 << 61
"""As the columns of a block."""

_FUSED = (
    *(("q_proj", "k_proj", "v_proj"), ("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z")),
    *(("gate_proj", "up_proj"), ("w1", "w3")),
)
"""The modules that vLLM and SGLang join into one."""


class Component(StrEnum):
    VALUES = "values"
    SCALES = "scales"
    GLOBAL_SCALE = "global_scale"  # one for each matrix, which scales its scales
    SHAPE = "shape"  # the weight's own, as integers


class Codes(IntEnum):
    NONE = 0  # not quantized
    FP8 = 1  # e4m3
    FP4 = 2  # e2m1
    INT4 = 3  # from -8 to 7, stored plus 8

    @property
    def largest(self) -> float:
        return (1.0, 448.0, 6.0, 8.0)[self]


class Rule(IntEnum):
    """How the largest magnitude of a block becomes its scale. `SCALE_RUN` in engines/table.py has the arithmetic."""

    FP8 = 0
    FP8_POWER_OF_TWO = 1
    ABSMAX = 2
    QAT = 3
    EVEN = 4
    FLOOR = 5
    RCEIL = 6
    NVFP4 = 7
    MODELOPT = 8


class Quotient(IntEnum):
    """How an element is divided by its scale. Each library has its way, and the ways differ in some codes."""

    BY_RECIPROCAL = 0
    IN_F32 = 1
    ROUNDED = 2  # to the weight's dtype


_QUOTIENTS = {
    Quotient.BY_RECIPROCAL: (Rule.FP8, Rule.FP8_POWER_OF_TWO, Rule.FLOOR, Rule.RCEIL),
    Quotient.IN_F32: (Rule.QAT, Rule.NVFP4, Rule.MODELOPT),
    Quotient.ROUNDED: (Rule.ABSMAX, Rule.EVEN),
}


class Scheme(NamedTuple):
    method: str  # the `quant_method` of its configs
    codes: Codes
    word: DType
    block: tuple[int, int]  # rows and columns, of the last two axes
    scale_dtype: DType | None  # None for the weight's own
    rule: Rule
    suffixes: tuple[str | None, ...]  # by component: how its name in files goes on from the weight's. None if absent
    transposed: bool = False  # whether the components are those of the weight with its last two axes swapped
    fused: tuple[tuple[str, ...], ...] = ()  # sets of modules that share one global scale
    name: str = ""
    options: tuple[tuple[str, int | str], ...] = ()  # those that are not the defaults

    @staticmethod
    def parse(text: str, like: Scheme | None = None) -> Scheme:
        """From text such as `int4:group=32`. A scheme `like` of the same name gives the options that it leaves out."""
        if not isinstance(text, str):
            raise SpecError(f"a scheme is a string such as 'int4:group=32', not {type(text).__name__}")
        return _parse(text, like)

    @staticmethod
    def of(name: str, **options: int | str) -> Scheme:
        make, defaults = _SCHEMES[name]
        usual = {key: value[0] if isinstance(value, tuple) else value for key, value in defaults.items()}
        unusual = tuple((key, options[key]) for key in usual if options.get(key, usual[key]) != usual[key])
        return make(**usual | options)._replace(name=name, options=unusual)

    def __str__(self) -> str:
        return self.name + (":" if self.options else "") + ",".join(f"{key}={value}" for key, value in self.options)

    @property
    def label(self) -> str:
        """As people write it."""
        return "FP8 by channel" if self.block[1] == WHOLE_ROW else self.name.upper()

    @property
    def pack(self) -> int:
        """The codes in a word. The first is in its lowest bits."""
        return 1 if self.codes == Codes.FP8 else 2 * self.word.size

    @property
    def quotient(self) -> Quotient:
        return next(quotient for quotient, rules in _QUOTIENTS.items() if self.rule in rules)

    @property
    def components(self) -> dict[Component, str]:
        """Those that it has, with their suffixes."""
        return {each: suffix for each, suffix in zip(Component, self.suffixes, strict=False) if suffix is not None}

    def stores_like(self, other: Scheme) -> bool:
        """Whether they differ only in how they choose scales, so that a loader cannot tell them apart."""
        return self._replace(rule=other.rule, fused=other.fused, options=other.options) == other

    def oriented(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def shape_of(self, component: Component, shape: tuple[Any, ...], ceildiv: Any = None) -> tuple[Any, ...]:
        """Of a component of a weight. `ceildiv` is for sizes that are not integers."""
        ceildiv = ceildiv or (lambda size, step: -(-size // step))
        *stack, rows, columns = self.oriented(shape)
        if component == Component.SHAPE:
            return (len(shape),)
        if component == Component.GLOBAL_SCALE:
            return (*stack,) if self.rule == Rule.MODELOPT else (*stack, 1)
        if component == Component.SCALES:
            return (*stack, ceildiv(rows, self.block[0]), ceildiv(columns, self.block[1]))
        if self.transposed:  # gpt-oss has an axis for the words of a block
            return (*stack, rows, ceildiv(columns, self.block[1]), self.block[1] // self.pack)
        return (*stack, rows, ceildiv(columns, self.pack))

    def weight_shape(self, values: tuple[int, ...]) -> tuple[int, ...]:
        """Of the weight whose values have this shape."""
        if self.transposed:
            values = (*values[:-2], values[-2] * values[-1])
        return self.oriented((*values[:-1], values[-1] * self.pack))

    def dtype_of(self, component: Component, weight: DType) -> DType:
        scales = self.scale_dtype or (weight if weight.size == 2 else DType.f32)
        return dict(zip(Component, (self.word, scales, DType.f32, DType.i64), strict=True))[component]

    def check_fits(self, name: str, shape: tuple[int, ...]) -> None:
        """Only the blocks of FP8 may be short. A weight may be empty only if all its components then are."""
        group, columns = self.block[1], self.oriented(shape)[-1]
        of_the_whole = self.components.keys() & {Component.GLOBAL_SCALE, Component.SHAPE}
        if (0 in shape and of_the_whole) or (group == WHOLE_ROW and not columns):
            message = f"`{name}` of {list(shape)} has no elements, so it cannot be quantized to `{self}`"
            raise SpecError(message, help="leave the tensor unquantized")
        if self.name != "fp8" and group != WHOLE_ROW and columns % group:
            fitting = [size for size in (128, 64, 32) if "group" in _SCHEMES[self.name][1] and not columns % size]
            raise SpecError(
                f"`{self}` has groups of {group}, which do not divide the {columns} inputs of `{name}`",
                help=(f"take {self.name}:group={fitting[0]}, or " if fitting else "") + "leave the tensor unquantized",
            )

    def fused_with(self, name: str) -> list[str]:
        """The names of all tensors that would share this one's global scale, its own among them."""
        words = name.split(".")
        for place in reversed(range(len(words))):
            for modules in self.fused:
                if words[place] in modules:
                    return [".".join([*words[:place], module, *words[place + 1 :]]) for module in modules]
        return [name]


def _fp8(block_rows: int, block_columns: int, power_of_two: int) -> Scheme:
    rule = Rule.FP8_POWER_OF_TWO if power_of_two else Rule.FP8
    return Scheme("fp8", Codes.FP8, DType.f8e4m3, (block_rows, block_columns), DType.f32, rule, ("", "_scale_inv"))


def _fp8_channel() -> Scheme:
    return Scheme("compressed-tensors", Codes.FP8, DType.f8e4m3, (1, WHOLE_ROW), None, Rule.ABSMAX, ("", "_scale"))


def _mxfp8(rule: str) -> Scheme:
    return Scheme("compressed-tensors", Codes.FP8, DType.f8e4m3, (1, 32), DType.u8, Rule[rule.upper()], ("", "_scale"))


def _int4(group: int, rule: str) -> Scheme:
    if group % 8:
        raise SpecError(f"a group of int4 is whole words of 8 values, which {group} is not")
    suffixes = "_packed", "_scale", None, "_shape"
    return Scheme("compressed-tensors", Codes.INT4, DType.i32, (1, group), None, Rule[rule.upper()], suffixes)


def _mxfp4(rule: str, format: str) -> Scheme:
    scheme = _mxfp8(rule)._replace(codes=Codes.FP4, word=DType.u8, suffixes=("_packed", "_scale"))
    gpt_oss = scheme._replace(method="mxfp4", suffixes=("_blocks", "_scales"), transposed=True)
    return gpt_oss if format == "gpt_oss" else scheme


def _fused_also(modules: list[str]) -> tuple[tuple[str, ...], ...]:
    """The engines' sets and a further one, which takes in those that it meets."""
    met = [each for each in _FUSED if set(each) & set(modules)]
    joined = tuple(dict.fromkeys([*modules, *(module for each in met for module in each)]))
    return joined, *(each for each in _FUSED if each not in met)


def _nvfp4(format: str, fused: str) -> Scheme:
    sets = _FUSED if fused == "engines" else _fused_also(fused.split("+"))
    suffixes = "_packed", "_scale", "_global_scale"
    scheme = Scheme("compressed-tensors", Codes.FP4, DType.u8, (1, 16), DType.f8e4m3, Rule.NVFP4, suffixes, fused=sets)
    modelopt = scheme._replace(method="modelopt", rule=Rule.MODELOPT, suffixes=("", "_scale", "_scale_2"))
    return modelopt if format == "modelopt" else scheme


_MX_RULES = ("even", "floor", "rceil")

_SCHEMES: dict[str, tuple[Callable[..., Scheme], Mapping[str, Any]]] = {
    "fp8": (_fp8, {"block_rows": 128, "block_columns": 128, "power_of_two": (0, 1)}),
    "fp8_channel": (_fp8_channel, {}),
    "mxfp8": (_mxfp8, {"rule": _MX_RULES}),
    "int4": (_int4, {"group": 128, "rule": ("absmax", "qat")}),
    "mxfp4": (_mxfp4, {"rule": _MX_RULES, "format": ("compressed_tensors", "gpt_oss")}),
    "nvfp4": (_nvfp4, {"format": ("compressed_tensors", "modelopt"), "fused": "engines"}),
}
"""By name: what makes it, and each option's default. A tuple lists the choices, and the first is the default."""

SCHEME_NAMES = tuple(_SCHEMES)


@lru_cache(maxsize=64)
def _parse(text: str, like: Scheme | None) -> Scheme:
    name, _, rest = (part.strip() for part in text.partition(":"))
    if (name := name.lower().replace("-", "_")) not in _SCHEMES:
        known = f"the schemes are {', '.join(_SCHEMES)}, written like int4:group=32"
        if name.startswith(("gptq", "awq")):
            raise SpecError(f"{name.upper()} needs calibration, so it cannot be computed from weights", help=known)
        raise SpecError(f"unknown scheme `{name}`", help=" ".join(filter(None, [suggest(name, _SCHEMES), known])))
    options: dict[str, int | str] = {}
    for item in filter(str.strip, rest.split(",")):
        key, _, value = (part.strip() for part in item.partition("="))
        if (key := key.lower()) in options:
            raise SpecError(f"`{key}` is given twice in `{text}`")
        options[key] = _option(name, key, value)
    return Scheme.of(name, **dict(like.options if like and like.name == name else ()) | options)


def _option(name: str, key: str, value: str) -> int | str:
    defaults = _SCHEMES[name][1]
    if key not in defaults:
        raise SpecError(f"the scheme {name} has no option `{key}`", help=f"it takes {', '.join(defaults) or 'none'}")
    if isinstance(default := defaults[key], tuple):
        if (choice := {str(each): each for each in default}.get(value.lower().replace("-", "_"))) is not None:
            return choice
        wanted = " or ".join(map(str, default))
    elif isinstance(default, int):
        if re.fullmatch("[0-9]{1,9}", value) and int(value):
            return int(value)
        wanted = "a positive whole number"
    elif re.fullmatch(r"\w+(\+\w+)*", value):
        return value
    else:
        wanted = "names with `+` between them"
    raise SpecError(f"`{key}` of {name} must be {wanted}, not `{value}`")
