"""Layouts and plans as plain JSON values and a list of integer arrays.

What several buffers share is stored once, by content, so equal layouts give equal bytes however they were built.
Places in a spec's text are left out.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from fractions import Fraction
from functools import cache, lru_cache
from itertools import count
from typing import Any

from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import Ints
from affinec.ir.dtypes import DType
from affinec.ir.json_text import EncodedList, items_text, quoted
from affinec.ir.layout import ONE, Buffer, LayoutIR, Part, Pieces, Shape, Spread, Tensor
from affinec.ir.plan import Batch, Plan, Storage, Template
from affinec.ir.quantization import Derivation

_DTYPE_NAMES: dict[DType | None, str | None] = {None: None} | {dtype: dtype.name for dtype in DType}
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}


class _TensorList:
    """The stored form of a layout's tensors."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        form = cache(lambda dtype, shape: items_text(_DTYPE_NAMES[dtype], shape))
        rows = [f"[{quoted(name)},{form(dtype, shape)}]" for name, dtype, shape, _, _ in tensors.values()]
        self.rows = EncodedList.of(rows)
        self.numbers = dict(zip(tensors, count()))
        self.derived = {tensor.name: tensor.derived.stored() for tensor in tensors.values() if tensor.derived}


@lru_cache(256)
def _scale(numerator: int, denominator: int) -> Fraction:
    return ONE if numerator == denominator else Fraction(numerator, denominator)


class Writer:
    """Collects `arrays` and the `shared` values that the returned JSON refers to by number."""

    def __init__(self) -> None:
        self.arrays: list[Ints] = []
        self.shared: list[Any] = []
        self._numbers: dict[Hashable, int] = {}

    def array(self, array: Ints) -> int:
        self.arrays.append(array)
        return len(self.arrays) - 1

    def _share(self, key: Hashable, build: Callable[[], Any]) -> int:
        if (number := self._numbers.get(key)) is None:
            self.shared.append(build())
            number = self._numbers[key] = len(self.shared) - 1
        return number

    def _blocks(self, blocks: Blocks) -> list[int]:
        return [self.array(blocks.shape), self.array(blocks.offset), self.array(blocks.strides)]

    def _pieces(self, pieces: Pieces) -> int:
        return self._share(("pieces", pieces.key), lambda: [self.array(pieces.variant), *self._blocks(pieces.blocks)])

    def _spread(self, spread: Spread) -> int:
        return self._share(("spread", spread.key), lambda: [self.array(spread.ranks), self.array(spread.variants)])

    def _shape_list(self, shapes: tuple[Shape, ...]) -> int:
        return self._share(("shapes", shapes), lambda: shapes)

    def storage(self, storage: Storage) -> list[Any]:
        stored = [_DTYPE_NAMES[storage.dtype], storage.scale.as_integer_ratio(), storage.partial]
        return [*stored, True] if storage.computed else stored

    def _layout(self, layout: LayoutIR, tensors: _TensorList) -> dict[str, Any]:
        buffers = self._buffers(layout.buffers, tensors.numbers)
        return ({"derived": tensors.derived} if tensors.derived else {}) | {
            "name": layout.name,
            "mesh": layout.mesh,
            "processes": layout.processes,
            "tensors": self._share(("tensors", tensors.rows), lambda: tensors.rows),
            "buffers": buffers,
            "drops": layout.drops,
        }

    def _buffers(self, buffers: Sequence[Buffer], numbers: dict[str, int]) -> EncodedList:
        """Each is `[name, dtype, spread, shapes, parts, padding]`, and a part `[tensor, pieces, base, scale, partial]`.

        There are few distinct objects among all these, so the text for each is made once. That goes by `id` where an
        object is slow to hash.
        """
        buffer_fields: dict[Hashable, str] = {}  # the text of a dtype, a spread and shapes
        part_fields: dict[Hashable, str] = {}  # the text of all that follows a part's tensor
        text_of, pieces_number, rows = cache(items_text), cache(self._pieces), []
        for name, dtype, spread, shapes, parts, padding, _ in buffers:
            if (fields := buffer_fields.get(key := (dtype, spread, id(shapes)))) is None:
                fields = items_text(_DTYPE_NAMES[dtype], self._spread(spread), self._shape_list(shapes))
                buffer_fields[key] = fields
            part_texts = []
            for tensor, pieces, base, scale, partial in parts:
                if (rest := part_fields.get(part_key := (pieces, base, id(scale), partial))) is None:
                    rest = f"{pieces_number(pieces)},{base},{text_of(scale.as_integer_ratio(), partial)}"
                    part_fields[part_key] = rest
                part_texts.append(f"[{numbers[tensor]},{rest}]")
            padding_text = pieces_number(padding) if padding else "null"
            rows.append(f"[{quoted(name)},{fields},[{','.join(part_texts)}],{padding_text}]")
        return EncodedList.of(rows)

    def _template(self, template: Template) -> dict[str, Any]:
        members = (template.bounds, template.use, template.variant, template.offset, template.strides)
        return {
            "storages": [self.storage(storage) for storage in template.storages],
            "sources": template.sources,
            "regions": self._blocks(template.regions),
            "members": [self.array(column) for column in members],
        }

    def _batch(self, batch: Batch) -> list[int]:
        template = self._share(batch.template, lambda: self._template(batch.template))
        return [template, self.array(batch.tensors), self.array(batch.buffers), self.array(batch.bases)]

    def plan(self, plan: Plan) -> dict[str, Any]:
        tensors = _TensorList(plan.source.tensors)
        source = self._layout(plan.source, tensors)
        if plan.target.tensors is not plan.source.tensors:
            tensors = _TensorList(plan.target.tensors)
        target = self._layout(plan.target, tensors)
        return {"source": source, "target": target, "batches": [self._batch(batch) for batch in plan.batches]}


