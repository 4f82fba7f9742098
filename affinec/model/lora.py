"""What a LoRA adapter adds to one weight. Live models and files are both described so.

A weight counts as a stack of matrices: one for each expert, or else one, whose rows are the weight's first axis.
peft keeps two factors for all of them, `A` [experts * rank, inputs] and `B` [outputs, rank * experts].
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from affinec.errors import InvalidMapError
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape

MERGEABLE = (DType.f32, DType.bf16, DType.f16)
"""The dtypes of the weights that an adapter can be merged into."""

ONLY_LORA = "only LoRA and DoRA are merged here: merge any other with peft's `merge_and_unload()`, on a copy"


class LoraTerm(NamedTuple):
    """The term `scale * B @ A` of one adapter. The strings name its tensors."""

    b: str
    a: str | None  # None for the term of a bias, which is `scale * B`
    scale: float
    transposed: bool = False  # whether a matrix is [inputs, outputs], as that of an embedding or of GPT-2 is
    experts: int = 1
    magnitude: str | None = None  # DoRA's: each output's weights are then scaled to this norm

    @property
    def tensors(self) -> list[str]:
        return [name for name in (self.b, self.a, self.magnitude) if name]

    def factors(self, whole: Callable[[str], Any]) -> tuple[Any, Any]:
        """The left one as [matrix, rank, row] and the right one as [matrix, rank, column], from arrays or tensors."""
        b = whole(self.b)
        b = b.reshape(len(b), -1, self.experts).swapaxes(0, 2)
        a = b[:, :, :1] ** 0 if self.a is None else whole(self.a).reshape(*b.shape[:2], -1)  # a bias has one input of 1
        return (a, b) if self.transposed else (b, a)

    def rank(self, name: str, shape: Shape, shape_of: Callable[[str], Shape]) -> int:
        """Checks that its tensors fit the weight `name` of this shape."""
        b, a = shape_of(self.b), (1, 1) if self.a is None else shape_of(self.a)
        matrices, *sides = as_matrices(shape, self.experts)
        outputs, inputs = sides[::-1] if self.transposed else sides
        ranks = math.prod(a[:1])
        fits = as_matrices(b, 1) == (1, outputs, ranks) and as_matrices(a, 1) == (1, ranks, inputs)
        fits = fits and (self.magnitude is None or math.prod(shape_of(self.magnitude)) == outputs)
        if not fits or matrices != self.experts or not ranks or ranks % matrices:
            found = " and ".join(f"`{each}` {list(shape_of(each))}" for each in self.tensors)
            raise InvalidMapError(
                f"the adapter's {found} do not fit `{name}` {list(shape)}", help="is it an adapter of this model?"
            )
        return ranks // matrices


def matrix_axis(experts: int) -> int:
    """The axis of a weight that has the rows of its matrices."""
    return int(experts > 1)


def as_matrices(shape: Shape, experts: int) -> tuple[int, int, int]:
    """The matrices, the rows and the columns of a weight."""
    axis = matrix_axis(experts)
    return math.prod(shape[:axis]), math.prod(shape[axis : axis + 1]), math.prod(shape[axis + 1 :])
