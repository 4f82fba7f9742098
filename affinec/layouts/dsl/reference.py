"""What NumPy computes for a spec's views: the oracle of `run --verify` and of the tests.

It shares the parser, the statements and integer arithmetic with the compiler, and none of its geometry: a view here is
a real array of element numbers, and a layout's body runs for one rank at a time. It assumes that the spec compiles.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from affinec.errors import SpecError
from affinec.files.text import normalize, read_text
from affinec.geometry.columns import Ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import ONE, Shape, Tensor
from affinec.layouts.dsl.calls import Importer
from affinec.layouts.dsl.config import ModelConfig
from affinec.layouts.dsl.parser import parse_source
from affinec.layouts.dsl.statements import DeclaredLayout, Statements
from affinec.layouts.dsl.syntax import Node, Source
from affinec.layouts.dsl.values import Ratio, fraction_of

ScaleAndPartial = tuple[Fraction, tuple[int, ...]]
"""A scale, and the mesh axes along which the buffers are addends."""

FIRST_DERIVED_ID = 1 << 46
"""The elements of derived tensors are numbered from here, in the order in which the reference meets them."""

_AS_IT_IS = np.zeros((), np.int32)


class ReferenceBuffer(NamedTuple):
    """One buffer of one rank."""

    dtype: DType
    ids: Ints  # the elements of all tensors are numbered from 1, in order of declaration and row-major; 0 is padding
    storage: NDArray[np.int32]  # broadcasts to `ids`; an index into `storages`, which means nothing at padding
    storages: list[ScaleAndPartial]


class _Array:
    def __init__(self, dtype: DType, ids: Any, storage: Any = _AS_IT_IS) -> None:
        self.dtype = dtype
        self._ids = np.asarray(ids)
        self.shape: Shape = self._ids.shape
        self.storage = np.asarray(storage)  # one number for all elements, or one for each

    @property
    def ids(self) -> Ints:
        return self._ids

    def through(self, function: Callable[[Any], Any]) -> _Array:
        return _Array(self.dtype, function(self.ids), function(self.storage) if self.storage.ndim else self.storage)


class _Whole(_Array):
    """A tensor, whose numbers are made only when they are needed."""

    def __init__(self, dtype: DType, shape: Shape, make: Callable[[], Ints]) -> None:
        self.dtype, self.shape, self.storage, self._make = dtype, shape, _AS_IT_IS, make

    @property
    def ids(self) -> Ints:
        return self._make()


def _along(axis: int, array: _Array, index: Any) -> _Array:
    return array.through(lambda a: a[(slice(None),) * (axis % a.ndim) + (index,)])


def _combined(arrays: Sequence[_Array], function: Callable[[list[Any]], Any]) -> _Array:
    storage = _AS_IT_IS
    if any(array.storage.any() for array in arrays):
        storage = function([np.broadcast_to(array.storage, array.shape) for array in arrays])
    return _Array(arrays[0].dtype, function([array.ids for array in arrays]), storage)


class _NumPy:
    """The methods of `Algebra`, on arrays."""

    def __init__(self) -> None:
        self.storages: list[ScaleAndPartial] = [(ONE, ())]
        self._next, self._next_derived = 1, FIRST_DERIVED_ID
        self.derived_ids: dict[str, int] = {}
        self._numbers = lru_cache(maxsize=3)(lambda first, count: np.arange(first, first + count, dtype=np.int64))

    def whole(self, tensor: Tensor) -> _Array:
        assert tensor.dtype is not None
        if not tensor.derived:
            first, self._next = self._next, self._next + tensor.numel
        elif not (first := self.derived_ids.get(tensor.name, 0)):
            first = self.derived_ids[tensor.name] = self._next_derived
            self._next_derived += tensor.numel
        return _Whole(tensor.dtype, tensor.shape, lambda: self._numbers(first, tensor.numel).reshape(tensor.shape))

    def narrow(self, array: _Array, axis: int, *bounds: int | None) -> _Array:
        return _along(axis, array, slice(*bounds))

    def take(self, array: _Array, axis: int, index: int) -> _Array:
        return _along(axis, array, index)

    def split(self, array: _Array, axis: int, parts: int, index: int) -> _Array:
        size = array.shape[axis]
        return _along(axis, array, slice(size * index // parts, size * (index + 1) // parts))

    def chunk(self, array: _Array, axis: int, parts: int, index: int) -> _Array:
        size = (array.shape[axis] + parts - 1) // parts
        return _along(axis, array, slice(size * index, size * (index + 1)))

    def reshape(self, array: _Array, *shape: int) -> _Array:
        return array.through(lambda a: a.reshape(shape))

    def transpose(self, array: _Array, *order: int) -> _Array:
        return array.through(lambda a: a.transpose(order))

    def concat(self, slots: object, axis: int, *arrays: _Array) -> _Array:
        return _combined(arrays, lambda parts: np.concatenate(parts, axis))

    def stack(self, slots: object, axis: int, *arrays: _Array) -> _Array:
        return _combined(arrays, lambda parts: np.stack(parts, axis))

    def pad(self, array: _Array, axis: int, multiple: int) -> _Array:
        widths = [(0, 0)] * len(array.shape)
        widths[axis] = (0, -array.shape[axis] % multiple)
        return array.through(lambda a: np.pad(a, widths))

    def strided(self, array: _Array, numel: int, offset: int, *numbers: int) -> _Array:
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        places = np.full(shape, offset)
        for index, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
            places += index * stride
        return array.through(lambda a: a.reshape(-1)[places])

    def assemble(self, slots: Sequence[object], count: int, *items: Any) -> _Array:
        shape, arrays, origins = items[:count], items[count : count + len(slots)], items[count + len(slots) :]

        def fill(parts: list[Any]) -> Any:
            whole = np.zeros(shape, parts[0].dtype)
            for number, part in enumerate(parts):
                origin = origins[number * count : (number + 1) * count]
                whole[tuple(slice(at, at + size) for at, size in zip(origin, part.shape, strict=True))] = part
            return whole

        return _combined(arrays, fill)

    def cast(self, array: _Array, dtype: DType) -> _Array:
        return _Array(dtype, array.ids, array.storage)

    def _stored(self, array: _Array, factor: Fraction, axes: tuple[int, ...]) -> _Array:
        renumbered = np.zeros(len(self.storages), np.int32)
        for number in np.unique(array.storage).tolist():
            scale, partial = self.storages[number]
            storage = scale * factor, tuple(sorted(partial + axes))
            if storage not in self.storages:
                self.storages.append(storage)
            renumbered[number] = self.storages.index(storage)
        return _Array(array.dtype, array.ids, renumbered[array.storage])

    def scale(self, array: _Array, factor: int | Ratio) -> _Array:
        return self._stored(array, fraction_of(factor), ())

    def partial(self, array: _Array, mesh_axis: int) -> _Array:
        return self._stored(array, ONE, (mesh_axis,))


class _OneRank(Statements):
    """Keeps what each layout can see, and runs its body later, for the rank that is asked for."""

    def __init__(self, params: Mapping[str, object] | None, config: ModelConfig | None) -> None:
        super().__init__(params, config, _NumPy())
        self._seen: dict[DeclaredLayout, tuple[Any, ...]] = {}
        self._statements: list[tuple[str, Node, dict[str, Any]]] = []

    def run_layout(self, header: DeclaredLayout) -> None:
        self._seen[header] = self.catalog.copy(), dict(self.params), dict(self.scope), self._importers_now()

    def _importers_now(self) -> list[Importer]:
        """For an `outer` in the body, which must not see what is declared after the import."""
        return [Importer(dict(params), dict(scope)) for params, scope in self.importers]

    def run_buffer(self, header: DeclaredLayout, name: Node, view: Node) -> None:
        self._statements.append((self.name(name), view, dict(self.scope)))

    def _enter(self, header: DeclaredLayout) -> None:
        self.catalog, self.params, self.scope, self.importers = self._seen[header]
        self.layout = header
        self.meter.restart()

    def buffers(self, header: DeclaredLayout, rank: int) -> Iterator[tuple[str, ReferenceBuffer]]:
        self._enter(header)
        self.bind_axes(header, map(int, np.unravel_index(rank, header.sizes or [1])))
        self._statements = []
        self.evaluate(header.node.children[-1])
        for name, view, scope in self._statements:
            self._enter(header)
            self.scope = scope
            array = self.view(view).form
            yield name, ReferenceBuffer(array.dtype, array.ids.copy(), array.storage, self.algebra.storages)


class Reference:
    """The buffers of a spec's `"source"` and `"target"`, by rank."""

    def __init__(
        self,
        text: str,
        params: Mapping[str, object] | None = None,
        file: str = "<spec>",
        config: ModelConfig | None = None,
    ) -> None:
        source = Source(file, normalize(text))
        self._evaluator = _OneRank(params, config)
        self._evaluator.run_file(parse_source(source))
        self._sides = dict(zip(("source", "target"), self._evaluator.source_and_target(source), strict=True))

    @staticmethod
    def load(
        path: str | os.PathLike[str], params: Mapping[str, object] | None = None, config: ModelConfig | None = None
    ) -> Reference:
        return Reference(read_text(path, SpecError), params, os.fspath(path), config)

    @property
    def derived_ids(self) -> dict[str, int]:
        """The number of the first element of each derived tensor that the buffers so far have used."""
        return self._evaluator.algebra.derived_ids

    def iter_buffers(self, side: str, rank: int) -> Iterator[tuple[str, ReferenceBuffer]]:
        """Each name and buffer in turn, made only when it is reached."""
        return self._evaluator.buffers(self._sides[side], rank)

    def buffers(self, side: str, rank: int) -> dict[str, ReferenceBuffer]:
        return dict(self.iter_buffers(side, rank))
