"""`affinec convert` as a function. It needs no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from affinec.checkpoint import convert as conversion
from affinec.checkpoint.decide.layouts import Input, OptionError, PathText
from affinec.checkpoint.decide.weights import Choices
from affinec.checkpoint.execute.destination import Destination
from affinec.checkpoint.execute.workers import memory_beside_caller
from affinec.errors import expect, option
from affinec.formats.base import PART_BYTES, Output, OutputOptions
from affinec.formats.registry import outputs, resolve_target
from affinec.formats.safetensors import Safetensors
from affinec.ir.dtypes import DType
from affinec.ir.sizes import bytes_of
from affinec.layouts.presets.quantizing import quantizing
from affinec.layouts.presets.specs import Preset


class Converted(NamedTuple):
    files: list[Path]  # that hold the weights
    nbytes: int  # of the weights


def convert(
    source: PathText,
    out: PathText,
    to: str | None = None,
    *,
    optimizer: bool = False,
    spec: PathText | None = None,
    from_: str | None = None,
    params: Mapping[str, object] | None = None,
    dtype: object = None,
    quantize: str | None = None,
    keep_dtype: Sequence[str] = (),
    ignore: Sequence[str] = (),
    allow_mismatch: bool = False,
    allow_unscaled: bool = False,
    adapter: PathText | None = None,
    base_only: bool = False,
    config: object = None,
    prefix: str | None = None,
    file_names: str | None = None,
    max_file_size: int | str | None = None,
    memory: int | str | None = None,
    force: bool = False,
    local: bool = True,
) -> Converted | None:
    """Rewrites a checkpoint in another layout, in bounded memory. The keywords are the command's options.

    With `local=False` all processes that torchrun started must call it. They share the work, and all but the first
    get None.
    """
    choices = Choices(None, keep_dtype, ignore, allow_mismatch, allow_unscaled=allow_unscaled, base_only=base_only)
    request = request_of(to, optimizer, spec, dtype, quantize, choices, file_names, max_file_size)
    request = request._replace(memory=memory_beside_caller() if memory is None else bytes_of(memory), alone=local)
    input = Input.of(source, prefix, from_, spec, params, config, adapter, optimizer)
    destination = Destination(out, force)
    output = conversion.convert(input, destination, request)
    return converted(output, destination) if output else None


def converted(output: Output, destination: Destination) -> Converted:
    files = output.files
    return Converted([destination.path / file.name for file in files], sum(file.data_bytes for file in files))


def request_of(
    to: str | None,
    optimizer: bool,
    spec: PathText | None,
    dtype: object,
    quantize: str | None,
    choices: Choices,
    file_names: str | None,
    max_file_size: int | str | None,
) -> conversion.Request:
    """Checks the keywords that say what to write. `choices` are as the user gave them."""
    if (spec is None) == (to is None):
        raise OptionError(f"give either {option('spec')} or {option('to')}")
    expect("`to`", to, str | None, "a string such as 'vllm:tp=4'")
    expect("`optimizer`", optimizer, bool, "True or False")
    preset, usual_names = (Preset("hf"), "rank") if to is None else resolve_target(to, optimizer)
    preset, names = preset.with_dtype(dtype), file_names or usual_names
    if quantize is not None:
        preset = _quantizing(preset, quantize, to)
    if names not in outputs():
        raise OptionError(f"{option('file_names', names)} is not one of {', '.join(outputs())}")
    if names == "vllm" and to and not preset.fits_vllm_files:
        raise OptionError("vLLM reads its own files only as the vllm preset with no pp")
    if optimizer and (quantize is not None or not outputs()[names].takes_state):
        formats = ", ".join(name for name, output in outputs().items() if output.takes_state)
        raise OptionError(f"{option('optimizer')} is for the formats {formats}, with no {option('quantize')}")

    layout, cast = without_dtype(preset)
    # Megatron's files are the same for any `ep`, but for one bit: whether its experts have an optimizer of their own.
    ep = layout.options.get("ep") if optimizer else None
    layout = replace(layout, options={key: value for key, value in layout.options.items() if key != "ep" or not ep})
    part_bytes = PART_BYTES if max_file_size is None else bytes_of(max_file_size)
    choices = choices._replace(
        dtype=cast,
        keep_dtype=patterns("keep_dtype", choices.keep_dtype),
        ignore=patterns("ignore", choices.ignore),
        to_safetensors=names in Safetensors.outputs,
    )
    options = OutputOptions(names, part_bytes, to and str(preset), expert_parallel=None if ep is None else ep != 1)
    return conversion.Request(None if to is None else replace(layout, as_typed=to), choices, options)


def _quantizing(preset: Preset, scheme: str, to: str | None) -> Preset:
    if to is None:
        raise OptionError(
            f"{option('quantize')} does not go with {option('spec')}: a spec has the views `quantize` and `scales`"
        )
    return quantizing(replace(preset, as_typed=to), scheme)


def without_dtype(preset: Preset) -> tuple[Preset, DType | None]:
    """A preset would cast every tensor, and some must stay as they are. So the steps of a conversion do the cast."""
    options = dict(preset.options)
    dtype = options.pop("dtype", None)
    return replace(preset, options=options), dtype if isinstance(dtype, DType) else None


def patterns(keyword: str, given: Sequence[str]) -> list[str]:
    expect(f"`{keyword}`", given, str | list | tuple | set, "a list of patterns")
    for pattern in (found := [given] if isinstance(given, str) else list(given)):
        expect(f"a pattern of `{keyword}`", pattern, str, "a string")
    return found
