"""Asks peft's layers what a live model computes with at this moment."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from affinec.errors import InvalidMapError
from affinec.layouts.dtensor.zero3 import gathered_copy_differs
from affinec.model.lora import ONLY_LORA, LoraTerm
from affinec.model.wrappers import without_inserted

_LORA_LAYERS = re.compile(r"peft\.tuners\.lora\.layer\.(Linear|Embedding|Conv[123]d|ParamWrapper)")


class PeftLayers:
    """Those of one module. A *path* is a key of its state dict without what FSDP and `torch.compile` insert."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._layers: dict[str, Any] = {}  # by the start of their paths, as are the heads
        self._heads: dict[str, Any] = {}  # each has an original, and the copies that adapters have trained
        for path, part in module.named_modules(remove_duplicate=False):
            start = without_inserted(path + ".").lstrip(".")
            if hasattr(type(part), "adapter_layer_names") and hasattr(type(part), "unmerge"):
                self._layers[start] = part
            elif getattr(type(part), "adapter_layer_names", None) == ("modules_to_save",):
                self._heads[start] = part
        self._keys: list[str] = []
        self._key_of: dict[str, str] = {}  # by path
        self._weights: list[str] = []  # the paths that are no adapter's

    def __bool__(self) -> bool:
        return bool(self._layers or self._heads)

    @property
    def heads(self) -> tuple[str, ...]:
        """The starts of the paths of the modules that adapters have copies of."""
        return tuple(self._heads)

    def read(self, state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[LoraTerm]]]:
        """The weights in use by path, and for each that LoRA may adapt, the terms to merge now. Those name keys."""
        if (keys := list(state)) != self._keys:
            self._keys, self._key_of = keys, {without_inserted(key): key for key in keys}
            self._weights = [path for path in self._key_of if not self._is_adapters(path)]
        weights = self._with_active_heads({path: state[self._key_of[path]] for path in self._weights})
        terms: dict[str, list[LoraTerm]] = {}
        for start, layer in self._layers.items():
            for path, found in self._terms(start, layer):
                terms.setdefault(path, []).extend(found)
        # A head may have adapted layers within it.
        terms = {path: found for path, found in self._with_active_heads(terms).items() if path in weights}
        for path, found in terms.items():
            if len(found) > 1 and any(term.magnitude for term in found):
                message = f"DoRA is active on `{path}` together with another adapter"
                raise InvalidMapError(message, help="make one of them the only active adapter")
        return weights, terms

    def _is_adapters(self, path: str) -> bool:
        """Whether the innermost of the layers around a tensor has it beside its base layer."""
        end = len(path)
        while end >= 0:
            end = path.rfind(".", 0, end)
            if path[: end + 1] in self._layers:
                return not path.startswith("base_layer.", end + 1)
        return False

    def _with_active_heads(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Each head's tensors are those of the copy in use, under the names that they had before peft came."""
        for start, head in self._heads.items():
            active = [] if head.disable_adapters else [a for a in head.active_adapters if a in head.modules_to_save]
            used = f"{start}modules_to_save.{active[0]}." if active else f"{start}original_module."
            kept = (path for path in weights if path.startswith(used) or not path.startswith(start))
            weights = {path.replace(used, start): weights[path] for path in kept}
        return weights

    def _terms(self, start: str, layer: Any) -> Iterator[tuple[str, list[LoraTerm]]]:
        """The path of each tensor that a layer may adapt, with its terms."""
        adapters, kind = _unmerged_adapters(start, layer), _peft_class(layer)
        base, inner = layer, start
        while hasattr(type(base), "adapter_layer_names") and hasattr(base, "base_layer"):
            base, inner = base.base_layer, inner + "base_layer."
        if not _LORA_LAYERS.fullmatch(kind) or getattr(base, "groups", 1) != 1:
            if adapters:
                raise _refusal(adapters[0], start, kind)
            return
        name = getattr(layer, "parameter_name", "weight")
        if layer.merged_adapters and gathered_copy_differs(getattr(base, name)):
            message = f"an adapter is merged into ZeRO-3's gathered copy of `{inner}{name}`, not into its partitions"
            raise InvalidMapError(message, help="pass the model unmerged: its adapters are merged on the way")
        if adapters and inner + name not in self._key_of:
            raise InvalidMapError(f"`{start[:-1]}` has an adapter, but the state dict has no `{inner}{name}`")
        yield inner + name, [self._term(start, layer, adapter) for adapter in adapters]
        if any(getattr(layer, "lora_bias", {}).values()):
            biased = [adapter for adapter in adapters if layer.lora_bias[adapter]]
            if biased and inner + "bias" not in self._key_of:
                raise InvalidMapError(f"the adapter `{biased[0]}` has a bias for `{start[:-1]}`, which has none")
            biases = ((self._key_of[f"{start}lora_B.{each}.bias"], layer.scaling[each]) for each in biased)
            yield inner + "bias", [LoraTerm(key, None, scale) for key, scale in biases]

    def _term(self, start: str, layer: Any, adapter: str) -> LoraTerm:
        variant = getattr(layer, "lora_variant", {}).get(adapter)
        if variant is not None and not type(variant).__name__.startswith("Dora"):
            raise _refusal(adapter, start, _peft_class(variant))
        magnitude = self._key_of.get(f"{start}lora_magnitude_vector.{adapter}.weight")
        if adapter in layer.lora_embedding_A:
            b, a = (self._key_of[f"{start}lora_embedding_{side}.{adapter}"] for side in "BA")
            return LoraTerm(b, a, layer.scaling[adapter], transposed=True, magnitude=magnitude)
        b, a = (self._key_of[f"{start}lora_{side}.{adapter}.weight"] for side in "BA")
        experts, transposed = getattr(layer, "num_experts", 1), getattr(layer, "fan_in_fan_out", False)
        if experts > 1:
            transposed = not getattr(layer, "_did_swap_in_out_features", False)
        return LoraTerm(b, a, layer.scaling[adapter], transposed, experts, magnitude)


def _unmerged_adapters(start: str, layer: Any) -> list[str]:
    """Those that its forward pass applies. Once it has merged any adapter, it applies no other."""
    if layer.merged_adapters and layer.disable_adapters:
        message = f"the adapter `{layer.merged_adapters[0]}` is disabled, but is still merged into `{start[:-1]}`"
        raise InvalidMapError(message, help="unmerge it: an adapter needs no merging to be sent")
    if layer.merged_adapters or layer.disable_adapters:
        return []
    holders = [getattr(layer, kind, ()) for kind in layer.adapter_layer_names]
    return [adapter for adapter in layer.active_adapters if any(adapter in holder for holder in holders)]


def _peft_class(part: object) -> str:
    """The full name of its class. FSDP2 puts a subclass of its own in front."""
    kind = next(each for each in type(part).__mro__ if not each.__module__.startswith("torch.distributed."))
    return f"{kind.__module__}.{kind.__name__}"


def _refusal(adapter: str, start: str, kind: str) -> InvalidMapError:
    message = f"the adapter `{adapter}` of `{start[:-1]}` is a `{kind}`, and is not merged"
    return InvalidMapError(message, help=ONLY_LORA)
