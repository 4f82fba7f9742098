"""The values of expressions, and arithmetic on them.

Truth values are the integers 0 and 1, lists are tuples, and strings are strings. Fractions and dtypes are wrapped so
that neither equals an integer, because results are remembered by their arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from operator import add, eq, floordiv, ge, gt, le, lt, mod, mul, ne, sub, truediv
from typing import Any, NamedTuple

from affinec.errors import LimitError, SpecError
from affinec.ir.dtypes import NAMES, DType
from affinec.layouts.dsl.limits import MAX_INTEGER_BITS
from affinec.layouts.dsl.syntax import Node


@dataclass(frozen=True)
class Ratio:
    fraction: Fraction

    def __str__(self) -> str:
        return str(self.fraction)


@dataclass(frozen=True)
class TypeValue:
    dtype: DType

    def __str__(self) -> str:
        return self.dtype.name


TYPES = {name: TypeValue(dtype) for name, dtype in NAMES.items()}


class NoValue:
    """The language's `None`. Python's own stands for "not found" in the evaluator."""

    def __str__(self) -> str:
        return "None"


NONE = NoValue()
CONSTANTS = {"True": 1, "False": 0, "None": NONE, "none": NONE}


@dataclass(eq=False, slots=True)
class View:
    """A form, which may vary by rank, and the name of the tensor in each of its slots."""

    form: Any
    tensors: tuple[Any, ...]  # a name may differ by the item of a loop
    is_tensor: bool = False  # whether it is a tensor as declared
    is_cast_tensor: bool = False  # whether it is just a `cast` of one

    @property
    def name(self) -> Any:
        return self.tensors[0] if self.is_tensor else None

    def of(self, tensors: tuple[Any, ...]) -> "View":
        """The same view of other tensors."""
        return View(self.form, tensors, self.is_tensor, self.is_cast_tensor)


@dataclass(eq=False, slots=True)
class Place:
    """A view with its origin in an `assemble`."""

    form: Any
    tensors: tuple[Any, ...]
    origin: tuple[Any, ...]
    node: Node

    def of(self, tensors: tuple[Any, ...]) -> "Place":
        return Place(self.form, tensors, self.origin, self.node)


class MeshAxis(NamedTuple):
    """What the name of a mesh axis is bound to. In an expression it reads as its coordinate."""

    number: int
    size: Any
    coordinate: Any


def bounded(number: int) -> int:
    if number.bit_length() > MAX_INTEGER_BITS:
        raise _too_large()
    return number


def _too_large() -> LimitError:
    return LimitError(f"this number is over the limit of {MAX_INTEGER_BITS} bits")


def fraction_of(number: int | Ratio) -> Fraction:
    return number.fraction if isinstance(number, Ratio) else Fraction(number)


def _ratio(fraction: Fraction) -> Ratio:
    bounded(fraction.numerator)
    bounded(fraction.denominator)
    return Ratio(fraction)


def _arithmetic(sign: str, function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def apply(left: Any, right: Any) -> Any:
        try:
            if type(left) is int and type(right) is int and sign != "/":
                return bounded(function(left, right))
            return _ratio(Fraction(function(fraction_of(left), fraction_of(right))))
        except ZeroDivisionError:
            raise SpecError(f"division by zero: {left} {sign} {right}") from None

    return apply


def _power(base: int | Ratio, exponent: int | Ratio) -> int | Ratio:
    if isinstance(exponent, Ratio):
        raise SpecError(f"an exponent must be an integer, not the fraction {exponent}")
    exact = fraction_of(base)
    if abs(exponent) > MAX_INTEGER_BITS and exact not in (-1, 0, 1):
        raise _too_large()
    if exponent < 0 and not exact:
        raise SpecError(f"division by zero: 0 ** {exponent}")
    return bounded(base**exponent) if isinstance(base, int) and exponent >= 0 else _ratio(exact**exponent)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Any, Any], int]:
    def apply(left: Any, right: Any) -> int:
        if type(left) is Ratio or type(right) is Ratio:
            left, right = fraction_of(left), fraction_of(right)
        return int(function(left, right))

    return apply


ARITHMETIC = {"+": add, "-": sub, "*": mul, "/": truediv, "//": floordiv, "%": mod}
COMPARISONS = {"==": eq, "!=": ne, "<": lt, "<=": le, ">": gt, ">=": ge}


def _ceildiv(left: Any, right: Any) -> Any:
    if not right:
        raise SpecError(f"division by zero: ceildiv({left}, {right})")
    return -(-left // right)


OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    **{sign: _arithmetic(sign, function) for sign, function in ARITHMETIC.items()},
    **{sign: _comparison(function) for sign, function in COMPARISONS.items()},
    "**": _power,
    "ceildiv": _arithmetic("ceildiv", _ceildiv),
    "min": lambda left, right: min(left, right, key=fraction_of),
    "max": lambda left, right: max(left, right, key=fraction_of),
}


def truth(value: int | Ratio) -> int:
    return int(bool(value.fraction if isinstance(value, Ratio) else value))


def shape_text(shape: Any) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"
