"""The operations on views, for one rank: each checks its arguments and makes a form from forms."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import islice
from operator import mul
from typing import Any

from affinec.errors import InvalidMapError, LimitError, SpecError
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import MAX_BYTES, Shape, Tensor
from affinec.layouts.builder import PADDING, Axes, Encoding, Piece, merged_axes, row_major
from affinec.layouts.dsl.forms import Form, PiecesByColumn, digits_of, plain_axes, replaced, sliced, strides_for
from affinec.layouts.dsl.limits import MAX_AXES, MAX_PIECES, StepMeter, check_pieces
from affinec.layouts.dsl.pieces import divide, every, reach, rescaled, restride, window
from affinec.layouts.dsl.tiling import check_tiling
from affinec.layouts.dsl.values import Ratio, fraction_of, shape_text

Slots = tuple[tuple[int, ...], ...]
"""For each part of a joined view, the new number of each of its slots."""

_STEPS_A_PIECE = 10
_BATCH = 1 << 14


def check_shape(shape: Shape, dtype: DType) -> None:
    if len(shape) > MAX_AXES:
        raise LimitError(f"a shape of {len(shape)} axes is over the limit of {MAX_AXES}")
    if min(shape, default=0) < 0:
        raise SpecError(f"the shape {shape_text(shape)} has a negative size")
    if math.prod(size or 1 for size in shape) * dtype.size > MAX_BYTES:
        raise LimitError(f"{dtype}{shape_text(shape)} is over the limit of 2**62 bytes")


def _axis(axis: int, count: int) -> int:
    if not -count <= axis < count:
        raise SpecError(f"there is no axis {axis} in a view of {count} {'axis' if count == 1 else 'axes'}")
    return axis % count


def _check_part(parts: int, index: int) -> None:
    if parts < 1:
        raise SpecError(f"the number of parts must be positive, not {parts}")
    if not 0 <= index < parts:
        raise SpecError(f"there is no part {index} of {parts}; they count from 0")


def _one_dtype(forms: Sequence[Form]) -> DType:
    dtype = forms[0].dtype
    for number, form in enumerate(forms):
        if form.dtype != dtype:
            raise SpecError(f"a buffer has one dtype, but part 0 is {dtype} and part {number} is {form.dtype}")
    return dtype


def _remembering(function: Callable[..., Iterator[Any]]) -> Callable[..., tuple[Any, ...]]:
    """The pieces of a stack differ only in their slots and rows, so what is done to one is kept for the next."""
    return lru_cache(16)(lambda *arguments: tuple(islice(function(*arguments), MAX_PIECES + 1)))


class Algebra:
    """Lists come spread out as the last arguments, because any of their items may vary by rank."""

    def __init__(self, meter: StepMeter) -> None:
        self._meter = meter
        self._wholes: dict[tuple[Shape, DType], Form] = {}

    def whole(self, tensor: Tensor) -> Form:
        assert tensor.dtype is not None
        key = tensor.shape, tensor.dtype
        if key not in self._wholes:
            check_shape(*key)
            self._wholes[key] = Form(*key, strides=row_major(tensor.shape))
        return self._wholes[key]

    def _collect(self, items: Iterator[Any]) -> tuple[Any, ...]:
        """The items that are not None, paid for and within the limit."""
        found: list[Any] = []
        seen = 0
        while batch := list(islice(items, _BATCH)):
            seen += len(batch)
            self._meter.spend(len(batch) * _STEPS_A_PIECE)
            check_pieces(seen)
            found += filter(None, batch)
        return tuple(found)

    def _rows(self, form: Form, length: int) -> PiecesByColumn:
        form.rows = form.rows or {}
        if length not in form.rows:

            @_remembering
            def parts(logical: int, column: int, axes: Axes) -> Iterator[Any]:
                for first, local, across, within in divide(logical, column, axes, length):
                    yield local % length, local % length + reach(within), first, local, across, within

            divided = (
                (low, high, (slot, encoding, logical, address - address % length + local, across, within))
                for slot, encoding, first, address, axes in form.pieces
                for low, high, logical, local, across, within in parts(first, address % length, axes)
            )
            form.rows[length] = PiecesByColumn(self._collect(divided))
        return form.rows[length]

    def _cut(self, form: Form, axis: int, start: int, count: int, step: int = 1) -> Form:
        if count == form.shape[axis]:
            return form
        step = step if count > 1 else 1
        if form.strides is not None:
            shape, strides = sliced(form.shape, form.strides, axis, count, step)
            return Form(shape, form.dtype, (), form.offset + start * form.strides[axis], strides, form.encoding)
        shape = replaced(form.shape, axis, count)
        if 0 in shape:
            return Form(shape, form.dtype)
        return Form(shape, form.dtype, self._collect(self._cut_pieces(form, axis, start, count, step)))

    def _cut_pieces(self, form: Form, axis: int, start: int, count: int, step: int) -> Iterator[Piece | None]:
        """Sees the form as rows that each hold all of `axis`, and keeps some columns. None is a part left out."""
        inner = row_major(form.shape)[axis]
        old_row, new_row = form.shape[axis] * inner, count * inner
        low, high = start * inner, (start + (count - 1) * step + 1) * inner
        near = self._rows(form, old_row).near(low, high)
        self._meter.spend(len(near) * 3)

        @_remembering
        def kept(logical: int, start: int, across: Axes, within: Axes) -> Iterator[Any]:
            outer = rescaled(across, old_row, new_row)
            for first, column, axes in window(logical, start, within, low, high):
                blocks = [(first, column - low, axes)] if step == 1 else every(first, column - low, axes, inner, step)
                for block in blocks:
                    yield block and (block[0], block[1], merged_axes(outer + block[2]))

        for slot, encoding, logical, local, across, within in near:
            for block in kept(logical, local % old_row, across, within):
                yield block and (slot, encoding, block[0], local // old_row * new_row + block[1], block[2])

    def narrow(self, form: Form, axis: int, start: int | None, stop: int | None, step: int | None) -> Form:
        size = form.shape[axis]
        if step is not None and step < 1:
            raise SpecError(f"the step of a slice must be positive, not {step}")
        if stop is not None and stop > size:
            raise SpecError(f"the slice stops at {stop}, past the end of axis {axis}, whose size is {size}")
        kept = range(size)[start:stop:step]
        return self._cut(form, axis, kept.start, len(kept), kept.step)

    def take(self, form: Form, axis: int, index: int) -> Form:
        size = form.shape[axis]
        if not -size <= index < size:
            raise SpecError(f"index {index} is out of bounds for an axis of size {size}")
        return self._reshaped(self._cut(form, axis, index % size, 1), form.shape[:axis] + form.shape[axis + 1 :])

    def split(self, form: Form, axis: int, parts: int, index: int) -> Form:
        axis = _axis(axis, len(form.shape))
        _check_part(parts, index)
        count, rest = divmod(form.shape[axis], parts)
        if rest:
            raise SpecError(
                f"axis {axis} of size {form.shape[axis]} does not split into {parts} equal parts",
                help="`chunk` allows uneven parts, and `pad` extends an axis",
            )
        return self._cut(form, axis, index * count, count)

    def chunk(self, form: Form, axis: int, parts: int, index: int) -> Form:
        axis = _axis(axis, len(form.shape))
        _check_part(parts, index)
        size = form.shape[axis]
        count = -(-size // parts)
        return self._cut(form, axis, index * count, max(0, min(count, size - index * count)))

    def _reshaped(self, form: Form, shape: Shape) -> Form:
        pieces = form.pieces
        if len(pieces) == 1 and pieces[0][0] == 0:
            _, encoding, offset, _, axes = pieces[0]
            if (strides := strides_for(axes, shape)) is not None:
                return Form(shape, form.dtype, (), offset, strides, encoding)
        self._meter.spend(len(pieces))
        return Form(shape, form.dtype, pieces)

    def reshape(self, form: Form, *shape: int) -> Form:
        numel, asked = math.prod(form.shape), shape
        if shape.count(-1) > 1:
            raise SpecError(f"the shape {shape_text(shape)} has more than one -1")
        check_shape(tuple(1 if size == -1 else size for size in shape), form.dtype)
        if -1 in shape and 0 not in shape:
            shape = replaced(shape, shape.index(-1), numel // -math.prod(shape))
        if -1 in shape or math.prod(shape) != numel:
            raise SpecError(f"cannot reshape {shape_text(form.shape)}, of {numel} elements, to {shape_text(asked)}")
        return self._reshaped(form, shape)

    def _moved(self, form: Form, slots: Sequence[int] | None, base: int, strides: tuple[int, ...]) -> Iterator[Piece]:
        """The pieces of a form whose elements now lie at `base` and `strides`."""
        if form.strides is not None:
            axes = plain_axes(form.shape, form.strides, strides)
            yield slots[0] if slots else 0, form.encoding, form.offset, base, axes
            return
        digits = digits_of(form.shape, strides)
        shifts, (old_row, new_row) = digits == ((1, 1),), digits[0]

        @_remembering
        def moved(logical: int, column: int, axes: Axes) -> Iterator[Any]:
            for first, address, unmerged in restride(logical, column, axes, digits):
                yield first, address, merged_axes(unmerged)

        for slot, encoding, logical, local, axes in form.pieces:
            if slots and slot != PADDING:
                slot = slots[slot]
            if shifts:
                yield slot, encoding, logical, base + local, axes
            else:
                for first, address, new_axes in moved(logical, local % old_row, axes):
                    yield slot, encoding, first, base + local // old_row * new_row + address, new_axes

    def transpose(self, form: Form, *order: int) -> Form:
        count = len(form.shape)
        if sorted(axis + count if axis < 0 else axis for axis in order) != list(range(count)):
            raise SpecError(f"{shape_text(order[: MAX_AXES + 1])} is not an order of {count} axes")
        order = tuple(axis % count for axis in order)
        shape = tuple(form.shape[axis] for axis in order)
        if form.strides is not None:
            return Form(shape, form.dtype, (), form.offset, tuple(form.strides[axis] for axis in order), form.encoding)
        strides = tuple(row_major(shape)[order.index(axis)] for axis in range(count))
        return Form(shape, form.dtype, self._collect(self._moved(form, None, 0, strides)))

    def _joined(self, shape: Shape, forms: Sequence[Form], slots: Slots, bases: Iterable[int]) -> Form:
        dtype = _one_dtype(forms)
        check_shape(shape, dtype)
        check_pieces(sum(1 if form.strides is not None else len(form.pieces) for form in forms))
        strides = row_major(shape)
        moved = (
            piece
            for form, numbers, base in zip(forms, slots, bases, strict=False)
            for piece in self._moved(form, numbers, base, strides)
        )
        return Form(shape, dtype, self._collect(moved))

    def concat(self, slots: Slots, axis: int, *forms: Form) -> Form:
        first = forms[0].shape
        axis = _axis(axis, len(first))
        starts, fitting = [0], {first}
        for number, form in enumerate(forms):
            if form.shape not in fitting:
                if len(form.shape) != len(first) or replaced(form.shape, axis, first[axis]) != first:
                    raise SpecError(
                        f"cannot concatenate along axis {axis}: part 0 has shape {shape_text(first)} "
                        f"and part {number} has shape {shape_text(form.shape)}"
                    )
                fitting.add(form.shape)
            starts.append(starts[-1] + form.shape[axis])
        shape = replaced(first, axis, starts[-1])
        stride = row_major(shape)[axis]
        return self._joined(shape, forms, slots, (start * stride for start in starts))

    def stack(self, slots: Slots, axis: int, *forms: Form) -> Form:
        first = forms[0].shape
        axis = _axis(axis, len(first) + 1)
        for number, form in enumerate(forms):
            if form.shape != first:
                raise SpecError(
                    f"cannot stack: part 0 has shape {shape_text(first)} "
                    f"and part {number} has shape {shape_text(form.shape)}"
                )
        raised = {form: self._reshaped(form, (*first[:axis], 1, *first[axis:])) for form in dict.fromkeys(forms)}
        return self.concat(slots, axis, *map(raised.__getitem__, forms))

    def pad(self, form: Form, axis: int, multiple: int) -> Form:
        axis = _axis(axis, len(form.shape))
        if multiple < 1:
            raise SpecError(f"cannot pad to a multiple of {multiple}")
        size = form.shape[axis]
        if size % multiple == 0:
            return form
        shape = replaced(form.shape, axis, size + -size % multiple)
        check_shape(shape, form.dtype)
        strides = row_major(shape)
        axes = plain_axes(replaced(shape, axis, -size % multiple), (0,) * len(shape), strides)
        padding = (PADDING, None, 0, size * strides[axis], axes)
        return Form(shape, form.dtype, (*self._collect(self._moved(form, None, 0, strides)), padding))

    def strided(self, form: Form, numel: int, offset: int, *numbers: int) -> Form:
        """`numel` is the tensor's, and `numbers` is the shape and then the strides."""
        shape, strides = numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]
        whole = [(0, 0, merged_axes([(numel, 1, 1)]))] if numel else []
        if [(slot, logical, axes) for slot, _, logical, _, axes in form.pieces[:2]] != whole:
            raise SpecError("`strided` takes a whole tensor, not a part of one")
        check_shape(shape, form.dtype)
        if offset < 0 or min(strides, default=0) < 0:
            raise InvalidMapError(f"offset {offset} and strides {shape_text(strides)} must not be negative")
        last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if last >= numel and 0 not in shape:
            raise InvalidMapError(
                f"offset {offset}, shape {shape_text(shape)} and strides {shape_text(strides)} are out of bounds: "
                f"they reach element {last} of a tensor of {numel}"
            )
        return Form(shape, form.dtype, (), offset, strides, form.pieces[0][1] if numel else None)

    def assemble(self, slots: Slots, count: int, *items: Any) -> Form:
        """`items` is the `count` sizes of the shape, then the parts, and then the origin of each."""
        shape, forms, origins = items[:count], items[count : count + len(slots)], items[count + len(slots) :]
        check_shape(shape, forms[0].dtype)
        check_tiling(shape, [form.shape for form in forms], origins)
        strides = row_major(shape)
        bases = (sum(map(mul, origins[part * count : (part + 1) * count], strides)) for part in range(len(forms)))
        return self._joined(shape, forms, slots, bases)

    def _encoded(self, form: Form, dtype: DType, change: Callable[[Encoding], Encoding]) -> Form:
        if form.dtype not in FLOAT_BITS:
            raise SpecError(f"only floating values can be cast, scaled or partial, and these are {form.dtype}")
        if form.strides is not None:
            return Form(form.shape, dtype, (), form.offset, form.strides, change(form.encoding or Encoding()))
        used = dict.fromkeys(piece[1] for piece in form.pieces if piece[0] != PADDING)
        changed = {encoding: change(encoding or Encoding()) for encoding in used}
        pieces = (p if p[0] == PADDING else (p[0], changed[p[1]], *p[2:]) for p in form.pieces)
        return Form(form.shape, dtype, self._collect(pieces))

    def cast(self, form: Form, dtype: DType) -> Form:
        def change(encoding: Encoding) -> Encoding:
            if encoding.cast:
                raise SpecError("this casts a piece that is already cast", help="a transfer rounds once: keep one cast")
            return encoding._replace(cast=True)

        if dtype not in FLOAT_BITS:
            raise SpecError(f"cannot cast to {dtype}, which is not a floating dtype")
        check_shape(form.shape, dtype)
        return self._encoded(form, dtype, change)

    def scale(self, form: Form, factor: int | Ratio) -> Form:
        def change(encoding: Encoding) -> Encoding:
            scale = encoding.scale * fraction_of(factor)
            if max(abs(scale.numerator), scale.denominator) >= 1 << 63:
                raise LimitError(f"the scale {scale} is over the limit of 63 bits above and below the line")
            return encoding._replace(scale=scale)

        if not fraction_of(factor):
            raise InvalidMapError("a scale of zero would lose the values")
        return self._encoded(form, form.dtype, change)

    def partial(self, form: Form, mesh_axis: int) -> Form:
        def change(encoding: Encoding) -> Encoding:
            if mesh_axis in encoding.partial:
                raise SpecError("this piece is already partial along that mesh axis")
            return encoding._replace(partial=tuple(sorted((*encoding.partial, mesh_axis))))

        return self._encoded(form, form.dtype, change)
