"""`load_into`: from a checkpoint straight into the tensors of one process."""

import math
import warnings
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from affinec.api.checkpoints import patterns, without_dtype
from affinec.api.optimizers import OptimizerLoad, Progress
from affinec.api.peft_targets import has_lora_layers, loads_of
from affinec.checkpoint.decide.adapters import AdapterUse, with_adapter_applied
from affinec.checkpoint.decide.conversion import identified, read_weights
from affinec.checkpoint.decide.layouts import Input, Opened, PathText
from affinec.checkpoint.decide.pairing import pair
from affinec.checkpoint.decide.quantizing import read_quantized
from affinec.checkpoint.decide.weights import Choices, Weights
from affinec.checkpoint.execute.replicas import describe_conflicts, differing, readers_of_replicas
from affinec.checkpoint.execute.workers import memory_beside_caller
from affinec.checkpoint.load import load, readers_of
from affinec.cluster.torch_private import with_counters
from affinec.engines.table import BlockCopies, BlockWork, BoundCopies, Copies, Engine
from affinec.errors import (
    AffinecError,
    FormatError,
    InvalidMapError,
    ModelWarning,
    TransferError,
    caller_keywords,
    some,
)
from affinec.formats.base import Checkpoint, refuse_unpublished
from affinec.geometry.columns import Ints, ints
from affinec.geometry.meter import collector_paused
from affinec.ir.budget import whole_number
from affinec.ir.dtypes import FLOAT_BITS, DType, as_dtype
from affinec.ir.layout import Buffer, LayoutIR
from affinec.ir.plan import Plan
from affinec.layouts.dsl.config import config_value
from affinec.layouts.dtensor.describe import describe
from affinec.layouts.dtensor.group_state import Description, GroupState
from affinec.layouts.dtensor.live_state import LiveState
from affinec.layouts.dtensor.megatron_run import fitted_to_modules
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.presets.quantizing import options_of, quantizing
from affinec.layouts.presets.specs import Preset
from affinec.lower.gather import LoadCopier
from affinec.lower.spaces import Bytes, Shards
from affinec.model.config_differences import refuse_another_model
from affinec.model.mismatch import within_modules
from affinec.model.tensor_map import TensorMap
from affinec.model.transformers.buffers import computed_buffers, set_buffers
from affinec.model.transformers.child import one_child
from affinec.plan.planner import plan_transfers
from affinec.quant.configs import quantized_as
from affinec.quant.derived import as_declared, filled_from, half_dtype, settings_of, under_file_names, with_derived
from affinec.quant.recognise import (
    Quantized,
    calibrated_alone,
    chosen_rule,
    find_quantization,
    further_components,
    is_calibrated,
    quantization_of_buffers,
)
from affinec.quant.scheme import Scheme
from affinec.quant.unscaled import check_unscaled_casts, refuse_ignored_scales, require_scales
from affinec.runtime import devices
from affinec.runtime.bind.aliasing import overlapping
from affinec.runtime.bind.buffers import TensorSpace, buffer_fault, torch_dtype

_KEYWORDS = (
    "config",
    "prefix",
    "from_",
    "ignore",
    "allow_mismatch",
    "allow_unscaled",
    "adapter",
    "base_only",
    "optimizer",
    "quantize",
)


