"""Refuses weights from which a loader would make another model than the config's. `--allow-mismatch` lets most pass."""

from dataclasses import replace

from affinec.checkpoint.decide.advice import remedy
from affinec.checkpoint.decide.targets import is_other_head
from affinec.checkpoint.decide.weights import Choices, Weights
from affinec.errors import FormatError, first_few, option, some
from affinec.formats.safetensors import Safetensors
from affinec.ir.dtypes import DType
from affinec.ir.layout import LayoutIR
from affinec.layouts.presets.specs import Preset
from affinec.model.description import Model
from affinec.model.identify import Origin, identify
from affinec.model.transformers.child import one_child
from affinec.quant.configs import configured_method, is_never_plain, settings_in, with_settings
from affinec.quant.derived import before_quantizing
from affinec.quant.recognise import find_quantization
from affinec.quant.unscaled import faulty_scales


def _refuse(weights: Weights, choices: Choices, text: str, help: str) -> Weights:
    """Raises, unless the user has asked for a warning instead."""
    if choices.allow_mismatch:
        return weights.warning(text)
    raise FormatError(text, help=_or_as_they_are(help))


def _or_as_they_are(help: str) -> str:
    return f"{help}; {option('allow_mismatch', True)} takes the weights as they are"


def check_components(weights: Weights, choices: Choices) -> Weights:
    """Also of a model that is only copied, since a loader may take missing scales for ones."""
    settings = None if weights.layout.is_quantized else settings_in(weights.config)
    if not (settings and (faults := list(faulty_scales(weights.tensors, settings.scheme)))):
        return weights
    text = f"the config says that the model is in {settings.scheme}, but {first_few(faults, 3)}"
    return _refuse(
        weights, choices, text, f"fetch the checkpoint again, or name its own config with {option('config')}"
    )


def check_quantization(weights: Weights, to: Preset | None, dtype: DType | None) -> None:
    if (quantization := weights.quantization) is None:
        return
    if dtype is not None:
        help = f"copy it with no {option('dtype')}, or start from the unquantized model"
        raise quantization.refusal(f"cast to {dtype}", help)
    if to is not None and to.cuts_by_role:
        help = f"copy it with {option('to', 'hf')}, describe its tensors in a spec, or start from the unquantized model"
        raise quantization.refusal(f"cut for `{to}`", help)


def check_against_config(weights: Weights, to: Preset, choices: Choices) -> Weights:
    """A difference that would give another model is an error, and any other a warning."""
    if (model := weights.model) is None or not model.mismatch.size:
        return weights
    text = _mismatch_text(model, f"the weights in {weights.checkpoint.path}")
    # Such a preset holds the weights against the family itself, and knows more names for them.
    family_decides = to.cuts_by_heads and ("family" in to.options or bool(model.doubt and model.by_family))
    if not (choices.allow_mismatch or (family_decides and not model.mismatch.further)):
        _refuse_harmful(weights, model, to, text)
        _refuse_surplus(model, to, text)
    return weights.warning(text)


def _refuse_harmful(weights: Weights, model: Model, to: Preset, text: str) -> None:
    """Tensors that are missing, misshapen or of further layers. Whole tensors may lack what the user has ignored."""
    mismatch = model.mismatch
    missing = set(mismatch.missing) - (weights.left_behind if to.holds_whole_tensors else set())
    if not (missing or mismatch.misshapen or mismatch.further):
        return
    help = f"name the model's own config with {option('config')}"
    if mismatch.further:
        help += f", or leave tensors behind with {option('ignore')}"
    if not to.cuts_by_role or model.doubt:  # else the preset could not lay them out
        help = _or_as_they_are(help)
    raise FormatError(text, help=remedy(weights, mismatch) or help)


def _refuse_surplus(model: Model, to: Preset, text: str) -> None:
    """Tensors that the preset has no place for, or that belong to the model and that a loader would skip."""
    if to.cuts_by_role and not model.doubt:
        if stored := _stored_as(model, [name for name in model.mismatch.surplus if not is_other_head(name)]):
            help = f"`{to}` has no place for them; leave them behind, as with {option('ignore', stored[0])}"
            raise FormatError(text, help=help)
    elif stored := _stored_as(model, model.strays):
        help = f"name the model's own config with {option('config')}, or if it never used them, leave them behind"
        text += "\n  they are within the model's layers, and a loader would go without them"
        raise FormatError(text, help=_or_as_they_are(f"{help}, as with {option('ignore', stored[0])}"))


