"""What the presets that know scales are told of a scheme.

Block-scaled FP8 has options of its own: `fp8`, `block_rows`, `block_columns` and `power_of_two`. Any other is `scheme`.
"""

from collections.abc import Collection
from dataclasses import replace

from affinec.errors import SpecError, option
from affinec.layouts.presets.family import Config
from affinec.layouts.presets.preset import Option, Preset
from affinec.quant.configs import GPT_OSS, Settings
from affinec.quant.scheme import Scheme


def options_of(scheme: Scheme) -> dict[str, Option]:
    return {"fp8": 1, **dict(scheme.options)} if scheme.name == "fp8" else {"scheme": str(scheme)}


def quantizing(preset: Preset, scheme: str) -> Preset:
    """The preset with the scheme that a user has named beside it."""
    parsed = Scheme.parse(scheme)
    if not preset.knows_scales:
        raise SpecError(f"`{preset}` has no place for {parsed.label} scales", help="the presets hf and vllm have")
    # The text goes on as it is, since what it leaves out may follow from the model.
    added = {"scheme": scheme} if parsed.name != "fp8" else Preset.parse(f"hf:fp8=1,{scheme.partition(':')[2]}").options
    both = {**added, **preset.options}
    if not added.items() <= both.items() or both.keys() >= {"fp8", "scheme"}:
        raise SpecError(f"{option('quantize', scheme)} contradicts `{preset}`")
    return replace(preset, options=both)


def following(preset: Preset, settings: Settings | None, config: Config) -> Preset:
    """A preset that quantizes as the model's `settings` say, in all that it does not say itself."""
    options = dict(preset.options)
    if "scheme" in options:
        like = GPT_OSS if config.get("model_type") == "gpt_oss" else None
        options["scheme"] = str(Scheme.parse(str(options["scheme"]), like))
    if settings and preset.knows_scales and preset.quantizes is not False:
        if preset.quantizes is None or ("fp8" in options and settings.scheme.name == "fp8"):
            options = options_of(settings.scheme) | options
        options = {"unquantized": list(settings.unquantized)} | options if settings.unquantized else options
    return replace(preset, options=options)


def without_scheme(preset: Preset) -> Preset:
    """The preset for the plain model, whatever its options or a config say."""
    options = {key: value for key, value in preset.options.items() if key != "scheme"}
    return replace(preset, options=options | {"fp8": 0}) if preset.knows_scales else preset


def leaving_alone(preset: Preset, modules: Collection[str]) -> Preset:
    listed = preset.options.get("unquantized", [])
    assert isinstance(listed, list)
    return replace(preset, options={**preset.options, "unquantized": [*listed, *modules]}) if modules else preset