def load_into(
    checkpoint: PathText,
    target: Any,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    preset: str | None = None,
    rank: int | None = None,
    device: torch.device | str | None = None,
    strict: bool | None = None,
    ignore: Sequence[str] = (),
    quantize: str | None = None,
    allow_mismatch: bool = False,
    allow_unscaled: bool = False,
    adapter: PathText | None = None,
    base_only: bool = False,
    config: object = None,
    prefix: str | None = None,
    from_: str | None = None,
) -> Progress | None:
    """Fills a module or a state dict from any checkpoint that `convert` reads, and reads only what it holds.

    `target` has DTensors and whole tensors, or the buffers of one `rank` of a `preset`. With a preset, an empty dict
    gets new buffers on `device`. It is no collective: each process loads on its own.

    A module's `optimizer` is filled too, and then the result says how far the run had come.
    """
    if preset is None and (rank is not None or device is not None):
        raise AffinecError("`rank` and `device` are for a `preset`; without one, the tensors say where they are")
    if preset is None and allow_mismatch:
        raise AffinecError("`allow_mismatch` is for a `preset`; `ignore` leaves tensors of the target alone")
    if optimizer is not None and (preset is not None or base_only):
        raise AffinecError("`optimizer` resumes a whole module, so it does not go with `preset` or `base_only`")
    if target is None:
        raise AffinecError("the target must be a module or a state dict, not None")
    state = LiveState(target, "target", patterns("ignore", ignore))
    state.read()
    refuse_ignored_scales(state.ignored, state, "`ignore`")
    choices = Choices(allow_mismatch=allow_mismatch, allow_unscaled=allow_unscaled)
    progress = None
    with caller_keywords(_KEYWORDS), collector_paused():
        input = Input.of(checkpoint, prefix, from_, config=config, adapter=adapter, with_state=optimizer is not None)
        opened = input.open(state.config, lazy=True)
        refuse_unpublished(opened.checkpoint.unpublished, state.ignore)
        refuse_another_model(opened.config, state.model_config, "checkpoint")
        buffers = [(m, computed_buffers(m, lambda n: n in state or state.ignores(n))) for m in state.whole_models]
        with input.naming_config(opened.checkpoint), one_child():
            if preset is None:
                fills = []  # all are checked before any is written
                for source, part in _loads(opened, input, state, base_only):
                    fills.append(
                        _planned(source, part, bool(state.config), strict, allow_unscaled, optimizer, quantize)
                    )
                for fill in fills:
                    progress = fill()
            else:
                opened = with_adapter_applied(opened, input, base_only, AdapterUse(memory_beside_caller()))
                to = replace(Preset.parse(preset), as_typed=preset)
                _load_preset(opened, state, to, rank, device, choices, quantize)
    for module, values in buffers:
        set_buffers(module, values)
    return progress


def _loads(opened: Opened, input: Input, state: LiveState, base_only: bool) -> list[tuple[Opened, LiveState]]:
    # A model's own config says best what its tensors are called, and the checkpoint's how they are stored.
    config = quantized_as(state.config or opened.config, opened.config)
    if has_lora_layers(state) and not input.with_state:
        return loads_of(opened._replace(config=config), input, state, base_only)
    # But a merge must know of the stored model's tie, which a target lacks if the adapter undoes it.
    if config_value(config, "tie_word_embeddings") == config_value(opened.config, "tie_word_embeddings"):
        opened = opened._replace(config=config)
    merged = with_adapter_applied(opened, input, base_only, AdapterUse(memory_beside_caller()))
    return [(merged._replace(config=config) if state.config and merged.config else merged, state)]


