"""Which tensors `--dtype` casts, and which keep their precision."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from affinec.errors import AffinecError, suggest
from affinec.ir.dtypes import FLOAT_BITS, DType, holds
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.presets.declarations import Tensors

_PRECISE = re.compile(r"(.*\.)?(e_score_correction_bias|expert_bias|inv_freq)")
"""In any model: biases that choose between experts by small differences, and frequencies that positions multiply."""

_COUNTER = re.compile(r"(.*[._])?(steps?|iterations?|epochs?|count|num_batches_tracked|num_updates)")


def matching(patterns: Sequence[str], names: Collection[str], option: str) -> set[str]:
    """The names that a user's patterns match. A pattern that matches none is mistyped."""
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            help = suggest(pattern, names) or "a pattern matches whole names, and `*` stands for any text"
            raise AffinecError(f"`{pattern}` of {option} matches no tensor", help=help)
        found |= matches
    return found


def kept_tensors(tensors: Tensors, dtype: DType, listed: Collection[str]) -> list[str]:
    """Those that a cast would round and must not: the `listed` ones, and those that their names give away."""

    def is_precise(name: str, shape: Shape) -> bool:
        return bool(name in listed or _PRECISE.fullmatch(name) or (math.prod(shape) == 1 and _COUNTER.fullmatch(name)))

    rounded = (name for name, (own, _) in tensors.items() if own in FLOAT_BITS and not holds(dtype, own))
    return [name for name in rounded if is_precise(name, tensors[name][1])]


def cast_tensors(tensors: Tensors, dtype: DType, kept: Collection[str]) -> dict[str, tuple[DType, Shape]]:
    """The tensors as a preset should store them."""
    return {n: (dtype if own in FLOAT_BITS and n not in kept else own, shape) for n, (own, shape) in tensors.items()}


def cast_layout(layout: LayoutIR, dtype: DType, kept: Collection[str]) -> LayoutIR:
    """The layout with its floating buffers in `dtype`, but for those that hold a kept tensor."""
    buffers = (
        buffer._replace(dtype=dtype)
        if buffer.dtype in FLOAT_BITS and not any(part.tensor in kept for part in buffer.parts)
        else buffer
        for buffer in layout.buffers
    )
    return replace(layout, buffers=tuple(buffers))
