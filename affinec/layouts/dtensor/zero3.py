"""Reads the parameters of DeepSpeed's ZeRO-3 where they are, with no gather.

ZeRO-3 flattens each parameter, pads it, and keeps an equal part on each process, as `ds_tensor`. Without the padding,
that is how a DTensor shards the flattened parameter. So each becomes such a DTensor, with its `unflattened_shape`.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from affinec.errors import InvalidMapError


def is_partitioned(parameter: Any) -> bool:
    return getattr(parameter, "ds_tensor", None) is not None


def _own_range(parameter: Any) -> slice:
    size = parameter.ds_tensor.ds_numel
    start = min(size * dist.get_rank(parameter.ds_process_group), parameter.ds_numel)
    return slice(start, min(start + size, parameter.ds_numel))


def _partition(name: str, parameter: Any) -> torch.Tensor:
    """What this process keeps of it, without the padding."""
    stored, own = parameter.ds_tensor, _own_range(parameter)
    if stored.final_location == "nvme" or hasattr(stored, "ds_quant_scale"):
        how = "on NVMe" if stored.final_location == "nvme" else "quantized"
        raise InvalidMapError(f"ZeRO-3 keeps `{name}` {how}", help="keep it in memory as it is, on the GPU or the CPU")
    if len(stored) < own.stop - own.start:
        raise InvalidMapError(f"ZeRO-3's partition of `{name}` has no memory", help="call `reload_states()` first")
    return stored.detach()[: own.stop - own.start]


def gathered_copy_differs(parameter: Any) -> bool:
    """Whether ZeRO-3 has it gathered, and this process's part of that was written since."""
    if not is_partitioned(parameter) or parameter.numel() != parameter.ds_numel:
        return False
    gathered = parameter.detach().reshape(-1)[_own_range(parameter)]
    return not torch.equal(gathered, parameter.ds_tensor[: len(gathered)].to(gathered.device))


class Partitions:
    """Those of one module. It gives the same objects while nothing moves, so that nothing is bound anew."""

    def __init__(self) -> None:
        self._meshes: dict[tuple[Any, str], DeviceMesh] = {}
        self._dtensors: dict[int, tuple[Any, int, Any]] = {}  # by the id of a parameter: it, its address, the DTensor
        self._host_copies: dict[int, torch.Tensor] = {}

    def read(self, state: dict[str, Any]) -> dict[str, Any]:
        """The state dict, with DTensors in place of the partitioned parameters."""
        offloaded = any(is_partitioned(value) and value.ds_tensor.is_cpu for value in state.values())
        found = {}
        for name, value in state.items():
            local = _partition(name, value) if is_partitioned(value) else value
            # A side is on one device. ZeRO-3 leaves buffers and the smallest parameters on the GPU when it offloads.
            if offloaded and isinstance(local, torch.Tensor) and not local.is_cpu:
                local = self._on_host(value, local)
            found[name] = self._as_dtensor(value, local) if is_partitioned(value) else local
        return found

    def _on_host(self, value: Any, local: torch.Tensor) -> torch.Tensor:
        copy = self._host_copies.get(id(value))
        if copy is None or (copy.shape, copy.dtype) != (local.shape, local.dtype):
            copy = self._host_copies[id(value)] = torch.empty_like(local, device="cpu")
        return copy.copy_(local.detach())

    def _as_dtensor(self, parameter: Any, local: torch.Tensor) -> Any:
        from torch.distributed.tensor import DTensor, Shard

        _, address, dtensor = self._dtensors.get(id(parameter), (None, None, None))
        if address != local.data_ptr():
            if (place := (parameter.ds_process_group, local.device.type)) not in self._meshes:
                self._meshes[place] = DeviceMesh.from_group(*place)
            flat = torch.Size([parameter.ds_numel])
            dtensor = DTensor.from_local(local, self._meshes[place], [Shard(0)], shape=flat, stride=(1,))
            vars(dtensor).update(unflattened_shape=tuple(parameter.ds_shape))
            self._dtensors[id(parameter)] = parameter, local.data_ptr(), dtensor
        return dtensor
