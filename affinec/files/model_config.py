"""A model's `config.json`, and the folders beside it that belong to the model."""

import os
import re
from typing import Any

from affinec.errors import FormatError
from affinec.files.paths import local_path
from affinec.files.text import read_json

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
CHAT_TEMPLATES = "additional_chat_templates"

_SIDE_FOLDER = re.compile(r".*tokenizer|language_model|speaker_embeddings|[0-9]_.*")
"""Of processors, and the modules of sentence-transformers, such as `1_Pooling`."""


def is_side_folder(name: str, beside_config: bool = True) -> bool:
    return name == CHAT_TEMPLATES or (beside_config and _SIDE_FOLDER.fullmatch(name) is not None)


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A model's config, from its file or from the folder that has it."""
    path = local_path(path, FormatError)
    if path.is_dir() and not os.path.lexists(path / CONFIG):
        raise FormatError(f"{path} has no {CONFIG}")
    return read_json(path / CONFIG if path.is_dir() else path)