def _planned(
    opened: Opened,
    state: LiveState,
    has_config: bool,
    strict: bool | None,
    allow_unscaled: bool,
    optimizer: torch.optim.Optimizer | None,
    quantize: str | None,
) -> Callable[[], Progress | None]:
    """Pairs the tensors, and returns what fills them."""
    if not (tensors := state.tensors()):
        if not state:
            raise AffinecError("the target has no tensors", help="name a `preset` to have an empty dict filled")
        saved = opened.checkpoint.state  # this process is outside the meshes of its DTensors
        return lambda: Progress(saved.steps_taken(), saved.scheduler) if saved else None
    entries, position = describe(state, tensors)
    if sums := [entry.name for entry in entries if entry.placement.partial]:
        raise InvalidMapError(f"the target's `{sums[0]}` is Partial", help="make it Replicate or Shard")
    same_memory = {entry.name: entry.tied_to for entry in entries if entry.tied_to != entry.name}
    apart = Description([entry._replace(tied_to=entry.name) for entry in entries], {0: position})
    layout = state_layout(GroupState("target", [apart], None, {}, []), tensor_map=TensorMap())

    weights = Weights(opened.checkpoint, opened.layout, opened.config)
    weights, layout, rule = _with_schemes(weights, layout, state, quantize)
    paired = pair(weights, layout, same_memory, thorough=strict is not False)
    source, layout = paired.source, _filled_from(paired.source, paired.target, state, rule)
    unused = [name for name in paired.unused if not state.ignores(name) and name not in state]
    if unused and strict is not False:
        text = f"{opened.checkpoint.path} has {some(unused)}, which the target lacks"
        # transformers loads a model's body from the files of one with another head.
        in_layers = any(part.isdigit() for name in unused for part in name.split("."))
        only_heads = has_config and not in_layers and not within_modules(unused, layout.tensors)
        if strict or not only_heads:
            help = (
                "if it is a part of the model, such as a pipeline stage, pass strict=False; else name them in `ignore`"
            )
            raise InvalidMapError(text, help=help)
        warnings.warn(f"{text}; strict=False says that this is meant", ModelWarning, stacklevel=3)
    check_unscaled_casts(source, layout, opened.config, allow_unscaled)
    resumed = None if optimizer is None else OptimizerLoad(optimizer, state, opened.checkpoint, paired, strict)
    if resumed:
        source, layout, tensors = resumed.source, resumed.target, tensors | resumed.tensors
    _refuse_other_replicas(opened.checkpoint, plan := plan_transfers(source, layout))

    def fill() -> Progress | None:
        _fill(opened.checkpoint, plan, 0, tensors, state)
        return resumed.finish() if resumed else None

    return fill


def _with_schemes(
    weights: Weights, target: LayoutIR, state: LiveState, quantize: str | None
) -> tuple[Weights, LayoutIR, Scheme | None]:
    """Both sides with the components of their weights joined, and the rule to quantize by."""
    found = quantization_of_buffers(target.forms, state.config, weights.config)
    rule = chosen_rule(quantize, found)
    joined = read_quantized(weights, Preset("hf", {"fp8": 0}), None)
    if found and (not found.scheme or joined.quantization):  # it can only be copied
        return replace(weights, layout=under_file_names(weights.layout)), target, rule
    if found and found.scheme:
        target = require_scales(with_derived(target, found.scheme, found.weights, DType.f32), {}, "target")
    return joined, target, rule


def _filled_from(source: LayoutIR, target: LayoutIR, state: LiveState, rule: Scheme | None) -> LayoutIR:
    """The target keeps those scales of activations that the source lacks, or has for another scheme."""
    if not target.is_quantized:
        return target
    stored, wanted = (each.scheme if each else None for each in map(settings_of, (source, target)))
    kept = calibrated_alone(target.tensors, wanted, source.tensors, stored)
    buffers = tuple(buffer for buffer in target.buffers if not any(part.tensor in kept for part in buffer.parts))
    rounding = half_dtype({name: as_dtype(each.dtype) for name, each in state.tensors().items()}, state.config)
    return filled_from(source, replace(target, buffers=buffers), rounding, rule)


def _preset_as_given(preset: Preset, opened: Opened, found: Quantized | None, quantize: str | None) -> Preset:
    """With the scheme that was `found` in the buffers that were given."""
    stored = find_quantization(opened.config, under_file_names(opened.layout).forms)
    wanted = chosen_rule(quantize, found) or (found and found.scheme)
    if preset.quantizes is not None or (found and not wanted):
        return preset
    if not wanted:
        return replace(preset, options={"fp8": 0, **preset.options}) if stored and stored.scheme else preset
    is_copy = quantize is None and stored and stored.scheme and stored.scheme.stores_like(wanted)
    return preset if is_copy else replace(preset, options={**options_of(wanted), **preset.options})


