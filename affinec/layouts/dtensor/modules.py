"""Reads the weights of a live module, as they are after the optimizer's last step."""

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from affinec.cluster.torch_private import all_modules, drop_gathered, is_fsdp2
from affinec.errors import InvalidMapError
from affinec.layouts.dtensor.adapted import AdaptedWeights
from affinec.layouts.dtensor.peft_layers import PeftLayers
from affinec.layouts.dtensor.values import same_objects
from affinec.layouts.dtensor.zero3 import Partitions, is_partitioned
from affinec.model import wrappers
from affinec.model.transformers.installed import class_name, config_of


def settle(model: torch.nn.Module) -> None:
    """Makes its registered parameters the only ones that count, and up to date."""
    for _, part in all_modules(model):
        if is_fsdp2(part):
            drop_gathered(part)  # its next forward pass would use the gathered copies that it has kept
        elif _gathers_late(part):
            part.start_param_sync(force_sync=True)


class ModuleReader:
    """Surveys the module once, and again only if its keys or peft's layers change."""

    def __init__(self, module: torch.nn.Module, written: bool) -> None:
        self.module, self._written = module, written
        self._keys: list[str] = []
        self._adapted, self._partitions = AdaptedWeights(), Partitions()
        self._survey()

    def _survey(self) -> None:
        parts = list(self.module.modules())
        self._model: Any = next(filter(class_name, parts), None)
        self._fsdp1 = list(filter(is_fsdp1, parts))
        self._megatron = any(type(part).__module__.startswith("megatron.") for part in parts)
        self._peft = None if self._written else PeftLayers(self.module)
        self._parts = parts if self._peft else []
        if self._fsdp1 and self._written:
            raise InvalidMapError(
                "an FSDP1 module cannot be a target, as its state dict is a copy",
                help="pass `state = model.state_dict()`, and call `model.load_state_dict(state)` after each run",
            )

    @property
    def config(self) -> dict[str, Any]:
        """That of the model of transformers within, if there is one."""
        return config_of(self._model)

    def stored(self) -> dict[str, Any]:
        """The tensors as a trainer saves them: an adapter's are apart from the base weights."""
        with self._fsdp1_shards():
            state = self.module.state_dict(keep_vars=not self._fsdp1)
        if (keys := list(state)) != self._keys:
            if self._keys:
                self._survey()
            # Megatron's extra state is that of its kernels.
            self._keys, self._no_weights = keys, [k for k in keys if self._megatron and k.endswith("._extra_state")]
        elif self._peft and not same_objects(list(self.module.modules()), self._parts):
            self._survey()  # an adapter was unloaded, and a new one has the same keys
        for key in self._no_weights:
            del state[key]
        if "deepspeed" in sys.modules and any(map(is_partitioned, state.values())):
            self._refuse_zero3_target()
            return self._partitions.read(state)
        return state

    def read(self, with_peers: bool) -> dict[str, Any]:
        """An adapted weight is a `MergedShard`. Only `with_peers` are its factors brought up to date."""
        state = self.stored()
        if not self._peft:
            return self._with_copied_ties(state)
        weights, terms = self._peft.read(state)
        weights = self._with_copied_ties(weights)
        return weights | self._adapted.read(weights, terms, state, with_peers)

    def _refuse_zero3_target(self) -> None:
        if self._written:
            raise InvalidMapError(
                "a module under ZeRO-3 cannot be a target: its optimizer would bring the old weights back",
                help="fill the model before DeepSpeed partitions it",
            )

    def _with_copied_ties(self, state: dict[str, Any]) -> dict[str, Any]:
        """FSDP1 copies a tied tensor once for each name, so only the model can say which keys are one."""
        if not (tied := getattr(self._model, "all_tied_weights_keys", {}) if self._fsdp1 else {}):
            return state
        trained_copies = self._peft.heads if self._peft else ()
        key_of = {name: key for key, name in wrappers.own_names(state).items() if not key.startswith(trained_copies)}
        pairs = [(key_of[name], key_of[first]) for name, first in tied.items() if {name, first} <= key_of.keys()]
        return state | {key: state[first] for key, first in pairs}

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


def is_fsdp1(module: torch.nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


def _gathers_late(module: Any) -> bool:
    """Whether it is Megatron's DDP with `overlap_param_gather`, whose replicas differ until the next forward pass."""
    return hasattr(type(module), "start_param_sync") and module.ddp_config.overlap_param_gather
