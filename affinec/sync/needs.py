"""What the workers tell the first trainer: which model they run, and what each needs of the trainer's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape


class ModelFacts(NamedTuple):
    """What a server was started with."""

    shapes: Mapping[str, Sequence[int]]  # of the tensors in its files. Empty if those are not at hand
    storage: Mapping[str, Any]  # the `dtype` that the model runs in, and its files' `quantization_config`
    config: Mapping[str, Any]  # of its model, with the server's overrides


class Refusal(NamedTuple):
    """Why the trainer's tensors cannot fill a worker's model."""

    reason: str
    tensor: str = ""  # the one that the loader raised at
    surplus: Sequence[str] = ()  # patterns of the tensors without which all would fit


class TensorSlice(NamedTuple):
    """Some elements of a tensor, as `as_strided` would pick them, and the dtype in which a worker wants them."""

    tensor: str
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType


class Needs(NamedTuple):
    slices: dict[str, TensorSlice]  # by the name of the buffer that gets each
    staged: list[str]  # the buffers that need memory of their own. The others are views of the model's weights
    reads: dict[str, list[Sequence[int]]]  # of a tensor that goes whole: the offset and the count of each part in use
    ties_head: bool = False  # whether the output layer is the embedding
    note: str = ""  # for the user
    frozen: Sequence[str] = ()  # the weights that the user has left out
    refusal: Refusal | None = None

    @staticmethod
    def refused(reason: str, tensor: str = "", surplus: Sequence[str] = ()) -> Needs:
        return Needs({}, [], {}, refusal=Refusal(reason, tensor, surplus))

    @staticmethod
    def from_json(values: Sequence[Any]) -> Needs:
        listed, staged, reads, ties_head, note, frozen, refusal = values
        slices = {
            name: TensorSlice(tensor, offset, tuple(shape), tuple(strides), DType(dtype))
            for name, (tensor, offset, shape, strides, dtype) in listed.items()
        }
        return Needs(slices, staged, reads, ties_head, note, frozen, refusal and Refusal(*refusal))


def names_weight(pattern: str, weight: str) -> bool:
    """For a pattern of `ignore`. transformers has a `model.` before a tower's name, and the engines do not."""
    return fnmatchcase(weight, pattern) or fnmatchcase(f"model.{weight}", pattern)
