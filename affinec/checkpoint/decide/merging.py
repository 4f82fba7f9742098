"""Makes one model of a base and an adapter: it says which shards are read, and what is merged into each."""

import math
from collections.abc import Mapping
from dataclasses import replace

from affinec.checkpoint.decide.adapted_tensors import adapted_tensors
from affinec.checkpoint.decide.conversion import identified
from affinec.checkpoint.decide.layouts import Opened, whole_layout
from affinec.checkpoint.decide.located import LocatedLayout
from affinec.checkpoint.decide.stored_adapter import StoredAdapter
from affinec.checkpoint.decide.weights import Weights
from affinec.checkpoint.execute.merges import (
    AdaptedTensor,
    FactorReader,
    MergedFileShard,
    ThreadLoaders,
    WholeTensors,
    find_gains,
)
from affinec.checkpoint.execute.workers import Workers, share_memory
from affinec.errors import FormatError, option
from affinec.formats.base import Checkpoint
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints, rows_of
from affinec.ir.dtypes import DType
from affinec.ir.layout import Buffer, LayoutIR, Tensor
from affinec.model.config import Config
from affinec.model.description import EMBEDDING, Model
from affinec.model.lora import MERGEABLE
from affinec.model.pairing import identify_like
from affinec.model.tensor_map import TensorMap, nested, reexpress
from affinec.quant.derived import under_file_names


def merge(opened: Opened, base: LocatedLayout, adapter: StoredAdapter, casts: bool, memory: int) -> Opened:
    """`base` is in `opened`. `casts` says that a weight may get another dtype."""
    adapter.config.check_mergeable()
    if adapter.base is None:
        adapter.config.check_base_is_unchanged()
    checkpoint, base = opened.checkpoint, base._replace(layout=under_file_names(base.layout))
    model = identified(Weights(checkpoint, base.layout, opened.config)).model
    adapted = adapted_tensors(adapter, base.shapes, model)
    unmerged, to_base = _with_trained_copies(base, model, adapter, adapted)
    view = unmerged._replace(layout=reexpress(unmerged.layout, to_base.inverse()))
    for name, tensor in adapted.items():
        _check_base(view.layout, name, tensor, adapter)

    factors = [name for tensor in adapted.values() for name in tensor.term.tensors]
    reader = FactorReader(adapter.checkpoint, _whole(adapter.tensors, factors))
    view = _merging(checkpoint, view, adapted, reader, casts)
    checkpoint.place(view.addresses)
    if with_norms := {name: tensor for name, tensor in adapted.items() if tensor.term.magnitude}:
        workers = Workers(checkpoint, *share_memory(memory), lambda done: None)
        find_gains(with_norms, _whole(view, list(with_norms)), reader, workers)
    pairs = zip(unmerged.layout.buffers, view.layout.buffers, strict=True)
    layout = replace(unmerged.layout, buffers=tuple(buffer._replace(dtype=read.dtype) for buffer, read in pairs))
    return opened._replace(layout=layout, config=_with_vocabulary(opened.config, model, layout))


def _with_trained_copies(
    base: LocatedLayout, model: Model | None, adapter: StoredAdapter, adapted: Mapping[str, AdaptedTensor]
) -> tuple[LocatedLayout, TensorMap]:
    """The base with the adapter's `copies` in place of its own, and the map from the adapted tensors to it."""
    copies = adapter.copies()
    shapes = {name: each.shape for name, each in adapted.items()}
    shapes |= {plain: adapter.shape_of(name) for name, plain in copies.items()}
    to_base, tied = TensorMap(), model.tied if model else {}
    if model and (model.differs_in_memory or not shapes.keys() <= {*base.shapes, *tied}):
        model, of_adapter = identify_like(model, shapes)  # the two meet under the published names
        base, to_base, tied = base._replace(layout=model.published(base.layout)), of_adapter.to_published, model.tied
    _refuse_strangers(adapter, copies, to_base, {*base.shapes, *tied})
    _refuse_lost_copies(adapter, {*base.shapes, *tied})

    def with_copies(located: LocatedLayout, names: Mapping[str, str]) -> LocatedLayout:
        chosen = adapter.tensors.only(names)
        return located.overlaid(chosen._replace(layout=reexpress(chosen.layout, to_base)))

    # A base layer's weight is the very tensor that a head is tied to. A trained copy is another.
    merged = with_copies(base, {name: plain for name, plain in copies.items() if name != plain})
    merged = _untied(merged, tied, {new for name in shapes for new in to_base.names(name)})
    merged = with_copies(merged, {name: plain for name, plain in copies.items() if name == plain})
    return merged, to_base.only(adapted)


def _refuse_strangers(adapter: StoredAdapter, copies: Mapping[str, str], to_base: TensorMap, known: set[str]) -> None:
    """Only a head that was trained from nothing, such as a classifier's, is new to the base model."""
    for name, plain in copies.items():
        if not known.issuperset(to_base.names(plain)) and not adapter.config.saves_module_of(plain):
            message = f"the adapter {adapter.checkpoint.path} has `{name}`, for which the model has no place"
            raise FormatError(message, help="is it an adapter of this model?")


