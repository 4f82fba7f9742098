"""What `torch.save` writes, read without torch.

An *archive* is an uncompressed zip of a pickle, `data.pkl`, and of the storages that its tensors are views of. Before
torch 1.6 it was a few pickles and then the storages, each after its length.
"""

import functools
import io
import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Hashable
from typing import Any, NamedTuple

from affinec.formats.inputs import InputFile, counts, refuse_lfs_pointer
from affinec.formats.pickles import MAX_PICKLE_BYTES, StandIn, read_pickle, shape_of, text_of
from affinec.ir.dtypes import NAMES, DType
from affinec.ir.layout import Shape
from affinec.layouts.builder import row_major

ZIP_START = b"PK\3\4"
_RANK = re.compile(r"rank_([0-9]{1,9})")
_OLD_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")  # a pickled number
_MAX_OLD_PICKLE_BYTES = 16 << 20
_MAX_ENVELOPE_BYTES, _FILES_READ_AHEAD = 1 << 14, 64
_ONLY_STORAGE = "data/0"  # the member that has the values, in an archive of one tensor
_CRC_BYTES, _CRC_BEFORE_NAME = 4, 30  # in an entry of a zip's list of members
MAX_AXES, MAX_TENSOR_BYTES = 32, 1 << 54

STORAGES = {
    "DoubleStorage": DType.f64,
    "FloatStorage": DType.f32,
    "HalfStorage": DType.f16,
    "BFloat16Storage": DType.bf16,
    "LongStorage": DType.i64,
    "IntStorage": DType.i32,
    "ShortStorage": DType.i16,
    "CharStorage": DType.i8,
    "ByteStorage": DType.u8,
    "BoolStorage": DType.bool,
    "ComplexFloatStorage": DType.c64,
    "ComplexDoubleStorage": DType.c128,
}
"""The tensors of any other dtype have an UntypedStorage, and name their dtype."""

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, and the lengths of the name and the extra field that follow


class SavedTensor(NamedTuple):
    dtype: DType
    shape: Shape
    address: int  # of its first element, among the input files
    strides: Shape  # in bytes

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def contiguous(self) -> bool:
        return _is_contiguous(self.dtype, self.shape, self.strides)


@functools.lru_cache(maxsize=256)
def _is_contiguous(dtype: DType, shape: Shape, strides: Shape) -> bool:
    steps = zip(shape, strides, row_major(shape), strict=True)
    return 0 in shape or all(extent == 1 or stride == step * dtype.size for extent, stride, step in steps)


def starts_an_archive(start: bytes) -> bool:
    """Whether the first 32 bytes of a file are those of either form."""
    return start.startswith(ZIP_START) or (start[:1] == b"\x80" and _OLD_MAGIC in start)


def is_tensor(value: Any) -> bool:
    """Of any kind. `Archive.tensor` refuses those that are not plain."""
    return isinstance(value, StandIn) and value.kind.startswith("_rebuild_") and value.kind != "_rebuild_device_mesh"


def unwrapped(value: StandIn) -> StandIn:
    """A tensor without the Parameter around it."""
    return value.arguments[0] if value.kind.startswith("_rebuild_parameter") else value


def dtype_of(value: Any) -> DType:
    """A pickled `torch.dtype`."""
    if value.kind not in NAMES:
        raise ValueError(f"affinec has no dtype {value.kind}")
    return NAMES[value.kind]


def checked_shape(value: Any, dtype: DType) -> Shape:
    shape = shape_of(value)
    if len(shape) > MAX_AXES or math.prod(max(1, extent) for extent in shape) * dtype.size > MAX_TENSOR_BYTES:
        raise ValueError(f"its shape {list(shape[:MAX_AXES])} is too large")
    return shape


class _Stretch(io.RawIOBase):
    """A range of a file as a file of its own."""

    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        self._descriptor, self._offset, self._length, self._position = descriptor, offset, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = min(max(0, offset + (0, self._position, self._length)[whence]), self._length)
        return self._position

    def read(self, size: int = -1) -> bytes:
        left = self._length - self._position
        count = left if size < 0 else min(size, left)
        if count > MAX_PICKLE_BYTES:
            raise ValueError(f"its list of members is over {MAX_PICKLE_BYTES >> 20} MiB")
        data = os.pread(self._descriptor, count, self._offset + self._position)
        self._position += len(data)
        return data


