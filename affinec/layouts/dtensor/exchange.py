"""Lets every process of a group learn what all of them hold. A fault on one process is raised on all."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from affinec.cluster.agreement import all_or_none, connected, share_texts
from affinec.cluster.control import Control
from affinec.errors import InvalidMapError, expect
from affinec.ir.layout import LayoutIR
from affinec.layouts.dtensor.describe import describe
from affinec.layouts.dtensor.group_state import Description, GroupState, MeshPosition, pack_entries, unpack_entries
from affinec.layouts.dtensor.live_state import LiveState, Weights
from affinec.layouts.dtensor.megatron_run import fitted_to_runs, live_settings
from affinec.layouts.dtensor.state_layout import state_layout
from affinec.layouts.presets.specs import Config, Preset, as_config


class _Note(NamedTuple):
    """What several processes said alike, and the positions of each."""

    sides: dict[str, tuple[list[Any], str | None]]  # the packed entries and the preset
    config: Config
    runs: dict[str, dict[str, Any]]  # the settings of each side that is a model of Megatron
    configs: dict[str, Config]  # of each side's model, and the one that was "given"
    positions: dict[int, dict[str, Any]]


def gather_sides(
    control: Control, given: Mapping[str, tuple[LiveState, str | None]], config: object
) -> dict[str, GroupState]:
    """`given` has this process's weights and preset for each side. They are read here, so a fault raises on all."""
    with all_or_none(control):
        sides, positions = {}, {}
        for side, (live, preset) in given.items():
            live.read()
            entries, positions[side] = describe(live, live.tensors(), with_placements=preset is None)
            sides[side] = pack_entries(entries), None if preset is None else str(Preset.parse(preset))
        own = next(filter(None, (live.config for live, _ in given.values())), {})
        runs = {side: live_settings(live.modules) for side, (live, preset) in given.items() if preset}
        configs = {side: live.model_config for side, (live, _) in given.items()} | {"given": dict(as_config(config))}
        text = json.dumps([sides, _completed(configs["given"], own), runs, configs], default=str, skipkeys=True)

    merged = share_texts(control, text, positions)
    with all_or_none(control):
        notes = [_Note._make([*json.loads(shared), positions]) for shared, positions in merged]
        return fitted_to_runs({name: _side(name, notes) for name in given}, [note.runs for note in notes])


def _completed(config: Config, own: Config) -> Config:
    """The config that was given, or else the module's `own`. Only a module knows which class it is."""
    if config and own and not config.get("architectures"):
        return {**config, "architectures": own["architectures"]}
    return dict(config or own)


def read_layout(
    state_dict: Weights, like: LayoutIR | None, ignore: Sequence[str], group: dist.ProcessGroup | None, timeout: float
) -> LayoutIR:
    with connected(group, timeout, "state dicts") as control:
        # The user binds the layout's buffers, so they keep the names of the keys.
        live = LiveState(state_dict, "state dict", ignore, unwrap=False)
        (side,) = gather_sides(control, {"state dict": (live, None)}, None).values()
        with all_or_none(control):
            expect("`like`", like, LayoutIR | None, "a Layout")
            return state_layout(side, like)


def _side(name: str, notes: Sequence[_Note]) -> GroupState:
    descriptions: list[Description] = []
    presets: dict[int, Preset | None] = {}
    for note in notes:
        packed, preset = note.sides[name]
        entries = unpack_entries(packed)
        if entries:
            positions = {process: MeshPosition(*by_side[name]) for process, by_side in note.positions.items()}
            descriptions.append(Description(entries, positions))
        if entries or preset:
            presets |= dict.fromkeys(note.positions, Preset.parse(preset) if preset else None)

    first = min(presets, default=0)
    for process, other in presets.items():
        if other != presets[first]:
            ours, theirs = (f"the preset `{each}`" if each else "no preset" for each in (presets[first], other))
            raise InvalidMapError(f"for the {name}, process {first} has {ours} and process {process} has {theirs}")
    # The config of those that named the preset comes first.
    configs = sorted((each for each in notes if each.config), key=lambda each: not each.sides[name][1])
    config = configs[0].config if configs else {}
    given, own = ([each.configs[key] for each in notes if each.configs[key]] for key in ("given", name))
    models = given if given and name == "source" else own
    return GroupState(name, descriptions, presets.get(first), config, sorted(presets), models)
