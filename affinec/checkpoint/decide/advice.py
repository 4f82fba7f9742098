"""What to tell a user whose weights are not the model that was meant, or will not load as one."""

from affinec.checkpoint.decide.weights import Weights
from affinec.errors import FormatError, option
from affinec.files.model_config import ADAPTER_CONFIG, CONFIG
from affinec.layouts.presets.specs import Preset
from affinec.model.mismatch import Mismatch


def merging_help(weights: Weights) -> str:
    return f"give its base model as the input, with {option('adapter', str(weights.checkpoint.path))}"


def adapter_refusal(weights: Weights, needs_model: str) -> FormatError:
    message = f"{weights.checkpoint.path} is a PEFT adapter, and {needs_model} needs a whole model"
    return FormatError(message, help=merging_help(weights))


def remedy(weights: Weights, mismatch: Mismatch) -> str:
    """A line of help where the names of the tensors show why some are missing, or else nothing."""
    if not mismatch.missing:
        return ""
    if any(".lora_" in name or ".base_layer." in name for name in weights.tensors):
        return f"the weights have a PEFT adapter among them; put its {ADAPTER_CONFIG} in their folder to merge it"
    wanted = mismatch.missing[0]
    if starts := [name.removesuffix(wanted) for name in weights.tensors if name.endswith(f".{wanted}")]:
        options = (option("prefix", weights.checkpoint.model_prefix + start) for start in starts[:3])
        return f"the names have a prefix; choose the model with {' or '.join(options)}"
    if weights.model and mismatch.only_heads_differ(weights.model.base_model):
        return "if the model has another head, such as a classifier's, name its class in `architectures` of the config"
    return ""


def advise_on_output(weights: Weights, file_names: str, to: Preset | None) -> Weights:
    """Says where a loader of the output would not get the model. With a spec, the tensors need be no model."""
    path, model = weights.checkpoint.path, weights.model
    if to is None or weights.is_adapter:
        return weights
    if not weights.config:
        text = f"{path} has no {CONFIG}, so the tensors are not checked, and keep their names"
        text += "; from_pretrained needs one in the output" if file_names == "hf" else ""
        return weights.noting(f"{text}. Give it with {option('config')}")
    if file_names == "dcp" and model and model.differs_in_memory and not to.holds_parameters:
        text = "transformers has other names for these tensors in memory, so dcp.load cannot fill its model from them"
        return weights.noting(f"{text}; use affinec.load_into, or write {option('to', 'dcp:stacked=1')}")
    return weights
