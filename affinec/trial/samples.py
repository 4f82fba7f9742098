"""Generated data for a spec, and what its targets must then hold. It rests on NumPy's views, not on the plan."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch

from affinec.geometry.columns import Bools, Ints, bounds_of, ints
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.ir.layout import ONE, LayoutIR, Spec, Tensor, components_of
from affinec.ir.plan import Storage
from affinec.quant.scheme import Component
from affinec.trial.quantizing import dequantized, in_torch, quantized

if TYPE_CHECKING:
    from affinec.layouts.dsl.reference import Reference, ReferenceBuffer

_STEP = 1 << 20
_F32 = Storage(DType.f32, ONE, ())


def _noise(ids: Ints, salt: int) -> np.ndarray:
    mixed = (ids.view(np.uint64) + np.uint64(salt << 48)) * np.uint64(0xD6E8FEB86659FD93)
    for _ in range(2):
        mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return mixed ^ mixed >> np.uint64(32)


def _patterns(ids: Ints, dtype: DType) -> np.ndarray:
    """Any bits at all, NaNs among them."""
    noise = _noise(ids, 0)
    return (noise & np.uint64(1) if dtype == DType.bool else noise).astype(f"u{dtype.size}")


def _bits(tensor: torch.Tensor) -> np.ndarray:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().view(f"u{tensor.element_size()}")


def _rounded(values: torch.Tensor, dtype: DType | None) -> torch.Tensor:
    """Rounds once. torch takes f64 through f32, so that step is made to round to odd, which a second cannot disturb."""
    if values.dtype == torch.float64 and dtype not in (DType.f64, DType.f32):
        near = values.float()
        toward_zero = near.view(torch.int32) - (near.abs() > values.abs()).int()
        values = (toward_zero | (near != values).int()).view(torch.float32)
    return (values.clamp(-448, 448) if dtype == DType.f8e4m3 else values).to(in_torch(dtype))


def _moved(addends: Iterable[torch.Tensor], source: Storage, target: Storage) -> torch.Tensor:
    """What a transfer makes of stored values."""
    if target.dtype not in FLOAT_BITS:
        return next(iter(addends))
    wide = torch.float64 if DType.f64 in (source.dtype, target.dtype) else torch.float32
    *_, total = itertools.accumulate(addend.to(wide) for addend in addends)
    return _rounded(total * torch.tensor(float(target.scale / source.scale), dtype=wide), target.dtype)


def _storages(layout: LayoutIR) -> dict[str, dict[Storage, None]]:
    """The ways in which each tensor is stored, in order."""
    found: dict[str, dict[Storage, None]] = {name: {} for name in layout.tensors}
    for buffer in layout.buffers:
        for part in buffer.parts:
            found[part.tensor][Storage(buffer.dtype, part.scale, part.partial)] = None
    return found


class Samples:
    """Tensors that are only copied get arbitrary bits. Those that are cast, scaled or summed get ordinary numbers."""

    def __init__(self, spec: Spec, reference: Reference) -> None:
        self._reference, self._mesh = reference, [size for _, size in spec.source.mesh]
        self._tensors, self._wholes = (
            {**spec.source.tensors, **spec.target.tensors},
            lru_cache(maxsize=4)(self._whole_forms),
        )
        tensors = {name: tensor for name, tensor in spec.source.tensors.items() if not tensor.derived}
        sources, targets = _storages(spec.source), _storages(spec.target)
        # Tensors of one kind have the same declared dtype and are stored alike in the source. Kind 0 is only copied.
        kinds: dict[tuple[DType | None, tuple[Storage, ...]] | None, int] = {None: 0}
        kind_of = [0]  # padding
        for name, tensor in tensors.items():
            copied = {*sources[name], *targets[name]} <= {Storage(tensor.dtype, ONE, ())}
            kind_of.append(kinds.setdefault(None if copied else (tensor.dtype, tuple(sources[name])), len(kinds)))
        self._kinds, self._kind_of = list(kinds), ints([*kind_of, 0])  # the last is for derived tensors
        self._source_storages, self._numbers = (
            defaultdict(dict, sources),
            {name: number for number, name in enumerate(tensors)},
        )
        self._quantized = sorted(
            {name for tensor in self._tensors.values() if tensor.derived for name in self._fused(tensor)}
        )
        for name in self._quantized:
            self._kind_of[1 + self._numbers[name]] = 0  # `_quantized_groups` has them
        self._first_ids = bounds_of([tensor.numel for tensor in tensors.values()]) + 1

    def _fused(self, component: Tensor) -> list[str]:
        """The tensors that a component is made from."""
        return [name for name in component.made_from if name in self._numbers]

    def _converted(self, held: ReferenceBuffer) -> Iterator[tuple[Ints, DType | None, tuple[Storage, ...], Storage]]:
        """The elements that are not only copied, in groups: their tensor's dtype and sources, and their storage."""
        if len(self._kinds) > 1:
            kind = self._kind_of[np.searchsorted(self._first_ids, held.ids.reshape(-1), side="right")]
            group = kind * len(held.storages) + np.broadcast_to(held.storage, held.ids.shape).reshape(-1)
            for number in np.unique(group[kind > 0]).tolist():
                declared, sources = self._kinds[number // len(held.storages)] or (None, ())
                storage = Storage(held.dtype, *held.storages[number % len(held.storages)])
                yield np.flatnonzero(group == number), declared, sources, storage

    def _stored(self, ids: Ints, declared: DType | None, storage: Storage, addend: int) -> torch.Tensor:
        values = _noise(ids, addend).view(np.int64) * 2.0**-61
        if self._quantized:  # with a long tail, so that blocks differ in their scales
            values *= ((_noise(ids, 999) >> np.uint64(44)) * 2.0**-20 + 2.0**-20) ** -0.25
        return _rounded(_rounded(torch.from_numpy(values), declared).double() * float(storage.scale), storage.dtype)

    def _arrived(self, ids: Ints, declared: DType | None, source: Storage, target: Storage) -> torch.Tensor:
        count = math.prod(self._mesh[axis] for axis in source.partial)
        return _moved((self._stored(ids, declared, source, addend) for addend in range(count)), source, target)

    def _quantized_groups(self, held: ReferenceBuffer) -> Iterator[tuple[Ints, Tensor, Ints, Storage]]:
        """Like `_converted`, for every form of the quantized tensors: their tensor, and their place in it."""
        if not self._quantized:
            return
        firsts = {name: int(self._first_ids[self._numbers[name]]) for name in self._quantized}
        firsts = {
            name: first
            for name, first in (firsts | self._reference.derived_ids).items()
            if name in self._tensors and self._tensors[name].numel
        }
        ids, numbers = held.ids.reshape(-1), np.broadcast_to(held.storage, held.ids.shape).reshape(-1)
        names, starts = list(firsts), ints(list(firsts.values()))
        order = np.argsort(starts)
        nearest = np.searchsorted(starts[order], ids, side="right") - 1
        for place in np.unique(nearest[nearest >= 0]).tolist():
            tensor, first = self._tensors[names[order[place]]], starts[order[place]]
            inside = (nearest == place) & (ids < first + tensor.numel)
            for number in np.unique(numbers[inside]).tolist():
                rows = np.flatnonzero(inside & (numbers == number))
                yield rows, tensor, ids[rows] - first, Storage(held.dtype, *held.storages[number])

    def _whole_forms(self, name: str, storage: Storage, in_source: bool, addend: int = 0) -> list[torch.Tensor]:
        """A quantized tensor, or a form of it, flat and in a storage. In a target, there is one for each origin."""
        tensor, base = self._tensors[name], self._tensors[self._tensors[name].base]
        sources = list(self._source_storages[name])
        ids = self._first_ids[self._numbers[base.name]] + np.arange(base.numel)
        if not tensor.derived and in_source:
            return [self._stored(ids, base.dtype, storage, addend)]
        if not tensor.derived and sources:
            return [self._arrived(ids, base.dtype, source, storage) for source in sources]
        if not in_source and sources:
            return [_moved(self._wholes(name, source, True), source, storage) for source in sources]
        if not tensor.derived:
            return [_moved([each], _F32, storage) for each in self._dequantized(base)]
        quantization, made = tensor.derived.quantization, []
        rounded = Storage(DType.f32 if quantization.dtype == DType.f64 else quantization.dtype, ONE, ())
        others = [self._tensors[other] for other in self._fused(tensor) if other != base.name]
        fused = [self._wholes(other.name, rounded, in_source)[0].float().view(other.shape) for other in others]
        for x in self._wholes(base.name, rounded, in_source):
            form = quantized(x.float().view(base.shape), quantization, fused)[tensor.derived.component].reshape(-1)
            made.append(_moved([form], Storage(tensor.dtype, ONE, ()), storage))
        return made

    def _dequantized(self, base: Tensor) -> Iterator[torch.Tensor]:
        for tensor in self._tensors.values():
            derived = tensor.derived if tensor.has_elements_of_base and self._source_storages[tensor.name] else None
            if derived and derived.of == base.name:
                forms = components_of(base, derived.quantization)
                forms.pop(Component.SHAPE, None)
                for wholes in itertools.product(*map(self._as_read, forms.values())):
                    yield dequantized(dict(zip(forms, wholes, strict=True)), derived.scheme).reshape(-1)

    def _as_read(self, component: Tensor) -> list[torch.Tensor]:
        """What a component may be when it is dequantized."""
        storage = _F32 if component.dtype in FLOAT_BITS else Storage(component.dtype, ONE, ())
        return [flat.view(component.shape) for flat in self._wholes(component.name, storage, False)]

    def _addend(self, rank: int, storage: Storage) -> int:
        place, addend = np.unravel_index(rank, self._mesh), 0
        for axis in storage.partial:
            addend = addend * self._mesh[axis] + int(place[axis])
        return addend

    @staticmethod
    def _copied(held: ReferenceBuffer) -> np.ndarray:
        ids = held.ids.reshape(-1)
        bits = np.empty(len(ids), f"u{held.dtype.size}")
        for start in range(0, len(ids), _STEP):
            bits[start : start + _STEP] = _patterns(ids[start : start + _STEP], held.dtype)
        return bits

    def sources(self, rank: int) -> dict[str, torch.Tensor]:
        """Their padding is not zero."""
        buffers = {}
        for name, held in self._reference.iter_buffers("source", rank):
            ids, bits = held.ids.reshape(-1), self._copied(held)
            bits[ids == 0] = 1
            for rows, declared, _, storage in self._converted(held):
                bits[rows] = _bits(self._stored(ids[rows], declared, storage, self._addend(rank, storage)))
            for rows, form, places, storage in self._quantized_groups(held):
                bits[rows] = _bits(self._wholes(form.name, storage, True, self._addend(rank, storage))[0])[places]
            tensor = torch.empty(len(ids), dtype=in_torch(held.dtype))
            tensor.view(torch.uint8).numpy()[:] = bits.view(np.uint8)
            buffers[name] = tensor.view(held.ids.shape)
        return buffers

    def faults(self, rank: int, targets: Mapping[str, torch.Tensor]) -> list[str]:
        """What is wrong with a target rank's buffers. Of replicas stored differently, any may be the origin."""
        faults = []
        for name, held in self._reference.iter_buffers("target", rank):
            ids, got = held.ids.reshape(-1), _bits(targets[name])
            right: Bools = got == self._copied(held) * (ids != 0)
            for rows, declared, sources, storage in self._converted(held):
                origins = (_bits(self._arrived(ids[rows], declared, source, storage)) for source in sources)
                right[rows] = np.any([got[rows] == bits for bits in origins], axis=0)
            for rows, form, places, storage in self._quantized_groups(held):
                wholes = self._wholes(form.name, storage, False)
                right[rows] = np.any([got[rows] == _bits(whole)[places] for whole in wholes], axis=0)
            if not right.all():
                first = list(map(int, np.unravel_index(right.argmin(), held.ids.shape)))
                faults.append(
                    f"`{name}` on target rank {rank} has {(~right).sum():,} wrong elements, the first at {first}"
                )
        return faults
