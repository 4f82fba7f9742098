"""The namings of some stored tensors that the installed transformers offers. Importing this module needs no torch."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from affinec.errors import AffinecError, InvalidMapError
from affinec.ir.dtypes import FLOAT_BITS, DType
from affinec.model.config import Config
from affinec.model.description import Model
from affinec.model.tensor_map import Shapes, TensorMap, renaming
from affinec.model.transformers.child import ChildFailedError, transformers_is_installed, with_transformers
from affinec.model.wrappers import without_wrappers

if TYPE_CHECKING:
    from affinec.model.transformers.model import KnownModel


def namings_by_transformers(config: Config, stored: Shapes, dtype: DType | None) -> list[Model] | str:
    """The namings, or else why it has none. `dtype` is one that the tensors will be rounded to."""
    if not transformers_is_installed():
        return "transformers is not installed"
    try:
        return with_transformers(_of_any_head, dict(config), dict(stored), dtype)
    except ChildFailedError as error:
        return error.message


def _of_any_head(config: Config, stored: Shapes, dtype: DType | None) -> list[Model] | str:
    """With no `architectures` the head is the one that generates text, unless others fit the tensors exactly."""
    from affinec.model.transformers.installed import classes_with_heads

    try:
        usual = _of_one_class(config, stored, dtype)
    except AffinecError as error:
        return error.message
    head_is_open = not config.get("architectures") and all(each.mismatch.size for each in usual)
    fitting: list[Model] = []
    if head_is_open and any(each.mismatch.only_heads_differ(each.base_model) for each in usual):
        for name in classes_with_heads(str(config.get("model_type"))):
            with suppress(AffinecError):
                namings = _of_one_class({**config, "architectures": [name]}, stored, dtype)
                fitting += [each for each in namings if not each.mismatch.size]
    return fitting or usual


def _of_one_class(config: Config, stored: Shapes, dtype: DType | None) -> list[Model]:
    from affinec.model.transformers.model import known_model

    known = known_model(config)
    may_be_missing = filter(known.may_be_missing, known.in_memory)
    model = Model(
        stored,
        architecture=known.architecture,
        shapes={name: tensor.shape for name, tensor in known.published.items()},
        tied=known.tied,
        optional=frozenset(new for name in may_be_missing for new in known.to_published.names(name)),
        kept_in_f32=frozenset(known.kept_in_f32(dtype) if dtype is not None else ()),
        not_floating=frozenset(name for name, tensor in known.published.items() if tensor.dtype not in FLOAT_BITS),
        differs_in_memory=bool(known.to_published.old),
        base_model=f"{known.base_model_prefix}.",
        full_config=known.full_config,
    )
    namings = list(filter(None, (_read(known, model, *way) for way in _as_saved(known, stored))))
    if all(each.accounted_for != stored.keys() for each in namings):  # only then, as it traces a whole load
        with suppress(InvalidMapError):  # `from_pretrained` cannot read them either
            older = _read(known, model, *_as_loaded(known, stored))
            if older and not any(older.accounted_for <= each.accounted_for for each in namings):
                namings.append(older)
    return namings


def _as_saved(known: "KnownModel", stored: Shapes) -> Iterator[tuple[TensorMap, bool]]:
    """The names as published ones, and as those in memory. Each map comes with its `Model.in_memory`."""
    unwrap = renaming(stored, without_wrappers)
    yield unwrap, bool(unwrap.old)
    # A tensor of another shape is left for the comparison to report.
    in_memory = {name: tensor.shape for name, tensor in known.in_memory.items()}
    save = known.to_published.only(
        name for name, shape in unwrap.shapes(stored).items() if in_memory.get(name) == shape
    )
    if save.old or save.refused:
        yield unwrap.then(save), True


def _as_loaded(known: "KnownModel", stored: Shapes) -> tuple[TensorMap, bool]:
    """The names as any others that `from_pretrained` reads."""
    unwrap = renaming(stored, without_wrappers)
    shapes = unwrap.shapes(stored)
    load = known.to_files(shapes).inverse()
    return unwrap.then(load).then(known.to_published.only(load.shapes(shapes))), bool(unwrap.old)


def _read(known: "KnownModel", model: Model, to_published: TensorMap, in_memory: bool) -> Model | None:
    """None if the tensors cannot be read so, as when two of them would get one name."""

    def is_skipped(name: str) -> bool:
        unsaved = name in known.in_memory and known.may_be_missing(name)
        return unsaved or known.may_be_surplus(name) or known.may_be_surplus(model.base_model + name)

    model = replace(model, to_published=to_published, in_memory=in_memory)
    try:
        return replace(model, skipped=frozenset(filter(is_skipped, model.found.keys() - model.shapes.keys())))
    except InvalidMapError:
        return None
