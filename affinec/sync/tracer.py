"""Runs an engine's `load_weights` on tensors with no data, and notes what it does with them.

A view of a tensor that is copied into a view of a weight is a *plain copy*, also by way of clones and casts: a transfer
can do that in the loader's place. Whatever else the loader does to a tensor or a weight makes it *irregular*.

The loader runs on a skeleton, while the real model goes on serving. No write gets through that could reach that model.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from affinec.ir.layout import Tensor
from affinec.sync.skeleton import loadable_tensors
from affinec.sync.strided import Strided, through_clone

aten = torch.ops.aten
_COPY, _UNSAFE_VIEW = aten.copy_.default, aten._unsafe_view.default

_ONLY_LOOK_AT_THE_FORM = {
    *(aten.empty_like.default, aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
    *(aten.new_empty.default, aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
}


class PlainCopy(NamedTuple):
    """The two views have one shape."""

    source: Strided  # of the tensor
    weight: str
    target: Strided


class LoaderTrace:
    def __init__(self) -> None:
        self.copies = defaultdict[str, list[PlainCopy]](list)  # by tensor, in order
        self.copied = defaultdict[str, dict[Strided, PlainCopy]](dict)  # by weight: the same, by their targets
        self.constants = defaultdict[str, dict[Strided, Any]](dict)  # by weight: the parts filled with one, in order
        self.late_constants = defaultdict[str, set[Strided]](set)  # by weight: those of them that follow a copy
        self.writes = defaultdict[str, set[Strided]](set)  # by weight, of all kinds
        self.irregular_reads = defaultdict[str, set[tuple[int, int]]](set)  # by tensor: each part's offset and count
        self.writers = defaultdict[str, set[str]](set)  # by weight: the tensors that have a part in it
        self.irregular_tensors, self.irregular_weights = set[str](), set[str]()
        self.reported: Iterable[str] = ()  # the names that `load_weights` returned

    @property
    def tensors_read(self) -> set[str]:
        return self.copies.keys() | self.irregular_reads.keys()

    def reads(self, tensor: str) -> set[tuple[int, int]]:
        """The offset and the count of each part of it that is read."""
        copied = {(copy.source.offset, copy.source.numel) for copy in self.copies.get(tensor, ())}
        return copied.union(self.irregular_reads.get(tensor, ()))


class LoaderError(Exception):
    """Its cause is what the loader raised."""

    def __init__(self, tensor: str) -> None:
        self.tensor = tensor  # the one that it was at, if that is known


class _Provenance(NamedTuple):
    """Where the values in some memory come from."""

    tensors: frozenset[str]
    dtypes: tuple[torch.dtype, ...] = ()  # that the values have had so far. Empty if they were computed
    clone_of: tuple[Strided, Strided] | None = None  # its own layout, and the view of the tensor that it holds


_memory = torch.Tensor.untyped_storage
"""The same object for all views of a tensor, for as long as any of them lives."""


@functools.cache
def _rounds_once(dtypes: tuple[torch.dtype, ...]) -> bool:
    """Whether casts through these dtypes give what one cast from the first to the last would."""
    first, *between, last = dtypes
    if len(set(dtypes)) == 1:
        return True
    exact = (first, last, torch.float64, *([torch.float32] if first.itemsize <= 4 else []))
    return all(each.is_floating_point for each in dtypes) and all(each in exact for each in between)


class _LoaderTracer(TorchDispatchMode):
    def __init__(self, model: torch.nn.Module, skeleton: torch.nn.Module, asleep: bool) -> None:
        super().__init__()
        self.trace, self.current, self._asleep = LoaderTrace(), "", asleep
        self._skeleton_weights = dict(loadable_tensors(skeleton))
        self._weights = {_memory(each): name for name, each in self._skeleton_weights.items()}
        # A loader may have kept hold of the real model's tensors.
        self._real = {
            _memory(each): name for name, each in itertools.chain(model.named_buffers(), loadable_tensors(model))
        }
        self._origins = weakref.WeakKeyDictionary[torch.UntypedStorage, _Provenance]()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would wrap each operation for its compiler, which takes as long as tracing it."""
        return False

    def inputs(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors.items():
            assert tensor.dtype is not None
            self.current, dtype = name, getattr(torch, tensor.dtype.torch_name)
            with torch._C._DisableTorchDispatch():
                empty = torch.empty(tensor.shape, dtype=dtype, device="meta")
            self._note_origin(empty, frozenset([name]), (dtype,))
            yield name, empty
        self.current = ""  # a loader that takes them all first may be at any

    def _note_origin(self, tensor: torch.Tensor, *origin: Any) -> None:
        self._origins[_memory(tensor)] = _Provenance(*origin)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.is_view or function is _UNSAFE_VIEW:
            return function(*args, **kwargs) if kwargs else function(*args)
        if function is _COPY and self._note_plain_copy(args[0], args[1]):
            return args[0]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in function.tags:
            return function(*args, **kwargs)
        if function in (aten.fill_.Scalar, aten.zero_.default) and (weight := self._weights.get(_memory(args[0]))):
            self._note_constant(weight, args[0], args[1] if args[1:] else 0)
            return args[0]
        if function in (aten.clone.default, aten._to_copy.default) and (found := self._as_slice(args[0])):
            origin, source = found
            clone = _without_data(function, args, kwargs)
            self._note_origin(clone, origin.tensors, (*origin.dtypes, clone.dtype), (Strided.of(clone), source))
            return clone
        return self._compute(function, args, kwargs)

    def _as_slice(self, tensor: torch.Tensor) -> tuple[_Provenance, Strided] | None:
        """If it holds elements of one of the trainer's tensors: their origin, and which they are."""
        origin = self._origins.get(_memory(tensor))
        if not origin or not origin.dtypes or tensor.dtype != origin.dtypes[-1]:
            return None
        source = through_clone(Strided.of(tensor), *origin.clone_of) if origin.clone_of else Strided.of(tensor)
        return (origin, source) if source else None

    def _note_plain_copy(self, target: torch.Tensor, values: torch.Tensor) -> bool:
        weight = self._weights.get(_memory(target))
        if weight is None or not isinstance(values, torch.Tensor):
            return False
        place = Strided.of(target)
        found = self._as_slice(values if values.shape == place.shape else values.expand(place.shape))
        if not found or found[1].repeats_elements or not _rounds_once((*found[0].dtypes, place.dtype)):
            return False
        if 0 not in place.shape:
            (name,), trace, copy = found[0].tensors, self.trace, PlainCopy(found[1], weight, place)
            is_new = trace.copied[weight].setdefault(place, copy) is copy
            if is_new or copy not in trace.copies[name]:
                trace.copies[name].append(copy)
                if not is_new or place.repeats_elements:
                    trace.irregular_weights.add(weight)
            trace.writes[weight].add(place)
            trace.writers[weight].add(name)
        return True

    def _note_constant(self, weight: str, target: torch.Tensor, value: Any) -> None:
        if target.numel():
            trace, place = self.trace, Strided.of(target)
            trace.constants[weight].pop(place, None)  # it now comes last
            trace.constants[weight][place] = value
            if trace.copied[weight]:
                trace.late_constants[weight].add(place)
            trace.writes[weight].add(place)
            trace.writers[weight] |= {self.current} - {""}

    def _compute(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Any other operation."""
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        tensors = frozenset() if function in _ONLY_LOOK_AT_THE_FORM else self._note_irregular(operands)
        has_data = not any(each.is_meta for each in operands)
        written = kwargs.get("out", args[0]) if function._schema.is_mutable else None
        if isinstance(written, torch.Tensor) and (not has_data or _memory(written) in self._real):
            if function is _COPY:
                args[1].expand(written.shape)  # raises if the shapes do not fit
            self._note_write(written, tensors)
            return written
        if has_data:
            if self._asleep and any(each.device.type != "cpu" for each in operands):
                raise RuntimeError("it reads the model's tables, which are asleep: wake the weights first")
            return function(*args, **kwargs)
        if function in (aten._local_scalar_dense.default, aten.equal.default):
            return 1 if function is aten._local_scalar_dense.default else True
        result = _without_data(function, args, kwargs)
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self._note_origin(each, tensors)
        return result

    def _note_irregular(self, operands: Iterable[torch.Tensor]) -> frozenset[str]:
        """Returns the trainer's tensors that they come from."""
        tensors = set[str]()
        for operand in operands:
            if weight := self._weight_at(operand):
                self.trace.irregular_weights.add(weight)
            if origin := self._origins.get(_memory(operand)):
                tensors |= origin.tensors
                if origin.dtypes:
                    (name,), found = origin.tensors, self._as_slice(operand)
                    count = operand.nbytes // origin.dtypes[-1].itemsize
                    offset = found[1].offset if found else int(operand.storage_offset())
                    self.trace.irregular_reads[name].add((offset, count))
        self.trace.irregular_tensors |= tensors
        return frozenset(tensors)

    def _weight_at(self, tensor: torch.Tensor) -> str | None:
        name = self._weights.get(_memory(tensor)) or self._real.get(_memory(tensor))
        return name if name in self._skeleton_weights else None

    def _note_write(self, written: torch.Tensor, tensors: frozenset[str]) -> None:
        if weight := self._weight_at(written):
            self.trace.writes[weight].add(Strided.of(written))
            self.trace.writers[weight] |= tensors or {self.current} - {""}
        elif written.is_meta:
            earlier = self._origins.get(_memory(written))
            self._note_origin(written, tensors | earlier.tensors if earlier else tensors)

    def finish(self) -> None:
        """What the loader has kept, it may use later. That includes a tensor that it has made a weight's data."""
        if any(origin.tensors - self.trace.irregular_tensors for origin in self._origins.values()):
            gc.collect()  # a cycle of garbage, as a first import leaves one, may be all that holds it
        for origin in self._origins.values():
            self.trace.irregular_tensors |= origin.tensors
        for name, weight in self._skeleton_weights.items():
            if _memory(weight) in self._origins:
                self.trace.writes[name].add(Strided.of(weight))
                self.trace.writers[name] |= self._note_irregular([weight])


def _without_data(function: Any, args: Any, kwargs: Any) -> Any:
    kwargs = kwargs | ({"device": torch.device("meta")} if "device" in kwargs else {})
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each if each.is_meta else each.to("meta"), (args, kwargs))
    return function(*args, **kwargs)


_one_at_a_time = threading.Lock()


@contextlib.contextmanager
def _no_thread_pools() -> Iterator[None]:
    """A dispatch mode sees only its own thread. So what this thread gives to a pool, it does itself."""
    submit, tracing = ThreadPoolExecutor.submit, threading.current_thread()

    def submit_here(pool: ThreadPoolExecutor, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        if threading.current_thread() is not tracing:
            return submit(pool, function, *args, **kwargs)
        future: Future[Any] = Future()
        future.set_result(function(*args, **kwargs))
        return future

    ThreadPoolExecutor.submit = submit_here  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        ThreadPoolExecutor.submit = submit  # type: ignore[method-assign]


def trace_loader(model: torch.nn.Module, skeleton: Any, tensors: Mapping[str, Tensor], asleep: bool) -> LoaderTrace:
    tracer = _LoaderTracer(model, skeleton, asleep)
    try:
        with _one_at_a_time, _no_thread_pools(), torch.no_grad(), tracer:
            tracer.trace.reported = list(skeleton.load_weights(tracer.inputs(tensors)) or ())
    except Exception as error:
        raise LoaderError(tracer.current) from error
    tracer.finish()
    return tracer.trace
