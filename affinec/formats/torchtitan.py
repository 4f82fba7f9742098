"""torchtitan's checkpoints: DCP, in which the model has names of its own. The `torchtitan` preset describes it."""

import re
from pathlib import Path
from typing import ClassVar

from affinec.errors import FormatError, option, some
from affinec.formats.base import SmallTensor
from affinec.formats.dcp import DistributedCheckpoint
from affinec.formats.dcp_output import METADATA, DcpEntry, DcpOutput
from affinec.formats.inputs import InputFiles
from affinec.formats.model_entries import NOT_THE_MODEL, KeyPath
from affinec.ir.dtypes import DType

_EMBEDDING = "tok_embeddings.weight"
_SEARCHED_BYTES = 64 << 20

_MODULES = r"attention\.(wo|[qk]_norm|(qkv_linear\.)?w(q|k|v|qkv))|feed_forward\.w(1|2|3|13)|attention_norm|ffn_norm"
_EXPERTS = r"experts\.w[123]|routed_experts\.(inner_experts\.w[123]_E..|w(2|13)\.weight)|router\.gate\.weight"
_KNOWN = re.compile(
    rf"(tok_embeddings|norm|output|lm_head|layers\.\d+\.({_MODULES}))\.weight|"
    rf"layers\.\d+\.(moe|feed_forward)\.({_EXPERTS})"
)
_TRAINING = re.compile(r"(optimizer|lr_scheduler|dataloader|train_state|ema)\b|.*(freqs_cis|tokens_per_expert)$")

_RELEASES = {"layers.0.attention.qkv_linear.wqkv.weight": 4, "layers.0.attention.qkv_linear.wq.weight": 3}
"""A name that shows the preset's option `release`. With neither, it is 2."""

_ROUTER = re.compile(r"(layers\.\d+)\.(moe|feed_forward)\.router\.gate\.weight")
_BIAS = re.compile(r"(layers\.\d+)\.(moe|feed_forward)\.expert_bias(_E)?")
"""torchtitan balances the experts' loads with a bias that starts at zero. It changes which experts a token gets."""


class TorchtitanOutput(DcpOutput):
    keeps_unpublished, takes_state = True, False

    def arrange(self) -> dict[str, DcpEntry]:
        """The preset has a buffer for the head, tied or not."""
        return {name: DcpEntry((name,)) for name in self.forms}

    def small_tensors(self) -> dict[str, SmallTensor]:
        """Each router's bias: that of the input, or else zeros."""
        learnt = {match[1]: bias for name, bias in self.options.unpublished.items() if (match := _BIAS.fullmatch(name))}
        suffix, biases = "" if _RELEASES.keys().isdisjoint(self.forms) else "_E", {}
        for router in filter(None, map(_ROUTER.fullmatch, self.forms)):
            experts = self.forms[router[0]][1][0]
            zeros = SmallTensor(DType.f32, (experts,), bytes(experts * DType.f32.size))
            biases[f"{router[1]}.{router[2]}.expert_bias{suffix}"] = learnt.get(router[1], zeros)
        return biases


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
        biases = {name: self.read_small(self.stored(names.pop(name))) for name in list(filter(_BIAS.fullmatch, names))}
        self.unpublished = {name: bias for name, bias in biases.items() if any(bias.data)}
        self.leave_out("are zero, and so steer no routing", (name for name in biases if name not in self.unpublished))
        if unknown := [name for name in names if not _KNOWN.fullmatch(name)]:
            raise FormatError(
                f"{self.path} is a checkpoint of torchtitan with tensors that affinec does not read: {some(unknown)}",
                help=f"it reads Llama and Qwen3 of torchtitan 0.2 to 0.4; {option('prefix', '')} gives its entries",
            )
        self.preset = next((f"torchtitan:release={n}" for name, n in _RELEASES.items() if name in names), "torchtitan")
        return names
