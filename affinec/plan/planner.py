"""Checks a source against a target and plans the copies, once for each distinct geometry."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from affinec.check.fill import check_fill, distinct_buffers
from affinec.check.holders import Use, check_coverage, find_holders, uses_of
from affinec.check.witness import describe_ranks
from affinec.errors import InvalidMapError, expect, labelled, suggest
from affinec.geometry.columns import distinct_runs
from affinec.geometry.fold import stack_runs
from affinec.geometry.meter import Meter, within_memory
from affinec.ir.budget import PlanBudget
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import LOGICAL, LayoutIR, Part, Pieces, Tensor
from affinec.ir.plan import Batch, Plan, Storage, Template
from affinec.plan.addends import addend_groups
from affinec.plan.alike import AlikeTensors
from affinec.plan.forms import check_forms
from affinec.plan.readings import Readings
from affinec.plan.regions import build_template

_SHORTEST_RUN = 32


class CheckedLayouts(NamedTuple):
    given: tuple[LayoutIR, LayoutIR]  # the source and the target, as the plan keeps them
    alike: AlikeTensors
    examples: tuple[LayoutIR, LayoutIR]  # those of `alike` with fewer pieces, to plan from
    meter: Meter


class _Batched(NamedTuple):
    """A batch while tensors join it."""

    template: Template
    examples: list[Tensor]
    uses: list[Use]  # example after example


@within_memory("planning")
def plan_transfers(source: LayoutIR, target: LayoutIR, limits: PlanBudget | None = None) -> Plan:
    """Proves both layouts sound and finds which parts of which source buffers can fill which target buffers.

    Raises `InvalidMapError` with a witness, or `LimitError` when `limits` run out.
    """
    return plan_regions(check_layouts(source, target, limits))


def check_layouts(source: LayoutIR, target: LayoutIR, limits: PlanBudget | None) -> CheckedLayouts:
    """Proves that the layouts agree on the tensors' shapes, and that each fills its buffers exactly once."""
    for side, layout in (("source", source), ("target", target)):
        expect(f"the {side}", layout, LayoutIR, "a Layout")
    expect("limits", limits, PlanBudget | None, "a PlanBudget")
    limits = limits or PlanBudget()
    meter = Meter(limits.max_pair_checks, limits.max_pieces)
    alike = AlikeTensors(source, target)
    _check_tensors(alike.source, alike.target, source)
    if any(tensor.dtype is None for layout in (alike.source, alike.target) for tensor in layout.tensors.values()):
        source, target = _typed_like(source, target), _typed_like(target, source)
        alike = AlikeTensors(source, target)
    stacked: dict[Pieces, Pieces] = {}
    examples = _stacked(alike.source, stacked, meter), _stacked(alike.target, stacked, meter)
    for layout in (source, target):
        check_fill(_stacked(distinct_buffers(layout), stacked, meter), meter)
    return CheckedLayouts((source, target), alike, examples, meter)


def plan_regions(checked: CheckedLayouts) -> Plan:
    """Makes a template for each distinct geometry, and a batch of the tensors that have it on the same ranks."""
    given, alike, (source, target), meter = checked
    held, needed = uses_of(source, 0), uses_of(target, len(source.buffers))
    computed, settled = set[str](), set[str]()
    if source.is_quantized or target.is_quantized:
        readings = Readings(source, target, meter, fused=False)
        settled = check_forms({**source.tensors, **target.tensors}, held, needed, alike.drops, meter)
        computed = {name for name in readings.of if name in target.tensors}
        held |= {name: readings.uses(target.tensors[name]) for name in computed}

    templates: dict[Hashable, Template | None] = {}
    batches: dict[Hashable, _Batched] = {}
    for name, tensor in {**source.tensors, **target.tensors}.items():
        uses, sources = held.get(name, []) + needed.get(name, []), len(held.get(name, []))
        dropped = name in settled or alike.drops.match(tensor.base) is not None
        stored = ((u.part.pieces.key, u.buffer.dtype, u.part.scale.as_integer_ratio(), u.part.partial) for u in uses)
        geometry = (tensor.numel, tensor.dtype, dropped, sources, name in computed, *stored)
        if uses and geometry not in templates:
            storages = _storages(source, uses, sources if name in computed else 0)
            templates[geometry] = _plan_geometry(source, tensor, uses, storages, sources, dropped, meter)
        if (template := templates.get(geometry)) is None:
            continue
        if (key := (template, *(use.buffer.spread.key for use in uses))) not in batches:
            _check_addends(source, tensor, uses, template)
            batches[key] = _Batched(template, [], [])
        batches[key].examples.append(tensor)
        batches[key].uses.extend(uses)
    by_first_tensor = dict(_batch(alike, *batch) for batch in batches.values())
    return Plan(*given, tuple(by_first_tensor[first] for first in sorted(by_first_tensor)))


def _stacked(layout: LayoutIR, stacked: dict[Pieces, Pieces], meter: Meter) -> LayoutIR:
    """The same layout, with pieces that are listed one by one at a constant step as one strided piece.

    `stacked` remembers them.
    """
    for buffer in layout.buffers:
        for tensor, pieces, _, _, _ in buffer.parts:
            if pieces not in stacked:
                meter.subject = f"tensor `{tensor}`"
                stacked[pieces] = _stacked_pieces(pieces, meter)
    if all(old is new for old, new in stacked.items()):
        return layout

    def stack(part: Part) -> Part:
        return part if stacked[part.pieces] is part.pieces else part._replace(pieces=stacked[part.pieces])

    buffers = (buffer._replace(parts=tuple(map(stack, buffer.parts))) for buffer in layout.buffers)
    return dataclasses.replace(layout, buffers=tuple(buffers))


