"""The shipped files, and a preset with its options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from affinec.errors import SpecError, suggest
from affinec.ir.dtypes import FLOAT_BITS, NAMES, DType
from affinec.ir.layout import MAX_PROCESSES
from affinec.layouts.dsl.load import declared_names, early_value
from affinec.layouts.dsl.statements import shipped_paths
from affinec.quant.scheme import Scheme

FOLDER = Path(__file__).parent

Option = int | DType | str | list[str]

BLOCK_OPTIONS = ("block_rows", "block_columns", "power_of_two")
"""They say how to quantize, and so imply fp8=1."""


@cache
def shipped() -> dict[str, str]:
    """The text of every file that `import "affinec:NAME"` can read."""
    return {name: path.read_text(encoding="utf-8") for name, path in shipped_paths().items()}


@cache
def names_in(folder: str) -> list[str]:
    """The presets are in ".", and the families in "families"."""
    return sorted(path.stem for path in (FOLDER / folder).glob("*.shard"))


@cache
def _options_of(preset: str) -> list[str]:
    """Two params are for specs alone: STRICT is of use only beside a `drop`, and UNQUANTIZED is a list."""
    params = declared_names(shipped()[preset], "param")
    return [*(name.lower() for name in params if name not in ("STRICT", "UNQUANTIZED")), "family"]


@cache
def stated_traits(file: str, options: tuple[tuple[str, int], ...] = ()) -> frozenset[str]:
    """A shipped preset or family says what code must know of it in `let traits = [...]`, before its first import."""
    params = {key.upper(): value for key, value in options}
    return frozenset(early_value(shipped()[file], "traits", params) or ())


def floating(value: object) -> DType:
    dtype = NAMES.get(str(value).removeprefix("torch."))
    if dtype is None or dtype not in FLOAT_BITS:
        raise SpecError(f"`{value}` is not a floating dtype", help=f"use one of {', '.join(map(str, FLOAT_BITS))}")
    return dtype


@dataclass(frozen=True)
class Preset:
    """A shipped layout and values for some of its params, written `vllm:tp=4,pp=2`."""

    name: str
    options: Mapping[str, Option] = field(default_factory=dict)
    as_typed: str = field(default="", compare=False)  # for messages, where options have been added since

    @staticmethod
    def parse(text: str, called: str = "") -> Preset:
        """`called` is for messages, where the user named a format that the preset describes."""
        if not isinstance(text, str):
            raise SpecError(f"a preset is a string such as 'vllm:tp=4', not {type(text).__name__}")
        name, _, rest = (part.strip() for part in text.partition(":"))
        name, names = name.lower(), names_in(".")
        if name not in names:
            help = f"the presets are {', '.join(names)}, written like vllm:tp=4,pp=2"
            raise SpecError(f"unknown preset `{name}`", help=suggest(name, names) or help)
        known = Preset(name).known_options
        options: dict[str, Option] = {}
        for item in filter(str.strip, rest.split(",")):
            key, _, value = (part.strip() for part in item.partition("="))
            if (key := key.lower()) not in known:
                what = called or f"the {name} preset"
                raise SpecError(f"{what} has no option `{key}`", help=f"it takes {', '.join(known)}")
            if key in options:
                raise SpecError(f"`{key}` is given twice in `{text}`")
            if key == "dtype":
                options[key] = floating(value.lower())
            elif key == "scheme":
                Scheme.parse(value)
                options[key] = value
            elif key == "family":
                options[key] = value
            elif re.fullmatch("[0-9]{1,9}", value) and int(value) <= MAX_PROCESSES:
                options[key] = int(value)
            else:
                raise SpecError(f"`{key}` of `{text}` must be a whole number up to {MAX_PROCESSES}, as in {key}=1")
        if any(map(options.get, BLOCK_OPTIONS)) and not options.setdefault("fp8", 1):
            raise SpecError(f"`{text}` says how to quantize, and fp8=0 says not to")
        if options.keys() >= {"fp8", "scheme"}:
            raise SpecError(f"`{text}` has a scheme and the options of FP8 too")
        return Preset(name, options)

    def __str__(self) -> str:
        options = ",".join(f"{key}={value!s}" for key, value in self.options.items() if key != "unquantized")
        return self.as_typed or (f"{self.name}:{options}" if options else self.name)

    @property
    def known_options(self) -> list[str]:
        return _options_of(self.name)

    @property
    def knows_scales(self) -> bool:
        return "scheme" in self.known_options

    @property
    def quantizes(self) -> bool | None:
        """None if its options do not say."""
        return True if "scheme" in self.options else bool(self.options["fp8"]) if "fp8" in self.options else None

    @property
    def scheme(self) -> Scheme | None:
        """The one that its options say."""
        if "scheme" in self.options:
            return Scheme.parse(str(self.options["scheme"]))
        blocks = {key: value for key, value in self.options.items() if key in BLOCK_OPTIONS and isinstance(value, int)}
        return Scheme.of("fp8", **blocks) if self.quantizes else None

    def _has(self, trait: str) -> bool:
        numbers = tuple((key, value) for key, value in self.options.items() if type(value) is int)
        return trait in stated_traits(self.name, numbers)

    @property
    def cuts_by_heads(self) -> bool:
        """It builds a framework's own modules, so it needs the model's config and its family."""
        return "head_dim" in self.known_options

    @property
    def cuts_by_role(self) -> bool:
        """It must know what each tensor is for. The others take any tensors, and give them back as they were."""
        return self.cuts_by_heads or self._has("cuts by role")

    @property
    def holds_whole_tensors(self) -> bool:
        """Its one rank has each tensor as a buffer of the same name, as a model's published files do."""
        return self._has("whole tensors")

    @property
    def holds_parameters(self) -> bool:
        """Its buffers are a trainer's own tensors, whatever that calls them, and it cuts only the parameters."""
        return self._has("a trainer's parameters")

    @property
    def holds_dtensors(self) -> bool:
        """Its buffers are the local parts of DTensors, which some formats join by themselves."""
        return self._has("DTensors")

    @property
    def depends_on_order(self) -> bool:
        """Its buffers may depend on the order of `model.parameters()`."""
        return self._has("depends on order")

    @property
    def follows_memory(self) -> bool:
        """Its buffers depend on how transformers joins the tensors of the files in memory."""
        return self._has("follows memory")

    @property
    def fits_vllm_files(self) -> bool:
        """vLLM can load it from pre-sharded files."""
        return self._has("vLLM's files")

    def with_dtype(self, dtype: object) -> Preset:
        if dtype is None:
            return self
        wanted = floating(dtype)
        if self.options.get("dtype", wanted) != wanted:
            raise SpecError(f"the dtype is given as {wanted!s} and also by the preset `{self}`")
        return replace(self, options={**self.options, "dtype": wanted})
