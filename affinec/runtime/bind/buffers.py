"""Checks the tensors that a process brings, and makes an address space of them."""

import copy
from collections import Counter
from collections.abc import Mapping
from itertools import compress
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from affinec.cluster.torch_private import local_tensor, local_tensors_of, with_counters
from affinec.errors import TransferError, suggest
from affinec.geometry.blocks import Blocks, dense_strides, merge_axes
from affinec.geometry.columns import Ints, bounds_of, ints
from affinec.geometry.meter import Meter
from affinec.geometry.radix import digits_of, to_boxes
from affinec.ir.budget import rank_at
from affinec.ir.dtypes import DType, as_dtype
from affinec.ir.layout import Buffer, LayoutIR, Shape
from affinec.layouts.dtensor.adapted import MergedShard, without_adapters
from affinec.layouts.dtensor.local_factors import LocalFactors
from affinec.layouts.dtensor.values import same_objects
from affinec.lower.merges import MERGED
from affinec.lower.spaces import AddressSpace
from affinec.runtime import devices
from affinec.runtime.bind.placements import PlacementCheck
from affinec.schedule.program import ProgramIR

_SHOWN = 5

_TORCH_DTYPES = {dtype: getattr(torch, dtype.torch_name) for dtype in DType if hasattr(torch, dtype.torch_name)}


def torch_dtype(buffer: Buffer) -> torch.dtype:
    assert buffer.dtype is not None
    return _TORCH_DTYPES[buffer.dtype]


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if extent > 1 and stride <= reach:
            return True
        reach += stride * (extent - 1)
    return False


