"""Writes Megatron's distributed checkpoints, whose entries `torch_dist.py` describes."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from affinec.errors import FormatError, TransferError, option, some
from affinec.formats.archive_output import value_archive
from affinec.formats.base import SmallTensor
from affinec.formats.dcp_output import DcpEntry, DcpOutput
from affinec.formats.megatron_buckets import MASTER
from affinec.formats.megatron_names import EMBEDDING, EXTRA_STATE, LAYER, by_layer, engine_names, norm_names
from affinec.formats.megatron_records import OWN_ARGUMENTS
from affinec.formats.megatron_state import common_state, fit_to_megatron, has_expert_optimizer
from affinec.formats.state import TrainerState, with_role
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.layouts.presets.preset import Preset

BACKENDS, COMMON = "metadata.json", "common.pt"

_LAYERS, _EXPERTS = "decoder.layers.", "mlp.experts.experts."
_EXPERT_BUFFER = re.compile(r"mlp\.experts\.(linear_fc\d\.[a-z]+)(\d+)")
_WEIGHT_OF_MODULE = re.compile(r"(.*(?:linear_fc\d|qkv|proj|norm)\.)weight")


class TorchDistOutput(DcpOutput):
    stacks_layers = True  # if all are alike

    @classmethod
    def with_state(cls, layout: LayoutIR, state: TrainerState) -> LayoutIR:
        """Weights in f32 are their own masters. Any others get a second buffer, so that a cast rounds no master."""
        fit_to_megatron(state, {buffer.name: buffer.shapes[0] for buffer in layout.buffers})
        rounded = (b for b in layout.buffers if b.name in state.parameters and b.dtype != DType.f32)
        masters = (buffer._replace(name=with_role(buffer.name, MASTER), dtype=DType.f32) for buffer in rounded)
        return replace(layout, buffers=(*layout.buffers, *masters))

    def arrange(self) -> dict[str, DcpEntry]:
        state = self.options.state
        roles = {name: [*each.roles, MASTER] for name, each in state.parameters.items()} if state else {}
        of_roles = {with_role(name, role) for name in roles for role in roles[name]}
        self._weights = self._arrange_weights([name for name in self.forms if name not in of_roles])
        entries, trained = dict(self._weights), {self._weights[name].names for name in roles}
        if frozen := [name for name, entry in entries.items() if entry.names in trained and name not in roles]:
            message = f"the optimizer has no state for {some(frozen)}, and has for others that are stacked with them"
            raise FormatError(message, help=f"use {option('to', 'torch_dist_by_layer')}")
        for name, role in ((weight, role) for weight in roles for role in roles[weight]):
            buffer, entry = with_role(name, role), self._weights[name]
            names = tuple(f"{start}.{role}.{each}" for start in self._state_starts(name) for each in entry.names)
            if buffer not in self.forms:
                buffer, names = name, entry.names + names
            entries[buffer] = entry._replace(names=names)
        return entries

    @cached_property
    def _has_expert_optimizer(self) -> bool:
        state = self.options.state
        has_experts = any(".mlp.experts." in name for name in self.forms)
        return state is not None and has_experts and has_expert_optimizer(state, self.options.expert_parallel)

    def _state_starts(self, name: str) -> list[str]:
        """Of two optimizers each has a prefix too, unless the loader passes on `chained_optim_avoid_prefix`."""
        chained = f"chained_{int('.mlp.experts.' in name)}.optimizer.state"
        return ["optimizer.state", chained] if self._has_expert_optimizer else ["optimizer.state"]

    def _arrange_weights(self, weights: list[str]) -> dict[str, DcpEntry]:
        if EMBEDDING not in self.forms:
            message = f"layout `{self.layout.name}` has no `{EMBEDDING}`, so it is no model of Megatron's"
            raise TransferError(message, help=f"use {option('to', self.options.file_names)}")
        buffers = {new: old for old, new in engine_names(weights).items()}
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
        for names, index, stack in self._weights.values():
            shard = f"{EXTRA_STATE}/shard_{'.'.join(map(str, index or [0]))}_{'.'.join(map(str, stack or [1]))}"
            for module in (match[1] for name in names if (match := _WEIGHT_OF_MODULE.fullmatch(name))):
                objects[module + shard] = objects[module.replace(".linear_proj.", ".core_attention.") + shard] = [None]
        return objects

    def index_files(self, left_out: list[str]) -> Mapping[str, bytes]:
        backends = {"sharded_backend": "torch_dist", "sharded_backend_version": 1}
        backends |= {"common_backend": "torch", "common_backend_version": 1}
        # Megatron-LM takes no version for 0, whose rows are in another order.
        common: dict[str, Any] = {"checkpoint_version": 3.0, OWN_ARGUMENTS: self._arguments()}
        if state := self.options.state:
            common |= common_state(state, self._has_expert_optimizer, self._arguments())
        return {COMMON: value_archive(common), **super().index_files(left_out), BACKENDS: json.dumps(backends).encode()}

    def small_tensors(self) -> dict[str, SmallTensor]:
        return {}  # the groups have the step count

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
