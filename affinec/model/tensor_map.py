"""Maps from one set of tensors to another with the same elements, and layouts seen through such a map.

transformers holds the experts of a layer as one tensor, and its files have one for each. The stack `down_proj`
[2, 3, 4] then has two *links*, each a block of it and the place of that block in a new tensor:

    elements 0 to 11 are `0.down_proj.weight`        elements 12 to 23 are `1.down_proj.weight`

A link has the form of a piece, with the new tensor as its logical space and the old one as its local space. So to see a
layout through a map is to compose pieces.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from affinec.errors import InvalidMapError
from affinec.geometry.columns import Ints, ints
from affinec.ir.layout import LayoutIR, Part, Pieces, Shape, Spread, Tensor, components_of
from affinec.layouts.builder import Axes, LayoutBuilder, Shard, merged_axes
from affinec.layouts.dsl.pieces import Block, divide, reach, rescaled, window
from affinec.model.component_links import Link, component_links
from affinec.quant.scheme import Component, Scheme

Shapes = Mapping[str, Shape]


def nested(logical: int, local: int, axes: Iterable[tuple[int, int, int]]) -> Iterator[Block]:
    """The same elements, as blocks whose axes are nested. An axis whose steps interleave is unrolled."""
    axes = merged_axes(axes)
    for number, (extent, step, stride) in enumerate(axes):
        if stride <= reach(axes[number + 1 :]):
            for index in range(extent):
                yield from nested(logical + index * step, local + index * stride, axes[:number] + axes[number + 1 :])
            return
    yield logical, local, axes


def flipped(axes: Iterable[tuple[int, int, int]]) -> Axes:
    """The axes with their two spaces swapped."""
    return tuple((extent, second, first) for extent, first, second in axes)


def _through(logical: int, local: int, axes: Axes, link: Axes) -> Iterator[Block]:
    """The elements of a block that a link at local address 0 has, with the link's addresses as their local ones."""
    if not link:
        yield from window(logical, local, axes, 0, 1)
        return
    extent, step, stride = link[0]
    for inside in window(logical, local, axes, 0, extent * stride):
        for first, address, across, within in divide(*inside, stride):
            for offset, column, inner in _through(first, address % stride, within, link[1:]):
                yield offset, address // stride * step + column, rescaled(across, stride, step) + inner


@dataclass(frozen=True)
class TensorLinks:
    """Where all elements of one tensor are in others. It names no tensor, so all layers share one."""

    links: tuple[Link, ...]

    @cached_property
    def _bounds(self) -> tuple[Ints, Ints]:
        return ints([at for _, _, at, _ in self.links]), ints([at + reach(axes) for _, _, at, axes in self.links])

    def follow(self, logical: int, local: int, axes: Iterable[tuple[int, int, int]]) -> Iterator[Link]:
        """A piece of this tensor, as pieces of the linked ones: a slot, a logical offset, a local offset and axes."""
        first, last = self._bounds
        for own, address, steps in nested(local, logical, flipped(axes)):
            for number in np.flatnonzero((first <= address + reach(steps)) & (last >= address)).tolist():
                slot, origin, at, link = self.links[number]
                for offset, moved, kept in _through(own, address - at, steps, link):
                    yield slot, origin + moved, offset, merged_axes(flipped(kept))


class Mapped(NamedTuple):
    """What one old tensor becomes."""

    shape: Shape
    names: tuple[str, ...]  # of the new tensors, by slot
    links: TensorLinks


