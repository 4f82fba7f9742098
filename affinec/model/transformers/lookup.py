"""What transformers builds from a config alone, for the presets. Importing this module needs no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from affinec.errors import SpecError
from affinec.model.config import Config

if TYPE_CHECKING:
    from affinec.model.transformers.model import KnownModel


def model_of(config: Config) -> KnownModel:
    try:
        from affinec.model.transformers.model import known_model
    except ImportError:
        raise SpecError("torch is not installed", help="pip install torch 'transformers>=5'") from None
    return known_model(config)


def model_if_known(config: Config) -> KnownModel | None:
    try:
        return model_of(config)
    except SpecError:
        return None