def byte_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of a tensor's first byte and of the one after its last."""
    if tensor.is_contiguous():
        return (first := tensor.data_ptr()), first + tensor.nbytes
    last = sum(stride * (extent - 1) for stride, extent in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def buffer_fault(tensor: Any, buffer: Buffer, variant: int, written: bool) -> str | None:
    if not isinstance(tensor, torch.Tensor):
        return f"is a {type(tensor).__name__}, not a tensor"
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        return "is not a plain strided tensor"
    if tensor.is_conj():
        return "is a conjugate view, whose memory holds other values: pass its `resolve_conj()`"
    if tensor.dtype != torch_dtype(buffer):
        return f"has the dtype {tensor.dtype}, not {torch_dtype(buffer)}"
    if tensor.shape != buffer.shapes[variant]:
        return f"has the shape {list(tensor.shape)}, not {list(buffer.shapes[variant])}"
    if 0 in buffer.shapes[variant]:
        return None
    if not (tensor.is_cpu or tensor.is_cuda):
        return f"is on the device {tensor.device}, not on the CPU or a CUDA device"
    try:
        storage = tensor.untyped_storage()
        freed = not (first := storage.data_ptr()) or byte_range(tensor)[1] > first + storage.nbytes()
    except RuntimeError:
        freed = True
    if freed:
        return "has no memory: its storage was freed or shrunk, or it only wraps other tensors"
    if written and not tensor.is_contiguous() and _overlaps_itself(tensor):
        return f"has elements that may share memory: strides {list(tensor.stride())} for shape {list(tensor.shape)}"
    return None


def _as_stored(buffer: Buffer, base: torch.Tensor) -> Buffer:
    """A merged buffer is computed in f32, so the layout may have that for it, whatever its base weight has."""
    if any(part.partial for part in buffer.parts):
        raise TransferError(f"source buffer `{buffer.name}` has an adapter, so it cannot be an addend")
    return buffer._replace(dtype=as_dtype(base.dtype)) if buffer.dtype == DType.f32 else buffer


class Side:
    """The source or the target buffers of one process."""

    def __init__(self, program: ProgramIR, process: int, name: str, given: Mapping[str, Any] | None) -> None:
        self.name, self.given = name, {} if given is None else given
        if not isinstance(self.given, Mapping):
            raise TransferError(f"the {name} must map buffer names to tensors, not be a {type(given).__name__}")
        self.with_adapters = self.given
        self.given, self._shards = without_adapters(self.given)
        rank = rank_at(getattr(program.endpoints, name), process)
        held = getattr(program, name).held_by(rank)
        named = {buffer.name for _, buffer, _ in held}
        self.ignored = [key for key in self.given if key not in named]

        values = [self.given.get(buffer.name) for _, buffer, _ in held]
        tensors = local_tensors_of(values)
        self._check(getattr(program, name), rank, held, values)

        first = len(program.source.buffers) if name == "target" else 0
        has_elements = [0 not in buffer.shapes[variant] for _, buffer, variant in held]
        self.held = [(first + number, buffer, variant) for number, buffer, variant in compress(held, has_elements)]
        self._names = [buffer.name for _, buffer, _ in self.held]
        self._values: list[Any] = list(compress(values, has_elements))
        self._tensors: list[torch.Tensor] = list(compress(tensors, has_elements))
        self._has_wrappers = not same_objects(self._values, self._tensors)
        self._counted: list[torch.Tensor] | None = None
        self._first_tensors = self._tensors
        self.views = [tensor.detach() for tensor in self._tensors]
        """These keep the memory alive, and remember where each buffer was."""
        self._addresses, self._dtypes = _addresses(self.views), [view.dtype for view in self.views]
        self.device = self._one_device()
        self.factors = self._factors_now()
        """By name, those of the buffers that adapters are merged into."""

    @property
    def _merged(self) -> Mapping[str, MergedShard]:
        """A `LiveState` keeps them beside its entries, and up to date."""
        return getattr(self.given, "merged", self._shards)

    def _factors_now(self) -> dict[str, LocalFactors]:
        merged = self._merged
        return {name: merged[name].factors for name in self._names if name in merged} if merged else {}

    def _check(self, layout: LayoutIR, rank: Any, held: list[tuple[int, Buffer, int]], values: list[Any]) -> None:
        placements = PlacementCheck(layout, rank)
        faults: list[str] = []
        for (_, buffer, variant), value in zip(held, values, strict=True):
            if value is not None or buffer.name in self.given:
                stored = _as_stored(buffer, value) if buffer.name in self._merged else buffer
                fault = buffer_fault(local_tensor(value), stored, variant, self.name == "target")
                fault = fault or placements.fault(value, buffer, variant)
            else:
                near = suggest(buffer.name, map(str, self.ignored)) if len(faults) < _SHOWN else ""
                fault = "is missing" + (f" ({near})" if near else "")
            if fault:
                faults.append(f"{self.name} buffer `{buffer.name}` of rank {rank} {fault}")
        if len(faults) > _SHOWN:
            faults[_SHOWN:] = [f"and {len(faults) - _SHOWN} more"]
        if faults:
            raise TransferError("; ".join(faults))

    def _one_device(self) -> str | None:
        places = list(map(devices.device_name, self._tensors))
        if not places:
            return None
        usual = Counter(places).most_common(1)[0][0]
        for key, place in zip(self._names, places, strict=True):
            if place != usual:
                raise TransferError(f"{self.name} buffer `{key}` is on {place}, but the others are on {usual}")
        return usual

    def has_moved(self) -> bool:
        """Whether a buffer is no longer where, or what, it was. Each run asks, so all loops are built-in ones."""
        if self._factors_now() != self.factors:
            return True
        values: list[Any] = list(map(self.given.get, self._names))
        same = same_objects(values, self._values)
        tensors = values if same and not self._has_wrappers else local_tensors_of(values)
        try:
            # The address counts beside the view, as their storage can get new memory.
            if _addresses(tensors) != self._addresses or list(map(attrgetter("dtype"), tensors)) != self._dtypes:
                return True
            if not all(map(torch.Tensor.is_set_to, tensors, self.views)):
                return True
        except (RuntimeError, TypeError):  # it has no storage, or is no tensor
            return True
        if not same or not same_objects(tensors, self._tensors):
            self._values, self._tensors, self._counted = values, tensors, None
            self._has_wrappers = not same_objects(values, tensors)
        return False

    def freed(self) -> str | None:
        """The name of a buffer whose bound memory is gone, as its storage was resized."""
        return next(compress(self._names, map(int.__ne__, _addresses(self.views), self._addresses)), None)

    def raise_versions(self) -> None:
        """A tensor that has taken the place of a bound one, with the same memory, may have a counter of its own."""
        if self._counted is None:
            self._counted = list(
                {id(each): each for each in self._first_tensors + with_counters(self._values)}.values()
            )
        torch.autograd.graph.increment_version(self._counted)


def _addresses(tensors: list[torch.Tensor]) -> list[int]:
    return list(map(torch.Tensor.data_ptr, tensors))


def _restride(blocks: Blocks, space: int, shape: Shape, strides: Shape) -> tuple[Ints, Blocks]:
    """Blocks that count the elements of a strided tensor in row-major order, as blocks in its memory, with their rows.

    An element's number has one digit for each axis. A block in which no digit carries, such as `w[::2]`, keeps its
    form. Any other is cut into boxes in which none does.
    """
    tensor = merge_axes(Blocks(ints([shape]), ints([[0]]), ints([[strides]])))
    weights = dense_strides(tensor.shape)[0, ::-1].tolist()
    steps = digits_of(blocks.strides[:, space].reshape(-1), weights).reshape(len(blocks), blocks.axes, -1)
    last = digits_of(blocks.offset[:, space], weights) + (steps * (blocks.shape[:, :, None] - 1)).sum(axis=1)
    carries = (last >= tensor.shape).any(axis=1)

    # `to_boxes` unrolls a stride that is not among its weights, so it gets all that fit in with the tensor's own.
    finer = set(weights)
    for stride in np.unique(blocks.strides[carries, space][blocks.shape[carries] > 1]).tolist():
        if stride and all(stride % weight == 0 or weight % stride == 0 for weight in finer):
            finer.add(stride)
    parts, boxes = to_boxes(
        blocks[carries], space, sorted(finer), Meter(max_pieces=1 << 26, subject="a strided buffer")
    )
    rows = np.concatenate([np.flatnonzero(~carries), np.flatnonzero(carries)[parts]])
    blocks = Blocks.concatenate([blocks[~carries], boxes])
    for column in (blocks.offset[:, space], blocks.strides[:, space]):
        column[:] = (digits_of(column.reshape(-1), weights) @ tensor.strides[0, 0]).reshape(column.shape)
    return rows, blocks


class TensorSpace(AddressSpace):
    """Live tensors with any strides, by the numbers of their shards, which are below `count`."""

    addressable = True

    def __init__(self, tensors: dict[int, torch.Tensor], count: int) -> None:
        self.tensors = tensors
        addresses = np.zeros(count, np.int64)
        addresses[list(tensors)] = [tensor.data_ptr() for tensor in tensors.values()]
        self.place(addresses)
        forms: dict[tuple[Shape, Shape], int] = {}
        self.form = np.zeros(count + 1, np.int64)  # numbers the shapes and strides, 0 being contiguous or NO_SHARD
        for number, tensor in tensors.items():
            if not tensor.is_contiguous():
                self.form[number] = forms.setdefault((tuple(tensor.shape), tensor.stride()), len(forms) + 1)
        self._forms = list(forms)

    def resolve(self, blocks: Blocks, space: int, shards: Ints, widths: Ints) -> tuple[Ints, Blocks]:
        if not self._forms or not ((form := self.form[shards]) > 0).any():
            return super().resolve(blocks, space, shards, widths)
        rows, parts = [np.flatnonzero(form <= 0)], [blocks[form <= 0]]
        for number in np.unique(form[form > 0]).tolist():
            group = np.flatnonzero(form == number)
            within, part = _restride(blocks[group], space, *self._forms[number - 1])
            rows.append(group[within])
            parts.append(part)
        row = np.concatenate(rows)
        return row, super().resolve(Blocks.concatenate(parts), space, shards[row], widths[row])[1]


class Memory(TensorSpace):
    """The buffers of one process. It has one rank of each side, so a buffer's number in the plan names the shard."""

    def __init__(self, program: ProgramIR, source: Side, target: Side) -> None:
        self.source, self.target, self.first_target = source, target, len(program.source.buffers)
        numbers = [number for number, _, _ in source.held + target.held]
        super().__init__(dict(zip(numbers, source.views + target.views, strict=True)), len(program.plan.buffers))
        self.dtypes = np.zeros(len(program.plan.buffers), np.int64)
        self.dtypes[numbers] = [buffer.dtype for _, buffer, _ in source.held + target.held]
        self.merged = {number: source.factors[b.name] for number, b, _ in source.held if b.name in source.factors}
        self._unmerged = self._set_merged_apart() if self.merged else None

    @property
    def unmerged(self) -> "Memory":
        """The same buffers as they are in memory, with no adapters."""
        return self._unmerged or self

    def _set_merged_apart(self) -> "Memory":
        """Gives the merged buffers made-up addresses, and a form with which nothing but an engine reads them."""
        unmerged, numbers = copy.copy(self), list(self.merged)
        unmerged.dtypes, unmerged.form = self.dtypes.copy(), self.form.copy()
        unmerged.dtypes[numbers] = [as_dtype(self.tensors[number].dtype) for number in numbers]
        addresses = self.address_of(np.arange(len(self.dtypes)))
        addresses[numbers] = MERGED + bounds_of([self.tensors[n].numel() * DType.f32.size for n in numbers])[:-1]
        self.place(addresses)
        self.form[numbers] = -1
        return unmerged

    def bytes_of(self, buffer: int, element: int, nbytes: int) -> torch.Tensor:
        """A run of a contiguous buffer, as uint8."""
        tensor = self.tensors[buffer]
        start = (int(tensor.storage_offset()) + element) * tensor.element_size()
        run = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        return run.set_(tensor.untyped_storage(), start, (nbytes,), (1,))
