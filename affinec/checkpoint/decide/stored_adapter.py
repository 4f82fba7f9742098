"""Tells the adapter of a checkpoint from its base model, and checks it against its own config."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint.decide.layouts import Opened
from affinec.checkpoint.decide.located import LocatedLayout
from affinec.errors import FormatError, some
from affinec.files.model_config import ADAPTER_CONFIG
from affinec.formats.adapter_files import adapter_beside, find_adapter_config
from affinec.formats.base import Checkpoint
from affinec.formats.safetensors import ADAPTER_FILES
from affinec.ir.dtypes import FLOAT_BITS
from affinec.ir.layout import Shape
from affinec.model.lora import LoraTerm
from affinec.model.peft_files import AdapterConfig, PeftName, only_adapter, without_base_layers

_EMBEDDINGS = ("embed_tokens.base_layer.weight", "lm_head.base_layer.weight")
"""peft saves these with an adapter that targets them, as they may have been resized."""


class StoredAdapter(NamedTuple):
    checkpoint: Checkpoint
    tensors: LocatedLayout  # under their saved names
    config: AdapterConfig
    base: LocatedLayout | None  # under plain names, if the checkpoint has the whole of a trainer's model

    def shape_of(self, name: str) -> Shape:
        return self.tensors.layout.tensors[name].shape

    def copies(self) -> dict[str, str]:
        """The plain name of each whole tensor that it has in place of the base model's."""
        names = map(PeftName.of, self.tensors.layout.tensors)
        return {name.saved: name.plain for name in names if not name.layer}

    def terms(self) -> dict[str, LoraTerm]:
        """By layer. Whether they are transposed, and their experts, only the base model can say."""
        names, terms = self.tensors.layout.tensors, {}
        for layer in dict.fromkeys(filter(None, (PeftName.of(name).layer for name in names))):
            is_embedding = any(f"{layer}.lora_embedding_{side}" in names for side in "AB")
            b, a = (f"{layer}.lora_embedding_{s}" if is_embedding else f"{layer}.lora_{s}.weight" for s in "BA")
            magnitude = f"{layer}.lora_magnitude_vector"
            has_magnitude = magnitude in names or self.config.get("use_dora", bool, False)
            terms[layer] = LoraTerm(b, a, 1.0, is_embedding, magnitude=magnitude if has_magnitude else None)
        return terms

    def check(self) -> None:
        """What needs no base model."""
        tensors, path, config = self.tensors.layout.tensors, self.checkpoint.path, self.config
        if (empty := [name for name, tensor in tensors.items() if not tensor.numel]) or not tensors:
            found = f"no values for {some(empty)}" if tensors else "no tensors"
            help = "ZeRO-3 and FSDP leave such a file unless the model is gathered: use the trainer's own checkpoint"
            raise FormatError(f"the adapter {path} has {found}", help=help)
        if config.values.get("peft_type") != "LORA":
            return
        for layer, term in self.terms().items():
            if lacking := [name for name in term.tensors if name not in tensors]:
                raise FormatError(f"the adapter {path} lacks {some(lacking)}")
            if integers := [name for name in term.tensors if tensors[name].dtype not in FLOAT_BITS]:
                raise FormatError(f"the adapter {path} has {tensors[integers[0]].dtype} in `{integers[0]}`")
            if term.magnitude and not config.get("use_dora", bool, False):
                raise FormatError(f"the adapter {path} has `{term.magnitude}`, but {config.origin} has no `use_dora`")
            if setting := config.setting_against(without_base_layers(layer)):
                message = f"the adapter {path} adapts `{layer}`, which `{setting}` in {config.origin} leaves out"
                raise FormatError(message, help="is that the config of this run? peft would pass over those factors")
            rank, ranks = config.rank(layer), tensors[str(term.a)].shape[:1]
            if ranks != (rank,) and not config.values.get("target_parameters"):
                message = f"`{term.a}` in {path} has {list(ranks)} rows, but {config.origin} gives it the rank {rank}"
                raise FormatError(message, help="is that the config of this run?")


def stored_adapter(opened: Opened, config_path: Path | None) -> StoredAdapter | None:
    """None if it holds no adapter, or one with no config: some models have such layers built in."""
    checkpoint = opened.checkpoint
    layers = {layer for name in opened.layout.tensors if "lora_" in name and (layer := PeftName.of(name).layer)}
    config = find_adapter_config(checkpoint, config_path, layers) if layers or _is_other_method(opened) else None
    if config is None:
        return None
    names = {stored: PeftName.of(stored) for stored in opened.layout.tensors}
    chosen, located = only_adapter(names.values(), checkpoint.path), LocatedLayout.of(checkpoint, opened.layout)
    others = [stored for stored, name in names.items() if name.adapter not in (None, chosen)]
    checkpoint.leave_out(f"belong to other adapters than `{chosen}`", others)
    # A bias may be trained, and so be saved with no frozen weight.
    frozen = (name.saved for name in names.values() if not name.layer and not name.saved.endswith(".bias"))
    wrapped = {name.rpartition(".base_layer.")[0] for name in frozen}
    has_base = chosen is not None and all(any(each in wrapped for each in _inner_layers(layer)) for layer in layers)
    own = {
        stored: name.saved
        for stored, name in names.items()
        if (name.adapter == chosen if name.adapter else _is_saved(name, config) if has_base else not name.is_original)
    }
    base = {stored: name.plain for stored, name in names.items() if name.adapter is None}
    return StoredAdapter(checkpoint, _renamed(located, own), config, _renamed(located, base) if has_base else None)


def _inner_layers(layer: str) -> list[str]:
    """A layer for a parameter may have those for the module's other parameters between it and the module."""
    return [layer + ".base_layer" * depth for depth in range(4)]


def _is_saved(name: PeftName, config: AdapterConfig) -> bool:
    """Whether peft saves a tensor of the base model with the adapter."""
    biases = {"all": ".bias", "lora_only": ".base_layer.bias"}.get(config.get("bias", str, "none"))
    return not name.is_original and name.saved.endswith((*_EMBEDDINGS, *filter(None, [biases])))


def _renamed(located: LocatedLayout, names: Mapping[str, str]) -> LocatedLayout:
    first: dict[str, str] = {}
    for stored, name in names.items():
        if (other := first.setdefault(name, stored)) != stored:
            raise FormatError(f"`{other}` and `{stored}` are both the adapted model's `{name}`")
    return located.only(names)


def _is_other_method(opened: Opened) -> bool:
    """Whether tensors with no factors of LoRA among them are an adapter all the same."""
    checkpoint = opened.checkpoint
    if not (checkpoint.config_folder / ADAPTER_CONFIG).is_file():
        return False
    has_names = all(name.startswith("base_model.") for name in opened.layout.tensors)
    return checkpoint.home(0).name in ADAPTER_FILES or has_names or not (opened.config or adapter_beside(checkpoint))
