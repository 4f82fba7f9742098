"""Megatron's older checkpoints, `--ckpt-format torch`: a `torch.save` of each rank's own parameters.

The folder `mp_rank_TT_PPP_EEE` is that of a tensor, a pipeline and an expert rank. The last two are left out where
there is only one. The parameters are the buffers of the `megatron` preset, whose options are read off the files.
"""

import math
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from affinec.errors import FormatError
from affinec.formats.archives import Archive, is_tensor
from affinec.formats.base import Checkpoint
from affinec.formats.inputs import Stored
from affinec.formats.megatron_names import EMBEDDING, EXTRA_STATE
from affinec.formats.megatron_records import run_settings, training_arguments
from affinec.formats.model_entries import NOT_THE_MODEL
from affinec.formats.pickles import reading, text_of
from affinec.layouts.presets.megatron_settings import EMBEDDING_ROWS

_FOLDER = re.compile(r"mp_rank_(\d{1,3})(?:_(\d{1,3}))?(?:_(\d{1,3}))?")
_FILES = ("model_optim_rng.pt", "model_rng.pt")

_GridPoint = tuple[int, int, int]  # a tensor, a pipeline and an expert rank


class _RankFile(NamedTuple):
    """What a rank's file shows of where it comes from."""

    path: Path
    process: Any  # that saved it, if its arguments say
    fingerprint: object


