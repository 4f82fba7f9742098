"""Layouts: what every rank of a mesh holds.

A layout is stored by statement, not by rank. One `Buffer` stands for the buffers of one name on many ranks, and ranks
that hold the same thing share a *variant*. For `w = split(w, 0, tp)` on `mesh(replica = 2, tp = 2)`:

    spread.ranks     0 1 2 3
    spread.variants  0 1 0 1
    pieces.variant   0 1        one piece for each half of `w`

`Pieces` and `Spread` name no tensor, so all the layers of a model share them, and stages memoize on their `key`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from affinec.errors import Span
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints, fingerprint
from affinec.ir.dtypes import COPY_ONLY, DType
from affinec.ir.quantization import VIEWS, Derivation, Quantization
from affinec.quant.scheme import Component

LOGICAL, LOCAL = 0, 1
"""The two spaces of a piece: flat row-major element numbers in the tensor, and in the buffer."""

MAX_BYTES = 1 << 62
"""The size of the largest tensor or buffer."""

MAX_PROCESSES = 1 << 20

ONE = Fraction(1)

Shape = tuple[int, ...]


class Tensor(NamedTuple):
    name: str
    dtype: DType | None  # None for an affine map that was given none
    shape: Shape
    span: Span | None = None
    derived: Derivation | None = None  # if it is a component, such as the scales, of another tensor of the layout

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def base(self) -> str:
        """The name of the tensor that it is derived from, or its own."""
        return self.derived.of if self.derived else self.name

    @property
    def made_from(self) -> list[str]:
        """Its base, and all that share a global scale with that. A source must keep those of them that it has."""
        return self.derived.scheme.fused_with(self.base) if self.derived else [self.name]

    @property
    def has_elements_of_base(self) -> bool:
        """Whether it is its base, or the quantized values of that."""
        return not self.derived or self.derived.component == Component.VALUES


def components_of(tensor: Tensor, quantization: Quantization) -> dict[Component, Tensor]:
    """The derived tensors of a quantized one. Their names are the views that a spec writes for them."""
    scheme, dtype = quantization
    rounded = tensor.name if dtype == tensor.dtype else f"cast({tensor.name}, {dtype.name})"
    return {
        each: Tensor(
            f"{VIEWS[each]}({rounded}, {quantization.arguments})",
            scheme.dtype_of(each, dtype),
            scheme.shape_of(each, tensor.shape),
            tensor.span,
            Derivation(tensor.name, quantization, each),
        )
        for each in scheme.components
    }


def stored_version(tensors: Iterable[Tensor]) -> int:
    """The lowest version of program files and manifests that can hold them, so that earlier releases can read it."""
    needed = (t.derived.version if t.derived else 2 for t in tensors if t.derived or t.dtype in COPY_ONLY)
    return max(needed, default=1)


@dataclass(frozen=True, eq=False)
class Spread:
    """The ranks that have a buffer, ascending, and the variant of each. Every variant has a rank."""

    ranks: Ints
    variants: Ints

    @cached_property
    def key(self) -> bytes:
        return fingerprint(self.ranks, self.variants)

    @cached_property
    def _variant_by_rank(self) -> dict[int, int]:
        return dict(zip(self.ranks.tolist(), self.variants.tolist(), strict=True))

    @cached_property
    def ranks_by_variant(self) -> list[list[int]]:
        lists: list[list[int]] = [[] for _ in range(int(self.variants.max(initial=-1)) + 1)]
        for rank, variant in self._variant_by_rank.items():
            lists[variant].append(rank)
        return lists

    def variant_of(self, rank: int | None) -> int | None:
        """None where the rank does not have the buffer."""
        return None if rank is None else self._variant_by_rank.get(rank)


@dataclass(frozen=True, eq=False)
class Pieces:
    """Blocks in the spaces `LOGICAL` and `LOCAL`, each of one variant. None is empty, and no stride is negative."""

    variant: Ints
    blocks: Blocks

    @cached_property
    def key(self) -> bytes:
        return fingerprint(self.variant, self.blocks.shape, self.blocks.offset, self.blocks.strides)

    def of(self, variant: int) -> Blocks:
        return self.blocks[np.flatnonzero(self.variant == variant)]


class Part(NamedTuple):
    """The pieces of one tensor in one buffer."""

    tensor: str
    pieces: Pieces
    base: int = 0  # added to every local offset, so that stacked experts share their pieces
    scale: Fraction = ONE  # the buffer stores the value times this
    partial: tuple[int, ...] = ()  # the mesh axes, ascending, along which the buffers are addends


class Buffer(NamedTuple):
    """The buffers of one name and dtype on some ranks. Buffers of one name have no rank in common."""

    name: str
    dtype: DType | None
    spread: Spread
    shapes: tuple[Shape, ...]  # by variant
    parts: tuple[Part, ...]
    padding: Pieces | None = None  # its logical space means nothing
    span: Span | None = None


class Unlisted(Protocol):
    """The tensors and buffers of a layout before they are listed. See declared.py."""

    def listed_tensors(self) -> dict[str, Tensor]: ...
    def listed_buffers(self) -> tuple[Buffer, ...]: ...
    def example_buffers(self) -> list[Buffer]: ...
    def base_count(self) -> int: ...


@dataclass(frozen=True, eq=False, repr=False)
class LayoutIR:
    """The buffers of every rank of a mesh: a shard map. Users get it as an `affinec.Layout`."""

    name: str
    mesh: tuple[tuple[str, int], ...]
    processes: tuple[int, ...]  # by rank
    tensors: Mapping[str, Tensor]  # all that were declared, in order, whether held or not
    buffers: tuple[Buffer, ...]
    drops: tuple[str, ...] = ()  # patterns of the tensors that this layout, as a target, may leave behind
    span: Span | None = field(default=None)

    declarations: ClassVar[Unlisted | None] = None
    """A layout from a spec has these, and lists `tensors` and `buffers` when they are first read.

    It is no field, so that `dataclasses.replace` drops it, and it never disagrees with those two.
    """

    @classmethod
    def of(cls, **attributes: Any) -> Self:
        """Takes `declarations` in place of `tensors` and `buffers`."""
        layout = object.__new__(cls)
        vars(layout).update(attributes)
        return layout

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name: str) -> Any:
            if name not in ("tensors", "buffers") or not self.declarations:
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            listed = self.declarations.listed_tensors() if name == "tensors" else self.declarations.listed_buffers()
            return vars(self).setdefault(name, listed)

    @property
    def example_buffers(self) -> Sequence[Buffer]:
        """Its buffers in order, but maybe without those that differ from an earlier one only in names."""
        return self.declarations.example_buffers() if self.declarations else self.buffers

    @property
    def base_count(self) -> int:
        """How many of its tensors are not derived."""
        if self.declarations:
            return self.declarations.base_count()
        return sum(not tensor.derived for tensor in self.tensors.values())

    def __repr__(self) -> str:
        mesh = ", ".join(f"{axis} = {size}" for axis, size in self.mesh)
        return f"<Layout {self.name} on mesh({mesh}), {len(self.tensors)} tensors>"

    @property
    def size(self) -> int:
        """The number of ranks."""
        return len(self.processes)

    @property
    def is_quantized(self) -> bool:
        """Whether any of its tensors is derived."""
        return any(tensor.derived for tensor in self.tensors.values())

    @property
    def forms(self) -> dict[str, tuple[DType, Shape]]:
        """The dtype and the shape of each tensor that has a dtype and is not derived."""
        return {name: (t.dtype, t.shape) for name, t in self.tensors.items() if t.dtype is not None and not t.derived}

    def held_tensors(self) -> dict[str, Tensor]:
        """Those that some buffer has a part of, in the order of the buffers."""
        return {part.tensor: self.tensors[part.tensor] for buffer in self.buffers for part in buffer.parts}

    def without_derivations(self) -> "LayoutIR":
        """The same layout, with quantized values and scales as tensors like any other."""
        return replace(self, tensors={name: tensor._replace(derived=None) for name, tensor in self.tensors.items()})

    def held_by(self, rank: int | None) -> list[tuple[int, Buffer, int]]:
        """The buffers of one rank, in order, each with its index in `buffers` and the rank's variant."""
        variants = {spread: spread.variant_of(rank) for spread in {buffer.spread for buffer in self.buffers}}
        found = enumerate(self.buffers)
        return [(index, buffer, variant) for index, buffer in found if (variant := variants[buffer.spread]) is not None]

    def shapes(self, rank: int) -> dict[str, tuple[Shape, str | None]]:
        """The shape of each buffer of one rank and torch's name for its dtype: what to allocate."""
        return {
            buffer.name: (buffer.shapes[variant], None if buffer.dtype is None else buffer.dtype.torch_name)
            for _, buffer, variant in self.held_by(rank)
        }


@dataclass(frozen=True, eq=False)
class Spec:
    """An evaluated spec: the two layouts of its `reshard` statement, and the value of each param."""

    source: LayoutIR
    target: LayoutIR
    params: Mapping[str, int | DType | str | list[object] | None]
