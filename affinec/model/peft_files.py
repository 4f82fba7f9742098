"""What the names and the config of a stored peft adapter say.

One tensor has up to three names:

    in memory   module.base_model.model.lm_head.modules_to_save.default.weight    in a trainer's checkpoint
    saved                               lm_head.weight                            after `PEFT_PREFIX`, in peft's files
    plain                               lm_head.weight                            in the model without peft

A factor has no plain name, and a saved name keeps `base_layer`.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from affinec.errors import FormatError, some
from affinec.model.lora import ONLY_LORA
from affinec.model.wrappers import PEFT_PREFIX, without_wrappers

_FACTOR = re.compile(
    r"(?P<layer>.+)\.(?P<kind>lora_(embedding_)?[AB]|lora_magnitude_vector)"
    r"(\.(?!weight$|bias$)(?P<adapter>[^.]+))?(?P<leaf>\.weight|\.bias)?"
)
_COPY = re.compile(r"(?<![^.])modules_to_save\.([^.]+)\.")
_ORIGINAL = re.compile(r"(?<![^.])original_module\.")
_BASE_LAYER = re.compile(r"\.base_layer(?![^.])")

_OTHER_METHODS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "monteclora_config"),
    *("trainable_token_indices", "use_bdlora", "use_qalora", "velora_config"),
)
"""Settings of LoRA with which a layer computes something else than `W + s * B @ A`."""

_CHANGES_THE_BASE = re.compile("pissa.*|olora|corda|astra|loftq|lora_ga", re.IGNORECASE)


class PeftName(NamedTuple):
    saved: str
    adapter: str | None = None  # the one that it belongs to, if the name says
    layer: str | None = None  # of a factor: the start of its saved name

    @staticmethod
    def of(stored: str) -> "PeftName":
        name = without_wrappers(stored).removeprefix(PEFT_PREFIX)
        if factor := _FACTOR.fullmatch(name):
            leaf = "" if factor["kind"] == "lora_magnitude_vector" else factor["leaf"] or ""
            return PeftName(f"{factor['layer']}.{factor['kind']}{leaf}", factor["adapter"], factor["layer"])
        copy = _COPY.search(name)
        return PeftName(_COPY.sub("", name), copy[1] if copy else None)

    @property
    def plain(self) -> str:
        return without_base_layers(_ORIGINAL.sub("", self.saved))

    @property
    def is_original(self) -> bool:
        """Whether an adapter has a copy that stands in for it."""
        return _ORIGINAL.search(self.saved) is not None


def without_base_layers(name: str) -> str:
    return _BASE_LAYER.sub("", name)


def only_adapter(names: Collection[PeftName], where: object) -> str | None:
    """The one that is meant among those of a trainer. peft calls the first `default`, and saves its config on top."""
    adapters = sorted({name.adapter for name in names if name.adapter})
    if len(adapters) > 1 and "default" not in adapters:
        raise FormatError(f"{where} has the adapters {some(adapters)}", help="save one with peft's `save_pretrained`")
    return "default" if "default" in adapters else next(iter(adapters), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclass(frozen=True)
class AdapterConfig:
    """An `adapter_config.json`, with peft's defaults."""

    values: Mapping[str, Any]
    origin: object  # what a message calls it

    def get(self, key: str, kind: Any, default: Any) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if not isinstance(value, kind):
            raise FormatError(f"{self.origin} has {value!r:.60} for `{key}`")
        return value

    def _matches(self, key: str, pattern: str, module: str) -> re.Match[str] | None:
        try:
            return re.fullmatch(pattern, module)
        except re.error as error:
            raise FormatError(f"{self.origin} has a `{key}` that is no regular expression: {error}") from None

    def _number(self, key: str, pattern_key: str, module: str) -> float:
        """The setting for one module. A pattern is a regular expression for the end of its name."""
        patterns = self.get(pattern_key, dict, {}).items()
        value = next((v for end, v in patterns if self._matches(pattern_key, rf"(.*\.)?({end})", module)), None)
        value = self.values.get(key, 8) if value is None else value
        if type(value) not in (int, float) or not math.isfinite(value) or (key == "r" and value < 1):
            raise FormatError(f"{self.origin} gives `{module}` {value!r:.60} for `{key}`")
        return value

    def rank(self, module: str) -> int:
        return int(self._number("r", "rank_pattern", module))

    def scale(self, module: str) -> float:
        rank, alpha = self.rank(module), self._number("lora_alpha", "alpha_pattern", module)
        return alpha / (math.sqrt(rank) if self.get("use_rslora", bool, False) else rank)

    def setting_against(self, module: str) -> str | None:
        """The setting by which peft would give a module no adapter, and so pass over its stored factors."""
        holders = [str(target).rpartition(".")[0] for target in self.get("target_parameters", list | set, [])]
        if any(not holder or f".{module}".endswith(f".{holder}") for holder in holders):
            return None  # only the model's parameters can tell
        if self._may_share_factors(module):
            return None  # a head gets the factors of its embedding without being named
        if self._names("exclude_modules", module):
            return "exclude_modules"
        targets = self.values.get("target_modules")  # with none, peft has a default for each model
        if targets is not None and str(targets).lower() != "all-linear" and not self._names("target_modules", module):
            return "target_modules"
        return None if module in (targets or ()) or self._transforms_layer_of(module) else "layers_to_transform"

    def targets_module(self, module: str, by_default: bool) -> bool:
        """Whether peft surely gives a module factors. `by_default` is the answer where the config names no modules."""
        targets = self.values.get("target_modules")
        names_none = str(targets).lower() == "all-linear" or not (targets or self.values.get("target_parameters"))
        if self._may_share_factors(module) or self._names("exclude_modules", module):
            return False
        named = by_default if names_none else self._names("target_modules", module)
        in_layers = module in (targets or ()) or self._transforms_layer_of(module)
        return named and in_layers and not self.saves_module_of(f"{module}.")

    def _may_share_factors(self, module: str) -> bool:
        return bool(self.values.get("ensure_weight_tying")) and not re.search(r"\.\d+\.", module)

    def _names(self, key: str, module: str) -> bool:
        """A text is a regular expression for the whole name. A list has the ends of names."""
        names = self.get(key, str | list | set, [])
        if isinstance(names, str):
            return bool(self._matches(key, names, module))
        return any(f".{module}".endswith(f".{name}") for name in names)

    def _transforms_layer_of(self, module: str) -> bool:
        if (layers := self.get("layers_to_transform", int | list, [])) == []:
            return True
        stacks = self.get("layers_pattern", str | list, []) or "[^.]+"
        patterns = (rf"(.*?\.)??({each})\.(?P<layer>\d+)\..*" for each in _as_list(stacks))
        found = next(filter(None, (self._matches("layers_pattern", each, module) for each in patterns)), None)
        return found is not None and int(found["layer"]) in _as_list(layers)

    def targets_parameter(self, name: str) -> bool:
        targets = self.get("target_parameters", list | set, [])
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def saves_module_of(self, name: str) -> bool:
        return any(f"{module}." in name for module in self.get("modules_to_save", list | set, []))

    @property
    def method(self) -> str:
        method = self.get("peft_type", str, "an unknown method")
        variants = (f"LoRA with `{key}`" for key in _OTHER_METHODS if self.values.get(key))
        return next(variants, "LoRA") if method == "LORA" else method

    def check_mergeable(self) -> None:
        if self.method != "LoRA":
            raise FormatError(f"{self.origin} is that of {self.method}", help=ONLY_LORA)

    def check_base_is_unchanged(self) -> None:
        """For base weights that the adapter's own run did not save."""
        if _CHANGES_THE_BASE.fullmatch(start := str(self.values.get("init_lora_weights"))):
            raise FormatError(
                f"{self.origin} has `init_lora_weights` {start}, which changed the base weights when training began",
                help="save it with peft's `path_initial_model_for_weight_conversion`. If the base here is the changed "
                "one, set `init_lora_weights` to true",
            )
