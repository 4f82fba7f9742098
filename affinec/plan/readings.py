"""Decides which source parts to compute from, for what the target needs in a form that the source does not hold.

A *reading* is such a part, or some of one (words.py). It stands in the plan as a use of the tensor that it gives, with
its own pieces and a storage that is marked `computed`. It also holds a *cover*: the smallest box of scales that has all
the blocks it touches. For `w[100:300]` of 512 x 256 in blocks of 128 x 128, that is rows 0 to 3 of the 4 x 2 scales.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from affinec.check.holders import Use, check_coverage, find_holders, uses_of
from affinec.errors import InvalidMapError, labelled
from affinec.geometry.blocks import Blocks, dense_strides
from affinec.geometry.columns import Bools, Ints, ceildiv, ints, sum_by
from affinec.geometry.meter import Meter
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import LOGICAL, ONE, LayoutIR, Part, Pieces, Shape, Tensor, components_of
from affinec.ir.plan import Storage
from affinec.ir.quantization import Quantization
from affinec.plan.grid import Grid
from affinec.plan.precision import readable
from affinec.plan.words import WholeWords, unpacked, whole_words
from affinec.quant.scheme import Component

T = TypeVar("T")
Components = dict[Component, Tensor]


class Cover(NamedTuple):
    """The scales that a reading touches. The columns are by variant, and the axes are those of `Grid.boxes`."""

    components: Components  # of the tensor
    grid: Grid
    corner: Ints
    extent: Ints  # 0 where the variant holds nothing
    complete: Bools  # whether the variant is known to hold all of every block in its box
    pieces: dict[Component, Pieces]  # of the scales and of the global ones, with each variant's box as an array

    @property
    def scales(self) -> Tensor:
        return self.components[Component.SCALES]

    @property
    def quantization(self) -> Quantization:
        assert self.scales.derived
        return self.scales.derived.quantization

    @property
    def matrices(self) -> int:
        """Of the whole tensor."""
        return math.prod(self.scales.shape[:-2])

    @property
    def all_scales(self) -> dict[Component, Tensor]:
        """The components that values mean nothing without."""
        return {component: tensor for component, tensor in self.components.items() if component in self.pieces}


class Reading(NamedTuple):
    use: Use
    words: WholeWords
    stored: Cover | None = None  # if the part holds quantized values: their scales, which are fetched
    wanted: Cover | None = None  # if it is to be quantized: the new scales, which are computed

    @property
    def dtype(self) -> DType:
        """What it reads. Gathered words are rounded as they are fetched."""
        assert self.use.buffer.dtype is not None
        if not (self.words.gathered and self.wanted):
            return self.use.buffer.dtype
        if self.stored:
            return self.stored.quantization.scheme.word
        return DType.f32 if self.wanted.quantization.dtype == DType.f64 else self.wanted.quantization.dtype


class Readings:
    """`of` lists the readings of each computed tensor, in the order of its uses. Values and scales share a list."""

    def __init__(self, source: LayoutIR, target: LayoutIR, meter: Meter | None = None, fused: bool = True) -> None:
        """With `fused`, what shares a global scale with a wanted tensor is read too. A plan has no use for that."""
        self._source, self._target, self._meter = source, target, meter or Meter()
        self.held = uses_of(source, 0)
        self.of: dict[str, list[Reading]] = {}
        self.peaks: dict[str, int] = {}
        """By scales that have a global scale: where the largest magnitudes of their matrices are, among all such."""
        self.peak_count = 0
        self._known: dict[Hashable, Any] = {}
        self._checked: set[Hashable] = set()
        self._quantized: dict[str, Components] = {}  # by tensor: the first components held
        for values in source.tensors.values():
            if values.derived and values.has_elements_of_base and values.name in self.held:
                components = components_of(source.tensors[values.base], values.derived.quantization)
                self._check_has_scales(source.tensors[values.base], components)
                self._quantized.setdefault(values.base, components)
        self._needed = uses_of(target, 0)
        for name in self._needed:
            if name not in self.held and name not in self.of:
                tensor = target.tensors[name]
                self._derive(tensor, target.tensors[tensor.base])
        for tensor in [target.tensors[name] for name in self._needed if fused and name in self.of]:
            if tensor.derived and tensor.derived.component != Component.SHAPE:
                self._share_peaks(target.tensors[tensor.base], tensor.derived.quantization)

    def all(self) -> list[list[Reading]]:
        """Each list of `of`, once."""
        return list({id(readings): readings for readings in self.of.values()}.values())

    @cached_property
    def numbered(self) -> list[Reading]:
        return [reading for group in self.all() for reading in group]

    @cached_property
    def first(self) -> dict[str, int]:
        """By computed tensor, the number of its first reading."""
        numbers = {id(reading): number for number, reading in enumerate(self.numbered)}
        return {name: numbers[id(group[0])] for name, group in self.of.items() if group}

    @cached_property
    def shapes(self) -> dict[Shape, list[int]]:
        """The weights' shapes that the target holds as components, each with the readings that give it."""
        found: dict[Shape, list[int]] = {}
        for number, (use, _, stored, wanted) in enumerate(self.numbered):
            if not stored and not wanted:
                base = self._source.tensors[use.part.tensor].base
                found.setdefault(self._source.tensors[base].shape, []).append(number)
        return found

    def numbers_of(self, name: str) -> slice:
        return slice(self.first[name], self.first[name] + len(self.of[name]))

    def uses(self, tensor: Tensor) -> list[Use]:
        """The readings of a tensor, as the planner takes them."""
        uses = []
        for use, words, _, wanted in self.of[tensor.name]:
            part = Part(tensor.name, words.given, use.part.base)
            if wanted and tensor.derived and not tensor.has_elements_of_base:
                part = Part(tensor.name, wanted.pieces[tensor.derived.component])
            elif not tensor.has_elements_of_base:
                part = Part(tensor.name, words.given)
            dtype = tensor.dtype if tensor.derived else DType.f32
            uses.append(Use(use.number, use.buffer._replace(dtype=dtype), part))
        return uses

    def _derive(self, tensor: Tensor, base: Tensor) -> None:
        stored = None if base.name in self.held else self._quantized.get(base.name)
        held = stored[Component.VALUES] if stored else base
        if held.name not in self.held:
            return  # the planner says what is missing
        if tensor.derived and tensor.derived.component == Component.SHAPE:
            self.of[tensor.name] = [Reading(use, self._constant(use, tensor)) for use in self.held[held.name]]
            return
        wanted = components_of(base, tensor.derived.quantization) if tensor.derived else None
        forms = [each for component, each in wanted.items() if component != Component.SHAPE] if wanted else [tensor]
        self._check_can_compute(tensor, forms, stored)
        uses = self._chosen(held, tensor)
        if wanted and not self._holds_all(held, uses):
            raise InvalidMapError(
                f"the source holds only parts of `{base.name}`, so the scales of its blocks cannot be known",
                labelled(uses[0].buffer.span),
            )
        readings = [
            Reading(use, words, *(self._cover(use, words.elements, base, c) if c else None for c in (stored, wanted)))
            for use in uses
            for words in self._words(use, base, stored, wanted)
        ]
        self.of |= {form.name: readings for form in forms}

    def _check_can_compute(self, tensor: Tensor, forms: list[Tensor], stored: Components | None) -> None:
        if halves := [form.name for form in forms if form.name in self.held]:
            message = f"the source holds `{halves[0]}` without `{tensor.name}`, and the two must come from one place"
            raise InvalidMapError(message, labelled(self.held[halves[0]][0].buffer.span))
        for component in (stored or {}).values():
            for _, buffer, _ in self.held.get(component.name, ()):
                if buffer.dtype != component.dtype and not {buffer.dtype, component.dtype} <= FLOAT_BITS.keys():
                    message = f"`{component.name}` is stored as {buffer.dtype}, which can only be copied"
                    raise InvalidMapError(message, labelled(buffer.span))

    def _share_peaks(self, base: Tensor, quantization: Quantization) -> None:
        scheme = quantization.scheme
        if Component.GLOBAL_SCALE not in scheme.components:
            return
        names = scheme.fused_with(base.name)
        declared = (self._target.tensors.get(name, self._source.tensors.get(name)) for name in names)
        fused = [each for each in declared if each and len(each.shape) > 1]
        if components_of(base, quantization)[Component.SCALES].name in self.peaks or not base.numel:
            return
        for other in fused:
            scales = components_of(other, quantization)[Component.SCALES]
            if scales.name not in self.of and other.name not in self._needed:
                scheme.check_fits(other.name, other.shape)
                self._derive(scales, other)
            if scales.name not in self.of or other.shape[:-2] != base.shape[:-2]:
                raise InvalidMapError(
                    f"`{base.name}` shares its global scale with `{other.name}`, which is not quantized with it",
                    help="quantize all that an engine fuses, or none",
                )
            self.peaks[scales.name] = self.peak_count
        self.peak_count += math.prod(base.shape[:-2])

    def _chosen(self, held: Tensor, wanted: Tensor) -> list[Use]:
        """Of replicas that are stored differently, one storage is read, so that all ranks see the same values."""
        by_storage: dict[Storage, list[Use]] = {}
        for use in self.held[held.name]:
            if not self._is_addend(use):
                by_storage.setdefault(Storage(use.buffer.dtype, use.part.scale, ()), []).append(use)
        where = labelled(self.held[held.name][0].buffer.span)
        if not by_storage:
            help = "add it up in one transfer, and quantize it in a second"
            raise InvalidMapError(f"`{wanted.name}` cannot be computed from a partial sum", where, help)
        if not held.derived and any(storage.dtype not in FLOAT_BITS for storage in by_storage):
            message = f"`{wanted.name}` cannot be computed from a `{held.name}` that is not floating"
            raise InvalidMapError(message, where)
        rounded_to = wanted.derived.quantization.dtype if wanted.derived else held.dtype
        best = by_storage[readable(list(by_storage), Storage(rounded_to, ONE, ()), held.dtype)[0]]
        if len(by_storage) == 1 or self._holds_all(held, best):
            return best
        uses = [use for group in by_storage.values() for use in group]
        if sum(self._count_held(held, group) for group in by_storage.values()) > self._count_held(held, uses):
            message = f"the source's most precise copy of `{held.name}` is not whole, and others overlap it"
            raise InvalidMapError(message, where, f"to compute `{wanted.name}`, store each element in one way")
        return uses

    def _is_addend(self, use: Use) -> bool:
        return any(self._source.mesh[axis][1] > 1 for axis in use.part.partial)

    def _count_held(self, tensor: Tensor, uses: Sequence[Use]) -> int:
        cells = find_holders(tensor, uses, self._meter).cells
        return int((cells.hi - cells.lo).prod(axis=1).sum())

    def _holds_all(self, tensor: Tensor, uses: Sequence[Use]) -> bool:
        key = (tensor.numel, *(use.part.pieces.key for use in uses))
        if key not in self._checked and self._count_held(tensor, uses) == tensor.numel:
            self._checked.add(key)
        return key in self._checked

    def _check_has_scales(self, base: Tensor, components: Components) -> None:
        values = components[Component.VALUES]
        uses = self.held[values.name]
        covers = [self._cover(use, self._elements(use, base, components), base, components) for use in uses]
        for component, scales in covers[0].all_scales.items():
            holders = self.held.get(scales.name, [])
            if not holders or any(map(self._is_addend, holders)):
                raise InvalidMapError(
                    f"the source holds `{values.name}` without its scales, and values alone mean nothing",
                    labelled(uses[0].buffer.span),
                    f"give the source a buffer with `{scales.name}`, not as a partial sum",
                )
            needs = [
                use._replace(part=Part(scales.name, c.pieces[component])) for use, c in zip(uses, covers, strict=True)
            ]
            key = (scales.shape, len(holders), *(use.part.pieces.key for use in holders + needs))
            if key not in self._checked:
                found = find_holders(scales, holders + needs, self._meter)
                check_coverage(scales, holders + needs, len(holders), found, dropped=True, needed_by="source")
                self._checked.add(key)

    def _once(self, make: Callable[..., T], pieces: Pieces, *arguments: Hashable) -> T:
        """All layers have the same geometry."""
        if (key := (make, pieces.key, *arguments)) not in self._known:
            self._known[key] = make(pieces, *arguments, self._meter)
        return self._known[key]

    def _elements(self, use: Use, base: Tensor, stored: Components | None) -> Pieces:
        return self._once(unpacked, use.part.pieces, _grid(base, stored)) if stored else use.part.pieces

    def _words(self, use: Use, base: Tensor, stored: Components | None, wanted: Components | None) -> list[WholeWords]:
        self._meter.subject, elements = f"tensor `{base.name}`", self._elements(use, base, stored)
        if not wanted:
            return [WholeWords(elements, elements)]
        grid, held = _grid(base, wanted), _grid(base, stored) if stored else None
        packed = held if held and held.pack > 1 else None
        if packed and grid.pack > 1 and packed.transposed != grid.transposed:
            message = f"`{base.name}` is packed along one axis in the source and along the other in the target"
            raise InvalidMapError(message, help="dequantize it first")
        return self._once(whole_words, elements, len(use.buffer.shapes), grid, packed)

    def _constant(self, use: Use, tensor: Tensor) -> WholeWords:
        """Each rank that has the buffer knows all of the tensor."""
        pieces = self._once(_everywhere, use.part.pieces, tensor.numel)
        return WholeWords(pieces, pieces)

    def _cover(self, use: Use, elements: Pieces, base: Tensor, components: Components) -> Cover:
        self._meter.subject = f"tensor `{components[Component.SCALES].name}`"
        cover = self._once(_cover, elements, len(use.buffer.shapes), _grid(base, components))
        return cover._replace(components=components)


