"""Megatron's distributed checkpoints: DCP, with a `metadata.json`.

Each tensor is as one rank with no parallelism would hold it, so the `megatron` preset describes it. But a layer's
experts are stacked on a first axis, and where all layers are alike, so are the layers, with no number in the name:

    buffer of the preset                              entry of the checkpoint
    decoder.layers.3.mlp.linear_fc1.weight            decoder.layers.mlp.linear_fc1.weight[3]
    decoder.layers.3.mlp.experts.linear_fc1.weight5   decoder.layers.mlp.experts.experts.linear_fc1.weight[3, 5]

A `fully_reshardable` optimizer has each entry again for each role, as in `optimizer.state.exp_avg.decoder.layers...`.
"""

import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from affinec.errors import FormatError, option
from affinec.formats.archives import Archive
from affinec.formats.dcp import DistributedCheckpoint, SavedChunk
from affinec.formats.inputs import Stored
from affinec.formats.megatron_buckets import BUCKET, MASTER, BucketReader, as_f32
from affinec.formats.megatron_names import EMBEDDING, EXTRA_STATE, engine_names
from affinec.formats.megatron_records import RUN_CONFIG, run_settings, training_arguments
from affinec.formats.megatron_state import read_run
from affinec.formats.model_entries import NOT_THE_MODEL, KeyPath
from affinec.formats.pickles import reading
from affinec.formats.state import StateBuilder, TrainerState, check_elementwise, not_elementwise
from affinec.formats.torch_dist_output import BACKENDS, COMMON, TorchDistByLayerOutput, TorchDistOutput
from affinec.formats.torch_save import MAX_ENTRIES
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.layouts.presets.megatron_settings import EMBEDDING_ROWS, RunSettings

COMMON_STATE = "common_state/shard_0_1"
"""The entry that has taken the place of `common.pt` since Megatron-Core 0.19."""

_TRAINING = re.compile(r"(chained_\d+\.)?(optimizer|rng_state|rerun_state_machine)")
_OPTIMIZER = re.compile(r"(chained_\d+\.)?optimizer\.")
_NAMED_STATE = re.compile(_OPTIMIZER.pattern + r"state\.(?P<role>\w+)\.(?P<entry>.+)")
_RANKS_OPTIMIZER = re.compile(_OPTIMIZER.pattern + r"distributed\.dp_group_idx_\d+\.optimizer/shard_0_1")

_MASTER_TOLERANCE = 0.25
"""A weight may have been kept in 8 bits, or be a step behind its master."""

_GATE, _UP = "_w", "_v"
"""With `singleton_local_shards` the halves of `linear_fc1` are entries of their own, whose names end so."""


