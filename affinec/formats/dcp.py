"""Folders written by `torch.distributed.checkpoint`, read without torch.

`.metadata` is a pickle that lists each tensor's *chunks*, which are boxes, and says where in which `.distcp` file each
lies. What lies there is an archive of `torch.save`, or safetensors with all the chunks of that file.
"""

import json
import math
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from affinec.errors import FormatError
from affinec.formats.archives import Archive, SavedTensor, TensorArchives, checked_shape, dtype_of
from affinec.formats.base import Checkpoint
from affinec.formats.chunks import Box, Chunks, Tiling
from affinec.formats.dcp_output import METADATA, DcpOutput
from affinec.formats.dcp_state import DcpStateReader, NestedKeys
from affinec.formats.inputs import InputFile, Stored, counts, inside
from affinec.formats.manifest import MANIFEST
from affinec.formats.model_entries import NOT_TENSORS, KeyPath
from affinec.formats.pickles import MAX_PICKLE_BYTES, read_pickle, reading, shape_of, text_of
from affinec.formats.safetensors import SHARDING_KEY, read_header
from affinec.formats.state import StateBuilder, TrainerState
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.layouts.builder import row_major

SavedChunk = tuple[Shape, SavedTensor]
"""A chunk's origin in its tensor, and its contents."""


def reading_dcp(what: object) -> AbstractContextManager[None]:
    return reading(what, "torch.distributed.checkpoint")


def safetensors_chunks(file: InputFile, offset: int = 0) -> dict[str, SavedChunk]:
    """The chunks in safetensors that DCP wrote, by the name of their tensor."""
    tensors, metadata = read_header(file, offset)
    with reading_dcp(f"the header of {file.path}"):
        try:
            placed = json.loads(metadata[SHARDING_KEY])
        except RecursionError:
            raise TypeError from None
        return {
            name: (counts(placed[name]["saved_offsets"]), SavedTensor(dtype, shape, address, _strides(dtype, shape)))
            for name, (dtype, shape, address, _) in tensors.items()
        }


def _strides(dtype: DType, shape: Shape) -> Shape:
    return tuple(step * dtype.size for step in row_major(checked_shape(shape, dtype)))