class Archive:
    """An archive that is a whole file or a range of one. Use it under `pickles.reading`, which words its faults."""

    def __init__(self, file: InputFile, offset: int = 0, length: int | None = None) -> None:
        self.file, self._offset, self._length = file, offset, file.size if length is None else length
        self._members: dict[str, zipfile.ZipInfo] = {}
        self._old_storages: dict[str, tuple[int, int]] | None = None  # by key: offset and bytes
        start = bytes(file.read(offset, min(32, self._length)))
        refuse_lfs_pointer(file, start)
        if not starts_an_archive(start):
            raise ValueError("it is not a zip file, as torch.save writes")
        self.value: Any = self._read_zip() if start.startswith(ZIP_START) else self._read_old()

    def _read_zip(self) -> Any:
        with self.file.opened() as descriptor:
            try:
                with zipfile.ZipFile(_Stretch(descriptor, self._offset, self._length)) as archive:
                    self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            except (zipfile.BadZipFile, NotImplementedError) as fault:
                raise ValueError(f"it is cut short or damaged ({fault})") from None
        if "byteorder" in self._members and self._member("byteorder") != b"little":
            raise ValueError("it is big-endian")
        if "constants.pkl" in self._members:
            raise ValueError("it is a TorchScript program, which affinec does not read; save its state_dict()")
        return read_pickle(self._member("data.pkl"))

    def _member(self, name: str) -> bytes:
        offset, size = self._place(name)
        if size > MAX_PICKLE_BYTES:
            raise ValueError(f"its {name} is over {MAX_PICKLE_BYTES >> 20} MiB")
        data = bytes(self.file.read(self._offset + offset, size))
        if self._members[name].CRC not in (0, zlib.crc32(data)):  # torch can be told to write 0
            raise ValueError(f"its {name} does not match its CRC")
        return data

    def _place(self, name: str) -> tuple[int, int]:
        """The offset and the size of a member."""
        if name not in self._members:
            raise ValueError(f"it has no member `{name}`")
        member = self._members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed")
        start = member.header_offset + _LOCAL_HEADER.size
        if member.header_offset >= 0 and start <= self._length:
            header = self.file.read(self._offset + member.header_offset, _LOCAL_HEADER.size)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            start += name_length + extra_length
            if signature == ZIP_START and start + member.file_size <= self._length:
                return start, member.file_size
        raise ValueError(f"its member `{name}` is not where its list says")

    def _storage(self, name: str) -> tuple[int, int]:
        """As `_place`. The storage's CRC is then checked as it is read."""
        start, nbytes = self._place(name)
        self.file.crcs.expect(name, self._offset + start, nbytes, self._members[name].CRC)
        return start, nbytes

    @property
    def fingerprint(self) -> tuple[tuple[str, int], ...] | None:
        """Equal for two archives with equal storages. None if they have no CRCs."""
        crcs = tuple((name, member.CRC) for name, member in self._members.items() if name.startswith("data/"))
        return crcs if any(crc for _, crc in crcs) else None

    def check_rank(self) -> None:
        """For a file whose name has a rank. A zip's members lie in a folder that has the name it was saved under."""
        saved_as = next((member.filename.partition("/")[0] for member in self._members.values()), "")
        then, now = (_RANK.search(name) for name in (saved_as, self.file.path.name))
        if then and now and int(then[1]) != int(now[1]):
            raise ValueError(f"it was saved as the file of rank {int(then[1])}, and has the name of rank {int(now[1])}")

    def envelope(self, tensor: SavedTensor) -> "_Envelope | None":
        """Of an archive that holds just this tensor. None unless all that describes it comes before its storage."""
        if (storage := self._members.get(_ONLY_STORAGE)) is None:
            return None
        start, nbytes = self._place(_ONLY_STORAGE)
        tensor = tensor._replace(address=tensor.address - self.file.base - self._offset)
        described_by = self._members.keys() & {"data.pkl", "byteorder"}
        described_at = max(self._members[name].header_offset for name in described_by)
        stop = start + nbytes
        if self._length - nbytes > _MAX_ENVELOPE_BYTES or not start <= tensor.address < stop or described_at > start:
            return None
        head, tail = self.file.read(self._offset, start), self.file.read(self._offset + stop, self._length - stop)
        name = storage.filename.encode()
        name_at = tail.rfind(name)
        crc_at = name_at - _CRC_BEFORE_NAME
        if crc_at < 0 or int.from_bytes(tail[crc_at : crc_at + _CRC_BYTES], "little") != storage.CRC:
            return None
        entry = bytes(tail[crc_at + _CRC_BYTES : name_at + len(name) + len(storage.extra)])
        return _Envelope(bytes(head), stop + crc_at, entry, nbytes, tensor)

    def _read_old(self) -> Any:
        stream = io.BytesIO(self.file.read(self._offset, min(self._length, _MAX_OLD_PICKLE_BYTES)))
        references: list[Any] = []
        _, _, system, value, keys = (read_pickle(stream, references) for _ in range(5))
        if not system["little_endian"]:
            raise ValueError("it is big-endian")
        storages = (reference for reference in references if reference[0] == "storage")
        sizes = {text_of(key): _width(kind) * counts([count])[0] for _, kind, key, _, count, *_ in storages}
        self._old_storages, end = {}, stream.tell()
        for key in map(text_of, keys):
            self._old_storages[key], end = (end + 8, sizes[key]), end + 8 + sizes[key]
        if end != self._length:
            raise ValueError(f"it has {self._length} bytes, and its storages end at {end}")
        return value

    def tensor(self, value: Any) -> SavedTensor:
        """Where one of the tensors in `self.value` is."""
        storage, offset, size, steps, *rest = _plain_arguments(value)
        dtype = STORAGES[storage[1].kind] if storage[1].kind in STORAGES else dtype_of(rest[2])
        if any(storage[5:]):
            raise ValueError("it is a view of a storage, as torch wrote before 0.4")
        key, shape = text_of(storage[2]), checked_shape(size, dtype)
        start, nbytes = self._storage(f"data/{key}") if self._old_storages is None else self._old_storages[key]
        offset, *strides = counts([offset, *steps])
        last = offset + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        if 0 in shape:
            offset, strides = 0, [0] * len(shape)
        elif (last + 1) * dtype.size > nbytes:
            raise ValueError("it reaches outside its storage")
        in_bytes = tuple(step * dtype.size if extent > 1 else 0 for extent, step in zip(shape, strides, strict=True))
        return SavedTensor(dtype, shape, self.file.base + self._offset + start + offset * dtype.size, in_bytes)


