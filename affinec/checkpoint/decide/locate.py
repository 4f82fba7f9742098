"""Finds the shards of a layout in a checkpoint, and proves that the layout agrees with its files and its manifest."""

import math
from functools import cache

import numpy as np

from affinec.errors import FormatError, labelled, option, some, suggest
from affinec.formats.base import Checkpoint
from affinec.formats.manifest import MANIFEST
from affinec.geometry.columns import ints
from affinec.ir.layout import Buffer, LayoutIR, Pieces
from affinec.lower.spaces import Shards

_PRIME, _BASES = 2**61 - 1, (0x1D2C3B4A59687F01, 0x0F1E2D3C4B5A6979)


def locate(checkpoint: Checkpoint, layout: LayoutIR) -> None:
    """Gives each shard its address in the checkpoint, which must hold all that the layout names, and no more."""
    size = f"layout `{layout.name}` has {layout.size} {'rank' if layout.size == 1 else 'ranks'}"
    present, last = set(checkpoint.ranks), max(checkpoint.ranks)
    if last >= layout.size:
        raise FormatError(f"{checkpoint.path} has files for rank {last}, but {size}", labelled(layout.span))
    shards = Shards(layout)
    addresses = np.zeros(len(shards), np.int64)
    for rank in range(layout.size):
        held = layout.held_by(rank)
        if rank not in present and any(math.prod(buffer.shapes[variant]) for _, buffer, variant in held):
            raise FormatError(f"{checkpoint.missing(rank)}: {size}", labelled(layout.span))
        addresses[shards.number(ints([index for index, _, _ in held]), rank)] = _find(checkpoint, layout, rank, held)
    _check_against_manifest(checkpoint, layout)
    checkpoint.place(addresses)


def _find(checkpoint: Checkpoint, layout: LayoutIR, rank: int, held: list[tuple[int, Buffer, int]]) -> list[int]:
    """The address of each buffer that a rank holds."""
    found, addresses = checkpoint.buffers(rank), []
    for _, buffer, variant in held:
        shape, stored = buffer.shapes[variant], found.pop(buffer.name, None)
        addresses.append(stored.address if stored else 0)
        if not math.prod(shape) and not (stored and math.prod(stored.shape)):
            continue  # writers disagree on the shape of an empty shard, and on whether to save it
        if stored is None:
            unknown = found.keys() - {other.name for _, other, _ in held}
            message = f"{checkpoint.home(rank)} has no `{buffer.name}`, which layout `{layout.name}` needs"
            raise FormatError(message, labelled(buffer.span), suggest(buffer.name, sorted(unknown)))
        if (stored.dtype, stored.shape) != (buffer.dtype, shape):
            raise FormatError(
                f"`{buffer.name}` in {stored.path} is {stored.dtype}{list(stored.shape)}, "
                f"but layout `{layout.name}` has {buffer.dtype}{list(shape)} on rank {rank}",
                labelled(buffer.span),
            )
    if found:
        raise FormatError(
            f"{next(iter(found.values())).path} holds {some(list(found))}, which layout `{layout.name}` does not "
            f"name on rank {rank}",
            labelled(layout.span),
            "to leave a buffer behind, put it in the source layout of a spec and `drop` its tensor",
        )
    return addresses


def _check_against_manifest(checkpoint: Checkpoint, layout: LayoutIR) -> None:
    """Refuses a source that puts other elements in a buffer than the manifest records, which no shape need betray.

    A source that calls the buffer's contents by other names or shapes is reading it anew, and is free to.
    """
    if checkpoint.manifest is None:
        return
    recorded = checkpoint.manifest.layout
    by_name: dict[str, list[Buffer]] = {}
    for buffer in recorded.buffers:
        by_name.setdefault(buffer.name, []).append(buffer)
    prints = cache(_fingerprints)

    def contents(buffer: Buffer, variant: int) -> dict[str, int]:
        found: dict[str, int] = {}
        for part in buffer.parts:
            if value := prints(part.pieces).get(variant):
                found[part.tensor] = (found.get(part.tensor, 0) + value * pow(_BASES[1], part.base, _PRIME)) % _PRIME
        return found

    def known(name: str) -> bool:
        return name in recorded.tensors and recorded.tensors[name].shape == layout.tensors[name].shape

    for buffer in layout.buffers:
        others = by_name.get(checkpoint.prefix + buffer.name, []) if all(known(p.tensor) for p in buffer.parts) else []
        for other in (other for other in others if _key(other) != _key(buffer)):
            for rank, variant in zip(buffer.spread.ranks.tolist(), buffer.spread.variants.tolist(), strict=True):
                theirs = other.spread.variant_of(rank)
                if theirs is not None and contents(buffer, variant) != contents(other, theirs):
                    path, preset = checkpoint.folder / MANIFEST, checkpoint.manifest.preset
                    raise FormatError(
                        f"`{buffer.name}` on rank {rank} holds other elements in layout `{layout.name}` than in "
                        f"`{preset or recorded.name}`, which {path} records",
                        labelled(buffer.span),
                        f"describe the files as they were written; without {option('from_')}, the manifest does",
                    )


def _key(buffer: Buffer) -> object:
    return buffer.spread.key, [(part.tensor, part.pieces.key, part.base) for part in buffer.parts]


def _fingerprints(pieces: Pieces) -> dict[int, int]:
    """By variant, the sum over its elements of a ** logical * b ** local, which is the same however they are cut.

    Along each axis of a block that is a geometric series.
    """

    def power(addresses: list[int]) -> int:
        return pow(_BASES[0], addresses[0], _PRIME) * pow(_BASES[1], addresses[1], _PRIME) % _PRIME

    @cache
    def series(extent: int, *strides: int) -> int:
        ratio = power(list(strides))
        return extent if ratio == 1 else (pow(ratio, extent, _PRIME) - 1) * pow(ratio - 1, -1, _PRIME)

    sums: dict[int, int] = {}
    columns = (pieces.variant, pieces.blocks.shape, pieces.blocks.offset, pieces.blocks.strides)
    for variant, shape, offset, strides in zip(*(column.tolist() for column in columns), strict=True):
        sums[variant] = (sums.get(variant, 0) + power(offset) * math.prod(map(series, shape, *strides))) % _PRIME
    return sums
