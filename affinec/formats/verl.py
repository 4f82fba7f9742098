"""verl's FSDP checkpoints: each rank's `torch.save` of a state dict of DTensors, which record their own placements."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from affinec.errors import FormatError
from affinec.formats.archives import is_tensor
from affinec.formats.base import Checkpoint
from affinec.formats.inputs import Stored
from affinec.formats.model_entries import NOT_TENSORS, NOT_THE_MODEL
from affinec.formats.pickles import reading, text_of
from affinec.formats.saved_dtensors import SavedPlacement, SavedShard, saved_shard, shards_of
from affinec.formats.state import TrainerState
from affinec.formats.verl_output import FSDP_CONFIG, VerlOutput, rank_file
from affinec.formats.verl_state import VerlStateReader, opened
from affinec.ir.layout import MAX_PROCESSES, LayoutIR, Tensor
from affinec.layouts.builder import LayoutBuilder, Sharding

_FILE = re.compile(r"(model|optim|extra_state)_world_size_(\d+)_rank_(\d+)\.pt")


class VerlFsdp(Checkpoint):
    outputs: ClassVar = {"verl": VerlOutput}
    targets: ClassVar = {"verl": "fsdp"}
    keeps_order = True

    @staticmethod
    def trainer_files(names: Sequence[str]) -> list[str]:
        return [name for name in names if _FILE.fullmatch(name) or name == FSDP_CONFIG]

    @staticmethod
    def detect(path: Path) -> bool:
        return path.is_dir() and any(name.startswith("model") and _FILE.fullmatch(name) for name in os.listdir(path))

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path, prefix)
        files = [match for name in sorted(os.listdir(path)) if (match := _FILE.fullmatch(name))]
        sizes = sorted({int(match[2]) for match in files if match[1] == "model"})
        if len(sizes) > 1 or not 0 < sizes[0] <= MAX_PROCESSES:
            raise FormatError(f"{path} has model files for the world sizes {sizes}", help="keep those of one run")
        self.leave_out(NOT_THE_MODEL, (match[1] for match in files if match[1] != "model"))
        self._buffers: list[dict[str, Stored]] = []
        self._paths: list[Path] = []
        placements: dict[str, dict[int, SavedPlacement]] = {}
        for rank in range(sizes[0]):
            self._paths.append(path / rank_file("model", sizes[0], rank))
            self._buffers.append({})
            for name, (stored, placement) in self._read(self._paths[rank]).items():
                self._buffers[rank][name], placements.setdefault(name, {})[rank] = stored, placement
        if not placements:
            raise FormatError(f"the model files of {path} hold no tensors")
        self.ranks = list(range(sizes[0]))
        self.layout, self._placements = self._layout(placements), placements

    def buffers(self, rank: int) -> dict[str, Stored]:
        return dict(self._buffers[rank]) if rank < len(self._buffers) else {}

    def home(self, rank: int) -> Path:
        return self._paths[rank] if rank < len(self._paths) else self.path

    def _read(self, path: Path) -> dict[str, SavedShard]:
        with opened(self.files, path) as archive:
            state = {text_of(name): value for name, value in archive.value.items()}
        self.leave_out(NOT_TENSORS, (name for name, value in state.items() if not is_tensor(value)))
        shards = {}
        for short, name in self.select([name for name, value in state.items() if is_tensor(value)]).items():
            with reading(f"`{name}` in {path}", "verl"):
                shards[short] = saved_shard(archive, state[name], self.chunked)
        return shards

    def read_state(self) -> TrainerState | None:
        if not any(self.path.glob("optim_world_size_*.pt")):
            return None
        self.take_back(["optim", "extra_state"])
        return VerlStateReader(self, self._placements).read()

    def _layout(self, placements: dict[str, dict[int, SavedPlacement]]) -> LayoutIR:
        builder, shardings = LayoutBuilder(), dict[Any, Sharding]()
        for name, by_rank in placements.items():
            first, key = min(by_rank), tuple(by_rank.items())
            dtype = self._buffers[first][name].dtype
            builder.tensors[name] = Tensor(name, dtype, by_rank[first].whole)
            if key not in shardings:
                with reading(f"`{name}` in {self.path}", "verl"):
                    shardings[key] = builder.sharding(shards_of(by_rank))
            builder.add(name, dtype, shardings[key], [name])
        return builder.finish("verl", (("rank", len(self.ranks)),))
