"""The names of tensors, modules and process groups that torch does not promise to keep.

Each function looks its names up when it is called, so a rename in one of torch's bindings breaks only what needs it.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from itertools import repeat
from typing import Any

import torch
import torch.distributed as dist

# Tensors


def hollow_copy(module: Any) -> Any:
    """A module's copy whose tensors have no memory, so initialising it changes no weight. FSDP2 forbids `copy.copy`."""

    def empty(tensors: dict[str, Any]) -> dict[str, Any]:
        return {n: t if t is None else torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}

    copy = object.__new__(type(module))
    children = {name: None if child is None else hollow_copy(child) for name, child in module._modules.items()}
    vars(copy).update(vars(module), _parameters=empty(module._parameters), _buffers=empty(module._buffers))
    vars(copy).update(_modules=children)
    return copy


def write_count(tensor: torch.Tensor) -> int:
    """How often autograd has seen the tensor, or a view of it, written. It is 0 for one made in inference mode."""
    return 0 if tensor.is_inference() else tensor._version


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors have this storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # its Python object counts too


class UserCounts:
    """Tells whether some storages have gained users. Each run asks, so it takes no Python call for each."""

    def __init__(self, storages: Sequence[Any] = ()) -> None:
        self._storages, self._handles = storages, [storage._cdata for storage in storages]  # which those keep valid
        self._counts = list(map(torch._C._storage_Use_Count, self._handles))

    def have_risen(self) -> bool:
        """Since it was last asked."""
        before, self._counts = self._counts, list(map(torch._C._storage_Use_Count, self._handles))
        return self._counts != before and any(map(int.__gt__, self._counts, before))


def sharing_write_counts(tensors: Sequence[Any], others: Sequence[Any]) -> list[bool]:
    """For each of `others`, whether one of `tensors` was detached from it. The two count writes together for good."""
    counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
    with torch.autograd._unsafe_preserve_version_counter(counted):
        torch.autograd.graph.increment_version(counted)
        raised = list(map(write_count, others))
    return [write_count(other) < count for other, count in zip(others, raised, strict=True)]


# Modules. These ask no module anything, so they are safe for any: one that is half built, or has methods of its own.