def _refuse_lost_copies(adapter: StoredAdapter, known: set[str]) -> None:
    """`modules_to_save` may name modules that the model lacks, as peft's own default for a classifier does."""
    config, copies = adapter.config, adapter.copies().values()
    for module in config.get("modules_to_save", list | set, []):
        if any(f".{module}." in f".{name}" for name in known) and not any(f"{module}." in name for name in copies):
            message = f"the adapter {adapter.checkpoint.path} lacks `{module}`, which {config.origin} says was trained"
            raise FormatError(message, help="if it was not, take it out of `modules_to_save`")


def _untied(located: LocatedLayout, tied: Mapping[str, str], changed: set[str]) -> LocatedLayout:
    """Both names of a tie that the adapter changes. A later step drops one again if they come out equal."""
    for pair in tied.items():
        stored = [name for name in pair if name in located.layout.tensors]
        if len(stored) == 1 and not changed.isdisjoint(pair):
            located = located.overlaid(located.only({stored[0]: pair[pair[0] == stored[0]]}))
    return located


def _with_vocabulary(config: Config, model: Model | None, layout: LayoutIR) -> Config:
    """An adapter has the embeddings of a run that added tokens."""
    embedding = layout.tensors.get(EMBEDDING)
    was_configs = model is not None and model.found.get(EMBEDDING, ())[:1] == (config.get("vocab_size"),)
    return {**config, "vocab_size": embedding.shape[0]} if embedding and was_configs else config


def _merging(
    checkpoint: Checkpoint, view: LocatedLayout, adapted: Mapping[str, AdaptedTensor], reader: FactorReader, casts: bool
) -> LocatedLayout:
    """`view` has the adapted tensors under their names. Returns it with every shard at an address of the checkpoint."""
    loaders = {home: ThreadLoaders(home) for home in {home for home, _ in view.places}}
    buffers, places = [], []
    for buffer, (home, addresses) in zip(view.layout.buffers, view.places, strict=True):
        stored = buffer.dtype
        if home is not checkpoint or any(part.tensor in adapted for part in buffer.parts):
            dtype = _dtype_to_read(buffer, view.layout, adapted, casts)
            assert stored is not None
            shards = (
                MergedFileShard(loaders[home], address, stored, dtype, *_pieces(buffer, variant, adapted), reader)
                for address, variant in zip(addresses.tolist(), buffer.spread.variants.tolist(), strict=True)
            )
            buffer, addresses = buffer._replace(dtype=dtype), ints(list(map(checkpoint.chunked.add, shards)))
        buffers.append(buffer)
        places.append((checkpoint, addresses))
    return LocatedLayout(replace(view.layout, buffers=tuple(buffers)), places)


def _dtype_to_read(buffer: Buffer, layout: LayoutIR, adapted: Mapping[str, AdaptedTensor], casts: bool) -> DType:
    """Merging in place is quicker. But a cast must round only once, and norms and f16's overflow need f32."""
    assert buffer.dtype is not None
    names = [part.tensor for part in buffer.parts if part.tensor in adapted]
    needs_f32 = any(adapted[name].term.magnitude or layout.tensors[name].dtype != buffer.dtype for name in names)
    return DType.f32 if names and (casts or needs_f32 or buffer.dtype == DType.f16) else buffer.dtype


def _check_base(view: LayoutIR, name: str, tensor: AdaptedTensor, adapter: StoredAdapter) -> None:
    stored = view.tensors.get(name)
    if stored is None or stored.dtype not in MERGEABLE:
        has = "does not have" if stored is None else f"has as {stored.dtype}"
        help = f"the base weights must be f32, bf16 or f16; {option('dtype', 'bf16')} first dequantizes a model"
        raise FormatError(f"the adapter {adapter.checkpoint.path} adapts `{name}`, which the model {has}", help=help)
    tensor.term.rank(name, stored.shape, adapter.shape_of)


def _whole(located: LocatedLayout, names: list[str]) -> WholeTensors:
    whole = whole_layout(Tensor(name, DType.f32, located.layout.tensors[name].shape) for name in names)
    return WholeTensors(located.layout, located.addresses, replace(whole, tensors=located.layout.tensors))


def _pieces(
    buffer: Buffer, variant: int, adapted: Mapping[str, AdaptedTensor]
) -> tuple[int, Blocks, list[AdaptedTensor]]:
    """The elements of a shard, its pieces that are adapted, and the tensor of each."""
    found, tensors = [Blocks.empty(2)], []
    for part in (part for part in buffer.parts if part.tensor in adapted):
        if part.scale != 1 or part.partial:
            raise FormatError(f"no adapter can be merged into `{buffer.name}`, which is stored scaled or as addends")
        blocks = part.pieces.of(variant)
        for (logical, local), shape, strides in rows_of(blocks.offset, blocks.shape, blocks.strides):
            for *offsets, axes in nested(logical, local + part.base, zip(shape, *strides, strict=True)):
                table = ints(axes or [(1, 0, 0)]).T
                found.append(Blocks(table[:1], ints([offsets]), table[None, 1:]))
                tensors.append(adapted[part.tensor])
    return math.prod(buffer.shapes[variant]), Blocks.concatenate(found), tensors