def _grid(base: Tensor, components: Components) -> Grid:
    derived = components[Component.VALUES].derived
    assert derived
    return Grid.of(base.shape, derived.scheme)


def _as_arrays(variant: Ints, corner: Ints, extent: Ints, strides: Ints) -> Pieces:
    """A box of a tensor for each variant, which holds it as a contiguous array."""
    logical = Blocks(extent, corner @ strides[:, None], np.tile(strides, (len(variant), 1, 1)))
    return Pieces(variant, logical.with_space(np.zeros_like(variant), dense_strides(extent)))


def _everywhere(pieces: Pieces, size: int, _: Meter) -> Pieces:
    held = np.unique(pieces.variant)
    return _as_arrays(held, 0 * held[:, None], np.full((len(held), 1), size), ints([1]))


def _cover(pieces: Pieces, variants: int, grid: Grid, meter: Meter) -> Cover:
    rows, boxes, corners = grid.boxes(pieces.blocks.only(LOGICAL), 0, meter)
    variant = pieces.variant[rows]
    low, high = np.full((variants, 3), np.iinfo(np.int64).max), np.zeros((variants, 3), np.int64)
    np.minimum.at(low, variant, corners // grid.block)
    np.maximum.at(high, variant, ceildiv(corners + boxes.shape, grid.block))
    low = np.minimum(low, high)
    extent = high - low
    ends = np.minimum(high * grid.block, [high.max(), grid.rows, grid.columns])
    fills = sum_by(variant, boxes.sizes, variants) == (ends - low * grid.block).prod(axis=1)
    complete = fills & (np.bincount(variant, minlength=variants) <= 1)  # several boxes might overlap
    held = np.unique(variant)
    of_scales = {
        Component.SCALES: _as_arrays(held, low[held], extent[held], grid.of_scales.strides),
        Component.GLOBAL_SCALE: _as_arrays(held, low[held, :1], extent[held, :1], ints([1])),
    }
    return Cover({}, grid, low, extent, complete, of_scales)
