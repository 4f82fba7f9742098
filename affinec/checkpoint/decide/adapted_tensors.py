"""Finds the tensor of a base model that each layer of a stored adapter adapts."""

import math
from collections.abc import Collection, Mapping

from affinec.checkpoint.decide.stored_adapter import StoredAdapter
from affinec.checkpoint.execute.merges import AdaptedTensor
from affinec.errors import FormatError, some
from affinec.ir.layout import Shape
from affinec.model.config import Config
from affinec.model.description import HEAD, Model
from affinec.model.lora import LoraTerm
from affinec.model.mismatch import without_numbers
from affinec.model.peft_files import without_base_layers
from affinec.model.tensor_map import Shapes
from affinec.model.transformers.child import transformers_is_installed, with_transformers


def adapted_tensors(adapter: StoredAdapter, stored: Shapes, model: Model | None) -> dict[str, AdaptedTensor]:
    """By the names that the adapter has for them, which are mostly those in memory. `stored` has the base's tensors."""
    terms, shapes = adapter.terms(), {**(model.shapes if model else {}), **stored}
    transposed: set[str] | None = None
    in_memory: Shapes = model.shapes if model and not model.differs_in_memory else {}
    if model and model.by_family and all(f"{layer}.weight" in shapes for layer in terms):
        transposed = set()  # a family's linear layers are plain ones
    elif model and transformers_is_installed():
        in_memory, transposed = with_transformers(_in_memory, model.config)
        shapes = {**in_memory, **shapes, **in_memory}  # in the order in memory
    shapes |= {plain: adapter.shape_of(name) for name, plain in adapter.copies().items()}  # they may be resized
    found = {}
    for layer, term in terms.items():
        name, module = _tensor_of(layer, adapter, terms, shapes), without_base_layers(layer)
        term = _completed(term, adapter, name, shapes[name], None if transposed is None else module in transposed)
        found[name] = AdaptedTensor(shapes[name], term)
        if (bias := f"{layer}.lora_B.bias") in adapter.tensors.layout.tensors:
            if f"{module}.bias" not in shapes:
                raise FormatError(f"the adapter {adapter.checkpoint.path} has a bias for `{module}`, which has none")
            found[f"{module}.bias"] = AdaptedTensor(shapes[f"{module}.bias"], LoraTerm(bias, None, term.scale))
    if model and not model.doubt:
        _refuse_lost_layers(adapter, found, model, in_memory)
    return found


def _refuse_lost_layers(adapter: StoredAdapter, found: Collection[str], model: Model, in_memory: Shapes) -> None:
    """A config speaks of the names in memory. If the adapter has others, only layers like its own can be missed."""
    config, kinds = adapter.config, set(map(without_numbers, found))
    if not all(name in in_memory for name in found):
        in_memory = {name: shape for name, shape in model.shapes.items() if without_numbers(name) in kinds}

    def is_targeted(name: str) -> bool:
        module, _, leaf = name.rpartition(".")
        is_layer = leaf == "weight" and len(in_memory[name]) > 1
        has_like = without_numbers(name) in kinds
        return config.targets_parameter(name) or (is_layer and config.targets_module(module, by_default=has_like))

    # Other tied tensors than the head may be second names of one module, which peft adapts once.
    passed_over = {*found, *model.optional, *(model.tied.keys() - {HEAD})}
    if lost := [name for name in in_memory if name not in passed_over and is_targeted(name)]:
        raise FormatError(
            f"the adapter {adapter.checkpoint.path} has no factors for {some(lost)}, which {config.origin} targets",
            help="is it whole, and an adapter of this model? Take what was never trained out of the config's targets",
        )


def _completed(term: LoraTerm, adapter: StoredAdapter, name: str, shape: Shape, transposed: bool | None) -> LoraTerm:
    """With all that depends on the tensor which it adapts. `transposed` is None if the model is unknown."""
    config = adapter.config
    is_parameter = config.targets_parameter(name)
    in_config = name if is_parameter else name.removesuffix(".weight")
    term = term._replace(scale=config.scale(in_config), experts=shape[0] if is_parameter and len(shape) > 2 else 1)
    if not term.transposed:
        term = term._replace(transposed=_is_transposed(term, shape, adapter) if transposed is None else transposed)
    if term.rank(name, shape, adapter.shape_of) != (rank := config.rank(in_config)):
        raise FormatError(f"{config.origin} gives `{in_config}` the rank {rank}, which `{term.a}` does not have")
    return term


def _in_memory(config: Config) -> tuple[Shapes, set[str]]:
    """The model's tensors, and the modules whose matrices are [inputs, outputs]."""
    from affinec.model.transformers.model import known_model

    known = known_model(config)
    return {name: tensor.shape for name, tensor in known.in_memory.items()}, known.transposed_modules


def _tensor_of(layer: str, adapter: StoredAdapter, terms: Mapping[str, LoraTerm], shapes: Shapes) -> str:
    """peft wraps a module once for each of its parameters that it adapts, the first innermost."""
    module = without_base_layers(layer)
    candidates = shapes if adapter.config.values.get("target_parameters") else ()
    parameters = (name for name in candidates if name.rpartition(".")[0] == module)
    names = list(filter(adapter.config.targets_parameter, parameters)) or [f"{module}.weight"]
    layers = [each for depth in range(len(names) + 1) if (each := module + ".base_layer" * depth) in terms]
    if len(layers) != len(names) or layer not in layers or names[0] not in shapes:
        message = f"the adapter {adapter.checkpoint.path} adapts `{module}`, and the model has no such weights"
        raise FormatError(message, help="is it an adapter of this model?")
    return names[-1 - layers.index(layer)]


def _is_transposed(term: LoraTerm, shape: Shape, adapter: StoredAdapter) -> bool:
    """For a model that transformers does not know."""
    outputs = math.prod(adapter.shape_of(term.b)[:1])
    if term.experts > 1:
        raise FormatError(f"only transformers can say how `{term.b}` applies to its experts, and it lacks the model")
    if len(shape) == 2 and shape[0] != shape[1]:
        return outputs != shape[0]
    return adapter.config.get("fan_in_fan_out", bool, False)
