"""`affinec.json`: which files hold each rank, and the layout itself.

Checkpoints outlive releases, so this form stands apart from that of program files and changes only with its version.
"""

import hashlib
import json
import math
from collections.abc import Hashable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from affinec.errors import FormatError
from affinec.files.text import read_json
from affinec.formats.inputs import counts, inside
from affinec.geometry.blocks import Blocks
from affinec.geometry.columns import ints
from affinec.ir.dtypes import DType
from affinec.ir.layout import (
    LOCAL,
    LOGICAL,
    MAX_BYTES,
    Buffer,
    LayoutIR,
    Part,
    Pieces,
    Shape,
    Spread,
    Tensor,
    components_of,
    stored_version,
)
from affinec.ir.quantization import Derivation

MANIFEST = "affinec.json"
FORMAT, VERSION = "affinec checkpoint", 3
"""Version 2 adds block-scaled FP8 and the dtypes that are only copied, and version 3 the other schemes."""


def _compact(value: object, sort: bool = False) -> str:
    return json.dumps(value, separators=(",", ":"), sort_keys=sort)


def _digest(layout: object) -> str:
    return hashlib.sha256(_compact(layout, sort=True).encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class Manifest:
    layout: LayoutIR
    files: list[list[str]]  # by rank
    preset: str | None
    left_out: list[str]  # entries of the input that are not in the output
    digest: str  # of the layout's stored form


@dataclass(frozen=True, eq=False)
class LayoutRecord:
    """A layout in its stored form."""

    layout: LayoutIR

    @cached_property
    def value(self) -> dict[str, Any]:
        return _Encoder().layout(self.layout)

    @cached_property
    def digest(self) -> str:
        return _digest(self.value)


def manifest_text(record: LayoutRecord, files: list[list[str]], preset: str | None, left_out: list[str]) -> str:
    version = stored_version(record.layout.tensors.values())
    fields = {"format": FORMAT, "version": version, "preset": preset, "files": files, "left_out": left_out}
    fields |= {"layout_sha256": record.digest, "layout": record.value}
    return "{\n" + ",\n".join(f' "{key}": {_compact(value)}' for key, value in fields.items()) + "\n}\n"


def read_manifest(path: Path) -> Manifest:
    fields = read_json(path)
    if fields.get("format") != FORMAT or type(fields.get("version")) is not int or fields["version"] < 1:
        raise FormatError(f"{path} is not the manifest of a checkpoint")
    if fields["version"] > VERSION:
        message = f"{path} has version {fields['version']}, and this release reads up to version {VERSION}"
        raise FormatError(message, help="upgrade affinec")
    try:
        if _digest(fields["layout"]) != fields["layout_sha256"]:
            raise ValueError("its layout does not match its digest")
        layout, files = _decode(fields["layout"]), fields["files"]
        if len(files) != layout.size or not all(isinstance(names, list) for names in files):
            raise ValueError(f"it does not list the files of each of its {layout.size} ranks")
        for names in files:
            for name in names:
                inside(path.parent, name, path)
        preset = None if fields["preset"] is None else _text(fields["preset"])
        return Manifest(layout, files, preset, list(map(_text, fields["left_out"])), fields["layout_sha256"])
    except KeyError as fault:
        raise FormatError(f"{path} is damaged: {fault} is missing or unknown") from None
    except (ValueError, TypeError, IndexError, ArithmeticError) as fault:
        raise FormatError(f"{path} is damaged: {fault}") from None


class _Encoder:
    """Stores once what buffers share."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._tables: dict[str, list[Any]] = {"spreads": [], "shapes": [], "pieces": []}

    def _shared(self, table: str, key: Hashable, value: Any) -> int:
        if (table, key) not in self._numbers:
            self._numbers[table, key] = len(self._tables[table])
            is_columns = isinstance(value, dict)
            self._tables[table].append({name: c.tolist() for name, c in value.items()} if is_columns else value)
        return self._numbers[table, key]

    def _pieces(self, pieces: Pieces) -> int:
        blocks = pieces.blocks
        columns = {"variant": pieces.variant, "shape": blocks.shape, "offset": blocks.offset, "strides": blocks.strides}
        return self._shared("pieces", pieces.key, columns)

    def _buffer(self, buffer: Buffer) -> dict[str, Any]:
        spread = buffer.spread
        return {
            "name": buffer.name,
            "dtype": str(buffer.dtype),
            "spread": self._shared("spreads", spread.key, {"ranks": spread.ranks, "variants": spread.variants}),
            "shapes": self._shared("shapes", buffer.shapes, buffer.shapes),
            "parts": [
                {"tensor": p.tensor, "pieces": self._pieces(p.pieces), "base": int(p.base), "scale": str(p.scale)}
                for p in buffer.parts
            ],
            "padding": None if buffer.padding is None else self._pieces(buffer.padding),
        }

    def layout(self, layout: LayoutIR) -> dict[str, Any]:
        return {
            "name": layout.name,
            "mesh": layout.mesh,
            "tensors": [
                {"name": t.name, "dtype": str(t.dtype), "shape": t.shape}
                | ({"derived": t.derived.stored()} if t.derived else {})
                for t in layout.tensors.values()
            ],
            "buffers": [self._buffer(buffer) for buffer in layout.buffers],
            **self._tables,
        }


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r:.80} is not a name")
    return value


def _count(value: object) -> int:
    return counts([value])[0]


def _shape(value: object) -> Shape:
    shape = counts(value)
    if math.prod(max(1, extent) for extent in shape) > MAX_BYTES:
        raise ValueError(f"the shape {list(shape)} is too large")
    return shape


def _spread(value: dict[str, Any], size: int) -> Spread:
    ranks, variants = ints(counts(value["ranks"])), ints(counts(value["variants"]))
    ascending = (np.diff(ranks, append=size) > 0).all()
    if len(ranks) != len(variants) or not ascending or len(set(variants.tolist())) != variants.max(initial=-1) + 1:
        raise ValueError("a buffer's ranks do not fit its mesh")
    return Spread(ranks, variants)


def _pieces(value: dict[str, Any]) -> tuple[Pieces, np.ndarray]:
    """Also the last address of each piece in each space, in floating point, which cannot wrap around."""
    variant = ints(counts(value["variant"]))
    blocks = (
        Blocks(*(ints(value[name]) for name in ("shape", "offset", "strides"))) if len(variant) else Blocks.empty(2)
    )
    shape, offset, strides = blocks.shape, blocks.offset, blocks.strides
    forms = [(len(variant), blocks.axes), (len(variant), 2), (len(variant), 2, blocks.axes)]
    if [shape.shape, offset.shape, strides.shape] != forms or (shape < 1).any() or (strides < 0).any():
        raise ValueError("a table of pieces is malformed")
    return Pieces(variant, blocks), offset + ((shape[:, None] - 1.0) * strides).sum(axis=2)


def _scale(value: object) -> Fraction:
    scale = Fraction(*map(int, _text(value).split("/")))
    if not scale:
        raise ValueError("a scale is zero")
    return scale


def _decode(value: dict[str, Any]) -> LayoutIR:
    """The planner proves that the pieces fill their buffers. This checks what it takes for granted."""
    mesh = tuple((_text(axis), _count(size)) for axis, size in value["mesh"])
    size = math.prod(size for _, size in mesh)
    if not 0 < size <= 1 << 20:
        raise ValueError(f"its mesh has {size} ranks")
    tensors = {t["name"]: Tensor(_text(t["name"]), DType[t["dtype"]], _shape(t["shape"])) for t in value["tensors"]}
    for name, derived in [(t["name"], Derivation.read(t["derived"])) for t in value["tensors"] if "derived" in t]:
        made = components_of(tensors[derived.of], derived.quantization)[derived.component]
        if made != tensors[name]._replace(derived=derived) or tensors[derived.of].derived:
            raise ValueError(f"`{name}` does not fit the tensor that it is derived from")
        tensors[name] = made
    spreads = [_spread(spread, size) for spread in value["spreads"]]
    shapes = [tuple(map(_shape, by_variant)) for by_variant in value["shapes"]]
    tables = [_pieces(pieces) for pieces in value["pieces"]]

    def pieces_in(buffer: dict[str, Any], number: int, tensor: Tensor | None) -> Pieces:
        pieces, last = tables[number]
        fits = (pieces.variant < len(shapes[buffer["shapes"]])).all() and (last[:, LOCAL] < MAX_BYTES).all()
        if tensor is not None:
            fits &= ((pieces.blocks.offset[:, LOGICAL] >= 0) & (last[:, LOGICAL] < tensor.numel)).all()
        if not fits:
            raise ValueError(f"a piece of `{buffer['name']}` is out of bounds")
        return pieces

    buffers = []
    for b in value["buffers"]:
        spread, by_variant = spreads[b["spread"]], shapes[b["shapes"]]
        if len(by_variant) != spread.variants.max(initial=-1) + 1:
            raise ValueError(f"`{b['name']}` does not have one shape for each variant")
        parts = tuple(
            Part(p["tensor"], pieces_in(b, p["pieces"], tensors[p["tensor"]]), _count(p["base"]), _scale(p["scale"]))
            for p in b["parts"]
        )
        padding = None if b["padding"] is None else pieces_in(b, b["padding"], None)
        buffers.append(Buffer(_text(b["name"]), DType[b["dtype"]], spread, by_variant, parts, padding))
    return LayoutIR(_text(value["name"]), mesh, tuple(range(size)), tensors, tuple(buffers))
