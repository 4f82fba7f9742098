"""Safetensors: one file, a Hugging Face folder, or files for each rank, with or without our manifest.

A file has the length of its header in 8 bytes, and then JSON that places each tensor in the bytes that follow.
The `safetensors` library gives no offsets and writes only whole tensors, so streaming cannot go through it.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from affinec.errors import FormatError, LimitError, TransferError, option, some
from affinec.files.model_config import CONFIG, read_config
from affinec.files.text import read_json, unique_keys
from affinec.formats.base import Checkpoint, Output, OutputFile, OutputOptions, file_parts
from affinec.formats.file_names import has_own_name
from affinec.formats.inputs import InputFile, Stored, choices_error, counts, inside, refuse_lfs_pointer
from affinec.formats.manifest import MANIFEST, LayoutRecord, manifest_text, read_manifest
from affinec.geometry.columns import Ints, bounds_of, ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import MAX_BYTES, LayoutIR, Shape

HF_FILE, HF_INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILE = "adapter_model.safetensors"
ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin")
_RANK_FILES = (re.compile(r"rank-(\d+)()\.safetensors"), re.compile(r"model-rank-(\d+)-part-(\d+)\.safetensors"))
_HF_PART = re.compile(r".*-(\d+)-of-(\d+)\.safetensors")
_OWN_FILES = (*_RANK_FILES, re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors"))

RANK_KEY, LAYOUT_KEY = "affinec.rank", "affinec.layout"
"""In the metadata of each file that we write, so that a renamed or stray file is noticed."""

_OF_ONE_FILE = (RANK_KEY, LAYOUT_KEY, "DCP_SHARDING_INFO", "DCP_VERSION")
"""Keys of the metadata that say how the tensors are cut, and so are not true of a conversion's output."""

MAX_HEADER_BYTES = 100_000_000
"""The library refuses longer headers."""

