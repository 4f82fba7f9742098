"""Finds the parameters in the flat buckets of Megatron's `dp_reshardable` optimizer state, which have no names.

A rank lays its shards end to end in the reverse of the model's order, each at a multiple of 64. Which shards it has
depends on every parallel size and on the kind of its layers, and nothing records those. But two things are certain: a
shard ends where a chunk of the bucket does, and its master weights, once rounded, are the model's. So where just one
shard fits a place, it is the one. Shards of equal values, such as young norms in bf16, are told apart by their layers
and their order within a layer. Whatever is still in doubt is refused.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from affinec.errors import FormatError, option, some
from affinec.formats.archives import SavedTensor
from affinec.formats.chunks import ByteRuns
from affinec.formats.dcp import DistributedCheckpoint, SavedChunk
from affinec.formats.inputs import Stored
from affinec.formats.megatron_names import LAYER
from affinec.formats.state import check_elementwise
from affinec.geometry.blocks import Blocks, cut, dense_strides
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.lower.spaces import Reads

MASTER = "param"

BUCKET = re.compile(
    r"(?P<buffer>(chained_\d+\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d+)\.gbuf_idx_\d+\.dtype_.*)"
    r"\.bucket_idx_(?P<number>\d+)\.(?P<role>\w+)"
)

_ALIGNMENT, _SAMPLE = 64, 16  # elements
_WEIGHT_DTYPES = (DType.f32, DType.bf16, DType.f16)

_FINAL_NORM = "decoder.final_layernorm.weight"
_NORMS = [
    re.compile(r"decoder\.(layers\.\d+\.)?" + pattern)
    for pattern in (
        r"(input_layernorm\.|self_attention\.linear_qkv\.layer_norm_)weight",
        r"self_attention\.(q_layernorm\.|linear_q_up_proj\.layer_norm_)weight",
        r"self_attention\.(k_layernorm\.|linear_kv_up_proj\.layer_norm_)weight",
        r"(pre_mlp_layernorm\.|mlp\.linear_fc1\.layer_norm_)weight",
        r"final_layernorm\.weight",
    )
]
"""In their order, which is the same for Transformer Engine's layers and for the local ones."""

_HELP = (
    "load it in Megatron at its own sizes and save it with --dist-ckpt-optim-fully-reshardable, which has names; "
    "or take the weights alone, without {}"
)


class _ModelShard(NamedTuple):
    """What one rank has of a buffer: one of the `parts` that tensor parallelism cuts it into."""

    buffer: str
    part: int
    parts: int


class _Bucket(NamedTuple):
    name: str
    roles: dict[str, tuple[DType, ByteRuns]]
    size: int


class _Position(NamedTuple):
    bucket: _Bucket
    start: int
    fitting: list[_ModelShard]


def as_f32(data: bytes, dtype: DType) -> np.ndarray:
    if dtype == DType.bf16:
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(data, dtype.torch_name).astype(np.float32)


def _rounded(values: np.ndarray, dtype: DType) -> bytes:
    if dtype != DType.bf16:
        with np.errstate(over="ignore"):
            return values.astype(dtype.torch_name).tobytes()
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16).tobytes()