class _Envelope(NamedTuple):
    """What describes an archive of one tensor, without its values and their CRC. Offsets count from its start."""

    head: bytes  # all that comes before the storage, the pickle included
    crc_at: int  # in the storage's entry in the list of members
    entry: bytes  # the rest of that entry
    storage_bytes: int
    tensor: SavedTensor  # its address is an offset too


class TensorArchives:
    """Opens archives that each hold one tensor. A checkpoint has thousands, and most differ only in their values.

    So one that has the envelope of an earlier one is not parsed again.
    """

    def __init__(self) -> None:
        self._envelopes: dict[Hashable, _Envelope | None] = {}
        self._read_last: dict[int, tuple[int, bytes]] = {}  # by file: an offset, and the bytes from there

    def tensor(self, file: InputFile, offset: int, length: int, kind: Hashable) -> SavedTensor:
        """Only archives of one `kind` are compared. Use it under `pickles.reading`."""
        if known := self._envelopes.get((kind, length)):
            head = self._read(file, offset, len(known.head))
            entry = self._read(file, offset + known.crc_at, _CRC_BYTES + len(known.entry))
            if head == known.head and entry[_CRC_BYTES:] == known.entry:
                crc, (dtype, shape, start, strides) = int.from_bytes(entry[:_CRC_BYTES], "little"), known.tensor
                file.crcs.expect(_ONLY_STORAGE, offset + len(head), known.storage_bytes, crc)
                return SavedTensor(dtype, shape, file.base + offset + start, strides)
        archive = Archive(file, offset, length)
        tensor = archive.tensor(archive.value)
        self._envelopes[kind, length] = archive.envelope(tensor)
        return tensor

    def _read(self, file: InputFile, offset: int, length: int) -> bytes:
        """Reads ahead, since the next archive of that file is likely to be wanted next."""
        start, data = self._read_last.get(file.base, (0, b""))
        if not start <= offset <= start + len(data) - length:
            if len(self._read_last) > _FILES_READ_AHEAD:
                self._read_last.clear()
            with file.opened() as descriptor:
                start, data = offset, os.pread(descriptor, 2 * _MAX_ENVELOPE_BYTES, offset)
            self._read_last[file.base] = start, data
        return data[offset - start : offset - start + length]


def _width(storage: Any) -> int:
    return 1 if storage.kind == "UntypedStorage" else STORAGES[storage.kind].size


def _plain_arguments(call: Any) -> tuple[Any, ...]:
    """The arguments that rebuild a plain tensor: storage, offset, shape, strides and some more."""
    call, kind = unwrapped(call), None
    if call.kind == "_rebuild_from_type_v2":  # a tensor with attributes, or of a subclass
        function, subclass, arguments, _ = call.arguments
        call, kind = unwrapped(function(*arguments)), subclass.kind
    if kind == "DTensor":
        raise ValueError("it is one rank's part of a DTensor; give the folder with the files of all ranks")
    if call.kind not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        raise ValueError(f"it is not a plain, dense tensor: its type is {kind or call.kind.removeprefix('_rebuild_')}")
    if any(isinstance(flags, dict) and (flags.get("neg") or flags.get("conj")) for flags in call.arguments[6:]):
        raise ValueError("it is a lazily negated or conjugated view")
    return call.arguments
