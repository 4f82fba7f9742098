"""Opens a live model as the input of a conversion."""

import copy
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from affinec.api.save.trainer_state import gather_trainer_state
from affinec.api.state_dicts import published_layout
from affinec.checkpoint.convert import Request
from affinec.checkpoint.decide.adapters import as_base
from affinec.checkpoint.decide.layouts import Input, Opened
from affinec.checkpoint.decide.located import LocatedLayout
from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.errors import InvalidMapError, SpecError, some
from affinec.files.text import read_text
from affinec.formats.base import Checkpoint
from affinec.formats.live import LiveCheckpoint
from affinec.ir.layout import LayoutIR
from affinec.layouts.dsl.load import load_spec_of_files
from affinec.layouts.dtensor.exchange import gather_sides
from affinec.layouts.dtensor.live_state import LiveState, Weights
from affinec.layouts.dtensor.megatron_run import live_settings
from affinec.layouts.dtensor.modules import ModuleReader, settle
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.presets.megatron_settings import RunSettings
from affinec.model.peft_files import PeftName
from affinec.model.tensor_map import TensorMap
from affinec.model.transformers.installed import class_name
from affinec.model.wrappers import without_inserted


class LiveInput:
    """All processes make one together. `input.path` is an empty folder of this process's own."""

    def __init__(
        self, control: Control, source: Weights, input: Input, request: Request, optimizer: Any, scheduler: Any
    ) -> None:
        self._input, self._process = input, control.process
        with all_or_none(control):
            if callable(source) and not isinstance(source, torch.nn.Module):
                source = source()
            parts = list(source.modules()) if isinstance(source, torch.nn.Module) else []
            _write_configs(parts, input)
            # The extra state of Megatron's kernels is no weight, and its checkpoints are read without it too.
            live = LiveState(source, "source", ["*._extra_state"] if input.preset else [])
            adapted = next((part for part in parts if hasattr(part, "peft_config")), None)
            if adapted and (input.with_state or request.options.file_names == "adapter" or request.choices.base_only):
                live = _with_adapter_apart(source, adapted, input)
            config = input.config_of(Checkpoint(input.path, None))
        preset = str(input.preset) if input.preset else None
        self._live, self._state = live, gather_sides(control, {"source": (live, preset)}, config)["source"]
        self._trainer, roles = gather_trainer_state(control, optimizer, scheduler, live)
        self.values: dict[str, Any] = live | live.merged | roles
        """By key, as a transfer takes them."""

    def is_one_memory(self, keys: Collection[str]) -> bool:
        return len({self._state.tied[key][0] for key in keys}) == 1

    def open(self, unequal: Collection[str]) -> tuple[LiveCheckpoint, Opened]:
        """`unequal` is as in `LiveCheckpoint`."""
        input, config, (layout, target) = self._input, self._state.config, self._layouts()
        checkpoint = LiveCheckpoint(input.path, layout, unequal)
        checkpoint.preset = str(input.preset) if input.preset else None
        if any(entry.placement.merged for each in self._state.descriptions for entry in each.entries):
            checkpoint.merged_adapter = checkpoint
        if settings := live_settings(self._live.modules):
            checkpoint.settings = RunSettings("the source's Megatron model", settings)
        opened = Opened(checkpoint, layout, config, target)
        if input.prefix and not target:
            checkpoint.prefix = checkpoint.model_prefix = input.prefix
            names = {name: short for short, name in checkpoint.select(list(layout.tensors)).items()}
            opened = as_base(opened, LocatedLayout.of(checkpoint, layout).only(names))
        if self._trainer:
            checkpoint.add_state(opened.layout, self._trainer)
        return checkpoint, opened

    def _layouts(self) -> tuple[LayoutIR, LayoutIR | None]:
        """Its own, and the target of a spec."""
        input, state = self._input, self._state
        if input.spec:
            text, asked_for = read_text(input.spec, SpecError), bool(input.config or input.config_path)
            spec = load_spec_of_files(text, input.params, str(input.spec), state.config, asked_for, self._check_held)
            return spec.source, spec.target
        if state.preset:
            return published_layout(state), None
        # Each name of a tie is a tensor, as in a trainer's checkpoint. Only the config can say that one is enough.
        apart = [d._replace(entries=[e._replace(tied_to=e.name) for e in d.entries]) for d in state.descriptions]
        return state_layout(replace(state, descriptions=apart), tensor_map=TensorMap()), None

    def _check_held(self, layout: LayoutIR) -> None:
        processes, prefix = layout.processes, self._input.prefix
        wanted = layout.shapes(processes.index(self._process)) if self._process in processes else {}
        held = {name: tuple(getattr(each, "base", each).shape) for name, each in self._live.tensors().items()}
        if prefix:
            raise InvalidMapError("`prefix` does not go with `spec`: pass the part of the model that the spec names")
        if odd := [name for name in held | wanted if held.get(name) != wanted.get(name, [None])[0]]:
            raise InvalidMapError(f"the source and layout `{layout.name}` differ in {some(odd)}")


def _write_configs(parts: list[torch.nn.Module], input: Input) -> None:
    """What `save_pretrained` writes beside the weights, if there is a model of transformers."""
    if (model := next((part for part in parts if hasattr(type(part), "can_generate")), None)) is None:
        return
    any_model: Any = model
    config = copy.deepcopy(any_model.config)
    config.architectures = [class_name(model) or type(model).__name__.removeprefix("FSDP")]
    config.dtype = any_model.dtype
    config.save_pretrained(input.path)
    if any_model.can_generate():
        any_model.generation_config.save_pretrained(input.path)
    if any_model._auto_class:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(model, input.path)


def _with_adapter_apart(module: Any, adapted: Any, input: Input) -> LiveState:
    """The model as its trainer would save it. The conversion takes the adapter or the base model from that."""
    layers = [part for part in adapted.modules() if hasattr(type(part), "merged")]
    if any(layer.merged for layer in layers):
        raise InvalidMapError("the adapter is merged into the base weights", help="call `unmerge_adapter()` first")
    if len(active := sorted({name for layer in layers for name in layer.active_adapters})) != 1:
        raise InvalidMapError(f"{len(active)} adapters are active in the layers", help="choose one with `set_adapter`")
    replace(adapted.peft_config[active[0]], inference_mode=True).save_pretrained(input.path)
    settle(module)
    state = ModuleReader(module, written=False).stored()
    state = {without_inserted(k): value for k, value in state.items() if PeftName.of(k).adapter in (None, *active)}
    return LiveState(state, unwrap=False, follows_owners=False)
