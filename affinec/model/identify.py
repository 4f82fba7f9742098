"""`identify`: the one function that says what a model is. The package's docstring follows a tensor through it."""

from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from itertools import combinations

from affinec.errors import FormatError, SpecError, some
from affinec.ir.dtypes import DType
from affinec.layouts.presets.family import family_traits
from affinec.model import by_names
from affinec.model.config import Config, architecture_of, has_usual_head, in_prediction_layers, language_config
from affinec.model.description import Model
from affinec.model.tensor_map import Shapes
from affinec.model.transformers.namings import namings_by_transformers


class Origin(Enum):
    """Where some tensors are from."""

    FILES = "a model's own files, which mean what `from_pretrained` takes them for"
    TRAINER = "a trainer's checkpoint, under any names"
    LIVE = "a process, under any names. They may be any part of the model, so it is no fault that some are missing"


def identify(
    config: Config,
    stored: Shapes,
    origin: Origin,
    *,
    dtype: DType | None = None,
    has_prefix: bool = False,
    use_family: bool = True,
) -> Model:
    """What the `stored` tensors are. If they are only the language model of a larger one, so is the answer's config.

    `dtype` is one that they will be rounded to. `has_prefix` says that they were picked from a checkpoint by a prefix.
    """
    whole = _by_config(config, stored, origin, dtype, use_family)
    may_be_part = has_prefix if whole.unknown else bool(whole.mismatch.missing)
    if origin is Origin.LIVE or not may_be_part or (text := language_config(config)) is None:
        return whole
    # The part must have a place for all that the whole has. A loader of it may skip a vision tower in silence.
    part = _by_config(text, stored, origin, dtype, use_family)
    loses_nothing = not part.mismatch.surplus if whole.unknown else part.placed >= whole.placed
    return part if not part.unknown and part.placed and loses_nothing else whole


def _by_config(config: Config, stored: Shapes, origin: Origin, dtype: DType | None, use_family: bool) -> Model:
    """The family's answer stands, unless transformers accounts for more. It is not asked where it cannot."""
    if not architecture_of(config):
        return replace(by_names.by_names_alone(stored, "it has no `model_type`"), config=config)
    unquantized = {key: value for key, value in config.items() if key != "quantization_config"}
    try:
        own, needs_defaults = by_names.by_family(unquantized, stored) if use_family else None, False
    except SpecError:  # the config leaves a size to its default, or has a feature that the family lacks
        own, needs_defaults = None, True
    own = own and _allowing_for(config, own, knows_head=has_usual_head(config))
    traits = family_traits(config.get("model_type"))
    if own and _is_settled(own, origin) and has_usual_head(config) and (dtype is None or traits.keeps_nothing_in_f32):
        return own

    namings = namings_by_transformers(unquantized, stored, dtype)
    if isinstance(namings, str):
        if own and own.mismatch.surplus and not traits.has_usual_names_in_memory:
            return replace(own, doubt=own.doubt or f"these may be its names in memory, and {namings}")
        return own or replace(by_names.by_names_alone(stored, namings), config=config)
    theirs = _allowing_for(config, _only_naming(namings, origin), knows_head=True)
    if own and has_usual_head(config) and not _does_better(theirs, own):
        return replace(own, kept_in_f32=theirs.kept_in_f32)
    return theirs if needs_defaults else replace(theirs, full_config=None)


def _is_settled(model: Model, origin: Origin) -> bool:
    return model.accounted_for == model.stored.keys() and (origin is Origin.LIVE or not model.mismatch.missing)


def _does_better(one: Model, other: Model) -> bool:
    """Whether `one` accounts for all that `other` does, and accounts for more, skips less or alone misses nothing."""
    if one.accounted_for != other.accounted_for:
        return one.accounted_for > other.accounted_for
    if one.placed != other.placed:
        return one.placed > other.placed
    return bool(other.mismatch.missing) and not one.mismatch.missing


def _only_naming(namings: Sequence[Model], origin: Origin) -> Model:
    """Those that remain say the same of every tensor that they account for, so any of them will do."""
    remaining = [each for each in namings if not any(_does_better(other, each) for other in namings)]
    for one, other in combinations(remaining, 2):
        if origin is Origin.FILES and one.architecture == other.architecture:
            continue  # the first is what `from_pretrained` reads
        for name in sorted(one.accounted_for & other.accounted_for & (one.placed | other.placed)):
            if not one.to_published.agrees_with(other.to_published, name):
                raise _ambiguous(name, one, other)
    return remaining[0]


def _ambiguous(name: str, one: Model, other: Model) -> FormatError:
    def choice(model: Model) -> str:
        where = f"{'in memory' if model.in_memory else 'in the files'} of a {model.architecture}"
        if why := model.to_published.refused.get(name):
            return f"  {where}, {why}"
        reordered = model.names(name) == (name,) and not model.to_published.keeps(name)
        return f"  {where}, it is {some(list(model.names(name)))}{' in another order' if reordered else ''}"

    help = "name the model's class in `architectures` of the config"
    if one.architecture == other.architecture:
        help = "save the model with `save_pretrained` and start from those files, or describe its tensors in a spec"
    return FormatError("\n".join([f"`{name}` can be read in two ways", choice(one), choice(other)]), help=help)


def _allowing_for(config: Config, model: Model, knows_head: bool) -> Model:
    """The model with its config, and with leave to lack what that config leaves open."""
    predicting = in_prediction_layers(config, [*model.shapes, *model.found])
    heads: set[str] = set()
    if (not knows_head or _has_another_head(config, model)) and any(
        n.startswith(model.base_model) for n in model.found
    ):
        heads = {name for name in model.shapes if not name.startswith(model.base_model)}
    return replace(
        model,
        config=config,
        optional=model.optional | predicting | heads,
        skipped=model.skipped | (predicting - model.shapes.keys()),
        doubt="it has code of its own, which is never run" if "auto_map" in config else "",
    )


def _has_another_head(config: Config, model: Model) -> bool:
    """With no `architectures`, weights may have any head or none."""
    has_other = any(not name.startswith(model.base_model) for name in model.mismatch.surplus)
    has_none = not model.in_memory and not any(model.base_model in name for name in model.stored)
    return not config.get("architectures") and (has_other or has_none)
