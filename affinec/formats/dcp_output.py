"""Writes a folder that `torch.distributed.checkpoint` loads on any number of processes. Each buffer is one chunk."""

import math
import struct
from collections.abc import Mapping
from functools import cache
from typing import Any, NamedTuple

from affinec.errors import LimitError, TransferError
from affinec.formats.archive_output import ALIGNMENT, STRIDED, tensor_archive, torch_dtype, torch_size, value_archive
from affinec.formats.base import Output, OutputFile, OutputOptions, SmallTensor, file_parts
from affinec.formats.dcp_state import NestedKeys, flattened
from affinec.formats.pickle_output import Constructed, Global, Instance, Pairs, write_pickle
from affinec.formats.state import with_role
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import MAX_BYTES, LayoutIR, Shape

METADATA = ".metadata"

_STATE = ("optim", "state")


class DcpEntry(NamedTuple):
    """What a buffer is in the checkpoint: a whole tensor, or one of many that are stacked on axes in front."""

    names: tuple[str, ...]  # all of them refer to the same bytes
    position: Shape = ()  # along those axes
    stack: Shape = ()  # their sizes


class _ChunkPlace(NamedTuple):
    file: str
    offset: int
    length: int


class DcpOutput(Output):
    takes_state = True

    def __init__(self, layout: LayoutIR, options: OutputOptions) -> None:
        super().__init__(layout, options)
        if layout.size > 1:
            raise TransferError(
                f"{options.file_names} is written from whole tensors, and `{layout.name}` has {layout.size} ranks",
                help="give no parallel sizes: the trainer cuts the tensors as it loads them",
            )
        held = layout.held_by(0)
        self.forms: dict[str, tuple[DType, Shape]] = {
            buffer.name: (buffer.dtype, buffer.shapes[variant])
            for _, buffer, variant in held
            if buffer.dtype is not None
        }
        self._keys: dict[str, NestedKeys] = {}  # of the entries that are in nested dicts
        self.entries = self.arrange()
        self._places: dict[str, _ChunkPlace] = {}
        sizes = [math.prod(shape) * dtype.size for dtype, shape in self.forms.values()]
        if sum(sizes) >= MAX_BYTES >> 1:
            raise LimitError(f"layout `{layout.name}` has {sum(sizes)} bytes, too many for a checkpoint")
        for part in file_parts(sizes, options.part_bytes):
            self._add_file([index for index, _, _ in held[part]], sizes[part])

    def arrange(self) -> dict[str, DcpEntry]:
        """The entry of each buffer. A tied tensor is listed under each of its names, as in a state dict."""
        entries = {name: DcpEntry((name,)) for name in self.forms}
        for name, twin in self.options.tied.items():
            if twin in entries and name not in entries:
                entries[twin] = DcpEntry((*entries[twin].names, name))
        if (state := self.options.state) is None:
            return entries
        roles = {
            with_role(name, role): DcpEntry((self._nested(*_STATE, name, role),))
            for name, parameter in state.parameters.items()
            for role in parameter.roles
        }
        return {
            buffer: roles.get(buffer) or DcpEntry(tuple(self._nested("model", name) for name in entry.names))
            for buffer, entry in entries.items()
        }

    def _nested(self, *keys: str | int) -> str:
        """The name of an entry in nested dicts."""
        self._keys[name := ".".join(map(str, keys))] = keys
        return name

    def objects(self) -> dict[str, Any]:
        """The entries that are no tensors, as plain data."""
        if (state := self.options.state) is None:
            return {}
        groups = [group | {"params": state.members(number)} for number, group in enumerate(state.torch_groups())]
        values = {"iteration": state.iteration, "lr_scheduler": state.scheduler or {}} | state.others
        values["optim"] = {"param_groups": groups}
        return {self._nested(*keys): value for keys, value in flattened(values).items()}

    def small_tensors(self) -> dict[str, SmallTensor]:
        """Tensors that are no buffers, but that a loader asks for."""
        return {
            self._nested(*_STATE, name, key): SmallTensor(DType.f32, (), struct.pack("<f", value))
            for name, parameter in (self.options.state.parameters if self.options.state else {}).items()
            for key, value in parameter.scalars.items()
        }

    def _next_file(self) -> str:
        return f"__{len(self.files)}_0.distcp"

    def _archive(self, name: str) -> tuple[bytes, bytes]:
        dtype, shape = self.forms[name]
        return tensor_archive(dtype, (1,) * len(self.entries[name].position) + shape)

    def _add_file(self, buffers: list[int], sizes: list[int]) -> None:
        file, offsets, end = self._next_file(), [], 0
        for index, size in zip(buffers, sizes, strict=True):
            name, start = self.layout.buffers[index].name, end + -end % ALIGNMENT
            before, after = self._archive(name)
            end = start + len(before) + size + len(after)
            offsets.append(start + len(before))
            self._places[name] = _ChunkPlace(file, start, end - start)
        self.files.append(OutputFile(file, 0, len(self.files), ints(buffers), ints(offsets), end, sum(sizes)))

    def seal(self, file: OutputFile) -> Mapping[int, bytes]:
        parts = {}
        for index in file.buffers.tolist():
            name = self.layout.buffers[index].name
            (_, offset, length), (before, after) = self._places[name], self._archive(name)
            parts[offset], parts[offset + length - len(after)] = before, after
        return parts

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        metadata, extra = _MetadataWriter(), bytearray()
        for buffer, entry in self.entries.items():
            metadata.add_chunk(entry, *self.forms[buffer], self._places[buffer])

        @cache
        def stored(archive: bytes) -> _ChunkPlace:
            extra.extend(archive)
            return _ChunkPlace(self._next_file(), len(extra) - len(archive), len(archive))

        for name, (dtype, shape, data) in self.small_tensors().items():
            place = stored(data.join(tensor_archive(dtype, shape)))
            metadata.add_chunk(DcpEntry((name,)), dtype, shape, place)
        for name, value in self.objects().items():
            metadata.add_object(name, stored(value_archive(value)))
        return ({self._next_file(): bytes(extra)} if extra else {}) | {METADATA: metadata.pickled(self._keys)}


