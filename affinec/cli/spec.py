"""`affinec spec`: print the spec that takes a model from one preset to another."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from affinec.cli.progress import working
from affinec.errors import AffinecError
from affinec.files.paths import local_path

_IMPORT = re.compile(r'import "affinec:(\w+)"')


def command(
    model: Annotated[Path, typer.Argument(metavar="CONFIG_OR_MODEL_DIR", help="A config.json, or a model's folder.")],
    source: Annotated[str, typer.Option("--from", metavar="PRESET", help="Such as fsdp:dp=8.")],
    target: Annotated[str, typer.Option("--to", metavar="PRESET", help="Such as vllm:tp=4,pp=2.")],
    dtype: Annotated[str | None, typer.Option(help="Store the target's floating tensors in this dtype.")] = None,
    unpack: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write spec.shard and the files it imports to a new folder.")
    ] = None,
) -> None:
    """Print the spec that takes a model from one preset to another."""
    from affinec.api.layout import parse
    from affinec.files.model_config import CONFIG, read_config
    from affinec.layouts.presets.specs import Preset, hiding_preset_lines, spec_text

    presets = Preset.parse(source), Preset.parse(target)
    tensors = _stored_tensors(model) if local_path(model).is_dir() else None
    if tensors and not any(preset.depends_on_order for preset in presets):
        tensors = {name: tensors[name] for name in sorted(tensors, key=_counting)}
    config = read_config(model) if tensors is None or (model / CONFIG).exists() else {}
    text = spec_text(config, *presets, tensors, dtype)
    with working("checking"), hiding_preset_lines():
        parse(text)  # a size that cannot work is better refused than printed
    if unpack is None:
        print(text, end="")
    else:
        _unpack(text, local_path(unpack))


def _stored_tensors(folder: Path) -> dict[str, Any] | None:
    from affinec.checkpoint.decide.layouts import tensors_in
    from affinec.formats.registry import format_of, open_checkpoint

    if not format_of(folder):
        return None
    checkpoint = open_checkpoint(folder)
    # The buffers of a format with a preset are not the tensors, so the config has to tell those.
    return tensors_in(checkpoint) if checkpoint.layout or (checkpoint.ranks == [0] and not checkpoint.preset) else None


def _counting(name: str) -> str:
    """Sorts layer 2 before layer 10, so that layers fold into loops."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(20), name)


def _unpack(text: str, folder: Path) -> None:
    from affinec.layouts.presets.specs import shipped

    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise AffinecError(f"{folder} exists already", help="name a new or empty folder")
    files, unread = {"spec": text}, [text]
    while unread:
        for name in set(_IMPORT.findall(unread.pop())) - files.keys():
            files[name] = shipped()[name]
            unread.append(files[name])
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.shard").write_text(_IMPORT.sub(r'import "\1.shard"', content), encoding="utf-8")
    print(folder / "spec.shard")
