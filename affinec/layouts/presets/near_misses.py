"""Keeps a model from being taken for one that it only resembles. These checks refuse or warn, and choose nothing."""

import warnings
from collections.abc import Sequence

from affinec.errors import ModelWarning, SpecError, first_few, suggest
from affinec.ir.layout import LayoutIR
from affinec.layouts.dsl.load import load_layout
from affinec.layouts.dsl.syntax import SHIPPED
from affinec.layouts.presets.declarations import Tensors
from affinec.layouts.presets.family import Config, Family, family_of
from affinec.layouts.presets.models import WHAT_WORKS, shapes_of
from affinec.layouts.presets.preset import Preset
from affinec.model.transformers.lookup import model_if_known
from affinec.quant.configs import GPT_OSS, configured_method, settings_in


def check_family_is_the_models(family: Family, config: Config) -> None:
    """With no weights, a family that the user chose must declare exactly the tensors of the config's model."""
    kind = config.get("model_type")
    if not kind or family.file == f"{SHIPPED}{kind}" or "auto_map" in config:  # such a model has code of its own
        return
    declared = shapes_of(family.with_prediction_layers(0).tensors())
    forms = [shapes_of(own.tensors())] if (own := family_of(config)) else []
    if declared not in forms and (model := model_if_known(config)):
        forms += [model.untied, model.untied_in_memory]
    if not forms or declared in forms:
        return
    if missing := [name for name, shape in forms[0].items() if declared.get(name) != shape]:
        raise SpecError(
            f"the family {family.file} lacks {len(missing)} tensors of this `{kind}` model, or gives them other "
            f"shapes: {first_few(missing, 3)}",
            help=f"a family must declare them all, and docs/presets.md says which modules it can have; {WHAT_WORKS}",
        )
    surplus = first_few([name for name in declared if name not in forms[0]], 3)
    raise SpecError(f"the family {family.file} declares tensors that this `{kind}` model lacks: {surplus}")


def check_quantization(config: Config, presets: Sequence[Preset]) -> None:
    """With no weights, the presets know only the unquantized model and its forms in the schemes."""
    method, settings = configured_method(config), settings_in(config)
    serving = [preset for preset in presets if preset.knows_scales]
    as_configured = [preset for preset in serving if preset.quantizes is None]
    # gpt-oss has no other config. Its packed values have other shapes than the weights, and cannot be taken for them.
    is_gpt_oss = settings is not None and settings.scheme == GPT_OSS
    if not method or (serving and ((settings and not is_gpt_oss) or not as_configured)):
        return
    message = f"the config is of a model that is quantized ({method})"
    if as_configured and not is_gpt_oss:
        raise SpecError(
            f"{message}, whose scales `{as_configured[0].name}` does not know",
            help="add fp8=0 to the preset for the unquantized model, or describe the quantized one in a spec",
        )
    warnings.warn(f"{message}; these are the tensors of the unquantized model", ModelWarning, stacklevel=5)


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
    if undeclared := [name for name in layout.held_tensors() if name not in declared]:
        message = f"{family.file} does not declare {len(undeclared)} of the weights: {first_few(undeclared, 3)}"
        raise SpecError(message, help="declare them there")