class _MetadataWriter:
    def __init__(self) -> None:
        self._described: dict[str, Instance] = {}
        self._places: list[tuple[Instance, Instance]] = []

    def add_chunk(self, entry: DcpEntry, dtype: DType, shape: Shape, place: _ChunkPlace) -> None:
        origin, size = torch_size(entry.position + (0,) * len(shape)), torch_size((1,) * len(entry.position) + shape)
        for name in entry.names:
            tensor = self._described.setdefault(name, _tensor_record(dtype, entry.stack + shape))
            tensor.state["chunks"].append(_record("ChunkStorageMetadata", offsets=origin, sizes=size))
            self._places.append((_record("MetadataIndex", fqn=name, offset=origin), _place_record(place)))

    def add_object(self, name: str, place: _ChunkPlace) -> None:
        self._described[name] = _record("BytesStorageMetadata")
        self._places.append((_record("MetadataIndex", fqn=name), _place_record(place)))

    def pickled(self, keys: Mapping[str, NestedKeys]) -> bytes:
        root = _record(
            "Metadata",
            state_dict_metadata=self._described,
            planner_data={name: keys.get(name, (name,)) for name in self._described},
            storage_data=Pairs(self._places),
            storage_meta=None,
            version="1.0.0",
        )
        return write_pickle(root)


def _record(kind: str, **fields: Any) -> Instance:
    return Instance(Global("torch.distributed.checkpoint.metadata", kind), fields)


def _tensor_record(dtype: DType, shape: Shape) -> Instance:
    contiguous = Constructed(_record("_MEM_FORMAT_ENCODING").kind, (0,))
    properties = _record("TensorProperties")._replace(state=(torch_dtype(dtype), STRIDED, False, contiguous, False))
    return _record("TensorStorageMetadata", properties=properties, size=torch_size(shape), chunks=[])


def _place_record(place: _ChunkPlace) -> Instance:
    fields = {"relative_path": place.file, "offset": place.offset, "length": place.length}
    return Instance(Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), fields)
