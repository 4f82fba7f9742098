"""A state dict in a file of `torch.save`: `pytorch_model.bin`, its parts and their index, or any file by its name."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from affinec.errors import FormatError, some
from affinec.files.model_config import CONFIG
from affinec.formats.archives import Archive, is_tensor, starts_an_archive
from affinec.formats.base import Checkpoint
from affinec.formats.file_names import has_own_name
from affinec.formats.inputs import InputFiles, Stored
from affinec.formats.model_entries import NOT_TENSORS, KeyPath
from affinec.formats.pickles import MAX_DEPTH, reading, shape_of, text_of
from affinec.formats.safetensors import ADAPTER_FILE, marks_safetensors, read_index

_WHOLE_MODELS = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_NAMES = (*_WHOLE_MODELS, "adapter_model.bin", "pytorch_model_fsdp.bin", "diffusion_pytorch_model.bin")
"""What is looked for in a folder, in this order."""

MAX_ENTRIES, MAX_NAME_CHARACTERS = 1 << 20, 1 << 28


def entries(value: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Everything in nested dicts that is no dict. A list is entered too, if it starts with a tensor."""
    stack: list[tuple[KeyPath, Any]] = [((), value)]
    seen = characters = 0
    while stack:
        path, value = stack.pop()
        if isinstance(value, list | tuple) and any(map(is_tensor, value[:1])):
            value = dict(enumerate(value))
        if not isinstance(value, dict):
            characters += sum(map(len, path))  # a key is stored once, but is in the name of every entry below it
            if characters > MAX_NAME_CHARACTERS:
                raise ValueError(f"the names of its entries have over {MAX_NAME_CHARACTERS} characters")
            yield path, value
            continue
        seen += len(value)
        if len(path) >= MAX_DEPTH or seen > MAX_ENTRIES:
            raise ValueError(f"its dicts nest over {MAX_DEPTH} deep, or have over {MAX_ENTRIES} entries")
        stack += [((*path, _key_text(key)), item) for key, item in reversed(value.items())]


def _key_text(key: Any) -> str:
    return text_of(key) if isinstance(key, str) else str(key) if isinstance(key, int) else "?"


def _refuse_part_of_a_step(archive: Archive) -> None:
    """DeepSpeed's model states lack the trained weights at stage 3, and in a universal checkpoint.

    It goes by shapes, since a wrapper may give a parameter another name in the state dict.
    """
    match archive.value:
        case {"module": dict() as module, "param_shapes": [dict(), *_] as groups}:
            trained = {text_of(name): shape_of(shape) for group in groups for name, shape in group.items()}
            held = Counter(archive.tensor(each).shape for each in module.values() if is_tensor(each))
            lacking = Counter(trained.values()) - held
            if absent := [name for name, shape in trained.items() if shape in lacking and 0 not in shape]:
                message = f"{archive.file.path} is one file of a DeepSpeed checkpoint, and lacks {some(absent)}"
                raise FormatError(message, help="give its folder, with no other step in it")


class TorchSave(Checkpoint):
    @staticmethod
    def detect(path: Path) -> bool:
        if path.is_dir():
            # `from_pretrained` also prefers safetensors, but an adapter's or a value head's are no whole model.
            names = {name for name in os.listdir(path) if not has_own_name(name)}
            rivals = names if names.isdisjoint(_WHOLE_MODELS) else names - {ADAPTER_FILE}
            return not names.isdisjoint(_NAMES) and not any(map(marks_safetensors, rivals))
        if path.name.endswith((".bin.index.json", ".safetensors")):
            return path.suffix == ".json"
        file = InputFiles().add(path)
        return starts_an_archive(bytes(file.read(0, min(32, file.size))))

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path, prefix)
        self._file = next(path / name for name in _NAMES if os.path.lexists(path / name)) if path.is_dir() else path
        homes = read_index(self.files.add(self._file).path) if self._file.suffix == ".json" else {}
        self._found: dict[str, tuple[KeyPath, Archive, Any]] = {}
        for part in sorted(set(homes.values())) if homes else [self._file]:
            with reading(part, "torch.save"):
                self._list(archive := Archive(self.files.add(part)), homes)
                if self.finds_model:
                    _refuse_part_of_a_step(archive)
        if not self._found:
            raise FormatError(f"{self._file} holds no dict of tensors", help="save a model's state_dict()")
        if absent := [name for name in homes if name not in self._found]:
            if not (self.folder / CONFIG).is_file():  # else the config tells whether the model needs them
                raise FormatError(f"{homes[absent[0]]} does not hold `{absent[0]}`, though {self._file} says so")
            self.leave_out("are in the index, but in no file", absent)
        names = self.select_model({name: keys for name, (keys, _, _) in self._found.items()})
        self._buffers = {short: self._stored(name) for short, name in names.items()}

    def _list(self, archive: Archive, homes: dict[str, Path]) -> None:
        """Of two copies `from_pretrained` takes the later, which is beyond doubt only if the index agrees."""
        for keys, value in entries(archive.value):
            name = ".".join(keys)
            if not keys or not is_tensor(value):
                self.leave_out(NOT_TENSORS, [name])
            elif name in self._found and (homes.get(name) != archive.file.path or self._found[name][1] is archive):
                raise FormatError(f"`{name}` is in both {self._found[name][1].file.path} and {archive.file.path}")
            else:
                self._found[name] = keys, archive, value

    def _stored(self, name: str) -> Stored:
        _, archive, value = self._found[name]
        with reading(f"`{name}` in {archive.file.path}", "torch.save"):
            saved = archive.tensor(value)
            return Stored(saved.dtype, saved.shape, self.chunked.add_saved(saved), archive.file.path)

    def home(self, rank: int) -> Path:
        return self._file

    def buffers(self, rank: int) -> dict[str, Stored]:
        return dict(self._buffers) if rank == 0 else {}