class DistributedCheckpoint(Checkpoint):
    """One rank that holds every tensor whole, however the files divide it."""

    outputs: ClassVar = {"dcp": DcpOutput}
    targets: ClassVar = {"dcp": "hf"}
    joins_shards = True

    @staticmethod
    def detect(path: Path) -> bool:
        folder = path.parent if path.name == METADATA and path.is_file() else path
        return os.path.lexists(folder / METADATA) and not (folder / MANIFEST).exists()

    @staticmethod
    def own_files(names: Sequence[str]) -> list[str]:
        parts = [name for name in names if re.fullmatch(r"__\d+_\d+\.distcp", name)]
        return [*parts, METADATA] if parts else []

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path if path.is_dir() else path.parent, prefix)
        self.metadata = self.folder / METADATA
        self._files: dict[str, InputFile] = {}
        self._safetensors: dict[tuple[Path, int], dict[str, SavedChunk]] = {}
        self._archives = TensorArchives()
        self._forms: dict[int, tuple[DType, Shape]] = {}  # by the id of an entry, which like tensors share
        self._tilings: dict[int, Tiling | None] = {}
        self._stored: dict[str, Stored] = {}
        file = self.files.add(self.metadata)
        with reading_dcp(self.metadata):
            if file.size > MAX_PICKLE_BYTES:
                raise ValueError(f"it is over {MAX_PICKLE_BYTES >> 20} MiB")
            paths = self._read_metadata(read_pickle(file.read(0, file.size)).state)
        if not paths:
            raise FormatError(f"{self.metadata} lists no tensors")
        self.names = self.choose(paths)  # the entries that are read, by the names that they go by here

    def _read_metadata(self, root: dict[str, Any]) -> dict[str, KeyPath]:
        """Returns the key path of each tensor. The metadata lists each entry twice, so damage to one list shows."""
        described = {text_of(name): entry for name, entry in root["state_dict_metadata"].items()}
        for name, entry in described.items():
            if entry.kind not in ("TensorStorageMetadata", "BytesStorageMetadata"):
                raise ValueError(f"it is damaged: `{name}` is a {entry.kind}")
        self._tensors = {n: entry.state for n, entry in described.items() if entry.kind == "TensorStorageMetadata"}
        self._places: dict[tuple[str, Shape | None], Any] = {}  # by name and origin, which only a tensor's chunks have
        for index, place in root["storage_data"].items():
            name, origin = index.state["fqn"], index.state.get("offset")
            if name not in described or (origin is None) == (name in self._tensors):
                raise ValueError(f"it is damaged: its two lists disagree on `{text_of(name)}`")
            self._places[name, None if origin is None else shape_of(origin)] = place.state
        self.leave_out(NOT_TENSORS, (name for name in described if name not in self._tensors))
        nested = root.get("planner_data") if isinstance(root.get("planner_data"), dict) else {}
        in_order = dict.fromkeys([*(nested or ()), *described])
        self._keys = {name: _keys(name, nested) for name in in_order if name in described}
        return {name: tuple(map(str, self._keys[name])) for name in self._tensors}

    def choose(self, paths: dict[str, KeyPath]) -> dict[str, str]:
        """A subclass for one trainer's checkpoints knows its model better."""
        return self.select_model(paths)

    def read_state(self) -> TrainerState | None:
        def read(name: str) -> Stored | Archive:
            return self.stored(name) if name in self._tensors else Archive(*self._place(name, None))

        builder, model = StateBuilder("dcp", self.files, self.forms), set(self.names.values())
        entries = DcpStateReader(builder, {name: keys for name, keys in self._keys.items() if name not in model}, read)
        with reading_dcp(f"the trainer's state in {self.folder}"):
            if not entries.read_optimizer(list(self.names)):
                return None
            entries.read_others()
        self.take_back(entries.used)
        return builder.state

    def has_object(self, name: str) -> bool:
        return (name, None) in self._places

    def value(self, name: str) -> Any:
        """An entry that is no tensor. Use it under `pickles.reading`."""
        return Archive(*self._place(name, None)).value

    def forms(self, rank: int) -> dict[str, tuple[DType, Shape]]:
        return {short: self.form(name) for short, name in self.names.items()}

    def buffers(self, rank: int) -> dict[str, Stored]:
        return {short: self.stored(name) for short, name in self.names.items() if rank == 0}

    def form(self, name: str) -> tuple[DType, Shape]:
        if (entry := id(self._tensors.get(name))) not in self._forms:
            with reading_dcp(f"`{name}` in {self.metadata}"):
                properties = self._tensors[name]["properties"].state
                dtype = dtype_of(properties["dtype"] if isinstance(properties, dict) else properties[0])
                self._forms[entry] = dtype, checked_shape(self._tensors[name]["size"], dtype)
        return self._forms[entry]

    def stored(self, name: str) -> Stored:
        if name not in self._stored:
            if tiling := self._tiling(name):
                address = self.chunked.add_unopened(tiling, partial(self._chunk, name, tiling.dtype))
                self._stored[name] = Stored(tiling.dtype, tiling.shape, address, self.metadata)
            else:
                self._stored[name] = self.joined(name, *self.form(name), self.chunks(name))
        return self._stored[name]

    def _tiling(self, name: str) -> Tiling | None:
        """None for a tensor with no axis or no element."""
        if (entry := id(self._tensors.get(name))) not in self._tilings:
            (dtype, shape), boxes = self.form(name), self.boxes(name)
            with reading_dcp(f"`{name}` in {self.metadata}"):
                self._tilings[entry] = self.chunked.tiling(dtype, shape, boxes) if shape and boxes else None
        return self._tilings[entry]

    def joined(self, name: str, dtype: DType, shape: Shape, chunks: list[SavedChunk]) -> Stored:
        with reading_dcp(f"`{name}` in {self.metadata}"):
            return Stored(dtype, shape, self.chunked.add_chunks(Chunks.of(dtype, shape, chunks)), self.metadata)

    def chunks(self, name: str) -> list[SavedChunk]:
        """Opens each chunk of a tensor."""
        dtype, _ = self.form(name)
        return [(box[0], self._chunk(name, dtype, box)) for box in self.boxes(name)]

    def boxes(self, name: str) -> list[Box]:
        dtype, _ = self.form(name)
        with reading_dcp(f"`{name}` in {self.metadata}"):
            listed = (chunk.state for chunk in self._tensors[name]["chunks"])
            boxes = {(shape_of(chunk["offsets"]), checked_shape(chunk["sizes"], dtype)) for chunk in listed}
        return [box for box in sorted(boxes) if math.prod(box[1])]

    def _chunk(self, name: str, dtype: DType, box: Box) -> SavedTensor:
        (origin, shape), file = box, None
        try:
            file, offset, length = self._place(name, origin)
            # An archive is longer than its tensor. For safetensors, the length is that of the tensor alone.
            if length == math.prod(shape) * dtype.size:
                saved = self._safetensors_chunk(name, origin, file, offset)
            else:
                saved = self._archives.tensor(file, offset, length, (dtype, shape))
            if (saved.dtype, saved.shape) != (dtype, shape):
                raise ValueError(f"it is {saved.dtype}{list(saved.shape)}, but the metadata says {dtype}{list(shape)}")
        except Exception:  # naming every chunk beforehand would take as long as opening it
            what = f"the chunk of `{name}` at byte {offset} of {file.path}" if file else f"`{name}` in {self.metadata}"
            with reading_dcp(what):
                raise
        return saved

    def _safetensors_chunk(self, name: str, origin: Shape, file: InputFile, offset: int) -> SavedTensor:
        if (file.path, offset) not in self._safetensors:
            self._safetensors[file.path, offset] = safetensors_chunks(file, offset)
        found_at, saved = self._safetensors[file.path, offset][name]
        if found_at != origin:
            raise ValueError(f"it is the chunk at {list(found_at)}, but the metadata says {list(origin)}")
        return saved

    def _place(self, name: str, origin: Shape | None) -> tuple[InputFile, int, int]:
        if (place := self._places.get((name, origin))) is None:
            raise ValueError(f"its chunk at {list(origin or ())} is in no file")
        if place.get("transform_descriptors"):
            raise ValueError("it was saved through a stream extension, such as compression")
        if (path := place["relative_path"]) not in self._files:
            self._files[path] = self.files.add(inside(self.folder, text_of(path), self.metadata))
        file, (offset, length) = self._files[path], counts([place["offset"], place["length"]])
        if offset + length > file.size:
            message = f"{file.path} is cut short: it has {file.size} bytes, and `{name}` ends at {offset + length}"
            raise FormatError(message)
        return file, offset, length


def _keys(name: str, nested: Any) -> NestedKeys:
    """DCP joins the keys of nested dicts with dots, and keeps them apart in its `planner_data`."""
    keys = nested.get(name)
    if isinstance(keys, tuple) and all(type(key) in (str, int) for key in keys) and ".".join(map(str, keys)) == name:
        return keys or (name,)
    return (name,)
