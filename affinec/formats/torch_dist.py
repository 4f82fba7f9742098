"""Megatron's distributed checkpoints: DCP, with a `metadata.json`.

Each tensor is as one rank with no parallelism would hold it, so the `megatron` preset describes it. But a layer's
experts are stacked on a first axis, and where all layers are alike, so are the layers, with no number in the name:

    buffer of the preset                              entry of the checkpoint
    decoder.layers.3.mlp.linear_fc1.weight            decoder.layers.mlp.linear_fc1.weight[3]
    decoder.layers.3.mlp.experts.linear_fc1.weight5   decoder.layers.mlp.experts.experts.linear_fc1.weight[3, 5]
"""

import itertools
import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from affinec.errors import FormatError, TransferError, option
from affinec.formats.archive_output import value_archive
from affinec.formats.archives import Archive
from affinec.formats.dcp import DistributedCheckpoint
from affinec.formats.dcp_output import DcpEntry, DcpOutput
from affinec.formats.inputs import Stored
from affinec.formats.megatron_names import EMBEDDING, EXTRA_STATE, LAYER, by_layer, engine_names, norm_names
from affinec.formats.megatron_records import OWN_ARGUMENTS, RUN_CONFIG, run_settings, training_arguments
from affinec.formats.pickles import reading
from affinec.formats.torch_save import MAX_ENTRIES
from affinec.formats.trainer_state import NOT_THE_MODEL, KeyPath
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.layouts.presets.megatron_settings import EMBEDDING_ROWS, RunSettings
from affinec.layouts.presets.preset import Preset

BACKENDS, COMMON = "metadata.json", "common.pt"
COMMON_STATE = "common_state/shard_0_1"
"""The entry that has taken the place of `common.pt` since Megatron-Core 0.19."""

_LAYERS, _EXPERTS = "decoder.layers.", "mlp.experts.experts."
_EXPERT_BUFFER = re.compile(r"mlp\.experts\.(linear_fc\d\.[a-z]+)(\d+)")
_WEIGHT_OF_MODULE = re.compile(r"(.*(?:linear_fc\d|qkv|proj|norm)\.)weight")
_TRAINING = re.compile(r"(chained_\d+\.)?(optimizer|rng_state|rerun_state_machine)")

_GATE, _UP = "_w", "_v"
"""With `singleton_local_shards` the halves of `linear_fc1` are entries of their own, whose names end so."""


class TorchDistOutput(DcpOutput):
    stacks_layers = True  # if all are alike
    takes_state = False

    def arrange(self) -> dict[str, DcpEntry]:
        if EMBEDDING not in self.forms:
            message = f"layout `{self.layout.name}` has no `{EMBEDDING}`, so it is no model of Megatron's"
            raise TransferError(message, help=f"use {option('to', self.options.file_names)}")
        buffers = {new: old for old, new in engine_names(self.forms).items()}
        layers = by_layer(buffers)
        decoder = [layer for layer in layers if layer.startswith(_LAYERS)]
        forms = {frozenset((rest, self.forms[buffers[layer + rest]]) for rest in layers[layer]) for layer in decoder}
        entries = {old: DcpEntry((new,)) for new, old in buffers.items() if not LAYER.fullmatch(new)}
        for layer, rests in layers.items():
            start, index, stack = layer, tuple[int, ...](), tuple[int, ...]()
            if self.stacks_layers and len(forms) == 1 and layer.startswith(_LAYERS):
                start, index, stack = _LAYERS, (int(layer.split(".")[2]),), (len(decoder),)
            for rest, entry in _layer_entries(rests):
                names = tuple(start + name for name in entry.names)
                entries[buffers[layer + rest]] = DcpEntry(names, index + entry.position, stack + entry.stack)
        return entries

    def objects(self) -> dict[str, Any]:
        """Megatron asks for the extra state of every linear layer, and Transformer Engine for that of some more."""
        objects: dict[str, Any] = {}
        for names, index, stack in self.entries.values():
            shard = f"{EXTRA_STATE}/shard_{'.'.join(map(str, index or [0]))}_{'.'.join(map(str, stack or [1]))}"
            for module in (match[1] for name in names if (match := _WEIGHT_OF_MODULE.fullmatch(name))):
                objects[module + shard] = objects[module.replace(".linear_proj.", ".core_attention.") + shard] = [None]
        return objects

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        backends |= {"common_backend": "torch", "common_backend_version": 1}
        # Megatron-LM takes no version for 0, whose rows are in another order.
        common = {"checkpoint_version": 3.0, OWN_ARGUMENTS: self._arguments()}
        return {COMMON: value_archive(common), **super().index_files(left_out), BACKENDS: json.dumps(backends).encode()}

    def _arguments(self) -> dict[str, object]:
        """What a run would record of the preset's padding and order of rows. A spec says neither."""
        if self.options.preset is None:
            return {}
        embedding = next(buffer.parts[0].tensor for buffer in self.layout.buffers if buffer.name == EMBEDDING)
        arguments: dict[str, object] = {"vocab_size": self.layout.tensors[embedding].shape[0]}
        if Preset.parse(self.options.preset).options.get("interleaved"):
            arguments["rotary_interleaved"] = True
        return arguments


class TorchDistByLayerOutput(TorchDistOutput):
    stacks_layers = False


def _layer_entries(rests: list[str]) -> Iterator[tuple[str, DcpEntry]]:
    """The entry of each buffer of one layer, with names that are within the layer.

    Some norms have another entry in Megatron's local layers than in Transformer Engine's. They are listed under both.
    """
    experts = Counter(match[1] for rest in rests if (match := _EXPERT_BUFFER.fullmatch(rest)))
    starts = norm_names(rests)
    if "input_layernorm." in starts:  # without latent attention, the local layers save as a dense layer of the others
        starts = {old: new for old, new in starts.items() if ".layer_norm_" in old}
    for rest in rests:
        if match := _EXPERT_BUFFER.fullmatch(rest):
            yield rest, DcpEntry((_EXPERTS + match[1],), (int(match[2]),), (experts[match[1]],))
        else:
            others = (old + rest.removeprefix(new) for old, new in starts.items() if rest.startswith(new))
            yield rest, DcpEntry((rest, *others))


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
        common = None
        if (self.folder / COMMON).exists():
            with reading(self.folder / COMMON, "Megatron"):
                common = training_arguments(Archive(self.files.add(self.folder / COMMON)).value)
        elif self.has_object(COMMON_STATE):
            with reading(f"`{COMMON_STATE}` in {self.folder}", "Megatron"):
                common = training_arguments(self.value(COMMON_STATE)[0])
        return run_settings(self.folder, common or {}, seen)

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
        return {name: self._slice(entry, index) for name, (entry, index) in self._slices.items()}

    def _slice(self, entry: str, index: Shape) -> Stored:
        whole = self._gate_and_up(entry) if entry.endswith(_GATE) else self.stored(entry)
        shape, address = whole.shape, whole.address
        for position in index:
            shape = shape[1:]
            address += position * math.prod(shape) * whole.dtype.size
        return whole._replace(shape=shape, address=address)

    def _gate_and_up(self, gate: str) -> Stored:
        up, (dtype, shape) = gate.removesuffix(_GATE) + _UP, self.form(gate)
        if not shape or self.form(up) != (dtype, shape):
            raise FormatError(f"`{gate}` and `{up}` in {self.metadata} are not two halves")
        later = [(tuple(at + shape[0] for at in origin[:1]) + origin[1:], part) for origin, part in self.chunks(up)]
        return self.joined(gate, dtype, (2 * shape[0], *shape[1:]), self.chunks(gate) + later)
