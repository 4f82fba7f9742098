"""Writes what `torch.load` reads, without torch. The large storages are left out, for a conversion to fill in."""

import math
import struct
import zlib
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from affinec.errors import FormatError
from affinec.formats.archives import STORAGES, ZIP_START
from affinec.formats.base import OutputFile
from affinec.formats.pickle_output import Constructed, Global, Persistent, Shared, write_pickle
from affinec.geometry.columns import Ints, ints
from affinec.ir.dtypes import WITHOUT_TORCH_NAME, DType
from affinec.ir.layout import Shape
from affinec.layouts.builder import row_major

ALIGNMENT = 64

STRIDED = Constructed(Global("torch.serialization", "_get_layout"), ("torch.strided",))

_LOCAL_HEADER_BYTES, _UNKNOWN = 30, 0xFFFFFFFF


class ArchiveFrame(NamedTuple):
    """An archive but for the storages that are left out."""

    parts: dict[int, bytes]  # by offset
    offsets: list[int]  # of those storages
    size: int

    def file(self, name: str, rank: int, part: int, buffers: Ints) -> OutputFile:
        """With these buffers for its storages."""
        data_bytes = self.size - sum(map(len, self.parts.values()))
        return OutputFile(name, rank, part, buffers, ints(self.offsets), self.size, data_bytes)


def torch_dtype(dtype: DType) -> Global:
    if dtype in WITHOUT_TORCH_NAME:
        raise FormatError(f"torch has no dtype {dtype}, so its files cannot hold one", help="write safetensors")
    return Global("torch", dtype.torch_name)


def torch_size(shape: Shape) -> Constructed:
    return Constructed(Global("torch", "Size"), (shape,))


class ArchiveWriter:
    """Make the tensors, put them in a value for `write_pickle`, and give that to `frame`."""

    def __init__(self) -> None:
        self._storages: list[bytes | int] = []  # the size of one that is left out
        self._shared: list[Any] = []

    def shared(self, value: Any) -> Shared:
        """One object, however often it is used."""
        self._shared.append(value)
        return Shared(len(self._shared) - 1)

    def tensor(self, dtype: DType, shape: Shape, data: bytes | None = None) -> Constructed:
        numel, key = math.prod(shape), str(len(self._storages))
        self._storages.append(numel * dtype.size if data is None else data)
        view = (0, shape, row_major(shape), False, Constructed(Global("collections", "OrderedDict"), ()))
        if kind := next((name for name, stored in STORAGES.items() if stored == dtype), None):
            storage = Persistent(("storage", Global("torch", kind), key, "cpu", numel))
            return Constructed(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
        storage = Persistent(("storage", Global("torch.storage", "UntypedStorage"), key, "cpu", numel * dtype.size))
        return Constructed(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *view, torch_dtype(dtype)))

    def number(self, value: float) -> Constructed:
        """As torch's optimizers keep a step."""
        return self.tensor(DType.f32, (), struct.pack("<f", value))

    def frame(self, value: Any, folder: str = "archive") -> ArchiveFrame:
        members: dict[str, bytes | int] = {"data.pkl": write_pickle(value, self._shared)}
        members |= {"byteorder": b"little", "version": b"3\n"}
        members |= {f"data/{number}": storage for number, storage in enumerate(self._storages)}
        return _zip({f"{folder}/{name}": member for name, member in members.items()})

    def whole(self, value: Any) -> bytes:
        """The archive, where no storage is left out."""
        return self.frame(value).parts[0]


@lru_cache(maxsize=1024)
def tensor_archive(dtype: DType, shape: Shape) -> tuple[bytes, bytes]:
    """What goes before and after a tensor's bytes to make an archive. The first is a multiple of ALIGNMENT long."""
    writer = ArchiveWriter()
    before, after = writer.frame(writer.tensor(dtype, shape)).parts.values()
    return before, after


def value_archive(value: Any) -> bytes:
    """The archive of a value that has no tensors."""
    return ArchiveWriter().whole(value)


def _zip(members: Mapping[str, bytes | int]) -> ArchiveFrame:
    """`zipfile` can only write members that it is handed.

    One that is left out has 0 for a CRC, as under `torch.serialization.set_crc32_options(False)`: torch checks none.
    All sizes and offsets are in the zip64 form, so that large tensors take no path of their own.
    """
    parts, offsets, directory, start = {0: bytearray()}, [], bytearray(), 0  # `start` is that of the last part
    for member, data in members.items():
        name, at = member.encode(), start + len(parts[start])
        size, crc = (data, 0) if isinstance(data, int) else (len(data), zlib.crc32(data))
        common = struct.pack("<5H3IH", 45, 0, 0, 0, 33, crc, _UNKNOWN, _UNKNOWN, len(name))
        directory += struct.pack("<4sH", b"PK\1\2", 45) + common + struct.pack("<4H2I", 28, 0, 0, 0, 0, _UNKNOWN)
        directory += name + struct.pack("<2H3Q", 1, 24, size, size, at)
        sizes = struct.pack("<2H2Q", 1, 16, size, size)
        padding = -(at + _LOCAL_HEADER_BYTES + len(name) + len(sizes) + 4) % ALIGNMENT
        extra = sizes + struct.pack("<2sH", b"FB", padding) + bytes(padding)
        parts[start] += ZIP_START + common + struct.pack("<H", len(extra)) + name + extra
        if isinstance(data, int):
            offsets.append(start + len(parts[start]))
            parts[start := offsets[-1] + size] = bytearray()
        else:
            parts[start] += data
    at, count, listed = start + len(parts[start]), len(members), min(len(members), 0xFFFF)
    parts[start] += directory + struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(directory), at)
    parts[start] += struct.pack("<4sIQI", b"PK\6\7", 0, at + len(directory), 1)
    parts[start] += struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, listed, listed, len(directory), min(at, _UNKNOWN), 0)
    return ArchiveFrame({offset: bytes(part) for offset, part in parts.items()}, offsets, start + len(parts[start]))
