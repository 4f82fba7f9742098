"""Transfers between the state dicts of running processes.

Each process describes what it holds, all exchange the descriptions, and each compiles the same program from them.
"""

import contextlib
import re
from collections.abc import Collection, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import torch
import torch.distributed as dist

from affinec.api.live_quantized import QuantizedSides
from affinec.api.program import compile
from affinec.cluster.agreement import all_or_none, connected
from affinec.cluster.control import Control
from affinec.errors import AffinecError, InvalidMapError
from affinec.geometry.meter import collector_paused
from affinec.ir.budget import StagingBudget
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import LayoutIR, Spec
from affinec.ir.topology import Topology
from affinec.layouts.dtensor.exchange import gather_sides
from affinec.layouts.dtensor.group_state import GroupState
from affinec.layouts.dtensor.live_state import LiveState, LiveTarget, Weights
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.presets.specs import Preset, config_tensors, fitted_to_buffers, preset_layout, tensor_dtypes
from affinec.model.config_differences import refuse_another_model
from affinec.model.identify import Origin, identify
from affinec.model.pairing import identify_like
from affinec.model.tensor_map import Shapes
from affinec.model.wrappers import adapted_target_error, adapter_error, may_be_wrapped
from affinec.quant.unscaled import check_unscaled_casts, refuse_ignored_scales
from affinec.runtime.transfer import Transfer

_OF_QUANTIZED = re.compile(r"(scale|zero|g_idx|absmax|quant)[^.]*$")


@collector_paused()
def prepare_state_dicts(
    source: Weights = None,
    target: Weights = None,
    *,
    source_preset: str | None = None,
    target_preset: str | None = None,
    config: object = None,
    ignore: Sequence[str] = (),
    quantize: str | None = None,
    allow_unscaled: bool = False,
    budget: StagingBudget | None = None,
    topology: Topology | None = None,
    group: dist.ProcessGroup | None = None,
    timeout: float = 300,
    tag: str = "",
    **options: Any,
) -> Transfer:
    """Prepares a transfer from one model into another. Every process of the group calls it with what it holds.

    A side is a state dict, a module, a list of Megatron's chunks, or a function that returns one of these. It is read
    again before every run. It holds DTensors and whole tensors, or the buffers of a preset. The empty `target` of a
    process that has a rank of `target_preset` is filled with new buffers. Other keywords are those of `prepare`.
    """
    with connected(group, timeout, "state dicts", tag) as control:
        for unwrap in (False, True):  # a state dict keeps its wrappers' parts if the sides fit with them
            live_source = LiveState(source, "source", ignore, unwrap or not isinstance(source, Mapping))
            live_target = LiveTarget(target, "target", ignore, unwrap or not isinstance(target, Mapping))
            given = {"source": (live_source, source_preset), "target": (live_target, target_preset)}
            sides = gather_sides(control, given, config)
            if unwrap or not _needs_unwrapping(control, sides["source"], sides["target"], quantize):
                break
        with all_or_none(control):
            for ours, theirs in product(sides["source"].model_configs, sides["target"].model_configs):
                refuse_another_model(ours, theirs, "source")
            for live in (live_source, live_target):
                refuse_ignored_scales(live.ignored, live, "`ignore`")
            with _blaming_adapters(sides["source"], sides["target"]):
                spec = _spec(sides["source"], sides["target"], quantize)
            check_unscaled_casts(spec.source, spec.target, sides["source"].config, allow_unscaled)
            program = compile(spec, budget=budget, topology=topology)
            _ = program.digest  # `prepare` needs it before it can send heartbeats, and a large one takes seconds
            if sides["target"].preset and not live_target and control.process in spec.target.processes:
                _allocate(spec.target, control.process, target, live_source)
                live_target.read()
    return Transfer(
        program, live_source, live_target, group, timeout=timeout, tag=tag, refuses_overflow=True, **options
    )


def _needs_unwrapping(control: Control, source: GroupState, target: GroupState, quantize: str | None) -> bool:
    if not may_be_wrapped(source.entries) and not may_be_wrapped(target.entries):
        return False
    fits = False
    with all_or_none(control), contextlib.suppress(AffinecError):
        _spec(source, target, quantize)
        fits = True
    return not control.reduce(fits, all)


def published_layout(source: GroupState, files: Shapes | None = None) -> LayoutIR:
    """A source's layout over the tensors of the model's published files, or of some `files` that have other names."""
    if error := adapter_error(source.entries):
        raise error
    if source.preset:
        return _preset_source(source)
    if not files:
        model = identify(source.config, source.shapes, Origin.LIVE)
        return state_layout(source, wanted=model.shapes.keys() - model.tied.keys(), tensor_map=model.to_published)
    stored, model = identify_like(identify(source.config, files, Origin.LIVE), source.shapes)
    to_files = stored.to_published.inverse().only(model.found)
    return state_layout(source, wanted=files, tensor_map=model.to_published.then(to_files))