class MpRank(Checkpoint):
    @staticmethod
    def detect(path: Path) -> bool:
        return path.is_dir() and any(_FOLDER.fullmatch(name) and (path / name).is_dir() for name in os.listdir(path))

    def __init__(self, path: Path, prefix: str | None) -> None:
        super().__init__(path, prefix)
        self._arguments: dict[str, Any] = {}
        self._origins: list[_RankFile] = []  # of each folder
        folders = [match for name in sorted(os.listdir(path)) if (match := _FOLDER.fullmatch(name))]
        held = [self._read(path / folder[0]) for folder in folders]
        # A second number is the expert rank if there is no pipeline, and then the first rank has the model's end.
        has_stages = not any("decoder.final_layernorm." in name for name in held[0])
        self._held: dict[_GridPoint, dict[str, Stored]] = {}
        for folder, buffers in zip(folders, held, strict=True):
            first, second, third = (int(number or 0) for number in folder.groups())
            point = (first, second, third) if has_stages or folder[3] else (first, 0, second)
            if self._held.setdefault(point, buffers) is not buffers:
                raise FormatError(f"{path} holds the folders of more than one checkpoint")
        self._tp, self._pp, self._ep = (1 + max(along) for along in zip(*self._held, strict=True))
        self._etp, self._points = self._grid()
        origins = dict(zip(self._held, self._origins, strict=True))
        self._refuse_copies(origins)
        self._check_processes(origins)
        self.ranks = list(range(len(self._points)))
        with reading(path, "Megatron"):
            self.preset, rows = f"megatron:{self._options()}", self._embedding().shape[0] * self._tp
        self.settings = run_settings(
            path, self._arguments, {EMBEDDING_ROWS: rows, "tensor_model_parallel_size": self._tp}
        )

    def _read(self, folder: Path) -> dict[str, Stored]:
        path = next((folder / name for name in _FILES if os.path.lexists(folder / name)), folder / _FILES[0])
        with reading(path, "Megatron"):
            archive = Archive(self.files.add(path))
            saved = archive.value
            chunks = [key for key in saved if re.fullmatch(r"model\d*", text_of(key))]
            if not chunks:
                raise ValueError("it has no `model`")
            if "language_model" in saved[chunks[0]]:
                raise FormatError(f"{path} holds a legacy Megatron-LM model; affinec reads those of Megatron-Core")
            arguments = training_arguments(saved)
            self._arguments = self._arguments or arguments
            self._origins.append(_RankFile(path, arguments.get("rank"), archive.fingerprint))
            self.leave_out(NOT_THE_MODEL, (key for key in saved if key not in chunks))
            found = {}
            for chunk in chunks:
                for name, value in saved[chunk].items():
                    if EXTRA_STATE in text_of(name) or not is_tensor(value):
                        self.leave_out(NOT_THE_MODEL, [EXTRA_STATE if EXTRA_STATE in name else name])
                        continue
                    tensor = archive.tensor(value)
                    stored = Stored(tensor.dtype, tensor.shape, self.chunked.add_saved(tensor), path)
                    found[f"{chunk}.{name}" if len(chunks) > 1 else name] = stored
        return found

    def _refuse_copies(self, origins: dict[_GridPoint, _RankFile]) -> None:
        """Only the expert ranks of a stage that has no experts hold the same."""
        first: dict[object, _GridPoint] = {}
        for point, (path, _, fingerprint) in origins.items():
            twin = first.setdefault(fingerprint, point) if fingerprint else point
            if twin[:2] != point[:2] or (twin != point and any(".experts." in name for name in self._held[point])):
                message = f"{path} has the same tensors as {origins[twin].path}"
                raise FormatError(message, help="one is a copy of the other: restore that rank's own file")

    def _check_processes(self, origins: dict[_GridPoint, _RankFile]) -> None:
        """Processes count along tensor ranks first, and rise with the stage and with the expert rank."""
        ranks = {point: origin.process for point, origin in origins.items()}
        if any(type(rank) is not int for rank in ranks.values()) or len(set(ranks.values())) == 1:
            return  # one process wrote them all, as Megatron's converters do
        for (tensor, stage, expert), rank in ranks.items():
            earlier = [ranks.get(point, -1) for point in ((tensor, stage - 1, expert), (tensor, stage, expert - 1))]
            if rank % self._tp != tensor or rank <= max(earlier):
                raise FormatError(
                    f"{origins[tensor, stage, expert].path} was saved by process {rank}, which does not fit its folder",
                    help="a file has been moved or copied: put each in the folder that it was saved in",
                )

    def _grid(self) -> tuple[int, list[_GridPoint]]:
        """The ways that each expert is cut, and the folder of each rank of the preset."""
        said = self._arguments.get("expert_tensor_parallel_size")
        divisors = [size for size in range(self._tp, 0, -1) if self._tp % size == 0]
        for etp in [said] if type(said) is int and said in divisors else divisors:
            stage = range(math.lcm(self._tp, etp * self._ep))
            if len(stage) * self._pp <= len(self._held):
                points = [(rank % self._tp, p, rank // etp % self._ep) for p in range(self._pp) for rank in stage]
                if set(points) == set(self._held):
                    return etp, points
        raise FormatError(
            f"{self.path} has {len(self._held)} `mp_rank` folders, which are not all those of "
            f"tp={self._tp}, pp={self._pp} and ep={self._ep}"
        )

    def _embedding(self) -> Stored:
        embedding = next((stored for name, stored in self._held[0, 0, 0].items() if name.endswith(EMBEDDING)), None)
        if embedding is None:
            raise ValueError(f"its first rank has no `{EMBEDDING}`")
        return embedding

    def _options(self) -> str:
        names = [name for buffers in self._held.values() for name in buffers]
        options = {"tp": self._tp, "pp": self._pp, "ep": self._ep, "etp": self._etp}
        options["vpp"] = len({match[0] for name in names if (match := re.match(r"model\d+\.", name))}) or 1
        options["te"] = int(any(".layer_norm_weight" in name for name in names))
        options["grouped"] = int(not any(".local_experts." in name for name in names))
        lengths = [_layer_count(self._held[0, stage, 0]) for stage in range(self._pp)]
        if len(set(lengths)) > 1:
            options |= {"first": lengths[0], "last": lengths[-1]}
        return ",".join(f"{name}={value}" for name, value in options.items())

    def buffers(self, rank: int) -> dict[str, Stored]:
        found = self._held[self._points[rank]] if rank < len(self._points) else {}
        return {short: found[name] for short, name in self.select(list(found)).items()}

    def missing(self, rank: int) -> str:
        return f"{self.path} has the folders of {len(self._points)} ranks"

    def home(self, rank: int) -> Path:
        return next((stored.path for stored in self.buffers(rank).values()), self.path)


def _layer_count(buffers: dict[str, Stored]) -> int:
    return len({match[0] for name in buffers if (match := re.match(r"(model\d+\.)?decoder\.layers\.\d+\.", name))})
