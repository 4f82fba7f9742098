"""Finds the grammar and the CUDA sources, in a checkout or in an installed wheel."""

from pathlib import Path


def data_path(folder: str, name: str) -> Path:
    """The file `name` of the top-level folder `grammar` or `runtime`."""
    package = Path(__file__).parents[1]
    installed = package / "_data" / folder / name
    return installed if installed.exists() else package.parent / folder / name