def child_modules(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [(name, child) for name, child in list(vars(module).get("_modules", {}).items()) if child is not None]


def all_modules(module: torch.nn.Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A module and all its parts, each with the start of its tensors' paths."""
    yield prefix, module
    above += (id(module),)
    for name, child in child_modules(module):
        if id(child) not in above:
            yield from all_modules(child, f"{prefix}{name}.", above)


def registered_tensors(module: torch.nn.Module) -> dict[str, Any]:
    """Its parameters and buffers, by path."""
    return {
        prefix + name: tensor
        for prefix, part in all_modules(module)
        for kind in ("_parameters", "_buffers")
        for name, tensor in list(vars(part).get(kind, {}).items())
        if tensor is not None
    }


def is_fsdp2(module: torch.nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def fsdp_groups(part: Any) -> list[Any]:
    """The sets of parameters that FSDP2 gathers together for this very module."""
    if not is_fsdp2(part):
        return []
    state = part._get_fsdp_state()
    return list(filter(None, getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]))  # as in 2.11


def drop_gathered(part: Any) -> None:
    """`reshard`, which would leave a gather that was begun ahead of time for the next forward pass to use."""
    for group in fsdp_groups(part):
        if group._all_gather_result is not None:
            group.wait_for_unshard()
    part.reshard()


class _Counted:
    def __init__(self, method: Callable[..., Any]) -> None:
        self.method, self.calls = method, 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.method(*args, **kwargs)


def gather_counter(model: torch.nn.Module, is_wanted: Callable[[Any], bool]) -> Callable[[], int]:
    """Counts the gathers that FSDP2 begins of the wanted shards. One that waits for its peers shows in no other way."""
    groups = [group for _, part in all_modules(model) for group in fsdp_groups(part)]
    groups = [group for group in groups if any(is_wanted(each.sharded_param) for each in group.fsdp_params)]
    for group in groups:
        if not isinstance(group.unshard, _Counted):
            group.unshard = _Counted(group.unshard)
    return lambda: sum(group.unshard.calls for group in groups)


def fsdp_shards(module: torch.nn.Module) -> dict[str, Any]:
    """FSDP2's sharded parameters, by path. After a forward pass, gathered copies may be registered in their place."""
    parts: list[tuple[str, Any]] = list(all_modules(module))
    prefixes, shards = {id(part): prefix for prefix, part in parts}, {}
    for _, part in parts:
        for parameter in (each for group in fsdp_groups(part) for each in group.fsdp_params):
            place = parameter._module_info
            if id(place.module) in prefixes:
                shards[prefixes[id(place.module)] + place.param_name] = parameter.sharded_param
    return shards


# DTensors


def dtensor_spec(value: Any) -> Any:
    """What says how a DTensor is placed. None for other values."""
    return getattr(value, "_spec", None)


def dtensor_specs(values: list[Any]) -> list[Any]:
    """The `dtensor_spec` of each, with no Python call for each."""
    return list(map(getattr, values, repeat("_spec"), repeat(None)))


def local_tensor(value: Any) -> Any:
    """A DTensor's own shard, which `to_local()` would wrap in a new view; a ShardedTensor's only one; or the value.

    A weak proxy gives the tensor that it stands for.
    """
    local = getattr(value, "_local_tensor", None)
    if local is not None:
        return local
    if isinstance(value, weakref.ProxyType) and isinstance(value, torch.Tensor):
        return value.detach.__self__  # a method that is fetched through a proxy is bound to the tensor itself
    shards = local_shards(value)
    return shards[0].tensor if shards and len(shards) == 1 else value


def local_tensors_of(values: list[Any]) -> list[Any]:
    """The `local_tensor` of each, with no Python call for each where all are DTensors."""
    try:
        return [value._local_tensor for value in values]
    except AttributeError:
        return list(map(local_tensor, values))


def local_shards(value: Any) -> list[Any] | None:
    """A ShardedTensor's shards on this process, each with its `tensor` and `metadata`. None for other values."""
    return getattr(value, "_local_shards", None)


def sharded_tensor_group(value: Any) -> dist.ProcessGroup:
    return value._process_group


def with_counters(values: list[Any]) -> list[torch.Tensor]:
    """The tensors whose version counters a write to these must raise, so that a stale backward pass fails.

    A DTensor has a counter beside that of its shard. A ShardedTensor has none.
    """
    wrappers = [value for value in values if issubclass(type(value), torch.Tensor) and dtensor_spec(value) is not None]
    return local_tensors_of(values) + wrappers


def split_factor(placement: Any) -> int | None:
    """The split factor of a strided shard, as FSDP2 places on top of tensor parallelism. None for other placements."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return int(placement.split_factor) if isinstance(placement, _StridedShard) else None


class _HashedByLength(tuple[Any, ...]):
    """For items that are far slower to hash than to compare, as torch's placements are."""

    __hash__ = tuple.__len__


def placement_key(dtensor: Any) -> Hashable:
    """Equal only for DTensors of one shape that are placed alike on one mesh. It is quick to make and to compare."""
    spec = dtensor._spec
    placements, order = _HashedByLength(spec.placements), getattr(spec, "shard_order", None)
    shape = getattr(dtensor, "unflattened_shape", dtensor.shape)  # see layouts/dtensor/zero3.py
    return id(spec.mesh), shape, order, tuple(map(type, placements)), placements


def shard_order(dtensor: Any) -> list[int]:
    """The mesh axes in the order in which they cut the tensor, where torch records one."""
    return [axis for entry in getattr(dtensor._spec, "shard_order", None) or () for axis in entry.mesh_dims]


# gloo


def new_gloo(store: dist.Store, rank: int, size: int, devices: Sequence[Any], timeout: float) -> Any:
    """A gloo communicator with one connection to each peer on each of `devices`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = list(devices), timedelta(seconds=timeout), 1
    return gloo(store, rank, size, options)


def gloo_device(place: dict[str, str]) -> Any:
    """Listens on an `interface` or at a `hostname`, and connects to every peer at the start."""
    return dist.ProcessGroupGloo.create_device(**place, lazy_init=False)


def root_store(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def store_host(store: dist.Store) -> str | None:
    return getattr(root_store(store), "host", None)


def group_around(gloo: Any, store: dist.Store) -> dist.ProcessGroup:
    """A process group that torch's collectives accept, and that is not a part of the default group."""
    group = dist.ProcessGroup(store, gloo.rank(), gloo.size())
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


# NCCL


def new_nccl(store: dist.Store, process: int, members: list[int], timeout: float, most_peers: int) -> Any:
    """An NCCL communicator of some processes. It talks to no peer until its first collective."""
    nccl: Any = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout, options.global_ranks_in_group = timedelta(seconds=timeout), members
    # NCCL divides its channels among all ranks, unless it is told how few each talks to. Torch 2.14 can tell it.
    if hasattr(options.config, "max_p2p_peers"):
        options.config.max_p2p_peers = most_peers
    return nccl(store, members.index(process), len(members), options)


def nccl_batch(nccl: Any, post: Callable[[], None]) -> dist.Work | None:
    """Makes one batch of the calls in `post`. None if it is empty, or was queued on the current stream itself."""
    nccl._start_coalescing()
    try:
        post()
    finally:
        work = nccl._end_coalescing()  # an open batch would swallow this thread's later NCCL calls, the user's too
    return work


def nccl_error(nccl: Any) -> str | None:
    """The name of the fault that torch's watchdog has seen, if any."""
    from torch._C._distributed_c10d import ErrorType

    error = nccl.get_error()
    return None if error == ErrorType.SUCCESS else error.name
