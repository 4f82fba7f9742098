"""The components of a quantized tensor are *derived tensors*, which layouts hold like any other.

So they are checked, scheduled and copied with no code of their own, and only a source that lacks them computes them.
"""

from typing import Any, NamedTuple

from affinec.errors import SpecError
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.quant.scheme import Component, Rule, Scheme

VIEWS = dict(zip(Component, ("quantize", "scales", "global_scale", "unpacked_shape"), strict=True))
"""What the language calls each."""


class Quantization(NamedTuple):
    scheme: Scheme
    dtype: DType  # that the tensor is rounded to first

    @property
    def arguments(self) -> str:
        """Of its views, after the tensor."""
        if (scheme := self.scheme).name != "fp8":
            return f'"{scheme}"'
        return str(list(scheme.block)) + (', "power_of_two"' if scheme.rule == Rule.FP8_POWER_OF_TWO else "")


def block_fp8(rows: int, columns: int, power_of_two: bool) -> Scheme:
    return Scheme.of("fp8", block_rows=rows, block_columns=columns, power_of_two=int(power_of_two))


class Derivation(NamedTuple):
    """What a derived tensor is."""

    of: str
    quantization: Quantization
    component: Component

    @property
    def scheme(self) -> Scheme:
        return self.quantization.scheme

    @property
    def version(self) -> int:
        """Of the first program files and manifests that can hold it."""
        return 2 if self.scheme.name == "fp8" else 3

    def stored(self) -> dict[str, Any]:
        """Its form in those."""
        scheme, dtype = self.quantization
        start = {"of": self.of, "kind": self.component.value}
        if self.version == 3:
            return start | {"scheme": str(scheme), "dtype": dtype.name}
        return start | {"block": scheme.block, "dtype": dtype.name, "power_of_two": scheme.rule != Rule.FP8}

    @staticmethod
    def read(stored: dict[str, Any]) -> "Derivation":
        """Raises `KeyError`, `TypeError` or `ValueError` if it is malformed."""
        dtype, component = DType[stored["dtype"]], Component(stored["kind"])
        try:
            if "scheme" in stored:
                scheme = Scheme.parse(stored["scheme"])
            else:
                rows, columns = stored["block"]
                scheme = block_fp8(rows, columns, bool(stored["power_of_two"]))
        except SpecError as error:
            raise ValueError(error.message) from None
        has_block = all(type(size) is int and 0 < size < 1 << 62 for size in scheme.block)
        if not has_block or dtype not in FLOAT_BITS or component not in scheme.components:
            raise ValueError("a quantization is malformed")
        return Derivation(str(stored["of"]), Quantization(scheme, dtype), component)