class TorchDist(DistributedCheckpoint):
    outputs: ClassVar = {"torch_dist": TorchDistOutput, "torch_dist_by_layer": TorchDistByLayerOutput}
    targets: ClassVar = dict.fromkeys(outputs, "megatron")

    @staticmethod
    def detect(path: Path) -> bool:
        folder = path if path.is_dir() else path.parent
        return DistributedCheckpoint.detect(path) and any(os.path.lexists(folder / n) for n in (BACKENDS, COMMON))

    @staticmethod
    def own_files(names: Sequence[str]) -> list[str]:
        records = [name for name in (COMMON, RUN_CONFIG) if name in names]
        return [BACKENDS, *records] if DistributedCheckpoint.own_files(names) and BACKENDS in names and records else []

    def choose(self, paths: dict[str, KeyPath]) -> dict[str, str]:
        self._slices: dict[str, tuple[str, Shape]] = {}  # by buffer: an entry, and an index along its first axes
        self._masters: dict[str, Stored] = {}  # they stand for the weights once the optimizer's state is read
        start = next((start for start in ("", "module.", "model.") if start + EMBEDDING in paths), None)
        if start is None or not self.finds_model:
            return super().choose(paths)
        self.leave_out(NOT_THE_MODEL, (name for name in paths if _TRAINING.match(name) or EXTRA_STATE in name))
        for entry in (name for name in paths if name not in self.left_out.get(NOT_THE_MODEL, ())):
            self._slices |= self._unstacked(entry.removeprefix(start), entry)
        names = engine_names(self._slices)
        self._slices = {names[name]: place for name, place in self._slices.items()}
        self.preset, self.settings = "megatron", self._settings(start + EMBEDDING)
        return {}

    def _settings(self, embedding: str) -> RunSettings:
        rows = math.prod(self.form(embedding)[1][:1])
        seen = {EMBEDDING_ROWS: rows, "tensor_model_parallel_size": len(self.boxes(embedding))}
        is_file = (self.folder / COMMON).exists()
        with reading(self.folder / COMMON if is_file else f"`{COMMON_STATE}` in {self.folder}", "Megatron"):
            arguments = training_arguments(self._common()[0])
        return run_settings(self.folder, arguments, seen)

    def _common(self) -> tuple[Any, Archive | None]:
        """What is the same on all ranks."""
        if (self.folder / COMMON).exists():
            return (archive := Archive(self.files.add(self.folder / COMMON))).value, archive
        if self.has_object(COMMON_STATE):
            return (archive := Archive(*self._place(COMMON_STATE, None))).value[0], archive
        return {}, None

    def read_state(self) -> TrainerState | None:
        if not self._slices:
            return super().read_state()
        builder = StateBuilder("torch_dist", self.files, self.forms)
        with reading(f"the optimizer's state in {self.folder}", "Megatron"):
            if buckets := list(filter(None, map(BUCKET.fullmatch, self._tensors))):
                roles = BucketReader(self, self._chunks_by_buffer()).read(buckets)
            elif not (roles := self._named_state()):
                return None
            masters = {name: each.pop(MASTER) for name, each in roles.items() if MASTER in each}
            self._check_masters(masters)
            optimizers = [self.value(name) for name in self._keys if _RANKS_OPTIMIZER.fullmatch(name)]
            read_run(builder, *self._common(), optimizers, roles)
        self._masters = masters
        self.take_back(name for name in self._keys if _OPTIMIZER.match(name) or name == COMMON_STATE)
        return builder.state

    def _named_state(self) -> dict[str, dict[str, Stored]]:
        """By buffer and by role."""
        entries: dict[str, dict[str, str]] = {}
        for match in filter(None, map(_NAMED_STATE.fullmatch, self._tensors)):
            if match["entry"] not in self._tensors:
                raise FormatError(f"the optimizer does not match the model: it has `{match[0]}`, of no weight")
            entries.setdefault(match["entry"], {})[match["role"].replace("fp32_param", MASTER)] = match[0]
            if (found := self.form(match[0]))[1] != (wanted := self.form(match["entry"])[1]):
                raise not_elementwise(match["entry"], match["role"], f"{list(found[1])} for a weight of {list(wanted)}")
        return {
            name: {role: self._slice(each, index) for role, each in entries[entry].items()}
            for name, (entry, index) in self._slices.items()
            if entry in entries
        }

    def _check_masters(self, masters: Mapping[str, Stored]) -> None:
        """Megatron-Core 0.16 saves a `fully_reshardable` state from the wrong place after a bucket that is padded."""
        weights = self.buffers(0)
        for name, master in masters.items():
            check_elementwise(name, MASTER, master.dtype, master.shape, weights[name].shape)
            ours, theirs = (self._last_values(each) for each in (master, weights[name]))
            if np.abs(ours - theirs).sum() > _MASTER_TOLERANCE * np.abs(theirs).sum() + len(ours) * 1e-4:
                raise FormatError(
                    f"the optimizer does not match the model: its master weights of `{name}` are other values",
                    help="Megatron-Core 0.16 shifts a fully_reshardable state that has padded buckets as it saves it. "
                    f"Use a step in its default format; without {option('optimizer')}, the weights are taken alone",
                )

    def _last_values(self, stored: Stored) -> np.ndarray:
        count = min(numel := math.prod(stored.shape), 64)
        last = stored._replace(shape=(count,), address=stored.address + (numel - count) * stored.dtype.size)
        return as_f32(self.read_small(last).data, stored.dtype)

    def _chunks_by_buffer(self) -> dict[str, list[SavedChunk]]:
        """Without the axes along which layers and experts are stacked."""
        names = {place: name for name, place in self._slices.items()}
        found: dict[str, list[SavedChunk]] = {}
        for entry, depth in {entry: len(index) for entry, index in names}.items():
            for origin, chunk in self._both_halves(entry) if entry.endswith(_GATE) else self.chunks(entry):
                within = chunk._replace(shape=chunk.shape[depth:], strides=chunk.strides[depth:])
                found.setdefault(names[entry, origin[:depth]], []).append((origin[depth:], within))
        return found

    def _unstacked(self, name: str, entry: str) -> dict[str, tuple[str, Shape]]:
        """The buffers that one entry holds."""
        if re.search(rf"linear_fc1\.[a-z]+{_UP}$", name):
            return {}
        pattern = re.sub(rf"(linear_fc1\.[a-z]+){_GATE}$", r"\1", name).replace("{", "{{").replace("}", "}}")
        pattern = re.sub(r"experts\.experts\.(\d+)\.(.*)", r"experts.\2\1", pattern)
        pattern, experts = re.subn(r"experts\.experts\.(.*)", r"experts.\1{}", pattern, count=1)
        pattern, layers = re.subn(r"^decoder\.layers\.(?!\d)", "decoder.layers.{}.", pattern)
        stack = self.form(entry)[1][: layers + experts]
        if len(stack) < layers + experts or not 0 < math.prod(stack) <= MAX_ENTRIES - len(self._slices):
            raise FormatError(f"`{entry}` in {self.metadata} is no stack of layers or experts: it starts {list(stack)}")
        return {pattern.format(*index): (entry, index) for index in itertools.product(*map(range, stack))}

    def forms(self, rank: int) -> dict[str, tuple[DType, Shape]]:
        if not self._slices:
            return super().forms(rank)
        return {name: (stored.dtype, stored.shape) for name, stored in self.buffers(rank).items()}

    def buffers(self, rank: int) -> dict[str, Stored]:
        if not self._slices or rank:
            return super().buffers(rank)
        return {name: self._slice(entry, index) for name, (entry, index) in self._slices.items()} | self._masters

    def _slice(self, entry: str, index: Shape) -> Stored:
        whole = self._gate_and_up(entry) if entry.endswith(_GATE) else self.stored(entry)
        shape, address = whole.shape, whole.address
        for position in index:
            shape = shape[1:]
            address += position * math.prod(shape) * whole.dtype.size
        return whole._replace(shape=shape, address=address)

    def _gate_and_up(self, gate: str) -> Stored:
        chunks, (dtype, shape) = self._both_halves(gate), self.form(gate)
        return self.joined(gate, dtype, (2 * shape[0], *shape[1:]), chunks)

    def _both_halves(self, gate: str) -> list[SavedChunk]:
        up, (dtype, shape) = gate.removesuffix(_GATE) + _UP, self.form(gate)
        if not shape or self.form(up) != (dtype, shape):
            raise FormatError(f"`{gate}` and `{up}` in {self.metadata} are not two halves")
        later = [(tuple(at + shape[0] for at in origin[:1]) + origin[1:], part) for origin, part in self.chunks(up)]
        return self.chunks(gate) + later
