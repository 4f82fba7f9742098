"""The `quantization_config` of a model: which scheme it means, and what to write for one."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from affinec.errors import FormatError, SpecError
from affinec.ir.quantization import block_fp8
from affinec.quant.scheme import WHOLE_ROW, Codes, Rule, Scheme

Config = Mapping[str, Any]

KEY = "quantization_config"
ALL_KEYS = (KEY, "compression_config", "quantization")

GPT_OSS = Scheme.of("mxfp4", format="gpt_oss")
MODELOPT = Scheme.of("nvfp4", format="modelopt")

_METHODS = {"fp8": "FP8", "gptq": "GPTQ", "awq": "AWQ", "mxfp4": "MXFP4", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}

_COMPRESSED_FORMATS = {
    "fp8_channel": "float-quantized",
    "mxfp8": "mxfp8-quantized",
    "int4": "pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "nvfp4": "nvfp4-pack-quantized",
}
"""What compressed-tensors calls the files of each scheme."""

_REGEX = "re:"


class Settings(NamedTuple):
    scheme: Scheme
    unquantized: tuple[str, ...] = ()  # modules: whole names, how those end, patterns with `*`, or `re:` expressions
    only: tuple[str, ...] = ()  # if not all linear modules are quantized: whole names or `re:` expressions
    calibration: str = ""  # what its values were chosen by, if not by the weights alone

    @property
    def needs_names(self) -> bool:
        """Whether only `left_alone` can tell which modules are not quantized."""
        return bool(self.only) or any(entry.startswith(_REGEX) for entry in self.unquantized)

    def left_alone(self, modules: Iterable[str]) -> tuple[str, ...]:
        """`unquantized`, with some of a model's modules in place of the expressions."""
        plain = tuple(entry for entry in self.unquantized if not entry.startswith(_REGEX))
        skipped, only = _matcher(set(self.unquantized) - set(plain)), _matcher(self.only)
        return plain + tuple(name for name in modules if skipped(name) or (self.only and not only(name)))


def _matcher(entries: Iterable[str]) -> Callable[[str], bool]:
    names = set(entries)
    try:
        expressions = [re.compile(entry.removeprefix(_REGEX)) for entry in names if entry.startswith(_REGEX)]
    except re.error as error:
        raise FormatError(f"the config's `{_REGEX}{error.pattern!s}` is no regular expression: {error.msg}") from None
    return lambda name: name in names or any(expression.match(name) for expression in expressions)


def _found(config: Config) -> tuple[str, Config]:
    """The settings of any method, and their key. They are empty if there are none."""
    places = [place for place in (config, config.get("text_config")) if isinstance(place, Mapping)]
    for key, value in ((key, place[key]) for place in places for key in ALL_KEYS if key in place):
        if isinstance(found := value.to_dict() if hasattr(value, "to_dict") else value, Mapping) and found:
            return key, found
    return KEY, {}


def _word(value: object) -> str:
    """The objects of transformers have enums where files have strings."""
    return "" if value is None else str(getattr(value, "value", value))


def configured_method(config: Config) -> str | None:
    """The method that a config claims, as people write it, with what keeps it from being a scheme if that is known."""
    key, found = _found(config)
    if not found:
        return None
    method = _word(found.get("quant_method")) or ("bitsandbytes" if "load_in_8bit" in found else key)
    if isinstance(read := _read(found), Settings):
        return read.scheme.label
    return _METHODS.get(method.lower(), method) + (f" with {read}" if read else "")


def is_never_plain(config: Config) -> bool:
    """Whether the method's loaders read no plain weights. Some others quantize them as they load."""
    return bool(settings_in(config)) or configured_method(config) in _METHODS.values()


def settings_in(config: Config) -> Settings | None:
    """None unless the config is that of a model in one of the schemes."""
    read = _read(_found(config)[1])
    return read if isinstance(read, Settings) else None


def has_static_activations(config: Config) -> bool:
    """Whether a model in one of the schemes has calibrated scales for its activations."""
    found = _found(config)[1]
    if groups := _groups(found):
        inputs = (group.get("input_activations") for group in groups)
        return any(isinstance(each, Mapping) and _word(each.get("dynamic")) != "True" for each in inputs)
    algorithm = _word((found.get("quantization") or found).get("quant_algo"))
    return found.get("activation_scheme") == "static" or algorithm.upper() == "NVFP4"


def _read(found: Config) -> Settings | str:
    """Or else the feature that no scheme has, which may be empty."""
    method, modelopt = _word(found.get("quant_method")), found.get("quantization") or found
    if method == "fp8":
        return _read_fp8(found)
    if method in (GPT_OSS.method, "gpt_oss_mxfp4"):  # as vLLM renames it
        return Settings(GPT_OSS, _modules(found, "modules_to_not_convert"))
    if method == "compressed-tensors":
        return _read_compressed(found)
    if isinstance(modelopt, Mapping) and (algorithm := _word(modelopt.get("quant_algo"))):
        if algorithm.upper() not in ("NVFP4", "W4A16_NVFP4") or (modelopt.get("group_size") or 16) != 16:
            return f"{algorithm:.40}"
        return Settings(MODELOPT, _modules(modelopt, "ignore", "exclude_modules"))
    return ""


