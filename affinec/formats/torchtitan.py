"""torchtitan's checkpoints: DCP, in which the model has names of its own. The `torchtitan` preset describes it."""

import re
from pathlib import Path
from typing import ClassVar

from affinec.errors import FormatError, option, some
from affinec.formats.dcp import DistributedCheckpoint
from affinec.formats.dcp_output import METADATA, DcpEntry, DcpOutput
from affinec.formats.inputs import InputFiles
from affinec.formats.trainer_state import NOT_THE_MODEL, KeyPath
from affinec.ir.dtypes import DType
from affinec.ir.layout import Shape

_EMBEDDING = "tok_embeddings.weight"
_SEARCHED_BYTES = 64 << 20

_KNOWN = re.compile(
    r"(tok_embeddings|norm|output)\.weight|layers\.\d+\.(moe\.experts\.w[123]|"
    r"(attention\.(w[qkvo]|[qk]_norm)|feed_forward\.w[123]|attention_norm|ffn_norm|moe\.router\.gate)\.weight)"
)
_TRAINING = re.compile(r"(optimizer|lr_scheduler|dataloader|train_state)\b|.*(freqs_cis|tokens_per_expert)$")

_ROUTER, _BIAS = "moe.router.gate.weight", "moe.expert_bias"
"""torchtitan balances the experts' loads with a bias that starts at zero. Its own export drops it too."""


class TorchtitanOutput(DcpOutput):
    def arrange(self) -> dict[str, DcpEntry]:
        """The preset has a buffer for the head, tied or not."""
        return {name: DcpEntry((name,)) for name in self.forms}

    def zero_tensors(self) -> dict[str, tuple[DType, Shape]]:
        routers = {name: shape for name, (_, shape) in self.forms.items() if name.endswith(_ROUTER)}
        return {name.removesuffix(_ROUTER) + _BIAS: (DType.f32, shape[:1]) for name, shape in routers.items()}


class Torchtitan(DistributedCheckpoint):
    outputs: ClassVar = {"torchtitan": TorchtitanOutput}
    targets: ClassVar = {"torchtitan": "torchtitan"}

    @staticmethod
    def detect(path: Path) -> bool:
        if not DistributedCheckpoint.detect(path):
            return False
        file = InputFiles().add(path / METADATA if path.is_dir() else path)
        return _EMBEDDING.encode() in file.read(0, min(file.size, _SEARCHED_BYTES))

    def choose(self, paths: dict[str, KeyPath]) -> dict[str, str]:
        if not self.finds_model:
            return super().choose(paths)
        self.leave_out(NOT_THE_MODEL, filter(_TRAINING.match, paths))
        names = super().choose({name: path for name, path in paths.items() if not _TRAINING.match(name)})
        if _EMBEDDING not in names or not any(name.startswith("layers.0.attention.") for name in names):
            return names
        biases = [name for name in names if name.endswith(_BIAS)]
        self.leave_out("steer the routing in torchtitan, but have no place in the published model", biases)
        names = {name: entry for name, entry in names.items() if name not in biases}
        if unknown := [name for name in names if not _KNOWN.fullmatch(name)]:
            raise FormatError(
                f"{self.path} is a checkpoint of torchtitan with tensors that affinec does not read: {some(unknown)}",
                help=f"it reads Llama and Qwen3 as torchtitan 0.2 names them; "
                f"{option('prefix', '')} gives the entries as they are",
            )
        self.preset = "torchtitan"
        return names
