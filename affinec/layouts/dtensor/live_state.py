"""One side of a transfer as the user gives it: a state dict, a module, Megatron's chunks or a function."""

from __future__ import annotations

import fnmatch
import operator
import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import torch

from affinec.engines.host.dict_watch import DictWatch
from affinec.errors import InvalidMapError, StaleWeightsWarning, first_few
from affinec.layouts.dtensor.copied_entries import copied_entries, owner_of_state_dict
from affinec.layouts.dtensor.describe import is_plain_tensor, local_tensors, placed_as
from affinec.layouts.dtensor.modules import ModuleReader, merged_chunks
from affinec.layouts.dtensor.owners import OwnerWatch
from affinec.layouts.dtensor.placement_watch import PlacementWatch
from affinec.live import LiveBuffers
from affinec.model.wrappers import may_be_wrapped, own_names

Weights = Mapping[str, Any] | torch.nn.Module | Sequence[torch.nn.Module] | Callable[[], Any] | None


class LiveState(LiveBuffers):
    """The values under the model's own names, as of the last `read`. It is empty before the first."""

    def __init__(self, given: Weights, side: str = "source", ignore: Sequence[str] = (), unwrap: bool = True) -> None:
        super().__init__()
        self._unwrap = unwrap
        self.given, self.side, self.ignore = given, side, [ignore] if isinstance(ignore, str) else ignore
        self.is_plain = given is None or isinstance(given, Mapping)
        self.ignored: set[str] = set()
        """The names that `ignore` matches, with or without their wrappers' parts."""
        self._readers: list[ModuleReader] = []  # none where a state dict was given or returned
        self._keys: list[str] | None = None
        self._names: dict[str, str] = {}  # by key
        self._prepared_names: frozenset[str] | None = None  # any other tensor has been gained since
        self._values: list[Any] = []  # by key, in order
        self._items: DictWatch | None = None  # of the state dict that those are from
        self._prepared_as: dict[str, Hashable] = {}  # the first placement of each name whose value has been replaced
        self._placements = PlacementWatch({})
        self._tensors: dict[str, torch.Tensor] | None = None
        self._watch: OwnerWatch | None = None
        self._has_same_values = False  # as at the read before
        self._checksums: Mapping[str, str] = {}
        self._warned = False

    @property
    def config(self) -> dict[str, Any]:
        """That of the model of transformers that was given, or else an empty one."""
        return self._readers[0].config if self._readers else {}

    @property
    def modules(self) -> list[torch.nn.Module]:
        """Those that were given or returned, as of the last `read`."""
        return [reader.module for reader in self._readers]

    def tensors(self) -> dict[str, torch.Tensor]:
        """What this process holds of each tensor that is not ignored."""
        if self._tensors is None:
            self._tensors = local_tensors({name: value for name, value in self.items() if name not in self.ignored})
        return self._tensors

    def read(self) -> None:
        state, first = self._state_dict(), self._keys is None
        self._tensors = None
        self._has_same_values = self._items is not None and self._items.is_same(state)
        if not self._has_same_values:
            self._take(state)
        self._check_placements_in_place()
        if first and not self._readers:  # a function too may return the same old state dict each time
            self._watch = OwnerWatch(self.tensors())
        elif self._watch and (left := self._watch.left_behind(self.tensors)):
            self._watch = None
            self._warn(f"its model no longer holds the memory of {first_few([f'`{name}`' for name in left], 3)}")

    def _take(self, state: Mapping[str, Any]) -> None:
        self._items = None  # so that a refusal is repeated
        items, keys, values = DictWatch(state), list(state), list(state.values())
        renamed = keys != self._keys
        if renamed:
            self._name(keys, state)
        self._has_same_values = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        if renamed or not self._has_same_values:
            self._values = []  # so that a refused placement is refused again
            named = {name: state[key] for key, name in self._names.items()}
            self._check_placements(named)
            self._refuse_copies(named)
            self.update(named)
            self._values, self._watch, self._placements = values, None, PlacementWatch(named)
        self._items = items

    def watch_owners(self) -> None:
        """Call it once the first transfer is prepared."""
        if self._watch:
            self._watch.start()

    def verified(self, checksums: Mapping[str, str]) -> None:
        may_be_old = self.is_plain or (self._has_same_values and not self._readers)
        if self.side == "source" and may_be_old and self and checksums and checksums == self._checksums:
            self._warn("no value has changed since the last verified run")
        self._checksums = checksums

    def replaced_by(self, given: Any) -> LiveState:
        other = LiveState(given, self.side, self.ignore, unwrap=self._unwrap or not may_be_wrapped(self))
        other._prepared_names = self._prepared_names
        other.read()
        self._check_placements(other, takes_shards=True)
        other._prepared_as = self._prepared_as
        return other

    def _warn(self, sign: str) -> None:
        if not self._warned:
            self._warned = True
            message = (
                f"the {self.side}'s state dict may be stale: {sign}. "
                "Pass the module, or a function that calls its `state_dict()` each time"
            )
            warnings.warn(message, StaleWeightsWarning, stacklevel=6)

    def _state_dict(self) -> Mapping[str, Any]:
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
        if [id(reader.module) for reader in self._readers] != list(map(id, chunks)):
            self._readers = [ModuleReader(chunk, written=self.side == "target") for chunk in chunks]
        return merged_chunks([reader.read() for reader in self._readers])

    def _name(self, keys: list[str], state: Mapping[str, Any]) -> None:
        if odd := [key for key in keys if not isinstance(key, str)]:
            raise InvalidMapError(f"the keys of a state dict must be strings, not {odd[0]!r}")
        ignores = re.compile("|".join(map(fnmatch.translate, self.ignore)) or "(?!)").match
        kept = [key for key, value in state.items() if isinstance(value, torch.Tensor)]
        kept = list(filterfalse(ignores, kept)) if self.ignore else kept
        maybe_unmerged = self.side == "source" and not self._readers  # only a module's reader can check
        own = own_names(kept, maybe_unmerged) if self._unwrap else {key: key for key in kept}
        names = own
        if len(kept) < len(keys):
            left_alone = set(keys).difference(kept)
            names = {key: own.get(key, key) for key in keys if key in own or key in left_alone}
        present = set(names.values())
        if len(present) < len(names):
            self._refuse_equal_names(names)
        ignored = {name for key, name in names.items() if ignores(key) or ignores(name)} if self.ignore else set()
        if (prepared := self._prepared_names) is not None:
            gained = {key: name for key, name in own.items() if name not in prepared and name not in ignored}
            self._report_gained(list(gained.values()))
            names = {key: name for key, name in names.items() if key not in gained}
        elif names or not self.is_plain:  # affinec itself may fill a dict that is empty
            self._prepared_names = frozenset(present)
        gone = [name for name in self if name not in present]
        if lost := [name for name in gone if name not in self.ignored and isinstance(self[name], torch.Tensor)]:
            raise InvalidMapError(f"the {self.side}'s `{lost[0]}` is missing now", help="prepare anew")
        for name in gone:
            del self[name]
        self._keys, self._names, self.ignored = keys, names, ignored

    def _report_gained(self, names: list[str]) -> None:
        if not names:
            return
        message = f"the {self.side} has gained {first_few([f'`{name}`' for name in names], 3)} since it was prepared"
        if not self.is_plain:
            raise InvalidMapError(message, help="prepare anew")
        # Programs rely on it that a plain dict may gain keys.
        warnings.warn(f"{message}, and that is not transferred. Prepare anew", StaleWeightsWarning, stacklevel=8)

    def _refuse_equal_names(self, names: Mapping[str, str]) -> None:
        first_key: dict[str, str] = {}
        for key, name in names.items():
            if (first := first_key.setdefault(name, key)) != key:
                raise InvalidMapError(f"the {self.side}'s `{first}` and `{key}` are both the model's `{name}`")

    def _check_placements(self, values: Mapping[str, Any], takes_shards: bool = False) -> None:
        """A new value of the same local shape could still be another part of its tensor, or an addend of it.

        With `takes_shards`, as in `rebind`, a plain tensor stands for this process's shard.
        """
        self._check_placements_in_place()
        for name, old in self.items():
            new = values.get(name, old)
            if new is old or name in self.ignored:
                continue
            if name not in self._prepared_as:
                self._prepared_as[name] = placed_as(old)
            is_shard = is_plain_tensor(new) and (takes_shards or is_plain_tensor(old))
            if not is_shard and placed_as(new) != self._prepared_as[name]:
                raise self._placement_error(name)

    def _check_placements_in_place(self) -> None:
        """A DTensor that was read before may have been given other placements since."""
        if changed := [name for name in self._placements.changed() if name not in self.ignored]:
            raise self._placement_error(changed[0])

    def _placement_error(self, name: str) -> InvalidMapError:
        return InvalidMapError(f"the {self.side}'s `{name}` is no longer sharded as it was", help="prepare anew")

    def _refuse_copies(self, values: Mapping[str, Any]) -> None:
        if self.side != "target":
            return
        owner = owner_of_state_dict(self.given)
        modules = [reader.module for reader in self._readers] if owner is None else [owner]
        if not modules:
            return
        written = {name: value for name, value in values.items() if name not in self.ignored}
        if copies := copied_entries(modules, written):
            raise InvalidMapError(
                f"the target's `{copies[0]}` is a copy that `state_dict()` makes, so its module would not see a write",
                help="pass `state = model.state_dict()`, and call `model.load_state_dict(state)` afterwards. "
                "If it is no weight, name it in `ignore`",
            )