def _allocate(layout: LayoutIR, process: int, target: Weights, source: LiveState) -> None:
    rank = layout.processes.index(process)
    if not isinstance(target, MutableMapping):
        raise AffinecError(f"process {process} is rank {rank} of the target, so it must pass a dict, if an empty one")
    device = next((tensor.device for tensor in source.tensors().values()), None)
    for name, (shape, dtype) in layout.shapes(rank).items():
        target[name] = torch.zeros(shape, dtype=getattr(torch, str(dtype)), device=device)


@contextlib.contextmanager
def _blaming_adapters(source: GroupState, target: GroupState) -> Iterator[None]:
    """An adapter moves to a target that takes it. Where the sides do not fit, it is the likely cause."""
    try:
        yield
    except AffinecError:
        if (error := adapter_error(source.entries)) and not adapter_error(target.entries):
            raise error from None
        if not adapter_error(source.entries) and (error := adapted_target_error(target.entries)):
            raise error from None
        raise


def _preset_source(source: GroupState) -> LayoutIR:
    assert source.preset
    dtypes = {name: dtype for name, (dtype, _) in source.forms.items()}
    if "model.embed_tokens.weight" in source.tied.get("lm_head.weight", ()):
        del dtypes["lm_head.weight"]  # it is no tensor of its own
    config, preset = fitted_to_buffers(source.config, source.preset, {name: source.forms[name] for name in dtypes})
    return _on_processes(source, preset_layout(config, preset, tensor_dtypes(config, preset, dtypes)))


def _wanted_names(source: GroupState, target: GroupState) -> Collection[str]:
    """The names under which the target would have the tensors."""
    if target.preset and not _keeps_keys(source, target, target.preset):
        return config_tensors(target.config)
    return target.entries


def _keeps_keys(source: GroupState, target: GroupState, preset: Preset) -> bool:
    """Whether the target's preset holds the source's tensors as they are, and not as the model's files do."""
    return not preset.cuts_by_heads and bool(target.entries) and target.entries.keys() <= source.entries.keys()


def _spec(source: GroupState, target: GroupState, quantize: str | None) -> Spec:
    sides = QuantizedSides(source, target, quantize)
    source, target = sides.source, sides.target
    first = _preset_source(source) if source.preset else sides.source_layout(_wanted_names(source, target))
    if target.preset:
        first, second = sides.preset_layouts(first)
        return Spec(first, _on_processes(target, second), {})
    second = sides.target_layout(first)
    taken = {tensor.base for tensor in second.held_tensors().values()}
    for name, tensor in first.tensors.items():
        if tensor.numel and tensor.base not in taken:
            raise InvalidMapError(f"the source has `{name}`, which the target lacks", help=_surplus_help(name, source))
    return Spec(first, second, {})


def _surplus_help(name: str, source: GroupState) -> str:
    """All of the target is filled by now. But without its scales, a quantized weight would arrive as other numbers."""
    if _OF_QUANTIZED.search(name):
        return "it looks like a part of a quantized weight: both sides must be quantized alike"
    if name in source.entries:
        return f"if the target is meant to go without it, pass ignore=[{name!r}]"
    return "both sides must hold the same model"


def _unknown_help(name: str) -> str:
    """Only what is no weight may be ignored: a weight that is left out stays stale in the target."""
    if name.endswith("._extra_state"):
        return 'it is no weight: pass ignore=["*._extra_state"]'
    return "the model is not laid out as the preset says. For a running vLLM use `connect_vllm`; else write a spec"


def _on_processes(state: GroupState, layout: LayoutIR) -> LayoutIR:
    """A preset's layout on the processes that have its buffers, and in the dtypes of those."""
    assert state.preset
    options = state.preset.options
    processes = layout.processes if "at" in options else tuple(state.processes or state.named_by[: layout.size])
    if len(processes) != layout.size or not set(state.processes) <= set(processes):
        start = f" from process {processes[0]}" if "at" in options else ""
        raise InvalidMapError(
            f"`{state.preset}` has {layout.size} ranks{start}, "
            f"but the {state.side} is on the processes {state.processes or state.named_by}"
        )
    names = {buffer.name for buffer in layout.buffers}
    for name, tied in state.tied.items():
        if names.isdisjoint(tied):
            help = _unknown_help(name)
            raise InvalidMapError(f"the {state.side} has `{name}`, which `{state.preset}` does not know", help=help)

    buffers = []
    for buffer in layout.buffers:
        found = {entry.dtype for entry in state.entries.get(buffer.name, {}).values()}
        casts = "dtype" not in options and len(found) == 1 and {*found, buffer.dtype} <= FLOAT_BITS.keys()
        buffers.append(buffer._replace(dtype=found.pop()) if casts else buffer)
    return replace(layout, name=state.side, processes=processes, buffers=tuple(buffers))
