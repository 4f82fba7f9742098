"""Proves that the target leaves nothing behind of a tensor that is held in several forms, plain and quantized."""

import re
from collections.abc import Hashable, Mapping

from affinec.check.holders import Use, check_coverage, find_holders
from affinec.errors import InvalidMapError, labelled
from affinec.geometry.meter import Meter
from affinec.ir.layout import Tensor, components_of
from affinec.plan.grid import Grid
from affinec.plan.words import unpacked
from affinec.quant.scheme import Component

Uses = Mapping[str, list[Use]]


def check_forms(
    tensors: Mapping[str, Tensor], held: Uses, needed: Uses, drops: re.Pattern[str], meter: Meter
) -> set[str]:
    """An element arrives if it does in any form. Returns the tensors of which the target may now leave parts behind."""
    forms: dict[str, list[Tensor]] = {}
    for tensor in tensors.values():
        if tensor.derived:
            forms.setdefault(tensor.base, [tensors[tensor.base]]).append(tensor)
    settled, checked = set[str](), set[Hashable]()
    for name, (base, *derived) in forms.items():
        values = [base, *(tensor for tensor in derived if tensor.has_elements_of_base)]
        settled |= {base.name, *(tensor.name for tensor in derived)}
        if drops.match(name):
            continue
        sources, targets = (_as_elements(base, values, side, meter) for side in (held, needed))
        key = (base.numel, len(sources), *(use.part.pieces.key for use in sources + targets))
        if sources + targets and key not in checked:
            meter.subject = f"tensor `{name}`"
            check_coverage(base, sources + targets, len(sources), find_holders(base, sources + targets, meter), False)
            checked.add(key)
        wanted = [tensor for tensor in values if tensor.name in needed]
        for tensor in wanted:
            for scales in _scales_of(tensor, base):
                if scales not in needed:
                    message = f"the target holds `{tensor.name}` without its scales, and values alone mean nothing"
                    help = f'give it a buffer with `{scales}`, or say `drop "{name}"`'
                    raise InvalidMapError(message, labelled(needed[tensor.name][0].buffer.span), help)
                if len(wanted) == 1:  # then it holds all the values, and needs all the scales
                    settled.discard(scales)
    return settled


def _scales_of(values: Tensor, base: Tensor) -> list[str]:
    components = components_of(base, values.derived.quantization) if values.derived else {}
    return [components[each].name for each in (Component.SCALES, Component.GLOBAL_SCALE) if each in components]


def _as_elements(base: Tensor, forms: list[Tensor], side: Uses, meter: Meter) -> list[Use]:
    """The uses of some forms of a tensor, with pieces of the tensor itself."""
    uses = []
    for form in forms:
        grid = Grid.of(base.shape, form.derived.scheme) if form.derived else Grid(1, 1)
        for use in side.get(form.name, ()):
            uses.append(use._replace(part=use.part._replace(pieces=unpacked(use.part.pieces, grid, meter))))
    return uses