def _load_preset(
    opened: Opened,
    state: LiveState,
    preset: Preset,
    rank: int | None,
    device: torch.device | str | None,
    choices: Choices,
    quantize: str | None,
) -> None:
    preset, dtype = without_dtype(fitted_to_modules(preset, state.modules, opened.config))
    stored = under_file_names(opened.layout).forms
    tensors = state.tensors()
    forms = {name: (as_dtype(each.dtype), tuple(each.shape)) for name, each in tensors.items()}
    found = quantization_of_buffers(forms, state.config, opened.config)
    if state and preset.knows_scales:
        preset = _preset_as_given(preset, opened, found, quantize)
    elif quantize is not None:
        preset = quantizing(preset, quantize)
    # A tensor of the model is needed to lay out the preset, even if its buffer is ignored.
    ignored = [name for name in stored if state.ignores(name)]
    model = identified(Weights(opened.checkpoint, opened.layout, opened.config)).model if ignored else None
    needed = model.placed.union(model.shapes) if model else frozenset()
    of_needed = {name for weight, *names in further_components(stored) if weight in needed for name in names}
    ignored = [name for name in ignored if name not in needed and name not in of_needed]
    choices = choices._replace(dtype=dtype, ignore=ignored)
    weights, layout = read_weights(opened, preset, choices, memory_beside_caller())
    rank = _rank_in(layout, preset, rank)
    if state:
        if layout.is_quantized and dtype is None:
            layout = as_declared(_filled_from(weights.layout, layout, state, preset.scheme if quantize else None))
        _refuse_strangers(layout, rank, state, has_scheme=bool(found and found.scheme))
        if dtype is None:
            layout = layout if weights.quantization else _in_dtypes_of(tensors, layout)
            check_unscaled_casts(weights.layout, layout, opened.config, choices.allow_unscaled)
    elif isinstance(state.given, MutableMapping):
        shapes = ((buffer, buffer.shapes[variant]) for _, buffer, variant in layout.held_by(rank))
        tensors = {b.name: torch.empty(shape, dtype=torch_dtype(b), device=device or "cpu") for b, shape in shapes}
    else:
        raise AffinecError("the target has no tensors", help="pass a dict to have it filled")
    for text in weights.warnings:
        warnings.warn(text, ModelWarning, stacklevel=3)
    plan = plan_transfers(weights.layout, layout)
    if not choices.allow_mismatch:
        _refuse_other_replicas(opened.checkpoint, plan)
    _fill(opened.checkpoint, plan, rank, tensors, state)
    if not state and isinstance(state.given, MutableMapping):
        state.given.update(tensors)


def _refuse_other_replicas(checkpoint: Checkpoint, plan: Plan) -> None:
    """Only one replica is loaded, so the others must be the same."""
    readers = readers_of_replicas(plan) if plan.source.size > 1 else []
    if readers and (found := differing(readers, checkpoint, readers_of(checkpoint))):
        raise FormatError(
            describe_conflicts(found),
            help="check that the files are of one step. `affinec convert --allow-mismatch` takes the first of the two",
        )


def _rank_in(layout: LayoutIR, preset: Preset, rank: int | None) -> int:
    if rank is not None:
        return whole_number(rank, f"the rank in `{preset}`", 0, layout.size - 1)
    if layout.size == 1:
        return 0
    if dist.is_initialized() and dist.get_rank() in layout.processes:
        return layout.processes.index(dist.get_rank())
    raise AffinecError(f"`{preset}` has {layout.size} ranks", help="say which to load with `rank=`")


def _refuse_strangers(layout: LayoutIR, rank: int, state: LiveState, has_scheme: bool) -> None:
    """The tensors that were given must be the preset's buffers. A target in a scheme may have calibrated scales too."""
    held, (entries, _) = layout.shapes(rank), describe(state, state.tensors(), with_placements=False)
    entries = [entry for entry in entries if not (has_scheme and is_calibrated(entry.name))]
    known = {entry.tied_to for entry in entries if entry.name in held}  # a second name of one's memory is no stranger
    if strangers := [entry.name for entry in entries if entry.tied_to not in known]:
        message = f"the target has {some(strangers)}, which rank {rank} of `{layout.name}` does not hold"
        raise InvalidMapError(message, help="name them in `ignore` to leave them alone")


