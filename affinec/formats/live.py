"""The tensors of running processes, as the input of a conversion."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from affinec.formats.base import Checkpoint
from affinec.formats.state import TrainerState, with_role
from affinec.geometry.columns import bounds_of
from affinec.ir.layout import LayoutIR


class LiveCheckpoint(Checkpoint):
    """Only a transfer can read it. The address of a shard is the number of its buffer in the layout that it came with.

    Comparing values takes all processes, so it cannot happen while one of them decides. It takes the two tensors of a
    tie for equal, unless they are known to be `unequal`, and notes them in `ties`.
    """

    def __init__(self, folder: Path, layout: LayoutIR, unequal: Collection[str]) -> None:
        """`folder` has the files that describe the model, such as its config."""
        super().__init__(folder, None)
        self.path, self.keeps_order = Path("the source"), True
        self.unequal = set(unequal)
        self.ties: tuple[LayoutIR, Mapping[str, str]] | None = None
        self._keys = [buffer.name for buffer in layout.buffers]
        self.place(np.repeat(np.arange(len(self._keys)), [len(buffer.spread.ranks) for buffer in layout.buffers]))

    def under_keys(self, layout: LayoutIR) -> LayoutIR:
        """A layout that a conversion has made of its own, with each buffer named as the processes name it."""
        firsts = bounds_of([len(buffer.spread.ranks) for buffer in layout.buffers])[:-1]
        keys = [self._keys[number] for number in self.address_of(firsts).tolist()]
        return replace(layout, buffers=tuple(b._replace(name=key) for b, key in zip(layout.buffers, keys, strict=True)))

    def add_state(self, layout: LayoutIR, state: TrainerState) -> None:
        """The processes hold each role under the key that `with_role` gives."""
        self.state = replace(state, addresses={})
        for buffer in (buffer for buffer in layout.buffers if buffer.name in state.parameters):
            for key in (with_role(buffer.name, role) for role in state.parameters[buffer.name].roles):
                self.state.addresses |= {(key, rank): len(self._keys) for rank in buffer.spread.ranks.tolist()}
                self._keys.append(key)
