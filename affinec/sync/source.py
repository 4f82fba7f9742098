"""The trainer's weights, as an update reads them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from affinec.api.state_dicts import published_layout
from affinec.cluster.agreement import all_or_none
from affinec.cluster.control import Control
from affinec.ir.layout import LayoutIR, Shape
from affinec.layouts.dtensor.exchange import gather_sides
from affinec.layouts.dtensor.group_state import GroupState
from affinec.layouts.dtensor.live_state import LiveState, Weights
from affinec.layouts.presets.specs import Config
from affinec.sync.buffers import Buffers


class TrainerWeights(NamedTuple):
    layout_for: Callable[[Mapping[str, Shape]], LayoutIR]  # from the shapes in the served files, which may be none
    read: Callable[[], Buffers]  # this process's buffers as they are now. All trainers call it together
    config: Config  # empty if it is not known
    ignore: Sequence[str] = ()  # patterns of what is left out
    unmatched: Sequence[str] = ()  # those of them that match no tensor of any trainer


def describe_weights(
    control: Control, source: Weights, preset: str | None, config: object, ignore: Sequence[str]
) -> TrainerWeights:
    live = LiveState(source, "source", ignore)
    state = gather_sides(control, {"source": (live, preset)}, config)["source"]
    with all_or_none(control):
        published = published_layout(state)
    in_use = control.reduce(live.patterns_in_use(), lambda lists: sorted(set().union(*lists)))
    unmatched = [pattern for pattern in live.ignore if pattern not in in_use]

    def read() -> Buffers:
        live.read()
        return live.tensors()

    return TrainerWeights(partial(_layout_for, state, published), read, state.config, list(live.ignore), unmatched)


def _layout_for(state: GroupState, published: LayoutIR, files: Mapping[str, Shape]) -> LayoutIR:
    """Loaders expect the tensors of the makers' files, which are not always those that transformers would write.

    Gemma 3's have older names, for one. So the files that the server has loaded decide, where it has any.
    """
    fits = all(files.get(name) == tensor.shape for name, tensor in published.tensors.items())
    return published if state.preset or not files or fits else published_layout(state, files)
