"""The tensors and buffers of a spec, with one object for all that a statement has declared alike.

A layout lists them only if it is asked to. So a spec is checked in columns, however many layers and experts it has.
"""

from array import array
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Generic, TypeVar

import numpy as np

from affinec.geometry.columns import Bools, Ints, bounds_of, gather_runs, ints
from affinec.ir.layout import Buffer, Part, Tensor
from affinec.ir.names import Names

T = TypeVar("T", Tensor, Buffer)


class Declared(Generic[T]):
    """In order. A row differs from its *example*, the first like it, only in its name and the tensors it refers to."""

    def __init__(self) -> None:
        self.examples: list[T] = []
        self.names = Names()
        self._example_of, self._references = array("q"), array("q")

    def __len__(self) -> int:
        return len(self.names)

    @property
    def example_of(self) -> Ints:
        """By row. It is a view, and nothing can be added while one is kept."""
        return ints(self._example_of)

    @property
    def references(self) -> Ints:
        """Rows of tensors: for each tensor its base, and for each buffer those of its parts."""
        return ints(self._references)

    def append(self, declared: T, references: list[int]) -> None:
        self.names.codes.append(self.names.code_of(declared.name, adding=True))
        self._example_of.append(len(self.examples))
        self._references.extend(references)
        self.examples.append(declared)

    def extend(self, examples: list[T], example_of: Ints, codes: Ints, references: Ints) -> None:
        self.names.codes.frombytes(codes.tobytes())
        self._example_of.frombytes((example_of + len(self.examples)).tobytes())
        self._references.frombytes(references.tobytes())
        self.examples += examples


class DeclaredTensors(Declared[Tensor]):
    def are_derived(self, rows: Ints) -> Bools:
        return self.references[rows] != rows

    def at(self, rows: Ints) -> list[Tensor]:
        example_of, bases = self.example_of, self.references[rows]
        base_names = iter(self.names.texts(bases[bases != rows]))
        tensors = []
        for name, own, of_base in zip(
            self.names.texts(rows), example_of[rows].tolist(), example_of[bases].tolist(), strict=True
        ):
            _, dtype, shape, _, derived = self.examples[own]
            derived = derived and type(derived)(next(base_names), *derived[1:])
            tensors.append(Tensor(name, dtype, shape, self.examples[of_base].span, derived))
        return tensors

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        """Once all are declared."""
        return {tensor.name: tensor for tensor in self.at(np.arange(len(self)))}


@dataclass(frozen=True, eq=False)
class Declarations:
    """Those of one layout."""

    tensors: DeclaredTensors  # of the whole spec
    own_tensors: Ints  # the rows of the layout's, which leave out the derived ones that it does not hold
    buffers: Declared[Buffer]

    @cached_property
    def part_bounds(self) -> Ints:
        """Where the references of each buffer start."""
        return bounds_of(ints([len(buffer.parts) for buffer in self.buffers.examples])[self.buffers.example_of])

    def base_count(self) -> int:
        return int((~self.tensors.are_derived(self.own_tensors)).sum())

    def example_buffers(self) -> list[Buffer]:
        first_rows = np.full(len(self.buffers.examples), len(self.buffers))
        np.minimum.at(first_rows, self.buffers.example_of, np.arange(len(self.buffers)))
        return [self.buffers.examples[number] for number in first_rows.argsort().tolist()]

    def buffers_at(self, rows: Ints) -> list[Buffer]:
        held = self.buffers.references[gather_runs(self.part_bounds, rows)[1]]
        return self._buffers(rows, self.tensors.names.texts(held))

    def _buffers(self, rows: Ints, held: list[str]) -> list[Buffer]:
        """`held` names the tensors of all their parts."""
        examples, tensors, buffers = self.buffers.examples, iter(held), []
        for name, example in zip(self.buffers.names.texts(rows), self.buffers.example_of[rows].tolist(), strict=True):
            _, dtype, spread, shapes, parts, padding, span = examples[example]
            own = [Part(tensor, *part[1:]) for tensor, part in zip(islice(tensors, len(parts)), parts, strict=True)]
            buffers.append(Buffer(name, dtype, spread, shapes, tuple(own), padding, span))
        return buffers

    def listed_tensors(self) -> dict[str, Tensor]:
        if len(self.own_tensors) == len(self.tensors):
            return self.tensors.by_name
        own = map(list(self.tensors.by_name.values()).__getitem__, self.own_tensors.tolist())
        return {tensor.name: tensor for tensor in own}

    def listed_buffers(self) -> tuple[Buffer, ...]:
        held = map(list(self.tensors.by_name).__getitem__, self.buffers.references.tolist())
        return tuple(self._buffers(np.arange(len(self.buffers)), list(held)))
