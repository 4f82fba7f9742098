"""Which elements of a small tensor this process holds, and how it gets the others by the trainer's own collectives."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from affinec.cluster.torch_private import sharded_tensor_group
from affinec.errors import InvalidMapError
from affinec.ir.layout import Shape
from affinec.layouts.dtensor.placements import Runs, held_runs, length, possible_cuts
from affinec.layouts.dtensor.values import local_tensors, mesh_coordinate, placed_as

Groups = tuple[dist.ProcessGroup, ...]


class Share(NamedTuple):
    """One process's part of a value of a state dict."""

    local: torch.Tensor
    shape: Shape  # of the whole
    runs: tuple[Runs, ...]  # by axis. There is one axis if the tensor was flattened
    groups: Groups  # along which it is cut

    @staticmethod
    def of(name: str, value: Any) -> "Share":
        local, placed = local_tensors({name: value}).get(name), placed_as(name, value)
        if placed is None:
            return Share(value.detach(), tuple(value.shape), tuple(((0, size),) for size in value.shape), ())
        if local is None:
            runs: tuple[Runs, ...] = ((),) * len(placed.shape)
            local = torch.empty((0,) * len(runs), dtype=value.dtype, device="cpu")
        elif placed.mesh is None:
            runs = tuple((run,) for run in placed.box)
        else:
            cuts = possible_cuts(placed.cut_shape, placed.cuts, placed.mesh.shape)[0]  # as FSDP2 makes them
            runs = held_runs(placed.cut_shape, cuts, placed.mesh.shape, mesh_coordinate(placed.mesh))
        if placed.partial or tuple(map(length, runs)) != local.shape:
            raise InvalidMapError(f"`{name}` is placed as {value.placements}, with which no adapter can be merged")
        return Share(local.detach(), placed.shape, runs, _groups(value, placed))

    def padded(self) -> torch.Tensor:
        """The whole tensor in f32, with zeros for what the other processes hold."""
        if not self.groups:
            return self.local.float()
        whole = self.local.new_zeros(self.shape if len(self.runs) > 1 else math.prod(self.shape), dtype=torch.float32)
        whole[box_of(self.runs)] = self.local.float()
        return whole.view(self.shape)


def _groups(value: Any, placed: Any) -> Groups:
    if placed.mesh is None:
        return (sharded_tensor_group(value),)
    axes = sorted(cut.mesh_axis for cut in placed.cuts if placed.mesh.size(cut.mesh_axis) > 1)
    return () if placed.mesh.get_coordinate() is None else tuple(map(placed.mesh.get_group, axes))


def indices_of(runs: Runs) -> torch.Tensor:
    return torch.cat([torch.arange(start, start + size, device="cpu") for start, size in runs or [(0, 0)]])


def box_of(runs: Sequence[Runs]) -> tuple[Any, ...]:
    """What indexes these runs of a tensor's axes."""
    if all(len(axis) == 1 for axis in runs):
        return tuple(slice(start, start + size) for ((start, size),) in runs)
    return torch.meshgrid(*map(indices_of, runs), indexing="ij")


def summed(parts: Sequence[tuple[torch.Tensor, Groups]]) -> list[torch.Tensor]:
    """Each tensor's sum over its groups. Those with the same groups travel together."""
    sums, numbers_by_groups = [tensor for tensor, _ in parts], defaultdict[Groups, list[int]](list)
    for number, (_, groups) in enumerate(parts):
        numbers_by_groups[groups].append(number)
    for groups, numbers in numbers_by_groups.items():
        if groups:
            device = "cuda" if dist.get_backend(groups[0]) == "nccl" else sums[numbers[0]].device  # it may be offloaded
            flat = torch.cat([sums[number].reshape(-1).to(device) for number in numbers])
            for group in groups:
                dist.all_reduce(flat, group=group)
            for number, total in zip(numbers, flat.split([sums[number].numel() for number in numbers]), strict=True):
                sums[number] = total.view(sums[number].shape)
    return sums
