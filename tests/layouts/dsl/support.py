"""Expands layouts element by element, to compare them with NumPy's evaluation of the views."""

import math

import numpy as np

from affinec.api.layout import parse
from affinec.ir.layout import LOCAL, LOGICAL
from affinec.layouts.dsl.reference import Reference


def expand(layout, rank):
    """{name: (dtype, ids, storage of each element)}, checking that each element is filled exactly once."""
    firsts = dict(zip(layout.tensors, np.cumsum([1] + [t.numel for t in layout.tensors.values()]), strict=False))
    held = {}
    for _, buffer, variant in layout.held_by(rank):
        shape = buffer.shapes[variant]
        ids, filled, stored = np.zeros(math.prod(shape), np.int64), np.zeros(math.prod(shape), np.int64), {}
        for part in buffer.parts:
            blocks = part.pieces.of(variant)
            assert (blocks.shape > 0).all()
            assert (blocks.strides >= 0).all()
            for row in range(len(blocks)):
                local, logical = blocks.addresses(row, LOCAL) + part.base, blocks.addresses(row, LOGICAL)
                assert 0 <= logical.min() <= logical.max() < layout.tensors[part.tensor].numel
                ids[local] = logical + firsts[part.tensor]
                np.add.at(filled, local, 1)
                stored |= dict.fromkeys(local.tolist(), (part.scale, part.partial))
        if buffer.padding is not None:
            blocks = buffer.padding.of(variant)
            for row in range(len(blocks)):
                np.add.at(filled, blocks.addresses(row, LOCAL), 1)
        assert (filled == 1).all()
        assert buffer.name not in held
        held[buffer.name] = buffer.dtype, ids.reshape(shape), stored
    return held


def assert_matches_numpy(text, params=None, file="<spec>"):
    spec, reference = parse(text, params, file), Reference(text, params, file)
    for side, layout in (("source", spec.source), ("target", spec.target)):
        for rank in range(layout.size):
            got, expected = expand(layout, rank), reference.buffers(side, rank)
            assert list(got) == list(expected), text
            for name, (dtype, ids, stored) in got.items():
                held = expected[name]
                assert dtype == held.dtype, text
                assert np.array_equal(ids, held.ids), text
                codes = np.broadcast_to(held.storage, ids.shape).reshape(-1)
                assert stored == {at: held.storages[codes[at]] for at in np.flatnonzero(ids).tolist()}, text
    return spec


def spec_of(body, mesh="r = 1", top="tensor w : f32[4, 6]"):
    """A spec whose one layout is both ends. The body starts on the line after `top` and the layout's own."""
    return f"{top}\nlayout l on mesh({mesh}) {{\n{body}\n}}\nreshard l -> l\n"