def _sample_length(numel: int) -> int:
    """How many elements stand for each end of a shard."""
    return max(min(_SAMPLE, numel // 2), 1)


class BucketReader:
    """Use it under `pickles.reading`."""

    def __init__(self, checkpoint: DistributedCheckpoint, chunks: Mapping[str, Sequence[SavedChunk]]) -> None:
        """`chunks` are those of each buffer of the model, in order."""
        self._checkpoint, self._chunks = checkpoint, dict[_ModelShard, Sequence[SavedChunk]]()
        for buffer, found in chunks.items():
            # A rank has a part of the gate and the same part of the up projection, which are two chunks.
            halves = 2 if re.search(r"linear_fc1\.(weight|bias)", buffer) and len(found) % 2 == 0 else 1
            parts = len(found) // halves
            self._chunks |= {_ModelShard(buffer, part, parts): found[part::parts] for part in range(parts)}
        self._by_values: dict[tuple[int, DType, bytes], list[_ModelShard]] = {}
        for shard, found in self._chunks.items():
            if found[0][1].dtype in _WEIGHT_DTYPES:
                self._by_values.setdefault(self._values_of(found[0][1], found[-1][1], shard), []).append(shard)
        self._forms = sorted({key[:2] for key in self._by_values}, reverse=True)
        layers = (int(name.split(".")[2]) for name in chunks if name.startswith("decoder.layers."))
        self._last_layer = f"decoder.layers.{max(layers, default=0)}."

    def read(self, entries: Sequence[re.Match[str]]) -> dict[str, dict[str, Stored]]:
        """By buffer and by role. `entries` match `BUCKET`."""
        buffers: dict[tuple[str, int], dict[int, dict[str, str]]] = {}
        for entry in entries:
            buckets = buffers.setdefault((entry["buffer"], int(entry["rank"])), {})
            buckets.setdefault(int(entry["number"]), {})[entry["role"]] = entry[0]
        places: dict[_ModelShard, _Position] = {}
        for (_, rank), buckets in sorted(buffers.items()):
            found = [place for number in range(len(buckets)) for place in self._places(buckets[number], rank)]
            for place, shard in zip(found, self._chosen(found), strict=True):
                places.setdefault(shard, place)  # any other is a replica
        pieces: dict[str, dict[str, list[SavedChunk]]] = {}
        for shard, place in places.items():
            for role in place.bucket.roles:
                pieces.setdefault(shard.buffer, {}).setdefault(role, []).extend(self._pieces(shard, place, role))
        forms, joined = self._checkpoint.forms(0), self._checkpoint.joined
        return {
            name: {role: joined(f"{role} of {name}", each[0][1].dtype, shape, each) for role, each in roles.items()}
            for name, (_, shape) in forms.items()
            if (roles := pieces.get(name))
        }

    def _numel(self, shard: _ModelShard) -> int:
        return sum(chunk.numel for _, chunk in self._chunks[shard])

    def _load(self, reads: Reads) -> bytes:
        memory = np.zeros(reads.length.sum(), np.uint8)
        self._checkpoint.files.load(reads, memory)
        return memory.tobytes()

    def _values_of(self, first: SavedTensor, last: SavedTensor, shard: _ModelShard) -> tuple[int, DType, bytes]:
        if not first.contiguous or not last.contiguous:
            raise ValueError(f"a chunk of `{shard.buffer}` is not contiguous")
        numel, width = self._numel(shard), first.dtype.size
        length = _sample_length(numel) * width
        starts = [first.address, last.address + last.numel * width - length]
        return numel, first.dtype, self._load(Reads(*ints([starts, [length] * 2, [0, length]])))

    def _bucket(self, entries: Mapping[str, str]) -> _Bucket:
        roles, (size,) = {}, self._checkpoint.form(entries[MASTER])[1]
        for role, entry in entries.items():
            (dtype, shape), chunks = self._checkpoint.form(entry), self._checkpoint.chunks(entry)
            check_elementwise(entry, role, dtype, shape, (size,))
            runs = ByteRuns.of(*ints([[chunk.address, chunk.numel * dtype.size] for _, chunk in chunks]).T)
            starts = [start * dtype.size for (start,), _ in chunks]
            # The last chunk may be padding that reaches beyond the end.
            if starts != runs.bounds[:-1].tolist() or runs.nbytes < size * dtype.size:
                raise ValueError(f"the chunks of `{entry}` do not fill it")
            roles[role] = dtype, runs
        return _Bucket(entries[MASTER], roles, size)

    def _places(self, entries: Mapping[str, str], rank: int) -> Iterator[_Position]:
        """`rank` counts within the model's ranks, tensor parallelism first."""
        bucket, start = self._bucket(entries), 0
        dtype, runs = bucket.roles[MASTER]
        ends = set((runs.bounds // dtype.size).tolist())
        while start < bucket.size:
            fitting: list[_ModelShard] = []
            for numel, rounded_to in self._forms:  # the longest first: its beginning may look like a shorter one
                if start + numel in ends and not (fitting and numel < self._numel(fitting[0])):
                    length = _sample_length(numel)
                    ends_of_it = ints([[start, start + numel - length], [length] * 2, [0, length]]) * dtype.size
                    values = _rounded(as_f32(self._load(runs.resolve(Reads(*ends_of_it))), dtype), rounded_to)
                    alike = self._by_values.get((numel, rounded_to, values), ())
                    fitting += [shard for shard in alike if shard.part == rank % shard.parts]
            if not fitting:
                raise self._refusal(f"no weight of the model has the values at element {start} of `{bucket.name}`")
            yield _Position(bucket, start, fitting)
            start += math.ceil(self._numel(fitting[0]) / _ALIGNMENT) * _ALIGNMENT

    def _chosen(self, places: Sequence[_Position]) -> list[_ModelShard]:
        """The shard at each place of one flat buffer."""
        chosen = [place.fitting[0] for place in places]
        owners = {self._owner(place.fitting[0]) for place in places if len(place.fitting) == 1} | {None}
        doubtful: dict[tuple[_ModelShard, ...], list[int]] = {}
        for number, place in enumerate(places):
            if len(place.fitting) > 1:
                doubtful.setdefault(tuple(place.fitting), []).append(number)
        for fitting, numbers in doubtful.items():
            shards = [shard for shard in fitting if self._owner(shard) in owners]
            shards.sort(key=self._order, reverse=True)
            are_norms = all(map(self._order, shards))
            # Only if all are there does their order say which is which.
            if len(shards) != len(numbers) or (len(shards) > 1 and not are_norms):
                names = list(dict.fromkeys(shard.buffer for shard in shards or fitting))
                raise self._refusal(f"{some(names)} have equal values, and nothing shows which moments are whose")
            for number, shard in zip(numbers, shards, strict=True):
                chosen[number] = shard
        if len(set(chosen)) < len(chosen):
            raise self._refusal(f"a weight of the model is twice in `{places[0].bucket.name}` and the buckets after it")
        return chosen

    def _owner(self, shard: _ModelShard) -> tuple[str, str] | None:
        """Its layer and its expert. A rank that has one parameter of those has them all."""
        if shard.buffer == _FINAL_NORM:
            return self._last_layer, ""
        match = LAYER.fullmatch(shard.buffer)
        return (match[1], match[2].removeprefix(match[2].rstrip("0123456789"))) if match else None

    def _order(self, shard: _ModelShard) -> tuple[int, ...]:
        """Of a norm, among all norms. It is empty for another shard."""
        place = next((number for number, norm in enumerate(_NORMS) if norm.fullmatch(shard.buffer)), None)
        owner = self._owner(shard)
        return () if place is None or owner is None else (int(owner[0].split(".")[2]), place)

    def _refusal(self, why: str) -> FormatError:
        message = f"the optimizer's state in {self._checkpoint.folder} has no names, and cannot be matched: {why}"
        return FormatError(message, help=_HELP.format(option("optimizer")))

    def _pieces(self, shard: _ModelShard, place: _Position, role: str) -> Iterator[SavedChunk]:
        """The boxes of the buffer that lie in one file each. Data parallelism cuts a bucket anywhere."""
        (dtype, runs), start = place.bucket.roles[role], place.start
        for origin, chunk in self._chunks[shard]:
            address, length, offset = runs.resolve(Reads(*ints([[start], [chunk.numel], [0]]) * dtype.size))
            shape = ints([chunk.shape])
            strides = dense_strides(shape)
            whole = Blocks(shape, ints([[0]]), strides[:, None])[np.zeros_like(offset)]
            rows, first, boxes = cut(whole, offset // dtype.size, (offset + length) // dtype.size)
            corners = (first[:, None] // strides % shape + origin).tolist()
            addresses = (address[rows] + first * dtype.size - offset[rows]).tolist()
            steps = tuple((strides[0] * dtype.size).tolist())
            for corner, extent, at in zip(corners, boxes.shape.tolist(), addresses, strict=True):
                yield tuple(corner), SavedTensor(dtype, tuple(extent), at, steps)
            start += chunk.numel
