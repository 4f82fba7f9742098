"""Asks the installed transformers what it expects of some stored tensors."""

import importlib.util
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from affinec.errors import AffinecError, InvalidMapError
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.model.expected import Expected, Shapes, mapped_shapes, unwrapping
from affinec.model.tensor_map import MapBuilder, TensorMap, flipped
from affinec.model.transformers.child import ChildFailedError, with_transformers


def from_transformers(config: Mapping[str, Any], stored: Shapes, dtype: DType | None) -> Expected | str:
    """What it expects, or else why it cannot tell. `dtype` is the one that the tensors will be cast to."""
    if not transformers_is_installed():
        return "transformers is not installed"
    try:
        return with_transformers(_answer, dict(config), dict(stored), dtype)
    except ChildFailedError as error:
        return error.message


def transformers_is_installed() -> bool:
    return importlib.util.find_spec("transformers") is not None


def _answer(config: Mapping[str, Any], stored: Shapes, dtype: DType | None) -> Expected | str:
    """With no `architectures` the head is a guess, which yields to one that fits the tensors exactly."""
    from affinec.model.transformers.installed import classes_with_heads

    guess = _of_one_class(config, stored, dtype)
    if isinstance(guess, str) or config.get("architectures") or not guess.mismatch.only_heads_differ(guess.base_model):
        return guess
    for name in classes_with_heads(str(config.get("model_type"))):
        other = _of_one_class({**config, "architectures": [name]}, stored, dtype)
        if not isinstance(other, str) and not other.mismatch.size:
            return other
    return guess


def _of_one_class(config: Mapping[str, Any], stored: Shapes, dtype: DType | None) -> Expected | str:
    from affinec.model.transformers.model import known_model

    try:
        model = known_model(config)
        published = {name: tensor.shape for name, tensor in model.published.items()}
    except AffinecError as error:
        return error.message
    optional = (new for name in model.in_memory if model.may_be_missing(name) for new in model.to_published.names(name))
    kept = frozenset(model.kept_in_f32(dtype) if dtype is not None else ())
    expected = Expected(model.architecture, stored, published, model.tied, frozenset(optional), kept_in_f32=kept)
    best = expected = replace(
        expected,
        not_floating=frozenset(name for name, tensor in model.published.items() if tensor.dtype not in FLOAT_BITS),
        differs_in_memory=bool(model.to_published.old),
        base_model=f"{model.base_model_prefix}.",
        full_config=model.full_config,
    )
    for reading in _readings(model, expected):
        with suppress(InvalidMapError):  # the tensors cannot be read in this way
            extra = (name for name in reading.found if name not in published)
            skipped = frozenset(name for name in extra if _is_skipped(model, name))
            reading = replace(reading, skipped=reading.skipped | skipped)
            best = min(best, reading, key=lambda each: each.mismatch.size)
        if not best.mismatch.size:
            break
    return best


def _is_skipped(model: Any, name: str) -> bool:
    unsaved = name in model.in_memory and model.may_be_missing(name)
    return unsaved or model.may_be_surplus(name) or model.may_be_surplus(f"{model.base_model_prefix}.{name}")


def _readings(model: Any, expected: Expected) -> Iterator[Expected]:
    """The stored names as published ones, as those in memory, and as any others that `from_pretrained` reads."""
    unwrap = unwrapping(expected.stored)
    shapes, expected = mapped_shapes(expected.stored, [unwrap]), replace(expected, in_memory=bool(unwrap.old))
    yield replace(expected, maps=(unwrap,))
    # One of another shape is left for the comparison to report.
    fitting = (n for n, shape in shapes.items() if n in model.in_memory and model.in_memory[n].shape == shape)
    to_published = model.to_published.only(fitting)
    yield replace(expected, maps=(unwrap, to_published), in_memory=bool(unwrap.old or to_published.old))
    try:
        to_files = model.to_files(shapes)
    except InvalidMapError:
        return
    to_memory = _inverse(to_files, shapes)
    yield replace(expected, maps=(unwrap, to_memory, model.to_published.only(mapped_shapes(shapes, [to_memory]))))


def _inverse(tensor_map: TensorMap, new_shapes: Shapes) -> TensorMap:
    builder = MapBuilder(new_shapes)
    for old, (shape, names, links) in tensor_map.old.items():
        builder.new[old] = shape
        for slot, offset, at, axes in links.links:
            builder.link(names[slot], old, offset, at, flipped(axes))
    return builder.finish()