def _modules(found: Config, *keys: str) -> tuple[str, ...]:
    key = next(filter(found.get, keys), keys[0])
    if not isinstance(modules := found.get(key) or (), list | tuple):
        raise FormatError(f"`{key}` of the config must be a list, not {modules!r:.80}")
    return tuple(map(str, modules))


def _read_fp8(found: Config) -> Settings | str:
    if not (block := found.get("weight_block_size")) or found.get("fmt") not in (None, "e4m3"):
        return ""
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        raise FormatError(f"`weight_block_size` of the config must be two positive numbers, not {block!r:.80}")
    scheme = block_fp8(block[0], block[1], found.get("scale_fmt") == "ue8m0")
    return Settings(scheme, _modules(found, "modules_to_not_convert", "ignored_layers"))


def _groups(found: Config) -> list[Config]:
    listed = found.get("config_groups")
    groups = listed.values() if isinstance(listed, Mapping) else ()
    return [group for group in groups if isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping)]


def _read_compressed(found: Config) -> Settings | str:
    groups, sparsity = _groups(found), found.get("sparsity_config")
    if found.get("transform_config"):
        return "transforms"
    if isinstance(sparsity, Mapping) and _word(sparsity.get("format")) not in ("", "dense"):
        return "sparsity"
    schemes = {_compressed_scheme(group, _word(group.get("format") or found.get("format"))) for group in groups}
    if len(schemes) != 1:
        return "several schemes" if schemes else ""
    if isinstance(scheme := schemes.pop(), str):
        return scheme
    targets = [target for group in groups for target in _modules(group, "targets")]
    calibration = "activation ordering" if any(group["weights"].get("actorder") for group in groups) else ""
    return Settings(scheme, _modules(found, "ignore"), () if "Linear" in targets else tuple(targets), calibration)


def _compressed_scheme(group: Config, files: str) -> Scheme | str:
    weights = {key: _word(value) for key, value in group["weights"].items()}
    if weights.get("actorder") in ("True", "group", "dynamic"):
        return "activation ordering"
    if weights.get("symmetric") == "False":
        return "zero points"
    for name, wanted in _COMPRESSED_FORMATS.items():
        try:
            scheme = Scheme.parse(f"int4:group={weights.get('group_size')}" if name == "int4" else name)
        except SpecError:
            continue
        fits = all(weights.get(key) == str(value) for key, value in _compressed_weights(scheme).items())
        if fits and files == wanted and not (name == "int4" and group.get("input_activations")):
            return scheme
    return f"{weights.get('num_bits')}-bit {weights.get('type')} by {weights.get('strategy')}, {files}"[:80]


def _compressed_weights(scheme: Scheme) -> dict[str, Any]:
    """What tells the schemes apart there."""
    values = {"num_bits": 8 if scheme.pack == 1 else 4, "type": "int" if scheme.codes == Codes.INT4 else "float"}
    if scheme.block[1] == WHOLE_ROW:
        return values | {"strategy": "channel"}
    return values | {
        "strategy": "tensor_group" if scheme.rule == Rule.NVFP4 else "group",
        "group_size": scheme.block[1],
    }


def _written(scheme: Scheme, modules: list[str]) -> dict[str, Any]:
    """No activations are calibrated. 8-bit ones are scaled as they come, and those of 4-bit weights stay in 16 bits."""
    if scheme.method == "fp8":
        power_of_two = {"scale_fmt": "ue8m0"} if scheme.rule == Rule.FP8_POWER_OF_TWO else {}
        blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": list(scheme.block)}
        return blocks | power_of_two | {"modules_to_not_convert": modules}
    if scheme.method == GPT_OSS.method:
        return {"modules_to_not_convert": modules}
    if scheme.method == MODELOPT.method:
        return {"quant_algo": "W4A16_NVFP4", "group_size": scheme.block[1], "ignore": modules}
    weights = _compressed_weights(scheme) | {"symmetric": True, "dynamic": False}
    weights |= {"scale_dtype": f"torch.{scheme.scale_dtype.torch_name}"} if scheme.scale_dtype else {}
    activations = weights | {"dynamic": True} | ({"strategy": "token"} if scheme.block[1] == WHOLE_ROW else {})
    files = {"format": _COMPRESSED_FORMATS[scheme.name]}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations if scheme.pack == 1 else None}
    return files | {"quantization_status": "compressed", "config_groups": {"group_0": group | files}, "ignore": modules}


def with_settings(config: Config, settings: Settings | None) -> dict[str, Any]:
    """The config of the same model in a scheme, or with None, unquantized."""
    key = _found(config)[0] if settings_in(config) else KEY
    result = {name: value for name, value in config.items() if name not in (KEY, key)}
    if isinstance(result.get("text_config"), Mapping):
        result["text_config"] = with_settings(result["text_config"], None)
    if settings:
        result[KEY] = {"quant_method": settings.scheme.method} | _written(settings.scheme, list(settings.unquantized))
    return result


def quantized_as(config: Config, other: Config) -> dict[str, Any]:
    """The config with the quantization of another, of any method, in place of its own."""
    key, found = _found(other)
    return with_settings(config, None) | ({key: found} if found else {})
