"""Keeps a model from being taken for one that it only resembles."""

import warnings
from collections import Counter
from collections.abc import Mapping

from affinec.errors import ModelWarning, SpecError, first_few, suggest
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.dsl.load import load_layout
from affinec.layouts.dsl.syntax import SHIPPED
from affinec.layouts.presets.declarations import Tensors
from affinec.layouts.presets.family import Config, Family, family_of
from affinec.layouts.presets.models import ADD_A_FAMILY, WHAT_WORKS, model_if_known, untied_shapes
from affinec.layouts.presets.preset import Preset, names_in


def warn_of_no_family(config: Config, tensors: Tensors, preset: Preset) -> None:
    """For weights that a preset has laid out by their names alone."""
    if kind := config.get("model_type"):
        alike = next((name for name in names_in("families") if _declares(name, config, tensors)), None)
        advice = f"If it is right, add family={alike} to the preset; if not, " if alike else "To settle it, "
        warnings.warn(
            f"`{preset.name}` has not been checked for the model_type `{kind}`, and lays it out as it would a "
            f"Llama, which may be wrong. {advice}{ADD_A_FAMILY}",
            ModelWarning,
            stacklevel=4,
        )


def _declares(name: str, config: Config, tensors: Tensors) -> bool:
    try:
        family = family_of({**config, "model_type": name})
        return family is not None and _shapes(family.tensors()) == _shapes(tensors)
    except SpecError:
        return False


def _shapes(tensors: Tensors) -> dict[str, Shape]:
    return {name: shape for name, (_, shape) in tensors.items()}


def check_family_is_the_models(family: Family, config: Config) -> None:
    """With no weights, a family that the user chose is compared with what else is known of the config's model."""
    kind = config.get("model_type")
    if not kind or family.file == f"{SHIPPED}{kind}" or "auto_map" in config:  # such a model has code of its own
        return
    if kind in names_in("families") and family.is_shipped and (own := family_of(config)):
        forms = [_shapes(own.tensors())]
    elif model := model_if_known(config):
        forms = [untied_shapes(model.published, model.tied), untied_shapes(model.in_memory, model.tied_in_memory)]
    else:
        return
    declared = _shapes(family.tensors())
    wanted = min(forms, key=lambda form: len(_unmatched(form, declared)))
    if missing := _unmatched(wanted, declared):
        raise SpecError(
            f"the family {family.file} lacks {len(missing)} tensors of this `{kind}` model, or gives them other "
            f"shapes: {first_few(missing, 3)}",
            help=f"a family must declare them all, and docs/presets.md says which modules it can have; {WHAT_WORKS}",
        )
    if not family.params.get("PREDICTION_LAYERS") and (surplus := _unmatched(declared, wanted)):
        message = f"the family {family.file} declares tensors that this `{kind}` model lacks: {first_few(surplus, 3)}"
        warnings.warn(message, ModelWarning, stacklevel=5)


def _unmatched(tensors: Mapping[str, Shape], others: Mapping[str, Shape]) -> list[str]:
    """Those with no counterpart. One of the same shape will do, since files and memory name some differently."""
    spare = Counter(shape for name, shape in others.items() if tensors.get(name) != shape)
    unmatched = []
    for name, shape in tensors.items():
        if others.get(name) != shape:
            spare[shape] -= 1
            if spare[shape] < 0:
                unmatched.append(name)
    return unmatched


def check_weights(family: Family, declarations: str, tensors: Tensors, preset: str) -> None:
    """A layout that cuts by the config's head size needs the weights to be those of the config."""
    implied = family.tensors()
    for name, (_, shape) in implied.items():
        if name in tensors and tensors[name][1] != shape:
            raise SpecError(f"`{name}` has the shape {list(tensors[name][1])}, but the config implies {list(shape)}")
    line = f'import "{SHIPPED}{preset}" as whole (STRICT = 0)\n'
    if not implied.keys() <= tensors.keys():  # they may have the names of a model in memory
        _check_same_buffers(load_layout(family.statement + line), load_layout(declarations + line), tensors)
    elif not family.is_shipped and len(tensors) > len(implied):
        _check_all_declared(family, load_layout(declarations + line))


def _check_same_buffers(wanted: LayoutIR, stored: LayoutIR, tensors: Tensors) -> None:
    shapes, found = wanted.shapes(0), stored.shapes(0)
    for buffer in wanted.buffers:
        name, shape = buffer.parts[0].tensor, shapes[buffer.name][0]
        if buffer.name not in found:
            raise SpecError(f"the weights lack `{name}`, which the config implies", help=suggest(name, tensors))
        if found[buffer.name][0] != shape:
            raise SpecError(
                f"the weights give `{buffer.name}` the shape {list(found[buffer.name][0])}, "
                f"but the config implies {list(shape)}"
            )


def _check_all_declared(family: Family, layout: LayoutIR) -> None:
    """A user's file that leaves out what the preset takes from the weights would be wrong from a config alone."""
    declared = {*family.with_prediction_layers().tensors(), "lm_head.weight"}  # tied models may store the head too
    held = dict.fromkeys(part.tensor for buffer in layout.buffers for part in buffer.parts)
    if undeclared := [name for name in held if name not in declared]:
        message = f"{family.file} does not declare {len(undeclared)} of the weights: {first_few(undeclared, 3)}"
        raise SpecError(message, help="declare them there")
