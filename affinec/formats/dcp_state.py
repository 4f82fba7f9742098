"""An optimizer's state in DCP, as `torch.distributed.checkpoint.state_dict` gives it under any key, here `optim`.

optim.state.NAME.exp_avg
optim.param_groups.0.lr, with the names in optim.param_groups.0.params
optim.param_groups.NAME.lr, where it is flattened, as by torchtitan
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from affinec.errors import FormatError, some
from affinec.formats.archives import Archive
from affinec.formats.inputs import Stored
from affinec.formats.state import StateBuilder
from affinec.model.wrappers import without_wrappers

NestedKeys = tuple[str | int, ...]
"""The keys that led to an entry. A number is an index into a list."""

_GROUPS = re.compile(r"(|.*?\.)param_groups\..*")
_SCHEDULER = re.compile(r"(lr_)?sched(uler)?s?(_state)?(_dict)?")
_ITERATION = re.compile(r"(train_state\.)?(iteration|iter(_num)?|(global_)?steps?)")
_OF_A_RANK = re.compile(r"(?<![a-z])(rng|random|data_?loader|sampler)", re.I)
_OF_ANY_SCHEDULER = re.compile(r"base_lrs|last_epoch|verbose|_.*")


class DcpStateReader:
    def __init__(
        self, builder: StateBuilder, entries: Mapping[str, NestedKeys], read: Callable[[str], Stored | Archive]
    ) -> None:
        """`entries` are those that are not the model's, in the order of the state dict."""
        self._builder, self._entries, self._read = builder, entries, read
        self.used: set[str] = set()
        self._holder: NestedKeys = ()  # the keys of the dict that has the optimizer, such as a `Stateful`'s

    def read_optimizer(self, model: list[str]) -> bool:
        """False if there is none. `model` has the names of the buffers."""
        roots = sorted({match[1] for name in self._entries if (match := _GROUPS.fullmatch(name))})
        if len(roots) > 1:
            message = f"the checkpoint has several optimizers: {some([root.rstrip('.') for root in roots])}"
            raise FormatError(message, help="save them as one, by giving `get_state_dict` their list")
        if not roots:
            return False
        keys = next(keys for name, keys in self._entries.items() if name.startswith(f"{roots[0]}param_groups."))
        depth = next((at for at, key in enumerate(keys) if str(key).startswith("param_groups")), 0)
        self._holder = keys[: max(depth - 1, 0)]
        states, groups = self._by_owner(f"{roots[0]}state."), self._by_owner(f"{roots[0]}param_groups.")
        own_names = {without_wrappers(name): name for name in model}
        for owner, (name, group, step) in self._read_groups(groups).items():
            values = {key: self._value(entry, small=False) for key, entry in states.pop(owner, {}).items()}
            self._builder.add(own_names.get(without_wrappers(name), name), group, values, step=step)
        if states:
            raise FormatError(
                f"the optimizer has state for {some(list(states))}, which is no parameter of its groups",
                help="state that is nested, as Shampoo's is, cannot be resharded",
            )
        return True

    def _read_groups(self, groups: dict[str, dict[str, str]]) -> dict[str, tuple[str, int, int | None]]:
        """For each key of `state`: the name of its parameter, and the number and any `step` of its group."""
        members, known = {}, self._builder.state.groups
        is_flattened = not all(owner.isdecimal() and "params" in group for owner, group in groups.items())
        for owner in groups if is_flattened else sorted(groups, key=int):
            group = {key: self._value(entry) for key, entry in groups[owner].items()}
            self._builder.add_group(group)
            if is_flattened:
                if (number := known.index(known[-1])) < len(known) - 1:  # those with equal settings were one group
                    known.pop()
                members[owner] = owner, number, group.get("step")
                continue
            # `param_names` come second: they are whatever the user gave the optimizer, and a load may reorder them.
            names = group["params"] if _are_names(group["params"]) else group.get("param_names", group["params"])
            if not _are_names(names):
                raise FormatError(
                    "the optimizer's state is keyed by position, and DCP does not keep the order of the parameters",
                    help="save it as `get_state_dict` gives it, or make the optimizer of `model.named_parameters()`",
                )
            keys = zip(group["params"], names, strict=True)
            members |= {str(key): (name, len(known) - 1, group.get("step")) for key, name in keys}
        return members

    def read_others(self) -> None:
        """The scheduler, the iteration, and any other plain data that is not one rank's."""
        state, values = self._builder.state, dict[NestedKeys, Any]()
        for name in (name for name in self._entries if name not in self.used and not _OF_A_RANK.search(name)):
            if not isinstance(value := self._read(name), Stored) or not value.shape:
                for plain in self._builder.plain_items({name: self._value(name)}, "").values():
                    values[self._entries[name]] = plain
        values = _lifted(values, self._holder)
        numbers = (keys for keys, value in values.items() if type(value) is int)
        if iteration := next((keys for keys in numbers if _ITERATION.fullmatch(".".join(map(str, keys)))), None):
            state.iteration = values.pop(iteration)
        state.others = _nested(values)
        keys = (key for key, value in state.others.items() if _SCHEDULER.fullmatch(str(key)) and type(value) is dict)
        if scheduler := state.others.pop(next(keys, ""), None):
            # DCP saves nothing of a list of empty dicts, which `LambdaLR` has for functions that are objects.
            is_lambda = "base_lrs" in scheduler and all(map(_OF_ANY_SCHEDULER.fullmatch, map(str, scheduler)))
            state.scheduler = scheduler | ({"lr_lambdas": [None] * len(scheduler["base_lrs"])} if is_lambda else {})

    def _by_owner(self, start: str) -> dict[str, dict[str, str]]:
        """The entries that are named `start`, an owner, a dot and a key."""
        found: dict[str, dict[str, str]] = {}
        for name in (name for name in self._entries if name.startswith(start)):
            owner, _, key = name.removeprefix(start).rpartition(".")
            found.setdefault(owner, {})[key] = name
        return found

    def _value(self, name: str, small: bool = True) -> Any:
        self.used.add(name)
        if isinstance(value := self._read(name), Archive):
            return value.value
        return self._builder.number(value) if small else value


def _are_names(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)


def _lifted(values: Mapping[NestedKeys, Any], holder: NestedKeys) -> dict[NestedKeys, Any]:
    """What the holder has goes to the top, where an output has the optimizer too, unless its key is taken there."""
    taken, depth = {keys[:1] for keys in values}, len(holder)
    return {
        keys[depth:] if keys[:depth] == holder and keys[depth : depth + 1] not in taken else keys: value
        for keys, value in values.items()
    }


def _nested(values: Mapping[NestedKeys, Any]) -> Any:
    """The dicts and lists that DCP took apart. It made text of a dict's numbers, such as a scheduler's milestones."""
    if () in values:
        return values[()]
    inner: dict[str | int, dict[NestedKeys, Any]] = {}
    for keys, value in values.items():
        inner.setdefault(keys[0], {})[keys[1:]] = value
    if inner and inner.keys() == set(range(len(inner))):
        return [_nested(inner[index]) for index in range(len(inner))]
    return {int(key) if str(key).isdecimal() else key: _nested(each) for key, each in inner.items()}


def flattened(value: Any, keys: NestedKeys = ()) -> dict[NestedKeys, Any]:
    """As DCP takes plain data apart: every dict, and each list that has one."""
    if not _has_dict(value):
        return {keys: value}
    items = ((str(key), item) for key, item in value.items()) if isinstance(value, dict) else enumerate(value)
    return {path: leaf for key, item in items for path, leaf in flattened(item, (*keys, key)).items()}


def _has_dict(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(map(_has_dict, value)))