@dataclass(frozen=True)
class TensorMap:
    """Each element of an old tensor is one element of a new tensor. A tensor that the map does not name stays."""

    old: Mapping[str, Mapped] = field(default_factory=dict)
    new: Mapping[str, Shape] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)  # old tensors that are more than moved, and how

    def names(self, name: str) -> tuple[str, ...]:
        """The new tensors that have elements of an old one."""
        return self.old[name].names if name in self.old else (name,)

    def keeps(self, name: str) -> bool:
        """Whether a tensor stays as it is."""
        return name not in self.old and name not in self.refused

    def only(self, names: Iterable[str]) -> TensorMap:
        """The map for some of its old tensors."""
        names = set(names)
        old = {name: mapped for name, mapped in self.old.items() if name in names}
        new = {name: self.new[name] for mapped in old.values() for name in mapped.names}
        return TensorMap(old, new, {name: why for name, why in self.refused.items() if name in names})

    def agrees_with(self, other: TensorMap, name: str) -> bool:
        """Whether two maps make the same of an old tensor."""
        return self.old.get(name) == other.old.get(name) and (name in self.refused) == (name in other.refused)

    def then(self, second: TensorMap) -> TensorMap:
        """This map followed by another, which names only tensors that this one makes or keeps."""
        if not second.old and not second.refused:
            return self
        if not self.old and not self.refused:
            return second
        kept = second.only(name for name in (*second.old, *second.refused) if name not in self.new)
        builder = MapBuilder({name: mapped.shape for name, mapped in self.old.items()})
        builder.new |= {**self.new, **second.new}
        builder.refused |= self.refused
        for name, (_, middles, links) in self.old.items():
            for slot, offset, at, axes in links.links:
                if (middle := middles[slot]) in second.refused:
                    builder.refused[name] = second.refused[middle]
                elif middle not in second.old:
                    builder.link(name, middle, at, offset, axes)
                else:
                    _, names, onward = second.old[middle]
                    for last, new_offset, old_offset, steps in onward.follow(offset, at, axes):
                        builder.link(name, names[last], old_offset, new_offset, steps)
        both = builder.finish()
        return TensorMap({**both.old, **kept.old}, {**both.new, **kept.new}, {**both.refused, **kept.refused})

    def of_component(self, name: str, scheme: Scheme, component: Component, old: str, new: Sequence[str]) -> TensorMap:
        """The map for a component of a quantized tensor, with these names for it and for what it becomes."""
        shape, names, links = self.old[name]
        linked = tuple(self.new[each] for each in names)
        links = _shared_links(component_links(name, shape, links.links, linked, scheme, component))
        shapes = {each: scheme.shape_of(component, of) for each, of in zip(new, linked, strict=True)}
        return TensorMap({old: Mapped(scheme.shape_of(component, shape), tuple(new), links)}, shapes)

    def in_files(self, quantized: Collection[str], scheme: Scheme) -> TensorMap:
        """The same map, with some old tensors as the components that files have."""
        maps = [self.only((self.old.keys() | self.refused.keys()) - set(quantized))]
        for name in filter(self.old.__contains__, quantized):
            for component, suffix in scheme.components.items():
                new = [each + suffix for each in self.names(name)]
                maps.append(self.of_component(name, scheme, component, name + suffix, new))
        return _joined(maps)

    def inverse(self) -> TensorMap:
        builder = MapBuilder(self.new)
        for old, (shape, names, links) in self.old.items():
            builder.new[old] = shape
            for slot, offset, at, axes in links.links:
                builder.link(names[slot], old, offset, at, flipped(axes))
        return builder.finish()

    def shapes(self, shapes: Shapes) -> dict[str, Shape]:
        """Like `tensors`, for names and shapes alone."""
        if not self.old and not self.refused:
            return dict(shapes)
        tensors = self.tensors(Tensor(name, None, shape) for name, shape in shapes.items())
        return {name: tensor.shape for name, tensor in tensors.items()}

    def tensors(self, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
        """What these tensors become, in their order. One that is made of several gets their widest dtype."""
        if not self.old and not self.refused:
            return {tensor.name: tensor for tensor in tensors}
        found: dict[str, Tensor] = {}
        first_from: dict[str, str] = {}
        for tensor in tensors:
            self.check(tensor)
            for name in self.names(tensor.name):
                other = first_from.setdefault(name, tensor.name)
                if other != tensor.name and not (other in self.old and tensor.name in self.old):
                    raise InvalidMapError(f"`{other}` and `{tensor.name}` are both `{name}` in the model's files")
                if name not in found or _width(tensor) > _width(found[name]):
                    found[name] = Tensor(name, tensor.dtype, self.new[name]) if tensor.name in self.old else tensor
        return found

    def check(self, tensor: Tensor) -> None:
        """Refuses an old tensor that the map cannot express, or that has another shape in it."""
        if tensor.name in self.refused:
            raise InvalidMapError(
                f"`{tensor.name}` differs from the model's files by more than the order of its elements: "
                f"{self.refused[tensor.name]}",
                help="save the model with `save_pretrained`, and start from those files",
            )
        if tensor.name in self.old and tensor.shape != (shape := self.old[tensor.name].shape):
            raise InvalidMapError(
                f"`{tensor.name}` has the shape {list(tensor.shape)}, but the config implies {list(shape)}"
            )


_shared_links = lru_cache(maxsize=256)(TensorLinks)


def _joined(maps: Sequence[TensorMap]) -> TensorMap:
    """Of maps that have no old tensor in common."""
    return TensorMap(
        *(dict(item for each in maps for item in getattr(each, side).items()) for side in ("old", "new", "refused"))
    )


def _with_derived(layout: LayoutIR, tensor_map: TensorMap) -> tuple[TensorMap, dict[str, Tensor]]:
    """The map for a layout's derived tensors too, and all that its tensors become."""
    maps, tensors = [tensor_map], tensor_map.tensors(each for each in layout.tensors.values() if not each.derived)
    for tensor in layout.tensors.values():
        if derived := tensor.derived:
            new = [
                components_of(tensors[name], derived.quantization)[derived.component]
                for name in tensor_map.names(derived.of)
            ]
            tensors |= {each.name: each for each in new}
            if derived.of in tensor_map.old:
                names = [each.name for each in new]
                maps.append(tensor_map.of_component(derived.of, derived.scheme, derived.component, tensor.name, names))
    return _joined(maps) if len(maps) > 1 else tensor_map, tensors


def _width(tensor: Tensor) -> int:
    return 0 if tensor.dtype is None else tensor.dtype.size


def reexpress(layout: LayoutIR, tensor_map: TensorMap) -> LayoutIR:
    """The same buffers on the same ranks, as pieces of the map's new tensors."""
    tensor_map, tensors = _with_derived(layout, tensor_map)
    if tensor_map.old.keys().isdisjoint(layout.tensors):
        return layout
    builder = LayoutBuilder()
    followed: dict[tuple[bytes, int], list[tuple[int, Pieces, int]]] = {}

    def parts_of(part: Part, spread: Spread) -> list[Part]:
        if part.tensor not in tensor_map.old:
            return [part]
        _, names, links = tensor_map.old[part.tensor]
        key = part.pieces.key, id(links)
        if key not in followed:
            sharding = builder.sharding_by_variant(spread, _followed_shards(part.pieces, links))
            followed[key] = [(slot, pieces, base) for slot, pieces, base, *_ in sharding.parts]
        return [
            part._replace(tensor=names[slot], pieces=pieces, base=part.base + base)
            for slot, pieces, base in followed[key]
        ]

    buffers = tuple(
        buffer._replace(parts=tuple(new for part in buffer.parts for new in parts_of(part, buffer.spread)))
        for buffer in layout.buffers
    )
    return replace(layout, tensors=tensors, buffers=buffers)


def _followed_shards(pieces: Pieces, links: TensorLinks) -> list[Shard]:
    """By variant, the pieces of the linked tensors. The shards' shapes mean nothing."""
    shards = [Shard(()) for _ in range(int(pieces.variant.max(initial=-1)) + 1)]
    blocks = pieces.blocks
    columns = pieces.variant, blocks.offset, blocks.shape, blocks.strides
    for variant, (logical, local), shape, strides in zip(*(column.tolist() for column in columns), strict=True):
        for slot, origin, at, axes in links.follow(logical, local, zip(shape, *strides, strict=True)):
            shards[variant].pieces.append((slot, None, origin, at, axes))
    return shards


class MapBuilder:
    """Collects the links of a map, in any order."""

    def __init__(self, old_shapes: Mapping[str, Shape]) -> None:
        self._old_shapes = old_shapes
        self._links: dict[str, list[tuple[str, int, int, Axes]]] = {}
        self.new: dict[str, Shape] = {}
        self.refused: dict[str, str] = {}

    def link(self, old: str, new: str, old_offset: int, new_offset: int, axes: Axes) -> None:
        """`axes` has the extent, the stride in the new tensor and the stride in the old one."""
        self._links.setdefault(old, []).extend((new, *block) for block in nested(new_offset, old_offset, axes))

    def finish(self) -> TensorMap:
        """Leaves out what stays as it is, and refuses an old tensor whose elements are not all linked once."""
        old: dict[str, Mapped] = {}
        shared: dict[tuple[Link, ...], TensorLinks] = {}
        for name, rows in self._links.items():
            shape, numel = self._old_shapes[name], math.prod(self._old_shapes[name])
            if sum(math.prod(axis[0] for axis in axes) for *_, axes in rows) != numel:
                self.refused.setdefault(name, "transformers drops or repeats some of them")
            stays = rows == [(name, 0, 0, merged_axes([(numel, 1, 1)]))] and self.new[name] == shape
            if name not in self.refused and not stays:
                rows.sort(key=lambda row: row[2])
                slots = {new: slot for slot, new in enumerate(dict.fromkeys(row[0] for row in rows))}
                links = tuple((slots[new], offset, at, axes) for new, offset, at, axes in rows)
                old[name] = Mapped(shape, tuple(slots), shared.setdefault(links, TensorLinks(links)))
        new = {name: self.new[name] for mapped in old.values() for name in mapped.names}
        return TensorMap(old, new, self.refused)


def renaming(shapes: Shapes, new_name: Callable[[str], str]) -> TensorMap:
    """The map that only renames. A tensor keeps its name if another has the new one."""
    builder = MapBuilder(shapes)
    for name, shape in shapes.items():
        if (new := new_name(name)) not in shapes and new not in builder.new:
            builder.new[new] = shape
            builder.link(name, new, 0, 0, merged_axes([(math.prod(shape), 1, 1)]))
    return builder.finish()


def stacked_experts(shapes: Mapping[str, Shape]) -> TensorMap:
    """The usual stacks of transformers 5, told by their names: for where it is not installed, or there is no config."""
    builder = MapBuilder(shapes)
    for name, shape in shapes.items():
        stem, _, kind = name.rpartition(".experts.")
        roles = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}.get(kind, ())
        if stem and roles and len(shape) == 3 and shape[1] % len(roles) == 0 and 0 not in shape:
            matrix = shape[1] // len(roles), shape[2]
            numel = math.prod(matrix)
            for number in range(shape[0] * len(roles)):
                new = f"{stem}.experts.{number // len(roles)}.{roles[number % len(roles)]}.weight"
                builder.new[new] = matrix
                builder.link(name, new, number * numel, 0, ((numel, 1, 1),))
    return builder.finish()