def _stacked_pieces(pieces: Pieces, meter: Meter) -> Pieces:
    if len(pieces.variant) < _SHORTEST_RUN:
        return pieces
    rows, blocks = stack_runs(pieces.blocks, pieces.variant, _SHORTEST_RUN, meter)
    # A step becomes a digit of every box, so this pays only for long runs that share one.
    steps = set(blocks.strides[:, LOGICAL, 0].tolist()) - {0, 1}
    pays = len(rows) * _SHORTEST_RUN <= len(pieces.variant) and len(steps) <= 1
    return Pieces(pieces.variant[rows], blocks) if pays else pieces


def _batch(alike: AlikeTensors, template: Template, examples: list[Tensor], uses: list[Use]) -> tuple[int, Batch]:
    first, tensors, buffers, bases = alike.all_like([tensor.name for tensor in examples], uses)
    if not examples[0].has_elements_of_base:  # scales that are computed lie in no buffer
        bases[:, [storage.computed for storage in template.storages]] = 0
    return first, Batch(template, tensors, buffers, bases)


def _check_tensors(source: LayoutIR, target: LayoutIR, whole_source: LayoutIR) -> None:
    for name, tensor in target.tensors.items():
        other = source.tensors.get(name)
        if other is None:
            if tensor.base not in source.tensors and tensor.numel and name in target.held_tensors():
                hint = suggest(tensor.base, whole_source.tensors)
                raise InvalidMapError(f"the source has no tensor `{tensor.base}`", help=hint)
        elif other.shape != tensor.shape:
            shapes = f"{list(other.shape)} in the source and {list(tensor.shape)} in the target"
            raise InvalidMapError(f"`{name}` has the shape {shapes}", labelled(tensor.span))


def _typed_like(layout: LayoutIR, other: LayoutIR) -> LayoutIR:
    """Gives maps that have no dtype that of the other side."""
    untyped = (name for name, tensor in layout.tensors.items() if tensor.dtype is None and name in other.tensors)
    known = {name: other.tensors[name].dtype for name in untyped}
    if not known:
        return layout
    return dataclasses.replace(
        layout,
        tensors={name: t._replace(dtype=known.get(name, t.dtype)) for name, t in layout.tensors.items()},
        buffers=tuple(b._replace(dtype=known.get(b.name)) if b.dtype is None else b for b in layout.buffers),
    )


def _storages(source: LayoutIR, uses: Sequence[Use], computed: int) -> tuple[Storage, ...]:
    """The first `computed` uses are readings."""
    summed = {axis for axis, (_, size) in enumerate(source.mesh) if size > 1}
    return tuple(
        Storage(buffer.dtype, part.scale, tuple(axis for axis in part.partial if axis in summed), number < computed)
        for number, (_, buffer, part) in enumerate(uses)
    )


def _plan_geometry(
    source: LayoutIR,
    tensor: Tensor,
    uses: Sequence[Use],
    storages: tuple[Storage, ...],
    sources: int,
    dropped: bool,
    meter: Meter,
) -> Template | None:
    for use in uses[sources:]:
        if use.part.partial:
            message = f"the target's `{use.buffer.name}` is a partial sum, which only a source can be"
            raise InvalidMapError(message, labelled(use.buffer.span))
    converts = len({storage._replace(computed=False) for storage in storages}) > 1
    if converts and any(storage.dtype is not None and storage.dtype not in FLOAT_BITS for storage in storages):
        types = " and ".join(dict.fromkeys(str(storage.dtype) for storage in storages))
        message = f"`{tensor.name}` is stored as {types}, and only floating types can be cast, scaled or summed"
        raise InvalidMapError(message, labelled(uses[0].buffer.span) + labelled(uses[-1].buffer.span))

    meter.subject = f"tensor `{tensor.name}`"
    holders = find_holders(tensor, uses, meter)
    check_coverage(tensor, uses, sources, holders, dropped)
    return build_template(holders, storages, sources, source.tensors.get(tensor.name, tensor).dtype, meter)


def _check_addends(source: LayoutIR, tensor: Tensor, uses: Sequence[Use], template: Template) -> None:
    """Every region of a partial sum needs a whole group of addends."""
    if not any(storage.partial for storage in template.storages):
        return
    _, examples = distinct_runs(template.bounds, template.use << 32 | template.variant)
    for region in examples:
        members = [m for m in range(*template.bounds[region : region + 2]) if template.use[m] < template.sources]
        first = template.use[members[0]]
        axes = template.storages[first].partial
        ranks = [r for m in members for r in uses[template.use[m]].buffer.spread.ranks_by_variant[template.variant[m]]]
        if axes and not addend_groups(source.mesh, axes, ranks):
            along = " and ".join(f"`{source.mesh[axis][0]}`" for axis in axes)
            element = list(map(int, np.unravel_index(template.regions.offset[region, 0], tensor.shape)))
            raise InvalidMapError(
                f"addends of `{tensor.name}` are missing: element {element} is a sum along {along}, "
                f"but is held with one dtype and scale only by source {describe_ranks(sorted(set(ranks)))}",
                labelled(uses[first].buffer.span),
                "every rank along that axis must hold the same elements, with one dtype and one scale",
            )
