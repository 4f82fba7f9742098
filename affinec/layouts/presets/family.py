"""A model's family: the file that declares its tensors, with the values that a config gives to its params."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from affinec.errors import SpecError, suggest
from affinec.files.paths import local_path
from affinec.files.text import read_text
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape
from affinec.layouts.dsl.config import config_error, config_value
from affinec.layouts.dsl.load import declared_names, load_layout, load_spec
from affinec.layouts.dsl.statements import original_family
from affinec.layouts.dsl.syntax import SHIPPED
from affinec.layouts.presets.declarations import literal
from affinec.layouts.presets.preset import Preset, floating, names_in, stated_traits

Config = Mapping[str, Any]

_NO_LAYOUT = "layout empty on mesh(rank = 1) {}\n"
_ASKED_BY_PRESETS = (
    *("view_of", "other_names", "name_in_memory", "buffers", "kept_in_f32", "unchecked", "prediction_layer_count"),
    *("vllm_name", "vllm_vision", "vllm_vision_sizes", "vllm_traits", "vllm_whole", "kv_head_count"),
)


class FamilyTraits(NamedTuple):
    """What a shipped family's file says of its model in transformers, which then need not be asked."""

    keeps_nothing_in_f32: bool
    has_usual_names_in_memory: bool  # they differ from the published ones at most by the usual stacks of experts


def family_traits(model_type: object) -> FamilyTraits:
    """All are false for a model that has no shipped family."""
    stated = stated_traits(original_family(str(model_type))) if model_type in names_in("families") else frozenset()
    return FamilyTraits("nothing kept in f32" in stated, "usual names in memory" in stated)


@dataclass(frozen=True)
class Family:
    file: str  # as an import names it
    params: Mapping[str, object]

    @property
    def is_shipped(self) -> bool:
        return self.file.startswith(SHIPPED)

    def with_params(self, **params: object) -> Family:
        return replace(self, params={**self.params, **params})

    def with_prediction_layers(self, count: int | None = None) -> Family:
        """By default, as many as the config has."""
        configured = self.params.get("num_nextn_predict_layers")
        return (
            self if configured is None else self.with_params(PREDICTION_LAYERS=configured if count is None else count)
        )

    @property
    def statement(self) -> str:
        """The import, which needs no config."""
        lines = "".join(f"    {name} = {literal(value)},\n" for name, value in self.params.items())
        return f"import {literal(self.file)} (\n{lines})\n"

    def tensors(self) -> dict[str, tuple[DType, Shape]]:
        return load_layout(self.statement + _NO_LAYOUT).forms


def family_of(config: Config, presets: Sequence[Preset] = ()) -> Family | None:
    """The one that a preset's `family` option names, else the one named as the config's `model_type`, if any."""
    named = {_file(str(preset.options["family"])) for preset in presets if "family" in preset.options}
    if len(named) > 1:
        raise SpecError(f"a model has one family, and the presets name {' and '.join(sorted(named))}")
    if not named and config.get("model_type") not in names_in("families"):
        return None
    file = named.pop() if named else f"affinec:{config['model_type']}"
    if not config:
        raise SpecError(f"the family {file} needs the model's config")
    family = Family(file, _params(file, config))
    if not family.is_shipped:
        _check_spelling(file)
    elif (kind := config.get("model_type")) and file != f"{SHIPPED}{kind}":
        return family.with_params(MODEL_TYPE=str(kind))  # so that a printed spec takes this config
    return family


def _check_spelling(file: str) -> None:
    """The presets do without a function that they cannot find, so a misspelt one would go unnoticed."""
    text = read_text(file, SpecError)
    for name in declared_names(text, "def"):
        near = difflib.get_close_matches(name, _ASKED_BY_PRESETS, n=1, cutoff=0.8)
        if near and near != [name] and text.count(f"{name}(") <= 1:
            raise SpecError(f"{file} defines `{name}`, which nothing calls", help=f"did you mean `{near[0]}`?")


def _file(option: str) -> str:
    if option in names_in("families"):
        return f"affinec:{option}"
    if not option.endswith(".shard"):
        listed = f"give a file such as phi3.shard, or one of {', '.join(names_in('families'))}"
        raise SpecError(f"unknown family `{option}`", help=suggest(option, names_in("families")) or listed)
    return str(Path(local_path(option, SpecError)).absolute())


@contextmanager
def hiding_preset_lines() -> Iterator[None]:
    """Who names a preset has written no spec. So an error that explains itself shows only their own family's file."""
    try:
        yield
    except SpecError as error:
        is_a_refusal = error.help or (error.labels and error.labels[0].note.startswith("is false"))  # by `require`
        kept = error.labels[: 0 if is_a_refusal else 1]
        error.labels = tuple(at for at in error.labels if at in kept or not at.span.file.startswith((SHIPPED, "<")))
        raise


@hiding_preset_lines()
def _params(file: str, config: Config) -> dict[str, object]:
    """Those in capitals are no keys of a config, and keep their defaults."""
    dtype = floating(config_value(config, "dtype") or DType.f32)
    kind = file.removeprefix(SHIPPED) if file.startswith(SHIPPED) else config.get("model_type") or file
    config = {**config, "model_type": kind, "dtype": str(dtype)}
    text = f"import {literal(file)} (DECLARE = False)\n{_NO_LAYOUT}reshard empty -> empty\n"
    if not file.startswith(SHIPPED) and "import" not in read_text(file, SpecError):
        raise SpecError(f"{file} is no family's file", help='start it with import "affinec:modules"')
    spec = load_spec(text, config=config)
    for tensor in spec.source.tensors:
        help = "use `declare`, `linear` or `norm`, which leave stored weights as they are"
        raise SpecError(f"{file} declares `{tensor}` with a `tensor` statement", help=help)
    for name, value in spec.params.items():
        if file.startswith(SHIPPED) and (isinstance(value, str) or (isinstance(value, int) and value < 0)):
            raise config_error(f"`{name}` of the config must be a whole number, not {value!r}")
    return {name: value for name, value in spec.params.items() if not name.isupper()}
