"""What a worker asks of its engine. An engine's subclasses are in its folder of `integrations/`."""

import contextlib
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from affinec.sync.origin import ModelOrigin
from affinec.sync.skeleton import SkeletonCopier, loadable_tensors
from affinec.sync.strided import Strided


class Coverage(NamedTuple):
    """What an update does with a model's weights."""

    written: Collection[str] = ()
    unfilled: Collection[str] = ()  # of which it writes nothing or not all, as with optional scales or padding
    left_out: Collection[str] = ()  # the frozen ones, and those that are another model's
    is_known: bool = True  # it is not if the loader needs the tensors' values


class Reloadable:
    """One model of a worker, and the engine's cycle for reloading it.

    Outside that cycle a weight may be repacked for a kernel, under its old name and shape. So weights are written only
    between `start_reload`, which gives them the checkpoint's layout, and `finish_reload`, which repacks them.
    """

    writes_in_place = True
    """Whether `weights` knows before a reload where each will be. If not, they are written module by module."""

    def __init__(self, module: torch.nn.Module, config: Any) -> None:
        self.module: Any = module
        self.config = config  # of transformers

    # Before a trainer is accepted. These may run beside the engine, and change nothing.

    def skeleton(self) -> torch.nn.Module:
        return SkeletonCopier(self.module).skeleton()

    def is_filled(self, name: str, weight: torch.Tensor, writes: Collection[Strided]) -> bool:
        return sum(each.nbytes for each in writes) >= weight.nbytes

    def may_stay_unloaded(self, skeleton: torch.nn.Module, name: str, weight: torch.Tensor) -> bool:
        """Whether checkpoints may lack this weight."""
        return not isinstance(weight, torch.nn.Parameter)

    def is_declared_frozen(self, name: str) -> bool:
        """Whether the server was told that updates leave this weight out."""
        return False

    def why_not_frozen(self, name: str) -> str:
        """If the weight may not hold the checkpoint's values, or may lose them, the reason."""
        return ""

    def why_not_reloadable(self, coverage: Coverage) -> str:
        return ""

    def needs_its_loader(self, name: str) -> bool:
        """Whether the engine forbids plain copies into this weight."""
        return False

    def weights(self) -> dict[str, torch.Tensor]:
        """In the layout of a reload, whether one is under way or not."""
        return dict(loadable_tensors(self.module))

    # The cycle, on the engine's thread

    def start_reload(self, coverage: Coverage) -> None:
        """From here until `finish_reload` the model cannot run."""

    def open_module(self, module: torch.nn.Module) -> None:
        """Gives its own weights memory in the checkpoint's layout, where the model is not written in place."""

    def close_module(self, module: torch.nn.Module) -> None:
        """Follows the last write to a module that was opened."""

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        """It may change or keep them."""
        self.module.load_weights(tensors)

    def finish_reload(self, written: Collection[str]) -> None:
        """Repacks the weights for the kernels. `written` has those that did not go through `load`."""

    def abort_reload(self) -> None:
        """Leaves the model so that the next reload starts over."""


class WorkerEngine:
    """A worker's engine as a whole."""

    is_tested = True
    """If not, its first update is checked against its own loader."""

    takes_turns = False
    """Whether the workers of the server handle a request one after another, so that no transfer can reach them all."""

    def __init__(self, models: Sequence[Reloadable], device: torch.device, place: tuple[int, int], size: int) -> None:
        self.models = models  # the served one, and then its drafts
        self.device = device
        self.place = place  # the rank of its replica in the server, and its own in the replica
        self.size = size  # the workers of its replica

    def origin(self) -> ModelOrigin:
        raise NotImplementedError

    def check(self) -> None:
        """Raises `TransferError` if it lacks something that a sync needs. The message follows the server's name."""

    def configured(self) -> AbstractContextManager[object]:
        """Around a trace of its loaders, and around a reload."""
        return contextlib.nullcontext()

    def connecting(self) -> AbstractContextManager[object]:
        """Around the making of connections."""
        return contextlib.nullcontext()

    def begin_update(self) -> None:
        """Raises if the weights cannot be written now."""

    def end_update(self, version: str) -> None:
        """Follows the last repacking of a whole update."""