_METADATA = "__metadata__"
_CODES = {
    **{DType[name]: name.upper() for name in ("f64", "f32", "f16", "bf16", "c64", "bool")},
    **{DType[f"{sign}{bits}"]: f"{sign.upper()}{bits}" for sign in "iu" for bits in (64, 32, 16, 8)},
    **{DType[f"f8{name}"]: f"F8_{name.upper()}" for name in ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0")},
    **{DType.f4e2m1x2: "F4", DType.f6e2m3bytes: "F6_E2M3", DType.f6e3m2bytes: "F6_E3M2"},
}
_DTYPES = {code: dtype for dtype, code in _CODES.items()}

_PACKED_BITS = {DType.f4e2m1x2: 4, DType.f6e2m3bytes: 6, DType.f6e3m2bytes: 6}
"""A header counts such values along the last axis. Here, as in torch, that axis counts the bytes that hold them."""

SHARDING_KEY = "DCP_SHARDING_INFO"
"""In the metadata of what torch.distributed.checkpoint writes: where in its whole tensor each entry starts."""


def _header_length(file: InputFile, offset: int) -> int:
    start = bytes(file.read(offset, min(file.size - offset, 64)))
    refuse_lfs_pointer(file, start)
    if len(start) < 10:
        raise FormatError(f"{file.path} is too short for a safetensors file: it has {file.size} bytes")
    length = int.from_bytes(start[:8], "little")
    if not 2 <= length <= MAX_HEADER_BYTES:
        pickled = "it looks like a torch.save file: give it a name that ends in .pt" if start[:2] == b"PK" else ""
        raise FormatError(f"{file.path} is not a safetensors file", help=pickled)
    if (end := offset + 8 + length) > file.size:
        raise FormatError(f"{file.path} is cut short: it has {file.size} bytes, and its header needs {end}")
    return length


def _rescaled(name: str, shape: Shape, times: int, over: int) -> Shape:
    """Between the values and the bytes of a packed dtype."""
    if not shape or shape[-1] * times % over:
        raise FormatError(f"the rows of `{name}`, {list(shape)}, are not whole bytes of whole packed values")
    return (*shape[:-1], shape[-1] * times // over)


def _entry(file: InputFile, name: str, entry: Any) -> tuple[int, int, DType, Shape]:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        raise ValueError(f"`{name}` has no dtype")
    if entry["dtype"] not in _DTYPES:
        raise FormatError(
            f"`{name}` in {file.path} has the dtype {entry['dtype']}", help=f"affinec reads {', '.join(_DTYPES)}"
        )
    dtype, shape = _DTYPES[entry["dtype"]], counts(entry.get("shape"))
    if dtype in _PACKED_BITS:
        shape = _rescaled(name, shape, _PACKED_BITS[dtype], 8)
    start, stop = counts(entry.get("data_offsets"))
    if stop - start != math.prod(shape) * dtype.size:
        raise ValueError(f"`{name}` is {dtype}{list(shape)} but has {stop - start} bytes")
    return start, stop, dtype, shape


def read_header(file: InputFile, offset: int = 0) -> tuple[dict[str, Stored], dict[str, str]]:
    """The tensors of a file, and its metadata. With an offset, the safetensors are the rest of the file."""
    length = _header_length(file, offset)
    data_start = offset + 8 + length
    tensors, end = {}, 0
    try:
        header = json.loads(file.read(offset + 8, length).decode(), object_pairs_hook=unique_keys)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
        metadata = header.pop(_METADATA, None)
        for (start, stop, dtype, shape), name in sorted((_entry(file, n, e), n) for n, e in header.items()):
            if start != end:
                raise ValueError(f"`{name}` starts at byte {start}, but the data before it ends at {end}")
            tensors[name], end = Stored(dtype, shape, file.base + data_start + start, file.path), stop
    except (ValueError, RecursionError) as fault:
        raise FormatError(f"the header of {file.path} is damaged: {fault}") from None
    if data_start + end != file.size:
        state = "cut short" if file.size < data_start + end else "too long"
        raise FormatError(f"{file.path} is {state}: it has {file.size} bytes, and its header says {data_start + end}")
    return tensors, metadata if isinstance(metadata, dict) else {}


def read_index(path: Path) -> dict[str, Path]:
    """The file of each tensor, from the index of a Hugging Face model in parts."""
    listed = read_json(path).get("weight_map")
    if not isinstance(listed, dict) or not listed:
        raise FormatError(f"{path} is not the index of a checkpoint: it has no `weight_map`")
    return {name: inside(path.parent, file, path) for name, file in listed.items()}


def make_header(tensors: Iterable[tuple[str, DType, Shape]], metadata: Mapping[str, str]) -> bytes:
    """What precedes these tensors, stored in this order. Its length is a multiple of 8."""
    header: dict[str, object] = {_METADATA: metadata}
    end = 0
    for name, dtype, shape in tensors:
        if name == _METADATA:
            raise FormatError(f"a safetensors file cannot hold a buffer named `{name}`")
        if dtype not in _CODES:
            raise FormatError(
                f"`{name}` is {dtype}, for which safetensors has no code", help=f"{option('to', 'dcp')} can hold it"
            )
        start, end = end, end + math.prod(shape) * dtype.size
        if dtype in _PACKED_BITS:
            shape = _rescaled(name, shape, 8, _PACKED_BITS[dtype])
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER_BYTES:
        raise LimitError(f"{len(header) - 1} buffers are too many for the header of one safetensors file")
    return len(text).to_bytes(8, "little") + text


def _file_name(file_names: str, rank: int, part: int = 0, parts: int = 1, stem: str = "model") -> str:
    if file_names == "adapter":
        return ADAPTER_FILE
    if file_names == "hf":
        return f"{stem}.safetensors" if parts == 1 else f"{stem}-{part + 1:05}-of-{parts:05}.safetensors"
    return f"model-rank-{rank}-part-{part}.safetensors" if file_names == "vllm" else f"rank-{rank:05}.safetensors"


def marks_safetensors(name: str) -> bool:
    """Whether a folder with a file of this name holds safetensors."""
    return any(fnmatchcase(name, each) for each in (MANIFEST, "[!.]*.safetensors", "[!.]*.safetensors.index.json"))


def _named_by_config(folder: Path) -> Path | None:
    """The file or the index that a config tells `from_pretrained` to read, in place of the usual one."""
    is_named = (folder / CONFIG).is_file() and b"transformers_weights" in (folder / CONFIG).read_bytes()
    name = read_config(folder).get("transformers_weights") if is_named else None
    return None if name is None else inside(folder, name, folder / CONFIG)


class SafetensorsOutput(Output):
    def __init__(self, layout: LayoutIR, options: OutputOptions) -> None:
        super().__init__(layout, options)
        if options.file_names in ("hf", "adapter") and layout.size > 1:
            message = f"Hugging Face's file names are for one rank, and layout `{layout.name}` has {layout.size}"
            raise TransferError(message)
        self._record = LayoutRecord(layout)
        # Wider dtypes come first in a file, which aligns every buffer with no bytes in between.
        widths = ints([buffer.dtype.size if buffer.dtype is not None else 0 for buffer in layout.buffers])
        self.order = np.argsort(-widths, kind="stable")
        for rank in range(layout.size):
            held = ints([index for index, _, _ in layout.held_by(rank)])
            self._add_files(rank, held[np.argsort(-widths[held], kind="stable")])

    def _add_files(self, rank: int, buffers: Ints) -> None:
        forms = self._forms(rank, buffers)
        sizes = [math.prod(shape) * dtype.size for _, dtype, shape in forms]
        if sum(sizes) >= MAX_BYTES:
            raise LimitError(f"rank {rank} of layout `{self.layout.name}` has {sum(sizes)} bytes, too many for a file")
        parts = file_parts(sizes, self.options.part_bytes if self.options.file_names in ("hf", "vllm") else math.inf)
        for number, part in enumerate(parts):
            name = _file_name(self.options.file_names, rank, number, len(parts), self.options.stem)
            ends = len(self._header(rank, forms[part])) + bounds_of(sizes[part])
            self.files.append(OutputFile(name, rank, number, buffers[part], ends[:-1], int(ends[-1]), sum(sizes[part])))

    def _forms(self, rank: int, buffers: Ints) -> list[Any]:
        """The name, dtype and shape of some buffers on a rank."""
        held = (self.layout.buffers[index] for index in buffers.tolist())
        return [(buffer.name, buffer.dtype, buffer.shapes[buffer.spread.variant_of(rank) or 0]) for buffer in held]

    def _header(self, rank: int, forms: list[Any]) -> bytes:
        origin = {RANK_KEY: str(rank), LAYOUT_KEY: self._record.digest}
        return make_header(forms, {"format": "pt", **self.options.header_metadata, **origin})

    def seal(self, file: OutputFile) -> Mapping[int, bytes]:
        return {0: self._header(file.rank, self._forms(file.rank, file.buffers))}

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        texts = {}
        if self.options.file_names == "hf" and (len(self.files) > 1 or self.options.always_index):
            homes = {self.layout.buffers[index].name: file.name for file in self.files for index in file.buffers}
            index = {"metadata": {"total_size": sum(file.data_bytes for file in self.files)}, "weight_map": homes}
            texts[f"{self.options.stem}.safetensors.index.json"] = (
                json.dumps(index, indent=2, sort_keys=True).encode() + b"\n"
            )
        by_rank: list[list[str]] = [[] for _ in range(self.layout.size)]
        for file in self.files:
            by_rank[file.rank].append(file.name)
        return texts | {MANIFEST: manifest_text(self._record, by_rank, self.options.preset, left_out).encode()}


class Safetensors(Checkpoint):
    outputs = dict.fromkeys(("rank", "hf", "vllm", "adapter"), SafetensorsOutput)
    targets: ClassVar = {"hf": "hf", "adapter": "hf"}

    @staticmethod
    def detect(path: Path) -> bool:
        return not path.is_dir() or any(map(marks_safetensors, os.listdir(path)))

    @staticmethod
    def own_files(names: Sequence[str]) -> list[str]:
        weights = [name for name in names if any(pattern.fullmatch(name) for pattern in _OWN_FILES)]
        return [*weights, MANIFEST, HF_INDEX] if weights else []

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path.parent if path.name == MANIFEST and path.is_file() else path, prefix)
        self._paths = {0: [path]}  # by rank
        self._index: tuple[Path, dict[str, Path]] | None = None
        self._names: str | None = None  # whose they are, where the files of the ranks were found by name
        self._per_file: set[str] = set(_OF_ONE_FILE)  # keys of the metadata that are not the model's
        if self.path == self.folder:
            self._find_files()
            if path == self.folder:
                self._refuse_other_models()
        elif path.suffix == ".json":
            self._read_index(path)
        self.ranks = sorted(self._paths)

    def _find_files(self) -> None:
        folder, names = self.folder, sorted(name for name in os.listdir(self.folder) if not name.startswith("."))
        weights = [name for name in names if name.endswith(".safetensors")]
        # Beside an adapter and a model's config, a file of any name may be the whole model.
        if CONFIG not in names or ADAPTER_FILE not in names:
            weights = [name for name in weights if not has_own_name(name)] or weights
        indexes = [name for name in names if fnmatchcase(name, "*.safetensors.index*.json")]
        indexes = [name for name in indexes if not has_own_name(name) or all(map(has_own_name, weights))]
        numbered = [[match for name in names if (match := pattern.fullmatch(name))] for pattern in _RANK_FILES]
        if MANIFEST in names:
            self.manifest = read_manifest(folder / MANIFEST)
            self.layout = self.manifest.layout
            self._paths = {rank: [folder / name for name in files] for rank, files in enumerate(self.manifest.files)}
        elif named := _named_by_config(folder):
            self._paths = {0: [named]}
            if named.suffix == ".json":
                self._read_index(named)
        elif sum(map(bool, [*numbered, HF_FILE in names or HF_INDEX in names])) > 1:
            raise FormatError(f"{folder} holds the files of more than one checkpoint: {some(weights)}")
        elif any(numbered):
            self._names, self._paths = "rank" if numbered[0] else "vllm", {}
            for match in sorted(numbered[0] or numbered[1], key=lambda match: int(match[2] or 0)):
                self._paths.setdefault(int(match[1]), []).append(folder / match[0])
        elif HF_FILE in names:  # which `from_pretrained` also prefers to an index
            self._paths = {0: [folder / HF_FILE]}
        elif HF_INDEX in names or len(indexes) == 1:
            self._read_index(folder / (HF_INDEX if HF_INDEX in names else indexes[0]))
        elif weights and all(_HF_PART.fullmatch(name) for name in weights):
            raise FormatError(f"{folder / HF_INDEX} is missing, so {some(weights)} may not be all the parts")
        elif len(weights) == 1:
            self._paths = {0: [folder / weights[0]]}
        else:
            found = f"{some(weights)} and no index" if weights else some(indexes)
            raise FormatError(f"{folder} holds {found}", help="name the file to read")

    def _refuse_other_models(self) -> None:
        """A save leaves the files of an earlier one that have other names, and loaders differ in which they take."""
        read = {path for paths in self._paths.values() for path in paths}
        whole, index = self.folder / HF_FILE, self.folder / HF_INDEX
        if not self.manifest and read != {whole}:
            return
        others = [whole] if whole.is_file() and whole not in read else []
        with suppress(FormatError):  # with no index that can be read, there is no other model
            parts = set(read_index(index).values())
            others += [index] if not parts <= read and all(map(Path.is_file, parts)) else []
        if others:
            choices = [self.folder / MANIFEST if self.manifest else whole, *others]
            raise choices_error(f"{self.folder} holds the files of more than one checkpoint", choices)

    def _read_index(self, path: Path) -> None:
        homes = read_index(path)
        self.files.add(path)
        self._index, self._paths = (path, homes), {0: sorted(set(homes.values()))}

    def missing(self, rank: int) -> str:
        return f"{self.folder / _file_name(self._names, rank)} is missing" if self._names else super().missing(rank)

    def home(self, rank: int) -> Path:
        return self._paths[rank][0] if len(self._paths.get(rank, ())) == 1 else self.path

    def buffers(self, rank: int) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        # For `from_pretrained` an index only says which files to read. The config then tells if a tensor is missing.
        lenient = self._index is not None and (self.folder / CONFIG).is_file()
        for path in self._paths.get(rank, ()):
            tensors, metadata = read_header(self.files.add(path))
            self._check_origin(path, rank, metadata)
            self._add_metadata(metadata)
            for name, stored in tensors.items():
                if name in found and not (lenient and self._replaces(name, found[name], stored)):
                    raise FormatError(f"`{name}` is in both {found[name].path} and {path}")
                found[name] = stored
        if lenient and self._index:
            self.leave_out("are in the index, but in no file", (name for name in self._index[1] if name not in found))
        elif self._index:
            index, homes = self._index
            for name in homes | found:
                if name not in homes:
                    raise FormatError(f"{found[name].path} holds `{name}`, which {index} does not list")
                if name not in found or found[name].path != homes[name]:
                    raise FormatError(f"{homes[name]} does not hold `{name}`, though {index} says so")
        return {short: found[name] for short, name in self.select(list(found)).items()}

    def _add_metadata(self, metadata: dict[str, str]) -> None:
        for key, value in metadata.items():
            is_the_models = key not in self._per_file and isinstance(value, str)
            if is_the_models and self.header_metadata.setdefault(key, value) != value:
                self._per_file.add(key)
                del self.header_metadata[key]
                self.leave_out("are metadata that differ from file to file", [key])

    def _replaces(self, name: str, earlier: Stored, later: Stored) -> bool:
        """`from_pretrained` takes the later of two copies. That is beyond doubt if the index agrees, or they do."""
        assert self._index
        if self._index[1].get(name) != earlier.path:
            return self._index[1].get(name, later.path) >= later.path
        size, step = math.prod(later.shape) * later.dtype.size, 1 << 20

        def part(stored: Stored, start: int) -> bytearray:
            file = self.files.add(stored.path)
            return file.read(stored.address - file.base + start, min(step, size - start))

        return earlier[:2] == later[:2] and all(part(earlier, at) == part(later, at) for at in range(0, size, step))

    def _check_origin(self, path: Path, rank: int, metadata: dict[str, str]) -> None:
        if self.finds_model and re.search(r'"saved_offsets": \[[0, ]*[1-9]', str(metadata.get(SHARDING_KEY))):
            help = "give the folder with the files of all ranks, saved with save_distributed=True"
            raise FormatError(f"{path} holds one rank's parts of its tensors", help=help)
        if (self.manifest or self._names) and metadata.get(RANK_KEY, str(rank)) != str(rank):
            raise FormatError(f"{path} was written for rank {metadata[RANK_KEY]}, but stands in for rank {rank}")
        if self.manifest and metadata.get(LAYOUT_KEY, self.manifest.digest) != self.manifest.digest:
            raise FormatError(f"{path} was written for another layout than that of {self.folder / MANIFEST}")