def _in_dtypes_of(tensors: Mapping[str, torch.Tensor], layout: LayoutIR) -> LayoutIR:
    def cast(buffer: Buffer) -> Buffer:
        dtype = as_dtype(tensors[buffer.name].dtype) if buffer.name in tensors else buffer.dtype
        return buffer._replace(dtype=dtype) if dtype in FLOAT_BITS and buffer.dtype in FLOAT_BITS else buffer

    return replace(layout, buffers=tuple(map(cast, layout.buffers)))


def _fill(checkpoint: Checkpoint, plan: Plan, rank: int, tensors: Mapping[str, torch.Tensor], state: LiveState) -> None:
    """Checks every tensor, and then fills those of each device. They are those of `state`, unless that is empty."""
    held = [each for each in plan.target.held_by(rank) if each[1].name not in state.ignored]
    for _, buffer, variant in held:
        fault = buffer_fault(tensors[buffer.name], buffer, variant, True) if buffer.name in tensors else "is missing"
        if fault:
            raise TransferError(f"target buffer `{buffer.name}` {fault}")
    held = [(number, buffer, variant) for number, buffer, variant in held if math.prod(buffer.shapes[variant])]
    _refuse_overlaps([(buffer, tensors[buffer.name]) for _, buffer, _ in held])

    shards, by_device = Shards(plan.target), dict[str, list[tuple[int, Buffer, int]]]()
    numbers = shards.number(ints([number for number, _, _ in held]), rank).tolist()
    for shard, (_, buffer, variant) in zip(numbers, held, strict=True):
        by_device.setdefault(devices.device_name(tensors[buffer.name]), []).append((shard, buffer, variant))
    written = [state.get(buffer.name, tensors[buffer.name]) for _, buffer, _ in held]
    torch.autograd.graph.increment_version(with_counters(written))
    try:
        for name, mine in by_device.items():
            memory = TensorSpace({shard: tensors[buffer.name].detach() for shard, buffer, _ in mine}, len(shards))
            load(checkpoint, plan, mine, memory, LoadCopier() if name == devices.HOST else _GpuCopier(name))
    except AffinecError as error:  # a value overflows, or a file is damaged or has changed
        message = f"{error.message}; the target may be partly written"
        raise TransferError(message, help=error.help, targets_touched=True) from None


def _refuse_overlaps(held: Sequence[tuple[Buffer, torch.Tensor]]) -> None:
    """Two buffers may be one memory only where they hold the same, as the two names of a tied tensor do."""

    def contents(buffer: Buffer, tensor: torch.Tensor) -> object:
        return buffer.parts, buffer.spread, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    for one, other in overlapping(dict(enumerate(tensor for _, tensor in held))):
        if contents(*held[one]) != contents(*held[other]):
            names = f"`{held[one][0].name}` and `{held[other][0].name}`"
            raise TransferError(f"target buffers {names} share memory", help="give one of them memory of its own")


class _GpuCopier(LoadCopier):
    """Files are read into pinned memory, from which the GPU's engine copies and casts, on the caller's stream."""

    reads_any_memory = False

    def __init__(self, name: str) -> None:
        self._device = devices.open_device(name)
        self._stream = self._device.current_stream()

    def allocate(self, nbytes: int) -> Bytes:
        return self._device.allocate(nbytes, on_host=True).numpy()

    def run(self, keys: Ints, copies: Copies) -> None:
        self._run(lambda engine: engine.bind(copies, ints([0, len(copies)])))

    def run_blocks(self, copies: BlockCopies) -> None:
        self._run(lambda engine: engine.bind_blocks(copies, ints([0, len(copies)]), BlockWork.WRITE))

    def _run(self, bind: Callable[[Engine], BoundCopies]) -> None:
        with self._device.using(self._stream):
            launches = bind(self._device.engine)
            launches.run(0)
            self._device.synchronize()  # the next read overwrites the pinned memory