class Reader:
    """The inverse of `Writer`. Malformed input raises one of `MALFORMED`."""

    MALFORMED = (KeyError, IndexError, TypeError, ValueError, ZeroDivisionError, OverflowError, AttributeError)

    def __init__(self, arrays: Sequence[Ints], shared: Sequence[Any]) -> None:
        self.arrays, self._shared = arrays, shared
        self._built: dict[int, Any] = {}

    def _share(self, number: int, build: Callable[[Any], Any]) -> Any:
        if number not in self._built:
            self._built[number] = build(self._shared[number])
        return self._built[number]

    def _all(self, numbers: Sequence[int]) -> list[Ints]:
        return [self.arrays[number] for number in numbers]

    def _pieces(self, stored: Sequence[int]) -> Pieces:
        return Pieces(self.arrays[stored[0]], Blocks(*self._all(stored[1:])))

    def storage(self, stored: Sequence[Any]) -> Storage:
        return Storage(_DTYPES[stored[0]], _scale(*stored[1]), tuple(stored[2]), len(stored) > 3)

    @staticmethod
    def _tensors(rows: list[list[Any]]) -> dict[str, Tensor]:
        shapes: dict[Shape, Shape] = {}
        return {n: Tensor(n, _DTYPES[d], shapes.setdefault(shape := tuple(s), shape)) for n, d, s in rows}

    def _buffers(self, rows: list[list[Any]], names: list[str]) -> tuple[Buffer, ...]:
        spread_at = cache(lambda number: self._share(number, lambda columns: Spread(*self._all(columns))))
        shapes_at = cache(lambda number: self._share(number, lambda rows: tuple(map(tuple, rows))))
        pieces_at = cache(lambda number: self._share(number, self._pieces))
        buffers = []
        for name, dtype, spread, shapes, stored, padding in rows:
            parts = [
                Part(names[t], pieces_at(p), base, _scale(*ratio), tuple(axes)) for t, p, base, ratio, axes in stored
            ]
            padding = None if padding is None else pieces_at(padding)
            buffers.append(Buffer(name, _DTYPES[dtype], spread_at(spread), shapes_at(shapes), tuple(parts), padding))
        return tuple(buffers)

    def layout(self, stored: dict[str, Any]) -> LayoutIR:
        tensors = self._share(stored["tensors"], self._tensors)
        if "derived" in stored:
            tensors = tensors | {
                n: tensors[n]._replace(derived=Derivation.read(d)) for n, d in stored["derived"].items()
            }
        buffers = self._buffers(stored["buffers"], list(tensors))
        mesh = tuple((axis, size) for axis, size in stored["mesh"])
        return LayoutIR(stored["name"], mesh, tuple(stored["processes"]), tensors, buffers, tuple(stored["drops"]))

    def _template(self, stored: dict[str, Any]) -> Template:
        storages = tuple(map(self.storage, stored["storages"]))
        return Template(
            storages, stored["sources"], Blocks(*self._all(stored["regions"])), *self._all(stored["members"])
        )

    def plan(self, stored: dict[str, Any]) -> Plan:
        batches = tuple(Batch(self._share(row[0], self._template), *self._all(row[1:])) for row in stored["batches"])
        return Plan(self.layout(stored["source"]), self.layout(stored["target"]), batches)
