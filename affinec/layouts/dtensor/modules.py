"""Reads the weights of a live module, as they are after the optimizer's last step."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from affinec.cluster.torch_private import all_modules, is_fsdp2
from affinec.errors import InvalidMapError
from affinec.model import wrappers
from affinec.model.transformers.installed import class_name, config_of


def settle(model: torch.nn.Module) -> None:
    """Makes its registered parameters the only ones that count, and up to date."""
    for _, part in all_modules(model):
        if is_fsdp2(part):
            part.reshard()  # its next forward pass would use the gathered copies that it has kept
        elif _gathers_late(part):
            part.start_param_sync(force_sync=True)


class ModuleReader:
    """Walks the module once, and again only if its keys change."""

    def __init__(self, module: torch.nn.Module, written: bool) -> None:
        self.module, self._written = module, written
        self._keys: list[str] = []
        self._survey()

    def _survey(self) -> None:
        parts = list(self.module.modules())
        self._model: Any = next(filter(class_name, parts), None)
        self._fsdp1 = list(filter(_is_fsdp1, parts))
        self._megatron = any(type(part).__module__.startswith("megatron.") for part in parts)
        self._adapters = {} if self._written else wrappers.adapter_layers(self.module)
        if self._fsdp1 and self._written:
            raise InvalidMapError(
                "an FSDP1 module cannot be a target, as its state dict is a copy",
                help="pass `state = model.state_dict()`, and call `model.load_state_dict(state)` after each run",
            )
        if any(hasattr(parameter, "ds_tensor") for parameter in self.module.parameters()):
            raise InvalidMapError(
                "the module's parameters are partitioned by DeepSpeed's ZeRO-3, and cannot be read in place",
                help="save a checkpoint and convert it",
            )

    @property
    def config(self) -> dict[str, Any]:
        """That of the model of transformers within, if there is one."""
        return config_of(self._model)

    def read(self) -> dict[str, Any]:
        with self._fsdp1_shards():
            state = self.module.state_dict(keep_vars=not self._fsdp1)
        if (keys := list(state)) != self._keys:
            if self._keys:
                self._survey()
            self._keys, self._no_weights = keys, list(filter(self._is_no_weight, keys))
            self._ties = self._copied_ties(keys)
        wrappers.check_merged(self.module, self._adapters)
        for key in self._no_weights:
            del state[key]
        return state | {key: state[first] for key, first in self._ties.items()} if self._ties else state

    def _is_no_weight(self, key: str) -> bool:
        """A merged adapter is in the weights already, and Megatron's extra state is that of its kernels."""
        if self._adapters and wrappers.is_adapter_key(key, self._adapters):
            return True
        return self._megatron and key.endswith("._extra_state")

    def _copied_ties(self, keys: list[str]) -> dict[str, str]:
        """FSDP1 copies a tied tensor once for each name, so only the model can say which keys are one."""
        tied = getattr(self._model, "all_tied_weights_keys", {}) if self._fsdp1 else {}
        kept = set(keys) - set(self._no_weights)
        key_of = {name: key for key, name in wrappers.own_names(kept).items()} if tied else {}
        pairs = [(key_of[name], key_of[first]) for name, first in tied.items() if {name, first} <= key_of.keys()]
        return {key: first for key, first in pairs if "modules_to_save" not in key + first}

    @contextlib.contextmanager
    def _fsdp1_shards(self) -> Iterator[None]:
        """Has FSDP1 give each process its shard, whatever kind of state dict the trainer has chosen."""
        if not self._fsdp1:
            yield
            return
        from torch.distributed import fsdp

        whole = any(part.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD for part in self._fsdp1)
        kind = fsdp.StateDictType.FULL_STATE_DICT if whole else fsdp.StateDictType.SHARDED_STATE_DICT
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that FSDP1 and ShardedTensor are deprecated
            with fsdp.FullyShardedDataParallel.state_dict_type(self.module, kind):
                yield


def merged_chunks(states: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """One state dict of Megatron's virtual stages, under the names of the `megatron` preset."""
    if len(states) == 1:
        return states[0]
    named = ((number, state, wrappers.own_names(state)) for number, state in enumerate(states))
    return {f"model{number}.{name}": state[key] for number, state, names in named for key, name in names.items()}


def uses_fsdp2() -> bool:
    """Whether this process has called `fully_shard`, which makes a subclass."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and bool(fsdp.FSDPModule.__subclasses__())


def _is_fsdp1(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def _gathers_late(module: Any) -> bool:
    """Whether it is Megatron's DDP with `overlap_param_gather`, whose replicas differ until the next forward pass."""
    return hasattr(type(module), "start_param_sync") and module.ddp_config.overlap_param_gather
