"""The naming that needs no transformers: it undoes what the names themselves give away."""

from collections.abc import Collection
from dataclasses import replace

from affinec.layouts.presets.specs import config_tensors
from affinec.model.config import Config, architecture_of
from affinec.model.description import BASE_MODEL, EMBEDDING, HEAD, Model
from affinec.model.tensor_map import Shapes, TensorMap, renaming, stacked_experts
from affinec.model.wrappers import without_wrappers


def by_family(config: Config, stored: Shapes) -> Model | None:
    """None if no shipped family is named as the config's `model_type`."""
    shapes = {name: shape for name, (_, shape) in config_tensors(config).items()}
    if not shapes:
        return None
    tied = {HEAD: EMBEDDING} if EMBEDDING in shapes and HEAD not in shapes else {}
    shapes |= {name: shapes[twin] for name, twin in tied.items()}
    return replace(
        _naming(stored, shapes),
        architecture=architecture_of(config),
        shapes=shapes,
        tied=tied,
        differs_in_memory=any(".experts.0." in name or name.startswith("language_model.") for name in shapes),
        by_family=True,
    )


def by_names_alone(stored: Shapes, why: str) -> Model:
    """For a model that nobody knows."""
    naming = _naming(stored, ())
    return replace(naming, shapes=naming.found, unknown=why)


def _naming(stored: Shapes, published: Collection[str]) -> Model:
    unwrap = renaming(stored, without_wrappers)
    rename = unwrap.then(adding_base_model(unwrap.shapes(stored)))
    renamed = rename.shapes(stored)
    unstack = stacked_experts({name: shape for name, shape in renamed.items() if name not in published})
    if not unstack.new.keys().isdisjoint(renamed):  # there are stacks, and the experts apart as well
        unstack = TensorMap()
    return Model(stored, rename.then(unstack), in_memory=bool(unwrap.old or unstack.old))


def adding_base_model(shapes: Shapes) -> TensorMap:
    """Gives the tensors of a language model that was saved without its head the names that they have under one."""
    if EMBEDDING.removeprefix(BASE_MODEL) not in shapes:
        return TensorMap()
    body = "embed_tokens.", "layers.", "norm."
    return renaming(shapes, lambda name: BASE_MODEL + name if name.startswith(body) else name)