def _stored_as(model: Model, published: list[str]) -> list[str]:
    wanted = set(published)
    return [name for name in model.stored if not wanted.isdisjoint(model.names(name))]


def _mismatch_text(model: Model, what: str) -> str:
    lines = [f"{what} are not those of the {model.architecture} in the config", *model.mismatch.lines()]
    misshapen = list(model.mismatch.misshapen)
    if origins := [name for name in _stored_as(model, misshapen) if name not in model.mismatch.misshapen]:
        lines.append(f"  those of the wrong shape are stored in {some(origins)}")
    if model.doubt:
        lines.append(f"  they may be right all the same: {model.doubt}")
    return "\n".join(lines)


def check_integers(weights: Weights, choices: Choices) -> Weights:
    """Integers in place of floating weights are quantized values that lost their scales."""
    if (model := weights.model) is None or weights.quantization:
        return weights
    floating = model.shapes.keys() - model.not_floating
    integers = (n for n, (own, _) in weights.tensors.items() if own.torch_name.startswith(("int", "uint", "bool")))
    if not (found := [name for name in integers if not floating.isdisjoint(model.names(name))]):
        return weights
    text = f"{weights.checkpoint.path} has integers with no scales where the model has floating weights: {some(found)}"
    return _refuse(weights, choices, text, "start from the unquantized model")


def check_order(weights: Weights, to: Preset, choices: Choices) -> Weights:
    """A flat buffer has the parameters in the model's order. A trainer's files keep it; safetensors are sorted."""
    model, is_flat = weights.model, to.depends_on_order and to.follows_memory
    is_known = model is not None and (model.by_family or not (model.mismatch.size or weights.quantization))
    was_flat = any(len({part.tensor for part in buffer.parts}) > 1 for buffer in weights.layout.buffers)
    if not is_flat or is_known or was_flat or not isinstance(weights.checkpoint, Safetensors):
        return weights
    text = f"`{to}` needs the order of the model's parameters, which neither safetensors nor a config gives here"
    return _refuse(weights, choices, text, "start from a `torch.save` of its state dict, or list the tensors in a spec")


def check_output(weights: Weights, target: LayoutIR, choices: Choices) -> Weights:
    """For the files that a preset's layout becomes: they must hold a model, and their config must describe it."""
    if weights.is_adapter:
        return weights
    if not weights.checkpoint.has_model:
        text = f"{weights.checkpoint.path} holds no model, only a trainer's state: {some(list(weights.tensors))}"
        return _refuse(weights, choices, text, "name the folder that has the model")
    if not (method := configured_method(weights.config)) or weights.quantization or target.is_quantized:
        return weights
    text = f"the config says that the model is quantized ({method}), but the weights are plain"
    if is_never_plain(weights.config) and not configured_method(plain := with_settings(weights.config, None)):
        return replace(weights, config=plain).noting(f"{text}, so the output's has no `quantization_config`")
    # Some methods quantize plain weights as they load them, and the model is then wrong without the key.
    return _refuse(weights, choices, text, f"unless its loader quantizes them, give another with {option('config')}")


@one_child()
def check_spec_buffers(weights: Weights, target: LayoutIR, choices: Choices) -> Weights:
    """A spec names buffers as it likes. But in Hugging Face's files they will be taken for the config's tensors."""
    if not weights.config or weights.quantization or weights.is_adapter:
        return weights
    forms = {buffer.name: (DType(buffer.dtype or 0), buffer.shapes[0]) for buffer in target.buffers}
    if (found := find_quantization(weights.config, forms)) and found.scheme:
        forms = before_quantizing(forms, found.scheme, found.weights, DType.f32)
    shapes = {name: shape for name, (_, shape) in forms.items()}
    if not (written := identify(weights.config, shapes, Origin.FILES)).mismatch.size:
        return weights
    text = _mismatch_text(written, "the spec's buffers")
    if written.mismatch.harmful or written.strays:
        return _refuse(weights, choices, text, f"give the config of the spec's target with {option('config')}")
    return weights.warning(text)
