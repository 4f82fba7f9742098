"""One side of a transfer as the user gives it: a state dict, a module, Megatron's chunks or a function."""

from __future__ import annotations

import copy
import fnmatch
import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch

from affinec.cluster.torch_private import dtensor_spec, dtensor_specs, gather_counter, placement_key
from affinec.errors import InvalidMapError, first_few
from affinec.layouts.dtensor.adapted import MergedShard, without_adapters
from affinec.layouts.dtensor.copied_entries import copied_entries
from affinec.layouts.dtensor.modules import ModuleReader, merged_chunks, settle
from affinec.layouts.dtensor.owners import Owners, storages_of
from affinec.layouts.dtensor.values import (
    MemoryView,
    Placed,
    local_tensors,
    placed_as,
    same_objects,
    storage_of,
    view_of,
)
from affinec.model.transformers.buffers import computed_buffers, set_buffers
from affinec.model.transformers.installed import config_of
from affinec.model.wrappers import may_be_wrapped, own_names

Weights = Mapping[str, Any] | torch.nn.Module | Sequence[torch.nn.Module] | Callable[[], Any] | None


class LiveState(dict[str, Any]):
    """The values under the model's own names, as of the last `read`. It is empty before the first.

    A transfer reads it before each run, and binds again whatever has then moved.
    """

    def __init__(
        self,
        given: Weights,
        side: str = "source",
        ignore: Sequence[str] = (),
        unwrap: bool = True,
        *,
        only: Collection[str] | None = None,
        follows_owners: bool = True,
    ) -> None:
        """`only` has the names that a program needs. The others are then ignored, and it unwraps if it must."""
        super().__init__()
        self.given, self.side, self.ignore = given, side, [ignore] if isinstance(ignore, str) else ignore
        self.ignored: set[str] = set()
        """The names that `ignore` matches, with or without their wrappers' parts."""
        self.merged: dict[str, MergedShard] = {}
        """The entries that are only base weights, with the adapters that are merged into them."""
        self._unwrap, self._only = unwrap, only
        self._owners = Owners(side) if follows_owners else None
        self._readers: list[ModuleReader] = []  # none where a state dict was given or returned
        self._keys: list[str] | None = None
        self._names: dict[str, str] = {}  # by key
        self._ignored_keys: set[str] = set()
        self._prepared_names: frozenset[str] | None = None  # any other tensor has been gained since
        self._objects: list[Any] = []  # the last read's values and DTensor specs: the same ones need no new checks
        self._placed: dict[str, Placed | None] = {}  # as each was first
        self._views: dict[str, MemoryView | None] = {}  # of a target's entries, which were no copies

    @property
    def is_plain(self) -> bool:
        return self.given is None or isinstance(self.given, Mapping)

    @property
    def modules(self) -> list[torch.nn.Module]:
        """Those that were given, or that the function returned."""
        return [reader.module for reader in self._readers]

    @property
    def _models(self) -> list[torch.nn.Module]:
        """Those, or else the owners of the entries."""
        return self.modules or (self._owners.models if self._owners else [])

    @property
    def config(self) -> dict[str, Any]:
        """That of the model of transformers that was given, or else an empty one."""
        return self._readers[0].config if self._readers else {}

    @property
    def whole_models(self) -> list[torch.nn.Module]:
        """The modules, or else the models of transformers that own entries."""
        return self.modules or (self._owners.pretrained if self._owners else [])

    @property
    def model_config(self) -> dict[str, Any]:
        """`config`, or that of the one model of transformers that owns entries."""
        return self.config if self._readers or len(self.whole_models) != 1 else config_of(self.whole_models[0])

    def ignores(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self.ignore)

    def patterns_in_use(self) -> list[str]:
        """Those of `ignore` that match an entry."""
        names = self.ignored | self._ignored_keys
        return [pattern for pattern in self.ignore if any(fnmatch.fnmatchcase(name, pattern) for name in names)]

    def count_users(self) -> None:
        if self._owners and self.is_plain:
            self._owners.count_users()

    def tensors(self) -> dict[str, Any]:
        """What this process holds of each tensor that is not ignored. Of an adapted weight, it is a `MergedShard`."""
        held = local_tensors({name: value for name, value in self.items() if name not in self.ignored})
        return held | {name: shard._replace(base=held[name]) for name, shard in self.merged.items() if name in held}

    def read(self, with_peers: bool = True) -> None:
        """Brings the entries up to date, or raises. It may use the trainer's collectives.

        Not `with_peers`, it leaves the factors of adapters as they were.
        """
        state, shards = without_adapters(self._state_dict(settles=True, with_peers=with_peers))
        is_first = self._keys is None
        if (keys := list(state)) != self._keys:
            self._name(keys, state)
            self._objects = []
        if self._owners and not self._readers:
            state = self._owners.follow(state, self._ignored_keys)
            if is_first and self.is_plain:
                self._owners.refuse_left_behind(self.given)
        values = list(state.values())
        if not same_objects(objects := values + dtensor_specs(values), self._objects):
            named = {name: state[key] for key, name in self._names.items()}
            used = {name: value for name, value in named.items() if name not in self.ignored}
            self._check_placements(used)
            if self.side == "target" and not self.is_plain:
                self._refuse_copies(used)
            self.update(named)
            self._objects = objects
        self.merged = {self._names[key]: shard for key, shard in shards.items() if key in self._names}

    def replaced_by(self, given: Weights) -> LiveState:
        """What the user has passed to `rebind` in place of this. With None, it is the same side as it is now."""
        given = self.given if given is None else given
        other = type(self)(given, self.side, self.ignore, self._unwrap or not may_be_wrapped(map(str, self)))
        other._only, other._owners = self._only, copy.copy(self._owners)
        other._prepared_names = self._prepared_names if self._only is None else None
        other._placed = {name: placed for name, placed in self._placed.items() if placed}
        other.read(with_peers=False)
        if other.modules and other._owners:
            other._owners = Owners(self.side)  # they would keep the models of the old dict alive
        return other

    def stays_in_place(self) -> Callable[[], bool]:
        """A function for any thread: do its models still hold its memory, and has FSDP2 gathered none of it since?"""
        models = self._models
        used = (value for name, value in self.items() if name not in self.ignored)
        held = storages_of(models).intersection(map(storage_of, used)) if models else set()
        counters = [gather_counter(model, lambda shard: storage_of(shard) in held) for model in models]
        gathers = [count() for count in counters]
        return lambda: held <= storages_of(models) and gathers == [count() for count in counters]

    def _state_dict(self, settles: bool, with_peers: bool = False) -> Mapping[str, Any]:
        given: Any = {} if self.given is None else self.given
        if callable(given) and not isinstance(given, Mapping | torch.nn.Module):
            given = given()
        if isinstance(given, Mapping):
            self._readers = []
            return given
        chunks = given if isinstance(given, list | tuple) else [given]
        if not all(isinstance(chunk, torch.nn.Module) for chunk in chunks):
            raise InvalidMapError(
                f"the {self.side} must be a state dict, a module, a list of modules or a function that returns one, "
                f"not a {type(given).__name__}"
            )
        if not same_objects(self.modules, chunks):
            self._readers = [ModuleReader(chunk, written=self.side == "target") for chunk in chunks]
        for chunk in chunks if settles else ():
            settle(chunk)
        return merged_chunks([reader.read(with_peers) for reader in self._readers])

    def _name(self, keys: list[str], state: Mapping[str, Any]) -> None:
        if self._only is None and (odd := [key for key in keys if not isinstance(key, str)]):
            raise InvalidMapError(f"the keys of a state dict must be strings, not {odd[0]!r}")
        ignores = re.compile("|".join(map(fnmatch.translate, self.ignore)) or "(?!)").match
        kept = [key for key, value in state.items() if isinstance(value, torch.Tensor) and isinstance(key, str)]
        kept = list(filterfalse(ignores, kept)) if self.ignore else kept
        unwrap = self._unwrap if self._only is None else not all(map(state.__contains__, self._only))
        maybe_unmerged = self.side == "source" and not self._readers  # only a module's reader can check
        own = own_names(kept, maybe_unmerged) if unwrap else {key: key for key in kept}
        left_alone = set(keys).difference(kept)
        names = {key: own.get(key, key) for key in keys if key in own or key in left_alone} if left_alone else own
        present = set(names.values())
        if len(present) < len(names):
            self._refuse_equal_names(names)
        ignored = {name for key, name in names.items() if ignores(key) or ignores(name)} if self.ignore else set()
        if self._prepared_names is not None:
            known = self._prepared_names | ignored
            self._refuse_gained([name for name in own.values() if name not in known])
        elif names or not self.is_plain:  # affinec itself may fill a dict that is empty
            self._prepared_names = frozenset(present)
        gone = [name for name in self if name not in present]
        if lost := [name for name in gone if name not in self.ignored and isinstance(self[name], torch.Tensor)]:
            raise InvalidMapError(f"the {self.side}'s `{lost[0]}` is missing now", help="prepare anew")
        for name in gone:
            del self[name]
        self.ignored = ignored if self._only is None else present.difference(self._only)
        self._keys, self._names = keys, names
        self._ignored_keys = {key for key in keys if key not in names or names[key] in self.ignored}

    def _refuse_gained(self, names: list[str]) -> None:
        if names:
            listed = first_few([f"`{name}`" for name in names], 3)
            help = (
                "prepare anew" if self._only is None else "compile a program that has it, or `rebind` to leave it out"
            )
            raise InvalidMapError(f"the {self.side} has gained {listed} since it was prepared", help=help)

    def _refuse_equal_names(self, names: Mapping[str, str]) -> None:
        first_key: dict[str, str] = {}
        for key, name in names.items():
            if (first := first_key.setdefault(name, key)) != key:
                raise InvalidMapError(f"the {self.side}'s `{first}` and `{key}` are both the model's `{name}`")

    def _check_placements(self, values: Mapping[str, Any]) -> None:
        """A new value of the same local shape could still be another part of its tensor, or an addend of it."""
        kinds: dict[Hashable, Placed | None] = {}  # a model has few, however many tensors it has
        for name, value in values.items():
            if dtensor_spec(value) is None:
                placed = placed_as(name, value)
            elif (placed := kinds.get(key := placement_key(value))) is None:
                placed = kinds[key] = placed_as(name, value)
            first = self._placed.setdefault(name, placed)
            if placed != first and not _stands_for(placed, first):
                raise InvalidMapError(f"the {self.side}'s `{name}` is no longer sharded as it was", help="prepare anew")

    def _refuse_copies(self, values: Mapping[str, Any]) -> None:
        def read_again() -> dict[str, Any]:
            state = self._state_dict(settles=False)
            return {name: state.get(key) for key, name in self._names.items()}

        views = {name: view_of(value) for name, value in values.items()}
        moved = {name: values[name] for name, view in views.items() if view != self._views.get(name)}
        if moved and (copies := copied_entries(moved, self._models, read_again)):
            raise InvalidMapError(
                f"the target's `{copies[0]}` is a copy that is made at each reading, so no model would see a write",
                help="pass the model's own tensors. Or pass `state = model.state_dict()`, and call "
                "`model.load_state_dict(state)` afterwards. If it is no weight, name it in `ignore`",
            )
        self._views = views


class LiveTarget(LiveState):
    """Computes a model's buffers that no run brings, such as `inv_freq`, whenever `to_empty` may have made them."""

    _buffers: Sequence[torch.Tensor] = ()

    def read(self, with_peers: bool = True) -> None:
        super().read(with_peers)
        buffers = [each for model in self.whole_models for each in model.buffers()]
        if not same_objects(buffers, self._buffers):
            for model in self.whole_models if self.config or not self.modules else ():
                set_buffers(model, computed_buffers(model, self.ignores, strict=False), keeps_rounded=True)
            self._buffers = buffers


def _stands_for(placed: Placed | None, first: Placed | None) -> bool:
    """Whether a value may take the place of the first, though they are not placed alike. None is a plain tensor.

    That may stand for a shard, whose shape it must then have, but never for an addend. Any other must be whole.
    """
    if placed is None:
        return not (first and first.partial)
    return all(each is None or each.is_whole for each in (placed, first))
