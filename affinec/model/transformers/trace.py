"""Finds where a function of tensors moves their elements, by running it on tensors that have no data.

A view needs no record, as its strides say where in its storage it lies. So the tracer only notes what each new storage
holds. A copy, a `cat` and a `stack` hold elements of their inputs. Any other result is refused.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from affinec.ir.layout import Shape
from affinec.layouts.builder import Axes, merged_axes, row_major
from affinec.model.tensor_map import Link, TensorLinks, nested

_COPIES = {"clone", "contiguous", "flatten", "reshape", "to", "unflatten"}
_JOINS = {"cat", "concat", "concatenate", "stack"}


class _Contents(NamedTuple):
    """What a storage holds of the inputs."""

    names: tuple[str, ...]  # by slot
    links: TensorLinks | None  # None if it was computed from them
    operation: str = ""  # the one that computed it


class Traced(NamedTuple):
    """One result. Each piece has the name of an input, the offsets there and here, and axes."""

    shape: Shape
    pieces: list[tuple[str, int, int, Axes]]
    computed_from: tuple[str, ...] = ()
    operation: str = ""


def _tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)


def _follow(links: TensorLinks, offset: int, shape: Shape, strides: Shape, at: int, steps: Shape) -> list[Link]:
    """The links of a view of a storage, once the view is copied to `at` with the strides `steps`."""
    if 0 in shape:
        return []
    pieces = links.follow(offset, at, zip(shape, strides, steps, strict=True))
    return [(slot, *block) for slot, logical, local, axes in pieces for block in nested(logical, local, axes)]


class _Tracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._contents: dict[torch.UntypedStorage, _Contents] = {}
        self._follow = functools.cache(_follow)  # all layers do the same

    def input(self, name: str, shape: Shape) -> torch.Tensor:
        tensor = torch.empty(shape, device="meta")
        whole = TensorLinks(((0, 0, 0, merged_axes([(tensor.numel(), 1, 1)])),))
        self._contents[tensor.untyped_storage()] = _Contents((name,), whole)
        return tensor

    def result(self, tensor: torch.Tensor) -> Traced:
        shape = tuple(tensor.shape)
        names, links, operation = self._of(tensor)
        if links is None:
            return Traced(shape, [], names, operation)
        found = self._follow(links, tensor.storage_offset(), shape, tensor.stride(), 0, row_major(shape))
        return Traced(shape, [(names[slot], origin, at, axes) for slot, origin, at, axes in found])

    def _of(self, tensor: torch.Tensor) -> _Contents:
        return self._contents.get(tensor.untyped_storage()) or _Contents((), None, "a new tensor")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        in_place = name == "__setitem__" or "out" in kwargs or (name.endswith("_") and not name.endswith("__"))
        in_place = in_place or name in ("__iadd__", "__isub__", "__imul__", "__itruediv__")
        written = kwargs.get("out", args[0]) if in_place else result
        for output in _tensors_in(written):
            if in_place or output.untyped_storage() not in self._contents:
                inputs = list(_tensors_in([args, list(kwargs.values())]))
                axis = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else 0))
                self._contents[output.untyped_storage()] = self._made(name, inputs, axis, output)
        return result

    def _made(self, operation: str, inputs: list[torch.Tensor], axis: Any, output: torch.Tensor) -> _Contents:
        held = list(map(self._of, inputs))
        if operation in _COPIES and len(inputs) == 1 and (output.is_contiguous() or output.shape == inputs[0].shape):
            shape = tuple(inputs[0].shape)
            places = [(0, output.stride() if output.shape == shape else row_major(shape))]
        elif operation in _JOINS:
            places = list(_places_in_join(inputs, axis % output.ndim, output))
        else:
            places = []
        names = tuple(name for each in held for name in each.names)
        if not places or any(each.links is None for each in held):
            return _Contents(names, None, next((e.operation for e in held if e.operation), f"`{operation}`"))
        links: list[Link] = []
        first_slot = 0
        for tensor, contents, place in zip(inputs, held, places, strict=True):
            found = self._follow(contents.links, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), *place)
            links += [(first_slot + slot, origin, at, axes) for slot, origin, at, axes in found]
            first_slot += len(contents.names)
        return _Contents(names, TensorLinks(tuple(links)))


def _places_in_join(inputs: Sequence[torch.Tensor], axis: int, output: torch.Tensor) -> Iterator[tuple[int, Shape]]:
    """The offset and strides of each input within the result of a `cat` or a `stack`."""
    strides, start = output.stride(), 0
    for tensor in inputs:
        stacked = tensor.ndim < output.ndim
        yield start * strides[axis], strides[:axis] + strides[axis + 1 :] if stacked else strides
        start += 1 if stacked else tensor.shape[axis]


def trace(
    function: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]], shapes: Mapping[str, Shape]
) -> dict[str, Traced]:
    """What each result of `function` holds of the tensors that it is given."""
    tracer = _Tracer()
    inputs = {name: tracer.input(name, shape) for name, shape in shapes.items()}
    with tracer:
        results = function(inputs)
    return {name: tracer.result(tensor) for name, tensor in results.items()}
